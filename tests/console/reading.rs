//! Tenants, turns, requests and memory, also while Letta is down.

use letta_agent::{
    Dreaming, Input, Runtime,
    testing::{Reply, ScriptedModel, TestRuntime, TestServer},
};
use serde_json::{Value, json};

use crate::{
    common::*,
    driver::Browser,
    site::{Site, Trail, act, desk},
};

const MARKUP: &str = "<img src=x> <u>bold</u>";

fn note(content: &str) -> Reply {
    Reply::call("memory_write", json!({"path": "likes.md", "content": content}))
}

/// Copies an agent's record under other tenants' keys, which is far quicker than making as many agents.
fn add_tenants(runtime: &TestRuntime, count: usize) {
    use sha2::Digest;
    let folder = runtime.state_dir().join("records/agents");
    let model = files::files_below(&folder).remove(0);
    let (name, text) =
        (model.file_name().unwrap().to_str().unwrap(), std::fs::read_to_string(&model).unwrap());
    let digest = |key: &str| {
        String::from_iter(
            sha2::Sha256::digest(key).iter().take(16).map(|byte| format!("{byte:02x}")),
        )
    };
    assert!(name.contains(&digest(MARKUP)), "{name}");
    for tenant in (0..count).map(|number| format!("customer-{number:05}")) {
        let path = folder.join(name.replace(&digest(MARKUP), &digest(&tenant)));
        std::fs::write(path, text.replace(MARKUP, &tenant)).unwrap();
    }
}

async fn talk(model: &ScriptedModel, runtime: &Runtime, ledger: &Ledger) -> letta_agent::Agent {
    let dreamer = desk(ledger).dreaming(Dreaming::EverySteps(3)).build().unwrap();
    let agent = runtime.open_for(dreamer, MARKUP).await.unwrap();
    let chat = agent.conversation("main").await.unwrap();
    model.push([note("Likes oolong.\nLives in Leeds."), Reply::text(MARKUP).usage(100, 20, 7)]);
    run(&chat, Input::text(format!("I like oolong {MARKUP}")).key("first")).await;
    model.push([
        Reply::error(503, "overloaded"),
        Reply::text("Noted."),
        note("Likes sencha.\nLives in Leeds."),
    ]);
    run(&chat, Input::text("Now I prefer sencha").key("second")).await;
    eventually(async || {
        agent.memory().read("likes.md").await.unwrap().contains("sencha").then_some(())
    })
    .await;
    eventually(async || runtime.open_work(None, 9).await.unwrap().items.is_empty().then_some(()))
        .await;
    agent
}

#[tokio::test(flavor = "multi_thread")]
async fn a_tenant_is_found_among_ten_thousand_and_read_while_letta_is_down() {
    let (model, ledger, trail) = (model().await, Ledger::default(), Trail::default());
    let (letta, page) = tokio::join!(TestServer::start(), Browser::start());
    let (mut letta, (_gateway, provider)) = (letta.unwrap(), pool::gateway_to(&model).await);
    let runtime = TestRuntime::start_with(&model, |builder| {
        builder
            .server(letta.remote())
            .provider(provider)
            .keep_requests(PATIENCE * 10)
            .audit(trail.sink())
    });
    let runtime = runtime.await.unwrap();
    let agent = talk(&model, &runtime, &ledger).await;
    add_tenants(&runtime, 10_000);
    letta.kill().await;
    let site = Site::serve(&runtime, agent.definition()).await;
    page.emulate(false, false).await;
    page.go(&site.dana("")).await;
    page.see_words(".service:has(.down)", "Letta server").await;

    page.click("Tenants").await;
    let rows = "return document.querySelectorAll('.table a').length";
    page.expect(rows, json!(50)).await;
    let first = "return document.querySelector('.table a').href";
    let on_first_page = page.run(first).await;
    page.click("Next").await;
    page.see("main > .row .quiet", &["Page 2"]).await;
    assert_ne!(page.run(first).await, on_first_page);
    page.fill("Search tenants", "R-0999").await;
    page.expect(rows, json!(10)).await;
    page.see("main > .row .quiet", &["Page 1"]).await;
    page.fill("Search tenants", "\u{e009}a\u{e000}BOLD").await;
    page.click(MARKUP).await;

    page.fill("Ask as the model would", "where do they live?").await;
    page.see_words(".hit:first-child", "Leeds").await;
    page.screenshot("console-tenant.png").await;
    page.fill("Search titles and keys", "nothing").await;
    page.see_words(".quiet", "No conversation matches.").await;
    page.click("likes.md").await;
    page.see(".author", &["A dream about main, from first, second", "The turn first in main"])
        .await;
    page.see(".version:first-child :is(del, ins)", &["- Likes oolong.", "+ Likes sencha."]).await;
    page.emulate(false, true).await;
    page.screenshot("console-note-dark.png").await;
    page.click("Undo this change").await;
    page.see(".version:first-child :is(del, ins)", &["- Likes sencha.", "+ Likes oolong."]).await;
    assert!(agent.memory().read("likes.md").await.unwrap().contains("oolong"));

    page.click("second").await;
    page.see_words(".wanted .retry", "overloaded").await;
    page.see(".turn:first-child .assistant p", &[MARKUP]).await;
    page.see_words(".turn:first-child .tokens", "(20 cached)").await;
    page.click("What the model was sent").await;
    page.see_words(".requests summary", "Request 2").await;
    page.run("document.querySelector('.wanted .requests details').open = true").await;
    page.click("Show the exact text").await;
    let shown = page.run("return document.querySelector('.wanted .request').textContent").await;
    assert_eq!(
        &serde_json::from_str::<Value>(shown.as_str().unwrap()).unwrap(),
        model.requests()[2].json()
    );
    assert_eq!(page.run("return document.querySelectorAll('img, u').length").await, 0);
    page.emulate(true, false).await;
    page.expect("return document.documentElement.scrollWidth", json!(375)).await;
    page.screenshot("console-phone-turn.png").await;
    page.emulate(false, false).await;
    page.run("scrollTo(0, 0)").await;
    page.screenshot("console-turn.png").await;

    letta.restart().await.unwrap();
    page.run("document.querySelector('h1 a').click()").await;
    let downloads = tempfile::tempdir().unwrap();
    page.devtools(
        "Page.setDownloadBehavior",
        json!({"behavior": "allow", "downloadPath": downloads.path()}),
    )
    .await;
    page.click("Export tenant").await;
    let archive =
        eventually(async || std::fs::File::open(downloads.path().join("export.tar")).ok()).await;
    tar::Archive::new(archive).unpack(downloads.path()).unwrap();

    page.click("Erase tenant").await;
    page.click("Erase tenant").await;
    page.see("dialog .bad", &["That isn't the tenant's key."]).await;
    page.fill("typed", MARKUP).await;
    page.click("Erase tenant").await;
    page.see("h1", &["Tenants"]).await;
    assert!(!files::mentions(runtime.state_dir(), "oolong"));
    assert_eq!(
        trail.actions(),
        ["undo_change", "export_tenant", "erase_tenant"].map(|name| format!("Dana {name} ok"))
    );
    assert_eq!(page.errors().await, [""; 0]);

    // A late copy of a request spares the tenant that has come back since.
    let erase = act(MARKUP, "once", json!({"name": "erase_tenant"}));
    assert_eq!(site.ask(erase.clone()).await["done"], "Erased.");
    assert_eq!(runtime.import(downloads.path().join("export")).await.unwrap().len(), 1);
    assert_eq!(site.ask(erase).await["done"], "That was done already.");
    assert!(runtime.find_agent("desk", Some(MARKUP)).await.unwrap().is_some());
    runtime.shutdown().await.unwrap();
}
