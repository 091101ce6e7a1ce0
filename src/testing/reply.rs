use std::time::Duration;

use serde_json::Value;
use tokio_util::sync::CancellationToken;

/// What a [`ScriptedModel`](super::ScriptedModel) does with one request, step by step. It is
/// written in whichever format the request came in.
///
/// ```
/// use letta_agent::testing::Reply;
///
/// // The model meant 12500, and ran out of tokens.
/// let cut = Reply::new().and_raw_call("call-1", "pay", r#"{"cents": 125"#).at_output_limit();
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Reply {
    pub(super) steps: Vec<Step>,
    pub(super) failure: Option<(u16, String)>,
    pub(super) retry_after: Option<Duration>,
    pub(super) end: End,
    pub(super) tokens: Tokens,
}

#[derive(Clone, Debug)]
pub(super) enum Step {
    Text(String),
    Reasoning(String),
    Call { id: Option<String>, name: String, arguments: String },
    Delay(Duration),
    Wait(Gate),
    Cut,
    Refusal(String),
    Raw(String),
}

/// Why the model stops.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum End {
    Finished,
    OutputLimit,
    Filtered,
    Refused,
    /// The steps are the whole stream.
    Unwritten,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Tokens {
    pub input: u64,
    pub cached: u64,
    pub output: u64,
}

impl Default for Reply {
    fn default() -> Self {
        Self {
            steps: Vec::new(),
            failure: None,
            retry_after: None,
            end: End::Finished,
            tokens: Tokens { input: 10, cached: 0, output: 5 },
        }
    }
}

impl Reply {
    /// An empty reply to add steps to.
    pub fn new() -> Self {
        Self::default()
    }

    /// A reply that starts with text.
    pub fn text(text: impl Into<String>) -> Self {
        Self::new().and_text(text)
    }

    /// A reply that starts with a tool call.
    pub fn call(name: impl Into<String>, arguments: Value) -> Self {
        Self::new().and_call(name, arguments)
    }

    /// An HTTP error. A 400 fails the turn at once, and a 429 or a 500 is tried again for a while.
    pub fn error(status: u16, message: impl Into<String>) -> Self {
        Self { failure: Some((status, message.into())), ..Self::new() }
    }

    /// The model declines to answer, with these words.
    pub fn refusal(text: impl Into<String>) -> Self {
        Self { end: End::Refused, ..Self::new() }.and(Step::Refusal(text.into()))
    }

    /// A stream of exactly these bytes, for what a provider sends against its own format.
    pub fn raw(events: impl Into<String>) -> Self {
        Self { end: End::Unwritten, ..Self::new() }.and(Step::Raw(events.into()))
    }

    /// Ends the reply as one that reached the output limit.
    pub fn at_output_limit(self) -> Self {
        Self { end: End::OutputLimit, ..self }
    }

    /// Ends the reply as one that the provider's content filter stopped.
    pub fn filtered(self) -> Self {
        Self { end: End::Filtered, ..self }
    }

    /// Gives an [error](Self::error) a `Retry-After` header.
    pub fn retry_after(self, wait: Duration) -> Self {
        Self { retry_after: Some(wait), ..self }
    }

    /// Streams one more piece of text.
    pub fn and_text(self, text: impl Into<String>) -> Self {
        self.and(Step::Text(text.into()))
    }

    /// Streams a piece of reasoning.
    pub fn and_reasoning(self, text: impl Into<String>) -> Self {
        self.and(Step::Reasoning(text.into()))
    }

    /// Adds a tool call with an id of its own. Several in one reply are parallel calls.
    pub fn and_call(self, name: impl Into<String>, arguments: Value) -> Self {
        self.and(Step::Call { id: None, name: name.into(), arguments: arguments.to_string() })
    }

    /// Adds a tool call with a chosen id, and arguments that need not be JSON.
    pub fn and_raw_call(
        self,
        id: impl Into<String>,
        name: impl Into<String>,
        arguments: impl Into<String>,
    ) -> Self {
        self.and(Step::Call { id: Some(id.into()), name: name.into(), arguments: arguments.into() })
    }

    /// Pauses the stream.
    pub fn and_delay(self, delay: Duration) -> Self {
        self.and(Step::Delay(delay))
    }

    /// Pauses the stream until the gate is opened.
    pub fn and_wait(self, gate: &Gate) -> Self {
        self.and(Step::Wait(gate.clone()))
    }

    /// Drops the connection in the middle of the stream.
    pub fn and_cut(self) -> Self {
        self.and(Step::Cut)
    }

    /// The tokens to report: uncached input, cached input and output. The default is 10, 0 and 5.
    pub fn usage(self, input: u64, cached: u64, output: u64) -> Self {
        Self { tokens: Tokens { input, cached, output }, ..self }
    }

    pub(super) fn may_refuse(&self) -> bool {
        self.failure.is_some() || matches!(self.end, End::Filtered | End::Refused | End::Unwritten)
    }

    fn and(mut self, step: Step) -> Self {
        self.steps.push(step);
        self
    }
}

/// Holds a model or a tool at a chosen point, so that a test waits on a condition and not a sleep.
///
/// It opens once, and its clones are the same gate.
#[derive(Clone, Debug, Default)]
pub struct Gate {
    reached: CancellationToken,
    opened: CancellationToken,
}

impl Gate {
    /// A closed gate.
    pub fn new() -> Self {
        Self::default()
    }

    /// Arrives at the gate, and waits for it to open.
    pub async fn pass(&self) {
        self.reached.cancel();
        self.opened.cancelled().await;
    }

    /// Waits until someone has arrived at the gate.
    pub async fn reached(&self) {
        self.reached.cancelled().await;
    }

    /// Opens the gate for good.
    pub fn open(&self) {
        self.opened.cancel();
    }
}
