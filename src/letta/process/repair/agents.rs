//! Brings back an agent whose record is damaged, under its old id and so with its memory.

use std::collections::BTreeSet;

use serde_json::json;

use super::{Repair, Shelf, Since, attempted, decode_name, encode_name, names_in, parse};
use crate::{
    letta::client::MEMFS_TAG,
    types::{error::Result, ids::LettaAgentId},
    util::fs::sync,
};

/// The name of an agent that was remade from nothing, and needs its definition applied again.
pub(crate) const REMADE_NAME: &str = "letta-agent: remade after damage";

fn record_of(agent: &str) -> String {
    format!("agents/{}.json", encode_name(agent))
}

pub(super) fn copy_of(agent: &str) -> String {
    format!("letta-agent/{}", record_of(agent))
}

fn is_record_of(agent: &str, bytes: &[u8]) -> bool {
    parse(bytes).is_some_and(|record| record["id"] == agent)
}

impl Repair {
    /// Makes an agent's record durable, and keeps a copy to restore it from.
    pub(crate) fn keep_agent(&self, agent: &LettaAgentId) -> Result<()> {
        let (agent, record) = (agent.as_str(), record_of(agent.as_str()));
        let (live, kept) = (self.backend.read(&record)?, self.backend.read(&copy_of(agent))?);
        if let Some(live) = live.filter(|live| Some(live) != kept.as_ref())
            && is_record_of(agent, &live)
        {
            sync(self.backend.path(), &record)?;
            self.backend.write(&copy_of(agent), &live)?;
        }
        Ok(())
    }

    /// Says whether all went well.
    pub(super) fn heal_agents(&self, since: Since) -> bool {
        let root = self.backend.path();
        let recorded = names_in(&root.join("agents"));
        let recorded = recorded.iter().filter_map(|name| decode_name(name.strip_suffix(".json")?));
        // Deleting an agent removes its default conversation before its record. So if that folder
        // is still there, a missing record was lost and not deleted.
        let folders = names_in(&root.join("conversations"));
        let with_default = folders
            .iter()
            .filter_map(|name| Some(decode_name(name)?.strip_prefix("default:")?.to_owned()));
        let agents: BTreeSet<_> = recorded.chain(with_default).collect();
        let suspects = agents.iter().filter(|agent| since.is_suspect(&root.join(record_of(agent))));
        suspects.filter(|agent| !attempted(agent, self.heal_agent(agent))).count() == 0
    }

    fn heal_agent(&self, agent: &str) -> Result<()> {
        let record = record_of(agent);
        if self.backend.read(&record)?.is_some_and(|bytes| is_record_of(agent, &bytes)) {
            return Ok(());
        }
        let kept = self.backend.read(&copy_of(agent))?.filter(|kept| is_record_of(agent, kept));
        tracing::warn!(agent, from_a_copy = kept.is_some(), "restoring an agent's record");
        let remade = || json!({"id": agent, "name": REMADE_NAME, "tags": [MEMFS_TAG]}).to_string();
        self.keep_damaged(&self.backend, &record, Shelf::Agent(agent))?;
        self.backend.write(&record, &kept.unwrap_or_else(|| remade().into_bytes()))
    }
}
