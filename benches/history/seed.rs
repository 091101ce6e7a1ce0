//! Makes conversations long by copying their last real turn, since real turns would take hours.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use serde_json::{Value, json};

/// A conversation's files, found by a text that only its turns hold.
pub struct Files {
    pub letta_id: String,
    letta_dir: PathBuf,
    transcript: PathBuf,
    turn_record: PathBuf,
}

impl Files {
    pub fn find(server_dir: &Path, state_dir: &Path, marker: &str) -> Result<Self> {
        let holding = |dir: PathBuf| {
            file_holding(&dir, marker).with_context(|| format!("no {marker:?} in {dir:?}"))
        };
        let mut letta_dir = holding(server_dir.join("letta/backend/conversations"))?;
        letta_dir.pop();
        let conversation = read_json(&letta_dir.join("conversation.json"))?;
        Ok(Self {
            letta_id: conversation["id"].as_str().context("no id")?.to_owned(),
            letta_dir,
            transcript: holding(state_dir.join("transcripts"))?,
            turn_record: holding(state_dir.join("records/turns"))?,
        })
    }

    /// Adds turns of two records each to Letta's history, which say `texts` as far as those go. Letta
    /// must be stopped.
    pub fn add_to_letta(&self, turns: usize, texts: &[String]) -> Result<()> {
        let (log_path, index_path) =
            (self.letta_dir.join("messages.jsonl"), self.letta_dir.join("conversation.json"));
        let (mut log, mut index) = (fs::read_to_string(&log_path)?, read_json(&index_path)?);
        let mut last_turn: Vec<Value> =
            log.lines().rev().take(2).map(serde_json::from_str).collect::<Result<_, _>>()?;
        let mut parent = last_turn[0]["id"].clone();
        last_turn.reverse();
        let listed = index["in_context_message_ids"].as_array_mut().context("no message ids")?;
        for (number, mut entry) in last_turn.into_iter().cycle().take(turns * 2).enumerate() {
            let id = json!(format!("seeded-{number}"));
            entry["parentId"] = std::mem::replace(&mut parent, id.clone());
            (entry["id"], entry["message"]["id"]) = (id.clone(), id.clone());
            if let Some(otid) = entry["message"].get_mut("otid") {
                *otid = format!("la-{number:032}-1").into();
            }
            if let Some(text) = texts.get(number) {
                entry["message"]["content"] = json!([{"type": "text", "text": text}]);
            }
            log += &format!("{entry}\n");
            listed.push(id);
        }
        fs::write(log_path, log)?;
        Ok(fs::write(index_path, index.to_string())?)
    }

    /// Adds turns to the crate's transcript and to its recorded turn keys.
    pub fn add_to_stores(&self, turns: usize) -> Result<()> {
        let mut transcript = fs::read_to_string(&self.transcript)?;
        let mut line: Value = serde_json::from_str(transcript.lines().last().context("empty")?)?;
        for number in 0..turns {
            let id = format!("{number:032}");
            fs::copy(&self.turn_record, self.turn_record.with_file_name(format!("{id}.jsonl")))?;
            line["turn"]["id"] = id.into();
            transcript += &format!("{line}\n");
        }
        fs::write(&self.transcript, transcript)?;
        // Or the first measured turn would pay for flushing all this.
        Ok(fs::File::open(&self.transcript)?.sync_all()?)
    }
}

fn read_json(path: &Path) -> Result<Value> {
    Ok(serde_json::from_slice(&fs::read(path)?)?)
}

fn file_holding(path: &Path, text: &str) -> Option<PathBuf> {
    match path.read_dir() {
        Ok(entries) => entries.flatten().find_map(|entry| file_holding(&entry.path(), text)),
        Err(_) => fs::read_to_string(path).ok()?.contains(text).then(|| path.to_owned()),
    }
}
