//! Drives the user's own Letta Code over stdio, with no App Server and no port.
//!
//! A [`Session`] takes the same [`Input`](crate::Input) as a conversation, and has the same events,
//! outcomes, prompts, host tools and rules for keys. **Calls that its [`PermissionMode`] or Letta's
//! settings allow run with no prompt, and a working directory is no sandbox.**
//!
//! ```no_run
//! use letta_agent::headless::{Headless, PermissionMode, SessionOptions};
//! use letta_agent::{Input, Runtime};
//!
//! # async fn example() -> letta_agent::Result<()> {
//! let letta = Headless::start(Runtime::builder("my-queue").allow_directory("~/src")).await?;
//! let options = SessionOptions::new().permission_mode(PermissionMode::AcceptEdits);
//! let session = letta.create("~/src/app", options).await?;
//! let reply = session.send(Input::text("Fix the typos.").key("job-17")).await?.text().await?;
//! println!("{}: {reply}", session.id());
//! letta.shutdown().await
//! # }
//! ```
//!
//! The [manual](crate::guide::workspaces#driving-the-users-own-letta-code) says what this mode
//! doesn't protect. Don't use one session from two hosts, or from a host and a terminal, at the
//! same time.
//!
//! [`Headless::sessions`] lists the user's sessions, and [`Headless::resume_in`] opens one that was
//! begun in Letta Code itself.
//!
//! # Tools and prompts
//!
//! The model gets the built-in tools and the host's, but not Letta's skills, subagents or
//! schedules. Calls that the mode doesn't allow go to [`Headless::interactions`], and are denied if
//! nobody is connected. Only those are refused for reaching the state directory.
//! [`Prompt::defer`](crate::Prompt::defer) denies a call.
//!
//! # The user's home
//!
//! The crate changes none of the user's settings. `LETTA_API_KEY` and `LETTA_BASE_URL` from the
//! `env` object of `~/.letta/settings.json` go to Letta Code alone, and the real environment wins.
//! A missing or broken file is skipped. [`SessionOptions::cloud`] has not been tested against Letta
//! Cloud.
//!
//! # Processes
//!
//! | Event | What happens |
//! |---|---|
//! | No start within 90 s, or no answer to a control request within 30 s | `StartFailed`, with the end of its output |
//! | A cancel | an interrupt, and a signal if that is unanswered for 2 s |
//! | The process or the host dies in a turn | The turn is `Interrupted`, and [`Headless::unfinished_turns`] lists it. |
//! | A cancel, an exit, or a change of mode or tools | The next turn starts a new process. |
//!
//! A command that runs with no prompt moves to the background after 10 s, or at once if the model
//! asks. When it ends, Letta would start a turn that nobody sent, so the crate stops that turn and
//! replaces the process. A turn that is sent at that very moment is `Interrupted`. Commands that a
//! person approved stay in the foreground.
//!
//! # Testing
//!
//! A [`Server::local`] gives Letta Code a private home, with hooks, mods and dreaming off.
//!
//! ```no_run
//! use letta_agent::headless::{Headless, SessionOptions};
//! use letta_agent::testing::{Reply, ScriptedModel, local_server};
//!
//! # async fn test(temp: &std::path::Path) -> letta_agent::Result<()> {
//! let model = ScriptedModel::with_replies([Reply::text("Done.")]).await?;
//! let server = local_server().await?.env("LMSTUDIO_BASE_URL", model.base_url());
//! let builder = letta_agent::Runtime::builder("test").state_dir(temp.join("state"));
//! let letta = Headless::start(builder.server(server).allow_directory(temp)).await?;
//! let options = SessionOptions::new().model(ScriptedModel::VISION_MODEL);
//! let session = letta.create(temp.join("project"), options).await?;
//! assert_eq!(session.send("Go").await?.text().await?, "Done.");
//! letta.shutdown().await
//! # }
//! ```

mod files;
mod launch;
mod options;
mod session;

use std::{
    collections::HashMap,
    fmt,
    path::{Path, PathBuf},
    sync::Arc,
};

pub use self::{
    files::SessionInfo,
    options::{PermissionMode, SessionOptions},
    session::Session,
};
use self::{
    launch::{Launch, LettaCode},
    session::Slot,
};
use crate::{
    letta::{
        Server,
        process::session_id::{self, SessionId},
    },
    runtime::{RuntimeBuilder, Shutdown, UnfinishedTurn, unfinished},
    store::state::keys::{self, CONVERSATIONS},
    tool::prompts::ToolInteractions,
    turn::Services,
    types::error::{Error, ErrorKind, Result},
    util::{slots::Slots, sync::Registry, threads::blocking, workspace::Allowlist},
};

/// Letta Code plus the stores: what a [`Runtime`](crate::Runtime) is to an App Server. It is cheap
/// to clone.
///
/// ```
/// # use letta_agent::{Runtime, headless::Headless};
/// # async fn example() -> letta_agent::Result<()> {
/// let letta = Headless::start(Runtime::builder("my-queue").allow_directory("~/src")).await?;
/// for session in letta.sessions().await? {
///     println!("{}", session.id);
/// }
/// letta.shutdown().await?;
/// # Ok(()) }
/// ```
///
/// # Errors
///
/// Its methods, and those of a [`Session`], share the [errors of a runtime](crate::Runtime#errors)
/// that concern stores, leases and shutdown.
#[derive(Clone)]
pub struct Headless(Arc<Shared>);

struct Shared {
    services: Arc<Services>,
    letta: LettaCode,
    directories: Allowlist,
    slots: Registry<String, Slot>,
    /// Caps the turns in flight, in all sessions together.
    in_flight: Arc<Slots>,
    /// Letta numbers a new conversation from what it finds on disk, so two at once would collide.
    creating: tokio::sync::Mutex<()>,
    shutdown: Shutdown,
}

impl Drop for Shared {
    fn drop(&mut self) {
        self.services.tasks.closing.cancel();
        self.services.broker.close();
    }
}

impl Headless {
    /// Opens the builder's stores and finds Letta Code. No process runs until a session does.
    ///
    /// If the builder names no server, Letta Code runs in the user's own home, with their agents,
    /// keys and settings. With a [`Server::local`] it gets a private home in the state directory,
    /// unless that server is told to [use the user's](Server::use_user_home). A remote or added server and
    /// [providers](RuntimeBuilder::provider) are refused.
    ///
    /// # Errors
    ///
    /// - [`InvalidConfig`](ErrorKind::InvalidConfig), for an option, a remote server or a provider.
    /// - [`Busy`](ErrorKind::Busy), if another process has the state directory.
    /// - [`LettaNotFound`](ErrorKind::LettaNotFound), [`MissingProgram`](ErrorKind::MissingProgram)
    ///   or [`InstallFailed`](ErrorKind::InstallFailed).
    pub async fn start(builder: RuntimeBuilder) -> Result<Self> {
        if builder.has_providers() {
            let message = "headless mode uses Letta Code's own providers; connect one with `letta \
                           connect`, or give its variable to `Server::env`";
            return Err(Error::new(ErrorKind::InvalidConfig, message));
        }
        if builder.has_added_servers() {
            let message = "headless mode has a process for each session; add no servers";
            return Err(Error::new(ErrorKind::InvalidConfig, message));
        }
        let (dir, directories) = builder.prepare().await?;
        let server = builder.server_or(|| Server::local().use_user_home());
        let letta = LettaCode::find(server, dir.clone()).await?;
        let services = builder.services(dir, letta.server(), None).await?;
        let services = Arc::new(services);
        Ok(Self(Arc::new(Shared {
            shutdown: builder.begin(&services),
            services,
            letta,
            directories,
            slots: Registry::default(),
            in_flight: builder.slots(),
            creating: Default::default(),
        })))
    }

    /// Starts a new conversation in a working directory, which is created if it is missing and must
    /// lie within the [allowlist](RuntimeBuilder::allow_directory). Keep its [id](Session::id).
    ///
    /// ```
    /// # use letta_agent::{headless::Headless, headless::SessionOptions};
    /// # async fn example(letta: Headless) -> letta_agent::Result<()> {
    /// let session = letta.create("~/src/app", SessionOptions::new()).await?;
    /// let id_to_resume_by = session.id().to_owned();
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// - [`InvalidInput`](ErrorKind::InvalidInput) or
    ///   [`InvalidDefinition`](ErrorKind::InvalidDefinition), for the options, their tools or their
    ///   limits.
    /// - [`DirectoryRefused`](ErrorKind::DirectoryRefused), if `dir` is invalid or outside the
    ///   allowlist.
    /// - [`NotFound`](ErrorKind::NotFound), if Letta doesn't have the agent that the options name.
    /// - [`InvalidConfig`](ErrorKind::InvalidConfig), if the home is private and Letta's settings
    ///   turn dreaming on, or if there are host tools and the server isn't
    ///   [without a gateway](Server::without_gateway).
    /// - [`StartFailed`](ErrorKind::StartFailed), if Letta Code exits or isn't ready in time.
    pub async fn create(&self, dir: impl AsRef<Path>, options: SessionOptions) -> Result<Session> {
        self.open(None, dir.as_ref().to_owned(), options).await
    }

    /// Goes on with a conversation in its remembered directory, which is checked against the
    /// allowlist again. It settles a turn that a crash left unfinished.
    ///
    /// ```
    /// # use letta_agent::{headless::Headless, headless::SessionOptions};
    /// # async fn example(letta: Headless, id: &str) -> letta_agent::Result<()> {
    /// let session = letta.resume(id, SessionOptions::new()).await?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// Those of [`resume_in`](Self::resume_in), and [`NotFound`](ErrorKind::NotFound) if no
    /// directory is remembered.
    pub async fn resume(&self, id: &str, options: SessionOptions) -> Result<Session> {
        let id = SessionId::parse(id)?;
        let record = self.0.services.state.get(&keys::conversation(&id.address()?)).await?;
        let dir = record.and_then(|record| record.directory).ok_or_else(|| {
            let message = format!("no directory is remembered for {id}; name one with `resume_in`");
            Error::new(ErrorKind::NotFound, message)
        })?;
        self.open(Some(id), dir, options).await
    }

    /// Like [`resume`](Self::resume), in a directory that is remembered from now on. This also
    /// opens a conversation that was begun in Letta Code itself.
    ///
    /// # Errors
    ///
    /// Those of [`create`](Self::create), and:
    ///
    /// - [`InvalidInput`](ErrorKind::InvalidInput), if `id` isn't a session's id.
    /// - [`NotFound`](ErrorKind::NotFound), if Letta has no such session.
    /// - [`Busy`](ErrorKind::Busy), if another replica is at work in it, or a turn is running with
    ///   options that need another process.
    pub async fn resume_in(
        &self,
        id: &str,
        dir: impl AsRef<Path>,
        options: SessionOptions,
    ) -> Result<Session> {
        self.open(Some(SessionId::parse(id)?), dir.as_ref().to_owned(), options).await
    }

    async fn open(
        &self,
        id: Option<SessionId>,
        dir: PathBuf,
        options: SessionOptions,
    ) -> Result<Session> {
        let (shared, tools) = (Arc::clone(&self.0), options.validate()?);
        shared.letta.admit(&tools)?;
        let open = async move {
            let launch = Launch::new(shared.directories.admit(&dir).await?, tools, &options);
            let (id, started) = match id {
                Some(id) => (id, None),
                None => {
                    let _alone = shared.creating.lock().await;
                    let process =
                        shared.letta.start(None, &launch, &options, &shared.services).await?;
                    (process.ready().await?, Some(process))
                }
            };
            Session::open(shared, id, launch, options, started).await
        };
        self.0.services.tasks.finish(open).await
    }

    /// The conversations that Letta Code has transcripts of, and those that this host has opened,
    /// the most recently active first.
    pub async fn sessions(&self) -> Result<Vec<SessionInfo>> {
        let root = self.0.letta.transcript_root();
        let listed = blocking(move || Ok(files::transcripts(&root))).await?;
        let mut by_id: HashMap<_, _> =
            listed.into_iter().map(|info| (info.id.clone(), info)).collect();
        for record in
            self.0.services.state.get_all(&CONVERSATIONS.of_agent(&session_id::agent())).await?
        {
            let id = record.address.key.to_string();
            let info = by_id.entry(id.clone()).or_insert_with(|| SessionInfo::new(id));
            (info.directory, info.last_active) =
                (record.directory, info.last_active.or(Some(record.created)));
        }
        let mut sessions: Vec<_> = by_id.into_values().collect();
        sessions.sort_by(|a, b| (b.last_active, &a.id).cmp(&(a.last_active, &b.id)));
        Ok(sessions)
    }

    /// The turns that were interrupted or never sent, just as
    /// [`Runtime::unfinished_turns`](crate::Runtime::unfinished_turns) lists them. A session's id
    /// is in `origin.conversation`.
    pub async fn unfinished_turns(&self) -> Result<Vec<UnfinishedTurn>> {
        unfinished::list(&self.0.services).await
    }

    /// Takes a turn that has been dealt with off that list.
    pub async fn dismiss(&self, turn: &UnfinishedTurn) -> Result<()> {
        unfinished::dismiss(&self.0.services, turn).await
    }

    /// The broker that hands all sessions' approvals to the host.
    pub fn interactions(&self) -> &ToolInteractions {
        &self.0.services.broker
    }

    /// Shuts down just as [`Runtime::shutdown`](crate::Runtime::shutdown) does.
    pub async fn shutdown(&self) -> Result<()> {
        let shared = Arc::clone(&self.0);
        self.0.shutdown.run(&self.0.services, async move { shared.letta.close().await }).await
    }
}

impl fmt::Debug for Headless {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Headless")
            .field("replica", &self.0.services.state.holder())
            .finish_non_exhaustive()
    }
}
