//! Takes one change of a memory file through to its commit, or leaves nothing of it.

use std::time::Duration;

use super::{
    CHANGE_WAIT, Memory,
    path::{Layout, MemoryPath, refusal},
};
use crate::{
    store::state::{IdentityLease, keys, records::AgentRecord},
    types::{
        error::{Error, ErrorKind, Result},
        time,
    },
};

/// The pauses before a refused change is tried again, in milliseconds.
const PAUSES: [u64; 4] = [100, 300, 600, 1000];
/// For a refusal that names no rule.
const RULES: &str = "frontmatter has one `name` and one `description`, the top-level files have \
                     65,536 characters in all, directories go two deep, and a read-only file stays \
                     as it is";

/// A file's content before and after, where `None` is no file.
struct Step {
    path: MemoryPath,
    old: Option<String>,
    new: Option<String>,
}

impl Memory {
    /// Turns a file's content into what `make` returns, where `None` is no file.
    pub(super) async fn change(
        &self,
        path: MemoryPath,
        make: impl FnOnce(&MemoryPath, Option<&str>) -> Result<Option<String>> + Send + 'static,
    ) -> Result<()> {
        let memory = self.clone();
        let work = async move {
            let (lease, record) = memory.claim().await?;
            let old = memory.fetch(&path).await?;
            let new = make(&path, old.as_deref())?;
            let changed = memory.commit(&lease, record, Step { path, old, new }).await;
            lease.release().await;
            changed
        };
        self.0.tasks.finish_while_closing(work).await
    }

    /// Settles a change that was cut short.
    pub(crate) async fn recover(&self) -> Result<()> {
        self.claim().await?.0.release().await;
        Ok(())
    }

    /// Takes the agent's lease, and makes the files agree with what is committed.
    async fn claim(&self) -> Result<(IdentityLease, AgentRecord)> {
        let lease = self.0.state.identity_lease_within(&self.0.address, CHANGE_WAIT).await?;
        let record = self.0.state.get(&keys::agent(&self.0.address)).await?;
        let mut record =
            record.filter(|record| record.letta_id == self.0.agent).ok_or_else(|| {
                Error::new(ErrorKind::AgentMissing, "the agent was deleted; open it again")
            })?;
        if let Some(path) = record.changing_file.clone() {
            self.mark(&lease, &mut record, Some(&path)).await?;
            match self.settle(&path).await {
                Err(error) if error.kind() != ErrorKind::MemoryRefused => return Err(error),
                _ => self.mark(&lease, &mut record, None).await?,
            }
        }
        Ok((lease, record))
    }

    /// A file goes back to its last commit, and one that has none is committed. Letta's failure to
    /// find a commit thus loses nothing.
    async fn settle(&self, path: &str) -> Result<()> {
        let layout = self.layout().await?;
        let path = self.checked(path, layout).await?;
        for path in path.indexes().into_iter().chain([path]) {
            let path = self.checked(path.as_str(), layout).await?;
            let connection = self.0.link.connection().await?;
            let old = connection.read_committed_memory_file(&self.0.agent, path.as_str()).await?;
            let new = old.clone().or(self.fetch(&path).await?);
            self.store_all(&[Step { path, old, new }]).await?;
        }
        Ok(())
    }

    /// Records that a change of this file is under way, or that none is.
    async fn mark(
        &self,
        lease: &IdentityLease,
        record: &mut AgentRecord,
        file: Option<&str>,
    ) -> Result<()> {
        record.changing_file = file.map(str::to_owned);
        match file {
            Some(_) => record.begin_prompt_change(),
            None => record.end_prompt_change(),
        }
        lease.0.put(&keys::agent(&self.0.address), record).await
    }

    async fn commit(
        &self,
        lease: &IdentityLease,
        mut record: AgentRecord,
        step: Step,
    ) -> Result<()> {
        // Someone else can leave the content on disk but not committed, so only Letta can tell.
        if step.old == step.new
            && !record.prompt_is_changing()
            && !self.store(&step.path, step.new.as_deref()).await?
        {
            return Ok(());
        }
        self.mark(lease, &mut record, Some(step.path.as_str())).await?;

        let mut steps = Vec::new();
        for path in step.path.indexes().into_iter().filter(|_| step.new.is_some()) {
            if self.fetch(&self.checked(path.as_str(), Layout::Indexed).await?).await?.is_none() {
                steps.push(Step { path, old: None, new: Some("# Index\n".to_owned()) });
            }
        }
        steps.push(step);
        let stored = self.store_all(&steps).await;
        if stored.as_ref().is_err_and(|error| error.kind() != ErrorKind::MemoryRefused) {
            // Letta may still be at it, so the change stays marked as under way.
            return stored;
        }
        self.mark(lease, &mut record, None).await.and(stored)
    }

    /// Takes every step, or else none.
    async fn store_all(&self, steps: &[Step]) -> Result<()> {
        let (agent, began) = (self.0.agent.clone(), time::now());
        self.store_patiently(steps).await?;
        // Letta flushes nothing, and a change that is acknowledged has to survive a power cut.
        self.0.link.repair(move |repair| repair.sync_memory(&agent, began)).await.map(drop)
    }

    async fn store_patiently(&self, steps: &[Step]) -> Result<()> {
        // After each turn Letta runs a git of its own, which holds the lock for a moment. Only
        // time tells that from a refusal that stands.
        for pause in PAUSES.map(Duration::from_millis) {
            match self.store_or_undo(steps).await {
                Err(error) if error.kind() == ErrorKind::MemoryRefused => {
                    tokio::time::sleep(pause).await;
                }
                stored => return stored,
            }
        }
        self.store_or_undo(steps).await
    }

    async fn store_or_undo(&self, steps: &[Step]) -> Result<()> {
        for (done, Step { path, new, .. }) in steps.iter().enumerate() {
            let Err(error) = self.store(path, new.as_deref()).await else { continue };
            if !error.is_refusal() {
                return Err(error);
            }
            // Letta leaves a file that it refused on disk, where it would fail later commits.
            for Step { path, old, .. } in steps.iter().take(done + 1).rev() {
                let _ = self.store(path, old.as_deref()).await;
            }
            let text = error.to_string();
            let why = match text.split_once('\n') {
                Some(_) if path.is_split_by_hook() => {
                    "this agent's memory can't have a space in a file's name".to_owned()
                }
                Some((_git_command, why)) => why.trim().to_owned(),
                // Letta 0.34.98 keeps only the first line of what its commit hook says.
                None => format!("{text} (the rules: {RULES})"),
            };
            return Err(refusal(format!("Letta refused the change; mend it and try again: {why}")));
        }
        Ok(())
    }

    /// Says whether it made a commit.
    async fn store(&self, path: &MemoryPath, content: Option<&str>) -> Result<bool> {
        let connection = self.0.link.connection().await?;
        connection.store_memory_file(&self.0.agent, path.as_str(), content).await
    }
}
