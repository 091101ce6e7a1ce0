//! Listing, titles, archiving, forking, forgetting and search.

use std::sync::mpsc;

use letta_agent::{
    Agent, ErrorKind, Input, Permission, Role,
    history::{Search, SearchResults},
    testing::{Gate, Reply},
};
use serde_json::json;

use crate::{common::*, from_history, from_transcript, kind, texts};

async fn keys(agent: &Agent) -> Vec<String> {
    agent.conversations().await.unwrap().into_iter().map(|info| info.key).collect()
}

#[tokio::test]
async fn conversations_are_listed_renamed_archived_forked_and_forgotten() {
    let (model, mut runtime) = start().await;
    let desk = define("desk").build().unwrap();
    let agent = runtime.open(desk.clone()).await.unwrap();
    assert!(keys(&agent).await.is_empty());
    let (first, second) =
        (agent.conversation("../first").await.unwrap(), agent.conversation("Ünï").await.unwrap());
    assert_eq!(keys(&agent).await, ["Ünï", "../first"]);
    run(&second, "early").await;
    let gate = Gate::new();
    model.push([Reply::text("held").and_wait(&gate)]);
    let turn = first.send(Input::text("late").key("t-1")).await.unwrap();
    within(gate.reached()).await;
    within(first.rename(" \u{1b}[1mOrder\n A-17 ")).await.unwrap();
    gate.open();
    within(turn.text()).await.unwrap();
    assert_eq!(keys(&agent).await, ["../first", "Ünï"]);

    for title in [" \n", &"é".repeat(121)] {
        assert_eq!(kind(first.rename(title).await), ErrorKind::InvalidInput);
    }
    second.rename(&"é".repeat(120)).await.unwrap();
    let info = first.info().await.unwrap();
    assert_eq!((info.title.as_deref(), info.archived), (Some("Order A-17"), false));
    assert!(info.created < info.last_active, "{info:?}");
    assert_eq!(agent.conversations().await.unwrap()[0], info);

    first.archive().await.unwrap();
    let retrieve = json!({"type": "conversation_retrieve", "conversation_id": info.letta_id});
    let in_letta = &runtime.request(retrieve).await.unwrap()["conversation"];
    assert_eq!((&in_letta["summary"], &in_letta["archived"]), (&json!("Order A-17"), &json!(true)));
    let listed = agent.conversations().await.unwrap();
    assert_eq!((listed[0].archived, listed[0].last_active), (true, info.last_active));

    runtime.restart().await.unwrap();
    let agent = runtime.open(desk).await.unwrap();
    assert_eq!(agent.conversations().await.unwrap(), listed);
    let first = agent.conversation("../first").await.unwrap();
    assert_eq!(kind(first.send("more").await), ErrorKind::Archived);
    assert_eq!(run(&first, Input::text("late").key("t-1")).await.text, "held");
    assert_eq!(texts(&from_history(&first).await), ["late", "held"]);

    for taken in ["../first", "Ünï"] {
        assert_eq!(kind(first.fork(taken).await), ErrorKind::AlreadyExists);
    }
    let copy = first.fork("copy").await.unwrap();
    assert_eq!(copy.info().await.unwrap().title, info.title);
    assert_eq!(run(&copy, Input::text("other words").key("t-1")).await.text, "ok");
    first.unarchive().await.unwrap();
    run(&first, "more").await;
    assert_eq!(last_request(&model).user_texts(), ["late", "more"]);

    first.forget().await.unwrap();
    assert_eq!(keys(&agent).await, ["copy", "Ünï"]);
    assert_eq!(kind(first.history().tail(1).await), ErrorKind::NotFound);
    let first = agent.conversation("../first").await.unwrap();
    assert!(from_history(&first).await.is_empty() && from_transcript(&first).await.is_empty());
    assert_eq!(from_transcript(&copy).await.len(), 4);
    runtime.shutdown().await.unwrap();
}

fn found(results: &SearchResults) -> Vec<(&str, Role, &str)> {
    results.matches.iter().map(|hit| (&*hit.conversation, hit.role, &*hit.snippet)).collect()
}

#[tokio::test]
async fn search_finds_what_was_said_in_this_agents_conversations() {
    let (model, runtime) = pool::start().await;
    let desk = define("desk").tool(Ledger::default().tool(), Permission::Allow).build().unwrap();
    let agent = runtime.open(desk.clone()).await.unwrap();
    let tenant = runtime.open_for(desk, "customer-42").await.unwrap();
    run(&tenant.conversation("old").await.unwrap(), "Another tenant's café").await;
    let old = agent.conversation("old").await.unwrap();
    model.push([pay(7), Reply::new().and_reasoning("unspoken").and_text("The CAFÉ is\n\nclosed.")]);
    run(&old, "Is the café open (a.*)?").await;
    old.rename("Hours").await.unwrap();
    old.archive().await.unwrap();
    let new = agent.conversation("new").await.unwrap();
    run(&new, "Café 🎉").await;
    run(&new, format!("{} needle {}", "İ".repeat(400), "ß".repeat(400))).await;

    let (report, reports) = mpsc::channel();
    let search = Search::new("café").on_progress(move |step| report.send(step.matches).unwrap());
    let results = agent.search(search).await.unwrap();
    let expected = [
        ("new", Role::User, "Café 🎉"),
        ("old", Role::Assistant, "The CAFÉ is closed."),
        ("old", Role::User, "Is the café open (a.*)?"),
    ];
    assert_eq!((found(&results), results.truncated), (expected.to_vec(), false));
    assert_eq!(results.matches[1].title.as_deref(), Some("Hours"));
    assert_eq!(reports.try_iter().collect::<Vec<_>>(), [1, 3]);
    assert_eq!(found(&agent.search("(A.*)").await.unwrap()), expected[2..]);
    let snippet = &agent.search("NEEDLE").await.unwrap().matches[0].snippet;
    assert!(snippet.contains("İ needle ß") && snippet.chars().count() < 240, "{snippet}");
    for hidden in ["unspoken", "paid 7", "system-reminder", "c.fé"] {
        assert_eq!(found(&agent.search(hidden).await.unwrap()), [], "{hidden}");
    }

    let cafe = || Search::new("café");
    for (search, kept) in [
        (cafe().max_matches(2), &expected[..2]),
        (cafe().max_conversations(1), &expected[..1]),
        (cafe().max_records(4), &expected[..1]),
        (cafe().max_records_each(1), &expected[1..2]),
        (cafe().cancel_on(async {}), &[]),
    ] {
        let results = agent.search(search).await.unwrap();
        assert_eq!((found(&results), results.truncated), (kept.to_vec(), true));
    }
    assert_eq!(kind(agent.search(" ").await), ErrorKind::InvalidInput);
    runtime.shutdown().await.unwrap();
}
