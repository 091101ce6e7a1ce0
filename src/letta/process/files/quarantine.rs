//! Purges the damaged files that format version 1 set aside, together with their owner.

use super::{Files, names_in};
use crate::types::{
    error::Result,
    ids::{LettaAgentId, LettaConversationId},
};

const CONVERSATIONS: &str = "quarantine/conversations";
/// For files that can hold something of every agent.
const SHARED: &str = "quarantine/shared";

impl Files {
    pub(super) fn purge_quarantine_of_agent(&self, agent: &LettaAgentId) -> Result<()> {
        self.backend.remove_tree(&format!("quarantine/agents/{agent}"))?;
        for name in names_in(&self.backend.path().join(CONVERSATIONS)) {
            let shelf = format!("{CONVERSATIONS}/{name}");
            if !self.that_mention(&shelf, agent.as_str())?.is_empty() {
                self.backend.remove_tree(&shelf)?;
            }
        }
        self.purge_shared(agent.as_str())
    }

    pub(crate) fn purge_quarantine_of(&self, id: &LettaConversationId) -> Result<()> {
        self.backend.remove_tree(&format!("{CONVERSATIONS}/{id}"))?;
        self.purge_shared(id.as_str())
    }

    /// Removes the shared files that mention the id, since they may hold its messages.
    fn purge_shared(&self, id: &str) -> Result<()> {
        self.that_mention(SHARED, id)?.iter().try_for_each(|file| self.backend.remove(file))
    }

    /// The files in a folder of the quarantine that hold the id.
    fn that_mention(&self, folder: &str, id: &str) -> Result<Vec<String>> {
        let mut files = Vec::new();
        for name in names_in(&self.backend.path().join(folder)) {
            let file = format!("{folder}/{name}");
            let bytes = self.backend.read(&file)?.unwrap_or_default();
            let is_whole = |rest: &str| !rest.starts_with(|c: char| c.is_ascii_alphanumeric());
            if String::from_utf8_lossy(&bytes).split(id).skip(1).any(is_whole) {
                files.push(file);
            }
        }
        Ok(files)
    }
}
