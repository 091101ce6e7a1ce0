use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
};

use futures::Stream;
use tokio_util::sync::CancellationToken;

use super::ToolInteractions;
use crate::types::{
    approval::Decision,
    error::Result,
    interaction::{Answer, InteractionRequest, InteractionResponse},
};

/// The connected renderer: a stream of prompts in the order that they open.
///
/// It ends when the runtime shuts down. Dropping it cancels every open prompt.
#[derive(Debug)]
#[must_use = "dropping it disconnects the renderer"]
pub struct Prompts(ToolInteractions);

impl Prompts {
    pub(super) fn new(broker: ToolInteractions) -> Self {
        Self(broker)
    }
}

impl Stream for Prompts {
    type Item = Prompt;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Prompt>> {
        self.0.poll_prompt(cx)
    }
}

impl Drop for Prompts {
    fn drop(&mut self) {
        self.0.disconnect();
    }
}

/// An approval or a question to put to a person. Dropping it unanswered cancels it.
///
/// Letta forgets a turn's tools once 4,096 newer turns have begun on its server. An approval or
/// answer that comes after that still counts: the turn emits a [`Retry`](crate::Event::Retry) and
/// goes on, whether or not its definition resumes. But a built-in's call is refused, and the model
/// is told to make it again; and another call that waited for the same `once_per` name may run
/// first. Each time counts towards [`max_resumes`](crate::Limits::max_resumes), after which the
/// turn is interrupted and the call never starts.
#[derive(Debug)]
pub struct Prompt {
    broker: ToolInteractions,
    request: Arc<InteractionRequest>,
    max_chars: usize,
    gone: CancellationToken,
}

impl Prompt {
    pub(super) fn new(
        broker: ToolInteractions,
        request: Arc<InteractionRequest>,
        max_chars: usize,
        gone: CancellationToken,
    ) -> Self {
        Self { broker, request, max_chars, gone }
    }

    /// What is asked, and by which conversation.
    pub fn request(&self) -> &InteractionRequest {
        &self.request
    }

    /// Lets the call run, and says whether the prompt was still open. It cancels a question.
    pub fn approve(self) -> bool {
        self.close_with(InteractionResponse::approve(&self.request.id))
    }

    /// Refuses the call, and says whether the prompt was still open. It cancels a question.
    ///
    /// The model is told the reason, cut to
    /// [`max_response_chars`](crate::Limits::max_response_chars).
    pub fn deny(self, reason: impl Into<String>) -> bool {
        let reason: String = reason.into().chars().take(self.max_chars).collect();
        self.close_with(InteractionResponse::deny(&self.request.id, reason))
    }

    /// Parks the call in the store, and says whether the prompt was still open. It cancels a
    /// question.
    ///
    /// The turn goes on without the call, which can be [resolved](crate::Agent::resolve) later by
    /// any process.
    pub fn defer(self) -> bool {
        self.close_with(InteractionResponse::defer(&self.request.id))
    }

    /// Answers a question. An answer that doesn't fit is an error, and leaves the prompt open.
    ///
    /// # Errors
    ///
    /// Those of [`ToolInteractions::respond`].
    pub fn answer(&self, answer: impl Into<Answer>) -> Result<()> {
        self.respond(InteractionResponse::answer(&self.request.id, answer))
    }

    /// Approves or denies in a person's name, perhaps with [other arguments](Decision::arguments).
    ///
    /// # Errors
    ///
    /// Those of [`respond`](Self::respond). Arguments that don't fit the tool are an
    /// [`InvalidResponse`](crate::ErrorKind::InvalidResponse), and the prompt stays open.
    pub fn decide(&self, decision: Decision) -> Result<()> {
        self.respond(InteractionResponse::decide(&self.request.id, decision))
    }

    /// Gives any response. One that doesn't fit is an error, and leaves the prompt open.
    ///
    /// # Errors
    ///
    /// Those of [`ToolInteractions::respond`].
    pub fn respond(&self, response: InteractionResponse) -> Result<()> {
        self.request.check(&response, self.max_chars)?;
        self.broker.respond(response)
    }

    /// Resolves when the prompt is no longer open, so that the UI can take it down: it was
    /// answered, it expired, or its turn ended.
    pub fn withdrawn(&self) -> impl Future<Output = ()> + Send + use<> {
        self.gone.clone().cancelled_owned()
    }

    fn close_with(&self, response: InteractionResponse) -> bool {
        let id = &self.request.id;
        self.respond(response).or_else(|_| self.respond(InteractionResponse::cancel(id))).is_ok()
    }
}

impl Drop for Prompt {
    fn drop(&mut self) {
        self.broker.withdraw(&self.request.id);
    }
}
