//! Taking turns back.

use letta_agent::{
    CallStatus, Conversation, Decision, ErrorKind, Input, InteractionKind, Message, Permission,
    Retention, Role, Tool, Update,
    testing::{Gate, Reply, ScriptedModel},
};
use serde_json::json;

use crate::{
    common::{unreliable::Mishap, *},
    next,
    replicas::Pair,
    say, until,
};

fn said<'a>(messages: impl IntoIterator<Item = &'a Message>) -> Vec<String> {
    messages.into_iter().filter(|it| it.role == Role::User).map(Message::text).collect()
}

pub async fn in_transcript(chat: &Conversation) -> Vec<String> {
    said(chat.transcript().await.unwrap().unwrap_or_default().messages())
}

/// Sends the last of `keys`, and checks that all three records then have exactly those turns.
async fn assert_goes_on(model: &ScriptedModel, chat: &Conversation, keys: &[&str]) {
    assert!(!say(chat, keys.last().unwrap()).await.into_result().unwrap().rebuilt);
    assert_eq!(last_request(model).user_texts(), keys);
    assert_eq!(said(&chat.history().tail(100).await.unwrap()), keys);
    assert_eq!(in_transcript(chat).await, keys);
}

#[tokio::test]
#[ignore = "slow"]
async fn the_model_history_and_transcript_forget_the_dropped_turns() {
    let (model, mut runtime) = start().await;
    let chat = chat(&runtime, define("desk")).await;
    model.push(["first", "second", "third"].map(|reply| Reply::text(format!("{reply} reply"))));
    for key in ["a", "b", "c"] {
        say(&chat, key).await;
    }
    let mut feed = chat.feed(None).await.unwrap();
    next(&mut feed).await;
    let rewound = chat.rewind("b").await.unwrap();
    assert_eq!((rewound.turns, rewound.rebuilt), (vec!["b".to_owned(), "c".to_owned()], false));
    assert!(matches!(next(&mut feed).await.update, Update::Reload { .. }));
    assert_error(&chat.rewind("b").await.unwrap_err(), ErrorKind::NotFound, "rewound already");
    assert_eq!(say(&chat, "c").await.text, "third reply");
    assert_eq!(model.requests().len(), 3);

    runtime.restart().await.unwrap();
    let chat = crate::common::chat(&runtime, define("desk")).await;
    assert_goes_on(&model, &chat, &["a", "d"]).await;
    assert!(last_request(&model).mentions("first reply"));
    assert!(!last_request(&model).mentions("second reply"));

    let gate = Gate::new();
    model.push([Reply::text("Half").and_wait(&gate)]);
    let running = chat.send(Input::text("e").key("e")).await.unwrap();
    gate.reached().await;
    assert_eq!(chat.rewind("d").await.unwrap_err().kind(), ErrorKind::Busy);
    chat.send(Input::text("never sent").key("f")).await.unwrap().cancel().await;
    within(running.cancel()).await;
    gate.open();
    for key in ["f", "e"] {
        assert_eq!(chat.rewind(key).await.unwrap().turns, [key]);
    }
    assert_goes_on(&model, &chat, &["a", "d", "g"]).await;

    chat.rewind("a").await.unwrap();
    assert!(chat.history().tail(10).await.unwrap().is_empty());
    assert_goes_on(&model, &chat, &["h"]).await;
    chat.archive().await.unwrap();
    assert_eq!(chat.rewind("h").await.unwrap_err().kind(), ErrorKind::Archived);
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn effects_are_reported_told_and_not_repeated_unasked() {
    let ((model, runtime), ledger) = (pool::start().await, Ledger::default());
    let mut prompts = runtime.interactions().connect().unwrap();
    let plain = |name| Tool::new(name, "A tool", |_: Payment, _| async { Ok("fine") });
    let desk = define("desk")
        .tool(ledger.tool(), Permission::Allow)
        .tool(plain("look").idempotent(), Permission::Allow)
        .tool(plain("ship"), Permission::Defer);
    let agent = runtime.open(desk.build().unwrap()).await.unwrap();
    let chat = agent.conversation("main").await.unwrap();
    let call = |name, cents: u32| Reply::call(name, json!({"cents": cents}));
    model.push([call("ship", 1), Reply::text("Parked."), pay(5), call("look", 2), call("ship", 3)]);
    let kept = say(&chat, "a").await.tool_calls[0].approval_id.clone().unwrap();
    let dropped = say(&chat, "b").await.tool_calls[2].approval_id.clone().unwrap();

    let rewound = chat.rewind("b").await.unwrap();
    let effects: Vec<_> = rewound.effects.iter().map(|call| call.name.as_str()).collect();
    assert_eq!((effects, &rewound.withdrawn), (vec!["pay", "look"], &vec![dropped.clone()]));
    let pending = agent.pending_approvals().await.unwrap();
    assert_eq!(pending.iter().map(|it| &it.id).collect::<Vec<_>>(), [&kept]);
    let late = agent.resolve(&dropped, Decision::approved_by("Dana")).await;
    assert_eq!(late.unwrap_err().kind(), ErrorKind::NotFound);

    // The turn that tells the model is dropped too, and the next tells it again.
    say(&chat, "c").await;
    assert!(chat.rewind("c").await.unwrap().effects.is_empty());
    model.take_requests();
    model.push([call("look", 2), pay(5)]);
    let turn = chat.send("d").await.unwrap();
    let prompt = next_prompt(&mut prompts).await;
    let InteractionKind::Approval { tool, warning: Some(_), .. } = &prompt.request().kind else {
        panic!("{prompt:?} should warn of a repeat");
    };
    assert_eq!(tool, "pay");
    prompt.deny("It was paid.");
    assert_eq!(
        statuses(&within(turn.outcome()).await),
        [CallStatus::Succeeded, CallStatus::Denied]
    );
    let told = model.requests()[0].reminders();
    assert!(told.contains(r#"pay {"cents":5} finished with the result: paid 5"#), "{told}");
    assert_eq!(ledger.cents(), [5]);
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_named_effect_is_not_repeated_and_a_withdrawn_one_frees_its_name() {
    let ((model, runtime), ledger) = (pool::start().await, Ledger::default());
    let once = ledger.tool().once_per(|payment: Payment| payment.cents.to_string());
    let agent = runtime.open(define("desk").tool(once, Permission::Defer).build().unwrap());
    let agent = agent.await.unwrap();
    let (chat, other) = (agent.conversation("main").await, agent.conversation("other").await);
    let (chat, other) = (chat.unwrap(), other.unwrap());
    let ask = async |chat, key| {
        model.push([pay(5)]);
        say(chat, key).await.tool_calls.remove(0)
    };
    let first = ask(&chat, "a").await.approval_id.unwrap();
    ask(&other, "joins").await;
    let mut feed = other.feed(None).await.unwrap();
    assert_eq!(chat.rewind("a").await.unwrap().withdrawn, [first]);
    // The conversation that joined the call is told that it came to nothing.
    until(&mut feed, |update| matches!(update, Update::Ended { .. })).await;

    let second = ask(&chat, "b").await.approval_id.unwrap();
    within(agent.resolve(&second, Decision::approved_by("Dana")).await.unwrap().outcome()).await;
    assert_eq!(chat.rewind("b").await.unwrap().effects.len(), 1);
    assert_eq!(ask(&chat, "c").await.status, CallStatus::Succeeded);
    assert_eq!(ledger.cents(), [5]);
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_point_lost_to_compaction_is_rebuilt_and_a_later_one_keeps_the_summary() {
    let (model, runtime) = start().await;
    let chat = chat(&runtime, define("desk")).await;
    for key in ["apples", "bananas", "cherries"] {
        say(&chat, key).await;
    }
    model.push([Reply::text("They spoke of bananas and such.")]);
    within(chat.compact()).await.unwrap();
    say(&chat, "dates").await;
    assert!(!chat.rewind("dates").await.unwrap().rebuilt);
    say(&chat, "elderberries").await;
    let request = last_request(&model);
    assert!(request.mentions("bananas and such") && !request.mentions("dates"));

    assert!(chat.rewind("bananas").await.unwrap().rebuilt);
    assert!(say(&chat, "figs").await.rebuilt);
    // The recap was part of the turn that is dropped here.
    assert!(chat.rewind("figs").await.unwrap().rebuilt);
    say(&chat, "grapes").await;
    let request = last_request(&model);
    assert!(
        request.mentions("apples") && !request.mentions("bananas") && !request.mentions("figs")
    );
    assert_eq!(in_transcript(&chat).await, ["apples", "grapes"]);

    chat.rewind("grapes").await.unwrap();
    chat.rewind("apples").await.unwrap();
    assert_goes_on(&model, &chat, &["honey"]).await;
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_point_that_nothing_has_is_refused() {
    let model = model().await;
    let mut runtime =
        pool::start_with(&model, |it| it.transcript_retention(Retention::Scratch)).await;
    say(&chat(&runtime, define("desk")).await, "of an earlier run").await;
    runtime.restart().await.unwrap();
    let chat = chat(&runtime, define("desk")).await;
    say(&chat, "a").await;
    chat.rewind("a").await.unwrap();
    for key in ["b", "c"] {
        say(&chat, key).await;
    }
    assert_eq!(last_request(&model).user_texts(), ["of an earlier run", "b", "c"]);
    within(chat.compact()).await.unwrap();
    assert_error(&chat.rewind("b").await.unwrap_err(), ErrorKind::NotFound, "compacted");
    assert_eq!(in_transcript(&chat).await, ["b", "c"]);
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_rewind_that_stops_at_any_write_is_whole_or_nothing_to_the_next_owner() {
    let pair = Pair::start().await;
    let Pair { model, runtimes: [runtime, successor], store, .. } = &pair;
    let desk = define("desk").tool(Ledger::default().tool(), Permission::Defer).build().unwrap();
    let cases = [
        ("\"rewinding\"", Mishap::DiskFull, false),
        ("\"rewinding\"", Mishap::Unanswered, true),
        ("delete approvals/", Mishap::Unanswered, true),
        ("\"rewinds\":1", Mishap::DiskFull, true),
    ];
    let (agent, mut expected) = (runtime.open(desk.clone()).await.unwrap(), Vec::new());
    for (key, (words, mishap, counts)) in cases.into_iter().enumerate() {
        let chat = agent.conversation(key.to_string()).await.unwrap();
        say(&chat, "a").await;
        model.push([pay(5)]);
        say(&chat, "b").await;
        store.hook.plan(words, mishap);
        chat.rewind("b").await.unwrap_err();
        assert!(!store.hook.has_plans());
        // Readers take no lease, so they can come before anyone has finished the rewind.
        assert_eq!(in_transcript(&chat).await.len(), if counts { 1 } else { 2 });
        assert_eq!(agent.pending_approvals().await.unwrap().len(), 1);
        expected.push((key.to_string(), counts));
    }
    let agent = successor.open(desk).await.unwrap();
    for (key, counts) in expected {
        let chat = agent.conversation(key).await.unwrap();
        assert_goes_on(model, &chat, if counts { &["a", "c"] } else { &["a", "b", "c"] }).await;
    }
    let pending = agent.pending_approvals().await.unwrap();
    assert_eq!(pending.iter().map(|it| &it.origin.conversation).collect::<Vec<_>>(), ["0"]);
    pair.shutdown().await;
}

#[tokio::test]
async fn a_long_calls_result_outlasts_a_rewind_and_does_not_free_a_repeat() {
    let ((model, runtime), ledger) = (pool::start().await, Ledger::default());
    let desk = define("desk").tool(ledger.tool().completes_later(None), Permission::Allow);
    let desk = desk.build().unwrap();
    runtime.serve(desk.clone()).await.unwrap();
    let chat = runtime.open(desk).await.unwrap().conversation("main").await.unwrap();
    let mut feed = chat.feed(None).await.unwrap();
    let mut complete = async |call: usize, result: &str| {
        let id = ledger.contexts()[call].completion_id();
        assert_eq!(runtime.complete(&id, Ok(result.into())).await, Ok(true));
        let is_told = |update: &Update| matches!(update, Update::Ended { outcome, .. } if outcome.key.starts_with("completion:"));
        until(&mut feed, is_told).await;
        eventually(async || {
            runtime.open_work(None, 1).await.unwrap().items.is_empty().then_some(())
        })
        .await;
    };
    model.push([pay(1)]);
    say(&chat, "a").await;
    say(&chat, "b").await;
    complete(0, "receipt 17").await;
    for (dropped, key) in [("b", "c"), ("c", "d")] {
        chat.rewind(dropped).await.unwrap();
        say(&chat, key).await;
        assert!(last_request(&model).mentions("receipt 17"), "{key}");
    }

    model.push([pay(2)]);
    say(&chat, "e").await;
    chat.rewind("e").await.unwrap();
    complete(1, "receipt 18").await;
    model.push([pay(2)]);
    say(&chat, "f").await;
    assert_eq!(ledger.cents(), [1, 2]);
    runtime.shutdown().await.unwrap();
}
