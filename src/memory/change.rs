//! Stores one change of a memory file, and passes it on to Letta.

use super::{
    CHANGE_WAIT, Memory, missing,
    path::{MAX_LIBRARY_FILE_CHARS, MemoryPath, plain_text, refusal},
    rules::{self, Room},
};
use crate::{
    store::{
        memory::{Locked, Owner, Versions, shown},
        state::{
            IdentityLease, keys,
            knowledge::{MemoryIndex, Version},
        },
    },
    types::error::{Error, ErrorKind, Result},
};

#[derive(Clone)]
pub(crate) enum Change {
    Write(String),
    Edit { old: String, new: String },
    Delete,
}

/// A file as a change finds or leaves it.
pub(crate) struct File {
    pub path: String,
    /// Its number and its record, unless there is no such file.
    pub version: Option<(u64, Version)>,
    pub is_always_shown: bool,
}

impl File {
    pub(super) async fn read(
        versions: &Versions<'_>,
        index: &MemoryIndex,
        path: &MemoryPath,
    ) -> Result<Self> {
        let path = path.as_str().to_owned();
        let version = match index.files.get(&path) {
            Some(file) => Some((file.version, versions.get(file.version).await?)),
            None => None,
        };
        Ok(Self { is_always_shown: index.is_always_shown(&path), path, version })
    }

    pub(crate) fn content(&self) -> Option<&str> {
        self.version.as_ref()?.1.content.as_deref()
    }
}

impl Memory {
    /// Makes the change if `agrees` does, which is given the file as it is. Returns the file as it then
    /// is, or `None` if `agrees` said no.
    pub(crate) async fn change(
        &self,
        path: &str,
        change: Change,
        agrees: impl FnOnce(&File) -> Result<bool> + Send + 'static,
    ) -> Result<Option<File>> {
        let (memory, path) = (self.clone(), path.to_owned());
        let work = async move {
            let (identity, mut locked) = memory.lock().await?;
            let changed = async {
                let path = MemoryPath::locate(&path, &locked.index)?;
                let file = File::read(&locked.versions, &locked.index, &path).await?;
                if !agrees(&file)? {
                    return Ok(None);
                }
                let new = memory.apply(change, &path, file.content())?;
                rules::check(
                    &locked.index,
                    &path,
                    file.content(),
                    new.as_deref(),
                    memory.room().await?,
                )?;
                if new.as_deref() != file.content() {
                    memory.store(&mut locked, &path, new).await?;
                }
                File::read(&locked.versions, &locked.index, &path).await.map(Some)
            };
            let changed = changed.await;
            memory.unlock(identity, locked).await;
            changed
        };
        self.shared.tasks.finish_while_closing(Box::pin(work)).await
    }

    fn apply(
        &self,
        change: Change,
        path: &MemoryPath,
        content: Option<&str>,
    ) -> Result<Option<String>> {
        let new = match change {
            Change::Write(new) => new,
            Change::Delete => return content.map(|_| None).ok_or_else(|| missing(path.as_str())),
            Change::Edit { old, new } => {
                let (old, content) =
                    (plain_text(&old), plain_text(content.ok_or_else(|| missing(path.as_str()))?));
                match content.matches(&old).count() {
                    1 if !old.is_empty() => content.replacen(&old, &new, 1),
                    times => {
                        return Err(refusal(format!(
                            "the text to replace occurs {times} times in {}; give text that occurs exactly once",
                            path.as_str()
                        )));
                    }
                }
            }
        };
        match self.owner {
            Owner::Library(_) => path.complete_within(&new, MAX_LIBRARY_FILE_CHARS).map(Some),
            _ => path.complete(&new).map(Some),
        }
    }

    async fn room(&self) -> Result<Room> {
        let Some((agent, window)) = &self.agent else {
            return Ok(Room { limit: shown::limit(None), taken: 0 });
        };
        let (copies, address) = (&self.shared.copies, &agent.address);
        let mut taken = copies.library(address).await?.chars;
        if matches!(self.owner, Owner::Conversation(_)) {
            taken += Versions::of_agent(&self.shared.state, address).index().await?.shown_chars();
        }
        Ok(Room {
            limit: shown::limit(copies.window(address).into_iter().chain(*window).min()),
            taken,
        })
    }

    async fn store(
        &self,
        locked: &mut Locked<'_>,
        path: &MemoryPath,
        content: Option<String>,
    ) -> Result<()> {
        let version =
            |path: &MemoryPath, content| Version::new(path.as_str(), content, self.author.clone());
        for missing in path.indexes().iter().filter(|_| content.is_some()) {
            if !locked.index.files.contains_key(missing.as_str()) {
                locked.add(version(missing, Some("# Index\n".into()))).await?;
            }
        }
        locked.add(Version { call: self.call.clone(), ..version(path, content) }).await
    }

    /// Takes the right to change it, provided that its owner is still there.
    pub(super) async fn lock(&self) -> Result<(Option<IdentityLease>, Locked<'_>)> {
        let state = &self.shared.state;
        self.catch_up().await?;
        let identity = match &self.owner {
            Owner::Agent(agent) => Some(state.identity_lease_within(agent, CHANGE_WAIT).await?),
            _ => None,
        };
        let locked = self.versions().lock().await?;
        self.check_owner().await?;
        if let Some((source, dream)) = &self.dreamt {
            let record = state.get(&keys::conversation(source)).await?;
            if !record.is_some_and(|it| dream.still_reads(&it)) {
                return Err(refusal(
                    "the turns that you have read were taken back, so change nothing",
                ));
            }
        }
        Ok((identity, locked))
    }

    pub(super) async fn unlock(&self, identity: Option<IdentityLease>, locked: Locked<'_>) {
        locked.release().await;
        if let Some(identity) = identity {
            identity.release().await;
        }
        self.shared.index.want_vectors(&self.owner);
        self.refresh_copy(false).await;
    }

    async fn check_owner(&self) -> Result<()> {
        let (state, Some((agent, _))) = (&self.shared.state, &self.agent) else { return Ok(()) };
        agent.record(state).await?;
        let Owner::Conversation(address) = &self.owner else { return Ok(()) };
        match state.get(&keys::conversation(address)).await? {
            Some(record) if record.lives_in(&agent.identity) => Ok(()),
            _ => Err(Error::new(
                ErrorKind::NotFound,
                "the conversation was forgotten; open it again",
            )),
        }
    }

    /// Has the store take in what so far only Letta has.
    pub(crate) async fn catch_up(&self) -> Result<()> {
        match (&self.owner, &self.agent) {
            (Owner::Agent(_), Some((agent, _))) => {
                match agent.record(&self.shared.state).await?.spec {
                    Some(_) => self.refresh_copy(true).await,
                    None => drop(self.shared.copies.current(agent).await?),
                }
            }
            (Owner::Library(id), _) => drop(crate::types::ids::AgentAddress::new(id, None)?),
            _ => self.check_owner().await?,
        }
        Ok(())
    }

    /// A failure is only logged: the store is what counts, and no turn uses a copy that is behind it.
    async fn refresh_copy(&self, looks_for_commits: bool) {
        if let (Owner::Agent(_), Some((agent, _))) = (&self.owner, &self.agent)
            && let Err(error) = self.shared.copies.refresh(agent, looks_for_commits).await
        {
            tracing::warn!(kind = %error.kind(), "Letta's copy of a memory is not up to date yet");
        }
    }
}
