//! Keeps a connection up: restarts a started server, and redials a remote one.

use std::{fmt, sync::Arc, time::Duration};

use async_trait::async_trait;
use futures::{FutureExt, future::BoxFuture, try_join};
use serde_json::Value;
use tokio::{
    sync::{Mutex, watch},
    time::{Instant, sleep, timeout},
};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::{
    Server,
    client::RawCommand,
    connection::{self, Connection, Endpoint, Timeouts},
    process::{child::Guarded, files::Files, home::Home, local::Launcher, versions},
    protocol::command::Scope,
    provider::Provider,
};
use crate::{
    types::{
        error::{Error, ErrorKind, Result},
        ids::random_id,
    },
    util::{boxed, fs::PrivateDir, secret::Secret, slots::Slots, sync::lock},
};

const FIRST_BACKOFF: Duration = Duration::from_millis(100);
const MAX_BACKOFF: Duration = Duration::from_secs(5);

/// How to get a server.
#[derive(Debug)]
pub(crate) enum Backend {
    Started(Launcher),
    Remote(Endpoint),
}

impl Backend {
    pub(crate) async fn new(server: Server, state_dir: PrivateDir) -> Result<Self> {
        let misplaced = |message| Err(Error::new(ErrorKind::InvalidConfig, message));
        let has_local_options = server.executable.is_some()
            || server.install
            || server.user_home
            || server.clear_env
            || !server.env.is_empty();
        match server.url.clone() {
            Some(_) if has_local_options => {
                misplaced("a remote server isn't started or installed; remove those options")
            }
            Some(url) => Endpoint::new(url, server.token).map(Self::Remote),
            None if server.token.is_some() => {
                misplaced("a started server gets a random token; use `token` with `Server::remote`")
            }
            None => Launcher::new(server, state_dir).await.map(Self::Started),
        }
    }
}

#[derive(Debug)]
pub(crate) struct LinkOptions {
    /// `None` for a runtime's first server.
    pub name: Option<String>,
    /// Whether the host called `Server::accept_server_settings`, and so trusts the settings of a
    /// server that isn't private.
    pub accepts_settings: bool,
    /// Whether the host called `Server::without_gateway`.
    pub accepts_unguarded: bool,
    /// Caps the turns in flight. Each server has its own, or the turns that wait for a dead one
    /// would hold up all others.
    pub slots: Arc<Slots>,
    pub backend: Backend,
    pub providers: Vec<Provider>,
    pub timeouts: Timeouts,
    pub dial_lock: Box<dyn DialLock>,
    /// API keys and tokens to redact, since Letta may quote them in a refusal or when it fails to
    /// start.
    pub secrets: Vec<Secret>,
}

/// Keeps the replicas of a shared server from dialling it while one of them suppresses a replay.
#[async_trait]
pub(crate) trait DialLock: fmt::Debug + Send + Sync {
    async fn hold_during(
        &self,
        server: Option<&str>,
        dial: BoxFuture<'_, Result<Arc<Connection>>>,
    ) -> Result<Arc<Connection>>;
}

/// The way to one Letta server. It stays valid through restarts. Dropping it stops the server.
#[derive(Debug)]
pub(crate) struct Link {
    options: Arc<LinkOptions>,
    /// The current connection, or why there is none. The sender is dropped once the link has
    /// stopped for good.
    current: watch::Receiver<Result<Arc<Connection>>>,
    /// Those who wait for a connection get it in the order that they came. The channel alone would
    /// wake them in a random one.
    waiters: Mutex<()>,
    lost_at: LostAt,
    stop: DropGuard,
}

/// When a link lost its last connection. `None` while it has one.
type LostAt = Arc<std::sync::Mutex<Option<Instant>>>;

struct Session {
    connection: Arc<Connection>,
    process: Option<Guarded>,
}

impl Link {
    /// Connects for the first time, and returns why if that failed. Either way the supervisor
    /// keeps connecting from then on, until the link is closed or dropped.
    pub(super) async fn start(options: LinkOptions) -> (Self, Option<Error>) {
        let options = Arc::new(options);
        let session = options.establish().await;
        let now = session.as_ref().map(|session| Arc::clone(&session.connection));
        let failure = now.as_ref().err().map(|&error| error.clone());
        let (publish, current) = watch::channel(now.map_err(Error::clone));
        let stop = CancellationToken::new();
        let lost_at = LostAt::new(failure.as_ref().map(|_| Instant::now()).into());
        tokio::spawn(supervise(
            Arc::clone(&options),
            session.ok(),
            publish,
            Arc::clone(&lost_at),
            stop.clone(),
        ));
        (
            Self { options, current, waiters: Mutex::default(), lost_at, stop: stop.drop_guard() },
            failure,
        )
    }

    pub(crate) fn name(&self) -> Option<&str> {
        self.options.name.as_deref()
    }

    pub(crate) fn slots(&self) -> &Arc<Slots> {
        &self.options.slots
    }

    pub(crate) fn secrets(&self) -> &[Secret] {
        &self.options.secrets
    }

    pub(crate) fn accepts_unguarded(&self) -> bool {
        self.options.accepts_unguarded
    }

    fn is_private(&self) -> bool {
        self.home().is_some_and(Home::is_private)
    }

    /// Built-in tools and working directories are only as safe as the server's settings.
    pub(crate) fn require_trusted_settings(&self, feature: &str) -> Result<()> {
        if self.is_private() || self.options.accepts_settings {
            return Ok(());
        }
        let message = format!(
            "{feature} depend on the server's own allow rules and hooks; use a private server, or \
             call `Server::accept_server_settings`"
        );
        Err(Error::new(ErrorKind::InvalidConfig, message))
    }

    /// Turns Letta's own dreaming off: globally on a private server, and otherwise in the project's
    /// settings, because the global ones are then the user's own defaults.
    pub(crate) async fn stop_dreaming(&self, scope: &Scope) -> Result<()> {
        self.connection().await?.stop_dreaming(scope, self.is_private()).await
    }

    /// The home of a started server.
    pub(crate) fn home(&self) -> Option<&Home> {
        match &self.options.backend {
            Backend::Started(launcher) => Some(&launcher.home),
            Backend::Remote(_) => None,
        }
    }

    pub(crate) fn providers(&self) -> &[Provider] {
        &self.options.providers
    }

    /// The open connection. While there is none, it waits as long as a request may take.
    pub(crate) async fn connection(&self) -> Result<Arc<Connection>> {
        let mut current = self.current.clone();
        if !self.is_up() {
            // Letta won't be back until there is room, so there is no use in waiting.
            self.check_disk().await?;
        }
        let is_up = |now: &Result<Arc<Connection>>| now.as_ref().is_ok_and(|up| up.is_open());
        let wait = async {
            let _first = if self.is_up() { None } else { Some(self.waiters.lock().await) };
            current.wait_for(is_up).await.map(|up| up.clone())
        };
        match timeout(self.options.timeouts.request, wait).await {
            Ok(Ok(up)) => up,
            Ok(Err(_)) => Err(Error::shut_down()),
            Err(_) => {
                let cause = self.current.borrow().as_ref().err().map(Error::to_string);
                let message = format!("Letta is still unreachable: {}", cause.unwrap_or_default());
                Err(Error::new(ErrorKind::Disconnected, message))
            }
        }
    }

    /// Sends a command of the host's own.
    pub(crate) async fn request(&self, command: Value) -> Result<Value> {
        let command = RawCommand::new(command)?;
        let sent = self.connection().await?.send_raw(command).await;
        // The command may have had its effect whatever went wrong, so no error invites a retry.
        sent.map_err(|error| error.retryable(false))
    }

    /// An error if a started server's disk is full.
    pub(crate) async fn check_disk(&self) -> Result<()> {
        match self.home() {
            Some(home) => home.check_disk().await,
            None => Ok(()),
        }
    }

    /// The server's files, if it is private.
    pub(crate) fn files(&self) -> Option<&Files> {
        self.home()?.claimed_files()
    }

    /// The open connection, if there is one just now.
    pub(crate) fn open_connection(&self) -> Option<Arc<Connection>> {
        self.current.borrow().as_ref().ok().filter(|connection| connection.is_open()).cloned()
    }

    /// How long it has been down without a break.
    pub(crate) fn downtime(&self) -> Duration {
        lock(&self.lost_at).filter(|_| !self.is_up()).map_or(Duration::ZERO, |lost| lost.elapsed())
    }

    /// Why it is down, if it is.
    pub(crate) fn status(&self) -> Result<()> {
        match &*self.current.borrow() {
            Ok(connection) if connection.is_open() => Ok(()),
            Ok(connection) => Err(connection.cause()),
            Err(error) => Err(error.clone()),
        }
    }

    pub(crate) fn is_up(&self) -> bool {
        self.current.borrow().as_ref().is_ok_and(|connection| connection.is_open())
    }

    /// Closes the connection, and returns when a started server is gone.
    pub(crate) async fn close(&self) {
        self.stop.token().cancel();
        let mut current = self.current.clone();
        while current.changed().await.is_ok() {}
        if let Backend::Started(launcher) = &self.options.backend {
            launcher.preparation.iter().for_each(|preparation| preparation.close());
        }
    }
}

impl LinkOptions {
    #[boxed]
    async fn establish(&self) -> Result<Session> {
        match &self.backend {
            Backend::Remote(endpoint) => {
                // Dial under the dial lease. A new connection makes Letta start a replay that
                // another replica is in the middle of removing.
                let dial = connection::dial(endpoint, self.timeouts, &self.secrets);
                let connection =
                    self.dial_lock.hold_during(self.name.as_deref(), dial.boxed()).await;
                let connection = connection.map_err(|error| match error.kind() {
                    // Another replica can't get through to it either.
                    ErrorKind::Busy => Error::new(ErrorKind::Disconnected, error.to_string()),
                    _ => error,
                });
                Ok(Session { connection: self.warm(connection?).await?, process: None })
            }
            Backend::Started(launcher) => {
                let token = Secret::new(random_id() + &random_id());
                let (process, url) = launcher
                    .launch(0, &token)
                    .await
                    .map_err(|error| error.redacted(&self.secrets))?;
                let connect = async {
                    let endpoint = Endpoint::new(url, Some(token))?;
                    let dialled = connection::dial(&endpoint, self.timeouts, &self.secrets).await?;
                    // A shim may have led to another version than the one that it told.
                    versions::record(&launcher.home, Some(&dialled.peer.version)).await?;
                    self.warm(dialled).await
                };
                match connect.await {
                    Ok(connection) => Ok(Session { connection, process: Some(process) }),
                    Err(error) => {
                        process.stop().await;
                        Err(error)
                    }
                }
            }
        }
    }

    /// Resolves when the connection is over. A full disk ends it too: that fails its turns at once,
    /// and the restart heals whatever Letta could only half write.
    async fn watch(&self, connection: &Connection) -> Error {
        if let Backend::Started(launcher) = &self.backend {
            tokio::select! {
                _ = connection.closed() => {}
                full = launcher.home.disk_filled() => connection.close(full),
                never = launcher.home.keep_ledger_short() => match never {},
            }
        }
        connection.closed().await
    }

    async fn warm(&self, connection: Arc<Connection>) -> Result<Arc<Connection>> {
        if let Backend::Started(Launcher { home, preparation: Some(_), .. }) = &self.backend {
            connection.own_home.get_or_init(|| home.clone());
        }
        if !self.providers.is_empty() {
            connection.read_providers().await?;
        }
        let mut is_changed = false;
        for provider in &self.providers {
            is_changed |= connection.connect_provider(provider).await.map_err(|error| {
                if error.kind() != ErrorKind::Server {
                    return error;
                }
                let message = format!(
                    "can't connect the provider {:?}; check its id, URL and key: {error}",
                    provider.id()
                );
                Error::new(ErrorKind::InvalidConfig, message)
            })?;
        }
        let ((), models) = try_join!(connection.read_providers(), connection.list_models(false))?;
        // Letta's first list after a start is empty, and turns fail with "Unknown model" until
        // there has been a second.
        if is_changed || models.is_empty() {
            connection.list_models(false).await?;
        }
        Ok(connection)
    }
}

async fn supervise(
    options: Arc<LinkOptions>,
    mut session: Option<Session>,
    publish: watch::Sender<Result<Arc<Connection>>>,
    lost_at: LostAt,
    stop: CancellationToken,
) {
    let (server, mut backoff) = (options.name.as_deref(), FIRST_BACKOFF);
    loop {
        if let Some(Session { connection, process }) = session.take() {
            let since = Instant::now();
            let cause = stop.run_until_cancelled(options.watch(&connection)).await;
            connection.close(Error::shut_down());
            *lock(&lost_at) = Some(Instant::now());
            publish.send_modify(|now| *now = Err(cause.clone().unwrap_or_else(Error::shut_down)));
            // A started server is replaced even if only its link broke, which cures stuck
            // conversations.
            if let Some(process) = process {
                process.stop().await;
            }
            let Some(cause) = cause else { return };
            tracing::warn!(server, %cause, "lost Letta; reconnecting");
            if since.elapsed() > MAX_BACKOFF {
                backoff = FIRST_BACKOFF;
            }
        }
        if stop.run_until_cancelled(sleep(backoff)).await.is_none() {
            return;
        }
        let Some(attempt) = stop.run_until_cancelled(options.establish()).await else {
            // The dropped attempt may have started a server, which the watchdog now kills. Wait
            // for the home's lock, which is free once that server is gone.
            if let Backend::Started(launcher) = &options.backend {
                let _ = launcher.home.claim().await;
            }
            return;
        };
        backoff = MAX_BACKOFF.min(backoff * 2);
        match attempt {
            Ok(new) => {
                publish.send_modify(|now| *now = Ok(Arc::clone(&new.connection)));
                *lock(&lost_at) = None;
                session = Some(new);
            }
            Err(error) => {
                tracing::warn!(server, %error, "can't reconnect to Letta yet");
                publish.send_modify(|now| *now = Err(error));
            }
        }
    }
}
