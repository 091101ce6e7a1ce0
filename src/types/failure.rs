//! Why a model failed, in a form that a host can branch on.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// What the model's provider said when a turn failed. See
/// [`Error::model_failure`](crate::Error::model_failure).
///
/// A refusal's words are also the outcome's text. When a request is made again with no
/// `Retry-After`, the first three retries are [events](crate::Event::Retry). An empty reply to a
/// follow-up turn is no failure.
///
/// If the model never answered, later requests leave out the turn's input, but keep what the turn
/// told the model of earlier calls and decisions.
///
/// ```
/// use letta_agent::{Error, ModelFailureKind};
///
/// fn for_customer(error: &Error) -> &str {
///     match error.model_failure() {
///         Some(failure) if failure.kind == ModelFailureKind::Refusal => &failure.message,
///         Some(failure) if failure.kind == ModelFailureKind::RateLimit => "We are busy just now.",
///         _ => "Something went wrong.",
///     }
/// }
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ModelFailure {
    /// What kind of failure it was.
    pub kind: ModelFailureKind,
    /// The HTTP status, if the provider refused the request itself.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub status: Option<u16>,
    /// The provider's message or the model's refusal, cut at 1,000 bytes. If there was neither, it
    /// says what happened.
    pub message: String,
    /// How long the provider last asked to be left alone.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub retry_after: Option<Duration>,
}

/// The kinds of [`ModelFailure`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ModelFailureKind {
    /// The model declined to answer.
    Refusal,
    /// The provider's filter stopped the request or the reply.
    ContentFilter,
    /// The provider doesn't accept the API key.
    BadKey,
    /// A rate limit or a quota is used up.
    RateLimit,
    /// The reply was cut at the output limit.
    OutputLimit,
    /// The model kept answering a user's message with nothing.
    EmptyReply,
    /// The provider refused a picture, or the model can't see. Later turns go without that picture.
    ImageRefused,
    /// The turn's own input, or a tool's result, doesn't fit the model's context.
    InputTooLong,
    /// Anything else, or a kind from a newer release.
    #[serde(other)]
    Other,
}

impl ModelFailure {
    pub(crate) fn new(kind: ModelFailureKind, message: impl Into<String>) -> Self {
        Self { kind, status: None, message: message.into(), retry_after: None }
    }

    /// The status and the message on one line.
    pub(crate) fn summary(&self) -> String {
        match self.status {
            Some(status) => format!("{status} {}", self.message),
            None => self.message.clone(),
        }
    }
}
