//! The beginning and the end of each attempt at a turn.
//!
//! A turn that can resume does so in place if only Letta was lost. Otherwise it suspends the lease,
//! which stops the turns behind it, and leaves its journal for the lease's next holder.

use std::time::Duration;

use futures::FutureExt;
use tokio::sync::oneshot;

use super::{Driver, plan, shutting_down, stop_signal};
use crate::{
    store::state::{
        cause::Cause,
        journal::Mark,
        records::{Grant, Health, Settled},
    },
    turn::{
        machine::{Machine, Start},
        settle::Pass,
    },
    types::{
        error::{Error, ErrorKind, Result},
        event::Event,
        message::ToolCall,
        outcome::{Ending, Outcome},
        time,
    },
    util::sync::lock,
};

impl Driver {
    /// Waits for the turns ahead and for a slot, and then begins.
    pub(super) async fn reach_front(
        &mut self,
        previous: &mut Option<oneshot::Receiver<()>>,
    ) -> Result<(), Ending> {
        let (queue, clock) = (&self.queue, &self.reviewer.clock);
        let wait = async {
            if let Some(ahead) = previous {
                let _ = ahead.await;
                *previous = None;
            }
            clock.start().await;
        };
        tokio::select! {
            biased;
            ending = &mut self.stop => return Err(ending),
            () = wait => {}
        }
        let owner = &self.recorder.owner;
        if owner.has_orphans() {
            // Recovery needs the admission lock, but its holder may have cancelled this turn and be
            // waiting for it to end. So the wait gives way to a stop, or the two would deadlock.
            let mut admission = tokio::select! {
                ending = &mut self.stop => return Err(ending),
                admission = queue.admission() => admission,
            };
            Box::pin(queue.recover(owner, &mut admission)).await.map_err(Ending::Interrupted)?;
        }
        if !self.is_recovered {
            self.job.request.bounds.check(0, 0).map_err(Ending::Failed)?;
        } else if queue.services.tasks.closing.is_cancelled() {
            return Err(shutting_down());
        } else {
            let cause = "the turn was cut off".to_owned();
            Box::pin(self.count_attempt(cause)).await.map_err(Ending::Interrupted)?;
        }
        self.begin().await
    }

    async fn begin(&mut self) -> Result<(), Ending> {
        self.job.tools = tokio::select! {
            biased;
            ending = &mut self.stop => return Err(ending),
            tools = self.job.tools.current() => tools,
        };
        self.machine.set_tools(self.job.tools.clone());
        self.reviewer.tools = self.job.tools.clone();
        self.reviewer.caller.iter_mut().for_each(|caller| caller.will_resume = Default::default());
        if let Cause::Completion(call) = &self.job.request.cause {
            // The turn that made the call may have ended since, and noted it as a success.
            let guard = self.recorder.owner.update_record(|it| it.note_completed(call));
            guard.await.map_err(Ending::Interrupted)?;
        }
        let record = self.recorder.owner.record().await.map_err(Ending::Failed)?;
        let span = tracing::Span::current();
        span.record("gen_ai.agent.id", record.letta_agent.as_str());
        span.record("gen_ai.conversation.id", record.letta_id.as_str());
        let approved = self.approved_call();
        let start = Start { unknown: record.unknown, used_ids: record.call_ids, approved };
        self.machine.begin(start, &self.recorder.state);
        Ok(())
    }

    /// Journals another attempt before it does anything, so that a turn that kills its host is
    /// counted too.
    async fn count_attempt(&mut self, reason: String) -> Result<()> {
        if self.left_unconfirmed {
            let doubt = self.recorder.owner.update_record(|record| {
                if record.health == Health::Ready {
                    record.health = Health::Unconfirmed;
                }
            });
            doubt.await?;
            self.left_unconfirmed = false;
        }
        self.end_cut_off_calls().await;
        let discarded = self.recorder.state.unfinished_text().to_owned();
        self.recorder.mark(Mark::Resumed);
        let attempt = self.recorder.state.resumes;
        tracing::warn!(attempt, reason, "resuming a turn");
        self.recorder.add(Event::Retry { attempt, reason, discarded });
        self.recorder.flush(None).await
    }

    async fn end_cut_off_calls(&mut self) {
        let queue = &self.queue;
        for call in self.recorder.state.cut_off_calls() {
            queue
                .services
                .audit
                .record(&queue.address.agent.id, &call, "crash", Duration::ZERO)
                .await;
            self.recorder.add(Event::ToolResult { call: Box::new(call) });
        }
    }

    /// Begins another attempt if Letta alone cut this one off, and says whether there is one to drive.
    pub(super) async fn try_again(&mut self) -> bool {
        let lost_letta = self.lost_letta.take();
        let Some(Ending::Interrupted(cause)) = self.machine.ending().cloned() else { return false };
        let goes_on = match self.machine.starts_over() {
            // Nothing crashed and nothing is in doubt, so this is for every turn.
            true => self.recorder.state.resumes < self.job.limits.resumes,
            false => lost_letta.as_ref() == Some(&cause) && self.may_resume(),
        };
        if !goes_on {
            return false;
        }
        self.left_unconfirmed |= self.machine.health() != Some(Health::Ready);
        self.machine = Machine::new(plan(&self.job, &self.recorder.queued));
        let (queue, clock) = (&self.queue, &self.reviewer.clock);
        self.stop = stop_signal(queue, &self.recorder.guard, clock, &self.recorder.owner);
        (self.channel, self.abort_again_at) = (None, None);
        for (_, held) in std::mem::take(&mut self.names) {
            held.lease.release().await;
        }
        if let Some(ending) = (&mut self.stop).now_or_never() {
            self.stop_for(ending);
            return true;
        }
        self.resume_clock().await;
        if self.machine.ending().is_none() {
            let counted = self.count_attempt(cause.to_string()).await.map_err(Ending::Interrupted);
            if let Err(ending) = async {
                counted?;
                self.begin().await
            }
            .await
            {
                self.stop_for(ending);
            }
        }
        true
    }

    pub(super) fn may_resume(&self) -> bool {
        self.recorder.queued.may_resume(&self.recorder.state, time::now())
    }

    fn has_attempts_left(&self) -> bool {
        self.recorder.queued.has_attempts_left(&self.recorder.state, time::now())
    }

    fn approved_call(&self) -> Option<(ToolCall, Grant)> {
        let decided = self.job.request.cause.decided().filter(|decided| decided.runs_call())?;
        let (resolution, warned) = (decided.resolution(), decided.parked.warning.is_some());
        let revision = decided.parked.revision.clone();
        Some((decided.parked.call.clone(), Grant { resolution, warned, changed: false, revision }))
    }

    /// Returns the outcome, and whether the journal is gone.
    pub(super) async fn settle(&mut self) -> (Outcome, bool) {
        let mut ending = self.machine.ending().cloned().unwrap_or_else(shutting_down);
        if let Ending::Interrupted(cause) = &ending {
            if self.recorder.guard.feed.feed().cancel.is_cancelled() {
                ending = Ending::Cancelled;
            } else if self.may_resume() {
                return (self.suspend(cause).await, false);
            }
        }
        let (outcome, concluded) = match self.record_outcome(ending).await {
            Ok(recorded) => recorded,
            Err(error) if self.has_attempts_left() => (self.suspend(&error).await, Err(error)),
            Err(error) => {
                let Driver { recorder, .. } = self;
                let ending = Ending::Interrupted(error.clone());
                (recorder.state.outcome(&recorder.queued.key, ending), Err(error))
            }
        };
        if let Err(error) = &concluded {
            tracing::error!(%error, "can't finish recording a turn; recovery will");
        }
        (outcome, concluded.is_ok())
    }

    /// Leaves the turn to its journal.
    async fn suspend(&mut self, cause: &Error) -> Outcome {
        if self.recorder.guard.feed.feed().cancel.is_cancelled() {
            self.recorder.mark(Mark::Cancelled);
            let id = self.recorder.queued.id.clone();
            lock(&self.queue.services.cancelled).insert(id);
        }
        self.recorder.owner.suspend();
        // What this fails to write, the next attempt does without.
        let _ = self.recorder.flush(None).await;
        self.recorder.state.tally.clone().into_suspension(&self.recorder.queued.key, cause)
    }

    /// The inner error is of a step that recovery can take, and leaves the outcome standing.
    async fn record_outcome(&mut self, mut ending: Ending) -> Result<(Outcome, Result<()>)> {
        // Letta reports a write that failed as if the model had.
        if let Ending::Failed(error) = &mut ending
            && matches!(error.kind(), ErrorKind::Model | ErrorKind::Server | ErrorKind::Timeout)
            && let Err(full) = self.job.transport.check_disk().await
        {
            *error = full;
        }
        self.complete_calls(&ending).await;
        let (queue, recorder) = (self.queue.clone(), &self.recorder);
        let (owner, queued) = (recorder.owner.clone(), recorder.queued.clone());
        let is_cancelled = ending == Ending::Cancelled;
        let mut outcome = recorder.state.outcome(&queued.key, ending);
        if !recorder.state.is_committed() && !is_cancelled {
            return match Box::pin(queue.free_key(&owner, &queued)).await {
                Err(error) if self.has_attempts_left() => Err(error),
                freed => Ok((outcome, freed)),
            };
        }
        outcome.rebuilt = self.is_rebuilt;
        outcome.value = self.machine.value().cloned().or(outcome.value);
        let health = self.machine.health().unwrap_or(Health::Stuck);
        let settled = Settled {
            id: queued.id.clone(),
            digest: queued.digest.clone(),
            time: time::now(),
            health: if self.left_unconfirmed { Health::Unconfirmed } else { health },
            call_ids: self.machine.call_ids(),
            told: self.told.clone(),
            left_out: self.machine.left_out(),
            outcome,
        };
        queue.record_outcome(&owner, &queued, &settled).await?;
        let concluded = queue.conclude(&owner, &queued, &settled, Pass::First).await;
        Ok((settled.outcome, concluded))
    }

    /// Makes the outcome say all that is known of the turn's calls.
    async fn complete_calls(&mut self, ending: &Ending) {
        // A turn that never began shows its approved call as not started, so the model is told later.
        if let Some((call, _)) = self.approved_call()
            && self.recorder.state.facts(&call).is_none()
        {
            self.recorder.add(Event::ToolCall { call: Box::new(call) });
        }
        if self.is_recovered {
            self.end_cut_off_calls().await;
        }
        if matches!(ending, Ending::Interrupted(_)) {
            let (queue, recorder) = (&self.queue, &self.recorder);
            for call in queue.settle_doubts(&self.job, &recorder.queued, &recorder.state).await {
                self.recorder.add(Event::ToolResult { call: Box::new(call) });
            }
        }
        self.recorder.publish();
    }
}
