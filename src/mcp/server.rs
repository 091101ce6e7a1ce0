//! How to reach a server.

use std::{ffi::OsString, fmt, path::PathBuf, time::Duration};

use rmcp::{Peer, RoleClient};

use super::{McpClient, filter::ToolFilter};
use crate::{
    types::error::{Error, ErrorKind, Result},
    util::secret::{Address, Secret},
};

/// An MCP server's name and the way to it.
///
/// The name begins the names that the model sees, so keep it short, and the same between runs.
#[derive(Clone)]
#[must_use]
pub struct McpServer {
    pub(super) name: String,
    pub(super) way: Way,
    pub(super) args: Vec<OsString>,
    pub(super) env: Vec<(String, Secret)>,
    pub(super) directory: Option<PathBuf>,
    pub(super) headers: Vec<(String, Secret)>,
    pub(super) timeout: Duration,
    pub(super) filter: ToolFilter,
}

#[derive(Clone)]
pub(super) enum Way {
    Stdio(PathBuf),
    Http(Address),
    Peer(Peer<RoleClient>),
}

impl McpServer {
    /// A program that the host starts, and speaks to over its standard input and output.
    ///
    /// Of the host's environment it gets only what programs need to run, such as `PATH`, `HOME` and
    /// the locale. It ends with the host, however that ends.
    ///
    /// That is `PATH`, `HOME`, the user's name, the locale, and the paths of temporary files, XDG
    /// folders and CA certificates. Give it anything else with [`env`](Self::env), a proxy too. On
    /// Unix its own children end with it.
    ///
    /// ```
    /// # use letta_agent::mcp::McpServer;
    /// let time = McpServer::stdio("time", "uvx").args(["mcp-server-time"]).env("TZ", "Europe/Oslo");
    /// ```
    pub fn stdio(name: impl Into<String>, program: impl Into<PathBuf>) -> Self {
        Self::new(name.into(), Way::Stdio(program.into()))
    }

    /// A server at a streamable HTTP endpoint.
    ///
    /// ```
    /// # use letta_agent::mcp::McpServer;
    /// # let token = "";
    /// let crm = McpServer::http("crm", "https://crm.example.com/mcp")
    ///     .header("Authorization", format!("Bearer {token}"));
    /// ```
    pub fn http(name: impl Into<String>, url: impl Into<String>) -> Self {
        Self::new(name.into(), Way::Http(Address(url.into())))
    }

    /// A server that the host has connected to itself, as for OAuth or sampling.
    ///
    /// The host keeps the client running; it is never redialled or closed here. Over HTTP, turn
    /// rmcp's `reinit_on_expired_session` off, or its transport may send a call twice.
    pub fn peer(name: impl Into<String>, peer: Peer<RoleClient>) -> Self {
        Self::new(name.into(), Way::Peer(peer))
    }

    fn new(name: String, way: Way) -> Self {
        Self {
            name,
            way,
            args: Vec::new(),
            env: Vec::new(),
            directory: None,
            headers: Vec::new(),
            timeout: Duration::from_secs(60),
            filter: ToolFilter::default(),
        }
    }

    /// Adds arguments for a program.
    pub fn args(mut self, args: impl IntoIterator<Item = impl Into<OsString>>) -> Self {
        self.args.extend(args.into_iter().map(Into::into));
        self
    }

    /// Gives a program an environment variable. Its value is kept out of errors.
    pub fn env(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.env.push((name.into(), Secret::new(value)));
        self
    }

    /// The directory that a program runs in. It is the host's by default.
    pub fn current_dir(self, directory: impl Into<PathBuf>) -> Self {
        Self { directory: Some(directory.into()), ..self }
    }

    /// Adds a header to every HTTP request. Its value is kept out of errors.
    pub fn header(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.headers.push((name.into(), Secret::new(value)));
        self
    }

    /// How long the server may take to start, and to list its tools: 60 s each by default. A call
    /// has its tool's deadline instead.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// The name that it was given.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Starts or dials the server, and lists its tools.
    ///
    /// # Errors
    ///
    /// Each names the server, and for a program that ran, has the end of its standard error.
    ///
    /// - [`InvalidConfig`](ErrorKind::InvalidConfig), if the name, the URL or an option is invalid.
    /// - [`StartFailed`](ErrorKind::StartFailed), if the program can't be run, or ends at once.
    /// - [`Unauthorized`](ErrorKind::Unauthorized), if the server refuses the headers.
    /// - [`Disconnected`](ErrorKind::Disconnected), if it can't be reached or doesn't speak MCP.
    /// - [`Server`](ErrorKind::Server), if it refuses to list its tools.
    /// - [`Timeout`](ErrorKind::Timeout), if it doesn't answer in time.
    pub async fn connect(self) -> Result<McpClient> {
        if let Some(problem) = self.problem() {
            return Err(self.invalid(problem));
        }
        let client = McpClient::new(self);
        client.list_tools().await?;
        Ok(client)
    }

    fn problem(&self) -> Option<&'static str> {
        let has_program_options =
            !self.args.is_empty() || !self.env.is_empty() || self.directory.is_some();
        if self.name.trim().is_empty() {
            Some("its name is blank; give it one")
        } else if self.timeout.is_zero() {
            Some("its timeout is zero; give it a positive one")
        } else if has_program_options && !matches!(self.way, Way::Stdio(_)) {
            Some("only a program takes arguments, variables or a directory; remove them")
        } else if !self.headers.is_empty() && !matches!(self.way, Way::Http(_)) {
            Some("only a URL takes headers; remove them")
        } else if self.env.iter().any(|(name, _)| name.is_empty() || name.contains('=')) {
            Some("the name of one of its variables is empty or has `=` in it; correct it")
        } else {
            None
        }
    }

    pub(super) fn invalid(&self, problem: &str) -> Error {
        self.error(ErrorKind::InvalidConfig, format_args!("is invalid: {problem}"))
    }

    /// An error that names the server, without the secrets that the server or HTTP may quote.
    pub(super) fn error(&self, kind: ErrorKind, what: impl fmt::Display) -> Error {
        let mut secrets: Vec<_> =
            self.env.iter().chain(&self.headers).map(|(_, value)| value.clone()).collect();
        let tokens = self.headers.iter().filter_map(|(_, value)| value.expose().rsplit_once(' '));
        secrets.extend(tokens.map(|(_, token)| Secret::new(token)));
        if let Way::Http(Address(url)) = &self.way {
            secrets.extend(url.split_once('?').map(|(_, query)| Secret::new(query)));
        }
        let what = Error::new(kind, what.to_string()).redacted(&secrets);
        Error::new(kind, format!("the MCP server {:?} {what}", self.name))
    }
}

// Only the name, since a command line or a URL often holds a key.
impl fmt::Debug for McpServer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("McpServer").field("name", &self.name).finish_non_exhaustive()
    }
}
