//! The options of the server that a runtime starts or dials.

use std::{collections::HashSet, ffi::OsString, fmt, path::PathBuf, sync::Arc};

use crate::{
    types::error::{Error, ErrorKind, Result},
    util::secret::{Address, Secret},
};

/// Which Letta App Server a [`Runtime`](crate::Runtime) uses: one that it starts, or a remote one.
///
/// An option that doesn't apply to the kind of server is an error when the runtime starts.
///
/// ```
/// use letta_agent::Server;
///
/// let private = Server::local().install_if_missing();
/// let shared = Server::remote("wss://letta.example.com").token("secret");
/// ```
///
/// # Versions of Letta
///
/// | Version | On `PATH` | Named by the host, or remote |
/// |---|---|---|
/// | 0.34.12 and 0.34.98 | used | used |
/// | any other after 0.34.12 | passed over | used, if it speaks protocol 1 |
/// | before 0.34.12 | passed over | `UnsupportedVersion` |
///
/// Any executable but the crate's own install is first asked for its version, which adds a second
/// or two to a start. Before an untested version starts, that is noted in
/// `letta/backend/letta-agent/untested-version`, and older versions are refused from then on.
/// Removing the file lifts the check, at your own risk.
///
/// An untested `letta` on `PATH` is `UnsupportedVersion` where it may have written the state. Set
/// `LETTA_AGENT_CLI=letta` to run it. There are two such cases:
///
/// - With [`use_user_home`](Self::use_user_home), if it is newer than 0.34.12 or doesn't tell its
///   version.
/// - If it is newer than 0.34.12, and the agents are from a release of this crate that recorded no
///   versions. If it never ran on them, start once with it off `PATH`, or with a tested version
///   named.
///
/// | | 0.34.12 | 0.34.98 |
/// |---|---|---|
/// | After the connection breaks during a reply | the conversation goes on in a fork | it goes on as it is |
/// | Broken arguments, with no gateway | are mended silently | fail the turn |
/// | A call of over 2 MB, where a limit allows it | runs | is refused |
/// | A message with over 3 MiB of pictures, in [`history`](crate::Conversation::history) | is there | has a placeholder, since Letta won't send it |
/// | Loading a conversation whose file has over 8 bytes for each token of the window, with no gateway | keeps it whole | forgets its start |
/// | A refused memory change | names the rule that it broke | lists the rules |
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Server {
    pub(crate) url: Option<Address>,
    pub(crate) token: Option<Secret>,
    pub(crate) executable: Option<PathBuf>,
    pub(crate) install: bool,
    pub(crate) progress: Progress,
    pub(crate) user_home: bool,
    pub(crate) clear_env: bool,
    pub(crate) env: Vec<(OsString, Secret)>,
    pub(crate) accept_settings: bool,
    pub(crate) no_gateway: bool,
}

impl Server {
    /// A server that the runtime starts, restarts and stops. This is the default.
    ///
    /// It is private: it has its own home in the state directory and a random token, listens on
    /// loopback only, and has telemetry, updates, skills and hooks off. The executable is the
    /// [one given](Self::executable), else `LETTA_AGENT_CLI`, else `letta` on `PATH` if its
    /// version is a tested one, else an earlier install.
    pub fn local() -> Self {
        Self::default()
    }

    /// A server that is already running, at a `ws://` or `wss://` URL.
    pub fn remote(url: impl Into<String>) -> Self {
        Self { url: Some(Address(url.into())), ..Self::default() }
    }

    /// The bearer token of a remote server.
    pub fn token(self, token: impl Into<String>) -> Self {
        Self { token: Some(Secret::new(token)), ..self }
    }

    /// The `letta` executable to start. It may be newer than the tested versions.
    pub fn executable(self, path: impl Into<PathBuf>) -> Self {
        Self { executable: Some(path.into()), ..self }
    }

    /// Installs [`LETTA_VERSION`](crate::LETTA_VERSION) into the user's cache directory if no tested
    /// Letta is found, with `uv` or else `python3`. Without this, nothing is ever downloaded.
    ///
    /// Two processes can install at once, and a half-finished install is never used.
    pub fn install_if_missing(self) -> Self {
        Self { install: true, ..self }
    }

    /// Calls `report` with a line to show at each step of an install.
    pub fn on_install_progress(self, report: impl Fn(&str) + Send + Sync + 'static) -> Self {
        Self { progress: Progress(Some(Arc::new(report))), ..self }
    }

    /// Starts the server on the user's own Letta home, with their agents, keys and settings.
    ///
    /// No other Letta may run on that home meanwhile: two servers on one directory lose data.
    pub fn use_user_home(self) -> Self {
        Self { user_home: true, ..self }
    }

    /// Sets an environment variable for the started server alone, such as a provider's API key. The
    /// key of a provider that passes the gateway goes to the gateway instead.
    ///
    /// ```
    /// # use letta_agent::Server;
    /// # let key = String::new();
    /// let server = Server::local().env_clear().env("ANTHROPIC_API_KEY", key);
    /// ```
    pub fn env(mut self, name: impl Into<OsString>, value: impl Into<String>) -> Self {
        self.env.push((name.into(), Secret::new(value)));
        self
    }

    /// Keeps the host's environment, and so its API keys, from the started server. It still gets
    /// `PATH`.
    pub fn env_clear(self) -> Self {
        Self { clear_env: true, ..self }
    }

    /// Lets tools run on a model that isn't behind the [gateway](crate::guide::models#the-gateway).
    /// **A tool can then get arguments that the model never finished.** Otherwise, opening an agent
    /// that has tools on such a model is an error.
    ///
    /// A private server then has no gateway. On any server, a provider that is connected
    /// [through one](crate::Provider::through_gateway) stays guarded.
    ///
    /// A state directory can go from one setting to the other at any start. Without a gateway, a
    /// step's last call is still refused if the step reached a
    /// [`max_output_tokens`](crate::ModelSettings::max_output_tokens) that the host set. The manual
    /// lists what else is lost.
    pub fn without_gateway(self) -> Self {
        Self { no_gateway: true, ..self }
    }

    /// Allows built-in tools and working directories on a server that isn't private.
    ///
    /// The crate can't control such a server's settings: its allow rules can run a built-in tool
    /// with no prompt, and its hooks run shell commands.
    ///
    /// Directories are checked and created on the host, so the server has to see the same paths. It
    /// may turn Letta's own dreaming off in a project's `.letta/settings.local.json`.
    pub fn accept_server_settings(self) -> Self {
        Self { accept_settings: true, ..self }
    }

    /// Fails unless each added server has a name of its own, and is not one of the others.
    pub(crate) fn check_added(first: Option<&Self>, added: &[(String, Self)]) -> Result<()> {
        let url =
            |server: &Self| Some(server.url.as_ref()?.0.trim().trim_end_matches('/').to_owned());
        let (mut names, mut urls) = (HashSet::new(), HashSet::<_>::from_iter(first.and_then(url)));
        for (name, server) in added {
            // It becomes a part of a path and of a lease's name.
            let is_plain = |byte: u8| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-' | b'_');
            let problem = if !(1..=64).contains(&name.len()) || !name.bytes().all(is_plain) {
                "needs a name of 1 to 64 of a-z, 0-9, - and _"
            } else if !names.insert(name) {
                "is added twice; give each its own name"
            } else if url(server).is_some_and(|url| !urls.insert(url)) {
                "has the URL of another; add each once"
            } else {
                continue;
            };
            let message = format!("the server {name:?} {problem}");
            return Err(Error::new(ErrorKind::InvalidConfig, message));
        }
        Ok(())
    }

    /// A variable that was set with [`env`](Self::env).
    pub(crate) fn given_variable(&self, name: &str) -> Option<String> {
        let given = self.env.iter().rfind(|(given, _)| given == name);
        given.map(|(_, value)| value.expose().to_owned())
    }

    /// A variable as the started server would see it, unless it is blank.
    pub(crate) fn variable(&self, name: &str) -> Option<String> {
        let inherited = || std::env::var(name).ok().filter(|_| !self.clear_env);
        self.given_variable(name).or_else(inherited).filter(|value| !value.trim().is_empty())
    }
}

#[derive(Clone, Default)]
pub(crate) struct Progress(Option<Report>);

type Report = Arc<dyn Fn(&str) + Send + Sync>;

impl Progress {
    pub(crate) fn report(&self, step: &str) {
        tracing::info!("{step}");
        if let Some(report) = &self.0 {
            report(step);
        }
    }
}

impl fmt::Debug for Progress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if self.0.is_some() { "Some(..)" } else { "None" })
    }
}
