//! A turn's reply as its events add up, and what of it a client may see.

use std::collections::HashSet;

use futures::{FutureExt, StreamExt};
use serde_json::{Value, json};

use super::ids;
use crate::{
    letta::protocol::note::ASK_USER,
    turn::Turn,
    types::{
        event::{Event, Usage},
        interaction::{InteractionKind, InteractionRequest},
        message::{CallStatus, Message, Part, Status, ToolCall},
    },
};

#[derive(Default)]
pub(super) struct Reply {
    /// A piece keeps its place for good. One that is taken back is left empty.
    pub pieces: Vec<Piece>,
    pub prompt: Option<OpenPrompt>,
    pub usage: Usage,
    /// The ids of the calls that ran in turns which this one replaced.
    pub rewound: HashSet<String>,
    /// The calls that have had a prompt.
    asked: HashSet<String>,
}

pub(super) enum Piece {
    Prose(Prose),
    Call { id: String, call: ToolCall },
}

pub(super) struct Prose {
    /// The SDK's name for it: `text` or `reasoning`.
    pub kind: &'static str,
    pub text: String,
    /// How often some of it was taken back.
    pub retractions: u32,
}

pub(super) struct OpenPrompt {
    pub request: InteractionRequest,
    /// The id of its call.
    pub call: String,
}

/// How a call ended, in the SDK's terms. It has what the model was told, and never the full error.
pub(super) enum CallEnd {
    Output(Value),
    Error(String),
    Denied,
}

pub(super) const TEXT: &str = "text";
pub(super) const REASONING: &str = "reasoning";

impl Reply {
    pub(super) fn so_far(mut turn: Turn) -> Self {
        let mut reply = Self::default();
        reply.catch_up(&mut turn);
        reply
    }

    pub(super) fn recorded(message: &Message) -> Self {
        let piece = |part: &Part| match part {
            Part::Text { text } => {
                Some(Piece::Prose(Prose { kind: TEXT, text: text.clone(), retractions: 0 }))
            }
            Part::ToolCall { call } => {
                Some(Piece::Call { id: ids::call(call), call: call.clone() })
            }
            Part::Image { .. } => None,
        };
        Self { pieces: message.parts.iter().filter_map(piece).collect(), ..Self::default() }
    }

    /// Begins the reply with calls that ran in the turns which it replaced.
    pub(super) fn put_first(&mut self, calls: Vec<ToolCall>) {
        self.rewound.extend(calls.iter().map(ids::call));
        self.pieces
            .splice(..0, calls.into_iter().map(|call| Piece::Call { id: ids::call(&call), call }));
    }

    /// Takes the events that have happened, and says whether the turn has ended.
    pub(super) fn catch_up(&mut self, turn: &mut Turn) -> bool {
        while let Some(next) = turn.next().now_or_never() {
            match next {
                Some(event) => self.apply(event),
                None => return true,
            }
        }
        false
    }

    pub(super) fn apply(&mut self, event: Event) {
        match event {
            Event::Text { text } => self.write(TEXT, &text),
            Event::Reasoning { text } => self.write(REASONING, &text),
            Event::ToolCall { call } | Event::ToolResult { call } => self.set_call(*call),
            Event::PromptOpened { request } => self.open(*request),
            Event::PromptClosed { id } => {
                self.prompt = None;
                // The call of a hidden tool has no events, so it ends with its prompt.
                for piece in &mut self.pieces {
                    if let Piece::Call { call, .. } = piece
                        && call.key() == id
                    {
                        call.status = CallStatus::Succeeded;
                    }
                }
            }
            Event::Retry { discarded, .. } => self.take_back(&discarded),
            Event::Usage { usage, .. } => self.usage += usage,
            Event::Progress { .. }
            | Event::Waiting { .. }
            | Event::Compacted { .. }
            | Event::Other => {}
        }
    }

    pub(super) fn set_call(&mut self, call: ToolCall) {
        let id = ids::call(&call);
        let is_it = |piece: &&mut Piece| matches!(piece, Piece::Call { id: it, .. } if *it == id);
        match self.pieces.iter_mut().rfind(is_it) {
            Some(known) => *known = Piece::Call { id, call },
            None => self.pieces.push(Piece::Call { id, call }),
        }
    }

    pub(super) fn unfinished(&self) -> impl Iterator<Item = (&String, &ToolCall)> {
        self.pieces.iter().filter_map(|piece| match piece {
            Piece::Call { id, call } if call.status == CallStatus::NotStarted => Some((id, call)),
            _ => None,
        })
    }

    fn write(&mut self, kind: &'static str, more: &str) {
        match self.pieces.last_mut() {
            Some(Piece::Prose(last)) if last.kind == kind && !last.text.is_empty() => {
                last.text.push_str(more);
            }
            _ if more.trim_start().is_empty() => {}
            _ => {
                let text = more.trim_start().to_owned();
                self.pieces.push(Piece::Prose(Prose { kind, text, retractions: 0 }));
            }
        }
    }

    /// Reasoning can have split the discarded text into several pieces.
    fn take_back(&mut self, mut discarded: &str) {
        for piece in self.pieces.iter_mut().rev() {
            let Piece::Prose(prose) = piece else { continue };
            if prose.kind != TEXT || prose.text.is_empty() {
                continue;
            }
            if discarded.trim().is_empty() {
                return;
            }
            let text = prose.text.trim_end();
            let (kept, rest) = match discarded.trim_end().strip_suffix(text) {
                Some(rest) => (0, rest),
                None => match text.strip_suffix(discarded.trim_end()) {
                    Some(kept) => (kept.len(), ""),
                    None => return,
                },
            };
            prose.text.truncate(kept);
            prose.retractions += 1;
            discarded = rest;
        }
    }

    /// A request doesn't name its call. Calls are asked about in order, so it is the first that
    /// fits and hasn't been asked about, unless the turn has resumed and asks again.
    fn open(&mut self, request: InteractionRequest) {
        let (name, arguments) = match &request.kind {
            InteractionKind::Approval { tool, arguments, .. } => (tool.as_str(), Some(arguments)),
            InteractionKind::Question { .. } => (ASK_USER, None),
        };
        let fitting = self.unfinished().filter(|(_, call)| call.name == name);
        let best = fitting.min_by_key(|(id, call)| {
            (arguments.is_some_and(|asked| *asked != call.arguments), self.asked.contains(*id))
        });
        let call = best.map(|(id, _)| id.clone()).unwrap_or_else(|| {
            let arguments = arguments.cloned().unwrap_or_default();
            let call = ToolCall::new(request.id.clone(), name.to_owned(), arguments);
            let id = ids::call(&call);
            self.set_call(call);
            id
        });
        self.asked.insert(call.clone());
        self.prompt = Some(OpenPrompt { request, call });
    }
}

impl OpenPrompt {
    pub(super) fn is_question(&self) -> bool {
        matches!(self.request.kind, InteractionKind::Question { .. })
    }

    /// Exactly what is asked, with a question's defaults filled in.
    pub(super) fn input(&self) -> Value {
        match &self.request.kind {
            InteractionKind::Approval { arguments, .. } => arguments.clone(),
            InteractionKind::Question { options, free_text, multi_select } => json!({
                "question": self.request.text,
                "options": options,
                "free_text": free_text,
                "multi_select": multi_select,
            }),
        }
    }

    pub(super) fn descriptor(&self) -> Option<Value> {
        let InteractionKind::Approval { summary, warning, .. } = &self.request.kind else {
            return None;
        };
        let fields = [("summary", summary), ("warning", warning)].into_iter();
        let fields: serde_json::Map<_, _> = fields
            .filter_map(|(name, text)| Some((name.to_owned(), text.clone()?.into())))
            .collect();
        (!fields.is_empty()).then(|| fields.into())
    }
}

pub(super) fn rewound_mark() -> Value {
    json!({"letta": {"rewound": true}})
}

impl CallEnd {
    /// For a call that has a result, or whose turn has ended.
    pub(super) fn of(call: &ToolCall) -> Self {
        let output = call.output.as_deref().unwrap_or_default();
        match call.status {
            CallStatus::Succeeded => Self::Output(match serde_json::from_str(output) {
                Ok(data @ (Value::Object(_) | Value::Array(_))) => data,
                _ => output.into(),
            }),
            CallStatus::Pending => Self::Output(json!({"status": "pending"})),
            CallStatus::Denied => Self::Denied,
            CallStatus::Failed | CallStatus::Refused | CallStatus::Unknown => {
                Self::Error(output.to_owned())
            }
            CallStatus::NotStarted => Self::Error("The call did not run.".to_owned()),
        }
    }
}

/// A reply's metadata. Its `status` is a [`Status`], or says why the turn has none yet.
pub(super) fn metadata(status: Result<Status, &str>, usage: Usage) -> Value {
    let total = usage.total_tokens();
    json!({
        "status": status.map_or_else(Value::from, |status| json!(status)),
        "usage": {
            "inputTokens": total.saturating_sub(usage.output_tokens),
            "cachedInputTokens": usage.cached_input_tokens,
            "outputTokens": usage.output_tokens,
            "reasoningTokens": usage.reasoning_tokens,
            "totalTokens": total,
        },
    })
}
