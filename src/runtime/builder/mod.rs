mod starting;

use std::{path::PathBuf, sync::Arc, time::Duration};

use super::Runtime;
use crate::{
    letta::{Server, connection::Timeouts, provider::Provider},
    recall::{DEFAULT_MAX_BYTES, Embedder},
    store::{
        state::StateStore,
        transcript::{MAX_FAILED, Retention, TranscriptStore},
    },
    tool::audit::Audit,
    types::{error::Result, time::FOREVER},
};

/// Configures and starts a [`Runtime`].
#[derive(Clone, Debug)]
#[must_use]
pub struct RuntimeBuilder {
    app: String,
    state_dir: Option<PathBuf>,
    server: Option<Server>,
    added_servers: Vec<(String, Server)>,
    directories: Vec<PathBuf>,
    providers: Vec<Provider>,
    state_store: Option<Arc<dyn StateStore>>,
    transcript_store: Option<Arc<dyn TranscriptStore>>,
    retention: Retention,
    max_failed: usize,
    audit: Audit,
    audit_retention: Option<Duration>,
    request_retention: Option<Duration>,
    replica: Option<String>,
    timeouts: Timeouts,
    lease_ttl: Duration,
    grace: Duration,
    key_retention: Duration,
    copy_retention: Duration,
    turns_in_flight: usize,
    queued_turns: usize,
    index_bytes: usize,
    embedder: Option<Embedder>,
}

impl RuntimeBuilder {
    pub(super) fn new(app: String) -> Self {
        Self {
            app,
            state_dir: None,
            server: None,
            added_servers: Vec::new(),
            directories: Vec::new(),
            providers: Vec::new(),
            state_store: None,
            transcript_store: None,
            retention: Retention::default(),
            max_failed: MAX_FAILED,
            audit: Audit::default(),
            audit_retention: None,
            request_retention: None,
            replica: None,
            timeouts: Timeouts {
                request: Duration::from_secs(60),
                silence: Duration::from_secs(30),
                idle: Duration::from_secs(60),
            },
            lease_ttl: Duration::from_secs(15),
            grace: Duration::from_secs(10),
            key_retention: Duration::from_secs(30 * 24 * 60 * 60),
            copy_retention: Duration::from_secs(6 * 60 * 60),
            turns_in_flight: 100,
            queued_turns: 50_000,
            index_bytes: DEFAULT_MAX_BYTES,
            embedder: None,
        }
    }

    /// Where the file stores, the audit trail and a started server's home go.
    ///
    /// The default is `LETTA_AGENT_STATE_DIR`, else the platform's state location plus the
    /// application's name, such as `~/.local/state/my-app`.
    pub fn state_dir(self, dir: impl Into<PathBuf>) -> Self {
        Self { state_dir: Some(dir.into()), ..self }
    }

    /// The server to use. The default is [`Server::local`].
    pub fn server(self, server: Server) -> Self {
        Self { server: Some(server), ..self }
    }

    /// Adds a server beside the [first](Self::server), since one Letta uses one core.
    ///
    /// New agents go to the servers in turn, and stay where they are put. The store remembers that
    /// by `name`, so keep it, and use the same on every replica. It is 1 to 64 of `a-z 0-9 - _`. If a
    /// server is down for longer than the [`lease_ttl`](Self::lease_ttl), its agents go on elsewhere.
    ///
    /// A server that the runtime starts has its own home, gateway and working directory. Existing
    /// agents stay on the first server, which also takes those whose server wasn't added. A server that
    /// can't be launched, or is not Letta, fails the start.
    ///
    /// ```
    /// # use letta_agent::{Runtime, Server};
    /// let builder = Runtime::builder("my-app")
    ///     .server(Server::local())
    ///     .add_server("second", Server::local());
    /// ```
    pub fn add_server(mut self, name: impl Into<String>, server: Server) -> Self {
        self.added_servers.push((name.into(), server));
        self
    }

    /// Lets conversations [work](crate::Agent::conversation_in) in this directory and below it. It
    /// is absolute or starts with `~/`. By default no directory is allowed.
    pub fn allow_directory(mut self, dir: impl Into<PathBuf>) -> Self {
        self.directories.push(dir.into());
        self
    }

    /// Adds a source of models.
    pub fn provider(mut self, provider: Provider) -> Self {
        self.providers.push(provider);
        self
    }

    /// Keeps leases, mappings and journals in this store, and not in files.
    pub fn state_store(self, store: impl StateStore) -> Self {
        Self { state_store: Some(Arc::new(store)), ..self }
    }

    /// Keeps transcripts in this store, and not in files.
    pub fn transcript_store(self, store: impl TranscriptStore) -> Self {
        Self { transcript_store: Some(Arc::new(store)), ..self }
    }

    /// How long transcripts are kept. The default is for ever. A scratch retention is refused on a
    /// [shared](TranscriptStore::is_shared) store.
    ///
    /// A store of your own also counts as shared beside a state store whose
    /// [leases expire](StateStore::leases_expire).
    pub fn transcript_retention(self, retention: Retention) -> Self {
        Self { retention, ..self }
    }

    /// How many [scratch](Retention::Scratch) transcripts that ended badly are kept, 50 by default.
    pub fn max_failed_transcripts(self, max_failed: usize) -> Self {
        Self { max_failed, ..self }
    }

    /// Where the audit trail of tool calls goes. The default is [`Audit::files`].
    pub fn audit(self, audit: Audit) -> Self {
        Self { audit, ..self }
    }

    /// How long the audit trail's [files](Audit::files) and stored records are kept. A day's file is removed within an
    /// hour of when all of it is that old. The default is for ever.
    pub fn audit_retention(self, retention: Duration) -> Self {
        Self { audit_retention: Some(retention), ..self }
    }

    /// The name that other replicas get from [`Error::owner`](crate::Error::owner), such as this
    /// one's address. The default is made of the application's name and the process id.
    pub fn replica_name(self, name: impl Into<String>) -> Self {
        Self { replica: Some(name.into()), ..self }
    }

    /// How many turns each server works on at once, 100 by default. Others wait, and their tenants
    /// take turns. One that waits for a person or for its model doesn't count. After a person's
    /// answer it goes ahead of those that have not begun, and after an outage it lines up again.
    pub fn max_turns_in_flight(self, turns_in_flight: usize) -> Self {
        Self { turns_in_flight, ..self }
    }

    /// How many turns may be queued or running in all conversations together, 50,000 by default.
    /// It works as [`Limits::max_queued_turns`](crate::Limits::max_queued_turns) does for one.
    pub fn max_queued_turns(self, queued_turns: usize) -> Self {
        Self { queued_turns, ..self }
    }

    /// Has [ranked searches](crate::history::Search::ranked) find by meaning as well as by words.
    pub fn embeddings(self, embedder: Embedder) -> Self {
        Self { embedder: Some(embedder), ..self }
    }

    /// How much memory the indexes of ranked searches keep for all tenants together, 256 MiB by default.
    /// What was used least is dropped, and is read from the store when it is next needed. While a search
    /// runs, it holds all of its agent's.
    pub fn max_index_bytes(self, index_bytes: usize) -> Self {
        Self { index_bytes, ..self }
    }

    /// How long a request to Letta or a store may take, 60 s by default.
    pub fn request_timeout(mut self, timeout: Duration) -> Self {
        self.timeouts.request = timeout.min(FOREVER);
        self
    }

    /// How long Letta may be silent before it counts as dead, 30 s by default. A busy server
    /// answers pings late.
    pub fn silence_timeout(mut self, timeout: Duration) -> Self {
        self.timeouts.silence = timeout.min(FOREVER);
        self
    }

    /// For this crate's tests: how long an idle conversation keeps its tools registered in Letta.
    #[cfg(feature = "testing")]
    #[doc(hidden)]
    pub fn registration_ttl(mut self, timeout: Duration) -> Self {
        self.timeouts.idle = timeout;
        self
    }

    /// How long a lease outlives a replica that died or froze, 15 s by default.
    pub fn lease_ttl(self, ttl: Duration) -> Self {
        Self { lease_ttl: ttl.min(FOREVER), ..self }
    }

    /// How long [`Runtime::shutdown`] lets turns and deliveries finish, 10 s by default.
    pub fn shutdown_grace(self, grace: Duration) -> Self {
        Self { grace, ..self }
    }

    /// Keeps exactly what models are sent for this long, for [`Conversation::requests`](crate::Conversation::requests).
    /// By default nothing is kept. It needs the [gateway](crate::guide::models#the-gateway).
    ///
    /// The store then has the requests of each conversation's last 10 turns: of each turn the last 100, within
    /// 8 MiB. They are stored when an attempt at the turn ends, so a crash loses that attempt's. Expired ones
    /// are removed within about a day, and any erasure in an agent removes all of that agent's. No export has them.
    pub fn keep_requests(self, retention: Duration) -> Self {
        Self { request_retention: Some(retention), ..self }
    }

    /// How long turn keys and their outcomes are kept, 30 days by default. A sweep removes older
    /// ones about once a day.
    pub fn key_retention(self, key_retention: Duration) -> Self {
        Self { key_retention, ..self }
    }

    /// How long a replica's own Letta keeps its copy of an agent or a conversation that it doesn't use,
    /// six hours by default. That bounds its disk, and the next use restores the copy. A runtime whose
    /// store isn't [shared](StateStore::leases_expire) keeps its copies.
    pub fn copy_retention(self, copy_retention: Duration) -> Self {
        Self { copy_retention: copy_retention.min(FOREVER), ..self }
    }

    /// Opens the stores, and starts or dials the servers. Of several, one that is unreachable is
    /// dialled again in the background, and is an error only if all are.
    ///
    /// ```
    /// # use letta_agent::{Provider, Runtime, Server};
    /// # async fn example() -> letta_agent::Result<()> {
    /// let runtime = Runtime::builder("my-app")
    ///     .server(Server::local().install_if_missing())
    ///     .provider(Provider::ollama("http://127.0.0.1:11434/v1"))
    ///     .start()
    ///     .await?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// - [`InvalidConfig`](crate::ErrorKind::InvalidConfig), for an option or a provider.
    /// - [`Busy`](crate::ErrorKind::Busy), if another process has the state directory.
    /// - [`LettaNotFound`](crate::ErrorKind::LettaNotFound), [`MissingProgram`](crate::ErrorKind::MissingProgram),
    ///   [`InstallFailed`](crate::ErrorKind::InstallFailed) or [`StartFailed`](crate::ErrorKind::StartFailed).
    /// - [`Disconnected`](crate::ErrorKind::Disconnected), [`Unauthorized`](crate::ErrorKind::Unauthorized),
    ///   [`NotLetta`](crate::ErrorKind::NotLetta) or [`UnsupportedVersion`](crate::ErrorKind::UnsupportedVersion).
    /// - [`Timeout`](crate::ErrorKind::Timeout) or [`Server`](crate::ErrorKind::Server), if Letta doesn't answer
    ///   the first requests or refuses them.
    /// - A [store's error](Runtime#errors), such as [`Store`](crate::ErrorKind::Store) if the state
    ///   directory can't be made.
    pub async fn start(self) -> Result<Runtime> {
        self.launch().await
    }
}
