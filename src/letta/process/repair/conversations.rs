//! Mends the folder of a conversation, as far as its log of messages allows.
//!
//! A conversation that can't be mended here is lost to Letta, and its next turn rebuilds it from
//! the transcript. Its folder stays, so that Letta doesn't give its id to another.

use std::{
    collections::HashSet,
    io::{Read, Seek, SeekFrom},
};

use serde_json::{Value, json};

use super::{Repair, Shelf, Since, attempted, decode_name, names_in, parse};
use crate::types::error::Result;

const RECORD: &str = "conversation.json";
const MANIFEST: &str = "manifest.json";
const MESSAGES: &str = "messages.jsonl";

struct Folder<'a> {
    repair: &'a Repair,
    path: &'a str,
    shelf: Shelf<'a>,
}

impl Repair {
    /// Says whether all went well. A folder that hasn't changed costs three looks at file times.
    pub(super) fn heal_conversations(&self, since: Since) -> bool {
        let mut all_is_well = true;
        for name in names_in(&self.backend.path().join("conversations")) {
            let (key, path) = (decode_name(&name), format!("conversations/{name}"));
            let shelf = match key.as_deref().and_then(|key| key.split_once(':')) {
                Some(("default", agent)) => Shelf::Agent(agent),
                Some((_, id)) => Shelf::Conversation(id),
                None => continue,
            };
            let dir = self.backend.path().join(&path);
            // A conversation that has had no turn has no log.
            let is_suspect = |file| since.is_suspect(&dir.join(file));
            if is_suspect(RECORD)
                || is_suspect(MANIFEST)
                || is_suspect(MESSAGES) && dir.join(MESSAGES).exists()
            {
                all_is_well &= attempted(&path, Folder { repair: self, path: &path, shelf }.heal());
            }
        }
        all_is_well
    }
}

impl Folder<'_> {
    fn heal(&self) -> Result<()> {
        self.drop_torn_line()?;
        let is_whole = |file, field: &str| -> Result<bool> {
            let json = self.read(file)?.and_then(|bytes| parse(&bytes));
            Ok(json.is_some_and(|json| !json[field].is_null()))
        };
        let (has_record, has_manifest) =
            (is_whole(RECORD, "id")?, is_whole(MANIFEST, "schema_version")?);
        if has_record && has_manifest {
            return Ok(());
        }
        let log = self.read(MESSAGES)?.unwrap_or_default();
        let rows: Option<Vec<_>> =
            log.split(|byte| *byte == b'\n').filter(|line| !line.is_empty()).map(parse).collect();
        match rows.as_deref().and_then(record_from) {
            Some(record) => {
                if !has_manifest {
                    self.replace(MANIFEST, manifest(&record).to_string().as_bytes())?;
                }
                if has_record {
                    Ok(())
                } else {
                    self.replace(RECORD, record.to_string().as_bytes())
                }
            }
            None if has_record => {
                [MESSAGES, MANIFEST].iter().try_for_each(|file| self.remove(file))
            }
            None => {
                let files = names_in(&self.repair.backend.path().join(self.path));
                files.iter().try_for_each(|file| self.remove(file))
            }
        }
    }

    /// Letta fails on a line that isn't JSON, and would add its next one to the end of it.
    fn drop_torn_line(&self) -> Result<()> {
        let Some(mut log) = self.repair.backend.open_to_read(&self.file(MESSAGES))? else {
            return Ok(());
        };
        let mut last = [b'\n'];
        // An empty log has no last byte, and nothing to drop.
        let _ = log.seek(SeekFrom::End(-1)).and_then(|_| log.read_exact(&mut last));
        if last == [b'\n'] {
            return Ok(());
        }
        let mut log = self.read(MESSAGES)?.unwrap_or_default();
        log.truncate(log.iter().rposition(|byte| *byte == b'\n').map_or(0, |at| at + 1));
        self.replace(MESSAGES, &log)
    }

    fn file(&self, name: &str) -> String {
        format!("{}/{name}", self.path)
    }

    fn read(&self, name: &str) -> Result<Option<Vec<u8>>> {
        self.repair.backend.read(&self.file(name))
    }

    fn remove(&self, name: &str) -> Result<()> {
        self.repair.quarantine(&self.repair.backend, &self.file(name), self.shelf)
    }

    fn replace(&self, name: &str, bytes: &[u8]) -> Result<()> {
        self.repair.keep_damaged(&self.repair.backend, &self.file(name), self.shelf)?;
        self.repair.backend.write(&self.file(name), bytes)
    }
}

/// The conversation's record as its log implies it. The log's first row has its id and its time of
/// creation, and each message names its agent.
fn record_from(rows: &[Value]) -> Option<Value> {
    let (header, entries) = rows.split_first().filter(|(first, _)| first["type"] == "session")?;
    let last = entries.last()?;
    let agent = last["message"]["metadata"]["agent_id"].as_str()?;
    Some(json!({
        "id": header["id"].as_str()?,
        "agent_id": agent,
        "archived": false,
        "archived_at": null,
        "created_at": header["timestamp"].as_str()?,
        "updated_at": last["timestamp"],
        "last_message_at": last["timestamp"],
        "summary": null,
        "in_context_message_ids": in_context(entries)?,
    }))
}

/// The ids of the messages that the model sees: the last summary, those that it kept, and all since.
fn in_context(entries: &[Value]) -> Option<Vec<&str>> {
    let (mut ids, mut seen) = (Vec::new(), HashSet::new());
    for entry in entries {
        let id = entry["message"]["id"].as_str()?;
        if entry["type"] == "compaction" {
            let first_kept = entries.iter().find(|kept| kept["id"] == entry["firstKeptEntryId"]);
            let from =
                ids.iter().position(|id| first_kept.is_some_and(|it| it["message"]["id"] == *id));
            ids.splice(..from.unwrap_or(ids.len()), [id]);
        } else if seen.insert(id) {
            ids.push(id);
        }
    }
    Some(ids)
}

/// The manifest of a log that begins with a session header.
fn manifest(record: &Value) -> Value {
    json!({
        "schema_version": 2,
        "message_format": "pi-session-entry-jsonl",
        "provider_stack": "pi-ai",
        "created_at": record["created_at"],
    })
}

#[test]
fn a_remade_record_leaves_out_what_compaction_replaced() {
    let message = |n: u8| json!({"type": "message", "id": n, "message": {"id": format!("m{n}")}});
    let summary = |n: u8, kept: Option<u8>| json!({"type": "compaction", "id": n, "firstKeptEntryId": kept, "message": {"id": format!("s{n}")}});
    let mut log =
        vec![message(1), message(2), message(2), message(3), summary(4, Some(2)), message(5)];
    assert_eq!(in_context(&log).unwrap(), ["s4", "m2", "m3", "m5"]);
    log.extend([summary(6, None), message(7)]);
    assert_eq!(in_context(&log).unwrap(), ["s6", "m7"]);
}
