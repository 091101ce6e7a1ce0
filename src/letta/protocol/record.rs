//! Letta's history records, read tolerantly: backends differ, and unknown kinds are kept.

use std::{fmt, time::SystemTime};

use serde::Deserialize;
use serde_json::Value;

use super::{account, mark, note};

/// How the id of a placeholder begins, which stands for what Letta won't send.
pub(crate) const TOO_LARGE: &str = "too-large-before:";

/// One entry of Letta's history. To show some, pass them to [`project`](crate::history::project).
#[derive(Clone)]
pub struct Record {
    id: String,
    time: Option<SystemTime>,
    pub(crate) body: Body,
}

/// What a [`Record`] holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum RecordKind {
    /// A message to the model, from a person or from Letta itself.
    User,
    /// Text from the model.
    Assistant,
    /// The model's reasoning.
    Reasoning,
    /// The model's request to call a tool.
    ToolCall,
    /// What a call returned.
    ToolResult,
    /// What compaction left of older records.
    Summary,
    /// Anything else.
    Other,
}

#[derive(Clone)]
pub(crate) enum Body {
    User(UserBody),
    Assistant(String),
    Reasoning(String),
    Calls(Vec<Call>),
    Results(Vec<CallResult>),
    Summary(String),
    Other,
}

#[derive(Clone)]
pub(crate) struct UserBody {
    pub otid: Option<String>,
    pub content: Vec<Content>,
}

impl UserBody {
    /// The id of the turn that sent it, if the crate did.
    pub(crate) fn turn_id(&self) -> Option<&str> {
        Some(self.otid.as_ref()?.strip_prefix(note::CLIENT_ID_PREFIX)?.rsplit_once('-')?.0)
    }

    /// Its texts, if the crate sent it and so its notes can be believed.
    pub(crate) fn own_texts(&self) -> Vec<&str> {
        if self.sent_by_crate() { texts(&self.content) } else { Vec::new() }
    }

    /// Whether it makes a turn go on that was cut off, and so begins none.
    pub(crate) fn is_resumption(&self) -> bool {
        self.own_texts().into_iter().any(account::is_resumption)
    }

    pub(crate) fn sent_by_crate(&self) -> bool {
        self.otid.as_ref().is_some_and(|otid| otid.starts_with(note::CLIENT_ID_PREFIX))
    }
}

#[derive(Clone, PartialEq)]
pub(crate) enum Content {
    Text(String),
    Image(StoredImage),
}

impl Content {
    pub(crate) fn is_image(&self) -> bool {
        matches!(self, Self::Image(_))
    }
}

#[derive(Clone, PartialEq)]
pub(crate) struct StoredImage {
    pub media_type: String,
    pub base64: String,
}

#[derive(Clone)]
pub(crate) struct Call {
    pub id: String,
    pub name: String,
    pub arguments: Value,
}

#[derive(Clone)]
pub(crate) struct CallResult {
    pub call_id: String,
    pub is_error: bool,
    pub output: String,
    pub images: Vec<Content>,
}

impl Record {
    /// Letta's id for it. A fork gives its records new ids.
    pub fn id(&self) -> &str {
        &self.id
    }

    /// When Letta stored it. A summary is dated by its compaction, though it comes first.
    pub fn time(&self) -> Option<SystemTime> {
        self.time
    }

    /// What it holds.
    pub fn kind(&self) -> RecordKind {
        match self.body {
            Body::User(_) => RecordKind::User,
            Body::Assistant(_) => RecordKind::Assistant,
            Body::Reasoning(_) => RecordKind::Reasoning,
            Body::Calls(_) => RecordKind::ToolCall,
            Body::Results(_) => RecordKind::ToolResult,
            Body::Summary(_) => RecordKind::Summary,
            Body::Other => RecordKind::Other,
        }
    }

    /// Its text as stored, with hidden notes and not sanitised. A tool call has none.
    pub fn text(&self) -> String {
        match &self.body {
            Body::User(user) => texts(&user.content).join("\n"),
            Body::Assistant(text) | Body::Reasoning(text) | Body::Summary(text) => text.clone(),
            Body::Results(results) => {
                results.iter().map(|result| result.output.as_str()).collect::<Vec<_>>().join("\n")
            }
            Body::Calls(_) | Body::Other => String::new(),
        }
    }

    /// Whether it stands for what Letta won't send.
    pub(crate) fn is_placeholder(&self) -> bool {
        self.id.starts_with(TOO_LARGE)
    }

    /// Whether it is the placeholder of an input, whose turn is therefore unknown.
    pub(crate) fn is_unknown_input(&self) -> bool {
        self.is_placeholder() && self.kind() == RecordKind::User
    }

    pub(crate) fn has_image(&self) -> bool {
        match &self.body {
            Body::User(user) => user.content.iter().any(Content::is_image),
            Body::Results(results) => results.iter().any(|result| !result.images.is_empty()),
            _ => false,
        }
    }

    /// `None` if the row has no id.
    pub(crate) fn from_wire(mut row: Value) -> Option<Self> {
        let id = take_text(&mut row, "id").filter(|id| !id.is_empty())?;
        let time = take_text(&mut row, "date").and_then(|date| crate::types::time::parse(&date));
        let body = match take_text(&mut row, "message_type").unwrap_or_default().as_str() {
            "user_message" => Body::User(UserBody {
                otid: take_text(&mut row, "otid"),
                content: content(take(&mut row, "content")),
            }),
            "assistant_message" => {
                let text = texts(&content(take(&mut row, "content"))).concat();
                Body::Assistant(mark::answer_in(&text).to_owned())
            }
            "reasoning_message" => {
                Body::Reasoning(take_text(&mut row, "reasoning").unwrap_or_default())
            }
            "summary_message" => {
                let summary = take_text(&mut row, "summary").unwrap_or_default();
                Body::Summary(mark::without_usage_marks(&summary).trim_end().to_owned())
            }
            "approval_request_message" | "tool_call_message" => {
                let calls = many_or(take(&mut row, "tool_calls"), take(&mut row, "tool_call"));
                Body::Calls(calls.filter_map(call).collect())
            }
            "tool_return_message" => {
                let results = many_or(take(&mut row, "tool_returns"), row);
                Body::Results(results.filter_map(call_result).collect())
            }
            _ => Body::Other,
        };
        Some(Self { id, time, body })
    }
}

impl fmt::Debug for Record {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Record")
            .field("id", &self.id)
            .field("kind", &self.kind())
            .finish_non_exhaustive()
    }
}

fn take(object: &mut Value, field: &str) -> Value {
    object.get_mut(field).map(Value::take).unwrap_or_default()
}

fn take_text(object: &mut Value, field: &str) -> Option<String> {
    match take(object, field) {
        Value::String(text) => Some(text),
        _ => None,
    }
}

fn many_or(many: Value, one: Value) -> impl Iterator<Item = Value> {
    match many {
        Value::Array(items) if !items.is_empty() => items.into_iter(),
        _ => vec![one].into_iter(),
    }
}

pub(crate) fn content(value: Value) -> Vec<Content> {
    let part = |mut part: Value| match take_text(&mut part, "type")?.as_str() {
        "text" => take_text(&mut part, "text").map(Content::Text),
        "image" => {
            let mut source = take(&mut part, "source");
            Some(Content::Image(StoredImage {
                media_type: take_text(&mut source, "media_type").unwrap_or_default(),
                base64: take_text(&mut source, "data").unwrap_or_default(),
            }))
        }
        _ => None,
    };
    match value {
        Value::String(text) => vec![Content::Text(text)],
        Value::Array(parts) => parts.into_iter().filter_map(part).collect(),
        _ => Vec::new(),
    }
}

fn texts(content: &[Content]) -> Vec<&str> {
    let texts = content.iter().filter_map(|part| match part {
        Content::Text(text) => Some(text.as_str()),
        Content::Image(_) => None,
    });
    texts.collect()
}

fn call(mut call: Value) -> Option<Call> {
    let arguments = match take(&mut call, "arguments") {
        Value::String(text) => serde_json::from_str(&text).unwrap_or(Value::String(text)),
        parsed => parsed,
    };
    let id = take_text(&mut call, "tool_call_id")?;
    let name = take_text(&mut call, "name")?;
    Some(match mark::BrokenCall::read(&name, &arguments) {
        Some(broken) => Call { id, name: broken.tool, arguments: broken.sent.into() },
        None => Call { id, name, arguments },
    })
}

fn call_result(mut result: Value) -> Option<CallResult> {
    let (images, said): (Vec<_>, Vec<_>) =
        content(take(&mut result, "tool_return")).into_iter().partition(Content::is_image);
    Some(CallResult {
        call_id: take_text(&mut result, "tool_call_id")?,
        is_error: take(&mut result, "status") == "error",
        output: texts(&said).join("\n"),
        images,
    })
}

/// A page of a conversation's records as Letta sends it, newest first.
#[derive(Deserialize)]
pub(crate) struct RecordPage {
    pub messages: Vec<Value>,
    pub next_before: Option<String>,
    pub has_more: bool,
}

impl RecordPage {
    pub(crate) fn parse(response: &str) -> serde_json::Result<Self> {
        serde_json::from_str(response)
            .or_else(|_| serde_json::from_str(&super::mend_surrogates(response)))
    }
}
