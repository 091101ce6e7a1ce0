//! A turn as a state machine with no I/O: frames and verdicts go in, commands come out.
//!
//! It lives for all the turn's attempts, and is the only owner of the turn's state. It decides what
//! the model is told, what is journalled, whether the turn goes on and what its outcome is.

mod attempts;
mod call_list;
mod calls;
mod checks;
mod command;
mod frames;
mod input;
mod journal;
mod models;
mod refusals;
mod resume;
#[cfg(test)]
mod tests;

use std::{
    collections::{HashMap, HashSet, VecDeque},
    sync::Arc,
};

use serde_json::Value;

use self::{attempts::Attempts, call_list::Calls, journal::Journal};
pub(crate) use self::{
    attempts::{Next, shutting_down},
    call_list::CallIndex,
    command::{Command, Delivery, Review},
    input::Prepared,
    resume::Start,
};
use crate::{
    definition::request::Content,
    letta::protocol::{command::Outbound, frame::Runs, mark::Report, note::CLIENT_ID_PREFIX},
    store::state::{
        journal::{Entry, Mark, Queued, TurnState},
        records::Health,
    },
    tool::{
        review::{ReviewStage, Verdict},
        set::Toolset,
    },
    types::{
        budget::{Allowance, Bounds},
        error::{Error, ErrorKind},
        event::Event,
        limits::Limits,
        message::ToolCall,
        outcome::Ending,
    },
};

/// What a turn knows before it starts.
#[derive(Clone, Debug)]
pub(crate) struct Plan {
    pub queued: Arc<Queued>,
    pub content: Content,
    pub limits: Limits,
    pub bounds: Bounds,
    pub output_limit: Option<u32>,
    /// The definition's.
    pub model: String,
    pub fallbacks: Vec<String>,
}

#[derive(Debug, PartialEq)]
enum Phase {
    /// Nothing is with Letta: the turn hasn't begun, or it is working through its backlog.
    Local,
    /// An input is sent, but Letta may still be busy with someone else's.
    Sent,
    Running,
    Over {
        health: Health,
    },
}

/// The first three fields last for the whole turn, and the others for one attempt.
#[derive(Debug)]
pub(crate) struct Machine {
    plan: Plan,
    /// It follows the commands that the driver has taken, and not those that are still queued.
    journal: Journal,
    attempts: Attempts,
    /// Whether the journal knows of this attempt. It always does of the first.
    is_counted: bool,
    /// The model that the attempt was to ask, and the one that Letta then had for it.
    asked: Option<String>,
    answering: String,
    /// Whether the stop is only to wait for a task outside Letta.
    awaits_task: bool,
    /// Whether the model has begun a reply that never ended. Letta may keep that.
    has_partial_reply: bool,
    tools: Toolset,
    /// Whether a valid typed result ends the turn, with no further request to the model.
    ends_at_result: bool,
    /// Why Letta can't be reached, if the turn could try again once it can.
    lost_link: Option<Error>,
    phase: Phase,
    /// Set by the first stop, or by Letta's report of the end.
    ending: Option<Ending>,
    /// Whether the only cause of the stop is that Letta lost the turn's tools, or something that the
    /// model has yet to read. Another attempt brings it back.
    starts_over: bool,
    /// Whether Letta has kept a reply of the model's in this attempt. It keeps none that failed.
    has_replied: bool,
    /// Whether the model has ended its answer, and only the compaction after it failed.
    has_answered: bool,
    /// Whether the model has made a call in this attempt.
    has_new_calls: bool,
    /// Whether the results of its last calls had images.
    results_had_images: bool,
    /// The gateway's names for what the provider has refused in the conversation.
    refused: Vec<String>,
    commands: VecDeque<Command>,
    /// The calls to run or reconcile before the input is sent, in order.
    backlog: VecDeque<CallIndex>,
    deliveries: u32,
    /// The id of the last input that was delivered.
    client_id: Arc<str>,
    /// Whether that input went to Letta's queue.
    is_queued: bool,
    /// How often Letta has refused it, counting the pauses that were skipped.
    refusals: u32,
    /// Runs that serve other inputs, earlier turns among them.
    foreign_runs: HashSet<String>,
    /// The runs in Letta's last status frame since the delivery.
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
    /// `recovered` is how far the turn had got, if it is taken up from its journal.
    pub(crate) fn new(plan: Plan, recovered: Option<TurnState>) -> Self {
        let is_recovered = recovered.is_some();
        let state = recovered.unwrap_or_else(|| TurnState::new(plan.queued.time));
        Self {
            attempts: Attempts {
                is_recovered,
                left_unconfirmed: state.is_sent,
                ..Attempts::default()
            },
            journal: Journal::new(state),
            is_counted: !is_recovered,
            asked: None,
            answering: String::new(),
            awaits_task: false,
            has_partial_reply: false,
            tools: Toolset::default(),
            ends_at_result: plan.content.ends_at_result,
            lost_link: None,
            plan,
            phase: Phase::Local,
            ending: None,
            starts_over: false,
            has_replied: false,
            has_answered: false,
            has_new_calls: false,
            results_had_images: false,
            refused: Vec::new(),
            commands: VecDeque::new(),
            backlog: VecDeque::new(),
            deliveries: 0,
            client_id: Arc::default(),
            is_queued: false,
            refusals: refusals::PAUSES,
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

    pub(crate) fn set_guarded(&mut self, is_guarded: bool) {
        self.is_guarded = is_guarded;
    }

    /// The budgets that the store counts the turn's tokens in.
    pub(crate) fn allowances(&self) -> Vec<Allowance> {
        self.plan.queued.allowances(self.state())
    }

    pub(crate) fn next_command(&mut self) -> Option<Command> {
        let command = self.commands.pop_front()?;
        match &command {
            Command::Emit(event) => self.journal.add(event),
            Command::Mark(mark) => self.journal.mark(mark.clone()),
            Command::Review(review) => self.note_revision(&review.call),
            _ => {}
        }
        Some(command)
    }

    pub(crate) fn state(&self) -> &TurnState {
        &self.journal.state
    }

    /// Adds to the journal what only the driver can know.
    pub(crate) fn note(&mut self, mark: Mark) {
        self.journal.mark(mark);
    }

    /// Adds a call's result to the journal, and returns the event for the watchers.
    pub(crate) fn add_result(&mut self, call: ToolCall) -> Event {
        let event = Event::ToolResult { call: Box::new(call) };
        self.journal.add(&event);
        event
    }

    pub(crate) fn has_unwritten(&self) -> bool {
        self.journal.has_unwritten()
    }

    /// The journal's next entry, if there is anything to write. `starting` is the key of a call that
    /// is about to start.
    pub(crate) fn take_entry(&mut self, starting: Option<String>) -> Option<Entry> {
        self.journal.take_entry(starting)
    }

    /// The entry is durable.
    pub(crate) fn written(&mut self, entry: &Entry) {
        self.journal.state.note_written(entry);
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

    /// Whether status frames are worth parsing. They tell only when a queued input begins, and which
    /// runs were ahead of it.
    pub(crate) fn needs_statuses(&self) -> bool {
        self.phase != Phase::Running || self.is_queued && self.last_runs == Runs::default()
    }

    /// What later requests are to go without: what the provider refused, and the turn's own input if
    /// it failed before the model had answered.
    fn left_out(&self) -> Vec<String> {
        let has_failed = matches!(self.ending, Some(Ending::Failed(_)));
        let is_unanswered = has_failed && !self.has_replied && self.calls.all.is_empty();
        self.refused
            .iter()
            .cloned()
            .chain(is_unanswered.then(|| self.plan.queued.id.to_string()))
            .collect()
    }

    /// Ends the turn from this side. It is over once Letta has confirmed.
    pub(crate) fn stop(&mut self, ending: Ending) {
        if self.ending.is_some() {
            self.starts_over &= !matches!(ending, Ending::Interrupted(_));
            self.awaits_task &= !matches!(ending, Ending::Interrupted(_));
            return;
        }
        self.ending = Some(ending);
        // Nothing that lets the turn go on may follow a stop.
        self.take_back_starts();
        self.commands.retain(|command| {
            !matches!(
                command,
                Command::Review(_)
                    | Command::CheckBudgets
                    | Command::MarkStarted(_)
                    | Command::Run(..)
                    | Command::Reconcile(..)
                    | Command::Follow(..)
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
        match ending {
            Ending::Cancelled => self.cancel(),
            ending => self.stop(ending),
        }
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

    fn deliver(&mut self, what: Delivery) {
        self.deliveries += 1;
        self.client_id =
            format!("{CLIENT_ID_PREFIX}{}", self.numbered(self.deliveries as usize)).into();
        (self.phase, self.is_queued) = (Phase::Sent, false);
        self.expect_refusals(what == Delivery::Nudge);
        (self.step.ended, self.has_answered, self.report) = (true, false, None);
        self.last_runs = Runs::default();
        self.foreign_runs.extend(self.last_seq.drain().map(|(run, _)| run));
        self.commands.push_back(Command::Deliver { client_id: self.client_id.to_string(), what });
    }

    /// An id that no other attempt at the turn has used.
    fn numbered(&self, number: usize) -> String {
        match self.state().resumes {
            0 => format!("{}-{number}", self.plan.queued.id),
            resumes => format!("{}-r{resumes}n{number}", self.plan.queued.id),
        }
    }

    fn stop_at_caps(&mut self) {
        match self.plan.bounds.check(self.steps, self.tokens) {
            Err(reached) => {
                let ending = self.ending_at_cap(reached);
                self.stop(ending);
            }
            Ok(()) if self.allowances().is_empty() => {}
            Ok(()) => self.commands.push_back(Command::CheckBudgets),
        }
    }

    /// How the turn ends if it may take no further step.
    pub(crate) fn ending_at_cap(&mut self, reached: Error) -> Ending {
        // The step that passes a cap may be the one that brings the result.
        self.take_result_from_step();
        if self.value.is_some() { Ending::Completed } else { self.fail_for_good(reached) }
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

    fn mark(&mut self, mark: Mark) {
        self.commands.push_back(Command::Mark(mark));
    }

    fn emit(&mut self, event: Event) {
        self.commands.push_back(Command::Emit(event));
    }
}
