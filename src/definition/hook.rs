//! The host's hook before each turn.

use std::{fmt, sync::Arc};

use futures::{FutureExt, future::BoxFuture};
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

use super::{AgentDefinitionBuilder, is_model_name};
use crate::{
    tool::run::{BRIEF, cut},
    types::{
        budget::Budget,
        error::{Error, ErrorKind, Result},
        interaction::Origin,
        limits::Limits,
        message::Message,
        work::TurnCause,
    },
};

type HookResult = Result<Start, Box<dyn std::error::Error + Send + Sync>>;

#[derive(Clone)]
pub(crate) struct Hook(Arc<dyn Fn(NewTurn) -> BoxFuture<'static, HookResult> + Send + Sync>);

/// A turn that is about to begin, as a [hook](AgentDefinitionBuilder::before_turn) gets it.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct NewTurn {
    /// Its agent, tenant, conversation, key and context.
    pub origin: Origin,
    /// What caused it.
    pub cause: TurnCause,
    /// The user's message, or the text of an event or a reminder. A follow-up has none.
    pub input: Option<Message>,
}

/// How a [hook](AgentDefinitionBuilder::before_turn) has a turn begin.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Start {
    pub(crate) note: Option<String>,
    pub(crate) model: Option<String>,
    pub(crate) budget: Option<Budget>,
    pub(crate) refusal: Option<String>,
}

impl Start {
    /// The turn begins as it would with no hook.
    pub fn new() -> Self {
        Self::default()
    }

    /// The turn fails with [`Refused`](ErrorKind::Refused), and `reason` is its error's message. The
    /// model isn't asked. If the turn follows up an approval, the call doesn't run, and is listed
    /// as [unfinished](crate::Runtime::unfinished_turns).
    pub fn refuse(reason: impl Into<String>) -> Self {
        Self { refusal: Some(reason.into()), ..Self::default() }
    }

    /// Tells the model something, such as the customer's name and local time, in up to as many
    /// characters as [an input](Limits::max_input_chars).
    ///
    /// It goes with the turn's input, so it costs no request and leaves the provider's cache
    /// intact. It is no part of the user's words: history and transcripts don't show it, and the
    /// turn's key doesn't depend on it.
    pub fn note(self, text: impl Into<String>) -> Self {
        Self { note: Some(text.into()).filter(|text| !text.trim().is_empty()), ..self }
    }

    /// Has this model answer in place of the definition's, with the same settings and fallbacks.
    pub fn model(self, model: impl Into<String>) -> Self {
        Self { model: Some(model.into()), ..self }
    }

    /// Draws the tokens of the turn and of its tasks from this budget, as well as from the
    /// [input's](crate::Input::budget).
    pub fn budget(self, budget: Budget) -> Self {
        Self { budget: Some(budget), ..self }
    }
}

impl AgentDefinitionBuilder {
    /// Calls `hook` before each turn of this definition, whoever started it.
    ///
    /// What it decides is journalled, so a turn that resumes keeps that. It can run again for a
    /// turn that was cut off before then, so it should have no effects.
    ///
    /// If it fails, panics or passes the [tool timeout](Limits::tool_timeout), a
    /// [background turn](crate::guide::background) or one that has resumed waits and asks again, for up to
    /// [`resume_within`](Limits::resume_within). Any other turn fails with
    /// [`HookFailed`](ErrorKind::HookFailed), and its key stays free.
    ///
    /// ```
    /// # use letta_agent::{AgentDefinition, Budget, NewTurn, Start};
    /// # async fn open_tickets(_: &str) -> std::io::Result<usize> { Ok(2) }
    /// let desk = AgentDefinition::builder("desk").before_turn(|turn: NewTurn| async move {
    ///     let Some(customer) = turn.origin.tenant else { return Ok(Start::refuse("No customer.")) };
    ///     let note = format!("They have {} open tickets.", open_tickets(&customer).await?);
    ///     Ok(Start::new().note(note).budget(Budget::monthly(customer, 500_000, "UTC")?))
    /// });
    /// ```
    pub fn before_turn<F, Fut>(mut self, hook: F) -> Self
    where
        F: Fn(NewTurn) -> Fut + Send + Sync + 'static,
        Fut: Future<Output = Result<Start, Box<dyn std::error::Error + Send + Sync>>>
            + Send
            + 'static,
    {
        self.draft.hook = Some(Hook(Arc::new(move |turn| hook(turn).boxed())));
        self
    }
}

impl Hook {
    /// Runs it as a task of its own, which ends if this future is dropped.
    pub(crate) async fn ask(&self, turn: NewTurn, limits: &Limits) -> Result<Start> {
        let (hook, limit) = (Arc::clone(&self.0), limits.tool_timeout);
        let task = tokio::spawn(async move { hook(turn).await }.in_current_span());
        let is_long = |note: &String| note.chars().count() > limits.input_chars;
        let why = match tokio::time::timeout(limit, AbortOnDropHandle::new(task)).await {
            Err(_) => format!("it took over {limit:?}"),
            Ok(Err(_)) => "it panicked".to_owned(),
            Ok(Ok(Err(error))) => cut(format!("{error:#}"), BRIEF),
            Ok(Ok(Ok(start))) if start.note.as_ref().is_some_and(is_long) => {
                format!("its note has over {} characters", limits.input_chars)
            }
            Ok(Ok(Ok(start))) if !start.model.as_deref().is_none_or(is_model_name) => {
                "its model isn't given as `provider/model`".to_owned()
            }
            Ok(Ok(Ok(start))) => return Ok(start),
        };
        let message = format!("the hook before the turn failed: {why}");
        Err(Error::new(ErrorKind::HookFailed, message).retryable(true))
    }
}

impl fmt::Debug for Hook {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Hook")
    }
}
