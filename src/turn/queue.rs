//! Keeps a conversation's live turns, and runs them one at a time in the order of their admission.

use std::sync::{
    Arc, Mutex, Weak,
    atomic::{AtomicBool, Ordering},
};

use tokio::sync::{OwnedMutexGuard, OwnedSemaphorePermit, oneshot};
use tracing::field::Empty;

use super::{
    ConversationLease, Mode, RecoveryJob, Services, Transport, Turn,
    driver::AdmittedTurn,
    feed::{Feed, FeedWriter},
    lease::Owned,
    live::LiveTurns,
    watch::Hub,
};
use crate::{
    definition::{AgentDefinition, request::TurnRequest},
    store::state::{
        journal::Queued,
        keys::{PENDING, SETTLED},
        records::Settled,
    },
    tool::set::Toolset,
    types::{
        error::{Error, ErrorKind, Result},
        ids::{ConversationAddress, TurnKey},
        limits::Limits,
    },
    util::{boxed, sync::lock},
    waiting::{room::Seat, slot::Slot},
};

/// A turn to run, with all that comes from its agent's definition.
#[derive(Clone)]
pub(crate) struct Job {
    pub request: TurnRequest,
    pub tools: Toolset,
    pub limits: Limits,
    pub model: String,
    /// The most tokens that the host lets the model write in one step.
    pub output_limit: Option<u32>,
    pub transport: Arc<dyn Transport>,
    /// A headless session has none.
    pub definition: Option<AgentDefinition>,
    /// For an inbox's turn: its conversation's seat, which it keeps while it waits for a slot.
    pub seat: Option<Arc<Seat>>,
}

impl Job {
    /// How often the turn may go on after it was cut off.
    pub(super) fn max_resumes(&self) -> u32 {
        let resumes = self.definition.as_ref().is_some_and(|definition| definition.0.resumes);
        if resumes || self.request.cause.is_background() { self.limits.resumes } else { 0 }
    }
}

pub(crate) struct TurnQueue {
    pub services: Arc<Services>,
    pub address: ConversationAddress,
    pub hub: Arc<Hub>,
    admission: Arc<tokio::sync::Mutex<Admission>>,
    live: Mutex<LiveTurns>,
    last_replacing: Mutex<Option<Slot>>,
    transcript_opened: AtomicBool,
    pub recovery_job: Arc<RecoveryJob>,
}

/// What the admission lock guards. Whoever holds that lock is the only one in this runtime who
/// admits a turn, recovers one or creates the conversation.
#[derive(Debug, Default)]
pub(super) struct Admission {
    /// The lease that this runtime holds for the conversation, if it still does.
    pub lease: Weak<Owned>,
    /// Closes when the most recently admitted turn, and every turn before it, has finished. The
    /// next turn waits for it.
    last: Option<oneshot::Receiver<()>>,
    /// The position of the last turn that was admitted.
    pub position: u64,
}

impl Admission {
    /// Whether no turn is queued, running or still waiting for Letta to confirm its stop.
    pub(crate) fn is_idle(&mut self) -> bool {
        self.last.take_if(|last| last.try_recv() != Err(oneshot::error::TryRecvError::Empty));
        self.last.is_none()
    }

    pub(super) async fn wait_for_last(&mut self) {
        if let Some(last) = self.last.take() {
            let _ = last.await;
        }
    }
}

pub(super) type AdmissionGuard = OwnedMutexGuard<Admission>;

impl TurnQueue {
    pub(super) fn new(services: Arc<Services>, address: ConversationAddress) -> Self {
        Self {
            hub: services.activities.hub(&address),
            recovery_job: services.recovery_job(&address.agent),
            services,
            address,
            admission: Arc::default(),
            live: Mutex::default(),
            last_replacing: Mutex::default(),
            transcript_opened: AtomicBool::new(false),
        }
    }

    pub(super) fn span(&self, job: &Job) -> tracing::Span {
        tracing::info_span!(
            "invoke_agent",
            otel.name = %format_args!("invoke_agent {}", self.address.agent.id),
            gen_ai.operation.name = "invoke_agent",
            gen_ai.agent.name = self.address.agent.id,
            gen_ai.agent.id = Empty,
            gen_ai.conversation.id = Empty,
            gen_ai.request.model = job.model,
            gen_ai.usage.input_tokens = Empty,
            gen_ai.usage.output_tokens = Empty,
            letta_agent.status = Empty,
            "error.type" = Empty, otel.status_code = Empty,
        )
    }

    pub(super) async fn admission(&self) -> AdmissionGuard {
        Arc::clone(&self.admission).lock_owned().await
    }

    /// Applies the transcript's rules on owners and retention, once.
    #[boxed]
    pub(crate) async fn open_transcript(&self, owner: &ConversationLease) -> Result<()> {
        if self.transcript_opened.load(Ordering::Relaxed) {
            return Ok(());
        }
        let Some(record) = owner.find_record().await else { return Ok(()) };
        self.services.transcripts.of(self.address.path(), &record.letta_agent).open().await?;
        self.transcript_opened.store(true, Ordering::Relaxed);
        Ok(())
    }

    /// Makes a journalled turn live, behind those that are.
    pub(super) fn enqueue(
        self: &Arc<Self>,
        admission: &mut Admission,
        owner: ConversationLease,
        job: Job,
        queued: Arc<Queued>,
        place: Option<OwnedSemaphorePermit>,
    ) -> Box<AdmittedTurn> {
        let Queued { key, digest, message, .. } = &*queued;
        let feed = FeedWriter::new(key.to_string(), digest.clone(), Some(message.clone()));
        let feed = feed.shown_in(&self.hub);
        lock(&self.live).add(key, Arc::clone(feed.feed()), place);
        let (done, last) = oneshot::channel();
        let (queue, previous) = (Arc::clone(self), admission.last.replace(last));
        Box::new(AdmittedTurn { queue, owner, job, queued, recovered: None, feed, previous, done })
    }

    /// The turn with this key, whether it is queued, running or ended.
    pub(crate) async fn find(self: &Arc<Self>, key: &TurnKey) -> Result<Option<Turn>> {
        let mut admission = self.admission().await;
        if let Some(feed) = self.live_feed(key) {
            return Ok(Some(Turn::watching(&feed)));
        }
        if !self.services.state.entries(&PENDING.of_turn(&self.address, key)).await?.is_empty() {
            let owner = self.claim(&mut admission, Mode::Wait).await?;
            if let Some(feed) = self.live_feed(key) {
                return Ok(Some(Turn::watching(&feed)));
            }
            owner.check_not_suspended()?;
            owner.release().await;
        }
        Ok(self.settled(key).await?.map(|settled| Turn::recorded(settled.outcome)))
    }

    pub(crate) fn live_turns(&self) -> Vec<Turn> {
        lock(&self.live).oldest_first().map(Turn::watching).collect()
    }

    /// Whether this replacing input has yet to have its one chance to cancel a turn. It has now.
    pub(crate) fn may_replace(&self, slot: &Slot) -> bool {
        lock(&self.last_replacing).replace(slot.clone()).as_ref() != Some(slot)
    }

    pub(crate) fn live_turn(&self, key: &TurnKey) -> Option<Turn> {
        self.live_feed(key).map(|feed| Turn::watching(&feed))
    }

    pub(crate) fn has_live_turns(&self) -> bool {
        self.live_count() > 0
    }

    pub(super) fn live_count(&self) -> usize {
        lock(&self.live).len()
    }

    pub(super) fn live_feed(&self, key: &TurnKey) -> Option<Arc<Feed>> {
        lock(&self.live).get(&key.file_name()).cloned()
    }

    pub(super) fn is_live(&self, file_name: &str) -> bool {
        lock(&self.live).get(file_name).is_some()
    }

    /// Removes a turn from the live ones. If it leaves its journal behind, `orphaned` is the lease
    /// on which to note that recovery is due. Both happen under one lock: a send that found the
    /// turn neither live nor due for recovery would admit its key again.
    pub(super) fn retire(
        &self,
        key: &TurnKey,
        feed: &Arc<Feed>,
        orphaned: Option<&ConversationLease>,
    ) {
        let mut live = lock(&self.live);
        orphaned.inspect(|owner| owner.note_orphan());
        live.remove(key, feed);
    }

    pub(super) async fn settled(&self, key: &TurnKey) -> Result<Option<Settled>> {
        self.services.state.get(&SETTLED.of_turn(&self.address, key)).await
    }
}

impl std::fmt::Debug for TurnQueue {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("TurnQueue").field("address", &self.address).finish_non_exhaustive()
    }
}

pub(crate) fn archived(address: &ConversationAddress) -> Error {
    let message = format!(
        "the conversation {:?} is archived; unarchive it, or use another",
        address.key.as_str()
    );
    Error::new(ErrorKind::Archived, message)
}
