//! What a host displays. Live turns, projected history and transcripts all use these types.

use std::time::SystemTime;

use serde::{Deserialize, Serialize};
use serde_json::Value;

/// What the user said in a turn, or all that the assistant did in reply.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Message {
    /// Who it is from.
    pub role: Role,
    /// Text, images and tool calls, in order.
    pub parts: Vec<Part>,
    /// When it began, if that is known.
    #[serde(default, with = "crate::types::time::option")]
    pub time: Option<SystemTime>,
}

impl Message {
    /// An empty message that begins now. Grow a reply with [`apply`](Self::apply).
    pub fn new(role: Role) -> Self {
        Self { role, parts: Vec::new(), time: Some(super::time::now()) }
    }

    /// The text parts, joined by blank lines.
    pub fn text(&self) -> String {
        let texts = self.parts.iter().filter_map(|part| match part {
            Part::Text { text } => Some(text.as_str()),
            _ => None,
        });
        texts.collect::<Vec<_>>().join("\n\n")
    }

    /// The tool calls among the parts.
    pub fn tool_calls(&self) -> impl Iterator<Item = &ToolCall> {
        self.parts.iter().filter_map(|part| match part {
            Part::ToolCall { call } => Some(call),
            _ => None,
        })
    }
}

/// Who a [`Message`] is from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Role {
    /// The person, or the host on their behalf.
    User,
    /// The agent.
    Assistant,
}

/// One piece of a [`Message`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
#[non_exhaustive]
pub enum Part {
    /// Text.
    #[non_exhaustive]
    Text {
        /// The text.
        text: String,
    },
    /// A picture, or a placeholder for one.
    #[non_exhaustive]
    Image {
        /// What is known of it.
        image: ImageRef,
    },
    /// A call of one of the application's tools.
    #[non_exhaustive]
    ToolCall {
        /// The call, with its result once it has one.
        call: ToolCall,
    },
}

impl Part {
    /// A text part.
    pub fn text(text: impl Into<String>) -> Self {
        Self::Text { text: text.into() }
    }
}

/// A picture in a [`Message`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ImageRef {
    /// Such as `image/png`.
    pub media_type: String,
    /// The SHA-256 of its bytes, in hex. Letta re-encodes some pictures, so history's can differ
    /// from the transcript's, which is of the bytes that were sent.
    pub sha256: String,
    /// Its size in bytes.
    pub size: u64,
    /// Its bytes as base64. Only history has them; without them, show a placeholder.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub data: Option<String>,
}

/// A call that the model asked for, and what became of it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ToolCall {
    /// The id that the model's provider chose. Providers may reuse ids.
    pub id: String,
    /// The key that the tool was given. It is unique to this call, unless the tool
    /// [names its effects](crate::Tool::once_per). Letta's history doesn't have it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub idempotency_key: Option<String>,
    /// The tool's name.
    pub name: String,
    /// The arguments. If they were cut off or malformed, it is a string with the start of what the
    /// model wrote.
    pub arguments: Value,
    /// How far the call got.
    pub status: CallStatus,
    /// What the model was told.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub output: Option<String>,
    /// The tool's full error, which the model never sees. Think before showing it to a user.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
    /// For a call that was parked, the id to resolve it by.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub approval_id: Option<String>,
    /// Whether it didn't run, because an earlier call had its [named effect](crate::Tool::once_per). Its
    /// status is that call's, and its output explains this to the model.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_repeat: bool,
    /// What tells it from other calls, where the idempotency key is its effect's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) own_key: Option<String>,
    /// Whether an erasure has changed its arguments or its context. It is then never run or reconciled.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) is_erased: bool,
    /// Whether it was approved as the next call of its tool after an erased one whose effect is unknown.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) lifts_guard: bool,
}

impl ToolCall {
    pub(crate) fn new(id: String, name: String, arguments: Value) -> Self {
        Self {
            id,
            idempotency_key: None,
            name,
            arguments,
            status: CallStatus::NotStarted,
            output: None,
            error: None,
            approval_id: None,
            is_repeat: false,
            own_key: None,
            is_erased: false,
            lifts_guard: false,
        }
    }

    /// The same for any call of this tool with these arguments.
    pub(crate) fn fingerprint(&self) -> String {
        crate::types::ids::json_hash(serde_json::json!([self.name, self.arguments]))
    }

    /// How a list of the calls that must not be repeated unasked has this one. A call with a named
    /// effect is told apart, since its name guards it for as long as its tool gives it one.
    pub(crate) fn guard_entry(&self, is_named: bool) -> String {
        format!("{}{}", if is_named { "named:" } else { "" }, self.fingerprint())
    }

    /// The same for every call of its tool, since an erased call's repeat can't be told by its arguments.
    pub(crate) fn tool_guard_entry(&self) -> String {
        format!("tool:{}", self.name)
    }

    /// Keeps a list of the calls whose effect is unknown up to date.
    pub(crate) fn track_unknown(&self, unknown: &mut Vec<String>) {
        match self.status {
            CallStatus::Unknown => {
                let entry = match self.is_erased {
                    true => self.tool_guard_entry(),
                    false => self.guard_entry(self.own_key.is_some()),
                };
                if !unknown.contains(&entry) {
                    unknown.push(entry);
                }
            }
            // A repeat that failed says nothing about the first call, so only a success clears it.
            CallStatus::Succeeded if !unknown.is_empty() => {
                let (fingerprint, tool) = (self.fingerprint(), self.tool_guard_entry());
                unknown.retain(|known| {
                    !(known.ends_with(&fingerprint) || self.lifts_guard && *known == tool)
                });
            }
            _ => {}
        }
    }

    /// What tells this call from the turn's others. It is the same in all the call's events, so
    /// use it to pair a result with its call.
    pub fn key(&self) -> &str {
        self.own_key.as_deref().unwrap_or(self.tool_key())
    }

    pub(crate) fn tool_key(&self) -> &str {
        self.idempotency_key.as_deref().unwrap_or(&self.id)
    }

    /// Gives the call its effect's idempotency key, and keeps its identity.
    pub(crate) fn share_key(&mut self, effect_key: String) {
        self.own_key = Some(self.key().to_owned());
        self.idempotency_key = Some(effect_key);
    }
}

/// How far a [`ToolCall`] got.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum CallStatus {
    /// It has no result yet. In an outcome, it never started and had no effect.
    NotStarted,
    /// It ran and returned a result, or got that of the call that
    /// [had its effect](crate::Tool::once_per).
    Succeeded,
    /// It ran and returned an error.
    Failed,
    /// A person or a permission said no, or nobody answered. It never ran.
    Denied,
    /// It named an unknown tool, had cut or invalid arguments, or passed a limit. It never ran.
    Refused,
    /// It was parked to await a decision, and had not run when the turn ended.
    Pending,
    /// It started, then timed out, panicked or was cut off. It may or may not have had its effect.
    Unknown,
}

impl CallStatus {
    /// Whether the tool's code began to run.
    pub fn started(self) -> bool {
        matches!(self, Self::Succeeded | Self::Failed | Self::Unknown)
    }

    /// Whether the call has had an effect, may have, or still can.
    pub(crate) fn may_take_effect(self) -> bool {
        self.started() || self == Self::Pending
    }
}

/// How a turn ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Status {
    /// The model finished its reply.
    Completed,
    /// The host cancelled it.
    Cancelled,
    /// The model failed, or the turn passed a limit.
    Failed,
    /// The host, the server, the link or the store went away in the middle of it.
    Interrupted,
}
