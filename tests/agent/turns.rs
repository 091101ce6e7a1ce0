use std::time::Duration;

use futures::StreamExt;
use letta_agent::{
    CallStatus, ErrorKind, Event, Input, Limits, Message, Permission, Role, Status, Tool,
    testing::{Gate, Reply, TestRuntime},
};
use serde_json::json;

use crate::common::*;

#[tokio::test]
async fn a_turn_runs_past_its_approval_and_keeps_reasoning_out_of_the_reply() {
    let (model, runtime) = pool::start().await;
    let ledger = Ledger::default();
    let chat = chat(&runtime, define("desk").tool(ledger.tool(), Permission::Ask)).await;
    let mut prompts = runtime.interactions().connect().unwrap();
    model.push([
        Reply::new()
            .and_reasoning("hmm")
            .and_text("One moment.")
            .and_call("pay", json!({"cents": 5}))
            .usage(10, 4, 3),
        Reply::new().and_reasoning("so").and_text("Paid").and_text(" it.").usage(20, 6, 2),
    ]);

    let turn = chat.send(Input::text("Pay five").key("t-1")).await.unwrap();
    assert!(next_prompt(&mut prompts).await.approve());
    let outcome = within(turn.outcome()).await;
    // Read only now, as the slowest of readers would.
    let events: Vec<_> = turn.collect().await;

    assert_eq!(
        (outcome.status, outcome.text.as_str()),
        (Status::Completed, "One moment.\n\nPaid it.")
    );
    assert_eq!(ledger.cents(), [5]);
    assert_eq!(last_request(&model).tool_results(), ["paid 5"]);
    let usage = outcome.usage;
    assert_eq!(
        (usage.steps, usage.input_tokens, usage.cached_input_tokens, usage.output_tokens),
        (2, 30, 10, 5)
    );
    let kinds: Vec<_> =
        events.iter().map(|event| json!(event)["type"].as_str().unwrap().to_owned()).collect();
    let expected = "reasoning text usage tool_call prompt_opened prompt_closed tool_result reasoning text text usage";
    assert_eq!(kinds.join(" "), expected);
    let mut shown = Message::new(Role::Assistant);
    events.iter().for_each(|event| shown.apply(event));
    assert_eq!(shown.parts, outcome.message.parts);
    assert_eq!(serde_json::from_value::<Vec<Event>>(json!(events)).unwrap(), events);
    assert_eq!(serde_json::from_value::<Event>(json!({"type": "newer"})).unwrap(), Event::Other);
    assert_eq!(serde_json::from_value::<letta_agent::Outcome>(json!(outcome)).unwrap(), outcome);
    runtime.shutdown().await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn sends_queue_in_order_and_a_dropped_turn_runs_on() {
    let (model, runtime) = pool::start().await;
    let agent = runtime.open(define("desk").build().unwrap()).await.unwrap();
    let (chat, other) =
        (agent.conversation("a").await.unwrap(), agent.conversation("b").await.unwrap());
    let gate = Gate::new();
    model.push([Reply::text("first").and_wait(&gate)]);

    drop(chat.send(Input::text("one").key("1")).await.unwrap());
    let second = chat.send("two").await.unwrap();
    let withdrawn = chat.send(Input::text("never").key("3")).await.unwrap();
    let fourth = chat.send("four").await.unwrap();
    within(gate.reached()).await;
    assert_eq!(chat.active_turns().await.unwrap().len(), 4);
    let cancelled = within(withdrawn.cancel()).await;
    assert_eq!((cancelled.status, cancelled.sent), (Status::Cancelled, false));
    assert_eq!(run(&other, "elsewhere").await.text, "ok");
    gate.open();

    assert_eq!(
        (within(second.text()).await.unwrap(), within(fourth.text()).await.unwrap()),
        ("ok".into(), "ok".into())
    );
    assert_eq!(last_request(&model).user_texts(), ["one", "two", "four"]);
    assert_eq!(chat.turn("1").await.unwrap().unwrap().text().await.unwrap(), "first");
    assert_eq!(run(&chat, Input::text("never").key("3")).await, cancelled);
    assert_eq!(model.requests().len(), 4);
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_cancel_at_any_point_leaves_the_conversation_usable_and_the_next_reply_clean() {
    let (model, runtime) = pool::start().await;
    let (ledger, running) = (Ledger::default(), Gate::new());
    let wait = Tool::with_state(
        "wait",
        "Wait",
        (running.clone(), ledger.clone()),
        |(gate, ledger), (), cx| async move {
            ledger.enter(0, cx);
            gate.pass().await;
            Ok("late result")
        },
    );
    let chat = chat(
        &runtime,
        define("desk").tool(ledger.tool(), Permission::Ask).tool(wait, Permission::Allow),
    )
    .await;
    let mut prompts = runtime.interactions().connect().unwrap();
    let letta_id = chat.info().await.unwrap().letta_id;
    let endless = || {
        (0..2000).fold(Reply::new(), |reply, _| {
            reply.and_text("late ").and_delay(Duration::from_millis(20))
        })
    };

    model.push([pay(1)]);
    let turn = chat.send("during an approval").await.unwrap();
    let prompt = next_prompt(&mut prompts).await;
    let outcome = within(turn.cancel()).await;
    within(prompt.withdrawn()).await;
    assert!(!prompt.approve());
    assert_eq!(
        (outcome.status, statuses(&outcome)),
        (Status::Cancelled, vec![CallStatus::NotStarted])
    );
    assert_eq!(turn.text().await.unwrap_err().kind(), ErrorKind::Cancelled);
    assert_eq!(run(&chat, "next").await.text, "ok");

    model.push([Reply::call("wait", json!({}))]);
    let turn = chat.send("during a tool").await.unwrap();
    within(running.reached()).await;
    assert_eq!(statuses(&within(turn.cancel()).await), [CallStatus::Unknown]);
    assert!(ledger.contexts()[0].is_cancelled());
    running.open();
    assert_eq!(run(&chat, "next").await.text, "ok");
    assert!(
        last_request(&model).reminders().contains("wait {} started, and its effect is unknown")
    );

    model.push([endless()]);
    let mut turn = chat.send("during the stream").await.unwrap();
    within(turn.next()).await;
    let outcome = within(turn.cancel()).await;
    assert!(outcome.status == Status::Cancelled && outcome.text.starts_with("late"), "{outcome:?}");
    assert_eq!(run(&chat, "next").await.text, "ok");
    assert!(!last_request(&model).reminders().contains("cut short"), "the note is given once");

    for _ in 0..3 {
        assert_eq!(
            within(chat.send("at once").await.unwrap().cancel()).await.status,
            Status::Cancelled
        );
    }
    assert_eq!(run(&chat, "next").await.text, "ok");
    assert_eq!(ledger.cents(), [0]);
    assert_eq!(
        chat.info().await.unwrap().letta_id,
        letta_id,
        "Letta confirmed, so there was no fork"
    );
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_failed_turn_and_its_error_agree_on_whether_to_retry() {
    let (model, runtime) = pool::start().await;
    let chat =
        chat(&runtime, define("desk").tool(Ledger::default().tool(), Permission::Allow)).await;
    let outage = || Reply::error(503, "Overloaded").retry_after(Duration::from_secs(3600));
    for (key, replies, retryable) in [
        ("outage", vec![outage()], true),
        ("outage after a payment", vec![pay(1), outage()], false),
    ] {
        model.push(replies);
        // The second time, it is the recorded outcome.
        for _ in 0..2 {
            let outcome = run(&chat, Input::text("pay").key(key)).await;
            assert_eq!((outcome.status, outcome.retryable), (Status::Failed, retryable), "{key}");
            assert_eq!(outcome.into_result().unwrap_err().is_retryable(), retryable, "{key}");
        }
    }
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_hung_model_hits_the_idle_limit_and_the_conversation_goes_on_in_a_fork() {
    let (model, runtime) = start_unguarded().await;
    let limits = Limits::default().idle_timeout(LIMIT).cancel_timeout(Duration::from_millis(500));
    let chat = chat(&runtime, define("desk").limits(limits)).await;
    assert_eq!(run(&chat, "remember this").await.text, "ok");
    let before = chat.info().await.unwrap().letta_id;
    let never = Gate::new();
    model.push([Reply::text("so far").and_wait(&never).and_text(" and late")]);

    let mut turn = chat.send("hang").await.unwrap();
    within(turn.next()).await;
    skip(LIMIT).await;
    let outcome = within(turn.outcome()).await;
    assert_eq!(
        (outcome.status, outcome.text.as_str(), outcome.retryable),
        (Status::Failed, "so far", true)
    );
    assert_eq!(outcome.error.unwrap().kind(), ErrorKind::Timeout);

    assert_eq!(run(&chat, "next").await.text, "ok");
    assert_ne!(chat.info().await.unwrap().letta_id, before);
    assert_eq!(last_request(&model).user_texts(), ["remember this", "hang", "next"]);
    never.open();
    assert_eq!(run(&chat, "again").await.text, "ok");
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn the_total_limit_stops_a_stream_but_not_the_wait_for_a_person() {
    let (model, runtime) = start().await;
    let (ledger, limits) =
        (Ledger::default(), Limits::default().total_timeout(LIMIT).idle_timeout(LIMIT));
    let chat =
        chat(&runtime, define("desk").limits(limits).tool(ledger.tool(), Permission::Ask)).await;
    let mut prompts = runtime.interactions().connect().unwrap();

    model.push([(0..2000)
        .fold(Reply::new(), |reply, _| reply.and_text(".").and_delay(Duration::from_millis(50)))]);
    let mut turn = chat.send("go on").await.unwrap();
    within(turn.next()).await;
    skip(LIMIT).await;
    let error = within(turn.outcome()).await.error.unwrap();
    assert!(
        error.kind() == ErrorKind::Timeout && error.to_string().contains("total_timeout"),
        "{error}"
    );

    model.push([pay(1)]);
    let turn = chat.send("pay").await.unwrap();
    let prompt = next_prompt(&mut prompts).await;
    skip(LIMIT).await;
    assert!(prompt.approve());
    assert_eq!(within(turn.outcome()).await.status, Status::Completed);
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_model_error_keeps_finished_tools_and_a_retry_drops_the_cut_text() {
    let model = model().await;
    let with_key = |builder: letta_agent::RuntimeBuilder| {
        builder.provider(model.provider().api_key("sk-very-secret"))
    };
    let runtime = TestRuntime::start_with(&model, with_key).await.unwrap();
    let ledger = Ledger::default();
    let chat = chat(&runtime, define("desk").tool(ledger.tool(), Permission::Allow)).await;

    model.push([pay(7), Reply::error(400, "bad request from sk-very-secret")]);
    let outcome = run(&chat, "pay").await;
    assert_eq!((outcome.status, outcome.retryable), (Status::Failed, false));
    assert_eq!(outcome.tool_calls[0].output.as_deref(), Some("paid 7"));
    let error = outcome.error.unwrap();
    assert_eq!(error.kind(), ErrorKind::Model);
    assert!(error.to_string().contains("bad request from [redacted]"), "{error}");

    let heard = Gate::new();
    model.push([Reply::text("half an ans").and_wait(&heard).and_cut(), Reply::text("whole")]);
    let turn = chat.send("again").await.unwrap();
    within(turn.clone().next()).await;
    heard.open();
    let outcome = within(turn.outcome()).await;
    assert_eq!((outcome.text.as_str(), outcome.message.text().as_str()), ("whole", "whole"));
    let events: Vec<_> = turn.collect().await;
    assert!(events.iter().any(
        |event| matches!(event, Event::Retry { discarded, .. } if discarded == "half an ans")
    ));
    assert!(last_request(&model).mentions("finished with the result: paid 7"));
    assert_eq!(ledger.cents(), [7]);
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn shutdown_lets_turns_finish_within_the_grace_period_and_interrupts_the_rest() {
    let model = model().await;
    let mut runtime =
        TestRuntime::start_with(&model, |builder| builder.shutdown_grace(LIMIT)).await.unwrap();
    let definition =
        define("desk").tool(Ledger::default().tool(), Permission::Ask).build().unwrap();
    let agent = runtime.open(definition.clone()).await.unwrap();
    let (quick, waiting) =
        (agent.conversation("quick").await.unwrap(), agent.conversation("waiting").await.unwrap());
    let mut prompts = runtime.interactions().connect().unwrap();
    let gate = Gate::new();
    model.push([pay(1), Reply::text("in time").and_wait(&gate)]);
    let interrupted = waiting.send(Input::text("pay").key("open").context("who")).await.unwrap();
    let _prompt = next_prompt(&mut prompts).await;
    let queued = waiting.send(Input::text("behind").key("queued")).await.unwrap();
    let finishing = quick.send("hurry").await.unwrap();
    within(gate.reached()).await;

    let (first, second, refused) = tokio::join!(runtime.shutdown(), runtime.shutdown(), async {
        gate.open();
        let refused = quick.send("too late").await;
        within(finishing.outcome()).await;
        skip(LIMIT).await;
        refused
    });
    assert_eq!((first, second, refused.unwrap_err().kind()), (Ok(()), Ok(()), ErrorKind::ShutDown));
    assert_eq!(finishing.text().await.unwrap(), "in time");
    let (interrupted, queued) = (interrupted.outcome().await, queued.outcome().await);
    assert_eq!((interrupted.status, interrupted.sent), (Status::Interrupted, true));
    assert_eq!((queued.status, queued.sent), (Status::Interrupted, false));
    assert!(within(prompts.next()).await.is_none());

    runtime.restart().await.unwrap();
    let unfinished = runtime.unfinished_turns().await.unwrap();
    let listed: Vec<_> = unfinished
        .iter()
        .map(|turn| (turn.origin.turn.as_str(), turn.text.as_str(), turn.sent))
        .collect();
    assert_eq!(listed, [("open", "pay", true), ("queued", "behind", false)]);
    assert_eq!(unfinished[0].origin.context, "who");
    let waiting = runtime.open(definition).await.unwrap().conversation("waiting").await.unwrap();
    assert_eq!(run(&waiting, Input::text("pay").key("open")).await, interrupted);
    assert_eq!(run(&waiting, Input::text("behind").key("queued")).await.text, "ok");
    runtime.dismiss(&unfinished[0]).await.unwrap();
    assert_eq!(runtime.unfinished_turns().await.unwrap(), []);
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_tool_that_outlasts_the_shutdown_is_unknown() {
    let (model, running) = (model().await, Gate::new());
    let runtime = TestRuntime::start_with(&model, |builder| builder.shutdown_grace(Duration::ZERO));
    let mut runtime = runtime.await.unwrap();
    let wait = Tool::with_state("wait", "", running.clone(), |gate, (), _| async move {
        gate.pass().await;
        Ok("late")
    });
    let desk = || define("desk").tool(wait.clone(), Permission::Allow);
    let input = Input::text("wait").key("ticket");
    model.push([Reply::call("wait", json!({}))]);
    let turn = chat(&runtime, desk()).await.send(input.clone()).await.unwrap();
    within(running.reached()).await;

    runtime.restart().await.unwrap();
    let outcome = within(turn.clone().outcome()).await;
    assert_eq!((outcome.status, outcome.retryable), (Status::Interrupted, false));
    assert_eq!(statuses(&outcome), [CallStatus::Unknown]);
    assert_eq!(run(&chat(&runtime, desk()).await, input).await, outcome);
    runtime.shutdown().await.unwrap();
}
