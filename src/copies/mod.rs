//! Letta's copies of agents and conversations, which are a cache of the store.
//!
//! - Each server has at most one copy of an agent. It is used only once it is proven to have the
//!   store's spec and newest memory, and is made or mended from the store if it doesn't.
//! - A conversation has one current copy on all servers together, which its record names.
//! - Whatever is only in a copy is taken into the store before that copy is changed or dropped.
//! - A copy of an agent changes only under its own lease, which comes before the identity lease.

mod conversations;
mod dropping;
mod memory;
mod placement;
mod restoring;
mod running_turns;
mod shelf;
mod taking_in;

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, Weak},
    time::SystemTime,
};

pub(crate) use running_turns::hiding;

use self::restoring::Restoration;
use crate::{
    letta::{
        Link, Links, connection::Connection, process::files::Position, protocol::command::Scope,
    },
    store::{
        memory::{
            Versions,
            shown::{Libraries, Shown},
        },
        state::{
            State, keys,
            knowledge::{CopyRecord, Fit},
            records::AgentRecord,
        },
    },
    types::{
        error::{Error, ErrorKind, Result},
        ids::{AgentAddress, LettaAgentId, LettaConversationId},
        time,
    },
    util::{
        boxed,
        sync::{Tasks, lock},
    },
};

/// The copies on one runtime's servers.
#[derive(Debug)]
pub(crate) struct Copies {
    pub links: Links,
    state: State,
    tasks: Tasks,
    store_id: String,
    libraries: Libraries,
    /// By the server's name and the agent's path.
    proven: Mutex<HashMap<(Option<String>, String), Proven>>,
    /// How much of each conversation's log the store has, by its copy's proof key.
    positions: Mutex<HashMap<String, (Arc<Link>, Position)>>,
}

/// A copy whose files were checked on this connection. They can't be lost while a server runs.
#[derive(Clone, Debug)]
struct Proven {
    connection: Weak<Connection>,
    record: Arc<CopyRecord>,
    has_memory: bool,
    used: SystemTime,
}

/// One agent, and not another that was made at its address after it was deleted.
#[derive(Clone, Debug)]
pub(crate) struct AgentRef {
    pub address: AgentAddress,
    pub identity: LettaAgentId,
}

/// An agent on one connection to one server.
#[derive(Clone, Debug)]
pub(crate) struct AgentCopy {
    pub link: Arc<Link>,
    pub connection: Arc<Connection>,
    /// The agent's record as it was when the copy was looked up.
    pub agent: AgentRecord,
    record: Arc<CopyRecord>,
}

impl AgentRef {
    pub(crate) fn of(record: &AgentRecord) -> Self {
        let (address, identity) = (record.address.clone(), record.identity.clone());
        Self { address, identity }
    }

    /// The agent's record as it is now.
    pub(crate) async fn record(&self, state: &State) -> Result<AgentRecord> {
        let record = state.get(&keys::agent(&self.address)).await?;
        record.filter(|record| record.identity == self.identity && !record.deleting).ok_or_else(
            || {
                let message = format!(
                    "the agent {:?} was deleted; open it again for a new one",
                    self.address.id
                );
                Error::new(ErrorKind::AgentMissing, message)
            },
        )
    }
}

impl AgentCopy {
    /// Its id on this server.
    pub(crate) fn id(&self) -> &LettaAgentId {
        &self.record.id
    }

    pub(crate) fn scope(&self, conversation: &LettaConversationId) -> Scope {
        Scope { agent_id: self.id().clone(), conversation_id: conversation.clone() }
    }

    /// Whether it is the one that was first made or adopted, and so may hold what the store lacks.
    pub(crate) fn is_original(&self) -> bool {
        self.record.id == self.record.identity
    }

    /// The same for one that is not proven, and that the server may not have at all.
    pub(crate) async fn has_original(&self) -> Result<bool> {
        match self.connection.retrieve_agent(self.id()).await {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(false),
            found => found.map(|_| self.is_original()),
        }
    }

    pub(crate) fn is_private(&self) -> bool {
        self.link.files().is_some()
    }

    /// The newest version of memory that it has, and how much of that is in the prompt.
    pub(crate) fn shown(&self) -> (u64, &Fit) {
        (self.record.version, &self.record.fit)
    }

    /// Names all that a conversation's system prompt is compiled from.
    pub(crate) fn prompt(&self) -> String {
        let CopyRecord { spec, version, commit, .. } = &*self.record;
        let [spec, commit] = [spec, commit].map(|part| part.as_deref().unwrap_or_default());
        format!("{spec} {version} {commit}")
    }
}

impl Copies {
    pub(crate) fn new(links: Links, state: State, tasks: Tasks, store_id: String) -> Arc<Self> {
        let (libraries, proven, positions) = Default::default();
        Arc::new(Self { links, state, tasks, store_id, libraries, proven, positions })
    }

    /// The library of the agent's definition, as it is now.
    #[boxed]
    pub(crate) async fn library(&self, agent: &AgentAddress) -> Result<Arc<Shown>> {
        self.libraries.get(&self.state, &agent.id).await
    }

    /// The tokens of the agent's window, if this runtime has used a copy of it.
    pub(crate) fn window(&self, agent: &AgentAddress) -> Option<usize> {
        let (proven, path) = (lock(&self.proven), agent.path());
        self.links
            .all()
            .filter_map(|link| proven.get(&key_of(link, &path))?.record.fit.window)
            .min()
    }

    /// The agent's copy on its server, made or brought up to date if need be.
    #[boxed]
    pub(crate) async fn current<'a>(self: &'a Arc<Self>, agent: &'a AgentRef) -> Result<AgentCopy> {
        let mut record = agent.record(&self.state).await?;
        let (link, connection) = match self.connected(&record) {
            Some(connected) => connected,
            None => {
                let connected = self.await_server(&record).await?;
                record = agent.record(&self.state).await?;
                connected
            }
        };
        // A look at a remote repository starts a git, which is too much for each turn.
        let looks = link.files().is_some();
        self.bring_up_to_date(agent, record, link, connection, looks).await
    }

    /// The same if this runtime is using a copy, after a look for commits of others. It makes none,
    /// and waits for no server.
    pub(crate) async fn refresh(
        self: &Arc<Self>,
        agent: &AgentRef,
        looks: bool,
    ) -> Result<Option<AgentCopy>> {
        let record = agent.record(&self.state).await?;
        match self.connected(&record) {
            Some((link, connection)) if self.proven(&link, agent, &connection).is_some() => {
                let looks = looks || link.files().is_some();
                self.bring_up_to_date(agent, record, link, connection, looks).await.map(Some)
            }
            _ => Ok(None),
        }
    }

    /// The copy that the agent's server may have, for reading its conversations. Nothing is proven of
    /// it. `None` if that server is down and the caller `waits` for none.
    #[boxed]
    pub(crate) async fn existing(
        &self,
        agent: &AgentRef,
        waits: bool,
    ) -> Result<Option<AgentCopy>> {
        let record = self.state.get(&keys::agent(&agent.address)).await?;
        let record = match record.filter(|record| record.identity == agent.identity) {
            // One that is being deleted still has its copy.
            Some(record) => record,
            None => agent.record(&self.state).await?,
        };
        let (link, connection) = match self.connected(&record) {
            Some(connected) => connected,
            None if waits => self.await_server(&record).await?,
            None => return Ok(None),
        };
        let copy = match self.proven(&link, agent, &connection) {
            Some(proven) => proven.record,
            None => {
                let stored = self.load(&link, &agent.address.path()).await?;
                let stored = stored.filter(|copy| copy.identity == agent.identity);
                Arc::new(
                    stored.unwrap_or_else(|| CopyRecord::unknown(&record, record.identity.clone())),
                )
            }
        };
        Ok(Some(AgentCopy { link, connection, agent: record, record: copy }))
    }

    /// Takes in what others have committed in the agent's copy, if its server is up and has one.
    pub(crate) async fn take_in_commits(self: &Arc<Self>, agent: &AgentRef) -> Result<()> {
        let record = agent.record(&self.state).await?;
        if let Some((link, connection)) = self.connected(&record)
            && let Some(copy) = self.load(&link, &agent.address.path()).await?
            && copy.identity == agent.identity
            && memory::head(&link, &connection, &copy.id)
                .await
                .is_ok_and(|head| head.is_some() && head != copy.commit)
        {
            self.restore(agent, link, connection, false).await?;
        }
        Ok(())
    }

    /// Has the copy checked again before its next use, since Letta has said that something is missing.
    pub(crate) fn doubt(&self, copy: &AgentCopy) {
        lock(&self.proven).remove(&key_of(&copy.link, &copy.agent.address.path()));
    }

    /// Notes the copy that an agent's creation has just left, which spares checking it.
    pub(crate) async fn note_created(
        self: &Arc<Self>,
        agent: &AgentRef,
        link: &Arc<Link>,
    ) -> Result<()> {
        self.restore(agent, Arc::clone(link), link.connection().await?, true).await.map(drop)
    }

    async fn bring_up_to_date(
        self: &Arc<Self>,
        agent: &AgentRef,
        record: AgentRecord,
        link: Arc<Link>,
        connection: Arc<Connection>,
        looks: bool,
    ) -> Result<AgentCopy> {
        if let Some(Proven { record: copy, has_memory, .. }) =
            self.proven(&link, agent, &connection)
            && (&copy.spec, &copy.erasure) == (&record.spec, &record.erasure)
        {
            let versions = Versions::of_agent(&self.state, &agent.address);
            let is_behind = has_memory
                && (versions.has_later_than(copy.version).await?
                    || self.library(&agent.address).await?.chars != copy.fit.library
                    || looks && memory::head(&link, &connection, &copy.id).await? != copy.commit);
            if !is_behind {
                return Ok(AgentCopy { link, connection, agent: record, record: copy });
            }
        }
        self.restore(agent, link, connection, false).await
    }

    /// It runs to its end even if the caller stops waiting, so that no git is killed halfway.
    #[boxed]
    async fn restore<'a>(
        self: &'a Arc<Self>,
        agent: &'a AgentRef,
        link: Arc<Link>,
        connection: Arc<Connection>,
        is_new: bool,
    ) -> Result<AgentCopy> {
        let (copies, agent) = (Arc::clone(self), agent.clone());
        let restore =
            async move { Restoration::run(&copies, &agent, link, connection, is_new).await };
        self.tasks.finish_while_closing(Box::pin(restore)).await
    }

    fn proven(
        &self,
        link: &Link,
        agent: &AgentRef,
        connection: &Arc<Connection>,
    ) -> Option<Proven> {
        let mut all = lock(&self.proven);
        let proven = all.get_mut(&key_of(link, &agent.address.path()))?;
        proven.used = time::now();

        let holds = proven.record.identity == agent.identity
            && proven.connection.as_ptr() == Arc::as_ptr(connection);
        holds.then(|| proven.clone())
    }
}

impl CopyRecord {
    fn unknown(agent: &AgentRecord, id: LettaAgentId) -> Self {
        Self {
            identity: agent.identity.clone(),
            id,
            spec: None,
            applied: String::new(),
            erasure: String::new(),
            settings: agent.settings.clone(),
            version: 0,
            version_time: None,
            commit: None,
            fit: Fit::default(),
        }
    }
}

fn key_of(link: &Link, path: &str) -> (Option<String>, String) {
    (link.name().map(str::to_owned), path.to_owned())
}

/// For an agent or a conversation that is only in Letta, on a server that doesn't have it.
pub(crate) fn only_copy_is_missing(what: &str, way_out: &str) -> Error {
    let message = format!(
        "this server doesn't have {what}, and the store has yet to take that in; connect to the server \
         that has it and call `Runtime::take_in_agents`, or {way_out} to start afresh"
    );
    Error::new(ErrorKind::AgentMissing, message)
}
