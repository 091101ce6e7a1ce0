//! Makes a host's model settings take effect where Letta drops or spoils them.

use serde_json::{Value, json};

use super::json::Json;
use crate::{gateway::format::Format, letta::protocol::mark::Directive};

const LIMIT_FIELDS: [&str; 3] = ["max_tokens", "max_completion_tokens", "max_output_tokens"];
/// Letta keeps this much of any context window free, which is all of a small one.
const LETTA_RESERVE: u64 = 4096;
/// The least that a reply may have when the window is not known.
const SHORT_REPLY: u64 = 1024;
const USUAL_CAP: u64 = 16_384;

/// The field that holds a request's output limit, and that limit.
pub(super) fn output_limit(request: &Json<'_>) -> Option<(&'static str, u64)> {
    LIMIT_FIELDS.into_iter().find_map(|field| Some((field, request.read(field)?)))
}

/// Raises an output limit that Letta's reserve has eaten, though never above the host's.
pub(super) fn mend_output_limit(
    request: &mut Json<'_>,
    directive: Option<&Directive>,
    request_bytes: usize,
    is_ollama: bool,
) {
    let Some((field, sent)) = output_limit(request) else { return };
    let hosts = directive.and_then(|directive| directive.output_limit).map(u64::from);
    let room = match directive.and_then(|directive| directive.context_window).map(u64::from) {
        // Letta compacts once four fifths of a small window are full.
        Some(window) => window.saturating_sub(request_bytes as u64 / 4).max(window / 5),
        None => SHORT_REPLY,
    };
    let usable = room.min(hosts.unwrap_or(2 * SHORT_REPLY)).min(LETTA_RESERVE);
    let mut limit = sent;
    if sent < usable {
        // Anthropic counts thinking towards the limit, and refuses one that leaves nothing else.
        let thinking = request.get("thinking").and_then(|thinking| thinking.read("budget_tokens"));
        limit = usable.saturating_add(thinking.unwrap_or(0));
        request.set(field, limit);
    }
    // Ollama ignores the newer name.
    if is_ollama && hosts.is_some() {
        request.set("max_tokens", limit);
    }
}

/// Lowers the output limit for text that Letta didn't count, and returns it. Some servers refuse a
/// request unless its limit fits the context too.
pub(super) fn make_room(
    request: &mut Json<'_>,
    bytes: usize,
    added_bytes: usize,
    window: Option<u32>,
) -> Option<u64> {
    let (field, sent) = output_limit(request)?;
    let room = match window {
        Some(window) => u64::from(window).saturating_sub((bytes + added_bytes) as u64 / 4),
        // A limit that is this low is a cap, and not what is left of the window.
        None if sent <= USUAL_CAP => sent,
        None => sent.saturating_sub(added_bytes as u64 / 4).max(USUAL_CAP),
    };
    let limit = sent.min(room.max(SHORT_REPLY));
    request.set(field, limit);
    Some(limit)
}

/// The fields that Letta should have sent. The last is the first to be given up.
pub(super) fn additions(
    request: &Json<'_>,
    format: Format,
    directive: Option<&Directive>,
) -> Vec<(&'static str, Value)> {
    let thinks =
        request.get("thinking").is_some_and(|thinking| !thinking.is("type", &["disabled"]));
    let mut wanted = match (format, directive) {
        // Without this, llama.cpp reports no tokens.
        (Format::Chat, _) => vec![("stream_options", json!({"include_usage": true}))],
        // Anthropic takes no sampling parameters from a model that thinks.
        (Format::Messages, Some(directive)) if !thinks => {
            vec![
                ("temperature", json!(directive.temperature.map(|value| value.min(1.0)))),
                ("top_p", json!(directive.top_p)),
            ]
        }
        _ => Vec::new(),
    };
    wanted.retain(|(field, value)| !value.is_null() && request.get(field).is_none());
    wanted
}

#[test]
fn a_restored_input_lowers_the_output_limit_only_where_the_window_is_short() {
    let limit = |window| {
        let body = serde_json::from_str(r#"{"max_tokens":8192}"#).unwrap();
        make_room(&mut Json::open(body, 1), 4_000, 60_000, window)
    };
    assert_eq!([Some(64_000), None, Some(20_000)].map(limit), [8192, 8192, 4000].map(Some));
}
