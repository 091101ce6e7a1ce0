//! Finding the `letta` executable, and installing the pinned one.

use std::{
    env,
    ffi::OsStr,
    fs::File,
    path::{Path, PathBuf},
    process::Stdio,
    time::Duration,
};

use tokio::{process::Command, time::timeout};

use super::{
    child::{Guarded, OutputTail},
    home::{Home, wait_for_lock},
    versions,
};
use crate::{
    letta::{
        Server,
        protocol::{LETTA_VERSION, version::Version},
        server::Progress,
    },
    types::error::{Error, ErrorKind, Result},
    util::{boxed, fs::PrivateDir, threads::blocking},
};

pub(crate) const CLI_VARIABLE: &str = "LETTA_AGENT_CLI";
const INSTALL_LIMIT: Duration = Duration::from_secs(15 * 60);
const BIN: &str = if cfg!(windows) { "Scripts" } else { "bin" };

/// The executable that the host has named, which may be of any version.
pub(super) fn named(server: &Server) -> Option<PathBuf> {
    server.executable.clone().or_else(|| env::var_os(CLI_VARIABLE).map(PathBuf::from))
}

/// The executable that `server` should run in `home`.
#[boxed]
pub(crate) async fn locate(server: &Server, home: &Home) -> Result<PathBuf> {
    if let Some(named) = named(server) {
        let message = format!(
            "there is no Letta executable at {named:?}; correct `Server::executable` or \
             {CLI_VARIABLE}"
        );
        let found = blocking(move || Ok(resolve(&named))).await?;
        return found.ok_or_else(|| Error::new(ErrorKind::LettaNotFound, message));
    }
    let mut untested = None;
    if let Some(found) = blocking(|| Ok(on_path("letta"))).await? {
        let version = versions::ask(&found, server).await?;
        if version.as_ref().is_some_and(Version::is_tested) {
            return Ok(found);
        }
        let is =
            version.as_ref().map_or("doesn't tell its version".into(), |it| format!("is {it}"));
        let why = format!("{} on PATH {is}, and not {}", found.display(), Version::tested());
        let way_out = match version.map(|version| version.is_supported()) {
            Some(true) | None if server.user_home => Some(format!(
                "An older Letta could damage what it has written to the user's home; set \
                 {CLI_VARIABLE}=letta to run it untested, or use a private server"
            )),
            Some(true) if versions::is_unrecorded(home).await? => Some(format!(
                "An earlier release may have run it on {}, which an older Letta could then damage; \
                 set {CLI_VARIABLE}=letta to go on with it untested. If it never ran there, start \
                 once with it off PATH, or with {CLI_VARIABLE} set to a tested version",
                home.backend_path().display()
            )),
            _ => None,
        };
        if let Some(way_out) = way_out {
            return Err(Error::new(ErrorKind::UnsupportedVersion, format!("{why}. {way_out}")));
        }
        tracing::info!("{why}, so it is not used");
        untested = Some(why);
    }
    match blocking(|| Ok(cache_dir().ok().and_then(|cache| installed(&cache)))).await? {
        Some(executable) => Ok(executable),
        None if server.install => install(&server.progress).await,
        None => {
            let why = untested.as_deref().unwrap_or("Letta is not installed");
            let message = format!(
                "{why}; use `Server::local().install_if_missing()`, run `pip install {}`, or set \
                 {CLI_VARIABLE} to the executable to run",
                requirement()
            );
            Err(Error::new(ErrorKind::LettaNotFound, message))
        }
    }
}

/// Letta keeps memory in git, and fails late and obscurely without it.
pub(crate) async fn require_git() -> Result<()> {
    blocking(|| {
        on_path("git").map(drop).ok_or_else(|| {
            let message = "Letta needs `git` for its memory, and it is not on PATH; install git";
            Error::new(ErrorKind::MissingProgram, message)
        })
    })
    .await
}

/// The pinned version in the user's cache, installed first if need be.
#[boxed]
pub(crate) async fn install(progress: &Progress) -> Result<PathBuf> {
    let cache = cache_dir()?;
    if let Some(executable) = find_install(&cache).await? {
        return Ok(executable);
    }
    let (uv, python) = blocking(|| Ok((on_path("uv"), on_path("python3")))).await?;
    if uv.is_none() && python.is_none() {
        let message = "installing Letta needs Python, and neither `uv` nor `python3` is on PATH; \
                       install one of them";
        return Err(Error::new(ErrorKind::MissingProgram, message));
    }
    let dir = blocking(move || PrivateDir::open(&cache)).await?;
    progress.report(&format!("Installing Letta {LETTA_VERSION} into {}", dir.path().display()));
    let lock = wait_for_lock(&dir, "install.lock", INSTALL_LIMIT).await?;
    if let Some(executable) = find_install(dir.path()).await? {
        return Ok(executable);
    }

    let installer = Installer { dir: &dir, lock: &lock, progress };
    let mut result = Ok(());
    if let Some(uv) = &uv {
        result = installer.with_uv(uv).await;
    }
    if let Some(python) = python.filter(|_| uv.is_none() || result.is_err()) {
        result = installer.with_pip(&python).await;
    }
    result?;
    let executable = program(dir.path(), "letta");
    installer.try_out(&executable).await?;
    // Written last: an environment without it is half finished, and is never used.
    blocking(move || dir.write(&marker(), b"")).await?;
    progress.report("Letta is installed");
    Ok(executable)
}

struct Installer<'a> {
    dir: &'a PrivateDir,
    lock: &'a File,
    progress: &'a Progress,
}

impl Installer<'_> {
    async fn with_uv(&self, uv: &Path) -> Result<()> {
        self.start_over("uv").await?;
        self.run(uv, ["venv", "--no-project", &environment()]).await?;
        self.run(uv, ["pip", "install", "--python", &environment(), &requirement()]).await
    }

    async fn with_pip(&self, python: &Path) -> Result<()> {
        self.start_over("pip").await?;
        self.run(python, ["-m", "venv", &environment()]).await?;
        let python = program(self.dir.path(), "python");
        self.run(&python, ["-m", "pip", "install", "--no-input", &requirement()]).await
    }

    async fn start_over(&self, tool: &str) -> Result<()> {
        self.progress.report(&format!("Downloading Letta with {tool}"));
        let dir = self.dir.clone();
        blocking(move || dir.remove(&marker()).and_then(|()| dir.remove_tree(&environment()))).await
    }

    /// Even this writes Letta's settings, so it must not see the user's home.
    async fn try_out(&self, letta: &Path) -> Result<()> {
        let (mut command, home) = (Command::new(letta), self.dir.path().join(environment()));
        command
            .arg("--version")
            .env("HOME", &home)
            .env("USERPROFILE", &home)
            .env_remove("LETTA_HOME");
        self.complete(letta, command).await
    }

    async fn run(&self, program: &Path, args: impl IntoIterator<Item: AsRef<OsStr>>) -> Result<()> {
        let mut command = Command::new(program);
        command.args(args);
        self.complete(program, command).await
    }

    async fn complete(&self, program: &Path, mut command: Command) -> Result<()> {
        let failed = |why: String| {
            let message = format!(
                "can't install Letta: {} {why}\nMend that, or install `{}` yourself and set \
                 {CLI_VARIABLE}",
                program.display(),
                requirement(),
            );
            Error::new(ErrorKind::InstallFailed, message)
        };
        let spawn = async {
            // As its input, the lock is held for as long as the installer lives.
            command.current_dir(self.dir.path()).stdin(self.lock.try_clone()?);
            command.envs(super::home::QUIET).stdout(Stdio::piped()).stderr(Stdio::piped());
            Guarded::spawn(command).await
        };
        let mut process = spawn.await.map_err(|error| failed(format!("won't run: {error}")))?;
        let stdout = OutputTail::follow(process.child.stdout.take());
        let stderr = OutputTail::follow(process.child.stderr.take());
        let status = timeout(INSTALL_LIMIT, process.child.wait()).await;
        process.stop().await;
        match status {
            Ok(Ok(status)) if status.success() => Ok(()),
            Ok(_) => Err(failed(format!(
                "failed:\n{}\n{}",
                stdout.finish().await,
                stderr.finish().await
            ))),
            Err(_) => Err(failed(format!("took over {INSTALL_LIMIT:?}"))),
        }
    }
}

fn requirement() -> String {
    format!("letta=={LETTA_VERSION}")
}

fn environment() -> String {
    format!("letta-{LETTA_VERSION}")
}

fn marker() -> String {
    format!("{}.complete", environment())
}

fn program(cache: &Path, name: &str) -> PathBuf {
    cache.join(environment()).join(BIN).join(format!("{name}{}", env::consts::EXE_SUFFIX))
}

pub(crate) fn cache_dir() -> Result<PathBuf> {
    let dirs = directories::BaseDirs::new().ok_or_else(|| {
        Error::new(ErrorKind::InstallFailed, "there is no home directory to install into; set HOME")
    })?;
    Ok(dirs.cache_dir().join("letta-agent"))
}

async fn find_install(cache: &Path) -> Result<Option<PathBuf>> {
    let cache = cache.to_owned();
    blocking(move || Ok(installed(&cache))).await
}

/// The interpreter is checked too, since upgrading the system's Python breaks an environment.
fn installed(cache: &Path) -> Option<PathBuf> {
    let executable = program(cache, "letta");
    let whole = cache.join(marker()).is_file() && program(cache, "python").is_file();
    (whole && is_executable(&executable)).then_some(executable)
}

/// Whether it is the one that [`install`] makes. This blocks.
pub(super) fn is_pinned(executable: &Path) -> bool {
    executable.ancestors().nth(3).and_then(installed).is_some_and(|pinned| pinned == executable)
}

fn resolve(named: &Path) -> Option<PathBuf> {
    let bare = named.to_str().filter(|_| named.components().count() == 1).and_then(on_path);
    bare.or_else(|| std::path::absolute(named).ok().filter(|path| is_executable(path)))
}

fn on_path(name: &str) -> Option<PathBuf> {
    let file = format!("{name}{}", env::consts::EXE_SUFFIX);
    let path = env::var_os("PATH")?;
    let found = env::split_paths(&path).map(|dir| dir.join(&file)).find(|path| is_executable(path));
    std::path::absolute(found?).ok()
}

fn is_executable(path: &Path) -> bool {
    let Ok(metadata) = path.metadata() else { return false };
    #[cfg(unix)]
    if std::os::unix::fs::MetadataExt::mode(&metadata) & 0o111 == 0 {
        return false;
    }
    metadata.is_file()
}
