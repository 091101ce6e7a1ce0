//! Where requests go: base URLs, local servers, redirects and proxies.

use std::sync::{Arc, Mutex};

use axum::{
    Json,
    response::{IntoResponse, Redirect},
};
use letta_agent::{
    ModelSettings, Provider,
    testing::{ScriptedModel, TestRuntime, local_server},
};
use serde_json::json;

use crate::{
    common::*,
    define_on,
    front::{front, origin_of},
};

#[tokio::test]
async fn base_urls_work_as_people_give_them_and_local_servers_get_their_settings() {
    let model = model().await;
    let origin = origin_of(&model);
    let ollama = front(&model, |request| {
        let models = json!({"models": [{"name": "scripted:latest", "context_length": 32_768}]});
        request.uri().path().starts_with("/api/").then(|| Json(models).into_response())
    })
    .await;
    let server = local_server().await.unwrap().env("OLLAMA_BASE_URL", ollama);
    let runtime = TestRuntime::start_with(&model, |builder| {
        builder
            .server(server)
            .provider(Provider::openai_compatible(format!("{origin}/v1beta/openai/")))
            .provider(Provider::lm_studio(format!("{origin}/api/paas/v4")))
            .provider(Provider::llama_cpp(format!("{origin}/v1/chat/completions")))
    });
    let runtime = runtime.await.unwrap();

    for (name, root) in [
        (ScriptedModel::MODEL, "/v1beta/openai"),
        ("lmstudio/scripted", "/api/paas/v4"),
        ("llama.cpp/scripted", "/v1"),
        ("ollama/scripted:latest", "/v1"),
    ] {
        let desk = define_on(name).model_settings(ModelSettings::default().max_output_tokens(77));
        assert_eq!(run(&chat(&runtime, desk).await, "hi").await.text, "ok");
        let request = last_request(&model);
        assert_eq!(request.path(), format!("{root}/chat/completions"));
        assert_eq!(request.header("authorization"), None);
        assert_eq!(request.json()["stream_options"]["include_usage"], true);
        assert!(!name.starts_with("ollama") || request.json()["max_tokens"] == 77);
    }
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_redirect_is_followed_within_its_origin_only() {
    let (model, elsewhere) = (model().await, model().await);
    let away = format!("{}/v1/messages", origin_of(&elsewhere));
    let url = front(&model, move |request| match request.uri().path() {
        "/moved/responses" => Some(Redirect::temporary("/v1/responses").into_response()),
        "/away/v1/messages" => Some(Redirect::temporary(&away).into_response()),
        _ => None,
    })
    .await;
    let runtime = TestRuntime::start_with(&model, |builder| {
        let builder = builder.provider(model.openai_provider().base_url(format!("{url}/moved")));
        builder.provider(model.anthropic_provider().base_url(format!("{url}/away")))
    });
    let runtime = runtime.await.unwrap();

    let moved = run(&chat(&runtime, define_on(ScriptedModel::OPENAI_MODEL)).await, "hi").await;
    assert_eq!(moved.text, "ok");
    let away = run(&chat(&runtime, define_on(ScriptedModel::ANTHROPIC_MODEL)).await, "hi").await;
    assert!(away.error.unwrap().to_string().contains("redirects to another origin"));
    assert!(elsewhere.requests().is_empty());
    runtime.shutdown().await.unwrap();
}

#[cfg(feature = "tls")]
#[tokio::test]
async fn a_proxy_is_used_except_for_loopback() {
    let (model, asked) = (model().await, Arc::new(Mutex::new(Vec::new())));
    let log = Arc::clone(&asked);
    // It answers for the made-up hosts itself, so nothing ever looks them up.
    let proxy = front(&model, move |request| {
        log.lock().unwrap().push(format!("{} {}", request.method(), request.uri()));
        (request.method() == "CONNECT").then(|| axum::http::StatusCode::FORBIDDEN.into_response())
    })
    .await;
    let server = local_server().await.unwrap().env("HTTPS_PROXY", &proxy).env("http_proxy", &proxy);
    let runtime = TestRuntime::start_with(&model, |builder| {
        builder
            .server(server.env("NO_PROXY", "exempt.invalid"))
            .provider(model.openai_provider().base_url("http://plain.invalid/v1"))
            .provider(model.anthropic_provider().base_url("https://secure.invalid"))
    });
    let runtime = runtime.await.unwrap();

    for name in [ScriptedModel::MODEL, ScriptedModel::OPENAI_MODEL] {
        assert_eq!(run(&chat(&runtime, define_on(name)).await, "hi").await.text, "ok");
    }
    let turn =
        chat(&runtime, define_on(ScriptedModel::ANTHROPIC_MODEL)).await.send("hi").await.unwrap();
    let first_two = eventually(async || asked.lock().unwrap().get(..2).map(<[_]>::to_vec)).await;
    assert_eq!(first_two, ["POST http://plain.invalid/v1/responses", "CONNECT secure.invalid:443"]);
    within(turn.cancel()).await;
    runtime.shutdown().await.unwrap();
}
