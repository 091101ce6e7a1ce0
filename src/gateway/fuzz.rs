//! Fuzzes the repairs of replies and requests.

use axum::body::Bytes;
use serde::de::IgnoredAny;
use serde_json::Value;
use sse_core::{SseDecoder, SseEvent};

use super::{
    fault::Fault,
    format::Format,
    memory::Memory,
    reply::{Expected, Reply},
    request::{Original, Repair, Shown, Span, Variant, repair},
};
use crate::{
    letta::protocol::mark::{GATEWAY_TOOL, Report},
    types::nesting::ArgumentLimits,
};

const FORMATS: [Format; 4] = [Format::Chat, Format::Messages, Format::Responses, Format::Gemini];
/// Limits that even a short input can exceed.
const TIGHT_LIMITS: ArgumentLimits = ArgumentLimits { bytes: 32, depth: 2 };

/// Takes a byte each for the format, the request's flags and the size of a chunk, a line end, and
/// then a provider's stream.
pub fn reply(data: &[u8]) {
    let [format, flags, size, _, stream @ ..] = data else { return };
    let format = FORMATS[usize::from(*format) % FORMATS.len()];
    let expected = Expected {
        must_answer: flags & 1 != 0,
        begins_in_thought: flags & 2 != 0,
        is_mistrals: flags & 32 != 0,
        tools: vec!["pay".to_owned()],
        output_limit: (flags & 4 != 0).then_some(5),
        used_ids: (flags & 8 != 0).then(|| "a".to_owned()).into_iter().collect(),
        arguments: if flags & 16 == 0 { ArgumentLimits::default() } else { TIGHT_LIMITS },
    };
    let (output, ended) = relay(format, expected.clone(), stream, usize::MAX);
    let (in_chunks, ended_in_chunks) = relay(format, expected, stream, usize::from(size % 64) + 1);
    assert_eq!(ended, ended_in_chunks);
    assert_eq!(without_random_ids(&output), without_random_ids(&in_chunks));

    let calls = arguments_in(format, &output);
    match ended {
        Ok(()) => {
            let is_object = |text| serde_json::from_str(text).is_ok_and(|it: Value| it.is_object());
            for arguments in &calls {
                assert!(arguments.is_empty() || is_object(arguments), "Letta gets {arguments:?}");
            }
        }
        Err(fault) => {
            assert!(calls.is_empty(), "a failed reply gives Letta {calls:?}");
            let nature = fault.nature;
            let report = Report::find(&fault.into_text(&[]));
            assert_eq!(report.map(|report| report.nature), Some(nature));
        }
    }
}

fn relay(
    format: Format,
    expected: Expected,
    stream: &[u8],
    size: usize,
) -> (Vec<u8>, Result<(), Fault>) {
    let mut reply = Reply::new(format, expected);
    let ended = stream.chunks(size).find_map(|chunk| reply.push(Bytes::copy_from_slice(chunk)));
    let ended = ended.unwrap_or_else(|| reply.finish());
    (reply.take_output(), ended)
}

fn without_random_ids(output: &[u8]) -> String {
    let output = String::from_utf8_lossy(output);
    let pieces = output.split("lag_");
    pieces.map(|piece| piece.trim_start_matches(|c: char| c.is_ascii_hexdigit())).collect()
}

/// The arguments of each call that a client finds if it trusts the stream's indexes.
fn arguments_in(format: Format, mut output: &[u8]) -> Vec<String> {
    let (mut parser, mut calls) = (SseDecoder::new(), Vec::<(Value, String)>::new());
    let mut whole = Vec::new();
    let mut add = |index: &Value, begins: bool, piece: &Value| {
        // JavaScript has one kind of number.
        let index = &index.as_f64().map_or_else(|| index.clone(), Value::from);
        let piece = piece.as_str().unwrap_or_default();
        match calls.iter_mut().find(|(known, _)| known == index) {
            Some((_, arguments)) => arguments.push_str(piece),
            None if begins => calls.push((index.clone(), piece.to_owned())),
            None => {}
        }
    };
    while let Some(Ok(event)) = parser.next(&mut output) {
        let SseEvent::Message(message) = event else { continue };
        let data: Value = serde_json::from_str(&message.data).unwrap_or_default();
        match (format, data["type"].as_str().unwrap_or_default()) {
            (Format::Chat, _) => {
                let pieces = data["choices"][0]["delta"]["tool_calls"].as_array();
                for piece in pieces.into_iter().flatten() {
                    add(&piece["index"], true, &piece["function"]["arguments"]);
                }
            }
            (Format::Gemini, _) => {
                let parts = data["candidates"][0]["content"]["parts"].as_array();
                let calls = parts.into_iter().flatten().map(|part| &part["functionCall"]);
                whole.extend(calls.filter(|call| !call.is_null()).map(
                    |call| match &call["args"] {
                        Value::Null => String::new(),
                        arguments => arguments.to_string(),
                    },
                ));
            }
            (Format::Messages, "content_block_start") => {
                add(&data["index"], data["content_block"]["type"] == "tool_use", &Value::Null);
            }
            (Format::Messages, "content_block_delta")
                if data["delta"]["type"] == "input_json_delta" =>
            {
                add(&data["index"], false, &data["delta"]["partial_json"]);
            }
            (Format::Responses, "response.output_item.done")
                if data["item"]["type"] == "function_call" =>
            {
                add(&data["output_index"], true, &data["item"]["arguments"]);
            }
            _ => {}
        }
    }
    calls.into_iter().map(|(_, arguments)| arguments).chain(whole).collect()
}

/// The fields of a request that a repair may change.
const REPAIRED: [&str; 15] = [
    "contents",
    "generationConfig",
    "input",
    "max_completion_tokens",
    "max_output_tokens",
    "max_tokens",
    "messages",
    "system",
    "systemInstruction",
    "temperature",
    "thinkingConfig",
    "toolConfig",
    "tool_stream",
    "top_p",
    "tools",
];

/// Takes a byte each for the format and for whether the provider is Ollama, a line end, and then
/// a request's body.
pub fn request(data: &[u8]) {
    let [format, flags, _, body @ ..] = data else { return };
    let format = FORMATS[usize::from(*format) % FORMATS.len()];
    let original = Original {
        format,
        body: Bytes::copy_from_slice(body),
        provider: "openai-compatible",
        path: String::new(),
        is_for_ollama: flags & 1 != 0,
    };
    let memory = Memory::new(Default::default());
    let usual = Variant { wants_makeup: true, ..Variant::default() };
    let Some(repaired) = repair(&original, &memory, &usual) else { return };
    let (sent, options) = (repaired.body, repaired.makeup.options);
    let trial = Variant {
        repairs: [options.of_frame, options.of_messages, vec![Repair::StandInSignatures]].concat(),
        refused: repaired.makeup.pieces.iter().step_by(2).map(|it| it.name.clone()).collect(),
        span: [Span::All, Span::LastStep, Span::Greeting][usize::from(flags >> 1) % 3],
        shown: Shown::Ends(repaired.makeup.pieces.into_iter().map(|it| it.name).collect()),
        ..Variant::default()
    };
    let tried = repair(&original, &memory, &trial).map(|tried| tried.body).unwrap_or_default();
    for sent in [&sent, &tried] {
        assert!(serde_json::from_slice::<IgnoredAny>(sent).is_ok(), "{sent:?}");
    }

    let Ok(Value::Object(before)) = serde_json::from_slice(body) else { return };
    let after: Value = serde_json::from_slice(&sent).unwrap_or_default();
    for (name, value) in before.iter().filter(|(name, _)| !REPAIRED.contains(&name.as_str())) {
        assert_eq!(after.get(name), Some(value), "{name}");
    }
    // Letta never repeats a field or a tool, and what is repaired if it does is left open.
    let count = |word| String::from_utf8_lossy(body).matches(word).count();
    let is_directive = |tool: &Value| {
        let tool = tool.get("function").unwrap_or(tool);
        tool["name"] == GATEWAY_TOOL
    };
    // Parsing drops a repeated field, and its quotation marks with it.
    let repeats_a_field = count("\"") != serde_json::json!(before).to_string().matches('"').count();
    let tools = before.get("tools").and_then(Value::as_array);
    if tools.is_some_and(|tools| tools.iter().any(is_directive))
        && count(GATEWAY_TOOL) == 1
        && !repeats_a_field
        && count("\\u") == 0
    {
        assert!(!after["tools"].to_string().contains(GATEWAY_TOOL));
    }
}
