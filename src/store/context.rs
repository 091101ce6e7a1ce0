//! A conversation's messages as the model sees them.
//!
//! A turn appends its own, and a compaction replaces them all. A rewind stores a context under a new
//! name, so that one write of the conversation's record moves to it.

use std::collections::HashMap;

use super::state::{
    LeaseGuard, State,
    keys::{CONTEXTS, Key},
    knowledge::ContextEntry,
    records::{Context, ConversationRecord},
};
use crate::{
    letta::protocol::message::LogMessage,
    types::{
        error::{ErrorKind, Result},
        ids::{ConversationAddress, random_id},
    },
    util::boxed,
};

fn key(address: &ConversationAddress, name: &str) -> Key<ContextEntry> {
    CONTEXTS.at(&format!("{}/{name}", address.path()))
}

impl ConversationRecord {
    pub(crate) fn context_key(&self) -> Option<Key<ContextEntry>> {
        match &self.context {
            Context::Stored(name) => Some(key(&self.address, name)),
            _ => None,
        }
    }
}

/// `None` unless the store has it. One that is damaged counts as none, since a copy or the transcript
/// can stand in for it.
#[boxed]
pub(crate) async fn read(
    state: &State,
    record: &ConversationRecord,
) -> Result<Option<Vec<LogMessage>>> {
    let Some(key) = record.context_key() else { return Ok(None) };
    let entries = match state.entries(&key).await {
        Err(error) if error.kind() == ErrorKind::Corrupt => {
            tracing::warn!(%error, "a conversation's stored context can't be used");
            return Ok(None);
        }
        read => read?,
    };
    let (mut messages, mut positions) = (Vec::new(), HashMap::new());
    for message in entries.into_iter().flat_map(|entry| entry.messages) {
        let position = *positions.entry(message.id.clone()).or_insert(messages.len());
        match messages.get_mut(position) {
            Some(earlier) => *earlier = message,
            None => messages.push(message),
        }
    }
    let is_missing = messages.is_empty() && record.has_history && !record.restoring;
    Ok((!is_missing).then_some(messages))
}

/// Stores a context under a new name, which counts once a record has it.
#[boxed]
pub(crate) async fn create(
    lease: &LeaseGuard,
    address: &ConversationAddress,
    messages: Vec<LogMessage>,
) -> Result<Context> {
    let name = random_id();
    if !messages.is_empty() {
        lease.put(&key(address, &name), &ContextEntry { messages }).await?;
    }
    Ok(Context::Stored(name))
}

/// Deletes those of the conversation that its record doesn't name.
#[boxed]
pub(crate) async fn delete_others(
    state: &State,
    lease: &LeaseGuard,
    record: &ConversationRecord,
) -> Result<()> {
    let own = record.context_key();
    for key in state.list(&CONTEXTS.of_conversation(&record.address)).await? {
        if own.as_ref().is_none_or(|own| own.as_str() != key.as_str()) {
            lease.delete(&key).await?;
        }
    }
    Ok(())
}
