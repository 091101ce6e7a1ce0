//! Writes a scripted reply in a provider's format.

use serde::de::IgnoredAny;
use serde_json::{Value, json};

use super::reply::{End, Step, Tokens};
use crate::{gateway::format::Format, types::ids::random_id};

pub(super) fn opening(format: Format, tokens: Tokens) -> String {
    match format {
        Format::Chat | Format::Gemini => String::new(),
        Format::Messages => {
            let usage = json!({"input_tokens": tokens.input, "cache_read_input_tokens": tokens.cached, "output_tokens": 0});
            let message = json!({"id": format!("msg_{}", random_id()), "role": "assistant", "model": "scripted", "usage": usage});
            typed([json!({"type": "message_start", "message": message})])
        }
        Format::Responses => typed([
            json!({"type": "response.created", "response": {"id": format!("resp_{}", random_id())}}),
        ]),
    }
}

/// The events of what the model says in one step. A pause is a comment.
pub(super) fn events(format: Format, index: usize, step: &Step) -> String {
    let id = match step {
        Step::Raw(events) => return events.clone(),
        Step::Call { id: Some(id), .. } => id.clone(),
        _ => format!("call_{}", random_id()),
    };
    let written = match format {
        Format::Chat => chat(index, &id, step),
        Format::Messages => messages(index, &id, step),
        Format::Responses => responses(index, &id, step),
        Format::Gemini => gemini(step),
    };
    written.unwrap_or_else(|| ":\n\n".to_owned())
}

fn chat(index: usize, id: &str, step: &Step) -> Option<String> {
    let delta = match step {
        Step::Text(text) => json!({"content": text}),
        Step::Reasoning(text) => json!({"reasoning_content": text}),
        Step::Refusal(text) => json!({"refusal": text}),
        Step::Call { name, arguments, .. } => json!({"tool_calls": [{
            "index": index,
            "id": id,
            "type": "function",
            "function": {"name": name, "arguments": arguments},
        }]}),
        _ => return None,
    };
    Some(format!("data: {}\n\n", json!({"choices": [{"index": 0, "delta": delta}]})))
}

fn messages(index: usize, id: &str, step: &Step) -> Option<String> {
    let (block, delta) = match step {
        Step::Text(text) | Step::Refusal(text) => {
            (json!({"type": "text", "text": ""}), json!({"type": "text_delta", "text": text}))
        }
        Step::Reasoning(text) => (
            json!({"type": "thinking", "thinking": "", "signature": "scripted"}),
            json!({"type": "thinking_delta", "thinking": text}),
        ),
        Step::Call { name, arguments, .. } => (
            json!({"type": "tool_use", "id": id, "name": name, "input": {}}),
            json!({"type": "input_json_delta", "partial_json": arguments}),
        ),
        _ => return None,
    };
    Some(typed([
        json!({"type": "content_block_start", "index": index, "content_block": block}),
        json!({"type": "content_block_delta", "index": index, "delta": delta}),
        json!({"type": "content_block_stop", "index": index}),
    ]))
}

fn responses(index: usize, id: &str, step: &Step) -> Option<String> {
    let message =
        |part| json!({"type": "message", "id": format!("msg_{index}"), "content": [part]});
    let (item, filled, piece, delta) = match step {
        Step::Text(text) => {
            (message(json!({"type": "output_text", "text": text})), "content", "output_text", text)
        }
        Step::Refusal(text) => {
            (message(json!({"type": "refusal", "refusal": text})), "content", "refusal", text)
        }
        Step::Reasoning(text) => {
            let summary = json!([{"type": "summary_text", "text": text}]);
            (
                json!({"type": "reasoning", "id": format!("rs_{index}"), "summary": summary}),
                "summary",
                "reasoning_summary_text",
                text,
            )
        }
        Step::Call { name, arguments, .. } => {
            let item = json!({"type": "function_call", "id": format!("fc_{index}"), "call_id": id, "name": name, "arguments": arguments});
            (item, "arguments", "function_call_arguments", arguments)
        }
        _ => return None,
    };
    let mut empty = item.clone();
    empty[filled] = if filled == "arguments" { json!("") } else { json!([]) };
    Some(typed([
        json!({"type": "response.output_item.added", "output_index": index, "item": empty}),
        json!({"type": format!("response.{piece}.delta"), "output_index": index, "delta": delta}),
        json!({"type": "response.output_item.done", "output_index": index, "item": item}),
    ]))
}

fn gemini(step: &Step) -> Option<String> {
    let part = match step {
        Step::Text(text) | Step::Refusal(text) => json!({"text": text}).to_string(),
        Step::Reasoning(text) => json!({"text": text, "thought": true}).to_string(),
        Step::Call { id, name, arguments } if is_readable(arguments) => {
            let id = id.as_ref().map(|id| format!(r#""id":{},"#, json!(id))).unwrap_or_default();
            // They are written as given, so that no number is rounded.
            let arguments = match arguments.trim() {
                "" => String::new(),
                given => format!(r#","args":{}"#, given.replace(['\n', '\r'], " ")),
            };
            let call = format!(r#"{{{id}"name":{}{arguments}}}"#, json!(name));
            format!(r#"{{"functionCall":{call},"thoughtSignature":"c2NyaXB0ZWQ="}}"#)
        }
        _ => return None,
    };
    let candidate = format!(r#"{{"content":{{"role":"model","parts":[{part}]}}}}"#);
    Some(format!("data: {{\"candidates\":[{candidate}]}}\r\n\r\n"))
}

/// Whether Google could make a call of these arguments.
fn is_readable(arguments: &str) -> bool {
    arguments.trim().is_empty() || serde_json::from_str::<IgnoredAny>(arguments).is_ok()
}

pub(super) fn closing(format: Format, end: End, steps: &[Step], tokens: Tokens) -> String {
    let has_calls = steps.iter().any(|step| matches!(step, Step::Call { .. }));
    let input = tokens.input.saturating_add(tokens.cached);
    let (total, cached) =
        (input.saturating_add(tokens.output), json!({"cached_tokens": tokens.cached}));
    let (for_chat, for_messages, incomplete) = match end {
        End::Unwritten => return String::new(),
        End::Finished if has_calls => ("tool_calls", "tool_use", None),
        End::Finished => ("stop", "end_turn", None),
        End::OutputLimit => ("length", "max_tokens", Some("max_output_tokens")),
        End::Filtered => ("content_filter", "sensitive", Some("content_filter")),
        End::Refused => ("stop", "refusal", None),
    };
    match format {
        Format::Chat => {
            let usage = json!({"prompt_tokens": input, "prompt_tokens_details": cached, "completion_tokens": tokens.output, "total_tokens": total});
            let last = json!({"choices": [{"index": 0, "delta": {}, "finish_reason": for_chat}], "usage": usage});
            format!("data: {last}\n\ndata: [DONE]\n\n")
        }
        Format::Messages => typed([
            json!({"type": "message_delta", "delta": {"stop_reason": for_messages}, "usage": {"output_tokens": tokens.output}}),
            json!({"type": "message_stop"}),
        ]),
        Format::Responses => {
            let status = if incomplete.is_some() { "incomplete" } else { "completed" };
            let usage = json!({"input_tokens": input, "input_tokens_details": cached, "output_tokens": tokens.output, "total_tokens": total});
            let response = json!({"status": status, "incomplete_details": incomplete.map(|why| json!({"reason": why})), "usage": usage});
            typed([json!({"type": format!("response.{status}"), "response": response})])
        }
        Format::Gemini => {
            let unread = steps.iter().find_map(|step| match step {
                Step::Call { name, arguments, .. } if !is_readable(arguments) => {
                    Some(format!("Malformed function call: call:default_api:{name}{arguments}"))
                }
                _ => None,
            });
            let candidate = match (end, unread) {
                (End::Filtered | End::Refused, _) => json!({"finishReason": "SAFETY"}),
                (_, Some(message)) => {
                    json!({"finishReason": "MALFORMED_FUNCTION_CALL", "finishMessage": message})
                }
                (End::OutputLimit, None) => json!({"finishReason": "MAX_TOKENS"}),
                _ => json!({"finishReason": "STOP"}),
            };
            let usage = json!({"promptTokenCount": input, "cachedContentTokenCount": tokens.cached, "candidatesTokenCount": tokens.output, "totalTokenCount": total});
            format!("data: {}\r\n\r\n", json!({"candidates": [candidate], "usageMetadata": usage}))
        }
    }
}

/// Events that are named after their `type`.
fn typed(events: impl IntoIterator<Item = Value>) -> String {
    let write = |event: Value| {
        format!("event: {}\ndata: {event}\n\n", event["type"].as_str().unwrap_or_default())
    };
    events.into_iter().map(write).collect()
}
