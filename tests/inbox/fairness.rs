//! Work that waits holds up nobody else's.

use futures::StreamExt;
use letta_agent::{
    CallStatus, Event, Permission, Runtime, WorkKind,
    testing::{Gate, Reply, ScriptedModel},
};

use crate::{common::*, inbox, message, open_work, serve};

async fn post(runtime: &Runtime, tenant: &str, conversation: &str, text: &str) {
    runtime.inbox("desk", Some(tenant), conversation).unwrap().send(message(text)).await.unwrap();
}

#[tokio::test]
async fn tenants_take_turns() {
    let (model, gate) = (model().await, Gate::new());
    let runtime = pool::start_with(&model, |it| it.max_turns_in_flight(1)).await;
    let mut deliveries = serve(&runtime, define("desk")).await;
    model.push([Reply::new().and_wait(&gate).and_text("ok")]);
    for conversation in 0..8 {
        post(&runtime, "ann", &conversation.to_string(), "hello").await;
    }
    within(gate.reached()).await;
    let bob = runtime.open_for(define("desk").build().unwrap(), "bob").await.unwrap();
    let ann = runtime.open_for(define("desk").build().unwrap(), "ann").await.unwrap();
    for conversation in 0..8 {
        let chat = ann.conversation(conversation.to_string()).await.unwrap();
        eventually(async || chat.active_turns().await.unwrap().pop()).await;
    }
    bob.conversation("main").await.unwrap().send("from bob").await.unwrap();
    gate.open();
    for _ in 0..9 {
        deliveries.completed().await;
    }
    let place = model.requests().iter().position(|request| request.mentions("from bob"));
    assert!(place.is_some_and(|place| place <= 3), "{place:?}");
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
#[ignore = "slow"]
async fn new_tenants_hold_up_no_old_one() {
    const NEW: usize = 200;
    let (_model, runtime) = start().await;
    let mut deliveries = serve(&runtime, define("desk")).await;
    post(&runtime, "old", "main", "first").await;
    deliveries.completed().await;
    for tenant in 0..NEW {
        post(&runtime, &tenant.to_string(), "main", "hello").await;
    }
    let before = runtime.agents(None, 1_000).await.unwrap().items.len();
    post(&runtime, "old", "main", "second").await;
    while deliveries.completed().await.outcome.key != "second" {}
    let after = runtime.agents(None, 1_000).await.unwrap().items.len();
    assert!(before < NEW / 2 && after < before + 30, "{before} agents, and then {after}");
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn prompts_that_nobody_answers_hold_no_place() {
    // One tenant can have 512 seats.
    let count = if matrix::is_whole() { 520 } else { 3 };
    let script = |request: &letta_agent::testing::ModelRequest| match request.mentions("pay up") {
        true => pay(5),
        false => Reply::text("ok"),
    };
    let model = ScriptedModel::start(script).await.unwrap();
    let options = |it: letta_agent::RuntimeBuilder| {
        it.max_turns_in_flight(2).shutdown_grace(Default::default())
    };
    let runtime = letta_agent::testing::TestRuntime::start_with(&model, options).await.unwrap();
    let mut prompts = runtime.interactions().connect().unwrap();
    let mut deliveries =
        serve(&runtime, define("desk").tool(Ledger::default().tool(), Permission::Ask)).await;
    let mut open = Vec::new();
    for conversation in 0..count {
        inbox(&runtime, &conversation.to_string()).send("pay up").await.unwrap();
    }
    while open.len() < count {
        open.push(next_prompt(&mut prompts).await);
    }
    inbox(&runtime, "another").send("hello").await.unwrap();
    deliveries.completed().await;
    let running = open_work(&runtime).await.into_iter().filter(|it| it.kind == WorkKind::Running);
    assert!(running.count() >= count);
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_turn_that_waits_for_anothers_effect_says_so() {
    let ((model, runtime), ledger) = (pool::start().await, Ledger::default());
    let mut prompts = runtime.interactions().connect().unwrap();
    let tool = ledger.tool().once_per(|_: Payment| "order".to_owned());
    let agent =
        runtime.open(define("desk").tool(tool, Permission::Ask).build().unwrap()).await.unwrap();
    model.push([pay(5), pay(5)]);
    let first = agent.conversation("a").await.unwrap().send("pay").await.unwrap();
    let prompt = next_prompt(&mut prompts).await;
    let mut second = agent.conversation("b").await.unwrap().send("pay").await.unwrap();
    let reason = loop {
        if let Event::Waiting { reason, .. } = within(second.next()).await.unwrap() {
            break reason;
        }
    };
    assert!(reason.contains("another conversation"), "{reason}");
    assert!(prompt.approve());
    for turn in [first, second] {
        assert_eq!(statuses(&within(turn.outcome()).await), [CallStatus::Succeeded]);
    }
    assert_eq!(ledger.cents(), [5]);
    runtime.shutdown().await.unwrap();
}
