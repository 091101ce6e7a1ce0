//! The agents that are open in a runtime, for work that begins with no handle.

use std::sync::Arc;

use crate::{
    conversation::inner::{AgentInner, RuntimeInner},
    store::state::keys,
    turn::definition::AgentDefinition,
    types::{error::Result, ids::AgentAddress},
    util::sync::Registry,
};

/// It keeps no agent open, so a runtime with many tenants holds only those that are in use.
#[derive(Debug, Default)]
pub(super) struct OpenAgents(Registry<AgentAddress, AgentInner>);

impl OpenAgents {
    pub(super) fn add(&self, agent: &Arc<AgentInner>) {
        self.0.insert(&agent.address, agent);
    }

    pub(super) fn all(&self) -> Vec<Arc<AgentInner>> {
        self.0.values()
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
        let is_same = |open: &Arc<AgentInner>| {
            Arc::ptr_eq(&open.definition.0, &definition.0)
                && open.letta_id == record.letta_id
                && open.is_outdated == (definition.0.revision < record.revision)
        };
        match self.0.get(address).filter(is_same) {
            Some(open) => Ok(Some(open)),
            None => AgentInner::new(Arc::clone(runtime), definition.clone(), &record).map(Some),
        }
    }
}
