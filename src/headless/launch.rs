//! The user's Letta Code: where it is, and how to run it.

use std::{env, ffi::OsString, path::PathBuf, sync::Arc};

use tokio_util::{sync::CancellationToken, task::TaskTracker};

use super::{PermissionMode, SessionOptions, files};
use crate::{
    letta::{
        Server,
        process::{
            home::Home,
            install,
            session_id::SessionId,
            stdio::{Process, Startup},
            versions,
        },
    },
    tool::set::Toolset,
    turn::Services,
    types::error::{Error, ErrorKind, Result},
    util::{fs::PrivateDir, secret::Secret, threads::blocking},
};

#[derive(Debug)]
pub(super) struct LettaCode {
    server: Server,
    executable: PathBuf,
    home: Home,
    processes: TaskTracker,
    stop: CancellationToken,
}

/// What a process can't change once it runs.
#[derive(Clone, Debug)]
pub(super) struct Launch {
    pub directory: PathBuf,
    pub mode: PermissionMode,
    pub model: Option<String>,
    pub tools: Toolset,
}

impl Launch {
    pub(super) fn new(directory: PathBuf, tools: Toolset, options: &SessionOptions) -> Self {
        Self { directory, mode: options.mode, model: options.model.clone(), tools }
    }

    /// Whether a process that was started like this will do for `wanted`.
    pub(super) fn serves(&self, wanted: &Self) -> bool {
        let tools =
            |launch: &Self| (launch.tools.digest().to_owned(), launch.tools.names(|_| true));
        (&self.directory, self.mode) == (&wanted.directory, wanted.mode)
            && (wanted.model.is_none() || self.model == wanted.model)
            && tools(self) == tools(wanted)
    }
}

impl LettaCode {
    pub(super) async fn find(mut server: Server, state_dir: PrivateDir) -> Result<Self> {
        if server.url.is_some() || server.token.is_some() {
            let message = "headless mode starts Letta Code itself; use `Server::local`";
            return Err(Error::new(ErrorKind::InvalidConfig, message));
        }
        let home = Home::open_headless(state_dir, &server).await?;
        let executable = install::locate(&server, &home).await?;
        install::require_git().await?;
        let settings = home.letta_dir().join("settings.json");
        for (name, value) in blocking(move || Ok(files::credentials(&settings))).await? {
            if variable(&server, name).is_none() {
                server.env.push((name.into(), Secret::new(value)));
            }
        }
        versions::admit(&home, &executable, &server).await?;
        let (processes, stop) = <(TaskTracker, CancellationToken)>::default();
        Ok(Self { server, executable, home, processes, stop })
    }

    /// The server's options, now with the credentials from Letta's settings.
    pub(super) fn server(&self) -> &Server {
        &self.server
    }

    /// Headless mode has no gateway, so only Letta Code's own tools run unless the host says so.
    pub(super) fn admit(&self, tools: &Toolset) -> Result<()> {
        let own = tools.iter().find(|tool| !tool.is_builtin() && !self.server.no_gateway);
        let Some(tool) = own else { return Ok(()) };
        let message = format!(
            "headless mode has no gateway, so the tool {:?} could get arguments that the model never \
             finished. Use a `Runtime`; or leave out host tools and typed results; or accept that with \
             `Server::without_gateway`, as in `Server::local().use_user_home().without_gateway()`",
            tool.name
        );
        Err(Error::new(ErrorKind::InvalidConfig, message))
    }

    pub(super) fn transcript_root(&self) -> PathBuf {
        variable(&self.server, "LETTA_TRANSCRIPT_ROOT")
            .map_or_else(|| self.home.letta_dir().join("transcripts"), PathBuf::from)
    }

    /// Starts a process for `session`, or for a new one.
    pub(super) async fn start(
        &self,
        session: Option<&SessionId>,
        launch: &Launch,
        options: &SessionOptions,
        services: &Arc<Services>,
    ) -> Result<Process> {
        // The executable may have been replaced since the last one, and a session doesn't tell.
        let admit = versions::admit(&self.home, &self.executable, &self.server);
        let version = self.stop.run_until_cancelled(admit).await.ok_or_else(Error::shut_down)??;
        versions::record(&self.home, version.as_ref()).await?;
        let startup = Startup {
            command: self.command(session, launch, options),
            tools: launch.tools.registration(),
            start_timeout: options.start_timeout,
            control_timeout: options.control_timeout,
            forbids_dreaming: self.home.is_private(),
            secrets: services.secrets.clone(),
        };
        Ok(Process::spawn(startup, &self.processes, self.stop.child_token()))
    }

    // There is no `--reflection-trigger`: Letta would write it into the project and the user's
    // global settings.
    fn command(
        &self,
        session: Option<&SessionId>,
        launch: &Launch,
        options: &SessionOptions,
    ) -> tokio::process::Command {
        let mut command = self.home.command(&self.executable, &self.server);
        command
            .current_dir(&launch.directory)
            .env("USER_CWD", &launch.directory)
            // Letta would note the session in the project's `.letta`.
            .env("LETTA_DISABLE_SESSION_PERSIST", "1")
            .args(["-p", "--backend", if options.cloud { "cloud" } else { "local" }])
            .args(["--input-format", "stream-json", "--output-format", "stream-json"])
            .args(["--include-partial-messages", "--no-skills"])
            .args(["--permission-mode", launch.mode.flag()])
            .args(["--tools", &launch.tools.names(|_| true).join(",")]);
        command.args(launch.model.iter().flat_map(|model| ["--model", model]));
        match (session, &options.agent) {
            (Some(id), _) if id.conversation.as_str() == "default" => {
                command.args(["--conversation", "default", "--agent", id.agent.as_str()])
            }
            (Some(id), _) => command.args(["--conversation", id.conversation.as_str()]),
            (None, Some(agent)) => command.args(["--new", "--agent", agent]),
            (None, None) => command.arg("--new-agent"),
        };
        command
    }

    /// Stops every process, and returns when they are gone.
    pub(super) async fn close(&self) {
        self.stop.cancel();
        self.processes.close();
        self.processes.wait().await;
    }
}

/// One of Letta's variables, as the child gets it.
fn variable(server: &Server, name: &str) -> Option<OsString> {
    let given = server.env.iter().rfind(|(given, _)| given == name);
    let inherited = || env::var_os(name).filter(|_| server.user_home && !server.clear_env);
    given.map(|(_, value)| value.expose().into()).or_else(inherited).filter(|v| !v.is_empty())
}
