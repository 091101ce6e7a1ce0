//! The root handle: it opens the stores and the links, and starts the background work.
//!
//! That work is the scheduler of all that waits, and the sweep of expired keys. Neither keeps an idle
//! runtime alive. Shutdown happens once, in this order: turns, prompts, Letta, and then the stores.

mod actions;
mod builder;
mod data;
mod health;
mod inbox;
mod inventory;
mod outbox;
mod queue_depths;
mod serve;
mod shutdown;
mod sweep;
pub(crate) mod unfinished;

use std::{fmt, sync::Arc};

pub use actions::Action;
pub use builder::RuntimeBuilder;
pub use inbox::Inbox;
pub use outbox::Outbox;
use serde_json::Value;
pub(crate) use shutdown::Shutdown;
pub use unfinished::UnfinishedTurn;

use crate::{
    agent::{Agent, binding::Create, registry},
    conversation::{decisions, inner::RuntimeInner},
    definition::AgentDefinition,
    store::state::keys::PARKED,
    tool::prompts::ToolInteractions,
    types::{
        approval::Approval,
        budget::Budget,
        error::Result,
        ids::{AgentAddress, LettaAgentId},
    },
};

/// The links to one or more Letta App Servers, plus the stores. It is cheap to clone.
///
/// If a server or its link dies, it is restarted or redialled, and all handles stay valid. Call
/// [`shutdown`](Self::shutdown) at the end. Dropping every handle also stops a started server, once
/// the running turns have ended.
///
/// ```
/// # use letta_agent::{AgentDefinition, Runtime};
/// # async fn example(definition: AgentDefinition) -> letta_agent::Result<()> {
/// let runtime = Runtime::builder("my-app").start().await?;
/// let chat = runtime.open(definition).await?.conversation("main").await?;
/// println!("{}", chat.send("Hello").await?.text().await?);
/// runtime.shutdown().await?;
/// # Ok(()) }
/// ```
///
/// # Errors
///
/// A method lists only the errors that are its own. These are common to a runtime and to the
/// handles that come from it:
///
/// - [`Disconnected`](crate::ErrorKind::Disconnected), [`Timeout`](crate::ErrorKind::Timeout) or
///   [`Server`](crate::ErrorKind::Server), if Letta is needed and is unreachable, doesn't answer or
///   refuses.
/// - [`Store`](crate::ErrorKind::Store), [`StoreUnavailable`](crate::ErrorKind::StoreUnavailable),
///   [`Corrupt`](crate::ErrorKind::Corrupt) or [`NewerFormat`](crate::ErrorKind::NewerFormat), if a
///   store fails or holds a record that can't be read.
/// - [`LeaseLost`](crate::ErrorKind::LeaseLost), if a lease ran out in the middle of a change.
/// - [`ShutDown`](crate::ErrorKind::ShutDown), once [`shutdown`](Self::shutdown) has begun.
#[derive(Clone)]
pub struct Runtime {
    pub(crate) inner: Arc<RuntimeInner>,
    shutdown: Shutdown,
    probes: Arc<health::Probes>,
}

impl Runtime {
    /// Starts configuring a runtime. The application's name names the default state directory.
    pub fn builder(app_name: impl Into<String>) -> RuntimeBuilder {
        RuntimeBuilder::new(app_name.into())
    }

    /// The agent of this definition: created the first time, and the same one ever after.
    ///
    /// It checks that the model is available, or a fallback if the model's provider is down. It
    /// applies a changed name, model or instructions, though a running turn keeps its model. If
    /// its server lacks the agent, that is restored from the store. An agent that exists opens even
    /// while Letta or its provider is down.
    ///
    /// ```
    /// # use letta_agent::{AgentDefinition, Runtime};
    /// # async fn example(runtime: Runtime) -> letta_agent::Result<()> {
    /// let helper = AgentDefinition::builder("helper").model("ollama/qwen3").instructions("Help.");
    /// let agent = runtime.open(helper.build()?).await?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// - [`UnknownModel`](crate::ErrorKind::UnknownModel), with the models that there are, or
    ///   [`ModelUnreachable`](crate::ErrorKind::ModelUnreachable).
    /// - [`AgentMissing`](crate::ErrorKind::AgentMissing), if its server doesn't have an agent that the
    ///   store has yet to [take in](Self::take_in_agents).
    /// - [`InvalidConfig`](crate::ErrorKind::InvalidConfig), if the server's settings don't fit the
    ///   definition's memory or built-in tools, or such an agent is on a server that
    ///   wasn't [added](RuntimeBuilder::add_server).
    /// - [`InvalidDefinition`](crate::ErrorKind::InvalidDefinition), if an older Letta may have a
    ///   tool with the name of one of its tools.
    /// - [`Busy`](crate::ErrorKind::Busy), if the agent has to be created or changed, and its
    ///   [lease](Agent::identity_lease) stays taken.
    pub async fn open(&self, definition: AgentDefinition) -> Result<Agent> {
        self.bind(definition, None, None).await
    }

    /// Like [`open`](Self::open), but each tenant gets an agent, and so a memory, of their own.
    /// The key is any text of 1 to 256 bytes.
    ///
    /// ```
    /// # use letta_agent::{AgentDefinition, Runtime};
    /// # async fn example(runtime: Runtime, definition: AgentDefinition) -> letta_agent::Result<()> {
    /// let agent = runtime.open_for(definition, "customer-42").await?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// Those of [`open`](Self::open), and [`InvalidInput`](crate::ErrorKind::InvalidInput) for the
    /// key.
    pub async fn open_for(
        &self,
        definition: AgentDefinition,
        tenant_key: impl AsRef<str>,
    ) -> Result<Agent> {
        self.bind(definition, Some(tenant_key.as_ref()), None).await
    }

    /// The agent of this definition and tenant, or `None` if there is none. Use it to read: it creates
    /// nothing, applies nothing of the definition, and asks neither Letta nor a model server.
    ///
    /// ```
    /// # use letta_agent::{AgentDefinition, Runtime};
    /// # async fn example(runtime: Runtime, definition: AgentDefinition) -> letta_agent::Result<()> {
    /// if let Some(agent) = runtime.open_existing(definition, Some("customer-42")).await? {
    ///     println!("{} notes", agent.memory().list().await?.len());
    /// }
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput), for the tenant's key.
    pub async fn open_existing(
        &self,
        definition: AgentDefinition,
        tenant_key: Option<&str>,
    ) -> Result<Option<Agent>> {
        let address = AgentAddress::new(definition.id(), tenant_key)?;
        if self.find_agent(&address.id, tenant_key).await?.is_none() {
            return Ok(None);
        }
        Ok(registry::get(&self.inner, &address, &definition).await?.map(Agent::new))
    }

    /// Binds the definition to a Letta agent that the crate didn't create. Adopting it again just
    /// opens it.
    ///
    /// The agent keeps its name, model, instructions and memory until the definition next changes.
    ///
    /// # Errors
    ///
    /// Those of [`open_for`](Self::open_for), and:
    ///
    /// - [`NotFound`](crate::ErrorKind::NotFound), if Letta has no such agent.
    /// - [`AlreadyExists`](crate::ErrorKind::AlreadyExists), if the definition or the Letta agent
    ///   is already bound to another.
    pub async fn adopt(
        &self,
        definition: AgentDefinition,
        tenant_key: Option<&str>,
        letta_id: &str,
    ) -> Result<Agent> {
        self.bind(definition, tenant_key, Some(letta_id.into())).await
    }

    async fn bind(
        &self,
        definition: AgentDefinition,
        tenant: Option<&str>,
        adopted: Option<LettaAgentId>,
    ) -> Result<Agent> {
        let address = AgentAddress::new(definition.id(), tenant)?;
        let inner =
            registry::bind(&self.inner, definition, address, adopted, Create::Always).await?;
        Ok(Agent::new(inner))
    }

    /// The broker that hands all agents' approvals and questions to the host.
    pub fn interactions(&self) -> &ToolInteractions {
        &self.inner.services.broker
    }

    /// The parked calls of all agents that await a decision, oldest first.
    ///
    /// ```
    /// # use letta_agent::Runtime;
    /// # async fn example(runtime: Runtime) -> letta_agent::Result<()> {
    /// for approval in runtime.pending_approvals().await? {
    ///     println!("{}: {} {}", approval.id, approval.tool, approval.arguments);
    /// }
    /// # Ok(()) }
    /// ```
    pub async fn pending_approvals(&self) -> Result<Vec<Approval>> {
        decisions::pending(self.inner.state(), &PARKED.all()).await
    }

    /// The approval with this id, pending or decided. It names the agent and the tenant to open in
    /// order to [resolve](Agent::resolve) it.
    pub async fn approval(&self, id: &str) -> Result<Option<Approval>> {
        decisions::look_up(self.inner.state(), id).await
    }

    /// The tokens that a budget has spent on any replica, today or this month if it renews. This also
    /// brings [`Budget::spent`] and [`Budget::remaining`] up to date. It needs no Letta.
    pub async fn spent(&self, budget: &Budget) -> Result<u64> {
        budget.counter.note_stored(self.inner.services.spent(&budget.counter.allowance()).await?);
        Ok(budget.spent())
    }

    /// Whether the link to Letta is up just now. While it isn't, turns wait for it. With several
    /// servers, one that is up is enough. For a readiness probe, use [`health`](Self::health).
    pub fn is_connected(&self) -> bool {
        self.inner.copies.links.all().any(|link| link.is_up())
    }

    /// The models that Letta offers now, as `provider/model`, on any server that is up.
    pub async fn models(&self) -> Result<Vec<String>> {
        let mut models = Vec::new();
        for link in self.inner.copies.links.reachable() {
            let mut listed = link.connection().await?.list_models(true).await?;
            listed.retain(|model| !models.contains(model));
            models.append(&mut listed);
        }
        Ok(models)
    }

    /// Whether a model, named as `provider/model`, is reached through the
    /// [gateway](crate::guide::models#the-gateway). If not, an agent with tools opens only on a server
    /// [without a gateway](crate::Server::without_gateway).
    /// With several servers, it has to hold on all that are up.
    ///
    /// A turn checks this again for each step with calls, since any client of the server can change
    /// a provider. If it no longer holds, the turn fails. If Letta fails three times to answer in
    /// time, the turn is interrupted.
    ///
    /// ```
    /// # async fn example(runtime: letta_agent::Runtime) -> letta_agent::Result<()> {
    /// assert!(runtime.is_guarded("anthropic/claude-sonnet-4-6").await?, "refunds need the gateway");
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// [`Disconnected`](crate::ErrorKind::Disconnected) or [`ShutDown`](crate::ErrorKind::ShutDown),
    /// if Letta can't be asked.
    pub async fn is_guarded(&self, model: &str) -> Result<bool> {
        for link in self.inner.copies.links.reachable() {
            if !link.connection().await?.is_guarded(model).await? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Sends an App Server command that the crate doesn't wrap, and returns its response frame.
    ///
    /// The `request_id` is filled in. A response with `success: false` is an error, and Letta
    /// answers a command that it doesn't understand with silence, which is a timeout. Commands
    /// that would get round the journal are refused: `input`, `sync`, `runtime_start`, the queue
    /// commands, and others that start or schedule turns or change a conversation's tools or mode.
    /// Change memory through [`Memory`](crate::Memory), or conversations won't keep the change.
    ///
    /// It goes to the [first server](RuntimeBuilder::server). [`Agent::request`] reaches an agent's own.
    ///
    /// # Errors
    ///
    /// - [`InvalidInput`](crate::ErrorKind::InvalidInput), if the command has no `type` or is one
    ///   of those.
    /// - [`Server`](crate::ErrorKind::Server) or [`NotFound`](crate::ErrorKind::NotFound), if Letta
    ///   refuses it.
    /// - [`Timeout`](crate::ErrorKind::Timeout), if Letta doesn't answer.
    pub async fn request(&self, command: Value) -> Result<Value> {
        self.inner.copies.links.first().request(command).await
    }

    /// Takes no new turns, gives running ones a [grace period](RuntimeBuilder::shutdown_grace), and
    /// leaves the rest to [resume](crate::guide::recovery#turns-that-resume), or else records them as
    /// `Interrupted`. When it returns, no process or lock is left.
    ///
    /// It can be called any number of times, and goes on even if its future is dropped.
    ///
    /// # Errors
    ///
    /// A store's error, if it can't be closed or scratch transcripts can't be cleared away. The
    /// runtime is shut down all the same.
    pub async fn shutdown(&self) -> Result<()> {
        let runtime = Arc::clone(&self.inner);
        self.shutdown
            .run(&self.inner.services, async move { runtime.copies.links.close().await })
            .await
    }
}

impl fmt::Debug for Runtime {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Runtime")
            .field("replica", &self.inner.state().holder())
            .field("connected", &self.is_connected())
            .finish_non_exhaustive()
    }
}
