//! Admits a turn: joins it to a known key, refuses it, or journals it and hands it to the queue.

use std::{sync::Arc, time::Duration};

use tokio::sync::{OwnedSemaphorePermit, oneshot};
use tracing::Instrument;

use super::{
    ConversationLease, Job, Mode, Turn, TurnQueue, archived,
    driver::{self, AdmittedTurn},
    queue::AdmissionGuard,
};
use crate::{
    definition::request::check_digest,
    store::state::{
        cause::Cause,
        journal::{Entry, Queued},
        keys::{DECIDED, PENDING, UNFINISHED},
        records::Settled,
    },
    tool::parking,
    types::{
        error::{Error, ErrorKind, Result},
        ids::{TurnId, TurnKey, random_id},
        time,
    },
    util::boxed,
    waiting::mailbox,
};

/// An admission that takes longer is waiting for a lease, and lets the next one begin.
const LONGEST_PACED: Duration = Duration::from_millis(250);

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
        let this = Arc::clone(self);
        let admit = Arc::clone(self).admit(admission, held, key.clone(), job, None);
        self.services.tasks.spawn(async move {
            let tenant = this.address.agent.tenant_key().unwrap_or_default();
            match this.services.admissions.pace(tenant, LONGEST_PACED, admit).await {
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
        self.services.tasks.spawn_while_closing(Box::pin(driver::run(turn).instrument(span)));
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

    #[boxed]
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
        // An input that an inbox has accepted keeps its key. The inbox accepts none until the journal is
        // there for it to see.
        let (state, path) = (&self.services.state, self.address.path());
        let mut inbox = None;
        if has_key && matches!(job.request.cause, Cause::Send | Cause::Round) {
            inbox = Some(mailbox::lease(state, &path).await?);
            if let Some(waiting) = mailbox::find_waiting(state, &path, key.as_str()).await? {
                same_input(&waiting.digest)?;
            }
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
        drop(inbox);
        Ok(Admitted::New(Box::new(Journalled { admission, owner, job, queued, place })))
    }

    /// A send that is turned away must not hide that an earlier send of its key is under way.
    async fn doubt_if_journalled(&self, key: &TurnKey, error: Error) -> Result<Error> {
        let is_journalled = self.services.state.has(&PENDING.of_turn(&self.address, key)).await?;
        Ok(if is_journalled { error.with_turn_in_doubt(key.as_str(), true) } else { error })
    }

    /// Fails if the conversation or the runtime has too many turns. Two kinds are never refused: the
    /// follow-up of a decision, which is already recorded, and a task, for which a turn is waiting.
    fn take_place(&self, job: &Job) -> Result<Option<OwnedSemaphorePermit>> {
        let place = || Arc::clone(&self.services.places).try_acquire_owned().ok();
        if matches!(job.request.cause, Cause::Decision(_) | Cause::Task { .. }) {
            return Ok(place());
        }
        let (key, limit) = (self.address.key.as_str(), job.limits.queued_turns);
        let message = if self.live_count() >= limit {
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
}
