//! Literal matching that ignores case, and the text around a match.
//!
//! Folding changes lengths (`ß` is `ss`), so positions are counted in characters of the original.

const DOT_ABOVE: char = '\u{307}';

pub(super) struct Needle(String);

impl Needle {
    pub(super) fn new(query: &str) -> Self {
        Self(fold(query).map(|(_, folded)| folded).collect())
    }

    /// One line of `text` around its first match, which is whole even if it is over `width`.
    pub(super) fn snippet(&self, text: &str, width: usize) -> Option<String> {
        let Self(haystack) = Self::new(text);
        let skipped = haystack.get(..haystack.find(&self.0)?)?.chars().count();
        let mut origins = fold(text).skip(skipped).take(self.0.chars().count()).map(|(at, _)| at);
        let first = origins.next()?;
        let matched = origins.last().unwrap_or(first) + 1 - first;

        let (total, width) = (text.chars().count(), width.max(matched));
        let start = first.saturating_sub((width - matched) / 2).min(total.saturating_sub(width));
        let shown: String = text.chars().skip(start).take(width).collect();
        let line = shown.split_whitespace().collect::<Vec<_>>().join(" ");
        let mark = |cut| if cut { "…" } else { "" };
        Some(format!("{}{line}{}", mark(start > 0), mark(start + width < total)))
    }
}

/// The folded characters, each with the index of the one that it came from.
fn fold(text: &str) -> impl Iterator<Item = (usize, char)> {
    let folded = text.chars().enumerate().flat_map(|(at, c)| {
        // Through upper case and back, so that `ẞ`, `ß` and `ss` meet, as do `ς` and `σ`.
        let folded = c.to_lowercase().flat_map(char::to_uppercase).flat_map(char::to_lowercase);
        folded.map(move |folded| (at, folded))
    });
    // `İ` lower-cases to `i` and a dot, and should be found by a plain `i`.
    let mut previous = ' ';
    folded.filter(move |&(_, c)| (std::mem::replace(&mut previous, c), c) != ('i', DOT_ABOVE))
}
