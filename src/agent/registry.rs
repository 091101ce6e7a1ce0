//! The agents that are open in a runtime, for work that begins with no handle.

use std::{sync::Arc, time::Duration};

use futures::TryFutureExt;

use super::{
    binding::{self, Create},
    reminders, tasks,
};
use crate::{
    conversation::inner::{AgentInner, RuntimeInner},
    definition::{AgentDefinition, runtime_tools::RuntimeTool},
    store::state::{keys, records::AgentRecord},
    tool::{
        callback,
        set::{Action, RegisteredTool},
    },
    types::{
        error::Result,
        ids::{AgentAddress, LettaAgentId},
    },
};

/// Opens the agent, and notes it as open.
pub(crate) async fn bind(
    runtime: &Arc<RuntimeInner>,
    definition: AgentDefinition,
    address: AgentAddress,
    adopted: Option<LettaAgentId>,
    create: Create,
) -> Result<Arc<AgentInner>> {
    const LONGEST_PACED: Duration = Duration::from_secs(2);

    let is_new = !runtime.state().has(&keys::agent(&address)).await?;
    let open = binding::open(Arc::clone(runtime), definition, address, adopted, create);
    // Nothing begins until the block is polled.
    let open = async { runtime.services.tasks.finish(open).await };
    let agent = match is_new {
        true => runtime.creating.pace(String::new(), LONGEST_PACED, open).await?,
        false => open.await?,
    };
    runtime.agents.insert(&agent.address, &agent);
    Ok(agent)
}

/// The agent with this definition: the open one, or else one made from its record without asking
/// Letta. `None` if it has been deleted.
pub(crate) async fn get(
    runtime: &Arc<RuntimeInner>,
    address: &AgentAddress,
    definition: &AgentDefinition,
) -> Result<Option<Arc<AgentInner>>> {
    let Some(record) = runtime.state().get(&keys::agent(address)).await? else {
        return Ok(None);
    };
    match find(runtime, &record, definition) {
        Some(open) => Ok(Some(open)),
        None => assemble(runtime, definition, &record).map(Some),
    }
}

/// The open one, or else one that is opened as a host would open it.
pub(crate) async fn open(
    runtime: &Arc<RuntimeInner>,
    address: &AgentAddress,
    definition: &AgentDefinition,
    create: Create,
) -> Result<Arc<AgentInner>> {
    let record = runtime.state().get(&keys::agent(address)).await?;
    let find = || find(runtime, record.as_ref().filter(|record| !record.deleting)?, definition);
    let require_up = || record.iter().try_for_each(|it| runtime.copies.require_up(it));
    require_up()?;
    if let Some(open) = find() {
        return Ok(open);
    }
    let _opening = match record {
        Some(_) => runtime.opening.acquire().await.ok(),
        None => None,
    };
    require_up()?;
    match find() {
        Some(open) => Ok(open),
        None => bind(runtime, definition.clone(), address.clone(), None, create).await,
    }
}

fn find(
    runtime: &RuntimeInner,
    record: &AgentRecord,
    definition: &AgentDefinition,
) -> Option<Arc<AgentInner>> {
    runtime.agents.get(&record.address).filter(|open| {
        Arc::ptr_eq(&open.definition.0, &definition.0)
            && open.identity == record.identity
            && open.is_outdated == (definition.0.revision < record.revision)
    })
}

/// The agent of this record, with handlers for the tools that need the runtime.
pub(super) fn assemble(
    runtime: &Arc<RuntimeInner>,
    definition: &AgentDefinition,
    record: &AgentRecord,
) -> Result<Arc<AgentInner>> {
    let tools = definition.0.tools.map(|tool| {
        if let Some(kind) = definition.0.runtime_tools.get(&tool.name) {
            supply_handler(runtime, kind, Arc::make_mut(tool));
        }
    });
    AgentInner::new(Arc::clone(runtime), definition.clone(), &tools, record)
}

fn supply_handler(runtime: &Arc<RuntimeInner>, kind: &RuntimeTool, tool: &mut RegisteredTool) {
    let Action::Host { handler, .. } = &mut tool.action else { return };
    let backlog = Arc::clone(&runtime.services.backlog);
    *handler = match kind {
        RuntimeTool::Agent(definition) => {
            let (runtime, definition) = (Arc::downgrade(runtime), definition.clone());
            let run =
                move |task, cx| tasks::hand_over(runtime.clone(), definition.clone(), task, cx);
            let again = run.clone();
            // Asking again joins the same task, so the tool is its own check.
            tool.effect.joins_when_run_again = tool.effect.reconcile.is_none();
            tool.effect
                .reconcile
                .get_or_insert(callback(move |task, cx| again(task, cx).map_ok(Some)));
            callback(run)
        }
        RuntimeTool::SetReminder => {
            callback(move |args, cx| reminders::set(backlog.clone(), args, cx))
        }
        RuntimeTool::ListReminders => {
            callback(move |args, cx| reminders::list(backlog.clone(), args, cx))
        }
        RuntimeTool::CancelReminder => {
            callback(move |args, cx| reminders::cancel(backlog.clone(), args, cx))
        }
    };
}
