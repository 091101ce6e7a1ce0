//! Creating, adopting and forking Letta conversations, each behind a pending intent.

use serde_json::{Value, json};

use super::inner::Bound;
use crate::{
    letta::{
        connection::{Attachment, Connection},
        protocol::response::{id_of, oldest_tagged},
    },
    store::state::{
        keys,
        records::{Head, Health, Intent},
    },
    turn::Ownership,
    types::{
        error::{Error, ErrorKind, Result},
        ids::{ConversationAddress, LettaConversationId, random_id},
    },
};

/// All of the agent's conversations. Letta's paging is unreliable, and its limit is not capped.
pub(crate) async fn list(bound: &Bound) -> Result<Value> {
    let query = json!({"agent_id": bound.letta_id, "limit": 1_000_000});
    let mut response =
        bound.core.link.request(json!({"type": "conversation_list", "query": query})).await?;
    Ok(response["conversations"].take())
}

pub(super) async fn create(
    bound: &Bound,
    owner: &Ownership,
    address: &ConversationAddress,
) -> Result<()> {
    let (record, key) = (bound.record().await?, keys::conversation_intent(address));
    let new_head = |letta_id| Head::new(address.clone(), bound.letta_id.clone(), letta_id);
    let tag = match bound.state().get(&key).await? {
        Some(Intent::Create { tag }) => {
            if let Some((oldest, duplicates)) = oldest_tagged(&list(bound).await?, &tag) {
                return record_head(owner, Head { duplicates, ..new_head(id_of(oldest)?) }).await;
            }
            tag
        }
        _ => {
            let tag = format!("letta-agent:{}", random_id());
            owner.lease().put(&key, &Intent::Create { tag: tag.clone() }).await?;
            tag
        }
    };
    let connection = bound.core.link.connection().await?;
    let body = json!({"agent_id": bound.letta_id, "tags": [tag]});
    let created = connection.request(json!({"type": "conversation_create", "body": body})).await?;
    let mut head = new_head(id_of(&created["conversation"])?);
    head.note_compiled(&record, None);
    connection.set_attachment(Attachment::unstarted(bound.scope(&head.letta_id)));
    record_head(owner, head).await
}

/// Takes over a conversation that the crate didn't create.
pub(super) async fn adopt(
    bound: &Bound,
    owner: &Ownership,
    address: &ConversationAddress,
    id: &LettaConversationId,
) -> Result<()> {
    let (record, connection) = (bound.record().await?, bound.core.link.connection().await?);
    let adopted_from = Some(id.clone());
    // `default` shares one run lock with every other agent's.
    let (id, title) = if id.as_str() == "default" {
        (fork(bound, owner, address, &connection, id).await?, None)
    } else {
        let found = connection
            .request(json!({"type": "conversation_retrieve", "conversation_id": id}))
            .await?;
        let found = &found["conversation"];
        if found["agent_id"] != bound.letta_id.as_str() {
            let message =
                format!("the conversation {id} is another agent's; adopt that agent first");
            return Err(Error::invalid_input(message));
        }
        let heads = bound.state().get_all(&keys::HEADS.of_agent(&bound.address)).await?;
        if let Some(other) = heads.iter().find(|head| head.letta_id == *id) {
            let message = format!(
                "the conversation {id} already has the key {:?}; use that",
                other.address.key.as_str()
            );
            return Err(Error::new(ErrorKind::AlreadyExists, message));
        }
        (id.clone(), found["summary"].as_str().map(crate::types::sanitize::sanitize))
    };
    let head = Head::new(address.clone(), bound.letta_id.clone(), id);
    record_head(owner, Head { title, adopted_from, applied: record.applied, ..head }).await
}

/// Copies `from`, for the conversation at `address`. A copy that is never recorded is abandoned.
pub(super) async fn fork(
    bound: &Bound,
    owner: &Ownership,
    address: &ConversationAddress,
    connection: &Connection,
    from: &LettaConversationId,
) -> Result<LettaConversationId> {
    owner
        .lease()
        .put(&keys::conversation_intent(address), &Intent::Fork { from: from.clone() })
        .await?;
    let body = json!({"agent_id": bound.letta_id});
    let forked = connection
        .request(json!({"type": "conversation_fork", "conversation_id": from, "body": body}))
        .await?;
    let id = id_of(&forked["conversation"])?;
    connection.set_attachment(Attachment::unstarted(bound.scope(&id)));
    Ok(id)
}

/// Drops the transcript that an unrecorded fork may have copied to a key with no conversation.
pub(super) async fn abandon_fork(bound: &Bound, address: &ConversationAddress) -> Result<()> {
    match bound.state().get(&keys::conversation_intent(address)).await? {
        // Adopting `default` forks too, but copies no transcript.
        Some(Intent::Fork { from }) if from.as_str() != "default" => {
            let (transcripts, id) = (&bound.core.services.transcripts, address.path());
            bound.state().bounded(transcripts.empty(&id, bound.letta_id.as_str())).await
        }
        _ => Ok(()),
    }
}

/// Cures a stuck conversation: the same key goes on in a copy.
pub(super) async fn continue_in_fork(
    bound: &Bound,
    owner: &Ownership,
    connection: &Connection,
) -> Result<Head> {
    let stuck = owner.head().await?;
    let letta_id = fork(bound, owner, &stuck.address, connection, &stuck.letta_id).await?;
    tracing::info!(from = %stuck.letta_id, to = %letta_id, "a stuck conversation goes on in a fork");
    owner
        .update_head(|head| {
            (head.letta_id, head.health, head.compiled) = (letta_id, Health::Ready, None)
        })
        .await?;
    owner.lease().delete(&keys::conversation_intent(&stuck.address)).await?;
    let _ = connection.request(update(&stuck, json!({"archived": true}))).await;
    owner.head().await
}

pub(super) async fn record_head(owner: &Ownership, head: Head) -> Result<()> {
    let intent = keys::conversation_intent(&head.address);
    owner.set_head(Some(head)).await?;
    owner.lease().delete(&intent).await
}

pub(super) fn update(head: &Head, body: Value) -> Value {
    json!({"type": "conversation_update", "conversation_id": head.letta_id, "body": body})
}

pub(super) fn gone(head: &Head, cause: &Error) -> Error {
    let key = head.address.key.as_str();
    let message =
        format!("the conversation {key:?} is gone from Letta ({cause}); forget it to start afresh");
    Error::new(ErrorKind::NotFound, message)
}
