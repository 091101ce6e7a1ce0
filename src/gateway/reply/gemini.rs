//! Reads Gemini's stream, in which each event is a whole response and none closes the stream.
//!
//! Google parses a call before it sends it. So a broken one shows as a reason to stop, and one that
//! the output limit cut short may look whole.

use std::collections::HashMap;

use serde_json::{Value, json, value::RawValue};

use super::{
    Dialect, Step, Stop,
    calls::{Call, as_text},
    count,
    sse::{self, Event},
};
use crate::{
    gateway::fault::Fault,
    letta::protocol::mark::{GATEWAY_TOOL, Nature, new_call_id},
    types::{event::Usage, failure::ModelFailureKind, ids::is_tool_name},
};

const PARTS: &str = "/candidates/0/content/parts";
const MALFORMED: &str = "MALFORMED_FUNCTION_CALL";
/// The reasons to stop that mean that a filter held the reply back.
const FILTERS: [&str; 9] = [
    "BLOCKLIST",
    "IMAGE_PROHIBITED_CONTENT",
    "IMAGE_RECITATION",
    "IMAGE_SAFETY",
    "MODEL_ARMOR",
    "PROHIBITED_CONTENT",
    "RECITATION",
    "SAFETY",
    "SPII",
];
/// Google's signature for a call that no model signed, `skip_thought_signature_validator`. It is in
/// base64, since Letta keeps no other.
const NO_SIGNATURE: &str = "c2tpcF90aG91Z2h0X3NpZ25hdHVyZV92YWxpZGF0b3I=";

#[derive(Default)]
pub(super) struct Gemini {
    /// Whether the model has said nothing since its last call.
    ends_in_call: bool,
    is_at_limit: bool,
}

impl Dialect for Gemini {
    fn read(&mut self, event: Event, step: &mut Step) -> Result<(), Fault> {
        let Event { mut data, mut bytes, .. } = event;
        // Letta can't read an event that is blank, or that closes the stream as in chat.
        if !data.is_object() {
            return Ok(());
        }
        read_usage(&data["usageMetadata"], step);
        if !data["error"].is_null() {
            return Err(Fault::of_error(None, &data.to_string()));
        }
        if let Some(reason) = data["promptFeedback"]["blockReason"].as_str() {
            return Err(filtered("the request", reason));
        }

        let text = String::from_utf8_lossy(&bytes).into_owned();
        let (sent, is_plain) = data_in(&text);
        let calls_before = step.calls.len();
        let parts = data.pointer(PARTS).and_then(Value::as_array).into_iter().flatten();
        let raw_parts = raw_parts(&sent).unwrap_or_default();
        for (at, part) in parts.enumerate() {
            if part["thought"] != true {
                step.note_text(part["text"].as_str());
            }
            self.ends_in_call &= part["text"].as_str().is_none_or(str::is_empty);
            if !part["functionCall"].is_null() {
                begin_call(part, raw_parts.get(at).copied(), step)?;
                self.ends_in_call = true;
            }
        }

        let is_changed = self.read_stop(&mut data, step)?;
        // Letta reads events by rules of its own, and must find in one just what was read here.
        let is_odd = !is_plain || !data["candidates"].is_array() && !data["candidates"].is_null();
        if is_odd && !data["candidates"].is_array() {
            data["candidates"] = json!([]);
        }
        if let Some(parts) = data.pointer_mut(PARTS).and_then(Value::as_array_mut) {
            for part in parts.iter_mut().filter(|part| !part["functionCall"].is_null()) {
                *part = part.get("text").map_or(Value::Null, |text| json!({"text": text}));
            }
            parts.retain(|part| !part.is_null());
        }
        if step.calls.len() > calls_before {
            step.is_irregular |= is_odd || is_changed;
            step.hold_call_event(bytes, sse::write("", &data));
        } else {
            if is_odd || is_changed {
                bytes = sse::write("", &data);
            }
            // Even text waits behind a call: Gemini wants signed parts back in their order.
            step.pass(bytes);
        }
        Ok(())
    }

    fn flush(&mut self, step: &mut Step) {
        if let Some(last) = step.calls.last_mut().filter(|_| self.is_at_limit && self.ends_in_call)
        {
            reopen(last);
        }
    }

    fn write_call(&self, call: &Call, position: usize) -> Vec<u8> {
        let id = match call.needs_no_id {
            // The id that Letta makes up holds the tool's name, and the model would be shown it.
            true => (call.name == GATEWAY_TOOL).then(|| new_call_id("")),
            false => Some(call.id.clone()),
        };
        let id = id.map(|id| format!(r#""id":{},"#, json!(id))).unwrap_or_default();
        // Line breaks can only be between its tokens by now.
        let arguments = if call.is_blank() {
            "{}".to_owned()
        } else {
            call.arguments.replace(['\n', '\r'], " ")
        };
        let signature = match &call.item["thoughtSignature"] {
            Value::Null if position == 0 && call.item.is_null() => json!(NO_SIGNATURE),
            signature => signature.clone(),
        };
        let signature = if signature.is_null() {
            String::new()
        } else {
            format!(r#","thoughtSignature":{signature}"#)
        };
        let name = json!(call.name);
        let part =
            format!(r#"{{"functionCall":{{{id}"name":{name},"args":{arguments}}}{signature}}}"#);
        // Letta looks for calls when it reads the reason, which may have gone ahead of them.
        let reason = if self.is_at_limit { "MAX_TOKENS" } else { "STOP" };
        let content = format!(r#"{{"role":"model","parts":[{part}]}}"#);
        format!(
            "data: {{\"candidates\":[{{\"content\":{content},\"finishReason\":\"{reason}\"}}]}}\n\n"
        )
        .into_bytes()
    }
}

impl Gemini {
    /// Says whether it changed the event. A failure never reaches Letta, which would leave out the report.
    fn read_stop(&mut self, data: &mut Value, step: &mut Step) -> Result<bool, Fault> {
        let Some(candidate) = data.pointer_mut("/candidates/0") else { return Ok(false) };
        let said = as_text(&candidate["finishReason"]).into_owned();
        match said.as_str() {
            "" => return Ok(false),
            "STOP" => {}
            "MAX_TOKENS" | "CONTINUATION" => self.is_at_limit = true,
            MALFORMED => {
                step.begin_call(malformed_call(&as_text(&candidate["finishMessage"])))?;
                self.ends_in_call = false;
            }
            "MALFORMED_RESPONSE" | "UNEXPECTED_TOOL_CALL" => {
                return Err(Fault::passing(format!("the provider gave up the reply with {said}")));
            }
            reason if FILTERS.contains(&reason) => return Err(filtered("the reply", reason)),
            reason => return Err(Fault::unknown_stop(reason)),
        }
        let (stop, reason) = match self.is_at_limit {
            true => (Stop::OutputLimit, "MAX_TOKENS"),
            false => (Stop::Finished, "STOP"),
        };
        step.stop = Some(stop);
        candidate["finishReason"] = reason.into();
        Ok(said != reason)
    }
}

/// The event that makes Letta fail a reply with this text. Its client overlooks an error within a
/// stream, but quotes a reason to stop that it doesn't know.
pub(super) fn error_event(text: &str) -> Vec<u8> {
    sse::write("", &json!({"candidates": [{"finishReason": text}]}))
}

fn filtered(what: &str, reason: &str) -> Fault {
    let message = format!("the provider's content filter stopped {what} with the reason {reason}");
    Fault::new(ModelFailureKind::ContentFilter, Nature::Lasting, message)
}

fn begin_call(part: &Value, raw: Option<&RawValue>, step: &mut Step) -> Result<(), Fault> {
    let function = &part["functionCall"];
    let (id, arguments) = (&function["id"], &function["args"]);
    // As they were written, since parsing rounds large integers.
    let written = raw.and_then(|raw| field(field(raw, "functionCall")?, "args"));
    let written = written.map(RawValue::get).filter(|raw| raw.starts_with('{')).map(str::to_owned);
    step.is_irregular |=
        written.is_none() && !arguments.is_null() || !id.is_null() && !id.is_string();
    let mut call = Call {
        id: as_text(id).into_owned(),
        needs_no_id: id.is_null(),
        name: as_text(&function["name"]).into_owned(),
        arguments: written.unwrap_or_else(|| as_text(arguments).into_owned()),
        is_closed: true,
        item: json!({"thoughtSignature": part["thoughtSignature"]}),
        ..Call::default()
    };
    // Arguments come in pieces only on request, and Letta would run the call without them.
    if function["willContinue"] == true || !function["partialArgs"].is_null() {
        reopen(&mut call);
    }
    step.begin_call(call)
}

/// Takes back the end of a call's arguments, which the provider wrote and the model may not have.
fn reopen(call: &mut Call) {
    if std::mem::take(&mut call.is_closed) && call.is_whole() {
        call.arguments.truncate(call.arguments.trim_end().len().saturating_sub(1));
    }
}

/// Stands for a call that Google couldn't parse. Its message quotes the call in one of the forms
/// `print(default_api.pay(cents=1` and `call:default_api:pay{cents: 1`, if at all.
fn malformed_call(message: &str) -> Call {
    let quoted = message.strip_prefix("Malformed function call:").unwrap_or(message).trim();
    let from_name = quoted.split_once("default_api").and_then(|(_, rest)| rest.get(1..));
    let name = from_name.unwrap_or(quoted).split_once(['(', '{']).map(|(name, _)| name);
    Call {
        name: name.filter(|name| is_tool_name(name)).unwrap_or("unknown").to_owned(),
        // Never JSON, whatever the message is.
        arguments: format!("{MALFORMED}: {quoted}"),
        needs_no_id: true,
        ..Call::default()
    }
}

/// Each event's counts are the totals so far.
fn read_usage(counts: &Value, step: &mut Step) {
    if counts.is_object() {
        let (cached, thoughts) =
            (count(&counts["cachedContentTokenCount"]), count(&counts["thoughtsTokenCount"]));
        step.usage = Some(Usage {
            input_tokens: count(&counts["promptTokenCount"]).saturating_sub(cached),
            cached_input_tokens: cached,
            output_tokens: count(&counts["candidatesTokenCount"]).saturating_add(thoughts),
            reasoning_tokens: thoughts,
            ..Usage::default()
        });
    }
}

/// An event's data as it was written, and whether the event is one line of it, with at most comments
/// that stand by themselves before that. Letta passes over any other, or reads more into it.
fn data_in(event: &str) -> (String, bool) {
    let lines = event.split(['\n', '\r']).filter(|line| !line.is_empty());
    let data: Vec<_> = lines.clone().filter_map(|line| line.strip_prefix("data:")).collect();
    let ends_block =
        |text: &str| ["\n\n", "\r\r", "\r\n\r\n"].iter().any(|end| text.ends_with(end));
    let before = data.first().and_then(|line| event.rsplit_once(&format!("data:{line}")));
    let is_plain = lines.filter(|line| !line.starts_with(':')).count() == 1
        && before.is_some_and(|(before, after)| {
            (before.trim().is_empty() || ends_block(before))
                && after.trim().is_empty()
                && ends_block(after)
        });
    (data.join("\n"), is_plain)
}

/// An event that can't be parsed whole, with a few words in place of the arguments that are at fault.
/// Those are then read as they were written.
pub(super) fn outline(data: &str) -> Option<Value> {
    fn down_to(raw: &RawValue, levels: u32) -> Option<Value> {
        if let Ok(whole) = serde_json::from_str(raw.get()) {
            return Some(whole);
        }
        let Some(levels) = levels.checked_sub(1) else { return Some("unread".into()) };
        if let Ok(items) = serde_json::from_str::<Vec<&RawValue>>(raw.get()) {
            return items.into_iter().map(|item| down_to(item, levels)).collect();
        }
        let fields: HashMap<String, &RawValue> = serde_json::from_str(raw.get()).ok()?;
        fields.into_iter().map(|(name, value)| Some((name, down_to(value, levels)?))).collect()
    }
    /// From the event to a call's `args`.
    const LEVELS: u32 = 7;
    down_to(serde_json::from_str(data).ok()?, LEVELS)
}

fn raw_parts(data: &str) -> Option<Vec<&RawValue>> {
    let items = |list| serde_json::from_str::<Vec<&RawValue>>(RawValue::get(list)).ok();
    let candidates = items(field(serde_json::from_str(data).ok()?, "candidates")?)?;
    items(field(field(candidates.first()?, "content")?, "parts")?)
}

/// The last field of this name, as JavaScript reads it.
fn field<'a>(object: &'a RawValue, name: &str) -> Option<&'a RawValue> {
    serde_json::from_str::<HashMap<String, &RawValue>>(object.get()).ok()?.remove(name)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        gateway::{
            format::Format,
            reply::{Expected, Reply, UNSENT_ID},
        },
        letta::protocol::mark::{BrokenCall, Flaw, provider_id, unique_part},
    };

    fn event(parts: Value, reason: Option<&str>) -> String {
        let candidate = json!({"content": {"parts": parts}, "finishReason": reason});
        format!("data: {}\r\n\r\n", json!({"candidates": [candidate]}))
    }

    /// The parts with calls that Letta's client finds.
    fn calls(sent: &str, expected: Expected) -> Result<Vec<Value>, Fault> {
        let mut reply = Reply::new(Format::Gemini, expected);
        reply.push(sent.to_owned().into()).unwrap_or_else(|| reply.finish())?;
        let output = String::from_utf8(reply.take_output()).unwrap().replace("\r\n", "\n");
        let data = output.split("\n\n").filter_map(|event| event.trim().strip_prefix("data:"));
        let data = data.map(|data| serde_json::from_str::<Value>(data).unwrap());
        let parts = data.filter_map(|data| data.pointer(PARTS)?.as_array().cloned()).flatten();
        Ok(parts.filter(|part| part.get("functionCall").is_some()).collect())
    }

    fn broken(part: &Value) -> Option<(String, Flaw)> {
        let call = &part["functionCall"];
        BrokenCall::read(call["name"].as_str()?, &call["args"]).map(|call| (call.tool, call.flaw))
    }

    #[test]
    fn a_call_that_google_could_not_parse_is_a_broken_one_with_a_signature() {
        for (message, tool) in [
            ("Malformed function call: print(default_api.pay(cents=125", "pay"),
            ("Malformed function call: call:default_api:pay{cents: 125", "pay"),
            ("Malformed function call: pay(cents=", "pay"),
            ("Malformed function call: Function call is empty - no input to parse.", "unknown"),
            (r#"{"cents": 125}"#, "unknown"),
            ("", "unknown"),
        ] {
            let candidate = json!({"finishReason": MALFORMED, "finishMessage": message});
            let sent = format!("data: {}\n\n", json!({"candidates": [candidate]}));
            let found = calls(&sent, Expected::default()).unwrap();
            assert_eq!(broken(&found[0]), Some((tool.to_owned(), Flaw::Malformed)), "{message}");
            assert_eq!(found[0]["thoughtSignature"], NO_SIGNATURE);
        }
    }

    #[test]
    fn a_call_that_may_be_unfinished_is_cut_and_keeps_its_signature() {
        let call = |more: Value| {
            let mut call = json!({"name": "pay", "args": {"cents": 125}});
            call.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
            json!({"functionCall": call, "thoughtSignature": "c2ln"})
        };
        for (last, reason) in [
            (json!({}), "MAX_TOKENS"),
            (json!({"args": null}), "MAX_TOKENS"),
            (json!({"args": {}}), "MAX_TOKENS"),
            (json!({"willContinue": true}), "STOP"),
            (json!({"args": null, "partialArgs": []}), "STOP"),
            (json!({"args": r#"{"cents": 125"#}), "STOP"),
        ] {
            let sent = event(json!([call(json!({})), call(last), {"text": ""}]), Some(reason));
            let found = calls(&sent, Expected::default()).unwrap();
            assert_eq!(found[0], call(json!({})));
            assert_eq!(broken(&found[1]), Some(("pay".to_owned(), Flaw::Cut)), "{sent}");
            assert_eq!(found[1]["thoughtSignature"], "c2ln");
        }
    }

    #[test]
    fn letta_finds_just_the_calls_that_were_checked_however_events_are_written() {
        let call = |cents| json!([{"functionCall": {"name": "pay", "args": {"cents": cents}}}]);
        let (checked, end) = (event(call(1), None), event(json!([]), Some("STOP")));
        for sent in [
            format!("{checked} {}{end}", event(call(2), None)),
            format!("event: message\n{checked}{end}"),
            format!(": ping\n{checked}{end}data: [DONE]\n\n"),
            checked.replace("[{\"content", "\ndata: [{\"content") + &end,
        ] {
            assert_eq!(json!(calls(&sent, Expected::default()).unwrap()), call(1), "{sent}");
        }
        let huge = checked.replace(":1}", ":123456789012345678901234}") + &end;
        assert_eq!(
            broken(&calls(&huge, Expected::default()).unwrap()[0]).unwrap().1,
            Flaw::Rounded
        );
    }

    #[test]
    fn an_id_is_replaced_where_the_request_hides_those_before_it() {
        let sent = event(json!([{"functionCall": {"id": "a", "name": "pay"}}]), Some("STOP"));
        let used_ids = [format!("{UNSENT_ID}0")].into();
        let found = calls(&sent, Expected { used_ids, ..Expected::default() }).unwrap();
        let id = found[0]["functionCall"]["id"].as_str().unwrap();
        assert!(unique_part(id).is_some() && provider_id(id) == "a", "{id}");
    }

    #[test]
    fn each_way_to_fail_has_its_kind() {
        use ModelFailureKind::{ContentFilter, Other, RateLimit};
        let stop = |reason| event(json!([{"functionCall": {"name": "pay"}}]), Some(reason));
        let error = |code| json!({"error": {"code": code, "message": "No.", "status": "X"}});
        for (sent, kind, nature) in [
            (stop("SAFETY"), ContentFilter, Nature::Lasting),
            (stop("RECITATION"), ContentFilter, Nature::Lasting),
            (stop("UNEXPECTED_TOOL_CALL"), Other, Nature::Passing),
            (stop("MISSING_THOUGHT_SIGNATURE"), Other, Nature::Lasting),
            (
                "data: {\"promptFeedback\":{\"blockReason\":\"OTHER\"}}\n\n".into(),
                ContentFilter,
                Nature::Lasting,
            ),
            (format!("data: {}\n\n", error(503)), Other, Nature::Passing),
            (format!("{}{:#}\n", event(json!([]), None), error(429)), RateLimit, Nature::Passing),
        ] {
            let fault = calls(&sent, Expected::default()).unwrap_err();
            assert_eq!((fault.failure.kind, fault.nature), (kind, nature), "{sent}");
        }
    }
}
