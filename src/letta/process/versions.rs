//! Asks an executable for its version, and keeps what an untested Letta wrote from an older one.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    process::Stdio,
    sync::Mutex,
    time::{Duration, SystemTime},
};

use tokio::time::timeout;

use super::{
    child::{Guarded, OutputTail},
    home::Home,
    install::{self, CLI_VARIABLE},
};
use crate::{
    letta::{
        Server,
        protocol::{LETTA_VERSION, version::Version},
    },
    types::error::{Error, ErrorKind, Result},
    util::{boxed, sync::lock, threads::blocking},
};

/// In the backend's directory: the newest untested version that has run on it, if any has.
const UNTESTED: &str = "letta-agent/untested-version";
/// An empty file beside it, once any version is recorded. Earlier releases recorded none.
const RECORDED: &str = "letta-agent/versions-recorded";
const ASK_LIMIT: Duration = Duration::from_secs(60);

/// What each executable last said, by its real path. Asking takes a second or two.
static ANSWERS: Mutex<BTreeMap<PathBuf, (Stamp, Version)>> = Mutex::new(BTreeMap::new());

/// A file's size and time of change.
type Stamp = (u64, SystemTime);

async fn identify(executable: &Path) -> Option<(PathBuf, Stamp)> {
    let real = tokio::fs::canonicalize(executable).await.ok()?;
    let metadata = tokio::fs::metadata(&real).await.ok()?;
    Some((real, (metadata.len(), metadata.modified().ok()?)))
}

/// What `--version` says, if it is that of a Letta Code.
#[boxed]
pub(crate) async fn ask(executable: &Path, server: &Server) -> Result<Option<Version>> {
    let identity = identify(executable).await;
    // Even this writes Letta's settings.
    let (home, scratch) = Home::scratch().await?;
    let mut command = home.command(executable, server);
    command.arg("--version").stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null());
    let mut said = String::new();
    if let Ok(mut process) = Guarded::spawn(command).await {
        let stdout = OutputTail::follow(process.child.stdout.take());
        let _ = timeout(ASK_LIMIT, process.child.wait()).await;
        process.stop().await;
        said = stdout.finish().await;
    }
    blocking(move || {
        drop(scratch);
        Ok(())
    })
    .await?;
    let version = said.lines().find_map(|line| Version::parse(line.split_whitespace().next()?));
    if let Some(((real, stamp), version)) = identity.zip(version.clone()) {
        lock(&ANSWERS).insert(real, (stamp, version));
    }
    Ok(version)
}

/// The same, without running the pinned install, or a file that is as it was when it last answered.
async fn recall_or_ask(executable: &Path, server: &Server) -> Result<Option<Version>> {
    let path = executable.to_owned();
    if blocking(move || Ok(install::is_pinned(&path))).await? {
        return Ok(Version::parse(LETTA_VERSION));
    }
    let recalled = identify(executable).await.and_then(|(real, now)| {
        lock(&ANSWERS).get(&real).filter(|(stamp, _)| *stamp == now).cloned()
    });
    match recalled {
        Some((_, version)) => Ok(Some(version)),
        None => ask(executable, server).await,
    }
}

/// Fails if an untested version has run in the home, unless `executable` is at least as new.
/// Returns its version, which is to be recorded before it runs.
pub(crate) async fn admit(
    home: &Home,
    executable: &Path,
    server: &Server,
) -> Result<Option<Version>> {
    let Some(wrote) = untested(home).await? else { return recall_or_ask(executable, server).await };
    // It is asked afresh, since a shim can lead to another version without changing.
    let found = match ask(executable, server).await? {
        Some(version) if !version.is_older_than(&wrote) => return Ok(Some(version)),
        Some(version) => format!("is {version}"),
        None => "doesn't tell its version".to_owned(),
    };
    let file = home.backend_path().join(UNTESTED);
    let message = format!(
        "Letta Code {wrote} has written to {}, and an older one could damage that, but {} {found}; \
         name {wrote} or later with `Server::executable` or {CLI_VARIABLE}, or restore a backup from \
         before it ran. To take the risk, make a backup and remove {}",
        home.backend_path().display(),
        executable.display(),
        file.display(),
    );
    Err(Error::new(ErrorKind::UnsupportedVersion, message))
}

/// Takes note that `version` runs in the home.
pub(crate) async fn record(home: &Home, version: Option<&Version>) -> Result<()> {
    let Some(version) = version.filter(|version| version.is_supported()) else { return Ok(()) };
    let is_newest_untested =
        !version.is_tested() && untested(home).await?.is_none_or(|it| it.is_older_than(version));
    if is_newest_untested {
        tracing::warn!(%version, "this version of Letta Code is not a tested one");
    }
    let (home, line) = (home.clone(), format!("{version}\n"));
    blocking(move || {
        let backend = home.backend()?;
        if is_newest_untested {
            backend.write(UNTESTED, line.as_bytes())?;
        }
        match backend.read(RECORDED)? {
            Some(_) => Ok(()),
            None => backend.write(RECORDED, b""),
        }
    })
    .await
}

/// Whether the home has agents, and no word of the version that wrote them.
pub(super) async fn is_unrecorded(home: &Home) -> Result<bool> {
    let home = home.clone();
    blocking(move || {
        let backend = home.backend()?;
        Ok(backend.read(RECORDED)?.is_none() && !backend.children("agents")?.is_empty())
    })
    .await
}

async fn untested(home: &Home) -> Result<Option<Version>> {
    let (file, home) = (home.backend_path().join(UNTESTED), home.clone());
    let Some(bytes) = blocking(move || home.backend()?.read(UNTESTED)).await? else {
        return Ok(None);
    };
    let version = Version::parse(String::from_utf8_lossy(&bytes).trim());
    version.map(Some).ok_or_else(|| Error::corrupt(file.display(), "it names no version of Letta"))
}
