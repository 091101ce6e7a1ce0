//! Replaces each occurrence of one text by a blank.

use std::{ops::Range, sync::Arc};

use crate::{
    types::error::{Error, Result},
    util::needle::Needle,
};

pub(super) const BLANK: &str = "███";
const LENGTHS: std::ops::RangeInclusive<usize> = 3..=1_000;

/// It is cheap to clone.
#[derive(Clone)]
pub(crate) struct Eraser {
    needles: Arc<Vec<Needle>>,
    /// Whether the rest of its line goes with each occurrence.
    takes_lines: bool,
}

impl Eraser {
    pub(crate) fn new(text: &str) -> Result<Self> {
        let (text, needle) = (text.trim(), Needle::new(text));
        if !LENGTHS.contains(&text.chars().count()) || needle.letters() < *LENGTHS.start() {
            let message =
                "the text to erase must have 3 to 1,000 characters; give more of it, or less";
            return Err(Error::invalid_input(message));
        }
        // Results and notes often hold JSON, or JSON within JSON, in which the text is escaped.
        let cases = [text.to_owned(), text.to_lowercase(), text.to_uppercase()];
        let once: Vec<_> =
            cases.iter().map(|it| escape(it, true)).chain([escape(text, false)]).collect();
        let twice: Vec<_> = once.iter().map(|it| escape(it, false)).collect();
        let mut needles = Vec::new();
        for needle in twice.iter().chain(&once).map(String::as_str).chain([text]).map(Needle::new) {
            if !needles.contains(&needle) {
                needles.push(needle);
            }
        }
        Ok(Self { needles: Arc::new(needles), takes_lines: false })
    }

    pub(super) fn of_lines(opening: &str) -> Self {
        Self { needles: Arc::new(vec![Needle::new(opening)]), takes_lines: true }
    }

    /// Says whether that changed it.
    pub(super) fn text(&self, text: &mut String) -> bool {
        self.pieces(&mut [text])
    }

    /// The same within a part of the text.
    pub(super) fn within(&self, text: &mut String, range: Range<usize>) -> bool {
        let mut part = text.get(range.clone()).unwrap_or_default().to_owned();
        let is_changed = self.text(&mut part);
        if is_changed {
            text.replace_range(range, &part);
        }
        is_changed
    }

    /// The same for a text that was stored in pieces. A blank goes where its occurrence began.
    pub(super) fn pieces(&self, pieces: &mut [&mut String]) -> bool {
        let mut is_changed = false;
        for needle in self.needles.iter() {
            let whole: String = pieces.iter().map(|piece| piece.as_str()).collect();
            let mut found = needle.find_all(&whole);
            found.retain(|range| whole.get(range.clone()) != Some(BLANK));
            if self.takes_lines {
                for range in &mut found {
                    range.end += whole
                        .get(range.end..)
                        .and_then(|rest| rest.split('\n').next())
                        .map_or(0, str::len);
                }
                found.dedup_by_key(|range| range.end);
            }
            if found.is_empty() {
                continue;
            }
            let (mut found, mut start, mut from) = (found.into_iter().peekable(), 0, 0);
            for piece in pieces.iter_mut() {
                let end = start + piece.len();
                piece.clear();
                while let Some(range) = found.next_if(|range| range.start < end) {
                    piece.extend([whole.get(from..range.start).unwrap_or_default(), BLANK]);
                    from = range.end;
                }
                piece.push_str(whole.get(from..end).unwrap_or_default());
                (start, from) = (end, from.max(end));
            }
            is_changed = true;
        }
        is_changed
    }
}

/// The text as it stands within a JSON string, with or without all that isn't ASCII escaped too.
fn escape(text: &str, to_ascii: bool) -> String {
    let quoted = serde_json::Value::from(text).to_string();
    let inner = quoted.get(1..quoted.len() - 1).unwrap_or_default();
    let spell = |c: char| match c.is_ascii() || !to_ascii {
        true => c.to_string(),
        false => c.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")).collect(),
    };
    inner.chars().map(spell).collect()
}

#[test]
fn a_text_is_blanked_in_any_form_and_across_pieces() {
    let eraser = Eraser::new(" Zoë \"Z\" ").unwrap();
    for form in
        ["ZOË \"z\"", "Zoe\u{308}\n\"Z\"", r#"Zoë \"Z\""#, r#"Zo\u00EB \"Z\""#, r#"Zoë \\\"Z\\\""#]
    {
        let mut text = format!("a {form}, {form}");
        assert!(
            eraser.text(&mut text) && text == "a ███, ███" && !eraser.text(&mut text),
            "{text}"
        );
    }
    let mut pieces = ["call 55", "5-", "0134 or 555-0134", "."].map(String::from);
    assert!(Eraser::new("555-0134").unwrap().pieces(&mut pieces.each_mut()));
    assert_eq!(pieces, ["call ███", "", " or ███", "."]);
    assert!(!Eraser::new(BLANK).unwrap().text(&mut BLANK.into()));
    for short in ["", "ab", " a ", "e\u{301}e\u{301}", "a\u{200b}b", &"x".repeat(1_001)] {
        assert!(Eraser::new(short).is_err(), "{short}");
    }
}
