//! A message as Letta keeps it in a conversation's log, and so as the model is sent it.

use std::{collections::BTreeMap, fmt, time::SystemTime};

use serde::{Deserialize, Serialize};
use serde_json::{
    Value, json,
    value::{RawValue, to_raw_value},
};

use super::mend_surrogates;
use crate::{
    types::time,
    util::secret::{Secret, redact_all},
};

/// An object whose values stay as they were written. The order of a call's arguments reaches the
/// provider, whose cache depends on it.
type Fields = BTreeMap<String, Box<RawValue>>;

/// It names no agent and no conversation, and so fits into any copy.
#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct LogMessage {
    pub id: String,
    json: String,
}

impl LogMessage {
    /// `None` unless it is an object with an id, on one line.
    pub(crate) fn read(json: &str) -> Option<Self> {
        let mut fields: Fields =
            serde_json::from_str(json).ok().filter(|_| !json.contains('\n'))?;
        if let Some(metadata) = fields.get_mut("metadata")
            && let Ok(mut inner) = serde_json::from_str::<Fields>(metadata.get())
        {
            inner.retain(|name, _| name != "agent_id" && name != "conversation_id");
            *metadata = to_raw_value(&inner).ok()?;
        }
        let id = serde_json::from_str(fields.get("id")?.get()).ok()?;
        Some(Self { id, json: serde_json::to_string(&fields).ok()? })
    }

    pub(crate) fn json(&self) -> &str {
        &self.json
    }

    /// Takes the host's keys out of a tool's result, since a built-in may have printed one.
    pub(crate) fn redact(&mut self, secrets: &[Secret]) {
        if let Some(json) = self.without(secrets) {
            self.json = json;
        }
    }

    fn without(&self, secrets: &[Secret]) -> Option<String> {
        secrets.iter().find(|secret| self.json.contains(secret.expose()))?;
        let mut fields: Fields = serde_json::from_str(&self.json).ok()?;
        fields.get("role").filter(|role| role.get() == "\"toolResult\"")?;
        for (_, value) in
            fields.iter_mut().filter(|(name, _)| ["content", "details"].contains(&name.as_str()))
        {
            let mut json = value.get().to_owned();
            redact_all(secrets, &mut json);
            *value = RawValue::from_string(json).ok()?;
        }
        serde_json::to_string(&fields).ok()
    }

    pub(crate) fn value(&self) -> Value {
        let mended = |_| serde_json::from_str(&mend_surrogates(&self.json));
        serde_json::from_str(&self.json).or_else(mended).unwrap_or_default()
    }

    /// When Letta stored it, in Letta's own form.
    pub(crate) fn date(&self) -> Option<String> {
        #[derive(Deserialize)]
        struct Dated {
            metadata: Fields,
        }
        let dated: Dated = serde_json::from_str(&self.json).ok()?;
        serde_json::from_str(dated.metadata.get("created_at")?.get()).ok()
    }

    /// Whether the history's record with this id is a part of it.
    pub(crate) fn has_record(&self, record: &str) -> bool {
        record.split(':').next() == Some(&self.id)
    }

    /// The records that Letta's history would have for it, oldest first.
    pub(crate) fn records(&self) -> Vec<Value> {
        let (message, id) = (self.value(), &self.id);
        let parts = list(&message["content"]);
        let content = || Value::from_iter(parts.iter().map(to_record_part));
        let mut records = match (&message["metadata"]["compaction"], message["role"].as_str()) {
            (Value::Object(compaction), _) => vec![
                json!({"id": id, "message_type": "summary_message", "summary": compaction.get("summary")}),
            ],
            (_, Some("user")) => vec![
                json!({"id": id, "message_type": "user_message", "otid": message["otid"], "content": content()}),
            ],
            (_, Some("toolResult")) => vec![json!({
                "id": id, "message_type": "tool_return_message", "tool_return": content(),
                "tool_call_id": message["toolCallId"],
                "status": if message["isError"] == true { "error" } else { "success" },
            })],
            _ => parts.iter().enumerate().filter_map(|(at, part)| of_reply(id, at, part)).collect(),
        };
        let date = &message["metadata"]["created_at"];
        records.iter_mut().for_each(|record| record["date"] = date.clone());
        records
    }

    /// The messages of a history's records, oldest first. Records have no signatures, and reasoning
    /// is left out since providers take it only with one.
    pub(crate) fn of_records(records: &[Value]) -> Vec<Self> {
        let stem = |record: &Value| Some(record["id"].as_str()?.split(':').next()?.to_owned());
        let is_same_reply = |one: &Value, next: &Value| is_reply(next) && stem(one) == stem(next);
        let mut tools = BTreeMap::new();
        let messages = records.chunk_by(is_same_reply).zip(1..).filter_map(|(records, number)| {
            let (first, mut parts) = (records.first()?, Vec::new());
            let mut message = match first["message_type"].as_str()? {
                "user_message" => {
                    parts = to_log_parts(&first["content"]);
                    json!({"role": "user", "otid": first["otid"]})
                }
                "summary_message" => {
                    let summary = first["summary"].as_str()?;
                    parts = to_log_parts(&format!("A summary of earlier messages: {summary}").into());
                    json!({"role": "user", "metadata": {"compaction": {"summary": summary}}})
                }
                "tool_return_message" => {
                    parts = to_log_parts(&first["tool_return"]);
                    let call = first["tool_call_id"].as_str()?;
                    let is_error = first["status"] == "error";
                    json!({"role": "toolResult", "toolCallId": call, "toolName": tools.get(call), "isError": is_error})
                }
                _ => {
                    for record in records {
                        parts.extend(to_log_parts(&record["content"]));
                        let call = &record["tool_call"];
                        parts.extend(to_log_call(call));
                        tools.extend(call["tool_call_id"].as_str().map(|id| (id, &call["name"])));
                    }
                    empty_reply()
                }
            };
            let time = first["date"].as_str().and_then(time::parse).unwrap_or(SystemTime::UNIX_EPOCH);
            message["id"] = format!("ui-msg-{number}").into();
            message["timestamp"] = (time::to_micros(time) / 1_000).into();
            message["metadata"]["created_at"] = first["date"].clone();
            let mut fields: Fields = serde_json::from_str(&message.to_string()).ok()?;
            fields.insert("content".into(), to_raw_value(&parts).ok().filter(|_| !parts.is_empty())?);
            Self::read(&serde_json::to_string(&fields).ok()?)
        });
        messages.collect()
    }
}

// A message holds what users said, which has no place in a log.
impl fmt::Debug for LogMessage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.id)
    }
}

fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

fn is_reply(record: &Value) -> bool {
    let kinds = ["assistant_message", "reasoning_message", "approval_request_message"];
    kinds.iter().any(|kind| record["message_type"] == *kind)
}

fn of_reply(id: &str, at: usize, part: &Value) -> Option<Value> {
    Some(match part["type"].as_str()? {
        "text" => {
            let id = if at == 0 { id.to_owned() } else { format!("{id}:assistant:{at}") };
            json!({"id": id, "message_type": "assistant_message", "content": [part]})
        }
        "thinking" if part["thinking"] != "" => json!({
            "id": format!("{id}:reasoning:{at}"), "message_type": "reasoning_message",
            "reasoning": part["thinking"],
        }),
        "toolCall" => json!({
            "id": format!("{id}:tool:{}:request", part["id"].as_str()?),
            "message_type": "approval_request_message",
            "tool_call": {"tool_call_id": part["id"], "name": part["name"], "arguments": part["arguments"].to_string()},
        }),
        _ => return None,
    })
}

fn to_record_part(part: &Value) -> Value {
    match part["type"] == "image" {
        true => {
            json!({"type": "image", "source": {"media_type": part["mimeType"], "data": part["data"]}})
        }
        false => part.clone(),
    }
}

fn to_log_parts(content: &Value) -> Vec<Box<RawValue>> {
    let text = content.as_str().map(|text| json!({"type": "text", "text": text}));
    let parts = list(content).iter().map(|part| match &part["source"] {
        Value::Null => part.clone(),
        source => {
            json!({"type": "image", "mimeType": source["media_type"], "data": source["data"]})
        }
    });
    text.into_iter().chain(parts).filter_map(|part| to_raw_value(&part).ok()).collect()
}

fn to_log_call(call: &Value) -> Option<Box<RawValue>> {
    let part = json!({"type": "toolCall", "id": call["tool_call_id"], "name": call["name"]});
    let mut fields: Fields = serde_json::from_str(&part.to_string()).ok()?;
    let arguments = call["arguments"].as_str()?.replace('\n', " ");
    fields.insert("arguments".into(), RawValue::from_string(arguments).ok()?);
    to_raw_value(&fields).ok()
}

/// What Letta gives a reply of which it knows neither the model nor the cost.
fn empty_reply() -> Value {
    json!({
        "role": "assistant", "api": "local", "provider": "local", "model": "local", "stopReason": "stop",
        "usage": {
            "input": 0, "output": 0, "cacheRead": 0, "cacheWrite": 0, "totalTokens": 0,
            "cost": {"input": 0, "output": 0, "cacheRead": 0, "cacheWrite": 0, "total": 0},
        },
    })
}

#[test]
fn a_message_keeps_its_arguments_as_they_were_written_and_names_no_copy() {
    let content = r#"[{"type":"text","text":"\ud83d"},{"type":"toolCall","id":"c","name":"pay","arguments":{"z":1.0,"a":2}}]"#;
    let metadata =
        r#"{"agent_id":"a","conversation_id":"b","created_at":"2026-05-01T00:00:00.000Z"}"#;
    let json =
        format!(r#"{{"id":"m","role":"assistant","content":{content},"metadata":{metadata}}}"#);
    let message = LogMessage::read(&json).unwrap();
    assert!(message.json().contains(content) && !message.json().contains("_id"));
    assert_eq!(LogMessage::read(message.json()).unwrap(), message);
    let again = LogMessage::of_records(&message.records());
    assert_eq!((again.len(), again[0].date()), (1, message.date()));
    assert_eq!(again[0].records()[1]["tool_call"], message.records()[1]["tool_call"]);
    assert!(LogMessage::read("{}").is_none() && LogMessage::read("{\n\"id\":\"m\"}").is_none());
}
