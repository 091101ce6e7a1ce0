//! The files of an agent, of a conversation or of a definition's library.
//!
//! The store has every version, and is all that reading needs. A change of an agent's files is checked
//! against Letta's rules and stored under the agent's identity lease. Letta's copies follow the store.

mod change;
mod folder;
pub(crate) mod frontmatter;
#[cfg(fuzzing)]
pub(crate) mod fuzz;
mod path;
mod rules;

use std::{sync::Arc, time::Duration};

pub(crate) use self::change::{Change, File};
use self::path::{Layout, MemoryPath};
use crate::{
    copies::{AgentRef, Copies},
    letta::protocol::memory::SYSTEM_DIR,
    recall::Index,
    store::{
        memory::{Owner, Versions},
        state::{
            State,
            knowledge::{Dream, MemoryIndex, Version},
        },
    },
    types::{
        error::{Error, ErrorKind, Result},
        ids::{ConversationAddress, sha256_hex},
        memory::{Author, MemoryChange, MemoryFile, Reverted},
        time,
    },
    util::sync::Tasks,
};

/// How long a change waits for those ahead of it. A memory tool's deadline has to cover this.
pub(crate) const CHANGE_WAIT: Duration = Duration::from_secs(220);

/// Markdown files with all their versions: those of an [agent](crate::Agent::memory), of a
/// [conversation](crate::Conversation::memory) or of a definition's [library](crate::Runtime::knowledge).
///
/// Files at the top level are in the prompt of every later turn; those in directories are read on
/// demand. A change is in the store when it returns, and changes are made one at a time across all
/// replicas. None of this needs Letta or a model, once the store has
/// [taken the agent in](crate::Runtime::take_in_agents).
///
/// ```
/// # use letta_agent::Agent;
/// # async fn example(agent: Agent) -> letta_agent::Result<()> {
/// let memory = agent.memory();
/// memory.write("customer.md", "Prefers email.").await?;
/// for file in memory.list().await? {
///     println!("{}: {}", file.path, memory.read(&file.path).await?);
/// }
/// # Ok(()) }
/// ```
///
/// # Files
///
/// - A path is relative and ends in `.md`. It has no `..` and no dot-files, and can't differ from
///   another only in letter case.
/// - A file has up to 20,000 characters, or a million in a library.
/// - All the top-level files that a conversation is shown can take three fifths of the model's window,
///   at four characters to a token, and at most 65,536 characters. Where there are more, as after a
///   change of model, the model is told to read the rest on demand.
/// - Line ends are stored as `\n`, and an edit finds its text with either kind.
///
/// Letta has a copy of an agent's files, and so these hold for them too:
///
/// - A path goes at most two directories deep.
/// - Letta demands `name` and `description` frontmatter, and a `MEMORY.md` in each directory. They
///   are added when missing. Other frontmatter, which Letta refuses, moves to the top of the text.
/// - Letta would expand `$$`, `$&` and `$` before a quote or a backtick, so in its copy such a
///   dollar sign is followed by the invisible U+2060. The gateway takes that out again.
/// - On a remote server, a file whose name isn't ASCII is in the prompt only if git's
///   `core.quotePath` is false there.
/// - In an agent that an older Letta created, only the `system/` directory is in the prompt. There,
///   top-level files are kept in `system/` and no indexes are added. A name can't have a space
///   there.
/// - A commit that somebody else makes in Letta's copy is taken into the store. If
///   the store has changed that file too, the commit's text is kept as an old version.
///
/// # Errors
///
/// Its methods share the [errors of a runtime](crate::Runtime#errors), and:
///
/// - [`MemoryRefused`](ErrorKind::MemoryRefused), for a path or a change that breaks these rules.
/// - [`Busy`](ErrorKind::Busy), if a change has waited 220 s for the agent's
///   [lease](crate::Agent::identity_lease).
/// - [`AgentMissing`](ErrorKind::AgentMissing), if the agent was deleted.
#[derive(Clone, Debug)]
pub struct Memory {
    pub(crate) shared: Arc<Shared>,
    pub(crate) owner: Owner,
    /// The agent with the window that its definition sets. A library has none.
    agent: Option<(AgentRef, Option<usize>)>,
    pub(crate) author: Author,
    /// The digest of the model's call that makes the change.
    pub(crate) call: Option<String>,
    /// For a dream: the conversation that it reads, and its own record.
    pub(crate) dreamt: Option<(ConversationAddress, Dream)>,
}

#[derive(Debug)]
pub(crate) struct Shared {
    pub copies: Arc<Copies>,
    pub state: State,
    pub tasks: Tasks,
    pub index: Arc<Index>,
}

impl Memory {
    pub(crate) fn of_library(shared: Arc<Shared>, id: &str) -> Self {
        let owner = Owner::Library(id.to_owned());
        Self { shared, owner, agent: None, author: Author::Host, call: None, dreamt: None }
    }

    pub(crate) fn of_agent(shared: Arc<Shared>, agent: AgentRef, window: Option<usize>) -> Self {
        let library = Self::of_library(shared, &agent.address.id);
        Self { owner: Owner::Agent(agent.address.clone()), agent: Some((agent, window)), ..library }
    }

    /// The notes of one of this agent's conversations.
    pub(crate) fn of_conversation(&self, address: &ConversationAddress) -> Self {
        Self { owner: Owner::Conversation(address.clone()), ..self.clone() }
    }

    /// The Markdown files, by path.
    pub async fn list(&self) -> Result<Vec<MemoryFile>> {
        let (index, mut files) = (self.index().await?, Vec::new());
        let layout = Layout::of(&index);
        for (path, file) in
            index.files.iter().filter(|(path, _)| MemoryPath::new(path, layout).is_ok())
        {
            let content = self.versions().content(&index, path).await?.unwrap_or_default();
            let is_plain = |name: &&str| {
                layout == Layout::System && !name.contains('/') && !index.files.contains_key(*name)
            };
            files.push(MemoryFile {
                path: path.strip_prefix(SYSTEM_DIR).filter(is_plain).unwrap_or(path).to_owned(),
                description: frontmatter::values(&content, "description")
                    .first()
                    .map(ToString::to_string),
                chars: frontmatter::body(&content).chars().count() as u64,
                version: file.version,
            });
        }
        files.sort_by(|a, b| a.path.cmp(&b.path));
        Ok(files)
    }

    /// A file's content, with its frontmatter.
    ///
    /// # Errors
    ///
    /// [`NotFound`](ErrorKind::NotFound), if there is no such file.
    pub async fn read(&self, path: &str) -> Result<String> {
        let file = self.find(path).await?;
        file.content().map(str::to_owned).ok_or_else(|| missing(&file.path))
    }

    pub(crate) async fn find(&self, path: &str) -> Result<File> {
        let index = self.index().await?;
        File::read(&self.versions(), &index, &MemoryPath::locate(path, &index)?).await
    }

    /// Creates or replaces a file.
    ///
    /// The frontmatter and directory indexes that Letta demands are added if they are missing.
    ///
    /// ```
    /// # use letta_agent::Memory;
    /// # async fn example(memory: Memory) -> letta_agent::Result<()> {
    /// memory.write("policies/refunds.md", "Refunds over $100 need a manager.").await?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// [`MemoryRefused`](ErrorKind::MemoryRefused), if the file would be too long, counting its
    /// frontmatter.
    pub async fn write(&self, path: &str, content: &str) -> Result<()> {
        self.change(path, Change::Write(content.to_owned()), |_| Ok(true)).await.map(drop)
    }

    /// Like [`write`](Self::write), if the file still has this [version](MemoryFile::version), or with
    /// `None` if there is no such file. It says whether it wrote. An erasure gives each file that it
    /// changes a new version.
    ///
    /// ```
    /// # async fn example(memory: letta_agent::Memory, file: letta_agent::MemoryFile) -> letta_agent::Result<()> {
    /// let text = memory.read_version(file.version).await?.unwrap_or_default();
    /// if !memory.write_if(&file.path, &text.replace("Mr", "Dr"), Some(file.version)).await? {
    ///     println!("It has changed meanwhile");
    /// }
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// Those of `write`.
    pub async fn write_if(&self, path: &str, content: &str, version: Option<u64>) -> Result<bool> {
        let agrees =
            move |file: &File| Ok(file.version.as_ref().map(|(number, _)| *number) == version);
        Ok(self.change(path, Change::Write(content.to_owned()), agrees).await?.is_some())
    }

    /// Replaces `old`, which must occur exactly once in the file, by `new`.
    ///
    /// ```
    /// # use letta_agent::Memory;
    /// # async fn example(memory: Memory) -> letta_agent::Result<()> {
    /// memory.edit("customer.md", "Prefers email.", "Prefers a call.").await?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// - [`NotFound`](ErrorKind::NotFound), if there is no such file.
    /// - [`MemoryRefused`](ErrorKind::MemoryRefused), if `old` is empty or doesn't occur exactly
    ///   once, or the file would be too long.
    pub async fn edit(&self, path: &str, old: &str, new: &str) -> Result<()> {
        let change = Change::Edit { old: old.to_owned(), new: new.to_owned() };
        self.change(path, change, |_| Ok(true)).await.map(drop)
    }

    /// Deletes a file.
    ///
    /// # Errors
    ///
    /// - [`NotFound`](ErrorKind::NotFound), if there is no such file.
    /// - [`MemoryRefused`](ErrorKind::MemoryRefused), for the top-level `MEMORY.md`, or that of a
    ///   directory with other files.
    pub async fn delete(&self, path: &str) -> Result<()> {
        self.change(path, Change::Delete, |_| Ok(true)).await.map(drop)
    }

    /// The latest changes, newest first.
    pub async fn changes(&self, limit: usize) -> Result<Vec<MemoryChange>> {
        let (newest, mut changes) = (self.index().await?.version, Vec::new());
        for number in (1..=newest).rev().take(limit) {
            changes.push(describe(number, self.versions().get(number).await?));
        }
        Ok(changes)
    }

    /// The content that a [change](MemoryChange::version) gave its file, or `None` if it deleted that.
    ///
    /// ```
    /// # use letta_agent::Memory;
    /// # async fn example(memory: Memory) -> letta_agent::Result<()> {
    /// for change in memory.changes(10).await? {
    ///     println!("{:?} wrote {:?}", change.author, memory.read_version(change.version).await?);
    /// }
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// [`NotFound`](ErrorKind::NotFound), if there is no such version.
    pub async fn read_version(&self, version: u64) -> Result<Option<String>> {
        Ok(self.version(version).await?.content)
    }

    /// Puts one file back to what that version made it. This is a new change, so no version is lost.
    ///
    /// # Errors
    ///
    /// [`NotFound`](ErrorKind::NotFound), if there is no such version.
    pub async fn go_back_to(&self, version: u64) -> Result<()> {
        let Version { path, content, .. } = self.version(version).await?;
        let change = content.map_or(Change::Delete, Change::Write);
        let is_deletion = matches!(change, Change::Delete);
        self.change(&path, change, move |file| Ok(!is_deletion || file.version.is_some()))
            .await
            .map(drop)
    }

    /// Undoes the changes that `is_wanted` picks, such as those of one dream. A change stays if another
    /// has come after it in its file, or if one that stays has moved a line there. Each file
    /// that is put back gets a new version.
    ///
    /// ```
    /// # use letta_agent::{Author, Memory};
    /// # async fn example(memory: Memory, bad: String) -> letta_agent::Result<()> {
    /// let reverted = memory.revert(|change| matches!(&change.author, Author::Dream { dream, .. } if *dream == bad));
    /// println!("Still to look at: {:?}", reverted.await?.kept);
    /// # Ok(()) }
    /// ```
    pub async fn revert(
        &self,
        is_wanted: impl Fn(&MemoryChange) -> bool + Send + Sync,
    ) -> Result<Reverted> {
        let changes = self.changes(usize::MAX).await?;
        let wanted: std::collections::HashSet<_> =
            changes.iter().filter(|it| is_wanted(it)).map(|it| it.version).collect();
        let memory = self.clone();
        let work = async move {
            let (identity, mut locked) = memory.lock().await?;
            let reverted = locked.undo(None, |number, _| wanted.contains(&number)).await;
            memory.unlock(identity, locked).await;
            reverted
        };
        self.shared.tasks.finish(work).await
    }

    async fn version(&self, number: u64) -> Result<Version> {
        self.catch_up().await?;
        self.versions().find(number).await?.ok_or_else(|| {
            let message =
                format!("the memory has no version {number}; take one from `Memory::changes`");
            Error::new(ErrorKind::NotFound, message)
        })
    }

    async fn index(&self) -> Result<MemoryIndex> {
        self.catch_up().await?;
        self.versions().index().await
    }

    pub(crate) fn versions(&self) -> Versions<'_> {
        Versions::of(&self.shared.state, &self.owner)
    }
}

fn describe(
    number: u64,
    Version { path, content, time, author, commit, is_superseded, .. }: Version,
) -> MemoryChange {
    let (commit, mut message) = commit.unwrap_or_else(|| {
        let mut digest = sha256_hex(format!("{number} {}", time::format(time)));
        digest.truncate(40);
        (digest, format!("{} {path}", if content.is_some() { "Write" } else { "Delete" }))
    });
    if is_superseded {
        message += " (not applied, since the file had another change)";
    }
    MemoryChange { commit, message, time: Some(time), version: number, path, author }
}

pub(crate) fn missing(path: &str) -> Error {
    Error::new(
        ErrorKind::NotFound,
        format!("there is no memory file {path}; list them to see what there is"),
    )
}
