//! Keeps dollar signs in memory files as they were written.
//!
//! Letta puts memory into the prompt with JavaScript's `replace`, which expands `$$`, `$&`, `` $` ``
//! and `$'`. So a stored file has an invisible word joiner after each such dollar sign. Reading the
//! file takes it out again, and so does the gateway.

const JOINER: char = '\u{2060}';

pub(crate) fn escape(text: &str) -> String {
    rewrite(text, |after| format!("{JOINER}{after}"))
}

pub(crate) fn unescape(text: &str) -> String {
    rewrite(text, |after| after.strip_prefix(JOINER).unwrap_or(after).to_owned())
}

/// Changes what follows each dollar sign that would be expanded if there were no joiners. Counting
/// those that the text already has is what makes escaping reversible.
fn rewrite(text: &str, change: impl Fn(&str) -> String) -> String {
    let mut pieces = text.split('$').peekable();
    let mut rewritten = pieces.next().unwrap_or_default().to_owned();
    while let Some(after) = pieces.next() {
        let visible = after.trim_start_matches(JOINER);
        let is_pattern =
            visible.starts_with(['&', '`', '\'']) || visible.is_empty() && pieces.peek().is_some();
        rewritten.push('$');
        rewritten.push_str(&if is_pattern { change(after) } else { after.to_owned() });
    }
    rewritten
}

#[cfg(test)]
proptest::proptest! {
    #![proptest_config(crate::types::seeded::config())]

    #[test]
    fn escaping_leaves_no_pattern_and_can_be_undone(text in "[$&`'a\u{2060}]{0,12}") {
        let escaped = escape(&text);
        assert!(["$$", "$&", "$`", "$'"].iter().all(|pattern| !escaped.contains(pattern)));
        assert_eq!(unescape(&escaped), text);
    }
}
