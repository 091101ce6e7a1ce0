//! What an operator can find out: health, reports and kept requests.

use std::time::Duration;

use letta_agent::{
    Conversation, Decision, ErrorKind, Input, InteractionKind, Permission, SentRequest, Status,
    TurnCause, WorkKind,
    testing::{Reply, ScriptedModel, TestRuntime},
};
use serde_json::Value;

use crate::common::*;

const DAY: Duration = Duration::from_secs(24 * 60 * 60);

async fn say(chat: &Conversation, text: &str) -> Vec<SentRequest> {
    run(chat, Input::text(text).key(text)).await;
    chat.requests(text).await.unwrap()
}

#[tokio::test]
async fn requests_are_kept_exactly_within_their_bounds_until_an_erasure() {
    const KEY: &str = "sk-the-providers-own-key";
    let model = model().await;
    let runtime = TestRuntime::start_with(&model, |it| {
        it.provider(model.provider().api_key(KEY)).keep_requests(DAY)
    });
    let (runtime, ledger) = (runtime.await.unwrap(), Ledger::default());
    let desk = define("desk").tool(ledger.tool(), Permission::Allow).build().unwrap();
    let agent = runtime.open_for(desk, "ann").await.unwrap();
    let (chat, other) =
        (agent.conversation("main").await.unwrap(), agent.conversation("other").await.unwrap());
    model.push([pay(5)]);
    let read =
        |request: SentRequest| serde_json::from_str::<Value>(&request.body.unwrap()).unwrap();
    let sent = Vec::from_iter(say(&chat, "Pay").await.into_iter().map(read));
    assert_eq!(sent.len(), 2);
    assert_eq!(sent, Vec::from_iter(model.requests().iter().map(|request| request.json().clone())));
    run(&chat, Input::text(format!("My key is {KEY}")).key("key")).await;
    let body = chat.requests("key").await.unwrap().remove(0).body.unwrap();
    assert!(body.contains("My key is") && !body.contains(KEY));

    for number in 0..9 {
        assert_eq!(say(&chat, &number.to_string()).await.len(), 1);
    }
    assert!(chat.requests("Pay").await.unwrap().is_empty());
    assert_eq!(chat.requests("key").await.unwrap().len(), 1);

    let kept = || files::files_below(&runtime.state_dir().join("records/requests")).len();
    say(&other, "Call 555-0134").await;
    agent.erase("555-0134").await.unwrap();
    assert_eq!(kept(), 0);
    say(&chat, "Again").await;
    say(&other, "Again").await;
    other.forget().await.unwrap();
    assert_eq!(kept(), 0);
    say(&chat, "Once more").await;
    runtime.erase_tenant("ann").await.unwrap();
    assert_eq!(kept(), 0);
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_report_has_the_cause_the_approver_and_the_retries_and_a_failure_is_listed() {
    let ((model, runtime), ledger) = (pool::start().await, Ledger::default());
    let tool = ledger.tool().summary(|it: Payment| match it.cents {
        0 => panic!("the host's bug"),
        cents => format!("Pay\n\u{1b}[31m{cents} cents."),
    });
    let chat = chat(&runtime, define("desk").tool(tool, Permission::Ask)).await;
    let mut prompts = runtime.interactions().connect().unwrap();
    model.push([
        Reply::error(503, "overloaded"),
        pay(5),
        pay(0),
        Reply::text("Paid.").usage(9, 0, 2),
    ]);
    let turn = chat.send(Input::text("Pay").key("pay")).await.unwrap();
    for expected in [Some("Pay 5 cents."), None] {
        let prompt = next_prompt(&mut prompts).await;
        let InteractionKind::Approval { summary, .. } = &prompt.request().kind else {
            panic!("an approval")
        };
        assert_eq!(summary.as_deref(), expected);
        let listed = runtime.open_work_of(&[WorkKind::Running], None, 9).await.unwrap().items;
        assert_eq!(listed[0].prompt.as_deref(), Some(prompt.request()));
        assert_eq!(chat.report("pay").await.unwrap().unwrap().status, None);
        prompt.decide(Decision::approved_by("Dana")).unwrap();
    }
    let (outcome, report) =
        (within(turn.outcome()).await, chat.report("pay").await.unwrap().unwrap());
    assert_eq!(
        (report.cause, report.status, &report.models),
        (TurnCause::Send, Some(Status::Completed), &outcome.models)
    );
    assert_eq!(report.decisions[outcome.tool_calls[0].key()].by.as_deref(), Some("Dana"));
    assert!(report.retries.len() == 1 && report.retries[0].contains("overloaded"), "{report:?}");
    assert!(
        chat.requests("pay").await.unwrap().is_empty()
            && chat.report("free").await.unwrap().is_none()
    );

    let failed = async || runtime.open_work_of(&[WorkKind::Failed], None, 9).await.unwrap().items;
    let cut = letta_agent::Image::from_bytes(cut_jpeg()).unwrap();
    let error = run(&chat, Input::image(cut).key("cut")).await.error.unwrap();
    assert_error(&error, ErrorKind::ImageInvalid, "can't read one of the images");
    assert_eq!(
        Vec::from_iter(failed().await.into_iter().map(|it| (it.id, it.error))),
        [("cut".to_owned(), Some(error.to_string()))]
    );
    assert!(runtime.open_work(None, 9).await.unwrap().items.is_empty());
    assert_eq!(run(&chat, "Never mind").await.status, Status::Completed);
    assert!(failed().await.is_empty());
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn work_of_one_kind_is_paged_past_all_other() {
    let (_model, runtime) = pool::start().await;
    for number in 0..30 {
        let (inbox, input) =
            (runtime.inbox("desk", Some(&number.to_string()), "main").unwrap(), Input::text("Hi"));
        let due = std::time::SystemTime::now() + DAY;
        inbox.send_at(due, input.clone().key(format!("later {number}"))).await.unwrap();
        if number % 4 == 0 {
            inbox.send(input.key(format!("now {number}"))).await.unwrap();
        }
    }
    for (kind, count) in [(WorkKind::Queued, 8), (WorkKind::Scheduled, 30)] {
        for limit in [1, 3, 8, 100] {
            let (mut ids, mut after) = (Vec::new(), None);
            loop {
                let page = runtime.open_work_of(&[kind], after.as_deref(), limit).await.unwrap();
                assert!(page.items.len() <= limit && page.items.iter().all(|it| it.kind == kind));
                ids.extend(page.items.into_iter().map(|it| it.id));
                let Some(next) = page.next else { break };
                after = Some(next);
            }
            assert_eq!(
                (ids.len(), std::collections::BTreeSet::from_iter(&ids).len()),
                (count, count)
            );
        }
    }
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn an_action_whose_end_is_unknown_is_neither_repeated_nor_called_done() {
    let (_model, runtime, store) = unreliable::Unreliable::start(false, |builder| builder).await;
    let act = |key, result: letta_agent::Result<u8>| {
        runtime.act(letta_agent::Action::new("Dana", "pay", key), async { result })
    };
    let refusal = letta_agent::Error::new(ErrorKind::Other, "no");
    assert_eq!(act("a", Err(refusal.clone())).await, Err(refusal));
    assert_eq!((act("a", Ok(1)).await, act("a", Ok(2)).await), (Ok(Some(1)), Ok(None)));
    store.hook.plan("\"is_done\":true", unreliable::Mishap::DiskFull);
    assert_eq!(act("b", Ok(3)).await, Ok(Some(3)));
    assert_error(&act("b", Ok(4)).await.unwrap_err(), ErrorKind::KeyConflict, "was cut off");
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_runtime_can_serve_while_each_definition_has_a_model_that_is_up() {
    let (first, spare) = (model().await, model().await);
    let runtime = TestRuntime::start_with(&spare, |it| {
        it.provider(first.provider()).provider(spare.vision_provider())
    });
    let runtime = runtime.await.unwrap();
    runtime
        .open(define("desk").fallback_model(ScriptedModel::VISION_MODEL).build().unwrap())
        .await
        .unwrap();
    let health = runtime.health().await;
    assert!(health.can_serve && health.store.is_ok() && health.servers["(first)"].is_ok());
    assert_eq!(Vec::from_iter(health.providers.values()), [&Ok(()); 2]);

    drop(first);
    let is_down = |health: &letta_agent::Health| health.providers["openai-compatible"].is_err();
    assert!(eventually(async || Some(runtime.health().await).filter(is_down)).await.can_serve);
    runtime.serve(define("no-fallback").build().unwrap()).await.unwrap();
    assert!(!runtime.health().await.can_serve && runtime.is_connected());
    runtime.shutdown().await.unwrap();
    assert!(runtime.health().await.servers["(first)"].is_err());
}
