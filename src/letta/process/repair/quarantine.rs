//! Where damaged files go, sorted by whose they are so that they can be purged with their owner.

use std::time::SystemTime;

use super::{Repair, encode_name, names_in};
use crate::{
    types::{
        error::Result,
        ids::{LettaAgentId, LettaConversationId},
    },
    util::fs::PrivateDir,
};

const CONVERSATIONS: &str = "quarantine/conversations";

#[derive(Clone, Copy)]
pub(super) enum Shelf<'a> {
    Agent(&'a str),
    Conversation(&'a str),
    /// For a file that can hold something of every agent.
    Shared,
}

impl Shelf<'_> {
    fn folder(self) -> String {
        // The ids come from the names of files, so one that isn't plain is encoded.
        let name = |id: &str| match id.chars().all(|c| c.is_ascii_alphanumeric() || c == '-') {
            true if !id.is_empty() => id.to_owned(),
            _ => format!("_{}", encode_name(id)),
        };
        match self {
            Self::Agent(id) => format!("quarantine/agents/{}", name(id)),
            Self::Conversation(id) => format!("{CONVERSATIONS}/{}", name(id)),
            Self::Shared => "quarantine/shared".to_owned(),
        }
    }

    /// A new name on the shelf for a file, relative to the backend's directory.
    pub(super) fn place_for(self, file: &str) -> String {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos();
        format!("{}/{now}-{}", self.folder(), file.rsplit('/').next().unwrap_or(file))
    }
}

impl Repair {
    /// Puts a copy of the file on the shelf, if there is such a file. The original stays until its
    /// replacement is written over it, so that a crash never leaves it merely missing.
    pub(super) fn keep_damaged(&self, root: &PrivateDir, file: &str, shelf: Shelf) -> Result<()> {
        let Some(bytes) = root.read(file)? else { return Ok(()) };
        let place = shelf.place_for(file);
        self.backend.write(&place, &bytes)?;
        tracing::warn!(file, place, "one of Letta's files is damaged, and is now in quarantine");
        Ok(())
    }

    /// Moves the file to the shelf, if there is such a file.
    pub(super) fn quarantine(&self, root: &PrivateDir, file: &str, shelf: Shelf) -> Result<()> {
        self.keep_damaged(root, file, shelf)?;
        root.remove(file)
    }

    pub(crate) fn purge_agent(&self, agent: &LettaAgentId) -> Result<()> {
        // Letta leaves this folder if it can't read it, and then the agent would pass for a lost one.
        let default = encode_name(&format!("default:{agent}"));
        self.backend.remove_tree(&format!("conversations/{default}"))?;
        self.backend.remove(&super::agents::copy_of(agent.as_str()))?;
        self.backend.remove_tree(&Shelf::Agent(agent.as_str()).folder())?;
        // The crate has no record of a conversation that was forgotten or never adopted.
        for name in names_in(&self.backend.path().join(CONVERSATIONS)) {
            let shelf = format!("{CONVERSATIONS}/{name}");
            if !self.that_mention(&shelf, agent.as_str())?.is_empty() {
                self.backend.remove_tree(&shelf)?;
            }
        }
        self.purge_shared(agent.as_str())
    }

    pub(crate) fn purge_conversation(&self, id: &LettaConversationId) -> Result<()> {
        self.backend.remove_tree(&Shelf::Conversation(id.as_str()).folder())?;
        self.purge_shared(id.as_str())
    }

    /// Removes the shared files that mention the id, since they may hold its messages.
    fn purge_shared(&self, id: &str) -> Result<()> {
        self.that_mention(&Shelf::Shared.folder(), id)?
            .iter()
            .try_for_each(|file| self.backend.remove(file))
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
