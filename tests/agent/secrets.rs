//! Keys that Letta or a provider quotes back.

use letta_agent::{
    ErrorKind, RuntimeBuilder,
    testing::{Reply, TestRuntime},
};
use serde_json::json;

use crate::common::*;

const KEY: &str = "sk-very-secret";

#[tokio::test]
async fn no_refusal_of_lettas_quotes_a_key() {
    let model = model().await;
    let with_key = |builder: RuntimeBuilder| builder.provider(model.provider().api_key(KEY));
    let runtime = TestRuntime::start_with(&model, with_key).await.unwrap();
    let chat = chat(&runtime, define("desk")).await;
    for text in ["one", "two", "three"] {
        run(&chat, text).await;
    }

    model.push(vec![Reply::error(400, format!("{KEY} is revoked")); 5]);
    assert_error(&chat.compact().await.unwrap_err(), ErrorKind::Server, "[redacted] is revoked");
    let raw = runtime.request(json!({"type": "agent_retrieve", "agent_id": KEY})).await;
    assert_error(&raw.unwrap_err(), ErrorKind::NotFound, "[redacted]");
    runtime.shutdown().await.unwrap();
}
