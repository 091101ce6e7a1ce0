//! The I/O at the beginning of each attempt, and at the end of the turn.

use futures::FutureExt;
use tokio::sync::oneshot;

use super::{Driver, stop_signal, unless};
use crate::{
    store::state::{cause::Cause, journal::Mark, records::Health},
    turn::{
        machine::{Start, shutting_down},
        settle::Pass,
    },
    types::{
        error::{Error, ErrorKind, Result},
        outcome::{Ending, Outcome},
        time,
    },
    util::{boxed, sync::lock, telemetry::Wait},
};

impl Driver {
    /// Waits for the turns ahead and for a slot, and then begins.
    pub(super) async fn reach_front(
        &mut self,
        previous: &mut Option<oneshot::Receiver<()>>,
    ) -> Result<(), Ending> {
        let (queue, clock) = (&self.queue, &self.reviewer.clock);
        let (mut seat, feed) = (self.job.seat.take(), self.recorder.guard.feed.feed());
        let wait = async {
            let _wait = Wait::Queue.begin();
            if let Some(ahead) = previous {
                if ahead.now_or_never().is_none() {
                    // That turn may wait for a person.
                    seat = None;
                    let _ = ahead.await;
                }
                *previous = None;
            }
            feed.began.get_or_init(time::now);
            let agent = &queue.address.agent;
            clock.start(agent.tenant_key().unwrap_or_else(|| agent.id.clone())).await;
        };
        unless(&mut self.stop, wait).await?;
        drop(seat);
        let owner = &self.recorder.owner;
        if owner.has_orphans() {
            // Recovery needs the admission lock, but its holder may have cancelled this turn and be
            // waiting for it to end. So the wait gives way to a stop, or the two would deadlock.
            let mut admission = unless(&mut self.stop, queue.admission()).await?;
            queue.recover(owner, &mut admission).await.map_err(Ending::Interrupted)?;
        }
        self.is_suspect = owner.find_record().await.is_some_and(|record| record.has_given_up);
        if !self.machine.is_recovered() {
            if self.is_suspect {
                self.go_on().await?;
            }
            self.job.request.bounds.check(0, 0).map_err(Ending::Failed)?;
            self.begin().await
        } else if self.queue.services.tasks.closing.is_cancelled() {
            Err(shutting_down())
        } else {
            self.resume("the turn was cut off".to_owned()).await
        }
    }

    /// Begins another attempt under the same lease.
    #[boxed]
    pub(super) async fn try_again(&mut self, cause: Error) -> Result<(), Ending> {
        let Self { queue, reviewer, recorder, .. } = self;
        self.stop = stop_signal(queue, &recorder.guard, &reviewer.clock, &recorder.owner);
        self.abort_again_at = None;
        self.last_channel = self.channel.take().or(self.last_channel.take());
        for (_, held) in std::mem::take(&mut self.names) {
            held.lease.release().await;
        }
        (&mut self.stop).now_or_never().map_or(Ok(()), Err)?;
        self.await_task().await?;
        self.resume(cause.to_string()).await
    }

    #[boxed]
    async fn resume(&mut self, reason: String) -> Result<(), Ending> {
        self.go_on().await?;
        if self.machine.left_unconfirmed() {
            let doubt = self.recorder.owner.update_record(|record| {
                if record.health == Health::Ready {
                    record.health = Health::Unconfirmed;
                }
            });
            doubt.await.map_err(Ending::Interrupted)?;
        }
        tracing::warn!(attempt = self.machine.state().resumes + 1, reason, "resuming a turn");
        self.machine.count_attempt(reason);
        self.carry_out_commands().await;
        self.machine.ending().cloned().map_or(Ok(()), Err)?;
        lock(&self.queue.services.unwritten).remove(&self.recorder.queued.id);
        self.begin().await
    }

    async fn begin(&mut self) -> Result<(), Ending> {
        self.ask_hook().await?;
        self.job.tools = unless(&mut self.stop, self.job.tools.current()).await?;
        self.reviewer.tools = self.job.tools.clone();
        if let Some(caller) = &mut self.reviewer.caller {
            let hook = self.machine.state().hook.as_ref();
            caller.hooks_allowance = hook.and_then(|hook| hook.allowance.clone());
            caller.will_resume = Default::default();
        }
        if let Cause::Completion(call) = &self.job.request.cause {
            // The turn that made the call may have ended since, and noted it as a success.
            let guard = self.recorder.owner.update_record(|it| it.note_completed(call));
            guard.await.map_err(Ending::Interrupted)?;
        }
        let record = self.recorder.owner.record().await.map_err(Ending::Failed)?;
        let span = tracing::Span::current();
        span.record("gen_ai.agent.id", record.letta_agent.as_str());
        span.record("gen_ai.conversation.id", record.letta_id.as_str());
        let tools = self.job.tools.clone();
        self.machine.begin(Start { tools, unknown: record.unknown, used_ids: record.call_ids });
        Ok(())
    }

    /// Returns the outcome, and whether the journal is gone.
    #[boxed]
    pub(super) async fn settle(&mut self, ending: Ending) -> (Outcome, bool) {
        self.note_if_replaced();
        self.task.take().into_iter().for_each(|task| (task.cancel)());
        let (outcome, concluded) = match self.record_outcome(ending).await {
            Ok(recorded) => recorded,
            Err(error) if self.machine.has_attempts_left(time::now()) => {
                (self.suspend(&error).await, Err(error))
            }
            Err(error) => (self.machine.outcome(Ending::Interrupted(error.clone())), Err(error)),
        };
        if let Err(error) = &concluded {
            tracing::error!(%error, "can't finish recording a turn; recovery will");
        }
        (outcome, concluded.is_ok())
    }

    /// Leaves the turn to its journal, and suspends the lease so that no turn runs before it.
    #[boxed]
    pub(super) async fn suspend(&mut self, cause: &Error) -> Outcome {
        self.excuse(&Ending::Interrupted(cause.clone()));
        self.note_if_replaced();
        if self.is_cancelled() {
            self.machine.note(Mark::Cancelled);
        }
        let (state, id) = (self.machine.state(), &self.recorder.queued.id);
        let left = [
            (state.is_replaced, Mark::Replaced),
            (state.is_cancelled, Mark::Cancelled),
            (state.is_resting, Mark::Rests),
        ];
        let mark = left.into_iter().find(|(applies, _)| *applies);
        lock(&self.queue.services.unwritten).extend(mark.map(|(_, mark)| (id.clone(), mark)));
        self.recorder.owner.suspend();
        // What this fails to write, the next attempt does without.
        let _ = self.flush(None).await;
        self.machine.state().tally.clone().into_suspension(&self.recorder.queued.key, cause)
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
        self.machine.close_calls();
        self.carry_out_commands().await;
        if matches!(ending, Ending::Interrupted(_)) {
            let (queued, state) = (&self.recorder.queued, self.machine.state());
            for call in self.queue.ask_tools_about_unknown(&self.job, queued, state).await {
                self.recorder.show(self.machine.add_result(call));
            }
            self.recorder.publish();
        }
        let (queue, owner, queued) = (&self.queue, &self.recorder.owner, &self.recorder.queued);
        let Some(settled) = self.machine.settled(ending.clone(), time::now()) else {
            return match queue.free_key(owner, queued).await {
                Err(error) if self.machine.has_attempts_left(time::now()) => Err(error),
                freed => Ok((self.machine.outcome(ending), freed)),
            };
        };
        if settled.outcome.sent {
            // First, so that the store has every turn that is recorded as completed.
            self.job
                .transport
                .keep_context(owner, (ending == Ending::Completed).then_some(&queued.id))
                .await?;
        }
        queue.record_outcome(owner, queued, &settled).await?;
        let concluded = queue.conclude(owner, queued, &settled, Pass::First).await;
        Ok((settled.outcome, concluded))
    }
}
