//! Creating, adopting and forking Letta conversations, each behind a pending intent.

use super::{inner::AgentInner, restore};
use crate::{
    copies::AgentCopy,
    letta::{
        client::{ConversationChange, LettaConversation, Tagged, new_creation_tag},
        connection::Proof,
    },
    store::{
        context,
        memory::Versions,
        state::{
            State,
            keys::{self, DREAMS, QUOTES},
            knowledge::{Dreamt, Quotes},
            records::{Context, ConversationRecord, Intent},
        },
    },
    turn::ConversationLease,
    types::{
        error::{Error, ErrorKind, Result},
        ids::{ConversationAddress, LettaConversationId},
        memory::Author,
    },
    util::boxed,
};

pub(super) async fn create(
    inner: &AgentInner,
    owner: &ConversationLease,
    address: &ConversationAddress,
) -> Result<()> {
    let (copy, key) = (inner.copy().await?, keys::conversation_intent(address));
    let (tag, found) = match inner.state().get(&key).await? {
        Some(Intent::Create { tag, .. }) => {
            let found = copy.connection.find_conversation(copy.id(), &tag).await?;
            (tag, found)
        }
        _ => {
            let tag = new_creation_tag();
            owner.lease().put(&key, &Intent::Create { tag: tag.clone(), server: None }).await?;
            (tag, None)
        }
    };
    let mut record = match found {
        Some(Tagged { oldest, duplicates }) => {
            ConversationRecord { duplicates, ..new_record(inner, address, &oldest) }
        }
        None => {
            let made = copy.connection.create_conversation(copy.id(), &tag).await?;
            let mut record = new_record(inner, address, &made);
            (record.prompt, record.applied) = (Some(copy.prompt()), copy.agent.applied.clone());
            note_new(&copy, &record);
            record
        }
    };
    let (copies, held) = (&inner.runtime.copies, keys::INBOX.of_conversation(address).held());
    record.may_have_held_work = !inner.state().list(&held).await?.is_empty();
    copies.note_named(&copy, &record).await?;
    record.context = copies.new_context(&copy, owner.lease(), address, Vec::new()).await?;
    save_record(owner, record).await
}

fn new_record(
    inner: &AgentInner,
    address: &ConversationAddress,
    made: &LettaConversation,
) -> ConversationRecord {
    let record = ConversationRecord::new(address.clone(), inner.identity.clone(), made.id.clone());
    ConversationRecord { letta_created: made.created(), ..record }
}

/// A conversation that was made on this connection needs no proof on it. Its queue still has to be
/// looked at, since Letta may hold an unfinished input of a lost conversation that had its id.
pub(super) fn note_new(copy: &AgentCopy, record: &ConversationRecord) {
    copy.connection.note_proof(record.proof_key(), Proof::Content);
}

/// Takes over a conversation that the crate didn't create.
pub(super) async fn adopt(
    inner: &AgentInner,
    owner: &ConversationLease,
    address: &ConversationAddress,
    id: &LettaConversationId,
) -> Result<()> {
    let copy = inner.copy().await?;
    let adopted_from = Some(id.clone());
    // Letta has one run lock for the `default` conversations of all agents, so turns there would
    // wait for each other. That conversation is therefore adopted as a copy.
    let (made, title) = if id.as_str() == "default" {
        announce_fork(owner, address, id).await?;
        (copy.connection.fork_conversation(&copy.scope(id)).await?, None)
    } else {
        let found = copy.connection.retrieve_conversation(copy.id(), id).await?;
        if found.agent_id.as_ref() != Some(copy.id()) {
            let message =
                format!("the conversation {id} is another agent's; adopt that agent first");
            return Err(Error::invalid_input(message));
        }
        let records = inner.state().get_all(&keys::CONVERSATIONS.of_agent(&inner.address)).await?;
        if let Some(other) = records.iter().find(|record| {
            record.letta_id == *id
                && record.letta_created.is_none_or(|created| found.created() == Some(created))
        }) {
            let message = format!(
                "the conversation {id} already has the key {:?}; use that",
                other.address.key.as_str()
            );
            return Err(Error::new(ErrorKind::AlreadyExists, message));
        }
        let title = found.title.as_deref().map(crate::types::sanitize::sanitize);
        (found, title)
    };
    let record = ConversationRecord {
        has_history: made.last_active().is_some(),
        has_pictures: made.last_active().is_some(),
        last_active: made.last_active(),
        ..new_record(inner, address, &made)
    };
    save_record(
        owner,
        ConversationRecord { title, adopted_from, applied: copy.agent.applied, ..record },
    )
    .await?;
    if copy.link.files().is_some() {
        restore::take_in(&inner.runtime, &inner.reference, owner, true).await?;
    }
    Ok(())
}

/// Stores the intent to copy the conversation `from` for use at `address`.
pub(super) async fn announce_fork(
    owner: &ConversationLease,
    address: &ConversationAddress,
    from: &LettaConversationId,
) -> Result<()> {
    owner
        .lease()
        .put(&keys::conversation_intent(address), &Intent::Fork { from: from.clone() })
        .await
}

/// Copies the Letta conversation `from` for use at `address`, up to and including the record `last`.
/// Nothing names the copy or its context yet.
pub(super) async fn fork(
    inner: &AgentInner,
    copy: &AgentCopy,
    owner: &ConversationLease,
    address: &ConversationAddress,
    from: &LettaConversationId,
    last: Option<&str>,
) -> Result<(LettaConversation, Context)> {
    let Some(log) = copy.read_log(from).await? else {
        let made = match last {
            Some(last) => copy.connection.fork_conversation_at(&copy.scope(from), last).await?,
            None => copy.connection.fork_conversation(&copy.scope(from)).await?,
        };
        return Ok((made, Context::InCopy));
    };
    let mut messages = log.context;
    if let Some(last) = last {
        let kept = messages.iter().position(|message| message.has_record(last));
        messages.truncate(
            1 + kept.ok_or_else(|| {
                Error::new(ErrorKind::Server, "Letta's history and its files differ; try again")
            })?,
        );
    }
    let made = inner.runtime.copies.make_conversation(copy, address, messages.clone()).await?;
    Ok((made, context::create(owner.lease(), address, messages).await?))
}

/// Gives a fork its source's own notes, and what that has quoted and dreamt about.
pub(super) async fn copy_memory(
    state: &State,
    owner: &ConversationLease,
    from: &ConversationAddress,
    to: &ConversationAddress,
) -> Result<()> {
    let mut versions = Versions::of_conversation(state, &from.path()).all().await?;
    for version in &mut versions {
        if let Author::Turn { conversation, .. } | Author::Dream { conversation, .. } =
            &mut version.author
        {
            *conversation = to.key.to_string();
        }
    }
    if !versions.is_empty() {
        Versions::of_conversation(state, &to.path()).replace(versions).await?;
    }
    if let Some(quotes) = state.get(&QUOTES.at(&from.path())).await? {
        owner
            .lease()
            .put(&QUOTES.at(&to.path()), &Quotes { key: to.key.clone(), ..quotes })
            .await?;
    }
    if let Some(dreamt) = state.get(&DREAMS.at(&from.path())).await? {
        owner.lease().put(&DREAMS.at(&to.path()), &Dreamt { open: None, ..dreamt }).await?;
    }
    Ok(())
}

/// Cleans up after a fork that stopped before it was recorded: it may have copied a transcript and
/// a context to this key, which a new conversation must not inherit.
pub(super) async fn abandon_fork(
    inner: &AgentInner,
    owner: &ConversationLease,
    address: &ConversationAddress,
) -> Result<()> {
    match inner.state().get(&keys::conversation_intent(address)).await? {
        // Adopting `default` forks too, but copies no transcript.
        Some(Intent::Fork { from }) if from.as_str() != "default" => {
            super::forget::purge_knowledge(inner.state(), owner.lease(), &address.path()).await?;
            owner.lease().delete(&DREAMS.at(&address.path())).await?;
            inner.transcript(address).empty().await
        }
        _ => Ok(()),
    }
}

/// Replaces a stuck Letta conversation by a copy of it. The host's key then names the copy.
#[boxed]
pub(super) async fn continue_in_fork(
    inner: &AgentInner,
    owner: &ConversationLease,
    copy: &AgentCopy,
) -> Result<ConversationRecord> {
    let stuck = owner.record().await?;
    announce_fork(owner, &stuck.address, &stuck.letta_id).await?;
    let (made, place) = fork(inner, copy, owner, &stuck.address, &stuck.letta_id, None).await?;
    tracing::info!(from = %stuck.letta_id, to = %made.id, "a stuck conversation goes on in a fork");
    owner
        .update_record(|record| {
            record.move_to(made.id.clone(), made.created());
            record.context = place;
        })
        .await?;
    owner.lease().delete(&keys::conversation_intent(&stuck.address)).await?;
    let record = owner.record().await?;
    context::delete_others(inner.state(), owner.lease(), &record).await?;
    retire(inner, copy, &stuck.letta_id, &record).await;
    Ok(record)
}

/// After the record has moved from the Letta conversation `old` to a new one.
pub(super) async fn retire(
    inner: &AgentInner,
    copy: &AgentCopy,
    old: &LettaConversationId,
    record: &ConversationRecord,
) {
    note_new(copy, record);
    let _ = copy.connection.update_conversation(old, &ConversationChange::Archived(true)).await;
    restore::drop_stale(&inner.runtime, record).await;
}

pub(super) async fn save_record(
    owner: &ConversationLease,
    record: ConversationRecord,
) -> Result<()> {
    let intent = keys::conversation_intent(&record.address);
    owner.set_record(Some(record)).await?;
    owner.lease().delete(&intent).await
}
