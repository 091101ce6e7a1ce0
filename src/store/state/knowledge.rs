//! The stored schemas of what an agent knows, and of its copies. The rules of
//! [`records`](super::records) hold.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::SystemTime,
};

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::records::ConversationRecord;
use crate::{
    letta::protocol::message::LogMessage,
    types::{
        ids::{AgentAddress, ConversationAddress, ConversationKey, LettaAgentId},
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
    /// The version that the file had before, unless there was no such file.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub previous: Option<u64>,
    /// Set if it puts the file back to what that was before this version.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub undoes: Option<u64>,
    /// A digest of the model's call with its turn, by which a turn that resumes knows that it has landed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub call: Option<String>,
}

/// The files of a memory as of one version. It can be worked out from the versions alone.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct MemoryIndex {
    pub version: u64,
    pub files: BTreeMap<String, Indexed>,
    /// Whether Letta has no copy of these files, so that its rules don't apply.
    #[serde(skip)]
    pub is_plain: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Indexed {
    pub version: u64,
    /// Its length as Letta counts it.
    pub chars: usize,
    pub digest: String,
}

/// The embeddings of some texts, by the texts' digests. An empty one stands for a text that was refused.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct VectorEntry {
    pub model: String,
    /// Each is base64, with a signed byte for each dimension.
    pub vectors: BTreeMap<String, String>,
}

/// The marks of the other conversations whose words a search has put into this one.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Quotes {
    pub key: ConversationKey,
    pub marks: BTreeSet<String>,
}

/// How far a conversation has been dreamt about.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Dreamt {
    /// For each of the latest dreams, the id of the last turn that it read. If a rewind drops that, the
    /// next dream goes on from the one before.
    pub ends: Vec<String>,
    /// How many dreams in a row the model has failed.
    pub failures: u32,
    /// The dream that has begun.
    pub open: Option<Dream>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Dream {
    /// The key of its turn.
    pub key: String,
    /// The conversation that it reads, with that one's time of creation and count of rewinds.
    pub conversation: ConversationKey,
    #[serde(with = "crate::types::time")]
    pub created: SystemTime,
    pub rewinds: u64,
    pub turns: Vec<String>,
    /// The id of the last of them.
    pub end: String,
}

impl Dream {
    /// Whether the turns that it reads are neither forgotten nor rewound.
    pub(crate) fn still_reads(&self, source: &ConversationRecord) -> bool {
        (source.created, source.rewinds) == (self.created, self.rewinds)
            && !source.forgetting
            && source.rewinding.is_none()
    }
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
    #[serde(default)]
    pub fit: Fit,
}

/// How much of a memory a copy puts into the prompt.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Fit {
    /// The tokens of the model's window, once the server has been asked.
    pub window: Option<usize>,
    /// The characters that the definition's library took.
    pub library: usize,
    /// The characters that the files take, and those for which there was no room.
    pub chars: usize,
    pub cut: BTreeSet<String>,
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
        /// For a task: the conversation that the host has erased, and with which it goes.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        first_caller: Option<ConversationAddress>,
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
