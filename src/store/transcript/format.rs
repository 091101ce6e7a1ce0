//! A transcript, and the lines that a store keeps of it.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::types::{
    error::{Error, ErrorKind, Result},
    event::Usage,
    message::{Message, Part, Role, Status, ToolCall},
};

const VERSION: u64 = 1;
/// serde_json writes any depth but reads only 128, so deeper arguments are kept as text.
const MAX_ARGUMENT_DEPTH: usize = 100;

/// The host's complete record of a conversation, which outlives Letta's compaction.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Transcript {
    /// Whose it is. A runtime writes the id that Letta first gave the agent.
    pub owner: Option<String>,
    /// The model of the latest turn.
    pub model: Option<String>,
    /// The turns, oldest first. Any that are in flight come last.
    pub turns: Vec<TranscriptTurn>,
}

impl Transcript {
    /// The messages of all turns, oldest first.
    pub fn messages(&self) -> impl DoubleEndedIterator<Item = &Message> {
        self.turns.iter().flat_map(|turn| &turn.messages)
    }
}

/// One turn of a [`Transcript`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct TranscriptTurn {
    /// Unique to this turn.
    pub id: String,
    /// The key that it was sent under. An [imported](crate::Conversation::import) turn has none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub key: Option<String>,
    /// How it ended; `None` while it is in flight.
    #[serde(default)]
    pub status: Option<Status>,
    /// What went wrong.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
    /// The tokens that it used. `None` while it is in flight, or if an earlier release recorded it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub usage: Option<Usage>,
    /// The user's message as typed, then the reply. Images are references, without their bytes.
    pub messages: Vec<Message>,
    /// The call of an earlier turn whose end this one told the model of.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) ended_call: Option<ToolCall>,
}

impl TranscriptTurn {
    /// Its key or, if it was imported, its id.
    pub(crate) fn name(&self) -> &str {
        self.key.as_deref().unwrap_or(&self.id)
    }

    pub(crate) fn time(&self) -> Option<std::time::SystemTime> {
        self.messages.iter().find_map(|message| message.time)
    }

    /// A turn that came from elsewhere, and so has no key.
    pub(crate) fn imported(id: String, messages: Vec<Message>) -> Self {
        let status = Some(Status::Completed);
        Self { id, key: None, status, error: None, usage: None, messages, ended_call: None }
    }

    /// Whether it failed before the model had said anything, so that the model is no longer sent it.
    pub(crate) fn failed_unanswered(&self) -> bool {
        self.status == Some(Status::Failed) && self.messages.iter().all(|it| it.role == Role::User)
    }
}

#[derive(Serialize, Deserialize)]
pub(super) struct Header {
    version: u64,
    pub owner: Option<String>,
    model: Option<String>,
}

/// Each line names its model, so that a change of model rewrites nothing.
#[derive(Serialize, Deserialize)]
struct Line {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    model: Option<String>,
    turn: TranscriptTurn,
}

pub(super) fn encode_header(owner: &str, model: Option<&str>) -> Result<String> {
    let model = model.map(str::to_owned);
    encode(&Header { version: VERSION, owner: Some(owner.to_owned()), model })
}

pub(super) fn encode_turn(mut turn: TranscriptTurn, model: Option<&str>) -> Result<String> {
    for part in turn.messages.iter_mut().flat_map(|message| &mut message.parts) {
        match part {
            Part::Image { image } => image.data = None,
            Part::ToolCall { call } if nests_beyond(&call.arguments, MAX_ARGUMENT_DEPTH) => {
                call.arguments = call.arguments.to_string().into();
            }
            _ => {}
        }
    }
    encode(&Line { model: model.map(str::to_owned), turn })
}

fn nests_beyond(value: &Value, depth: usize) -> bool {
    let beyond = |inner| depth == 0 || nests_beyond(inner, depth - 1);
    match value {
        Value::Array(items) => items.iter().any(beyond),
        Value::Object(fields) => fields.values().any(beyond),
        _ => false,
    }
}

fn encode(value: &impl Serialize) -> Result<String> {
    serde_json::to_string(value).map_err(|error| {
        let message = format!("can't encode the turn for its transcript: {error}; check the clock");
        Error::new(ErrorKind::Store, message)
    })
}

pub(super) fn decode_header(place: &str, line: &str) -> Result<Header> {
    // Read by itself, since another version may give the other fields other shapes.
    #[derive(Deserialize)]
    struct Versioned {
        version: u64,
    }
    let corrupt = |error| Error::corrupt(place, format_args!("its header: {error}"));
    match serde_json::from_str::<Versioned>(line).map_err(corrupt)?.version {
        VERSION => serde_json::from_str(line).map_err(corrupt),
        other => Err(Error::newer_format(place, other)),
    }
}

pub(super) fn decode(place: &str, lines: &[String]) -> Result<Transcript> {
    let (header, lines) =
        lines.split_first().ok_or_else(|| Error::corrupt(place, "it is empty"))?;
    let Header { owner, mut model, .. } = decode_header(place, header)?;
    let mut turns = Vec::<TranscriptTurn>::new();
    let mut positions = HashMap::new();
    for (line, number) in lines.iter().zip(2..) {
        let line = decode_line(place, line, number)?;
        model = line.model.or(model);
        let position = *positions.entry(line.turn.id.clone()).or_insert(turns.len());
        match turns.get_mut(position) {
            None => turns.push(line.turn),
            Some(earlier) if earlier.status.is_none() => *earlier = line.turn,
            Some(_) => {}
        }
    }
    // Turns run in order, so a mark that a finished turn has overtaken was never sent.
    let in_flight = turns.iter().rev().take_while(|turn| turn.status.is_none()).count();
    let in_flight = turns.split_off(turns.len() - in_flight);
    turns.retain(|turn| turn.status.is_some());
    turns.extend(in_flight);
    Ok(Transcript { owner, model, turns })
}

/// The lines with their turns changed, unless `change` says of each that it is as it was.
pub(super) fn rewrite(
    place: &str,
    mut lines: Vec<String>,
    change: impl Fn(&mut TranscriptTurn) -> bool,
) -> Result<Option<Vec<String>>> {
    lines.first().map(|header| decode_header(place, header)).transpose()?;
    let mut is_changed = false;
    for (text, number) in lines.iter_mut().zip(1..).skip(1) {
        let mut line = decode_line(place, text, number)?;
        if change(&mut line.turn) {
            (*text, is_changed) = (encode(&line)?, true);
        }
    }
    Ok(is_changed.then_some(lines))
}

fn decode_line(place: &str, line: &str, number: usize) -> Result<Line> {
    serde_json::from_str(line)
        .map_err(|error| Error::corrupt(place, format_args!("record {number}: {error}")))
}
