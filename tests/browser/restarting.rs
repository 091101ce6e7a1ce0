//! The page while its server stops and starts.

use serde_json::json;

use crate::{DRAFT, ENTER, LAST_REPLY, driver::Browser, new_conversation, say, site::Program};

#[tokio::test(flavor = "multi_thread")]
async fn a_restart_loses_no_message_and_repeats_no_refund() {
    let home = tempfile::tempdir().unwrap();
    let (server, page) = tokio::join!(Program::start(home.path(), "0"), Browser::start());
    let port = server.url.rsplit(':').next().unwrap().to_owned();
    page.go(&server.url).await;
    page.click("Please refund order A-17").await;
    page.click("Approve").await;
    page.see(LAST_REPLY, &["Done. The money is on its way back to you."]).await;

    new_conversation(&page).await;
    page.click("Change my delivery day").await;
    page.click("Monday").await;
    page.fill("answer", "But only after").await;
    let asking = page.run("return location.href").await;

    // A turn at a prompt can't end within the shutdown's grace, so the next one stays queued.
    new_conversation(&page).await;
    say(&page, "Refund B-42").await;
    page.see(".prompt b", &["Your approval is needed"]).await;
    say(&page, "Refund A-17 again").await;
    page.see(".note", &["Queued until you have responded above."]).await;
    server.stop().await;
    page.expect("return document.getElementById('link').checkVisibility()", json!(true)).await;
    page.screenshot("web-down.png").await;
    page.click("Please refund order A-17").await;
    page.see(".turn", &[]).await;
    page.fill("text", &format!("Anyone there?{ENTER}")).await;
    page.see("#problem", &["We can't be reached just now. Please try again in a moment."]).await;

    let server = Program::start(home.path(), &port).await;
    page.see(LAST_REPLY, &["Done. The money is on its way back to you."]).await;
    page.see("#link, #problem", &[]).await;
    page.expect(DRAFT, json!("Anyone there?")).await;
    page.click("Refund B-42").await;
    page.click("Approve").await;
    let already = "That order has been refunded already, so I didn't refund it again.";
    page.see(LAST_REPLY, &[already]).await;
    page.see(".user p", &["Refund B-42", "Refund A-17 again"]).await;
    let first = ".turn:first-child .assistant p:last-child";
    page.see(first, &["Done. The money is on its way back to you."]).await;
    page.see(".turn:last-child .badge", &["done", "already refunded"]).await;
    page.see(
        ".turn:last-child .tool:has(.repeat) > :not(header)",
        &["Order A-17 was refunded earlier, so nothing more was paid."],
    )
    .await;
    page.screenshot("web-restarted.png").await;

    page.go(asking.as_str().unwrap()).await;
    let half_written = "const form = document.querySelector('.prompt');
        return form && [...new FormData(form).values()]";
    page.expect(half_written, json!(["Monday", "But only after"])).await;
    server.stop().await;
}
