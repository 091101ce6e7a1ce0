//! Lets a conversation that Letta has lost go on under the same key, in a new one of Letta's.
//!
//! The record is marked as restoring until a turn completes. While it is, the first input that
//! reaches Letta carries a recap of the transcript, and each outcome says that it was rebuilt.

use std::sync::Arc;

use super::{creation, identity, inner::AgentInner, recap};
use crate::{
    letta::{
        client::ConversationChange,
        connection::{Connection, Proof},
    },
    store::state::{
        keys::SETTLED,
        records::{ConversationRecord, Health},
    },
    turn::ConversationLease,
    types::{
        error::{Error, ErrorKind, Result},
        ids::random_id,
        message::Status,
    },
};

/// The conversation's record, once Letta is known to have the conversation that it names, whole.
pub(super) async fn ensure_whole(
    inner: &AgentInner,
    owner: &ConversationLease,
    connection: &Arc<Connection>,
) -> Result<ConversationRecord> {
    let record = owner.record().await?;
    if connection.proof(&record.proof_key()) == Some(Proof::Content) {
        return Ok(record);
    }
    // Boxed, since few turns get here and all would carry its size.
    Box::pin(prove_or_replace(inner, owner, connection, record)).await
}

async fn prove_or_replace(
    inner: &AgentInner,
    owner: &ConversationLease,
    connection: &Arc<Connection>,
    record: ConversationRecord,
) -> Result<ConversationRecord> {
    let (found, turns) = futures::join!(
        identity::find(inner, connection, &record),
        identity::recorded_turns(inner, &record),
    );
    let (found, turns) = (found?, turns?);
    let has_transcript = turns.iter().any(|turn| turn.status == Some(Status::Completed));
    match found {
        Some(found) if identity::is_whole(connection, &record, &turns).await? => {
            let has_history =
                has_transcript || found.last_active().is_some() && record.letta_created.is_none();
            let update = |record: &mut ConversationRecord| {
                record.letta_created = found.created();
                record.has_history |= has_history;
            };
            owner.update_record(update).await?;
            connection.note_proof(owner.record().await?.proof_key(), Proof::Content);
        }
        _ if !has_transcript && had_history(inner, &record).await? => {
            return Err(beyond_rebuilding(&record));
        }
        found => replace(inner, owner, connection, &record, found.is_some()).await?,
    }
    owner.record().await
}

/// Whether there was anything to lose. A record of an earlier release doesn't say, but a turn's
/// key that is still stored does.
async fn had_history(inner: &AgentInner, record: &ConversationRecord) -> Result<bool> {
    Ok(record.has_history
        || record.adopted_from.is_some()
        || record.letta_created.is_none()
            && !inner.state().list(&SETTLED.of_conversation(&record.address)).await?.is_empty())
}

/// A crash before the record is written leaves only an empty conversation in Letta.
async fn replace(
    inner: &AgentInner,
    owner: &ConversationLease,
    connection: &Connection,
    lost: &ConversationRecord,
    is_still_own: bool,
) -> Result<()> {
    let tag = format!("letta-agent:{}", random_id());
    let new = connection.create_conversation(&inner.letta_id, &tag).await.map_err(|error| {
        if error.kind() == ErrorKind::NotFound { inner.missing_in_letta() } else { error }
    })?;
    tracing::warn!(
        agent = inner.address.id,
        from = %lost.letta_id,
        to = %new.id,
        "Letta has lost or damaged a conversation, which is rebuilt from its transcript"
    );
    let go_on = |record: &mut ConversationRecord| {
        record.move_to(new.id.clone(), new.created());
        (record.health, record.restoring) = (Health::Ready, true);
    };
    owner.update_record(go_on).await?;
    creation::note_new(connection, &owner.record().await?);
    if is_still_own {
        let archive = ConversationChange::Archived(true);
        let _ = connection.update_conversation(&lost.letta_id, &archive).await;
    }
    Ok(())
}

/// What the model has to be told with the next input, if Letta has yet to get it.
pub(super) async fn recap(
    inner: &AgentInner,
    connection: &Connection,
    record: &ConversationRecord,
) -> Result<Option<Vec<String>>> {
    if !record.restoring || connection.records(&record.letta_id, record.has_pictures).any().await? {
        return Ok(None);
    }
    let turns = identity::recorded_turns(inner, record).await?;
    let window = connection.retrieve_agent(&inner.letta_id).await?.context_window();
    match recap::of(&turns, window) {
        // A scratch transcript may have been emptied since the rebuild.
        None if record.has_history => Err(beyond_rebuilding(record)),
        recap => Ok(recap),
    }
}

/// For reading a conversation that is lost, which doesn't rebuild it.
pub(super) fn lost(record: &ConversationRecord) -> Error {
    let message = format!(
        "the conversation {:?} is gone from Letta; read its transcript, or send a turn to rebuild it",
        record.address.key.as_str()
    );
    Error::new(ErrorKind::NotFound, message)
}

fn beyond_rebuilding(record: &ConversationRecord) -> Error {
    let message = format!(
        "the conversation {:?} is gone from Letta or damaged there ({}), and there is no \
         transcript to rebuild it from; restore Letta's files, or forget it to start afresh",
        record.address.key.as_str(),
        record.letta_id
    );
    Error::new(ErrorKind::NotFound, message)
}
