//! What the server sends, reduced to what a turn needs. Unknown frames and fields are skipped.

use std::{borrow::Cow, collections::BTreeMap};

use serde::Deserialize;
use serde_json::{Value, value::RawValue};

use super::mark::Report;
use crate::types::{event::Usage, nesting::parse_pruned};

/// Begins the result that Letta gives a call, unrun, once it has dropped the turn's tools.
pub(crate) const TOOLS_FORGOTTEN: &str = "Tool execution context not found: ";

/// A frame about one conversation.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Frame {
    /// Letta took the input with this client id, and either began it or queued it.
    Accepted {
        client_id: String,
        started: bool,
    },
    /// Letta didn't take it.
    Rejected {
        client_id: String,
        error: String,
    },
    Status {
        idle: bool,
        runs: Runs,
    },
    Queue {
        items: Vec<QueueItem>,
    },
    Delta {
        run: Option<String>,
        seq: Option<u64>,
        delta: Delta,
    },
    /// May this call run?
    Approval(CallRequest),
    /// Run this call.
    Call(CallRequest),
    /// An abort found nothing to stop, perhaps because it came too early.
    AbortMissed,
    Finished {
        run: Option<String>,
        stop_reason: StopReason,
        error: Option<String>,
    },
}

/// The run that ended a turn. Its frames may still be coming when the next turn begins.
#[derive(Clone, Debug)]
pub(crate) struct LastRun {
    pub id: String,
    pub was_cancelled: bool,
}

/// Why Letta ended a turn.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum StopReason {
    Completed,
    Cancelled,
    /// The turn goes on once its calls are decided.
    AwaitsApproval,
    OutputLimit,
    /// Any other end, by Letta's name for it. It `may_pass` if the provider's request failed.
    Failed {
        name: String,
        may_pass: bool,
    },
}

impl From<&str> for StopReason {
    fn from(name: &str) -> Self {
        match name {
            "end_turn" => Self::Completed,
            "cancelled" => Self::Cancelled,
            "requires_approval" => Self::AwaitsApproval,
            "max_tokens_exceeded" => Self::OutputLimit,
            _ => Self::Failed { name: name.to_owned(), may_pass: name == "llm_api_error" },
        }
    }
}

/// Each recent run of an input that could queue, with the client ids that it serves. It stays JSON
/// until it is needed, since Letta repeats the last 32 such runs in every status.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Runs(String);

impl Runs {
    /// Each run that serves any input, and whether the input with this client id is among them.
    pub(crate) fn serving(&self, client_id: &str) -> impl Iterator<Item = (&str, bool)> {
        let runs: BTreeMap<&str, &RawValue> = serde_json::from_str(&self.0).unwrap_or_default();
        let quoted = format!("\"{client_id}\"");
        let in_use = runs.into_iter().filter(|(_, ids)| ids.get().contains('"'));
        in_use.map(move |(run, ids)| (run, ids.get().contains(&quoted)))
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
pub(crate) struct QueueItem {
    pub id: String,
    #[serde(default)]
    pub client_message_id: String,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct CallRequest {
    pub request_id: String,
    pub call_id: String,
    pub name: String,
    pub arguments: Value,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Delta {
    /// A queued input began.
    Echo {
        client_id: String,
    },
    Text(String),
    Reasoning(String),
    /// A call, or a piece of its arguments.
    CallFragment {
        call_id: String,
        name: String,
        arguments: String,
    },
    /// Letta is about to run a call.
    CallStarted {
        call_id: String,
    },
    CallReturned {
        call_id: String,
        ok: bool,
        output: String,
    },
    Usage(Usage),
    /// Letta summarised older history. The gateway, if there is one, has put the tokens in the summary.
    Summary(String),
    /// The context was full, so Letta begins the step again.
    Overflow,
    /// Letta has dropped some of the conversation's frames, because too many were waiting.
    Gap,
    /// The gateway's account of the error or the retry that comes next.
    Report(Box<Report>),
    /// The model's step ended. That is not the end of the turn.
    StepEnded(StopReason),
    Retry {
        id: String,
        attempt: u32,
        reason: String,
    },
    Error {
        message: String,
        retryable: bool,
        client_ids: Vec<String>,
    },
}

/// The outside of any frame: enough to route it, with the rest left unparsed.
#[derive(Debug, Deserialize)]
pub(crate) struct Envelope<'a> {
    #[serde(rename = "type", borrow)]
    kind: Cow<'a, str>,
    pub request_id: Option<String>,
    #[serde(borrow)]
    runtime: Option<Scope<'a>>,
    #[serde(borrow)]
    delta: Option<&'a RawValue>,
    subagent_id: Option<serde::de::IgnoredAny>,
}

#[derive(Debug, Deserialize)]
struct Scope<'a> {
    #[serde(borrow)]
    conversation_id: Cow<'a, str>,
}

impl<'a> Envelope<'a> {
    /// Whether a frame can be dropped unread. Statuses are most of a short turn's bytes.
    pub(crate) fn is_noise(text: &str, wants_loop_status: bool) -> bool {
        text.starts_with(r#"{"type":"update_device_status""#)
            || !wants_loop_status && text.starts_with(r#"{"type":"update_loop_status""#)
    }

    pub(crate) fn parse(text: &'a str) -> Option<Self> {
        serde_json::from_str(text).ok()
    }

    pub(crate) fn conversation(&self) -> Option<&str> {
        self.runtime.as_ref().map(|scope| &*scope.conversation_id)
    }

    pub(crate) fn is_tool_call(&self) -> bool {
        self.kind == "external_tool_call_request"
    }

    /// Decodes the rest of `text`, which this envelope was parsed from.
    pub(crate) fn to_frame(&self, text: &str) -> Option<Frame> {
        #[derive(Deserialize)]
        struct StatusUpdate<'a> {
            #[serde(borrow)]
            loop_status: LoopStatus<'a>,
        }
        #[derive(Deserialize)]
        struct LoopStatus<'a> {
            status: String,
            #[serde(borrow)]
            client_message_ids_by_run_id: Option<&'a RawValue>,
        }
        #[derive(Deserialize)]
        struct QueueUpdate {
            queue: Vec<QueueItem>,
        }

        // A request about a call has to be answered, however deep its arguments are.
        let body = || parse_pruned(text);
        Some(match &*self.kind {
            // A subagent's stream is background work, and no part of any turn.
            "stream_delta" if self.subagent_id.is_none() => decode_delta(self.delta?.get())?,
            "update_loop_status" => {
                let status = serde_json::from_str::<StatusUpdate>(text).ok()?.loop_status;
                let idle = status.status == "WAITING_ON_INPUT";
                let runs = status.client_message_ids_by_run_id.map_or("{}", RawValue::get);
                Frame::Status { idle, runs: Runs(runs.to_owned()) }
            }
            "update_queue" => {
                Frame::Queue { items: serde_json::from_str::<QueueUpdate>(text).ok()?.queue }
            }
            "input_accepted" => {
                let (body, client_id) = (body()?, self.request_id.clone()?);
                if body["accepted"] == false {
                    let error = string(&body["error"]).unwrap_or_default();
                    Frame::Rejected { client_id, error }
                } else {
                    Frame::Accepted { client_id, started: body["disposition"] == "started" }
                }
            }
            "control_request" => {
                Frame::Approval(call_request(self.request_id.clone()?, &body()?["request"])?)
            }
            "external_tool_call_request" => {
                Frame::Call(call_request(self.request_id.clone()?, &body()?)?)
            }
            "abort_message_response" if body()?["aborted"] != true => Frame::AbortMissed,
            "turn_finished" => {
                let body = body()?;
                Frame::Finished {
                    run: string(&body["run_id"]),
                    stop_reason: body["stop_reason"].as_str().unwrap_or_default().into(),
                    error: string(&body["error"]).map(|error| plain_error(&error)),
                }
            }
            _ => return None,
        })
    }
}

pub(crate) fn call_request(request_id: String, body: &Value) -> Option<CallRequest> {
    Some(CallRequest {
        request_id,
        call_id: string(&body["tool_call_id"])?,
        name: string(&body["tool_name"])?,
        arguments: body["input"].clone(),
    })
}

/// Decodes one streamed message. Text has a path of its own, since it is nearly all of a stream.
pub(crate) fn decode_delta(text: &str) -> Option<Frame> {
    #[derive(Deserialize)]
    struct Head<'a> {
        #[serde(borrow)]
        message_type: Cow<'a, str>,
        run_id: Option<String>,
        seq_id: Option<u64>,
        #[serde(borrow)]
        content: Option<&'a RawValue>,
    }
    #[derive(Deserialize)]
    struct TextPart {
        #[serde(default)]
        text: String,
    }

    let head: Head<'_> = serde_json::from_str(text).ok()?;
    let delta = if head.message_type == "assistant_message" {
        let content = head.content?.get();
        Delta::Text(if content.starts_with('"') {
            serde_json::from_str(content).ok()?
        } else {
            let parts: Vec<TextPart> = serde_json::from_str(content).ok()?;
            parts.into_iter().map(|part| part.text).collect()
        })
    } else {
        decode_other(&head.message_type, &parse_pruned(text)?)?
    };
    Some(Frame::Delta { run: head.run_id, seq: head.seq_id, delta })
}

fn decode_other(message_type: &str, body: &Value) -> Option<Delta> {
    let count = |field: &str| body[field].as_u64().unwrap_or(0);
    let retry = |details: &Value| Delta::Retry {
        id: string(&body["id"]).unwrap_or_default(),
        attempt: details["attempt"].as_u64().and_then(|n| n.try_into().ok()).unwrap_or(1),
        reason: string(&details["message"]).unwrap_or_default(),
    };
    Some(match message_type {
        "user_message" => Delta::Echo { client_id: string(&body["otid"])? },
        "reasoning_message" => Delta::Reasoning(string(&body["reasoning"])?),
        "approval_request_message" => {
            let call = &body["tool_call"];
            Delta::CallFragment {
                call_id: string(&call["tool_call_id"]).unwrap_or_default(),
                name: string(&call["name"]).unwrap_or_default(),
                arguments: string(&call["arguments"]).unwrap_or_default(),
            }
        }
        "client_tool_start" => Delta::CallStarted { call_id: string(&body["tool_call_id"])? },
        // A running shell command also streams its output so far, under ids of this form.
        "tool_return_message" if !is_partial_output(body) => Delta::CallReturned {
            call_id: string(&body["tool_call_id"])?,
            ok: body["status"] == "success",
            output: string(&body["tool_return"]).unwrap_or_else(|| body["tool_return"].to_string()),
        },
        "usage_statistics" => Delta::Usage(Usage {
            steps: 1,
            input_tokens: count("prompt_tokens"),
            cached_input_tokens: count("cached_input_tokens"),
            cache_write_tokens: count("cache_write_tokens"),
            output_tokens: count("completion_tokens"),
            reasoning_tokens: count("reasoning_tokens"),
        }),
        "stop_reason" => Delta::StepEnded(body["stop_reason"].as_str().unwrap_or_default().into()),
        "retry" => retry(body),
        "event_message" if body["event_type"] == "retry" => retry(&body["event_data"]),
        "event_message" if body["event_data"]["trigger"] == "context_window_overflow" => {
            Delta::Overflow
        }
        "summary_message" => Delta::Summary(string(&body["summary"])?),
        // Nothing but its words sets this one apart.
        "loop_error" if body["message"].as_str()?.contains("Sync to recover") => Delta::Gap,
        "error_message" | "loop_error" => Delta::Error {
            message: plain_error(body["message"].as_str()?),
            retryable: body["retryable"] == true,
            client_ids: Vec::deserialize(&body["client_message_ids"]).unwrap_or_default(),
        },
        _ => return None,
    })
}

fn is_partial_output(body: &Value) -> bool {
    body["id"].as_str().is_some_and(|id| id.starts_with("synthetic-tool-return-stream-"))
}

fn string(value: &Value) -> Option<String> {
    value.as_str().map(str::to_owned)
}

/// Letta's errors can be JSON inside a string, with the message some levels down.
pub(crate) fn plain_error(error: &str) -> String {
    let Ok(json) = serde_json::from_str::<Value>(error) else { return error.to_owned() };
    let mut inner = &json;
    while inner["error"].is_object() {
        inner = &inner["error"];
    }
    string(&inner["message"]).unwrap_or_else(|| error.to_owned())
}
