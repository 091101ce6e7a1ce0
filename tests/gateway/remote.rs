//! The gateway as a command of its own, beside a remote server.

use std::process::Stdio;

use futures::StreamExt;
use letta_agent::{
    CallStatus, ErrorKind, Gateway, MemoryAccess, Permission, Provider, Status,
    testing::{Gate, Reply, ScriptedModel, TestRuntime, TestServer},
};
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    process::Command,
};

use crate::{common::*, define_on, front::origin_of};

const TOKEN: &str = "a token of the test's own";

fn command() -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_letta-agent-gateway"));
    command.env_clear().kill_on_drop(true).args(["--listen", "127.0.0.1:0"]);
    command
}

#[tokio::test]
async fn the_command_guards_a_remote_server_and_keeps_its_key() {
    let (model, server) = (model().await, TestServer::start().await.unwrap());
    let (origin, claude) = (origin_of(&model), ScriptedModel::ANTHROPIC_MODEL);
    let mut gateway = command();
    gateway.arg(format!("anthropic={origin}")).stdout(Stdio::piped());
    let gateway =
        gateway.env("LETTA_AGENT_GATEWAY_TOKEN", TOKEN).env("ANTHROPIC_API_KEY", "sk-beside");
    let mut gateway = gateway.spawn().unwrap();
    let mut lines = BufReader::new(gateway.stdout.take().unwrap()).lines();
    let url = within(lines.next_line()).await.unwrap().unwrap().replace("Listening on ", "");
    let host = async |provider: Provider| {
        let start = TestRuntime::start_with(&model, |builder| {
            builder.server(server.remote()).provider(provider)
        });
        start.await.unwrap()
    };
    let through = |upstream: &str, token| {
        Provider::new("anthropic").base_url(upstream).through_gateway(&url, token)
    };

    let (runtime, ledger) = (host(through(&origin, TOKEN)).await, Ledger::default());
    assert!(runtime.is_guarded(claude).await.unwrap());
    assert!(!runtime.is_guarded(ScriptedModel::MODEL).await.unwrap());
    let desk = chat(&runtime, define_on(claude).tool(ledger.tool(), Permission::Allow)).await;
    model.push([Reply::new().and_raw_call("cut", "pay", r#"{"cents": 125"#)]);
    assert_eq!(
        (statuses(&run(&desk, "pay").await), ledger.cents()),
        (vec![CallStatus::Refused], vec![])
    );
    assert_eq!(last_request(&model).header("x-api-key"), Some("sk-beside"));
    let stored = std::fs::read_to_string(server.dir().join("letta/backend/providers/auth.json"));
    assert!(!stored.unwrap().contains("sk-beside"));

    let letta_id = desk.info().await.unwrap().letta_id;
    model.push([Reply::text("So").and_wait(&Gate::new())]);
    let mut turn = desk.send("hang").await.unwrap();
    within(turn.next()).await;
    assert_eq!(within(turn.cancel()).await.status, Status::Cancelled);
    assert_eq!(run(&desk, "next").await.text, "ok");
    assert_eq!(desk.info().await.unwrap().letta_id, letta_id);
    runtime.shutdown().await.unwrap();

    let elsewhere = crate::common::model().await;
    for (provider, why) in [
        (through(&origin, "another token, just as long"), "refused the token"),
        (through(&origin_of(&elsewhere), TOKEN), "same provider and URL"),
    ] {
        let runtime = host(provider).await;
        model.take_requests();
        let error = run(&chat(&runtime, define_on(claude)).await, "hi").await.error.unwrap();
        assert!(error.to_string().contains(why), "{error}");
        assert!(model.requests().is_empty() && elsewhere.requests().is_empty());
        runtime.shutdown().await.unwrap();
    }

    let runtime = host(model.anthropic_provider()).await;
    assert!(!runtime.is_guarded(claude).await.unwrap());
    let talk = chat(&runtime, define_on(claude).memory(MemoryAccess::Off)).await;
    assert_eq!(run(&talk, "hi").await.text, "ok");
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_mistake_in_its_setup_is_named() {
    for (arguments, token, why) in [
        (&[][..], TOKEN, "at least one provider"),
        (&["anthropic"], "short", "too short"),
        (&["anthropic"], TOKEN, "set ANTHROPIC_API_KEY"),
        (&["amazon-bedrock"], TOKEN, "can't serve the provider \"amazon-bedrock\""),
        (&["openai-compatible"], TOKEN, "needs a URL"),
        (&["--listen", "everywhere"], TOKEN, "--listen needs an address"),
    ] {
        let output = command().args(arguments).env("LETTA_AGENT_GATEWAY_TOKEN", token).output();
        let output = within(output).await.unwrap();
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(!output.status.success() && said.contains(why), "{said}");
    }

    let model = model().await;
    let gateway =
        Gateway::start(([127, 0, 0, 1], 0).into(), TOKEN, [model.provider()]).await.unwrap();
    let both = model.provider().api_key("sk-mine").through_gateway(gateway.url(), TOKEN);
    let refused = TestRuntime::start_with(&model, |builder| builder.provider(both)).await;
    assert_eq!(refused.unwrap_err().kind(), ErrorKind::InvalidConfig);
}
