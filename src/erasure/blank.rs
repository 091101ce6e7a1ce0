//! Which parts of each stored record are text. Keys, ids, names and digests are not.

use std::sync::Arc;

use serde_json::Value;

use super::eraser::{BLANK, Eraser};
use crate::{
    definition::request::{Piece, TurnRequest},
    letta::protocol::{memory::INDEX, message::LogMessage, note, seal::Seal},
    store::{
        state::{
            cause::Cause,
            journal::{Entry, Mark, Queued},
            knowledge::Version,
            records::{
                ConversationRecord, Decided, Details, Effect, Parked, Replaced, RunEntry, Settled,
                Unfinished,
            },
            waiting::{Asked, Backoff, Progress, Refusal, Taken, Undelivered, Waiting},
        },
        transcript::TranscriptTurn,
    },
    types::{
        approval::Resolution,
        error::Error,
        event::Event,
        ids::short_hash,
        interaction::Origin,
        message::{Message, Part, ToolCall},
        outcome::Outcome,
    },
};

pub(super) trait Blank {
    /// Says whether that changed anything.
    fn blank(&mut self, eraser: &Eraser) -> bool;
}

fn each<'a, T: Blank + 'a>(items: impl IntoIterator<Item = &'a mut T>, eraser: &Eraser) -> bool {
    items.into_iter().fold(false, |is_changed, item| item.blank(eraser) | is_changed)
}

/// For a type whose text is all in these fields.
macro_rules! by_fields {
    ($($type:ty: $($field:ident),+;)+) => {$(
        impl Blank for $type {
            fn blank(&mut self, eraser: &Eraser) -> bool {
                $(self.$field.blank(eraser))|+
            }
        }
    )+};
}

by_fields! {
    Asked: input;
    Backoff: error;
    ConversationRecord: title, replaced, untold, dropped_calls, completed;
    Decided: parked, asked, by, reason;
    Message: parts;
    Origin: context;
    Outcome: text, tool_calls, message, error, value;
    Progress: taken, backoff;
    Refusal: context, asked, settled;
    Resolution: by, reason;
    Settled: outcome, details;
    Taken: refusal;
    TranscriptTurn: error, messages, ended_call;
    Undelivered: origin, asked, outcome, backoff;
    Unfinished: origin, text;
}

impl Blank for String {
    fn blank(&mut self, eraser: &Eraser) -> bool {
        eraser.text(self)
    }
}

impl<T: Blank> Blank for Option<T> {
    fn blank(&mut self, eraser: &Eraser) -> bool {
        each(self, eraser)
    }
}

impl<T: Blank> Blank for Vec<T> {
    fn blank(&mut self, eraser: &Eraser) -> bool {
        each(self, eraser)
    }
}

impl<T: Blank> Blank for Box<T> {
    fn blank(&mut self, eraser: &Eraser) -> bool {
        T::blank(self, eraser)
    }
}

// serde_json's parser bounds the depth.
impl Blank for Value {
    fn blank(&mut self, eraser: &Eraser) -> bool {
        match self {
            Self::String(text) => text.blank(eraser),
            Self::Number(number) => {
                let mut digits = number.to_string();
                let is_changed = digits.blank(eraser);
                if is_changed {
                    *self = Self::String(digits);
                }
                is_changed
            }
            Self::Array(items) => items.blank(eraser),
            Self::Object(fields) => {
                let mut is_changed = false;
                for (mut name, mut value) in std::mem::take(fields) {
                    is_changed |= name.blank(eraser) | value.blank(eraser);
                    while fields.contains_key(&name) {
                        name.push('+');
                    }
                    fields.insert(name, value);
                }
                is_changed
            }
            _ => false,
        }
    }
}

impl Blank for Error {
    fn blank(&mut self, eraser: &Eraser) -> bool {
        each(self.texts_mut(), eraser)
    }
}

impl Blank for Part {
    fn blank(&mut self, eraser: &Eraser) -> bool {
        match self {
            Self::Text { text } => text.blank(eraser),
            Self::ToolCall { call } => call.blank(eraser),
            Self::Image { .. } => false,
        }
    }
}

impl Blank for ToolCall {
    fn blank(&mut self, eraser: &Eraser) -> bool {
        let has_other_arguments = self.arguments.blank(eraser);
        self.is_erased |= has_other_arguments;
        has_other_arguments | self.output.blank(eraser) | self.error.blank(eraser)
    }
}

/// A tool acts on its context as it does on its arguments.
fn blank_call(call: &mut ToolCall, origin: &mut Origin, eraser: &Eraser) -> bool {
    let has_other_context = origin.blank(eraser);
    call.is_erased |= has_other_context;
    has_other_context | call.blank(eraser)
}

impl Blank for Parked {
    fn blank(&mut self, eraser: &Eraser) -> bool {
        blank_call(&mut self.call, &mut self.origin, eraser)
            | self.summary.blank(eraser)
            | self.warning.blank(eraser)
    }
}

impl Blank for Details {
    fn blank(&mut self, eraser: &Eraser) -> bool {
        self.retries.blank(eraser) | each(self.decisions.values_mut(), eraser)
    }
}

impl Blank for Effect {
    fn blank(&mut self, eraser: &Eraser) -> bool {
        blank_call(&mut self.call, &mut self.origin, eraser)
    }
}

impl Blank for Cause {
    fn blank(&mut self, eraser: &Eraser) -> bool {
        match self {
            Self::Completion(call) => call.blank(eraser),
            Self::Decision(decided) => decided.blank(eraser),
            _ => false,
        }
    }
}

impl Blank for RunEntry {
    fn blank(&mut self, eraser: &Eraser) -> bool {
        match self {
            Self::Begun { .. } => false,
            Self::Round { message, unmet, .. } => message.blank(eraser) | unmet.blank(eraser),
            Self::Ended { unmet, .. } => unmet.blank(eraser),
        }
    }
}

/// An input as a journal keeps it. It is not decoded further, since that would decode its pictures.
fn blank_content(content: &mut String, eraser: &Eraser) -> bool {
    let mut json: Value = serde_json::from_str(content).unwrap_or_default();
    let pieces = json.get_mut("pieces").and_then(Value::as_array_mut).into_iter().flatten();
    let is_changed = each(pieces.filter_map(|piece| piece.get_mut("text")), eraser);
    if is_changed {
        *content = json.to_string();
    }
    is_changed
}

impl Blank for Replaced {
    fn blank(&mut self, eraser: &Eraser) -> bool {
        blank_content(&mut self.content, eraser)
    }
}

impl Blank for Waiting {
    fn blank(&mut self, eraser: &Eraser) -> bool {
        // One that can't be read will never run, and is blanked as it stands.
        let Ok(mut request) = TurnRequest::from_stored(&self.request) else {
            return self.request.blank(eraser);
        };
        let texts = request.content.pieces.iter_mut().filter_map(|piece| match piece {
            Piece::Text(text) => Some(text),
            Piece::Image(_) => None,
        });
        let is_changed =
            each(texts, eraser) | request.context.blank(eraser) | request.cause.blank(eraser);
        if is_changed && let Ok(stored) = request.to_stored() {
            (self.request, self.is_erased) = (stored, true);
        }
        // A reminder's name is the model's own text. Its record's name keeps the digest.
        is_changed | (matches!(request.cause, Cause::Reminder) && self.key.blank(eraser))
    }
}

/// A whole journal, since its reply is stored in the pieces that it came in.
impl Blank for [Entry] {
    fn blank(&mut self, eraser: &Eraser) -> bool {
        let (mut is_changed, mut has_other_context, mut reply) = (false, false, Vec::new());
        for entry in self {
            let (events, marks) = match entry {
                Entry::Queued(queued) => {
                    let Queued { message, cause, context, content, .. } = Arc::make_mut(queued);
                    has_other_context = context.blank(eraser);
                    is_changed |= has_other_context
                        | message.blank(eraser)
                        | cause.blank(eraser)
                        | blank_content(content, eraser);
                    continue;
                }
                Entry::Sending => continue,
                Entry::Progress { events, marks, .. } => (events, marks),
            };
            let mut calls = Vec::new();
            for event in events {
                match event {
                    Event::Text { text } => reply.push(text),
                    Event::ToolCall { call } | Event::ToolResult { call } => calls.push(call),
                    Event::Retry { reason, discarded, .. } => {
                        is_changed |= reason.blank(eraser) | discarded.blank(eraser)
                    }
                    Event::Compacted { summary } => is_changed |= summary.blank(eraser),
                    // The rest hold no text, or are not journalled.
                    _ => {}
                }
            }
            for (_, mark) in marks {
                match mark {
                    Mark::Revised { call } => calls.push(call),
                    Mark::Decided(decision) => is_changed |= decision.note.blank(eraser),
                    Mark::Waits(backoff) => is_changed |= backoff.blank(eraser),
                    Mark::Approved { grant, .. } => is_changed |= grant.resolution.blank(eraser),
                    Mark::Value { value } => is_changed |= value.blank(eraser),
                    // Its turn has been cut off, and opens another.
                    Mark::Prompt(prompt) => {
                        is_changed |=
                            prompt.take_if(|it| serde_json::json!(it).blank(eraser)).is_some()
                    }
                    _ => {}
                }
            }
            calls.iter_mut().for_each(|call| call.is_erased |= has_other_context);
            is_changed |= each(calls, eraser);
        }
        eraser.pieces(&mut reply) | is_changed
    }
}

impl Blank for LogMessage {
    fn blank(&mut self, eraser: &Eraser) -> bool {
        let (mut json, mut is_changed) = (self.value(), false);
        if let Some(parts) = json.get_mut("content").and_then(Value::as_array_mut) {
            // A provider takes reasoning only as it was signed, and some signatures repeat it.
            let count = parts.len();
            let has_text = |part: &Value| {
                ["thinking", "thinkingSignature"].iter().any(|it| part[it].clone().blank(eraser))
            };
            parts.retain(|part| !has_text(part));
            is_changed |= parts.len() < count;
            for part in parts {
                if let Some(Value::String(text)) = part.get_mut("text")
                    && Seal::read(text).is_none()
                {
                    is_changed |= eraser.within(text, note::free_text(text));
                }
                for name in ["arguments", "partialArgs", "partialJson"] {
                    is_changed |= each(part.get_mut(name), eraser);
                }
            }
        } else {
            is_changed |= each(json.get_mut("content"), eraser);
        }
        for pointer in ["/errorMessage", "/details", "/diagnostics", "/metadata/compaction/summary"]
        {
            is_changed |= each(json.pointer_mut(pointer), eraser);
        }
        if is_changed && let Some(blanked) = Self::read(&json.to_string()) {
            *self = blanked;
        }
        is_changed
    }
}

impl Blank for Version {
    fn blank(&mut self, eraser: &Eraser) -> bool {
        let mut is_changed = each(self.commit.as_mut().map(|(_, subject)| subject), eraser);
        if let Some(content) = &mut self.content {
            is_changed |= blank_note(content, eraser);
        }
        let path: Vec<_> = self.path.split('/').map(|name| blank_name(name, eraser)).collect();
        let path = path.join("/");
        is_changed | (std::mem::replace(&mut self.path, path) != self.path)
    }
}

/// The frontmatter keeps its fences and its keys, which Letta demands.
fn blank_note(content: &mut String, eraser: &Eraser) -> bool {
    let end =
        content.strip_prefix("---\n").and_then(|rest| rest.find("\n---")).map_or(0, |at| at + 8);
    let mut is_changed = eraser.within(content, end..content.len());
    let (mut values, mut start) = (Vec::new(), 0);
    for line in content.get(..end).unwrap_or_default().split_inclusive('\n') {
        let key = line.find(':').filter(|_| !line.starts_with([' ', '\t'])).map_or(0, |at| at + 1);
        values.extend(
            (line.trim_end() != "---")
                .then_some(start + key..start + line.trim_end().len().max(key)),
        );
        start += line.len();
    }
    for value in values.into_iter().rev() {
        is_changed |= eraser.within(content, value);
    }
    is_changed
}

/// A name that had the text gets a digest, so that two files never come to share one.
fn blank_name(name: &str, eraser: &Eraser) -> String {
    let (stem, extension) = name.strip_suffix(".md").map_or((name, ""), |stem| (stem, ".md"));
    // A name seldom has a space where the text does.
    let mut words = stem.replace(['-', '_'], " ");
    let is_kept = [INDEX, "system"].contains(&name) || stem.starts_with(BLANK);
    match !is_kept && (eraser.text(&mut stem.to_owned()) || eraser.text(&mut words)) {
        true => format!("{BLANK}-{}{extension}", short_hash(name).split_off(24)),
        false => name.to_owned(),
    }
}

#[test]
fn a_note_keeps_the_form_that_letta_demands() {
    let content = "---\nname: ann name\ndescription: Name\n---\nHer name --- is".to_owned();
    let mut version = Version::new("my-name/name.md", Some(content), Default::default());
    assert!(version.blank(&Eraser::new("name").unwrap()));
    assert_eq!(
        version.content.as_deref(),
        Some("---\nname: ann ███\ndescription: ███\n---\nHer ███ --- is")
    );
    assert!(!version.path.contains("name") && version.path.ends_with(".md"), "{}", version.path);
    assert!(
        version.blank(&Eraser::new("---").unwrap())
            && version.content.unwrap().starts_with("---\n")
    );
}
