//! Puts turns that were cut off back in their conversation's queue.

use std::sync::{Arc, Mutex};

use futures::{FutureExt, future::BoxFuture};
use tracing::Instrument;

use super::{
    ConversationLease, Job, TurnQueue,
    driver::{self, AdmittedTurn},
    queue::Admission,
};
use crate::{
    definition::request::TurnRequest,
    store::state::journal::{Entry, Queued, TurnState},
    types::{error::Result, time},
    util::sync::lock,
};

/// A job with no request, from the definition that an agent was last opened or served with. Recovery
/// resumes turns and asks tools with it, whichever handle has set the recovery off.
#[derive(Default)]
pub(crate) struct RecoveryJob(Mutex<Option<Job>>);

// A job holds host code, which must not be dropped under the lock.
impl RecoveryJob {
    pub(super) fn get(&self) -> Option<Job> {
        lock(&self.0).clone()
    }

    pub(crate) fn set(&self, job: Job) {
        let _old = lock(&self.0).replace(job);
    }

    pub(crate) fn set_if_missing(&self, job: impl FnOnce() -> Job) {
        lock(&self.0).get_or_insert_with(job);
    }
}

impl std::fmt::Debug for RecoveryJob {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("RecoveryJob")
    }
}

/// What recovery does about a journal with no outcome.
pub(super) enum RecoveryPlan {
    Settle,
    /// It could resume, but no definition is at hand.
    Leave,
    Resume(Box<(Job, TurnState)>),
}

impl TurnQueue {
    pub(super) async fn plan_recovery(
        &self,
        owner: &ConversationLease,
        queued: &Queued,
        entries: &[Entry],
    ) -> Result<RecoveryPlan> {
        let state = TurnState::of(queued, entries);
        if !queued.may_resume(&state, time::now())
            || owner.record().await.is_err()
            || queued.is_abandoned(&self.services.state).await?
        {
            return Ok(RecoveryPlan::Settle);
        }
        let Some(template) = self.recovery_job.get() else { return Ok(RecoveryPlan::Leave) };
        let Ok(mut request) = TurnRequest::from_journal(queued) else {
            return Ok(RecoveryPlan::Settle);
        };
        request.bounds.max_tokens =
            request.bounds.max_tokens.into_iter().chain(state.token_cap).min();
        let job = Job { tools: request.remaining_tools(&template.tools), request, ..template };
        Ok(if job.max_resumes() > 0 {
            RecoveryPlan::Resume(Box::new((job, state)))
        } else {
            RecoveryPlan::Settle
        })
    }

    pub(super) fn resume(
        self: &Arc<Self>,
        admission: &mut Admission,
        owner: &ConversationLease,
        (queued, entries): (Queued, Vec<Entry>),
        (job, state): (Job, TurnState),
    ) {
        admission.position = admission.position.max(queued.position);
        let (span, place) =
            (self.span(&job), Arc::clone(&self.services.places).try_acquire_owned());
        let mut turn = self.enqueue(admission, owner.clone(), job, Arc::new(queued), place.ok());
        turn.recovered = Some(state);
        // A handle that joins gets the turn's events from its start.
        turn.feed.push(entries.into_iter().flat_map(|entry| match entry {
            Entry::Progress { events, .. } => events,
            Entry::Queued(_) | Entry::Sending => Vec::new(),
        }));
        self.services.tasks.spawn_while_closing(Box::pin(run(turn).instrument(span)));
    }
}

/// Boxed, since a turn that runs can set off a recovery that resumes others.
fn run(turn: Box<AdmittedTurn>) -> BoxFuture<'static, ()> {
    driver::run(turn).boxed()
}
