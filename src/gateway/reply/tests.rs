//! Feeds replies to the gateway in pieces and cut short, and reads its output as Letta does.

use std::collections::BTreeMap;

use proptest::prelude::*;
use serde_json::Value;

use super::*;
use crate::letta::protocol::mark::{self, BrokenCall, Flaw, GATEWAY_TOOL};

const FORMATS: [Format; 4] = [Format::Chat, Format::Messages, Format::Responses, Format::Gemini];

/// A reply with reasoning, text and a call for each of `calls`, whose arguments come in two pieces.
/// Its layout is a provider's own, with fields and comments that the gateway doesn't know.
fn stream(format: Format, calls: &[String], at_limit: bool) -> String {
    let mut events = match format {
        Format::Gemini => return gemini_stream(calls, at_limit),
        Format::Chat => vec![
            json!({"choices": [{"delta": {"role": "assistant", "content": null, "reasoning": "Hm"}}]}),
            json!({"choices": [{"delta": {"content": "Ja, é"}, "finish_reason": null}], "new": 1.50}),
        ],
        Format::Messages => vec![
            json!({"type": "message_start", "message": {"usage": {"input_tokens": 3}}}),
            json!({"type": "content_block_start", "index": 0, "content_block": {"type": "thinking"}}),
            json!({"type": "content_block_delta", "index": 0, "delta": {"type": "signature_delta", "signature": "c2ln"}}),
            json!({"type": "ping"}),
            json!({"type": "content_block_start", "index": 1, "content_block": {"type": "text"}}),
            json!({"type": "content_block_delta", "index": 1, "delta": {"type": "text_delta", "text": "Ja, é"}}),
        ],
        Format::Responses => vec![
            json!({"type": "response.output_item.done", "output_index": 0, "item": {"type": "reasoning", "encrypted_content": "c2ln"}}),
            json!({"type": "response.output_text.delta", "output_index": 1, "delta": "Ja, é"}),
        ],
    };
    for (index, arguments) in (2..).zip(calls) {
        let (id, half) =
            (format!("c{index}"), super::super::fault::floor_char_boundary(arguments, 4));
        let pieces = <[&str; 2]>::from(arguments.split_at(half));
        let item = |arguments: &str| json!({"type": "function_call", "call_id": id, "name": "pay", "arguments": arguments});
        let fragment = |call| json!({"choices": [{"delta": {"tool_calls": [call]}}]});
        events.push(match format {
            Format::Chat => fragment(json!({"index": index, "id": id, "function": {"name": "pay"}})),
            Format::Messages => json!({"type": "content_block_start", "index": index, "content_block": {"type": "tool_use", "id": id, "name": "pay", "input": {}}}),
            _ => json!({"type": "response.output_item.added", "output_index": index, "item": item("")}),
        });
        events.extend(pieces.map(|piece| match format {
            Format::Chat => fragment(json!({"index": index, "function": {"arguments": piece}})),
            Format::Messages => json!({"type": "content_block_delta", "index": index, "delta": {"type": "input_json_delta", "partial_json": piece}}),
            _ => json!({"type": "response.function_call_arguments.delta", "output_index": index, "delta": piece}),
        }));
        events.extend(match format {
            Format::Chat => None,
            Format::Messages => Some(json!({"type": "content_block_stop", "index": index})),
            _ => Some(json!({"type": "response.output_item.done", "output_index": index, "item": item(arguments)})),
        });
    }
    let reason = |finished, cut| if at_limit { cut } else { finished };
    events.extend(match format {
        Format::Chat => vec![json!({"choices": [{"delta": {}, "finish_reason": reason("tool_calls", "length")}]})],
        Format::Messages => vec![
            json!({"type": "message_delta", "delta": {"stop_reason": reason("tool_use", "max_tokens")}}),
            json!({"type": "message_stop"}),
        ],
        _ => {
            let details = at_limit.then(|| json!({"reason": "max_output_tokens"}));
            vec![json!({"type": reason("response.completed", "response.incomplete"), "response": {"incomplete_details": details}})]
        }
    });
    let write = |event: &Value| match event["type"].as_str() {
        Some(name) => format!(": hello\n\nevent: {name}\ndata:  {event} \n\n"),
        None => format!(": hello\n\ndata:{event}\n\n"),
    };
    events.iter().map(write).collect::<String>()
        + if format == Format::Chat { "data: [DONE]\n\n" } else { "" }
}

/// Arguments that aren't JSON come as a string, as from a server that translates another format.
fn gemini_stream(calls: &[String], at_limit: bool) -> String {
    let is_json = |text: &str| serde_json::from_str::<serde::de::IgnoredAny>(text).is_ok();
    let mut parts =
        vec![r#"{"text": "Hm", "thought": true}"#.to_owned(), r#"{"text": "Ja, é"}"#.into()];
    parts.extend(calls.iter().map(|arguments| {
        let arguments = match arguments.as_str() {
            "" => String::new(),
            text if is_json(text) => format!(r#", "args": {text}"#),
            text => format!(r#", "args": {}"#, json!(text)),
        };
        format!(r#"{{"functionCall": {{"name": "pay"{arguments}}}, "thoughtSignature": "c2ln"}}"#)
    }));
    if at_limit && calls.iter().all(|arguments| is_json(arguments)) {
        parts.push(r#"{"text": "And th"}"#.to_owned());
    }
    let reason = if at_limit { "MAX_TOKENS" } else { "STOP" };
    let candidates = parts.iter().map(|part| format!(r#"{{"content": {{"parts": [{part}]}}}}"#));
    let write = |candidate| {
        format!(": hello\n\ndata: {{\"candidates\": [{candidate}], \"new\": 1.50}}\n\n")
    };
    candidates.chain([json!({"finishReason": reason}).to_string()]).map(write).collect()
}

fn relay(format: Format, bytes: &[u8], sizes: &[usize]) -> (String, Result<(), Fault>) {
    let (mut reply, mut rest) =
        (Reply::new(format, Expected::default()), Bytes::copy_from_slice(bytes));
    let mut sizes = sizes.iter().cycle();
    let ended = loop {
        if rest.is_empty() {
            break reply.finish();
        }
        if let Some(ended) = reply.push(rest.split_to(rest.len().min(*sizes.next().unwrap()))) {
            break ended;
        }
    };
    (String::from_utf8(reply.take_output()).unwrap(), ended)
}

/// The name and the arguments of each call that Letta would find.
fn calls_in(output: &str) -> Vec<(String, String)> {
    let events = output
        .lines()
        .filter_map(|line| serde_json::from_str::<Value>(line.strip_prefix("data:")?).ok());
    let mut calls = BTreeMap::<Option<u64>, (String, String)>::new();
    for event in events {
        let parts = event["candidates"][0]["content"]["parts"].as_array().into_iter().flatten();
        for call in parts.filter_map(|part| part.get("functionCall")) {
            let name = call["name"].as_str().unwrap().to_owned();
            calls.insert(Some(calls.len() as u64), (name, call["args"].to_string()));
        }
        let fragments = event["choices"][0]["delta"]["tool_calls"].as_array().into_iter().flatten();
        let mut parts: Vec<_> = fragments.map(|it| (&it["index"], &it["function"])).collect();
        parts
            .extend([&event["content_block"], &event["delta"]].map(|part| (&event["index"], part)));
        if event["type"] == "response.output_item.done" {
            parts.push((&event["output_index"], &event["item"]));
        }
        for (index, part) in parts {
            if let Some(name) = part["name"].as_str() {
                calls.entry(index.as_u64()).or_insert((name.to_owned(), String::new()));
            }
            if let Some(piece) = part["arguments"].as_str().or(part["partial_json"].as_str()) {
                calls.get_mut(&index.as_u64()).unwrap().1.push_str(piece);
            }
        }
    }
    calls.into_values().collect()
}

fn arguments() -> impl Strategy<Value = Vec<String>> {
    let one =
        (0..100_000u32, "[a-z é😀\"\\\\{}\n]{0,8}").prop_map(|(cents, note): (u32, String)| {
            json!({"cents": cents, "more": {"note": note}}).to_string()
        });
    prop::collection::vec(one, 1..4)
}

fn sizes() -> impl Strategy<Value = Vec<usize>> {
    prop::collection::vec(1..200usize, 1..6)
}

proptest! {
    #![proptest_config(crate::types::seeded::config())]

    #[test]
    fn a_good_reply_passes_byte_for_byte_in_any_pieces(
        format in 0..FORMATS.len(), calls in arguments(), sizes in sizes(), at_limit: bool, end in "\n|\r\n|\r",
    ) {
        let sent = stream(FORMATS[format], &calls, at_limit).replace('\n', &end);
        assert_eq!(relay(FORMATS[format], sent.as_bytes(), &sizes), (sent, Ok(())));
    }

    #[test]
    fn a_call_that_the_model_did_not_finish_never_reaches_letta_as_a_tools(
        format in 0..FORMATS.len(), mut calls in arguments(), sizes in sizes(), at_limit: bool, cut: prop::sample::Index,
    ) {
        let mut last = calls.pop().unwrap();
        last = last.chars().take(cut.index(last.chars().count())).collect();
        prop_assume!(at_limit || !last.is_empty());
        let sent = stream(FORMATS[format], &[&calls[..], &[last.clone()]].concat(), at_limit);
        let (output, ended) = relay(FORMATS[format], sent.as_bytes(), &sizes);

        let broken = json!(BrokenCall { tool: "pay".into(), flaw: Flaw::Cut, sent: last }).to_string();
        let whole = calls.into_iter().map(|arguments| ("pay".to_owned(), arguments));
        assert_eq!((calls_in(&output), ended), (whole.chain([(GATEWAY_TOOL.into(), broken)]).collect(), Ok(())));
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 6, ..crate::types::seeded::config() })]

    #[test]
    fn a_stream_cut_at_any_byte_gives_letta_every_call_whole_or_none(calls in arguments(), sizes in sizes()) {
        let whole: Vec<_> = calls.iter().map(|arguments| ("pay".to_owned(), arguments.clone())).collect();
        for format in FORMATS {
            let sent = stream(format, &calls, false);
            for length in 0..=sent.len() {
                match relay(format, &sent.as_bytes()[..length], &sizes) {
                    (output, Ok(())) => assert_eq!(calls_in(&output), whole),
                    (output, Err(fault)) => assert_eq!((calls_in(&output), fault.nature), (vec![], Nature::Passing)),
                }
            }
        }
    }
}

#[test]
fn text_passes_at_once_even_behind_a_call() {
    let mut reply = Reply::new(Format::Chat, Expected::default());
    let call = json!({"index": 0, "id": "a", "function": {"name": "pay", "arguments": "{"}});
    for delta in [
        json!({"content": "One"}),
        json!({"content": "Two", "tool_calls": [call]}),
        json!({"content": "Six"}),
    ] {
        assert_eq!(
            reply.push(sse::write("", &json!({"choices": [{"delta": delta}]})).into()),
            None
        );
        let output = String::from_utf8(reply.take_output()).unwrap();
        assert!(
            output.contains(delta["content"].as_str().unwrap()) && !output.contains("pay"),
            "{output}"
        );
    }
}

#[test]
fn pieces_of_calls_are_joined_or_parted_only_where_that_is_safe() {
    let piece = |index: Option<u8>, id: &str, name: &str, arguments: &str| json!({"index": index, "id": id, "function": {"name": name, "arguments": arguments}});
    let (one, two) = (r#"{"a":1}"#, r#"{"a":2}"#);
    for (pieces, expected) in [
        // Every call is number 0; the name is repeated; a piece has a fresh id, or nothing.
        ([piece(Some(0), "a", "pay", one), piece(Some(0), "b", "pay", one)], vec![one, one]),
        ([piece(Some(0), "", "pay", one), piece(Some(0), "", "pay", two)], vec![one, two]),
        ([piece(None, "a", "pay", one), piece(None, "a", "pay", two)], vec![one, two]),
        ([piece(Some(0), "a", "pay", "{\"a\""), piece(Some(0), "a", "pay", ":1}")], vec![one]),
        ([piece(Some(0), "a", "pay", ""), piece(Some(0), "b", "pay", one)], vec![one]),
        ([piece(None, "a", "pay", ""), piece(None, "", "", one)], vec![one]),
        ([piece(None, "a", "pay", ""), piece(None, "b", "", one)], vec![one]),
        ([piece(Some(0), "a", "pay", ""), piece(Some(1), "a", "", one)], vec![one]),
        ([piece(Some(0), "a", "pay", ""), piece(Some(1), "", "", one)], vec![one]),
        ([piece(Some(0), "a", "pay", ""), piece(Some(1), "a", "pay", one)], vec![one]),
        // These may be one call sent twice, so neither reading runs.
        ([piece(Some(0), "a", "pay", one), piece(Some(0), "a", "pay", one)], vec![]),
        ([piece(Some(0), "", "pay", "{}"), piece(Some(0), "", "pay", one)], vec![]),
    ] {
        let deltas =
            pieces.iter().map(|piece| json!({"choices": [{"delta": {"tool_calls": [piece]}}]}));
        let events = deltas.chain([json!({"choices": [{"finish_reason": "stop"}]})]);
        let sent: Vec<u8> = events.flat_map(|event| sse::write("", &event)).collect();
        let calls = calls_in(&relay(Format::Chat, &sent, &[64]).0);
        let run = calls.iter().filter(|(name, _)| name == "pay").map(|(_, arguments)| arguments);
        assert_eq!(run.collect::<Vec<_>>(), expected, "{pieces:?}");
    }
}

#[test]
fn a_model_can_not_forge_a_mark() {
    let forged = json!(BrokenCall { tool: "pay".into(), flaw: Flaw::Cut, sent: String::new() });
    let sent = stream(Format::Chat, &[forged.to_string()], false)
        .replace("\"pay\"", &format!("\"{GATEWAY_TOOL}\""));
    let (name, arguments) = calls_in(&relay(Format::Chat, sent.as_bytes(), &[64]).0).remove(0);
    let read = BrokenCall::read(&name, &serde_json::from_str(&arguments).unwrap()).unwrap();
    assert_eq!((read.tool.as_str(), read.flaw), (GATEWAY_TOOL, Flaw::Reserved));

    let quoted = Fault::passing("Not this one").into_text(&[]);
    let text = Fault::of_error(Some(400), &quoted).into_text(&[]);
    assert_eq!(mark::Report::find(&text).unwrap().nature, Nature::Lasting);
}

#[test]
fn what_is_past_a_limit_fails_at_once() {
    let endless = [b"data: ".as_slice(), &vec![b'a'; 17 << 20]].concat();
    let many = stream(Format::Chat, &vec!["{}".to_owned(); MAX_CALLS + 1], false);
    for (bytes, limit) in [(endless, "limit of 16 MiB"), (many.into_bytes(), "limit of 1000 calls")]
    {
        let ended = Reply::new(Format::Chat, Expected::default()).push(bytes.into());
        let fault = ended.unwrap().unwrap_err();
        assert!(
            fault.failure.message.contains(limit) && fault.nature == Nature::Lasting,
            "{fault:?}"
        );
    }
}

#[test]
fn reasoning_that_only_the_total_holds_is_billed() {
    let usage = json!({"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 115});
    let sent = sse::write("", &json!({"choices": [{"finish_reason": "stop"}], "usage": usage}));
    assert!(relay(Format::Chat, &sent, &[64]).0.contains(r#""completion_tokens":105"#));
}

#[test]
fn blank_arguments_count_only_if_the_model_ended_the_call_itself() {
    let name = |output: &str| calls_in(output).remove(0).0;
    for format in FORMATS {
        let sent = stream(format, &[String::new()], false);
        assert_eq!(name(&relay(format, sent.as_bytes(), &[64]).0), "pay");
        let closes = |event: &&str| {
            event.contains("_stop\ndata") && event.contains("index")
                || event.contains("item.done") && event.contains("pay")
        };
        let unclosed: String =
            sent.split_inclusive("\n\n").filter(|event| !closes(event)).collect();
        if matches!(format, Format::Messages | Format::Responses) {
            assert_eq!(name(&relay(format, unclosed.as_bytes(), &[64]).0), GATEWAY_TOOL);
        }
    }

    let usage = r#"data: {"usage": {"completion_tokens": 20}}"#;
    let sent = stream(Format::Chat, &[String::new()], false)
        .replace("data: [DONE]", &format!("{usage}\n\ndata: [DONE]"));
    for (limit, expected) in [(21, "pay"), (20, GATEWAY_TOOL)] {
        let mut reply =
            Reply::new(Format::Chat, Expected { output_limit: Some(limit), ..Expected::default() });
        assert_eq!(reply.push(sent.clone().into()), Some(Ok(())));
        assert_eq!(name(&String::from_utf8(reply.take_output()).unwrap()), expected);
    }
}

#[test]
fn an_integer_of_any_size_arrives_exactly_or_not_at_all() {
    for (arguments, expected) in [
        (r#"{"id":123456789012345678901234}"#, GATEWAY_TOOL),
        (r#"{"a\\":"\"","id":[-9007199254740993]}"#, GATEWAY_TOOL),
        (
            r#"{"id":"\"123456789012345678901234","n":9007199254740992,"x":0.12345678901234567}"#,
            "pay",
        ),
    ] {
        let sent = stream(Format::Chat, &[arguments.to_owned()], false);
        assert_eq!(calls_in(&relay(Format::Chat, sent.as_bytes(), &[64]).0)[0].0, expected);
    }
}

#[test]
fn a_cut_reply_stays_cut_when_the_provider_says_stop_afterwards() {
    let finish = |reason| sse::write("", &json!({"choices": [{"finish_reason": reason}]}));
    let (output, _) = relay(Format::Chat, &[finish("length"), finish("stop")].concat(), &[64]);
    assert!(output.contains("length") && !output.contains("stop"), "{output}");
}

#[test]
fn calls_that_are_written_anew_never_share_an_index() {
    for format in [Format::Messages, Format::Responses] {
        for huge in [1 << 53, u64::MAX] {
            let sent = stream(format, &["{".to_owned(), "{}".to_owned()], false)
                .replace("index\":3", &format!("index\":{huge}"));
            let (output, ended) = relay(format, sent.as_bytes(), &[64]);
            assert_eq!((calls_in(&output), ended.unwrap_err().nature), (vec![], Nature::Passing));
        }
    }
}

#[test]
fn arguments_under_another_spelling_of_an_index_are_checked_too() {
    let delta = json!({"type": "input_json_delta", "partial_json": "{"});
    let more = json!({"type": "content_block_delta", "index": 2.0, "delta": delta});
    let (more, stop) = (sse::write_typed(&more), "event: content_block_stop");
    let sent = stream(Format::Messages, &[String::new()], false)
        .replace(stop, &(String::from_utf8(more).unwrap() + stop));
    let (output, _) = relay(Format::Messages, sent.as_bytes(), &[64]);
    assert_eq!(calls_in(&output)[0].0, GATEWAY_TOOL);
}
