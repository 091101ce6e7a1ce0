//! Makes sure that every turn ends for those who watch it.

use std::sync::Arc;

use crate::{
    store::state::journal::Queued,
    turn::{ConversationLease, TurnQueue, feed::FeedWriter},
    types::{
        error::{Error, ErrorKind},
        outcome::{Ending, Tally},
    },
};

/// Gives the turn's watchers an outcome even if its task is dropped with the async runtime, or a
/// host's store panics.
pub(super) struct OutcomeGuard {
    pub feed: FeedWriter,
    queue: Arc<TurnQueue>,
    queued: Arc<Queued>,
    /// Kept until the turn is retired, so that a journal left behind can be noted for recovery.
    owner: Option<ConversationLease>,
}

impl OutcomeGuard {
    pub(super) fn new(
        queue: &Arc<TurnQueue>,
        feed: FeedWriter,
        queued: &Arc<Queued>,
        owner: &ConversationLease,
    ) -> Self {
        Self { feed, queue: queue.clone(), queued: queued.clone(), owner: Some(owner.clone()) }
    }

    /// Takes the turn off the queue's list of live turns.
    pub(super) fn retire(&mut self, journal_is_gone: bool) {
        let orphaned = self.owner.take().filter(|_| !journal_is_gone);
        self.queue.retire(&self.queued.key, self.feed.feed(), orphaned.as_ref());
    }
}

impl Drop for OutcomeGuard {
    fn drop(&mut self) {
        if self.feed.feed().has_ended() {
            return;
        }
        let is_resumable = self.queued.can_resume();
        if is_resumable {
            self.owner.iter().for_each(ConversationLease::suspend);
        }
        self.retire(false);
        let mut tally = Tally::new(self.queued.time);
        self.feed.feed().for_each_event(|event| tally.add(event));
        // A tool may have started that no event tells of, so the error doesn't invite a retry.
        let message = "the turn's task ended early; send its key again for the recorded outcome";
        let cause = Error::new(ErrorKind::Interrupted, message).retryable(false);
        self.feed.end(|| match is_resumable {
            true => tally.into_suspension(&self.queued.key, &cause),
            false => tally.into_outcome(&self.queued.key, Ending::Interrupted(cause), true),
        });
    }
}
