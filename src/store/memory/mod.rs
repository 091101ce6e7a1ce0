//! Every version of a memory's files, as one numbered list.
//!
//! Storing the next number is all that a change takes, so whoever has version `n` is up to date for as
//! long as there is no `n + 1`. The index only saves reading the whole list. Versions are added under
//! the list's own lease, and rewritten only to erase something.

pub(crate) mod shown;
mod undoing;

use std::time::{Duration, SystemTime};

use super::state::{
    LeaseGuard, State,
    keys::{Key, MEMORY_INDEXES, VERSIONS},
    knowledge::{Indexed, MemoryIndex, Version},
};
use crate::{
    letta::protocol::dollars,
    types::{
        error::Result,
        ids::{AgentAddress, ConversationAddress, short_hash},
        memory::Author,
        time,
    },
    util::boxed,
};

const VERSIONS_PER_INDEX: u64 = 8;
/// How far the clocks of two replicas may differ.
const SKEW: Duration = Duration::from_secs(24 * 60 * 60);
/// Follows a definition's id in the path of its library. No tenant's hash looks like it.
const LIBRARY: &str = "_library";

/// Whose files they are.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Owner {
    Agent(AgentAddress),
    Conversation(ConversationAddress),
    /// A definition, by its id.
    Library(String),
}

/// One owner's versions.
#[derive(Clone)]
pub(crate) struct Versions<'a> {
    state: &'a State,
    path: String,
    is_plain: bool,
}

/// The sole right to change one owner's versions. Only the lease of its vectors is taken under it.
pub(crate) struct Locked<'a> {
    pub versions: Versions<'a>,
    pub index: MemoryIndex,
    lease: LeaseGuard,
    /// The newest version when it was locked.
    began_at: u64,
    is_rewritten: bool,
}

impl Owner {
    pub(crate) fn path(&self) -> String {
        match self {
            Self::Agent(agent) => agent.path(),
            Self::Conversation(conversation) => conversation.path(),
            Self::Library(id) => format!("{id}{LIBRARY}"),
        }
    }

    /// The ids of the definitions that have a library.
    pub(crate) async fn libraries(state: &State) -> Result<Vec<String>> {
        let first = format!("{LIBRARY}/{:016x}", 1);
        let keys = state.list(&VERSIONS.all()).await?;
        Ok(keys
            .iter()
            .filter_map(|key| Some(key.path().strip_suffix(&first)?.to_owned()))
            .collect())
    }
}

impl Version {
    pub(crate) fn new(path: &str, content: Option<String>, author: Author) -> Self {
        Self {
            path: path.to_owned(),
            content,
            time: time::now(),
            author,
            commit: None,
            is_superseded: false,
            previous: None,
            undoes: None,
            call: None,
        }
    }
}

impl MemoryIndex {
    pub(crate) fn add(&mut self, Version { path, content, is_superseded, .. }: &Version) {
        self.version += 1;
        match content {
            _ if *is_superseded => {}
            Some(content) => {
                let (chars, digest) =
                    (dollars::escape(content).chars().count(), short_hash(content));
                self.files.insert(path.clone(), Indexed { version: self.version, chars, digest });
            }
            None => drop(self.files.remove(path)),
        }
    }
}

impl<'a> Versions<'a> {
    pub(crate) fn of(state: &'a State, owner: &Owner) -> Self {
        Self { state, path: owner.path(), is_plain: !matches!(owner, Owner::Agent(_)) }
    }

    pub(crate) fn of_agent(state: &'a State, agent: &AgentAddress) -> Self {
        Self { state, path: agent.path(), is_plain: false }
    }

    pub(crate) fn of_conversation(state: &'a State, path: &str) -> Self {
        Self { state, path: path.to_owned(), is_plain: true }
    }

    pub(crate) fn key(&self, number: u64) -> Key<Version> {
        VERSIONS.at(&format!("{}/{number:016x}", self.path))
    }

    fn index_key(&self) -> Key<MemoryIndex> {
        MEMORY_INDEXES.at(&self.path)
    }

    #[boxed]
    pub(crate) async fn find(&self, number: u64) -> Result<Option<Version>> {
        self.state.get(&self.key(number)).await
    }

    pub(crate) async fn get(&self, number: u64) -> Result<Version> {
        self.find(number)
            .await?
            .ok_or_else(|| self.state.corrupt(&self.key(number), "it is missing"))
    }

    pub(crate) async fn has_later_than(&self, number: u64) -> Result<bool> {
        self.state.has(&self.key(number.saturating_add(1))).await
    }

    /// The files as they are now.
    #[boxed]
    pub(crate) async fn index(&self) -> Result<MemoryIndex> {
        let stored = self.state.get_unless_damaged(&self.index_key()).await?;
        self.index_from(stored.unwrap_or_default()).await
    }

    async fn index_from(&self, mut index: MemoryIndex) -> Result<MemoryIndex> {
        while let Some(next) = self.find(index.version + 1).await? {
            index.add(&next);
        }
        Ok(MemoryIndex { is_plain: self.is_plain, ..index })
    }

    pub(crate) async fn content(&self, index: &MemoryIndex, path: &str) -> Result<Option<String>> {
        match index.files.get(path) {
            Some(file) => Ok(self.get(file.version).await?.content),
            None => Ok(None),
        }
    }

    /// Oldest first.
    pub(crate) async fn all(&self) -> Result<Vec<Version>> {
        let all = self.since(self.index().await?.version, None).await?;
        Ok(all.into_iter().rev().map(|(_, version)| version).collect())
    }

    /// From `newest` back to a while before `time`, or else to the first, each with its number.
    pub(crate) async fn since(
        &self,
        newest: u64,
        time: Option<SystemTime>,
    ) -> Result<Vec<(u64, Version)>> {
        let mut versions = Vec::new();
        for number in (1..=newest).rev() {
            let version = self.get(number).await?;
            // A commit can have any date.
            if version.author != Author::Letta && time.is_some_and(|it| version.time + SKEW < it) {
                break;
            }
            versions.push((number, version));
        }
        Ok(versions)
    }

    pub(crate) async fn lock(self) -> Result<Locked<'a>> {
        let lease = self.state.lease(&format!("versions/{}", self.path), "the memory").await?;
        let index = self.index().await?;
        Ok(Locked { began_at: index.version, versions: self, index, lease, is_rewritten: false })
    }

    /// An agent's conversations' versions go with its own.
    #[boxed]
    pub(crate) async fn delete_all(&self) -> Result<()> {
        let lease = self.state.lease(&format!("versions/{}", self.path), "the memory").await?;
        if self.state.has(&self.index_key()).await? {
            lease.delete(&self.index_key()).await?;
        }
        let below = format!("{}/", self.path);
        lease.delete_all(&MEMORY_INDEXES.at(&below)).await?;
        lease.delete_all(&VERSIONS.at(&below)).await?;
        lease.release().await;
        Ok(())
    }

    /// Replaces the whole list.
    pub(crate) async fn replace(self, versions: Vec<Version>) -> Result<()> {
        self.delete_all().await?;
        let mut locked = self.lock().await?;
        for version in versions {
            locked.add(version).await?;
        }
        locked.release().await;
        Ok(())
    }
}

impl Locked<'_> {
    pub(crate) async fn content(&self, path: &str) -> Result<Option<String>> {
        self.versions.content(&self.index, path).await
    }

    pub(crate) async fn add(&mut self, mut version: Version) -> Result<()> {
        version.previous = self.index.files.get(&version.path).map(|file| file.version);
        self.lease.put(&self.versions.key(self.index.version + 1), &version).await?;
        self.index.add(&version);
        Ok(())
    }

    /// Changes a version that is stored. After this, `index` no longer holds.
    ///
    /// If that changes a file as it is now, the file first gets a new version with the same change. So a
    /// write that depends on the old number is refused, and can't bring the old text back.
    pub(crate) async fn rewrite(&mut self, number: u64, version: &Version) -> Result<()> {
        let file = self.index.files.get(&version.path).filter(|file| file.version == number);
        if let (Some(file), Some(content)) = (file, &version.content)
            && file.digest != short_hash(content)
        {
            let copy = Version::new(&version.path, Some(content.clone()), Author::Host);
            // It counts as undone from the start, so that a revert looks past it.
            self.add(Version { undoes: Some(self.index.version + 1), ..copy }).await?;
        }
        if !std::mem::replace(&mut self.is_rewritten, true) {
            self.lease.delete(&self.versions.index_key()).await?;
        }
        self.lease.put(&self.versions.key(number), version).await
    }

    pub(crate) async fn release(self) {
        if let Err(error) = self.store_index().await {
            tracing::warn!(%error, "the index of a memory is not brought up to date this time");
        }
        self.lease.release().await;
    }

    async fn store_index(&self) -> Result<()> {
        let key = self.versions.index_key();
        if self.is_rewritten {
            return self.lease.put(&key, &self.versions.index().await?).await;
        }
        match self.index.version / VERSIONS_PER_INDEX > self.began_at / VERSIONS_PER_INDEX {
            true => self.lease.put(&key, &self.index).await,
            false => Ok(()),
        }
    }
}
