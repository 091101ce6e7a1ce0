//! What an operator is shown of a runtime and its turns.

use std::{collections::BTreeMap, time::SystemTime};

use serde::{Deserialize, Serialize};

use super::{
    approval::Resolution,
    error::{Error, Result},
    event::Usage,
    message::{Message, Status},
    work::TurnCause,
};

/// What [`Runtime::health`](crate::Runtime::health) found. An error says why something is down.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Health {
    /// Whether a turn could be answered now. That takes the store, a server, and a model that is up for
    /// each definition that this runtime has opened or serves.
    pub can_serve: bool,
    /// The state store.
    pub store: Result<()>,
    /// The Letta servers by their [names](crate::RuntimeBuilder::add_server). The first is `(first)`.
    pub servers: BTreeMap<String, Result<()>>,
    /// The providers of those definitions' models, and any others that the runtime was given.
    pub providers: BTreeMap<String, Result<()>>,
}

/// How a turn went, or how it has gone so far. It is meant for the host: it names approvers, and
/// quotes errors in full.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct TurnReport {
    /// What caused it.
    pub cause: TurnCause,
    /// How it ended, if it has.
    pub status: Option<Status>,
    /// Why it failed or was interrupted.
    pub error: Option<Error>,
    /// Its text and its calls.
    pub reply: Message,
    /// The decisions that let its calls run, each under its call's [key](crate::ToolCall::key). A
    /// follow-up also has the denial that it tells of.
    pub decisions: BTreeMap<String, Resolution>,
    /// The reasons of its latest 50 [retries](crate::Event::Retry).
    pub retries: Vec<String>,
    /// How often Letta [compacted](crate::Event::Compacted) the conversation during it.
    pub compactions: u32,
    /// Its tokens by model.
    pub models: BTreeMap<String, Usage>,
}

/// A request that a model's provider was sent. See
/// [`RuntimeBuilder::keep_requests`](crate::RuntimeBuilder::keep_requests).
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct SentRequest {
    /// When.
    #[serde(with = "crate::types::time")]
    pub time: SystemTime,
    /// Its body, byte for byte, except that an API key in it is redacted. `None` if it was too large.
    pub body: Option<String>,
    /// Whether it only served to find out
    /// [why another was refused](crate::guide::models#when-a-provider-refuses-a-request).
    pub is_trial: bool,
}

impl SentRequest {
    /// The most that is kept of one turn.
    pub(crate) const MAX_BYTES: usize = 8 << 20;
    const MAX_COUNT: usize = 100;

    /// Drops the oldest requests until the rest are within the bounds.
    pub(crate) fn keep_newest(requests: &mut Vec<Self>) {
        let mut bytes = 0;
        let fits = |request: &&Self| {
            bytes += request.body.as_ref().map_or(0, String::len);
            bytes <= Self::MAX_BYTES
        };
        let count = requests.iter().rev().take(Self::MAX_COUNT).take_while(fits).count();
        requests.drain(..requests.len() - count);
    }
}
