//! Has a runtime do the waiting work of a definition.

use std::sync::Arc;

use super::Runtime;
use crate::{
    agent::registry, definition::AgentDefinition, types::error::Result, waiting::lanes::Handler,
};

impl Runtime {
    /// Has this runtime do the waiting work of a definition, for all its tenants, until it shuts down.
    ///
    /// That is its [inboxes](crate::Inbox), schedules and reminders, the follow-ups of its parked
    /// and long calls, and its turns that were cut off. An agent is opened, or created, only when
    /// it has work due. Replicas that serve the same definition share the work. Serving an id
    /// again replaces its definition, also in a turn that waits for its hook or for its first answer
    /// from a model.
    ///
    /// An input starts at once on the replica that took it if that one serves it, and otherwise
    /// within about a second. One that can't be sent is tried again within 4 s if the cause is
    /// temporary, and within a minute if not. One that is over this definition's limits, or names a
    /// tool that it lacks, fails. A runtime takes on 512 conversations of a definition that have yet
    /// to get a [place](crate::RuntimeBuilder::max_turns_in_flight), and as many again of tenants
    /// that have none among those.
    ///
    /// ```
    /// # use letta_agent::{AgentDefinition, Runtime};
    /// # async fn example(runtime: Runtime, desk: AgentDefinition) -> letta_agent::Result<()> {
    /// runtime.serve(desk).await?;
    /// runtime.inbox("desk", Some("customer-42"), "main")?.send("Where is my order?").await?;
    /// # Ok(()) }
    /// ```
    pub async fn serve(&self, definition: AgentDefinition) -> Result<()> {
        let runtime = Arc::clone(&self.inner);
        let serve = async move {
            // The handles that the host has of these agents now recover under this definition too.
            for address in runtime.services.recovery_jobs.keys() {
                if address.id == definition.id()
                    && let Some(agent) = registry::get(&runtime, &address, &definition).await?
                {
                    agent.make_current();
                }
            }
            runtime.services.backlog.open_lane(definition.id(), Handler::Serve(definition.clone()))
        };
        self.inner.services.tasks.finish(serve).await
    }
}
