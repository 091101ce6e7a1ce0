//! The life of a tool call within the machine: announced, checked, reviewed, run and ended.

use std::sync::Arc;

use serde_json::{Value, json};

use super::{
    CallIndex, Command, Machine, Phase, Review, ReviewStage, Verdict,
    call_list::{Call, Fragment, Stage, Waiter, storable},
};
use crate::{
    letta::protocol::{
        account, builtin,
        command::Outbound,
        frame::{CallRequest, TOOLS_FORGOTTEN},
        mark::{self, BrokenCall, Flaw},
        note, result,
    },
    store::state::{
        journal::{CUT_OFF, Mark},
        records::Grant,
    },
    tool::{
        run::{BRIEF, CallEnd, REPEAT, cut},
        set::{Action, RegisteredTool},
    },
    types::{
        event::Event,
        message::{CallStatus, ToolCall},
    },
};

impl Machine {
    /// Whether Letta is running a shell command, which is silent but has a deadline of its own.
    pub(crate) fn runs_shell(&self) -> bool {
        let mut step = self.calls.all.iter().skip(self.calls.step_start);
        step.any(|entry| entry.stage == Stage::Running && entry.call.name == builtin::BASH)
    }

    /// Whether all the calls of a step have ended, so that Letta asks the model for the next.
    pub(crate) fn has_answered_step(&self) -> bool {
        let mut step = self.calls.all.iter().skip(self.calls.step_start);
        self.phase == Phase::Running
            && self.ending.is_none()
            && step.all(|entry| entry.stage == Stage::Ended)
    }

    /// Takes over what the review changed or found: the arguments, the idempotency key and a person's
    /// approval. Returns whether that approval is new, and so has to be made durable.
    pub(crate) fn revise(
        &mut self,
        index: CallIndex,
        call: &ToolCall,
        grant: Option<&Grant>,
    ) -> bool {
        let entry = self.calls.get(index);
        if entry.stage == Stage::InReview {
            (entry.call, entry.is_changed) = (call.clone(), grant.is_some_and(|it| it.changed));
        }
        self.note_revision(call);
        let known = self.state().facts(call).and_then(|facts| facts.grant.as_ref());
        let Some(grant) = grant.filter(|grant| Some(*grant) != known) else { return false };
        self.note(Mark::Approved { key: call.key().to_owned(), grant: grant.clone() });
        true
    }

    /// The journal has to have a call as it will run, for that is what a crash leaves unknown.
    pub(super) fn note_revision(&mut self, call: &ToolCall) {
        if self.state().calls().any(|known| known.key() == call.key() && known != call) {
            self.note(Mark::Revised { call: Box::new(call.clone()) });
        }
    }

    pub(crate) fn reviewed(&mut self, index: CallIndex, verdict: Verdict) {
        if self.calls.get(index).stage != Stage::InReview {
            return;
        }
        self.calls.get(index).stage = Stage::Announced;
        match verdict {
            Verdict::Run { warned } => self.approve(index, Stage::Approved { warned }),
            Verdict::Answer(answer) => self.approve(index, Stage::Answered(answer)),
            Verdict::Follow => self.approve(index, Stage::Following),
            Verdict::Reject(end) => self.end_call(index, end),
            Verdict::Parked { id } => {
                let shared = match self.calls.get(index).call.own_key {
                    Some(_) => {
                        " If an earlier call for the same effect is waiting, this one has joined it, and its own arguments won't be used."
                    }
                    None => "",
                };
                let output = format!(
                    "The call has not run. It awaits a person's decision {}, and you will be told \
                     the result in a later message. Don't call it again.{shared}",
                    account::reference(&id)
                );
                self.calls.get(index).call.approval_id = Some(id);
                self.end_call(index, CallEnd::new(CallStatus::Pending, "parked", output));
            }
        }
        self.review_next();
    }

    pub(crate) fn ran(&mut self, index: CallIndex, end: CallEnd) {
        if matches!(self.calls.get(index).stage, Stage::Running | Stage::Following) {
            self.end_call(index, end);
        }
    }

    /// Turns the step's fragments into calls, now that their arguments are whole.
    pub(super) fn announce_calls(&mut self) {
        let fragments = std::mem::take(&mut self.calls.fragments);
        if !fragments.is_empty() {
            self.mark(Mark::Stepped {
                token_cap: self.plan.bounds.tokens_without_budget(self.tokens),
            });
        }
        // With no gateway, Letta hides that a step was cut. Only its length can suggest it.
        let reached = |limit: u32| self.step.output_tokens >= u64::from(limit);
        let may_be_cut = !self.is_guarded && self.plan.output_limit.is_some_and(reached);
        let (last, mut step_bytes) = (fragments.len().saturating_sub(1), 0);
        for (position, Fragment { id, name, arguments }) in fragments.into_iter().enumerate() {
            if self.calls.find(&id).is_some() {
                continue;
            }
            let reused =
                self.used_ids.contains(&id) || self.calls.all.iter().any(|old| old.letta_id == id);
            // A gateway has seen to the limits, and its marks are not subject to them.
            let oversized = (!self.is_guarded)
                .then(|| Flaw::of_size(&arguments, self.plan.limits.arguments, &mut step_bytes))
                .flatten()
                .map(|flaw| BrokenCall::new(name.clone(), flaw, &arguments));
            let arguments = match oversized {
                Some(_) => Value::Null,
                None => serde_json::from_str(&arguments).map_or_else(|_| json!({}), storable),
            };
            let (name, arguments, flaw) = match oversized
                .or_else(|| BrokenCall::read(&name, &arguments))
            {
                Some(BrokenCall { tool, flaw, sent }) => (tool, sent.into(), Some(flaw)),
                None => (name, arguments, (may_be_cut && position == last).then_some(Flaw::Cut)),
            };
            let mut call = ToolCall::new(mark::provider_id(&id), name, arguments);
            call.idempotency_key = Some(self.numbered(self.calls.all.len() + 1));
            let entry =
                Call { flaw, result_is_dropped: reused && !self.is_guarded, ..Call::new(call, id) };
            match self.match_earlier_call(entry) {
                (repeat, true) => self.calls.all.push(repeat),
                (new, false) => drop(self.add_call(new)),
            }
        }
    }

    /// Once Letta mentions one of the step's calls, the arguments of all of them are whole. An id from
    /// another step or turn proves nothing.
    fn announce_step_of(&mut self, id: &str) {
        if self.calls.fragments.iter().any(|fragment| fragment.id == id) {
            self.announce_calls();
        }
    }

    pub(super) fn add_call(&mut self, entry: Call) -> CallIndex {
        if !note::is_hidden_tool(&entry.call.name) {
            self.emit(Event::ToolCall { call: Box::new(entry.call.clone()) });
        }
        self.calls.all.push(entry);
        CallIndex(self.calls.all.len() - 1)
    }

    pub(super) fn on_approval(&mut self, request: CallRequest) {
        self.announce_step_of(&request.call_id);
        // Anything but a first request about a call of this step is a repeat, or someone else's.
        let Some(index) = self.calls.find(&request.call_id) else { return };
        let entry = self.calls.get(index);
        if entry.stage != Stage::Announced || !entry.is_named(&request.name) {
            return;
        }
        entry.waiter = Some(Waiter::Approval(request.request_id));
        if self.ending.is_some() {
            return self.reply(index, CallStatus::Refused, "The turn was stopped.");
        }
        entry.take_arguments(request.arguments);
        self.check(index, ReviewStage::Approval);
    }

    pub(super) fn on_call(&mut self, request: CallRequest) {
        if !self.calls.requests_seen.insert(request.request_id.clone()) {
            return;
        }
        let running = self.phase == Phase::Running && self.ending.is_none();
        if running {
            self.announce_step_of(&request.call_id);
        }
        let index = self.calls.find(&request.call_id).filter(|&index| {
            let entry @ Call { stage, waiter, .. } = &self.calls.all[index.0];
            let is_taken = matches!(stage, Stage::Running | Stage::Ended)
                || matches!(waiter, Some(Waiter::Result(_)));
            running && entry.is_named(&request.name) && !is_taken
        });
        let Some(index) = index else {
            let text = result::write(CallStatus::Refused, note::NO_TURN, false);
            let CallRequest { request_id, call_id, .. } = request;
            let refusal = Outbound::CallResult {
                request_id,
                call_id,
                text,
                images: Vec::new(),
                is_error: true,
            };
            return self.commands.push_back(Command::Send(refusal));
        };
        let entry = self.calls.get(index);
        entry.waiter = Some(Waiter::Result(request.request_id));
        match entry.stage {
            Stage::Announced => {
                entry.take_arguments(request.arguments);
                self.check(index, ReviewStage::Unapproved);
            }
            Stage::AwaitingReview(_) | Stage::InReview => {
                self.refuse(index, "unapproved", "The call was not approved by the application.");
            }
            _ if entry.asked != request.arguments => {
                let output =
                    "The arguments differ from those that were approved. Send a JSON object.";
                self.refuse(index, "arguments_changed", output);
            }
            _ => self.start(index),
        }
    }

    /// A built-in that Letta runs with no approval still has to be in the journal.
    pub(super) fn on_call_started(&mut self, id: &str) {
        self.announce_step_of(id);
        let Some(index) = self.calls.find(id) else { return };
        let has_begun = matches!(self.calls.get(index).stage, Stage::Running | Stage::Ended);
        if self.is_builtin(index) && !has_begun {
            self.leave_review(index);
            self.mark_started(index);
        }
    }

    /// The result of a built-in, or of a call that Letta turned down by itself.
    pub(super) fn on_call_returned(&mut self, id: &str, ok: bool, output: String) {
        self.announce_step_of(id);
        let Some(index) = self.calls.find(id) else { return };
        let is_builtin = self.is_builtin(index);
        let entry = self.calls.get(index);
        let end = match entry.stage {
            Stage::Ended => return,
            _ if !ok && output.starts_with(TOOLS_FORGOTTEN) => {
                return self.on_tools_forgotten(index);
            }
            _ if is_builtin && ok => CallEnd::ok(output),
            Stage::Running if is_builtin => CallEnd::new(CallStatus::Failed, "error", output),
            // Letta gave up on it, but the tool runs on and its own end counts.
            Stage::Running => return,
            _ => CallEnd::new(CallStatus::Refused, "refused_by_letta", output),
        };
        entry.waiter = None;
        self.end_call(index, end);
    }

    /// A tool whose `Run` is still queued hasn't started, so its effect is not in doubt.
    pub(super) fn take_back_starts(&mut self) {
        for command in &self.commands {
            if let Command::Run(index, _) = command {
                self.calls.get(*index).stage = Stage::Approved { warned: false };
            }
        }
    }

    /// Ends what a stop interrupts: running calls become unknown, and the rest never start.
    pub(super) fn cut_off_calls(&mut self) {
        self.commands.extend([Command::DropReview, Command::SignalTools]);
        // Of every step, since Letta can give up on a call and go on while its tool still runs.
        for index in (0..self.calls.all.len()).map(CallIndex) {
            let entry = self.calls.get(index);
            match (&entry.stage, &entry.waiter) {
                (Stage::Running, _) => {
                    self.end_call(index, CallEnd::new(CallStatus::Unknown, "cancelled", CUT_OFF))
                }
                (Stage::Announced | Stage::Ended, _) => {}
                // Letta reports no end while it waits for a result.
                (_, Some(Waiter::Result(_))) => {
                    entry.stage = Stage::Ended;
                    self.reply(index, CallStatus::Refused, "The turn was stopped.");
                }
                _ => entry.stage = Stage::Ended,
            }
        }
    }

    pub(super) fn take_result_from_step(&mut self) {
        for index in self.calls.indices() {
            if let Some(Action::SubmitResult(result)) =
                self.tool(index).as_ref().map(|tool| &tool.action)
            {
                let entry = self.calls.get(index);
                let value =
                    result.read(&entry.call.arguments).ok().filter(|_| entry.flaw.is_none());
                self.value = self.value.take().or(value);
            }
        }
    }

    pub(super) fn tool(&self, index: CallIndex) -> Option<Arc<RegisteredTool>> {
        self.tools.get(&self.calls.all[index.0].call.name).cloned()
    }

    pub(super) fn is_builtin(&self, index: CallIndex) -> bool {
        self.tool(index).is_some_and(|tool| tool.is_builtin())
    }

    /// Reviews go one at a time and in order, and so do the prompts that they open.
    pub(super) fn review_next(&mut self) {
        if self.calls.all.iter().any(|call| call.stage == Stage::InReview) {
            return;
        }
        for index in self.calls.indices() {
            if let Stage::AwaitingReview(stage) = self.calls.get(index).stage {
                let repeats_unknown = self.repeats_unknown(index);
                let entry = self.calls.get(index);
                entry.stage = Stage::InReview;
                let review = Review { index, call: entry.call.clone(), stage, repeats_unknown };
                return self.commands.push_back(Command::Review(review));
            }
        }
    }

    fn leave_review(&mut self, index: CallIndex) {
        if std::mem::replace(&mut self.calls.get(index).stage, Stage::Ended) == Stage::InReview {
            self.commands.push_back(Command::DropReview);
            self.review_next();
        }
    }

    pub(super) fn approve(&mut self, index: CallIndex, stage: Stage) {
        let entry = self.calls.get(index);
        entry.stage = stage;
        let Some(Waiter::Approval(request_id)) =
            entry.waiter.take_if(|w| matches!(w, Waiter::Approval(_)))
        else {
            return self.start(index);
        };
        if self.is_builtin(index) {
            self.mark_started(index);
        }
        let approval = match builtin::in_foreground(&self.calls.get(index).call) {
            Some(arguments) => Outbound::ApproveWith { request_id, arguments },
            None => Outbound::Approve { request_id },
        };
        self.commands.push_back(Command::Send(approval));
    }

    pub(super) fn start(&mut self, index: CallIndex) {
        match std::mem::replace(&mut self.calls.get(index).stage, Stage::Announced) {
            Stage::Answered(end) => self.end_call(index, end),
            Stage::Following => {
                let entry = self.calls.get(index);
                entry.stage = Stage::Following;
                self.commands.push_back(Command::Follow(index, entry.call.clone()));
            }
            // Two identical calls of one step are both approved before the first one runs.
            Stage::Approved { warned: false } if self.repeats_unknown(index) => {
                let output =
                    "An identical call's effect is unknown, so this one needs approval. Ask again.";
                self.refuse(index, "repeats_unknown", output);
            }
            Stage::Approved { warned: true } => {
                let call = &mut self.calls.get(index).call;
                call.lifts_guard = self.unknown.contains(&call.tool_guard_entry());
                self.run(index);
            }
            _ => self.run(index),
        }
    }

    pub(super) fn run(&mut self, index: CallIndex) {
        self.mark_started(index);
        let entry = self.calls.get(index);
        entry.starts += 1;
        self.commands.push_back(Command::Run(index, entry.call.clone()));
    }

    fn mark_started(&mut self, index: CallIndex) {
        let entry = self.calls.get(index);
        entry.stage = Stage::Running;
        self.commands.push_back(Command::MarkStarted(entry.call.clone()));
    }

    pub(super) fn refuse(
        &mut self,
        index: CallIndex,
        code: &'static str,
        output: impl Into<String>,
    ) {
        self.end_call(index, CallEnd::new(CallStatus::Refused, code, output));
    }

    pub(super) fn end_call(&mut self, index: CallIndex, end: CallEnd) {
        let CallEnd { status, code, mut output, error, images } = end;
        let (limit, entry) = (self.plan.limits.tool_output_chars, self.calls.get(index));
        if entry.gets_recorded_result {
            self.reply(index, status, &output);
            return self.leave_review(index);
        }
        if entry.is_changed {
            let arguments = cut(entry.call.arguments.to_string(), BRIEF);
            output = result::with_changed_arguments(&arguments, &output);
        }
        let (output, error) = (cut(output, limit), error.map(|error| cut(error, limit)));
        let is_repeat = code == REPEAT && status.started();
        entry.call = ToolCall {
            status,
            output: Some(output.clone()),
            error,
            is_repeat,
            ..entry.call.clone()
        };
        self.results_had_images |= !images.is_empty();
        entry.images = images;
        let call = entry.call.clone();
        call.track_unknown(&mut self.unknown);
        if entry.is_changed && status == CallStatus::Unknown {
            let asked = ToolCall { arguments: entry.asked.clone(), ..call.clone() };
            asked.track_unknown(&mut self.unknown);
        }
        self.commands.push_back(Command::Record { call, code });
        self.reply(index, status, &output);
        self.leave_review(index);
        if self.phase == Phase::Local && self.ending.is_none() {
            self.leave_backlog(index);
        }
    }

    fn reply(&mut self, index: CallIndex, status: CallStatus, output: &str) {
        let entry = self.calls.get(index);
        let text = result::write(status, output, entry.is_changed);
        self.commands.extend(entry.waiter.take().map(|waiter| {
            Command::Send(match waiter {
                Waiter::Approval(request_id) => Outbound::Deny { request_id, message: text },
                Waiter::Result(request_id) => {
                    let (call_id, is_error) =
                        (entry.letta_id.clone(), status != CallStatus::Succeeded);
                    let images = std::mem::take(&mut entry.images);
                    Outbound::CallResult { request_id, call_id, text, images, is_error }
                }
            })
        }));
    }
}
