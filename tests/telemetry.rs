//! Spans and metrics follow OpenTelemetry's GenAI conventions, and hold nothing that was said.

mod common;

use std::{
    collections::BTreeMap,
    fmt,
    sync::{Arc, Mutex},
};

use common::{define, run, within};
use letta_agent::{
    Conversation, Input, Permission, Runtime, RuntimeBuilder, Status, Tool, ToolError,
    testing::{Gate, Reply, ScriptedModel, TestServer},
};
use metrics_util::debugging::{DebugValue, DebuggingRecorder};
use serde_json::json;
use tracing::{
    Event, Subscriber,
    field::{Field, Visit},
    span::{Attributes, Id, Record},
};
use tracing_subscriber::{Layer, layer::Context, prelude::*, registry::LookupSpan};

/// In the instructions, keys, context, messages, reasoning, arguments, results and errors.
const PRIVATE: &str = "confidential";

/// A span or an event.
#[derive(Clone, Debug, Default)]
struct Traced {
    name: &'static str,
    parent: Option<&'static str>,
    fields: BTreeMap<&'static str, String>,
}

impl Visit for Traced {
    fn record_str(&mut self, field: &Field, value: &str) {
        self.fields.insert(field.name(), value.to_owned());
    }

    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        self.record_str(field, &format!("{value:?}"));
    }
}

impl Traced {
    #[track_caller]
    fn assert_has(&self, fields: &[(&str, &str)]) {
        for (name, value) in fields {
            assert_eq!(self.fields.get(name).map(String::as_str), Some(*value), "{name}: {self:?}");
        }
    }
}

/// Everything that is traced, at every level. A span's extension is its index.
#[derive(Clone, Default)]
struct Trace(Arc<Mutex<Vec<Traced>>>);

impl<S: Subscriber + for<'a> LookupSpan<'a>> Layer<S> for Trace {
    fn on_new_span(&self, attributes: &Attributes<'_>, id: &Id, cx: Context<'_, S>) {
        let (span, mut all) = (cx.span(id).unwrap(), self.0.lock().unwrap());
        let parent = span.parent().map(|parent| parent.name());
        let mut traced = Traced { name: span.name(), parent, ..Traced::default() };
        attributes.record(&mut traced);
        span.extensions_mut().insert(all.len());
        all.push(traced);
    }

    fn on_record(&self, id: &Id, values: &Record<'_>, cx: Context<'_, S>) {
        let index = *cx.span(id).unwrap().extensions().get::<usize>().unwrap();
        values.record(&mut self.0.lock().unwrap()[index]);
    }

    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let mut traced = Traced::default();
        event.record(&mut traced);
        self.0.lock().unwrap().push(traced);
    }
}

impl Trace {
    fn spans(&self, name: &str) -> Vec<Traced> {
        self.0.lock().unwrap().iter().filter(|span| span.name == name).cloned().collect()
    }
}

#[derive(serde::Deserialize, schemars::JsonSchema)]
struct Query {
    text: String,
}

async fn open(builder: RuntimeBuilder, gate: Gate) -> (Runtime, Conversation) {
    let look_up =
        Tool::with_state("look_up", "Look up", gate, |gate, query: Query, _| async move {
            if query.text.ends_with("hangs") {
                gate.pass().await;
            }
            if query.text.ends_with("fails") {
                Err(ToolError::for_model(query.text))
            } else {
                Ok(query.text)
            }
        });
    let definition = define("support").instructions(PRIVATE).tool(look_up, Permission::Allow);
    let runtime = builder.start().await.unwrap();
    let agent = runtime.open_for(definition.build().unwrap(), PRIVATE).await.unwrap();
    (runtime, agent.conversation(PRIVATE).await.unwrap())
}

#[tokio::test]
async fn turns_requests_tools_and_recovery_are_reported_without_content() {
    let recorder = DebuggingRecorder::new();
    let recorded = recorder.snapshotter();
    recorder.install().unwrap();
    let trace = Trace::default();
    tracing_subscriber::registry().with(trace.clone()).init();
    let (model, letta) = (common::model().await, TestServer::start().await.unwrap());
    let (dir, gate) = (tempfile::tempdir().unwrap(), Gate::new());
    let builder = Runtime::builder("test").state_dir(dir.path());
    let builder = builder.server(letta.remote().without_gateway()).provider(model.provider());
    let query = |end: &str| json!({"text": format!("{PRIVATE} {end}")});

    // A host whose async runtime is dropped in the middle of a tool leaves what a crash would.
    model.push([Reply::call("look_up", query("hangs")).usage(50, 0, 5)]);
    let (first_builder, first_gate) = (builder.clone(), gate.clone());
    let crash = tokio::task::spawn_blocking(move || {
        let tokio = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        tokio.block_on(async {
            let (runtime, chat) = open(first_builder, first_gate.clone()).await;
            let inbox = runtime.inbox("support", Some(PRIVATE), PRIVATE).unwrap();
            inbox
                .send_at(std::time::SystemTime::now() + common::PATIENCE * 99, PRIVATE)
                .await
                .unwrap();
            chat.send(PRIVATE).await.unwrap();
            within(first_gate.reached()).await;
        });
    });
    crash.await.unwrap();
    let (runtime, chat) = open(builder, gate).await;

    model.push([
        (Reply::new().and_reasoning(PRIVATE).usage(100, 20, 7))
            .and_raw_call("call-1", "look_up", query("works").to_string())
            .and_raw_call("call-2", "look_up", query("fails").to_string()),
        Reply::text(PRIVATE).usage(200, 0, 3),
        Reply::error(400, PRIVATE),
    ]);
    let input = Input::text(PRIVATE).key(PRIVATE).context(json!({"user": PRIVATE}));
    let in_request =
        tracing::Instrument::instrument(run(&chat, input), tracing::info_span!("request"));
    assert_eq!(in_request.await.text, PRIVATE);
    assert_eq!(run(&chat, PRIVATE).await.status, Status::Failed);
    let conversation_id = chat.info().await.unwrap().letta_id;
    runtime.shutdown().await.unwrap();

    let [crashed, completed, failed] = &trace.spans("invoke_agent")[..] else {
        panic!("three turns")
    };
    assert_eq!(completed.parent, Some("request"));
    completed.assert_has(&[
        ("otel.name", "invoke_agent support"),
        ("gen_ai.operation.name", "invoke_agent"),
        ("gen_ai.agent.name", "support"),
        ("gen_ai.conversation.id", &conversation_id),
        ("gen_ai.request.model", ScriptedModel::MODEL),
        ("gen_ai.usage.input_tokens", "320"),
        ("gen_ai.usage.output_tokens", "10"),
        ("letta_agent.status", "Completed"),
    ]);
    assert!(completed.fields["gen_ai.agent.id"].starts_with("agent-"));
    failed.assert_has(&[("letta_agent.status", "Failed"), ("error.type", "model")]);

    let [_, first, second, refused] = &trace.spans("chat")[..] else { panic!("four requests") };
    assert_eq!([first.parent, second.parent, refused.parent], [Some("invoke_agent"); 3]);
    first.assert_has(&[
        ("otel.name", "chat scripted"),
        ("gen_ai.provider.name", "openai-compatible"),
        ("gen_ai.usage.input_tokens", "120"),
        ("gen_ai.usage.cache_read.input_tokens", "20"),
        ("gen_ai.usage.output_tokens", "7"),
    ]);
    second.assert_has(&[("gen_ai.usage.input_tokens", "200")]);
    refused.assert_has(&[("error.type", "model")]);

    let [_, worked, broke] = &trace.spans("execute_tool")[..] else { panic!("three calls") };
    assert_eq!(worked.parent, Some("invoke_agent"));
    worked.assert_has(&[
        ("otel.name", "execute_tool look_up"),
        ("gen_ai.operation.name", "execute_tool"),
        ("gen_ai.tool.name", "look_up"),
        ("gen_ai.tool.call.id", "call-1"),
    ]);
    for field in ["error.type", "otel.status_code"] {
        let has_error = |span: &Traced| span.fields.contains_key(field);
        assert_eq!([completed, worked, first].map(has_error), [false; 3]);
        assert_eq!([failed, broke, refused].map(has_error), [true; 3]);
    }

    let [recovery] = &trace.spans("recover_turn")[..] else { panic!("one recovery") };
    recovery.assert_has(&[
        ("otel.name", "recover_turn support"),
        ("gen_ai.agent.name", "support"),
        ("gen_ai.agent.id", &completed.fields["gen_ai.agent.id"]),
        ("gen_ai.conversation.id", &crashed.fields["gen_ai.conversation.id"]),
    ]);

    let metrics = recorded.snapshot().into_vec();
    // The sum of all series that have this name and this label's value.
    let total = |name: &str, label: &str| -> f64 {
        let series = metrics.iter().filter(|(key, ..)| {
            key.key().name() == name && key.key().labels().any(|it| it.value() == label)
        });
        let values = series.map(|(.., value)| match value {
            DebugValue::Counter(count) => *count as f64,
            DebugValue::Gauge(level) => level.0,
            DebugValue::Histogram(samples) => samples.iter().map(|sample| sample.0).sum(),
        });
        values.sum()
    };
    for (name, label, expected) in [
        ("letta_agent.turns", "completed", 1.0),
        ("letta_agent.turns", "failed", 1.0),
        ("letta_agent.turns", "interrupted", 1.0),
        ("letta_agent.tool_calls", "look_up", 3.0),
        ("letta_agent.tool_calls", "unknown", 1.0),
        ("gen_ai.client.token.usage", "input", 320.0 + 50.0),
        ("gen_ai.client.token.usage", "output", 10.0 + 5.0),
        ("letta_agent.cache.tokens", "read", 20.0),
        ("letta_agent.cache.hits", "scripted", 1.0),
        ("letta_agent.queue.depth", "scheduled", 1.0),
    ] {
        assert_eq!(total(name, label), expected, "{name} {label}");
    }
    for (name, label) in [
        ("gen_ai.invoke_agent.duration", "support"),
        ("gen_ai.execute_tool.duration", "look_up"),
        ("gen_ai.client.operation.duration", "model"),
    ] {
        assert!(total(name, label) > 0.0, "{name}");
    }
    assert!(metrics.iter().any(|(key, ..)| key.key().name() == "letta_agent.wait.duration"));

    let everything = format!("{:?} {metrics:?}", trace.0.lock().unwrap());
    assert!(!everything.contains(PRIVATE) && !everything.contains(letta.token()), "{everything}");
}
