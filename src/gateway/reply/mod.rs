//! The repairs of a model's streamed reply, as a pure function of its bytes.
//!
//! Text passes at once. Calls are held back until the reply has ended, since only then is it known
//! whether they are whole. If they all are, their bytes pass as they came. Otherwise they are written
//! anew, with a mark in place of each broken one. A reply that fails gives Letta no call at all.

mod calls;
mod chat;
mod gemini;
mod messages;
mod responses;
mod sse;
#[cfg(test)]
mod tests;
mod think;
mod written_call;

use std::{collections::HashSet, time::Duration};

use axum::body::Bytes;
use serde_json::json;

pub(super) use self::calls::{UNSENT_ID, comparable_id};
use self::{calls::Call, sse::Event};
use super::{fault::Fault, format::Format};
use crate::{
    letta::protocol::mark::Nature,
    types::{event::Usage, failure::ModelFailureKind, nesting::ArgumentLimits},
};

const MAX_REPLY_BYTES: usize = 256 << 20;
const MAX_CALLS: usize = 1_000;
/// No provider sends so many events before it refuses a request.
const OPENING_EVENTS: usize = 20;
/// Keeps Letta waiting for a reply that is being held back.
pub(super) const HEARTBEAT: &[u8] = b":\n\n";
pub(super) const HEARTBEAT_EVERY: Duration = Duration::from_secs(15);
/// The `format` of a reasoning detail that stands for a chat call's `extra_content`.
pub(super) const CALL_EXTRA: &str = "letta-agent-extra-content";

/// What a reply's request says about it.
#[derive(Clone, Debug, Default)]
pub(crate) struct Expected {
    /// The [comparable](comparable_id) ids of the conversation's calls so far.
    pub used_ids: HashSet<String>,
    /// Whether it answers a user's message, and so may not be empty.
    pub must_answer: bool,
    /// The names of the tools on offer.
    pub tools: Vec<String>,
    /// Whether the model's template is thought to write the opening `<think>`.
    pub begins_in_thought: bool,
    /// Whether Letta reads it with its client for Mistral, which takes reasoning only as content.
    pub is_mistrals: bool,
    /// The most tokens that the request lets the model write.
    pub output_limit: Option<u64>,
    pub arguments: ArgumentLimits,
}

pub(crate) struct Reply {
    events: sse::Decoder,
    dialect: Box<dyn Dialect>,
    step: Step,
    expected: Expected,
    received: usize,
    events_read: usize,
    is_whole: bool,
}

/// What differs between the formats.
trait Dialect: Send + Sync {
    /// Notes what the event says, and passes it on or holds it back.
    fn read(&mut self, event: Event, step: &mut Step) -> Result<(), Fault>;

    /// Passes on any text that it has kept, now that nothing more will come.
    fn flush(&mut self, _step: &mut Step) {}

    /// The events of a whole call. `position` is its place among the step's calls.
    fn write_call(&self, call: &Call, position: usize) -> Vec<u8>;

    /// The events that have Letta keep what it would drop of the step's calls.
    fn write_extras(&self, _calls: &[Call]) -> Vec<u8> {
        Vec::new()
    }

    /// Whether the reply began within its reasoning, if that was not as expected.
    fn began_in_thought(&self) -> Option<bool> {
        None
    }
}

/// What the model has said so far.
#[derive(Default)]
struct Step {
    /// Ready for Letta.
    output: Vec<u8>,
    held: Vec<Held>,
    calls: Vec<Call>,
    /// Whether Letta might put the held events together into other calls than `calls`.
    is_irregular: bool,
    text: String,
    has_text: bool,
    refusal: String,
    usage: Option<Usage>,
    stop: Option<Stop>,
    /// The event that closes the stream, once it has come.
    last: Option<Vec<u8>>,
}

struct Held {
    bytes: Vec<u8>,
    /// For an event of a call: what is left of it if the calls are written anew.
    remainder: Option<Vec<u8>>,
    /// How many calls had begun by then.
    calls_begun: usize,
}

/// Why the model stopped.
enum Stop {
    Finished,
    OutputLimit,
    Failed(Fault),
}

impl Step {
    /// Passes an event that holds text, ahead of any call.
    fn pass_now(&mut self, bytes: &[u8]) {
        self.output.extend_from_slice(bytes);
    }

    /// Passes an event in its turn: at once, unless a call before it is being held.
    fn pass(&mut self, bytes: Vec<u8>) {
        match self.held.is_empty() {
            true => self.pass_now(&bytes),
            false => self.held.push(Held { bytes, remainder: None, calls_begun: self.calls.len() }),
        }
    }

    fn hold_call_event(&mut self, bytes: Vec<u8>, remainder: Vec<u8>) {
        self.held.push(Held { bytes, remainder: Some(remainder), calls_begun: self.calls.len() });
    }

    fn begin_call(&mut self, call: Call) -> Result<(), Fault> {
        if self.calls.len() == MAX_CALLS {
            let message = format!("the reply is over the gateway's limit of {MAX_CALLS} calls");
            return Err(Fault::lasting(message));
        }
        self.calls.push(call);
        Ok(())
    }

    fn note_text(&mut self, text: Option<&str>) {
        self.text.extend(text);
        self.has_text |= text.is_some_and(|text| !text.trim().is_empty());
    }
}

impl Stop {
    fn filtered() -> Self {
        let message = "the provider's content filter stopped the reply";
        Self::Failed(Fault::new(ModelFailureKind::ContentFilter, Nature::Lasting, message))
    }
}

fn refusal(text: &str) -> Fault {
    let text = if text.trim().is_empty() { "the model declined to answer" } else { text };
    Fault::new(ModelFailureKind::Refusal, Nature::Lasting, text)
}

impl Reply {
    pub(crate) fn new(format: Format, expected: Expected) -> Self {
        let dialect: Box<dyn Dialect> = match format {
            Format::Chat => Box::new(chat::Chat::new(&expected)),
            Format::Messages => Box::<messages::Messages>::default(),
            Format::Responses => Box::<responses::Responses>::default(),
            Format::Gemini => Box::<gemini::Gemini>::default(),
        };
        let (events, step) = (sse::Decoder::new(format), Step::default());
        Self { events, dialect, step, expected, received: 0, events_read: 0, is_whole: false }
    }

    /// Takes more of the provider's bytes. Once the reply is over, it says how it ended.
    pub(crate) fn push(&mut self, chunk: Bytes) -> Option<Result<(), Fault>> {
        self.received = self.received.saturating_add(chunk.len());
        if self.received > MAX_REPLY_BYTES {
            return Some(Err(Fault::too_large("the reply", MAX_REPLY_BYTES)));
        }
        match self.read(chunk) {
            Ok(()) => self.step.last.is_some().then(|| self.conclude()),
            Err(fault) => Some(Err(fault)),
        }
    }

    /// The provider's bytes have ended.
    pub(crate) fn finish(&mut self) -> Result<(), Fault> {
        if let Some(error) = self.events.bare_error() {
            return Err(Fault::of_error(None, &error));
        }
        // The last event may lack its blank line. If it lacks more than that, it is no event.
        match self.read(Bytes::from_static(b"\n\n")) {
            Err(fault) if fault == sse::unreadable() => Err(broke_off()),
            read => read.and_then(|()| self.conclude()),
        }
    }

    /// The bytes that are ready for Letta.
    pub(crate) fn take_output(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.step.output)
    }

    /// Whether the model has begun its answer.
    pub(crate) fn has_begun(&self) -> bool {
        self.step.has_text || !self.step.calls.is_empty()
    }

    /// Whether the model has begun its answer or its reasoning.
    pub(crate) fn is_under_way(&self) -> bool {
        self.has_begun() || self.events_read > OPENING_EVENTS
    }

    pub(crate) fn has_calls(&self) -> bool {
        !self.step.calls.is_empty()
    }

    /// Its answer so far, without reasoning.
    pub(crate) fn text(&self) -> &str {
        &self.step.text
    }

    /// Whether it has ended, and the model chose to end it.
    pub(crate) fn is_whole(&self) -> bool {
        self.is_whole
    }

    /// Whether it began within its reasoning, if that was not as expected.
    pub(crate) fn began_in_thought(&self) -> Option<bool> {
        self.dialect.began_in_thought()
    }

    /// What the provider has billed so far, if it has said.
    pub(crate) fn usage(&self) -> Option<Usage> {
        self.step.usage.map(|usage| Usage { steps: 1, ..usage })
    }

    fn read(&mut self, mut chunk: Bytes) -> Result<(), Fault> {
        while self.step.last.is_none()
            && let Some(event) = self.events.next(&mut chunk)?
        {
            self.events_read += 1;
            self.dialect.read(event, &mut self.step)?;
        }
        Ok(())
    }

    fn conclude(&mut self) -> Result<(), Fault> {
        self.dialect.flush(&mut self.step);
        let step = &mut self.step;
        let finished = match step.stop.take().ok_or_else(broke_off)? {
            _ if !step.refusal.trim().is_empty() => return Err(refusal(&step.refusal)),
            Stop::Failed(fault) => return Err(fault),
            Stop::Finished => true,
            Stop::OutputLimit => false,
        };
        if finished && self.expected.must_answer && !step.has_text && step.calls.is_empty() {
            let message = "the reply has no text and no call";
            return Err(Fault::new(ModelFailureKind::EmptyReply, Nature::Passing, message));
        }

        // Some providers say that the model stopped by itself even when the limit cut it off.
        let spent = step.usage.map(|usage| usage.output_tokens);
        self.is_whole = finished
            && spent.zip(self.expected.output_limit).is_none_or(|(spent, limit)| spent < limit);
        let repaired = calls::repair(&mut step.calls, self.is_whole, &mut self.expected);
        let mut written = 0;
        for Held { bytes, remainder, calls_begun } in std::mem::take(&mut step.held) {
            let Some(remainder) = remainder.filter(|_| repaired || step.is_irregular) else {
                step.output.extend(bytes);
                continue;
            };
            step.output.extend(remainder);
            for (position, call) in step.calls.iter().enumerate().take(calls_begun).skip(written) {
                step.output.extend(self.dialect.write_call(call, position));
            }
            written = calls_begun;
        }
        step.output.extend(self.dialect.write_extras(&step.calls));
        self.step.output.extend(self.step.last.take().unwrap_or_default());
        Ok(())
    }
}

fn broke_off() -> Fault {
    Fault::passing("the provider's reply broke off")
}

/// A whole reply with only this text, and no usage.
pub(super) fn of_text(format: Format, text: &str) -> Vec<u8> {
    let events = match format {
        Format::Chat => {
            vec![json!({"choices": [{"delta": {"content": text}, "finish_reason": "stop"}]})]
        }
        Format::Messages => vec![
            json!({"type": "message_start", "message": {"id": "msg_summary", "usage": {}}}),
            json!({"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}}),
            json!({"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": text}}),
            json!({"type": "content_block_stop", "index": 0}),
            json!({"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": {}}),
            json!({"type": "message_stop"}),
        ],
        Format::Responses => {
            let content = json!([{"type": "output_text", "text": text}]);
            let item = json!({"type": "message", "id": "msg_summary", "content": content});
            vec![
                json!({"type": "response.output_item.done", "output_index": 0, "item": item}),
                json!({"type": "response.completed", "response": {"status": "completed"}}),
            ]
        }
        Format::Gemini => {
            let content = json!({"role": "model", "parts": [{"text": text}]});
            vec![json!({"candidates": [{"content": content, "finishReason": "STOP"}]})]
        }
    };
    events.iter().flat_map(sse::write_typed).collect()
}

/// The event that makes Letta fail a reply with this text.
pub(super) fn error_event(format: Format, text: &str) -> Vec<u8> {
    if format == Format::Gemini {
        return gemini::error_event(text);
    }
    let mut event = json!({"type": "error", "message": text, "error": {"message": text}});
    if format != Format::Chat {
        return sse::write("error", &event);
    }
    // Letta's client for Mistral overlooks an error, but quotes a reason to stop that it doesn't know.
    event["choices"] = json!([{"delta": {}, "finish_reason": text}]);
    sse::write("", &event)
}

/// A count in a provider's usage, which is zero if it is missing.
fn count(value: &serde_json::Value) -> u64 {
    value.as_u64().unwrap_or(0)
}

/// The index of a block or an item, as JavaScript reads it: `1.0` is `1`.
fn read_index(value: &serde_json::Value) -> Result<Option<u64>, Fault> {
    match value.as_f64() {
        // Calls that are written anew take the indexes above it, and those have to stay distinct.
        Some(index) if index > f64::from(u32::MAX) => {
            Err(Fault::passing("the provider sent an index that is out of range"))
        }
        index => Ok(index.filter(|n| *n >= 0.0 && n.fract() == 0.0).map(|n| n as u64)),
    }
}
