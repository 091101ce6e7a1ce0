//! What an unfinished turn leaves in a shared server: replays, stuck conversations, unknown calls.

use futures::{SinkExt, StreamExt};
use letta_agent::{
    CallStatus, ConversationInfo, InteractionKind, Permission, Status, Tool,
    testing::{Reply, TestServer},
};
use serde_json::{Value, json};
use tokio::net::TcpStream;
use tokio_tungstenite::{WebSocketStream, tungstenite::Message};

use crate::{
    common::{
        Ledger, define, eventually, last_request, next_prompt, other_client::dial, statuses, within,
    },
    rig::{
        Fault, Kind, Rig, in_host, job, on_link,
        worker::{Job, Order},
    },
};

async fn other_client(server: &TestServer, command: Value) -> WebSocketStream<TcpStream> {
    let mut socket = dial(server).await;
    socket.send(Message::text(command.to_string())).await.unwrap();
    socket
}

async fn letta_id(rig: &Rig, job: &Job) -> String {
    rig.host.order::<ConversationInfo>(Order::Info(job.clone())).await.unwrap().letta_id
}

fn times_begun(rig: &Rig, job: &Job) -> usize {
    let begins = |request: &&letta_agent::testing::ModelRequest| {
        request.tool_results().is_empty() && request.user_texts().last() == Some(&job.text)
    };
    rig.model.requests().iter().filter(begins).count()
}

async fn assert_goes_on(rig: &Rig, job: &Job, payments: usize) {
    assert_eq!(rig.host.finish(job).await.status, Status::Interrupted);
    let next = Job { text: format!("after {}", job.conversation), ..job.clone() };
    let outcome = rig.host.finish(&next).await;
    assert_eq!((outcome.text.as_str(), statuses(&outcome)), ("ok", vec![]), "{outcome:?}");
    assert_eq!(rig.payments(job), payments);
}

#[tokio::test]
#[ignore = "slow"]
async fn a_replay_that_was_set_off_is_aborted_and_runs_no_tool() {
    let mut rig = Rig::start(Kind::Remote).await;
    let (theirs, ours) = (job("theirs", "pay theirs"), job("ours", "pay ours"));
    let conversation = letta_id(&rig, &theirs).await;
    let agents = Order::Request(json!({"type": "agent_list", "query": {}}));
    let agent = rig.host.order::<Value>(agents).await.unwrap()["agents"][0]["id"].take();
    for job in [&theirs, &ours] {
        rig.make_replayable(job).await;
        drop(rig.park(job, in_host(&["in-tool"])).await);
    }
    rig.inflict(&[Fault::KillServer, Fault::KillHost]).await;

    // Another client starts the conversation, as an ordinary one would, and Letta asks it to approve.
    let start = json!({
        "type": "runtime_start", "request_id": "start", "mode": "strict",
        "agent_id": agent, "conversation_id": conversation,
        "external_tools": [{"tools": [{"name": "pay", "description": "Pay", "parameters": {"type": "object"}}]}],
    });
    let mut other = other_client(rig.remote.as_ref().unwrap(), start).await;
    let mut hears = async |word: &str| {
        within(async {
            loop {
                let frame = other.next().await.unwrap().unwrap().to_string();
                assert!(!frame.contains("external_tool_call_request"), "the replay ran a tool");
                if frame.contains(word) {
                    break frame;
                }
            }
        })
        .await
    };
    hears("can_use_tool").await;
    assert_eq!(times_begun(&rig, &theirs), 2, "Letta replays unless it is stopped");
    rig.host.finish(&theirs).await;
    assert!(hears("\"turn_finished\"").await.contains("cancelled"));
    assert_goes_on(&rig, &theirs, 1).await;
    drop(other);

    // Merely connecting does it too, between the host's `sync` and its removal of the input.
    drop(rig.park(&ours, on_link(&["to-server", "remove_queue_item"])).await);
    let info = json!({"type": "app_server_info", "request_id": "info"});
    let _other = other_client(rig.remote.as_ref().unwrap(), info).await;
    eventually(async || (times_begun(&rig, &ours) == 2).then_some(())).await;
    rig.inflict(&[Fault::CutLink]).await;
    assert_goes_on(&rig, &ours, 1).await;
    rig.finish().await;
}

#[tokio::test]
async fn a_stuck_conversation_goes_on_in_a_fork_and_an_unknown_call_needs_approval_to_repeat() {
    let mut rig = Rig::start(Kind::Remote).await;
    let (stuck, calm) = (job("stuck", "pay slowly"), job("calm", "hello"));
    let unknown = job("unknown", "pay once");
    rig.host.finish(&job("stuck", "earlier")).await;
    rig.host.finish(&calm).await;
    let before = [letta_id(&rig, &stuck).await, letta_id(&rig, &calm).await];
    rig.get_stuck(&stuck).await;
    drop(rig.park(&unknown, in_host(&["in-tool"])).await);
    rig.inflict(&[Fault::KillHost]).await;

    assert_goes_on(&rig, &stuck, 0).await;
    assert_eq!(last_request(&rig.model).user_texts(), ["earlier", "pay slowly", "after stuck"]);
    assert_eq!(letta_id(&rig, &stuck).await != before[0], rig.has_pinned_letta().await);
    assert_eq!(letta_id(&rig, &calm).await, before[1]);

    rig.host.kill().await;
    let (runtime, ledger) = (rig.successor().start().await.unwrap(), Ledger::default());
    let pay = Tool::with_state("pay", "Pay", ledger.clone(), |ledger, _: Value, cx| async move {
        ledger.enter(1, cx);
        Ok("paid")
    });
    let desk = define("desk").tool(pay, Permission::Allow).build().unwrap();
    let chat = runtime.open_for(desk, "main").await.unwrap().conversation("unknown").await.unwrap();
    let mut prompts = runtime.interactions().connect().unwrap();
    let call = |job| Reply::call("pay", json!({"job": job}));
    rig.model.push([call("another"), call("pay once")]);
    let turn = chat.send("Go on").await.unwrap();
    let prompt = next_prompt(&mut prompts).await;
    let InteractionKind::Approval { arguments, warning, .. } = &prompt.request().kind else {
        panic!("{prompt:?}");
    };
    assert_eq!(arguments["job"], "pay once");
    assert!(warning.as_ref().unwrap().contains("effect is unknown"));
    prompt.deny("It went through.");
    let outcome = within(turn.outcome()).await;
    assert_eq!(statuses(&outcome), [CallStatus::Succeeded, CallStatus::Denied]);
    assert_eq!(ledger.cents().len(), 1);

    // The note is for the model alone.
    assert!(last_request(&rig.model).reminders().contains("its effect is unknown"));
    let shown = chat.history().tail(100).await.unwrap();
    assert!(shown.iter().any(|message| message.text() == "Go on"));
    assert!(!json!((shown, chat.transcript().await.unwrap())).to_string().contains("cut short"));

    let listed = runtime.unfinished_turns().await.unwrap();
    runtime.dismiss(&listed[0]).await.unwrap();
    assert_eq!(runtime.unfinished_turns().await.unwrap(), listed[1..]);
    assert_eq!(listed.len(), 2);
    runtime.shutdown().await.unwrap();
}
