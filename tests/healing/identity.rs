//! Letta's files are older than the crate's, and Letta gives a lost conversation's id to another.

use std::fs;

use letta_agent::{ErrorKind, Runtime, testing::TestServer};

use crate::{common::*, site::*};

const NOT_IN_FIRST_RELEASE: [&str; 3] = ["letta_created", "has_history", "context"];

/// `alpha`'s conversation `lost` is missing from Letta. `thief` makes one, and is given its id.
/// Unless its context `is_stored`, `lost` goes on from a recap.
async fn check(site: &Site, runtime: &Runtime, thief: &str, operation: &str, is_stored: bool) {
    let taker = open(runtime, thief).await.conversation("taker").await.unwrap();
    taker.rename("Mine").await.unwrap();
    say(&taker, "the taker's secret").await;
    let agent = open(runtime, "alpha").await;
    let lost = agent.conversation("lost").await.unwrap();
    let id = taker.info().await.unwrap().letta_id;
    assert_eq!(lost.info().await.unwrap().letta_id, id, "the id should have been reused");

    match lost.history().tail(5).await {
        Ok(history) => assert!(is_stored && history[0].text() == "the loser's secret"),
        Err(error) => assert!(!is_stored && error.kind() == ErrorKind::NotFound, "{error}"),
    }
    let found = agent.search("secret").await.unwrap().matches;
    let is_own = |it: &letta_agent::history::Match| {
        it.snippet.contains("loser") == (it.conversation == "lost")
    };
    assert!(found.iter().any(|it| it.conversation == "lost") && found.iter().all(is_own));
    lost.rename("Not yours").await.unwrap();
    let goes_on = match operation {
        "fork" => Some(lost.fork("copy").await.unwrap()),
        "forget" => lost.forget().await.map(|()| None).unwrap(),
        "compact" => lost.compact().await.map(|()| Some(lost)).unwrap(),
        _ => Some(lost),
    };

    if let Some(chat) = goes_on {
        assert_eq!(say(&chat, "go on").await.rebuilt, !is_stored);
        assert!(
            operation == "compact" && is_stored
                || last_request(&site.model).mentions("the loser's secret")
        );
    }

    let retrieve = serde_json::json!({"type": "conversation_retrieve", "conversation_id": id});
    let in_letta = &runtime.request(retrieve).await.unwrap()["conversation"];
    assert!(in_letta["summary"] == "Mine" && in_letta["archived"] == false, "{in_letta}");
    assert_eq!(taker.history().tail(9).await.unwrap().len(), 2);
    assert!(!say(&taker, "and on").await.rebuilt);
    site.assert_no_request_mixes(["taker's secret", "loser's secret"]);
}

#[tokio::test]
#[ignore = "slow"]
async fn an_id_that_letta_gave_out_again_is_never_used_for_the_old_key() {
    let site = Site::new().await;
    site.tell("one").await;
    let earlier = site.copy();
    let runtime = site.start().await;
    let lost = open(&runtime, "alpha").await.conversation("lost").await.unwrap();
    say(&lost, "the loser's secret").await;
    runtime.shutdown().await.unwrap();
    site.roll_back_to(&earlier);

    let cases = [
        ("beta", "turn", false),
        ("alpha", "turn", false),
        ("beta", "forget", true),
        ("alpha", "turn", true),
        ("alpha", "fork", false),
        ("beta", "compact", false),
        ("alpha", "forget", false),
    ];
    for (thief, operation, is_old) in matrix::sample(cases, 2) {
        let site = site.copy();
        if is_old {
            site.make_records_lack(&NOT_IN_FIRST_RELEASE);
        }
        let runtime = site.start().await;
        check(&site, &runtime, thief, operation, !is_old).await;
        assert!(!say(&main_of(&runtime, "alpha").await, "alpha asks").await.rebuilt);
        runtime.shutdown().await.unwrap();
    }
}

#[tokio::test]
#[ignore = "slow"]
async fn the_same_holds_on_a_remote_server_where_a_recap_stands_in_for_the_context() {
    let (site, mut server) = (Site::new().await, TestServer::start().await.unwrap());
    let runtime =
        site.builder().await.server(server.remote().without_gateway()).start().await.unwrap();
    say(&main_of(&runtime, "beta").await, "beta says one").await;
    let lost = open(&runtime, "alpha").await.conversation("lost").await.unwrap();
    say(&lost, "the loser's secret").await;
    let gone = open(&runtime, "gamma").await;
    let folder = site.folder_of(&lost).await;

    server.kill().await;
    let backend = server.dir().join("letta/backend");
    let default = encode(&format!("default:{}", gone.letta_id()));
    for folder in [folder.file_name().unwrap(), default.as_ref()] {
        fs::remove_dir_all(backend.join("conversations").join(folder)).unwrap();
    }
    fs::remove_file(backend.join(format!("agents/{}.json", encode(gone.letta_id())))).unwrap();
    server.restart().await.unwrap();

    check(&site, &runtime, "beta", "turn", false).await;
    say(&main_of(&runtime, "gamma").await, "gamma asks").await;
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
#[ignore = "slow"]
async fn an_old_record_of_a_fork_does_not_claim_another_fork_that_shares_its_turns() {
    let site = Site::new().await;
    site.tell("one").await;
    let earlier = site.copy();
    let runtime = site.start().await;
    main_of(&runtime, "alpha").await.fork("first").await.unwrap();
    runtime.shutdown().await.unwrap();
    site.roll_back_to(&earlier);
    site.make_records_lack(&NOT_IN_FIRST_RELEASE);

    let runtime = site.start().await;
    let second = main_of(&runtime, "alpha").await.fork("second").await.unwrap();
    let first = open(&runtime, "alpha").await.conversation("first").await.unwrap();
    assert!(say(&first, "for the first").await.rebuilt);
    assert!(!say(&second, "for the second").await.rebuilt);
    site.assert_no_request_mixes(["for the first", "for the second"]);
    runtime.shutdown().await.unwrap();
}
