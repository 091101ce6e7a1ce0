use std::collections::BTreeMap;

use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::Value;

use super::{
    error::{Error, ErrorKind, Result},
    event::{Event, Usage},
    ids::TurnKey,
    message::{Message, Role, Status, ToolCall},
};

/// How a turn ended and what it did. A turn that failed or was cancelled keeps what finished.
///
/// ```
/// # use letta_agent::{Status, Turn};
/// # async fn example(turn: Turn) -> letta_agent::Result<()> {
/// let outcome = turn.outcome().await;
/// match outcome.status {
///     Status::Completed => println!("{}", outcome.text),
///     _ if outcome.retryable => println!("Try again under a new key."),
///     _ => println!("{:?} after {} calls", outcome.error, outcome.tool_calls.len()),
/// }
/// # Ok(()) }
/// ```
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Outcome {
    /// The turn's key: the host's, or one that the crate made up.
    pub key: String,
    /// How it ended.
    pub status: Status,
    /// The reply, as far as it got. A blank line parts the texts of two model steps.
    pub text: String,
    /// The application's tool calls, in order, with their results.
    pub tool_calls: Vec<ToolCall>,
    /// The text and the calls together, in the order to display them.
    pub message: Message,
    /// Tokens, summed over the steps.
    pub usage: Usage,
    /// The models that answered, as `provider/model`, each with its share of those tokens. There
    /// are several if a [fallback](crate::AgentDefinitionBuilder::fallback_model) took over midway.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub models: BTreeMap<String, Usage>,
    /// Why it failed or was interrupted.
    pub error: Option<Error>,
    /// Whether it may have reached Letta or started a tool. If not, its key is free to be sent
    /// again, unless it was cancelled or is a [background turn](crate::guide::background).
    pub sent: bool,
    /// Whether a retry under a new key is safe and worth it: the cause is transient, no tool
    /// started, no call was parked, and the turn won't resume. Its error's
    /// [`is_retryable`](Error::is_retryable) says the same.
    pub retryable: bool,
    /// The typed result, if the input [asked for one](crate::Input::returning).
    #[serde(default, skip_serializing_if = "Option::is_none", deserialize_with = "even_null")]
    pub value: Option<Value>,
    /// Whether Letta had lost the conversation, so that the model knew its earlier turns only from
    /// a recap of the [transcript](crate::Conversation::transcript). After a rebuild, it is set in
    /// each turn that is sent until one has completed.
    ///
    /// The recap has the latest turns with their calls and results, but no pictures. It takes up to
    /// one byte for each token of the model's window, and at most 64 KiB. Keys, outcomes, parked
    /// calls and the transcript are unaffected. A loss is noticed at the first turn on a new
    /// connection, by comparison with the transcript, so with no transcript the loss of only the
    /// latest turns goes unnoticed.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub rebuilt: bool,
    /// Whether this is only where the handle stopped following a turn that
    /// [goes on later](crate::guide::recovery#turns-that-resume). It isn't recorded: the
    /// turn's key finds the real outcome.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub will_resume: bool,
}

// `null` is a valid result for an `Option<T>`, and differs from having none.
fn even_null<'de, D: serde::Deserializer<'de>>(from: D) -> Result<Option<Value>, D::Error> {
    Value::deserialize(from).map(Some)
}

impl Outcome {
    /// Whether the model is known to have seen the turn's input.
    pub(crate) fn was_answered(&self) -> bool {
        self.status == Status::Completed || !self.text.is_empty() || !self.tool_calls.is_empty()
    }

    /// Rules out a retry if a call may take effect, and has the error say the same as the outcome.
    /// `may_have_parked` is for a call that may be parked although it has no result yet.
    pub(crate) fn limit_retry(&mut self, may_have_parked: bool) {
        let may_take_effect = self.tool_calls.iter().any(|call| call.status.may_take_effect());
        self.retryable &= !(self.sent && (may_take_effect || may_have_parked));
        self.error = self.error.take().map(|error| error.retryable(self.retryable));
    }

    /// The outcome itself if the turn completed, and otherwise the reason that it didn't.
    ///
    /// # Errors
    ///
    /// [`Cancelled`](ErrorKind::Cancelled) for a cancelled turn, and otherwise its
    /// [`error`](Self::error):
    ///
    /// - [`Model`](ErrorKind::Model), [`ModelUnreachable`](ErrorKind::ModelUnreachable) or
    ///   [`UnknownModel`](ErrorKind::UnknownModel), if the model failed.
    /// - [`StepLimit`](ErrorKind::StepLimit), [`TokenLimit`](ErrorKind::TokenLimit),
    ///   [`ToolCallLimit`](ErrorKind::ToolCallLimit),
    ///   [`BudgetExhausted`](ErrorKind::BudgetExhausted) or [`Timeout`](ErrorKind::Timeout), if it
    ///   reached a limit.
    /// - [`Refused`](ErrorKind::Refused) or [`HookFailed`](ErrorKind::HookFailed), from the
    ///   definition's [hook](crate::AgentDefinitionBuilder::before_turn).
    /// - [`ImageInvalid`](ErrorKind::ImageInvalid), if Letta can't decode one of its pictures.
    /// - [`InvalidResult`](ErrorKind::InvalidResult), if the model handed in no valid typed result.
    /// - [`Interrupted`](ErrorKind::Interrupted), if the host stopped in the middle of it.
    /// - [`AgentMissing`](ErrorKind::AgentMissing), [`NotFound`](ErrorKind::NotFound),
    ///   [`DirectoryRefused`](ErrorKind::DirectoryRefused) or
    ///   [`InvalidConfig`](ErrorKind::InvalidConfig), if its agent, conversation or directory could
    ///   no longer be used.
    /// - One of the [errors of a runtime](crate::Runtime#errors), if Letta or a store failed.
    pub fn into_result(self) -> Result<Self> {
        match self.status {
            Status::Completed => Ok(self),
            _ => Err(self
                .error
                .unwrap_or_else(|| Error::new(ErrorKind::Cancelled, "the turn was cancelled"))),
        }
    }

    /// The typed result as a `T`.
    ///
    /// # Errors
    ///
    /// [`InvalidResult`](ErrorKind::InvalidResult), if the turn has no typed result, or it isn't a
    /// `T`.
    pub fn value_as<T: DeserializeOwned>(&self) -> Result<T> {
        let invalid = |message| Error::new(ErrorKind::InvalidResult, message);
        let value = self.value.as_ref().ok_or_else(|| {
            invalid("the turn has no typed result; ask for one with `Input::returning`".to_owned())
        })?;
        T::deserialize(value).map_err(|error| {
            invalid(format!(
                "the result is of another type ({error}); use the one that was asked for"
            ))
        })
    }
}

/// How a [`run_until`](crate::Conversation::run_until) ended, and what its rounds did.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct RunOutcome {
    /// The run's key: the host's, or one that the crate made up.
    pub key: String,
    /// Why it ended.
    pub end: RunEnd,
    /// Every round's outcome, in order, those from before a restart too.
    pub rounds: Vec<Outcome>,
    /// What the last check found unmet. It is also empty if no check got to finish.
    pub unmet: Vec<String>,
}

/// Why a [`run_until`](crate::Conversation::run_until) ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum RunEnd {
    /// The check passed.
    Complete,
    /// Its rounds were used up.
    Rounds,
    /// Its deadline came.
    Deadline,
    /// [Too many](crate::RunOptions::max_failures) rounds in a row failed or were interrupted.
    Failures,
    /// It was cancelled, or its running round was.
    Cancelled,
}

/// Why a turn ended.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Ending {
    Completed,
    Cancelled,
    Failed(Error),
    Interrupted(Error),
}

/// The sum of a turn's events. A live turn and recovery both make their outcome from one.
#[derive(Clone, Debug)]
pub(crate) struct Tally {
    pub text: String,
    pub message: Message,
    pub usage: Usage,
    models: BTreeMap<String, Usage>,
}

impl Tally {
    pub(crate) fn new(time: std::time::SystemTime) -> Self {
        let message = Message { role: Role::Assistant, parts: Vec::new(), time: Some(time) };
        Self { text: String::new(), message, usage: Usage::default(), models: BTreeMap::new() }
    }

    pub(crate) fn add(&mut self, event: &Event) {
        self.message.apply(event);
        match event {
            Event::Text { text } => self.text.push_str(text),
            Event::Retry { discarded, .. } => {
                if let Some(kept) = self.text.strip_suffix(discarded.as_str()) {
                    self.text.truncate(kept.len());
                }
            }
            Event::Usage { usage, model } => {
                self.usage += *usage;
                if !model.is_empty() {
                    *self.models.entry(model.clone()).or_default() += *usage;
                }
            }
            _ => {}
        }
    }

    pub(crate) fn into_outcome(self, key: &TurnKey, ending: Ending, sent: bool) -> Outcome {
        let (status, error) = match ending {
            Ending::Completed => (Status::Completed, None),
            Ending::Cancelled => (Status::Cancelled, None),
            Ending::Failed(error) => (Status::Failed, Some(error)),
            Ending::Interrupted(error) => (Status::Interrupted, Some(error)),
        };
        let mut outcome = Outcome {
            key: key.to_string(),
            status,
            text: self.text,
            retryable: error.as_ref().is_some_and(Error::is_retryable),
            tool_calls: self.message.tool_calls().cloned().collect(),
            message: self.message,
            usage: self.usage,
            models: self.models,
            error,
            sent,
            value: None,
            rebuilt: false,
            will_resume: false,
        };
        outcome.limit_retry(false);
        outcome
    }

    /// What a handle gets that can't follow its turn any further.
    pub(crate) fn into_suspension(self, key: &TurnKey, cause: &Error) -> Outcome {
        let message = format!("the turn will resume, so look it up by its key later: {cause}");
        let error = Error::new(ErrorKind::Interrupted, message).retryable(false);
        Outcome { will_resume: true, ..self.into_outcome(key, Ending::Interrupted(error), true) }
    }
}
