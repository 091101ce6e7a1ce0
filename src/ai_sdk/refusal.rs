//! What a client is told when something fails. The crate's own messages are for the host.

use std::fmt;

use crate::types::{
    error::{Error, ErrorKind},
    failure::ModelFailureKind,
};

/// A request that isn't served: an HTTP status, and a message that is fit for a customer.
///
/// Send the message as the plain text of the response, which the SDK shows as its error. One that
/// was made from an [`Error`] has that as its [`source`](std::error::Error::source).
///
/// ```
/// use letta_agent::ai_sdk::Refusal;
///
/// let refusal = Refusal::new(401, "Please sign in.");
/// assert_eq!((refusal.status(), refusal.to_string().as_str()), (401, "Please sign in."));
/// ```
#[derive(Clone, Debug)]
pub struct Refusal {
    status: u16,
    message: String,
    source: Option<Error>,
}

impl Refusal {
    /// Refuses with this status, from 400 to 599. Any other becomes 500.
    pub fn new(status: u16, message: impl Into<String>) -> Self {
        let status = if (400..600).contains(&status) { status } else { 500 };
        Self { status, message: message.into(), source: None }
    }

    /// The HTTP status.
    pub fn status(&self) -> u16 {
        self.status
    }
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        let (status, message) = describe(&error);
        Self { status, message, source: Some(error) }
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Refusal {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.source.as_ref().map(|source| source as _)
    }
}

/// Only the messages about the client's own input are passed on. Others can name paths, replicas
/// and providers.
pub(super) fn describe(error: &Error) -> (u16, String) {
    use ErrorKind as Kind;
    use ModelFailureKind as Failure;
    let (status, words) = match (error.kind(), error.model_failure().map(|failure| failure.kind)) {
        (Kind::InvalidInput | Kind::InvalidResponse, _) => return (400, sentence(error)),
        (Kind::ImageUnsupportedType, _) => {
            (400, "Only PNG, JPEG, GIF and WebP images can be sent.")
        }
        (Kind::ImageInvalid, _) => (400, "That image can't be read. Please choose another."),
        (Kind::ImageRemoteUrl, _) => (400, "Please attach the image itself, and not a link to it."),
        (Kind::ImageTooLarge, _) => (400, "That image is too large. Please choose a smaller one."),
        (Kind::ImagesTooMany | Kind::ImagesTooLarge, _) => {
            (400, "That is too much for one message. Please send fewer images.")
        }
        (Kind::NotFound, _) => (404, "That is no longer there. Please reload the page."),
        (Kind::KeyConflict, _) => (409, "That message was already sent with other content."),
        (Kind::Archived, _) => (409, "This conversation is closed."),
        (Kind::Busy, _) => (409, "This conversation is busy. Please try again in a moment."),
        (Kind::BudgetExhausted, _) => (429, "The usage limit has been reached."),
        (Kind::StepLimit | Kind::TokenLimit | Kind::ToolCallLimit, _)
        | (_, Some(Failure::OutputLimit)) => (500, "The reply reached its limit and was stopped."),
        (_, Some(Failure::Refusal | Failure::ContentFilter)) => {
            (500, "The assistant can't help with that.")
        }
        (_, Some(Failure::ImageRefused)) => (500, "The assistant couldn't look at that image."),
        (_, Some(Failure::InputTooLong)) => (500, "That message is too long. Please shorten it."),
        (_, Some(Failure::RateLimit)) => (503, "The assistant is busy. Please try again shortly."),
        (Kind::Interrupted, _) => (503, "The reply was interrupted."),
        (kind, _) if error.is_retryable() || kind == Kind::ShutDown => {
            (503, "The assistant can't be reached just now. Please try again.")
        }
        _ => (500, "Something went wrong on our side."),
    };
    (status, words.to_owned())
}

fn sentence(error: &Error) -> String {
    let message = error.to_string();
    let mut letters = message.strip_prefix("invalid response: ").unwrap_or(&message).chars();
    letters.next().into_iter().flat_map(char::to_uppercase).chain(letters).chain(['.']).collect()
}
