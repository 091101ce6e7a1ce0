//! Keeps track of the tasks that a conversation gives to other agents, so that they are erased with it.
//!
//! A task is noted before it is sent, and its caller is then looked at. A caller is marked before its tasks
//! are listed for erasure. So either the erasure finds the task, or the task is never sent.

use crate::{
    store::{
        erasures::PendingErasure,
        state::{
            LeaseGuard, State,
            keys::{self, Key, TASKS},
            knowledge::Erasure,
            records::HandedTask,
        },
    },
    turn::forgotten,
    types::{
        error::Result,
        ids::{ConversationAddress, short_hash},
    },
};

/// Begins the key of a task's conversation and of its turn.
pub(crate) const KEY_PREFIX: &str = "task:";

pub(crate) fn key_of(caller: &ConversationAddress, task: &HandedTask) -> Key<HandedTask> {
    TASKS.at(&format!("{}/{}", caller.path(), short_hash(&task.address.path())))
}

/// Fails if the caller is being erased.
pub(crate) async fn note(
    state: &State,
    caller: &ConversationAddress,
    task: HandedTask,
) -> Result<()> {
    let key = key_of(caller, &task);
    let lease = state.lease(key.as_str(), "the task").await?;
    lease.put(&key, &task).await?;
    let is_kept = state.get(&keys::conversation(caller)).await?.is_some_and(|it| !it.forgetting)
        && has_agent(state, caller).await?;
    if !is_kept {
        lease.delete(&key).await?;
    }
    lease.release().await;
    is_kept.then_some(()).ok_or_else(|| forgotten(caller))
}

/// Stores an erasure for each of the caller's tasks, which any runtime then finishes.
pub(super) async fn begin_erasing(
    state: &State,
    lease: &LeaseGuard,
    caller: &ConversationAddress,
) -> Result<()> {
    for key in state.list(&TASKS.of_conversation(caller)).await? {
        if let Some(HandedTask { address }) = state.get_unless_damaged(&key).await?
            && has_agent(state, &address).await?
            && let Some(record) = state.get_unless_damaged(&keys::conversation(&address)).await?
        {
            let erasure = Erasure::Conversation { address, created: Some(record.created) };
            PendingErasure::begin(state, &erasure).await?.leave().await;
        }
        lease.delete(&key).await?;
    }
    Ok(())
}

async fn has_agent(state: &State, address: &ConversationAddress) -> Result<bool> {
    Ok(state.get_unless_damaged(&keys::agent(&address.agent)).await?.is_some_and(|it| !it.deleting))
}
