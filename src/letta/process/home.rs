//! The home that a started Letta runs in.

use std::{
    convert::Infallible,
    env,
    ffi::OsStr,
    fs::File,
    path::{Path, PathBuf},
    sync::{Arc, OnceLock},
    time::Duration,
};

use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::{
    process::Command,
    time::{Instant, sleep},
};

use super::{
    disk,
    files::{Files, git_hooks, git_locks},
    ledger,
};
use crate::{
    letta::{Server, protocol::note::BUILTIN_TOOLS},
    types::{
        error::{Error, ErrorKind, Result},
        ids::LettaAgentId,
    },
    util::{fs::PrivateDir, threads::blocking},
};

pub(crate) const QUIET: [(&str, &str); 3] =
    [("LETTA_CODE_TELEM", "0"), ("DO_NOT_TRACK", "1"), ("DISABLE_AUTOUPDATER", "1")];

pub(crate) const BACKEND_VARIABLE: &str = "LETTA_LOCAL_BACKEND_DIR";
const SETTINGS: &str = ".letta/settings.json";
/// The size from which glibc gives a block of memory back when it is freed.
const MMAP_THRESHOLD: &str = "MALLOC_MMAP_THRESHOLD_";

/// The variables by which a Letta session's children find their way back to it.
const SESSION_VARIABLES: [&str; 4] = ["AGENT_ID", "CONVERSATION_ID", "MEMORY_DIR", "USER_CWD"];

#[derive(Clone, Debug)]
pub(crate) struct Home {
    /// What Letta takes for `$HOME`.
    dir: PrivateDir,
    backend: PathBuf,
    /// The working directory of conversations that have none of their own.
    workspace: PathBuf,
    private: bool,
    files: Arc<OnceLock<Option<Files>>>,
}

impl Home {
    pub(crate) async fn open(state_dir: PrivateDir, server: &Server) -> Result<Self> {
        // The lock and the checks on memory have to be where Letta really is.
        let given = server.env.iter().rfind(|(name, _)| name == BACKEND_VARIABLE);
        let (given, users_own) =
            (given.map(|(_, dir)| PathBuf::from(dir.expose())), server.user_home);
        blocking(move || {
            let absolute = |dir: PathBuf| {
                std::path::absolute(&dir).map_err(|error| Error::file("use", &dir, error))
            };
            let workspace = state_dir.subdir("workspace")?.path().to_owned();
            if !users_own {
                let dir = state_dir.subdir("letta")?;
                let backend = absolute(given.unwrap_or(dir.subdir("backend")?.path().to_owned()))?;
                return Ok(Self { dir, backend, workspace, private: true, files: Arc::default() });
            }
            let user = directories::BaseDirs::new().ok_or_else(|| {
                Error::new(ErrorKind::InvalidConfig, "the user has no home directory; set HOME")
            })?;
            let dir = PrivateDir::open(user.home_dir())?;
            let backend = given.or_else(|| env::var_os(BACKEND_VARIABLE).map(PathBuf::from));
            let backend =
                absolute(backend.unwrap_or_else(|| dir.path().join(".letta/lc-local-backend")))?;
            Ok(Self { dir, backend, workspace, private: false, files: Arc::default() })
        })
        .await
    }

    /// A private home that goes with its directory.
    pub(super) async fn scratch() -> Result<(Self, TempDir)> {
        let (dir, scratch) = blocking(|| {
            let made = TempDir::with_prefix("letta-agent-");
            let scratch = made.map_err(|error| Error::file("use", &env::temp_dir(), error))?;
            Ok((PrivateDir::open(scratch.path())?, scratch))
        })
        .await?;
        Ok((Self::open(dir, &Server::local()).await?, scratch))
    }

    /// A home for `letta -p`. A private one has no say in prompts: the permission mode decides.
    #[cfg(feature = "headless")]
    pub(crate) async fn open_headless(state_dir: PrivateDir, server: &Server) -> Result<Self> {
        let home =
            Self::open(blocking(move || state_dir.subdir("headless")).await?, server).await?;
        if home.private {
            let dir = home.dir.clone();
            blocking(move || enforce_settings(&dir, &[])).await?;
        }
        Ok(home)
    }

    /// Where Letta keeps its settings and transcripts.
    #[cfg(feature = "headless")]
    pub(crate) fn letta_dir(&self) -> PathBuf {
        self.dir.path().join(".letta")
    }

    pub(crate) fn is_private(&self) -> bool {
        self.private
    }

    /// Whether its agents and keys are the crate's alone. A host can point even a private server at
    /// the user's.
    pub(crate) fn has_own_backend(&self) -> bool {
        let users = directories::BaseDirs::new().map(|user| user.home_dir().join(".letta"));
        let is_users = users.is_some_and(|users| self.backend.starts_with(users));
        self.private && (self.backend.starts_with(self.dir.path()) || !is_users)
    }

    /// Where Letta keeps its agents, conversations and keys. This blocks.
    pub(crate) fn backend(&self) -> Result<PrivateDir> {
        PrivateDir::open(&self.backend)
    }

    pub(super) fn backend_path(&self) -> &Path {
        &self.backend
    }

    pub(crate) fn workspace(&self) -> &Path {
        &self.workspace
    }

    /// Locks the home and readies it. The wait covers a dead host's server, which is on its way out.
    pub(crate) async fn claim(&self) -> Result<File> {
        let home = self.clone();
        let backend = blocking(move || home.backend()).await?;
        let lock = wait_for_lock(&backend, "letta-agent.lock", Duration::from_secs(10)).await?;
        blocking(move || git_locks::clear(&backend)).await?;
        self.check_disk().await?;
        self.with_files(Files::before_start).await?;
        if self.private {
            let dir = self.dir.clone();
            let every_tool = [&BUILTIN_TOOLS[..], &["*"]].concat();
            blocking(move || enforce_settings(&dir, &every_tool)).await?;
        }
        Ok(lock)
    }

    /// Letta's files, unless they are somebody else's. The first call blocks.
    fn files(&self) -> Result<Option<Files>> {
        if let Some(files) = self.files.get() {
            return Ok(files.clone());
        }
        let files = self.has_own_backend().then(|| self.backend()).transpose()?;
        Ok(self
            .files
            .get_or_init(|| files.map(|backend| Files::new(self.dir.clone(), backend)))
            .clone())
    }

    /// The same once the home has been [claimed](Self::claim).
    pub(crate) fn claimed_files(&self) -> Option<&Files> {
        self.files.get()?.as_ref()
    }

    async fn with_files(
        &self,
        work: impl FnOnce(&Files) -> Result<()> + Send + 'static,
    ) -> Result<()> {
        let home = self.clone();
        blocking(move || home.files()?.as_ref().map_or(Ok(()), work)).await
    }

    /// An error if there is no room left for Letta's files.
    pub(crate) async fn check_disk(&self) -> Result<()> {
        disk::check(self.backend.clone()).await
    }

    /// Resolves when there is no room left for Letta's files.
    pub(crate) async fn disk_filled(&self) -> Error {
        disk::filled(self.backend.clone()).await
    }

    /// Keeps the ledger of inputs short, if the home is private, for as long as this is polled.
    pub(crate) async fn keep_ledger_short(&self) -> Infallible {
        match self.private {
            true => ledger::keep_short(self.dir.clone()).await,
            false => std::future::pending().await,
        }
    }

    /// A command that runs Letta in this home.
    pub(crate) fn command(&self, executable: &Path, server: &Server) -> Command {
        let mut command = Command::new(executable);
        command.current_dir(&self.workspace);
        if server.clear_env {
            command.env_clear().envs(env::var_os("PATH").map(|path| ("PATH", path)));
        }
        // A host that runs in a git hook would have Letta commit its memory to that repository.
        for name in ["GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE"] {
            command.env_remove(name);
        }
        if self.private {
            let inherited = env::vars_os().filter_map(|(name, _)| name.into_string().ok());
            for name in inherited.filter(|name| is_foreign(name)) {
                command.env_remove(name);
            }
            // A `pip install --user` finds its packages through the real home.
            let user_base = env::var_os("HOME").map(|home| Path::new(&home).join(".local"));
            let user_base = env::var_os("PYTHONUSERBASE").map(PathBuf::from).or(user_base);
            command.envs(user_base.map(|base| ("PYTHONUSERBASE", base)));
            command.env("HOME", self.dir.path()).env("USERPROFILE", self.dir.path());
            command.env("LETTA_CODE_OFFLINE", "1").env("LETTA_SKIP_KEYCHAIN_CHECK", "1");
            // With a built-in, a model could leave code or a schedule in the home, to run unasked.
            command.env("LETTA_DISABLE_MODS", "1").env("LETTA_DISABLE_CRON_SCHEDULER", "1");
        }
        // Node forks for each git, which copies the page tables of its heap. Left to itself, glibc keeps
        // 45 MB there that Letta needed only to load, and each git costs twice as much.
        if server.variable(MMAP_THRESHOLD).is_none() {
            command.env(MMAP_THRESHOLD, (1 << 20).to_string());
        }
        // Letta describes the repository around its directory to the model.
        command.envs(self.workspace.parent().map(|dir| ("GIT_CEILING_DIRECTORIES", dir)));
        command.envs(QUIET).envs(server.env.iter().map(|(name, value)| (name, value.expose())));
        command.env(BACKEND_VARIABLE, &self.backend);
        // Its options could take a search to files that the check of the call never saw.
        command.env_remove("RIPGREP_CONFIG_PATH");
        let hooks = self.private.then(|| self.backend.join(git_hooks::CONFIG));
        add_git_settings(&mut command, server, hooks.as_deref());
        command
    }

    /// Removes what `agent_delete` leaves behind.
    ///
    /// Letta goes on writing there for a moment after a turn has ended, so this removes it again
    /// until it stays away.
    pub(crate) async fn purge(&self, agent: &LettaAgentId) -> Result<()> {
        const SETTLE: Duration = Duration::from_millis(300);
        const ATTEMPTS: u32 = 30;
        let mut last = Ok(true);
        for attempt in 0..ATTEMPTS {
            let (home, agent) = (self.clone(), agent.clone());
            last = blocking(move || home.remove_files_of(&agent)).await;
            if attempt > 0 && last == Ok(false) {
                break;
            }
            sleep(SETTLE).await;
        }
        let agent = agent.clone();
        last.and(self.with_files(move |files| files.remove_agent(&agent)).await)
    }

    /// Says whether there were any.
    fn remove_files_of(&self, agent: &LettaAgentId) -> Result<bool> {
        let backend = self.backend()?;
        let mut found = false;
        for (dir, parent) in [(&backend, "memfs"), (&self.dir, ".letta/transcripts")] {
            let name = format!("{parent}/{agent}");
            found |= dir.path().join(&name).exists();
            dir.remove_tree(&name)?;
        }
        Ok(found)
    }
}

/// Adds to the settings that git takes from its environment, after any that the host has there.
fn add_git_settings(command: &mut Command, server: &Server, hooks: Option<&Path>) {
    const COUNT: &str = "GIT_CONFIG_COUNT";
    const SETTINGS: [(&str, &str); 2] = [
        // Letta reads file names from git's output, where one that isn't ASCII would be quoted.
        ("core.quotePath", "false"),
        // Otherwise a power cut can leave a branch that points to empty objects.
        ("core.fsync", "all"),
    ];
    let mut count: usize = server.variable(COUNT).and_then(|count| count.parse().ok()).unwrap_or(0);
    let settings = SETTINGS.into_iter().map(|(key, value)| (key, OsStr::new(value)));
    for (key, value) in settings.chain(hooks.map(|config| (git_hooks::INCLUDE, config.as_os_str())))
    {
        command.env(format!("GIT_CONFIG_KEY_{count}"), key);
        command.env(format!("GIT_CONFIG_VALUE_{count}"), value);
        count = count.saturating_add(1);
    }
    command.env(COUNT, count.to_string());
}

/// Whether a variable would tie a private server to the user's Letta.
fn is_foreign(name: &str) -> bool {
    name.starts_with("LETTA_") || SESSION_VARIABLES.contains(&name)
}

/// Keeps a project's own settings from skipping a prompt or running a hook.
fn enforce_settings(home: &PrivateDir, always_ask: &[&str]) -> Result<()> {
    let stored = home.read(SETTINGS)?.and_then(|bytes| serde_json::from_slice(&bytes).ok());
    // Letta doesn't write this file atomically, and all that matters in it is set again on opening.
    let stored: serde_json::Map<String, Value> = stored.unwrap_or_default();
    let mut settings = stored.clone();
    settings.insert("permissions".into(), json!({"alwaysAsk": always_ask}));
    settings.insert("hooks".into(), json!({"disabled": true}));
    settings.entry("reflectionTrigger").or_insert("off".into());
    if settings == stored {
        return Ok(());
    }
    home.write(SETTINGS, Value::Object(settings).to_string().as_bytes())
}

pub(super) async fn wait_for_lock(
    dir: &PrivateDir,
    name: &'static str,
    limit: Duration,
) -> Result<File> {
    let give_up = Instant::now() + limit;
    loop {
        let dir = dir.clone();
        match blocking(move || dir.try_lock(name, &format!("process {}", std::process::id()))).await
        {
            Err(error) if error.kind() == ErrorKind::Busy && Instant::now() < give_up => {
                sleep(Duration::from_millis(50)).await;
            }
            result => return result,
        }
    }
}
