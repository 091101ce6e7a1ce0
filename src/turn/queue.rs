//! Admits a conversation's turns, and runs them one at a time in that order.

use std::sync::{
    Arc, Mutex, Weak,
    atomic::{AtomicBool, Ordering},
};

use tokio::sync::{OwnedMutexGuard, OwnedSemaphorePermit, oneshot};
use tracing::{Instrument, field::Empty};

use super::{
    ConversationLease, Mode, RecoveryJob, Services, Transport, Turn,
    driver::{self, AdmittedTurn},
    feed::{Feed, FeedWriter},
    lease::Owned,
    live::LiveTurns,
    watch::Hub,
};
use crate::{
    definition::{
        AgentDefinition,
        request::{TurnRequest, check_digest},
    },
    store::state::{
        cause::Cause,
        journal::{Entry, Queued},
        keys::{DECIDED, PENDING, SETTLED, UNFINISHED},
        records::Settled,
    },
    tool::{parking, set::Toolset},
    types::{
        error::{Error, ErrorKind, Result},
        ids::{ConversationAddress, TurnId, TurnKey, random_id},
        limits::Limits,
        time,
    },
    util::sync::lock,
    waiting::{mailbox, room::Seat, slot::Slot},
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

enum Admitted {
    New(Box<Journalled>),
    Known(Turn),
}

/// A turn that is in its journal, and has yet to be made live.
struct Journalled {
    admission: AdmissionGuard,
    owner: ConversationLease,
    job: Job,
    queued: Arc<Queued>,
    place: Option<OwnedSemaphorePermit>,
}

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
    pub(crate) async fn open_transcript(&self, owner: &ConversationLease) -> Result<()> {
        if self.transcript_opened.load(Ordering::Relaxed) {
            return Ok(());
        }
        let Some(record) = owner.find_record().await else { return Ok(()) };
        self.services.transcripts.of(self.address.path(), &record.letta_agent).open().await?;
        self.transcript_opened.store(true, Ordering::Relaxed);
        Ok(())
    }

    /// Returns once the turn is recorded and queued, or is known already.
    pub(crate) async fn submit(self: &Arc<Self>, job: Job) -> Result<Turn> {
        self.submit_at(self.admission().await, None, job).await
    }

    pub(super) async fn submit_at(
        self: &Arc<Self>,
        admission: AdmissionGuard,
        held: Option<ConversationLease>,
        mut job: Job,
    ) -> Result<Turn> {
        let key = self.check(&mut job)?;
        let (span, has_key) = (self.span(&job), job.request.key.is_some());
        // Admission runs in a task of its own, so that a caller who drops this future can't leave a
        // turn journalled but not running.
        let (admitted, answer) = oneshot::channel();
        // The future is boxed so that its memory is freed after admission. Inline, it would be part
        // of the task for the whole turn.
        let (this, admit) = (
            Arc::clone(self),
            Box::pin(Arc::clone(self).admit(admission, held, key.clone(), job, None)),
        );
        self.services.tasks.spawn(async move {
            match admit.await {
                Ok(Admitted::New(turn)) => {
                    let turn = this.make_live(*turn);
                    let _ = admitted.send(Ok(Turn::watching(turn.feed.feed())));
                    driver::run(turn).instrument(span).await;
                }
                Ok(Admitted::Known(turn)) => drop(admitted.send(Ok(turn))),
                Err(error) => drop(admitted.send(Err(error))),
            }
        })?;
        // With no answer, the task ended at an unknown point, perhaps after it began the journal.
        answer
            .await
            .unwrap_or_else(|_| Err(Error::shut_down().with_turn_in_doubt(key.as_str(), has_key)))
    }

    /// Admits a turn in place of those that `rewind` drops. A crash leaves both the turn and the rewind, or
    /// neither. It must not be dropped halfway.
    pub(super) async fn submit_with_rewind(
        self: &Arc<Self>,
        admission: AdmissionGuard,
        owner: ConversationLease,
        mut job: Job,
        rewind: impl Future<Output = Result<()>>,
    ) -> Result<Turn> {
        let (key, has_key, span) =
            (self.check(&mut job)?, job.request.key.is_some(), self.span(&job));
        let rewinds = Some(owner.record().await?.rewinds + 1);
        let turn = match Arc::clone(self)
            .admit(admission, Some(owner), key.clone(), job, rewinds)
            .await?
        {
            Admitted::New(turn) => turn,
            Admitted::Known(turn) => return Ok(turn),
        };
        if let Err(error) = rewind.await {
            turn.owner.note_orphan();
            return Err(error.with_turn_in_doubt(key.as_str(), has_key));
        }
        let turn = self.make_live(*turn);
        let handle = Turn::watching(turn.feed.feed());
        self.services.tasks.spawn_while_closing(driver::run(turn).instrument(span));
        Ok(handle)
    }

    /// Refuses a job that could never run, and gives it its key, its tools and its stored budget.
    fn check(&self, job: &mut Job) -> Result<TurnKey> {
        let key = TurnKey::new(&job.request.key.clone().unwrap_or_else(random_id))?;
        if job.request.cause.decided().is_none() {
            parking::check_not_reserved(key.as_str())?;
        }
        job.tools = job.request.tools(&job.tools)?;
        if job.request.bounds.has_stored_budget() {
            self.services.store_budget(&mut job.request.bounds);
        }
        Ok(key)
    }

    fn make_live(self: &Arc<Self>, turn: Journalled) -> Box<AdmittedTurn> {
        let Journalled { mut admission, owner, job, queued, place } = turn;
        self.enqueue(&mut admission, owner, job, queued, place)
    }

    async fn admit(
        self: Arc<Self>,
        mut admission: AdmissionGuard,
        held: Option<ConversationLease>,
        key: TurnKey,
        job: Job,
        after_rewind: Option<u64>,
    ) -> Result<Admitted> {
        let message = job.request.message();
        let digest = job.request.digest(&message);
        let same_input = |recorded: &str| check_digest(key.as_str(), recorded, &digest);
        let replay = |settled: Settled| {
            same_input(&settled.digest).map(|()| Admitted::Known(Turn::recorded(settled.outcome)))
        };
        if let Some(feed) = self.live_feed(&key) {
            return same_input(&feed.digest).map(|()| Admitted::Known(Turn::watching(&feed)));
        }
        let claimed = match held {
            Some(owner) if owner.is_suspended() => Ok(owner),
            Some(owner) => {
                owner.lease().check()?;
                self.catch_up(&owner, &mut admission).await.map(|()| owner)
            }
            None => self.claim(&mut admission, Mode::Wait).await,
        };
        let owner = match claimed {
            Err(busy) if busy.kind() == ErrorKind::Busy => {
                // The journal is read first, since it goes only after the outcome is stored.
                let busy = self.doubt_if_journalled(&key, busy).await?;
                return replay(self.settled(&key).await?.ok_or(busy)?);
            }
            claimed => claimed?,
        };
        // Recovery may have resumed this very turn. If that has been cut off again since, its
        // journal is still there, and must not be begun afresh.
        if let Some(feed) = self.live_feed(&key) {
            return same_input(&feed.digest).map(|()| Admitted::Known(Turn::watching(&feed)));
        }
        if let Err(suspended) = owner.check_not_suspended() {
            return Err(self.doubt_if_journalled(&key, suspended).await?);
        }
        // A recorded outcome is returned even where a new turn would be refused.
        let has_key = job.request.key.is_some();
        if has_key && let Some(settled) = self.settled(&key).await? {
            owner.release().await;
            return replay(settled);
        }
        if has_key
            && owner.record().await?.may_have_held_work
            && (self.services.state.has(&PENDING.of_turn(&self.address, &key).held()).await?
                || mailbox::find_held(&self.services.state, &self.address.path(), key.as_str())
                    .await?
                    .is_some())
        {
            let message =
                "that turn was imported unfinished, and is held; call `Runtime::release_imported`";
            return Err(Error::new(ErrorKind::Busy, message).with_turn_in_doubt(key.as_str(), true));
        }
        // An input that an inbox has accepted keeps its key.
        if has_key
            && matches!(job.request.cause, Cause::Send | Cause::Round)
            && let Some(waiting) =
                mailbox::find_waiting(&self.services.state, &self.address.path(), key.as_str())
                    .await?
        {
            same_input(&waiting.digest)?;
        }
        let place = self.accept(&owner, &job).await?;
        let now = time::now();
        admission.position = admission.position.saturating_add(1).max(time::to_micros(now));
        let queued = Arc::new(Queued {
            id: TurnId::random(),
            address: self.address.clone(),
            key: key.clone(),
            digest: digest.clone(),
            message,
            model: job.model.clone(),
            time: now,
            cause: job.request.cause.clone(),
            context: job.request.context.clone(),
            bounds: job.request.bounds.with_budget_as_cap(),
            content: job.request.content.to_stored(job.max_resumes() > 0)?,
            position: admission.position,
            max_resumes: job.max_resumes(),
            resume_until: now + job.limits.resume_within.min(time::FOREVER),
            after_rewind,
        });
        // Any other turn is recovered when its conversation is next used, which saves it two writes.
        // On a shared store, another replica may serve its definition. A task's has no next use.
        if queued.can_resume()
            || matches!(queued.cause, Cause::Task { .. })
            || self.services.state.is_shared()
            || self.services.backlog.wants_outcomes_of(&self.address.agent).await?
        {
            owner.set_alarm().await?;
        }
        if let Err(mut error) = self.begin_journal(&owner, &queued, has_key).await {
            // The write may have landed. Unless that can be deleted, the turn would resume, or be
            // listed for the host to send again.
            let journal = PENDING.of_turn(&self.address, &key);
            if owner.lease().delete(&journal).await.is_err() {
                error = error.with_turn_in_doubt(key.as_str(), has_key);
            }
            owner.note_orphan();
            return Err(error);
        }
        Ok(Admitted::New(Box::new(Journalled { admission, owner, job, queued, place })))
    }

    /// A send that is turned away must not hide that an earlier send of its key is under way.
    async fn doubt_if_journalled(&self, key: &TurnKey, error: Error) -> Result<Error> {
        let is_journalled = self.services.state.has(&PENDING.of_turn(&self.address, key)).await?;
        Ok(if is_journalled { error.with_turn_in_doubt(key.as_str(), true) } else { error })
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

    /// Fails if the conversation or the runtime has too many turns. Two kinds are never refused: the
    /// follow-up of a decision, which is already recorded, and a task, for which a turn is waiting.
    fn take_place(&self, job: &Job) -> Result<Option<OwnedSemaphorePermit>> {
        let place = || Arc::clone(&self.services.places).try_acquire_owned().ok();
        if matches!(job.request.cause, Cause::Decision(_) | Cause::Task { .. }) {
            return Ok(place());
        }
        let (key, limit) = (self.address.key.as_str(), job.limits.queued_turns);
        let message = if lock(&self.live).len() >= limit {
            format!(
                "the conversation {key:?} has reached its limit of {limit} queued turns; send \
                 again once some have ended, or raise `Limits::max_queued_turns`"
            )
        } else if let Some(place) = place() {
            return Ok(Some(place));
        } else {
            "the runtime has reached its limit of queued turns; send again once some have ended, \
             or raise `RuntimeBuilder::max_queued_turns`"
                .to_owned()
        };
        Err(Error::new(ErrorKind::Busy, message))
    }

    /// Fails if a new turn has to be refused, and otherwise takes its place in the queue.
    async fn accept(
        &self,
        owner: &ConversationLease,
        job: &Job,
    ) -> Result<Option<OwnedSemaphorePermit>> {
        // The sweep deletes a decision before its follow-up's key. So if neither is stored, the
        // follow-up ran long ago and has expired, and running it now would repeat the call.
        if let Some(id) = job.request.cause.approval()
            && self.services.state.get(&DECIDED.named(&self.address.agent, id)).await?.is_none()
        {
            return Err(parking::not_found(id));
        }
        if owner.record().await?.archived {
            return Err(archived(&self.address));
        }
        let place = self.take_place(job)?;
        job.request.bounds.check(0, 0).map(|()| place)
    }

    async fn begin_journal(
        &self,
        owner: &ConversationLease,
        queued: &Arc<Queued>,
        has_key: bool,
    ) -> Result<()> {
        let (address, key) = (&self.address, &queued.key);
        owner.lease().put(&PENDING.of_turn(address, key), &Entry::Queued(queued.clone())).await?;
        // If this key was listed as never sent, take it off that list. It nearly never is, and a read
        // is cheaper than a write.
        let unsent = UNFINISHED.of_turn(address, key);
        if has_key && self.services.state.has(&unsent).await? {
            owner.lease().delete(&unsent).await?;
        }
        Ok(())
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
        lock(&self.live).len() > 0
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
