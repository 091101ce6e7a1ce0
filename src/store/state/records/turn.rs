//! What turns leave behind: outcomes, what they have spent, and the rounds of a run.

use std::{collections::BTreeMap, time::SystemTime};

use serde::{Deserialize, Serialize};

use super::Health;
use crate::types::{
    approval::Resolution,
    budget::{Allowance, Bounds},
    ids::{ConversationAddress, TurnId, TurnKey, short_hash},
    interaction::Origin,
    outcome::{Outcome, RunEnd},
    work::TurnCause,
};

/// The recorded end of a turn. While it exists, its key is used up.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Settled {
    pub id: TurnId,
    pub digest: String,
    #[serde(with = "crate::types::time")]
    pub time: SystemTime,
    pub health: Health,
    /// The provider's ids of all its calls, hidden ones too.
    pub call_ids: Vec<String>,
    /// The keys of the earlier calls that it told the model of.
    #[serde(default)]
    pub told: Vec<String>,
    /// What it adds to the conversation's `left_out`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub left_out: Vec<String>,
    /// Whether a replacing input cancelled it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_replaced: bool,
    /// The budgets that its tokens are taken from.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub allowances: Vec<Allowance>,
    #[serde(default)]
    pub details: Details,
    pub outcome: Outcome,
}

/// What a turn's report has beyond its outcome.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Details {
    pub cause: TurnCause,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub decisions: BTreeMap<String, Resolution>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub retries: Vec<String>,
    pub compactions: u32,
}

impl Settled {
    /// For a turn that hands nothing on to the next.
    pub(crate) fn new(id: TurnId, digest: String, time: SystemTime, outcome: Outcome) -> Self {
        Self {
            id,
            digest,
            time,
            health: Health::Ready,
            call_ids: Vec::new(),
            told: Vec::new(),
            left_out: Vec::new(),
            is_replaced: false,
            allowances: Vec::new(),
            details: Details::default(),
            outcome,
        }
    }
}

/// The use of one budget.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Spending {
    /// The day or month that `tokens` is of.
    pub period: String,
    pub tokens: u64,
    /// What has been counted of each turn that may still have a journal, by the turn's id.
    pub turns: BTreeMap<String, Charge>,
    #[serde(with = "crate::types::time")]
    pub time: SystemTime,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Charge {
    pub tokens: u64,
    /// The path of the turn's journal.
    pub journal: String,
    /// From when it is worth looking whether that has gone.
    #[serde(with = "crate::types::time")]
    pub check_at: SystemTime,
}

/// A turn that was interrupted or never sent.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Unfinished {
    pub origin: Origin,
    pub text: String,
    pub sent: bool,
    #[serde(with = "crate::types::time")]
    pub time: SystemTime,
    /// Only for a message of plain text, which can be sent again as it was.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub bounds: Option<Bounds>,
}

/// The conversation in which another agent did a task. It is kept below the caller's, and is erased with that.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct HandedTask {
    pub address: ConversationAddress,
}

impl HandedTask {
    /// With the call's key after it, it is the key of a task's conversation and of its turn.
    pub(crate) const KEY_PREFIX: &str = "task:";
}

/// The journal of a `run_until`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum RunEntry {
    Begun {
        key: TurnKey,
        /// Goes into its rounds' keys, so that no key of the host's can be one of them.
        salt: String,
        digest: String,
        max_rounds: Option<u32>,
        #[serde(with = "crate::types::time")]
        time: SystemTime,
        #[serde(with = "crate::types::time::option")]
        deadline: Option<SystemTime>,
    },
    /// The message of the next round after the first.
    Round {
        message: String,
        unmet: Vec<String>,
        #[serde(default, with = "crate::types::time::option")]
        time: Option<SystemTime>,
    },
    Ended {
        end: RunEnd,
        rounds: usize,
        unmet: Vec<String>,
        #[serde(default, with = "crate::types::time::option")]
        time: Option<SystemTime>,
    },
}

impl RunEntry {
    pub(crate) fn time(&self) -> Option<SystemTime> {
        match self {
            Self::Begun { time, .. } => Some(*time),
            Self::Round { time, .. } | Self::Ended { time, .. } => *time,
        }
    }

    /// For the first entry: the keys of its rounds are this, a hyphen and a number.
    pub(crate) fn round_stem(&self) -> Option<String> {
        let Self::Begun { key, salt, .. } = self else { return None };
        Some(format!("run-{}", short_hash(&format!("{salt}{key}"))))
    }
}
