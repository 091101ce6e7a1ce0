//! Letta's commands as methods of a [`Connection`](super::connection::Connection), each with a
//! typed reply.
//!
//! A method never repeats a command that changes something. A refusal is an error, and so is silence
//! for longer than the request timeout.

mod agents;
mod conversations;
mod large;
mod memory;
mod providers;
mod raw;
mod records;
mod refusal;
mod turns;
mod window;

pub(crate) use agents::{AgentSpec, LettaAgent, MEMFS_TAG, new_creation_tag};
pub(crate) use conversations::{ConversationChange, LettaConversation};
pub(crate) use memory::Commit;
pub(crate) use raw::RawCommand;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::types::error::{Error, ErrorKind, Result};

/// What a search by creation tag has found. There is more than one only if a crash made the
/// creation happen again.
pub(crate) struct Tagged<T> {
    pub oldest: T,
    pub duplicates: Vec<String>,
}

impl<T> Tagged<T> {
    fn of(oldest_first: Vec<T>, id: impl Fn(T) -> String) -> Option<Self> {
        let mut found = oldest_first.into_iter();
        let (oldest, duplicates) = (found.next()?, found.map(id).collect::<Vec<_>>());
        if !duplicates.is_empty() {
            tracing::warn!(?duplicates, "a creation happened more than once; using the oldest");
        }
        Some(Self { oldest, duplicates })
    }
}

/// One field of a response, as its type.
fn field<T: DeserializeOwned>(mut response: Value, name: &str) -> Result<T> {
    let value = response.get_mut(name).map(Value::take).unwrap_or_default();
    serde_json::from_value(value).map_err(|error| {
        let message = format!("Letta's answer has no usable `{name}`; check the server's version");
        Error::new(ErrorKind::Server, message).with_source(error)
    })
}

/// The entries of a list in a response. One that can't be read must not hide the others.
fn entries<T: DeserializeOwned>(response: Value, name: &str) -> Vec<T> {
    let listed: Vec<Value> = field(response, name).unwrap_or_default();
    listed.into_iter().filter_map(|entry| serde_json::from_value(entry).ok()).collect()
}
