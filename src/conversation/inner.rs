//! What the handles share: a runtime's parts, and an agent bound to them.

use std::{
    collections::HashSet,
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
};

use crate::{
    letta::{Link, connection::Connection, process::home::Home, protocol::command::Scope},
    memory::{self, Memory},
    store::{
        state::{State, keys, records::AgentRecord},
        transcript::TranscriptHandle,
    },
    tool::set::Toolset,
    turn::{Services, definition::AgentDefinition},
    types::{
        error::{Error, ErrorKind, Result},
        ids::{AgentAddress, ConversationAddress, LettaAgentId, LettaConversationId},
        settings::Dreaming,
    },
    util::workspace::Allowlist,
};

#[derive(Debug)]
pub(crate) struct RuntimeInner {
    pub services: Arc<Services>,
    pub link: Arc<Link>,
    /// Whether the host called `Server::accept_server_settings`, and so trusts the settings of a
    /// server that isn't private.
    pub accepts_server_settings: bool,
    pub directories: Allowlist,
    /// The agents whose memory this runtime has found sound, or has mended.
    pub checked_memories: Mutex<HashSet<LettaAgentId>>,
}

impl RuntimeInner {
    pub(crate) fn state(&self) -> &State {
        &self.services.state
    }

    pub(crate) fn has_private_server(&self) -> bool {
        self.link.home().is_some_and(Home::is_private)
    }

    /// The real path of a directory that conversations may work in, created if it is missing.
    pub(crate) async fn admit_directory(&self, dir: &Path) -> Result<PathBuf> {
        self.require_trusted_settings("working directories")?;
        self.directories.admit(dir).await
    }

    /// Built-in tools and working directories are only as safe as the server's settings.
    pub(crate) fn require_trusted_settings(&self, feature: &str) -> Result<()> {
        if self.has_private_server() || self.accepts_server_settings {
            return Ok(());
        }
        let message = format!(
            "{feature} depend on the server's own allow rules and hooks; use a private server, or \
             call `Server::accept_server_settings`"
        );
        Err(Error::new(ErrorKind::InvalidConfig, message))
    }

    /// Stores the dreaming setting: globally on a private server, and otherwise in the project's
    /// settings, because the global ones are then the user's own defaults.
    pub(crate) async fn set_dreaming(&self, scope: &Scope, wanted: Dreaming) -> Result<()> {
        self.link.connection().await?.set_dreaming(scope, wanted, self.has_private_server()).await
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
    pub definition: AgentDefinition,
    pub address: AgentAddress,
    pub letta_id: LettaAgentId,
    pub duplicates: Vec<String>,
    /// Whether a later revision of the definition has been applied to the agent.
    pub is_outdated: bool,
    pub memory: Memory,
    /// The definition's tools and the memory tools.
    pub tools: Toolset,
}

impl AgentInner {
    pub(crate) fn new(
        runtime: Arc<RuntimeInner>,
        definition: AgentDefinition,
        record: &AgentRecord,
    ) -> Result<Arc<Self>> {
        let services = &runtime.services;
        let memory = Memory::new(
            Arc::clone(&runtime.link),
            services.state.clone(),
            services.tasks.clone(),
            record,
        );
        Ok(Arc::new(Self {
            tools: definition.0.tools.with(memory::tools::tools(&memory, definition.0.memory)?),
            is_outdated: definition.0.revision < record.revision,
            address: record.address.clone(),
            letta_id: record.letta_id.clone(),
            duplicates: record.duplicates.clone(),
            runtime,
            definition,
            memory,
        }))
    }

    pub(crate) fn state(&self) -> &State {
        self.runtime.state()
    }

    pub(crate) async fn connection(&self) -> Result<Arc<Connection>> {
        self.runtime.link.connection().await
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
        self.runtime.set_dreaming(&scope, wanted).await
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
