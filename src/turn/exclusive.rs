//! Gives a piece of work the sole right to change a conversation.
//!
//! That right has two halves, which are always taken in this order: the queue's admission lock
//! keeps out the rest of this runtime, and the conversation's lease keeps out other replicas.

use std::{
    ops::Deref,
    sync::{Arc, Mutex},
    time::Duration,
};

use super::{
    ConversationLease, Job, Turn, TurnQueue,
    queue::{Admission, AdmissionGuard},
};
use crate::{
    store::state::{
        journal::{self, TurnState},
        keys::PENDING,
    },
    types::{
        error::{Error, Result},
        time,
    },
    util::{boxed, sync::lock},
};

/// Long enough for another replica to finish a look at the conversation, and no more.
const BRIEF_WAIT: Duration = Duration::from_millis(300);

/// How [`TurnQueue::exclusive`] treats others who are at work in the conversation. In every mode,
/// it is `Busy` if another replica keeps the lease.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Mode {
    /// This runtime's turns go on meanwhile, and another replica is waited for briefly.
    Wait,
    /// The same, with no wait for another replica.
    NoWait,
    /// It is `Busy` while a turn is queued or running.
    Idle,
    /// The turns are cancelled. Nothing is recovered, so the records need not be readable.
    Removal,
    /// The turns are waited for, and it is `Busy` if they take long. Those that only wait are left to
    /// their journals, from which they resume afterwards. Nothing is recovered.
    Still,
}

/// What exclusive work is given. It dereferences to the lease.
pub(crate) struct Exclusive {
    queue: Arc<TurnQueue>,
    lease: ConversationLease,
    /// Shared with `exclusive`, which lets go of it only after it has released the lease.
    admission: Arc<Mutex<Option<AdmissionGuard>>>,
}

impl TurnQueue {
    /// Runs `work` while no turn is admitted and no other replica can touch the conversation.
    /// Before that, it settles or resumes whatever an earlier owner left unfinished.
    ///
    /// Two conversations are always taken in the order of their keys.
    pub(crate) async fn exclusive<T, Work: Future<Output = Result<T>>>(
        self: &Arc<Self>,
        mode: Mode,
        work: impl FnOnce(Exclusive) -> Work,
    ) -> Result<T> {
        let mut admission = self.admission().await;
        let lease = self.claim(&mut admission, mode).await?;
        let admission = Arc::new(Mutex::new(Some(admission)));
        let exclusive = Exclusive {
            queue: Arc::clone(self),
            lease: lease.clone(),
            admission: Arc::clone(&admission),
        };
        let done = work(exclusive).await?;
        lease.release().await;
        Ok(done)
    }

    #[boxed]
    pub(super) async fn claim<'a>(
        self: &'a Arc<Self>,
        admission: &'a mut Admission,
        mode: Mode,
    ) -> Result<ConversationLease> {
        match mode {
            Mode::Wait | Mode::NoWait => {}
            Mode::Idle => self.wait_until_idle(admission).await?,
            Mode::Still => self.bring_to_rest(admission).await?,
            Mode::Removal => {
                self.live_turns().iter().rev().for_each(|turn| drop(turn.cancel()));
                admission.wait_for_last().await;
            }
        }
        let patience = if mode == Mode::NoWait { Duration::ZERO } else { BRIEF_WAIT };
        let lease = self.take_lease(admission, patience).await?;
        if !matches!(mode, Mode::Removal | Mode::Still) {
            self.catch_up(&lease, admission).await?;
        }
        if mode == Mode::Idle {
            // Recovery may have resumed a turn.
            self.wait_until_idle(admission).await?;
        }
        Ok(lease)
    }

    /// Finishes what an earlier owner or turn left unfinished.
    #[boxed]
    pub(super) async fn catch_up<'a>(
        self: &'a Arc<Self>,
        lease: &'a ConversationLease,
        admission: &mut Admission,
    ) -> Result<()> {
        self.open_transcript(lease).await?;
        self.finish_rewind(lease).await?;
        self.recover(lease, admission).await
    }

    /// Fails with `Busy` if a turn is queued or running. Otherwise it waits for the last turn's
    /// task, which may have its outcome and still be waiting for Letta to confirm a stop.
    async fn wait_until_idle(&self, admission: &mut Admission) -> Result<()> {
        if self.has_live_turns() {
            return Err(Error::busy(&self.describe(), self.services.state.holder()));
        }
        admission.wait_for_last().await;
        Ok(())
    }

    #[boxed]
    async fn bring_to_rest(&self, admission: &mut Admission) -> Result<()> {
        const BEFORE_SUSPENDING: Duration = Duration::from_secs(2);
        const LIMIT: Duration = Duration::from_secs(5);
        let began = tokio::time::Instant::now();
        while !admission.is_idle() {
            if began.elapsed() >= LIMIT {
                return Err(Error::busy(&self.describe(), self.services.state.holder()));
            }
            if began.elapsed() >= BEFORE_SUSPENDING && self.can_all_resume_freely().await? {
                ConversationLease::from_shared(&admission.lease)
                    .inspect(ConversationLease::suspend);
            }
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
        Ok(())
    }

    /// Whether nothing of any turn is running, so that cutting them off loses nothing.
    async fn can_all_resume_freely(&self) -> Result<bool> {
        let state = &self.services.state;
        for key in state.list(&PENDING.of_conversation(&self.address)).await? {
            if self.is_live(key.name())
                && let Some((queued, entries)) = journal::read(state, &key).await?
            {
                let turn = TurnState::of(&queued, &entries);
                if !turn.is_resting || !queued.has_attempts_left(&turn, time::now()) {
                    return Ok(false);
                }
            }
        }
        Ok(true)
    }

    /// Shares the lease that this runtime's turns hold, or else takes it from the store.
    async fn take_lease(
        &self,
        admission: &mut Admission,
        patience: Duration,
    ) -> Result<ConversationLease> {
        let owner = match ConversationLease::from_shared(&admission.lease) {
            Some(owner) => owner,
            None => {
                let name = crate::store::state::keys::conversation_lease(&self.address.path());
                let lease =
                    self.services.state.lease_within(&name, &self.describe(), patience).await?;
                ConversationLease::new(&self.services.backlog, &self.address, lease).await?
            }
        };
        admission.lease = owner.share();
        owner.lease().check().map(|()| owner)
    }

    fn describe(&self) -> String {
        format!("the conversation {:?}", self.address.key.as_str())
    }
}

impl Exclusive {
    /// Whether no turn is queued, running or still waiting for Letta to confirm its stop.
    pub(crate) fn is_idle(&self) -> bool {
        lock(&self.admission).as_mut().is_some_and(|admission| admission.is_idle())
    }

    /// Goes on as if the mode had been [`Mode::Idle`].
    pub(crate) async fn require_idle(&self) -> Result<()> {
        let mut admission = self.take_admission().await;
        let settle = async {
            self.queue.wait_until_idle(&mut admission).await?;
            self.lease.check_not_suspended()?;
            self.queue.catch_up(&self.lease, &mut admission).await?;
            self.queue.wait_until_idle(&mut admission).await
        };
        let settled = settle.await;
        *lock(&self.admission) = Some(admission);
        settled
    }

    /// Releases the admission lock but keeps the lease, so that slow work doesn't hold up this
    /// runtime's sends.
    pub(crate) fn let_turns_in(&self) {
        lock(&self.admission).take();
    }

    /// Admits a turn with the admission lock that this work holds, and so ahead of any waiting
    /// sends. That releases the lock. It fails if a turn has suspended the lease meanwhile, since the next
    /// grant can't be had while this work keeps the last.
    pub(crate) async fn submit(&self, job: Job) -> Result<Turn> {
        self.queue.submit_at(self.take_admission().await, Some(self.lease.clone()), job).await
    }

    /// The same for a turn that takes the place of those that `rewind` drops.
    pub(crate) async fn submit_with_rewind(
        &self,
        job: Job,
        rewind: impl Future<Output = Result<()>>,
    ) -> Result<Turn> {
        let admission = self.take_admission().await;
        self.queue.submit_with_rewind(admission, self.lease.clone(), job, rewind).await
    }

    async fn take_admission(&self) -> AdmissionGuard {
        let held = lock(&self.admission).take();
        match held {
            Some(admission) => admission,
            None => self.queue.admission().await,
        }
    }
}

impl Deref for Exclusive {
    type Target = ConversationLease;

    fn deref(&self) -> &ConversationLease {
        &self.lease
    }
}
