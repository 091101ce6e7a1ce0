//! The events and the outcome of a turn, with one writer and any number of readers.
//!
//! A conversation runs one turn at a time, and a turn's writer belongs to its driver. So a
//! conversation's events are all written by one task, in the order that they happened.

use std::{
    fmt,
    sync::{Arc, Mutex, OnceLock, atomic::AtomicBool},
    task::{Context, Poll, Waker},
    time::SystemTime,
};

use tokio_util::sync::CancellationToken;

use super::watch::Hub;
use crate::{
    types::{
        event::Event,
        message::{Message, Role},
        outcome::Outcome,
    },
    util::sync::lock,
};

/// What a turn has produced so far, shared by all who watch it.
pub(super) struct Feed {
    pub key: String,
    pub digest: String,
    pub input: Option<Message>,
    pub cancel: CancellationToken,
    /// Whether the cancel is that of a replacing input.
    pub is_replaced: AtomicBool,
    /// When no other turn was ahead of it any more.
    pub began: OnceLock<SystemTime>,
    log: Mutex<Log>,
    ended: CancellationToken,
}

/// The only way to add to a feed. It can't be cloned.
pub(super) struct FeedWriter(Arc<Feed>, Option<Arc<Hub>>);

#[derive(Default)]
struct Log {
    events: Vec<Event>,
    outcome: Option<Outcome>,
    readers: Vec<Waker>,
}

impl FeedWriter {
    pub(super) fn new(key: String, digest: String, input: Option<Message>) -> Self {
        let (cancel, is_replaced, began, log, ended) = Default::default();
        Self(Arc::new(Feed { key, digest, input, cancel, is_replaced, began, log, ended }), None)
    }

    /// Tells the conversation's watchers of the turn's start, and of all that is written later.
    pub(super) fn shown_in(self, hub: &Arc<Hub>) -> Self {
        hub.start(&self.0);
        Self(self.0, Some(Arc::clone(hub)))
    }

    pub(super) fn feed(&self) -> &Arc<Feed> {
        &self.0
    }

    /// Events that come after the outcome are dropped.
    pub(super) fn push(&mut self, events: impl IntoIterator<Item = Event>) {
        let keep = |events| self.update(|log| log.events.extend(events));
        match &self.1 {
            _ if self.0.has_ended() => {}
            Some(hub) => hub.push(&self.0, Vec::from_iter(events), keep),
            None => keep(Vec::from_iter(events)),
        }
    }

    /// Only the first outcome counts.
    pub(super) fn end(&mut self, outcome: impl FnOnce() -> Outcome) {
        if self.0.has_ended() {
            return;
        }
        let outcome = outcome();
        self.1.iter().for_each(|hub| hub.end(&self.0, &outcome));
        self.update(|log| log.outcome = Some(outcome));
        self.0.ended.cancel();
    }

    fn update(&self, change: impl FnOnce(&mut Log)) {
        let mut log = lock(&self.0.log);
        change(&mut log);
        let readers = std::mem::take(&mut log.readers);
        drop(log);
        readers.into_iter().for_each(Waker::wake);
    }
}

impl Feed {
    pub(super) fn has_ended(&self) -> bool {
        self.ended.is_cancelled()
    }

    pub(super) fn for_each_event(&self, visit: impl FnMut(&Event)) {
        lock(&self.log).events.iter().for_each(visit);
    }

    /// The event at `index` once it has happened, or `None` if the turn ended before it.
    pub(super) fn poll_event(&self, index: usize, cx: &Context<'_>) -> Poll<Option<Event>> {
        let mut log = lock(&self.log);
        if index < log.events.len() || log.outcome.is_some() {
            return Poll::Ready(log.events.get(index).cloned());
        }
        if !log.readers.iter().any(|reader| reader.will_wake(cx.waker())) {
            log.readers.push(cx.waker().clone());
        }
        Poll::Pending
    }

    /// The reply as it stands.
    pub(super) fn message(&self) -> Message {
        let log = lock(&self.log);
        if let Some(outcome) = &log.outcome {
            return outcome.message.clone();
        }
        let mut message = Message::new(Role::Assistant);
        log.events.iter().for_each(|event| message.apply(event));
        message
    }

    pub(super) async fn outcome(self: Arc<Self>) -> Outcome {
        loop {
            self.ended.cancelled().await;
            if let Some(outcome) = &lock(&self.log).outcome {
                return outcome.clone();
            }
        }
    }
}

impl fmt::Debug for Feed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Turn").field("key", &self.key).field("ended", &self.has_ended()).finish()
    }
}
