//! The mark in front of a long input, by which the gateway knows it in a request or a transcript.
//!
//! A transcript for a summary is one text, in which a tool's output could pose as an input. So a
//! seal names the conversation's ticket, which no model or tool is shown.

use serde_json::Value;

use super::{command::text_part, note};
use crate::types::ids::short_hash;

const OPEN: &str = "<system-reminder>input ";
/// Letta asks with the whole transcript first, and then with ever less of its middle.
const CUT: &str = "\n[TRUNCATED: dropped ";
/// A shorter input is never what fills a context.
const LONG_INPUT_BYTES: usize = 1_000;

/// A sealed input in a transcript.
#[derive(Debug, PartialEq)]
pub(crate) struct Sealed {
    pub ticket: String,
    /// `None` if anything follows it, such as a reply.
    pub unanswered: Option<String>,
}

/// Seals an input in which a user says much. If the crate's notes say more, as a recap can, an
/// overflow is no fault of the input's, and Letta is left to compact.
pub(crate) fn apply(content: &mut Vec<Value>, ticket: &str) {
    let texts = || content.iter().filter_map(|part| part["text"].as_str());
    let said: usize = texts().filter(|text| note::in_reminder(text).is_none()).map(str::len).sum();
    let notes = texts().map(str::len).sum::<usize>() - said;
    if said >= LONG_INPUT_BYTES.max(notes) {
        let digest = digest(&texts().collect::<String>());
        content.insert(0, text_part(&format!("{OPEN}{ticket} {digest}{}", note::REMINDER_CLOSE)));
    }
}

/// Whether a part of a user's message is a seal.
pub(crate) fn is_seal(text: &str) -> bool {
    text.strip_prefix(OPEN).and_then(read).is_some()
}

/// The last sealed input among a transcript's entries, unless Letta has cut a piece out of it.
pub(crate) fn last_in(entries: &str) -> Option<Sealed> {
    let (ticket, sealed, rest) = read(entries.rsplit_once(OPEN)?.1)?;
    let rest = rest.trim();
    // Letta puts a few words in place of the input's pictures.
    let before_pictures = (rest.rsplit_once(" ["))
        .filter(|(_, last)| *last == "Image omitted]" || last.ends_with(" images omitted]"))
        .filter(|(_, last)| !last.contains('\n'))
        .map(|(before, _)| before);
    let is_whole =
        [Some(rest), before_pictures].into_iter().flatten().any(|text| digest(text) == sealed);
    (is_whole || !entries.contains(CUT)).then(|| Sealed {
        ticket: ticket.to_owned(),
        unanswered: is_whole.then(|| rest.to_owned()),
    })
}

pub(crate) fn remove_all(transcript: &str) -> String {
    let mut pieces = transcript.split(OPEN);
    let mut plain = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        match read(piece) {
            Some((_, _, rest)) => plain.push_str(rest.trim_start()),
            None => plain.extend([OPEN, piece]),
        }
    }
    plain
}

/// The ticket, the input's digest, and the text after the seal.
fn read(after_open: &str) -> Option<(&str, &str, &str)> {
    let (seal, rest) = after_open.split_once(note::REMINDER_CLOSE)?;
    let (ticket, digest) = seal.split_once(' ')?;
    Some((ticket, digest, rest))
}

/// Without white space, which Letta adds when it joins an input's parts.
fn digest(text: &str) -> String {
    short_hash(&text.split_whitespace().collect::<String>())
}

#[test]
fn only_a_whole_input_at_the_end_is_unanswered() {
    let said = "A log:\n[assistant] hello ".repeat(50) + "end";
    let mut content = vec![text_part(&said)];
    apply(&mut content, "t1");
    let entry = format!("[user] {}\n\n{said}", content[0]["text"].as_str().unwrap());
    let found = |after: &str| last_in(&format!("{entry}{after}")).unwrap().unanswered;
    assert_eq!(found("\n"), Some(said.clone()));
    assert!(found(" [2 images omitted]").is_some());
    assert_eq!(found("\n[assistant] ok"), None);
    assert_eq!(last_in(&format!("{}{CUT}9 middle chars]\nend", &entry[..500])), None);
    assert_eq!(remove_all(&entry), format!("[user] {said}"));
}

#[test]
fn an_input_that_the_crates_notes_outweigh_is_not_sealed() {
    let mut content =
        vec![text_part(&note::reminder(&"recap ".repeat(999))), text_part(&"a".repeat(2_000))];
    apply(&mut content, "t1");
    assert_eq!(content.len(), 2);
}
