//! Has a turn rest while it waits for a person, its task, its hook or its model.

use std::time::SystemTime;

use tokio::time::timeout;

use super::{Driver, unless};
use crate::{
    store::state::{journal::Mark, waiting::Backoff},
    tool::pauses::Pause,
    turn::machine::shutting_down,
    types::{
        error::{Error, ErrorKind},
        event::Event,
        outcome::Ending,
        time::{self, until},
    },
    util::{boxed, telemetry::Wait},
};

impl Driver {
    #[boxed]
    pub(super) async fn on_pause(&mut self, pause: Pause) -> Result<(), Ending> {
        match pause {
            _ if self.machine.ending().is_some() => Ok(()),
            // Whoever asked has been dropped, and will never end it.
            Pause::Begin(done) if done.is_closed() => Ok(()),
            Pause::Begin(_done) => self.rest().await,
            Pause::End(_done) => self.wake().await,
            Pause::UntilTaskEnds(task) => {
                self.machine.stop_for_task(&task.reason);
                self.task = Some(task);
                self.rest().await
            }
        }
    }

    /// Gives up the turn's places. A crash from now on uses up none of its attempts.
    async fn rest(&mut self) -> Result<(), Ending> {
        if self.recorder.queued.can_resume() && self.machine.rest() {
            self.flush(None).await.map_err(Ending::Interrupted)?;
        }
        self.reviewer.clock.pause();
        self.last_attempt = None;
        Ok(())
    }

    /// Goes on, and has the journal say so before any of the host's code runs.
    pub(super) async fn wake(&mut self) -> Result<(), Ending> {
        let was_resting = self.machine.state().is_resting;
        self.go_on().await?;
        match was_resting {
            true => self.flush(None).await.map_err(Ending::Interrupted),
            false => Ok(()),
        }
    }

    /// Gets the places that the turn needs to run, unless it has them.
    #[boxed]
    pub(super) async fn go_on(&mut self) -> Result<(), Ending> {
        // The wait can be long, and the watchers should know that a prompt is closed.
        self.recorder.publish();
        if self.last_attempt.is_none() && (self.is_suspect || self.machine.is_last_attempt()) {
            // With a slot in hand, it could keep the turn that is ahead of it from getting one.
            self.reviewer.clock.pause();
            let queued = &self.recorder.queued;
            let outermost =
                queued.cause.callers().first().cloned().unwrap_or_else(|| queued.journal_path());
            let begin = self.queue.services.last_attempts.begin(outermost);
            self.last_attempt = Some(unless(&mut self.stop, begin).await?);
        }
        unless(&mut self.stop, self.reviewer.clock.run()).await?;
        self.machine.go_on();
        Ok(())
    }

    /// Rests, and tells the watchers and the inventory why. Returns when to try again: at `retry_at`,
    /// or else after a pause that grows with each wait.
    pub(super) async fn begin_wait(
        &mut self,
        error: &Error,
        retry_at: Option<SystemTime>,
    ) -> Result<SystemTime, Ending> {
        tracing::warn!(%error, "a turn has to wait");
        let setback = self.machine.setback(error.to_string());
        let retry_at = retry_at.unwrap_or(setback.retry_at);
        self.machine.note(Mark::Waits(Backoff { retry_at, ..setback }));
        self.flush(None).await.map_err(Ending::Interrupted)?;
        self.recorder.show(Event::Waiting { reason: error.to_string() });
        self.recorder.publish();
        self.rest().await?;
        // A task's caller now gives up the slot that the task has run in.
        self.reviewer.clock.reset(self.job.transport.slots());
        Ok(retry_at)
    }

    /// Waits for `over`. If the turn has waited for as long as it may, it fails with `error`. A
    /// shutdown doesn't wait for it.
    pub(super) async fn wait(&mut self, error: &Error, over: impl Future) -> Result<(), Ending> {
        let (give_up_at, _wait) = (self.machine.give_up_at(time::now()), Wait::Failure.begin());
        let over = timeout(until(give_up_at), over);
        let closing = &self.queue.services.tasks.closing;
        let waited = unless(&mut self.stop, closing.run_until_cancelled(over)).await?;
        if waited.ok_or_else(shutting_down)?.is_err() || time::now() >= give_up_at {
            return Err(self.machine.fail_for_good(error.clone()));
        }
        let is_abandoned = self.recorder.queued.is_abandoned(&self.queue.services.state).await;
        if is_abandoned.map_err(Ending::Interrupted)? { Err(Ending::Cancelled) } else { Ok(()) }
    }

    /// Waits for the task that the last attempt ended for, if it did.
    pub(super) async fn await_task(&mut self) -> Result<(), Ending> {
        let Some(mut task) = self.task.take() else { return Ok(()) };
        let error = Error::new(ErrorKind::Timeout, format!("its task waits: {}", task.reason));
        let wait = async {
            self.begin_wait(&error, None).await?;
            self.wait(&error, &mut task.ended).await
        };
        let waited = wait.await;
        self.task = waited.is_err().then_some(task);
        waited
    }
}
