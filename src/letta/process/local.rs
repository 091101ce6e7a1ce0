//! Starting an App Server.

use std::{
    fmt,
    path::{Path, PathBuf},
    process::Stdio,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use tokio::{io::BufReader, process::ChildStdout, time::timeout};

use super::{
    child::{Guarded, OutputTail, short_line},
    home::Home,
    install, versions,
};
use crate::{
    letta::{Server, protocol::LETTA_VERSION},
    types::{
        error::{Error, ErrorKind, Result},
        ids::sha256_hex,
    },
    util::{
        boxed,
        fs::PrivateDir,
        secret::{Address, Secret},
        threads::blocking,
    },
};

const START_LIMIT: Duration = Duration::from_secs(90);

/// All that it takes to start the server, as often as need be.
#[derive(Debug)]
pub(crate) struct Launcher {
    server: Box<Server>,
    executable: PathBuf,
    /// Set once it has been started.
    has_run: AtomicBool,
    pub home: Home,
    pub preparation: Option<Arc<dyn Preparation>>,
}

/// Work on Letta's files that has to be done before each start, while no server has them.
pub(crate) trait Preparation: fmt::Debug + Send + Sync {
    /// Returns the names of the variables to keep from the server. This blocks.
    fn prepare(&self, backend: &PrivateDir) -> Result<Vec<&'static str>>;

    /// The server is gone for good.
    fn close(&self);
}

impl Launcher {
    pub(crate) async fn new(server: Server, state_dir: PrivateDir) -> Result<Self> {
        let home = Home::open(state_dir, &server).await?;
        let executable = install::locate(&server, &home).await?;
        install::require_git().await?;
        Ok(Self {
            server: server.into(),
            executable,
            has_run: false.into(),
            home,
            preparation: None,
        })
    }

    /// Starts a server on loopback, and returns it with its URL. Port 0 means any.
    #[boxed]
    pub(crate) async fn launch(&self, port: u16, token: &Secret) -> Result<(Guarded, Address)> {
        // The one on `PATH` may have been updated since.
        let executable = match self.has_run.swap(true, Ordering::Relaxed) {
            true if install::named(&self.server).is_none() => {
                install::locate(&self.server, &self.home).await?
            }
            _ => self.executable.clone(),
        };
        let version = versions::admit(&self.home, &executable, &self.server).await?;
        let mut command = self.home.command(&executable, &self.server);
        let lock = self.home.claim().await?;
        versions::record(&self.home, version.as_ref()).await?;
        if let Some(preparation) = self.preparation.clone() {
            let home = self.home.clone();
            for name in blocking(move || preparation.prepare(&home.backend()?)).await? {
                command.env_remove(name);
            }
        }
        command
            .args(["server", "--backend", "local", "--listen", &format!("ws://127.0.0.1:{port}")])
            .args([
                "--ws-auth",
                "capability-token",
                "--ws-token-sha256",
                &sha256_hex(token.expose()),
            ])
            // The server never reads its input. Being that, the lock lasts exactly as long as the
            // server does, even if the host is gone.
            .stdin(lock)
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        let spawned = Guarded::spawn(command).await;
        let mut process =
            spawned.map_err(|error| failed(&executable, &format!("won't run: {error}")))?;
        let stderr = OutputTail::follow(process.child.stderr.take());
        let mut stdout = process.child.stdout.take().map(BufReader::new);
        let why = match timeout(START_LIMIT, read_url(&mut stdout)).await {
            Ok(Some(url)) => {
                OutputTail::follow(stdout);
                return Ok((process, url));
            }
            Ok(None) => "exited before it listened".to_owned(),
            Err(_) => format!("didn't listen within {START_LIMIT:?}"),
        };
        process.stop().await;
        Err(failed(&executable, &format!("{why}: {:?}", stderr.finish().await)))
    }
}

async fn read_url(stdout: &mut Option<BufReader<ChildStdout>>) -> Option<Address> {
    loop {
        if let Some(url) = short_line(stdout.as_mut()?).await?.strip_prefix("WebSocket: ") {
            return Some(Address(url.trim().to_owned()));
        }
    }
}

fn failed(executable: &Path, why: &str) -> Error {
    let message = format!(
        "{} {why}; check that it is a supported version of Letta Code, such as {LETTA_VERSION}",
        executable.display()
    );
    Error::new(ErrorKind::StartFailed, message)
}
