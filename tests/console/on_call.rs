//! The overview and its actions, on another replica than the one that does the work.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::SeqCst},
};

use letta_agent::{
    Delivery, FileStateStore, InMemoryTranscriptStore, Input, Result, Runtime, RuntimeBuilder,
    StateStore, Status,
    testing::{Gate, Reply, ScriptedModel, TestRuntime},
};
use serde_json::json;

use crate::{
    common::{
        store::{Hook, Hooked, Write},
        *,
    },
    driver::Browser,
    site::{Site, Trail, desk},
};

/// Files that two runtimes use as they would a database.
#[derive(Debug)]
struct Shared;

impl Hook for Shared {
    const CLOSES: bool = false;

    async fn around(&self, _: Write, make: impl Future<Output = Result<()>>) -> Result<()> {
        make.await
    }
}

async fn confirm(page: &Browser, label: &str) {
    page.click(label).await;
    page.see("dialog .confirm", &[label]).await;
    let place = page.place_of("dialog .confirm").await;
    page.click(label).await;
    page.click_again(place).await;
    page.see("dialog", &[]).await;
}

async fn failing_consumer(runtime: &Runtime) -> Arc<AtomicUsize> {
    let tries = Arc::new(AtomicUsize::new(0));
    let counted = Arc::clone(&tries);
    let consume = move |Delivery { origin, .. }| {
        let is_refused = origin.tenant.as_deref() == Some("dev");
        counted.fetch_add(is_refused.into(), SeqCst);
        std::future::ready(if is_refused {
            Err("the chat service answered 503".into())
        } else {
            Ok(())
        })
    };
    runtime.outbox("replies").unwrap().consume(consume).await.unwrap();
    tries
}

#[tokio::test(flavor = "multi_thread")]
async fn an_operator_sees_what_is_stuck_and_acts_once_from_any_replica() {
    let (model, dir, ledger, trail) =
        (model().await, tempfile::tempdir().unwrap(), Ledger::default(), Trail::default());
    // A test runtime keeps its own model alive, and this test stops the one that is used.
    let unused = crate::common::model().await;
    let files = FileStateStore::open(dir.path()).await.unwrap();
    let store: Arc<dyn StateStore> = Arc::new(Hooked { files, hook: Shared, leases_expire: true });
    let transcripts = Arc::new(InMemoryTranscriptStore::new());
    let share = |it: RuntimeBuilder| {
        it.provider(model.provider())
            .state_store(store.clone())
            .transcript_store(transcripts.clone())
            .audit(trail.sink())
    };
    let (worker, other, page) = tokio::join!(
        TestRuntime::start_with(&unused, share),
        TestRuntime::start_with(&unused, share),
        Browser::start()
    );
    let (worker, other, desk) = (worker.unwrap(), other.unwrap(), desk(&ledger).build().unwrap());
    let (site, _prompts) =
        (Site::serve(&other, &desk).await, worker.interactions().connect().unwrap());
    let tries = failing_consumer(&worker).await;
    let chat = async |tenant| {
        worker.open_for(desk.clone(), tenant).await.unwrap().conversation("main").await.unwrap()
    };
    page.emulate(false, false).await;
    page.go(&site.dana("")).await;
    page.see("h1, main > p", &["up This replica can serve", "No work is open."]).await;

    // All of this appears with no reload.
    model.push([
        pay(4900),
        Reply::text("A manager will look at it."),
        Reply::error(400, "no such model"),
    ]);
    let ann = chat("ann").await;
    run(&ann, "Refund my lamp").await;
    assert_eq!(run(&chat("cy").await, "Hello").await.status, Status::Failed);
    run(&chat("dev").await, "Hello").await;
    let gate = Gate::new();
    model.push([Reply::text("Let me see").and_wait(&gate)]);
    let stuck = chat("bo").await.send("Where is my parcel?").await.unwrap();
    within(gate.reached()).await;
    let titles =
        ["Parked calls 1", "Running and waiting 1", "Failed last turns 1", "Undelivered 1"];
    page.see("h2", &titles).await;
    page.see(".work b", &["Refund $49.00 to the customer's card"]).await;
    page.see_words(".work .bad", "no such model").await;
    page.see_words(".work .bad", "the chat service answered 503").await;
    page.see_words(".work time", " s ago").await;
    page.devtools("Emulation.setScrollbarsHidden", json!({"hidden": true})).await;
    page.screenshot("console.png").await;
    page.emulate(true, true).await;
    page.expect("return document.documentElement.scrollWidth", json!(375)).await;
    page.screenshot("console-phone-dark.png").await;

    page.click("Approve").await;
    page.screenshot("console-phone-dialog.png").await;
    page.click("Go back").await;
    page.emulate(false, false).await;
    assert!(ledger.cents().is_empty() && trail.actions().is_empty());
    confirm(&page, "Approve").await;
    eventually(async || (ledger.cents() == [4900]).then_some(())).await;
    assert_eq!(ledger.contexts()[0].approval().unwrap().by.as_deref(), Some("Dana"));
    page.see("h2", &titles[1..]).await;
    confirm(&page, "Cancel turn").await;
    assert_eq!(within(stuck.outcome()).await.status, Status::Cancelled);

    let before = tries.load(SeqCst);
    page.click("Retry now").await;
    page.see("#notice", &["It is being delivered again."]).await;
    eventually(async || (tries.load(SeqCst) > before).then_some(())).await;
    confirm(&page, "Drop").await;
    run(&chat("cy").await, "Hello again").await;
    page.see("main > p", &["No work is open."]).await;

    prompts(&model, &ann, &page).await;
    assert_eq!(ledger.cents(), [4900, 300]);
    let actions = [
        "approve_call",
        "cancel_turn",
        "retry_delivery",
        "drop_delivery",
        "approve_prompt",
        "deny_prompt",
        "answer_prompt",
    ];
    assert_eq!(trail.actions(), actions.map(|name| format!("Dana {name} ok")));

    page.go(&site.dana("view=conversation&agent=desk&tenant=ann&conversation=main")).await;
    page.see(".cause", &["Sent by the host", "Follows a decision", "Sent by the host"]).await;
    let approvers =
        "return [...document.querySelectorAll('.decision')].map(it => it.firstChild.data)";
    page.expect(approvers, json!(["Approved by Dana", "Approved by Dana"])).await;
    assert_eq!(page.errors().await, [""; 0]);

    // With the provider gone, the link to Letta is still up.
    drop(model);
    page.click("Overview").await;
    page.see("h1", &["down This replica can't serve"]).await;
    page.see(".service .badge", &["up", "up", "down"]).await;
    assert!(other.is_connected());
    tokio::try_join!(worker.shutdown(), other.shutdown()).unwrap();
}

async fn prompts(model: &ScriptedModel, chat: &letta_agent::Conversation, page: &Browser) {
    let tip = |cents: u32| Reply::call("tip", json!({"cents": cents}));
    let question = json!({"question": "Which day?", "options": [{"id": "fri", "label": "Friday"}]});
    model.push([
        tip(300),
        tip(999),
        Reply::call("ask_user", question),
        Reply::text("Friday it is."),
    ]);
    let turn = chat.send(Input::text("Tip the driver")).await.unwrap();
    page.see_words(".work pre", "300").await;
    confirm(page, "Approve").await;
    page.see_words(".work pre", "999").await;
    page.click("Deny").await;
    page.fill("reason", "Too much").await;
    page.click("Deny").await;
    page.click("Answer").await;
    page.click("Friday").await;
    page.click("Answer").await;
    let outcome = within(turn.outcome()).await;
    page.see("#notice", &["Answered."]).await;
    let told =
        Vec::from_iter(outcome.tool_calls.iter().map(|call| call.output.as_deref().unwrap()));
    assert_eq!(told, ["tipped", "A person denied the call. Too much", r#"{"options":["fri"]}"#]);
}
