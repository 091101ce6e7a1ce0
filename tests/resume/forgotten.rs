//! Prompts that stay open until Letta has forgotten their turns' tools.

use letta_agent::{
    CallStatus::{self, *},
    Conversation, ErrorKind, Limits, Message, Permission, RuntimeBuilder, Status, Turn,
    testing::{Gate, ModelRequest, Reply, ScriptedModel, TestRuntime, TestServer},
};
use serde_json::json;

use crate::{
    common::{
        other_client::OtherClient,
        unreliable::{Mishap, Unreliable},
        *,
    },
    history,
};

/// Each update takes one of Letta's 4,096 places, as a turn does, in a fraction of the time.
async fn crowd_out_open_turns(runtime: &TestRuntime, server: &TestServer) {
    let other = runtime.open(define("other").build().unwrap()).await.unwrap();
    let scope = json!({"agent_id": other.letta_id(), "conversation_id": "default"});
    let mut client = OtherClient::join(server, scope).await;
    let update = json!({"type": "update_toolset", "request_id": "u", "toolset_preference": "auto"});
    for _ in 0..4096 {
        client.send(update.clone()).await;
        assert_eq!(client.next("update_toolset_response").await["success"], true);
    }
}

async fn assert_completes(chat: &Conversation, turn: &Turn, wanted: &[CallStatus]) {
    let outcome = within(turn.outcome()).await;
    assert_eq!((statuses(&outcome), outcome.error), (wanted.to_vec(), None));
    let messages = history(chat).await;
    let shown = messages.iter().flat_map(Message::tool_calls).map(|call| call.status);
    assert_eq!(shown.collect::<Vec<_>>(), wanted, "in history");
}

#[tokio::test]
#[ignore = "slow"]
async fn approvals_and_answers_count_however_many_turns_have_begun_since() {
    let echo = || json!({"command": "echo hi", "description": "Greet"});
    let script = move |request: &ModelRequest| match request.reminders().contains("Make it again") {
        true if request.tool_results().is_empty() => Reply::call("Bash", echo()),
        _ => Reply::text("ok"),
    };
    let model = ScriptedModel::start(script).await.unwrap();
    let server = TestServer::start().await.unwrap();
    let remote = |builder: RuntimeBuilder| {
        builder.server(server.remote().without_gateway().accept_server_settings())
    };
    let runtime = TestRuntime::start_with(&model, remote).await.unwrap();
    let (ledger, mut prompts) = (Ledger::default(), runtime.interactions().connect().unwrap());
    let pays = |id| define(id).tool(ledger.tool(), Permission::Ask);
    let pay_twice = |cents: u32| {
        let first = Reply::text("Paying.").and_call("pay", json!({"cents": cents}));
        first.and_call("pay", json!({"cents": cents * 10}))
    };
    let question = json!({"question": "Why?"});
    let cases = [
        (pays("plain"), pay_twice(1)),
        (pays("resuming").resume_after_crash(), pay_twice(2)),
        (pays("spent").limits(Limits::default().max_resumes(0)), pay_twice(3)),
        (pays("shell").builtin("Bash", Permission::Ask), pay(4).and_call("Bash", echo())),
        (pays("curious").ask_user(), pay(5).and_call("ask_user", question)),
    ];
    let mut waiting = Vec::new();
    for (definition, reply) in cases {
        let chat = chat(&runtime, definition).await;
        model.push([reply]);
        let turn = chat.send("go").await.unwrap();
        assert!(next_prompt(&mut prompts).await.approve());
        waiting.push((chat, turn, next_prompt(&mut prompts).await));
    }
    crowd_out_open_turns(&runtime, &server).await;
    let mut waiting = waiting.into_iter();

    for (chat, turn, prompt) in waiting.by_ref().take(2) {
        assert!(prompt.approve());
        assert_completes(&chat, &turn, &[Succeeded; 2]).await;
        assert_eq!(turn.text().await.unwrap(), "Paying.\n\nok");
        let last_result = format!("paid {}", ledger.cents().last().unwrap());
        assert!(last_request(&model).reminders().contains(&last_result));
        assert_eq!(run(&chat, "thanks").await.error, None);
    }

    let (_, spent, prompt) = waiting.next().unwrap();
    assert!(prompt.approve());
    let outcome = within(spent.outcome()).await;
    assert_error(outcome.error.as_ref().unwrap(), ErrorKind::Interrupted, "Letta forgot");
    assert_eq!(statuses(&outcome), [NotStarted; 2]);

    let (shell, turn, prompt) = waiting.next().unwrap();
    assert!(prompt.approve());
    assert!(next_prompt(&mut prompts).await.approve(), "the model's repeat is a new call");
    assert_completes(&shell, &turn, &[Succeeded, Refused, Succeeded]).await;

    let (curious, turn, prompt) = waiting.next().unwrap();
    prompt.answer("because of rain").unwrap();
    assert_completes(&curious, &turn, &[Succeeded; 2]).await;
    assert!(last_request(&model).reminders().contains("because of rain"));

    assert_eq!(ledger.cents(), [1, 10, 2, 20, 4, 5]);
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
#[ignore = "slow"]
async fn between_the_attempts_a_cancel_stops_the_call_and_the_loss_of_letta_does_not() {
    let mut server = TestServer::start().await.unwrap();
    let (model, runtime, store) =
        Unreliable::start(false, |it| it.server(server.remote().without_gateway())).await;
    // Each turn waits at a gate of its own, as it journals its second attempt.
    let gates = [Gate::new(), Gate::new()];
    for gate in &gates {
        store.hook.plan(r#""type":"retry""#, Mishap::Wait(gate.clone()));
    }
    let (ledger, mut prompts) = (Ledger::default(), runtime.interactions().connect().unwrap());
    let mut ask_to_pay = async |id, cents| {
        let chat = chat(&runtime, define(id).tool(ledger.tool(), Permission::Ask)).await;
        model.push([pay(cents)]);
        let turn = chat.send("go").await.unwrap();
        (chat, turn, next_prompt(&mut prompts).await)
    };
    let (cancelled, lost) = (ask_to_pay("cancelled", 1).await, ask_to_pay("lost", 2).await);
    crowd_out_open_turns(&runtime, &server).await;

    let (chat, turn, prompt) = cancelled;
    assert!(prompt.approve());
    within(gates[0].reached()).await;
    let (outcome, ()) = futures::join!(within(turn.cancel()), async { gates[0].open() });
    assert_eq!((outcome.status, statuses(&outcome)), (Status::Cancelled, vec![NotStarted]));
    assert_eq!(run(&chat, "and now?").await.error, None);

    let (chat, turn, prompt) = lost;
    assert!(prompt.approve());
    within(gates[1].reached()).await;
    server.restart().await.unwrap();
    gates[1].open();
    let outcome = within(turn.outcome()).await;
    assert_eq!(statuses(&outcome), [Succeeded]);
    assert_eq!(run(&chat, "and now?").await.error, None);
    assert!(last_request(&model).mentions("paid 2"), "the model hears of it, then or later");

    assert_eq!(ledger.cents(), [2]);
    runtime.shutdown().await.unwrap();
}
