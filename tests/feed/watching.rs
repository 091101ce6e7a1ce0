//! The feeds of one runtime.

use futures::{FutureExt, StreamExt};
use letta_agent::{
    Activity, Decision, Event, FeedItem, Input, InteractionResponse, Permission, Runtime, Status,
    Update,
    testing::{Gate, Reply, local_server},
};

use crate::{common::*, ends, next, outline, say, until};

#[tokio::test]
async fn watchers_get_the_same_items_and_resume_with_no_gap_or_repeat() {
    let (model, runtime) = pool::start().await;
    let _renderer = runtime.interactions().connect().unwrap();
    let chat = chat(&runtime, define("desk").tool(Ledger::default().tool(), Permission::Ask)).await;
    let (mut whole, mut broken) = (chat.feed(None).await.unwrap(), chat.feed(None).await.unwrap());
    model.push([Reply::text("Paying.").and_call("pay", serde_json::json!({"cents": 5}))]);
    chat.send(Input::text("Pay").key("a")).await.unwrap();
    let is_prompt =
        |update: &Update| matches!(update, Update::Event { event: Event::PromptOpened { .. }, .. });
    let mut pieced = until(&mut broken, is_prompt).await;
    drop(broken);
    chat.send(Input::text("Then this").key("b")).await.unwrap();

    // One who comes late gets the turns as they stand, at the number that the others have reached.
    let mut late = chat.feed(None).await.unwrap();
    let FeedItem { number, update: Update::Reload { active, .. }, .. } = next(&mut late).await
    else {
        panic!("a new watcher should be told to load");
    };
    assert_eq!(number, pieced.last().unwrap().number + 1);
    assert_eq!(
        (active[0].reply.text(), active[1].input.text()),
        ("Paying.".into(), "Then this".into())
    );
    let prompt = active[0].prompt.as_ref().unwrap();
    chat.respond(InteractionResponse::approve(&prompt.id)).await.unwrap();

    let items = until(&mut whole, ends("b")).await;
    let lines = ["reload 0", "start a: Pay", "prompt", "start b: Then this", "closed"];
    assert_eq!(outline(&items), [&lines[..], &["end a: Paying.\n\nok", "end b: ok"]].concat());
    assert!(items.windows(2).all(|pair| pair[1].number == pair[0].number + 1));
    assert!(items.ends_with(&until(&mut late, ends("b")).await));
    drop((whole, late));
    let mut resumed = chat.feed(pieced.last().map(|item| item.number)).await.unwrap();
    pieced.extend(until(&mut resumed, ends("b")).await);
    assert_eq!(pieced, items);
    let json = serde_json::to_string(&items).unwrap();
    assert_eq!(serde_json::from_str::<Vec<FeedItem>>(&json).unwrap().len(), items.len());

    // A repeated key is no new turn, and a number that isn't this feed's means a reload.
    chat.send(Input::text("Pay").key("a")).await.unwrap();
    assert!(resumed.next().now_or_never().is_none());
    for foreign in [0, u64::MAX, items.last().unwrap().number + 1] {
        assert_eq!(
            outline(&[next(&mut chat.feed(Some(foreign)).await.unwrap()).await]),
            ["reload 0"]
        );
    }
    runtime.shutdown().await.unwrap();
    assert!(within(resumed.next()).await.is_none());
}

#[tokio::test]
#[ignore = "slow"]
async fn a_watcher_that_stops_reading_holds_up_nobody_and_is_told_to_reload() {
    let (model, runtime) = pool::start().await;
    let chat = chat(&runtime, define("desk")).await;
    let (mut slow, mut quick) = (chat.feed(None).await.unwrap(), chat.feed(None).await.unwrap());
    next(&mut slow).await;
    // Cancelled turns fill the log without troubling the model.
    let gate = Gate::new();
    model.push([Reply::text("Half").and_wait(&gate)]);
    let running = chat.send(Input::text("Wait").key("running")).await.unwrap();
    until(&mut quick, |update| matches!(update, Update::Event { .. })).await;
    for n in 0..600 {
        let key = n.to_string();
        chat.send(Input::text("é".repeat(4000)).key(&key)).await.unwrap().cancel().await;
        assert_eq!(until(&mut quick, ends(&key)).await.len(), 2);
    }
    let Update::Reload { active, .. } = next(&mut slow).await.update else { panic!("no reload") };
    assert_eq!((active.len(), active[0].reply.text()), (1, "Half".into()));
    gate.open();
    assert_eq!(within(running.outcome()).await.status, Status::Completed);
    assert_eq!(outline(&until(&mut slow, ends("running")).await), ["end running: Half"]);
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn an_agents_feed_says_what_has_changed_and_what_waits() {
    let (model, runtime) = pool::start().await;
    let mut prompts = runtime.interactions().connect().unwrap();
    let desk = define("desk").tool(Ledger::default().tool(), Permission::Ask).build().unwrap();
    let agent = runtime.open(desk.clone()).await.unwrap();
    let mut feed = agent.feed().await.unwrap();
    let mut other = runtime.open_for(desk, "another").await.unwrap().feed().await.unwrap();
    let brief = |activity: Activity| (activity.conversation, activity.waiting);
    let (idle, waiting) = (("main".to_owned(), false), ("main".to_owned(), true));

    let chat = agent.conversation("main").await.unwrap();
    assert_eq!(brief(next(&mut feed).await), idle);
    chat.rename("Orders").await.unwrap();
    say(&chat, "unread changes merge").await;
    assert_eq!(brief(next(&mut feed).await), idle);

    model.push([pay(5)]);
    let turn = chat.send("Pay").await.unwrap();
    let prompt = next_prompt(&mut prompts).await;
    assert_eq!(brief(next(&mut feed).await), waiting);
    prompt.defer();
    let id = within(turn.outcome()).await.tool_calls[0].approval_id.clone().unwrap();
    assert_eq!(brief(next(&mut feed).await), waiting);
    assert_eq!(brief(next(&mut agent.feed().await.unwrap()).await), waiting);
    within(agent.resolve(&id, Decision::approved_by("Dana")).await.unwrap().outcome()).await;
    assert_eq!(brief(next(&mut feed).await), idle);
    chat.forget().await.unwrap();
    assert_eq!(brief(next(&mut feed).await), idle);

    runtime.shutdown().await.unwrap();
    assert_eq!(within(other.next()).await, None);
}

#[tokio::test]
async fn a_feed_outlasts_its_conversations_handles_but_keeps_no_runtime_running() {
    let (model, dir) = (model().await, tempfile::tempdir().unwrap());
    let builder = Runtime::builder("test").state_dir(dir.path()).provider(model.provider());
    let builder = builder.server(local_server().await.unwrap());
    let runtime = builder.clone().start().await.unwrap();
    let open = async || chat(&runtime, define("desk")).await;
    let number = next(&mut open().await.feed(None).await.unwrap()).await.number;
    say(&open().await, "a").await;
    let items = until(&mut open().await.feed(Some(number)).await.unwrap(), ends("a")).await;
    assert_eq!(outline(&items), ["start a: a", "end a: ok"]);

    // The state directory is free long before the minute for which the feed could be resumed.
    drop(runtime);
    let next = eventually(async || builder.clone().start().await.ok());
    tokio::time::timeout(LIMIT, next).await.unwrap().shutdown().await.unwrap();
}
