//! Asks an executable for its version, and keeps what an untested Letta wrote from an older one.

use std::{path::Path, process::Stdio, time::Duration};

use tokio::time::timeout;

use super::{
    child::{Guarded, OutputTail},
    home::Home,
    install::CLI_VARIABLE,
};
use crate::{
    letta::{Server, protocol::version::Version},
    types::error::{Error, ErrorKind, Result},
    util::threads::blocking,
};

/// In the backend's directory: the newest untested version that has run on it, if any has.
const UNTESTED: &str = "letta-agent/untested-version";
const ASK_LIMIT: Duration = Duration::from_secs(60);

/// What `--version` says, if it is that of a Letta Code.
pub(crate) async fn ask(executable: &Path, server: &Server) -> Result<Option<Version>> {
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
    Ok(said.lines().find_map(|line| Version::parse(line.split_whitespace().next()?)))
}

/// Fails if an untested version has run in the home, unless `executable` is at least as new.
pub(crate) async fn admit(home: &Home, executable: &Path, server: &Server) -> Result<()> {
    let Some(wrote) = untested(home).await? else { return Ok(()) };
    let found = match ask(executable, server).await? {
        Some(version) if !version.is_older_than(&wrote) => return Ok(()),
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
pub(crate) async fn record(home: &Home, version: &Version) -> Result<()> {
    if version.is_tested() || !version.is_supported() {
        return Ok(());
    }
    tracing::warn!(%version, "this version of Letta Code is not a tested one");
    if untested(home).await?.is_some_and(|wrote| !wrote.is_older_than(version)) {
        return Ok(());
    }
    let (home, line) = (home.clone(), format!("{version}\n"));
    blocking(move || home.backend()?.write(UNTESTED, line.as_bytes())).await
}

/// The same for an executable that has no other way to tell its version.
pub(crate) async fn ask_and_record(home: &Home, executable: &Path, server: &Server) -> Result<()> {
    match ask(executable, server).await? {
        Some(version) => record(home, &version).await,
        None => Ok(()),
    }
}

async fn untested(home: &Home) -> Result<Option<Version>> {
    let (file, home) = (home.backend_path().join(UNTESTED), home.clone());
    let Some(bytes) = blocking(move || home.backend()?.read(UNTESTED)).await? else {
        return Ok(None);
    };
    let version = Version::parse(String::from_utf8_lossy(&bytes).trim());
    version.map(Some).ok_or_else(|| Error::corrupt(file.display(), "it names no version of Letta"))
}
