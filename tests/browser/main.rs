//! Clicks through the web example in headless Chromium: `cargo test --test browser`.
//!
//! It needs `chromium` and `chromedriver` on `PATH`, and leaves screenshots in `target/tmp`.

#[path = "../common/mod.rs"]
mod common;
mod driver;
mod hiding_nothing;
mod restarting;
mod revising;
#[path = "../web/site.rs"]
mod site;
mod tabs;

use base64::{Engine, engine::general_purpose::STANDARD};
use common::last_request;
use driver::Browser;
use letta_agent::testing::{Gate, Reply};
use serde_json::json;
use site::{PNG, Site};

const ENTER: &str = "\u{e007}";
const CLEAR: &str = "\u{e009}a\u{e000}\u{e003}";
const DRAFT: &str = "return document.getElementById('text').value";
const LAST_REPLY: &str = ".turn:last-child[data-status=completed] .assistant p:last-child";

async fn say(page: &Browser, text: &str) {
    page.fill("text", &format!("{text}{ENTER}")).await;
    page.see(".turn:last-child .user p", &[text]).await;
}

async fn new_conversation(page: &Browser) {
    page.click("+ New conversation").await;
    page.see("h1", &["New conversation"]).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn the_page_works_and_a_reload_loses_nothing() {
    let (site, page) = tokio::join!(Site::start(), Browser::start());
    page.go(&site.url).await;
    streaming(&site, &page).await;
    approvals_and_questions(&site, &page).await;
    markup_and_images(&site, &page).await;
    site.runtime.shutdown().await.unwrap();
}

async fn streaming(site: &Site, page: &Browser) {
    let gate = Gate::new();
    site.model
        .push([Reply::text("We open at nine,").and_wait(&gate).and_text(" and close at six.")]);
    page.fill("text", "When are you").await;
    page.reload().await;
    page.fill("text", " open?").await;
    page.click("Send").await;
    page.see(".message p", &["When are you open?", "We open at nine,"]).await;
    site.model.push([Reply::text("On Saturdays too.")]);
    say(page, "And at weekends?").await;

    page.reload().await;
    page.see(".message p", &["When are you open?", "We open at nine,", "And at weekends?"]).await;
    page.see(".note", &["Working…", "Queued"]).await;
    gate.open();
    page.see(".assistant p", &["We open at nine, and close at six.", "On Saturdays too."]).await;
    page.see("#stop, .note", &[]).await;

    // The server takes the turn, and the page is reloaded before it hears so.
    page.run(
        "const real = fetch; fetch = (...all) => real(...all).then(() => new Promise(() => {}))",
    )
    .await;
    site.model.push([Reply::text("You are welcome.")]);
    page.fill("text", &format!("Thanks{ENTER}")).await;
    common::eventually(async || site.model.requests().get(2).map(drop)).await;
    page.reload().await;
    page.expect(DRAFT, json!("")).await;
    page.see(LAST_REPLY, &["You are welcome."]).await;
    page.see(".user p", &["When are you open?", "And at weekends?", "Thanks"]).await;
    assert_eq!(site.model.requests().len(), 3);

    new_conversation(page).await;
    site.model.push([site::endless()]);
    page.fill("text", "A draft").await;
    page.click("Explain the returns policy").await;
    page.expect("return document.querySelectorAll('.assistant p').length", json!(1)).await;
    page.click("Stop").await;
    page.see(".note", &["Stopped."]).await;
    let so_far = page.run("return document.querySelector('.assistant p').textContent").await;
    page.reload().await;
    page.see(".assistant p, .note", &[so_far.as_str().unwrap(), "Stopped."]).await;
    page.expect(DRAFT, json!("A draft")).await;
}

async fn approvals_and_questions(site: &Site, page: &Browser) {
    new_conversation(page).await;
    page.click("Change my delivery day").await;
    page.click("Answer").await;
    page.see("#problem", &["Please give an answer first."]).await;
    page.reload().await;
    page.see(".prompt b", &["Which day suits you?"]).await;

    new_conversation(page).await;
    page.click("Please refund order A-17").await;
    page.see(".prompt b", &["Your approval is needed"]).await;
    let words = ["Refund $49.00 on order A-17 (Desk lamp)", r#"cents: 4900, order: "A-17""#];
    page.see(".prompt :is(p, code)", &words).await;
    page.reload().await;
    page.see(".badge", &["done", "not started"]).await;
    page.see(".waiting", &["Waiting for you"; 2]).await;
    page.screenshot("web.png").await;
    page.click("Approve").await;
    page.see(LAST_REPLY, &["Done. The money is on its way back to you."]).await;
    say(page, "Refund B-42 too").await;
    page.fill("reason", "It was a gift").await;
    page.click("Deny").await;
    page.see(LAST_REPLY, &["That didn't go through, so nothing has changed."]).await;
    page.see(".badge", &["done", "done", "done", "denied"]).await;
    assert!(last_request(&site.model).tool_results()[0].contains("It was a gift"));

    page.click("Change my delivery day").await;
    page.click("Friday").await;
    let asked = "return document.body.innerText.split('Which day suits you?').length - 1";
    page.expect(asked, json!(1)).await;
    page.click("Answer").await;
    page.see(LAST_REPLY, &["You chose: Friday."]).await;
    page.see(".waiting, .prompt", &[]).await;
    page.see(".question span", &["Friday"]).await;
    page.expect(asked, json!(1)).await;
}

async fn markup_and_images(site: &Site, page: &Browser) {
    const MARKUP: &str = "<u>bold</u> &amp; <img src=x>";
    new_conversation(page).await;
    let question = json!({"question": MARKUP, "options": [{"id": "a", "label": MARKUP}]});
    site.model.push([Reply::text(MARKUP).and_call("ask_user", question), Reply::text("Skipped.")]);
    say(page, MARKUP).await;
    page.see("h1, nav a:first-child b, .message p, .prompt b, .prompt label", &[MARKUP; 6]).await;
    page.click("Skip").await;
    page.see(LAST_REPLY, &["Skipped."]).await;
    page.fill("search", "<u>").await;
    page.see("nav small", &[&format!("{MARKUP} Skipped."), MARKUP]).await;
    assert_eq!(page.run("return document.querySelectorAll('u, img').length").await, 0);
    page.fill("search", &format!("{CLEAR}SATURDAYS")).await;
    page.see("nav small", &["On Saturdays too."]).await;
    page.click("On Saturdays too.").await;
    page.see(".found", &["On Saturdays too."]).await;
    page.fill("search", CLEAR).await;

    page.upload("files", "square.png", &STANDARD.decode(PNG).unwrap()).await;
    page.see("#attached button", &[""]).await;
    site.model.push([Reply::text("A red square.")]);
    say(page, "What is this?").await;
    page.see(LAST_REPLY, &["A red square."]).await;
    assert!(last_request(&site.model).json().to_string().contains(PNG));
    page.reload().await;
    page.expect("return document.querySelector('.user img')?.naturalWidth", json!(8)).await;
    assert_eq!(page.errors().await, [""; 0]);

    new_conversation(page).await;
    let listed = page.run("return document.querySelectorAll('nav a').length").await;
    page.fill("text", "And this?").await;
    page.upload("files", "notes.png", b"not a picture").await;
    page.see("#problem", &["Only PNG, JPEG, GIF and WebP images can be sent."]).await;
    page.upload("files", "huge.png", &vec![0; 6 << 20]).await;
    page.see("#problem", &["That image is too large. Please choose one under 5 MB."]).await;

    // As base64 it is more than a browser's storage holds.
    let mut large = STANDARD.decode(PNG).unwrap();
    large.resize(5_000_000, 0);
    page.upload("files", "large.png", &large).await;
    page.see("#attached button", &[""]).await;
    page.reload().await;
    page.expect("return document.querySelector('#attached img')?.naturalWidth", json!(8)).await;
    page.expect(DRAFT, json!("And this?")).await;
    page.expect("return document.querySelectorAll('nav a').length", listed).await;

    page.run("fetch = () => new Promise(() => {})").await;
    page.upload("files", "slow.png", &large).await;
    page.reload().await;
    page.see("#problem", &["An image was still being attached. Please attach it again."]).await;
}
