//! Serves pages that are written with Vercel's AI SDK, such as with `useChat`.
//!
//! [`router`] is the whole protocol for axum. For another framework, parse a [`ChatRequest`], call
//! the methods of [`Access`], and send a [`ChatStream`] or a [`Refusal`]. The
//! [manual](crate::guide::web#the-ai-sdk) has a whole React page and its host.
//!
//! A client sends its whole history, which is only its word. Its newest message and its answer to
//! the open prompt are all that is acted on.
//!
//! A request is JSON of up to 32 MiB, and its files are images in `data:` URLs. If the history has
//! many images, send only the last two messages, with the transport's `prepareSendMessagesRequest`.
//!
//! # What the page gets
//!
//! | Of a turn | In the page |
//! |---|---|
//! | Text and reasoning | Parts, as they stream. Reasoning isn't stored. Text that a retry took back has `providerMetadata.letta.discarded`. |
//! | A call | A `tool-<name>` part with what the model was told. A parked call's output is `{"status": "pending"}`. |
//! | A call that ran in a turn that it replaced | A `tool-<name>` part at the start, with `callProviderMetadata.letta.rewound`. |
//! | An approval | `approval-requested`, if the caller may approve, with any `summary` and `warning` in its descriptor. Otherwise the reply stays open, with the status `waiting`, until the host responds some other way. |
//! | A question | A `tool-ask_user` part. Its output is text, or `{options, text}`. |
//! | Images | `file` parts with `data:` URLs. History has the newest 12 MiB of them, and a `data-image` part for each other. |
//! | Its end | `metadata.status` and `metadata.usage`. A failure is also an error, in words for a customer. |
//!
//! A page streams one turn at a time. It sees an inbox's turn, or one that is queued behind the
//! running one, only when it loads the messages again. That is also how it follows a turn that
//! resumes after a restart of the host, and an approval that was open is then asked for again.
//!
//! A client can't stop or edit a turn that no user wrote, such as an event, a reminder or a
//! follow-up. But a new message cancels a turn whose open prompt the client could have answered.
//!
//! # Keys
//!
//! An edit or a regeneration has its message's id with `~e1`, `~r2` and so on as its key, and a
//! reply's id is its turn's key with `~reply`. Pass the reply's id to `regenerate`. Without it, a
//! repeated request and a second regeneration have the same body, which counts as a repeat only
//! while the reply is running.

mod ids;
mod post;
mod refusal;
mod reply;
mod request;
mod router;
mod stored;
mod stream;
mod writer;

pub use refusal::Refusal;
pub use request::ChatRequest;
pub use router::router;
use serde::Serialize;
use serde_json::Value;
pub use stream::ChatStream;

use crate::{
    agent::Agent, conversation::Conversation, definition::input::Input, turn::Turn,
    types::budget::Budget,
};

/// What one caller may do: the conversation that they talk in, and the options of their turns.
///
/// The conversation is created by its first message that is accepted.
///
/// ```
/// # use letta_agent::{Agent, ai_sdk::Access};
/// # fn example(agent: Agent, user: &str, chat_id: &str) -> Access {
/// Access::new(&agent, format!("{user}/{chat_id}"))
///     .context(serde_json::json!({"user": user}))
///     .only_tools(["look_up_order", "refund"])
///     .max_steps(8)
/// # }
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Access {
    agent: Agent,
    conversation: String,
    /// An input with the options and no message.
    options: Input,
    may_approve: bool,
}

impl Access {
    /// Lets the caller read and write the agent's conversation with this key, and answer its
    /// questions. A chat's id is the client's choice, so put the user into the key or check it.
    pub fn new(agent: &Agent, conversation: impl Into<String>) -> Self {
        let (agent, conversation) = (agent.clone(), conversation.into());
        Self { agent, conversation, options: Input::default(), may_approve: false }
    }

    /// Whether the caller may approve and deny calls. By default they may not, and their reply
    /// waits until the host has [responded](Conversation::respond) some other way.
    pub fn may_approve(self, may_approve: bool) -> Self {
        Self { may_approve, ..self }
    }

    /// Sets each turn's [context](Input::context), which never reaches the client.
    pub fn context(self, context: impl Serialize) -> Self {
        Self { options: self.options.context(context), ..self }
    }

    /// Limits each turn to [these tools](Input::only_tools).
    pub fn only_tools(self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { options: self.options.only_tools(names), ..self }
    }

    /// Caps each turn's [steps](Input::max_steps).
    pub fn max_steps(self, steps: u64) -> Self {
        Self { options: self.options.max_steps(steps), ..self }
    }

    /// Caps each turn's [tokens](Input::max_tokens).
    pub fn max_tokens(self, tokens: u64) -> Self {
        Self { options: self.options.max_tokens(tokens), ..self }
    }

    /// Draws each turn's tokens from a shared [budget](Input::budget).
    pub fn budget(self, budget: &Budget) -> Self {
        Self { options: self.options.budget(budget), ..self }
    }

    /// Acts on a client's POST: a new message, an edit, a regeneration, or the answer to a prompt.
    /// A repeat joins the turn that it made. Once begun, it goes on even if this future is dropped.
    ///
    /// ```
    /// # use futures::StreamExt;
    /// # use letta_agent::{Agent, ai_sdk::{Access, ChatRequest, Refusal}};
    /// # async fn example(agent: Agent, body: &[u8]) -> Result<(), Refusal> {
    /// let request = ChatRequest::parse(body)?;
    /// let mut stream = Access::new(&agent, request.id()).post(request).await?;
    /// while let Some(text) = stream.next().await {
    ///     print!("{text}");
    /// }
    /// # Ok(()) }
    /// ```
    pub async fn post(&self, request: ChatRequest) -> Result<ChatStream, Refusal> {
        let this = self.clone();
        let act = async move { Ok(post::act(&this, request).await) };
        self.agent.inner.runtime.services.tasks.finish(act).await?
    }

    /// The running turn from its start, for a page that was reloaded or lost its connection. If
    /// there is none, answer with the status 204.
    ///
    /// ```
    /// # use letta_agent::ai_sdk::{Access, Refusal};
    /// # async fn example(access: Access) -> Result<(), Refusal> {
    /// let status = if access.resume().await?.is_some() { 200 } else { 204 };
    /// # Ok(()) }
    /// ```
    pub async fn resume(&self) -> Result<Option<ChatStream>, Refusal> {
        let Some(chat) = self.find().await? else { return Ok(None) };
        let Some(running) = chat.active_turns().await?.into_iter().next() else { return Ok(None) };
        Ok(Some(ChatStream::new(self, &chat, running, &[]).await))
    }

    /// Cancels the turns that are queued or running, and returns once they have ended. One that
    /// no user wrote, such as an event or a follow-up, is not the caller's to stop, and goes on.
    ///
    /// ```
    /// # use letta_agent::ai_sdk::{Access, Refusal};
    /// # async fn example(access: Access) -> Result<(), Refusal> {
    /// access.cancel().await?;
    /// # Ok(()) }
    /// ```
    pub async fn cancel(&self) -> Result<(), Refusal> {
        if let Some(chat) = self.find().await? {
            cancel(&chat.active_turns().await?).await;
        }
        Ok(())
    }

    /// The conversation as the SDK's `UIMessage`s, oldest first, with unended turns as they stand.
    ///
    /// ```
    /// # use letta_agent::ai_sdk::{Access, Refusal};
    /// # async fn example(access: Access) -> Result<(), Refusal> {
    /// let body = serde_json::Value::from(access.messages().await?).to_string();
    /// # Ok(()) }
    /// ```
    pub async fn messages(&self) -> Result<Vec<Value>, Refusal> {
        match self.find().await? {
            Some(chat) => Ok(stored::messages(&chat, self.may_approve).await?),
            None => Ok(Vec::new()),
        }
    }

    async fn find(&self) -> Result<Option<Conversation>, Refusal> {
        Ok(self.agent.find_conversation(&self.conversation).await?)
    }
}

/// Whether the user wrote its input. The others are events, reminders and follow-ups.
fn is_users(turn: &Turn) -> bool {
    turn.input().is_some_and(|said| !said.parts.is_empty())
}

/// The newest goes first, so that none begins because the one before it has stopped.
async fn cancel(turns: &[Turn]) {
    let own = turns.iter().rev().filter(|turn| is_users(turn));
    futures::future::join_all(own.map(Turn::cancel).collect::<Vec<_>>()).await;
}
