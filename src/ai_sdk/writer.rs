//! Writes the chunks that bring a client's copy of a reply up to date. It does no I/O.
//!
//! It keeps to the chunks that versions 6 and 7 of the SDK both know, and to the client's rules on
//! when it posts by itself: every call in the last step needs a result or an answer.

use std::collections::{HashMap, HashSet};

use serde_json::{Value, json};

use super::{
    reply::{CallEnd, OpenPrompt, Piece, Prose, REASONING, Reply, TEXT, rewound_mark},
    request::ClientPart,
};
use crate::{
    letta::protocol::note::ASK_USER,
    types::message::{CallStatus, ToolCall},
};

#[derive(Default)]
pub(super) struct Writer {
    pub chunks: Vec<Value>,
    /// The ids of the calls that ran in turns which the reply replaced.
    pub rewound: HashSet<String>,
    /// By the place of the piece.
    prose: HashMap<usize, ShownProse>,
    calls: HashMap<String, ShownCall>,
    /// The text and the reasoning that the client had after its last call, until the first update.
    tail: Option<[String; 2]>,
}

#[derive(Default)]
struct ShownProse {
    bytes: usize,
    retractions: u32,
    /// The id of its part, while that takes more.
    open: Option<String>,
}

#[derive(PartialEq)]
enum ShownCall {
    Running,
    Question,
    Requested(String),
    Responded { approved: bool },
    Done { has_output: bool },
}

impl Writer {
    /// For a client that has these parts already. Its word decides only what it is sent.
    pub(super) fn after(parts: &[ClientPart]) -> Self {
        let (mut calls, mut tail) = (HashMap::new(), [String::new(), String::new()]);
        for part in parts {
            let text = part.text.as_deref().unwrap_or_default();
            match (&part.tool_call_id, part.kind.as_str(), &mut tail) {
                (Some(id), _, tail) => {
                    calls.insert(id.clone(), ShownCall::of(part));
                    *tail = Default::default();
                }
                (_, TEXT, [all, _]) | (_, REASONING, [_, all]) => all.push_str(text),
                _ => {}
            }
        }
        Self { calls, tail: Some(tail), ..Self::default() }
    }

    /// `prompt` is the open prompt, if this client is to answer it.
    pub(super) fn update(&mut self, reply: &Reply, prompt: Option<&OpenPrompt>, has_ended: bool) {
        self.skip_what_the_client_has(reply);
        let last_call = reply.pieces.iter().rposition(|piece| matches!(piece, Piece::Call { .. }));
        let is_alone = reply.unfinished().count() == 1;
        for (place, piece) in reply.pieces.iter().enumerate() {
            match piece {
                Piece::Prose(prose) => {
                    self.write_prose(place, prose);
                    // Text stays open past reasoning, since a retry may yet take it back.
                    let is_last = place + 1 == reply.pieces.len();
                    if Some(place) < last_call || prose.kind == REASONING && !is_last {
                        self.close(place, prose.kind, false);
                    }
                }
                Piece::Call { id, call } if has_ended || call.status != CallStatus::NotStarted => {
                    self.end_call(id, call);
                }
                Piece::Call { id, call } => match prompt.filter(|prompt| prompt.call == *id) {
                    Some(prompt) => self.ask(call, prompt),
                    // One of several could keep the client from posting its answer about another.
                    None if is_alone && call.name != ASK_USER => self.show(id, call),
                    None => {}
                },
            }
        }
    }

    pub(super) fn close_prose(&mut self, reply: &Reply) {
        for (place, piece) in reply.pieces.iter().enumerate() {
            if let Piece::Prose(prose) = piece {
                self.close(place, prose.kind, false);
            }
        }
    }

    /// A client posts again and again for a call that it has answered and that has no result.
    pub(super) fn end_strays(&mut self) {
        for (id, _) in
            self.calls.drain().filter(|(_, shown)| !matches!(shown, ShownCall::Done { .. }))
        {
            self.chunks.push(error(&id, "The call is no longer open."));
        }
    }

    fn skip_what_the_client_has(&mut self, reply: &Reply) {
        let Some([text, reasoning]) = self.tail.take() else { return };
        let (mut text, mut reasoning) = (text.as_str(), reasoning.as_str());
        let last_known = reply.pieces.iter().rposition(
            |piece| matches!(piece, Piece::Call { id, .. } if self.calls.contains_key(id)),
        );
        for (place, piece) in reply.pieces.iter().enumerate() {
            let Piece::Prose(prose) = piece else { continue };
            let tail = if prose.kind == TEXT { &mut text } else { &mut reasoning };
            let bytes = if Some(place) < last_known {
                prose.text.len()
            } else if let Some(rest) = tail.strip_prefix(prose.text.as_str()) {
                *tail = rest;
                prose.text.len()
            } else {
                Some(std::mem::take(tail))
                    .filter(|had| prose.text.starts_with(had))
                    .map_or(0, str::len)
            };
            let retractions = prose.retractions;
            self.prose.insert(place, ShownProse { bytes, retractions, open: None });
        }
    }

    fn write_prose(&mut self, place: usize, prose: &Prose) {
        let Prose { kind, text, retractions } = prose;
        if self.prose.entry(place).or_default().retractions != *retractions {
            self.close(place, kind, true);
            self.prose
                .insert(place, ShownProse { retractions: *retractions, ..Default::default() });
        }
        let shown = self.prose.entry(place).or_default();
        let Some(delta) = text.get(shown.bytes..).filter(|delta| !delta.is_empty()) else { return };
        let id = shown.open.get_or_insert_with(|| {
            let id = format!("{place}-{retractions}");
            self.chunks.push(json!({"type": format!("{kind}-start"), "id": id}));
            id
        });
        self.chunks.push(json!({"type": format!("{kind}-delta"), "id": id, "delta": delta}));
        shown.bytes = text.len();
    }

    /// Text can't be taken off a client's message, so a part that no longer counts is marked.
    fn close(&mut self, place: usize, kind: &str, is_discarded: bool) {
        let Some(id) = self.prose.get_mut(&place).and_then(|shown| shown.open.take()) else {
            return;
        };
        let mut chunk = json!({"type": format!("{kind}-end"), "id": id});
        if is_discarded {
            chunk["providerMetadata"] = json!({"letta": {"discarded": true}});
        }
        self.chunks.push(chunk);
    }

    fn show(&mut self, id: &str, call: &ToolCall) {
        if !self.calls.contains_key(id) {
            self.add_call(id, &call.name, &call.arguments, ShownCall::Running);
        }
    }

    /// Each call is a step of its own. Only a question is not `providerExecuted`, as the page
    /// gives its output.
    fn add_call(&mut self, id: &str, name: &str, input: &Value, shown: ShownCall) {
        self.chunks.push(json!({"type": "start-step"}));
        let mut chunk = json!({ "type": "tool-input-available",
            "toolCallId": id,
            "toolName": name,
            "input": input,
            "providerExecuted": shown != ShownCall::Question,
        });
        if self.rewound.contains(id) {
            chunk["providerMetadata"] = rewound_mark();
        }
        self.chunks.push(chunk);
        self.calls.insert(id.to_owned(), shown);
    }

    fn ask(&mut self, call: &ToolCall, prompt: &OpenPrompt) {
        let (id, is_question) = (&prompt.call, prompt.is_question());
        if !self.calls.contains_key(id) {
            let shown = if is_question { ShownCall::Question } else { ShownCall::Running };
            self.add_call(id, &call.name, &prompt.input(), shown);
        }
        let requested = ShownCall::Requested(prompt.request.id.clone());
        if !is_question && self.calls.get(id) != Some(&requested) {
            let mut chunk = json!({
                "type": "tool-approval-request",
                "toolCallId": id,
                "approvalId": prompt.request.id,
            });
            if let Some(descriptor) = prompt.descriptor() {
                chunk["approvalDescriptor"] = descriptor;
            }
            self.chunks.push(chunk);
            self.calls.insert(id.clone(), requested);
        }
    }

    fn end_call(&mut self, id: &str, call: &ToolCall) {
        let end = CallEnd::of(call);
        // An unknown effect can turn out to have happened.
        let done = ShownCall::Done { has_output: matches!(end, CallEnd::Output(_)) };
        if self.calls.get(id) == Some(&done) {
            return;
        }
        self.show(id, call);
        let was = self.calls.insert(id.to_owned(), done);
        let has_denied = was == Some(ShownCall::Responded { approved: false });
        self.chunks.push(match end {
            // The SDK takes a denied part for invalid unless it has the client's own denial.
            _ if has_denied && (call.output.is_none() || !call.status.started()) => {
                json!({"type": "tool-output-denied", "toolCallId": id})
            }
            CallEnd::Denied => error(id, "The call was denied."),
            CallEnd::Error(text) => error(id, &text),
            CallEnd::Output(output) => json!({
                "type": "tool-output-available",
                "toolCallId": id,
                "output": output,
                "providerExecuted": true,
            }),
        });
    }
}

impl ShownCall {
    fn of(part: &ClientPart) -> Self {
        match (part.state.as_deref(), &part.approval) {
            (Some("approval-requested"), Some(approval)) => Self::Requested(approval.id.clone()),
            (Some("approval-responded"), Some(approval)) => {
                Self::Responded { approved: approval.approved == Some(true) }
            }
            _ if part.provider_executed != Some(true) => Self::Question,
            (Some("input-available"), _) => Self::Running,
            (state, _) => Self::Done { has_output: state == Some("output-available") },
        }
    }
}

fn error(id: &str, text: &str) -> Value {
    json!({
        "type": "tool-output-error",
        "toolCallId": id,
        "errorText": text,
        "providerExecuted": true,
    })
}
