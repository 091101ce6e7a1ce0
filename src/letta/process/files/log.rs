//! A conversation's log, `messages.jsonl`: a header, and a row for each message and compaction.

use std::{
    collections::{HashMap, HashSet},
    time::SystemTime,
};

use serde::Deserialize;
use serde_json::{json, value::RawValue};

use crate::{letta::protocol::message::LogMessage, types::time, util::secret::Secret};

/// How much of a log's end is remembered, to notice that the file was replaced.
const TAIL_BYTES: usize = 256;

/// All that a conversation's folder says.
#[derive(Debug, Default)]
pub(crate) struct Log {
    /// What the model sees: the last summary, the messages that it kept, and all since.
    pub context: Vec<LogMessage>,
    /// Every form that each message has had, even if a summary has replaced it.
    all: HashSet<LogMessage>,
    /// When the conversation was made, by the header.
    pub created: Option<SystemTime>,
    /// Whether a row before the last can't be read.
    pub has_gap: bool,
    /// Whether Letta can read the folder, and finds this context in it.
    pub is_sound: bool,
    pub end: Position,
}

/// How far a log has been read.
#[derive(Clone, Debug, Default)]
pub(crate) struct Position {
    pub(super) offset: u64,
    pub(super) tail: Vec<u8>,
}

#[derive(Deserialize)]
struct Row<'a> {
    #[serde(rename = "type")]
    kind: Option<String>,
    id: Option<String>,
    #[serde(borrow)]
    timestamp: Option<&'a RawValue>,
    #[serde(borrow)]
    message: Option<&'a RawValue>,
    #[serde(rename = "firstKeptEntryId")]
    first_kept: Option<String>,
}

impl<'a> Row<'a> {
    fn read(line: &'a [u8]) -> Option<(Self, Option<LogMessage>)> {
        let line = str::from_utf8(line).ok()?.trim_end();
        let row: Self = serde_json::from_str(line).ok()?;
        // In a log of schema 1, each row is a message and has no type.
        let message = row.message.map(RawValue::get).or(row.kind.is_none().then_some(line));
        Some((row, message.and_then(LogMessage::read)))
    }

    fn is(&self, kind: &str) -> bool {
        self.kind.as_deref() == Some(kind)
    }
}

impl Log {
    /// `in_context` are the ids in the conversation's record, if Letta can read that and the manifest.
    pub(super) fn read(bytes: &[u8], in_context: Option<&[String]>) -> Self {
        let (mut log, whole) = (Self::default(), whole_lines(bytes));
        let (mut latest, mut of_row, mut ids) = (HashMap::new(), HashMap::new(), Vec::new());
        for line in lines(whole) {
            let Some((row, message)) = Row::read(line) else {
                log.has_gap = true;
                continue;
            };
            if row.is("session") {
                log.created = row.timestamp.and_then(|at| time::parse(at.get().trim_matches('"')));
            }
            let Some(message) = message else { continue };
            if row.is("compaction") {
                let kept = row.first_kept.as_ref().and_then(|row| of_row.get(row));
                let from = ids.iter().position(|id| Some(id) == kept).unwrap_or(ids.len());
                ids.splice(..from, [message.id.clone()]);
            } else if !latest.contains_key(&message.id) {
                ids.push(message.id.clone());
            }
            of_row.extend(row.id.map(|row| (row, message.id.clone())));
            latest.insert(message.id.clone(), message.clone());
            log.all.insert(message);
        }
        // The record is written before the log and apart from it, so it can be older or newer.
        let recorded = in_context.filter(|recorded| match (ids.first(), ids.last()) {
            (Some(first), Some(last)) => recorded.contains(first) && recorded.contains(last),
            _ => true,
        });
        log.is_sound = recorded.is_some() && !log.has_gap && whole.len() == bytes.len();
        log.context = recorded.unwrap_or(&ids).iter().filter_map(|id| latest.remove(id)).collect();
        log.end = Position::default().after(whole);
        log
    }

    /// The same with the host's keys taken out, as the store is to have it.
    pub(crate) fn redacted(mut self, secrets: &[Secret]) -> Self {
        self.context.iter_mut().for_each(|message| message.redact(secrets));
        let redacted = |mut message: LogMessage| {
            message.redact(secrets);
            message
        };
        Self { all: self.all.into_iter().map(redacted).collect(), ..self }
    }

    /// Whether it has these messages, in its context or behind a summary.
    pub(crate) fn has_all(&self, messages: &[LogMessage]) -> bool {
        messages.iter().all(|message| self.all.contains(message))
    }
}

impl Position {
    /// The messages in the bytes that follow it, and where they end. `None` if they do more than add
    /// to the context.
    pub(super) fn read_on(&self, bytes: &[u8]) -> Option<(Vec<LogMessage>, Self)> {
        let (whole, mut messages) = (whole_lines(bytes), Vec::new());
        for line in lines(whole) {
            let (_, message) = Row::read(line).filter(|(row, _)| !row.is("compaction"))?;
            messages.extend(message);
        }
        Some((messages, self.after(whole)))
    }

    fn after(&self, bytes: &[u8]) -> Self {
        let tail = bytes.rchunks(TAIL_BYTES).next().unwrap_or(&self.tail).to_vec();
        Self { offset: self.offset + bytes.len() as u64, tail }
    }
}

/// A log of schema 2 that holds these messages.
pub(super) fn write(id: &str, created: &str, messages: &[LogMessage]) -> String {
    let header =
        json!({"type": "session", "version": 3, "id": id, "timestamp": created, "cwd": ""});
    let mut log = format!("{header}\n");
    for (number, message) in messages.iter().enumerate() {
        let parent = json!(number.checked_sub(1).map(|before| format!("{before:08x}")));
        let (date, message) =
            (json!(message.date().unwrap_or_else(|| created.into())), message.json());
        log += &format!(
            r#"{{"type":"message","id":"{number:08x}","parentId":{parent},"timestamp":{date},"message":{message}}}"#
        );
        log.push('\n');
    }
    log
}

fn whole_lines(bytes: &[u8]) -> &[u8] {
    let end = bytes.iter().rposition(|byte| *byte == b'\n').map_or(0, |at| at + 1);
    bytes.get(..end).unwrap_or_default()
}

fn lines(bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
    bytes.split(|byte| *byte == b'\n').filter(|line| !line.trim_ascii().is_empty())
}

#[test]
fn the_context_leaves_out_what_compaction_replaced() {
    let message = |n: u8| json!({"type": "message", "id": format!("r{n}"), "message": {"id": format!("m{n}")}});
    let summary = |n: u8, kept: Option<&str>| json!({"type": "compaction", "firstKeptEntryId": kept, "message": {"id": format!("s{n}")}});
    let text =
        |rows: &[serde_json::Value]| String::from_iter(rows.iter().map(|row| format!("{row}\n")));
    let ids = |log: &Log| Vec::from_iter(log.context.iter().map(|message| message.id.clone()));
    let mut rows =
        vec![message(1), message(2), message(2), message(3), summary(4, Some("r2")), message(5)];
    let first = Log::read(text(&rows).as_bytes(), None);
    assert_eq!(
        (ids(&first), first.is_sound),
        (["s4", "m2", "m3", "m5"].map(String::from).into(), false)
    );
    assert!(Log::read(text(&rows).as_bytes(), Some(&ids(&first))).is_sound);
    assert!(!Log::read((text(&rows) + "{\"ty").as_bytes(), Some(&ids(&first))).is_sound);
    assert_eq!(Log::read(write("c", "", &first.context).as_bytes(), None).context, first.context);

    let more = [summary(6, None), message(7)];
    assert!(first.end.read_on(text(&more).as_bytes()).is_none());
    assert_eq!(first.end.read_on(text(&more[1..]).as_bytes()).unwrap().0.len(), 1);
    rows.extend(more);
    let later = Log::read(text(&rows).as_bytes(), Some(&ids(&first)));
    assert_eq!(ids(&later), ["s6", "m7"]);
    assert!(!later.is_sound && later.has_all(&first.context) && !first.has_all(&later.context));
}
