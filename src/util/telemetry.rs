//! The crate's metrics, and how a span says that it failed. The manual's page on operating lists them.
//!
//! A label is a word of the crate's, or the name of a definition, a tool or a model. It is never a key,
//! and never anything that was said.

use std::{cell::Cell, time::Duration};

use metrics::{IntoF64, Label, counter, gauge, histogram};
use serde::Serialize;
use tokio::time::Instant;
use tracing::Span;

use crate::types::{event::Usage, message::CallStatus, outcome::Outcome, work::TurnCause};

const ERROR_TYPE: &str = "error.type";
const AGENT: &str = "gen_ai.agent.name";
const QUEUE_DEPTH: &str = "letta_agent.queue.depth";

/// For a span that has the fields `error.type` and `otel.status_code`.
pub(crate) fn record_error(span: &Span, code: &'static str) {
    span.record(ERROR_TYPE, code).record("otel.status_code", "ERROR");
}

/// An enum's variant, as it is serialised.
fn word(variant: impl Serialize) -> String {
    serde_json::json!(variant).as_str().unwrap_or_default().to_owned()
}

pub(crate) fn turn_ended(agent: &str, cause: TurnCause, outcome: &Outcome, took: Duration) {
    let mut labels = vec![Label::new(AGENT, agent.to_owned())];
    labels.extend(outcome.error.as_ref().map(|error| Label::new(ERROR_TYPE, error.kind().code())));
    histogram!("gen_ai.invoke_agent.duration", labels.clone()).record(took);
    let status = if outcome.will_resume { "suspended".to_owned() } else { word(outcome.status) };
    labels.extend([Label::new("cause", word(cause)), Label::new("status", status)]);
    counter!("letta_agent.turns", labels).increment(1);
}

pub(crate) fn call_ended(agent: &str, tool: &str, status: CallStatus, code: &str, took: Duration) {
    let mut labels =
        vec![Label::new(AGENT, agent.to_owned()), Label::new("gen_ai.tool.name", tool.to_owned())];
    if !matches!(status, CallStatus::Succeeded | CallStatus::Pending) {
        labels.push(Label::new(ERROR_TYPE, code.to_owned()));
    }
    if status.started() && !took.is_zero() {
        histogram!("gen_ai.execute_tool.duration", labels.clone()).record(took);
    }
    labels.push(Label::new("status", word(status)));
    counter!("letta_agent.tool_calls", labels).increment(1);
}

/// A model's provider, as the conventions name it, and the model's own name.
pub(crate) fn provider_and_name(model: &str) -> (&str, &str) {
    let (provider, name) = model.split_once('/').unwrap_or(("unknown", model));
    let provider = match provider {
        "amazon-bedrock" => "aws.bedrock",
        "azure" | "azure-openai-responses" => "azure.ai.openai",
        "google" => "gcp.gemini",
        "google-vertex" => "gcp.vertex_ai",
        "mistral" => "mistral_ai",
        "xai" => "x_ai",
        other => other,
    };
    (provider, name)
}

pub(crate) fn request_ended(
    model: &str,
    usage: Option<&Usage>,
    error: Option<&'static str>,
    took: Duration,
) {
    let (provider, name) = provider_and_name(model);
    let with = |more: Option<Label>| {
        let known = [
            Label::new("gen_ai.operation.name", "chat"),
            Label::new("gen_ai.provider.name", provider.to_owned()),
            Label::new("gen_ai.request.model", name.to_owned()),
        ];
        Vec::from_iter(known.into_iter().chain(more))
    };
    let error = error.map(|code| Label::new(ERROR_TYPE, code));
    histogram!("gen_ai.client.operation.duration", with(error)).record(took);
    let Some(usage) = usage else { return };
    for (kind, tokens) in [("input", usage.all_input_tokens()), ("output", usage.output_tokens)] {
        let labels = with(Some(Label::new("gen_ai.token.type", kind)));
        histogram!("gen_ai.client.token.usage", labels).record(tokens as f64);
    }
    for (kind, tokens) in [("read", usage.cached_input_tokens), ("write", usage.cache_write_tokens)]
    {
        counter!("letta_agent.cache.tokens", with(Some(Label::new("use", kind)))).increment(tokens);
    }
    counter!("letta_agent.cache.hits", with(None))
        .increment((usage.cached_input_tokens > 0).into());
}

/// What work can wait for.
#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Wait {
    /// The turns ahead of it, and a slot.
    Queue,
    Prompt,
    /// A decision on a parked call.
    Decision,
    /// A model that is down, a hook that fails, or a task that waits for one of those.
    Failure,
}

impl Wait {
    pub(crate) fn record(self, took: Duration) {
        histogram!("letta_agent.wait.duration", "reason" => word(self)).record(took);
    }

    pub(crate) fn begin(self) -> Timer {
        Timer(self, Instant::now())
    }
}

/// Records its wait when it is dropped.
pub(crate) struct Timer(Wait, Instant);

impl Drop for Timer {
    fn drop(&mut self) {
        self.0.record(self.1.elapsed());
    }
}

pub(crate) fn add_live_turns(change: f64) {
    gauge!("letta_agent.turns.live").increment(change);
}

pub(crate) fn set_queue_depth(queue: &'static str, depth: usize) {
    gauge!(QUEUE_DEPTH, "queue" => queue).set(depth as f64);
}

/// Whether the host has installed a recorder. `metrics` has no call for that, but with none a gauge
/// never asks for its value.
pub(crate) fn has_recorder() -> bool {
    struct Zero<'a>(&'a Cell<bool>);
    impl IntoF64 for Zero<'_> {
        fn into_f64(self) -> f64 {
            self.0.set(true);
            0.0
        }
    }
    let was_asked = Cell::new(false);
    gauge!(QUEUE_DEPTH, "queue" => "inbox").increment(Zero(&was_asked));
    was_asked.get()
}
