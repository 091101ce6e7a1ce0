//! A conversation whose messages Letta has lost.

use std::fs;

use letta_agent::{ErrorKind, Input, Permission, Retention, Status, testing::Reply};
use serde_json::json;

use crate::{common::*, site::*};

#[tokio::test]
#[ignore = "slow"]
async fn a_conversation_goes_on_from_the_store_as_if_nothing_had_happened() {
    lose_messages(false).await;
}

#[tokio::test]
#[ignore = "slow"]
async fn one_that_only_letta_had_goes_on_from_its_transcript_and_says_so() {
    lose_messages(true).await;
}

async fn lose_messages(is_old: bool) {
    let (site, ledger) = (Site::new().await, Ledger::default());
    let desk = || define("desk").tool(ledger.tool(), Permission::Allow).build().unwrap();
    let runtime = site.start().await;
    let agent = runtime.open(desk()).await.unwrap();
    let mut logs = Vec::new();
    for key in ["emptied", "torn", "no reply", "compacted", "whole"] {
        let chat = agent.conversation(key).await.unwrap();
        site.model.push([Reply::call("pay", json!({"cents": 5})), Reply::text("Paid.")]);
        say(&chat, "pay five").await;
        if key == "compacted" {
            chat.compact().await.unwrap();
        }
        logs.push(site.folder_of(&chat).await.join("messages.jsonl"));
    }
    runtime.shutdown().await.unwrap();
    if is_old {
        site.make_records_lack(&["context"]);
    }
    let lines = |at: usize| -> Vec<String> {
        fs::read_to_string(&logs[at]).unwrap().lines().map(|line| format!("{line}\n")).collect()
    };
    overwrite(&logs[0], b"");
    // A full disk cut a line short, and Letta went on writing after it.
    let mut torn = lines(1);
    torn[2].truncate(40);
    overwrite(&logs[1], torn.concat().as_bytes());
    let mut unanswered = lines(2);
    unanswered.retain(|line| !line.contains("Paid."));
    overwrite(&logs[2], unanswered.concat().as_bytes());

    let runtime = site.start().await;
    let agent = runtime.open(desk()).await.unwrap();
    for (key, kind) in [("emptied", ErrorKind::NotFound), ("torn", ErrorKind::Corrupt)] {
        match agent.conversation(key).await.unwrap().history().tail(5).await {
            Ok(history) => assert!(!is_old && history[0].text() == "pay five"),
            Err(error) => assert!(is_old && error.kind() == kind, "{error}"),
        }
    }
    for key in ["compacted", "whole"] {
        assert!(!say(&agent.conversation(key).await.unwrap(), "next").await.rebuilt, "{key}");
    }
    for key in ["emptied", "torn", "no reply"] {
        let chat = agent.conversation(key).await.unwrap();
        site.model.push([Reply::error(400, "not now")]);
        let failed = run(&chat, "first try").await;
        assert_eq!((failed.status, failed.rebuilt), (Status::Failed, is_old), "{key}");
        assert_eq!(say(&chat, "next").await.rebuilt, is_old);
        let request = last_request(&site.model).json().to_string();
        assert_eq!(request.matches("pay five").count(), 1, "{request}");
        assert!(request.contains("paid 5") && request.contains("Paid."), "{request}");
        assert!(!say(&chat, "later").await.rebuilt);
        assert_eq!(say(&chat, "pay five").await.text, "Paid.");
        assert_eq!(chat.transcript().await.unwrap().unwrap().turns.len(), 4);
        assert_eq!(
            chat.history().tail(9).await.unwrap()[0].text(),
            if is_old { "first try" } else { "pay five" }
        );
    }
    assert_eq!(ledger.cents().len(), 5);
    runtime.shutdown().await.unwrap();

    // Neither the rebuild nor a damaged transcript makes a whole conversation look lost.
    let transcripts = files::files_that_mention(&site.dir.path().join("transcripts"), "next");
    let whole = transcripts.iter().find(|file| !files::mentions(file, "first try")).unwrap();
    overwrite(whole, fs::read_to_string(whole).unwrap().replace("\"pay five\"", "").as_bytes());
    let runtime = site.start().await;
    for key in ["compacted", "whole"] {
        let chat = runtime.open(desk()).await.unwrap().conversation(key).await.unwrap();
        assert!(!say(&chat, "after a restart").await.rebuilt);
    }
    let chat = runtime.open(desk()).await.unwrap().conversation("torn").await.unwrap();
    assert!(!say(&chat, "after a restart").await.rebuilt);
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn with_no_context_and_no_transcript_it_is_an_error_and_not_an_empty_conversation() {
    let site = Site::new().await;
    let builder = site.builder().await.transcript_retention(Retention::Scratch);
    let runtime = builder.clone().start().await.unwrap();
    let chat = main_of(&runtime, "alpha").await;
    say(&chat, "alpha says one").await;
    let log = site.folder_of(&chat).await.join("messages.jsonl");
    runtime.shutdown().await.unwrap();
    site.make_records_lack(&["context"]);
    overwrite(&log, b"");

    let runtime = builder.start().await.unwrap();
    let chat = main_of(&runtime, "alpha").await;
    let outcome = run(&chat, Input::text("next").key("k")).await;
    assert_error(&outcome.error.unwrap(), ErrorKind::NotFound, "no transcript");
    assert!(!outcome.sent && site.model.requests().len() == 1);
    chat.forget().await.unwrap();
    assert!(!say(&main_of(&runtime, "alpha").await, "afresh").await.rebuilt);
    runtime.shutdown().await.unwrap();
}
