use letta_agent::{
    CallStatus::*,
    Decision, ErrorKind, Input, Permission, Status,
    testing::{Gate, Reply},
};

use crate::{common::*, outcome_of};

#[tokio::test]
async fn a_turn_that_parked_a_call_never_invites_a_retry() {
    let ((model, runtime), ledger) = (pool::start().await, Ledger::default());
    let agent =
        runtime.open(define("desk").tool(ledger.tool(), Permission::Defer).build().unwrap());
    let (agent, mut parked) = (agent.await.unwrap(), 0);
    for step in 4..14 {
        let chat = agent.conversation(step.to_string()).await.unwrap();
        model.push([pay(1)]);
        runtime.cut_off_at(step);
        let live = run(&chat, Input::text("pay").key("k")).await;
        runtime.was_cut_off();
        let pending = agent.pending_approvals().await.unwrap();
        if pending.iter().any(|approval| approval.origin.conversation == chat.key()) {
            parked += usize::from(live.status == Status::Interrupted);
            assert!(!live.retryable && !outcome_of(&chat, "k").await.retryable, "{step}: {live:?}");
        }
    }
    assert!(parked >= 3, "{parked}");
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_failed_send_says_whether_its_turn_may_still_run() {
    let (model, runtime) = pool::start().await;
    // The first write of a turn lands, and the store answers neither it nor any later one.
    let fail = async |chat: &letta_agent::Conversation, input: Input| {
        runtime.cut_off_at(1);
        let error = chat.send(input).await.unwrap_err();
        assert!(runtime.was_cut_off());
        error
    };
    let plain = chat(&runtime, define("plain")).await;
    let error = fail(&plain, Input::text("never").key("k")).await;
    assert_eq!((error.turn_in_doubt(), error.is_retryable()), (Some("k"), true));
    assert!(plain.turn("k").await.unwrap().is_none() && model.requests().is_empty());

    let resuming = chat(&runtime, define("resuming").resume_after_crash()).await;
    let error = fail(&resuming, Input::text("one").key("k")).await;
    assert_eq!((error.turn_in_doubt(), error.is_retryable()), (Some("k"), true));
    assert_eq!(outcome_of(&resuming, "k").await.text, "ok");

    // With no key, making the same call again would send a second turn.
    let error = fail(&resuming, Input::text("two")).await;
    assert!(!error.is_retryable());
    let again = Input::text("two").key(error.turn_in_doubt().unwrap());
    assert_eq!(run(&resuming, again).await.text, "ok");
    assert_eq!(last_request(&model).user_texts(), ["one", "two"]);

    let refused = resuming.send(Input::text("three").budget(&letta_agent::Budget::tokens(0))).await;
    assert_eq!(refused.unwrap_err().turn_in_doubt(), None);
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn an_approved_call_that_has_not_run_is_listed() {
    let (model, ledger, gate, again) = (model().await, Ledger::default(), Gate::new(), Gate::new());
    let mut runtime =
        pool::start_with(&model, |builder| builder.shutdown_grace(std::time::Duration::ZERO)).await;
    let definition = define("desk").tool(ledger.tool(), Permission::Defer).build().unwrap();
    let agent = runtime.open(definition.clone()).await.unwrap();
    let chat = agent.conversation("main").await.unwrap();
    model.push([pay(1), pay(2), Reply::text("ok"), Reply::new().and_wait(&gate)]);
    let ids: Vec<_> = run(&chat, "pay")
        .await
        .tool_calls
        .into_iter()
        .filter_map(|call| call.approval_id)
        .collect();
    let busy = chat.send("wait").await.unwrap();
    let follow_up = agent.resolve(&ids[0], Decision::approved_by("Dana")).await.unwrap();
    assert_eq!(statuses(&within(follow_up.cancel()).await), [NotStarted]);
    within(gate.reached()).await;
    within(busy.cancel()).await;

    // The host stops while the other follow-up is queued.
    model.push([Reply::new().and_wait(&again)]);
    let busy = chat.send("wait").await.unwrap();
    within(again.reached()).await;
    drop(agent.resolve(&ids[1], Decision::approved_by("Dana")).await.unwrap());
    runtime.restart().await.unwrap();
    assert_eq!(busy.outcome().await.status, Status::Interrupted);
    let listed = async || -> Vec<_> {
        let turns = runtime.unfinished_turns().await.unwrap().into_iter();
        turns
            .filter_map(|turn| Some((turn.input().is_some(), turn.sent, turn.approval_id?)))
            .collect()
    };
    assert_eq!(listed().await, [(false, true, ids[0].clone()), (false, false, ids[1].clone())]);
    drop(runtime.open(definition).await.unwrap());
    eventually(async || (listed().await.len() == 1 && ledger.cents() == [2]).then_some(())).await;
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_turn_that_never_left_is_sent_again_with_its_subset_and_caps() {
    let ((model, runtime), ledger) = (pool::start().await, Ledger::default());
    let other = letta_agent::Tool::new("look", "Look", |(), _| async { Ok(()) });
    let desk = define("desk").tool(ledger.tool(), Permission::Allow).tool(other, Permission::Allow);
    let chat = chat(&runtime, desk).await;
    runtime.cut_off_at(2);
    assert!(!run(&chat, Input::text("pay").key("k").only_tools(["pay"]).max_steps(1)).await.sent);

    let [turn] = &runtime.unfinished_turns().await.unwrap()[..] else { panic!("one is listed") };
    model.push([pay(1)]);
    let outcome = run(&chat, turn.input().unwrap()).await;
    assert_eq!((outcome.key.as_str(), outcome.error.unwrap().kind()), ("k", ErrorKind::StepLimit));
    assert!(!last_request(&model).tool_names().contains(&"look"));
    runtime.shutdown().await.unwrap();
}
