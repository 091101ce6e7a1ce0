//! Reads Anthropic's messages stream.

use serde_json::{Value, json};

use super::{
    Dialect, Step, Stop,
    calls::{Call, as_text},
    read_index, refusal,
    sse::{Event, write_typed},
};
use crate::gateway::fault::Fault;

#[derive(Default)]
pub(super) struct Messages {
    /// The indexes of the text blocks, whose events never wait behind a call.
    text_blocks: Vec<Option<u64>>,
    /// The start of the text, which is all there is of a refusal that has no explanation.
    text: String,
    /// Above every index so far.
    free_index: u64,
    /// It counts only once the stream is closed, since Letta fails one that isn't.
    stop: Option<Stop>,
}

impl Dialect for Messages {
    fn read(&mut self, event: Event, step: &mut Step) -> Result<(), Fault> {
        let Event { name, data, bytes } = event;
        let (kind, index) =
            (data["type"].as_str().unwrap_or_default(), read_index(&data["index"])?);
        self.free_index = self.free_index.max(index.unwrap_or(0).saturating_add(1));
        let (block, delta) = (&data["content_block"], &data["delta"]);
        match kind {
            _ if name == "error" || kind == "error" => {
                return Err(Fault::of_error(None, &as_text(&data)));
            }
            "message_start" => read_usage(&data["message"]["usage"], step),
            "message_delta" => {
                read_usage(&data["usage"], step);
                self.read_stop(delta);
                if let Some(Stop::Failed(fault)) = &self.stop {
                    // Letta would fail at this event with words of its own, and no report.
                    return Err(fault.clone());
                }
            }
            "message_stop" => {
                (step.stop, step.last) = (self.stop.take(), Some(bytes));
                step.is_irregular |= step.calls.iter().any(|call| !call.is_closed);
                for call in step.calls.iter_mut().filter(|call| call.arguments.is_empty()) {
                    // Letta would throw away arguments that came whole in the block's first event.
                    if !call.item.is_null() && call.item != json!({}) {
                        (call.arguments, step.is_irregular) =
                            (as_text(&call.item).into_owned(), true);
                    }
                }
                return Ok(());
            }
            "content_block_start" if block["type"] == "tool_use" => {
                step.is_irregular |= name != kind
                    || index.is_none()
                    || !block["id"].is_string()
                    || self.text_blocks.contains(&index)
                    || step.calls.iter().any(|call| call.index == index);
                step.begin_call(Call {
                    index,
                    id: as_text(&block["id"]).into_owned(),
                    name: as_text(&block["name"]).into_owned(),
                    item: block["input"].clone(),
                    ..Call::default()
                })?;
                step.hold_call_event(bytes, Vec::new());
                return Ok(());
            }
            "content_block_start" if block["type"] == "text" => {
                self.text_blocks.push(index);
                step.note_text(block["text"].as_str());
            }
            "content_block_delta" | "content_block_stop" => {
                let is_arguments = delta["type"] == "input_json_delta";
                let of_call = |call: &&mut Call| {
                    call.index == index && (is_arguments || delta.is_null() && !call.is_closed)
                };
                if let Some(call) = step.calls.iter_mut().rfind(of_call) {
                    let piece = &delta["partial_json"];
                    step.is_irregular |=
                        name != kind || call.is_closed || is_arguments && !piece.is_string();
                    call.arguments.push_str(&as_text(piece));
                    call.is_closed |= !is_arguments;
                    step.hold_call_event(bytes, Vec::new());
                    return Ok(());
                }
                step.note_text(delta["text"].as_str());
                if self.text.len() < 1_000 {
                    self.text.extend(delta["text"].as_str());
                }
            }
            _ => {}
        }
        if kind.starts_with("content_block") && self.text_blocks.last() == Some(&index) {
            step.pass_now(&bytes);
        } else {
            step.pass(bytes);
        }
        Ok(())
    }

    fn write_call(&self, call: &Call, position: usize) -> Vec<u8> {
        let index = self.free_index.saturating_add(position as u64);
        let block = json!({"type": "tool_use", "id": call.id, "name": call.name, "input": {}});
        write_block(
            index,
            block,
            json!({"type": "input_json_delta", "partial_json": call.arguments}),
        )
    }
}

impl Messages {
    fn read_stop(&mut self, delta: &Value) {
        self.stop = Some(match delta["stop_reason"].as_str() {
            None => return,
            Some("end_turn" | "tool_use" | "stop_sequence" | "pause_turn") => Stop::Finished,
            Some("max_tokens") => Stop::OutputLimit,
            Some("sensitive") => Stop::filtered(),
            Some("refusal") => Stop::Failed(refusal(
                delta["stop_details"]["explanation"].as_str().unwrap_or(&self.text),
            )),
            Some(other) => Stop::Failed(Fault::unknown_stop(other)),
        });
    }
}

/// Each count is the total so far, and one that is left out stays as it was.
fn read_usage(counts: &Value, step: &mut Step) {
    if !counts.is_object() {
        return;
    }
    let usage = step.usage.get_or_insert_default();
    for (total, count) in [
        (&mut usage.input_tokens, &counts["input_tokens"]),
        (&mut usage.cached_input_tokens, &counts["cache_read_input_tokens"]),
        (&mut usage.cache_write_tokens, &counts["cache_creation_input_tokens"]),
        (&mut usage.output_tokens, &counts["output_tokens"]),
        (&mut usage.reasoning_tokens, &counts["output_tokens_details"]["thinking_tokens"]),
    ] {
        *total = count.as_u64().unwrap_or(*total);
    }
}

fn write_block(index: u64, block: Value, delta: Value) -> Vec<u8> {
    let events = [
        json!({"type": "content_block_start", "index": index, "content_block": block}),
        json!({"type": "content_block_delta", "index": index, "delta": delta}),
        json!({"type": "content_block_stop", "index": index}),
    ];
    events.iter().flat_map(write_typed).collect()
}
