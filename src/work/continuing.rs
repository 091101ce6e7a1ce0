//! Answers the alarms of turns that were cut off, and of parked calls.

use std::sync::Arc;

use crate::{
    agent::{binding::Create, registry},
    conversation::{
        Conversation, decisions,
        inner::{AgentInner, RuntimeInner},
    },
    store::state::{
        State,
        journal::{self, Entry},
        keys::{self, INTENT_NAME, Key, PENDING, SETTLED},
        records::Parked,
    },
    tool::parking,
    turn::Mode,
    types::{
        error::{Error, Result},
        ids::AgentAddress,
    },
    waiting::{
        alarm::{Alarm, WHOLE},
        follow_ups,
    },
};

/// It is `Busy` while anyone has the conversation's lease, be that replica alive or not.
pub(super) async fn answer(runtime: &Arc<RuntimeInner>, alarm: &Alarm) -> Result<()> {
    let state = runtime.state();
    let parked = follow_ups::parked_call(state, alarm).await?;
    if let Some(parked) = parked.clone() {
        // The store alone tells whether there is anything to do, so no agent is opened in vain.
        if is_due(state, &parked).await? {
            let record = state.get(&keys::conversation(&parked.address)).await?;
            if record.is_some_and(|record| record.archived) {
                return Ok(());
            }
            let Some(agent) = agent(runtime, &parked.address.agent).await? else { return Ok(()) };
            return decisions::follow_up_if_due(&agent, parked).await;
        }
        if follow_ups::undecided(&parked).as_ref() == Some(alarm) {
            return Ok(());
        }
    }
    // An alarm is stored before its record. Only the lease shows that none is about to follow.
    let busy = || Error::busy("the conversation", "a turn or other work");
    let lease = state
        .try_lease(crate::store::state::keys::conversation_lease(&alarm.path))
        .await?
        .ok_or_else(busy)?;
    let mut journals = state.list(&PENDING.at(&format!("{}/", alarm.path))).await?;
    journals.retain(|key| alarm.name == WHOLE && key.name() != INTENT_NAME);
    let has_come = match follow_ups::parked_call(state, alarm).await? {
        Some(found) => parked.is_none() || state.has(&found.decision_key()).await?,
        None => false,
    };
    if journals.is_empty() && !has_come {
        lease.delete(&alarm.key()).await?;
    }
    lease.release().await;
    if has_come {
        runtime.services.backlog.ring(alarm.clone());
    }
    recover(runtime, &journals).await
}

/// Whether the call, or the one that it joined, is decided, expired or gone.
async fn is_due(state: &State, parked: &Parked) -> Result<bool> {
    let Some(first) = &parked.joins else { return parked.is_due(state).await };
    match parking::find(state, &parked.address.agent, first).await? {
        Some(first) => first.is_due(state).await,
        None => Ok(true),
    }
}

/// Recovers the conversation that these journals are in.
async fn recover(runtime: &Arc<RuntimeInner>, journals: &[Key<Entry>]) -> Result<()> {
    let (state, Some(first)) = (runtime.state(), journals.first()) else { return Ok(()) };
    let Some((queued, _)) = journal::read(state, first).await? else { return Ok(()) };
    // A task goes on where its caller does, which has to follow it.
    let is_awaited = !queued.cause.callers().is_empty();
    let agent = if is_awaited { None } else { agent(runtime, &queued.address.agent).await? };
    if let Some(agent) = agent {
        // A turn that resumes may run a call before it needs Letta, and so before it would notice
        // that its agent is being deleted.
        agent.record().await?;
        let conversation = Conversation::new(&agent, &queued.address);
        // The host's handles may be of an agent that another replica has since deleted and made anew.
        if runtime.agents.get(&agent.address).is_some_and(|open| open.identity != agent.identity) {
            agent.make_current();
        }
        return conversation.exclusive(Mode::NoWait, |_, _| async { Ok(()) }).await;
    }
    // It takes no definition to put a recorded outcome in the outbox, or to end a task whose caller
    // has gone. Nobody may have this one.
    for key in journals {
        if state.has(&SETTLED.at(key.path())).await? || queued.is_abandoned(state).await? {
            let queue = runtime.services.queue(&queued.address);
            let recover = async move { queue.exclusive(Mode::NoWait, |_| async { Ok(()) }).await };
            return runtime.services.tasks.finish(recover).await;
        }
    }
    Ok(())
}

/// The agent with the definition that is served, or else with the one that it was last opened with.
pub(super) async fn agent(
    runtime: &Arc<RuntimeInner>,
    address: &AgentAddress,
) -> Result<Option<Arc<AgentInner>>> {
    let lanes = &runtime.services.backlog.lanes;
    let served = lanes.served(&address.id);
    if let Some(definition) = &served {
        // Nobody may have opened it yet, which mends its files and applies its definition.
        match registry::open(runtime, address, definition, Create::Never).await {
            Err(error) if !error.is_retryable() => {}
            opened => return opened.map(Some),
        }
    }
    match served.or_else(|| Some(lanes.open_agent(&address.path())?.definition())) {
        Some(definition) => registry::get(runtime, address, &definition).await,
        None => Ok(None),
    }
}
