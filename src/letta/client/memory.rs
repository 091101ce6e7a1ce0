//! Reading and changing the files of an agent's memory.

use std::time::SystemTime;

use serde::Deserialize;
use serde_json::{Value, json};

use super::{entries, field, refusal::system_code};
use crate::{
    letta::connection::Connection,
    types::{error::Result, ids::LettaAgentId, time},
};

#[derive(Deserialize)]
pub(crate) struct MemoryEntry {
    #[serde(rename = "relative_path")]
    pub path: String,
    pub description: Option<String>,
    #[serde(rename = "size")]
    pub chars: Option<u64>,
}

#[derive(Deserialize)]
pub(crate) struct Commit {
    #[serde(rename = "sha", default)]
    pub hash: String,
    #[serde(default)]
    pub message: String,
    timestamp: Option<String>,
}

impl Commit {
    pub(crate) fn time(&self) -> Option<SystemTime> {
        self.timestamp.as_deref().and_then(time::parse)
    }
}

impl Connection {
    pub(crate) async fn list_memory(&self, agent: &LettaAgentId) -> Result<Vec<MemoryEntry>> {
        let listed = self.request(json!({"type": "list_memory", "agent_id": agent})).await?;
        Ok(entries(listed, "entries"))
    }

    /// The latest commits, newest first.
    pub(crate) async fn memory_history(
        &self,
        agent: &LettaAgentId,
        limit: usize,
    ) -> Result<Vec<Commit>> {
        let limit = limit.min(i32::MAX as usize);
        let history = json!({"type": "memory_history", "agent_id": agent, "limit": limit});
        Ok(entries(self.request(history).await?, "commits").into_iter().take(limit).collect())
    }

    /// The file as it is on disk, or `None` if it isn't there.
    pub(crate) async fn read_memory_file(
        &self,
        agent: &LettaAgentId,
        path: &str,
    ) -> Result<Option<String>> {
        let read = json!({"type": "read_memory_file", "agent_id": agent, "path": path});
        let refusal = match self.exchange(read).await {
            Err(error) if error.is_refusal() => error,
            response => return field(response?, "content"),
        };
        // Listing runs git and reads every file, so it is for a refusal that has no code.
        let is_missing = match system_code(&refusal) {
            Some(code) => code == "ENOENT",
            None => self.list_memory(agent).await?.iter().all(|entry| entry.path != path),
        };
        if is_missing { Ok(None) } else { Err(refusal) }
    }

    /// The file as the last commit has it, or `None` if Letta finds no such commit or file.
    pub(crate) async fn read_committed_memory_file(
        &self,
        agent: &LettaAgentId,
        path: &str,
    ) -> Result<Option<String>> {
        let show = json!({"type": "memory_file_at_ref", "agent_id": agent, "file_path": path, "ref": "HEAD"});
        match self.request(show).await {
            Err(error) if error.is_refusal() => Ok(None),
            response => field(response?, "content"),
        }
    }

    /// Writes the file, or with no content deletes it, and says whether that made a commit.
    pub(crate) async fn store_memory_file(
        &self,
        agent: &LettaAgentId,
        path: &str,
        content: Option<&str>,
    ) -> Result<bool> {
        let mut command = json!({"type": "delete_memory_file", "agent_id": agent, "path": path});
        if let Some(content) = content {
            (command["type"], command["content"]) = ("write_memory_file".into(), content.into());
        }
        Ok(self.request(command).await?["committed"] == Value::Bool(true))
    }
}
