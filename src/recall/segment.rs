//! The texts of one conversation or one file, with the terms in them.

use std::{collections::HashMap, ops::Range, sync::Arc, time::SystemTime};

use sha2::{Digest, Sha256};

use super::words::words;
use crate::{
    definition::notes::describe,
    store::transcript::TranscriptTurn,
    tool::run::BRIEF,
    types::message::{Role, ToolCall},
};

/// A file is searched in passages of about so many bytes, and of at most twice that.
const PASSAGE_BYTES: usize = 800;
/// What the maps and the allocator add to a term or a call.
const OVERHEAD: usize = 80;

/// A message's text, a call or a passage.
#[derive(Clone)]
pub(crate) struct Entry {
    pub text: Box<str>,
    pub role: Role,
    pub is_call: bool,
    pub turn: Option<Arc<str>>,
    pub time: Option<SystemTime>,
    /// The number of its message or passage.
    pub number: u32,
    /// What its embedding is stored under.
    pub digest: u64,
    /// Whether it is a call of which a later entry tells more.
    pub is_outdated: bool,
    pub(super) length: u32,
}

#[derive(Clone, Default)]
pub(crate) struct Segment {
    pub entries: Vec<Entry>,
    /// For each term, the entries that have it and how often.
    pub(super) postings: HashMap<u64, Vec<(u32, u32)>>,
    /// The sum of the entries' lengths.
    pub(super) length: u64,
    /// How many messages or passages there are.
    pub(super) count: u32,
    calls: HashMap<String, usize>,
    pub(super) bytes: usize,
}

impl Segment {
    pub(crate) fn of_file(path: &str, text: &str, time: SystemTime) -> Self {
        let mut segment = Self::default();
        for range in passages(text) {
            let passage = text.get(range).unwrap_or_default().to_owned();
            let entry = Entry { time: Some(time), ..segment.entry(passage, Role::Assistant) };
            segment.add(entry, path.trim_end_matches(".md"));
            segment.count += 1;
        }
        segment
    }

    /// Adds a call that no turn has, since that was rewound.
    pub(crate) fn add_dropped_call(&mut self, call: &ToolCall) {
        // No message is its neighbour.
        self.count += 2;
        self.add_call(call, None, None);
        self.count += 1;
    }

    pub(crate) fn add_turn(&mut self, turn: &TranscriptTurn) {
        let name = Some(Arc::from(turn.name()));
        if let Some(call) = &turn.ended_call {
            self.add_call(call, name.clone(), turn.time());
            self.count += 1;
        }
        // A hook or a budget may have refused its input, which a search must not then show the model.
        if turn.failed_unanswered() {
            return;
        }
        for message in &turn.messages {
            let text = message.text();
            if !text.trim().is_empty() {
                let entry = self.entry(text, message.role);
                self.add(
                    Entry { turn: name.clone(), time: message.time, ..entry },
                    &month(message.time),
                );
            }
            message.tool_calls().for_each(|call| self.add_call(call, name.clone(), message.time));
            self.count += 1;
        }
    }

    fn add_call(&mut self, call: &ToolCall, turn: Option<Arc<str>>, time: Option<SystemTime>) {
        // Only a call that the crate has seen has a key that is unique.
        let key = call.idempotency_key.as_ref().map(|_| call.key().to_owned());
        let earlier = key.and_then(|key| self.calls.insert(key, self.entries.len()));
        earlier
            .and_then(|at| self.entries.get_mut(at))
            .into_iter()
            .for_each(|it| it.is_outdated = true);
        let entry = self.entry(describe(call, BRIEF), Role::Assistant);
        self.bytes += 2 * OVERHEAD;
        self.add(Entry { is_call: true, turn, time, ..entry }, &month(time));
    }

    fn entry(&self, text: String, role: Role) -> Entry {
        let digest =
            Sha256::digest(&text).iter().take(8).fold(0, |sum, byte| sum << 8 | u64::from(*byte));
        Entry {
            text: text.into(),
            role,
            is_call: false,
            turn: None,
            time: None,
            number: self.count,
            digest,
            is_outdated: false,
            length: 0,
        }
    }

    /// The entry is also found by the words of `label`.
    fn add(&mut self, mut entry: Entry, label: &str) {
        let mut terms = Vec::new();
        words(&entry.text, |word| {
            entry.length = entry.length.saturating_add((!word.is_common).into());
            terms.push(word.term);
        });
        words(label, |word| terms.push(word.term));
        terms.sort_unstable();
        let at = self.entries.len() as u32;
        for same in terms.chunk_by(|one, other| one == other) {
            let list = self.postings.entry(same.first().copied().unwrap_or_default()).or_default();
            let before = list.capacity();
            list.push((at, same.len() as u32));
            self.bytes += (list.capacity() - before) * size_of::<(u32, u32)>()
                + if before == 0 { OVERHEAD } else { 0 };
        }
        self.bytes += entry.text.len() + 2 * size_of::<Entry>();
        self.length += u64::from(entry.length);
        self.entries.push(entry);
    }
}

/// People ask for "in March", which the text itself seldom says.
fn month(time: Option<SystemTime>) -> String {
    let time = time.and_then(|time| jiff::Timestamp::try_from(time).ok());
    time.map(|time| time.strftime("%B %Y").to_string()).unwrap_or_default()
}

/// A passage ends before a heading, or at the first blank line once it is long enough.
pub(crate) fn passages(text: &str) -> Vec<Range<usize>> {
    let (mut passages, mut start, mut at) = (Vec::new(), 0, 0);
    let (mut has_body, mut is_line_start) = (false, true);
    for piece in text.split_inclusive(['\n', ' ', '。']) {
        let is_heading = is_line_start && piece.starts_with('#');
        let is_break = is_line_start && piece == "\n" && at - start >= PASSAGE_BYTES;
        if is_heading && has_body || is_break || at - start >= 2 * PASSAGE_BYTES {
            passages.push(std::mem::replace(&mut start, at)..at);
            has_body = false;
        }
        has_body |= is_line_start && !is_heading && !piece.trim().is_empty();
        (at, is_line_start) = (at + piece.len(), piece.ends_with('\n'));
    }
    passages.extend((at > start).then_some(start..at));
    passages
}

#[test]
fn passages_cover_a_file_and_begin_at_its_headings() {
    let text = format!("# Parking\n\n## Cars\nLevel 2.\n## Bikes\n{}", "A rack. ".repeat(500));
    let parts = Vec::from_iter(passages(&text).into_iter().map(|range| &text[range]));
    assert_eq!((parts.concat(), parts[0]), (text.clone(), "# Parking\n\n## Cars\nLevel 2.\n"));
    assert!(parts.len() == 4 && parts.iter().all(|part| part.len() < 2 * PASSAGE_BYTES + 10));
}
