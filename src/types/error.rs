use std::{fmt, io, path::Path, sync::Arc};

use serde::{Deserialize, Serialize};

use super::failure::{ModelFailure, ModelFailureKind};

/// A result whose error is this crate's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Anything that goes wrong in this crate.
///
/// The message names the cause and the next step; branch on [`kind`](Self::kind). Two errors are
/// equal when their kind and message are. Serialising keeps everything but the source.
#[derive(Clone, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Error(Box<Details>);

#[derive(Clone, Serialize, Deserialize)]
struct Details {
    kind: ErrorKind,
    message: String,
    #[serde(default)]
    retryable: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    owner: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    model_failure: Option<ModelFailure>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    turn_in_doubt: Option<String>,
    #[serde(skip)]
    source: Option<Arc<dyn std::error::Error + Send + Sync>>,
}

macro_rules! error_kinds {
    ($($(#[$attribute:meta])* $kind:ident = $code:literal $(as $number:literal)?,)*) => {
        /// What kind of thing went wrong.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
        #[non_exhaustive]
        pub enum ErrorKind {
            $(#[serde(rename = $code)] $(#[$attribute])* $kind $(= $number)?,)*
        }

        impl ErrorKind {
            /// A stable `snake_case` name, the same as the serialised form.
            pub fn code(self) -> &'static str {
                match self { $(Self::$kind => $code,)* }
            }
        }
    };
}

error_kinds! {
    /// A runtime or server option is invalid.
    InvalidConfig = "invalid_config",
    /// An agent definition is invalid.
    InvalidDefinition = "invalid_definition",
    /// A message, key, title, query or other argument is invalid.
    InvalidInput = "invalid_input",
    /// A response doesn't fit its prompt.
    InvalidResponse = "invalid_response",
    /// The image is not a PNG, JPEG, GIF or WebP.
    ImageUnsupportedType = "image_unsupported_type",
    /// The image is damaged, unreadable or not of its declared type.
    ImageInvalid = "image_invalid",
    /// The image is a URL, and URLs are never fetched.
    ImageRemoteUrl = "image_remote_url",
    /// One image is too large.
    ImageTooLarge = "image_too_large",
    /// The turn has too many images.
    ImagesTooMany = "images_too_many",
    /// The turn's images are too large together.
    ImagesTooLarge = "images_too_large",
    /// A working directory is invalid or outside the allowlist.
    DirectoryRefused = "directory_refused",
    /// A memory path or file breaks the memory rules.
    MemoryRefused = "memory_refused",
    /// No Letta executable was found.
    LettaNotFound = "letta_not_found",
    /// A program that Letta needs (`git`, or Python to install it) is missing.
    MissingProgram = "missing_program",
    /// Letta could not be installed.
    InstallFailed = "install_failed",
    /// Letta did not start.
    StartFailed = "start_failed",
    /// The server's version is not supported.
    UnsupportedVersion = "unsupported_version",
    /// The server refused the token.
    Unauthorized = "unauthorized",
    /// The URL answers, but not as a Letta App Server.
    NotLetta = "not_letta",
    /// The server can't be reached, or the link to it broke.
    Disconnected = "disconnected",
    /// Something took longer than its limit.
    Timeout = "timeout",
    /// Letta refused a request or answered in a way that makes no sense.
    Server = "server",
    /// Letta doesn't offer the model.
    UnknownModel = "unknown_model",
    /// The model's server can't be reached.
    ModelUnreachable = "model_unreachable",
    /// The model failed during a turn; see [`Error::model_failure`].
    Model = "model",
    /// The agent, conversation, approval, prompt or file doesn't exist.
    NotFound = "not_found",
    /// The stored agent is gone from Letta, or belongs to another backend.
    AgentMissing = "agent_missing",
    /// The thing to be created or connected already is.
    AlreadyExists = "already_exists",
    /// The conversation is archived.
    Archived = "archived",
    /// The turn key was used before with other input.
    KeyConflict = "key_conflict",
    /// Someone else holds the store, agent or conversation, or a queue of turns is full; see
    /// [`Error::owner`].
    Busy = "busy",
    /// A lease expired or was taken over, so its writes are refused.
    LeaseLost = "lease_lost",
    /// A store failed to read or write.
    Store = "store",
    /// A store's database can't be reached for now.
    StoreUnavailable = "store_unavailable",
    /// Stored data is damaged. It was left untouched.
    Corrupt = "corrupt",
    /// Stored data was written by a newer release. It was left untouched.
    NewerFormat = "newer_format",
    /// The turn passed its cap on model steps.
    StepLimit = "step_limit",
    /// The turn passed its cap on tokens.
    TokenLimit = "token_limit",
    /// The model kept calling tools after its cap on calls, or kept repeating a refused call.
    ToolCallLimit = "tool_call_limit",
    /// A shared token budget is used up.
    BudgetExhausted = "budget_exhausted",
    /// The model handed in no valid typed result.
    InvalidResult = "invalid_result",
    /// The host's check of a run returned an error.
    CheckFailed = "check_failed",
    /// The work was cancelled.
    Cancelled = "cancelled",
    /// The host or its server stopped in the middle of the turn.
    Interrupted = "interrupted",
    /// The runtime is shut down.
    ShutDown = "shut_down",
    /// The definition's [hook](crate::AgentDefinitionBuilder::before_turn) refused the turn.
    Refused = "refused" as 46,
    /// That hook failed, panicked or took too long.
    HookFailed = "hook_failed",
    // Serde wants it last, and hosts can read its number with `as`.
    /// A kind from a newer release.
    #[serde(other)]
    Other = "other" as 45,
}

impl ErrorKind {
    fn is_transient(self) -> bool {
        matches!(
            self,
            Self::Disconnected
                | Self::Timeout
                | Self::ModelUnreachable
                | Self::Busy
                | Self::LeaseLost
                | Self::StoreUnavailable
                | Self::Interrupted
        )
    }
}

impl fmt::Display for ErrorKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.code())
    }
}

impl Error {
    /// Makes an error. Hosts need this only to implement a store.
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self(Box::new(Details {
            kind,
            message: message.into(),
            retryable: kind.is_transient(),
            owner: None,
            model_failure: None,
            turn_in_doubt: None,
            source: None,
        }))
    }

    /// Attaches the underlying error.
    #[must_use]
    pub fn with_source(
        mut self,
        source: impl Into<Box<dyn std::error::Error + Send + Sync>>,
    ) -> Self {
        self.0.source = Some(Arc::from(source.into()));
        self
    }

    /// What kind of thing went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// Whether trying again is safe and worth it: the cause is transient, and nothing would happen
    /// twice.
    ///
    /// For the error of a turn, this is [`Outcome::retryable`](crate::Outcome::retryable). Retry a
    /// turn under a new key, since the key of one that was sent returns the same outcome.
    pub fn is_retryable(&self) -> bool {
        self.0.retryable
    }

    /// For [`ErrorKind::Busy`], the name of the process or replica to route to. A full queue has
    /// none.
    pub fn owner(&self) -> Option<&str> {
        self.0.owner.as_deref()
    }

    /// For [`ErrorKind::Model`], what the provider said. For a model that is not
    /// [guarded](crate::Runtime::is_guarded), only the output limit is known.
    pub fn model_failure(&self) -> Option<&ModelFailure> {
        self.0.model_failure.as_ref()
    }

    /// For a failed [`Conversation::send`](crate::Conversation::send) or
    /// [`Inbox::send`](crate::Inbox::send), the key of its turn if that may run all the same. Look
    /// that key up or send it again, since a new key could do the work twice.
    ///
    /// `None` means that this call sent nothing and left nothing to run.
    ///
    /// ```
    /// # use letta_agent::{Conversation, Input};
    /// # async fn example(chat: Conversation) -> letta_agent::Result<()> {
    /// let input = Input::text("Refund order A-17");
    /// if let Err(error) = chat.send(input.clone()).await {
    ///     match error.turn_in_doubt() {
    ///         Some(key) => drop(chat.send(input.key(key)).await?),
    ///         None => println!("Nothing was sent: {error}"),
    ///     }
    /// }
    /// # Ok(()) }
    /// ```
    pub fn turn_in_doubt(&self) -> Option<&str> {
        self.0.turn_in_doubt.as_deref()
    }

    /// Says that the turn may run. The same call is safe to repeat only if its input `has_key`.
    pub(crate) fn with_turn_in_doubt(mut self, key: &str, has_key: bool) -> Self {
        self.0.message += &format!("; the turn may still run, so retry only under the key {key:?}");
        self.0.retryable &= has_key;
        self.0.turn_in_doubt = Some(key.to_owned());
        self
    }

    pub(crate) fn with_model_failure(mut self, failure: ModelFailure) -> Self {
        self.0.model_failure = Some(failure);
        self
    }

    pub(crate) fn retryable(mut self, retryable: bool) -> Self {
        self.0.retryable = retryable;
        self
    }

    /// Whether the model is down or limited, through no fault of the request.
    pub(crate) fn is_outage(&self) -> bool {
        match (self.kind(), self.model_failure().map(|failure| failure.kind)) {
            (ErrorKind::ModelUnreachable | ErrorKind::UnknownModel, _) => true,
            (_, Some(ModelFailureKind::BadKey | ModelFailureKind::RateLimit)) => true,
            (ErrorKind::Model, None | Some(ModelFailureKind::Other)) => self.is_retryable(),
            _ => false,
        }
    }

    /// For a request: whether Letta answered it with a no, and so is done with it.
    pub(crate) fn is_refusal(&self) -> bool {
        matches!(self.kind(), ErrorKind::Server | ErrorKind::NotFound)
    }

    pub(crate) fn message_mut(&mut self) -> &mut String {
        &mut self.0.message
    }

    /// Its own words, and the provider's.
    pub(crate) fn texts_mut(&mut self) -> impl Iterator<Item = &mut String> {
        let Details { message, model_failure, .. } = &mut *self.0;
        std::iter::once(message).chain(model_failure.as_mut().map(|failure| &mut failure.message))
    }

    pub(crate) fn invalid_input(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::InvalidInput, message)
    }

    pub(crate) fn busy(what: &str, owner: &str) -> Self {
        let message =
            format!("{what} is in use by {owner}; go through it, or wait until it is done");
        let mut error = Self::new(ErrorKind::Busy, message);
        error.0.owner = Some(owner.to_owned());
        error
    }

    pub(crate) fn shut_down() -> Self {
        Self::new(ErrorKind::ShutDown, "the runtime is shut down; start a new one")
    }

    pub(crate) fn file(action: &str, path: &Path, source: io::Error) -> Self {
        let message = format!(
            "can't {action} {}: {source}; check the path, its permissions and the free space",
            path.display()
        );
        Self::new(ErrorKind::Store, message).with_source(source)
    }

    pub(crate) fn corrupt(name: impl fmt::Display, why: impl fmt::Display) -> Self {
        let message =
            format!("{name} is corrupt ({why}) and was left untouched; restore it from a backup");
        Self::new(ErrorKind::Corrupt, message)
    }

    pub(crate) fn newer_format(name: impl fmt::Display, version: u64) -> Self {
        let message = format!(
            "{name} has format version {version}, which this release doesn't know, and was left \
             untouched; upgrade letta-agent"
        );
        Self::new(ErrorKind::NewerFormat, message)
    }
}

impl PartialEq for Error {
    fn eq(&self, other: &Self) -> bool {
        self.0.kind == other.0.kind && self.0.message == other.0.message
    }
}

impl Eq for Error {}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.message)
    }
}

// `main` prints its error with `Debug`, so this form is meant for people too.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {}", self.0.kind, self.0.message)
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.0.source.as_deref().map(|source| source as _)
    }
}
