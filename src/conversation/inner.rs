//! What the handles share: a runtime's parts, and an agent bound to them.

use std::{
    path::{Path, PathBuf},
    sync::{Arc, Mutex, OnceLock},
};

use tokio::sync::Semaphore;

use super::{
    memory::tools::{self, Views},
    transport::AppServer,
};
use crate::{
    copies::{AgentCopy, AgentRef, Copies},
    definition::{AgentDefinition, request::TurnRequest},
    letta::Link,
    memory::{self, Memory},
    store::{
        state::{
            LeaseGuard, State,
            records::{AgentRecord, ConversationRecord},
        },
        transcript::{Transcript, TranscriptHandle},
    },
    tool::set::Toolset,
    turn::{Job, Services},
    types::{
        error::Result,
        ids::{AgentAddress, ConversationAddress, LettaAgentId, LettaConversationId},
        settings::Dreaming,
    },
    util::{
        slots::Slots,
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
    /// Paces the creation of agents, by anyone, to one for each server. It is apart, so that new agents hold
    /// up no old ones.
    pub creating: Arc<Slots>,
    pub memories: Arc<memory::Shared>,
    pub views: Views,
}

impl RuntimeInner {
    pub(crate) fn new(
        services: Arc<Services>,
        copies: Arc<Copies>,
        directories: Allowlist,
    ) -> Self {
        const OPENING: usize = 16;

        Self {
            memories: Arc::new(memory::Shared {
                copies: Arc::clone(&copies),
                state: services.state.clone(),
                tasks: services.tasks.clone(),
                index: Arc::clone(&services.index),
            }),
            views: Views::default(),
            creating: Slots::new(copies.links.all().count()),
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

    /// Whether the conversation's history may have turns that its transcript hasn't.
    pub(crate) fn transcript_may_lack_turns(&self, record: &ConversationRecord) -> bool {
        record.adopted_from.is_some() || self.services.transcripts.is_scratch()
    }

    pub(crate) fn transcript<'a>(&'a self, record: &'a ConversationRecord) -> TranscriptHandle<'a> {
        self.services.transcripts.of(record.address.path(), &record.letta_agent)
    }

    /// Drops the conversation from the index too, even after an error, since the write may have landed.
    pub(crate) async fn replace_transcript(
        &self,
        record: &ConversationRecord,
        transcript: Transcript,
        lease: &LeaseGuard,
    ) -> Result<()> {
        let saved = self.transcript(record).save(transcript, || lease.check()).await;
        self.services.index.forget(&record.address.path());
        saved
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
        let (reference, own) = (AgentRef::of(record), &definition.0);
        let window = own.settings.context_window.map(|tokens| tokens as usize);
        let memory = Memory::of_agent(Arc::clone(&runtime.memories), reference.clone(), window);
        let [of_turns, of_dreams] = tools::tools(
            &runtime.views,
            &record.address,
            own.memory,
            own.dreaming != Dreaming::Off,
        )?;
        Ok(Arc::new(Self {
            tools: tools.with(of_turns).with_dream_tools(of_dreams),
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
            self.runtime.services.backlog.lanes.note_models(&self.definition);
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

    pub(crate) fn has_strangers(&self) -> bool {
        self.definition.0.has_strangers(&self.address)
    }

    /// The files that the conversation's model writes.
    pub(crate) fn notes_of(&self, conversation: &ConversationAddress) -> Memory {
        if self.has_strangers() {
            self.memory.of_conversation(conversation)
        } else {
            self.memory.clone()
        }
    }
}

impl AgentCopy {
    /// Turns Letta's own dreaming off in this conversation, unless it is already.
    pub(crate) async fn stop_dreaming(&self, conversation: &LettaConversationId) -> Result<()> {
        let scope = self.scope(conversation);
        match self.connection.dreams(&scope).await? {
            true => self.link.stop_dreaming(&scope).await,
            false => Ok(()),
        }
    }
}
