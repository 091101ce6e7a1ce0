//! A conversation's numbered feed, which its turns write to and any number of watchers read.
//!
//! - Items are kept only while someone watches, or did so a moment ago, and only the newest.
//! - A writer never waits for a watcher. One that falls behind what is kept is told to reload.
//! - A turn's own log changes under the hub's lock, so a reload's snapshot and its number agree.
//!   That lock comes before the turn's.

mod activity;
mod elsewhere;
mod log;

use std::{
    collections::{BTreeMap, HashMap},
    sync::{Arc, Mutex},
    time::Duration,
};

pub(crate) use activity::{Activities, Changes};
use futures::{Stream, stream};
use tokio::{sync::Notify, time::Instant};

use self::{elsewhere::Elsewhere, log::Log};
use super::{Services, TurnQueue, feed::Feed};
use crate::{
    types::{
        error::{Error, Result},
        event::Event,
        feed::{ActiveTurn, FeedItem, Update},
        ids::ConversationAddress,
        message::{Message, Role},
        outcome::Outcome,
    },
    util::sync::lock,
};

/// How long after its last watcher left a feed can still be resumed.
const LINGER: Duration = Duration::from_secs(60);
const POLL: Duration = Duration::from_millis(500);

#[derive(Debug)]
pub(crate) struct Hub {
    address: ConversationAddress,
    activities: Arc<Activities>,
    board: Mutex<Board>,
    changed: Notify,
    /// Held while a log is begun, so that no watcher reads one that has yet to look at the store.
    opening: tokio::sync::Mutex<()>,
}

#[derive(Debug, Default)]
struct Board {
    /// The turns that haven't ended, in the order that they started.
    active: BTreeMap<u64, Source>,
    places: HashMap<String, u64>,
    started: u64,
    log: Option<Log>,
    watchers: usize,
    last_left: Option<Instant>,
}

#[derive(Debug)]
enum Source {
    Here(Arc<Feed>),
    Elsewhere { key: String, input: Message },
}

/// Counts as a watcher until it is dropped.
struct Watcher(Arc<TurnQueue>);

impl Hub {
    fn new(address: ConversationAddress, activities: Arc<Activities>) -> Self {
        let (board, changed, opening) = Default::default();
        Self { address, activities, board, changed, opening }
    }

    pub(super) fn start(&self, feed: &Arc<Feed>) {
        self.change(|board| board.start(Source::Here(Arc::clone(feed))));
        self.touch();
    }

    /// `keep` adds the events to the turn's own log.
    pub(super) fn push(&self, feed: &Arc<Feed>, events: Vec<Event>, keep: impl FnOnce(Vec<Event>)) {
        let concerns_a_person = events.iter().any(|event| match event {
            Event::PromptOpened { .. } | Event::PromptClosed { .. } => true,
            Event::ToolResult { call } => call.approval_id.is_some(),
            _ => false,
        });
        self.change(|board| {
            if board.log.is_some() && board.shows(feed) {
                for event in &events {
                    board.tell(|| Update::Event { turn: feed.key.clone(), event: event.clone() });
                }
            }
            keep(events);
        });
        if concerns_a_person {
            self.touch();
        }
    }

    pub(super) fn end(&self, feed: &Arc<Feed>, outcome: &Outcome) {
        self.change(|board| {
            if board.shows(feed) {
                board.end(outcome);
                // The real outcome of a turn that will resume may come from another replica.
                if let Some(log) = board.log.as_mut().filter(|_| !outcome.will_resume) {
                    log.note_end(&feed.key);
                }
            }
        });
        self.touch();
    }

    /// Tells the watchers that turns have left the transcript. `rewinds` is the record's count of
    /// them, or `None` if the conversation is gone.
    pub(crate) fn reload(&self, rewinds: Option<u64>) {
        self.change(|board| board.log.iter_mut().for_each(|log| log.note_rewinds(rewinds)));
        self.touch();
    }

    /// Tells the agent's watchers that the conversation has changed.
    pub(crate) fn touch(&self) {
        self.activities.touch(&self.address);
    }

    fn change(&self, change: impl FnOnce(&mut Board)) {
        let mut board = lock(&self.board);
        change(&mut board);
        let is_watched = board.watchers > 0;
        drop(board);
        if is_watched {
            self.changed.notify_waiters();
        }
    }

    /// Drops the log if nobody has needed it for a while, and says whether it did.
    fn close_if_unused(&self) -> bool {
        let mut board = lock(&self.board);
        let is_unused =
            board.watchers == 0 && board.last_left.is_none_or(|left| left.elapsed() >= LINGER);
        if is_unused {
            board.close();
        }
        is_unused
    }
}

impl Board {
    fn get(&self, key: &str) -> Option<&Source> {
        self.active.get(self.places.get(key)?)
    }

    /// A turn that is ending can be overtaken by the next attempt at its key.
    fn shows(&self, feed: &Arc<Feed>) -> bool {
        matches!(self.get(&feed.key), Some(Source::Here(shown)) if Arc::ptr_eq(shown, feed))
    }

    fn start(&mut self, source: Source) {
        let key = source.key().to_owned();
        // The store may have shown the turn first, or this replica takes it over.
        if let Some(known @ Source::Elsewhere { .. }) =
            self.places.get(&key).and_then(|place| self.active.get_mut(place))
        {
            *known = source;
            return;
        }
        self.remove(&key);
        self.tell(|| Update::Started { turn: key.clone(), input: source.input() });
        self.started += 1;
        self.places.insert(key, self.started);
        self.active.insert(self.started, source);
    }

    fn end(&mut self, outcome: &Outcome) {
        self.remove(&outcome.key);
        self.tell(|| Update::Ended { outcome: Box::new(outcome.clone()) });
    }

    fn remove(&mut self, key: &str) {
        if let Some(place) = self.places.remove(key) {
            self.active.remove(&place);
        }
    }

    fn tell(&mut self, update: impl FnOnce() -> Update) {
        if let Some(log) = &mut self.log {
            log.push(update());
        }
    }

    fn keys_elsewhere(&self) -> Vec<String> {
        let elsewhere = self.active.values().filter(|source| !source.is_here());
        elsewhere.map(|source| source.key().to_owned()).collect()
    }

    fn close(&mut self) {
        self.log = None;
        self.keys_elsewhere().iter().for_each(|key| self.remove(key));
    }

    /// The item that follows `after`, or `None` if it has yet to happen.
    fn next(&self, after: Option<u64>) -> Option<FeedItem> {
        let log = self.log.as_ref()?;
        if after == Some(log.newest()) {
            return None;
        }
        after.and_then(|after| log.following(after)).or_else(|| {
            let active = self.active.values().map(Source::snapshot).collect();
            Some(FeedItem { number: log.newest(), update: Update::Reload { active } })
        })
    }
}

impl Source {
    fn is_here(&self) -> bool {
        matches!(self, Self::Here(_))
    }

    fn key(&self) -> &str {
        match self {
            Self::Here(feed) => &feed.key,
            Self::Elsewhere { key, .. } => key,
        }
    }

    fn input(&self) -> Message {
        match self {
            Self::Here(feed) => feed.input.clone().unwrap_or_else(|| Message::new(Role::User)),
            Self::Elsewhere { input, .. } => input.clone(),
        }
    }

    fn snapshot(&self) -> ActiveTurn {
        let (mut reply, mut prompt) = (Message::new(Role::Assistant), None);
        if let Self::Here(feed) = self {
            feed.for_each_event(|event| match event {
                Event::PromptOpened { request } => prompt = Some((**request).clone()),
                Event::PromptClosed { .. } => prompt = None,
                _ => reply.apply(event),
            });
        }
        ActiveTurn { key: self.key().to_owned(), input: self.input(), reply, prompt }
    }
}

impl Watcher {
    fn new(queue: &Arc<TurnQueue>) -> Self {
        lock(&queue.hub.board).watchers += 1;
        Self(Arc::clone(queue))
    }

    /// `None` once the runtime is shutting down and its last turn has been told.
    async fn next(&self, after: Option<u64>) -> Option<FeedItem> {
        let (hub, closing) = (&self.0.hub, &self.0.services.tasks.closing);
        loop {
            let (changed, is_closing) = (hub.changed.notified(), closing.is_cancelled());
            {
                let board = lock(&hub.board);
                let item = board.next(after);
                if item.is_some() || is_closing && !board.active.values().any(Source::is_here) {
                    return item;
                }
            }
            tokio::select! {
                () = changed => {}
                () = closing.cancelled(), if !is_closing => {}
            }
        }
    }
}

impl Drop for Watcher {
    fn drop(&mut self) {
        let mut board = lock(&self.0.hub.board);
        board.watchers -= 1;
        board.last_left = Some(Instant::now());
    }
}

impl TurnQueue {
    pub(crate) async fn watch(
        self: &Arc<Self>,
        after: Option<u64>,
    ) -> Result<impl Stream<Item = FeedItem> + Send + Unpin + use<>> {
        if self.services.tasks.closing.is_cancelled() {
            return Err(Error::shut_down());
        }
        let watcher = Watcher::new(self);
        self.services.tasks.finish(Arc::clone(self).open_log()).await?;
        // Taken now, so that the watcher is told of all that happens once this has returned.
        let first = lock(&self.hub.board).next(after);
        Ok(Box::pin(stream::unfold(
            (watcher, first, after),
            |(watcher, first, after)| async move {
                let item = match first {
                    Some(first) => first,
                    None => watcher.next(after).await?,
                };
                let after = Some(item.number);
                Some((item, (watcher, None, after)))
            },
        )))
    }

    async fn open_log(self: Arc<Self>) -> Result<()> {
        let _opening = self.hub.opening.lock().await;
        if lock(&self.hub.board).log.is_some() {
            return Ok(());
        }
        let is_shared = self.services.state.is_shared();
        lock(&self.hub.board).log = Some(Log::new(is_shared));
        let mut elsewhere = is_shared.then(Elsewhere::default);
        if let Some(elsewhere) = &mut elsewhere {
            let looked = elsewhere.look(&self.services, &self.hub).await;
            looked.inspect_err(|_| lock(&self.hub.board).close())?;
        }
        let closing = self.services.tasks.closing.clone();
        let keep = Arc::clone(&self.hub).keep_log(Arc::clone(&self.services), elsewhere);
        tokio::spawn(closing.run_until_cancelled_owned(keep));
        Ok(())
    }
}

impl Hub {
    /// Keeps the log for as long as it is of use. It must not hold the queue, which would keep a
    /// runtime running after its last handle is dropped.
    async fn keep_log(self: Arc<Self>, services: Arc<Services>, mut elsewhere: Option<Elsewhere>) {
        let mut pause = if elsewhere.is_some() { POLL } else { LINGER };
        loop {
            tokio::time::sleep(pause).await;
            if self.close_if_unused() {
                return;
            }
            if let Some(elsewhere) = &mut elsewhere {
                let began = Instant::now();
                if let Err(error) = elsewhere.look(&services, &self).await {
                    tracing::warn!(%error, "can't look for other replicas' turns this time");
                }
                pause = pause_after(began);
            }
        }
    }
}

/// A slow or large store is asked less often, so that looking takes a small share of its time.
pub(crate) fn pause_after(began: Instant) -> Duration {
    (began.elapsed() * 10).clamp(POLL, POLL * 20)
}
