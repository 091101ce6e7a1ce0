//! The crate's promises, checked against what tools, users and the model have seen.
//!
//! Nothing here parses the crate's records or its notes to the model, so both are free to change.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt::Display,
    time::Duration,
};

use letta_agent::{
    CallStatus, Delivery, ErrorKind, Outcome, Rewound, Status, ToolCall, ToolContext, Transcript,
    TurnCause, UnfinishedTurn, WorkKind,
};

use self::Promise::{Finished, Kept, NeverTwice, Right};
use crate::{
    letta::{Body, Request},
    plan::{
        Arguments, Call, DOOMED, ERASED, Job, KIOSK, PROGRESS, Place, Plan, TICK, Tool, Verdict,
        Way, briefing, export_link, fact, note, receipt,
    },
};

/// The input with which the audit sees what a conversation's model is shown.
pub const PROBE: &str = "[probe]";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Promise {
    /// A tool gets what the model said, whole, or doesn't run.
    Right,
    /// A call starts at most once, unless its own tool proves that it had no effect.
    NeverTwice,
    /// Accepted work ends in an answer.
    Finished,
    /// What an agent was told is kept whole, stays with its owner, and is gone when erased.
    Kept,
}

/// All that has been seen from outside the crate.
#[derive(Default)]
pub struct Book {
    pub broken: Option<(Promise, String)>,
    /// When each job was first offered, and when it was accepted.
    pub offered: BTreeMap<usize, Duration>,
    pub accepted: BTreeMap<usize, Duration>,
    /// The keys of the turns whose hook has failed since their sender last tried.
    pub failed_hooks: BTreeSet<String>,
    /// The jobs that an inbox said it had taken out.
    pub withdrawn_jobs: Vec<usize>,
    /// The last outcome that the sender of each job got from its handle.
    pub answers: BTreeMap<usize, Outcome>,
    /// The parked calls whose decision was accepted, and the long calls whose result was.
    pub resolved: BTreeSet<String>,
    pub completed: BTreeSet<usize>,
    /// Rewinds that got no answer, each with the turns that came before its target.
    pub doubtful_rewinds: Vec<(Place, Vec<String>)>,
    /// What users are waiting for, and what the crate last listed as open.
    pub waits: Vec<String>,
    pub open_work: Vec<(WorkKind, String)>,
    /// In the order of their first arrival.
    deliveries: Vec<Delivery>,
    /// The outcomes of the tasks, each with its tenant.
    tasks: Vec<(&'static str, Outcome)>,
    starts: Vec<Start>,
    /// The call that had its effect under each idempotency key.
    effects: BTreeMap<String, usize>,
    refunds: BTreeSet<(Place, u32)>,
    /// The idempotency keys that a check has found unused since their last start.
    cleared: BTreeSet<String>,
    dropped: BTreeSet<(Place, String)>,
    withdrawn: BTreeSet<String>,
    /// The long calls whose result the model has had, and the facts that it was told are saved.
    links_shown: BTreeSet<usize>,
    facts_saved: BTreeSet<usize>,
    /// The system prompt and the messages that the model was shown with the last probe.
    probed: (String, Vec<Body>),
}

struct Start {
    call: usize,
    key: String,
    approval: Option<String>,
}

fn is_in(delivery: &Delivery, place: Place) -> bool {
    let origin = &delivery.origin;
    origin.agent == place.agent
        && origin.tenant.as_deref() == Some(place.tenant)
        && origin.conversation.starts_with(place.chat)
}

fn answers(delivery: &Delivery, key: &str) -> bool {
    delivery.origin.turn == key || delivery.merged.iter().any(|merged| merged == key)
}

fn number_of(call: &ToolCall) -> Option<usize> {
    call.arguments["call"].as_u64().map(|number| number as usize)
}

/// The jobs among a model's messages, each with its text.
fn jobs_in<'a>(
    plan: &'a Plan,
    messages: impl Iterator<Item = &'a Body>,
) -> Vec<(&'a Job, &'a str)> {
    let parts = messages.flat_map(|message| match message {
        Body::User { parts, .. } => parts.as_slice(),
        _ => &[],
    });
    parts.filter_map(|part| Some((plan.job_in(part)?, part.as_str()))).collect()
}

impl Book {
    /// Only the first broken promise is kept.
    pub fn require(&mut self, promise: Promise, holds: bool, otherwise: impl Display) {
        if !holds && self.broken.is_none() {
            self.broken = Some((promise, otherwise.to_string()));
        }
    }

    pub fn tool_starts(&mut self, plan: &Plan, got: &Arguments, cx: &ToolContext) {
        let (number, key) = (got.call, cx.idempotency_key());
        let (call, approval) =
            (&plan.calls[number], cx.approval().and_then(|it| it.reason.clone()));
        let place = plan.jobs[call.job].place;
        let wanted =
            approval.as_ref().map_or(call.arguments.clone(), |_| call.approved_arguments());
        let is_whole = *got == wanted && call.tool != Tool::PayWrongly;
        self.require(Right, is_whole, format_args!("call {number} got {got:?}, not {wanted:?}"));
        let is_home = cx.agent_id() == place.agent
            && cx.tenant_key() == Some(place.tenant)
            && cx.conversation_key().starts_with(place.chat)
            && (plan.jobs[call.job].way == Way::Task || *cx.context() == call.job);
        self.require(Right, is_home, format_args!("call {number} of {place:?} ran with {cx:?}"));
        let is_allowed = match approval {
            Some(_) => call.verdict != Verdict::Deny,
            None => !matches!(call.tool, Tool::Wire | Tool::Ship),
        };
        self.require(Right, is_allowed, format_args!("call {number} ran with no approval"));

        let is_cleared = self.cleared.remove(key);
        let is_new = self.starts.iter().all(|start| start.key != key);
        self.require(NeverTwice, is_new || is_cleared, format_args!("{key} started again"));
        // The model's repeat is a new call, but one that a person has to approve anew.
        let is_repeat = |start: &Start| {
            start.call == number && (approval.is_none() || start.approval == approval)
        };
        let is_first = is_cleared || !self.starts.iter().any(is_repeat);
        self.require(NeverTwice, is_first, format_args!("call {number} started again as {key}"));
        self.starts.push(Start { call: number, key: key.to_owned(), approval });
    }

    pub fn effect(&mut self, plan: &Plan, call: &Call, cx: &ToolContext) {
        let Arguments { call: number, order, .. } = call.arguments;
        let agent = Place { chat: "", ..plan.jobs[call.job].place };
        let is_first = self.effects.insert(cx.idempotency_key().to_owned(), number).is_none()
            && (call.tool != Tool::Refund || self.refunds.insert((agent, order)));
        self.require(NeverTwice, is_first, format_args!("call {number} repeated an effect"));
    }

    /// A clear failure frees an effect's name, and with it the idempotency key.
    pub fn failed_clearly(&mut self, call: &Call, cx: &ToolContext) {
        self.cleared.extend((call.tool == Tool::Refund).then(|| cx.idempotency_key().to_owned()));
    }

    /// The check of `refund`.
    pub fn look_up(&mut self, key: &str) -> Option<String> {
        let found = self.effects.get(key).copied().map(receipt);
        self.cleared.extend(found.is_none().then(|| key.to_owned()));
        found
    }

    pub fn model_is_asked(&mut self, plan: &Plan, job: Option<&Job>, request: &Request<'_>) {
        let (shown, mut seen) = (jobs_in(plan, request.messages.iter().copied()), BTreeSet::new());
        for (other @ Job { number, place, .. }, text) in &shown {
            let is_once = seen.insert(number);
            self.require(NeverTwice, is_once, format_args!("the model has job {number} twice"));
            let is_whole = *text == other.text();
            self.require(Kept, is_whole, format_args!("the model has job {number} as {text:?}"));
            let is_home = *place == shown[0].0.place;
            self.require(Kept, is_home, format_args!("job {number} is in another conversation"));
            let is_dropped = self.dropped.contains(&(*place, other.key()));
            self.require(
                Kept,
                !is_dropped,
                format_args!("the model has job {number}, which was rewound"),
            );
        }
        for (number, (_, owner)) in plan.notes.iter().enumerate() {
            let is_foreign = |job: &Job| !job.place.shares_agent_with(*owner);
            let has_leaked = job.is_some_and(is_foreign) && request.system.contains(&note(number));
            self.require(Kept, !has_leaked, format_args!("note {number} is in another's memory"));
        }
        let count = |words: &str| request.messages.iter().filter(|it| it.mentions(words)).count();
        self.require(Right, count(PROGRESS) == 0, "the model has a tool's report");
        if let Some(job) =
            job.filter(|job| plan.has_hook && !matches!(job.way, Way::Task | Way::Burst))
        {
            let has_one = count(&briefing(&job.key())) == 1;
            self.require(Kept, has_one, format_args!("job {} hasn't one briefing", job.number));
        }
        let Some(last) = request.messages.last() else { return };
        // After a request that failed, several inputs are new to the model.
        let is_input = |message: &&&Body| matches!(message, Body::User { .. });
        for new in request.messages.iter().rev().take_while(is_input).chain([last]) {
            let calls = 0..plan.calls.len();
            self.links_shown.extend(calls.filter(|call| new.mentions(&export_link(*call))));
        }
        if let Body::Result { call_id, output } = last
            && output == "Saved."
        {
            let is_it = |it: &&&Body| matches!(it, Body::Call(call) if call.id == *call_id);
            let call = request.messages.iter().find(is_it).unwrap();
            self.facts_saved
                .extend((0..plan.calls.len()).find(|number| call.mentions(&fact(*number))));
        }
        if last.mentions(PROBE) {
            let messages = request.messages.iter().copied().cloned().collect();
            self.probed = (request.system.to_owned(), messages);
        }
    }

    /// The sender of a job has an outcome from its handle.
    pub fn answered(&mut self, job: usize, outcome: Outcome) {
        if !outcome.sent && !outcome.will_resume {
            // Its key is free, and its sender knows.
            self.accepted.remove(&job);
        }
        self.answers.insert(job, outcome);
    }

    pub fn delivered(&mut self, plan: &Plan, delivery: Delivery) {
        let key = &delivery.origin.turn;
        if let Some(first) = self.deliveries.iter().find(|it| it.origin == delivery.origin) {
            let is_same = (&first.id, &first.outcome) == (&delivery.id, &delivery.outcome);
            return self.require(NeverTwice, is_same, format_args!("{key} has two outcomes"));
        }
        for call in &delivery.outcome.tool_calls {
            self.check_report(plan, key, call);
        }
        let is_background = delivery.cause != TurnCause::Send;
        let kind = delivery.outcome.error.as_ref().map(letta_agent::Error::kind);
        let is_outage =
            delivery.outcome.error.as_ref().is_some_and(|it| it.to_string().contains("503"));
        let has_given_up =
            is_outage || matches!(kind, Some(ErrorKind::Interrupted | ErrorKind::HookFailed));
        self.require(
            Finished,
            !(is_background && has_given_up),
            format_args!("{key} gave up: {kind:?}"),
        );
        self.require(
            Right,
            delivery.cause != TurnCause::Task,
            format_args!("{key} is in the outbox"),
        );
        for job in plan.jobs.iter().filter(|job| answers(&delivery, &job.key())) {
            let is_first = self.outcome(&job.key()).is_none();
            self.require(NeverTwice, is_first, format_args!("{} had two turns", job.key()));
            let is_home = is_in(&delivery, job.place);
            self.require(Kept, is_home, format_args!("{key} ended in {:?}", delivery.origin));
            let has_input =
                delivery.input.as_ref().is_some_and(|it| it.text().contains(&job.text()));
            let is_told = has_input && is_background != job.is_held();
            self.require(Kept, is_told, format_args!("{key} is delivered as {delivery:?}"));
            if !is_outage {
                self.check_ending(plan, job, &delivery.outcome);
            }
            self.check_order(plan, job);
        }
        self.deliveries.push(delivery);
    }

    pub fn task_has_ended(&mut self, plan: &Plan, tenant: &'static str, outcome: Outcome) {
        outcome.tool_calls.iter().for_each(|call| self.check_report(plan, &outcome.key, call));
        self.tasks.push((tenant, outcome));
    }

    /// A tenant's budget has counted the tokens of all their turns once.
    pub fn check_spending(&mut self, tenant: &str, spent: u64) {
        let delivered =
            self.deliveries.iter().filter(|it| it.origin.tenant.as_deref() == Some(tenant));
        let tasks = self.tasks.iter().filter(|(of, _)| *of == tenant).map(|(_, outcome)| outcome);
        let used: u64 =
            delivered.map(|it| &it.outcome).chain(tasks).map(|it| it.usage.total_tokens()).sum();
        self.require(
            NeverTwice,
            spent == used,
            format_args!("{tenant} used {used}, but spent {spent}"),
        );
    }

    /// What an outcome says of a call is true.
    fn check_report(&mut self, plan: &Plan, turn: &str, call: &ToolCall) {
        let (key, output) = (call.idempotency_key.clone(), call.output.clone().unwrap_or_default());
        let key = key.unwrap_or_default();
        if call.status != CallStatus::Succeeded {
            // A named effect has one key for all its calls.
            let is_hidden = !call.status.started()
                && call.name != "refund"
                && self.starts.iter().any(|start| start.key == key)
                && call.approval_id.is_none();
            return self.require(
                NeverTwice,
                !is_hidden,
                format_args!("{turn} denies that it started {call:?}"),
            );
        }
        let is_true = match call.arguments["task"].as_str().and_then(|task| plan.job_in(task)) {
            Some(task) => output.ends_with(&task.answer().concat()),
            None => self.effects.get(&key).is_some_and(|number| output.contains(&receipt(*number))),
        };
        self.require(Right, is_true, format_args!("{turn} reports what never happened: {call:?}"));
    }

    fn check_ending(&mut self, plan: &Plan, job: &Job, outcome: &Outcome) {
        let is_right = match outcome.status {
            Status::Completed if job.way == Way::Burst => true,
            Status::Completed => !job.fails && outcome.text == job.answer().concat(),
            Status::Cancelled => matches!(job.way, Way::Cancel(_)) || plan.may_cancel(job.place),
            Status::Interrupted => job.place.agent == KIOSK && job.is_held(),
            _ => job.fails || job.place == DOOMED,
        };
        let Outcome { key, status, text, error, .. } = outcome;
        self.require(
            Finished,
            is_right,
            format_args!("{key} is {status:?} with {text:?}: {error:?}"),
        );
    }

    /// An inbox's input doesn't overtake one that was accepted before it was offered.
    fn check_order(&mut self, plan: &Plan, job: &Job) {
        const SKEW: Duration = Duration::from_secs(1);
        let is_overtaken = |other: &&Job| {
            (other.way, job.way, other.place) == (Way::Inbox, Way::Inbox, job.place)
                && self
                    .accepted
                    .get(&other.number)
                    .is_some_and(|at| *at + SKEW < self.offered[&job.number])
                && self.outcome(&other.key()).is_none()
        };
        let overtaken = plan.jobs.iter().find(is_overtaken).map(Job::key);
        self.require(
            Finished,
            overtaken.is_none(),
            format_args!("{} overtook {overtaken:?}", job.key()),
        );
    }

    fn outcome(&self, key: &str) -> Option<&Outcome> {
        self.deliveries.iter().find(|it| answers(it, key)).map(|it| &it.outcome)
    }

    /// How many turns of the schedule have ended.
    pub fn ticks(&self) -> usize {
        self.deliveries.iter().filter(|it| it.origin.turn.starts_with("schedule:")).count()
    }

    pub fn turns(&self) -> usize {
        self.deliveries.len()
    }

    pub fn rewound(&mut self, place: Place, rewound: Rewound) {
        self.dropped.extend(rewound.turns.into_iter().map(|key| (place, key)));
        self.withdrawn.extend(rewound.withdrawn);
    }

    fn may_be_dropped(&self, place: Place, key: &str) -> bool {
        let may_drop = |(at, spared): &(Place, Vec<String>)| {
            *at == place && !spared.iter().any(|it| it == key)
        };
        place == DOOMED
            || self.dropped.contains(&(place, key.to_owned()))
            || self.doubtful_rewinds.iter().any(may_drop)
    }

    /// Some work that was accepted, and whose outcome hasn't been delivered.
    pub fn owed(&self, plan: &Plan) -> Option<String> {
        let mut keys = Vec::from_iter(self.accepted.keys().map(|job| plan.jobs[*job].key()));
        let mut parked = self.resolved.clone();
        for delivery in &self.deliveries {
            let is_kept = |job: &Job| {
                !is_in(delivery, job.place)
                    || !self.may_be_dropped(job.place, &delivery.origin.turn)
            };
            if plan.jobs.iter().all(is_kept) {
                let calls = delivery.outcome.tool_calls.iter();
                let pending = calls.filter(|call| call.status == CallStatus::Pending);
                parked.extend(pending.filter_map(|call| call.approval_id.clone()));
            }
        }
        keys.extend(parked.difference(&self.withdrawn).map(|id| format!("approval:{id}")));
        let owed = keys.into_iter().find(|key| self.outcome(key).is_none());
        owed.map(|key| format!("{key} has no outcome"))
    }

    /// Compares a conversation's transcript, and what its model is shown, with its outcomes.
    pub fn audit(&mut self, plan: &Plan, place: Place, probe: &Outcome, transcript: &Transcript) {
        let is_well = probe.status == Status::Completed;
        self.require(
            Finished,
            is_well,
            format_args!("{place:?} answers no more: {:?}", probe.error),
        );
        let (system, messages) = std::mem::take(&mut self.probed);
        let shown = jobs_in(plan, messages.iter());
        for job in plan.jobs.iter().filter(|job| job.place == place) {
            // A merged input has the key of its turn.
            let key = self.outcome(&job.key()).map_or(job.key(), |it| it.key.clone());
            let turns = transcript.turns.iter().filter(|turn| turn.key.as_ref() == Some(&key));
            let turns = Vec::from_iter(turns.filter(|turn| turn.status == Some(Status::Completed)));
            let is_shown = shown.iter().any(|(other, _)| other.number == job.number);
            let is_completed = self.outcome(&key).is_some_and(|it| it.status == Status::Completed);
            let is_dropped = self.dropped.contains(&(place, key.clone()));
            let is_right = match turns[..] {
                [] => !is_completed || !is_shown && self.may_be_dropped(place, &key),
                [turn] => {
                    let texts = Vec::from_iter(turn.messages.iter().map(|message| message.text()));
                    let is_whole = texts[0].contains(&job.text())
                        && texts.last() == self.outcome(&key).map(|it| &it.text);
                    is_completed && is_whole && is_shown && !is_dropped
                }
                _ => false,
            };
            let facts = format!(
                "completed: {is_completed}, rewound: {is_dropped}, shown to the model: {is_shown}"
            );
            self.require(
                Kept,
                is_right,
                format_args!("{key} ({facts}) is transcribed as {turns:?}"),
            );
        }
        self.audit_memory(plan, place, &system);
        for job in
            plan.jobs.iter().filter(|job| job.place == place && !matches!(job.way, Way::Cancel(_)))
        {
            let was_replaced =
                self.outcome(&job.key()).is_some_and(|it| it.status == Status::Cancelled);
            // An input that brought it along can have been rewound.
            let may_be_gone = plan.rewinds.iter().any(|it| it.1 == place);
            let is_shown = shown.iter().any(|(other, _)| other.number == job.number);
            self.require(
                Kept,
                is_shown || !was_replaced || may_be_gone,
                format_args!("job {} was replaced unseen", job.number),
            );
        }
        let ticks = messages.iter().filter(|message| message.mentions(TICK)).count();
        self.require(
            NeverTwice,
            ticks <= self.ticks(),
            format_args!("the model has {ticks} ticks"),
        );
    }

    fn audit_memory(&mut self, plan: &Plan, place: Place, system: &str) {
        for (number, (_, owner)) in plan.notes.iter().enumerate() {
            let is_right = system.contains(&note(number)) == owner.shares_agent_with(place);
            self.require(
                Kept,
                is_right,
                format_args!("note {number} and the prompt of {place:?}: {system:?}"),
            );
        }
        for number in self.facts_saved.clone() {
            let job = &plan.jobs[plan.calls[number].job];
            let key = self.outcome(&job.key()).map_or(job.key(), |it| it.key.clone());
            let is_own = job.place.shares_agent_with(place);
            // A rewind undoes what its turns saved.
            let is_right = match system.contains(&fact(number)) {
                true => is_own,
                false => !is_own || self.may_be_dropped(job.place, &key),
            };
            self.require(
                Kept,
                is_right,
                format_args!("fact {number} and the prompt of {place:?}: {system:?}"),
            );
        }
    }

    /// The same once Letta's copy has had to be made anew, which a remote server gets as a recap.
    pub fn audit_restored(&mut self, plan: &Plan, place: Place, probe: &Outcome) {
        self.require(
            Finished,
            probe.status == Status::Completed,
            format_args!("{place:?} ends in {probe:?}"),
        );
        let (system, messages) = std::mem::take(&mut self.probed);
        self.audit_memory(plan, place, &system);
        let is_shown = |text: &str| messages.iter().any(|message| message.mentions(text));
        self.require(Kept, !is_shown(ERASED), "the model has the word that was erased");
        for job in plan.jobs.iter().filter(|job| job.way != Way::Task) {
            let completed = self.outcome(&job.key()).filter(|it| it.status == Status::Completed);
            let is_right = match job.place == place {
                true => {
                    is_shown(&job.tag())
                        || completed.is_none_or(|it| self.may_be_dropped(place, &it.key))
                }
                false => !is_shown(&job.tag()),
            };
            self.require(Kept, is_right, format_args!("job {} and {messages:?}", job.number));
        }
    }

    /// The checks that need all work to have ended.
    pub fn close(&mut self, plan: &Plan, unfinished: &[UnfinishedTurn]) {
        for job in std::mem::take(&mut self.withdrawn_jobs) {
            let has_run = self.outcome(&plan.jobs[job].key()).is_some();
            self.require(Kept, !has_run, format_args!("job {job} ran though it was withdrawn"));
        }
        for job in &plan.jobs {
            let key = job.key();
            let is_interrupted = self
                .outcome(&key)
                .is_some_and(|it| it.status == Status::Interrupted && it.key == key);
            let is_listed = unfinished.iter().any(|turn| turn.origin.turn == key);
            let is_right = !is_interrupted || is_listed || self.may_be_dropped(job.place, &key);
            self.require(
                Finished,
                is_right,
                format_args!("{key} was interrupted, and isn't listed as unfinished"),
            );
        }
        for (job, answer) in std::mem::take(&mut self.answers) {
            let recorded = self.outcome(&answer.key).map(|it| (it.status, it.text.clone()));
            let is_kept = answer.status != Status::Completed
                || recorded == Some((answer.status, answer.text));
            self.require(
                Kept,
                is_kept,
                format_args!("job {job} completed, but is recorded as {recorded:?}"),
            );
        }
        let is_seen_through = |call: usize| {
            let place = plan.jobs[plan.calls[call].job].place;
            !plan.may_cancel(place)
        };
        for call in std::mem::take(&mut self.completed) {
            let is_told = self.links_shown.contains(&call) || !is_seen_through(call);
            self.require(
                Finished,
                is_told,
                format_args!("the model never got the result of call {call}"),
            );
        }
        let reported = self.deliveries.iter().map(|it| &it.outcome);
        let reported =
            reported.chain(self.tasks.iter().map(|(_, it)| it)).flat_map(|it| &it.tool_calls);
        let reported =
            BTreeSet::from_iter(reported.filter(|it| it.status.started()).filter_map(number_of));
        for call in Vec::from_iter(self.starts.iter().map(|start| start.call)) {
            self.require(
                Kept,
                reported.contains(&call) || plan.jobs[plan.calls[call].job].place == DOOMED,
                format_args!("no outcome says that call {call} started"),
            );
        }
        for id in std::mem::take(&mut self.resolved) {
            let follow_up = self.outcome(&format!("approval:{id}"));
            let Some(call) = follow_up.and_then(|it| it.tool_calls.first()).cloned() else {
                continue;
            };
            let is_due = |number: usize| {
                is_seen_through(number) && plan.calls[number].verdict != Verdict::Deny
            };
            let has_expired = plan.parked_calls_expire && call.status == CallStatus::Denied;
            // A change of arguments that makes it repeat an unknown call is refused, and listed.
            let is_listed = unfinished.iter().any(|turn| turn.approval_id.as_ref() == Some(&id));
            let is_repeat = self.starts.iter().any(|start| Some(start.call) == number_of(&call));
            let has_run = call.status.started()
                || has_expired
                || is_repeat && is_listed
                || !number_of(&call).is_some_and(is_due);
            self.require(Finished, has_run, format_args!("an approved call never ran: {call:?}"));
        }
    }
}
