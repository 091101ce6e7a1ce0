//! Throwaway Letta servers and runtimes.

use std::{
    ops::Deref,
    path::{Path, PathBuf},
};

use tempfile::TempDir;
use tokio::net::TcpSocket;

use super::ScriptedModel;
use crate::{
    Runtime, RuntimeBuilder, Server,
    letta::{
        process::{
            child::Guarded,
            install::{self, CLI_VARIABLE},
            local::Launcher,
        },
        server::Progress,
    },
    types::{
        error::{Error, ErrorKind, Result},
        ids::random_id,
    },
    util::{fs::PrivateDir, secret::Secret, threads::blocking},
};

/// The Letta that tests run: `LETTA_AGENT_CLI`, or else the pinned version, installed if need be.
pub async fn letta_executable() -> Result<PathBuf> {
    match std::env::var_os(CLI_VARIABLE) {
        Some(executable) => Ok(executable.into()),
        None => install::install(&Progress::default()).await,
    }
}

/// A started server for tests, without the host's environment and so without its API keys.
pub async fn local_server() -> Result<Server> {
    let executable = letta_executable().await?;
    // Node then compiles Letta once and not for every test, which takes a third off each start.
    let compiled = install::cache_dir()?.join("node-compile-cache");
    Ok(Server::local()
        .executable(executable)
        .env_clear()
        .env("NODE_COMPILE_CACHE", compiled.to_string_lossy()))
}

async fn temporary_dir() -> Result<TempDir> {
    let create = || TempDir::with_prefix("letta-agent-");
    blocking(move || create().map_err(|error| Error::file("use", &std::env::temp_dir(), error)))
        .await
}

/// A [`Runtime`] on real Letta in a temporary directory, which goes when this value is dropped.
///
/// Call [`shutdown`](Runtime::shutdown) first, so that Letta has stopped writing to it.
#[derive(Debug)]
pub struct TestRuntime {
    runtime: Runtime,
    builder: RuntimeBuilder,
    dir: TempDir,
    _model: ScriptedModel,
}

impl TestRuntime {
    /// Starts a runtime whose one provider is `model`.
    pub async fn start(model: &ScriptedModel) -> Result<Self> {
        Self::start_with(model, |builder| builder).await
    }

    /// The same with more options.
    pub async fn start_with(
        model: &ScriptedModel,
        configure: impl FnOnce(RuntimeBuilder) -> RuntimeBuilder,
    ) -> Result<Self> {
        let dir = temporary_dir().await?;
        let builder = Runtime::builder("test").state_dir(dir.path()).provider(model.provider());
        let builder = configure(builder.server(local_server().await?));
        Ok(Self { runtime: builder.clone().start().await?, builder, dir, _model: model.clone() })
    }

    /// Shuts down and starts again on the same state, as a host does that is restarted.
    pub async fn restart(&mut self) -> Result<()> {
        self.runtime.shutdown().await?;
        self.runtime = self.builder.clone().start().await?;
        Ok(())
    }

    /// Cuts the next turn off at its step `step`, counted from 0, as if the host had crashed there.
    ///
    /// There is a step before and after each write of the turn's records. From that step on the
    /// turn writes nothing, so whoever looks its key up gets what a restarted host would: the turn
    /// resumed from its journal, or else its recorded outcome. Run one turn at a time.
    ///
    /// Give the tool a short timeout, since a call that had no effect starts again only after it.
    ///
    /// ```no_run
    /// # use letta_agent::{Conversation, Input, testing::TestRuntime};
    /// # async fn example(runtime: TestRuntime, chat: Conversation) -> letta_agent::Result<()> {
    /// for step in 0.. {
    ///     let input = Input::text(format!("Refund order {step}")).key(step.to_string());
    ///     runtime.cut_off_at(step);
    ///     if let Ok(turn) = chat.send(input.clone()).await {
    ///         turn.outcome().await;
    ///     }
    ///     if !runtime.was_cut_off() {
    ///         break;
    ///     }
    ///     let outcome = chat.send(input).await?.outcome().await;
    ///     // Check here that the order was refunded once.
    /// }
    /// # Ok(()) }
    /// ```
    pub fn cut_off_at(&self, step: usize) {
        self.runtime.inner.state().tripwire().set(step);
    }

    /// Whether a turn came to the step of [`cut_off_at`](Self::cut_off_at). If none did, no later
    /// one will be cut off.
    pub fn was_cut_off(&self) -> bool {
        self.runtime.inner.state().tripwire().remove()
    }

    /// The temporary state directory.
    pub fn state_dir(&self) -> &Path {
        self.dir.path()
    }
}

impl Deref for TestRuntime {
    type Target = Runtime;

    fn deref(&self) -> &Runtime {
        &self.runtime
    }
}

/// A real Letta App Server on loopback with a temporary home, for testing a host that connects to
/// a remote one. Dropping it stops it.
///
/// Tools need a [`Gateway`](crate::Gateway) beside it, or
/// [`without_gateway`](Server::without_gateway).
#[derive(Debug)]
pub struct TestServer {
    process: Option<Guarded>,
    launcher: Launcher,
    url: String,
    port: u16,
    _reservation: Option<TcpSocket>,
    token: Secret,
    dir: TempDir,
}

impl TestServer {
    /// Starts one on a free port.
    pub async fn start() -> Result<Self> {
        let dir = temporary_dir().await?;
        let path = dir.path().to_owned();
        let launcher =
            Launcher::new(local_server().await?, blocking(move || PrivateDir::open(&path)).await?)
                .await?;
        let token = Secret::new(random_id());
        let (port, _reservation) = reserve_port().map_err(|error| {
            Error::new(ErrorKind::StartFailed, format!("can't bind a loopback port: {error}"))
        })?;
        let (process, url) = launcher.launch(port, &token).await?;
        Ok(Self { process: Some(process), launcher, url: url.0, port, _reservation, token, dir })
    }

    /// What to give [`RuntimeBuilder::server`] to connect to it.
    pub fn remote(&self) -> Server {
        Server::remote(&self.url).token(self.token())
    }

    /// Its WebSocket URL.
    pub fn url(&self) -> &str {
        &self.url
    }

    /// Its bearer token.
    pub fn token(&self) -> &str {
        self.token.expose()
    }

    /// Its process id, while it runs.
    pub fn pid(&self) -> Option<u32> {
        self.process.as_ref()?.child.id()
    }

    /// The directory that holds its home, `letta`, and its working directory, `workspace`.
    pub fn dir(&self) -> &Path {
        self.dir.path()
    }

    /// Kills it with no warning, as a crash would, and returns when it is gone.
    pub async fn kill(&mut self) {
        if let Some(mut process) = self.process.take() {
            process.signal("KILL").await;
            process.stop().await;
        }
    }

    /// Kills it if it runs, and starts it again with the same home, URL and token.
    pub async fn restart(&mut self) -> Result<()> {
        self.kill().await;
        self.process = Some(self.launcher.launch(self.port, &self.token).await?.0);
        Ok(())
    }
}

/// A free port. Linux gives it to nobody else while the socket is bound, yet lets a server listen.
fn reserve_port() -> std::io::Result<(u16, Option<TcpSocket>)> {
    let socket = TcpSocket::new_v4()?;
    socket.set_reuseaddr(true)?;
    socket.bind(([127, 0, 0, 1], 0).into())?;
    Ok((socket.local_addr()?.port(), cfg!(target_os = "linux").then_some(socket)))
}
