//! The stored schemas of what operators see and do. The rules of [`records`](super::records) hold.

use std::time::SystemTime;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::keys::Key;
use crate::types::{
    error::Result,
    ids::{ConversationAddress, TurnKey},
    interaction::InteractionResponse,
    time,
};

/// It is empty: it says that the conversation at its path may have a `failed_turn`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct HasFailed {}

/// What one replica asks of the one that runs a conversation's turns.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Errand {
    pub address: ConversationAddress,
    pub wish: Wish,
    pub answer: Option<Result<()>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Wish {
    Cancel(TurnKey),
    Respond(InteractionResponse),
    /// The one response that can't be deserialised as such.
    Approve {
        prompt: String,
        by: String,
        reason: Option<String>,
        arguments: Option<Value>,
    },
}

/// An operator's action that has begun, under a digest of its key.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Acted {
    #[serde(with = "crate::types::time")]
    pub time: SystemTime,
    pub is_done: bool,
}

/// The name of a record that is swept away after `expiry`. Such names sort by that time.
pub(crate) fn expiring_name(expiry: SystemTime, name: &str) -> String {
    format!("{:016x}-{name}", time::to_micros(expiry))
}

impl<T> Key<T> {
    /// For a record with an [`expiring_name`].
    pub(crate) fn has_expired(&self) -> bool {
        self.name() < expiring_name(time::now(), "").as_str()
    }
}
