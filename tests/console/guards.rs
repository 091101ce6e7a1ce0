//! Who is let in, and from where.

use letta_agent::{Decision, testing::Reply};
use serde_json::json;

use crate::{
    common::*,
    driver::Browser,
    site::{Site, Trail, act, desk},
};

#[tokio::test(flavor = "multi_thread")]
async fn only_an_admin_on_the_consoles_own_page_can_act() {
    let (model, ledger, trail) = (model().await, Ledger::default(), Trail::default());
    let (runtime, page) =
        tokio::join!(pool::start_with(&model, |it| it.audit(trail.sink())), Browser::start());
    let agent = runtime.open_for(desk(&ledger).build().unwrap(), "ann").await.unwrap();
    let (chat, site) = (
        agent.conversation("main").await.unwrap(),
        Site::serve(&runtime, agent.definition()).await,
    );
    let park = async |cents| {
        model.push([pay(cents), Reply::text("Parked.")]);
        let id = run(&chat, "Refund me").await.tool_calls[0].approval_id.clone().unwrap();
        (
            act(
                "ann",
                &id,
                json!({"name": "decide_call", "id": id, "approved": true, "reason": ""}),
            ),
            id,
        )
    };
    let (approve, id) = park(5).await;
    let status =
        async |request: reqwest::RequestBuilder| request.send().await.unwrap().status().as_u16();

    for body in [&approve, &json!({"ask": "overview", "after": {}})] {
        assert_eq!(status(site.post("/stranger", body)).await, 401);
    }
    let client = reqwest::Client::builder().no_proxy().build().unwrap();
    for file in ["", "?file=page.js"] {
        assert_eq!(status(client.get(format!("{}/stranger{file}", site.url))).await, 401);
    }
    assert_eq!(status(site.post("/vic", &approve)).await, 403);
    for (name, value) in [
        ("sec-fetch-site", "cross-site"),
        ("sec-fetch-site", "same-site"),
        ("origin", "http://shop.example"),
        ("origin", "null"),
    ] {
        assert_eq!(
            status(site.post("/ops/dana", &approve).header(name, value)).await,
            403,
            "{value}"
        );
    }
    let as_form =
        client.post(site.dana("")).header("content-type", "text/plain").body(approve.to_string());
    assert_eq!(status(as_form).await, 415);
    for broken in [
        json!({"ask": "act"}),
        json!([]),
        json!({"ask": "turns", "place": {"agent": "desk"}, "skip": -1}),
    ] {
        assert_eq!(status(site.post("/ops/dana", &broken)).await, 422);
    }

    page.go(&format!("{}/vic", site.url)).await;
    page.see("#operator, .work b", &["Vic (may only look)", "Refund $0.05 to the customer's card"])
        .await;
    page.see("button", &[]).await;
    let policy =
        client.get(site.dana("")).send().await.unwrap().headers()["content-security-policy"]
            .clone();
    assert!(policy.to_str().unwrap().contains("frame-ancestors 'none'"));

    // A page of another origin posts as a form can.
    let elsewhere = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = format!("http://{}", elsewhere.local_addr().unwrap());
    tokio::spawn(
        axum::serve(elsewhere, axum::Router::new().fallback(async || "Another site")).into_future(),
    );
    page.go(&address).await;
    let options = json!({"method": "POST", "mode": "no-cors", "body": approve.to_string()});
    let script = format!("return fetch({:?}, {options}).then(() => 'sent')", site.dana(""));
    assert_eq!(page.run(&script).await, "sent");
    assert!(
        trail.actions().is_empty()
            && runtime.approval(&id).await.unwrap().unwrap().resolution.is_none()
    );

    let (first, second) = tokio::join!(site.ask(approve.clone()), site.ask(approve.clone()));
    let mut answers = [first, second].map(|it| it["done"].as_str().unwrap().to_owned());
    answers.sort();
    assert_eq!(answers, ["Approved.", "That was done already."]);
    within(agent.resolve(&id, Decision::approved_by("Dana")).await.unwrap().outcome()).await;

    let (approve, id) = park(6).await;
    within(agent.resolve(&id, Decision::denied_by("Eli")).await.unwrap().outcome()).await;
    assert_eq!(site.ask(approve).await, "Eli has denied it already");
    assert_eq!(trail.actions(), ["Dana approve_call ok", "Dana approve_call already_exists"]);
    assert_eq!(ledger.cents(), [5]);
    runtime.shutdown().await.unwrap();
}
