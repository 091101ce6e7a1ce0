//! Several tabs, the list of conversations, odd addresses and double clicks.

use letta_agent::testing::{Gate, Reply};
use serde_json::json;

use crate::{
    CLEAR, ENTER, LAST_REPLY,
    driver::Browser,
    new_conversation, say,
    site::{Site, endless},
};

fn refund(order: &str) -> serde_json::Value {
    json!({"order": order, "cents": 100})
}

#[tokio::test(flavor = "multi_thread")]
async fn every_tab_keeps_up_and_a_double_click_is_one_action() {
    let (site, page) = tokio::join!(Site::start(), Browser::start());
    let address = format!("{}/#50%", site.url);
    page.go(&address).await;
    let first = page.new_tab(&address).await;
    let both = Reply::call("refund", refund("A-17")).and_call("refund", refund("B-42"));
    site.model.push([both]);
    say(&page, "Refund both").await;
    for _ in 0..5 {
        page.new_tab(&address).await;
        page.see(".prompt b", &["Your approval is needed"]).await;
    }
    page.click("Rename").await;
    page.fill("name", &format!("{CLEAR}Two refunds{ENTER}")).await;
    page.switch_to(&first).await;
    page.see("nav b, h1, .user p", &["Two refunds", "Two refunds", "Refund both"]).await;

    // The second approval appears where the first was.
    let place = page.place_of(".prompt .primary").await;
    page.click("Approve").await;
    page.expect(
        "return document.querySelector('.prompt code')?.textContent.includes('B-42')",
        json!(true),
    )
    .await;
    assert_eq!(page.place_of(".prompt .primary").await, place);
    page.click_again(place).await;
    page.click("Deny").await;
    page.see(".badge", &["done", "denied"]).await;
    page.see("#stop", &[]).await;

    let gate = Gate::new();
    site.model.push([endless(), Reply::text("Still").and_wait(&gate).and_text(" here.")]);
    say(&page, "First").await;
    page.see(".turn:last-child .note", &["Working…"]).await;
    page.expect("return !!document.querySelector('.turn:last-child .assistant p')", json!(true))
        .await;
    say(&page, "Second").await;
    let place = page.place_of("#stop").await;
    page.click("Stop").await;
    page.see(".turn:last-child .assistant p", &["Still"]).await;
    page.click_again(place).await;
    gate.open();
    page.see(LAST_REPLY, &["Still here."]).await;

    let gate = Gate::new();
    site.model.push([Reply::text("Soon.").and_wait(&gate).and_call("refund", refund("B-42"))]);
    say(&page, "In the background").await;
    new_conversation(&page).await;
    page.see("nav b, .waiting", &["Two refunds"]).await;
    gate.open();
    page.see(".waiting", &["Waiting for you"]).await;
    assert_eq!(page.errors().await, [""; 0]);
    assert_eq!(site.runtime.interactions().open_requests()[0].origin.conversation, "50%");
    page.click("Two refunds").await;
    page.click("Stop").await;
    page.see(".waiting", &[]).await;
    site.runtime.shutdown().await.unwrap();
}
