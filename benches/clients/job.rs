//! What a benchmark asks of a client's process, and what it gets back.
//!
//! Each is one line of JSON. The [`Setup`] comes first, which keeps the token off the command line.

use std::path::PathBuf;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::support::Cost;

pub const TOOL: &str = "lookup";
pub const TOOL_DESCRIPTION: &str = "Look an order up";

pub fn tool_schema() -> Value {
    json!({"type": "object", "properties": {"order": {"type": "string"}}, "required": ["order"]})
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Setup {
    /// A server that reaches the model directly.
    Remote(Box<Remote>),
    /// For the crate alone: it starts its own servers, each with its gateway.
    Private { state_dir: PathBuf, model_url: String, servers: usize, agents: usize },
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Remote {
    pub url: String,
    pub token: String,
    pub state_dir: PathBuf,
    pub agent_id: String,
    /// The fields of `runtime_start` and of an input's payload, as the crate sends them.
    pub start: Value,
    pub payload: Value,
    /// The field for a message's id. Only `otid` keeps it out of Letta's ledger, and only the pinned
    /// version takes that.
    pub id_field: String,
    /// The directory whose folders hold the server's ledgers.
    pub ledgers: PathBuf,
}

/// `turns` turns in a row in each conversation, and all the conversations at once.
#[derive(Serialize, Deserialize)]
pub struct Job {
    /// Unique to this job, for making keys and ids.
    pub name: String,
    pub conversations: Conversations,
    pub turns: usize,
    pub prompt: String,
    /// The length of each reply, for the clients that read replies to check.
    pub reply_length: usize,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Conversations {
    /// So many new ones. Connecting and creating them come before the measured span.
    New(usize),
    /// One that this client made earlier. The span begins before connecting.
    Existing(String),
}

#[derive(Serialize, Deserialize)]
pub struct Done {
    #[serde(flatten)]
    pub cost: Cost,
    /// How this client names the first conversation.
    pub conversation: String,
    /// The process's `/proc/self/status` at the job's end.
    pub status: String,
}

impl Done {
    pub fn new(cost: Cost, conversation: String) -> Result<Self> {
        Ok(Self { cost, conversation, status: std::fs::read_to_string("/proc/self/status")? })
    }

    /// Unlike `ru_maxrss`, this owes nothing to the parent process.
    pub fn peak_mib(&self) -> Result<f64> {
        self.mib("VmHWM:")
    }

    pub fn resident_mib(&self) -> Result<f64> {
        self.mib("VmRSS:")
    }

    fn mib(&self, field: &str) -> Result<f64> {
        let line = self.status.lines().find_map(|line| line.strip_prefix(field));
        let line = line.with_context(|| format!("the process's status has no {field}"))?;
        Ok(line.trim_end_matches("kB").trim().parse::<f64>()? / 1024.0)
    }
}
