//! Every version of an agent's memory files, as one numbered list.
//!
//! Storing the next number is all that a change takes, so whoever has version `n` is up to date for as
//! long as there is no `n + 1`. The index only saves reading the whole list. Versions are added under
//! the identity lease, and rewritten only to erase something.

use super::state::{
    IdentityLease, LeaseGuard, State,
    keys::{Key, MEMORY_INDEXES, VERSIONS},
    knowledge::{Indexed, MemoryIndex, Version},
};
use crate::{
    letta::protocol::dollars,
    types::{error::Result, ids::AgentAddress, memory::Author, time},
};

const VERSIONS_PER_INDEX: u64 = 8;

/// One agent's versions.
#[derive(Clone, Copy)]
pub(crate) struct Versions<'a> {
    pub state: &'a State,
    pub agent: &'a AgentAddress,
}

impl Version {
    pub(crate) fn new(path: &str, content: Option<String>, author: Author) -> Self {
        let (path, time) = (path.to_owned(), time::now());
        Self { path, content, time, author, commit: None, is_superseded: false }
    }
}

impl MemoryIndex {
    fn add(&mut self, Version { path, content, is_superseded, .. }: &Version) {
        self.version += 1;
        match content {
            _ if *is_superseded => {}
            Some(content) => {
                let chars = dollars::escape(content).chars().count();
                self.files.insert(path.clone(), Indexed { version: self.version, chars });
            }
            None => drop(self.files.remove(path)),
        }
    }
}

impl Versions<'_> {
    pub(crate) fn key(self, number: u64) -> Key<Version> {
        VERSIONS.named(self.agent, &format!("{number:016x}"))
    }

    pub(crate) fn index_key(self) -> Key<MemoryIndex> {
        MEMORY_INDEXES.at(&self.agent.path())
    }

    pub(crate) async fn find(self, number: u64) -> Result<Option<Version>> {
        self.state.get(&self.key(number)).await
    }

    pub(crate) async fn get(self, number: u64) -> Result<Version> {
        self.find(number)
            .await?
            .ok_or_else(|| self.state.corrupt(&self.key(number), "it is missing"))
    }

    pub(crate) async fn has_later_than(self, number: u64) -> Result<bool> {
        self.state.has(&self.key(number.saturating_add(1))).await
    }

    /// The files as they are now.
    pub(crate) async fn index(self) -> Result<MemoryIndex> {
        let mut index = self.state.get_unless_damaged(&self.index_key()).await?.unwrap_or_default();
        while let Some(next) = self.find(index.version + 1).await? {
            index.add(&next);
        }
        Ok(index)
    }

    pub(crate) async fn content(self, index: &MemoryIndex, path: &str) -> Result<Option<String>> {
        match index.files.get(path) {
            Some(file) => Ok(self.get(file.version).await?.content),
            None => Ok(None),
        }
    }

    /// `index` has to have been read under this lease.
    pub(crate) async fn add(
        self,
        lease: &IdentityLease,
        index: &mut MemoryIndex,
        version: &Version,
    ) -> Result<()> {
        lease.0.put(&self.key(index.version + 1), version).await?;
        index.add(version);
        if index.version.is_multiple_of(VERSIONS_PER_INDEX)
            && let Err(error) = lease.0.put(&self.index_key(), index).await
        {
            tracing::warn!(%error, "the index of a memory is not brought up to date this time");
        }
        Ok(())
    }

    /// Held to rewrite versions. No other lease is taken under it.
    pub(crate) async fn rewriting_lease(self) -> Result<LeaseGuard> {
        self.state.lease(&format!("versions/{}", self.agent.path()), "the agent's memory").await
    }

    pub(crate) async fn delete_all(self, lease: &IdentityLease) -> Result<()> {
        if self.state.has(&self.index_key()).await? {
            lease.0.delete(&self.index_key()).await?;
        }
        lease.0.delete_all(&VERSIONS.of_agent(self.agent)).await
    }
}
