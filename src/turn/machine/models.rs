//! Decides which models a turn may ask, and whether it goes on after one was down.

use std::{collections::HashMap, time::SystemTime};

use super::Machine;
use crate::{
    store::state::waiting::Backoff,
    turn::{
        ModelChoice,
        outages::{LONGEST_PAUSE, pause_after, told_pause},
    },
    types::{
        error::{Error, ErrorKind},
        time::FOREVER,
    },
};

/// What a turn has found out about its models, over all its attempts.
#[derive(Debug, Default)]
pub(super) struct Models {
    failed: HashMap<String, Failure>,
    /// The agent's own model, as the first attempt that asked it found it.
    own: Option<String>,
    /// The step at which the turn last waited, and when it stops waiting there.
    give_up_at: Option<(u64, SystemTime)>,
}

#[derive(Debug)]
struct Failure {
    error: Error,
    in_a_row: usize,
    /// How many steps the turn had made by then.
    steps: u64,
    retry_at: SystemTime,
}

impl Machine {
    /// The models that the turn may ask, best first. One that a caller holds asks none twice.
    pub(crate) fn models(&self) -> Vec<String> {
        let chosen = self.state().hook.as_ref().and_then(|hook| hook.model.as_ref());
        let mut models: Vec<String> = Vec::new();
        for model in std::iter::once(chosen.unwrap_or(&self.plan.model)).chain(&self.plan.fallbacks)
        {
            let has_failed = self.attempts.models.failed.contains_key(model);
            if !models.contains(model) && (self.waits_out_failures() || !has_failed) {
                models.push(model.clone());
            }
        }
        models
    }

    pub(crate) fn waits_out_failures(&self) -> bool {
        self.plan.queued.cause.is_background()
    }

    /// Whether the turn does anything about an outage but fail.
    pub(crate) fn minds_outages(&self) -> bool {
        self.waits_out_failures() || !self.plan.fallbacks.is_empty()
    }

    /// Until when the turn leaves this model alone after its own failure, and why.
    pub(crate) fn own_pause(&self, model: &str, now: SystemTime) -> Option<(SystemTime, Error)> {
        let failure = self.attempts.models.failed.get(model).filter(|it| it.retry_at > now)?;
        Some((failure.retry_at, failure.error.clone()))
    }

    /// This attempt asks `model`.
    pub(crate) fn ask(&mut self, model: String) -> ModelChoice {
        let failure = self.attempts.models.failed.get(&model);
        let choice = ModelChoice {
            other: Some(model.clone()).filter(|model| *model != self.plan.model),
            own: self.attempts.models.own.clone(),
            fails_fast: !self.is_last_resort(&model),
            was_unknown: failure.is_some_and(|it| it.error.kind() == ErrorKind::UnknownModel),
        };
        self.asked = Some(model);
        choice
    }

    /// Whether the turn fails if this model does. Those before it have failed, or are known to be down.
    fn is_last_resort(&self, model: &str) -> bool {
        !self.waits_out_failures() && self.models().last().is_none_or(|last| last == model)
    }

    /// Letta has `model` ready for the attempt, if that is known.
    pub(crate) fn set_answering(&mut self, model: Option<String>) {
        if self.asked.as_ref() == Some(&self.plan.model) {
            self.attempts.models.own.clone_from(&model);
        }
        self.answering = model.unwrap_or_default();
    }

    /// The model that this attempt has asked, if it has come that far.
    pub(crate) fn asked(&self) -> Option<&str> {
        self.asked.as_deref()
    }

    /// Whether this model has begun a reply in this attempt.
    pub(crate) fn has_heard(&self, model: &str) -> bool {
        self.asked() == Some(model) && (self.has_replied || self.has_partial_reply)
    }

    /// Takes note of the attempt's error, and says whether another attempt is to follow.
    pub(super) fn outlasts(&mut self, error: &Error, now: SystemTime) -> bool {
        let Some(model) = self.asked.clone().filter(|_| error.is_outage()) else { return false };
        if self.is_last_resort(&model) {
            return false;
        }
        let (steps, failed) = (self.journal.state.steps, &mut self.attempts.models.failed);
        let in_a_row =
            failed.get(&model).filter(|it| it.steps == steps).map_or(0, |it| it.in_a_row) + 1;
        let retry_at = now + told_pause(error).unwrap_or(pause_after(in_a_row));
        failed.insert(model, Failure { error: error.clone(), in_a_row, steps, retry_at });
        // Failures can take longer than pauses, and the turn has to come to a wait all the same.
        let models = self.models();
        let failed = &mut self.attempts.models.failed;
        if models.iter().all(|model| failed.get(model).is_some_and(|it| it.steps == steps)) {
            failed.values_mut().for_each(|it| it.retry_at = it.retry_at.max(now + pause_after(1)));
        }
        true
    }

    /// When the turn stops waiting for its model, its hook or its task.
    pub(crate) fn give_up_at(&mut self, now: SystemTime) -> SystemTime {
        let since = self.state().setback.as_ref().and_then(|setback| setback.since).unwrap_or(now);
        let limit = self.plan.limits.resume_within.min(FOREVER);
        let (step, known) = (self.state().steps, &mut self.attempts.models.give_up_at);
        known.take_if(|(waited_at, _)| *waited_at != step);
        known.get_or_insert((step, since + limit)).1
    }

    /// What the journal is to say of a wait that begins now.
    pub(crate) fn setback(&self, error: String) -> Backoff {
        Backoff::after(self.state().setback.as_ref(), error, LONGEST_PAUSE)
    }
}
