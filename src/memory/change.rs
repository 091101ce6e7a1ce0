//! Stores one change of a memory file, and passes it on to Letta.

use super::{
    CHANGE_WAIT, Memory,
    path::{Layout, MemoryPath},
    rules,
};
use crate::{
    store::state::{
        IdentityLease,
        knowledge::{MemoryIndex, Version},
    },
    types::error::Result,
};

impl Memory {
    /// Turns a file's content into what `make` returns, where `None` is no file.
    pub(super) async fn change(
        &self,
        locate: impl FnOnce(&MemoryIndex) -> Result<MemoryPath> + Send + 'static,
        make: impl FnOnce(&MemoryPath, Option<&str>) -> Result<Option<String>> + Send + 'static,
    ) -> Result<()> {
        let memory = self.clone();
        let work = async move {
            let (state, agent) = (&memory.shared.state, &memory.shared.agent);
            memory.catch_up().await?;
            let lease = state.identity_lease_within(&agent.address, CHANGE_WAIT).await?;
            agent.record(state).await?;
            let stored = async {
                let index = memory.versions().index().await?;
                let path = locate(&index)?;
                let old = memory.versions().content(&index, path.as_str()).await?;
                let new = make(&path, old.as_deref())?;
                rules::check(&index, &path, old.as_deref(), new.as_deref())?;
                if new == old { Ok(()) } else { memory.store(&lease, index, &path, new).await }
            };
            let stored = stored.await;
            lease.release().await;
            stored?;
            memory.refresh_copy(false).await;
            Ok(())
        };
        self.shared.tasks.finish_while_closing(work).await
    }

    async fn store(
        &self,
        lease: &IdentityLease,
        mut index: MemoryIndex,
        path: &MemoryPath,
        content: Option<String>,
    ) -> Result<()> {
        let version =
            |path: &MemoryPath, content| Version::new(path.as_str(), content, self.author.clone());
        let needs_indexes = content.is_some() && Layout::of(&index) == Layout::Indexed;
        for missing in path.indexes().iter().filter(|_| needs_indexes) {
            if !index.files.contains_key(missing.as_str()) {
                self.versions()
                    .add(lease, &mut index, &version(missing, Some("# Index\n".into())))
                    .await?;
            }
        }
        self.versions().add(lease, &mut index, &version(path, content)).await
    }

    /// Has the store take in what so far only Letta has.
    pub(crate) async fn catch_up(&self) -> Result<()> {
        let super::Shared { copies, state, agent, .. } = &*self.shared;
        match agent.record(state).await?.spec {
            Some(_) => self.refresh_copy(true).await,
            None => drop(copies.current(agent).await?),
        }
        Ok(())
    }

    /// A failure is only logged: the store is what counts, and no turn uses a copy that is behind it.
    async fn refresh_copy(&self, looks_for_commits: bool) {
        if let Err(error) = self.shared.copies.refresh(&self.shared.agent, looks_for_commits).await
        {
            tracing::warn!(kind = %error.kind(), "Letta's copy of a memory is not up to date yet");
        }
    }
}
