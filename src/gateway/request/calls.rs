//! Takes the gateway's marks off the calls in a conversation's history.

use std::collections::HashSet;

use serde_json::{Value, json};

use super::{json::Json, pieces::CALL_TYPES};
use crate::{
    gateway::reply::{UNSENT_ID, comparable_id},
    letta::protocol::mark::{self, BrokenCall, GATEWAY_TOOL},
    types::ids::{is_tool_name, short_hash},
};

/// Returns the ids that Letta has for the calls.
pub(super) fn unmark(history: &mut [Json<'_>]) -> HashSet<String> {
    let mut used = HashSet::new();
    each_id(history, |item, field, id| {
        used.insert(comparable_id(id));
        // Mistral is also told whose result it is, though it doesn't need that.
        if item.is("role", &["tool"]) && item.is("name", &[GATEWAY_TOOL]) {
            item.remove("name");
        }
        // Not the provider's own id, with which a chat template could pair the wrong result.
        if let Some(unique) = mark::unique_part(id) {
            item.set(field, unique);
        }
        if item.is("type", &CALL_TYPES) {
            restore_name(item.inner_or_self("function"));
        }
    });
    used
}

/// Gives the calls ids of the one form that every provider takes.
pub(super) fn shorten_ids(history: &mut [Json<'_>]) {
    each_id(history, |item, field, id| {
        if !id.starts_with(UNSENT_ID) {
            item.set(field, short_hash(id).get(..9));
        }
    });
}

/// Visits each call and each result, with the field that holds the call's id, and that id.
fn each_id<'a>(history: &mut [Json<'a>], mut visit: impl FnMut(&mut Json<'a>, &str, &str)) {
    let mut visit = |item: &mut Json<'a>| {
        let own = item.is("type", &CALL_TYPES).then_some("id");
        let mut fields = ["call_id", "tool_call_id", "tool_use_id"].into_iter().chain(own);
        if let Some((field, id)) = fields.find_map(|field| Some((field, item.text(field)?))) {
            visit(item, field, &id);
        }
    };
    for message in history {
        // In Responses a call or a result is a message of its own, and in chat a result is.
        visit(message);
        for list in ["tool_calls", "content"] {
            message.items_mut(list).into_iter().flatten().for_each(&mut visit);
        }
    }
}

/// The model sees a broken call under its own name. Providers refuse arguments that aren't JSON,
/// so it has none.
fn restore_name(call: &mut Json<'_>) {
    if !call.is("name", &[GATEWAY_TOOL]) {
        // Providers refuse a name that no tool could have, even where their own model made it up.
        return call
            .edit("name", |name| if is_sendable(name) { name } else { "unknown" }.to_owned());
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
    name != GATEWAY_TOOL && is_tool_name(name)
}
