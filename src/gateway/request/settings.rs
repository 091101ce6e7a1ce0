//! Makes a host's model settings take effect where Letta drops or spoils them.

use serde_json::json;

use super::json::Json;
use crate::{
    gateway::{format::Format, memory::Reported},
    letta::protocol::mark::Directive,
};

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

pub(super) fn is_limit(field: &str) -> bool {
    LIMIT_FIELDS.contains(&field)
}

/// Anthropic counts thinking towards the limit, and refuses one that leaves nothing else.
fn thinking_budget(request: &Json<'_>) -> u64 {
    request.get("thinking").and_then(|thinking| thinking.read("budget_tokens")).unwrap_or(0)
}

pub(super) fn lower_output_limit(request: &mut Json<'_>, most: u64) {
    let budget = thinking_budget(request);
    let most = if most > budget { most } else { most.saturating_add(budget) };
    for field in LIMIT_FIELDS {
        if request.read::<u64>(field).is_some_and(|limit| limit > most) {
            request.set(field, most);
        }
    }
}

pub(super) fn raise_output_limit(request: &mut Json<'_>, least: u64) {
    if let Some((field, _)) = output_limit(request).filter(|(_, limit)| *limit < least) {
        request.set(field, least);
    }
}

/// Keeps the output limit within what the server has said of its model.
pub(super) fn fit_reported(request: &mut Json<'_>, reported: Reported, tokens: u64) {
    // Many texts have only three bytes to a token.
    let room = |window: u64| window.saturating_sub(tokens / 3 * 4).max(SHORT_REPLY.min(window / 5));
    for most in reported.window.map(room).into_iter().chain(reported.output) {
        lower_output_limit(request, most);
    }
}

/// Keeps the output limit within a window that Letta doesn't know of, as it would if it did.
pub(super) fn fit_window(request: &mut Json<'_>, window: u64, tokens: u64) {
    lower_output_limit(request, window.saturating_sub(tokens + LETTA_RESERVE).max(window / 5));
}

/// Raises an output limit that Letta's reserve has eaten, though never above the host's.
pub(super) fn mend_output_limit(
    request: &mut Json<'_>,
    directive: Option<&Directive>,
    tokens: u64,
    is_ollama: bool,
) {
    let Some((field, sent)) = output_limit(request) else { return };
    let hosts = directive.and_then(|directive| directive.output_limit).map(u64::from);
    let room = match directive.and_then(|directive| directive.context_window).map(u64::from) {
        // Letta compacts once four fifths of a small window are full.
        Some(window) => window.saturating_sub(tokens).max(window / 5),
        None => SHORT_REPLY,
    };
    let usable = room.min(hosts.unwrap_or(2 * SHORT_REPLY)).min(LETTA_RESERVE);
    let mut limit = sent;
    if sent < usable {
        limit = usable.saturating_add(thinking_budget(request));
        request.set(field, limit);
    }
    // Ollama ignores the newer name.
    if is_ollama && hosts.is_some() {
        request.set("max_tokens", limit);
    }
}

/// Lowers the output limit for `added` tokens that Letta didn't count. Some servers refuse a request
/// unless its limit fits the context too.
pub(super) fn make_room(request: &mut Json<'_>, tokens: u64, added: u64, window: Option<u32>) {
    let Some((_, sent)) = output_limit(request) else { return };
    let room = match window {
        Some(window) => u64::from(window).saturating_sub(tokens),
        // A limit that is this low is a cap, and not what is left of the window.
        None if sent <= USUAL_CAP => sent,
        None => sent.saturating_sub(added).max(USUAL_CAP),
    };
    lower_output_limit(request, room.max(SHORT_REPLY));
}

/// Adds the fields that Letta should have sent.
pub(super) fn add_missing(
    request: &mut Json<'_>,
    format: Format,
    is_mistrals: bool,
    directive: Option<&Directive>,
) {
    let thinks =
        request.get("thinking").is_some_and(|thinking| !thinking.is("type", &["disabled"]));
    let wanted = match (format, directive) {
        // Mistral reports tokens unasked, and refuses a field that it doesn't know.
        _ if is_mistrals => vec![
            ("temperature", json!(directive.and_then(|directive| directive.temperature))),
            ("top_p", json!(directive.and_then(|directive| directive.top_p))),
        ],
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
    for (field, value) in wanted {
        if !value.is_null() && request.get(field).is_none() {
            request.set(field, value);
        }
    }
}

#[test]
fn a_restored_input_lowers_the_output_limit_only_where_the_window_is_short() {
    let limit = |window| {
        let body = serde_json::from_str(r#"{"max_tokens":8192}"#).unwrap();
        let mut request = Json::open(body, 1);
        make_room(&mut request, 16_000, 15_000, window);
        request.read::<u64>("max_tokens")
    };
    assert_eq!([Some(64_000), None, Some(20_000)].map(limit), [8192, 8192, 4000].map(Some));
}
