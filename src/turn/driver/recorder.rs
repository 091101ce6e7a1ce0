//! Writes a turn's journal, and passes its events to its watchers.

use std::{sync::Arc, time::Duration};

use tokio::{sync::mpsc::UnboundedReceiver, time::Instant};

use super::outcome_guard::OutcomeGuard;
use crate::{
    store::state::{
        journal::{Entry, Queued},
        keys::PENDING,
    },
    turn::{ConversationLease, machine::Machine},
    types::{
        error::{Error, ErrorKind, Result},
        event::Event,
        interaction::InteractionRequest,
        time::after,
    },
};

/// How much of a streaming reply a crash can lose.
const CHECKPOINT_INTERVAL: Duration = Duration::from_millis(200);

pub(super) struct Recorder {
    pub owner: ConversationLease,
    pub queued: Arc<Queued>,
    /// When to write what the machine has for the journal, if nothing else does first.
    pub checkpoint_at: Option<Instant>,
    pub guard: OutcomeGuard,
    /// The events that reviews and tools report, which aren't journalled. They are boxed because a
    /// channel makes room for 32 items up front.
    pub side_events: UnboundedReceiver<Box<Event>>,
    /// The prompt that is open, by the events that are published.
    pub prompt: Option<Box<InteractionRequest>>,
    unpublished: Vec<Event>,
    journal: Journal,
}

#[derive(PartialEq)]
enum Journal {
    Open,
    /// A write failed. A later one would leave a gap, and a turn resumes from its journal.
    Failed,
    /// The turn is settled, so another write would create a new, broken journal.
    Deleted,
}

impl Recorder {
    pub(super) fn new(
        owner: ConversationLease,
        queued: Arc<Queued>,
        guard: OutcomeGuard,
        side_events: UnboundedReceiver<Box<Event>>,
    ) -> Self {
        let (unpublished, journal) = (Vec::new(), Journal::Open);
        Self {
            owner,
            queued,
            checkpoint_at: None,
            guard,
            side_events,
            prompt: None,
            unpublished,
            journal,
        }
    }

    /// Adds to what the watchers get next, behind the side events that happened before.
    pub(super) fn show(&mut self, event: Event) {
        self.take_side_events();
        self.unpublished.push(event);
    }

    /// The same for an event that was taken from [`side_events`](Self::side_events).
    pub(super) fn show_side_event(&mut self, event: Event) {
        self.unpublished.push(event);
    }

    fn take_side_events(&mut self) {
        self.unpublished
            .extend(std::iter::from_fn(|| self.side_events.try_recv().ok().map(|event| *event)));
    }

    pub(super) fn publish(&mut self) {
        self.take_side_events();
        for event in &self.unpublished {
            match event {
                Event::PromptOpened { request } => self.prompt = Some(request.clone()),
                Event::PromptClosed { .. } => self.prompt = None,
                _ => {}
            }
        }
        if !self.unpublished.is_empty() {
            self.guard.feed.push(self.unpublished.drain(..));
        }
    }

    /// Publishes what is left, and hands over what is needed to end the turn.
    pub(super) fn finish(mut self) -> (ConversationLease, OutcomeGuard) {
        self.publish();
        (self.owner, self.guard)
    }

    pub(super) fn plan_checkpoint(&mut self, machine: &Machine) {
        if machine.has_unwritten() && self.journal == Journal::Open {
            self.checkpoint_at.get_or_insert_with(|| after(CHECKPOINT_INTERVAL));
        }
    }

    /// Makes an entry durable, and then tells the machine.
    pub(super) async fn write(&mut self, machine: &mut Machine, entry: Entry) -> Result<()> {
        match self.journal {
            Journal::Open => {}
            Journal::Deleted => return Ok(()),
            Journal::Failed => {
                return Err(Error::new(ErrorKind::Store, "an earlier write to the journal failed"));
            }
        }
        let journal = PENDING.of_turn(&self.queued.address, &self.queued.key);
        let written = self.owner.lease().append(&journal, &entry).await;
        written.inspect_err(|_| self.journal = Journal::Failed)?;
        machine.written(&entry);
        Ok(())
    }

    pub(super) fn close(&mut self) {
        (self.journal, self.checkpoint_at) = (Journal::Deleted, None);
    }
}
