//! The way to one server, which outlives any one connection.

use std::{
    fmt,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, AtomicU64, Ordering},
    },
    time::Duration,
};

use rmcp::ServiceError;
use serde_json::Value;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::{
    McpServer, McpTools, call,
    connection::{Connection, cause},
    listing::Listing,
    name,
};
use crate::{
    tool::{Permission, ToolError},
    types::error::{Error, ErrorKind, Result},
    util::sync::lock,
};

/// How long a turn waits for a server's list before it goes on with the last one.
const TURN_PATIENCE: Duration = Duration::from_secs(5);

/// A connected MCP server. Clones share the connection, and any number of agents can use it.
///
/// A server that has died or lost its session is restarted or redialled when it is next needed. A
/// program ends at [`close`](Self::close), or when the last clone and the last definition that uses
/// it are dropped.
#[derive(Clone)]
pub struct McpClient(Arc<Inner>);

struct Inner {
    server: McpServer,
    /// Held for a whole check, so that a program never runs twice at once.
    link: tokio::sync::Mutex<Link>,
    checks_begun: AtomicU64,
    /// Whether a turn has waited in vain for the check under way, which spares later turns the wait.
    is_overdue: AtomicBool,
    /// Replaced only by one that differs, so the same pointer means the same tools.
    listing: Mutex<Arc<Listing>>,
    closed: CancellationToken,
}

#[derive(Default)]
struct Link {
    /// Each call holds a clone while it runs.
    connection: Option<Arc<Connection>>,
    /// Why the last check failed.
    failure: Option<Error>,
}

impl McpClient {
    pub(super) fn new(server: McpServer) -> Self {
        Self(Arc::new(Inner {
            server,
            link: Default::default(),
            checks_begun: AtomicU64::new(0),
            is_overdue: AtomicBool::new(false),
            listing: Mutex::default(),
            closed: CancellationToken::new(),
        }))
    }

    /// The server's name.
    pub fn name(&self) -> &str {
        &self.0.server.name
    }

    /// Its tools for [an agent](crate::AgentDefinitionBuilder::mcp). `default` is the permission of
    /// each that isn't given another, **those that the server adds later included**. With
    /// [`Deny`](Permission::Deny), the model is shown only those that you choose.
    pub fn tools(&self, default: Permission) -> McpTools {
        McpTools::new(self.clone(), default)
    }

    /// The name that the model, prompts, outcomes and [`Input::only_tools`](crate::Input::only_tools)
    /// know one of the server's tools by.
    ///
    /// It is `server__tool`, or a likeness that ends in a hash where that would be invalid, too long
    /// or ambiguous. The same two names always give the same one.
    pub fn tool_name(&self, tool: &str) -> String {
        name::shown(self.name(), tool)
    }

    /// Asks the server for its tools, and returns them as it describes them, sorted by name.
    ///
    /// # Errors
    ///
    /// As for [`McpServer::connect`], and [`ShutDown`](ErrorKind::ShutDown) once it is closed.
    pub async fn list_tools(&self) -> Result<Vec<rmcp::model::Tool>> {
        self.check().await?;
        Ok(self.listing().tools.values().cloned().collect())
    }

    /// Calls a tool for the host itself, with no permission, journal or audit, and returns its text.
    /// It is sent once, and waits for the server's [timeout](McpServer::timeout).
    ///
    /// ```
    /// # use letta_agent::{ToolError, mcp::McpClient};
    /// # async fn example(git: McpClient) -> Result<(), ToolError> {
    /// let status = git.call("git_status", serde_json::json!({"repo_path": "."})).await?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// What the tool would fail with in a turn, so that `?` works within another tool.
    pub async fn call(&self, tool: &str, arguments: Value) -> Result<String, ToolError> {
        call::for_host(self, tool, arguments).await
    }

    /// Ends the session, and returns when a program is gone. Calls that are running become unknown,
    /// and later ones fail, so shut the runtime down first.
    pub async fn close(&self) {
        self.0.closed.cancel();
        let mut link = self.0.link.lock().await;
        if let Some(connection) = link.connection.take() {
            connection.close().await;
        }
    }

    pub(super) fn server(&self) -> &McpServer {
        &self.0.server
    }

    /// The tools as they were at the last check that worked.
    pub(super) fn listing(&self) -> Arc<Listing> {
        Arc::clone(&lock(&self.0.listing))
    }

    /// The tools for a turn, which a dead or slow server mustn't hold up.
    pub(super) async fn listing_for_turn(&self) -> Arc<Listing> {
        if !self.0.is_overdue.load(Ordering::SeqCst) {
            let problem = match timeout(TURN_PATIENCE, self.check()).await {
                Ok(checked) => checked.err(),
                Err(_) => {
                    self.0.is_overdue.store(true, Ordering::SeqCst);
                    // The check may have just ended. This one clears the mark in any case.
                    drop(self.check());
                    Some(self.0.server.error(ErrorKind::Timeout, "is slow to list its tools"))
                }
            };
            if let Some(error) = problem {
                tracing::warn!(%error, "the turn goes on with the last list of tools");
            }
        }
        self.listing()
    }

    /// A connection that has listed the tools since this was called. Callers that wait together
    /// share one listing, and it goes on without them, so a short deadline can't abort a restart.
    pub(super) fn check(&self) -> impl Future<Output = Result<Arc<Connection>>> + use<> {
        let (inner, asked_at) = (Arc::clone(&self.0), self.0.checks_begun.load(Ordering::SeqCst));
        let checking = tokio::spawn(async move {
            let mut link = inner.link.lock().await;
            if inner.checks_begun.load(Ordering::SeqCst) == asked_at {
                inner.checks_begun.fetch_add(1, Ordering::SeqCst);
                let checked = inner.closed.run_until_cancelled(inner.relist(&mut link)).await;
                link.failure = checked.and_then(Result::err);
            }
            inner.is_overdue.store(false, Ordering::SeqCst);
            match (&link.failure, &link.connection) {
                (Some(failure), _) => Err(failure.clone()),
                (None, Some(connection)) if !inner.closed.is_cancelled() => {
                    Ok(Arc::clone(connection))
                }
                _ => Err(inner.server.error(ErrorKind::ShutDown, "was closed; connect again")),
            }
        });
        async move { checking.await.unwrap_or_else(|_| Err(Error::shut_down())) }
    }
}

impl Inner {
    /// Lists the tools, on a new connection if the one that there is fails to.
    async fn relist(&self, link: &mut Link) -> Result<()> {
        if let Some(connection) = &link.connection {
            let Err((kind, what)) = self.list(connection).await else { return Ok(()) };
            let is_in_use = Arc::strong_count(connection) > 1;
            let is_child = connection.child.is_some();
            // A program may be silent because it is busy with a call, which a restart would cut off.
            if is_in_use && is_child && kind != ErrorKind::Disconnected {
                return Err(self.server.error(kind, what));
            }
            // A call keeps its HTTP session, which ends when the call drops it.
            let last_words = if is_child { connection.close().await } else { String::new() };
            let error = self.server.error(kind, what + &last_words);
            tracing::warn!(%error, "connecting to an MCP server again");
            link.connection = None;
        }
        let connection = Connection::open(&self.server).await?;
        if let Err((kind, what)) = self.list(&connection).await {
            return Err(self.server.error(kind, what + &connection.close().await));
        }
        link.connection = Some(Arc::new(connection));
        Ok(())
    }

    async fn list(&self, connection: &Connection) -> Result<(), (ErrorKind, String)> {
        let limit = self.server.timeout;
        let listing = timeout(limit, Listing::fetch(&connection.peer, &self.server))
            .await
            .map_err(|_| (ErrorKind::Timeout, format!("didn't list its tools within {limit:?}")))?
            .map_err(|error| {
                let kind = match error {
                    ServiceError::TransportClosed | ServiceError::TransportSend(_) => {
                        ErrorKind::Disconnected
                    }
                    _ => ErrorKind::Server,
                };
                (kind, format!("didn't list its tools ({})", cause(&error)))
            })?;
        let mut known = lock(&self.listing);
        if **known != listing {
            *known = Arc::new(listing);
        }
        Ok(())
    }
}

impl fmt::Debug for McpClient {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("McpClient").field(&self.0.server).finish()
    }
}
