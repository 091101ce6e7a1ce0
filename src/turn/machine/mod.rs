//! A turn as a state machine with no I/O: frames and verdicts go in, commands come out.

mod calls;
mod checks;
mod command;
mod failure;
#[cfg(test)]
mod tests;

use std::{
    collections::{HashMap, HashSet, VecDeque},
    sync::Arc,
};

use serde_json::Value;

use self::calls::Calls;
pub(crate) use self::command::{Command, Delivery, Review, ReviewStage, Verdict};
use crate::{
    letta::protocol::{
        command::Outbound,
        frame::{Delta, Frame, Runs, StopReason},
        mark::{self, Report},
        note::{CLIENT_ID_PREFIX, STEP_SEPARATOR, SUBMIT_RESULT},
    },
    store::state::records::Health,
    tool::set::Toolset,
    types::{
        budget::Caps,
        error::{Error, ErrorKind},
        event::{Event, Usage},
        ids::TurnId,
        limits::Limits,
        message::ToolCall,
        outcome::Ending,
    },
};

/// What a turn knows before it starts.
#[derive(Debug)]
pub(crate) struct Plan {
    pub id: TurnId,
    pub tools: Toolset,
    pub limits: Limits,
    pub caps: Caps,
    pub output_limit: Option<u32>,
}

/// The position of a call within its turn.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct CallIndex(usize);

#[derive(Debug, PartialEq)]
enum Phase {
    /// Nothing is with Letta: the turn hasn't begun, or a parked call is being run first.
    Local,
    /// An input is sent, but Letta may still be busy with someone else's.
    Sent,
    Running,
    Over {
        health: Health,
    },
}

#[derive(Debug)]
pub(crate) struct Machine {
    plan: Plan,
    phase: Phase,
    /// Set by the first stop, or by Letta's report of the end.
    ending: Option<Ending>,
    commands: VecDeque<Command>,
    deliveries: u32,
    /// Of the last input that was delivered.
    client_id: Arc<str>,
    /// Runs that serve other inputs, earlier turns among them.
    foreign_runs: HashSet<String>,
    /// Those of the last status since the delivery.
    last_runs: Runs,
    last_seq: HashMap<String, u64>,
    retries_seen: HashSet<String>,
    step: Step,
    has_text: bool,
    steps: u64,
    tokens: u64,
    model_error_is_transient: bool,
    /// Whether a gateway checks the model's replies.
    is_guarded: bool,
    /// The gateway's account of the last request, if that failed.
    report: Option<Report>,
    reports_seen: HashSet<String>,
    calls: Calls,
    /// Fingerprints of the conversation's calls whose effect is unknown.
    unknown: Vec<String>,
    /// Call ids that the provider used in earlier turns.
    used_ids: Vec<String>,
    failed_results: u32,
    broken_steps: u32,
    value: Option<Value>,
}

/// The model's current step.
#[derive(Debug, Default)]
struct Step {
    ended: bool,
    text: String,
    output_tokens: u64,
}

impl Machine {
    pub(crate) fn new(plan: Plan) -> Self {
        Self {
            plan,
            phase: Phase::Local,
            ending: None,
            commands: VecDeque::new(),
            deliveries: 0,
            client_id: Arc::default(),
            foreign_runs: HashSet::new(),
            last_runs: Runs::default(),
            last_seq: HashMap::new(),
            retries_seen: HashSet::new(),
            step: Step::default(),
            has_text: false,
            steps: 0,
            tokens: 0,
            model_error_is_transient: false,
            is_guarded: false,
            report: None,
            reports_seen: HashSet::new(),
            calls: Calls::default(),
            unknown: Vec::new(),
            used_ids: Vec::new(),
            failed_results: 0,
            broken_steps: 0,
            value: None,
        }
    }

    /// Begins the turn, after running a parked call that was approved, if there is one.
    pub(crate) fn begin(
        &mut self,
        unknown: Vec<String>,
        used_ids: Vec<String>,
        approved: Option<ToolCall>,
    ) {
        (self.unknown, self.used_ids) = (unknown, used_ids);
        match approved {
            Some(call) => self.resume(call),
            None => self.deliver(Delivery::Input),
        }
    }

    pub(crate) fn set_tools(&mut self, tools: Toolset) {
        self.plan.tools = tools;
    }

    pub(crate) fn set_guarded(&mut self, is_guarded: bool) {
        self.is_guarded = is_guarded;
    }

    pub(crate) fn next_command(&mut self) -> Option<Command> {
        self.commands.pop_front()
    }

    pub(crate) fn ending(&self) -> Option<&Ending> {
        self.ending.as_ref()
    }

    /// What the turn left behind in Letta. `None` while Letta has yet to report its end.
    pub(crate) fn health(&self) -> Option<Health> {
        match self.phase {
            Phase::Over { health } => Some(health),
            _ => None,
        }
    }

    /// Once its input has begun and the earlier runs are known, a status tells it nothing.
    pub(crate) fn needs_statuses(&self) -> bool {
        self.phase != Phase::Running || self.last_runs == Runs::default()
    }

    pub(crate) fn value(&self) -> Option<&Value> {
        self.value.as_ref()
    }

    /// Ends the turn from this side. It is over once Letta has confirmed.
    pub(crate) fn stop(&mut self, ending: Ending) {
        if self.ending.is_some() {
            return;
        }
        self.ending = Some(ending);
        // Nothing that lets the turn go on may follow a stop.
        self.take_back_starts();
        self.commands.retain(|command| {
            !matches!(
                command,
                Command::Review(_)
                    | Command::MarkStarted(_)
                    | Command::Run(..)
                    | Command::Send(Outbound::Approve { .. } | Outbound::ApproveWith { .. })
            )
        });
        match self.phase {
            Phase::Local => self.phase = Phase::Over { health: Health::Ready },
            // An abort now would hit someone else's turn, and park this input for later.
            Phase::Sent | Phase::Over { .. } => {}
            // First, so that the results that follow don't send the model on.
            Phase::Running => self.commands.push_front(Command::Send(Outbound::Abort)),
        }
        self.cut_off_calls();
    }

    /// The last `Deliver` was not carried out.
    pub(crate) fn undelivered(&mut self, ending: Ending) {
        self.phase = Phase::Over { health: Health::Ready };
        self.stop(ending);
    }

    /// Letta can no longer be heard, or spoken to.
    pub(crate) fn lost(&mut self, cause: Error) {
        if self.health().is_none() {
            let health =
                if self.phase == Phase::Local { Health::Ready } else { Health::Unconfirmed };
            self.phase = Phase::Over { health };
        }
        self.stop(Ending::Interrupted(cause));
    }

    /// Aborts again, after an abort that came too early.
    pub(crate) fn abort_again(&mut self) {
        if self.ending.is_some() && self.phase == Phase::Running {
            self.commands.push_back(Command::Send(Outbound::Abort));
        }
    }

    pub(crate) fn on_frame(&mut self, frame: Frame) {
        let own_id = Arc::clone(&self.client_id);
        let is_ours = |client_id: &String| **client_id == *own_id;
        match frame {
            Frame::Call(request) => self.on_call(request),
            _ if !matches!(self.phase, Phase::Sent | Phase::Running) => {}
            Frame::Accepted { client_id, started: true } if is_ours(&client_id) => self.started(),
            Frame::Rejected { client_id, error } if is_ours(&client_id) => {
                let message = format!("Letta refused the input: {error}");
                self.finish(Ending::Failed(Error::new(ErrorKind::Server, message)));
            }
            Frame::Status { runs, .. } if runs == self.last_runs => {}
            Frame::Status { runs, .. } => {
                for (run, is_ours) in runs.serving(&own_id) {
                    if is_ours {
                        self.foreign_runs.remove(run);
                        self.started();
                    } else if !self.foreign_runs.contains(run) {
                        self.foreign_runs.insert(run.to_owned());
                    }
                }
                self.last_runs = runs;
            }
            Frame::Delta { run, seq, delta } => {
                match &delta {
                    Delta::Echo { client_id } if is_ours(client_id) => self.started(),
                    Delta::Error { client_ids, .. } if client_ids.iter().any(is_ours) => {
                        self.started()
                    }
                    _ => {}
                }
                if self.owns(run.as_deref()) && self.is_new(run, seq) {
                    self.on_delta(delta);
                }
            }
            Frame::Approval(request) if self.phase == Phase::Running => self.on_approval(request),
            Frame::Finished { run, stop_reason, error } if self.owns(run.as_deref()) => {
                self.on_finished(run.is_some(), stop_reason, error);
            }
            _ => {}
        }
    }

    fn deliver(&mut self, what: Delivery) {
        self.deliveries += 1;
        self.client_id = format!("{CLIENT_ID_PREFIX}{}-{}", self.plan.id, self.deliveries).into();
        self.phase = Phase::Sent;
        self.step.ended = true;
        self.last_runs = Runs::default();
        self.foreign_runs.extend(self.last_seq.drain().map(|(run, _)| run));
        self.commands.push_back(Command::Deliver { client_id: self.client_id.to_string(), what });
    }

    fn started(&mut self) {
        if self.phase == Phase::Sent {
            self.phase = Phase::Running;
            self.abort_again();
        }
    }

    /// Letta runs one turn at a time, so once this one has begun, every new run is its own.
    fn owns(&self, run: Option<&str>) -> bool {
        self.phase == Phase::Running && run.is_none_or(|run| !self.foreign_runs.contains(run))
    }

    fn is_new(&mut self, run: Option<String>, seq: Option<u64>) -> bool {
        let (Some(run), Some(seq)) = (run, seq) else { return true };
        let last = self.last_seq.entry(run).or_default();
        let is_new = seq >= *last;
        *last = seq.saturating_add(1).max(*last);
        is_new
    }

    fn on_delta(&mut self, delta: Delta) {
        let stopping = self.ending.is_some();
        match delta {
            Delta::Usage(usage) => {
                self.step.output_tokens = usage.output_tokens;
                self.count(usage);
            }
            Delta::Summary(summary) if self.is_guarded => {
                let billed = mark::summary_usage(&summary).filter(|usage| usage.steps > 0);
                billed.into_iter().for_each(|usage| self.count(usage));
            }
            Delta::Report(report) => {
                if self.reports_seen.insert(report.id.clone()) {
                    report.usage.into_iter().for_each(|usage| self.count(usage));
                    self.report = Some(*report);
                }
            }
            _ if stopping => {}
            Delta::Overflow if !self.step.ended && !self.step.text.is_empty() => {
                self.on_retry(1, "the model's context was full".to_owned());
            }
            Delta::Text(text) => self.on_text(text),
            Delta::Reasoning(text) => {
                self.enter_step();
                self.emit(Event::Reasoning { text });
            }
            Delta::CallFragment { call_id, name, arguments } => {
                self.enter_step();
                self.calls.add_fragment(call_id, &name, &arguments);
            }
            Delta::CallStarted { call_id } => self.on_call_started(&call_id),
            Delta::CallReturned { call_id, ok, output } => {
                self.on_call_returned(&call_id, ok, output)
            }
            Delta::StepEnded { wants_tools } => {
                // A step that failed before it said anything must not stand for the one before.
                self.enter_step();
                self.step.ended = true;
                self.steps += 1;
                if wants_tools {
                    self.announce_calls();
                    self.stop_at_caps();
                    self.stop_at_broken_steps();
                }
            }
            Delta::Retry { id, attempt, reason } => {
                if id.is_empty() || self.retries_seen.insert(id) {
                    self.on_retry(attempt, reason);
                }
            }
            Delta::Error { retryable, .. } => self.model_error_is_transient |= retryable,
            Delta::Echo { .. } | Delta::Summary(_) | Delta::Overflow => {}
        }
    }

    fn count(&mut self, usage: Usage) {
        self.tokens = self.tokens.saturating_add(usage.total_tokens());
        self.plan.caps.budget.iter().for_each(|budget| budget.spend(usage.total_tokens()));
        self.emit(Event::Usage { usage });
    }

    fn enter_step(&mut self) {
        if self.step.ended {
            self.has_text |= !self.step.text.is_empty();
            self.step = Step::default();
            self.calls.begin_step();
        }
    }

    fn on_text(&mut self, mut text: String) {
        self.enter_step();
        if self.step.text.is_empty() {
            if text.trim_start().is_empty() {
                return;
            }
            let separator = if self.has_text { STEP_SEPARATOR } else { "" };
            text = format!("{separator}{}", text.trim_start());
        }
        self.step.text.push_str(&text);
        self.emit(Event::Text { text });
    }

    fn on_retry(&mut self, attempt: u32, reason: String) {
        // A step whose calls were announced is whole; the retry is of the request after it.
        if !self.calls.none_in_step() {
            self.enter_step();
        }
        self.calls.begin_step();
        (self.model_error_is_transient, self.report) = (false, None);
        let discarded = std::mem::take(&mut self.step.text);
        self.emit(Event::Retry { attempt, reason, discarded });
    }

    fn stop_at_caps(&mut self) {
        if let Err(reached) = self.plan.caps.check(self.steps, self.tokens) {
            // The step that passes a cap may be the one that brings the result.
            self.take_result_from_step();
            self.stop(if self.value.is_some() {
                Ending::Completed
            } else {
                Ending::Failed(reached)
            });
        }
    }

    fn on_finished(&mut self, ran: bool, stop_reason: StopReason, error: Option<String>) {
        let is_stuck =
            error.as_deref().is_some_and(|error| error.contains("already has an active run"));
        match stop_reason {
            StopReason::AwaitsApproval => {}
            _ if self.ending.is_some() => self.phase = Phase::Over { health: Health::Ready },
            _ if is_stuck && !ran && self.deliveries == 1 && self.last_seq.is_empty() => {
                self.deliver(Delivery::InputInFork);
            }
            StopReason::Completed
                if self.value.is_none() && self.plan.tools.get(SUBMIT_RESULT).is_some() =>
            {
                let may_go_on = self.plan.caps.check(self.steps, self.tokens);
                match self.spend_result_attempt("it answered in plain text").and(may_go_on) {
                    Ok(()) => self.deliver(Delivery::Nudge),
                    Err(error) => self.finish(Ending::Failed(error)),
                }
            }
            StopReason::Completed => self.finish(Ending::Completed),
            StopReason::Cancelled => self.finish(Ending::Cancelled),
            StopReason::OutputLimit => self.finish(Ending::Failed(failure::output_limit())),
            StopReason::Failed { name, may_pass } => {
                let transient = self.model_error_is_transient || may_pass;
                let error = match self.report.take() {
                    Some(report) => failure::reported(report),
                    None => failure::unreported(error.as_deref().unwrap_or(&name), transient),
                };
                self.finish(Ending::Failed(error));
            }
        }
    }

    fn finish(&mut self, ending: Ending) {
        self.phase = Phase::Over { health: Health::Ready };
        self.stop(ending);
    }

    fn spend_result_attempt(&mut self, problem: &str) -> Result<(), Error> {
        self.failed_results += 1;
        if self.failed_results <= self.plan.limits.result_retries {
            return Ok(());
        }
        let message = format!(
            "the model gave no valid result in {} tries (the last: {problem}); \
             simplify the type, or use a stronger model",
            self.failed_results
        );
        Err(Error::new(ErrorKind::InvalidResult, message))
    }

    fn emit(&mut self, event: Event) {
        self.commands.push_back(Command::Emit(event));
    }
}
