//! The signed reasoning in a conversation's history, which a provider wants back as it was.

use std::collections::HashSet;

use serde_json::Value;

use super::{json::Json, pieces};
use crate::gateway::{format::Format, reply::CALL_EXTRA};

const BLOCKS: [&str; 3] = ["thinking", "redacted_thinking", "reasoning"];
const FIELDS: [&str; 3] = ["reasoning_details", "extra_content", "thoughtSignature"];
/// What Google takes for the signature of a call that no model of its own made.
const STAND_IN: &str = "skip_thought_signature_validator";

/// Gives each chat call back its `extra_content`, which the reply had Letta keep as reasoning.
pub(super) fn restore(history: &mut [Json<'_>]) {
    for message in history {
        let Some(details) = message.items_mut("reasoning_details") else { continue };
        let extras: Vec<_> = details.extract_if(.., |it| it.is("format", &[CALL_EXTRA])).collect();
        if details.is_empty() {
            message.remove("reasoning_details");
        }
        for call in message.items_mut("tool_calls").into_iter().flatten() {
            let extra = extras.iter().find(|extra| extra.text("id") == call.text("id"));
            let extra = extra.and_then(|it| serde_json::from_str::<Value>(&it.text("data")?).ok());
            extra.into_iter().for_each(|extra| call.set("extra_content", extra));
        }
    }
}

/// The name of a message's signatures, if it has any.
pub(super) fn name(message: &Json<'_>) -> Option<String> {
    let inner = ["content", "tool_calls"].into_iter().flat_map(|list| message.items(list));
    let signed = |item| match Json::is(item, "type", &BLOCKS) {
        true => Some(item),
        false => FIELDS.into_iter().find_map(|field| item.get(field)),
    };
    std::iter::once(message).chain(inner).find_map(signed).map(pieces::name_of)
}

/// Leaves out the signatures up to the last that the provider has refused.
pub(super) fn withhold(history: &mut Vec<Json<'_>>, format: Format, refused: &HashSet<String>) {
    let is_refused =
        |it: &Json<'_>| name(it).is_some_and(|it| refused.contains(&pieces::up_to(&it)));
    if let Some(last) = history.iter().rposition(|it| !refused.is_empty() && is_refused(it)) {
        remove(history, format, last + 1);
    }
}

/// Leaves out the signatures of the first `count` messages.
pub(super) fn remove(history: &mut Vec<Json<'_>>, format: Format, count: usize) {
    let unsign = |item: &mut Json<'_>| {
        FIELDS.iter().for_each(|field| drop(item.remove(field)));
        !item.is("type", &BLOCKS)
    };
    let mut seen = 0;
    history.retain_mut(|message| {
        seen += 1;
        if seen > count {
            return true;
        }
        if format == Format::Responses {
            // An item's id ties it to the reasoning before it.
            message.remove("id");
        }
        message.items_mut("tool_calls").into_iter().for_each(|calls| calls.retain_mut(unsign));
        let parts = message.items_mut("content").map(|parts| {
            parts.retain_mut(unsign);
            parts.len()
        });
        unsign(message) && parts != Some(0)
    });
}

/// Signs the first call of each step that has no signature, as Gemini demands.
pub(super) fn stand_in(history: &mut [Json<'_>], format: Format) {
    let (list, field, value) = match format {
        Format::Chat => {
            let extra = serde_json::json!({"google": {"thought_signature": STAND_IN}});
            ("tool_calls", "extra_content", extra)
        }
        Format::Gemini => ("content", "thoughtSignature", STAND_IN.into()),
        Format::Messages | Format::Responses => return,
    };
    for items in history.iter_mut().filter_map(|message| message.items_mut(list)) {
        let first = items.iter_mut().find(|item| item.is("type", &["function", "tool_use"]));
        if let Some(call) = first.filter(|call| call.get(field).is_none()) {
            call.set(field, value.clone());
        }
    }
}
