//! Passes a turn's events to its watchers, its journal and its tally.

use std::{sync::Arc, time::Duration};

use futures::FutureExt;
use tokio::{sync::mpsc::UnboundedReceiver, time::Instant};

use super::outcome_guard::OutcomeGuard;
use crate::{
    store::state::{
        journal::{Entry, Queued},
        keys::PENDING,
    },
    turn::{ConversationLease, TurnQueue},
    types::{error::Result, event::Event, outcome::Tally, time::after},
};

/// How much of a streaming reply a crash can lose.
const CHECKPOINT_INTERVAL: Duration = Duration::from_millis(200);

pub(super) struct Recorder {
    pub owner: ConversationLease,
    pub queued: Arc<Queued>,
    pub tally: Tally,
    /// Whether the journal may say that the input was sent or a tool started. From then on, the
    /// turn's key can't be freed for another attempt.
    pub committed: bool,
    pub checkpoint_at: Option<Instant>,
    pub guard: OutcomeGuard,
    /// The openings and closings of prompts, which the reviewer reports. They aren't journalled.
    pub prompts: UnboundedReceiver<Event>,
    unjournalled: Vec<Event>,
    unpublished: Vec<Event>,
    closed: bool,
}

impl Recorder {
    pub(super) fn new(
        owner: ConversationLease,
        queued: Arc<Queued>,
        guard: OutcomeGuard,
        prompts: UnboundedReceiver<Event>,
    ) -> Self {
        Self {
            owner,
            tally: Tally::new(queued.time),
            queued,
            committed: false,
            checkpoint_at: None,
            guard,
            prompts,
            unjournalled: Vec::new(),
            unpublished: Vec::new(),
            closed: false,
        }
    }

    pub(super) fn add(&mut self, event: Event) {
        if self.closed {
            return;
        }
        self.take_prompts();
        self.tally.add(&event);
        match (&event, self.unjournalled.last_mut()) {
            (Event::Reasoning { .. }, _) => {}
            (Event::Text { text: more }, Some(Event::Text { text })) => text.push_str(more),
            _ => {
                self.unjournalled.push(event.clone());
                self.checkpoint_at.get_or_insert_with(|| after(CHECKPOINT_INTERVAL));
            }
        }
        self.unpublished.push(event);
    }

    /// Passes an event to the watchers alone.
    pub(super) fn show(&mut self, event: Event) {
        self.unpublished.push(event);
    }

    /// A prompt's event happened before whatever the driver adds next, so it has to go first.
    fn take_prompts(&mut self) {
        self.unpublished.extend(std::iter::from_fn(|| self.prompts.try_recv().ok()));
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
        if self.unjournalled.is_empty() && starting.is_none() {
            return Ok(());
        }
        let commits = starting.is_some();
        let events = std::mem::take(&mut self.unjournalled);
        let journal = PENDING.of_turn(&self.queued.address, &self.queued.key);
        Box::pin(self.owner.lease().append(&journal, &Entry::Progress { events, starting }))
            .await?;
        self.committed |= commits;
        Ok(())
    }

    /// Journals that the input is about to be sent. With `queue`, it also marks the turn as in
    /// flight in that conversation's transcript.
    pub(super) async fn mark_sending(&mut self, queue: Option<&Arc<TurnQueue>>) -> Result<()> {
        let (owner, queued, queue) = (self.owner.clone(), self.queued.clone(), queue.cloned());
        let steps = async move {
            owner
                .lease()
                .append(&PENDING.of_turn(&queued.address, &queued.key), &Entry::Sending)
                .await?;
            if let Some(queue) = queue
                && let Err(error) = queue.mark_in_flight(&owner, &queued).await
            {
                tracing::warn!(%error, "can't note a turn as in flight");
            }
            Ok(())
        };
        self.owner.lease().in_a_row(steps.boxed()).await?;
        self.committed = true;
        Ok(())
    }

    /// Stops recording events. The turn is settled and its journal deleted, so another append would
    /// create a new, broken journal.
    pub(super) fn close(&mut self) {
        self.closed = true;
        self.checkpoint_at = None;
        self.unjournalled.clear();
    }
}
