//! Makes text from a model, a tool or a person safe to print.

use std::{iter::Peekable, str::Chars};

const ESCAPE: char = '\u{1b}';
const BELL: char = '\u{7}';
const STRING_TERMINATOR: char = '\u{9c}';

/// Removes terminal escape sequences, control characters and bidirectional overrides.
///
/// Newlines and tabs stay. A sequence that is never closed ends with its line, so it can't hide
/// the rest of the text. This is no HTML escaping.
///
/// ```
/// assert_eq!(letta_agent::sanitize("\x1b[31mred\x1b[0m\r\n"), "red\n");
/// ```
pub fn sanitize(text: &str) -> String {
    let mut clean = String::with_capacity(text.len());
    let mut rest = text.chars().peekable();
    while let Some(c) = rest.next() {
        match c {
            '\n' | '\t' => clean.push(c),
            ESCAPE => skip_escape(&mut rest),
            '\u{9b}' => skip_control_sequence(&mut rest),
            '\u{90}' | '\u{98}' | '\u{9d}'..='\u{9f}' => skip_control_string(&mut rest),
            '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}' => {}
            _ if c.is_control() => {}
            _ => clean.push(c),
        }
    }
    clean
}

fn skip_escape(rest: &mut Peekable<Chars<'_>>) {
    match rest.next_if(|c| matches!(c, '[' | ']' | 'P' | 'X' | '^' | '_')) {
        Some('[') => skip_control_sequence(rest),
        Some(_) => skip_control_string(rest),
        None => {
            while rest.next_if(|c| matches!(c, ' '..='/')).is_some() {}
            rest.next_if(|c| matches!(c, '0'..='~'));
        }
    }
}

/// CSI: parameters and intermediates, then one final character.
fn skip_control_sequence(rest: &mut Peekable<Chars<'_>>) {
    while rest.next_if(|c| matches!(c, ' '..='?')).is_some() {}
    rest.next_if(|c| matches!(c, '@'..='~'));
}

/// OSC, DCS, SOS, PM and APC. The terminator is left for the caller, which drops it.
fn skip_control_string(rest: &mut Peekable<Chars<'_>>) {
    while rest.next_if(|&c| !matches!(c, BELL | ESCAPE | STRING_TERMINATOR | '\n')).is_some() {}
}

#[cfg(test)]
mod tests;
