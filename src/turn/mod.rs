//! Turns, from the host's `send` to the recorded outcome.
//!
//! A [`TurnQueue`] admits a conversation's turns and runs them one at a time. For each, a driver
//! feeds the frames of a [`Transport`] to the machine, which does no I/O, and carries out the
//! machine's commands.
//!
//! - Sending an input and starting a tool are journalled before they happen, so neither is repeated
//!   after a crash.
//! - A turn runs only under its conversation's lease.
//! - A turn that resumes does so before any later turn of its conversation runs.
//! - Every admitted turn gives its watchers exactly one outcome.

mod admission;
mod budgets;
mod doubts;
pub(crate) mod dreams;
mod driver;
mod errands;
mod exclusive;
mod feed;
mod handle;
mod last_attempts;
mod lease;
mod live;
pub(crate) mod long_calls;
mod machine;
pub(crate) mod outages;
mod queue;
mod record;
mod resume;
pub(crate) mod rewound;
mod settle;
pub(crate) mod watch;

use std::{
    collections::HashMap,
    path::PathBuf,
    sync::{Arc, Mutex},
    time::{Duration, SystemTime},
};

use async_trait::async_trait;
pub(crate) use exclusive::{Exclusive, Mode};
pub use handle::Turn;
pub(crate) use lease::{ConversationLease, SharedLease, forgotten};
use live::LiveCount;
pub(crate) use queue::{Job, TurnQueue, archived};
pub(crate) use resume::RecoveryJob;
use tokio::sync::Semaphore;

use crate::{
    letta::protocol::Channel,
    recall::Index,
    store::{
        state::{State, journal::Mark},
        transcript::TimedTranscripts,
    },
    tool::{audit::AuditTrail, prompts::ToolInteractions, reach::Bounds, set::Toolset},
    types::{
        budget::Counter,
        error::Result,
        ids::{AgentAddress, ConversationAddress, TurnId, TurnKey},
        limits::Limits,
    },
    util::{
        secret::{Secret, redact_all},
        slots::Slots,
        sync::{Registry, Tasks},
    },
    waiting::Backlog,
};

/// What all of a runtime's turns share.
#[derive(Debug)]
pub(crate) struct Services {
    pub state: State,
    pub transcripts: TimedTranscripts,
    pub broker: ToolInteractions,
    pub audit: AuditTrail,
    pub bounds: Arc<Bounds>,
    pub tasks: Tasks,
    /// Caps the turns that are queued or running. Nobody waits for one of these.
    pub places: Arc<Semaphore>,
    /// Paces admissions, so that a burst of sends doesn't crowd all other calls out of the store.
    pub admissions: Arc<Slots>,
    /// API keys and tokens to redact, since a provider may quote them in an error.
    pub secrets: Vec<Secret>,
    pub queues: Registry<ConversationAddress, TurnQueue>,
    pub recovery_jobs: Registry<AgentAddress, RecoveryJob>,
    /// How turns were left when the store may have been failing, so that their journals may not say so.
    pub unwritten: Mutex<HashMap<TurnId, Mark>>,
    /// The budgets in this process whose use the store counts, by their ids.
    pub budgets: Registry<String, Counter>,
    pub outages: outages::Outages,
    pub last_attempts: last_attempts::LastAttempts,
    pub activities: Arc<watch::Activities>,
    pub backlog: Arc<Backlog>,
    pub index: Arc<Index>,
    /// Dreams take no slot that a user's turn could have.
    pub dream_slots: Arc<Slots>,
    pub live: LiveCount,
    /// How long to keep what models were sent, if at all.
    pub request_retention: Option<Duration>,
}

impl Services {
    pub(crate) fn queue(self: &Arc<Self>, address: &ConversationAddress) -> Arc<TurnQueue> {
        self.queues.get_or_insert(address, || TurnQueue::new(Arc::clone(self), address.clone()))
    }

    pub(crate) fn recovery_job(&self, agent: &AgentAddress) -> Arc<RecoveryJob> {
        self.recovery_jobs.get_or_insert(agent, RecoveryJob::default)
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

/// Which model an attempt asks, and how.
#[derive(Debug, Default)]
pub(crate) struct ModelChoice {
    /// The one to ask in place of the agent's own.
    pub other: Option<String>,
    /// The agent's own when the turn first asked that. The turn keeps it.
    pub own: Option<String>,
    /// Whether the turn sees to an outage itself, by waiting or with another model.
    pub fails_fast: bool,
    /// Whether Letta has said that it doesn't know the model, whatever it had listed.
    pub was_unknown: bool,
}

/// How a conversation's turns reach Letta.
#[async_trait]
pub(crate) trait Transport: Send + Sync {
    /// The cap on the turns in flight at its Letta.
    fn slots(&self) -> Arc<Slots>;

    /// Makes the conversation ready for an input, without sending one. It is tried again after a
    /// `Disconnected`, and may be dropped at any point. `resumed` is when the turn was queued, if it has
    /// been cut off since.
    async fn prepare(
        &self,
        owner: &ConversationLease,
        tools: &Toolset,
        limits: &Limits,
        choice: &ModelChoice,
        resumed: Option<SystemTime>,
    ) -> Result<Box<dyn Channel>>;

    /// Where the conversation's built-in tools work, if that is known.
    async fn directory(&self, owner: &ConversationLease) -> Result<Option<PathBuf>>;

    /// Whether the input of this turn is among the newest `depth` turns' that Letta has.
    /// `was_answered` if the model is known to have seen it.
    async fn has_input(
        &self,
        _owner: &ConversationLease,
        _turn: &TurnId,
        _depth: usize,
        _was_answered: bool,
    ) -> Result<bool> {
        Ok(false)
    }

    /// What the past has to say on an input, if the definition asks for that.
    async fn recall(&self, _owner: &ConversationLease, _input: &str) -> Option<String> {
        None
    }

    /// Shows the model's next step the memory as it is now.
    async fn refresh(&self, _owner: &ConversationLease) -> Result<()> {
        Ok(())
    }

    /// Stores what the turn has added to the conversation as the model sees it. `completed` is the
    /// turn, if it has completed.
    async fn keep_context(
        &self,
        _owner: &ConversationLease,
        _completed: Option<&TurnId>,
    ) -> Result<()> {
        Ok(())
    }

    /// An error if the disk under Letta is known to be full.
    async fn check_disk(&self) -> Result<()> {
        Ok(())
    }
}
