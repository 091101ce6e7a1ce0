//! Removes a conversation from the stores and from Letta.
//!
//! Its record is marked first and deleted last. If a crash comes between, some turn keys are already
//! free, and the mark keeps the conversation from running those turns again.

use std::time::Duration;

use serde_json::Value;

use super::{Conversation, identity, inner::RuntimeInner};
use crate::{
    copies::AgentRef,
    letta::client::ConversationChange,
    store::{
        erasures::PendingErasure,
        memory::Versions,
        state::{
            State,
            keys::{CONTEXTS, DECIDED, EFFECTS, PARKED, PENDING, RUNS, SETTLED, UNFINISHED},
            knowledge::{Erasure, Version},
            records::{Context, ConversationRecord, Effect},
        },
    },
    tool::effect_name::EffectName,
    turn::{ConversationLease, Exclusive, Mode, TurnQueue},
    types::{
        error::{Error, ErrorKind, Result},
        ids::ConversationAddress,
        memory::Author,
    },
    waiting::{
        mailbox, outbox, removal,
        slot::{Slot, SlotKind},
    },
};

/// Letta goes on writing its own transcript for a moment after a turn has ended.
const LETTA_SETTLES: Duration = Duration::from_millis(300);
/// How far the clocks of two replicas may differ.
const SKEW: Duration = Duration::from_secs(24 * 60 * 60);

impl Conversation {
    /// Cancels its turns, and erases it: its transcript, messages, pictures, turn keys, parked calls,
    /// waiting inputs, schedules and undelivered outcomes. Opening the key again starts a new
    /// conversation.
    ///
    /// The names of its [effects](crate::Tool::once_per) stay used, without their arguments and results.
    /// What it wrote into memory stays, and so do its forks and the tasks that it gave to other agents:
    /// see [erasing](crate::guide::storage#erasing). A remote server can't delete one conversation, and
    /// keeps its messages, archived, until the agent is deleted.
    ///
    /// If a crash or an error cuts this short once it has begun, a runtime finishes it unasked.
    pub async fn forget(&self) -> Result<()> {
        let forget = |this: Self, owner: Exclusive| async move {
            let (runtime, address) = (&this.inner.runtime, &this.queue.address);
            let record = owner.find_record().await;
            if let Some(record) = &record {
                this.check_agent(record).await?;
            }
            let erasure = Erasure::Conversation {
                address: address.clone(),
                created: record.map(|it| it.created),
            };
            let pending = PendingErasure::begin(runtime.state(), &erasure).await?;
            mailbox::clear(&runtime.services.backlog, &address.path(), |_| true).await?;
            remove(runtime, &this.queue, &owner).await?;
            pending.end(runtime.copies.has_others()).await
        };
        self.exclusive(Mode::Removal, forget).await?;
        // Calls of other conversations may have joined one that was parked here.
        self.inner.wake();
        Ok(())
    }
}

/// It is safe to repeat.
pub(crate) async fn remove(
    runtime: &RuntimeInner,
    queue: &TurnQueue,
    owner: &ConversationLease,
) -> Result<()> {
    let (state, address) = (runtime.state(), &queue.address);
    if let Some(record) = owner.find_record().await {
        owner.update_record(|record| record.forgetting = true).await?;
        give_up_copy(runtime, &record).await?;
        strip_effects(state, address).await?;
        strip_authors(state, &record).await?;
    }
    if runtime.copies.drop_stale(address, None).await? {
        tokio::time::sleep(LETTA_SETTLES).await;
    }
    runtime.copies.clear_traces().await?;
    purge(queue, owner).await?;
    removal::clear(&runtime.services.backlog, owner.lease(), &address.path()).await?;
    delete_record(queue, owner).await?;
    state.tidy().await
}

/// A private server's copy is noted, so that it is dropped. A remote one's can only be archived.
async fn give_up_copy(runtime: &RuntimeInner, record: &ConversationRecord) -> Result<()> {
    let (address, identity) = (record.address.agent.clone(), record.letta_agent.clone());
    let agent = AgentRef { address, identity, dreaming: Default::default() };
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
    let versions = Versions { state, agent: &record.address.agent };
    let lease = versions.rewriting_lease().await?;
    for number in (1..=versions.index().await?.version).rev() {
        let version = versions.get(number).await?;
        match &version.author {
            Author::Turn { conversation, .. } if conversation == record.address.key.as_str() => {
                lease
                    .put(&versions.key(number), &Version { author: Author::Forgotten, ..version })
                    .await?;
            }
            // A commit can have any date.
            Author::Letta => {}
            _ if version.time + SKEW < record.created => break,
            _ => {}
        }
    }
    lease.release().await;
    Ok(())
}

/// Deletes all that the stores hold of a conversation, but for its alarms and its record.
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
    queue.services.transcripts.delete(&address.path()).await?;
    lease.delete_all(&CONTEXTS.of_conversation(address)).await?;
    lease.delete_all(&PENDING.of_conversation(address)).await?;
    lease.delete_all(&UNFINISHED.of_conversation(address)).await?;
    lease.delete_all(&RUNS.of_conversation(address)).await?;
    lease.delete_all(&SETTLED.of_conversation(address)).await
}

pub(crate) async fn delete_record(queue: &TurnQueue, owner: &ConversationLease) -> Result<()> {
    owner.set_record(None).await.map(|()| queue.hub.reload(None))
}
