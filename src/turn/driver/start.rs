//! What has to allow a turn before its model is asked: its hook, the model's provider and its budgets.

use std::{sync::Arc, time::SystemTime};

use tokio::time::{sleep, timeout};

use super::{Driver, unless};
use crate::{
    definition::{
        Definition,
        hook::{NewTurn, Start},
    },
    store::state::{
        journal::{HookDecision, Mark},
        waiting::Asked,
    },
    turn::{
        ModelChoice,
        outages::{Access, Finding, LONGEST_PAUSE},
    },
    types::{
        error::{Error, ErrorKind},
        outcome::Ending,
        time::{self, until},
    },
    util::boxed,
};

impl Driver {
    /// Asks the definition's hook, unless the turn has got past that.
    #[boxed]
    pub(super) async fn ask_hook(&mut self) -> Result<(), Ending> {
        let (state, queued) = (self.machine.state(), Arc::clone(&self.recorder.queued));
        let hook = self.job.definition.as_ref().and_then(|definition| definition.0.hook.clone());
        let Some(hook) = hook.filter(|_| state.hook.is_none() && !state.is_committed()) else {
            return Ok(());
        };
        let Asked { cause, input, .. } = queued.asked();
        let turn = NewTurn { origin: queued.origin(), cause, input };
        if self.machine.has_no_caller() || queued.can_resume() {
            // A hook that kills the host has to use up the turn's attempts, as a tool does.
            self.wake().await?;
        }
        let Start { note, model, budget, refusal } = loop {
            // The hook has a deadline of its own.
            self.reviewer.clock.progress(true);
            let asked = unless(&mut self.stop, hook.ask(turn.clone(), &self.job.limits)).await?;
            self.reviewer.clock.progress(false);
            match asked {
                Ok(start) => break start,
                Err(error) if !self.machine.has_no_caller() => {
                    return Err(Ending::Failed(error));
                }
                Err(error) => {
                    let retry_at = self.begin_wait(&error, None).await?;
                    self.wait(&error, sleep(until(retry_at))).await?;
                    self.give_way_if(|own, new| !Arc::ptr_eq(own, new), &error)?;
                    self.wake().await?;
                }
            }
        };
        if let Some(reason) = refusal {
            return Err(self.machine.fail_for_good(Error::new(ErrorKind::Refused, reason)));
        }
        let budget = budget.filter(|budget| !self.job.request.bounds.spends(budget));
        let allowance = budget.map(|budget| self.queue.services.allowance(&budget));
        self.machine.note(Mark::Decided(Box::new(HookDecision { note, model, allowance })));
        self.flush(None).await.map_err(Ending::Interrupted)
    }

    /// Finds the first model that isn't known to be down. A background turn waits for one.
    pub(super) async fn choose_model(&mut self) -> Result<ModelChoice, Ending> {
        let (services, models) = (Arc::clone(&self.queue.services), self.machine.models());
        let mut is_waiting = false;
        let model = loop {
            let changed = services.outages.changed();
            match self.find_model(&models).await? {
                Ok(model) if !is_waiting => break model,
                // It looks again once it has a slot, which may take long.
                Ok(_) => {
                    self.go_on().await?;
                    is_waiting = false;
                }
                Err(_) if !self.machine.waits_out_failures() => {
                    break models.first().cloned().unwrap_or_default();
                }
                Err((retry_at, error)) => {
                    if !std::mem::replace(&mut is_waiting, true) {
                        self.begin_wait(&error, Some(retry_at)).await?;
                    }
                    self.wait(&error, timeout(LONGEST_PAUSE.min(until(retry_at)), changed)).await?;
                    self.give_way_if(|own, new| !own.models().eq(new.models()), &error)?;
                }
            }
        };
        Ok(self.machine.ask(model))
    }

    /// Leaves a turn that no model has answered yet to its journal, if its agent has a new definition
    /// that `may_mend` what it waits for. It then resumes under that one.
    fn give_way_if(
        &self,
        may_mend: fn(&Arc<Definition>, &Arc<Definition>) -> bool,
        error: &Error,
    ) -> Result<(), Ending> {
        let new = self.queue.recovery_job.get().and_then(|job| job.definition);
        match self.job.definition.as_ref().zip(new) {
            Some((own, new))
                if may_mend(&own.0, &new.0)
                    && !self.machine.state().was_answered()
                    && self.machine.has_attempts_left(time::now()) =>
            {
                Err(Ending::Interrupted(error.clone()))
            }
            _ => Ok(()),
        }
    }

    /// The inner error says when one of the models may next be asked, and why the first can't be now.
    async fn find_model(
        &mut self,
        models: &[String],
    ) -> Result<Result<String, (SystemTime, Error)>, Ending> {
        let (outages, turn) = (&self.queue.services.outages, &self.recorder.queued.id);
        let mut down: Option<(SystemTime, Error)> = None;
        for model in models {
            let access = match self.machine.own_pause(model, time::now()) {
                Some((retry_at, error)) => Access::Wait(retry_at, error),
                None if !self.machine.minds_outages() => Access::Free,
                None => unless(&mut self.stop, outages.access(model, turn))
                    .await?
                    .map_err(Ending::Interrupted)?,
            };
            let Access::Wait(retry_at, error) = access else {
                if let Access::Probe = access {
                    self.probed = Some(model.clone());
                }
                return Ok(Ok(model.clone()));
            };
            down = Some(down.map_or((retry_at, error), |(first, why)| (first.min(retry_at), why)));
        }
        Ok(down.map_or(Ok(String::new()), Err))
    }

    /// Ends the outage of the model that the turn probes, as soon as that has begun a reply.
    pub(super) async fn report_answer(&mut self) {
        if let Some(model) = self.probed.take_if(|it| self.machine.has_heard(it)) {
            let report =
                self.queue.services.outages.report(&model, &self.recorder.queued.id, Finding::Up);
            Box::pin(report).await;
        }
    }

    /// Tells other turns what the attempt that has ended found out about its model.
    pub(super) async fn report_ending(&mut self) {
        let (outages, turn) = (&self.queue.services.outages, &self.recorder.queued.id);
        let asked = self.machine.asked().filter(|_| self.machine.minds_outages());
        let probed = self.probed.take();
        let (model, finding) = match (self.machine.ending(), asked, probed.as_deref()) {
            (Some(Ending::Failed(error)), Some(model), _) if error.is_outage() => {
                (model, Finding::Down(error))
            }
            (_, _, Some(model)) if self.machine.has_heard(model) => (model, Finding::Up),
            (_, _, Some(model)) => (model, Finding::Nothing),
            _ => return,
        };
        Box::pin(outages.report(model, turn, finding)).await;
    }

    /// Charges the turn's tokens to its stored budgets. The error is how it ends if one is used up.
    pub(super) async fn check_budgets(&mut self) -> Result<(), Ending> {
        let allowances = self.machine.allowances();
        if allowances.is_empty() {
            return Ok(());
        }
        let check = async {
            let tokens = self.machine.state().tally.usage.total_tokens();
            if tokens > self.charged {
                self.flush(None).await?;
                self.queue
                    .services
                    .charge(&allowances, &self.recorder.queued, tokens, false)
                    .await?;
                self.charged = tokens;
            }
            self.queue.services.used_up(&allowances).await
        };
        match Box::pin(check).await.map_err(Ending::Interrupted)? {
            Some(error) => Err(self.machine.ending_at_cap(error)),
            None => Ok(()),
        }
    }
}
