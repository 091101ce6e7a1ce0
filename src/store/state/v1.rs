//! Reads the requests and journals of format version 1 as those of today.

use std::{sync::Arc, time::SystemTime};

use serde::{Deserialize, Deserializer, de::Error};
use serde_json::{Value, json};

use super::{cause::Cause, journal::Queued, records::Decided};
use crate::types::{
    budget::Bounds,
    ids::{ConversationAddress, TurnId, TurnKey},
    message::{Message, ToolCall},
};

#[derive(Default, Deserialize)]
#[serde(default)]
struct Request {
    kind: Kind,
    key: Option<String>,
    pieces: Vec<Value>,
    context: Value,
    only_tools: Option<Vec<String>>,
    result: Value,
    ends_at_result: bool,
    caps: Caps,
    is_posted: bool,
    merged: Vec<String>,
    levels_left: Option<u32>,
    is_unattended: bool,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Kind {
    #[default]
    Message,
    FollowUp(Box<Decided>),
    Round,
    Event,
    Reminder,
    Completion(Box<ToolCall>),
}

#[derive(Default, Deserialize)]
struct Caps {
    steps: Option<u64>,
    tokens: Option<u64>,
}

#[derive(Deserialize)]
struct FirstEntry {
    id: TurnId,
    address: ConversationAddress,
    key: TurnKey,
    digest: String,
    message: Message,
    context: Value,
    model: String,
    #[serde(with = "crate::types::time")]
    time: SystemTime,
    approval: Option<String>,
    #[serde(default)]
    runs_approved: bool,
    /// Only a message of plain text has these.
    bounds: Option<Bounds>,
    /// Only a turn that could resume has this.
    resumable: Option<Resumable>,
    #[serde(default)]
    is_posted: bool,
    #[serde(default)]
    merged: Vec<String>,
}

#[derive(Deserialize)]
struct Resumable {
    request: String,
    position: u64,
    max_resumes: u32,
    #[serde(with = "crate::types::time")]
    until: SystemTime,
}

impl Request {
    /// Its cause, its bounds and its content.
    fn upgrade(self) -> (Cause, Bounds, Value) {
        let Self { pieces, result, ends_at_result, levels_left, is_unattended, .. } = self;
        let is_event = matches!(self.kind, Kind::Event | Kind::Reminder);
        let cause = match self.kind {
            Kind::FollowUp(decided) => Cause::Decision(decided),
            Kind::Round => Cause::Round,
            Kind::Reminder => Cause::Reminder,
            Kind::Completion(call) => Cause::Completion(call),
            _ if self.is_posted => Cause::Inbox { merged: self.merged },
            _ if levels_left.is_some() => {
                Cause::Task { is_unattended, is_background: is_unattended, callers: Vec::new() }
            }
            _ => Cause::Send,
        };
        let inherited = || cause.decided()?.parked.bounds.only_tools.clone();
        let only_tools = self.only_tools.or_else(inherited);
        let Caps { steps: max_steps, tokens: max_tokens } = self.caps;
        let bounds = Bounds { only_tools, max_steps, max_tokens, levels_left, ..Bounds::default() };
        let content = json!({
            "pieces": pieces, "is_event": is_event, "result": result, "ends_at_result": ends_at_result,
        });
        (cause, bounds, content)
    }
}

/// A request that waits in an inbox, in today's form. `None` if it isn't one of version 1.
pub(crate) fn waiting_request(text: &str) -> Option<Value> {
    let stored: Value = serde_json::from_str(text).ok()?;
    stored.get("kind")?;
    let request = Request { is_posted: true, ..serde_json::from_value(stored).ok()? };
    let (key, context) = (request.key.clone(), request.context.clone());
    let (cause, bounds, content) = request.upgrade();
    Some(
        json!({"cause": cause, "key": key, "context": context, "bounds": bounds, "content": content}),
    )
}

/// Deserialises a journal's first entry, of either version.
pub(super) fn queued<'de, D: Deserializer<'de>>(from: D) -> Result<Arc<Queued>, D::Error> {
    let stored = Value::deserialize(from)?;
    let queued = match stored.get("cause") {
        Some(_) => serde_json::from_value(stored),
        None => serde_json::from_value(stored).and_then(FirstEntry::upgrade),
    };
    queued.map(Arc::new).map_err(D::Error::custom)
}

impl FirstEntry {
    fn upgrade(self) -> serde_json::Result<Queued> {
        let Self { id, address, key, digest, message, context, model, time, .. } = self;
        let (cause, bounds, content) = match &self.resumable {
            Some(Resumable { request, .. }) => serde_json::from_str::<Request>(request)?.upgrade(),
            None => {
                let cause = match self.approval {
                    Some(approval) => Cause::DecisionV1 { approval, runs_call: self.runs_approved },
                    None if self.is_posted => Cause::Inbox { merged: self.merged },
                    None => Cause::Send,
                };
                // Of any other input, too little was stored to make it again.
                let content =
                    self.bounds.as_ref().map(|_| json!({"pieces": [{"text": message.text()}]}));
                (cause, self.bounds.unwrap_or_default(), content.into())
            }
        };
        let (position, max_resumes, resume_until) =
            self.resumable.map_or((0, 0, time), |it| (it.position, it.max_resumes, it.until));
        Ok(Queued {
            id,
            address,
            key,
            digest,
            message,
            model,
            time,
            cause,
            context,
            bounds,
            content: content.to_string(),
            position,
            max_resumes,
            resume_until,
            after_rewind: None,
        })
    }
}
