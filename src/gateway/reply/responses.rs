//! Reads OpenAI's Responses stream.

use serde_json::{Value, json};

use super::{
    Dialect, Step, Stop,
    calls::{Call, as_text},
    count, read_index,
    sse::{DONE, Event, write_typed},
};
use crate::{gateway::fault::Fault, types::event::Usage};

#[derive(Default)]
pub(super) struct Responses {
    /// Above every output index so far.
    free_index: u64,
}

impl Dialect for Responses {
    fn read(&mut self, event: Event, step: &mut Step) -> Result<(), Fault> {
        let Event { data, bytes, .. } = event;
        let (index, item) = (read_index(&data["output_index"])?, &data["item"]);
        self.free_index = self.free_index.max(index.unwrap_or(0).saturating_add(1));
        let kind = data["type"].as_str().unwrap_or_default();
        match kind.strip_prefix("response.").unwrap_or(kind) {
            _ if data == DONE => step.last = Some(bytes),
            _ if kind == "error" || !data["error"].is_null() => {
                return Err(Fault::of_error(None, &data.to_string()));
            }
            "completed" | "incomplete" | "failed" => {
                read_end(kind, &data["response"], step);
                step.is_irregular |= step.calls.iter().any(|call| !call.is_closed);
                step.last = Some(bytes);
            }
            stage @ ("output_item.added" | "output_item.done") if is_call(item) => {
                read_item(index, item, stage == "output_item.done", step)?;
                step.hold_call_event(bytes, Vec::new());
            }
            stage
                if stage.starts_with("function_call_arg")
                    || stage.starts_with("custom_tool_call") =>
            {
                read_arguments(index, &data, step)?;
                step.hold_call_event(bytes, Vec::new());
            }
            stage @ ("output_text.delta" | "refusal.delta") => {
                step.note_text(data["delta"].as_str());
                step.refusal.extend(data["delta"].as_str().filter(|_| stage == "refusal.delta"));
                step.pass_now(&bytes);
            }
            _ if item["type"] == "message" => {
                for part in item["content"].as_array().into_iter().flatten() {
                    if let Some(refusal) = part["refusal"].as_str() {
                        refusal.clone_into(&mut step.refusal);
                    }
                }
                step.pass_now(&bytes);
            }
            _ => step.pass(bytes),
        }
        Ok(())
    }

    fn write_call(&self, call: &Call, position: usize) -> Vec<u8> {
        let mut item = call.item.as_object().cloned().unwrap_or_default();
        let fields = [
            ("type", "function_call"),
            ("call_id", &call.id),
            ("name", &call.name),
            ("arguments", &call.arguments),
        ];
        item.extend(fields.map(|(field, text)| (field.to_owned(), text.into())));
        write_item(self.free_index.saturating_add(position as u64), item.into())
    }
}

fn is_call(item: &Value) -> bool {
    item["type"] == "function_call" || item["type"] == "custom_tool_call"
}

fn read_item(
    index: Option<u64>,
    item: &Value,
    is_done: bool,
    step: &mut Step,
) -> Result<(), Fault> {
    let sent = if item["type"] == "function_call" { &item["arguments"] } else { &item["input"] };
    let new = Call {
        needs_no_id: false,
        index,
        id: as_text(&item["call_id"]).into_owned(),
        name: as_text(&item["name"]).into_owned(),
        arguments: as_text(sent).into_owned(),
        is_closed: is_done,
        item: item.clone(),
        is_in_text: false,
    };
    step.is_irregular |= index.is_none()
        || item["type"] != "function_call"
        || !item["call_id"].is_string()
        || !sent.is_string() && !sent.is_null();
    match step.calls.iter_mut().rfind(|call| call.index == index) {
        // The same end again is not another call.
        Some(call)
            if is_done
                && (!call.is_closed || call.item["id"] == item["id"] && call.id == new.id) =>
        {
            step.is_irregular |= call.is_closed || call.name != new.name || call.id != new.id;
            for (known, last) in [
                (&mut call.id, new.id),
                (&mut call.name, new.name),
                (&mut call.arguments, new.arguments),
            ] {
                if !last.is_empty() {
                    *known = last;
                }
            }
            (call.is_closed, call.item) = (true, new.item);
            Ok(())
        }
        earlier => {
            step.is_irregular |= earlier.is_some();
            step.begin_call(new)
        }
    }
}

fn read_arguments(index: Option<u64>, data: &Value, step: &mut Step) -> Result<(), Fault> {
    // Dropping them could leave a call blank, and so let it run with no arguments.
    let call = step.calls.iter_mut().rfind(|call| call.index == index);
    let call = call.ok_or_else(|| Fault::passing("the provider sent arguments for no call"))?;
    step.is_irregular |=
        call.is_closed || !data["delta"].is_string() && !data["arguments"].is_string();
    match [&data["arguments"], &data["input"]].into_iter().map(as_text).find(|all| !all.is_empty())
    {
        Some(all) => call.arguments = all.into_owned(),
        None => {
            // Letta takes blank final arguments over all that came before them.
            step.is_irregular |= data["delta"].is_null() && !call.arguments.is_empty();
            call.arguments.push_str(&as_text(&data["delta"]));
        }
    }
    Ok(())
}

fn read_end(kind: &str, response: &Value, step: &mut Step) {
    let usage = &response["usage"];
    let details = &usage["input_tokens_details"];
    let (cached, written) =
        (count(&details["cached_tokens"]), count(&details["cache_write_tokens"]));
    step.usage = usage.is_object().then(|| Usage {
        input_tokens: count(&usage["input_tokens"]).saturating_sub(cached).saturating_sub(written),
        cached_input_tokens: cached,
        cache_write_tokens: written,
        output_tokens: count(&usage["output_tokens"]),
        reasoning_tokens: count(&usage["output_tokens_details"]["reasoning_tokens"]),
        ..Usage::default()
    });
    let is = |status: &str| kind.ends_with(status) || response["status"] == status;
    let was_cut = |call: &Call| call.item["status"] == "incomplete";
    step.stop = Some(match response["incomplete_details"]["reason"].as_str() {
        _ if is("failed") => Stop::Failed(Fault::of_error(None, &response["error"].to_string())),
        Some("max_output_tokens") => Stop::OutputLimit,
        Some("content_filter") => Stop::filtered(),
        reason if is("incomplete") => {
            Stop::Failed(Fault::unknown_stop(reason.unwrap_or("incomplete")))
        }
        _ if step.calls.iter().any(was_cut) => Stop::OutputLimit,
        _ => Stop::Finished,
    });
}

/// Letta needs only an item's last event.
fn write_item(index: u64, item: Value) -> Vec<u8> {
    write_typed(&json!({"type": "response.output_item.done", "output_index": index, "item": item}))
}
