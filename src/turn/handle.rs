//! The host's handle of a turn.

use std::{
    fmt,
    pin::Pin,
    sync::{Arc, atomic::Ordering},
    task::{Context, Poll, ready},
    time::SystemTime,
};

use futures::Stream;
use serde::de::DeserializeOwned;

use super::feed::{Feed, FeedWriter};
use crate::{
    letta::protocol::note::STEP_SEPARATOR,
    types::{
        error::Result,
        event::Event,
        message::{Message, Part},
        outcome::Outcome,
    },
};

/// One turn of a conversation: a stream of [`Event`]s, and one [`Outcome`].
///
/// Like a `JoinHandle`, it only watches: dropping it doesn't stop the turn, and a slow reader
/// loses nothing and holds up nobody. A handle that joins a running turn gets its events from the
/// start. One for a turn that has ended gets its text, calls and usage again.
///
/// A clone watches the same turn, and reads on from the same event.
///
/// ```
/// # use futures::StreamExt;
/// # use letta_agent::{Conversation, Event};
/// # async fn example(chat: Conversation) -> letta_agent::Result<()> {
/// let mut turn = chat.send("Tell me a story.").await?;
/// while let Some(event) = turn.next().await {
///     if let Event::Text { text, .. } = event {
///         print!("{text}");
///     }
/// }
/// let outcome = turn.outcome().await;
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Turn {
    feed: Arc<Feed>,
    next: usize,
}

impl Turn {
    /// A handle that reads the feed from its start.
    pub(super) fn watching(feed: &Arc<Feed>) -> Self {
        Self { feed: Arc::clone(feed), next: 0 }
    }

    /// A handle for a turn that has ended.
    pub(super) fn recorded(mut outcome: Outcome) -> Self {
        // Earlier releases recorded other advice on retrying.
        outcome.limit_retry(false);
        let mut feed = FeedWriter::new(outcome.key.clone(), String::new(), None);
        let mut separator = "";
        for part in &outcome.message.parts {
            match part {
                Part::Text { text } => {
                    feed.push([Event::Text { text: format!("{separator}{text}") }]);
                    separator = STEP_SEPARATOR;
                }
                Part::ToolCall { call } => {
                    let call = Box::new(call.clone());
                    feed.push([Event::ToolCall { call: call.clone() }, Event::ToolResult { call }]);
                }
                Part::Image { .. } => {}
            }
        }
        let shares = outcome.models.iter().map(|(model, usage)| (model.clone(), *usage));
        let unshared = outcome.models.is_empty().then(|| (String::new(), outcome.usage));
        feed.push(shares.chain(unshared).map(|(model, usage)| Event::Usage { usage, model }));
        feed.end(|| outcome);
        Self::watching(feed.feed())
    }

    /// Whether no other turn was ahead of it at `time`.
    pub(crate) fn had_begun_at(&self, time: SystemTime) -> bool {
        self.feed.began.get().is_some_and(|began| *began <= time)
    }

    /// Cancels it for a replacing input.
    pub(crate) fn replace(&self) {
        self.feed.is_replaced.store(true, Ordering::SeqCst);
        self.feed.cancel.cancel();
    }

    /// The turn's key: the host's, or one that the crate made up.
    pub fn key(&self) -> &str {
        &self.feed.key
    }

    /// What the user said, if this handle is of a turn that was still queued or running. That of
    /// an ended turn is in the transcript.
    pub fn input(&self) -> Option<&Message> {
        self.feed.input.as_ref()
    }

    /// The reply as it stands now, whatever this handle has read of the stream.
    pub fn message(&self) -> Message {
        self.feed.message()
    }

    /// Waits for the turn to end. There is no need to read its events first.
    pub fn outcome(&self) -> impl Future<Output = Outcome> + Send + use<> {
        Arc::clone(&self.feed).outcome()
    }

    /// Waits for the reply. It is an error unless the turn completed.
    ///
    /// ```
    /// # use letta_agent::Conversation;
    /// # async fn example(chat: Conversation) -> letta_agent::Result<()> {
    /// let reply = chat.send("Hello").await?.text().await?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// Those of [`Outcome::into_result`].
    pub fn text(&self) -> impl Future<Output = Result<String>> + Send + use<> {
        let outcome = self.outcome();
        async { Ok(outcome.await.into_result()?.text) }
    }

    /// Waits for the [typed result](crate::Input::returning). It is an error unless the turn
    /// completed.
    ///
    /// ```
    /// # use letta_agent::{Conversation, Input};
    /// # async fn example(chat: Conversation) -> letta_agent::Result<()> {
    /// let turn = chat.send(Input::text("Name three rivers.").returning::<Vec<String>>()).await?;
    /// let rivers: Vec<String> = turn.value().await?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// Those of [`Outcome::into_result`] and [`Outcome::value_as`].
    pub fn value<T: DeserializeOwned>(&self) -> impl Future<Output = Result<T>> + Send + use<T> {
        let outcome = self.outcome();
        async { outcome.await.into_result()?.value_as() }
    }

    /// Stops the turn, for all who watch it: prompts are withdrawn and tools are signalled.
    ///
    /// The future resolves once Letta has confirmed, or has had its
    /// [time](crate::Limits::cancel_timeout) to, and the outcome is recorded. The conversation is
    /// usable afterwards. The turn is cancelled even if the future is dropped.
    ///
    /// ```
    /// # use letta_agent::Turn;
    /// # async fn example(turn: Turn) -> letta_agent::Result<()> {
    /// let outcome = turn.cancel().await;
    /// println!("It got as far as: {}", outcome.text);
    /// # Ok(()) }
    /// ```
    pub fn cancel(&self) -> impl Future<Output = Outcome> + Send + use<> {
        self.feed.cancel.cancel();
        self.outcome()
    }
}

impl Stream for Turn {
    type Item = Event;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Event>> {
        let event = ready!(self.feed.poll_event(self.next, cx));
        self.next += usize::from(event.is_some());
        Poll::Ready(event)
    }
}

impl fmt::Debug for Turn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.feed.fmt(f)
    }
}
