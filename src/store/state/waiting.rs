//! The stored schemas of work that waits. The rules of [`records`](super::records) hold.

use std::{
    collections::BTreeMap,
    time::{Duration, SystemTime},
};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::records::Settled;
use crate::types::{
    error::Error,
    ids::{ConversationAddress, TurnId, TurnKey},
    interaction::Origin,
    message::Message,
    outcome::Outcome,
    schedule::Rule,
    time,
    work::TurnCause,
};

/// A turn request in an inbox. Its record's name says when it is due, unless it recurs.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Waiting {
    pub address: ConversationAddress,
    /// The turn's key or, if it recurs, its schedule's name.
    pub key: String,
    pub digest: String,
    /// JSON, kept as a string so that its nesting doesn't count towards the parser's limit.
    pub request: String,
    /// How long it waits for more input to merge with.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub quiet: Option<Duration>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub recurrence: Option<Recurrence>,
    /// Whether an erasure has changed the request, so that `digest` is still that of the host's input.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_erased: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Recurrence {
    pub rule: Rule,
    #[serde(with = "crate::types::time")]
    pub next: SystemTime,
}

/// How far an inbox has got with its first request. There is none while it is idle.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Progress {
    pub taken: Option<Taken>,
    #[serde(rename = "setback")]
    pub backoff: Option<Backoff>,
}

/// The requests that a turn was made from. They stay in the inbox until it has an outcome.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Taken {
    pub address: ConversationAddress,
    pub turn: TurnKey,
    /// The names of their records.
    pub slots: Vec<String>,
    /// The name of the last request that was due when the turn began. Only a later one can replace it.
    pub last_due: String,
    /// For a schedule, the occurrence that the turn is.
    #[serde(default, with = "crate::types::time::option")]
    pub occurrence: Option<SystemTime>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub refusal: Option<Box<Refusal>>,
}

/// The outcome of a turn that can never be sent. Once it is stored it stands, even if its cause
/// goes away, since a consumer may have had it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Refusal {
    pub context: Value,
    #[serde(flatten)]
    pub asked: Asked,
    pub settled: Settled,
}

/// What a turn was asked, as its delivery tells it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Asked {
    #[serde(default)]
    pub cause: TurnCause,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub input: Option<Message>,
    pub merged: Vec<String>,
}

/// The models of one provider that are down or limited. There is no record while none is.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct ProviderHealth {
    pub outages: BTreeMap<String, Outage>,
    /// The turn that is asking one of them, and when that no longer keeps others from asking.
    pub probe: Option<Probe>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Outage {
    pub error: Error,
    #[serde(with = "crate::types::time")]
    pub retry_at: SystemTime,
    /// The first few turns whose probes have failed.
    pub failed_probes: Vec<TurnId>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Probe {
    pub turn: TurnId,
    #[serde(with = "crate::types::time")]
    pub until: SystemTime,
}

/// The failures in a row of something that is tried again.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Backoff {
    pub failures: u32,
    pub error: String,
    #[serde(with = "crate::types::time")]
    pub retry_at: SystemTime,
    /// When the first of them was.
    #[serde(default, with = "crate::types::time::option")]
    pub since: Option<SystemTime>,
}

impl Backoff {
    /// One more failure. The pause doubles from a second up to `longest`.
    pub(crate) fn after(last: Option<&Self>, error: String, longest: Duration) -> Self {
        let before = last.map_or(0, |last| last.failures);
        let pause = Duration::from_secs(1 << before.min(30)).min(longest);
        let since = last.and_then(|last| last.since).or_else(|| Some(time::now()));
        Self { failures: before.saturating_add(1), error, retry_at: time::now() + pause, since }
    }

    /// When to try again, unless that is now. A longer wait than `longest` means that the clock was
    /// set back.
    pub(crate) fn pause_until(&self, longest: Duration) -> Option<SystemTime> {
        let left = crate::types::time::until(self.retry_at);
        (!left.is_zero() && left <= longest).then_some(self.retry_at)
    }
}

/// An outcome that a consumer has yet to acknowledge.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Undelivered {
    pub origin: Origin,
    #[serde(flatten)]
    pub asked: Asked,
    pub outcome: Outcome,
    #[serde(rename = "setback")]
    pub backoff: Option<Backoff>,
}

/// A consumer of the outbox, under its name.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Consumer {
    #[serde(with = "crate::types::time")]
    pub since: SystemTime,
}

/// It is empty: an alarm's time and conversation are in its key.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct AlarmRecord {}
