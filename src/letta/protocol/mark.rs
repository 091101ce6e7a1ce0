//! What a host and a gateway tell each other through Letta, which stands between them.
//!
//! Each mark sits where no user, tool, memory file or model can put one:
//!
//! | Mark | Goes to | Place |
//! |---|---|---|
//! | [`Directive`] | the gateway | the description of a tool with a reserved name |
//! | [`BrokenCall`] | the host | a call of that tool; a model's own call of it is wrapped in another |
//! | a [seal](super::seal) | the gateway | the start of each input |
//! | a call's new id | the host | the id; a provider's id of the same form is wrapped in another |
//! | [`Report`] | the host | the start of an error's text |
//! | [`SummaryMark`] | both | the end of the summary |
//! | [`REASONING_ENDS`] | both | a reply's text, where a model can only take back its own words |

use std::collections::BTreeMap;

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::frame::{Delta, Frame};
use crate::types::{
    event::Usage,
    failure::ModelFailure,
    ids::{hex, random_id},
    nesting::{ArgumentLimits, MAX_STEP_ARGUMENT_BYTES, depth_of_text},
};

/// The reserved tool. No model is shown it, and nothing runs under its name.
pub(crate) const GATEWAY_TOOL: &str = "letta_agent_gateway";

/// What a host tells the gateway with each of a conversation's requests. Unlike a part of the
/// input, a tool is never stored in history and is never lost to compaction.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Directive {
    /// Names the requests that a cancel closes. The host takes a new one after each cancel.
    pub ticket: String,
    /// Whether the model is to see Letta's reminders about the machine.
    pub shows_machine: bool,
    /// Whether the host sees to an outage itself, so that a refused request isn't made again.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub fails_fast: bool,
    /// Whether the gateway is to keep what it sends, until the host takes it.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub keeps_requests: bool,
    pub output_limit: Option<u32>,
    pub context_window: Option<u32>,
    /// The agent's window, if Letta has been given a wider one and so never compacts by itself.
    pub hidden_window: Option<u64>,
    pub temperature: Option<f64>,
    pub top_p: Option<f64>,
    pub arguments: ArgumentLimits,
    /// By tool, the keywords that its schema's `$ref`s point into.
    pub definitions: BTreeMap<String, Map<String, Value>>,
    pub memory: AddedMemory,
}

/// The files that are always shown and that Letta doesn't have, as the end of the system prompt.
///
/// Letta reads a conversation's tools once in a turn. So in the middle of one, a host posts the gateway
/// the new text under the same id.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct AddedMemory {
    pub id: String,
    pub text: String,
}

/// Stands in for a call that must not run. Under the reserved name, it is harmless even to a client
/// that knows nothing of marks.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct BrokenCall {
    pub tool: String,
    pub flaw: Flaw,
    /// The start of the arguments, as the model wrote them.
    pub sent: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Flaw {
    Cut,
    /// It holds an integer that JavaScript would round.
    Rounded,
    /// It calls the reserved tool.
    Reserved,
    TooLarge,
    TooDeep,
    /// It was written out in the reply's text, where the server didn't recognise it.
    InText,
    #[serde(other)]
    Malformed,
}

impl Flaw {
    /// Holds a call's arguments against the limits. `step_bytes` counts those that have passed.
    pub(crate) fn of_size(
        json: &str,
        limits: ArgumentLimits,
        step_bytes: &mut usize,
    ) -> Option<Self> {
        if json.len() > limits.bytes || *step_bytes + json.len() > MAX_STEP_ARGUMENT_BYTES {
            return Some(Self::TooLarge);
        }
        if depth_of_text(json) > limits.depth {
            return Some(Self::TooDeep);
        }
        *step_bytes += json.len();
        None
    }
}

/// How much of a broken call's arguments the host is shown.
const SHOWN_BYTES: usize = 2_000;

impl BrokenCall {
    pub(crate) fn new(tool: String, flaw: Flaw, arguments: &str) -> Self {
        let shown = (0..=SHOWN_BYTES).rev().find_map(|end| arguments.get(..end));
        Self { tool, flaw, sent: shown.unwrap_or_default().to_owned() }
    }

    /// `None` unless the call is of the reserved tool.
    pub(crate) fn read(name: &str, arguments: &Value) -> Option<Self> {
        let unread =
            || Self { tool: name.to_owned(), flaw: Flaw::Reserved, sent: arguments.to_string() };
        (name == GATEWAY_TOOL).then(|| Self::deserialize(arguments).unwrap_or_else(|_| unread()))
    }
}

const ID_PREFIX: &str = "lag_";
/// The strictest providers take ids of exactly nine letters and digits.
const ID_LENGTH: usize = 9;

/// A new id for a call, from which [`provider_id`] gets the old one back.
pub(crate) fn new_call_id(old: &str) -> String {
    let mut unique = random_id();
    unique.truncate(ID_LENGTH);
    format!("{ID_PREFIX}{unique}{}", BASE64_URL_SAFE_NO_PAD.encode(old))
}

/// For an id from [`new_call_id`]: the part that is unique, which is all that a provider is sent.
pub(crate) fn unique_part(id: &str) -> Option<&str> {
    id.strip_prefix(ID_PREFIX)?.get(..ID_LENGTH)
}

/// The id that the provider gave the call which Letta knows by `id`.
pub(crate) fn provider_id(id: &str) -> String {
    // For OpenAI's Responses, Letta joins the call's id and its item's with a bar.
    let (call, item) = id.split_at(id.find('|').unwrap_or(id.len()));
    let old = || {
        let encoded = call.strip_prefix(ID_PREFIX)?.get(ID_LENGTH..)?;
        String::from_utf8(BASE64_URL_SAFE_NO_PAD.decode(encoded).ok()?).ok()
    };
    old().map_or_else(|| id.to_owned(), |old| old + item)
}

/// How one request to a provider failed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Report {
    /// Letta repeats an error in several frames, and its tokens must count once.
    pub id: String,
    pub failure: ModelFailure,
    pub nature: Nature,
    pub usage: Option<Usage>,
    /// The gateway's names for what the provider refuses in the conversation, for later
    /// [seals](super::seal::Seal::left_out).
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub refused: Vec<String>,
    /// Whether Letta has summarised or dropped something that the model has yet to read.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub lost_unread: bool,
    /// Set if it was a compaction that failed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub compaction: Option<Compaction>,
}

/// Letta may compact straight after a reply. If that fails, it doesn't say how the reply ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Compaction {
    /// Whether the conversation's last reply is known to be a whole answer.
    pub follows_answer: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Nature {
    /// Another try may succeed.
    Passing,
    /// The provider didn't answer at all.
    Unreachable,
    #[serde(other)]
    Lasting,
}

const REPORT_PREFIX: &str = "[gateway report ";

impl Report {
    /// It is in hex, since Letta decides what to do about an error by the words in it.
    pub(crate) fn mark(&self) -> String {
        format!("{REPORT_PREFIX}{}]", encode(self))
    }

    /// The first report in an error's text. What a provider said comes after it.
    pub(crate) fn find(text: &str) -> Option<Self> {
        decode(text.split_once(REPORT_PREFIX)?.1.split_once(']')?.0)
    }
}

impl Frame {
    /// Takes a gateway's report out of an error's text, with the run that it is about, and leaves
    /// words for people in its place.
    pub(crate) fn take_report(&mut self) -> Option<(Option<String>, Report)> {
        let (Self::Finished { run, error: Some(text), .. }
        | Self::Delta {
            run,
            delta: Delta::Retry { reason: text, .. } | Delta::Error { message: text, .. },
            ..
        }) = self
        else {
            return None;
        };
        let report = Report::find(text)?;
        *text = report.failure.summary();
        Some((run.clone(), report))
    }
}

/// Opens the mark on a summary. Users' text can't hold this tag, since the crate escapes it.
const USAGE_OPEN: &str = "<system-reminder>usage ";
const USAGE_CLOSE: &str = "</system-reminder>";

/// What the gateway adds to each summary.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct SummaryMark {
    /// Letta reports a compaction's tokens nowhere.
    #[serde(flatten)]
    pub usage: Usage,
    /// The turn of the input that the summarised messages end with.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub last_input: Option<String>,
}

impl SummaryMark {
    pub(crate) fn text(&self) -> String {
        format!("{USAGE_OPEN}{}{USAGE_CLOSE}", encode(self))
    }

    /// The mark at the very end of a summary, where only the gateway writes.
    pub(crate) fn ending(summary: &str) -> Option<Self> {
        decode(summary.strip_suffix(USAGE_CLOSE)?.rsplit_once(USAGE_OPEN)?.1)
    }

    /// The last mark in a message that quotes a summary.
    pub(crate) fn within(message: &str) -> Option<Self> {
        decode(message.rsplit_once(USAGE_OPEN)?.1.split_once(USAGE_CLOSE)?.0)
    }
}

/// Says that a reply's text so far, which has already been passed on, was the model's reasoning.
pub(crate) const REASONING_ENDS: &str = "<system-reminder>reasoning ends</system-reminder>";

/// A reply's text, without what [`REASONING_ENDS`] takes back.
pub(crate) fn answer_in(text: &str) -> &str {
    text.rsplit_once(REASONING_ENDS).map_or(text, |(_, answer)| answer)
}

/// A text that quotes summaries, without their marks.
pub(crate) fn without_usage_marks(text: &str) -> String {
    replace_summary_marks(text, |_| "")
}

pub(crate) fn replace_summary_marks(
    text: &str,
    with: impl Fn(SummaryMark) -> &'static str,
) -> String {
    let mut pieces = text.split(USAGE_OPEN);
    let mut plain = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        match piece.split_once(USAGE_CLOSE) {
            Some((hex, rest)) if hex.bytes().all(|byte| byte.is_ascii_hexdigit()) => {
                plain.extend([with(decode(hex).unwrap_or_default()), rest]);
            }
            _ => plain.extend([USAGE_OPEN, piece]),
        }
    }
    plain
}

fn encode(value: &impl Serialize) -> String {
    hex(&serde_json::to_vec(value).unwrap_or_default())
}

fn decode<T: serde::de::DeserializeOwned>(hex: &str) -> Option<T> {
    let byte = |at| u8::from_str_radix(hex.get(at..at + 2)?, 16).ok();
    let bytes: Option<Vec<u8>> = (0..hex.len()).step_by(2).map(byte).collect();
    serde_json::from_slice(&bytes?).ok()
}
