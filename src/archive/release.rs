//! Lets the open work of an imported agent go on.
//!
//! Each record is put in its place, with its alarm, before the held one is deleted. One that is put
//! there twice after a crash finds its outcome, and doesn't run again.

use std::collections::BTreeSet;

use super::export::with_inputs;
use crate::{
    conversation::inner::RuntimeInner,
    store::state::{
        keys::{CONSUMERS, CONVERSATIONS, INBOX, PARKED, PENDING, PROGRESS},
        records::Parked,
    },
    turn::{ConversationLease, Mode},
    types::{
        error::{Error, Result},
        ids::{AgentAddress, ConversationAddress},
        time,
    },
    waiting::{
        alarm::Alarm,
        follow_ups,
        mailbox::LockedInbox,
        outbox,
        slot::{Slot, SlotKind},
    },
};

/// Returns how many turns, inputs, schedules and deliveries were held.
pub(crate) async fn release(runtime: &RuntimeInner, agent: &AgentAddress) -> Result<usize> {
    let (state, backlog) = (runtime.state(), &runtime.services.backlog);
    let mut all = with_inputs(state, &agent.path()).await?;
    all.extend(
        state.get_all(&CONVERSATIONS.of_agent(agent)).await?.into_iter().map(|it| it.address),
    );
    let parked = state.get_undamaged(&PARKED.of_agent(agent)).await?;
    let (mut released, mut seen) = (0, BTreeSet::new());
    for address in all.iter().filter(|address| seen.insert(address.path())) {
        let parked: Vec<_> =
            parked.iter().filter(|it| it.address == *address && it.bounds.is_in_doubt).collect();
        let has_turns = !state.list(&PENDING.of_conversation(address).held()).await?.is_empty();
        // A turn that resumes does so before any other of its conversation.
        let mode = if has_turns { Mode::Idle } else { Mode::Wait };
        if has_turns || !parked.is_empty() {
            let queue = runtime.services.queue(address);
            released += queue
                .exclusive(mode, |owner| async move {
                    release_turns(runtime, &owner, address, &parked).await
                })
                .await?;
            backlog.ring(Alarm::of_journals(&address.path()));
        }
        released +=
            release_inputs(runtime, address).await? + release_deliveries(runtime, address).await?;
    }
    Ok(released)
}

async fn release_turns(
    runtime: &RuntimeInner,
    owner: &ConversationLease,
    address: &ConversationAddress,
    parked: &[&Parked],
) -> Result<usize> {
    let (state, backlog, lease) = (runtime.state(), &runtime.services.backlog, owner.lease());
    let held = state.list(&PENDING.of_conversation(address).held()).await?;
    for key in &held {
        if !state.has(&key.released()).await? {
            owner.leave_for_recovery().await?;
            lease.put_all(&key.released(), &state.entries(key).await?).await?;
        }
        lease.delete(key).await?;
    }

    for parked in parked {
        let is_decided = state.has(&parked.decision_key()).await?;
        if let Some(alarm) =
            is_decided.then(|| follow_ups::at_once(parked)).or(follow_ups::undecided(parked))
        {
            backlog.set_alarm(lease, alarm).await?;
        }
    }
    Ok(held.len())
}

async fn release_inputs(runtime: &RuntimeInner, address: &ConversationAddress) -> Result<usize> {
    let (state, path, requests) =
        (runtime.state(), address.path(), INBOX.of_conversation(address).held());
    if state.list(&requests).await?.is_empty() {
        return Ok(0);
    }
    let mut inbox = LockedInbox::lock(&runtime.services.backlog, &path).await?;
    let (held, progress) = (state.list(&requests).await?, PROGRESS.at(&path).held());
    if let Some(imported) = state
        .get(&progress)
        .await?
        .filter(|it| it.taken.is_some() && it.taken != inbox.progress.taken)
    {
        inbox.finish().await?;
        if inbox.progress.taken.is_some() {
            return Err(Error::busy("the conversation's inbox", "a turn"));
        }
        inbox.set_progress(imported).await?;
    }
    for key in &held {
        let Some((slot, mut waiting)) = Slot::read(key.name()).zip(state.get(key).await?) else {
            continue;
        };
        let (mut request, now) = (waiting.request(state, key)?, time::now());
        // A long call's result may have come to the original at any time.
        request.bounds.is_in_doubt = slot.kind == SlotKind::Awaited
            || slot.is_due(now)
            || waiting.recurrence.as_ref().is_some_and(|it| it.next <= now);
        waiting.request = request.to_stored()?;
        inbox.put_back(slot, &waiting).await?;
    }
    inbox.lease.delete(&progress).await?;
    inbox.lease.delete_all(&requests).await?;
    inbox.release().await;
    Ok(held.len())
}

/// Those of a consumer that this store doesn't know stay held.
async fn release_deliveries(
    runtime: &RuntimeInner,
    address: &ConversationAddress,
) -> Result<usize> {
    let (state, path, mut released) = (runtime.state(), address.path(), 0);
    let lease = outbox::lease(state, &path).await?;
    for key in outbox::keys_of(state, &path)
        .await?
        .iter()
        .filter(|key| key.released().as_str() != key.as_str())
    {
        if let Some((consumer, _)) = outbox::consumer_and_path(key)
            && state.has(&CONSUMERS.at(consumer)).await?
            && let Some(delivery) = state.get(key).await?
        {
            lease.put(&key.released(), &delivery).await?;
            let alarm = outbox::alarm(consumer, &path, outbox::split_name(key.name()).0);
            runtime.services.backlog.set_alarm(&lease, alarm).await?;
            lease.delete(key).await?;
            released += 1;
        }
    }
    lease.release().await;
    Ok(released)
}
