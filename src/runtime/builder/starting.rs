//! Checks a builder's options, and makes a runtime's stores, links and tasks from them.

use std::{env, path::PathBuf, sync::Arc, time::Duration};

use tokio::sync::{Semaphore, mpsc::UnboundedSender};

use super::RuntimeBuilder;
use crate::{
    conversation::inner::RuntimeInner,
    copies::Copies,
    gateway::private::Routes,
    letta::{Backend, LinkOptions, Links, Server, provider::Provider},
    recall::Index,
    runtime::{Runtime, Shutdown, queue_depths, sweep},
    store::{
        state::{FileStateStore, State},
        transcript::{FileTranscriptStore, Retention, TimedTranscripts, Transcripts},
    },
    tool::{audit::AuditTrail, prompts::ToolInteractions, reach::Bounds},
    turn::{Services, outages::Outages},
    types::{
        error::{Error, ErrorKind, Result},
        ids::random_id,
    },
    util::{
        boxed, fs::PrivateDir, secret::Secret, slots::Slots, sync::Tasks, threads::blocking,
        workspace::Allowlist,
    },
    waiting::{Backlog, Due, migration},
    work::{background, erasing},
};

const DREAMS_IN_FLIGHT: usize = 4;
const ADMISSIONS_AT_ONCE: usize = 32;
const STATE_DIR_VARIABLE: &str = "LETTA_AGENT_STATE_DIR";

impl RuntimeBuilder {
    #[boxed]
    pub(super) async fn launch(self) -> Result<Runtime> {
        let (dir, directories) = self.prepare().await?;
        let server = self.server_or(Server::local);
        let (scheduler, due) = tokio::sync::mpsc::unbounded_channel();
        let services = Arc::new(self.services(dir.clone(), &server, Some(scheduler)).await?);
        let first = self.link_options(None, server, dir.clone(), &services).await?;
        let mut added = Vec::new();
        for (name, server) in self.added_servers.clone() {
            added.push(self.link_options(Some(name), server, dir.clone(), &services).await?);
        }
        let links = Links::start(first, added).await?;
        // Not before, so that a host whose Letta is refused can still go back to its last release.
        let store_id = match migration::run(&services.backlog, &services.transcripts).await {
            Ok(id) => id,
            Err(error) => {
                links.close().await;
                return Err(error);
            }
        };
        let copies = Copies::new(links, services.state.clone(), services.tasks.clone(), store_id);
        let shutdown = self.begin(&services);
        let inner = Arc::new(RuntimeInner::new(services, copies, directories));
        erasing::start(&inner, self.copy_retention).await;
        background::start(&inner, due);
        queue_depths::start(&inner.services);
        Ok(Runtime { inner, shutdown, probes: Arc::default() })
    }

    async fn link_options(
        &self,
        name: Option<String>,
        server: Server,
        mut dir: PrivateDir,
        services: &Services,
    ) -> Result<LinkOptions> {
        if let Some(own) = name.as_ref().filter(|_| server.url.is_none()) {
            let own = format!("servers/{own}");
            dir = blocking(move || dir.subdir(&own)).await?;
        }
        let (accepts_settings, accepts_unguarded) = (server.accept_settings, server.no_gateway);
        let mut backend = Backend::new(server.clone(), dir).await?;
        if let Backend::Started(launcher) = &mut backend
            && launcher.home.has_own_backend()
        {
            launcher.preparation =
                Some(Arc::new(Routes::start(server, self.providers.clone()).await?));
        }
        Ok(LinkOptions {
            name,
            accepts_settings,
            accepts_unguarded,
            slots: self.slots(),
            backend,
            providers: self.providers.clone(),
            timeouts: self.timeouts,
            dial_lock: Box::new(services.state.clone()),
            secrets: services.secrets.clone(),
        })
    }

    /// A new cap on turns in flight.
    pub(crate) fn slots(&self) -> Arc<Slots> {
        Slots::new(self.turns_in_flight)
    }

    /// Checks the options, and opens the state directory.
    pub(crate) async fn prepare(&self) -> Result<(PrivateDir, Allowlist)> {
        self.validate()?;
        let (dir, directories) = (self.resolve_state_dir()?, Allowlist::new(&self.directories)?);
        Ok((blocking(move || PrivateDir::open(&dir)).await?, directories))
    }

    pub(crate) fn server_or(&self, default: impl FnOnce() -> Server) -> Server {
        self.server.clone().unwrap_or_else(default)
    }

    #[cfg(feature = "headless")]
    pub(crate) fn has_providers(&self) -> bool {
        !self.providers.is_empty()
    }

    #[cfg(feature = "headless")]
    pub(crate) fn has_added_servers(&self) -> bool {
        !self.added_servers.is_empty()
    }

    /// Opens the stores.
    pub(crate) async fn services(
        &self,
        dir: PrivateDir,
        server: &Server,
        scheduler: Option<UnboundedSender<Due>>,
    ) -> Result<Services> {
        let store = match &self.state_store {
            Some(store) => Arc::clone(store),
            None => Arc::new(FileStateStore::open(dir.path()).await?),
        };
        let transcripts = match &self.transcript_store {
            Some(store) => Transcripts::new(Arc::clone(store)),
            None => {
                let dir = dir.clone();
                Transcripts::new(
                    blocking(move || dir.subdir("transcripts").map(FileTranscriptStore::new))
                        .await?,
                )
            }
        };
        let holder = self.replica.clone().unwrap_or_else(|| {
            format!("{}-{}-{}", self.app, std::process::id(), random_id().split_off(26))
        });
        let state = State::new(store, holder, self.lease_ttl, self.timeouts.request);
        let tasks = Tasks::default();
        Ok(Services {
            backlog: Backlog::new(state.clone(), tasks.closing.clone(), scheduler),
            outages: Outages::new(state.clone()),
            bounds: Arc::new(Bounds::new(dir.path(), self.servers(server))),
            audit: AuditTrail::new(self.audit.clone(), dir, state.clone()),
            state,
            transcripts: TimedTranscripts::new(
                transcripts.retention(self.retention).max_failed(self.max_failed),
                self.timeouts.request,
            ),
            broker: ToolInteractions::new(),
            tasks,
            places: Arc::new(Semaphore::new(self.queued_turns.min(Semaphore::MAX_PERMITS))),
            admissions: Slots::new(ADMISSIONS_AT_ONCE),
            secrets: self.secrets(server),
            queues: Default::default(),
            recovery_jobs: Default::default(),
            unwritten: Default::default(),
            budgets: Default::default(),
            last_attempts: Default::default(),
            activities: Default::default(),
            index: Index::new(self.index_bytes, self.embedder.clone()),
            dream_slots: Slots::new(DREAMS_IN_FLIGHT),
            live: Default::default(),
            request_retention: self.request_retention,
        })
    }

    /// Starts the sweep of expired keys, and returns the handle that shuts the runtime down.
    pub(crate) fn begin(&self, services: &Arc<Services>) -> Shutdown {
        sweep::start(services, self.key_retention);
        if let Some(retention) = self.audit_retention {
            sweep::start_on_audit(services, retention);
        }
        Shutdown::new(self.grace)
    }

    fn validate(&self) -> Result<()> {
        let spans = [
            self.timeouts.request,
            self.timeouts.silence,
            self.lease_ttl,
            self.key_retention,
            self.copy_retention,
        ];
        let is_file_name = !self.app.trim().is_empty()
            && !self.app.starts_with('.')
            && !self.app.contains(|c: char| c.is_control() || "/\\:".contains(c));
        let problem = if !is_file_name {
            "the application's name must be usable as a directory name, such as \"my-app\""
        } else if spans.contains(&Duration::ZERO)
            || [self.audit_retention, self.request_retention].contains(&Some(Duration::ZERO))
            || self.turns_in_flight == 0
            || self.queued_turns == 0
        {
            "a timeout or cap of the runtime is zero; give it a positive value"
        } else if self
            .replica
            .as_ref()
            .is_some_and(|name| name.trim().is_empty() || name.contains(char::is_control))
        {
            "the replica's name must be one line of text"
        } else if self.retention != Retention::Keep && self.shares_transcripts() {
            "with a scratch retention, replicas would delete each other's transcripts in this \
             store; use `Retention::Keep`, or a store that only this process uses"
        } else {
            Server::check_added(self.server.as_ref(), &self.added_servers)?;
            return self.providers.iter().try_for_each(Provider::validate);
        };
        Err(Error::new(ErrorKind::InvalidConfig, problem))
    }

    /// Where replicas can share the state, a store that the host gave them is taken as shared too.
    fn shares_transcripts(&self) -> bool {
        let has_replicas = self.state_store.as_ref().is_some_and(|store| store.leases_expire());
        self.transcript_store.as_ref().is_some_and(|store| has_replicas || store.is_shared())
    }

    fn resolve_state_dir(&self) -> Result<PathBuf> {
        let default = || {
            let dirs = directories::BaseDirs::new()?;
            Some(dirs.state_dir().unwrap_or(dirs.data_local_dir()).join(&self.app))
        };
        let named =
            self.state_dir.clone().or_else(|| env::var_os(STATE_DIR_VARIABLE).map(PathBuf::from));
        named.or_else(default).ok_or_else(|| {
            let message = format!("there is no home directory for state; set {STATE_DIR_VARIABLE}");
            Error::new(ErrorKind::InvalidConfig, message)
        })
    }

    fn servers<'a>(&'a self, first: &'a Server) -> impl Iterator<Item = &'a Server> {
        self.added_servers.iter().map(|(_, added)| added).chain([first])
    }

    /// Every key that Letta may send to a provider, which may quote it in an error.
    fn secrets(&self, server: &Server) -> Vec<Secret> {
        let is_secret = |name: &std::ffi::OsStr| {
            name.to_str().is_some_and(|name| name.ends_with("_KEY") || name.ends_with("_TOKEN"))
        };
        let inherited = env::vars_os().filter(|(name, _)| is_secret(name));
        let inherited =
            inherited.filter_map(|(_, value)| value.into_string().ok().map(Secret::new));
        let given = (self.servers(server))
            .flat_map(|server| &server.env)
            .filter(|(name, _)| is_secret(name))
            .map(|(_, value)| value.clone());
        self.providers
            .iter()
            .filter_map(|provider| provider.api_key.clone())
            .chain(given)
            .chain(inherited)
            .collect()
    }
}
