//! Background turns wait while their provider is down.

use std::{
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::{Duration, Instant},
};

use axum::{http::StatusCode, response::IntoResponse};
use letta_agent::{
    Decision, ErrorKind, Limits, ModelFailureKind, Permission, Provider, Status, TurnCause,
    testing::{Gate, Reply, ScriptedModel, TestRuntime},
};

use crate::{common::*, inbox, message, serve, until_waiting};

#[tokio::test]
#[ignore = "slow"]
async fn a_turn_waits_out_each_kind_of_outage_at_any_step_and_repeats_nothing() {
    let ((model, runtime), ledger) = (pool::start().await, Ledger::default());
    let mut deliveries =
        serve(&runtime, define("desk").tool(ledger.tool(), Permission::Allow)).await;
    let outages = [
        (429, "Rate limit reached"),
        (401, "Incorrect API key provided"),
        (400, "Your credit balance is too low"),
        (503, "Overloaded"),
    ];
    for (cents, (status, words)) in (1..).zip(outages) {
        let down = || Reply::error(status, words);
        model.push([down(), pay(cents), down(), Reply::text("Paid.")]);
        let (inbox, first) = (inbox(&runtime, "main"), format!("pay {cents}"));
        inbox.send(message(&first)).await.unwrap();
        inbox.send(message(&format!("thanks {cents}"))).await.unwrap();

        let waiting = until_waiting(&runtime, &first).await;
        assert!(waiting.error.unwrap().contains(words) && waiting.since.is_some());
        let outcome = deliveries.completed().await.outcome;
        assert_eq!((outcome.key, outcome.text.as_str()), (first, "Paid."));
        deliveries.completed().await;
        let asked = model.take_requests();
        assert_eq!(asked.len(), 5);
        // A request is made again as it was, so the conversation doesn't grow during an outage.
        assert_eq!(asked[0].json()["messages"], asked[1].json()["messages"]);
        assert_eq!(asked[2].json()["messages"], asked[3].json()["messages"]);
        assert_eq!(asked[3].tool_results(), [format!("paid {cents}")]);
    }
    assert_eq!(ledger.cents(), [1, 2, 3, 4]);
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_call_that_the_model_makes_again_after_an_outage_runs_again() {
    let ((model, runtime), ledger) = (pool::start().await, Ledger::default());
    let mut deliveries =
        serve(&runtime, define("desk").tool(ledger.tool(), Permission::Allow)).await;
    let overloaded = r#"data: {"error": {"message": "Busy", "type": "overloaded_error"}}"#;
    model.push([pay(5), Reply::raw(format!("{overloaded}\n\n")), pay(6), pay(5)]);
    inbox(&runtime, "main").send(message("pay")).await.unwrap();
    // An error in place of a stream's first event is an outage too.
    assert!(until_waiting(&runtime, "pay").await.error.unwrap().contains("Busy"));
    deliveries.completed().await;
    assert_eq!(ledger.cents(), [5, 6, 5]);
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_request_that_is_over_a_rate_limit_by_itself_is_not_waited_for() {
    let too_large =
        |_: &_| Reply::error(429, "Request too large on tokens per min (TPM): Limit 30");
    let model = ScriptedModel::start(too_large).await.unwrap();
    let runtime = pool::start_with(&model, |builder| builder).await;
    let mut deliveries = serve(&runtime, define("desk")).await;
    inbox(&runtime, "main").send(message("hello")).await.unwrap();
    let error = deliveries.next().await.outcome.error.unwrap();
    assert_eq!(error.model_failure().unwrap().kind, ModelFailureKind::InputTooLong);
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_retry_after_holds_for_all_who_wait_and_through_a_restart() {
    const PAUSE: Duration = Duration::from_secs(6);
    let times = Arc::new(Mutex::new(Vec::new()));
    let asked_at = times.clone();
    let model = ScriptedModel::start(move |_| {
        let mut times = asked_at.lock().unwrap();
        times.push(Instant::now());
        if times.len() == 1 {
            Reply::error(429, "slow down").retry_after(PAUSE)
        } else {
            Reply::text("ok")
        }
    });
    let model = model.await.unwrap();
    let mut runtime = pool::start_with(&model, |builder| builder).await;
    serve(&runtime, define("desk")).await;
    for key in ["a", "b", "c"] {
        inbox(&runtime, key).send(message(key)).await.unwrap();
        assert!(until_waiting(&runtime, key).await.error.unwrap().contains("429"));
    }
    let since = until_waiting(&runtime, "a").await.since;
    runtime.restart().await.unwrap();
    assert_eq!(until_waiting(&runtime, "a").await.since, since);

    let mut deliveries = serve(&runtime, define("desk")).await;
    for _ in 0..3 {
        deliveries.completed().await;
    }
    let times = times.lock().unwrap().clone();
    assert!(times.len() == 4 && times[1] - times[0] >= PAUSE, "{times:?}");
    assert!(model.requests().iter().all(|request| request.user_texts().len() == 1));
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn one_request_at_a_time_probes_a_provider_that_is_down() {
    let (model, runtime) = pool::start().await;
    let mut deliveries = serve(&runtime, define("desk")).await;
    let probe = Gate::new();
    model.push([Reply::error(503, "down"), Reply::new().and_wait(&probe).and_text("ok")]);
    inbox(&runtime, "a").send(message("a")).await.unwrap();
    within(probe.reached()).await;
    for key in ["b", "c", "d"] {
        inbox(&runtime, key).send(message(key)).await.unwrap();
        until_waiting(&runtime, key).await;
    }
    assert_eq!(model.requests().len(), 2);
    probe.open();
    for _ in 0..4 {
        deliveries.completed().await;
    }
    assert_eq!(model.requests().len(), 5);
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn an_error_that_one_tenants_request_brings_holds_up_no_other_and_is_not_shown_to_it() {
    let model = ScriptedModel::start(|request| match request.mentions("secret") {
        true => Reply::error(500, "can't parse: secret"),
        false => Reply::text("ok"),
    });
    let model = model.await.unwrap();
    let runtime = pool::start_with(&model, |builder| builder.max_turns_in_flight(1)).await;
    let mut deliveries = serve(&runtime, define("desk")).await;
    inbox(&runtime, "main").send(message("secret")).await.unwrap();
    until_waiting(&runtime, "secret").await;
    let stored = std::fs::read_dir(runtime.state_dir().join("records/outages")).unwrap();
    let stored = std::fs::read_to_string(stored.last().unwrap().unwrap().path()).unwrap();
    assert!(stored.contains("500") && !stored.contains("secret"), "{stored}");

    for key in ["a", "b"] {
        runtime.inbox("desk", Some("bob"), "main").unwrap().send(message(key)).await.unwrap();
        assert_eq!(deliveries.completed().await.outcome.key, key);
    }
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_provider_that_is_down_at_the_start_is_waited_for() {
    let (model, is_up) = (model().await, Arc::new(AtomicBool::new(false)));
    let switch = is_up.clone();
    let refuse =
        move |_: &_| (!switch.load(SeqCst)).then(|| StatusCode::BAD_GATEWAY.into_response());
    let provider = Provider::lm_studio(front::front(&model, refuse).await + "/v1");
    let runtime = TestRuntime::start_with(&model, |it| it.provider(provider)).await.unwrap();
    let mut deliveries = serve(&runtime, define("desk").model(ScriptedModel::VISION_MODEL)).await;
    inbox(&runtime, "main").send(message("hello")).await.unwrap();
    until_waiting(&runtime, "hello").await;
    is_up.store(true, SeqCst);
    deliveries.completed().await;
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_follow_up_waits_too_and_a_send_does_not() {
    let ((model, runtime), ledger) = (pool::start().await, Ledger::default());
    let desk = || define("desk").tool(ledger.tool(), Permission::Defer).resume_after_crash();
    let mut deliveries = serve(&runtime, desk()).await;
    let agent = runtime.open(desk().build().unwrap()).await.unwrap();
    let (chat, bad_key) =
        (agent.conversation("main").await.unwrap(), || Reply::error(401, "bad key"));
    model.push([bad_key(), pay(5)]);
    let failure = run(&chat, "hello").await.error.unwrap();
    assert_eq!(failure.model_failure().unwrap().kind, ModelFailureKind::BadKey);
    let id = run(&chat, "pay").await.tool_calls[0].approval_id.clone().unwrap();

    model.push([bad_key(), Reply::text("Paid.")]);
    let follow_up = agent.resolve(&id, Decision::approved_by("Dana")).await.unwrap();
    assert_eq!(
        (within(follow_up.text()).await.unwrap(), ledger.cents()),
        ("Paid.".into(), vec![5])
    );
    for (cause, input) in [
        (TurnCause::Send, Some("hello")),
        (TurnCause::Send, Some("pay")),
        (TurnCause::Decision, None),
    ] {
        let delivery = deliveries.next().await;
        assert_eq!((delivery.cause, delivery.input.map(|it| it.text()).as_deref()), (cause, input));
    }
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_turn_that_has_waited_too_long_fails_with_the_providers_error() {
    let (model, runtime) = pool::start().await;
    let limits = Limits::default().resume_within(Duration::from_millis(500));
    let mut deliveries = serve(&runtime, define("desk").limits(limits)).await;
    model.push([Reply::error(429, "slow down").retry_after(Duration::from_secs(3_600))]);
    for key in ["asked", "never asked"] {
        inbox(&runtime, "main").send(message(key)).await.unwrap();
        let outcome = deliveries.next().await.outcome;
        assert_eq!((outcome.status, outcome.sent), (Status::Failed, key == "asked"));
        assert_error(&outcome.error.unwrap(), ErrorKind::Model, "slow down");
    }
    assert_eq!(model.requests().len(), 1);
    runtime.shutdown().await.unwrap();
}
