use std::time::Duration;

use futures::StreamExt;
use letta_agent::{
    AgentDefinitionBuilder, Budget,
    CallStatus::*,
    ErrorKind, Event, Image, Input, Limits, Message, Permission, Role, RunOptions, Status, Tool,
    testing::{Gate, ModelRequest, Reply, ScriptedModel, TestRuntime},
};
use serde_json::json;

use crate::{common::*, history, once, outcome_of};

fn desk(tool: Tool, permission: Permission) -> AgentDefinitionBuilder {
    define("desk").tool(tool, permission).resume_after_crash()
}

/// A runtime whose shutdown cuts its turns off at once.
async fn impatient(model: &ScriptedModel) -> TestRuntime {
    let with_vision =
        |builder: letta_agent::RuntimeBuilder| builder.provider(model.vision_provider());
    TestRuntime::start_with(model, |builder| with_vision(builder).shutdown_grace(Duration::ZERO))
        .await
        .unwrap()
}

/// Pays the amount that the user names, and asks again after any crash that hid the result.
fn forgetful(request: &ModelRequest) -> Reply {
    let cents = request.user_texts().pop().unwrap().parse().unwrap();
    let is_in_note = request.reminders().contains("What became of your call");
    let has_result = request.mentions(&format!("paid {cents}")) && !is_in_note;
    match has_result || !request.tool_results().is_empty() {
        true => Reply::text("Done."),
        false => pay(cents),
    }
}

#[tokio::test]
#[ignore = "slow"]
async fn a_turn_that_is_cut_off_at_any_step_finishes_with_one_effect() {
    let model = ScriptedModel::start(forgetful).await.unwrap();
    let runtime = pool::start_with(&model, |builder| builder).await;
    let mut prompts = runtime.interactions().connect().unwrap();
    tokio::spawn(
        async move { while prompts.next().await.map(|prompt| prompt.approve()).is_some() {} },
    );
    for is_named in [false, true] {
        let ledger = Ledger::default();
        let tool = ledger.checking(ledger.tool().timeout(Duration::from_secs(1)));
        let tool = if is_named { once(tool) } else { tool };
        let agent =
            runtime.open_for(desk(tool, Permission::Ask).build().unwrap(), is_named.to_string());
        let agent = agent.await.unwrap();
        for step in 0.. {
            let chat = agent.conversation(step.to_string()).await.unwrap();
            let cents = 1000 + 100 * step as u32;
            let input = Input::text(cents.to_string()).key("k");
            runtime.cut_off_at(step);
            let first = match chat.send(input.clone()).await {
                Ok(turn) => Some(within(turn.outcome()).await),
                Err(_) => None,
            };
            let was_cut_off = runtime.was_cut_off();
            let outcome = run(&chat, input).await;

            let found = (outcome.status, statuses(&outcome), outcome.text.as_str());
            assert_eq!(found, (Status::Completed, vec![Succeeded], "Done."), "{step}: {outcome:?}");
            assert!(
                first.is_none_or(|first| first == outcome || first.will_resume && !first.retryable)
            );
            assert_eq!(ledger.cents().iter().filter(|paid| **paid == cents).count(), 1, "{step}");
            assert_eq!(last_request(&model).user_texts(), [cents.to_string()]);
            let shown = history(&chat).await;
            let calls: Vec<_> =
                shown.iter().flat_map(Message::tool_calls).map(|call| call.status).collect();
            assert_eq!(
                (shown.len(), calls, shown[1].text()),
                (2, vec![Succeeded], "Done.".into()),
                "{step}: {shown:#?}"
            );
            assert_eq!(chat.transcript().await.unwrap().unwrap().turns.len(), 1);
            if !was_cut_off {
                assert!(step > 12, "only {step} steps");
                break;
            }
        }
    }
    assert_eq!(runtime.unfinished_turns().await.unwrap(), []);
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
#[ignore = "slow"]
async fn after_a_shutdown_turns_go_on_by_themselves_in_order_with_all_that_they_carried() {
    let (model, ledger, gate) = (model().await, Ledger::default(), Gate::new());
    let mut runtime = impatient(&model).await;
    let look = Tool::new("look", "Look", |(), _| async { Ok("seen") });
    let definition = desk(ledger.tool(), Permission::Allow).tool(look, Permission::Allow);
    let definition = definition.model(ScriptedModel::VISION_MODEL).build().unwrap();
    let chat = runtime.open(definition.clone()).await.unwrap().conversation("main").await.unwrap();
    let picture = Image::from_bytes(include_bytes!("../../docs/console.png").to_vec()).unwrap();
    model.push([
        Reply::text("Paying.").and_call("pay", json!({"cents": 1})).usage(10, 0, 5),
        Reply::text("It is").and_wait(&gate),
    ]);
    let mut first = chat.send(Input::text("first").key("1")).await.unwrap();
    let second = Input::text("second").with_image(picture).key("2").only_tools(["pay"]).context(7);
    let second = chat.send(second.returning::<u8>()).await.unwrap();
    let third = Input::text("third").key("3").budget(&Budget::tokens(50));
    drop(chat.send(third).await.unwrap());
    while !first.message().text().ends_with("It is") {
        within(first.next()).await;
    }

    runtime.restart().await.unwrap();
    for left in [first.outcome().await, second.outcome().await] {
        assert_eq!(
            (left.status, left.will_resume, left.retryable, left.sent),
            (Status::Interrupted, true, false, true)
        );
        assert!(!left.error.unwrap().is_retryable());
    }
    assert_eq!(runtime.unfinished_turns().await.unwrap(), []);
    model.take_requests();
    model.push([
        Reply::text("It is paid.").usage(20, 0, 1),
        pay(2),
        Reply::call("submit_result", json!({"value": 3})),
        Reply::text("Three."),
        pay(3).usage(60, 0, 1),
    ]);
    drop(runtime.open(definition.clone()).await.unwrap());
    eventually(async || (model.requests().len() == 5).then_some(())).await;

    let chat = runtime.open(definition).await.unwrap().conversation("main").await.unwrap();
    let first = outcome_of(&chat, "1").await;
    assert_eq!(
        (first.text.as_str(), statuses(&first)),
        ("Paying.\n\nIt is paid.", vec![Succeeded])
    );
    assert_eq!((first.usage.input_tokens, first.usage.steps), (30, 2));
    assert_eq!(outcome_of(&chat, "2").await.value, Some(json!(3)));
    assert_eq!(outcome_of(&chat, "3").await.error.unwrap().kind(), ErrorKind::TokenLimit);
    assert_eq!((ledger.cents(), ledger.contexts()[1].context()), (vec![1, 2], &json!(7)));
    let requests = model.requests();
    assert_eq!(requests[0].user_texts(), ["first"]);
    assert!(
        requests[1].json().to_string().contains("data:image/")
            && !requests[1].tool_names().contains(&"look")
    );
    let shown = history(&chat).await;
    assert_eq!((shown[1].text(), shown[2].role), (first.message.text(), Role::User));
    assert_eq!(chat.transcript().await.unwrap().unwrap().turns.len(), 3);
    runtime.shutdown().await.unwrap();
}

#[cfg(target_os = "linux")]
#[tokio::test]
#[ignore = "slow"]
async fn a_live_handle_keeps_streaming_through_a_restart_of_letta() {
    let (model, ledger, gate) = (model().await, Ledger::default(), Gate::new());
    let mut server = letta_agent::testing::TestServer::start().await.unwrap();
    let remote = server.remote().without_gateway();
    let runtime = TestRuntime::start_with(&model, |builder| builder.server(remote)).await.unwrap();
    let slow = Tool::with_state(
        "pay",
        "Pay",
        (ledger.clone(), gate.clone()),
        |(ledger, gate), Payment { cents }, cx| async move {
            gate.pass().await;
            ledger.enter(cents, cx);
            Ok("paid")
        },
    );
    let chat = chat(&runtime, desk(slow.timeout(PATIENCE), Permission::Allow)).await;
    let streaming = Gate::new();
    model.push([
        Reply::text("Let me").and_wait(&streaming),
        pay(1),
        pay(1),
        pay(1),
        Reply::text("Paid twice."),
    ]);
    let mut turn = chat.send("pay twice").await.unwrap();
    within(turn.next()).await;

    server.restart().await.unwrap();
    let Some(Event::Retry { attempt: 1, discarded, .. }) = within(turn.next()).await else {
        panic!("the text should be taken back")
    };
    assert_eq!(discarded, "Let me");
    // The tool has no way to check its effect, so it is left to finish.
    within(gate.reached()).await;
    server.restart().await.unwrap();
    gate.open();

    let outcome = within(turn.outcome()).await;
    assert_eq!((outcome.text.as_str(), statuses(&outcome)), ("Paid twice.", vec![Succeeded; 2]));
    assert_eq!(
        ledger.cents(),
        [1, 1],
        "the first repeat gets the recorded result, and the second runs"
    );
    assert_eq!(last_request(&model).user_texts(), ["pay twice"]);
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn an_open_prompt_comes_back_and_waits_for_a_renderer() {
    let (model, ledger) = (model().await, Ledger::default());
    let mut runtime = impatient(&model).await;
    let desk = || desk(ledger.tool(), Permission::Ask);
    let mut prompts = runtime.interactions().connect().unwrap();
    model.push([pay(5)]);
    drop(chat(&runtime, desk()).await.send(Input::text("pay").key("k")).await.unwrap());
    let before = next_prompt(&mut prompts).await;

    runtime.restart().await.unwrap();
    let chat = chat(&runtime, desk()).await;
    let mut turn = chat.turn("k").await.unwrap().unwrap();
    while !matches!(within(turn.next()).await, Some(Event::Retry { .. })) {}
    skip(Duration::from_secs(10)).await;
    let mut prompts = runtime.interactions().connect().unwrap();
    let again = next_prompt(&mut prompts).await;
    assert_eq!(again.request().kind, before.request().kind);
    assert!(again.approve());

    assert_eq!(
        (statuses(&within(turn.outcome()).await), ledger.cents()),
        (vec![Succeeded], vec![5])
    );
    assert!(last_request(&model).reminders().contains("finished with the result: paid 5"));
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_turn_that_is_cancelled_too_old_or_no_longer_meant_to_never_resumes() {
    let (model, runtime) = pool::start().await;
    let limits = Limits::default();
    let cases = [
        ("cancelled", limits.clone()),
        ("old", limits.clone().resume_within(Duration::from_nanos(1))),
        ("spent", limits.clone().max_resumes(0)),
        ("changed", limits),
    ];
    for (name, limits) in cases {
        let (gate, definition) = (Gate::new(), define(name).limits(limits).resume_after_crash());
        let mut main = chat(&runtime, definition).await;
        model.push([Reply::new().and_wait(&gate).and_call("missing", json!({}))]);
        let turn = main.send(Input::text("hello").key("k")).await.unwrap();
        within(gate.reached()).await;
        if name == "changed" {
            main = chat(&runtime, define(name)).await;
        }
        // For a cancel, that is just after it is journalled.
        runtime.cut_off_at(1);
        match name {
            "cancelled" => drop(turn.cancel()),
            _ => gate.open(),
        }
        within(turn.outcome()).await;
        assert!(runtime.was_cut_off());

        let status = outcome_of(&main, "k").await.status;
        assert!(model.requests().iter().all(|request| !request.mentions("cut off")), "{name}");
        assert_eq!(
            status,
            if name == "cancelled" { Status::Cancelled } else { Status::Interrupted }
        );
        assert_eq!(run(&main, "next").await.text, "ok");
    }
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn the_cancel_of_a_turn_that_cannot_resume_outlasts_a_crash() {
    let ((model, runtime), gate) = (pool::start().await, Gate::new());
    let chat = chat(&runtime, define("desk")).await;
    model.push([Reply::new().and_wait(&gate).and_text("late")]);
    let turn = chat.send(Input::text("hello").key("k")).await.unwrap();
    within(gate.reached()).await;
    // Just after the first write that follows the cancel.
    runtime.cut_off_at(1);
    drop(turn.cancel());
    gate.open();
    assert_eq!(within(turn.outcome()).await.status, Status::Interrupted);
    assert!(runtime.was_cut_off());
    assert_eq!(outcome_of(&chat, "k").await.status, Status::Cancelled);
    assert_eq!(runtime.unfinished_turns().await.unwrap(), []);
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_round_that_will_resume_is_not_counted_by_its_run() {
    let (model, runtime) = pool::start().await;
    let chat = chat(&runtime, define("desk").resume_after_crash()).await;
    let go = || {
        chat.run_until(Input::text("work").key("run"), RunOptions::new().max_rounds(1), |_| async {
            Ok(Vec::new())
        })
    };
    runtime.cut_off_at(3);
    assert_error(&go().await.unwrap_err(), ErrorKind::Interrupted, "will resume");
    assert!(runtime.was_cut_off());
    let rounds = go().await.unwrap().rounds;
    assert_eq!((rounds.len(), rounds[0].text.as_str(), model.requests().len()), (1, "ok", 1));
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_turn_that_would_end_at_its_result_first_finishes_the_calls_beside_it() {
    let (model, ledger, gate) = (model().await, Ledger::default(), Gate::new());
    let mut runtime = impatient(&model).await;
    let desk = || desk(ledger.tool(), Permission::Allow);
    let step =
        Reply::call("submit_result", json!({"value": 7})).and_call("pay", json!({"cents": 5}));
    model.push([step, Reply::new().and_wait(&gate), Reply::text("Done.")]);
    let input = Input::text("count").key("k").returning::<u32>().end_at_result();
    let _turn = chat(&runtime, desk()).await.send(input).await.unwrap();
    within(gate.reached()).await;
    runtime.restart().await.unwrap();

    let outcome = outcome_of(&chat(&runtime, desk()).await, "k").await;
    assert_eq!((outcome.value_as(), outcome.text.as_str()), (Ok(7), "Done."));
    assert!(last_request(&model).mentions("paid 5") && ledger.cents() == [5]);
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
#[ignore = "slow"]
async fn the_identical_calls_before_a_restart_count_towards_a_loop() {
    let (model, ledger, gate) = (model().await, Ledger::default(), Gate::new());
    let mut runtime = impatient(&model).await;
    let first = chat(&runtime, desk(ledger.tool(), Permission::Allow)).await;
    model.push([pay(5), pay(5), Reply::new().and_wait(&gate)]);
    first.send(Input::text("Pay").key("k")).await.unwrap();
    within(gate.reached()).await;
    runtime.restart().await.unwrap();

    model.push((0..4).map(|_| pay(5)));
    let chat = chat(&runtime, desk(ledger.tool(), Permission::Allow)).await;
    let outcome = outcome_of(&chat, "k").await;
    assert_eq!((outcome.status, ledger.cents()), (Status::Completed, vec![5; 3]));
    assert_eq!(statuses(&outcome)[..4], [Succeeded, Succeeded, Succeeded, Refused]);
    runtime.shutdown().await.unwrap();
}
