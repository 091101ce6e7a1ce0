//! The runtime's methods for sharing, erasing, exporting and importing what its agents know.

use std::{path::Path, sync::Arc};

use super::Runtime;
use crate::{
    agent::deletion,
    archive::{export, import, release},
    conversation::inner::RuntimeInner,
    erasure::tenant,
    memory::Memory,
    store::state::keys::AGENTS,
    types::{
        erased::Erased,
        error::{Error, ErrorKind, Result},
        ids::{AgentAddress, TenantKey},
        work::AgentInfo,
    },
};

impl Runtime {
    /// The library of the definition with this id: Markdown that is stored once for all its tenants.
    ///
    /// The model finds it under `library/`, can search and read it, and can't change it. Its top-level
    /// files are always shown. Every version is kept, and no erasure covers it, so it is no place for a
    /// customer's data.
    ///
    /// ```
    /// # async fn example(runtime: letta_agent::Runtime) -> letta_agent::Result<()> {
    /// runtime.knowledge("concierge").write("handbook/parking.md", "Guests park on level 2.").await?;
    /// # Ok(()) }
    /// ```
    pub fn knowledge(&self, id: &str) -> Memory {
        Memory::of_library(Arc::clone(&self.inner.memories), id)
    }

    /// Makes a definition's [library](Self::knowledge) equal to the Markdown files in and below a folder,
    /// and returns the paths that changed. Only those are written, and no tenant is touched.
    ///
    /// It follows links, passes over hidden files, and stores `.markdown` and `.MD` as `.md`. After a
    /// crash or a store's error some files may have changed, and syncing again does the rest.
    ///
    /// ```
    /// # async fn example(runtime: letta_agent::Runtime) -> letta_agent::Result<()> {
    /// let changed = runtime.sync_knowledge("concierge", "handbook").await?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// These change nothing:
    ///
    /// - [`NotFound`](ErrorKind::NotFound), if the folder is missing or has no Markdown file.
    /// - [`InvalidInput`](ErrorKind::InvalidInput), for the id, or a file that can't be read as UTF-8.
    /// - [`MemoryRefused`](ErrorKind::MemoryRefused), past 10,000 files or 64 MiB, or for a file that breaks
    ///   the [rules](Memory#files).
    pub async fn sync_knowledge(&self, id: &str, dir: impl AsRef<Path>) -> Result<Vec<String>> {
        let (library, dir) = (self.knowledge(id), dir.as_ref().to_owned());
        self.detached(|_| async move { library.sync(dir).await }).await
    }

    /// Deletes the agent of a definition's id, and says whether there was one.
    ///
    /// Its turns are cancelled, and it goes from Letta and both stores with its memory, its keys, its
    /// waiting work and the tasks that it gave to other agents. A remote server leaves the memory's repository
    /// and its own transcripts on its disk.
    /// If a crash or an error cuts this short once it has begun, a runtime finishes it unasked.
    ///
    /// ```
    /// # use letta_agent::Runtime;
    /// # async fn example(runtime: Runtime) -> letta_agent::Result<()> {
    /// let existed = runtime.delete_agent("helper", Some("customer-42")).await?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// - [`InvalidInput`](ErrorKind::InvalidInput), for the id or the tenant's key.
    /// - [`Busy`](ErrorKind::Busy), if another replica is at work in one of its conversations, or its
    ///   [lease](crate::Agent::identity_lease) stays taken.
    pub async fn delete_agent(&self, id: &str, tenant_key: Option<&str>) -> Result<bool> {
        let address = AgentAddress::new(id, tenant_key)?;
        self.detached(|runtime| async move {
            let deleted = deletion::delete(&runtime, vec![address.clone()]).await?.agents;
            crate::erasure::tasks::finish(&runtime, |caller| caller.agent == address)
                .await
                .map(|()| !deleted.is_empty())
        })
        .await
    }

    /// [Deletes](Self::delete_agent) the tenant's agents of all definitions, and so also those that they
    /// used as tools, and the inputs that wait for any that has yet to be created.
    ///
    /// ```
    /// # async fn example(runtime: letta_agent::Runtime) -> letta_agent::Result<()> {
    /// for place in runtime.erase_tenant("customer-42").await?.unreached {
    ///     println!("Still to do: {place}");
    /// }
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// Those of `delete_agent`.
    pub async fn erase_tenant(&self, tenant_key: &str) -> Result<Erased> {
        let key = TenantKey::new(tenant_key)?;
        self.detached(|runtime| async move { tenant::erase(&runtime, &key).await }).await
    }

    /// Writes all of a tenant's agents into a new or empty folder, while they go on working.
    ///
    /// Each conversation is as it was at one moment. Budgets, consumers and the audit trail belong to no
    /// tenant, and are left out. Only the host's user can read the files.
    ///
    /// ```
    /// # async fn example(runtime: letta_agent::Runtime) -> letta_agent::Result<()> {
    /// runtime.export("customer-42", "exports/customer-42").await?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Format
    ///
    /// This is version 1. Agents and conversations are numbered from 1, in the manifest's order.
    ///
    /// | File | Holds |
    /// |---|---|
    /// | `manifest.json` | the `format`, the `time`, and each agent's `id`, `tenant` and conversations' keys, with the SHA-256 of each `.jsonl` file; it is written last |
    /// | `agents/1/memory/` | the memory as it is now, to read |
    /// | `agents/1/conversations/1.md` | a transcript, to read |
    /// | `agents/1/agent.jsonl` | lines of `agent`, `spec` (its name, model and instructions), `version` (of a memory file) and `effect` |
    /// | `agents/1/conversations/1.jsonl` | lines of `conversation`, `model`, `turn` (of the transcript), `message` (as the model sees it, with its pictures), `outcome`, `note` (a version of its own files), `quotes`, `dreamt`, `task`, `unfinished`, `run`, `parked` and `decision`, and for open work `journal`, `input`, `progress` and `delivery` |
    /// | `libraries/<id>.jsonl` | lines of `version`; an import takes it if the definition has no library yet |
    ///
    /// A line is a JSON object with one of those names as its only field. An import reads only the
    /// manifest and the `.jsonl` files.
    ///
    /// # Errors
    ///
    /// - [`InvalidInput`](ErrorKind::InvalidInput) for the key, or [`NotFound`](ErrorKind::NotFound) if
    ///   the tenant has no agent.
    /// - [`AlreadyExists`](ErrorKind::AlreadyExists), if the folder has anything in it.
    /// - [`Busy`](ErrorKind::Busy), if an erasure in one of its agents stays unfinished.
    /// - Those of [`take_in_agents`](Self::take_in_agents), which this does first for its agents.
    pub async fn export(&self, tenant_key: &str, dir: impl AsRef<Path>) -> Result<()> {
        let (key, dir) = (TenantKey::new(tenant_key)?, dir.as_ref().to_owned());
        self.detached(|runtime| async move { export::export(&runtime, Some(key), dir).await }).await
    }

    /// Like [`export`](Self::export), for all agents, with a tenant or not, and all libraries. It serves as a backup.
    ///
    /// # Errors
    ///
    /// Those of `export`.
    pub async fn export_all(&self, dir: impl AsRef<Path>) -> Result<()> {
        let dir = dir.as_ref().to_owned();
        self.detached(|runtime| async move { export::export(&runtime, None, dir).await }).await
    }

    /// Adds the agents of an [export](Self::export), with their memory, conversations, keys, effects,
    /// parked calls and schedules, and lists them. It needs no Letta.
    ///
    /// They take new turns at once. The original may have gone on after the export, so their open work
    /// and schedules are [held](crate::WorkKind::Held) until they are
    /// [released](Self::release_imported). A call that was approved and hadn't started awaits a decision
    /// again. After a crash each agent is whole or absent, and importing again adds the rest.
    ///
    /// ```
    /// # async fn example(runtime: letta_agent::Runtime) -> letta_agent::Result<()> {
    /// for agent in runtime.import("exports/customer-42").await? {
    ///     // Only once the original has stopped.
    ///     runtime.release_imported(&agent.id, agent.tenant.as_deref()).await?;
    /// }
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// These change nothing:
    ///
    /// - [`NotFound`](ErrorKind::NotFound), if there is no such folder.
    /// - [`Corrupt`](ErrorKind::Corrupt) or [`NewerFormat`](ErrorKind::NewerFormat), if the archive is
    ///   damaged, cut short or of a later release.
    /// - [`AlreadyExists`](ErrorKind::AlreadyExists), if the store has any agent of one of its tenants.
    pub async fn import(&self, dir: impl AsRef<Path>) -> Result<Vec<AgentInfo>> {
        let dir = dir.as_ref().to_owned();
        self.detached(|runtime| async move { import::import(&runtime, dir).await }).await
    }

    /// Lets the turns, inputs, schedules and deliveries that were [imported](Self::import) with an agent
    /// go on, and returns how many there were.
    ///
    /// In the work that was open or has come due, a call that had started is reconciled, and any other
    /// needs approval unless its tool is [idempotent](crate::Tool::idempotent). A delivery stays held
    /// until a release finds its [consumer](crate::Outbox::consume) registered. A long call can be
    /// [completed](Self::complete) only after its release.
    ///
    /// # Errors
    ///
    /// - [`InvalidInput`](ErrorKind::InvalidInput), for the id or the tenant's key.
    /// - [`Busy`](ErrorKind::Busy), while a new turn runs where one is held. Call it again later.
    pub async fn release_imported(&self, id: &str, tenant_key: Option<&str>) -> Result<usize> {
        let address = AgentAddress::new(id, tenant_key)?;
        self.detached(|runtime| async move { release::release(&runtime, &address).await }).await
    }

    /// Has the store take in all that only Letta has, of every agent. After that, the agents can go on
    /// without the servers that they are on now.
    ///
    /// Call it last before you leave a remote server, and once after an upgrade before you add replicas
    /// or give up Letta's directory. A remote server tells no reasoning signatures, and has the only
    /// whole copy again of each conversation that takes another turn there. It is safe to repeat.
    ///
    /// # Errors
    ///
    /// The first of these, once all other agents are done:
    ///
    /// - [`AgentMissing`](ErrorKind::AgentMissing) or [`InvalidConfig`](ErrorKind::InvalidConfig), if an
    ///   agent or a conversation is only on a server that this runtime doesn't have.
    /// - [`Busy`](ErrorKind::Busy), if a conversation's turns never pause.
    pub async fn take_in_agents(&self) -> Result<()> {
        self.detached(|runtime| async move {
            let mut all = Ok(());
            for key in runtime.state().list(&AGENTS.all()).await? {
                if runtime.services.tasks.closing.is_cancelled() {
                    return Err(Error::shut_down());
                }
                let Some(record) = runtime.state().get(&key).await?.filter(|it| !it.deleting)
                else {
                    continue;
                };
                match export::take_in(&runtime, &record, true).await {
                    // Each of the rest would wait as long.
                    Err(error) if error.kind() == ErrorKind::Disconnected => return Err(error),
                    taken => all = all.and(taken),
                }
            }
            all
        })
        .await
    }

    /// Runs `work` to its end even if the caller stops waiting.
    pub(super) async fn detached<T, Work>(
        &self,
        work: impl FnOnce(Arc<RuntimeInner>) -> Work,
    ) -> Result<T>
    where
        T: Send + 'static,
        Work: Future<Output = Result<T>> + Send + 'static,
    {
        self.inner.services.tasks.finish(work(Arc::clone(&self.inner))).await
    }
}
