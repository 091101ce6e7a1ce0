//! Takes into the store what only a copy of an agent has: all of an agent that was adopted or is of
//! format version 1, and the commits that others make in a memory.

use std::collections::{BTreeMap, BTreeSet};

use super::{AgentRef, restoring::Restoration, shelf::Shelved};
use crate::{
    letta::{
        client::{Commit, LettaAgent},
        protocol::dollars,
    },
    store::{
        memory::{Locked, shown::NOT_SHOWN},
        state::{
            IdentityLease,
            keys::{self, SPECS},
            knowledge::Version,
        },
    },
    types::{error::Result, memory::Author},
    util::boxed,
};

/// How far back the store's last commit is looked for.
const MAX_NEW_COMMITS: usize = 1_000;

/// Files' contents, where `None` is no file.
type Contents = BTreeMap<String, Vec<Option<String>>>;

impl Restoration<'_> {
    /// Takes the lease, and reads the agent's record again.
    pub(super) async fn identity_lease(&mut self) -> Result<IdentityLease> {
        let lease = self.copies.state.identity_lease(&self.agent.address).await?;
        self.agent = AgentRef::of(&self.agent).record(&self.copies.state).await?;
        Ok(lease)
    }

    /// The agent's record comes last, so one that is cut short begins again.
    pub(super) async fn take_in(&mut self, found: &LettaAgent) -> Result<()> {
        let lease = self.identity_lease().await?;
        if self.agent.spec.is_some() {
            lease.release().await;
            return Ok(());
        }
        self.versions().delete_all().await?;
        if found.has_memfs() {
            self.take_in_memory().await?;
        }
        let (spec, agent) = (found.spec(), &mut self.agent);
        lease.0.put(&SPECS.named(&agent.address, &spec.digest()), &spec).await?;
        (agent.spec, agent.model) = (Some(spec.digest()), spec.model);
        if found.was_remade() {
            // Nothing of any definition is in it, so the next one is applied whatever its revision.
            (agent.applied, agent.revision, agent.model) = (String::new(), 0, None);
        }
        (self.copy.spec, self.copy.applied) = (agent.spec.clone(), agent.applied.clone());
        self.save().await?;
        // Another replica may forget a conversation before this one has used it.
        let records = keys::CONVERSATIONS.of_agent(&self.agent.address);
        for record in
            self.copies.state.get_undamaged(&records).await?.iter().filter_map(Shelved::of)
        {
            self.copies.shelve(&self.link, &record).await?;
        }
        lease.0.put(&keys::agent(&self.agent.address), &self.agent).await?;
        lease.release().await;
        Ok(())
    }

    /// For a store that has no version yet. It needs the identity lease.
    #[boxed]
    pub(super) async fn take_in_memory(&mut self) -> Result<()> {
        let (repository, mut locked) = (self.repository(), self.versions().lock().await?);
        let (on_disk, is_readable) = match &repository {
            // Letta doesn't answer at all if git fails to read a history.
            Some(it) => {
                (it.notes().await?, !it.latest_commits(i32::MAX as usize).await?.is_empty())
            }
            None => (self.read_remote_notes().await?, true),
        };
        let mut commits = Vec::new();
        if is_readable {
            commits = self.connection.memory_history(&self.copy.id, usize::MAX).await?;
        }
        self.add_commits(&mut locked, &commits, &Contents::new()).await?;
        for (path, content) in on_disk {
            let (content, committed) =
                (Some(dollars::unescape(&content)), locked.content(&path).await?);
            if content != committed {
                // It is somebody's edit, or a change that a crash cut short.
                let version = Version {
                    is_superseded: committed.is_some(),
                    ..Version::new(&path, content, Author::Letta)
                };
                locked.add(version).await?;
                commits.clear();
            }
        }
        if let Some(repository) = repository.filter(|_| !is_readable) {
            repository.set_aside().await?;
        }
        self.note_version(locked.index.version).await?;
        locked.release().await;
        // With none, the copy is written anew from the store.
        self.copy.commit = commits.into_iter().next().map(|commit| commit.hash);
        Ok(())
    }

    async fn read_remote_notes(&self) -> Result<Vec<(String, String)>> {
        let mut notes = Vec::new();
        for path in self.connection.list_memory(&self.copy.id).await? {
            let content = self.connection.read_memory_file(&self.copy.id, &path).await?;
            notes.extend(content.map(|content| (path, content)));
        }
        Ok(notes)
    }

    /// Takes in what has been committed since the store's last commit. `false` if the copy doesn't
    /// descend from that, or an erasure has come since, so that it is stale.
    pub(super) async fn take_in_commits(&mut self) -> Result<bool> {
        let head = self.head().await?;
        if head == self.copy.commit || head.is_none() {
            return Ok(head.is_some());
        }
        if let Some(repository) = self.repository()
            && !repository
                .latest_commits(MAX_NEW_COMMITS)
                .await?
                .iter()
                .any(|it| Some(it) == self.copy.commit.as_ref())
        {
            return Ok(false);
        }
        let mut commits = self.connection.memory_history(&self.copy.id, MAX_NEW_COMMITS).await?;
        let known =
            commits.iter().position(|commit| Some(&commit.hash) == self.copy.commit.as_ref());
        let Some(known) = known else { return Ok(false) };
        commits.truncate(known);
        let lease = self.identity_lease().await?;
        let is_current = self.agent.erasure == self.copy.erasure;
        if is_current {
            let (mut locked, mut changed) = (self.versions().lock().await?, Contents::new());
            for number in self.copy.version + 1..=locked.index.version {
                let Version { path, content, commit, .. } = self.versions().get(number).await?;
                // A try that was cut short may have taken in some of these very commits.
                if commit.is_none_or(|(hash, _)| commits.iter().all(|it| it.hash != hash)) {
                    changed.entry(path).or_default().push(content);
                }
            }
            self.add_commits(&mut locked, &commits, &changed).await?;
            self.copy.commit = commits.into_iter().next().map(|commit| commit.hash).or(head);
            if changed.is_empty() {
                self.note_version(locked.index.version).await?;
            }
            locked.release().await;
            self.save().await?;
        }
        lease.release().await;
        Ok(is_current)
    }

    /// `commits` are newest first. `changed` is what the store has had since the copy was last written,
    /// which wins. The crate's own commits repeat some of that, and so add nothing.
    #[boxed]
    async fn add_commits(
        &self,
        locked: &mut Locked<'_>,
        commits: &[Commit],
        changed: &Contents,
    ) -> Result<()> {
        let (connection, id, mut touched) = (&self.connection, &self.copy.id, BTreeSet::new());
        let mut steps = Vec::new();
        for commit in commits.iter().rev() {
            let notes = match connection.notes_of_commit(id, &commit.hash).await {
                Err(error) if error.is_refusal() => Vec::new(),
                notes => notes?,
            };
            touched.extend(notes.iter().map(|(path, _)| path.clone()));
            steps.extend(notes.into_iter().map(|(path, is_deleted)| (commit, path, is_deleted)));
        }
        // After a merge, the last change of a file need not be what the newest commit has.
        let merged = commits.first().filter(|_| commits.len() > 1);
        steps.extend(
            merged
                .into_iter()
                .flat_map(|newest| touched.iter().map(move |path| (newest, path.clone(), false))),
        );
        for (commit, path, is_deleted) in steps {
            let content = match is_deleted {
                true => None,
                false => {
                    match connection.read_committed_memory_file(id, &path, &commit.hash).await? {
                        Some(content) if !content.contains(NOT_SHOWN) => {
                            Some(dollars::unescape(&content))
                        }
                        _ => continue,
                    }
                }
            };
            let in_store = changed.get(&path);
            if in_store.is_some_and(|all| all.contains(&content))
                || locked.content(&path).await? == content
            {
                continue;
            }
            let mut version = Version::new(&path, content, Author::Letta);
            version.time = commit.time().unwrap_or(version.time);
            version.commit = Some((commit.hash.clone(), commit.message.clone()));
            version.is_superseded = in_store.is_some();
            locked.add(version).await?;
        }
        Ok(())
    }
}
