//! Editing, regenerating and errors, on a phone's screen.

use base64::{Engine, engine::general_purpose::STANDARD};
use letta_agent::testing::Reply;
use serde_json::json;

use crate::{
    CLEAR, LAST_REPLY,
    common::last_request,
    driver::Browser,
    say,
    site::{PNG, Site},
};

#[tokio::test(flavor = "multi_thread")]
async fn messages_are_edited_and_regenerated_on_a_phone() {
    let (site, page) = tokio::join!(Site::start(), Browser::start());
    page.emulate(true, false).await;
    page.go(&site.url).await;
    site.model.push([Reply::text("A"), Reply::error(400, "a secret"), Reply::text("B")]);
    page.upload("files", "square.png", &STANDARD.decode(PNG).unwrap()).await;
    page.see("#attached button", &[""]).await;
    say(&page, "one").await;
    page.see(LAST_REPLY, &["A"]).await;
    say(&page, "two").await;
    page.see(".note", &["Something went wrong on our side."]).await;
    page.reload().await;
    page.see(".note", &["Something went wrong on our side."]).await;
    page.click("Regenerate").await;
    page.see(".message p", &["one", "A", "two", "B"]).await;
    site.model.push([Reply::text("C"), Reply::text("D")]);
    page.click("Regenerate").await;
    page.see(".message p", &["one", "A", "two", "C"]).await;
    assert_eq!(last_request(&site.model).user_texts(), ["one", "two"]);

    page.run("document.querySelector('.edit').click()").await;
    page.fill("edited", &format!("{CLEAR}uno")).await;
    page.screenshot("web-phone-edit.png").await;
    page.click("Save and send").await;
    page.see(".message p", &["uno", "D"]).await;
    let request = last_request(&site.model);
    assert!(request.user_texts() == ["uno"] && request.json().to_string().contains(PNG));

    say(&page, "Refund A-17").await;
    page.see(".prompt b", &["Your approval is needed"]).await;
    page.fill("text", &"A long message goes on. ".repeat(8)).await;
    let fits = "const text = document.getElementById('text');
        const send = document.getElementById('send').getBoundingClientRect();
        return [text.clientHeight > 100, text.scrollHeight <= text.clientHeight,
            send.bottom <= 667 && send.right <= 375, document.documentElement.scrollWidth]";
    page.expect(fits, json!([true, true, true, 375])).await;
    page.screenshot("web-phone.png").await;
    page.click("Stop").await;
    page.click("☰").await;
    page.see("nav b", &["one"]).await;
    assert_eq!(page.errors().await, [""; 0]);
    site.runtime.shutdown().await.unwrap();
}
