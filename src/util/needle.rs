//! Finds literal text whatever its letter case, its Unicode form and the white space in it.

use std::ops::Range;

use icu_normalizer::{
    DecomposingNormalizerBorrowed, properties::CanonicalCombiningClassMapBorrowed,
};

const DOT_ABOVE: char = '\u{307}';
/// A soft hyphen, a space with no width, a word joiner and a byte-order mark.
const INVISIBLE: [char; 4] = ['\u{ad}', '\u{200b}', '\u{2060}', '\u{feff}'];

#[derive(Clone, PartialEq)]
pub(crate) struct Needle(String);

/// A text in the form that is compared.
struct Folded {
    text: String,
    /// For each letter with its accents: where it begins in `text`, and where it is in the original.
    letters: Vec<(usize, Range<usize>)>,
}

impl Needle {
    pub(crate) fn new(query: &str) -> Self {
        Self(Folded::new(query).text)
    }

    /// How many letters it has, where an accent is part of its letter.
    pub(crate) fn letters(&self) -> usize {
        Folded::new(self.0.trim()).letters.len()
    }

    /// Where it occurs as whole letters, so that `Rene` is not found in `René`.
    pub(crate) fn find_all(&self, text: &str) -> Vec<Range<usize>> {
        let (folded, mut found, mut from) = (Folded::new(text), Vec::new(), 0);
        while let Some(start) = folded.find(&self.0, from) {
            let end = start + self.0.len();
            let is_whole = folded.is_between_letters(start) && folded.is_between_letters(end);
            found.extend(folded.original(start..end).filter(|_| is_whole));
            let first = self.0.chars().next().map_or(1, char::len_utf8);
            from = if is_whole { end } else { start + first };
        }
        found
    }

    /// About `width` characters around its first occurrence, on one line.
    pub(crate) fn snippet(&self, text: &str, width: usize) -> Option<String> {
        Some(excerpt(text, self.find(text)?, width))
    }

    /// Its first occurrence, which may be a part of a letter.
    pub(crate) fn find(&self, text: &str) -> Option<Range<usize>> {
        let folded = Folded::new(text);
        let found = folded.find(&self.0, 0)?;
        folded.original(found..found + self.0.len())
    }
}

/// About `width` characters around a part of the text, on one line.
pub(crate) fn excerpt(text: &str, part: Range<usize>, width: usize) -> String {
    let chars = |range| text.get(range).map_or(0, |it: &str| it.chars().count());
    let (first, matched, total) = (chars(0..part.start), chars(part), text.chars().count());
    let width = width.max(matched);
    let start = first.saturating_sub((width - matched) / 2).min(total.saturating_sub(width));
    let shown: String = text.chars().skip(start).take(width).collect();
    let line = shown.split_whitespace().collect::<Vec<_>>().join(" ");
    let mark = |cut| if cut { "…" } else { "" };
    format!("{}{line}{}", mark(start > 0), mark(start.saturating_add(width) < total))
}

impl Folded {
    fn new(original: &str) -> Self {
        let classes = CanonicalCombiningClassMapBorrowed::new();
        let is_accent = |(_, c): &(usize, char)| !c.is_ascii() && classes.get_u8(*c) != 0;
        let mut folded = Self { text: String::with_capacity(original.len()), letters: Vec::new() };
        let mut chars = original.char_indices().peekable();
        while let Some((start, _)) = chars.next() {
            while chars.next_if(is_accent).is_some() {}
            let end = chars.peek().map_or(original.len(), |(at, _)| *at);
            let at = folded.text.len();
            folded.push(original.get(start..end).unwrap_or_default());
            if folded.text.len() > at {
                folded.letters.push((at, start..end));
            }
        }
        folded
    }

    fn push(&mut self, letter: &str) {
        if let [byte] = letter.as_bytes() {
            return self.push_char(byte.to_ascii_lowercase().into());
        }
        let parts = DecomposingNormalizerBorrowed::new_nfkd().normalize_iter(letter.chars());
        // Through upper case and back, so that `ẞ`, `ß` and `ss` meet, as do `ς` and `σ`.
        let parts = parts.flat_map(char::to_lowercase).flat_map(char::to_uppercase);
        parts.flat_map(char::to_lowercase).for_each(|c| self.push_char(c));
    }

    fn push_char(&mut self, c: char) {
        match c {
            _ if c.is_whitespace() && self.text.ends_with(' ') => {}
            _ if c.is_whitespace() => self.text.push(' '),
            // `İ` is an `i` and a dot, and should be found by a plain `i`.
            DOT_ABOVE if self.text.ends_with('i') => {}
            _ if INVISIBLE.contains(&c) => {}
            _ => self.text.push(c),
        }
    }

    fn find(&self, needle: &str, from: usize) -> Option<usize> {
        Some(from + self.text.get(from..).filter(|_| !needle.is_empty())?.find(needle)?)
    }

    fn is_between_letters(&self, at: usize) -> bool {
        at == self.text.len() || self.letters.binary_search_by_key(&at, |(at, _)| *at).is_ok()
    }

    /// The letters of the original that a range of the folded text touches.
    fn original(&self, range: Range<usize>) -> Option<Range<usize>> {
        let letter_at = |at: usize| {
            let later = self.letters.partition_point(|(start, _)| *start <= at);
            self.letters.get(later.checked_sub(1)?).map(|(_, original)| original)
        };
        Some(letter_at(range.start)?.start..letter_at(range.end.checked_sub(1)?)?.end)
    }
}

#[test]
fn whole_letters_are_found_in_any_case_and_form() {
    let found = |query: &str, text: &'static str| -> Vec<&str> {
        Needle::new(query).find_all(text).into_iter().map(|range| &text[range]).collect()
    };
    assert_eq!(found("rené", "RENÉ, Rene\u{301}, Rene"), ["RENÉ", "Rene\u{301}"]);
    assert_eq!(found("rene", "René and Rene"), ["Rene"]);
    assert_eq!(found("555 0134", "５５５\r\n 01\u{200b}34!"), ["５５５\r\n 01\u{200b}34"]);
    assert_eq!(found("ệ", "e\u{302}\u{323} e\u{323}\u{302}").len(), 2);
    assert_eq!(found("김민수", "김민숙 김민수"), ["김민수"]);
    assert_eq!(found("aaa", "aaaaaaa").len(), 2);
    assert!(found("\u{200b}", "any").is_empty());
}
