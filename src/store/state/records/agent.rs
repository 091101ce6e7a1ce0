//! Agents, and the intents that come before Letta creates anything.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::types::ids::{AgentAddress, LettaAgentId, LettaConversationId};

/// The agent of a definition and perhaps a tenant.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct AgentRecord {
    pub address: AgentAddress,
    /// The id of its first copy in Letta. Its conversations and transcripts go by this for good,
    /// whatever id a later copy has.
    #[serde(rename = "letta_id")]
    pub identity: LettaAgentId,
    /// The kind of backend that the first copy was made on.
    pub backend: String,
    /// The name of its stored spec. Without one, the agent is only in Letta: it was just adopted, or is
    /// of format version 1.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub spec: Option<String>,
    /// A digest of the definition that was last applied to the agent.
    pub applied: String,
    /// Its model. Format version 1 didn't note it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub model: Option<String>,
    /// The model settings of that definition.
    pub settings: Map<String, Value>,
    pub revision: u64,
    /// Other agents with the same creation tag.
    pub duplicates: Vec<String>,
    pub deleting: bool,
    /// The server that its turns run on, unless that is the runtime's first.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub server: Option<String>,
    /// Whether its prompt for summaries is settled: the crate's, or an adopted agent's own.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_summary_prompt: bool,
    /// Changes with each erasure. A copy that was made under another value is stale.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub erasure: String,
    /// Set while an erasure rewrites what its conversations share.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_erasing: bool,
    /// Set until an import has stored all of it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_importing: bool,
}

/// Written before Letta is asked to make something, and deleted once the result is stored.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Intent {
    Create {
        tag: String,
        /// For an agent: the server that is asked, unless that is the runtime's first.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        server: Option<String>,
    },
    Fork {
        from: LettaConversationId,
    },
}
