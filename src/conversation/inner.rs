//! What the handles share: a runtime's parts, and an agent bound to them.

use std::{
    collections::HashSet,
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
};

use tokio::sync::Semaphore;

use super::transport::AppServer;
use crate::{
    definition::{AgentDefinition, request::TurnRequest},
    letta::{Link, Links, connection::Connection, protocol::command::Scope},
    memory::{self, Memory},
    store::{
        state::{State, keys, records::AgentRecord},
        transcript::TranscriptHandle,
    },
    tool::set::Toolset,
    turn::{Job, Services},
    types::{
        error::{Error, ErrorKind, Result},
        ids::{AgentAddress, ConversationAddress, LettaAgentId, LettaConversationId},
    },
    util::{sync::Registry, workspace::Allowlist},
    waiting::lanes::OpenAgent,
};

#[derive(Debug)]
pub(crate) struct RuntimeInner {
    pub services: Arc<Services>,
    pub links: Links,
    pub directories: Allowlist,
    /// The agents whose memory this runtime has found sound, or has mended.
    pub checked_memories: Mutex<HashSet<LettaAgentId>>,
    /// It keeps no agent open, so a runtime with many tenants holds only those that are in use.
    pub agents: Registry<AgentAddress, AgentInner>,
    /// Limits how many agents the background opens at once, or a backlog would time Letta out.
    pub opening: Semaphore,
    /// The same for creating them, by anyone. It is apart, so that new agents hold up no old ones.
    pub creating: Semaphore,
}

impl RuntimeInner {
    pub(crate) fn new(services: Arc<Services>, links: Links, directories: Allowlist) -> Self {
        const OPENING: usize = 16;
        const CREATING_PER_SERVER: usize = 4;
        let (checked_memories, agents) = Default::default();
        Self {
            creating: Semaphore::new(CREATING_PER_SERVER * links.all().count()),
            services,
            links,
            directories,
            checked_memories,
            agents,
            opening: Semaphore::new(OPENING),
        }
    }

    pub(crate) fn state(&self) -> &State {
        &self.services.state
    }
}

impl Drop for RuntimeInner {
    fn drop(&mut self) {
        self.services.tasks.closing.cancel();
        self.services.broker.close();
    }
}

/// A definition together with its Letta agent.
#[derive(Debug)]
pub(crate) struct AgentInner {
    pub runtime: Arc<RuntimeInner>,
    /// The way to the server that it lives on.
    pub link: Arc<Link>,
    pub definition: AgentDefinition,
    pub address: AgentAddress,
    pub letta_id: LettaAgentId,
    pub duplicates: Vec<String>,
    /// Whether a later revision of the definition has been applied to the agent.
    pub is_outdated: bool,
    pub memory: Memory,
    /// The definition's tools and the memory tools.
    pub tools: Toolset,
    open: Arc<OpenAgent>,
}

impl AgentInner {
    pub(crate) fn new(
        runtime: Arc<RuntimeInner>,
        definition: AgentDefinition,
        tools: &Toolset,
        record: &AgentRecord,
    ) -> Result<Arc<Self>> {
        let services = &runtime.services;
        let link = Arc::clone(runtime.links.named(record.server.as_deref())?);
        let memory =
            Memory::new(Arc::clone(&link), services.state.clone(), services.tasks.clone(), record);
        Ok(Arc::new(Self {
            tools: tools.with(memory::tools::tools(&memory, definition.0.memory)?),
            open: services.backlog.lanes.hold_agent(&record.address, &definition),
            is_outdated: definition.0.revision < record.revision,
            address: record.address.clone(),
            letta_id: record.letta_id.clone(),
            duplicates: record.duplicates.clone(),
            runtime,
            link,
            definition,
            memory,
        }))
    }

    pub(crate) fn state(&self) -> &State {
        self.runtime.state()
    }

    pub(crate) fn job(self: &Arc<Self>, request: TurnRequest) -> Job {
        let definition = &self.definition.0;
        Job {
            request,
            tools: self.tools.clone(),
            limits: definition.limits.clone(),
            model: definition.model.clone(),
            output_limit: definition.settings.output_limit(),
            definition: Some(self.definition.clone()),
            seat: None,
            transport: Arc::new(AppServer(Arc::clone(self))),
        }
    }

    /// Makes this the definition under which the agent's turns are recovered and its alarms are
    /// answered, unless the agent has seen a later revision.
    pub(crate) fn make_current(self: &Arc<Self>) {
        if !self.is_outdated {
            self.open.redefine(self.definition.clone());
            self.runtime.services.recovery_job(&self.address).set(self.job(TurnRequest::default()));
        }
    }

    /// Has the agent's alarms that are due answered now.
    pub(crate) fn wake(&self) {
        self.runtime.services.backlog.lanes.wake(&self.open);
    }

    pub(crate) async fn connection(&self) -> Result<Arc<Connection>> {
        self.link.connection().await
    }

    /// The real path of a directory that conversations may work in, created if it is missing.
    pub(crate) async fn admit_directory(&self, dir: &Path) -> Result<PathBuf> {
        self.link.require_trusted_settings("working directories")?;
        self.runtime.directories.admit(dir).await
    }

    pub(crate) fn transcript(&self, address: &ConversationAddress) -> TranscriptHandle<'_> {
        self.runtime.services.transcripts.of(address.path(), &self.letta_id)
    }

    pub(crate) fn scope(&self, conversation: &LettaConversationId) -> Scope {
        Scope { agent_id: self.letta_id.clone(), conversation_id: conversation.clone() }
    }

    pub(crate) fn missing_in_letta(&self) -> Error {
        missing_in_letta(&self.address, &self.letta_id)
    }

    /// The agent's record as it is now.
    pub(crate) async fn record(&self) -> Result<AgentRecord> {
        let record = self.state().get(&keys::agent(&self.address)).await?;
        record.filter(|record| record.letta_id == self.letta_id && !record.deleting).ok_or_else(
            || {
                let message = format!(
                    "the agent {:?} was deleted; open it again for a new one",
                    self.address.id
                );
                Error::new(ErrorKind::AgentMissing, message)
            },
        )
    }

    /// Makes Letta dream as the definition says in this conversation, unless it does already.
    pub(crate) async fn enforce_dreaming(&self, conversation: &LettaConversationId) -> Result<()> {
        let (wanted, scope) = (self.definition.0.dreaming, self.scope(conversation));
        if self.is_outdated || self.connection().await?.dreams_as(&scope, wanted).await? {
            return Ok(());
        }
        self.link.set_dreaming(&scope, wanted).await
    }
}

pub(crate) fn missing_in_letta(address: &AgentAddress, id: &LettaAgentId) -> Error {
    let message = format!(
        "this server doesn't have the agent {id} of {:?}: it was deleted, or belongs to another \
         backend; connect to that one, or call `Runtime::delete_agent` to start afresh",
        address.id
    );
    Error::new(ErrorKind::AgentMissing, message)
}
