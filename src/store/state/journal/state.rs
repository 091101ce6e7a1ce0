//! What a turn has done so far, as its journal's entries add up. A live turn keeps the same state as
//! it writes them, so it resumes in the same way whether it lost its link or its process.

use std::{collections::HashMap, time::SystemTime};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{CUT_OFF, Entry, Queued};
use crate::{
    store::state::{
        cause::Cause,
        records::{Details, Grant},
        waiting::Backoff,
    },
    types::{
        budget::Allowance,
        event::Event,
        ids::TurnKey,
        interaction::InteractionRequest,
        message::{CallStatus, ToolCall},
        outcome::{Ending, Outcome, Tally},
        work::TurnCause,
    },
};

const MAX_RETRIES: usize = 50;

/// What the journal knows beyond the events that watchers see. `key` is a call's.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Mark {
    /// What the definition's hook decided.
    Decided(Box<HookDecision>),
    /// Another attempt begins, after a cut that the turn may have caused.
    Resumed,
    /// Another attempt begins, which uses up none of those that the turn is allowed.
    Continued,
    /// Nothing of the turn's runs from now on, so a crash is not its fault.
    Rests,
    /// The same while it waits out a failure.
    Waits(Backoff),
    /// The rest is over.
    GoesOn,
    /// The model ended a step with calls, so its text so far is kept if the turn resumes.
    /// `token_cap` is what its budget allows by then.
    Stepped {
        token_cap: Option<u64>,
    },
    /// The call is whole and valid. `attended` if a renderer was there to be asked.
    Checked {
        key: String,
        attended: bool,
    },
    Approved {
        key: String,
        grant: Grant,
    },
    /// The call as it will run, where that differs from its announcement.
    Revised {
        call: Box<ToolCall>,
    },
    /// When the call that is about to start will surely have stopped.
    Deadline {
        key: String,
        #[serde(with = "crate::types::time")]
        time: SystemTime,
    },
    /// A call is about to be parked.
    Parking,
    /// The model is given the recorded result as the answer to a call, and not in a note.
    Repeated {
        key: String,
    },
    /// The prompt that is open from now on, so that other replicas can show it.
    Prompt(Option<Box<InteractionRequest>>),
    /// The typed result.
    Value {
        value: Value,
    },
    Cancelled,
    /// The cancel is that of a replacing input.
    Replaced,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct HookDecision {
    pub note: Option<String>,
    pub model: Option<String>,
    pub allowance: Option<Allowance>,
}

/// Whether the model has seen a call's result.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum ResultSeen {
    /// The model has said nothing since the call.
    #[default]
    Maybe,
    /// That was so when the turn resumed. If the model makes the call once more, it is given the
    /// recorded result.
    MayAskAgain,
    /// The model has gone on to another step.
    Yes,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct CallFacts {
    /// The fingerprint of the call as the model made it.
    pub asked: String,
    pub is_checked: bool,
    pub was_attended: bool,
    pub grant: Option<Grant>,
    pub deadline: Option<SystemTime>,
    pub seen: ResultSeen,
    has_started: bool,
}

#[derive(Clone, Debug)]
pub(crate) struct TurnState {
    pub tally: Tally,
    /// Whether an input may have left the host.
    pub is_sent: bool,
    pub is_cancelled: bool,
    pub is_replaced: bool,
    pub hook: Option<HookDecision>,
    /// How many attempts have followed the first.
    pub resumes: u32,
    /// How many of those count against its limit.
    pub used_resumes: u32,
    /// Whether nothing of the turn's is running, which is also so before it begins.
    pub is_resting: bool,
    /// The failures that it has waited out since it last got on.
    pub setback: Option<Backoff>,
    /// The steps that ended with calls.
    pub steps: u64,
    /// The cap that stands in for its budget if it goes on in another process.
    pub token_cap: Option<u64>,
    pub value: Option<Value>,
    pub prompt: Option<Box<InteractionRequest>>,
    retries: Vec<String>,
    compactions: u32,
    has_started_tool: bool,
    may_have_parked: bool,
    /// How much of the text belongs to the steps that ended with calls, in bytes.
    whole_text: usize,
    calls: HashMap<String, CallFacts>,
    /// Whether a call has changed since the model last went on. If none has, a piece of text needs no
    /// pass over the calls.
    has_open_calls: bool,
}

impl TurnState {
    pub(crate) fn of(queued: &Queued, entries: &[Entry]) -> Self {
        let mut state = Self::new(queued.time);
        for entry in entries {
            match entry {
                Entry::Queued(_) | Entry::Sending => {}
                Entry::Progress { events, marks, .. } => {
                    let mut marks = marks.iter().peekable();
                    for (position, event) in events.iter().enumerate() {
                        while let Some((_, mark)) = marks.next_if(|(at, _)| *at <= position) {
                            state.mark(mark);
                        }
                        state.add(event);
                    }
                    marks.for_each(|(_, mark)| state.mark(mark));
                }
            }
            state.note_written(entry);
        }
        state
    }

    pub(crate) fn new(time: SystemTime) -> Self {
        Self {
            tally: Tally::new(time),
            is_sent: false,
            is_cancelled: false,
            is_replaced: false,
            hook: None,
            resumes: 0,
            used_resumes: 0,
            is_resting: true,
            setback: None,
            steps: 0,
            token_cap: None,
            value: None,
            prompt: None,
            retries: Vec::new(),
            compactions: 0,
            has_started_tool: false,
            may_have_parked: false,
            whole_text: 0,
            calls: HashMap::new(),
            has_open_calls: false,
        }
    }

    pub(crate) fn add(&mut self, event: &Event) {
        self.tally.add(event);
        match event {
            Event::Text { .. } => self.note_model_went_on(),
            Event::ToolCall { call } => self.facts_mut(call.key()).asked = call.fingerprint(),
            Event::ToolResult { call } => self.facts_mut(call.key()).seen = ResultSeen::Maybe,
            Event::Retry { reason, .. } => {
                self.retries.push(reason.clone());
                self.retries.drain(..self.retries.len().saturating_sub(MAX_RETRIES));
            }
            Event::Compacted { .. } => self.compactions = self.compactions.saturating_add(1),
            _ => {}
        }
    }

    /// `described` is the cause as a host is told of it.
    pub(crate) fn details(&self, cause: &Cause, described: TurnCause) -> Details {
        let granted = self.calls.iter().filter_map(|(key, facts)| {
            Some((key.clone(), facts.grant.as_ref()?.resolution.clone()))
        });
        let decided = cause.decided().map(|it| (it.parked.call.key().to_owned(), it.resolution()));
        let (decisions, retries) = (granted.chain(decided).collect(), self.retries.clone());
        Details { cause: described, decisions, retries, compactions: self.compactions }
    }

    pub(crate) fn mark(&mut self, mark: &Mark) {
        match mark {
            Mark::Decided(decision) => (self.hook, self.setback) = (Some(*decision.clone()), None),
            Mark::Resumed | Mark::Continued => {
                self.resumes = self.resumes.saturating_add(1);
                self.used_resumes =
                    self.used_resumes.saturating_add((*mark == Mark::Resumed).into());
                (self.is_resting, self.prompt) = (false, None);
                self.allow_asking_again();
            }
            Mark::Rests => self.is_resting = true,
            Mark::Waits(setback) => (self.is_resting, self.setback) = (true, Some(setback.clone())),
            Mark::GoesOn => self.is_resting = false,
            Mark::Stepped { token_cap } => {
                self.note_model_went_on();
                self.steps = self.steps.saturating_add(1);
                (self.whole_text, self.token_cap) = (self.tally.text.len(), *token_cap);
            }
            Mark::Checked { key, attended } => {
                let facts = self.facts_mut(key);
                (facts.is_checked, facts.seen) = (true, ResultSeen::Maybe);
                facts.was_attended |= attended;
            }
            Mark::Approved { key, grant } => self.facts_mut(key).grant = Some(grant.clone()),
            Mark::Revised { call } => self.tally.add(&Event::ToolCall { call: call.clone() }),
            Mark::Deadline { key, time } => self.facts_mut(key).deadline = Some(*time),
            Mark::Parking => self.may_have_parked = true,
            Mark::Repeated { key } => self.facts_mut(key).seen = ResultSeen::Maybe,
            Mark::Value { value } => self.value = Some(value.clone()),
            Mark::Prompt(prompt) => self.prompt.clone_from(prompt),
            Mark::Cancelled => self.is_cancelled = true,
            Mark::Replaced => (self.is_cancelled, self.is_replaced) = (true, true),
        }
    }

    /// Counts the step that an entry announces, which is taken only once the entry is durable.
    pub(crate) fn note_written(&mut self, entry: &Entry) {
        match entry {
            Entry::Sending => {
                (self.is_sent, self.is_resting) = (true, false);
                if self.resumes > 0 {
                    // These results travel in a note, and not as answers to the calls.
                    self.allow_asking_again();
                }
            }
            Entry::Progress { starting: Some(key), .. } => {
                (self.has_started_tool, self.is_resting) = (true, false);
                self.facts_mut(key).has_started = true;
            }
            _ => {}
        }
    }

    /// Whether the input may have been sent or a tool started. From then on, the turn's key can't
    /// be freed.
    pub(crate) fn is_committed(&self) -> bool {
        self.is_sent || self.has_started_tool
    }

    /// Whether the model is known to have seen the input. Tokens prove nothing, since a compaction
    /// uses them too.
    pub(crate) fn was_answered(&self) -> bool {
        self.steps > 0 || !self.tally.text.is_empty()
    }

    /// The turn's calls, without those of the tools that displays hide.
    pub(crate) fn calls(&self) -> impl Iterator<Item = &ToolCall> {
        self.tally.message.tool_calls()
    }

    pub(crate) fn facts(&self, call: &ToolCall) -> Option<&CallFacts> {
        self.calls.get(call.key())
    }

    /// The text of a step that never got to its calls or to the turn's end.
    pub(crate) fn unfinished_text(&self) -> &str {
        self.tally.text.get(self.whole_text..).unwrap_or_default()
    }

    /// The calls that started and have no result, each with the result that says so.
    pub(crate) fn cut_off_calls(&self) -> Vec<ToolCall> {
        let has_started = |call| self.facts(call).is_some_and(|facts| facts.has_started);
        self.calls()
            .filter(|call| call.status == CallStatus::NotStarted && has_started(call))
            .map(|call| ToolCall {
                status: CallStatus::Unknown,
                output: Some(CUT_OFF.to_owned()),
                ..call.clone()
            })
            .collect()
    }

    pub(crate) fn outcome(&self, key: &TurnKey, ending: Ending) -> Outcome {
        let mut outcome = self.tally.clone().into_outcome(key, ending, self.is_committed());
        outcome.limit_retry(self.may_have_parked);
        outcome.value.clone_from(&self.value);
        outcome
    }

    fn facts_mut(&mut self, key: &str) -> &mut CallFacts {
        self.has_open_calls = true;
        self.calls.entry(key.to_owned()).or_default()
    }

    fn allow_asking_again(&mut self) {
        for call in self.tally.message.tool_calls() {
            let is_finished = !matches!(call.status, CallStatus::NotStarted | CallStatus::Unknown);
            match self.calls.get_mut(call.key()) {
                Some(facts) if is_finished && facts.seen == ResultSeen::Maybe => {
                    facts.seen = ResultSeen::MayAskAgain;
                }
                _ => {}
            }
        }
    }

    /// The model has acted on what it was told of the calls so far, so none of them may start now.
    fn note_model_went_on(&mut self) {
        self.setback = None;
        if std::mem::take(&mut self.has_open_calls) {
            let in_doubt = self.calls.values_mut().filter(|facts| facts.seen == ResultSeen::Maybe);
            in_doubt.for_each(|facts| facts.seen = ResultSeen::Yes);
        }
    }
}
