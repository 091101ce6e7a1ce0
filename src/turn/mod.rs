//! Turns, from the host's `send` to the recorded outcome.
//!
//! A [`TurnQueue`] admits a conversation's turns and runs them one at a time. For each, a driver feeds
//! the frames of a [`Transport`] to the machine, and carries out its commands.

mod clock;
pub(crate) mod definition;
mod driver;
mod exclusive;
mod feed;
mod handle;
pub(crate) mod input;
mod lease;
mod machine;
mod notes;
mod queue;
pub(crate) mod request;
mod review;
pub(crate) mod run;
mod settle;

use std::sync::Arc;

use async_trait::async_trait;
pub(crate) use exclusive::{Exclusive, Mode};
pub use handle::Turn;
pub(crate) use lease::{ConversationLease, forgotten};
pub(crate) use queue::{Job, TurnQueue, archived};
use tokio::sync::Semaphore;

use crate::{
    approval::broker::ToolInteractions,
    letta::protocol::Channel,
    store::{
        state::{State, records::Parked},
        transcript::TimedTranscripts,
    },
    tool::{audit::AuditTrail, set::Toolset},
    types::{
        error::Result,
        ids::{ConversationAddress, TurnKey},
        limits::Limits,
    },
    util::{
        secret::{Secret, redact_all},
        sync::{Registry, Tasks},
    },
};

/// What all of a runtime's turns share.
#[derive(Debug)]
pub(crate) struct Services {
    pub state: State,
    pub transcripts: TimedTranscripts,
    pub broker: ToolInteractions,
    pub audit: AuditTrail,
    pub tasks: Tasks,
    /// Caps the turns in flight. Its queue is first come, first served.
    pub slots: Arc<Semaphore>,
    /// What a provider's error might quote.
    pub secrets: Vec<Secret>,
    pub queues: Registry<ConversationAddress, TurnQueue>,
    /// Whether there is a way to resolve a parked call.
    pub parks: bool,
}

impl Services {
    pub(crate) fn queue(self: &Arc<Self>, address: &ConversationAddress) -> Arc<TurnQueue> {
        self.queues.get_or_insert(address, || TurnQueue::new(Arc::clone(self), address.clone()))
    }

    pub(crate) fn redact(&self, text: &mut String) {
        redact_all(&self.secrets, text);
    }
}

impl TurnQueue {
    /// [`find`](Self::find), which runs to its end even if the caller stops waiting.
    pub(crate) async fn look_up(self: &Arc<Self>, key: TurnKey) -> Result<Option<Turn>> {
        let queue = Arc::clone(self);
        self.services.tasks.finish(async move { queue.find(&key).await }).await
    }
}

/// How a conversation's turns reach Letta.
#[async_trait]
pub(crate) trait Transport: Send + Sync {
    /// Makes the conversation ready for an input, without sending one. It is tried again after a
    /// `Disconnected`, and may be dropped at any point.
    async fn prepare(
        &self,
        owner: &ConversationLease,
        tools: &Toolset,
        limits: &Limits,
    ) -> Result<Box<dyn Channel>>;

    /// Hears of a call that was just parked, to see to its expiry.
    fn on_parked(&self, parked: &Parked);
}
