//! Which model answers: fallbacks, and a definition that changes.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::Duration,
};

use letta_agent::{
    ErrorKind, Outcome, Permission, Provider, Status,
    testing::{Gate, Reply, ScriptedModel, TestRuntime},
};

use crate::{common::*, inbox, message, serve};

const FIRST: &str = ScriptedModel::MODEL;
const SPARE: &str = ScriptedModel::ANTHROPIC_MODEL;

/// Each model that answered, with its tokens.
fn used(outcome: &Outcome) -> Vec<(&str, u64)> {
    outcome.models.iter().map(|(model, usage)| (model.as_str(), usage.total_tokens())).collect()
}

fn asked(model: &ScriptedModel) -> Vec<String> {
    model.take_requests().iter().map(|it| it.json()["model"].as_str().unwrap().to_owned()).collect()
}

#[tokio::test]
async fn a_fallback_takes_over_in_the_middle_of_a_turn_until_the_first_is_back() {
    let (is_down, ledger) = (Arc::new(AtomicBool::new(true)), Ledger::default());
    let switch = is_down.clone();
    let model = ScriptedModel::start(move |request| match request.json()["model"] == "scripted" {
        true if switch.load(SeqCst) => Reply::error(503, "down"),
        _ => Reply::text("Paid.").usage(20, 0, 0),
    });
    let model = model.await.unwrap();
    let runtime = pool::start_with(&model, |builder| builder).await;
    let desk = define("desk").fallback_model(SPARE).tool(ledger.tool(), Permission::Allow);
    let chat = chat(&runtime, desk).await;
    model.push([pay(5).usage(100, 0, 0)]);

    let outcome = run(&chat, "pay").await;
    assert_eq!((outcome.text.as_str(), used(&outcome)), ("Paid.", vec![(SPARE, 20), (FIRST, 100)]));
    let last = last_request(&model);
    assert_eq!(
        (last.user_texts(), last.tool_results()),
        (vec!["pay".into()], vec!["paid 5".into()])
    );
    assert_eq!((asked(&model).len(), ledger.cents()), (3, vec![5]));

    is_down.store(false, SeqCst);
    eventually(async || (used(&run(&chat, "and now?").await) == [(FIRST, 20)]).then_some(())).await;
    assert_eq!(asked(&model).pop().unwrap(), "scripted");
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn fallbacks_go_in_order_and_a_limited_model_is_left_alone() {
    let (model, runtime) = pool::start().await;
    let desk = || define("desk").fallback_model(ScriptedModel::OTHER_MODEL).fallback_model(SPARE);
    let mut deliveries = serve(&runtime, desk()).await;
    let limited = || Reply::error(429, "slow down").retry_after(Duration::from_secs(3_600));
    model.push([limited(), limited()]);
    for conversation in ["a", "b"] {
        inbox(&runtime, conversation).send(message("hello")).await.unwrap();
        assert_eq!(used(&deliveries.completed().await.outcome), [(SPARE, 15)]);
    }
    assert_eq!(asked(&model), ["scripted", "scripted-2", "claude-haiku-4-5", "claude-haiku-4-5"]);

    // A turn that a caller holds fails with the last model. Once all are known to be down, it asks
    // each of them once.
    let bad_key = || Reply::error(401, "bad key").retry_after(Duration::from_secs(3_600));
    let chat = chat(&runtime, desk()).await;
    for requests in [1, 3] {
        model.push((0..requests).map(|_| bad_key()));
        let outcome = run(&chat, "hello").await;
        assert_eq!((outcome.status, asked(&model).len()), (Status::Failed, requests));
    }
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_send_that_skips_a_limited_model_gives_the_last_its_retries() {
    let (model, runtime) = pool::start().await;
    let chat = chat(&runtime, define("desk").fallback_model(SPARE)).await;
    model.push([Reply::error(429, "slow down").retry_after(Duration::from_secs(3_600))]);
    assert_eq!(used(&run(&chat, "one").await), [(SPARE, 15)]);
    model.take_requests();
    model.push([Reply::error(503, "down")]);
    assert_eq!(used(&run(&chat, "two").await), [(SPARE, 15)]);
    model.push([Reply::error(401, "bad key")]);
    assert_eq!(run(&chat, "three").await.status, Status::Failed);
    assert_eq!(asked(&model), ["claude-haiku-4-5"; 3]);
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_refusal_is_not_passed_on() {
    let (model, runtime) = pool::start().await;
    let chat = chat(&runtime, define("desk").fallback_model(SPARE)).await;
    model.push([Reply::refusal("No.")]);
    assert_eq!(run(&chat, "hello").await.status, Status::Failed);
    assert_eq!(asked(&model), ["scripted"]);
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn an_agent_opens_on_its_fallback_but_not_with_a_misspelt_one() {
    let model = model().await;
    let closed = tokio::net::TcpSocket::new_v4().unwrap();
    closed.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let down = Provider::lm_studio(format!("http://{}/v1", closed.local_addr().unwrap()));
    let runtime = TestRuntime::start_with(&model, |it| it.provider(down)).await.unwrap();
    let desk = || define("desk").model(ScriptedModel::VISION_MODEL);
    let open =
        async |desk: letta_agent::AgentDefinitionBuilder| runtime.open(desk.build().unwrap()).await;

    assert_eq!(open(desk()).await.unwrap_err().kind(), ErrorKind::ModelUnreachable);
    let misspelt = define("desk").fallback_model("openai-compatible/scriptd");
    assert_error(&open(misspelt).await.unwrap_err(), ErrorKind::UnknownModel, "scriptd");
    let chat = chat(&runtime, desk().fallback_model(FIRST)).await;
    assert_eq!(used(&run(&chat, "hello").await), [(FIRST, 15)]);
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_turn_keeps_its_model_when_the_agent_is_opened_with_another() {
    let ((model, runtime), ledger, gate) = (pool::start().await, Ledger::default(), Gate::new());
    let desk = || define("desk").tool(ledger.tool(), Permission::Allow);
    let old = chat(&runtime, desk()).await;
    let mut deliveries = serve(&runtime, desk()).await;
    model.push([pay(5).and_wait(&gate), Reply::error(503, "down")]);
    runtime.inbox("desk", None, "main").unwrap().send("pay").await.unwrap();
    within(gate.reached()).await;
    runtime.open(desk().model(ScriptedModel::OTHER_MODEL).build().unwrap()).await.unwrap();
    gate.open();

    assert_eq!(used(&deliveries.completed().await.outcome), [(FIRST, 30)]);
    assert_eq!(used(&run(&old, "next").await), [(ScriptedModel::OTHER_MODEL, 15)]);
    assert_eq!(asked(&model), ["scripted", "scripted", "scripted", "scripted-2"]);
    runtime.shutdown().await.unwrap();
}
