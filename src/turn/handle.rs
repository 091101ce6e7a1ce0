use std::{
    fmt,
    pin::Pin,
    sync::{Arc, Mutex},
    task::{Context, Poll, Waker},
};

use futures::Stream;
use serde::de::DeserializeOwned;
use tokio_util::sync::CancellationToken;

use crate::{
    letta::protocol::note::STEP_SEPARATOR,
    types::{
        error::{Error, ErrorKind, Result},
        event::Event,
        message::{Message, Part, Role},
        outcome::Outcome,
    },
    util::sync::lock,
};

/// One turn of a conversation: a stream of [`Event`]s, and one [`Outcome`].
///
/// Like a `JoinHandle`, it only watches: dropping it doesn't stop the turn, and a slow reader
/// loses nothing and holds up nobody. A handle that joins a running turn gets its events from the
/// start. One for a turn that has ended gets its text, calls and usage again.
///
/// A clone watches the same turn, and reads on from the same event.
#[derive(Clone)]
pub struct Turn {
    feed: Arc<Feed>,
    next: usize,
}

/// What a turn has produced, shared by all who watch it.
pub(super) struct Feed {
    key: String,
    pub digest: String,
    input: Option<Message>,
    pub cancel: CancellationToken,
    log: Mutex<Log>,
    ended: CancellationToken,
}

#[derive(Default)]
struct Log {
    events: Vec<Event>,
    outcome: Option<Outcome>,
    readers: Vec<Waker>,
}

impl Feed {
    pub(super) fn new(key: String, digest: String, input: Option<Message>) -> Arc<Self> {
        let (cancel, ended) = (CancellationToken::new(), CancellationToken::new());
        Arc::new(Self { key, digest, input, cancel, log: Mutex::default(), ended })
    }

    pub(super) fn watch(self: &Arc<Self>) -> Turn {
        Turn { feed: Arc::clone(self), next: 0 }
    }

    pub(super) fn push(&self, events: impl IntoIterator<Item = Event>) {
        self.update(|log| {
            if log.outcome.is_none() {
                log.events.extend(events);
            }
        });
    }

    pub(super) fn has_ended(&self) -> bool {
        self.ended.is_cancelled()
    }

    pub(super) fn for_each_event(&self, visit: impl FnMut(&Event)) {
        lock(&self.log).events.iter().for_each(visit);
    }

    /// Only the first outcome counts.
    pub(super) fn end(&self, outcome: impl FnOnce() -> Outcome) {
        self.update(|log| _ = log.outcome.get_or_insert_with(outcome));
        self.ended.cancel();
    }

    fn update(&self, change: impl FnOnce(&mut Log)) {
        let mut log = lock(&self.log);
        change(&mut log);
        let readers = std::mem::take(&mut log.readers);
        drop(log);
        readers.into_iter().for_each(Waker::wake);
    }

    async fn outcome(self: Arc<Self>) -> Outcome {
        loop {
            self.ended.cancelled().await;
            if let Some(outcome) = &lock(&self.log).outcome {
                return outcome.clone();
            }
        }
    }
}

impl Turn {
    /// A handle for a turn that has ended.
    pub(super) fn recorded(outcome: Outcome) -> Self {
        let feed = Feed::new(outcome.key.clone(), String::new(), None);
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
        feed.push([Event::Usage { usage: outcome.usage }]);
        feed.end(|| outcome);
        feed.watch()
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
        let log = lock(&self.feed.log);
        if let Some(outcome) = &log.outcome {
            return outcome.message.clone();
        }
        let mut message = Message::new(Role::Assistant);
        log.events.iter().for_each(|event| message.apply(event));
        message
    }

    /// Waits for the turn to end. There is no need to read its events first.
    pub fn outcome(&self) -> impl Future<Output = Outcome> + Send + use<> {
        Arc::clone(&self.feed).outcome()
    }

    /// Waits for the reply. It is an error unless the turn completed.
    pub fn text(&self) -> impl Future<Output = Result<String>> + Send + use<> {
        let outcome = self.outcome();
        async { Ok(outcome.await.into_result()?.text) }
    }

    /// Waits for the [typed result](crate::Input::returning). It is an error unless the turn
    /// completed.
    pub fn value<T: DeserializeOwned>(&self) -> impl Future<Output = Result<T>> + Send + use<T> {
        let outcome = self.outcome();
        async { outcome.await.into_result()?.value_as() }
    }

    /// Stops the turn, for all who watch it: prompts are withdrawn and tools are signalled.
    ///
    /// The future resolves once Letta has confirmed, or has had its
    /// [time](crate::Limits::cancel_timeout) to, and the outcome is recorded. The conversation is
    /// usable afterwards. The turn is cancelled even if the future is dropped.
    pub fn cancel(&self) -> impl Future<Output = Outcome> + Send + use<> {
        self.feed.cancel.cancel();
        self.outcome()
    }

    pub(super) fn check_digest(key: &str, recorded: &str, digest: &str) -> Result<()> {
        if recorded == digest {
            return Ok(());
        }
        let message =
            format!("the turn key {key:?} was already used with other input; use a new key");
        Err(Error::new(ErrorKind::KeyConflict, message))
    }
}

impl Stream for Turn {
    type Item = Event;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Event>> {
        let Self { feed, next } = &mut *self;
        let mut log = lock(&feed.log);
        if let Some(event) = log.events.get(*next) {
            *next += 1;
            return Poll::Ready(Some(event.clone()));
        }
        if log.outcome.is_some() {
            return Poll::Ready(None);
        }
        if !log.readers.iter().any(|reader| reader.will_wake(cx.waker())) {
            log.readers.push(cx.waker().clone());
        }
        Poll::Pending
    }
}

impl fmt::Debug for Turn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.feed.fmt(f)
    }
}

impl fmt::Debug for Feed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Turn").field("key", &self.key).field("ended", &self.has_ended()).finish()
    }
}
