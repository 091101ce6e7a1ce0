//! Splits text of any script into the terms that are compared.

use std::{
    hash::{DefaultHasher, Hash, Hasher},
    ops::Range,
};

use icu_normalizer::{
    ComposingNormalizerBorrowed, DecomposingNormalizerBorrowed,
    properties::CanonicalCombiningClassMapBorrowed,
};
use rust_stemmers::{Algorithm, Stemmer};

/// English words that say too little to rank by, in order.
const COMMON: &[&str] = &[
    "a", "about", "after", "again", "all", "also", "am", "an", "and", "any", "are", "as", "at",
    "be", "because", "been", "before", "being", "both", "but", "by", "can", "could", "d", "did",
    "do", "does", "doing", "for", "from", "had", "has", "have", "having", "he", "her", "here",
    "hers", "him", "his", "how", "i", "if", "in", "into", "is", "it", "its", "just", "ll", "m",
    "me", "more", "most", "my", "no", "nor", "not", "of", "on", "once", "only", "or", "other",
    "our", "out", "over", "own", "re", "s", "same", "she", "should", "so", "some", "such", "t",
    "than", "that", "the", "their", "them", "then", "there", "these", "they", "this", "those",
    "through", "to", "too", "up", "ve", "very", "was", "we", "were", "what", "when", "where",
    "which", "while", "who", "whom", "why", "with", "would", "you", "your",
];
/// A word of another alphabet is also a term by its first letters, which stand in for a stem.
const STEM_LETTERS: usize = 5;
/// A longer word is not stemmed, since it is an id or the like.
const MAX_STEMMED_BYTES: usize = 40;

pub(super) struct Word {
    pub term: u64,
    /// Where it is in the text.
    pub range: Range<usize>,
    pub is_common: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Class {
    Letter,
    /// Of a script in which spaces don't part words, or not from their endings.
    Unspaced,
    Other,
}

fn class_of(c: char) -> Class {
    match u32::from(c) {
        _ if !c.is_alphanumeric() => Class::Other,
        // Thai, Lao, Tibetan, Myanmar, Khmer, Hangul, kana and Han.
        0xe00..=0x109f
        | 0x1100..=0x11ff
        | 0x1780..=0x17ff
        | 0x3005..=0x9fff
        | 0xac00..=0xd7ff
        | 0xf900..=0xfaff
        | 0xff66..=0xffdc
        | 0x20000..=0x3ffff => Class::Unspaced,
        _ => Class::Letter,
    }
}

/// Whether it belongs to the letter before it.
fn is_mark(c: char) -> bool {
    !c.is_ascii()
        && (matches!(c, '\u{ad}' | '\u{200c}' | '\u{200d}' | '\u{2060}')
            || CanonicalCombiningClassMapBorrowed::new().get_u8(c) != 0)
}

pub(super) fn words(text: &str, mut each: impl FnMut(Word)) {
    let (stemmer, mut chars) =
        (Stemmer::create(Algorithm::English), text.char_indices().peekable());
    while let Some((start, first)) = chars.next() {
        let class = class_of(first);
        if class == Class::Other {
            continue;
        }
        while chars.next_if(|(_, c)| class_of(*c) == class || is_mark(*c)).is_some() {}
        let range = start..chars.peek().map_or(text.len(), |(at, _)| *at);
        let raw = text.get(range.clone()).unwrap_or_default();
        let word = fold(raw);
        if class == Class::Unspaced {
            // Where folding has moved the letters, each stands for the whole run.
            let place = |part: Range<usize>| match word == raw {
                true => start + part.start..start + part.end,
                false => range.clone(),
            };
            pairs(&word, |term, part| each(Word { term, range: place(part), is_common: false }));
        } else if word.is_ascii() && word.len() <= MAX_STEMMED_BYTES {
            let is_common = COMMON.binary_search(&word.as_str()).is_ok();
            let term = if is_common { hash(&word) } else { hash(&stemmer.stem(&word)) };
            each(Word { term, range, is_common });
        } else {
            let stem = String::from_iter(word.chars().take(STEM_LETTERS).chain(['*']));
            if !word.is_ascii() && word.chars().count() >= STEM_LETTERS {
                each(Word { term: hash(&stem), range: range.clone(), is_common: false });
            }
            each(Word { term: hash(&word), range, is_common: false });
        }
    }
}

/// Each two neighbours are a term, and so is a Han character or a letter that stands alone.
fn pairs(run: &str, mut each: impl FnMut(u64, Range<usize>)) {
    let mut before = None;
    for (at, c) in run.char_indices() {
        let end = at + c.len_utf8();
        let is_word =
            c >= '\u{3400}' && !('\u{ac00}'..='\u{d7ff}').contains(&c) || c.len_utf8() == run.len();
        for start in before.replace(at).into_iter().chain(is_word.then_some(at)) {
            each(hash(run.get(start..end).unwrap_or_default()), start..end);
        }
    }
}

/// In lower case and one Unicode form, and without accents or the vowel points of Hebrew and Arabic.
fn fold(word: &str) -> String {
    if word.is_ascii() {
        return word.to_ascii_lowercase();
    }
    let is_dropped = |c: &char| matches!(u32::from(*c), 0xad | 0x300..=0x36f | 0x591..=0x5c7 | 0x64b..=0x65f | 0x200c..=0x200d | 0x2060);
    let parts = DecomposingNormalizerBorrowed::new_nfkd().normalize_iter(word.chars());
    let parts =
        parts.flat_map(char::to_uppercase).flat_map(char::to_lowercase).filter(|c| !is_dropped(c));
    ComposingNormalizerBorrowed::new_nfc().normalize_iter(parts).collect()
}

fn hash(term: &str) -> u64 {
    let mut hasher = DefaultHasher::new();
    term.hash(&mut hasher);
    hasher.finish()
}

#[test]
fn forms_of_a_word_share_a_term_in_any_script() {
    let terms = |text: &str| {
        let mut terms = Vec::new();
        words(text, |word| terms.extend((!word.is_common).then_some(word.term)));
        terms
    };
    let meet = |query: &str, text: &str| terms(query).iter().any(|term| terms(text).contains(term));
    for (query, text) in [
        ("Who FIXED it?", "fixing"),
        ("resume", "re\u{301}sume\u{301}"),
        ("STRASSE", "Straße"),
        ("сантехник", "позвонил сантехнику"),
        ("ボイラー", "昨日ﾎﾞｲﾗｰを直した"),
        ("猫", "我的猫叫小白"),
        ("김민수", "김민수가 고쳤어요"),
        ("หม้อน้ำ", "ช่างซ่อมหม้อน้ำแล้ว"),
        ("बॉयलर", "उसने बॉयलर ठीक किया"),
        ("555-0134", "５５５ ０１３４"),
    ] {
        assert!(meet(query, text), "{query} in {text}");
    }
    assert!(!meet("the boiler", "the kettle") && !meet("김민수", "박지성"));
    assert!(COMMON.is_sorted());
}
