//! What the integration tests share. Each uses a part of it.
#![allow(dead_code)]

pub mod every_record;
pub mod example;
pub mod files;
pub mod front;
pub mod matrix;
pub mod memory;
pub mod migration;
pub mod other_client;
pub mod pool;
pub mod store;
pub mod unreliable;
pub mod upgrade;

use std::{
    panic::Location,
    sync::{Arc, Mutex},
    time::Duration,
};

use futures::StreamExt;
use letta_agent::{
    Agent, AgentDefinition, AgentDefinitionBuilder, CallStatus, Conversation, Input, Outcome,
    Prompt, Prompts, Runtime, Tool, ToolContext,
    testing::{Reply, ScriptedModel, TestRuntime, local_server},
};
use serde_json::json;

/// Bounds a wait that should end long before, on however busy a machine.
pub const PATIENCE: Duration = Duration::from_secs(90);

/// It is no `async fn`, since one of those can't tell who called it.
#[track_caller]
pub fn within<T>(future: impl Future<Output = T>) -> impl Future<Output = T> {
    let caller = Location::caller();
    async move {
        let ended = tokio::time::timeout(PATIENCE, future).await;
        ended.unwrap_or_else(|_| panic!("the wait at {caller} should have ended"))
    }
}

/// Polls until `check` gives a value.
#[track_caller]
pub fn eventually<T>(mut check: impl AsyncFnMut() -> Option<T>) -> impl Future<Output = T> {
    within(async move {
        loop {
            match check().await {
                Some(value) => return value,
                None => tokio::time::sleep(Duration::from_millis(10)).await,
            }
        }
    })
}

/// A limit that no healthy step reaches, and that a test can [`skip`] past without also passing the
/// request timeout.
pub const LIMIT: Duration = Duration::from_secs(30);

/// Moves the clock of this test's current-thread runtime.
pub async fn skip(span: Duration) {
    tokio::time::pause();
    tokio::time::advance(span).await;
    tokio::time::resume();
}

/// Skips ahead until a frozen server has been silent for too long.
pub async fn skip_until_disconnected(runtime: &Runtime) {
    eventually(async || {
        if !runtime.is_connected() {
            return Some(());
        }
        skip(Duration::from_secs(1)).await;
        None
    })
    .await
}

/// A model that says "ok" unless replies are pushed.
pub async fn model() -> ScriptedModel {
    ScriptedModel::start(|_| Reply::text("ok")).await.unwrap()
}

/// A runtime with a private server. [`pool::start`] is far cheaper, for a test that can use it.
pub async fn start() -> (ScriptedModel, TestRuntime) {
    let model = model().await;
    let runtime = TestRuntime::start(&model).await.unwrap();
    (model, runtime)
}

/// For what the crate does about Letta's faults where no gateway prevents them.
pub async fn start_unguarded() -> (ScriptedModel, TestRuntime) {
    let (model, server) = (model().await, local_server().await.unwrap().without_gateway());
    let runtime = TestRuntime::start_with(&model, |builder| builder.server(server)).await.unwrap();
    (model, runtime)
}

/// Its conversations are one person's.
pub fn define(id: &str) -> AgentDefinitionBuilder {
    define_for_strangers(id).share_memory()
}

pub fn define_for_strangers(id: &str) -> AgentDefinitionBuilder {
    AgentDefinition::builder(id).model(ScriptedModel::MODEL).instructions("You help customers.")
}

/// The conversation `main` of the definition's agent.
pub async fn chat(runtime: &Runtime, definition: AgentDefinitionBuilder) -> Conversation {
    runtime.open(definition.build().unwrap()).await.unwrap().conversation("main").await.unwrap()
}

/// Whether an `app_server_info` is of the pinned version, and not of a later one.
pub fn is_pinned_letta(info: &serde_json::Value) -> bool {
    info["letta_code_version"] == letta_agent::LETTA_VERSION
}

pub async fn has_pinned_letta(runtime: &Runtime) -> bool {
    is_pinned_letta(&runtime.request(json!({"type": "app_server_info"})).await.unwrap())
}

/// When Letta says that the agent dreams.
pub async fn dreaming_trigger(runtime: &Runtime, agent: &Agent) -> serde_json::Value {
    let scope = json!({"agent_id": agent.letta_id(), "conversation_id": "default"});
    let read = runtime.request(json!({"type": "get_reflection_settings", "runtime": scope}));
    read.await.unwrap()["reflection_settings"]["trigger"].take()
}

pub async fn run(chat: &Conversation, input: impl Into<Input>) -> Outcome {
    within(chat.send(input).await.unwrap().outcome()).await
}

pub async fn next_prompt(prompts: &mut Prompts) -> Prompt {
    within(prompts.next()).await.expect("the broker should be open")
}

#[track_caller]
pub fn assert_error(error: &letta_agent::Error, kind: letta_agent::ErrorKind, words: &str) {
    assert!(
        error.kind() == kind && error.to_string().contains(words),
        "wanted {kind} with {words:?}, got {error:?}"
    );
}

pub fn statuses(outcome: &Outcome) -> Vec<CallStatus> {
    outcome.tool_calls.iter().map(|call| call.status).collect()
}

pub fn last_request(model: &ScriptedModel) -> letta_agent::testing::ModelRequest {
    model.requests().pop().expect("the model should have been asked")
}

#[derive(serde::Deserialize, schemars::JsonSchema)]
pub struct Payment {
    pub cents: u32,
}

/// The witness of a tool's side effects.
#[derive(Clone, Default)]
pub struct Ledger(Arc<Mutex<Vec<(u32, ToolContext)>>>);

impl Ledger {
    /// The tool `pay`, which makes an entry.
    pub fn tool(&self) -> Tool {
        Tool::with_state("pay", "Pay", self.clone(), |ledger, payment: Payment, cx| async move {
            ledger.enter(payment.cents, cx);
            Ok(format!("paid {}", payment.cents))
        })
    }

    pub fn enter(&self, cents: u32, cx: ToolContext) {
        self.0.lock().unwrap().push((cents, cx));
    }

    pub fn cents(&self) -> Vec<u32> {
        self.0.lock().unwrap().iter().map(|(cents, _)| *cents).collect()
    }

    pub fn contexts(&self) -> Vec<ToolContext> {
        self.0.lock().unwrap().iter().map(|(_, cx)| cx.clone()).collect()
    }
}

pub const PIXEL: &str = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8BQDwAEhQGAhKmMIQAAAABJRU5ErkJggg==";

pub fn pixel() -> letta_agent::Image {
    letta_agent::Image::from_base64(PIXEL).unwrap()
}

/// A reply that calls `pay`.
pub fn pay(cents: u32) -> Reply {
    Reply::call("pay", json!({"cents": cents}))
}

/// A definition whose id differs from model to model.
pub fn define_on(model: &str) -> AgentDefinitionBuilder {
    let id: String = model.chars().filter(char::is_ascii_lowercase).collect();
    define(&id).model(model)
}

/// Nothing that the gateway and the host tell each other may be in this text.
#[track_caller]
pub fn assert_unmarked(text: &str) {
    for mark in
        ["letta_agent_gateway", "lag_", "gateway report", "<system-reminder>usage", "held-by-the"]
    {
        assert!(!text.contains(mark), "{mark} in {text}");
    }
}

/// A JPEG that ends in the middle of its first table.
pub fn cut_jpeg() -> Vec<u8> {
    b"\xff\xd8\xff\xe0\0\x10JFIF\0\x01\x01\0\0\x01\0\x01\0\0\xff\xdb\0\x43\0\x08\x06\x06".to_vec()
}
