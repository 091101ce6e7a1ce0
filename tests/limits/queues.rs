//! Full queues, and the backlog that a crash leaves.

use std::fs;

use letta_agent::{
    Conversation, Decision, ErrorKind, Input, Limits, Permission, Status,
    testing::{Gate, Reply, TestRuntime},
};
use serde_json::Value;
use sha2::{Digest, Sha256};

use crate::common::*;

async fn assert_full(chat: &Conversation, option: &str) {
    for input in [Input::text("more"), Input::text("more").key("refused")] {
        let error = within(chat.send(input)).await.unwrap_err();
        assert_eq!(
            (error.kind(), error.is_retryable(), error.owner()),
            (ErrorKind::Busy, true, None)
        );
        assert!(error.to_string().contains(option), "{error}");
    }
    assert!(chat.turn("refused").await.unwrap().is_none());
}

#[tokio::test]
async fn a_full_queue_refuses_only_new_messages() {
    let (model, gate, ledger) = (model().await, Gate::new(), Ledger::default());
    let runtime = TestRuntime::start_with(&model, |it| it.max_queued_turns(3)).await.unwrap();
    let desk = define("desk").tool(ledger.tool(), Permission::Defer);
    let desk = desk.limits(Limits::default().max_queued_turns(2)).build().unwrap();
    let agent = runtime.open(desk).await.unwrap();
    let (chat, other) =
        (agent.conversation("a").await.unwrap(), agent.conversation("b").await.unwrap());
    let keyed = |key: &str| Input::text("hello").key(key);
    model.push([pay(7)]);
    let ended = run(&chat, keyed("ended")).await;

    let wait = || Reply::new().and_wait(&gate).and_text("ok");
    model.push([wait(), wait()]);
    let mut turns =
        vec![chat.send(keyed("first")).await.unwrap(), chat.send(keyed("second")).await.unwrap()];
    assert_full(&chat, "Limits::max_queued_turns").await;
    turns.push(other.send("third").await.unwrap());
    assert_full(&other, "RuntimeBuilder::max_queued_turns").await;

    assert_eq!(run(&chat, keyed("ended")).await, ended);
    turns.push(chat.send(keyed("second")).await.unwrap());
    let approval = agent.pending_approvals().await.unwrap().remove(0);
    turns.push(agent.resolve(&approval.id, Decision::approved_by("ann")).await.unwrap());
    let active = chat.active_turns().await.unwrap();
    assert_eq!((active.len(), active[0].key(), active[1].key()), (3, "first", "second"));

    gate.open();
    for turn in turns {
        assert_eq!(within(turn.outcome()).await.status, Status::Completed);
    }
    assert_eq!(ledger.cents(), [7]);
    assert_eq!(run(&chat, keyed("refused")).await.text, "ok");
    runtime.shutdown().await.unwrap();
}

/// `LETTA_AGENT_BACKLOG` sets its size.
#[tokio::test]
async fn a_backlog_over_the_limits_that_the_first_release_left_is_freed() {
    const JOURNAL: &str = include_str!(
        "../fixtures/v1/records/pending/desk/c071cf5f5ed6f884cc70155b6f05f755/d36be6494248ee06ac18f38ea1119dfe.jsonl"
    );
    let size = std::env::var("LETTA_AGENT_BACKLOG").map_or(300, |size| size.parse().unwrap());
    let model = model().await;
    let mut runtime = TestRuntime::start_with(&model, |it| it.max_queued_turns(10)).await.unwrap();
    let open = async |runtime: &TestRuntime| {
        let agent = runtime.open(define("desk").build().unwrap()).await.unwrap();
        agent.conversation("running").await.unwrap()
    };
    open(&runtime).await;
    runtime.shutdown().await.unwrap();
    let dir = runtime.state_dir().join("records/pending/desk/c071cf5f5ed6f884cc70155b6f05f755");
    fs::create_dir_all(&dir).unwrap();
    let mut journal: Value = serde_json::from_str(JOURNAL).unwrap();
    for key in (0..size).map(|number| format!("turn-{number}")) {
        let name: String =
            Sha256::digest(&key)[..16].iter().map(|byte| format!("{byte:02x}")).collect();
        journal["data"]["queued"]["key"] = key.into();
        fs::write(dir.join(name + ".jsonl"), format!("{journal}\n")).unwrap();
    }

    runtime.restart().await.unwrap();
    let chat = open(&runtime).await;
    assert_eq!(run(&chat, Input::text("Pay one").key("turn-7")).await.text, "ok");
    let unfinished = runtime.unfinished_turns().await.unwrap();
    assert_eq!((unfinished.len(), model.requests().len()), (size - 1, 1));
    assert!(unfinished.iter().all(|turn| !turn.sent && turn.origin.turn != "turn-7"));
    runtime.shutdown().await.unwrap();
}
