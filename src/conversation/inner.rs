//! What the handles share: a runtime's parts, and an agent bound to them.

use std::{
    path::{Path, PathBuf},
    sync::{Arc, Mutex, OnceLock},
};

use tokio::sync::Semaphore;

use super::transport::AppServer;
use crate::{
    copies::{AgentCopy, AgentRef, Copies},
    definition::{AgentDefinition, request::TurnRequest},
    letta::Link,
    memory::{self, Memory},
    store::{
        state::{
            State,
            records::{AgentRecord, ConversationRecord},
        },
        transcript::TranscriptHandle,
    },
    tool::set::Toolset,
    turn::{Job, Services},
    types::{
        error::Result,
        ids::{AgentAddress, ConversationAddress, LettaAgentId, LettaConversationId},
    },
    util::{
        sync::{Registry, lock},
        workspace::Allowlist,
    },
    waiting::lanes::OpenAgent,
};

#[derive(Debug)]
pub(crate) struct RuntimeInner {
    pub services: Arc<Services>,
    pub copies: Arc<Copies>,
    pub directories: Allowlist,
    /// It keeps no agent open, so a runtime with many tenants holds only those that are in use.
    pub agents: Registry<AgentAddress, AgentInner>,
    /// Limits how many agents the background opens at once, or a backlog would time Letta out.
    pub opening: Semaphore,
    /// The same for creating them, by anyone. It is apart, so that new agents hold up no old ones.
    pub creating: Semaphore,
}

impl RuntimeInner {
    pub(crate) fn new(
        services: Arc<Services>,
        copies: Arc<Copies>,
        directories: Allowlist,
    ) -> Self {
        const OPENING: usize = 16;
        const CREATING_PER_SERVER: usize = 4;

        Self {
            creating: Semaphore::new(CREATING_PER_SERVER * copies.links.all().count()),
            services,
            copies,
            directories,
            agents: Registry::default(),
            opening: Semaphore::new(OPENING),
        }
    }

    pub(crate) fn state(&self) -> &State {
        &self.services.state
    }

    pub(crate) fn transcript<'a>(&'a self, record: &'a ConversationRecord) -> TranscriptHandle<'a> {
        self.services.transcripts.of(record.address.path(), &record.letta_agent)
    }
}

impl Drop for RuntimeInner {
    fn drop(&mut self) {
        self.services.tasks.closing.cancel();
        self.services.broker.close();
    }
}

/// A definition together with its agent.
#[derive(Debug)]
pub(crate) struct AgentInner {
    pub runtime: Arc<RuntimeInner>,
    /// The server that it was last found on.
    server: Mutex<Arc<Link>>,
    pub definition: AgentDefinition,
    pub address: AgentAddress,
    pub identity: LettaAgentId,
    pub reference: AgentRef,
    /// The id of its copy when it was opened, if Letta was asked then.
    pub opened_as: OnceLock<LettaAgentId>,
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
        let server = Mutex::new(Arc::clone(runtime.copies.server_of(record)?));
        let reference = AgentRef { dreaming: definition.0.dreaming, ..AgentRef::of(record) };
        let memory = Memory::new(
            Arc::clone(&runtime.copies),
            services.state.clone(),
            services.tasks.clone(),
            reference.clone(),
        );
        Ok(Arc::new(Self {
            tools: tools.with(memory::tools::tools(&memory, definition.0.memory)?),
            open: services.backlog.lanes.hold_agent(&record.address, &definition),
            is_outdated: definition.0.revision < record.revision,
            address: record.address.clone(),
            identity: record.identity.clone(),
            reference,
            opened_as: OnceLock::new(),
            duplicates: record.duplicates.clone(),
            runtime,
            server,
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

    pub(crate) fn server(&self) -> Arc<Link> {
        Arc::clone(&lock(&self.server))
    }

    /// Its copy in Letta, equal to the store.
    pub(crate) async fn copy(&self) -> Result<AgentCopy> {
        let copy = self.runtime.copies.current(&self.reference).await?;
        *lock(&self.server) = Arc::clone(&copy.link);
        Ok(copy)
    }

    /// The real path of a directory that conversations may work in, created if it is missing.
    pub(crate) async fn admit_directory(&self, dir: &Path) -> Result<PathBuf> {
        self.server().require_trusted_settings("working directories")?;
        self.runtime.directories.admit(dir).await
    }

    pub(crate) fn transcript(&self, address: &ConversationAddress) -> TranscriptHandle<'_> {
        self.runtime.services.transcripts.of(address.path(), &self.identity)
    }

    /// The agent's record as it is now.
    pub(crate) async fn record(&self) -> Result<AgentRecord> {
        self.reference.record(self.state()).await
    }

    /// Makes Letta dream as the definition says in this conversation, unless it does already.
    pub(crate) async fn enforce_dreaming(
        &self,
        copy: &AgentCopy,
        conversation: &LettaConversationId,
    ) -> Result<()> {
        let (wanted, scope) = (self.definition.0.dreaming, copy.scope(conversation));
        if self.is_outdated || copy.connection.dreams_as(&scope, wanted).await? {
            return Ok(());
        }
        copy.link.set_dreaming(&scope, wanted).await
    }
}
