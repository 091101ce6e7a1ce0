//! The stored schemas of what an agent knows, and of its copies. The rules of
//! [`records`](super::records) hold.

use std::{collections::BTreeMap, time::SystemTime};

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::{
    letta::protocol::message::LogMessage,
    types::{
        ids::{AgentAddress, ConversationAddress, LettaAgentId},
        memory::Author,
    },
};

/// One version of one memory file, under its number.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Version {
    pub path: String,
    /// `None` if the file was deleted.
    pub content: Option<String>,
    #[serde(with = "crate::types::time")]
    pub time: SystemTime,
    pub author: Author,
    /// The hash and the subject of the commit that it was taken from.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub commit: Option<(String, String)>,
    /// Whether it lost to a change in the store, and so was never the file's content.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_superseded: bool,
}

/// The files of a memory as of one version. It can be worked out from the versions alone.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct MemoryIndex {
    pub version: u64,
    pub files: BTreeMap<String, Indexed>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Indexed {
    pub version: u64,
    /// Its length as Letta counts it.
    pub chars: usize,
}

/// Messages that follow those of a context's earlier entries. One with a known id replaces that.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct ContextEntry {
    pub messages: Vec<LogMessage>,
}

/// What one server's copy of an agent was last made equal to.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct CopyRecord {
    /// The agent's identity.
    pub identity: LettaAgentId,
    /// The copy's own id in Letta.
    pub id: LettaAgentId,
    /// The name of the spec. `None` if it is unknown, or being changed.
    pub spec: Option<String>,
    /// The agent's `applied` and `erasure`.
    pub applied: String,
    pub erasure: String,
    /// The model settings that the crate has set, so that one that is dropped can be reset.
    pub settings: Map<String, Value>,
    /// The number and the time of the newest version of memory.
    pub version: u64,
    #[serde(with = "crate::types::time::option")]
    pub version_time: Option<SystemTime>,
    /// The newest commit that the store knows. `None` if the memory is unknown, or turned off.
    pub commit: Option<String>,
}

/// An erasure that has begun. It is deleted when that is complete.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Erasure {
    /// The time tells it from a later conversation under the same key.
    Conversation {
        address: ConversationAddress,
        #[serde(with = "crate::types::time::option")]
        created: Option<SystemTime>,
    },
    /// Each with its identity, unless it had yet to be created.
    Agents(Vec<(AgentAddress, Option<LettaAgentId>)>),
    /// Of an agent whose import is cut short.
    Import(AgentAddress),
    Text {
        agent: AgentAddress,
        identity: LettaAgentId,
        text: String,
    },
}

/// Changes whenever an erasure has made copies stale, by which other replicas notice that.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct LastErasure {
    pub id: String,
}
