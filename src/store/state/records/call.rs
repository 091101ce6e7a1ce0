//! Calls that outlast their turn: parked ones, the decisions on those, and named effects.

use std::time::SystemTime;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::types::{
    approval::Resolution,
    budget::Bounds,
    ids::ConversationAddress,
    interaction::Origin,
    message::{CallStatus, ToolCall},
};

/// A call that awaits a decision. It is stored under its slot, which identical calls share.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Parked {
    /// `<slot>-<random>`.
    pub id: String,
    pub address: ConversationAddress,
    pub origin: Origin,
    pub call: ToolCall,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub summary: Option<String>,
    pub warning: Option<String>,
    /// Its tool's revision at the time, if the tool is one that can change.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub revision: Option<String>,
    /// The bounds of the turn that parked it, which its follow-up keeps.
    #[serde(flatten)]
    pub bounds: Bounds,
    #[serde(with = "crate::types::time")]
    pub time: SystemTime,
    #[serde(with = "crate::types::time::option")]
    pub expires: Option<SystemTime>,
    /// The approval in another conversation whose effect has the same name. This call never runs
    /// and is in no list: it is only followed up with that one's result.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub joins: Option<String>,
}

impl Parked {
    /// The id by which a person decides it.
    pub(crate) fn approval_id(&self) -> &str {
        self.joins.as_deref().unwrap_or(&self.id)
    }
}

/// The first decision on a parked call.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Decided {
    /// Its call has the arguments that were approved.
    pub parked: Parked,
    /// The model's arguments, if the approver changed them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub asked: Option<Value>,
    pub approved: bool,
    /// `None` if it expired.
    pub by: Option<String>,
    pub reason: Option<String>,
    #[serde(with = "crate::types::time")]
    pub time: SystemTime,
}

impl Decided {
    pub(crate) fn resolution(&self) -> Resolution {
        let Self { approved, by, reason, time, .. } = self.clone();
        Resolution { approved, by, reason, time }
    }

    /// Its call, as the model is told of it if it was denied.
    pub(crate) fn denied_call(&self) -> ToolCall {
        let output = Some("It was denied.".to_owned());
        ToolCall { status: CallStatus::Denied, output, ..self.parked.call.clone() }
    }

    /// Whether its follow-up turn runs the call.
    pub(crate) fn runs_call(&self) -> bool {
        self.approved && self.parked.joins.is_none()
    }
}

/// A person's approval of exactly one call.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Grant {
    pub resolution: Resolution,
    /// Whether they knew of an identical call with an unknown effect.
    pub warned: bool,
    /// Whether they changed its arguments on a live prompt, which its result has to say.
    pub changed: bool,
    /// The revision of the tool that they approved it for.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub revision: Option<String>,
}

/// The call that has a named effect. It is stored under a hash of the name, and changes only under
/// the name's lease.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Effect {
    /// It is `Pending` while it is parked, and `Unknown` from just before it starts until it ends.
    pub call: ToolCall,
    pub origin: Origin,
    /// When a call that started has surely stopped.
    #[serde(with = "crate::types::time::option")]
    pub deadline: Option<SystemTime>,
}
