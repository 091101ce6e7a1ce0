//! Removes a conversation from the stores and from Letta.
//!
//! Its record is marked first and deleted last. If a crash comes between, some turn keys are already
//! free, and the mark keeps the conversation from running those turns again.

use std::time::Duration;

use serde_json::Value;

use super::{identity, inner::RuntimeInner, tasks};
use crate::{
    copies::AgentRef,
    letta::client::ConversationChange,
    recall::remove_vectors,
    store::{
        memory::Versions,
        state::{
            LeaseGuard, State,
            keys::{
                self, CONTEXTS, DECIDED, EFFECTS, ERRANDS, FAILED, PARKED, PENDING, QUOTES,
                REQUESTS, RUNS, SETTLED, UNFINISHED,
            },
            knowledge::Version,
            records::{Context, ConversationRecord, Effect},
        },
    },
    tool::effect_name::EffectName,
    turn::{ConversationLease, Mode, TurnQueue},
    types::{
        error::{Error, ErrorKind, Result},
        ids::ConversationAddress,
        memory::Author,
    },
    util::boxed,
    waiting::{
        mailbox, outbox, removal,
        slot::{Slot, SlotKind},
    },
};

/// Letta goes on writing its own transcript for a moment after a turn has ended.
const LETTA_SETTLES: Duration = Duration::from_millis(300);

/// It is safe to repeat.
#[boxed]
pub(crate) async fn remove(
    runtime: &RuntimeInner,
    queue: &TurnQueue,
    owner: &ConversationLease,
) -> Result<()> {
    let (state, address) = (runtime.state(), &queue.address);
    if let Some(record) = owner.find_record().await {
        owner.update_record(|record| record.forgetting = true).await?;
        give_up_copy(runtime, &record).await?;
        // A dream has no effects, writes in another's name and has no work that waits.
        if !address.is_for_dreams() {
            strip_effects(state, address).await?;
            strip_authors(state, &record).await?;
        }
    }
    if runtime.copies.drop_stale(address, None).await? {
        tokio::time::sleep(LETTA_SETTLES).await;
    }
    runtime.copies.clear_traces().await?;
    purge(queue, owner).await?;
    if !address.is_for_dreams() {
        removal::clear(&runtime.services.backlog, owner.lease(), &address.path()).await?;
    }
    delete_record(queue, owner).await
}

/// Cancels the dream about this conversation, and removes the hidden one that it ran in.
pub(crate) async fn remove_dream(runtime: &RuntimeInner, of: &ConversationAddress) -> Result<()> {
    let queue = &runtime.services.queue(&of.of_dreams());
    if !runtime.state().has(&keys::conversation(&queue.address)).await? {
        return Ok(());
    }
    queue
        .exclusive(Mode::Removal, |owner| async move { remove(runtime, queue, &owner).await })
        .await
}

/// A private server's copy is noted, so that it is dropped. A remote one's can only be archived.
async fn give_up_copy(runtime: &RuntimeInner, record: &ConversationRecord) -> Result<()> {
    let (address, identity) = (record.address.agent.clone(), record.letta_agent.clone());
    let agent = AgentRef { address, identity };
    let is_only_copy = record.context == Context::OnlyInLetta;
    let copy = match runtime.copies.existing(&agent, is_only_copy).await {
        Err(error) if error.kind() == ErrorKind::AgentMissing => None,
        copy => copy?,
    };
    let Some(copy) = copy else { return Ok(()) };
    if is_only_copy {
        runtime.copies.note_former(&copy, record).await?;
    }
    match identity::find(runtime, &copy, record).await? {
        Some(found) if copy.is_private() => {
            runtime.copies.note_conversation(&copy, &record.address, &found).await
        }
        Some(found) => {
            copy.connection
                .update_conversation(&found.id, &ConversationChange::Archived(true))
                .await
        }
        // Letta may be unable to read a conversation that is still in its files.
        None if is_only_copy && copy.is_original() => {
            runtime.copies.note_named(&copy, record).await
        }
        None => Ok(()),
    }
}

async fn strip_effects(state: &State, address: &ConversationAddress) -> Result<()> {
    let is_own = |effect: &Effect| effect.origin.conversation == address.key.as_str();
    for key in state.list(&EFFECTS.of_agent(&address.agent)).await? {
        if !state.get_unless_damaged(&key).await?.as_ref().is_some_and(is_own) {
            continue;
        }
        let held = EffectName::at(&address.agent, &key).hold(state, state.lease_ttl()).await?;
        let held =
            held.ok_or_else(|| Error::busy("an effect's name", "a call of another conversation"))?;
        if let Some(mut effect) = state.get(&key).await?.filter(is_own) {
            let (call, origin) = (&mut effect.call, &mut effect.origin);
            (call.arguments, call.error, call.is_erased) = (Value::Null, None, true);
            call.output = call.output.take().map(|_| "It is no longer stored.".to_owned());
            (origin.conversation, origin.turn, origin.context) = Default::default();
            held.store(&effect).await?;
        }
        held.lease.release().await;
    }
    Ok(())
}

/// Takes the conversation's keys out of the versions of memory that it wrote.
async fn strip_authors(state: &State, record: &ConversationRecord) -> Result<()> {
    let mut locked = Versions::of_agent(state, &record.address.agent).lock().await?;
    for (number, version) in
        locked.versions.since(locked.index.version, Some(record.created)).await?
    {
        if matches!(&version.author, Author::Turn { conversation, .. } if conversation == record.address.key.as_str())
        {
            locked
                .rewrite(number, &Version { author: Author::Forgotten, call: None, ..version })
                .await?;
        }
    }
    locked.release().await;
    Ok(())
}

/// Deletes the context, the own notes, the embeddings and the quotes of the conversation at `path`.
#[boxed]
pub(crate) async fn purge_knowledge(state: &State, lease: &LeaseGuard, path: &str) -> Result<()> {
    lease.delete_all(&CONTEXTS.at(&format!("{path}/"))).await?;
    Versions::of_conversation(state, path).delete_all().await?;
    remove_vectors(state, path).await?.release().await;
    match state.has(&QUOTES.at(path)).await? {
        true => lease.delete(&QUOTES.at(path)).await,
        false => Ok(()),
    }
}

/// Deletes all that the stores hold of a conversation, but for its alarms and its record.
#[boxed]
pub(crate) async fn purge(queue: &TurnQueue, owner: &ConversationLease) -> Result<()> {
    let (state, lease, address) = (&queue.services.state, owner.lease(), &queue.address);
    for parked in state.get_undamaged(&PARKED.of_agent(&address.agent)).await? {
        if parked.address == *address {
            queue.services.backlog.unpark(lease, &address.agent, &parked.id).await?;
        }
    }
    for decided in state.get_undamaged(&DECIDED.of_agent(&address.agent)).await? {
        if decided.parked.address == *address {
            lease.delete(&DECIDED.named(&address.agent, &decided.parked.id)).await?;
        }
    }
    // The host's own inputs and schedules went before the purge began. Any that are there now came
    // since, and are for the next conversation under this key.
    let is_a_turns = |slot: &Slot| {
        matches!(slot.kind, SlotKind::Reminder | SlotKind::Awaited | SlotKind::Completed)
    };
    mailbox::clear(&queue.services.backlog, &address.path(), is_a_turns).await?;
    outbox::clear(state, &address.path()).await?;
    tasks::begin_erasing(state, lease, address).await?;
    queue.services.transcripts.delete(&address.path()).await?;
    purge_knowledge(state, lease, &address.path()).await?;
    queue.services.index.forget(&address.path());
    lease.delete_all(&PENDING.of_conversation(address)).await?;
    lease.delete_all(&UNFINISHED.of_conversation(address)).await?;
    lease.delete_all(&RUNS.of_conversation(address)).await?;
    lease.delete_all(&REQUESTS.of_conversation(address)).await?;
    lease.delete_all(&ERRANDS.of_conversation(address)).await?;
    if state.has(&FAILED.at(&address.path())).await? {
        lease.delete(&FAILED.at(&address.path())).await?;
    }
    lease.delete_all(&SETTLED.of_conversation(address)).await
}

pub(crate) async fn delete_record(queue: &TurnQueue, owner: &ConversationLease) -> Result<()> {
    owner.set_record(None).await.map(|()| queue.hub.reload(None))
}
