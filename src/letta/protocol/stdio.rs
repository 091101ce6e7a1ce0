//! Translates between Letta Code's stdio lines and the frames of a turn. It does no I/O.

use std::collections::{HashMap, HashSet};

use serde::Deserialize;
use serde_json::{Value, json, value::RawValue};

use super::{
    command::{Outbound, result_content, text_part},
    frame::{CallRequest, Delta, Frame, call_request, decode_delta, plain_error},
};

#[derive(Debug, PartialEq)]
pub(crate) enum Effect {
    Frame(Frame),
    Write(Value),
    /// The process must take no other turn.
    Retire,
    /// The process began a turn that nobody sent, which no journal covers.
    Stray,
}

#[derive(Debug, Default)]
pub(crate) struct Wire {
    /// From the writing of an input to its result.
    turn: Option<Exchange>,
}

#[derive(Debug, Default)]
struct Exchange {
    client_id: String,
    /// Whether Letta has taken the input up.
    begun: bool,
    retires: bool,
    error: Option<String>,
    /// The current step's calls that the machine has heard of, and those that it was asked about.
    announced: HashSet<String>,
    asked: HashSet<String>,
    /// Host calls that skipped Letta's approval step, held back while they go through the crate's.
    held: HashMap<String, CallRequest>,
    runs_requested: u32,
}

impl Wire {
    pub(crate) fn is_idle(&self) -> bool {
        self.turn.is_none()
    }

    pub(crate) fn send(&mut self, outbound: Outbound) -> Effect {
        let mut held = |id: &str| self.turn.as_mut().and_then(|turn| turn.held.remove(id));
        Effect::Write(match outbound {
            Outbound::Input { client_id, content, .. } => {
                self.turn = Some(Exchange { client_id, ..Exchange::default() });
                json!({"type": "user", "message": {"role": "user", "content": content}})
            }
            Outbound::Approve { request_id } => match held(&request_id) {
                Some(call) => return Effect::Frame(Frame::Call(call)),
                None => decision(&request_id, json!({"behavior": "allow"})),
            },
            Outbound::ApproveWith { request_id, arguments } => {
                decision(&request_id, json!({"behavior": "allow", "updatedInput": arguments}))
            }
            Outbound::Deny { request_id, message } => match held(&request_id) {
                Some(call) => {
                    call_result(&request_id, &call.call_id, vec![text_part(&message)], true)
                }
                None => decision(&request_id, json!({"behavior": "deny", "message": message})),
            },
            Outbound::CallResult { request_id, call_id, text, images, is_error } => {
                call_result(&request_id, &call_id, result_content(&text, &images), is_error)
            }
            Outbound::Abort => {
                // After an interrupt, every later turn of the process fails.
                self.turn.iter_mut().for_each(|turn| turn.retires = true);
                control_request("interrupt", json!({"subtype": "interrupt"}))
            }
        })
    }

    /// Lines that aren't JSON, and frames that aren't known, have no effect.
    pub(crate) fn receive(&mut self, line: &str) -> Vec<Effect> {
        #[derive(Deserialize)]
        struct Head<'a> {
            #[serde(rename = "type")]
            kind: &'a str,
            #[serde(borrow)]
            event: Option<&'a RawValue>,
        }

        let Ok(head) = serde_json::from_str::<Head<'_>>(line) else { return Vec::new() };
        let body = || crate::types::nesting::parse_pruned(line).unwrap_or_default();
        let frames = match (head.kind, &mut self.turn) {
            ("queue_item_enqueued", Some(turn)) if !turn.begun && body()["kind"] == "message" => {
                turn.begun = true;
                vec![Frame::Accepted { client_id: turn.client_id.clone(), started: true }]
            }
            ("queue_batch_dequeued", None | Some(Exchange { begun: false, .. })) => {
                return vec![Effect::Stray];
            }
            // A background command's notice waits to become a turn of its own.
            ("queue_blocked", Some(turn)) => {
                turn.retires |= turn.begun;
                Vec::new()
            }
            ("stream_event", Some(turn)) => {
                head.event.and_then(|event| turn.streamed(event.get())).into_iter().collect()
            }
            ("message", Some(turn)) => turn.message(&body(), line),
            ("control_request", Some(turn)) => turn.request(&body()).unwrap_or_default(),
            ("retry", Some(_)) => vec![retry(&body())],
            ("error", Some(turn)) => {
                turn.error = body()["message"].as_str().map(plain_error);
                Vec::new()
            }
            ("result", Some(_)) => return self.finish(&body()),
            _ => Vec::new(),
        };
        frames.into_iter().map(Effect::Frame).collect()
    }

    fn finish(&mut self, result: &Value) -> Vec<Effect> {
        let Exchange { retires, error, .. } = self.turn.take().unwrap_or_default();
        let stop_reason = match result["subtype"].as_str() {
            Some("success") => "end_turn",
            Some("interrupted") => "cancelled",
            _ => result["stop_reason"].as_str().unwrap_or("error"),
        };
        // Ahead of the end, so that the next turn can't pick this process.
        let retire = (retires || stop_reason == "cancelled").then_some(Effect::Retire);
        retire.into_iter().chain([Effect::Frame(finished(stop_reason, error))]).collect()
    }
}

impl Exchange {
    fn streamed(&mut self, event: &str) -> Option<Frame> {
        let frame = decode_delta(event)?;
        if matches!(frame, Frame::Delta { delta: Delta::StepEnded { .. }, .. }) {
            self.announced.clear();
            self.asked.clear();
        }
        Some(frame)
    }

    fn message(&mut self, body: &Value, line: &str) -> Vec<Frame> {
        if body["message_type"] != "tool_call_message" {
            return decode_delta(line).into_iter().collect();
        }
        let field = |name: &str| body["tool_call"][name].as_str().unwrap_or_default().to_owned();
        let call_id = field("tool_call_id");
        let announcement = self.announce(&call_id, field("name"), field("arguments"));
        announcement.into_iter().chain([delta(Delta::CallStarted { call_id })]).collect()
    }

    fn request(&mut self, body: &Value) -> Option<Vec<Frame>> {
        let mut call = call_request(body["request_id"].as_str()?.to_owned(), &body["request"])?;
        let is_run = match body["request"]["subtype"].as_str()? {
            "can_use_tool" => false,
            "execute_external_tool" => true,
            _ => return None,
        };
        if is_run {
            // Letta makes this id from the call's, which may be reused, and ignores it in the result.
            self.runs_requested += 1;
            call.request_id = format!("{}-{}", call.request_id, self.runs_requested);
        }
        let announcement =
            self.announce(&call.call_id, call.name.clone(), call.arguments.to_string());
        let is_first = self.asked.insert(call.call_id.clone());
        if is_run && is_first {
            // Letta has no timer on a call here, so a person can still be asked.
            self.held.insert(call.request_id.clone(), call.clone());
        }
        let frame = if is_run && !is_first { Frame::Call(call) } else { Frame::Approval(call) };
        Some(announcement.into_iter().chain([frame]).collect())
    }

    /// Calls aren't streamed here, so the first word of each stands in for that.
    fn announce(&mut self, call_id: &str, name: String, arguments: String) -> Option<Frame> {
        let call_id = call_id.to_owned();
        (self.announced.insert(call_id.clone()))
            .then(|| delta(Delta::CallFragment { call_id, name, arguments }))
    }
}

pub(crate) fn finished(stop_reason: &str, error: Option<String>) -> Frame {
    Frame::Finished { run: None, stop_reason: stop_reason.into(), error }
}

pub(crate) fn control_request(request_id: &str, request: Value) -> Value {
    json!({"type": "control_request", "request_id": request_id, "request": request})
}

fn delta(delta: Delta) -> Frame {
    Frame::Delta { run: None, seq: None, delta }
}

fn retry(body: &Value) -> Frame {
    delta(Delta::Retry {
        id: String::new(),
        attempt: u32::deserialize(&body["attempt"]).unwrap_or(1),
        reason: body["reason"].as_str().unwrap_or_default().to_owned(),
    })
}

fn decision(request_id: &str, decision: Value) -> Value {
    let response = json!({"subtype": "success", "request_id": request_id, "response": decision});
    json!({"type": "control_response", "response": response})
}

fn call_result(request_id: &str, call_id: &str, content: Vec<Value>, is_error: bool) -> Value {
    let response = json!({
        "subtype": "external_tool_result",
        "request_id": request_id,
        "tool_call_id": call_id,
        "content": content,
        "is_error": is_error,
    });
    json!({"type": "control_response", "response": response})
}

#[cfg(test)]
mod tests {
    use super::*;

    const ENQUEUED: &str = r#"{"type":"queue_item_enqueued","kind":"message"}"#;
    const NOTICE: &str = r#"{"type":"queue_item_enqueued","kind":"task_notification"}"#;
    const DEQUEUED: &str = r#"{"type":"queue_batch_dequeued"}"#;
    const BLOCKED: &str = r#"{"type":"queue_blocked"}"#;
    const SUCCESS: &str = r#"{"type":"result","subtype":"success"}"#;

    fn after_input(lines: &[&str]) -> Vec<Effect> {
        let mut wire = Wire::default();
        let (content, tools, builtins, may_queue) = Default::default();
        wire.send(Outbound::Input {
            client_id: "mine".into(),
            content,
            tools,
            builtins,
            may_queue,
        });
        lines.iter().flat_map(|line| wire.receive(line)).collect()
    }

    #[test]
    fn a_turn_that_nobody_sent_is_never_taken_for_the_input() {
        assert_eq!(after_input(&[NOTICE, DEQUEUED]), [Effect::Stray]);
        assert_eq!(Wire::default().receive(DEQUEUED), [Effect::Stray]);
        assert!(!after_input(&[NOTICE, ENQUEUED, DEQUEUED]).contains(&Effect::Stray));
    }

    #[test]
    fn a_notice_behind_the_turn_retires_the_process() {
        assert!(after_input(&[ENQUEUED, DEQUEUED, BLOCKED, SUCCESS]).contains(&Effect::Retire));
        assert!(!after_input(&[BLOCKED, ENQUEUED, DEQUEUED, SUCCESS]).contains(&Effect::Retire));
    }

    #[test]
    fn noise_has_no_effect() {
        let noise = ["", "Warning", "[1]", r#"{"type":"new"}"#, r#"{"type":"control_request"}"#];
        assert_eq!(after_input(&noise), []);
    }
}
