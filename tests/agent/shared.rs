//! A server that another client uses too.

use futures::{FutureExt, StreamExt};
use letta_agent::{
    CallStatus, Permission, RuntimeBuilder,
    testing::{Gate, Reply, TestRuntime, TestServer},
};
use serde_json::json;

use crate::common::{other_client::OtherClient, *};

#[tokio::test]
async fn another_clients_turn_opens_no_prompt_and_its_approval_runs_no_tool() {
    let (model, server) = (model().await, TestServer::start().await.unwrap());
    let runtime = TestRuntime::start_with(&model, |builder: RuntimeBuilder| {
        builder.server(server.remote().without_gateway())
    })
    .await
    .unwrap();
    let (ledger, mut prompts) = (Ledger::default(), runtime.interactions().connect().unwrap());
    let agent = runtime
        .open(define("desk").tool(ledger.tool(), Permission::Ask).build().unwrap())
        .await
        .unwrap();
    let chat = agent.conversation("main").await.unwrap();
    run(&chat, "hello").await;
    let scope = json!({"agent_id": agent.letta_id(), "conversation_id": chat.info().await.unwrap().letta_id});
    let mut other = OtherClient::join(&server, scope).await;

    model.push([pay(1), Reply::text("theirs")]);
    other.say("their turn").await;
    let request = other.next("control_request").await;
    // A round trip, so that the runtime has seen that request too.
    runtime.models().await.unwrap();
    assert!(prompts.next().now_or_never().is_none());
    other.approve(request).await;
    other.next("turn_finished").await;
    // A denial would have come first, and the call would never have been made.
    assert!(last_request(&model).tool_results()[0].contains("No turn is running"));

    model.push([pay(2)]);
    let turn = chat.send("our turn").await.unwrap();
    let prompt = next_prompt(&mut prompts).await;
    let request = other.next("control_request").await;
    other.approve(request).await;
    within(prompt.withdrawn()).await;
    let outcome = within(turn.outcome()).await;
    assert_eq!((outcome.text.as_str(), statuses(&outcome)), ("ok", vec![CallStatus::Refused]));
    assert!(ledger.cents().is_empty());
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn another_clients_unfinished_input_is_not_replayed_into_a_turn() {
    let (model, mut server) = (model().await, TestServer::start().await.unwrap());
    let remote = server.remote().without_gateway();
    let mut runtime =
        TestRuntime::start_with(&model, |builder| builder.server(remote)).await.unwrap();
    let desk = define("desk").build().unwrap();
    let agent = runtime.open(desk.clone()).await.unwrap();
    let id = agent.conversation("main").await.unwrap().info().await.unwrap().letta_id;
    let scope = json!({"agent_id": agent.letta_id(), "conversation_id": id});
    runtime.shutdown().await.unwrap();

    let (mut other, gate) = (OtherClient::join(&server, scope).await, Gate::new());
    model.push([Reply::new().and_wait(&gate)]);
    other.say("their turn").await;
    within(gate.reached()).await;
    server.restart().await.unwrap();
    runtime.restart().await.unwrap();

    let chat = runtime.open(desk).await.unwrap().conversation("main").await.unwrap();
    assert_eq!(run(&chat, "our turn").await.text, "ok");
    assert_eq!(last_request(&model).user_texts(), ["their turn", "our turn"]);
    assert_eq!(model.requests().len(), 2);
    runtime.shutdown().await.unwrap();
}
