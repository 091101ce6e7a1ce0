//! The ids and store keys of parked calls. Identical calls in one conversation share a key, called
//! their slot, so a model that repeats a parked call doesn't create a second approval.

use crate::{
    store::state::{
        State,
        keys::{Key, PARKED},
        records::Parked,
    },
    types::{
        error::{Error, ErrorKind, Result},
        ids::{AgentAddress, ConversationAddress, random_id, short_hash},
        message::ToolCall,
    },
};

const FOLLOW_UP_PREFIX: &str = "approval:";
const SLOT_LENGTH: usize = 20;
const SUFFIX_LENGTH: usize = 8;

/// The name that a parked call is stored under. It is the same for identical calls in one
/// conversation.
fn slot(conversation: &ConversationAddress, call: &ToolCall) -> String {
    let mut slot = short_hash(&format!("{}/{}", conversation.path(), call.fingerprint()));
    slot.truncate(SLOT_LENGTH);
    slot
}

pub(crate) fn new_id(conversation: &ConversationAddress, call: &ToolCall) -> String {
    let mut id = format!("{}-{}", slot(conversation, call), random_id());
    id.truncate(SLOT_LENGTH + 1 + SUFFIX_LENGTH);
    id
}

/// Whether text from outside has the form of an id, and so is safe in a store key.
pub(crate) fn is_id(id: &str) -> bool {
    let is_hex = |part: &str, length| {
        part.len() == length && part.bytes().all(|b| matches!(b, b'0'..=b'9' | b'a'..=b'f'))
    };
    id.split_once('-')
        .is_some_and(|(slot, suffix)| is_hex(slot, SLOT_LENGTH) && is_hex(suffix, SUFFIX_LENGTH))
}

pub(crate) fn follow_up_key(id: &str) -> String {
    format!("{FOLLOW_UP_PREFIX}{id}")
}

/// The approval that a turn key belongs to, if any.
pub(crate) fn follows_up(turn_key: &str) -> Option<&str> {
    turn_key.strip_prefix(FOLLOW_UP_PREFIX).filter(|id| is_id(id))
}

pub(crate) fn check_not_reserved(turn_key: &str) -> Result<()> {
    match follows_up(turn_key) {
        Some(_) => Err(Error::invalid_input(format!(
            "the turn key {turn_key} is an approval's own; use another"
        ))),
        None => Ok(()),
    }
}

pub(crate) fn key(agent: &AgentAddress, id: &str) -> Key<Parked> {
    PARKED.named(agent, id.split('-').next().unwrap_or(id))
}

pub(crate) async fn find(state: &State, agent: &AgentAddress, id: &str) -> Result<Option<Parked>> {
    Ok(state.get(&key(agent, id)).await?.filter(|parked| parked.id == id))
}

pub(crate) fn not_found(id: &str) -> Error {
    let message = format!(
        "this agent has no approval {id:?}; take the id and the tenant from `pending_approvals`"
    );
    Error::new(ErrorKind::NotFound, message)
}

pub(crate) async fn find_identical(
    state: &State,
    conversation: &ConversationAddress,
    call: &ToolCall,
) -> Result<Option<Parked>> {
    state.get(&PARKED.named(&conversation.agent, &slot(conversation, call))).await
}
