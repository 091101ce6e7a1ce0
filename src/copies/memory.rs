//! Makes a copy's memory equal to the store's newest version.

use std::{collections::BTreeSet, time::Duration};

use tokio::time::sleep;

use super::restoring::Restoration;
use crate::{
    letta::{
        Link,
        connection::Connection,
        process::files::Repository,
        protocol::{dollars, memory::INDEX},
    },
    store::{
        memory::shown::{self, NOT_SHOWN},
        state::knowledge::{Fit, MemoryIndex},
    },
    types::{
        error::{Error, ErrorKind, Result},
        ids::LettaAgentId,
    },
    util::boxed,
};

/// After each turn Letta runs a git of its own, which holds the lock for a moment. These are the pauses
/// before each try of a change, in milliseconds.
const PAUSES: [u64; 5] = [0, 100, 300, 600, 1000];

/// A path with its content as Letta is to have it, or with none if the file is to go.
type Changes = Vec<(String, Option<String>)>;

/// The newest commit in a copy's memory.
#[boxed]
pub(super) async fn head(
    link: &Link,
    connection: &Connection,
    id: &LettaAgentId,
) -> Result<Option<String>> {
    match link.files() {
        Some(files) => files.repository(id).head().await,
        None => Ok(connection.memory_history(id, 1).await?.pop().map(|commit| commit.hash)),
    }
}

impl Restoration<'_> {
    pub(super) async fn head(&self) -> Result<Option<String>> {
        head(&self.link, &self.connection, &self.copy.id).await
    }

    pub(super) fn repository(&self) -> Option<Repository> {
        self.link.files().map(|files| files.repository(&self.copy.id))
    }

    /// `is_checked` if the copy's files were found sound on this connection.
    pub(super) async fn sync_memory(&mut self, is_checked: bool) -> Result<()> {
        if self.copy.commit.is_none() && !self.versions().has_later_than(0).await? {
            // An adopted agent's memory has been turned on.
            let lease = self.identity_lease().await?;
            if !self.versions().has_later_than(0).await? {
                self.take_in_memory().await?;
            }
            lease.release().await;
        }
        let can_go_on = self.copy.commit.is_some()
            && self.copy.erasure == self.agent.erasure
            && (is_checked || self.stems_from_store().await?)
            && self.take_in_commits().await?
            && (is_checked || self.is_sound().await?);
        let index = self.versions().index().await?;
        let (window, library) =
            (self.copy.fit.window, self.copies.library(&self.agent.address).await?.chars);
        let (chars, cut) = index.fit(shown::limit(window).saturating_sub(library));
        let mut paths: BTreeSet<_> =
            cut.symmetric_difference(&self.copy.fit.cut).cloned().collect();
        self.copy.fit = Fit { window, library, chars, cut };
        if !can_go_on {
            self.rewrite(&index).await?;
        } else if index.version > self.copy.version || !paths.is_empty() {
            for number in self.copy.version + 1..=index.version {
                paths.insert(self.versions().get(number).await?.path);
            }
            self.write(&index, paths).await?;
        } else {
            return Ok(());
        }
        self.note_version(index.version).await
    }

    pub(super) async fn note_version(&mut self, version: u64) -> Result<()> {
        self.copy.version = version;
        self.copy.version_time = self.versions().find(version).await?.map(|it| it.time);
        Ok(())
    }

    /// The store may have been put back to an earlier backup.
    async fn stems_from_store(&self) -> Result<bool> {
        let version = self.versions().find(self.copy.version).await?;
        Ok(version.map(|version| version.time) == self.copy.version_time)
    }

    async fn is_sound(&self) -> Result<bool> {
        match self.repository() {
            Some(repository) => repository.is_sound().await,
            None => Ok(true),
        }
    }

    async fn changes(
        &self,
        index: &MemoryIndex,
        paths: impl IntoIterator<Item = String>,
    ) -> Result<Changes> {
        let mut changes = Vec::new();
        for path in paths {
            let content = self.versions().content(index, &path).await?;
            let content = content
                .map(|it| if self.copy.fit.cut.contains(&path) { stand_in(&it) } else { it });
            changes.push((path, content.as_deref().map(dollars::escape)));
        }
        Ok(changes)
    }

    /// Leaves nothing of what the copy had, as far as its server allows.
    #[boxed]
    async fn rewrite(&mut self, index: &MemoryIndex) -> Result<()> {
        // What a crash leaves of this must not pass for somebody's commits.
        self.copy.commit = None;
        self.save().await?;
        let mut paths: BTreeSet<_> = index.files.keys().cloned().collect();
        match self.repository() {
            Some(repository) => repository.replace(&self.changes(index, paths).await?).await?,
            None => {
                paths.extend(self.connection.list_memory(&self.copy.id).await?);
                self.send(self.changes(index, paths).await?).await?;
            }
        }
        self.copy.commit = self.head().await?;
        Ok(())
    }

    async fn write(&mut self, index: &MemoryIndex, paths: BTreeSet<String>) -> Result<()> {
        let changes = self.changes(index, paths).await?;
        let (made, latest) = match self.repository() {
            Some(repository) if commit(&repository, &changes).await => {
                (1, repository.latest_commits(2).await?)
            }
            Some(_) => return self.rewrite(index).await,
            None => {
                let made = self.send(changes).await?;
                let latest = self.connection.memory_history(&self.copy.id, made + 1).await?;
                (made, latest.into_iter().map(|commit| commit.hash).collect())
            }
        };
        // Otherwise somebody else has committed meanwhile, which the next look takes in.
        if latest.get(made) == self.copy.commit.as_ref() {
            self.copy.commit = latest.into_iter().next();
        }
        Ok(())
    }

    /// Has a remote server make the changes, and returns how many commits that took.
    async fn send(&self, mut changes: Changes) -> Result<usize> {
        // A file needs the index of each directory above it.
        changes.sort_by_key(|(path, content)| {
            let rank = 2 * path.matches('/').count() as isize + isize::from(!path.ends_with(INDEX));
            if content.is_some() { rank } else { -1 - rank }
        });
        let (mut made, mut refusal) = (0, None);
        for pause in PAUSES {
            if pause > 0 {
                sleep(Duration::from_millis(pause)).await;
            }
            for change in std::mem::take(&mut changes) {
                match self.send_one(&change.0, change.1.as_deref()).await {
                    Ok(is_committed) => made += usize::from(is_committed),
                    Err(error) if error.kind() == ErrorKind::Server => {
                        refusal = Some(format!("{}: {error}", change.0));
                        changes.push(change);
                    }
                    Err(error) => return Err(error),
                }
            }
            if changes.is_empty() {
                return Ok(made);
            }
        }
        let why = refusal.unwrap_or_default();
        let message = format!(
            "Letta refuses a memory file ({why}); change or delete it, or mend the repository"
        );
        Err(Error::new(ErrorKind::MemoryRefused, message))
    }

    async fn send_one(&self, path: &str, content: Option<&str>) -> Result<bool> {
        let (connection, id) = (&self.connection, &self.copy.id);
        self.check_lease()?;
        let stored = connection.store_memory_file(id, path, content).await;
        if stored.as_ref().is_err_and(Error::is_refusal) {
            // Letta leaves a file that it refused on disk, where it would fail later commits.
            let old = connection.read_committed_memory_file(id, path, "HEAD").await?;
            let _ = connection.store_memory_file(id, path, old.as_deref()).await;
        }
        stored
    }
}

async fn commit(repository: &Repository, changes: &Changes) -> bool {
    for pause in PAUSES {
        if pause > 0 {
            sleep(Duration::from_millis(pause)).await;
        }
        match repository.commit(changes).await {
            Ok(false) => {}
            // A link in the way is an error, which a new repository mends too.
            committed => return committed.is_ok(),
        }
    }
    false
}

/// What a copy has for a file that doesn't fit into the prompt: its frontmatter, and a notice.
fn stand_in(content: &str) -> String {
    let frontmatter = content.strip_prefix("---\n").and_then(|rest| rest.split_once("\n---\n"));
    frontmatter.map_or_else(
        || format!("{NOT_SHOWN}\n"),
        |(it, _)| format!("---\n{it}\n---\n{NOT_SHOWN}\n"),
    )
}
