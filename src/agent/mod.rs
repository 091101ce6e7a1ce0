//! The handle of one agent, and the binding of a definition to it.
//!
//! A definition's id and tenant name one agent in the store. It is created, updated and deleted under
//! the identity lease. A creation or a deletion is marked in the store first, so the next open finishes
//! one that was cut short.

pub(crate) mod binding;
pub(crate) mod deletion;

mod feed;
mod placement;
pub(crate) mod registry;
mod reminders;
mod tasks;

use std::{collections::HashMap, fmt, path::Path, sync::Arc, time::Duration};

use futures::{FutureExt, TryFutureExt};
use serde_json::Value;
use tokio::time::timeout;

use crate::{
    conversation::{
        Conversation, Source, decisions,
        inner::AgentInner,
        manage::ConversationInfo,
        recall::{self, Reach},
    },
    definition::{AgentDefinition, request::TurnRequest},
    history::{self, Search, SearchResults, Target},
    memory::Memory,
    store::state::{
        IdentityLease,
        keys::{self, CONVERSATIONS, PARKED},
    },
    tool::effect_name::EffectName,
    turn::{RecoveryJob, Turn},
    types::{
        approval::{Approval, Decision},
        error::{ErrorKind, Result},
        ids::{ConversationAddress, ConversationKey, TenantKey},
    },
    util::threads::blocking,
};

/// How long a list of conversations waits for Letta's finer times.
const LISTING_LIMIT: Duration = Duration::from_secs(5);

/// A definition bound to its agent. It is cheap to clone.
///
/// A [tenant's](crate::Runtime::open_for) conversations share their notes and their past. Those of an
/// agent with no tenant are strangers, unless its definition
/// [says otherwise](crate::AgentDefinitionBuilder::share_memory).
///
/// ```
/// # use letta_agent::Agent;
/// # async fn example(agent: Agent) -> letta_agent::Result<()> {
/// agent.memory().write("style.md", "Answer in one sentence.").await?;
/// let chat = agent.conversation("ticket-981").await?;
/// let reply = chat.send("Where is my order?").await?.text().await?;
/// # Ok(()) }
/// ```
///
/// # Errors
///
/// Its methods share the [errors of a runtime](crate::Runtime#errors). Once the agent is deleted,
/// those that create or change something fail with [`AgentMissing`](ErrorKind::AgentMissing).
#[derive(Clone)]
pub struct Agent {
    pub(crate) inner: Arc<AgentInner>,
    /// Held so that a later definition is remembered for as long as this handle could be used.
    _recovery_job: Arc<RecoveryJob>,
}

impl Agent {
    pub(crate) fn new(inner: Arc<AgentInner>) -> Self {
        let _recovery_job = inner.runtime.services.recovery_job(&inner.address);
        _recovery_job.set_if_missing(|| inner.job(TurnRequest::default()));
        Self { inner, _recovery_job }
    }

    /// The conversation with this key, which is any text of 1 to 256 bytes. It is created on first
    /// use, and opening it settles a turn that a crash left unfinished.
    ///
    /// If it has a [working directory](Self::conversation_in), that must still be allowed.
    ///
    /// ```
    /// # use letta_agent::Agent;
    /// # async fn example(agent: Agent) -> letta_agent::Result<()> {
    /// let chat = agent.conversation("ticket-981").await?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// - [`InvalidInput`](ErrorKind::InvalidInput), for the key.
    /// - [`DirectoryRefused`](ErrorKind::DirectoryRefused) or
    ///   [`InvalidConfig`](ErrorKind::InvalidConfig), if its working directory is no longer
    ///   allowed.
    /// - [`Busy`](ErrorKind::Busy), if another replica takes too long to create it.
    pub async fn conversation(&self, key: impl AsRef<str>) -> Result<Conversation> {
        Conversation::open(&self.inner, key.as_ref(), Source::New).await
    }

    /// Like [`conversation`](Self::conversation), with a working directory for built-in tools,
    /// which is remembered. **It is where they start, and no sandbox.**
    ///
    /// `dir` is absolute or starts with `~/`, is created if it is missing, and must lie within the
    /// [allowlist](crate::RuntimeBuilder::allow_directory) once symlinks are resolved. Naming
    /// another directory moves the conversation, which is [`Busy`](ErrorKind::Busy) while a
    /// turn is queued or running.
    ///
    /// `dir` can't have `..` in it. If the project's own `.letta` settings turn Letta's dreaming on for
    /// this agent, its turns fail without being sent.
    ///
    /// ```
    /// # use letta_agent::Agent;
    /// # async fn example(agent: Agent) -> letta_agent::Result<()> {
    /// let chat = agent.conversation_in("app", "~/src/app").await?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// - [`InvalidInput`](ErrorKind::InvalidInput), for the key.
    /// - [`DirectoryRefused`](ErrorKind::DirectoryRefused), if `dir` is invalid or outside the
    ///   allowlist.
    /// - [`InvalidConfig`](ErrorKind::InvalidConfig), if the server isn't private and its settings
    ///   weren't [accepted](crate::Server::accept_server_settings).
    /// - [`Busy`](ErrorKind::Busy), if it has to move and is in use.
    pub async fn conversation_in(
        &self,
        key: impl AsRef<str>,
        dir: impl AsRef<Path>,
    ) -> Result<Conversation> {
        Conversation::open_in(&self.inner, key.as_ref(), dir.as_ref()).await
    }

    /// Like [`conversation`](Self::conversation), but `None` if the key is new. Use it for a key
    /// that comes from outside, such as one in a URL.
    ///
    /// ```
    /// # use letta_agent::Agent;
    /// # async fn example(agent: Agent, key: &str) -> letta_agent::Result<()> {
    /// if let Some(chat) = agent.find_conversation(key).await? {
    ///     let messages = chat.history().tail(20).await?;
    /// }
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// Those of [`conversation`](Self::conversation).
    pub async fn find_conversation(&self, key: impl AsRef<str>) -> Result<Option<Conversation>> {
        let address = self.address_of(key.as_ref())?;
        let is_stored = async || {
            self.inner
                .state()
                .get(&keys::conversation(&address))
                .await
                .map(|record| record.is_some())
        };
        if !is_stored().await? {
            return Ok(None);
        }
        match Conversation::open(&self.inner, key.as_ref(), Source::Existing).await {
            Err(error) if error.kind() == ErrorKind::NotFound && !is_stored().await? => Ok(None),
            opened => opened.map(Some),
        }
    }

    /// Like [`find_conversation`](Self::find_conversation), for someone who only looks. It takes no lease,
    /// recovers no turn and checks no directory, so reading through the handle changes nothing.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](ErrorKind::InvalidInput), for the key.
    pub async fn peek_conversation(&self, key: impl AsRef<str>) -> Result<Option<Conversation>> {
        let address = self.address_of(key.as_ref())?;
        let record = self.inner.state().get(&keys::conversation(&address)).await?;
        let is_there = record.is_some_and(|record| record.lives_in(&self.inner.identity));
        Ok(is_there.then(|| Conversation::new(&self.inner, &address)))
    }

    /// The name of the [added server](crate::RuntimeBuilder::add_server) that its turns run on, or
    /// `None` for the first.
    ///
    /// ```
    /// # fn example(agent: letta_agent::Agent) {
    /// println!("{} is on {}", agent.letta_id(), agent.server_name().unwrap_or("the first server"));
    /// # }
    /// ```
    pub fn server_name(&self) -> Option<&str> {
        let server = self.inner.server();
        self.inner.runtime.copies.links.all().find(|link| Arc::ptr_eq(link, &server))?.name()
    }

    /// Whether the link to its server is up just now. While it isn't, its turns wait.
    ///
    /// ```
    /// # fn example(agent: letta_agent::Agent) {
    /// let notice = if agent.is_connected() { "" } else { "Replies are delayed." };
    /// # }
    /// ```
    pub fn is_connected(&self) -> bool {
        self.inner.server().is_up()
    }

    /// [`Runtime::request`](crate::Runtime::request), on this agent's server. If the agent has been
    /// restored since it was opened, [`letta_id`](Self::letta_id) in the command is replaced by the new id.
    ///
    /// ```
    /// # async fn example(agent: letta_agent::Agent) -> letta_agent::Result<()> {
    /// let command = serde_json::json!({"type": "agent_retrieve", "agent_id": agent.letta_id()});
    /// let model = &agent.request(command).await?["agent"]["model"];
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// Those of [`Runtime::request`](crate::Runtime::request).
    pub async fn request(&self, mut command: Value) -> Result<Value> {
        let copy = self.inner.copy().await?;
        for pointer in ["/agent_id", "/body/agent_id", "/query/agent_id", "/runtime/agent_id"] {
            if let Some(id) = command.pointer_mut(pointer).filter(|id| **id == self.letta_id()) {
                *id = copy.id().as_str().into();
            }
        }
        copy.link.request(command).await
    }

    fn address_of(&self, key: &str) -> Result<ConversationAddress> {
        Ok(ConversationAddress {
            agent: self.inner.address.clone(),
            key: ConversationKey::new(key)?,
        })
    }

    /// Gives a key to one of this agent's Letta conversations that the crate didn't create. It is
    /// left as it is, but `default` is forked. Adopting it again just opens it.
    ///
    /// # Errors
    ///
    /// - [`InvalidInput`](ErrorKind::InvalidInput), for the key, or if the conversation is another
    ///   agent's.
    /// - [`NotFound`](ErrorKind::NotFound), if Letta has no such conversation.
    /// - [`AlreadyExists`](ErrorKind::AlreadyExists), if the key names another conversation, or
    ///   this one has another key.
    /// - [`Busy`](ErrorKind::Busy), if another replica keeps the key in use.
    pub async fn adopt_conversation(
        &self,
        key: impl AsRef<str>,
        letta_id: &str,
    ) -> Result<Conversation> {
        Conversation::open(&self.inner, key.as_ref(), Source::Adopted(letta_id.into())).await
    }

    /// All its conversations, archived ones too, the most recently active first.
    ///
    /// ```
    /// # use letta_agent::Agent;
    /// # async fn example(agent: Agent) -> letta_agent::Result<()> {
    /// for info in agent.conversations().await? {
    ///     println!("{}", info.title.unwrap_or(info.key));
    /// }
    /// # Ok(()) }
    /// ```
    pub async fn conversations(&self) -> Result<Vec<ConversationInfo>> {
        let records =
            self.inner.state().get_all(&CONVERSATIONS.of_agent(&self.inner.address)).await?;
        // The store's times are coarser, and lack the turns of other clients.
        let listed = match self.inner.runtime.copies.existing(&self.inner.reference, false).await? {
            Some(copy) => {
                let listed = timeout(LISTING_LIMIT, copy.connection.list_conversations(copy.id()));
                listed.await.ok().and_then(Result::ok).unwrap_or_default()
            }
            None => Vec::new(),
        };
        let in_letta: HashMap<_, _> =
            listed.iter().map(|found| (found.id.as_str(), found)).collect();
        let mut all: Vec<_> = (records.into_iter())
            .filter(|record| {
                record.lives_in(&self.inner.identity) && !record.address.is_for_dreams()
            })
            .map(|record| {
                let found = in_letta.get(record.letta_id.as_str()).copied();
                ConversationInfo::new(record, found)
            })
            .collect();
        all.sort_by_key(|info| std::cmp::Reverse(info.last_active));
        Ok(all)
    }

    /// Searches all its conversations, strangers' too. A plain string is a [literal](Search::new) query,
    /// and [`Search::ranked`] takes a question. It reads transcripts, so it needs no Letta and covers
    /// what has been compacted.
    ///
    /// ```
    /// # use letta_agent::Agent;
    /// # async fn example(agent: Agent) -> letta_agent::Result<()> {
    /// for found in agent.search("refund").await?.matches {
    ///     println!("{}: {}", found.conversation, found.snippet);
    /// }
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](ErrorKind::InvalidInput), if the query is blank or too long, or one of the
    /// search's limits is zero.
    pub async fn search(&self, search: impl Into<Search>) -> Result<SearchResults> {
        let search = search.into();
        search.validate()?;
        if search.is_ranked {
            let (query, hits, results) =
                recall::find(&self.inner, &search, &Reach { only: None, has_shown_files: true })
                    .await?;
            let width = search.snippet_chars;
            let describe = move || Ok(hits.iter().map(|hit| query.describe(hit, width)).collect());
            return Ok(SearchResults { matches: blocking(describe).await?, ..results });
        }
        let mut targets = Vec::new();
        for ConversationInfo { key, title, last_active, .. } in self.conversations().await? {
            let turns = Conversation::new(&self.inner, &self.address_of(&key)?).searchable();
            targets.push(Target {
                key,
                title,
                last_active,
                turns: turns.map_ok(|(turns, _)| turns).boxed(),
            });
        }
        history::search(search, targets).await
    }

    /// Its memory, which all its conversations are shown, for the host to read and change. Strangers
    /// write [notes of their own](Conversation::memory), and can't change these.
    pub fn memory(&self) -> &Memory {
        &self.inner.memory
    }

    /// Its parked calls that await a decision, oldest first.
    pub async fn pending_approvals(&self) -> Result<Vec<Approval>> {
        decisions::pending(self.inner.state(), &PARKED.of_agent(&self.inner.address)).await
    }

    /// Its approval with this id, pending or decided. Unlike [`Runtime::approval`](crate::Runtime::approval),
    /// it looks through no others.
    pub async fn approval(&self, id: &str) -> Result<Option<Approval>> {
        decisions::look_up_in(&self.inner, id).await
    }

    /// Decides a parked call, and returns the follow-up turn that tells the model.
    ///
    /// An approved call runs first, at most once and with exactly the approved arguments, unless its
    /// tool has since been removed or denied or its schema no longer fits. The first decision wins:
    /// a repeat, even one that disagrees, returns the same turn, and
    /// [`Runtime::approval`](crate::Runtime::approval) says which won.
    ///
    /// **An error doesn't prove that the decision wasn't recorded.** If it was, it stands, and the
    /// follow-up begins as soon as it can, after a crash when the agent is next opened.
    ///
    /// The follow-up has the key `approval:<id>`, and the tool subset and caps of the turn that
    /// parked the call. It queues behind a turn that is running, and cancelling it there drops the
    /// call.
    ///
    /// ```
    /// # use letta_agent::{Agent, Decision};
    /// # async fn example(agent: Agent, approval_id: &str) -> letta_agent::Result<()> {
    /// let follow_up = agent.resolve(approval_id, Decision::approved_by("Dana")).await?;
    /// println!("{}", follow_up.text().await?);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// - [`NotFound`](ErrorKind::NotFound), if this agent has no such approval.
    /// - [`InvalidInput`](ErrorKind::InvalidInput), if the decision has no name, its name or
    ///   reason is too long, or its [arguments](Decision::arguments) don't fit the tool.
    /// - [`Archived`](ErrorKind::Archived), if the call's conversation is archived.
    /// - [`BudgetExhausted`](ErrorKind::BudgetExhausted), if the decision's budget is used up.
    /// - [`Busy`](ErrorKind::Busy), if another replica is at work in the conversation.
    pub async fn resolve(&self, approval_id: &str, decision: Decision) -> Result<Turn> {
        decisions::resolve(&self.inner, approval_id, Some(decision)).await
    }

    /// Frees an [effect's name](crate::Tool::once_per), so that the next call with it runs. Returns
    /// whether any call had the name. That call will have the same idempotency key as the last.
    ///
    /// ```
    /// # async fn example(agent: letta_agent::Agent) -> letta_agent::Result<()> {
    /// // The bank says that the first payment never arrived.
    /// agent.free_effect("refund:1042").await?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// [`Busy`](ErrorKind::Busy), while a call with that name is running or at a live prompt.
    pub async fn free_effect(&self, name: &str) -> Result<bool> {
        let (name, state) =
            (EffectName::new(&self.inner.address, name), self.inner.state().clone());
        self.inner.runtime.services.tasks.finish(async move { name.free(&state).await }).await
    }

    /// Waits for its [`IdentityLease`]. Changes to its memory and definition wait while it is held,
    /// and fail with [`Busy`](ErrorKind::Busy) if that takes minutes.
    ///
    /// # Errors
    ///
    /// [`Busy`](ErrorKind::Busy), if it stays taken for the request timeout plus a lease's
    /// lifetime, 75 s by default.
    pub async fn identity_lease(&self) -> Result<IdentityLease> {
        self.inner.state().identity_lease(&self.inner.address).await
    }

    /// The definition that it was opened with.
    pub fn definition(&self) -> &AgentDefinition {
        &self.inner.definition
    }

    /// The tenant that it was opened for.
    pub fn tenant_key(&self) -> Option<&str> {
        self.inner.address.tenant.as_ref().map(TenantKey::as_str)
    }

    /// The id that its server had for it when it was opened. An agent gets another when it is restored,
    /// and has one of its own on each replica. If Letta wasn't asked, this is the id that it first had.
    pub fn letta_id(&self) -> &str {
        self.inner.opened_as.get().unwrap_or(&self.inner.identity).as_str()
    }

    /// Letta's ids of unused copies, if a crash made its creation happen more than once.
    pub fn duplicates(&self) -> &[String] {
        &self.inner.duplicates
    }
}

impl fmt::Debug for Agent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Agent")
            .field("id", &self.inner.address.id)
            .field("tenant", &self.tenant_key())
            .field("letta_id", &self.letta_id())
            .finish()
    }
}
