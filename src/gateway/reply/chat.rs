//! Reads OpenAI's chat-completions stream, as the many servers that imitate it really send it.

use serde_json::{Value, json};

use super::{
    CALL_EXTRA, Dialect, Expected, Step, Stop,
    calls::{Call, as_text},
    count,
    sse::{self, DONE, Event},
    think::{Said, Think},
    written_call,
};
use crate::{gateway::fault::Fault, letta::protocol::mark::REASONING_ENDS, types::event::Usage};

const REASONING_FIELDS: [&str; 3] = ["reasoning_content", "reasoning", "reasoning_text"];
const DELTA: &str = "/choices/0/delta";

pub(super) struct Chat {
    think: Think,
    tools: Vec<String>,
    /// Whether the step's held events are text that may turn out to be a call.
    holds_text: bool,
    is_mistrals: bool,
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
            let lettas = read_stop(reason, step);
            if lettas.is_some_and(|lettas| lettas != reason) {
                data["choices"][0]["finish_reason"] = lettas.into();
                is_changed = true;
            }
        }

        let delta = &data["choices"][0]["delta"];
        let fragments = delta["tool_calls"].as_array().map(Vec::as_slice).unwrap_or_default();
        if !fragments.is_empty() {
            self.release_text(step);
        }
        for (position, fragment) in fragments.iter().enumerate() {
            add_fragment(fragment, position > 0, step)?;
        }
        let has_calls = !fragments.is_empty();
        step.is_irregular |= has_calls && name != "message";
        let said = self.read_content(delta, step);
        self.note(&said, step);
        let came_as_said = said.reasoning.is_empty()
            && !said.takes_back
            && (delta["content"] == said.text
                || delta["content"].is_null() && said.text.is_empty());
        let is_text = came_as_said && !said.text.is_empty();
        if !came_as_said || is_text && has_calls {
            self.pass_said(&said, step);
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
            self.pass_text(bytes, step, || {
                remove(&mut data, "content");
                sse::write("", &data)
            });
        } else {
            step.pass(bytes);
        }
        Ok(())
    }

    fn flush(&mut self, step: &mut Step) {
        // This format has no event that closes a call, other than the end of the reply.
        step.calls.iter_mut().for_each(|call| call.is_closed = true);
        let is_whole = matches!(step.stop, Some(Stop::Finished));
        let said = self.think.finish(is_whole, !step.calls.is_empty());
        self.note(&said, step);
        self.pass_said(&said, step);

        let has_ended = matches!(step.stop, Some(Stop::Finished | Stop::OutputLimit));
        let written = written_call::find(&step.text, &self.tools);
        let Some((name, text)) = written.filter(|_| has_ended && step.calls.is_empty()) else {
            return self.release_text(step);
        };
        let (name, arguments) = (name.to_owned(), text.to_owned());
        step.calls.push(Call { name, arguments, is_in_text: true, ..Call::default() });
        step.hold_call_event(Vec::new(), Vec::new());
    }

    fn write_call(&self, call: &Call, position: usize) -> Vec<u8> {
        let function = json!({"name": call.name, "arguments": call.arguments});
        let call =
            json!({"index": position, "id": call.id, "type": "function", "function": function});
        write_delta(json!({"tool_calls": [call]}))
    }

    /// Gemini's signatures come as `extra_content`. Letta drops that, but keeps a reasoning detail.
    fn write_extras(&self, calls: &[Call]) -> Vec<u8> {
        let detail = |call: &Call| {
            let data = call.item.to_string();
            json!({"type": "reasoning.encrypted", "format": CALL_EXTRA, "id": call.id, "data": data})
        };
        let details: Vec<_> =
            calls.iter().filter(|call| !call.item.is_null()).map(detail).collect();
        if details.is_empty() {
            Vec::new()
        } else {
            write_delta(json!({"reasoning_details": details}))
        }
    }

    fn began_in_thought(&self) -> Option<bool> {
        self.think.surprise()
    }
}

impl Chat {
    pub(super) fn new(expected: &Expected) -> Self {
        let think = Think::new(expected.begins_in_thought);
        Self {
            think,
            tools: expected.tools.clone(),
            holds_text: false,
            is_mistrals: expected.is_mistrals,
        }
    }

    fn note(&mut self, said: &Said, step: &mut Step) {
        if said.takes_back {
            self.release_text(step);
            step.pass_now(&write_delta(json!({"content": REASONING_ENDS})));
            (step.text, step.has_text) = (String::new(), false);
        }
        step.note_text(Some(&said.text));
    }

    fn pass_said(&mut self, Said { reasoning, text, .. }: &Said, step: &mut Step) {
        if !reasoning.is_empty() && self.is_mistrals {
            let thought =
                json!({"type": "thinking", "thinking": [{"type": "text", "text": reasoning}]});
            step.pass_now(&write_delta(json!({"content": [thought]})));
        } else if !reasoning.is_empty() {
            // Letta sends reasoning back in the field that it came in, and `request` takes this one out.
            step.pass_now(&write_delta(json!({"reasoning_text": reasoning})));
        }
        if !text.is_empty() {
            self.pass_text(write_delta(json!({"content": text})), step, Vec::new);
        }
    }

    /// Passes an event with text at once, unless the reply so far may be a call.
    fn pass_text(&mut self, bytes: Vec<u8>, step: &mut Step, remainder: impl FnOnce() -> Vec<u8>) {
        if !self.tools.is_empty() && step.calls.is_empty() && written_call::may_begin(&step.text) {
            self.holds_text = true;
            step.hold_call_event(bytes, remainder());
        } else {
            self.release_text(step);
            step.pass_now(&bytes);
        }
    }

    fn release_text(&mut self, step: &mut Step) {
        if std::mem::take(&mut self.holds_text) {
            std::mem::take(&mut step.held).iter().for_each(|held| step.pass_now(&held.bytes));
        }
    }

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

/// Returns the reason as Letta has to get it, unless it is a failure.
fn read_stop(reason: &str, step: &mut Step) -> Option<&'static str> {
    let stop = match reason.to_lowercase().as_str() {
        "" => return None,
        "stop" | "end" | "tool_calls" | "function_call" | "tool_call" | "tool_use" | "eos"
        | "eos_token" | "end_turn" | "stop_sequence" | "complete" => Stop::Finished,
        "length" | "max_tokens" | "model_length" => Stop::OutputLimit,
        "content_filter" | "sensitive" | "safety" => Stop::filtered(),
        _ => Stop::Failed(Fault::unknown_stop(reason)),
    };
    // Some servers say `stop` again with the usage, whatever the reason was. Letta goes by the last
    // reason, and would take a cut reply for a whole one.
    if matches!(step.stop, None | Some(Stop::Finished)) {
        step.stop = Some(stop);
    }
    let known = ["stop", "end", "tool_calls", "function_call"].into_iter().find(|it| *it == reason);
    match step.stop {
        Some(Stop::Finished) => known.or(Some("stop")),
        Some(Stop::OutputLimit) => Some("length"),
        _ => None,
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
        item: fragment["extra_content"].clone(),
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
            if !piece.item.is_null() {
                call.item = piece.item;
            }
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

fn write_delta(delta: Value) -> Vec<u8> {
    sse::write("", &json!({"choices": [{"index": 0, "delta": delta}]}))
}
