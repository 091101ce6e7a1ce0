//! Reads OpenAI's chat-completions stream, as the many servers that imitate it really send it.

use serde_json::{Value, json};

use super::{
    Dialect, Step, Stop,
    calls::{Call, as_text},
    count,
    sse::{self, DONE, Event},
    think::{Said, Think},
};
use crate::{gateway::fault::Fault, types::event::Usage};

const REASONING_FIELDS: [&str; 3] = ["reasoning_content", "reasoning", "reasoning_text"];
const DELTA: &str = "/choices/0/delta";

#[derive(Default)]
pub(super) struct Chat {
    think: Think,
}

impl Dialect for Chat {
    fn read(&mut self, event: Event, step: &mut Step) -> Result<(), Fault> {
        let Event { name, mut data, mut bytes } = event;
        if data == DONE {
            step.last = Some(bytes);
            return Ok(());
        }
        let mut is_changed = read_usage(&mut data, step);
        if !data["error"].is_null() {
            return Err(Fault::of_error(None, &data.to_string()));
        }
        if let Some(reason) = data["choices"][0]["finish_reason"].as_str() {
            read_stop(reason, step);
            // Letta goes by the last reason, and would take a cut reply for a whole one.
            if matches!(step.stop, Some(Stop::OutputLimit)) && reason != "length" {
                data["choices"][0]["finish_reason"] = "length".into();
                is_changed = true;
            }
        }

        let delta = &data["choices"][0]["delta"];
        let fragments = delta["tool_calls"].as_array().map(Vec::as_slice).unwrap_or_default();
        for (position, fragment) in fragments.iter().enumerate() {
            add_fragment(fragment, position > 0, step)?;
        }
        let has_calls = !fragments.is_empty();
        step.is_irregular |= has_calls && name != "message";
        let said = self.read_content(delta, step);
        step.note_text(Some(&said.text));
        let came_as_said = said.reasoning.is_empty()
            && (delta["content"] == said.text
                || delta["content"].is_null() && said.text.is_empty());
        let is_text = came_as_said && !said.text.is_empty();
        if !came_as_said || is_text && has_calls {
            step.pass_now(&write_said(&said));
            is_changed |= remove(&mut data, "content");
        }

        if is_changed {
            bytes = sse::write("", &data);
        }
        if has_calls {
            remove(&mut data, "tool_calls");
            let says_more = |delta: &Value| {
                REASONING_FIELDS
                    .iter()
                    .chain(&["reasoning_details"])
                    .any(|field| !delta[field].is_null())
            };
            let choice = &data["choices"][0];
            let matters = says_more(&choice["delta"])
                || [&choice["finish_reason"], &choice["usage"], &data["usage"]]
                    .iter()
                    .any(|v| !v.is_null());
            step.hold_call_event(bytes, if matters { sse::write("", &data) } else { Vec::new() });
        } else if is_text {
            step.pass_now(&bytes);
        } else {
            step.pass(bytes);
        }
        Ok(())
    }

    fn flush(&mut self, step: &mut Step) {
        // This format has no event that closes a call, other than the end of the reply.
        step.calls.iter_mut().for_each(|call| call.is_closed = true);
        let is_whole_answer = matches!(step.stop, Some(Stop::Finished)) && step.calls.is_empty();
        let said = self.think.finish(is_whole_answer);
        step.note_text(Some(&said.text));
        step.pass_now(&write_said(&said));
    }

    fn write_call(&self, call: &Call, position: usize) -> Vec<u8> {
        let function = json!({"name": call.name, "arguments": call.arguments});
        let call =
            json!({"index": position, "id": call.id, "type": "function", "function": function});
        write_delta(json!({"tool_calls": [call]}))
    }

    fn write_text(&self, text: &str) -> Vec<u8> {
        write_delta(json!({"content": text}))
    }
}

impl Chat {
    fn read_content(&mut self, delta: &Value, step: &mut Step) -> Said {
        let mut said = Said::default();
        let is_filled = |field: &&str| delta[field].as_str().is_some_and(|text| !text.is_empty());
        if REASONING_FIELDS.iter().any(is_filled) {
            self.think.rule_out(&mut said);
        }
        match &delta["content"] {
            Value::String(text) => self.think.split(text, &mut said),
            Value::Array(parts) => {
                self.think.rule_out(&mut said);
                for part in parts {
                    said.text.extend(part["text"].as_str().or(part.as_str()));
                    // Mistral's thinking is itself a list of text parts.
                    let thoughts = part["thinking"].as_array().into_iter().flatten();
                    said.reasoning.extend(thoughts.filter_map(|thought| thought["text"].as_str()));
                    said.reasoning.extend(part["thinking"].as_str());
                }
            }
            _ => {}
        }
        // Letta ignores this field, and the user should still see what the model said.
        if let Some(refusal) = delta["refusal"].as_str() {
            step.refusal.push_str(refusal);
            said.text.push_str(refusal);
        }
        said
    }
}

fn read_stop(reason: &str, step: &mut Step) {
    let stop = match reason {
        "" => return,
        "stop" | "end" | "tool_calls" | "function_call" => Stop::Finished,
        "length" | "model_length" => Stop::OutputLimit,
        "content_filter" => Stop::filtered(),
        other => Stop::Failed(Fault::unknown_stop(other)),
    };
    // Some servers say `stop` again with the usage, whatever the reason was.
    if matches!(step.stop, None | Some(Stop::Finished)) {
        step.stop = Some(stop);
    }
}

/// Says whether it changed the event, so that Letta counts what is billed.
fn read_usage(data: &mut Value, step: &mut Step) -> bool {
    let place = if data["usage"].is_object() { "/usage" } else { "/choices/0/usage" };
    let Some(usage) = data.pointer_mut(place).filter(|usage| usage.is_object()) else {
        return false;
    };
    let (prompt, completion) = (count(&usage["prompt_tokens"]), count(&usage["completion_tokens"]));
    // Some providers bill reasoning, but have it only in the total.
    let output = completion.max(count(&usage["total_tokens"]).saturating_sub(prompt));
    let details = &usage["prompt_tokens_details"];
    let cached =
        [&details["cached_tokens"], &usage["prompt_cache_hit_tokens"], &usage["cached_tokens"]];
    let cached = cached.into_iter().find_map(Value::as_u64).unwrap_or(0);
    let written = count(&details["cache_write_tokens"]);
    step.usage = Some(Usage {
        input_tokens: prompt.saturating_sub(cached).saturating_sub(written),
        cached_input_tokens: cached,
        cache_write_tokens: written,
        output_tokens: output,
        reasoning_tokens: count(&usage["completion_tokens_details"]["reasoning_tokens"]),
        ..Usage::default()
    });
    usage["completion_tokens"] = output.into();
    output != completion
}

/// Adds a piece of a call to the call that it continues, or begins a new one with it.
fn add_fragment(fragment: &Value, follows_in_event: bool, step: &mut Step) -> Result<(), Fault> {
    let (function, custom) = (&fragment["function"], &fragment["custom"]);
    let sent = if function.is_null() { &custom["input"] } else { &function["arguments"] };
    let piece = Call {
        index: fragment["index"].as_u64(),
        id: as_text(&fragment["id"]).into_owned(),
        name: function["name"].as_str().or(custom["name"].as_str()).unwrap_or_default().to_owned(),
        arguments: as_text(sent).into_owned(),
        ..Call::default()
    };
    step.is_irregular |= piece.index.is_none()
        || !custom.is_null()
        || [sent, &fragment["id"]].iter().any(|field| !field.is_string() && !field.is_null());

    let has_its_id = |call: &Call| !piece.id.is_empty() && call.id == piece.id;
    let placed = match piece.index {
        Some(_) => step.calls.iter().rposition(|call| call.index == piece.index),
        None if piece.id.is_empty() => step.calls.len().checked_sub(1),
        None => step.calls.iter().rposition(has_its_id),
    };
    // Arguments with no name belong to some call, which must not be left blank and run without them.
    let by_id = step.calls.iter().rposition(has_its_id).or(step.calls.len().checked_sub(1));
    let stray = by_id.filter(|_| placed.is_none() && piece.name.is_empty() && !piece.is_blank());
    // The same id and name under a new index go on with a call that is still unfinished.
    let is_unfinished =
        |call: &Call| has_its_id(call) && call.name == piece.name && !call.is_whole();
    let stray = stray.or(step.calls.iter().rposition(is_unfinished).filter(|_| placed.is_none()));
    step.is_irregular |= stray.is_some();
    match placed.or(stray).and_then(|at| step.calls.get_mut(at)) {
        Some(call) if !begins_another(call, &piece, follows_in_event) => {
            step.is_irregular |= !piece.id.is_empty() && !call.id.is_empty() && piece.id != call.id;
            for (known, new) in [(&mut call.id, piece.id), (&mut call.name, piece.name)] {
                if known.is_empty() {
                    *known = new;
                }
            }
            call.arguments.push_str(&piece.arguments);
            Ok(())
        }
        earlier => {
            step.is_irregular |= earlier.is_some();
            step.begin_call(piece)
        }
    }
}

/// Whether a piece with the same index as `call`, or with none, is a call of its own.
///
/// Some servers number every call 0, and others repeat the name in every piece or send a call twice.
/// In doubt the two are joined, which makes them malformed, so that nothing runs.
fn begins_another(call: &Call, piece: &Call, follows_in_event: bool) -> bool {
    if piece.name.is_empty() || call.name.is_empty() {
        return false;
    }
    if piece.name != call.name {
        return call.is_blank() || call.is_whole();
    }
    let has_other_id = !piece.id.is_empty() && !call.id.is_empty() && piece.id != call.id;
    let has_same_place = piece.index.is_some() && !piece.id.is_empty() && !has_other_id;
    let says_something_else =
        !piece.is_blank() && piece.arguments != call.arguments && call.arguments.trim() != "{}";
    (has_other_id || follows_in_event || says_something_else && !has_same_place) && call.is_whole()
}

/// Says whether the delta had the field.
fn remove(data: &mut Value, field: &str) -> bool {
    data.pointer_mut(DELTA)
        .and_then(Value::as_object_mut)
        .and_then(|delta| delta.remove(field))
        .is_some()
}

fn write_said(Said { reasoning, text }: &Said) -> Vec<u8> {
    // Letta sends reasoning back in the field that it came in, and `request` takes this one out.
    let deltas = [("reasoning_text", reasoning), ("content", text)].into_iter();
    let deltas = deltas.filter(|(_, text)| !text.is_empty());
    deltas.flat_map(|(field, text)| write_delta(json!({field: text}))).collect()
}

fn write_delta(delta: Value) -> Vec<u8> {
    sse::write("", &json!({"choices": [{"index": 0, "delta": delta}]}))
}
