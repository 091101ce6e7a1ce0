//! Begins an attempt at a turn. Before Letta is sent anything, the machine works through a backlog
//! of calls, one by one: a parked call that was approved, and those that an earlier attempt left open.

use super::{
    CallIndex, Command, Delivery, Machine, ReviewStage,
    call_list::{Call, Stage},
};
use crate::{
    letta::protocol::note,
    store::state::{
        journal::{Mark, ResultSeen, TurnState},
        records::{Grant, Parked},
    },
    tool::{reconcile::NO_EFFECT, run::CallEnd, set::Toolset},
    types::{
        error::{Error, ErrorKind},
        message::{CallStatus, ToolCall},
        outcome::Ending,
    },
};

/// How often one attempt starts a call that keeps having no effect.
const MAX_STARTS: u32 = 3;

/// What an attempt takes over from the agent and the conversation.
#[derive(Debug, Default)]
pub(crate) struct Start {
    pub tools: Toolset,
    /// Fingerprints of the calls whose effect is unknown.
    pub unknown: Vec<String>,
    pub used_ids: Vec<String>,
}

impl Machine {
    pub(crate) fn begin(&mut self, start: Start) {
        (self.tools, self.unknown, self.used_ids) = (start.tools, start.unknown, start.used_ids);
        let state = &self.state().clone();
        self.steps = state.steps;
        self.tokens = state.tally.usage.total_tokens();
        self.has_text = !state.tally.text.is_empty();
        self.value.clone_from(&state.value);
        // The result's step may have had other calls, which the model has yet to hear of.
        let is_told = |call| state.facts(call).is_some_and(|it| it.seen == ResultSeen::Yes);
        self.ends_at_result &= self.value.is_none() || state.calls().all(is_told);
        state.calls().for_each(|call| self.restore(call, state));
        if let Some((call, grant)) = self.unseen_approved_call() {
            let key = call.key().to_owned();
            let index = self.add_call(Call::new(call.clone(), call.id));
            self.mark(Mark::Approved { key, grant });
            self.backlog.push_back(index);
        }
        self.take_from_backlog();
    }

    /// The parked call that the turn is to run, unless an earlier attempt has taken it on.
    pub(super) fn unseen_approved_call(&self) -> Option<(ToolCall, Grant)> {
        let decided = self.plan.queued.cause.decided().filter(|decided| decided.runs_call())?;
        let Parked { call, warning, revision, .. } = decided.parked.clone();
        let (resolution, warned) = (decided.resolution(), warning.is_some());
        let grant = Grant { resolution, warned, changed: false, revision };
        self.state().facts(&call).is_none().then_some((call, grant))
    }

    fn restore(&mut self, call: &ToolCall, state: &TurnState) {
        let index = CallIndex(self.calls.all.len());
        self.calls
            .all
            .push(Call { stage: Stage::Ended, ..Call::new(call.clone(), call.id.clone()) });
        let Some(facts) = state.facts(call) else { return };
        let (tool, is_open) = (self.tool(index), facts.seen == ResultSeen::Maybe);
        let entry = self.calls.get(index);
        entry.is_changed = facts.grant.as_ref().is_some_and(|grant| grant.changed);
        entry.first_asked_as = Some(facts.asked.clone());
        entry.repeatable_as = Some(facts.asked.clone());
        match call.status {
            // These go first: if one stays unknown, an identical call behind it needs approval.
            CallStatus::Unknown
                if is_open
                    && !call.is_erased
                    && tool.as_ref().is_some_and(|tool| tool.effect.can_tell()) =>
            {
                self.backlog.push_front(index);
            }
            // One that was never checked may not be what the model meant, and only Letta can run a
            // built-in. Those wait for the model to ask again.
            CallStatus::NotStarted => {
                let can_run = facts.is_checked && !self.is_builtin(index);
                self.backlog.extend((is_open && can_run).then_some(index));
            }
            _ => {
                let never_ran = note::is_to_be_made_again(call);
                entry.repeatable_as.take_if(|_| facts.seen != ResultSeen::MayAskAgain || never_ran);
                call.track_unknown(&mut self.unknown);
                // The model's own arguments differ if a person changed them.
                if call.status == CallStatus::Unknown && call.own_key.is_none() {
                    self.unknown.push(facts.asked.clone());
                }
            }
        }
    }

    /// Letta keeps the tools of only its last 4,096 turns, and fails every call of an older one. So
    /// this attempt ends, and the next runs the calls that were approved.
    pub(super) fn on_tools_forgotten(&mut self, index: CallIndex) {
        if self.is_builtin(index) {
            self.calls.get(index).waiter = None;
            self.refuse(index, "refused_by_letta", note::NOT_RUN);
        }
        // The step's results come together. A stop before a built-in's would leave that in doubt.
        let is_running = |index: CallIndex| self.calls.all[index.0].stage == Stage::Running;
        if self.calls.indices().any(|index| is_running(index) && self.is_builtin(index)) {
            return;
        }
        // Journal the answers that people have given, or the stop would lose them.
        for index in self.calls.indices() {
            if let Stage::Answered(_) = self.calls.get(index).stage {
                self.start(index);
            }
        }
        let message = "Letta forgot the turn's tools while thousands of newer turns began; \
                       use `Permission::Defer` for long waits, or raise `Limits::max_resumes`";
        self.stop(Ending::Interrupted(Error::new(ErrorKind::Interrupted, message)));
        self.starts_over = true;
    }

    /// A call of the backlog has ended.
    pub(super) fn leave_backlog(&mut self, index: CallIndex) {
        let (is_first_attempt, entry) = (self.state().resumes == 0, self.calls.get(index));
        // The model has yet to be told how it ended.
        self.attempts.intact.take_if(|_| entry.call.status != CallStatus::Unknown);
        if is_first_attempt || entry.call.status == CallStatus::Unknown {
            // The model's own arguments differ if a person changed them.
            let is_in_doubt =
                entry.call.status == CallStatus::Unknown && entry.call.own_key.is_none();
            self.unknown.extend(entry.repeatable_as.take().filter(|_| is_in_doubt));
        } else {
            entry.repeatable_as.get_or_insert_with(|| entry.call.fingerprint());
        }
        self.take_from_backlog();
    }

    fn take_from_backlog(&mut self) {
        let Some(index) = self.backlog.pop_front() else {
            return match self.plan.bounds.check(self.steps, self.tokens) {
                _ if self.value.is_some() && self.ends_at_result => self.stop(Ending::Completed),
                Err(_) if self.value.is_some() => self.stop(Ending::Completed),
                Err(reached) if self.state().resumes > 0 => self.stop(Ending::Failed(reached)),
                _ => self.deliver(Delivery::Input),
            };
        };
        let entry = self.calls.get(index);
        if entry.call.status == CallStatus::Unknown {
            entry.stage = Stage::Running;
            self.commands.push_back(Command::Reconcile(index, entry.call.clone()));
        } else {
            self.check(index, ReviewStage::Approval);
        }
    }

    /// The call's own tool has proved that it had no effect, so it may start again.
    pub(crate) fn had_no_effect(&mut self, index: CallIndex) {
        let entry = self.calls.get(index);
        if entry.stage != Stage::Running {
            return;
        }
        match entry.starts {
            // It is from an earlier attempt, and its permission may have changed since.
            0 => {
                let call = &mut entry.call;
                (call.status, call.output, call.error) = (CallStatus::NotStarted, None, None);
                entry.stage = Stage::Announced;
                self.check(index, ReviewStage::Approval);
            }
            1..MAX_STARTS => self.run(index),
            _ => self.end_call(index, CallEnd::new(CallStatus::Failed, "no_effect", NO_EFFECT)),
        }
    }

    /// Says whether the model is asking again for a call of an earlier attempt, and if so gives the
    /// new one that call's identity.
    pub(super) fn match_earlier_call(&mut self, mut new: Call) -> (Call, bool) {
        if self.state().resumes == 0 || new.flaw.is_some() {
            return (new, false);
        }
        let wanted = new.call.fingerprint();
        let is_it = |old: &&mut Call| {
            let is_asked = |asked: &String| *asked == wanted || old.call.fingerprint() == wanted;
            old.repeatable_as.as_ref().is_some_and(is_asked)
        };
        let Some(old) = self.calls.all.iter_mut().find(is_it) else { return (new, false) };
        old.repeatable_as = None;
        new.gets_recorded_result = old.call.status != CallStatus::NotStarted;
        new.is_changed = new.gets_recorded_result && old.is_changed;
        new.call = match new.gets_recorded_result {
            true => old.call.clone(),
            false => {
                ToolCall { id: new.call.id, arguments: new.call.arguments, ..old.call.clone() }
            }
        };
        (new, true)
    }

    /// Answers a repeat with the recorded result.
    pub(super) fn give_recorded_result(&mut self, index: CallIndex) {
        let call = &self.calls.get(index).call;
        let end = CallEnd::new(call.status, "repeat", call.output.clone().unwrap_or_default());
        let key = call.key().to_owned();
        self.mark(Mark::Repeated { key });
        // Letta would run a built-in that was approved, so that gets its result in a refusal.
        match end.status == CallStatus::Succeeded && !self.is_builtin(index) {
            true => self.approve(index, Stage::Answered(end)),
            false => self.end_call(index, end),
        }
    }
}
