//! Reads, fills and removes the folder of a conversation, while Letta runs.
//!
//! Letta reads a conversation's record before each use, and loads the log again if that has changed.

use std::{
    io::{Read, Seek, SeekFrom},
    time::{Duration, SystemTime},
};

use serde_json::{Value, json};

use super::{Files, Log, Position, decode_name, encode_name, log, names_in, parse};
use crate::{
    letta::protocol::message::LogMessage,
    types::{
        error::{Error, ErrorKind, Result},
        ids::{LettaAgentId, LettaConversationId},
        time,
    },
};

const RECORD: &str = "conversation.json";
const MANIFEST: &str = "manifest.json";
const MESSAGES: &str = "messages.jsonl";
const IN_CONTEXT: &str = "in_context_message_ids";
/// Has a file for each conversation that was removed lately, which holds its agent's id.
const DROPPED: &str = "letta-agent/dropped";

fn folder_of(id: &LettaConversationId) -> String {
    format!("conversations/{}", encode_name(&format!("conversation:{id}")))
}

fn file_of(id: &LettaConversationId, name: &str) -> String {
    format!("{}/{name}", folder_of(id))
}

impl Files {
    fn json(&self, id: &LettaConversationId, name: &str) -> Result<Option<Value>> {
        let json = self.backend.read(&file_of(id, name))?.and_then(|bytes| parse(&bytes));
        Ok(json.filter(Value::is_object))
    }

    /// Whether the id now stands for a conversation that was made at another time.
    pub(crate) fn is_reused(&self, id: &LettaConversationId, created: SystemTime) -> Result<bool> {
        let record = self.json(id, RECORD)?;
        Ok(record
            .is_some_and(|it| it["created_at"].as_str().and_then(time::parse) != Some(created)))
    }

    /// Removes the system prompt, with the memory in it, that Letta last compiled for the conversation.
    pub(crate) fn remove_prompt(&self, id: &LettaConversationId) -> Result<()> {
        self.backend.remove(&file_of(id, "system-prompt.json"))
    }

    /// When Letta last wrote to the conversation.
    pub(crate) fn last_use(&self, id: &LettaConversationId) -> Option<SystemTime> {
        self.backend.path().join(file_of(id, RECORD)).metadata().ok()?.modified().ok()
    }

    /// A conversation that has had no turn has an empty log.
    pub(crate) fn read_log(&self, id: &LettaConversationId) -> Result<Log> {
        let has_manifest = self.json(id, MANIFEST)?.is_some_and(|it| it["schema_version"].is_u64());
        let record = self.json(id, RECORD)?.filter(|_| has_manifest);
        let in_context: Option<Vec<String>> =
            record.and_then(|mut record| serde_json::from_value(record[IN_CONTEXT].take()).ok());
        let bytes = self.backend.read(&file_of(id, MESSAGES))?.unwrap_or_default();
        Ok(Log::read(&bytes, in_context.as_deref()))
    }

    /// The messages after a position, and where they end. `None` if the log has to be read whole.
    pub(crate) fn read_log_from(
        &self,
        id: &LettaConversationId,
        from: &Position,
    ) -> Result<Option<(Vec<LogMessage>, Position)>> {
        let name = file_of(id, MESSAGES);
        let Some(mut file) = self.backend.open_to_read(&name)? else { return Ok(None) };
        let mut bytes = Vec::new();
        let start = SeekFrom::Start(from.offset.saturating_sub(from.tail.len() as u64));
        let read = file.seek(start).and_then(|_| file.read_to_end(&mut bytes));
        read.map_err(|error| Error::file("read", &self.backend.path().join(name), error))?;
        Ok(bytes.strip_prefix(from.tail.as_slice()).and_then(|rest| from.read_on(rest)))
    }

    /// Gives a conversation that Letta has just made these messages.
    pub(crate) fn fill(&self, id: &LettaConversationId, messages: &[LogMessage]) -> Result<()> {
        let mut record = self.json(id, RECORD)?.ok_or_else(|| {
            let message = "Letta left no record of a new conversation; check its disk and version";
            Error::new(ErrorKind::Server, message)
        })?;
        let log =
            log::write(id.as_str(), record["created_at"].as_str().unwrap_or_default(), messages);
        self.backend.write(&file_of(id, MESSAGES), log.as_bytes())?;
        record[IN_CONTEXT] = messages.iter().map(|message| message.id.as_str()).collect();
        record["last_message_at"] = messages.last().and_then(LogMessage::date).into();
        self.backend.write(&file_of(id, RECORD), record.to_string().as_bytes())
    }

    /// Leaves a blank record, which takes the place of what Letta remembers once it has read it.
    pub(crate) fn blank_conversation(&self, id: &LettaConversationId) -> Result<()> {
        self.backend.remove(&file_of(id, MESSAGES))?;
        let Some(record) = self.json(id, RECORD)? else { return Ok(()) };
        let never = "1970-01-01T00:00:00.000Z";
        let blank = json!({
            "id": id, "agent_id": record["agent_id"], "archived": true, "hidden": true,
            "created_at": never, "updated_at": never, IN_CONTEXT: [],
        });
        self.backend.remove(&file_of(id, "system-prompt.json"))?;
        self.backend.write(&file_of(id, RECORD), blank.to_string().as_bytes())
    }

    /// A running server doesn't give the id out again, but may write under it once more if a turn is
    /// just ending. So it is noted for [`remove_dropped_again`](Self::remove_dropped_again).
    pub(crate) fn remove_conversation(
        &self,
        agent: &LettaAgentId,
        id: &LettaConversationId,
    ) -> Result<()> {
        let note = format!("{DROPPED}/{}", encode_name(id.as_str()));
        self.backend.write(&note, agent.as_str().as_bytes())?;
        self.remove_folders(agent.as_str(), id)
    }

    /// Removes what Letta has written since of the conversations that were removed, and stops looking
    /// at those that have been gone for `long`.
    pub(crate) fn remove_dropped_again(&self, long: Duration) -> Result<()> {
        for name in names_in(&self.backend.path().join(DROPPED)) {
            let (note, id) = (format!("{DROPPED}/{name}"), decode_name(&name).unwrap_or_default());
            let (id, agent) = (id.as_str().into(), self.backend.read(&note)?.unwrap_or_default());
            // A server that had never loaded the conversation can give its id out again.
            let is_reused = self.is_reused(&id, SystemTime::UNIX_EPOCH)?;
            if !is_reused {
                self.remove_folders(&String::from_utf8_lossy(&agent), &id)?;
            }
            let noted = self.backend.path().join(&note).metadata().and_then(|it| it.modified());
            if is_reused || noted.is_ok_and(|at| time::since(at) >= long) {
                self.backend.remove(&note)?;
            }
        }
        Ok(())
    }

    fn remove_folders(&self, agent: &str, id: &LettaConversationId) -> Result<()> {
        if id.as_str().is_empty() {
            return Ok(());
        }
        self.backend.remove_tree(&folder_of(id))?;
        self.home.remove_tree(&format!(".letta/transcripts/{agent}/{id}"))
    }
}
