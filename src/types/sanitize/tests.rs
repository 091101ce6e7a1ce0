use proptest::prelude::*;

use super::sanitize;

#[test]
fn sequences_go_with_their_payloads() {
    let sequences = [
        "\x1b[1;31m",
        "\x1b[?25l",
        "\u{9b}2J",
        "\x1b]0;title\x07",
        "\x1b]8;;file:///x\x1b\\",
        "\u{9d}52;c;abc\u{9c}",
        "\x1bPq#0\x1b\\",
        "\u{90}q\u{9c}",
        "\x1b_apc\x1b\\",
        "\x1b(B",
        "\x1bc",
        "\0\x08\r\x7f\u{85}",
        "\u{202e}\u{2066}\u{2069}",
    ];
    for sequence in sequences {
        assert_eq!(sanitize(&format!("a{sequence}b")), "ab", "{sequence:?}");
    }
}

#[test]
fn an_unclosed_sequence_hides_only_its_line() {
    assert_eq!(sanitize("a\x1b]0;title\nb\x1b[12\nc\x1b"), "a\nb\nc");
}

#[test]
fn ordinary_text_stays() {
    let text = "İß\te\u{301}\n👩\u{200d}💻 שלום\u{200f} [31m";
    assert_eq!(sanitize(text), text);
}

proptest! {
    #![proptest_config(crate::types::seeded::config())]

    #[test]
    fn nothing_unsafe_is_left(text in "([\\x00-\\x9f]|\\x1b[\\[\\]P]|\\u{202e}|\\PC){0,60}") {
        let clean = sanitize(&text);
        let safe = |c: char| matches!(c, '\n' | '\t') || (!c.is_control() && c != '\u{202e}');
        prop_assert!(clean.chars().all(safe));
        prop_assert_eq!(clean.matches('\n').count(), text.matches('\n').count());
        prop_assert_eq!(sanitize(&clean), clean);
    }
}
