//! The agents that are open in a runtime, for work that begins with no handle.

use std::sync::{Arc, Weak};

use async_trait::async_trait;
use tokio::sync::Semaphore;

use crate::{
    agent::binding::{self, Create},
    conversation::{
        Conversation, Source,
        inner::{AgentInner, RuntimeInner},
    },
    store::state::{keys, records::AgentRecord},
    turn::{Opener, Turn, definition::AgentDefinition, request::TurnRequest},
    types::{
        error::{Error, Result},
        ids::{AgentAddress, ConversationAddress, LettaAgentId},
    },
    util::sync::Registry,
};

/// How many agents the background opens at once. A backlog would otherwise time Letta out.
const OPENING: usize = 16;

/// It keeps no agent open, so a runtime with many tenants holds only those that are in use.
#[derive(Debug)]
pub(super) struct OpenAgents {
    agents: Registry<AgentAddress, AgentInner>,
    opening: Semaphore,
}

impl Default for OpenAgents {
    fn default() -> Self {
        Self { agents: Registry::default(), opening: Semaphore::new(OPENING) }
    }
}

impl OpenAgents {
    pub(super) async fn bind(
        &self,
        runtime: &Arc<RuntimeInner>,
        definition: AgentDefinition,
        address: AgentAddress,
        adopted: Option<LettaAgentId>,
        create: Create,
    ) -> Result<Arc<AgentInner>> {
        let open = binding::open(Arc::clone(runtime), definition, address, adopted, create);
        let agent = runtime.services.tasks.finish(open).await?;
        self.agents.insert(&agent.address, &agent);
        Ok(agent)
    }

    pub(super) fn all(&self) -> Vec<Arc<AgentInner>> {
        self.agents.values()
    }

    /// The agent with this definition: the open one, or else one made from its record without
    /// asking Letta. `None` if it has been deleted.
    pub(super) async fn get(
        &self,
        runtime: &Arc<RuntimeInner>,
        address: &AgentAddress,
        definition: &AgentDefinition,
    ) -> Result<Option<Arc<AgentInner>>> {
        let Some(record) = runtime.state().get(&keys::agent(address)).await? else {
            return Ok(None);
        };
        match self.find(&record, definition) {
            Some(open) => Ok(Some(open)),
            None => AgentInner::new(Arc::clone(runtime), definition.clone(), &record).map(Some),
        }
    }

    /// The open one, or else one that is opened as a host would open it.
    pub(super) async fn open(
        &self,
        runtime: &Arc<RuntimeInner>,
        address: &AgentAddress,
        definition: &AgentDefinition,
        create: Create,
    ) -> Result<Arc<AgentInner>> {
        let record = runtime.state().get(&keys::agent(address)).await?;
        let find = || self.find(record.as_ref().filter(|record| !record.deleting)?, definition);
        let require_up =
            || record.iter().try_for_each(|it| runtime.links.require_up(it.server.as_deref()));
        require_up()?;
        if let Some(open) = find() {
            return Ok(open);
        }
        let _turn = self.opening.acquire().await;
        require_up()?;
        match find() {
            Some(open) => Ok(open),
            None => self.bind(runtime, definition.clone(), address.clone(), None, create).await,
        }
    }

    fn find(&self, record: &AgentRecord, definition: &AgentDefinition) -> Option<Arc<AgentInner>> {
        self.agents.get(&record.address).filter(|open| {
            Arc::ptr_eq(&open.definition.0, &definition.0)
                && open.letta_id == record.letta_id
                && open.is_outdated == (definition.0.revision < record.revision)
        })
    }
}

/// A runtime as its background work holds it, without keeping it alive.
#[derive(Clone, Debug)]
pub(super) struct WeakRuntime {
    pub runtime: Weak<RuntimeInner>,
    pub agents: Arc<OpenAgents>,
}

#[async_trait]
impl Opener for WeakRuntime {
    async fn submit(
        &self,
        definition: &AgentDefinition,
        address: &ConversationAddress,
        request: TurnRequest,
    ) -> Result<Turn> {
        let runtime = self.runtime.upgrade().ok_or_else(Error::shut_down)?;
        let agent = self.agents.open(&runtime, &address.agent, definition, Create::Always).await?;
        let chat = Conversation::open(&agent, address.key.as_str(), Source::New).await?;
        chat.queue.submit(chat.job(request)).await
    }
}
