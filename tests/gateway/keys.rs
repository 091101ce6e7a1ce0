//! Where keys are kept, as a state directory moves to the gateway and back.

use std::path::Path;

use letta_agent::{
    Permission, Runtime, RuntimeBuilder, Server,
    testing::{Reply, ScriptedModel, local_server},
};
use serde_json::json;

use crate::{assert_unmarked, common::*, define_on};

fn on(dir: &Path, server: Server) -> RuntimeBuilder {
    Runtime::builder("keys").state_dir(dir).server(server)
}

fn stored(dir: &Path) -> String {
    std::fs::read_to_string(dir.join("letta/backend/providers/auth.json")).unwrap()
}

/// The key that a turn's request has, and whether it went through the gateway.
async fn key_of(runtime: &Runtime, model: &ScriptedModel, name: &str) -> (String, bool) {
    assert_eq!(run(&chat(runtime, define_on(name)).await, "hi").await.text, "ok", "{name}");
    let request = last_request(model);
    assert_unmarked(&request.json().to_string());
    let key = request.header("x-api-key").or(request.header("authorization")).unwrap_or_default();
    (key.trim_start_matches("Bearer ").to_owned(), runtime.is_guarded(name).await.unwrap())
}

#[tokio::test]
#[ignore = "slow"]
async fn keys_leave_letta_where_the_host_has_them_and_are_never_lost() {
    let (model, dir) = (model().await, tempfile::tempdir().unwrap());
    let (dir, server) = (dir.path(), local_server().await.unwrap());
    let (claude, gpt) = (ScriptedModel::ANTHROPIC_MODEL, ScriptedModel::OPENAI_MODEL);
    let in_code = || model.openai_provider().api_key("sk-in-code");
    let router = "openrouter/openai/gpt-4.1";
    let server =
        server.env("OPENROUTER_API_KEY", "sk-in-env").env("OPENROUTER_BASE_URL", model.base_url());
    let expect = async |runtime: &Runtime, is_guarded| {
        for (name, key) in [(claude, "sk-only-letta"), (gpt, "sk-in-code"), (router, "sk-in-env")] {
            assert_eq!(key_of(runtime, &model, name).await, (key.to_owned(), is_guarded));
        }
    };

    let direct = on(dir, server.clone().without_gateway()).provider(in_code());
    let first = direct.clone().provider(model.anthropic_provider().api_key("sk-only-letta"));
    let runtime = first.start().await.unwrap();
    expect(&runtime, false).await;
    runtime.shutdown().await.unwrap();
    assert!(stored(dir).contains("sk-in-code"));

    let runtime = on(dir, server).provider(in_code()).start().await.unwrap();
    expect(&runtime, true).await;
    let shell = define_on(gpt).builtin("Bash", Permission::Allow);
    // Reversed, since the crate would redact a key in the output.
    model.push([Reply::call(
        "Bash",
        json!({"command": "env | grep _API_ | rev; echo done", "description": "Look"}),
    )]);
    let outcome = run(&chat(&runtime, shell).await, "look").await;
    assert_eq!(outcome.tool_calls[0].output.as_deref().map(str::trim), Some("done"));
    runtime.shutdown().await.unwrap();
    assert!(!files::mentions(dir, "sk-in-code") && !files::mentions(dir, "sk-in-env"));

    let runtime = direct.start().await.unwrap();
    expect(&runtime, false).await;
    runtime.shutdown().await.unwrap();
    assert!(
        !stored(dir).contains("gateway") && !stored(dir).contains("openrouter"),
        "{}",
        stored(dir)
    );
}
