//! Creating, adopting and forking Letta conversations, each behind a pending intent.

use super::inner::AgentInner;
use crate::{
    letta::{
        client::{ConversationChange, LettaConversation, Tagged},
        connection::{Connection, Proof},
    },
    store::state::{
        keys,
        records::{ConversationRecord, Health, Intent},
    },
    turn::ConversationLease,
    types::{
        error::{Error, ErrorKind, Result},
        ids::{ConversationAddress, LettaConversationId, random_id},
    },
};

pub(super) async fn create(
    inner: &AgentInner,
    owner: &ConversationLease,
    address: &ConversationAddress,
) -> Result<()> {
    let (agent, key) = (inner.record().await?, keys::conversation_intent(address));
    let new_record = |made: LettaConversation| new_record(inner, address, &made);
    let tag = match inner.state().get(&key).await? {
        Some(Intent::Create { tag, .. }) => {
            let found = inner.connection().await?.find_conversation(&inner.letta_id, &tag).await?;
            if let Some(Tagged { oldest, duplicates }) = found {
                let record = ConversationRecord { duplicates, ..new_record(oldest) };
                return save_record(owner, record).await;
            }
            tag
        }
        _ => {
            let tag = format!("letta-agent:{}", random_id());
            owner.lease().put(&key, &Intent::Create { tag: tag.clone(), server: None }).await?;
            tag
        }
    };
    let connection = inner.link.connection().await?;
    let mut record = new_record(connection.create_conversation(&inner.letta_id, &tag).await?);
    record.note_compiled(&agent, None);
    note_new(&connection, &record);
    save_record(owner, record).await
}

fn new_record(
    inner: &AgentInner,
    address: &ConversationAddress,
    made: &LettaConversation,
) -> ConversationRecord {
    let record = ConversationRecord::new(address.clone(), inner.letta_id.clone(), made.id.clone());
    ConversationRecord { letta_created: made.created(), ..record }
}

/// A conversation that was made on this connection needs no proof on it. Its queue still has to be
/// looked at, since Letta may hold an unfinished input of a lost conversation that had its id.
pub(super) fn note_new(connection: &Connection, record: &ConversationRecord) {
    connection.note_proof(record.proof_key(), Proof::Content);
}

/// Takes over a conversation that the crate didn't create.
pub(super) async fn adopt(
    inner: &AgentInner,
    owner: &ConversationLease,
    address: &ConversationAddress,
    id: &LettaConversationId,
) -> Result<()> {
    let (agent, connection) = (inner.record().await?, inner.link.connection().await?);
    let adopted_from = Some(id.clone());
    // Letta has one run lock for the `default` conversations of all agents, so turns there would
    // wait for each other. That conversation is therefore adopted as a copy.
    let (made, title) = if id.as_str() == "default" {
        (fork(inner, owner, address, &connection, id).await?, None)
    } else {
        let found = connection.retrieve_conversation(&inner.letta_id, id).await?;
        if found.agent_id.as_ref() != Some(&inner.letta_id) {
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
        ..new_record(inner, address, &made)
    };
    save_record(owner, ConversationRecord { title, adopted_from, applied: agent.applied, ..record })
        .await
}

/// Copies the Letta conversation `from` for use at `address`, after storing an intent. If the host
/// stops before the copy is recorded, the copy is left unused in Letta.
pub(super) async fn fork(
    inner: &AgentInner,
    owner: &ConversationLease,
    address: &ConversationAddress,
    connection: &Connection,
    from: &LettaConversationId,
) -> Result<LettaConversation> {
    owner
        .lease()
        .put(&keys::conversation_intent(address), &Intent::Fork { from: from.clone() })
        .await?;
    connection.fork_conversation(&inner.scope(from)).await
}

/// Cleans up after a fork that stopped before it was recorded: it may have copied a transcript to
/// this key, which a new conversation must not inherit.
pub(super) async fn abandon_fork(inner: &AgentInner, address: &ConversationAddress) -> Result<()> {
    match inner.state().get(&keys::conversation_intent(address)).await? {
        // Adopting `default` forks too, but copies no transcript.
        Some(Intent::Fork { from }) if from.as_str() != "default" => {
            inner.transcript(address).empty().await
        }
        _ => Ok(()),
    }
}

/// Replaces a stuck Letta conversation by a copy of it. The host's key then names the copy.
pub(super) async fn continue_in_fork(
    inner: &AgentInner,
    owner: &ConversationLease,
    connection: &Connection,
) -> Result<ConversationRecord> {
    let stuck = owner.record().await?;
    let copy = fork(inner, owner, &stuck.address, connection, &stuck.letta_id).await?;
    tracing::info!(from = %stuck.letta_id, to = %copy.id, "a stuck conversation goes on in a fork");
    owner
        .update_record(|record| {
            record.move_to(copy.id.clone(), copy.created());
            record.health = Health::Ready;
        })
        .await?;
    owner.lease().delete(&keys::conversation_intent(&stuck.address)).await?;
    let _ =
        connection.update_conversation(&stuck.letta_id, &ConversationChange::Archived(true)).await;
    owner.record().await.inspect(|record| note_new(connection, record))
}

pub(super) async fn save_record(
    owner: &ConversationLease,
    record: ConversationRecord,
) -> Result<()> {
    let intent = keys::conversation_intent(&record.address);
    owner.set_record(Some(record)).await?;
    owner.lease().delete(&intent).await
}
