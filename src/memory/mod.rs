//! An agent's memory, and the tools that let the model use it.
//!
//! The store has every version, and is all that reading needs. A change is checked against Letta's
//! rules and stored under the agent's identity lease. Letta's copies follow the store.

mod change;
mod frontmatter;
#[cfg(fuzzing)]
pub(crate) mod fuzz;
mod path;
mod rules;
pub(crate) mod tools;

use std::{sync::Arc, time::Duration};

use self::path::{Layout, MemoryPath, SYSTEM_DIR, plain_text, refusal};
use crate::{
    copies::{AgentRef, Copies},
    store::{
        memory::Versions,
        state::{
            State,
            knowledge::{MemoryIndex, Version},
        },
    },
    types::{
        error::{Error, ErrorKind, Result},
        ids::sha256_hex,
        memory::{Author, MemoryChange, MemoryFile},
        time,
    },
    util::sync::Tasks,
};

/// How long a change waits for those ahead of it. A memory tool's deadline has to cover this.
const CHANGE_WAIT: Duration = Duration::from_secs(220);

/// An agent's memory: Markdown files with all their versions, shared by all its conversations.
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
/// - A path is relative and ends in `.md`. It has no `..` and no dot-files, goes at most two
///   directories deep, and can't differ from another only in letter case.
/// - The top-level files can have 65,536 characters in all.
/// - Letta demands `name` and `description` frontmatter, and a `MEMORY.md` in each directory. They
///   are added when missing. Other frontmatter, which Letta refuses, moves to the top of the text.
/// - Line ends are stored as `\n`, and an edit finds its text with either kind.
/// - Letta would expand `$$`, `$&` and `$` before a quote or a backtick, so in its copy such a
///   dollar sign is followed by the invisible U+2060. The gateway takes that out again.
/// - On a remote server, a file whose name isn't ASCII is in the prompt only if git's
///   `core.quotePath` is false there.
/// - In an agent that an older Letta created, only the `system/` directory is in the prompt. There,
///   top-level files are kept in `system/` and no indexes are added. A name can't have a space
///   there.
/// - A commit that somebody else makes in Letta's copy, as a dream does, is taken into the store. If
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
    shared: Arc<Shared>,
    author: Author,
}

#[derive(Debug)]
struct Shared {
    copies: Arc<Copies>,
    state: State,
    tasks: Tasks,
    agent: AgentRef,
}

impl Memory {
    pub(crate) fn new(copies: Arc<Copies>, state: State, tasks: Tasks, agent: AgentRef) -> Self {
        Self { shared: Arc::new(Shared { copies, state, tasks, agent }), author: Author::Host }
    }

    /// The Markdown files, by path.
    pub async fn list(&self) -> Result<Vec<MemoryFile>> {
        let (index, mut files) = (self.index().await?, Vec::new());
        let layout = Layout::of(&index);
        for path in index.files.keys().filter(|path| MemoryPath::new(path, layout).is_ok()) {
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
        let index = self.index().await?;
        let path = MemoryPath::locate(path, &index)?;
        self.versions().content(&index, path.as_str()).await?.ok_or_else(|| missing(&path))
    }

    /// Creates or replaces a file of up to 20,000 characters.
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
        let content = content.to_owned();
        self.change(locate(path), move |path, _| path.complete(&content).map(Some)).await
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
        let (old, new) = (plain_text(old), new.to_owned());
        self.change(locate(path), move |path, content| {
            let content = plain_text(content.ok_or_else(|| missing(path))?);
            match content.matches(&old).count() {
                1 if !old.is_empty() => path.complete(&content.replacen(&old, &new, 1)).map(Some),
                times => Err(refusal(format!(
                    "the text to replace occurs {times} times in {}; give text that occurs exactly once",
                    path.as_str()
                ))),
            }
        })
        .await
    }

    /// Deletes a file.
    ///
    /// # Errors
    ///
    /// - [`NotFound`](ErrorKind::NotFound), if there is no such file.
    /// - [`MemoryRefused`](ErrorKind::MemoryRefused), for the top-level `MEMORY.md`, or that of a
    ///   directory with other files.
    pub async fn delete(&self, path: &str) -> Result<()> {
        self.change(locate(path), |path, content| match content {
            Some(_) => Ok(None),
            None => Err(missing(path)),
        })
        .await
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
        let locate = move |index: &MemoryIndex| MemoryPath::new(&path, Layout::of(index));
        self.change(locate, |path, _| content.map(|content| path.complete(&content)).transpose())
            .await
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

    fn versions(&self) -> Versions<'_> {
        Versions { state: &self.shared.state, agent: &self.shared.agent.address }
    }
}

fn locate(path: &str) -> impl FnOnce(&MemoryIndex) -> Result<MemoryPath> + Send + use<> {
    let path = path.to_owned();
    move |index| MemoryPath::locate(&path, index)
}

fn describe(
    number: u64,
    Version { path, content, time, author, commit, is_superseded }: Version,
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

fn missing(path: &MemoryPath) -> Error {
    Error::new(
        ErrorKind::NotFound,
        format!("there is no memory file {}; list them to see what there is", path.as_str()),
    )
}
