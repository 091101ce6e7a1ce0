//! What the page keeps and shows around edits, searches and questions.

use letta_agent::testing::{Gate, Reply};
use serde_json::json;

use crate::{
    CLEAR, DRAFT, ENTER, LAST_REPLY,
    common::{cut_jpeg, last_request},
    driver::Browser,
    new_conversation, say,
    site::{Site, endless},
};

const REFUNDED: [&str; 1] = ["Refunded 4900 cents on A-17."];

#[tokio::test(flavor = "multi_thread")]
async fn nothing_that_was_done_or_typed_is_hidden() {
    let (site, page) = tokio::join!(Site::start(), Browser::start());
    page.go(&site.url).await;
    edits(&site, &page).await;
    a_broken_picture(&site, &page).await;
    searching(&site, &page).await;
    site.runtime.shutdown().await.unwrap();
}

async fn edit_first(page: &Browser) {
    page.run("document.querySelector('.edit').click()").await;
}

async fn edits(site: &Site, page: &Browser) {
    site.model.push([Reply::text("Hello.")]);
    say(page, "Hi").await;
    say(page, "Refund A-17").await;
    page.click("Approve").await;
    page.see(LAST_REPLY, &["Done. The money is on its way back to you."]).await;
    site.model.push([endless()]);
    page.click("Regenerate").await;
    page.see_words(".turn:last-child .assistant", "and so on").await;
    page.click("Stop").await;
    page.see(".note", &["Stopped."]).await;
    page.see(".turn:first-child + .rewound .output", &REFUNDED).await;

    edit_first(page).await;
    page.fill("edited", &format!("{CLEAR}Good morn")).await;
    page.reload().await;
    page.fill("edited", "ing").await;
    site.model.push([Reply::text("Morning."), Reply::text("Later."), Reply::text("Again.")]);
    page.click("Save and send").await;
    page.see(".message p", &["Good morning", "Morning."]).await;
    page.see(".rewound:first-child .output", &REFUNDED).await;
    page.reload().await;
    page.see(".rewound:first-child .output, .editor", &REFUNDED).await;
    page.screenshot("web-rewound.png").await;

    say(page, "More").await;
    page.see(LAST_REPLY, &["Later."]).await;
    edit_first(page).await;
    page.click("Save and send").await;
    page.see(".message p", &["Good morning", "Again."]).await;
}

async fn a_broken_picture(site: &Site, page: &Browser) {
    const BLAMED: [&str; 1] = ["That image can't be read. Please choose another."];
    new_conversation(page).await;
    page.upload("files", "cut.jpg", &cut_jpeg()).await;
    page.see("#attached button", &[""]).await;
    say(page, "What is this?").await;
    page.see(".note", &BLAMED).await;
    page.reload().await;
    page.see(".note", &BLAMED).await;
    edit_first(page).await;
    page.run("document.querySelector('.editor .attached button').click()").await;
    site.model.push([Reply::text("I see no picture.")]);
    page.click("Save and send").await;
    page.see(".message p", &["What is this?", "I see no picture."]).await;
    assert_eq!(last_request(&site.model).user_texts(), ["What is this?"]);
}

async fn searching(site: &Site, page: &Browser) {
    new_conversation(page).await;
    let (gate, filler) = (Gate::new(), "Some words.\n".repeat(60));
    let long = Reply::text(format!("{filler}The kettle\nis blue.\n{filler}"));
    site.model.push([
        Reply::text("One.").and_wait(&gate),
        Reply::text("Two."),
        Reply::text("Three."),
        long,
    ]);
    // The page never hears that the server has its first message.
    page.run(
        "const real = fetch; fetch = (...all) => real(...all).then(() => new Promise(() => {}))",
    )
    .await;
    say(page, "Kitchen things").await;
    page.reload().await;
    page.see("h1", &["Kitchen things"]).await;
    page.expect(DRAFT, json!("")).await;
    for text in ["Any teapot?", "Any teapot?", "And more?"] {
        say(page, text).await;
        page.expect(DRAFT, json!("")).await;
    }
    gate.open();
    page.see_words(LAST_REPLY, "kettle").await;

    page.fill("search", "TEAPOT").await;
    page.see("nav small", &["Any teapot?"; 2]).await;
    page.click("Any teapot?").await;
    page.see(".turn:nth-child(2) .found mark", &["teapot"]).await;
    page.fill("search", &format!("{CLEAR}kettle is")).await;
    page.see_words("nav small", "kettle").await;
    page.press("//nav/a", ENTER).await;
    page.see("mark", &["kettle\nis"]).await;
    let is_in_view =
        "const { top, bottom } = document.querySelector('mark').getBoundingClientRect();
        return top > 56 && bottom < document.querySelector('footer').getBoundingClientRect().top";
    page.expect(is_in_view, json!(true)).await;

    page.click("Rename").await;
    page.fill("name", &format!("{CLEAR}Crockery{ENTER}")).await;
    page.see("nav b", &["Crockery"]).await;
    say(page, "Change my delivery").await;
    page.see("nav .waiting", &["Waiting for you"]).await;
    page.fill("text", &format!("Any day but Monday{ENTER}")).await;
    page.see(LAST_REPLY, &["You chose: Any day but Monday."]).await;

    let options = json!([{"id": "a", "label": "Yes"}]);
    site.model.push([Reply::call(
        "ask_user",
        json!({"question": "Sure?", "options": options, "free_text": false}),
    )]);
    say(page, "Ask me").await;
    page.see(".prompt b", &["Sure?"]).await;
    page.fill("text", &format!("Perhaps{ENTER}")).await;
    page.see("#problem", &["Please answer or skip the question above first."]).await;
    page.expect(DRAFT, json!("Perhaps")).await;
    page.click("Stop").await;

    page.fill("search", CLEAR).await;
    page.press("//nav/a[b = 'Hi']", ENTER).await;
    page.see(".user p", &["Good morning"]).await;
    page.see("nav a:focus b", &["Hi"]).await;
}
