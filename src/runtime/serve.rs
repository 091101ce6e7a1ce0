//! Has a runtime do the waiting work of a definition.

use std::sync::Arc;

use super::Runtime;
use crate::{
    definition::AgentDefinition,
    types::{
        error::Result,
        ids::{definition_in, random_id},
    },
    waiting::lanes::Handler,
    work::background,
};

impl Runtime {
    /// Has this runtime do the waiting work of a definition, for all its tenants, until it shuts down.
    ///
    /// That is its [inboxes](crate::Inbox), schedules and reminders, the follow-ups of its parked
    /// and long calls, and its turns that were cut off. An agent is opened, or created, only when
    /// it has work due. Replicas that serve the same definition share the work. Serving an id
    /// again replaces its definition.
    ///
    /// An input starts at once on the replica that took it if that one serves it, and otherwise
    /// within about a second. One that can't be sent is tried again within 4 s if the cause is
    /// temporary, and within a minute if not. One that is over this definition's limits, or names a
    /// tool that it lacks, fails. A runtime works on at most 512 conversations of a definition at a
    /// time.
    ///
    /// ```
    /// # use letta_agent::{AgentDefinition, Runtime};
    /// # async fn example(runtime: Runtime, desk: AgentDefinition) -> letta_agent::Result<()> {
    /// runtime.serve(desk).await?;
    /// runtime.inbox("desk", Some("customer-42"), "main")?.send("Where is my order?").await?;
    /// # Ok(()) }
    /// ```
    pub async fn serve(&self, definition: AgentDefinition) -> Result<()> {
        let services = Arc::clone(&self.inner.services);
        let serve = async move {
            services.backlog.open_lane(definition.id(), Handler::Serve(definition.clone()))?;
            let own =
                |agent: &str| (definition_in(agent) == definition.id()).then(|| definition.clone());
            background::look_for_journals(&services, own, Some(random_id())).await?;
            background::look_for_parked(&services, own).await
        };
        self.inner.services.tasks.finish(serve).await
    }
}
