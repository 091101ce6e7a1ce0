//! Passes a turn's events to its watchers, its journal and its state.

use std::{sync::Arc, time::Duration};

use tokio::{sync::mpsc::UnboundedReceiver, time::Instant};

use super::outcome_guard::OutcomeGuard;
use crate::{
    store::state::{
        journal::{Entry, Mark, Queued, TurnState},
        keys::PENDING,
    },
    turn::{ConversationLease, TurnQueue},
    types::{
        error::{Error, ErrorKind, Result},
        event::Event,
        time::after,
    },
};

/// How much of a streaming reply a crash can lose.
const CHECKPOINT_INTERVAL: Duration = Duration::from_millis(200);

pub(super) struct Recorder {
    pub owner: ConversationLease,
    pub queued: Arc<Queued>,
    pub state: TurnState,
    pub checkpoint_at: Option<Instant>,
    pub guard: OutcomeGuard,
    /// The openings and closings of prompts, which the reviewer reports. They aren't journalled.
    /// They are boxed because a channel makes room for 32 items up front.
    pub prompts: UnboundedReceiver<Box<Event>>,
    unjournalled: Vec<Event>,
    marks: Vec<(usize, Mark)>,
    unpublished: Vec<Event>,
    has_gap: bool,
    closed: bool,
}

impl Recorder {
    pub(super) fn new(
        owner: ConversationLease,
        queued: Arc<Queued>,
        state: TurnState,
        guard: OutcomeGuard,
        prompts: UnboundedReceiver<Box<Event>>,
    ) -> Self {
        Self {
            owner,
            queued,
            state,
            checkpoint_at: None,
            guard,
            prompts,
            unjournalled: Vec::new(),
            marks: Vec::new(),
            unpublished: Vec::new(),
            has_gap: false,
            closed: false,
        }
    }

    pub(super) fn add(&mut self, event: Event) {
        if self.closed {
            return;
        }
        self.take_prompts();
        self.state.add(&event);
        let follows_mark = self.marks.last().is_some_and(|(at, _)| *at == self.unjournalled.len());
        match (&event, self.unjournalled.last_mut().filter(|_| !follows_mark)) {
            (Event::Reasoning { .. }, _) => {}
            (Event::Text { text: more }, Some(Event::Text { text })) => text.push_str(more),
            _ => {
                self.unjournalled.push(event.clone());
                self.checkpoint_at.get_or_insert_with(|| after(CHECKPOINT_INTERVAL));
            }
        }
        self.unpublished.push(event);
    }

    /// Adds to what the next flush makes durable.
    pub(super) fn mark(&mut self, mark: Mark) {
        self.state.mark(&mark);
        if !self.closed {
            self.marks.push((self.unjournalled.len(), mark));
            self.checkpoint_at.get_or_insert_with(|| after(CHECKPOINT_INTERVAL));
        }
    }

    /// Passes an event to the watchers alone.
    pub(super) fn show(&mut self, event: Event) {
        self.unpublished.push(event);
    }

    /// A prompt's event happened before whatever the driver adds next, so it has to go first.
    fn take_prompts(&mut self) {
        self.unpublished
            .extend(std::iter::from_fn(|| self.prompts.try_recv().ok().map(|event| *event)));
    }

    /// Publishes what is left, and hands over what is needed to end the turn.
    pub(super) fn finish(mut self) -> (ConversationLease, OutcomeGuard) {
        self.publish();
        (self.owner, self.guard)
    }

    pub(super) fn publish(&mut self) {
        self.take_prompts();
        if !self.unpublished.is_empty() {
            self.guard.feed.push(self.unpublished.drain(..));
        }
    }

    /// Makes the events so far durable, with the key of a call that is about to start.
    pub(super) async fn flush(&mut self, starting: Option<String>) -> Result<()> {
        self.checkpoint_at = None;
        if self.has_gap {
            return Err(Error::new(ErrorKind::Store, "an earlier write to the journal failed"));
        }
        if self.unjournalled.is_empty() && self.marks.is_empty() && starting.is_none() {
            return Ok(());
        }
        let (events, marks) =
            (std::mem::take(&mut self.unjournalled), std::mem::take(&mut self.marks));
        let entry = Entry::Progress { events, starting: starting.clone(), marks };
        let journal = PENDING.of_turn(&self.queued.address, &self.queued.key);
        let written = Box::pin(self.owner.lease().append(&journal, &entry)).await;
        // A turn resumes from its journal, so that must have no gap.
        self.has_gap |= written.is_err();
        written?;
        starting.iter().for_each(|key| self.state.note_start(key));
        Ok(())
    }

    /// Journals that the input is about to be sent. With `queue`, it also marks the turn as in
    /// flight in that conversation's transcript.
    pub(super) async fn mark_sending(&mut self, queue: Option<&Arc<TurnQueue>>) -> Result<()> {
        let Self { owner, queued, .. } = self;
        owner
            .lease()
            .append(&PENDING.of_turn(&queued.address, &queued.key), &Entry::Sending)
            .await?;
        if let Some(queue) = queue
            && let Err(error) = queue.mark_in_flight(owner, queued).await
        {
            tracing::warn!(%error, "can't note a turn as in flight");
        }
        self.state.note_sending();
        Ok(())
    }

    /// Stops recording events. The turn is settled and its journal deleted, so another append would
    /// create a new, broken journal.
    pub(super) fn close(&mut self) {
        self.closed = true;
        self.checkpoint_at = None;
        self.unjournalled.clear();
        self.marks.clear();
    }
}
