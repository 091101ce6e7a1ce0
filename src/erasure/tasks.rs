//! Finishes the erasure of the tasks that an erased conversation gave to other agents.

use std::time::SystemTime;

use tokio::time::{Instant, sleep};

use super::forget::{PAUSE, take_up};
use crate::{
    conversation::{inner::RuntimeInner, tasks},
    store::{
        erasures::PendingErasure,
        state::{
            keys::{ERASURES, Key},
            knowledge::Erasure,
        },
    },
    types::{
        error::{Error, ErrorKind, Result},
        ids::ConversationAddress,
        time::after,
    },
};

/// Returns once no task of these callers waits to be erased. Each can add its own tasks.
pub(crate) async fn finish(
    runtime: &RuntimeInner,
    is_caller: impl Fn(&ConversationAddress) -> bool,
) -> Result<()> {
    let (state, mut give_up) = (runtime.state(), after(runtime.state().patience()));
    loop {
        let (mut has_finished_any, mut is_any_left) = (false, false);
        for key in state.list(&ERASURES.all()).await? {
            match state.get_unless_damaged(&key).await? {
                Some(Erasure::Conversation { address, created, first_caller: Some(caller) })
                    if is_caller(&caller) =>
                {
                    let is_finished = finish_one(runtime, &key, &address, created).await?;
                    has_finished_any |= is_finished;
                    is_any_left |= !is_finished;
                }
                // Whoever has just finished it may have added another.
                None => has_finished_any |= !state.has(&key).await?,
                _ => {}
            }
        }
        match (has_finished_any, is_any_left) {
            (false, false) => return Ok(()),
            (true, _) => give_up = after(state.patience()),
            _ if runtime.services.tasks.closing.is_cancelled() => return Err(Error::shut_down()),
            _ if Instant::now() >= give_up => {
                return Err(Error::busy("a task's conversation", "another replica"));
            }
            _ => sleep(PAUSE).await,
        }
    }
}

/// Says whether it is finished. If not, another runtime is at work on the task or on its erasure.
async fn finish_one(
    runtime: &RuntimeInner,
    key: &Key<Erasure>,
    address: &ConversationAddress,
    created: Option<SystemTime>,
) -> Result<bool> {
    let Some(pending) = PendingErasure::take_up(runtime.state(), key).await? else {
        return Ok(false);
    };
    match take_up(runtime, address, created, pending).await {
        Err(error) if error.kind() == ErrorKind::Busy => {
            tasks::cancel_elsewhere(runtime, address).await.map(|()| false)
        }
        finished => finished.map(|()| true),
    }
}
