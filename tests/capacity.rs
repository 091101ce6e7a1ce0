//! Many conversations on one runtime, in miniature. `tests/load` has the full size.

mod common;
#[path = "load/tap.rs"]
mod tap;

use std::time::Duration;

use common::{Ledger, define, eventually, next_prompt, pay, pool, run, statuses, within};
use futures::{StreamExt, future::try_join_all};
use letta_agent::{
    CallStatus, Event, Permission, Runtime, Server,
    testing::{Gate, ModelRequest, Reply, TestServer},
};
use tap::Tap;

#[tokio::test]
async fn one_slot_is_shared_fairly_and_idle_conversations_give_back_their_tools() {
    let (model, letta) = (common::model().await, TestServer::start().await.unwrap());
    let (tap, dir) = (Tap::start(&letta).await, tempfile::tempdir().unwrap());
    let runtime = Runtime::builder("test")
        .state_dir(dir.path())
        .server(Server::remote(&tap.url).without_gateway().token(letta.token()))
        .provider(model.provider())
        .max_turns_in_flight(1)
        .registration_ttl(Duration::from_millis(1));
    let runtime = runtime.start().await.unwrap();
    let (ledger, mut prompts) = (Ledger::default(), runtime.interactions().connect().unwrap());
    let definition = define("support").tool(ledger.tool(), Permission::Ask).build().unwrap();
    let agent = runtime.open(definition).await.unwrap();
    let chats =
        try_join_all(["a", "b", "c", "d"].map(|key| agent.conversation(key))).await.unwrap();

    let gate = Gate::new();
    model.push([pay(1), Reply::new().and_wait(&gate).and_text("ok")]);
    let asking = chats[0].send("asks").await.unwrap();
    let unanswered = next_prompt(&mut prompts).await;
    assert_eq!(eventually(async || Some(tap.registered()).filter(|&count| count > 0)).await, 1);
    let mut turns = Vec::new();
    for (chat, text) in [(3, "first"), (3, "fourth"), (1, "second"), (2, "cancelled"), (2, "third")]
    {
        turns.push(chats[chat].send(text).await.unwrap());
    }
    within(gate.reached()).await;
    assert!(!within(turns.remove(3).cancel()).await.sent, "a waiting turn can leave the queue");
    assert_eq!(model.requests().len(), 2, "the one slot is taken");
    gate.open();
    within(try_join_all(turns.iter().map(|turn| turn.text()))).await.unwrap();
    // A conversation's second turn joins the queue when its first has ended.
    let asked: Vec<_> = model.requests().iter().map(ModelRequest::user_text).collect();
    assert_eq!(asked, ["asks", "first", "second", "third", "fourth"]);

    // Only the conversation that waits for a person keeps its tools.
    eventually(async || (tap.registered() == 1).then_some(())).await;
    assert!(unanswered.approve());
    assert_eq!(statuses(&within(asking.outcome()).await), [CallStatus::Succeeded]);

    model.push([pay(2)]);
    let approve = async { next_prompt(&mut prompts).await.approve() };
    let (again, _) = tokio::join!(run(&chats[1], "again"), approve);
    assert_eq!((statuses(&again), ledger.cents()), (vec![CallStatus::Succeeded], vec![1, 2]));
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn an_approved_turn_does_not_wait_for_all_that_were_sent_meanwhile() {
    let model = common::model().await;
    let runtime = pool::start_with(&model, |builder| builder.max_turns_in_flight(1)).await;
    let (ledger, mut prompts) = (Ledger::default(), runtime.interactions().connect().unwrap());
    let definition = define("support").tool(ledger.tool(), Permission::Ask).build().unwrap();
    let agent = runtime.open(definition).await.unwrap();
    let keys = ["asks", "busy", "first", "second", "third"];
    let chats = try_join_all(keys.map(|key| agent.conversation(key))).await.unwrap();

    let gate = Gate::new();
    model.push([pay(1), Reply::new().and_wait(&gate).and_text("ok")]);
    let mut turns = vec![chats[0].send("asks").await.unwrap()];
    let prompt = next_prompt(&mut prompts).await;
    for (chat, text) in chats.iter().zip(keys).skip(1) {
        turns.push(chat.send(text).await.unwrap());
    }
    within(gate.reached()).await;
    assert!(prompt.approve());
    while !matches!(within(turns[0].next()).await.unwrap(), Event::PromptClosed { .. }) {}
    gate.open();
    within(try_join_all(turns.iter().map(|turn| turn.text()))).await.unwrap();
    let asked: Vec<_> = model.requests().iter().map(ModelRequest::user_text).collect();
    assert_eq!(asked, ["asks", "busy", "first", "asks", "second", "third"]);
    runtime.shutdown().await.unwrap();
}
