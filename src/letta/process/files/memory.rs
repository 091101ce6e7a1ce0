//! Writes an agent's memory into its git repository, with no help from Letta.

use std::{
    path::{Path, PathBuf},
    process::Stdio,
    time::Duration,
};

use tokio::process::Command;

use super::Files;
use crate::{
    letta::protocol::memory::is_note_path,
    types::{
        error::{Error, ErrorKind, Result},
        ids::LettaAgentId,
    },
    util::{boxed, fs::PrivateDir, threads::blocking},
};

const GIT_LIMIT: Duration = Duration::from_secs(120);
/// So many paths fit on a command line on any system.
const PATHS_AT_ONCE: usize = 100;
/// Beside the memory's folder, a repository whose history could not be read into the store.
pub(super) const DAMAGED: &str = "damaged.git";

/// A path with its content, or with none if the file is to go.
pub(crate) type Changes = Vec<(String, Option<String>)>;

#[derive(Clone, Debug)]
pub(crate) struct Repository {
    backend: PrivateDir,
    /// The agent's folder, relative to the backend's directory, as is `git_dir`.
    root: String,
    git_dir: String,
}

impl Files {
    pub(crate) fn repository(&self, agent: &LettaAgentId) -> Repository {
        let root = format!("memfs/{agent}");
        Repository { backend: self.backend.clone(), git_dir: format!("{root}/memory/.git"), root }
    }
}

impl Repository {
    /// The newest commit, unless there is none or it can't be found.
    pub(crate) async fn head(&self) -> Result<Option<String>> {
        let branch = format!("{}/refs/heads/main", self.git_dir);
        let read = self.with_files(move |backend| backend.read(&branch)).await?;
        match read.map(|bytes| String::from_utf8_lossy(&bytes).trim().to_owned()) {
            Some(commit) => Ok(Some(commit).filter(|it| it.len() >= 40)),
            // Git has packed the branch, or it has another name.
            None => Ok(self.latest_commits(1).await?.pop()),
        }
    }

    /// Newest first. There are none if the history can't be read.
    pub(crate) async fn latest_commits(&self, count: usize) -> Result<Vec<String>> {
        let listed = self.git(&["rev-list", &format!("--max-count={count}"), "HEAD"]).await?;
        Ok(String::from_utf8_lossy(&listed.unwrap_or_default()).lines().map(Into::into).collect())
    }

    /// Whether every object is whole, and the files are as they were committed.
    pub(crate) async fn is_sound(&self) -> Result<bool> {
        let status = ["--no-optional-locks", "status", "--porcelain", "--untracked-files=no"];
        Ok(self.git(&status).await?.is_some_and(|changed| changed.is_empty())
            && self.git(&["fsck", "--no-dangling", "--no-reflogs"]).await?.is_some())
    }

    /// The notes as they are on disk.
    pub(crate) async fn notes(&self) -> Result<Vec<(String, String)>> {
        let folder = self.folder();
        self.with_files(move |backend| {
            if !backend.path().join(&folder).exists() {
                let message = format!(
                    "the agent's memory, {}, is missing; restore it from a backup, or create that \
                     folder to go on with an empty memory",
                    backend.path().join(&folder).display()
                );
                return Err(Error::new(ErrorKind::Corrupt, message));
            }
            let mut notes = Vec::new();
            for file in backend.files_below(&folder)? {
                let path = file.get(folder.len() + 1..).unwrap_or_default();
                if is_note_path(path) && !backend.path().join(&file).is_symlink() {
                    let text = backend.read(&file)?.unwrap_or_default();
                    notes.push((path.to_owned(), String::from_utf8_lossy(&text).into_owned()));
                }
            }
            Ok(notes)
        })
        .await
    }

    /// Makes one commit, and says whether git took it. Letta's own git may hold the lock.
    pub(crate) async fn commit(&self, changes: &Changes) -> Result<bool> {
        let (folder, written) = (self.folder(), changes.clone());
        self.with_files(move |backend| {
            written.iter().try_for_each(|(path, content)| match content {
                Some(content) => backend.write(&format!("{folder}/{path}"), content.as_bytes()),
                None => backend.remove(&format!("{folder}/{path}")),
            })
        })
        .await?;
        for changes in changes.chunks(PATHS_AT_ONCE) {
            let paths = changes.iter().map(|(path, _)| path.as_str());
            let add = ["update-index", "--add", "--remove", "--"].into_iter().chain(paths);
            if self.git(&Vec::from_iter(add)).await?.is_none() {
                return Ok(false);
            }
        }
        let commit =
            ["commit", "--quiet", "--allow-empty", "-m", "Update the memory from the store"];
        Ok(self.git(&commit).await?.is_some())
    }

    /// Starts again with these notes and no history. The new repository takes the place of the old
    /// one only when it is whole.
    pub(crate) async fn replace(&self, notes: &Changes) -> Result<()> {
        let new = Self { git_dir: format!("{}/new.git", self.root), ..self.clone() };
        let (folder, draft) = (self.folder(), new.git_dir.clone());
        self.with_files(move |backend| {
            backend.remove_tree(&draft)?;
            backend.subdir(&folder)?;
            for file in backend.files_below(&folder)? {
                let path = backend.path().join(&file);
                if file.ends_with(".md") || path.is_symlink() {
                    std::fs::remove_file(&path)
                        .map_err(|error| Error::file("remove", &path, error))?;
                }
            }
            // Folders are named after what they hold.
            let memory = backend.subdir(&folder)?;
            let empty = memory.empty_dirs()?.into_iter().filter(|dir| !dir.starts_with('.'));
            empty.for_each(|dir| memory.remove_if_empty(&dir));
            Ok(())
        })
        .await?;
        let is_made = new.git(&["init", "--quiet", "--template="]).await?.is_some()
            && new.git(&["symbolic-ref", "HEAD", "refs/heads/main"]).await?.is_some();
        // Git notes where the files are if that isn't beside it, and the state directory may move.
        new.git(&["config", "--unset", "core.worktree"]).await?;
        if !is_made || !new.commit(notes).await? {
            return Err(failed(&self.path(&self.folder()), "git failed"));
        }
        let (live, old) = (self.git_dir.clone(), format!("{}/old.git", self.root));
        self.with_files(move |backend| {
            backend.remove_tree(&old)?;
            backend.rename(&live, &old)?;
            backend.rename(&new.git_dir, &live)?;
            backend.remove_tree(&old)
        })
        .await
    }

    /// Moves the repository out of the way, for a person to salvage.
    pub(crate) async fn set_aside(&self) -> Result<()> {
        let (live, aside) = (self.git_dir.clone(), format!("{}/{DAMAGED}", self.root));
        tracing::warn!(aside, "a damaged memory repository is set aside");
        self.with_files(move |backend| match backend.path().join(&aside).exists() {
            true => Ok(()),
            false => backend.rename(&live, &aside).map(drop),
        })
        .await
    }

    fn folder(&self) -> String {
        format!("{}/memory", self.root)
    }

    fn path(&self, name: &str) -> PathBuf {
        self.backend.path().join(name)
    }

    async fn with_files<T: Send + 'static>(
        &self,
        work: impl FnOnce(&PrivateDir) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let backend = self.backend.clone();
        blocking(move || work(&backend)).await
    }

    /// Runs git in this repository and no other, with no hooks and none of the user's settings.
    ///
    /// It gives what git prints, or `None` if git reports a failure. A git that is killed has reported
    /// nothing about the repository, so that is an error.
    #[boxed]
    async fn git(&self, arguments: &[&str]) -> Result<Option<Vec<u8>>> {
        const SETTINGS: [&str; 6] = [
            "user.name=letta-agent",
            "user.email=letta-agent@localhost",
            "core.hooksPath=/dev/null",
            "core.fsmonitor=false",
            "commit.gpgsign=false",
            "gc.autoDetach=false",
        ];
        let (mut git, folder) = (Command::new("git"), self.path(&self.folder()));
        if !tokio::fs::try_exists(&folder).await.unwrap_or(true) {
            return Ok(None);
        }
        git.env_clear().envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
        git.env("GIT_DIR", self.path(&self.git_dir)).env("GIT_WORK_TREE", &folder);
        git.env("GIT_CONFIG_NOSYSTEM", "1").current_dir(&folder);
        git.args(SETTINGS.iter().flat_map(|setting| ["-c", setting]));
        git.args(arguments).stdin(Stdio::null()).kill_on_drop(true);
        match tokio::time::timeout(GIT_LIMIT, git.output()).await {
            Ok(Ok(output)) if output.status.code().is_some() => {
                Ok(output.status.success().then_some(output.stdout))
            }
            Ok(Err(error)) => Err(Error::file("run git in", &folder, error)),
            _ => Err(failed(&folder, "git was killed or took too long")),
        }
    }
}

fn failed(folder: &Path, why: &str) -> Error {
    let message = format!(
        "can't write the agent's memory to {} ({why}); check the free space and the permissions",
        folder.display()
    );
    Error::new(ErrorKind::Store, message)
}
