//! Finds an agent's turns that were cut off, and has them go on.

use std::{collections::BTreeSet, sync::Arc};

use super::{Conversation, inner::AgentInner};
use crate::{
    definition::AgentDefinition,
    store::state::{
        journal::Entry,
        keys::{self, INTENT_NAME, Key, PENDING},
    },
    turn::{Mode, Services},
    types::{error::Result, ids::ConversationAddress, time},
    waiting::lanes::Work,
};

/// Schedules a look at each of the agent's conversations that has a journal.
pub(crate) async fn watch_agent(inner: &AgentInner) -> Result<()> {
    if !inner.definition.0.resumes {
        return Ok(());
    }
    let journals = inner.state().list(&PENDING.of_agent(&inner.address)).await?;
    for path in conversations_of(&journals) {
        watch(&inner.runtime.services, &inner.definition, path, None).await?;
    }
    Ok(())
}

/// The paths of the conversations that these journals are in.
pub(crate) fn conversations_of(journals: &[Key<Entry>]) -> BTreeSet<&str> {
    let turns = journals.iter().filter(|key| key.name() != INTENT_NAME);
    turns.filter_map(Key::conversation_path).collect()
}

/// Schedules a look at one conversation, unless this runtime is at work in it.
pub(crate) async fn watch(
    services: &Services,
    definition: &AgentDefinition,
    path: &str,
    occasion: Option<String>,
) -> Result<()> {
    let record = match services.state.get(&keys::conversation_at(path)).await {
        // One damaged conversation must not keep its agent from opening.
        Err(error) if !error.is_retryable() => {
            tracing::warn!(%error, "can't look for a conversation's unfinished turns");
            None
        }
        record => record?,
    };
    if let Some(conversation) = record.map(|record| record.address)
        && !services.queues.get(&conversation).is_some_and(|queue| queue.has_live_turns())
    {
        let agent = conversation.agent.clone();
        services.plan(definition, &agent, Work::Resume { conversation, occasion }, time::now());
    }
    Ok(())
}

/// `Busy` while another replica has the conversation, be it alive or not.
pub(crate) async fn take_up(inner: &Arc<AgentInner>, address: &ConversationAddress) -> Result<()> {
    if conversations_of(&inner.state().list(&PENDING.of_conversation(address)).await?).is_empty() {
        return Ok(());
    }
    // A turn that resumes may run a call before it needs Letta, and so before it would notice that
    // its agent is being deleted.
    inner.record().await?;
    Conversation::new(inner, address).exclusive(Mode::NoWait, |_, _| async { Ok(()) }).await
}
