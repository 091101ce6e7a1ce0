//! Turns on a host's own store that misbehaves.

use letta_agent::{
    CallStatus, ErrorKind, Input, Permission, StateStore, Status,
    testing::{Gate, Reply},
};

use crate::common::{
    store::Write,
    unreliable::{Mishap, Unreliable},
    *,
};

#[tokio::test]
async fn a_write_that_lands_late_wipes_no_journal() {
    let ((model, runtime, store), gate) = (Unreliable::start(true, |it| it).await, Gate::new());
    let chat = chat(&runtime, define("desk")).await;
    model.push([Reply::new().and_wait(&gate).and_text("first")]);
    let first = chat.send("keeps the lease").await.unwrap();
    within(gate.reached()).await;

    store.hook.plan("ticket", Mishap::Lag);
    let input = Input::text("once").key("ticket");
    for _ in 0..2 {
        let error = chat.send(input.clone()).await.unwrap_err();
        assert_eq!((error.kind(), error.is_retryable()), (ErrorKind::StoreUnavailable, true));
    }
    gate.open();
    assert_eq!(within(first.outcome()).await.status, Status::Interrupted);

    let retried = chat.send(input).await.unwrap();
    let Write { lease, key, entry, .. } = store.hook.lagging.lock().unwrap().take().unwrap();
    let late = store.files.put(&lease, &key, &entry).await;
    assert_eq!(late.unwrap_err().kind(), ErrorKind::LeaseLost);
    assert_eq!(within(retried.text()).await.unwrap(), "ok");
    assert_eq!(last_request(&model).user_texts(), ["keeps the lease", "once"]);
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn an_inbox_names_the_input_that_it_may_have_stored() {
    let (_model, runtime, store) = Unreliable::start(true, |it| it).await;
    let inbox = runtime.inbox("desk", None, "main").unwrap();
    store.hook.plan("put inbox/", Mishap::Lag);
    let error = inbox.send("once").await.unwrap_err();
    let Write { entry, .. } = store.hook.lagging.lock().unwrap().take().unwrap();
    assert!(entry.contains(error.turn_in_doubt().unwrap()) && !error.is_retryable());
    assert_eq!(inbox.send("").await.unwrap_err().turn_in_doubt(), None);
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_store_that_panics_interrupts_the_turn_and_frees_no_key() {
    let ((model, runtime, store), ledger) =
        (Unreliable::start(true, |it| it).await, Ledger::default());
    let chat = chat(&runtime, define("desk").tool(ledger.tool(), Permission::Allow)).await;
    store.hook.plan("tool_result", Mishap::Panic);
    model.push([pay(5)]);
    let input = Input::text("pay").key("ticket");

    let seen = run(&chat, input.clone()).await;
    assert_eq!((seen.status, seen.sent, seen.retryable), (Status::Interrupted, true, false));
    let recorded = run(&chat, input).await;
    assert_eq!((statuses(&recorded), ledger.cents()), (vec![CallStatus::Unknown], vec![5]));
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_store_that_panics_at_any_step_sends_nothing_twice() {
    let (model, runtime, store) = Unreliable::start(false, |it| it).await;
    let chat = chat(&runtime, define("desk")).await;
    // The writes that admit, mark and settle a turn.
    for (word, status) in [
        ("\"queued\"", Status::Completed),
        ("\"sending\"", Status::Completed),
        ("\"outcome\"", Status::Interrupted),
    ] {
        store.hook.plan(word, Mishap::Panic);
        let input = Input::text("once").key(word.to_uppercase());
        if let Ok(turn) = chat.send(input.clone()).await {
            assert_eq!(within(turn.outcome()).await.status, Status::Interrupted, "{word}");
        }
        assert!(!store.hook.has_plans(), "{word} was never written");
        let outcome = run(&chat, input).await;
        assert_eq!((outcome.status, model.take_requests().len()), (status, 1), "{word}");
    }
    assert_eq!(run(&chat, "next").await.text, "ok");
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_recovery_that_panics_is_made_again_before_its_key_is_taken() {
    let (model, runtime, store) = Unreliable::start(true, |it| it.max_turns_in_flight(1)).await;
    let agent = runtime.open(define("desk").build().unwrap()).await.unwrap();
    let (chat, other) =
        (agent.conversation("main").await.unwrap(), agent.conversation("other").await.unwrap());
    let (first, slot) = (Gate::new(), Gate::new());
    model.push([
        Reply::new().and_wait(&first).and_text("ok"),
        Reply::new().and_wait(&slot).and_text("ok"),
    ]);
    let input = Input::text("once").key("ticket");
    let unsettled = chat.send(input.clone()).await.unwrap();
    within(first.reached()).await;
    // One takes the only slot, and the other keeps the lease while it waits for that.
    let _ahead = other.send("ahead").await.unwrap();
    let behind = chat.send("behind").await.unwrap();
    store.hook.plan("put turns/", Mishap::DiskFull);
    first.open();
    assert_eq!(within(unsettled.outcome()).await.status, Status::Interrupted);
    within(slot.reached()).await;

    store.hook.plan("put turns/", Mishap::Panic);
    chat.send(input.clone()).await.unwrap_err();
    let again = chat.send(input).await.unwrap();
    slot.open();
    assert_eq!(within(again.outcome()).await.status, Status::Interrupted);
    within(behind.text()).await.unwrap();
    assert_eq!(last_request(&model).user_texts(), ["once", "behind"]);
    runtime.shutdown().await.unwrap();
}
