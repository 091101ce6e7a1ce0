//! Makes an agent's memory durable, and mends its git repository.
//!
//! Checking a repository takes git itself, which is too slow for all agents before a start. So it is
//! done when an agent is first opened, before Letta has any reason to touch its memory.

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
    process::Stdio,
    time::{Duration, SystemTime},
};

use tokio::process::Command;

use super::{Repair, Shelf, modified, names_in};
use crate::{
    types::{
        error::{Error, ErrorKind, Result},
        ids::LettaAgentId,
    },
    util::{fs::sync, threads::blocking},
};

const GIT_LIMIT: Duration = Duration::from_secs(120);
/// How many of the latest commits are searched for the content of a file.
const SEARCHED_COMMITS: usize = 20;
/// Some filesystems keep a file's time only to the nearest two seconds.
const TIME_STEP: Duration = Duration::from_secs(2);

struct Repository<'a> {
    repair: &'a Repair,
    agent: &'a str,
    /// The folder of the files, relative to the backend's directory, as is `git_dir`.
    folder: String,
    git_dir: String,
}

fn folder_of(agent: &LettaAgentId) -> String {
    format!("memfs/{agent}/memory")
}

impl Repair {
    /// Flushes what has changed in the memory since that time, so that it survives a power cut.
    pub(crate) fn sync_memory(&self, agent: &LettaAgentId, since: SystemTime) -> Result<()> {
        let (root, since) = (self.backend.path(), since.checked_sub(TIME_STEP));
        let mut pending = vec![folder_of(agent)];
        while let Some(name) = pending.pop() {
            let path = root.join(&name);
            // Letta's own git may have removed a lock file since it was listed.
            let Ok(found) = fs::symlink_metadata(&path) else { continue };
            let is_new = modified(&path) >= since;
            // Objects are never changed, so a folder of them that has gained none can be skipped.
            if found.is_dir() && (is_new || !name.contains(".git/objects/")) {
                pending.extend(names_in(&path).iter().map(|entry| format!("{name}/{entry}")));
            }
            if is_new && (found.is_dir() || found.is_file()) {
                sync(root, &name)?;
            }
        }
        Ok(())
    }

    /// Mends the memory if it needs that, and says whether it did.
    pub(crate) async fn heal_memory(&self, agent: &LettaAgentId) -> Result<bool> {
        let (folder, began) = (folder_of(agent), SystemTime::now());
        let git_dir = format!("{folder}/.git");
        let repository = Repository { repair: self, agent: agent.as_str(), folder, git_dir };
        let path = repository.path(&repository.folder);
        if !tokio::fs::try_exists(&path).await.unwrap_or(true) {
            let message = format!(
                "the agent's memory, {}, is missing; restore it from a backup, or create that \
                 folder to go on with an empty memory",
                path.display()
            );
            return Err(Error::new(ErrorKind::Corrupt, message));
        }
        if repository.is_sound().await? {
            if !repository.restore_cut_files().await? {
                return Ok(false);
            }
        } else {
            repository.rebuild().await?;
        }
        let agent = agent.clone();
        repository.with_files(move |repair, _| repair.sync_memory(&agent, began)).await?;
        Ok(true)
    }
}

impl Repository<'_> {
    async fn is_sound(&self) -> Result<bool> {
        let has_commit = self.git(&["rev-parse", "--verify", "HEAD^{tree}"]).await?.is_some();
        let has_index = match self.git(&["ls-files"]).await? {
            // Git reads a missing index as an empty one, which is right only for an empty memory.
            Some(files) if files.is_empty() => self.git(&["ls-tree", "HEAD"]).await? == Some(files),
            listed => listed.is_some(),
        };
        // The index holds nothing that the last commit doesn't, so that alone costs no history.
        if has_commit && !has_index {
            let index = format!("{}/index", self.git_dir);
            self.with_files(move |repair, shelf| repair.quarantine(&repair.backend, &index, shelf))
                .await?;
            self.git(&["read-tree", "HEAD"]).await?;
        }
        Ok(has_commit && self.git(&["fsck", "--no-dangling", "--no-reflogs"]).await?.is_some())
    }

    /// Restores each committed file that is missing or is only the beginning of itself, and says
    /// whether there was one. Any other difference is somebody's edit, and stays.
    async fn restore_cut_files(&self) -> Result<bool> {
        let listed = self.require(&["ls-tree", "-r", "-l", "-z", "HEAD"]).await?;
        let mut restored = false;
        for entry in String::from_utf8_lossy(&listed).split('\0') {
            let Some((about, name)) = entry.split_once('\t') else { continue };
            let ["100644", _, object, size] = about.split_whitespace().collect::<Vec<_>>()[..]
            else {
                continue;
            };
            let file = format!("{}/{name}", self.folder);
            let found = tokio::fs::symlink_metadata(self.path(&file)).await;
            let size = size.parse().unwrap_or(0);
            if found.is_ok_and(|found| !found.is_file() || found.len() >= size) {
                continue;
            }
            restored |=
                self.restore(file, self.require(&["cat-file", "blob", object]).await?).await?;
        }
        Ok(restored)
    }

    async fn restore(&self, file: String, content: Vec<u8>) -> Result<bool> {
        self.with_files(move |repair, shelf| {
            if !content.starts_with(&repair.backend.read(&file)?.unwrap_or_default()) {
                return Ok(false);
            }
            repair.keep_damaged(&repair.backend, &file, shelf)?;
            repair.backend.write(&file, &content).map(|()| true)
        })
        .await
    }

    /// Commits the files as they are to a new repository, which takes the place of the old one only
    /// when it is whole. The old one goes into the quarantine, and with it the list of changes.
    async fn rebuild(&self) -> Result<()> {
        tracing::warn!(agent = self.agent, "rebuilding a damaged memory repository from its files");
        let draft = format!("memfs/{}/rebuilt.git", self.agent);
        let new = Repository { git_dir: draft.clone(), folder: self.folder.clone(), ..*self };
        self.with_files(move |repair, _| repair.backend.remove_tree(&draft)).await?;
        new.require(&["init", "--quiet"]).await?;
        new.require(&["symbolic-ref", "HEAD", "refs/heads/main"]).await?;
        // Git notes where the files are if that isn't beside it, and the state directory may move.
        new.git(&["config", "--unset", "core.worktree"]).await?;

        let lost = self.salvage_files(&new).await?;
        if !lost.is_empty() {
            tracing::error!(agent = self.agent, ?lost, "the content of memory files is lost");
        }
        let files = lost.clone();
        self.with_files(move |repair, shelf| {
            files.iter().try_for_each(|file| repair.quarantine(&repair.backend, file, shelf))
        })
        .await?;
        new.require(&["add", "--all"]).await?;
        new.require(&["commit", "--allow-empty", "-m", "Restore the memory after damage"]).await?;

        let (old, new) = (self.git_dir.clone(), new.git_dir);
        self.with_files(move |repair, shelf| {
            if repair.backend.path().join(&old).exists() {
                repair.backend.rename(&old, &shelf.place_for("memory.git"))?;
            }
            repair.backend.rename(&new, &old)
        })
        .await?;
        if lost.is_empty() {
            return Ok(());
        }
        let files: Vec<_> = lost.iter().map(|file| self.path(file)).collect();
        let message = format!(
            "the content of the memory files {files:?} was lost, and the rest of the memory is \
             mended; open the agent again, and write them anew"
        );
        Err(Error::new(ErrorKind::Corrupt, message))
    }

    /// Restores the files that are cut short or missing from what this repository's objects still
    /// hold, and returns those of which nothing is left. It reads the objects through `sound`, since
    /// git refuses to work in a repository that is damaged enough.
    async fn salvage_files(&self, sound: &Self) -> Result<Vec<String>> {
        let log = tokio::fs::read(self.path(&self.git_dir).join("logs/HEAD")).await;
        let log = String::from_utf8_lossy(&log.unwrap_or_default()).into_owned();
        let commits = log.lines().rev().filter_map(|line| line.split(' ').nth(1));
        let commits = commits.filter(|commit| commit.chars().all(|c| c.is_ascii_hexdigit()));
        let commits: Vec<_> = commits.take(SEARCHED_COMMITS).collect();
        let read = |arguments: &[&str]| {
            let mut git = sound.command(arguments);
            git.env("GIT_OBJECT_DIRECTORY", self.path(&self.git_dir).join("objects"));
            self.run(git)
        };

        let mut listed = sound.require(&["ls-files", "--others", "-z"]).await?;
        // Only the last commit is asked for missing files. An older one has files since deleted.
        if let Some(last) = commits.first() {
            let files = read(&["ls-tree", "-r", "--name-only", "-z", last]).await?;
            listed.extend(files.unwrap_or_default());
        }
        let (listed, mut lost) = (String::from_utf8_lossy(&listed), Vec::new());
        let names: BTreeSet<_> = listed.split('\0').filter(|name| name.ends_with(".md")).collect();
        for name in names {
            let file = format!("{}/{name}", self.folder);
            let is_empty =
                !tokio::fs::metadata(self.path(&file)).await.is_ok_and(|found| found.len() > 0);
            // Older content is better than none, but must not extend a file that was shortened.
            let mut content = None;
            for commit in commits.iter().take(if is_empty { SEARCHED_COMMITS } else { 1 }) {
                content = read(&["cat-file", "blob", &format!("{commit}:{name}")]).await?;
                if content.is_some() {
                    break;
                }
            }
            match content {
                Some(content) => _ = self.restore(file, content).await?,
                // An index may well be empty, and must exist.
                None if is_empty && !name.ends_with("MEMORY.md") => lost.push(file),
                None => {}
            }
        }
        Ok(lost)
    }

    fn path(&self, name: &str) -> PathBuf {
        self.repair.backend.path().join(name)
    }

    async fn with_files<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Repair, Shelf) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (repair, agent) = (self.repair.clone(), self.agent.to_owned());
        blocking(move || work(&repair, Shelf::Agent(&agent))).await
    }

    /// Git in this repository and no other, with none of the user's settings.
    fn command(&self, arguments: &[&str]) -> Command {
        let (mut git, folder) = (Command::new("git"), self.path(&self.folder));
        git.env_clear().envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
        git.env("GIT_DIR", self.path(&self.git_dir)).env("GIT_WORK_TREE", &folder);
        git.env("GIT_CONFIG_NOSYSTEM", "1").current_dir(folder);
        git.args(["-c", "user.name=letta-agent", "-c", "user.email=letta-agent@localhost"]);
        git.args(["-c", "core.fsync=all"]).args(arguments).stdin(Stdio::null()).kill_on_drop(true);
        git
    }

    /// What git prints, or `None` if it reports a failure. A git that is killed has reported
    /// nothing about the repository, so that is an error.
    async fn run(&self, mut git: Command) -> Result<Option<Vec<u8>>> {
        match tokio::time::timeout(GIT_LIMIT, git.output()).await {
            Ok(Ok(output)) if output.status.code().is_some() => {
                Ok(output.status.success().then_some(output.stdout))
            }
            Ok(Err(error)) => Err(Error::file("run git in", &self.path(&self.folder), error)),
            _ => Err(unhealed(&self.path(&self.folder), "git was killed or took too long")),
        }
    }

    async fn git(&self, arguments: &[&str]) -> Result<Option<Vec<u8>>> {
        self.run(self.command(arguments)).await
    }

    async fn require(&self, arguments: &[&str]) -> Result<Vec<u8>> {
        let failed = || format!("`git {}` failed", arguments.join(" "));
        self.git(arguments).await?.ok_or_else(|| unhealed(&self.path(&self.folder), &failed()))
    }
}

fn unhealed(folder: &Path, why: &str) -> Error {
    let message = format!(
        "can't check or mend the agent's memory in {} ({why}); check the free space, or restore \
         that folder from a backup",
        folder.display()
    );
    Error::new(ErrorKind::Corrupt, message)
}
