//! An agent's memory, over Letta's memory commands, and the tools that let the model use it.
//!
//! A change is made under the agent's identity lease, and is marked in the agent's record while it
//! is under way, so the next holder can settle one that was cut short. Each change raises the
//! record's `prompt_version`, which makes conversations recompile their prompts.

mod change;
mod frontmatter;
#[cfg(fuzzing)]
pub(crate) mod fuzz;
mod path;
pub(crate) mod tools;

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, SystemTime},
};

use serde::{Deserialize, Serialize};

use self::path::{INDEX, Layout, MemoryPath, SYSTEM_DIR, plain_text, refusal};
use crate::{
    letta::{Link, protocol::dollars},
    store::state::{State, records::AgentRecord},
    types::{
        error::{Error, ErrorKind, Result},
        ids::{AgentAddress, LettaAgentId},
    },
    util::{sync::Tasks, threads::blocking},
};

/// How long a change waits for those ahead of it. A memory tool's deadline has to cover this.
const CHANGE_WAIT: Duration = Duration::from_secs(220);

/// An agent's memory: Markdown files in a git repository, shared by all its conversations.
///
/// Files at the top level are in the prompt of every later turn; those in directories are read on
/// demand. Each change is committed, and changes are made one at a time across all replicas.
///
/// A path is relative and ends in `.md`. On a started server, links are refused; a remote one
/// can't be checked for them.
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
/// - A path has no `..` and no dot-files.
/// - Letta demands `name` and `description` frontmatter, and a `MEMORY.md` in each directory. They
///   are added when missing. Other frontmatter, which Letta refuses, moves to the top of the text.
/// - Line ends are stored as `\n`, and an edit finds its text with either kind.
/// - Letta would expand `$$`, `$&` and `$` before a quote or a backtick, so on disk such a dollar
///   sign is followed by the invisible U+2060. Reading takes it out, and so does the gateway.
/// - On a remote server, a file whose name isn't ASCII is in the prompt only if git's
///   `core.quotePath` is false there.
/// - In an agent that an older Letta created, only the `system/` directory is in the prompt. There,
///   top-level files are kept in `system/` and no indexes are added. Letta 0.34.12 refuses a name
///   with a space there.
/// - On a private server, a change is flushed to the disk before it returns. A refused one says
///   what to mend, and leaves nothing behind.
/// - A change that a crash cut short is settled at the agent's next open or change: a new file is
///   committed, and any other goes back to its last commit. So it is safe to make again.
///
/// # Errors
///
/// Its methods share the [errors of a runtime](crate::Runtime#errors), and:
///
/// - [`MemoryRefused`](ErrorKind::MemoryRefused), for a path that breaks these rules, or a change
///   that Letta refuses.
/// - [`Busy`](ErrorKind::Busy), if a change has waited 220 s for the agent's
///   [lease](crate::Agent::identity_lease).
/// - [`AgentMissing`](ErrorKind::AgentMissing), if a change finds that the agent was deleted.
#[derive(Clone, Debug)]
pub struct Memory(Arc<Inner>);

#[derive(Debug)]
struct Inner {
    link: Arc<Link>,
    state: State,
    tasks: Tasks,
    address: AgentAddress,
    agent: LettaAgentId,
    /// Only this is remembered, since the index can also be missing while a repository is set up.
    is_indexed: AtomicBool,
}

/// A file in an agent's [`Memory`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct MemoryFile {
    /// Its path within the memory.
    pub path: String,
    /// The description in its frontmatter.
    pub description: Option<String>,
    /// Its length without the frontmatter, in characters.
    pub chars: u64,
}

/// A commit in an agent's [`Memory`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct MemoryChange {
    /// The commit's hash.
    pub commit: String,
    /// What was changed.
    pub message: String,
    /// When.
    #[serde(default, with = "crate::types::time::option")]
    pub time: Option<SystemTime>,
}

impl Memory {
    pub(crate) fn new(link: Arc<Link>, state: State, tasks: Tasks, record: &AgentRecord) -> Self {
        let (address, agent) = (record.address.clone(), record.letta_id.clone());
        Self(Arc::new(Inner {
            link,
            state,
            tasks,
            address,
            agent,
            is_indexed: AtomicBool::new(false),
        }))
    }

    /// The Markdown files, by path.
    pub async fn list(&self) -> Result<Vec<MemoryFile>> {
        let entries = self.0.link.connection().await?.list_memory(&self.0.agent).await?;
        let (layout, mut files) = (self.layout().await?, Vec::new());
        for entry in entries {
            if self.checked(&entry.path, layout).await.is_ok() {
                files.push(MemoryFile {
                    path: entry.path,
                    description: entry.description.as_deref().map(dollars::unescape),
                    chars: entry.chars.unwrap_or(0),
                });
            }
        }
        if layout == Layout::System {
            let taken: Vec<_> = files.iter().map(|file| file.path.clone()).collect();
            for file in &mut files {
                let name = file.path.strip_prefix(SYSTEM_DIR).map(str::to_owned);
                if let Some(name) = name.filter(|name| !name.contains('/') && !taken.contains(name))
                {
                    file.path = name;
                }
            }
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
        let path = self.locate(path).await?;
        self.fetch(&path).await?.as_deref().map(dollars::unescape).ok_or_else(|| missing(&path))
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
        let path = self.locate(path).await?;
        let content = path.complete(content)?;
        self.change(path, |_, _| Ok(Some(content))).await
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
        self.change(self.locate(path).await?, move |path, content| {
            let content = plain_text(&dollars::unescape(content.ok_or_else(|| missing(path))?));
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
    /// - [`MemoryRefused`](ErrorKind::MemoryRefused), for the top-level `MEMORY.md`, which must
    ///   exist.
    pub async fn delete(&self, path: &str) -> Result<()> {
        self.change(self.locate(path).await?, |path, content| match content {
            Some(_) if path.as_str() == INDEX => {
                Err(refusal(format!("{INDEX} must exist; write to it instead")))
            }
            Some(_) => Ok(None),
            None => Err(missing(path)),
        })
        .await
    }

    /// The latest changes, newest first.
    pub async fn changes(&self, limit: usize) -> Result<Vec<MemoryChange>> {
        let commits = self.0.link.connection().await?.memory_history(&self.0.agent, limit).await?;
        let changes = commits.into_iter().map(|commit| MemoryChange {
            time: commit.time(),
            commit: commit.hash,
            message: commit.message,
        });
        Ok(changes.collect())
    }

    /// Where the file at `path` is kept. A top-level one goes where it will be in the prompt.
    async fn locate(&self, path: &str) -> Result<MemoryPath> {
        let as_given = self.checked(path, Layout::Indexed).await?;
        if self.layout().await? == Layout::Indexed {
            return Ok(as_given);
        }
        let moves = !path.contains('/') && self.fetch(&as_given).await?.is_none();
        self.checked(&format!("{}{path}", if moves { SYSTEM_DIR } else { "" }), Layout::System)
            .await
    }

    async fn layout(&self) -> Result<Layout> {
        if !self.0.is_indexed.load(Ordering::Relaxed) {
            if self.fetch(&MemoryPath::new(INDEX, Layout::Indexed)?).await?.is_none() {
                return Ok(Layout::System);
            }
            self.0.is_indexed.store(true, Ordering::Relaxed);
        }
        Ok(Layout::Indexed)
    }

    async fn checked(&self, path: &str, layout: Layout) -> Result<MemoryPath> {
        let path = MemoryPath::new(path, layout)?;
        let Some(dir) = self.0.link.home().map(|home| home.memory_dir(&self.0.agent)) else {
            return Ok(path);
        };
        blocking(move || path.refuse_links(&dir).map(|()| path)).await
    }

    async fn fetch(&self, path: &MemoryPath) -> Result<Option<String>> {
        self.0.link.connection().await?.read_memory_file(&self.0.agent, path.as_str()).await
    }
}

fn missing(path: &MemoryPath) -> Error {
    Error::new(
        ErrorKind::NotFound,
        format!("there is no memory file {}; list them to see what there is", path.as_str()),
    )
}
