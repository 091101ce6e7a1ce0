//! A turn's calls, and the stage that each has reached.

use std::collections::HashSet;

use serde_json::Value;

use super::ReviewStage;
use crate::{
    letta::protocol::{
        mark::{Flaw, GATEWAY_TOOL},
        note,
    },
    tool::run::CallEnd,
    types::{
        message::{CallStatus, ToolCall},
        nesting::{MAX_DEPTH, depth},
    },
    util::image::Image,
};

/// The position of a call within its turn.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct CallIndex(pub(super) usize);

#[derive(Debug, Default)]
pub(super) struct Calls {
    pub(super) all: Vec<Call>,
    /// Where the current step's calls begin. A provider's id counts only among those.
    pub(super) step_start: usize,
    /// The current step's calls, while their arguments stream in.
    pub(super) fragments: Vec<Fragment>,
    pub(super) requests_seen: HashSet<String>,
}

#[derive(Debug)]
pub(super) struct Fragment {
    pub(super) id: String,
    pub(super) name: String,
    pub(super) arguments: String,
}

#[derive(Debug)]
pub(super) struct Call {
    pub(super) call: ToolCall,
    /// What Letta knows it by, which the gateway may have changed from the provider's id.
    pub(super) letta_id: String,
    /// The arguments that Letta has, which a person may have replaced in `call`.
    pub(super) asked: Value,
    /// Why it must not run, if its arguments are not what the model meant to say.
    pub(super) flaw: Option<Flaw>,
    pub(super) stage: Stage,
    pub(super) waiter: Option<Waiter>,
    /// Letta drops the result of a call whose id it has seen before, so the model asks again.
    pub(super) result_is_dropped: bool,
    /// Whether a person changed its arguments, which its result has to say.
    pub(super) is_changed: bool,
    /// How often its tool has started in this attempt.
    pub(super) starts: u32,
    /// For a call of an earlier attempt, its fingerprint as the model made it.
    pub(super) first_asked_as: Option<String>,
    /// That fingerprint, while the model may ask for it again once. It is then the same call.
    pub(super) repeatable_as: Option<String>,
    /// Whether it is such a repeat of a call that has ended, and so does not run.
    pub(super) gets_recorded_result: bool,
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
    Answered(CallEnd),
    /// Its result will be that of another call, which has its effect's name.
    Following,
    Running,
    Ended,
}

/// The request that Letta wants answered next.
#[derive(Debug)]
pub(super) enum Waiter {
    Approval(String),
    Result(String),
}

impl Call {
    pub(super) fn new(call: ToolCall, letta_id: String) -> Self {
        Self {
            asked: call.arguments.clone(),
            call,
            letta_id,
            flaw: None,
            stage: Stage::Announced,
            waiter: None,
            result_is_dropped: false,
            is_changed: false,
            starts: 0,
            first_asked_as: None,
            repeatable_as: None,
            gets_recorded_result: false,
            images: Vec::new(),
        }
    }

    pub(super) fn is_named(&self, name: &str) -> bool {
        self.call.name == name || self.flaw.is_some() && name == GATEWAY_TOOL
    }

    /// Whether the model made the two with the same tool and arguments.
    fn is_same_as(&self, other: &Self) -> bool {
        let fingerprint = |it: &Self| {
            let asked = || ToolCall::new(String::new(), it.call.name.clone(), it.asked.clone());
            it.first_asked_as.clone().unwrap_or_else(|| asked().fingerprint())
        };
        self.call.name == other.call.name
            && match (&self.first_asked_as, &other.first_asked_as) {
                (None, None) => self.asked == other.asked,
                _ => fingerprint(self) == fingerprint(other),
            }
    }

    /// Takes the arguments that Letta asks about. Those of a broken call are only the mark.
    pub(super) fn take_arguments(&mut self, arguments: Value) {
        if self.flaw.is_none() {
            self.asked = storable(arguments);
            if !self.gets_recorded_result {
                self.call.arguments = self.asked.clone();
            }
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

    pub(super) fn find(&self, id: &str) -> Option<CallIndex> {
        (self.step_start..self.all.len())
            .find(|&index| self.all[index].letta_id == id)
            .map(CallIndex)
    }

    /// The identical calls that came straight before this one. What a model asks for again after a
    /// crash is no new call, and counts once.
    pub(super) fn row_before(&self, index: CallIndex) -> Vec<CallIndex> {
        let counts = |earlier: &usize| {
            let Call { call, stage, gets_recorded_result, .. } = &self.all[*earlier];
            let was_cut_off = *stage == Stage::Ended && call.status == CallStatus::NotStarted;
            !(*gets_recorded_result || was_cut_off || note::is_to_be_made_again(call))
        };
        let is_same = |earlier: &usize| self.all[*earlier].is_same_as(&self.all[index.0]);
        (0..index.0).rev().filter(counts).take_while(is_same).map(CallIndex).collect()
    }

    // Only the machine makes an index, and calls are never removed.
    pub(super) fn get(&mut self, index: CallIndex) -> &mut Call {
        &mut self.all[index.0]
    }

    pub(super) fn indices(&self) -> impl Iterator<Item = CallIndex> + use<> {
        (self.step_start..self.all.len()).map(CallIndex)
    }
}

/// Arguments too deep to read back from the journal become `null`, which no schema accepts.
pub(super) fn storable(arguments: Value) -> Value {
    if depth(&arguments) <= MAX_DEPTH { arguments } else { Value::Null }
}
