use std::time::Duration;

use axum::{Json, Router, routing::get};
use letta_agent::{
    Error, ErrorKind, Input, Provider, Runtime, Server,
    testing::{ScriptedModel, TestRuntime},
};
use serde_json::json;
use tokio::net::TcpListener;

use crate::common::*;

pub async fn start_error(server: Server) -> Error {
    let dir = tempfile::tempdir().unwrap();
    let builder =
        Runtime::builder("test").state_dir(dir.path()).silence_timeout(Duration::from_secs(3));
    within(builder.server(server).start()).await.unwrap_err()
}

async fn serve(app: Router) -> Server {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("ws://{}", listener.local_addr().unwrap());
    tokio::spawn(axum::serve(listener, app).into_future());
    Server::remote(url)
}

#[tokio::test]
async fn a_url_that_is_not_a_supported_letta_is_named_as_such() {
    let info = |version: &str, protocol: u32| {
        let info = json!({"backend": "local", "letta_code_version": version, "protocol_version": protocol});
        serve(Router::new().route("/app-server-info", get(async move || Json(info))))
    };
    let silent = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let cases = [
        (serve(Router::new()).await, ErrorKind::NotLetta, "404"),
        (
            serve(Router::new().fallback(async || "<html>")).await,
            ErrorKind::NotLetta,
            "letta server",
        ),
        (info("0.34.12", 1).await, ErrorKind::NotLetta, "upgrade"),
        (info("0.9.99", 1).await, ErrorKind::UnsupportedVersion, "0.9.99"),
        (info("0.32.18", 1).await, ErrorKind::UnsupportedVersion, "0.34.12 or later"),
        (info("0.34.11", 1).await, ErrorKind::UnsupportedVersion, "0.34.11"),
        (info("0.99.0", 1).await, ErrorKind::NotLetta, "upgrade"),
        (info("1.0.0", 2).await, ErrorKind::UnsupportedVersion, "protocol 2"),
        (
            Server::remote(format!(
                "ws://user:hunter2@{}/?key=hunter2",
                silent.local_addr().unwrap()
            )),
            ErrorKind::Disconnected,
            "no answer",
        ),
        (Server::remote("localhost:4500"), ErrorKind::InvalidConfig, "ws://"),
        (
            Server::remote("ws://127.0.0.1:1").install_if_missing(),
            ErrorKind::InvalidConfig,
            "remote",
        ),
        (Server::local().token("hunter2"), ErrorKind::InvalidConfig, "random token"),
        (
            Server::local().executable("/nonexistent/letta"),
            ErrorKind::LettaNotFound,
            "/nonexistent/letta",
        ),
    ];
    for (server, kind, words) in cases {
        let shown = format!("{server:?}");
        let error = start_error(server).await;
        assert_error(&error, kind, words);
        assert_eq!(error.is_retryable(), kind == ErrorKind::Disconnected);
        assert!(!format!("{shown} {error:?}").contains("hunter2"));
    }
}

#[tokio::test]
async fn a_bad_state_directory_or_option_is_refused_before_anything_starts() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let unwritable = file.path().join("state");
    let builder = || Runtime::builder("test").state_dir(&unwritable);
    let cases = [
        (builder(), ErrorKind::Store, unwritable.to_str().unwrap()),
        (builder().state_dir(" "), ErrorKind::InvalidConfig, "blank"),
        (builder().max_turns_in_flight(0), ErrorKind::InvalidConfig, "zero"),
        (
            builder().provider(Provider::openai_compatible("localhost:8000")),
            ErrorKind::InvalidConfig,
            "http://",
        ),
        (Runtime::builder("../up").state_dir(&unwritable), ErrorKind::InvalidConfig, "name"),
    ];
    for (builder, kind, words) in cases {
        assert_error(&builder.start().await.unwrap_err(), kind, words);
    }
}

#[tokio::test]
async fn bad_models_inputs_and_raw_commands_send_nothing() {
    let model = model().await;
    // Bound but not listening, so that connecting is refused and nobody else can take the port.
    let closed = tokio::net::TcpSocket::new_v4().unwrap();
    closed.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let down = Provider::lm_studio(format!("http://{}/v1", closed.local_addr().unwrap()));
    let runtime = TestRuntime::start_with(&model, |builder| builder.provider(down)).await.unwrap();
    let open = async |model: &str| runtime.open(define("desk").model(model).build().unwrap()).await;

    assert_error(
        &open("openai-compatible/nope").await.unwrap_err(),
        ErrorKind::UnknownModel,
        ScriptedModel::MODEL,
    );
    assert_error(&open("lmstudio/any").await.unwrap_err(), ErrorKind::ModelUnreachable, "start it");
    assert_eq!(runtime.request(json!({"type": "agent_list"})).await.unwrap()["agents"], json!([]));

    let agent = open(ScriptedModel::MODEL).await.unwrap();
    let chat = agent.conversation("main").await.unwrap();
    let inputs = [
        (Input::text(""), "empty"),
        (Input::text(" \n"), "empty"),
        (Input::text("é".repeat(250_001)), "250000"),
        (Input::text("x").key(""), "1 to 256"),
        (Input::text("x").key("é".repeat(129)), "1 to 256"),
        (Input::text("x").max_steps(0), "zero"),
        (Input::text("x").context(std::collections::HashMap::from([((1, 2), 3)])), "not JSON"),
        (Input::text("x").context((0..200).fold(json!(0), |inner, _| json!([inner]))), "nested"),
    ];
    for (input, words) in inputs {
        assert_error(&chat.send(input).await.unwrap_err(), ErrorKind::InvalidInput, words);
    }
    assert_error(
        &agent.conversation("").await.unwrap_err(),
        ErrorKind::InvalidInput,
        "conversation key",
    );
    for kind in ["input", "sync", "runtime_start", "remove_queue_item", "resume_queue"] {
        assert_error(
            &runtime.request(json!({"type": kind})).await.unwrap_err(),
            ErrorKind::InvalidInput,
            "twice",
        );
    }
    assert_error(&runtime.request(json!([])).await.unwrap_err(), ErrorKind::InvalidInput, "type");
    assert!(model.requests().is_empty() && runtime.unfinished_turns().await.unwrap().is_empty());

    assert_eq!(run(&chat, "é".repeat(250_000)).await.text, "ok");
    runtime.shutdown().await.unwrap();
}
