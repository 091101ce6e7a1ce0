//! Reading and changing the files of an agent's memory.

use std::time::SystemTime;

use serde::Deserialize;
use serde_json::{Value, json};

use super::{entries, field, refusal::system_code};
use crate::{
    letta::{
        connection::Connection,
        protocol::memory::{changed_notes, is_note_path},
    },
    types::{error::Result, ids::LettaAgentId, time},
};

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
    /// The paths of the notes that are on disk.
    pub(crate) async fn list_memory(&self, agent: &LettaAgentId) -> Result<Vec<String>> {
        #[derive(Deserialize)]
        struct Entry {
            relative_path: String,
        }
        let listed = self.request(json!({"type": "list_memory", "agent_id": agent})).await?;
        let paths = entries(listed, "entries").into_iter().map(|entry: Entry| entry.relative_path);
        Ok(paths.filter(|path| is_note_path(path)).collect())
    }

    /// The notes that a commit touches, each with whether it deletes it.
    pub(crate) async fn notes_of_commit(
        &self,
        agent: &LettaAgentId,
        commit: &str,
    ) -> Result<Vec<(String, bool)>> {
        let show = json!({"type": "memory_commit_diff", "agent_id": agent, "sha": commit});
        Ok(changed_notes(&field::<String>(self.request(show).await?, "diff")?))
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
            None => self.list_memory(agent).await?.iter().all(|listed| listed != path),
        };
        if is_missing { Ok(None) } else { Err(refusal) }
    }

    /// The file as a commit has it, or `None` if Letta finds no such commit or file.
    pub(crate) async fn read_committed_memory_file(
        &self,
        agent: &LettaAgentId,
        path: &str,
        commit: &str,
    ) -> Result<Option<String>> {
        let show = json!({"type": "memory_file_at_ref", "agent_id": agent, "file_path": path, "ref": commit});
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
