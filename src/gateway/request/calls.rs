//! Takes the gateway's marks off the calls in a conversation's history.

use std::collections::HashSet;

use serde_json::{Value, json};

use super::json::Json;
use crate::{
    gateway::reply::comparable_id,
    letta::protocol::mark::{self, BrokenCall, GATEWAY_TOOL},
};

/// Returns the ids that Letta has for the calls.
pub(super) fn unmark(history: &mut [Json<'_>]) -> HashSet<String> {
    let mut used = HashSet::new();
    for message in history {
        // Mistral is also told whose result it is, though it doesn't need that.
        if message.is("role", &["tool"]) && message.is("name", &[GATEWAY_TOOL]) {
            message.remove("name");
        }
        // In Responses a call or a result is a message of its own, and in chat a result is.
        unmark_one(message, &mut used);
        for list in ["tool_calls", "content"] {
            message
                .items_mut(list)
                .into_iter()
                .flatten()
                .for_each(|part| unmark_one(part, &mut used));
        }
    }
    used
}

fn unmark_one(item: &mut Json<'_>, used: &mut HashSet<String>) {
    let is_call = item.is("type", &["function", "tool_use", "function_call"]);
    let fields =
        ["call_id", "tool_call_id", "tool_use_id"].into_iter().chain(is_call.then_some("id"));
    let Some((field, id)) = fields.into_iter().find_map(|field| Some((field, item.text(field)?)))
    else {
        return;
    };
    used.insert(comparable_id(&id));
    // Not the provider's own id, with which a chat template could pair the wrong result.
    if let Some(unique) = mark::unique_part(&id) {
        item.set(field, unique);
    }
    match item.get_mut("function") {
        Some(function) => restore_name(function),
        None if is_call => restore_name(item),
        None => {}
    }
}

/// The model sees a broken call under its own name. Providers refuse arguments that aren't JSON,
/// so it has none.
fn restore_name(call: &mut Json<'_>) {
    if !call.is("name", &[GATEWAY_TOOL]) {
        return;
    }
    let arguments: Option<Value> = match call.get("input") {
        Some(input) => serde_json::to_value(input).ok(),
        None => call.text("arguments").and_then(|text| serde_json::from_str(&text).ok()),
    };
    let broken = BrokenCall::read(GATEWAY_TOOL, &arguments.unwrap_or_default());
    let name = broken.map(|broken| broken.tool).filter(|name| is_sendable(name));
    call.set("name", name.unwrap_or_else(|| "unknown".to_owned()));
    match call.get("input") {
        Some(_) => call.set("input", json!({})),
        None => call.set("arguments", "{}"),
    }
}

fn is_sendable(name: &str) -> bool {
    name != GATEWAY_TOOL && crate::types::ids::is_tool_name(name)
}
