//! Keeps track of the tasks that a conversation gives to other agents, so that they are erased with it.
//!
//! A task is noted before it is sent, and its caller is then looked at. A caller is marked before its tasks
//! are listed for erasure. So either the erasure finds the task, or the task is never sent.

use super::inner::RuntimeInner;
use crate::{
    store::{
        erasures::PendingErasure,
        state::{
            LeaseGuard, State,
            keys::{self, ERASURES, TASKS},
            knowledge::Erasure,
            operating::Wish,
            records::HandedTask,
        },
    },
    turn::forgotten,
    types::{
        error::Result,
        ids::{ConversationAddress, TurnKey},
    },
};

/// Fails if the caller is being erased.
pub(crate) async fn note(
    state: &State,
    caller: &ConversationAddress,
    task: HandedTask,
) -> Result<()> {
    let key = keys::task(caller, &task);
    let lease = state.lease(key.as_str(), "the task").await?;
    let is_new = !state.has(&key).await?;
    if is_new {
        lease.put(&key, &task).await?;
    }
    let is_kept = state.get(&keys::conversation(caller)).await?.is_some_and(|it| !it.forgetting)
        && has_agent(state, caller).await?;
    // An earlier try may have sent the task, and then the erasure has to find it.
    if is_new && !is_kept {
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
    let keys = state.list(&TASKS.of_conversation(caller)).await?;
    if keys.is_empty() {
        return Ok(());
    }
    // An import that is undone is tried again, and will then need its tasks.
    let is_import = state
        .get_unless_damaged(&keys::agent(&caller.agent))
        .await?
        .is_some_and(|it| it.is_importing);
    let first_caller =
        state.get_undamaged(&ERASURES.all()).await?.into_iter().find_map(|erasure| match erasure {
            Erasure::Conversation { address, first_caller, .. } if address == *caller => {
                first_caller
            }
            _ => None,
        });
    let first_caller = first_caller.or_else(|| Some(caller.clone()));
    for key in keys {
        if !is_import
            && let Some(HandedTask { address }) = state.get_unless_damaged(&key).await?
            && has_agent(state, &address).await?
            && let Some(record) = state.get_unless_damaged(&keys::conversation(&address)).await?
        {
            let (created, first_caller) = (Some(record.created), first_caller.clone());
            let erasure = Erasure::Conversation { address, created, first_caller };
            PendingErasure::begin(state, &erasure).await?.leave().await;
        }
        lease.delete(&key).await?;
    }
    Ok(())
}

/// For a task that another replica has taken up.
pub(crate) async fn cancel_elsewhere(
    runtime: &RuntimeInner,
    task: &ConversationAddress,
) -> Result<()> {
    let wish = Wish::Cancel(TurnKey::new(task.key.as_str())?);
    runtime.services.queue(task).ask_elsewhere(wish).await.map(drop)
}

async fn has_agent(state: &State, address: &ConversationAddress) -> Result<bool> {
    Ok(state.get_unless_damaged(&keys::agent(&address.agent)).await?.is_some_and(|it| !it.deleting))
}
