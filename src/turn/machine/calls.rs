//! The life of a tool call within the machine: announced, checked, reviewed, run and ended.

use std::{collections::HashSet, sync::Arc};

use serde_json::{Value, json};

use super::{CallIndex, Command, Delivery, Machine, Phase, Review, ReviewStage, Verdict};
use crate::{
    letta::protocol::{
        builtin,
        command::Outbound,
        frame::CallRequest,
        mark::{self, BrokenCall, Flaw, GATEWAY_TOOL},
        note,
    },
    store::state::journal::CUT_OFF,
    tool::{
        run::{CallEnd, cut},
        set::{Action, RegisteredTool},
    },
    types::{
        event::Event,
        message::{CallStatus, ToolCall},
        nesting::{MAX_DEPTH, depth},
    },
    util::image::Image,
};

#[derive(Debug, Default)]
pub(super) struct Calls {
    pub(super) all: Vec<Call>,
    /// Where the current step's calls begin. A provider's id counts only among those.
    pub(super) step_start: usize,
    /// The current step's calls, while their arguments stream in.
    fragments: Vec<Fragment>,
    requests_seen: HashSet<String>,
}

#[derive(Debug)]
struct Fragment {
    id: String,
    name: String,
    arguments: String,
}

#[derive(Debug)]
pub(super) struct Call {
    pub(super) call: ToolCall,
    /// What Letta knows it by, which the gateway may have changed from the provider's id.
    letta_id: String,
    /// Why it must not run, if its arguments are not what the model meant to say.
    pub(super) flaw: Option<Flaw>,
    pub(super) stage: Stage,
    waiter: Option<Waiter>,
    /// Letta drops the result of a call whose id it has seen before, so the model asks again.
    pub(super) result_is_dropped: bool,
    /// Its result's images, until Letta is given them.
    pub(super) images: Vec<Image>,
}

#[derive(Debug, PartialEq)]
pub(super) enum Stage {
    Announced,
    AwaitingReview(ReviewStage),
    InReview,
    Approved {
        warned: bool,
    },
    /// The crate has the result already, and waits for Letta to ask for it.
    Answered(String),
    Running,
    Ended,
}

/// The request that Letta wants answered next.
#[derive(Debug)]
enum Waiter {
    Approval(String),
    Result(String),
}

impl Call {
    fn new(call: ToolCall, letta_id: String) -> Self {
        Self {
            call,
            letta_id,
            flaw: None,
            stage: Stage::Announced,
            waiter: None,
            result_is_dropped: false,
            images: Vec::new(),
        }
    }

    fn is_named(&self, name: &str) -> bool {
        self.call.name == name || self.flaw.is_some() && name == GATEWAY_TOOL
    }

    /// Takes the arguments that Letta asks about. Those of a broken call are only the mark.
    fn take_arguments(&mut self, arguments: Value) {
        if self.flaw.is_none() {
            self.call.arguments = storable(arguments);
        }
    }
}

impl Calls {
    pub(super) fn begin_step(&mut self) {
        self.step_start = self.all.len();
        self.fragments.clear();
    }

    pub(super) fn none_in_step(&self) -> bool {
        self.step_start == self.all.len()
    }

    /// A fragment with no id continues the last call.
    pub(super) fn add_fragment(&mut self, id: String, name: &str, arguments: &str) {
        match self.fragments.iter_mut().rfind(|known| id.is_empty() || known.id == id) {
            Some(known) => {
                known.arguments.push_str(arguments);
                if known.name.is_empty() {
                    name.clone_into(&mut known.name);
                }
            }
            None => {
                self.fragments.push(Fragment { id, name: name.into(), arguments: arguments.into() })
            }
        }
    }

    fn find(&self, id: &str) -> Option<CallIndex> {
        (self.step_start..self.all.len())
            .find(|&index| self.all[index].letta_id == id)
            .map(CallIndex)
    }

    // Only this file makes an index, and calls are never removed.
    pub(super) fn get(&mut self, index: CallIndex) -> &mut Call {
        &mut self.all[index.0]
    }

    fn indices(&self) -> impl Iterator<Item = CallIndex> + use<> {
        (self.step_start..self.all.len()).map(CallIndex)
    }
}

impl Machine {
    /// The provider's ids of all the turn's calls.
    pub(crate) fn call_ids(&self) -> Vec<String> {
        self.calls.all.iter().map(|call| call.call.id.clone()).collect()
    }

    /// The images of a call that ran before the input, and so has no result in Letta to hold them.
    pub(crate) fn unsent_images(&self) -> impl Iterator<Item = &Image> {
        self.calls.all.iter().flat_map(|call| &call.images)
    }

    /// Whether Letta is running a shell command, which is silent but has a deadline of its own.
    pub(crate) fn runs_shell(&self) -> bool {
        let mut step = self.calls.all.iter().skip(self.calls.step_start);
        step.any(|entry| entry.stage == Stage::Running && entry.call.name == builtin::BASH)
    }

    pub(crate) fn reviewed(&mut self, index: CallIndex, verdict: Verdict) {
        if self.calls.get(index).stage != Stage::InReview {
            return;
        }
        self.calls.get(index).stage = Stage::Announced;
        match verdict {
            Verdict::Run { warned } => self.approve(index, Stage::Approved { warned }),
            Verdict::Answer(answer) => self.approve(index, Stage::Answered(answer)),
            Verdict::Reject(end) => self.end_call(index, end),
            Verdict::Parked { id } => {
                self.calls.get(index).call.approval_id = Some(id);
                let output = "The call has not run. It awaits a person's decision, and you will be \
                              told the result in a later message. Don't call it again.";
                self.end_call(index, CallEnd::new(CallStatus::Pending, "parked", output));
            }
        }
        self.review_next();
    }

    pub(crate) fn ran(&mut self, index: CallIndex, end: CallEnd) {
        if self.calls.get(index).stage == Stage::Running {
            self.end_call(index, end);
        }
    }

    /// Takes up a parked call, under the key that it had then.
    pub(super) fn resume(&mut self, call: ToolCall) {
        let letta_id = call.id.clone();
        let index = self.add_call(Call::new(call, letta_id));
        self.check(index, ReviewStage::Decided);
    }

    /// Turns the step's fragments into calls, now that their arguments are whole.
    pub(super) fn announce_calls(&mut self) {
        let fragments = std::mem::take(&mut self.calls.fragments);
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
            call.idempotency_key = Some(format!("{}-{}", self.plan.id, self.calls.all.len() + 1));
            self.add_call(Call {
                flaw,
                result_is_dropped: reused && !self.is_guarded,
                ..Call::new(call, id)
            });
        }
    }

    /// Word of one of the step's calls means that all are whole. Word of another's means nothing.
    fn announce_step_of(&mut self, id: &str) {
        if self.calls.fragments.iter().any(|fragment| fragment.id == id) {
            self.announce_calls();
        }
    }

    fn add_call(&mut self, entry: Call) -> CallIndex {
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
            let text = note::mark_output(CallStatus::Refused, note::NO_TURN);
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
            _ if entry.call.arguments != request.arguments => {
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
        let is_builtin = self.tool(index).is_some_and(|tool| tool.is_builtin());
        if is_builtin && !matches!(self.calls.get(index).stage, Stage::Running | Stage::Ended) {
            self.leave_review(index);
            self.mark_started(index);
        }
    }

    /// The result of a built-in, or of a call that Letta turned down by itself.
    pub(super) fn on_call_returned(&mut self, id: &str, ok: bool, output: String) {
        self.announce_step_of(id);
        let Some(index) = self.calls.find(id) else { return };
        let is_builtin = self.tool(index).is_some_and(|tool| tool.is_builtin());
        let entry = self.calls.get(index);
        let end = match entry.stage {
            Stage::Ended => return,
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
        self.plan.tools.get(&self.calls.all[index.0].call.name).cloned()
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
        if self.tool(index).is_some_and(|tool| tool.is_builtin()) {
            self.mark_started(index);
        }
        let approval = match builtin::in_foreground(&self.calls.get(index).call) {
            Some(arguments) => Outbound::ApproveWith { request_id, arguments },
            None => Outbound::Approve { request_id },
        };
        self.commands.push_back(Command::Send(approval));
    }

    fn start(&mut self, index: CallIndex) {
        match std::mem::replace(&mut self.calls.get(index).stage, Stage::Announced) {
            Stage::Answered(answer) => self.end_call(index, CallEnd::ok(answer)),
            // Two identical calls of one step are both approved before the first one runs.
            Stage::Approved { warned: false } if self.repeats_unknown(index) => {
                let output =
                    "An identical call's effect is unknown, so this one needs approval. Ask again.";
                self.refuse(index, "repeats_unknown", output);
            }
            _ => {
                self.mark_started(index);
                let call = self.calls.get(index).call.clone();
                self.commands.push_back(Command::Run(index, call));
            }
        }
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

    fn end_call(&mut self, index: CallIndex, end: CallEnd) {
        let CallEnd { status, code, output, error, images } = end;
        let limit = self.plan.limits.tool_output_chars;
        let (output, error) = (cut(output, limit), error.map(|error| cut(error, limit)));
        let entry = self.calls.get(index);
        entry.call = ToolCall { status, output: Some(output.clone()), error, ..entry.call.clone() };
        entry.images = images;
        let call = entry.call.clone();
        call.track_unknown(&mut self.unknown);
        self.commands.push_back(Command::Record { call, code });
        self.reply(index, status, &output);
        self.leave_review(index);
        if self.phase == Phase::Local && self.ending.is_none() {
            self.deliver(Delivery::Input);
        }
    }

    fn reply(&mut self, index: CallIndex, status: CallStatus, output: &str) {
        let entry = self.calls.get(index);
        let text = note::mark_output(status, output);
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

/// Arguments too deep to read back from the journal become `null`, which no schema accepts.
fn storable(arguments: Value) -> Value {
    if depth(&arguments) <= MAX_DEPTH { arguments } else { Value::Null }
}
