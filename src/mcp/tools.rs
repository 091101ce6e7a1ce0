//! Which of a server's tools an agent gets, and on what terms.

use std::{
    collections::BTreeMap,
    fmt,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{Arc, Mutex},
};

use futures::{FutureExt, future::BoxFuture};
use rmcp::model::Tool as Described;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::{
    McpClient, call,
    listing::{self, Listing},
};
use crate::{
    definition::{AgentDefinitionBuilder, host_tool, tool::Tool},
    tool::{
        Permission, ToolContext, ToolError, callback,
        set::{RegisteredTool, Rule, invalid_tool},
        source::ToolSource,
    },
    types::error::{ErrorKind, Result},
    util::{sync::lock, threads::blocking},
};

type Chooser = Arc<dyn Fn(&Described) -> Option<Permission> + Send + Sync>;
type Adjustment = Arc<dyn Fn(Tool) -> Tool + Send + Sync>;

/// The permissions and options of one server's tools, from [`McpClient::tools`].
///
/// Tools are named here as the server names them. A name that the server doesn't list fails
/// [`build`](AgentDefinitionBuilder::build), so that a slip can't leave a tool under the default.
///
/// ```
/// # use std::time::Duration;
/// # use letta_agent::{Permission, mcp::McpClient};
/// # fn example(files: McpClient) {
/// let tools = files
///     .tools(Permission::Deny)
///     .permission("search_files", Permission::Allow)
///     .adjust("search_files", |tool| tool.idempotent().timeout(Duration::from_secs(120)))
///     .permission("write_file", Permission::Defer);
/// # }
/// ```
///
/// # Permissions
///
/// A tool has the first that applies of [`permission`](Self::permission) or
/// [`permission_when`](Self::permission_when), [`permission_by`](Self::permission_by), and the
/// default. A tool whose schema can't be used is left out, with a `tracing` warning.
///
/// # Lists that change
///
/// The server is asked for its tools at the start of each turn and before each call. A turn waits
/// up to 5 s for that, and then goes on with the last list. The model's tools never change within a
/// turn. A parked call doesn't run if its tool is gone, or if the tool's description, argument
/// schema or hints have changed since.
///
/// # Results
///
/// | What happens | The call is | The model gets |
/// |---|---|---|
/// | a result | `Succeeded` | its text, text resources, links and images; then `structuredContent`, unless it only repeats those |
/// | a result with `isError` | `Failed` | the same |
/// | error -32602, or `isError` for a result that failed its output schema | `Unknown`, since the official SDKs give these after the tool has run | the server's words, and that its effect is unknown |
/// | the server can't be reached, or no longer has the tool | `Failed`, and was not sent | that it did not run |
/// | error -32700, -32600 or -32601 | `Failed` | that it was refused |
/// | any other error, a lost connection, or a result over 64 MiB | `Unknown` | that its effect is unknown |
/// | a cancel or the deadline | `Unknown`, and the server is told to cancel | the same |
///
/// Audio, other binary parts and images over 5 MiB are left out, with a note. A server finds the
/// call's idempotency key in `_meta`, as `letta-agent/idempotency-key`.
#[derive(Clone)]
#[must_use]
pub struct McpTools {
    client: McpClient,
    default: Permission,
    rules: BTreeMap<String, Rule>,
    chooser: Option<Chooser>,
    /// Each for the tool of that name, or for all.
    adjustments: Vec<(Option<String>, Adjustment)>,
}

impl McpTools {
    pub(super) fn new(client: McpClient, default: Permission) -> Self {
        Self { client, default, rules: BTreeMap::new(), chooser: None, adjustments: Vec::new() }
    }

    /// Gives one tool its permission.
    pub fn permission(mut self, tool: impl Into<String>, permission: Permission) -> Self {
        self.rules.insert(tool.into(), Rule::Always(permission));
        self
    }

    /// Lets one tool's permission depend on each call, as
    /// [`tool_when`](AgentDefinitionBuilder::tool_when) does.
    pub fn permission_when<A, F, Fut>(mut self, tool: impl Into<String>, check: F) -> Self
    where
        A: DeserializeOwned,
        F: Fn(A, ToolContext) -> Fut + Send + Sync + 'static,
        Fut: Future<Output = Result<Permission, ToolError>> + Send + 'static,
    {
        self.rules.insert(tool.into(), Rule::Check(callback(check)));
        self
    }

    /// Chooses from the server's description for each tool that has no permission of its own. `None`
    /// leaves it the default. It runs again whenever the list changes.
    ///
    /// Annotations are the server's own claims, and count for nothing unless you use them here.
    ///
    /// ```
    /// # use letta_agent::{Permission, mcp::McpClient};
    /// # fn example(trusted: McpClient) {
    /// let tools = trusted.tools(Permission::Ask).permission_by(|tool| {
    ///     tool.annotations.as_ref()?.read_only_hint?.then_some(Permission::Allow)
    /// });
    /// # }
    /// ```
    pub fn permission_by(
        self,
        choose: impl Fn(&rmcp::model::Tool) -> Option<Permission> + Send + Sync + 'static,
    ) -> Self {
        Self { chooser: Some(Arc::new(choose)), ..self }
    }

    /// Sets any of [`Tool`]'s options on one tool. It runs again whenever the list changes.
    pub fn adjust(
        mut self,
        tool: impl Into<String>,
        adjust: impl Fn(Tool) -> Tool + Send + Sync + 'static,
    ) -> Self {
        self.adjustments.push((Some(tool.into()), Arc::new(adjust)));
        self
    }

    /// The same for every tool. Adjustments apply in the order in which they were added.
    pub fn adjust_all(mut self, adjust: impl Fn(Tool) -> Tool + Send + Sync + 'static) -> Self {
        self.adjustments.push((None, Arc::new(adjust)));
        self
    }

    fn check_names(&self, listing: &Listing) -> Result<()> {
        let adjusted = self.adjustments.iter().filter_map(|(name, _)| name.as_ref());
        let is_unknown = |name: &&String| {
            !listing.tools.contains_key(*name) && !listing.unreadable.contains_key(*name)
        };
        let Some(unknown) = self.rules.keys().chain(adjusted).find(is_unknown) else {
            return Ok(());
        };
        let known: Vec<_> = listing.tools.keys().collect();
        let what = format!("has no tool {unknown:?}; use one of {known:?}");
        Err(self.client.server().error(ErrorKind::InvalidDefinition, what))
    }

    /// The tools that the model is shown. An error among them is the host's mistake.
    fn register_all(&self, listing: &Listing) -> Vec<Result<Arc<RegisteredTool>>> {
        listing.unreadable.iter().for_each(|(tool, why)| self.warn_of(tool, why));
        let register = |described: &Described| {
            let registered = catch_unwind(AssertUnwindSafe(|| self.register(described)));
            registered.unwrap_or_else(|_| {
                Err(invalid_tool(&described.name, "choosing its permission or options panicked"))
            })
        };
        listing.tools.values().map(register).filter_map(Result::transpose).collect()
    }

    fn register(&self, described: &Described) -> Result<Option<Arc<RegisteredTool>>> {
        let name = described.name.as_ref();
        let rule = self.rules.get(name).cloned().unwrap_or_else(|| {
            let chosen = self.chooser.as_ref().and_then(|choose| choose(described));
            Rule::Always(chosen.unwrap_or(self.default))
        });
        if matches!(rule, Rule::Always(Permission::Deny)) {
            return Ok(None);
        }
        let revision = listing::revision(described);
        let mut tool = self.plain_tool(described, &revision);
        if let Err(why) = &tool.schema {
            self.warn_of(name, why);
            return Ok(None);
        }
        for (only, adjust) in &self.adjustments {
            if only.as_ref().is_none_or(|only| only == name) {
                tool = adjust(tool);
            }
        }
        Ok(Some(Arc::new(RegisteredTool { revision: Some(revision), ..host_tool(tool, rule)? })))
    }

    fn plain_tool(&self, described: &Described, revision: &str) -> Tool {
        let name = described.name.to_string();
        let texts = [described.description.as_deref(), described.title.as_deref()];
        let description = texts.into_iter().flatten().find(|text| !text.trim().is_empty());
        let schema = Value::Object((*described.input_schema).clone());
        let target = Arc::new((self.client.clone(), name.clone(), revision.to_owned()));
        let run = move |arguments: Value, cx: ToolContext| {
            let target = Arc::clone(&target);
            async move {
                let (client, name, revision) = &*target;
                call::for_model(client, name, revision, arguments, &cx).await
            }
        };
        Tool::with_schema(self.client.tool_name(&name), description.unwrap_or(&name), schema, run)
    }

    fn warn_of(&self, tool: &str, why: &str) {
        tracing::warn!(server = self.client.name(), tool, why, "an MCP tool is left out");
    }
}

impl fmt::Debug for McpTools {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("McpTools")
            .field("server", &self.client.name())
            .field("default", &self.default)
            .field("rules", &self.rules)
            .finish_non_exhaustive()
    }
}

impl AgentDefinitionBuilder {
    /// Adds an MCP server's tools. Each turn gets those that the server has when the turn begins.
    ///
    /// ```
    /// # use letta_agent::{AgentDefinition, Permission, mcp::McpClient};
    /// # fn example(crm: McpClient) {
    /// let desk = AgentDefinition::builder("desk").mcp(crm.tools(Permission::Ask));
    /// # }
    /// ```
    pub fn mcp(mut self, tools: McpTools) -> Self {
        let name = tools.client.name().to_owned();
        self.sources.push((name, Source::new(tools).map(|source| Arc::new(source) as _)));
        self
    }
}

#[derive(Debug)]
struct Source {
    choice: McpTools,
    /// The tools that were made from a listing, since compiling their schemas takes time.
    made: Mutex<(Arc<Listing>, Vec<Arc<RegisteredTool>>)>,
}

impl Source {
    fn new(choice: McpTools) -> Result<Self> {
        let listing = choice.client.listing();
        choice.check_names(&listing)?;
        let tools = choice.register_all(&listing).into_iter().collect::<Result<_>>()?;
        Ok(Self { choice, made: Mutex::new((listing, tools)) })
    }

    async fn current(&self) -> Vec<Arc<RegisteredTool>> {
        let listing = self.choice.client.listing_for_turn().await;
        let (made_from, tools) = lock(&self.made).clone();
        if Arc::ptr_eq(&made_from, &listing) {
            return tools;
        }
        let (choice, changed) = (self.choice.clone(), Arc::clone(&listing));
        let Ok(made) = blocking(move || Ok(choice.register_all(&changed))).await else {
            return Vec::new();
        };
        let warn = |error: &_| tracing::warn!(%error, "an MCP tool is left out");
        let tools: Vec<_> =
            made.into_iter().filter_map(|tool| tool.inspect_err(warn).ok()).collect();
        *lock(&self.made) = (listing, tools.clone());
        tools
    }
}

impl ToolSource for Source {
    fn tools(&self) -> BoxFuture<'_, Vec<Arc<RegisteredTool>>> {
        self.current().boxed()
    }

    fn lists(&self, name: &str) -> bool {
        let client = &self.choice.client;
        client.listing().tools.keys().any(|tool| client.tool_name(tool) == name)
    }
}
