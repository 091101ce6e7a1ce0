//! An agent's own files: its record, and its `default` conversation.

use std::collections::BTreeSet;

use serde_json::json;

use super::{Files, decode_name, encode_name, names_in, parse};
use crate::{
    letta::client::MEMFS_TAG,
    types::{error::Result, ids::LettaAgentId},
};

/// The name of an agent that was remade from nothing, and needs its definition applied again.
pub(crate) const REMADE_NAME: &str = "letta-agent: remade after damage";

fn record_of(agent: &str) -> String {
    format!("agents/{}.json", encode_name(agent))
}

/// Where format version 1 kept a spare of the record.
fn spare_of(agent: &str) -> String {
    format!("letta-agent/{}", record_of(agent))
}

fn default_conversation(agent: &LettaAgentId) -> String {
    format!("conversations/{}", encode_name(&format!("default:{agent}")))
}

impl Files {
    /// Letta doesn't start on a record that it can't read. One that is remade keeps its id, and so
    /// its memory and its conversations.
    pub(super) fn remake_damaged_agents(&self) {
        let root = self.backend.path();
        let recorded = names_in(&root.join("agents"));
        let recorded = recorded.iter().filter_map(|name| decode_name(name.strip_suffix(".json")?));
        // Deleting an agent removes its default conversation before its record. So if that folder
        // is still there, a missing record was lost and not deleted.
        let folders = names_in(&root.join("conversations"));
        let with_default = folders
            .iter()
            .filter_map(|name| Some(decode_name(name)?.strip_prefix("default:")?.to_owned()));
        for agent in recorded.chain(with_default).collect::<BTreeSet<_>>() {
            if let Err(error) = self.remake_if_damaged(&agent) {
                tracing::error!(agent, %error, "can't mend an agent's record in Letta");
            }
        }
    }

    fn remake_if_damaged(&self, agent: &str) -> Result<()> {
        let is_whole = |bytes: &Vec<u8>| parse(bytes).is_some_and(|record| record["id"] == agent);
        if self.backend.read(&record_of(agent))?.as_ref().is_some_and(is_whole) {
            return Ok(());
        }
        tracing::warn!(agent, "an agent's record in Letta is damaged, and is made anew");
        let blank = || json!({"id": agent, "name": REMADE_NAME, "tags": [MEMFS_TAG]}).to_string();
        let spare = self.backend.read(&spare_of(agent))?.filter(is_whole);
        self.backend.write(&record_of(agent), &spare.unwrap_or_else(|| blank().into_bytes()))
    }

    /// Removes what repeats the agent's memory or its talk, and is needed for no turn.
    pub(crate) fn remove_echoes(&self, agent: &LettaAgentId) -> Result<()> {
        self.backend.remove(&format!("{}/system-prompt.json", default_conversation(agent)))?;
        self.home.remove_tree(&format!(".letta/transcripts/{agent}"))?;
        self.backend.remove_tree(&format!("memfs/{agent}/{}", super::memory::DAMAGED))?;
        self.purge_quarantine_of_agent(agent)?;
        self.empty_ledger()
    }

    /// Removes what `agent_delete` leaves of the agent's record.
    pub(crate) fn remove_agent(&self, agent: &LettaAgentId) -> Result<()> {
        // Letta leaves this folder if it can't read it, and then the agent would pass for a lost one.
        self.backend.remove_tree(&default_conversation(agent))?;
        self.backend.remove(&spare_of(agent.as_str()))?;
        self.remove_echoes(agent)
    }
}
