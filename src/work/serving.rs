//! Works through the inboxes of the definitions that this runtime serves.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use crate::{
    agent::{binding::Create, registry},
    conversation::{Conversation, inner::RuntimeInner},
    definition::AgentDefinition,
    store::state::{
        keys::{self, AGENTS, PROGRESS},
        waiting::{Backoff, Progress},
    },
    turn::Services,
    types::{
        error::{Error, Result},
        ids::ConversationAddress,
        time::{self, from_micros},
    },
    waiting::{
        alarm::Alarm,
        lanes::Lane,
        mailbox::{self, LockedInbox},
        pick::Next,
    },
};

/// The longest pauses before a turn that couldn't be sent is tried again: after a failure that
/// passes by itself, and after one that someone has to mend.
const SHORT_PAUSE: Duration = Duration::from_secs(4);
const LONG_PAUSE: Duration = Duration::from_secs(60);

/// Long enough for another replica's next look at what is due.
const HOLDERS_CHANCE: Duration = Duration::from_millis(1_200);

/// Runs what is due in the alarm's conversation, and sets the alarm for what is left.
pub(crate) async fn answer(
    runtime: &Arc<RuntimeInner>,
    definition: &AgentDefinition,
    lane: &Lane,
    alarm: &Alarm,
) -> Result<()> {
    let (services, path) = (&runtime.services, &alarm.path);
    cancel_if_replaced(services, path).await?;
    if is_left_to_holder(runtime, path).await? {
        return Ok(());
    }
    let is_new = !services.state.has(&AGENTS.at(alarm.agent())).await?;
    let mut seat = if is_new { &lane.room_for_new } else { &lane.room }.enter(alarm.agent());
    if seat.is_none() {
        return Ok(());
    }
    // This lease only avoids duplicate effort. Two workers would be safe too, because of turn keys
    // and the conversation's lease.
    let Some(worker) = services.state.try_lease(format!("worker/{path}")).await? else {
        return Ok(());
    };
    // The agent is held from one turn to the next, so that it isn't opened again for each.
    let (mut _agent, mut failure) = (None, None);
    loop {
        let definition =
            &services.backlog.lanes.served(definition.id()).unwrap_or_else(|| definition.clone());
        let mut mailbox = LockedInbox::lock(&services.backlog, path).await?;
        let address = match next_step(&mut mailbox, definition, failure.take()).await? {
            Ok(address) => address,
            Err(next) => {
                mailbox.rearm(alarm, next).await?;
                // The worker's lease goes first, so that the next input's alarm can take it.
                worker.release().await;
                mailbox.release().await;
                return Ok(());
            }
        };
        mailbox.release().await;
        let Some(seat) = seat.take().or_else(|| lane.room.enter(alarm.agent())) else {
            worker.release().await;
            return Ok(());
        };
        let create = Create::ForInbox(path.clone());
        failure = match registry::open(runtime, &address.agent, definition, create).await {
            Ok(opened) => {
                Conversation::run_from_inbox(_agent.insert(opened), &address, seat).await.err()
            }
            Err(error) => Some(error),
        };
    }
}

/// Whether another replica has the conversation's copy, and has yet to have its chance at the work.
/// That spares restoring it here.
async fn is_left_to_holder(runtime: &RuntimeInner, path: &str) -> Result<bool> {
    let (state, copies) = (runtime.state(), &runtime.copies);
    if !state.is_shared() || copies.links.all().all(|link| link.files().is_none()) {
        return Ok(false);
    }
    let record = state.get_unless_damaged(&keys::conversation_at(path)).await?;
    let Some(record) = record.filter(|it| it.has_copy() && it.context_key().is_some()) else {
        return Ok(false);
    };
    if copies.holder_of(&record).await?.is_some() {
        return Ok(false);
    }
    let first = mailbox::slots(state, path).await?.iter().find_map(|slot| slot.due());
    Ok(first
        .is_some_and(|due| time::since(due) < HOLDERS_CHANCE && time::until(due) < HOLDERS_CHANCE))
}

/// The conversation to run a turn in, or else when to look again.
async fn next_step(
    mailbox: &mut LockedInbox,
    definition: &AgentDefinition,
    failure: Option<Error>,
) -> Result<Result<ConversationAddress, Option<SystemTime>>> {
    let next = async {
        mailbox.finish().await?;
        Ok(match &mailbox.progress.taken {
            Some(taken) => Ok(taken.address.clone()),
            None => match mailbox.next(&definition.0.limits).await? {
                Next::Turn(pick) => Ok(pick.taken.address),
                Next::Wait(time) => Err(time),
            },
        })
    };
    let backoff = match (next.await, failure) {
        (Ok(Err(time)), _) => {
            return mailbox.set_progress(Progress::default()).await.map(|()| Err(time));
        }
        (Ok(Ok(address)), None) => {
            let pause = mailbox.progress.backoff.as_ref().and_then(|it| it.pause_until(LONG_PAUSE));
            return Ok(pause.map_or(Ok(address), |time| Err(Some(time))));
        }
        (Err(error), _) | (_, Some(error)) => {
            tracing::warn!(%error, "a waiting input has to wait longer");
            let longest = if Error::is_retryable(&error) { SHORT_PAUSE } else { LONG_PAUSE };
            Backoff::after(mailbox.progress.backoff.as_ref(), error.to_string(), longest)
        }
    };
    let retry_at = backoff.retry_at;
    mailbox.set_progress(Progress { backoff: Some(backoff), ..mailbox.progress.clone() }).await?;
    Ok(Err(Some(retry_at)))
}

/// Cancels the conversation's running turn, if this runtime has it and it was running when a
/// replacing input came due.
async fn cancel_if_replaced(services: &Services, path: &str) -> Result<()> {
    let (state, now) = (&services.state, time::now());
    let newest = async || {
        let slots = mailbox::slots(state, path).await?;
        Result::<_>::Ok(slots.into_iter().rfind(|slot| slot.replaces && slot.is_due(now)))
    };
    if newest().await?.is_none() {
        return Ok(());
    }
    let record = state.get(&keys::conversation_at(path)).await?;
    let Some(queue) = record.and_then(|record| services.queues.get(&record.address)) else {
        return Ok(());
    };
    let Some(running) = queue.live_turns().into_iter().next() else { return Ok(()) };
    // The progress and the inbox are read after the running turn was found. So an input that is later
    // than `last_due` arrived after that turn began, and replaces it.
    let taken = state.get(&PROGRESS.at(path)).await?.and_then(|progress| progress.taken);
    let own = taken.filter(|taken| taken.turn.as_str() == running.key());
    let Some(slot) = newest().await?.filter(|slot| queue.may_replace(slot)) else { return Ok(()) };
    let was_running = match own {
        Some(taken) => slot.to_string() > taken.last_due,
        None => running.had_begun_at(from_micros(slot.time)),
    };
    if was_running {
        running.replace();
    }
    Ok(())
}
