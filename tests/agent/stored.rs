//! State directories that other releases, and other versions of Letta, have written.

use std::{
    fs,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use letta_agent::{
    Agent, ErrorKind, FileStateStore, Input, Permission, Runtime, testing::local_server,
};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::common::{files::files_below, *};

#[tokio::test]
async fn a_state_directory_with_every_kind_of_record_opens_whole() {
    let dir = upgrade::unpack("every-record/files.tar.gz");
    every_record::assert_opens_whole(dir.path(), Runtime::builder("test")).await;
}

#[tokio::test]
#[ignore = "slow"]
async fn a_migration_that_is_cut_off_is_finished_and_the_work_goes_on() {
    for fate in [migration::Parked::Approved, migration::Parked::Expired] {
        let dir = upgrade::unpack("every-record/files.tar.gz");
        let store = Arc::new(FileStateStore::open(dir.path()).await.unwrap());
        migration::assert_survives_any_cut(dir.path(), store, Runtime::builder("test"), fate).await;
    }
}

/// Gives every record and transcript the last version that there could be.
fn make_newer(dir: &Path) {
    for (folder, field) in [("records", "v"), ("transcripts", "version")] {
        for file in files_below(&dir.join(folder)) {
            let text = fs::read_to_string(&file).unwrap();
            let newer = text.replace(&format!("{{\"{field}\":1,"), &format!("{{\"{field}\":99,"));
            assert_ne!(text, newer, "{file:?}");
            fs::write(file, newer).unwrap();
        }
    }
}

#[tokio::test]
async fn what_a_newer_release_wrote_is_refused_and_left_as_it_is() {
    let (dir, model) = (upgrade::unpack("every-record/files.tar.gz"), model().await);
    make_newer(dir.path());
    let stored = || {
        let files = ["records", "transcripts"].map(|folder| files_below(&dir.path().join(folder)));
        Vec::from_iter(files.concat().into_iter().map(|file| (fs::read(&file).unwrap(), file)))
    };
    let (before, ledger) = (stored(), Ledger::default());
    let builder = Runtime::builder("test").state_dir(dir.path()).provider(model.provider());
    let builder = builder.server(local_server().await.unwrap());
    // Everything has expired, so a sweep that misread a record would remove it.
    let runtime = builder.key_retention(Duration::from_secs(1)).start().await.unwrap();
    let inbox = runtime.inbox("clerk", Some("ann"), "mail").unwrap();
    let refusals = [
        runtime.open(every_record::desk(&ledger)).await.map(drop),
        runtime.open_for(every_record::desk(&ledger), "half-made").await.map(drop),
        runtime.open_for(every_record::clerk(&ledger), "ann").await.map(drop),
        runtime.delete_agent("desk", None).await.map(drop),
        runtime.agents(None, 10).await.map(drop),
        runtime.open_work(None, 10).await.map(drop),
        runtime.unfinished_turns().await.map(drop),
        inbox.send(Input::text("More").key("more")).await.map(drop),
        inbox.withdraw("later").await.map(drop),
    ];
    runtime.shutdown().await.unwrap();
    for (number, refusal) in refusals.into_iter().enumerate() {
        assert_eq!(refusal.map_err(|error| error.kind()), Err(ErrorKind::NewerFormat), "{number}");
    }
    assert!(stored() == before && model.requests().is_empty());
}

#[tokio::test]
async fn an_agent_that_letta_0_32_18_stored_goes_on() {
    let (_dir, runtime, agent) =
        go_on("letta-0.32.18/files.tar.gz", &["Pay five", "Pay six"]).await;
    let written = agent.memory().write("her pets.md", "A cat.").await;
    assert_error(&written.unwrap_err(), ErrorKind::MemoryRefused, "a space");
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn an_agent_of_an_earlier_release_gets_the_prompt_for_summaries_unless_it_has_its_own() {
    for own in [None, Some("Write a haiku.")] {
        let (dir, model) = (upgrade::unpack("letta-0.32.18/files.tar.gz"), model().await);
        let is_agent = |file: &&PathBuf| {
            file.parent().unwrap().ends_with("agents") && file.extension() == Some("json".as_ref())
        };
        for file in files_below(&dir.path().join("letta")).iter().filter(is_agent) {
            let mut agent: Value = serde_json::from_slice(&fs::read(file).unwrap()).unwrap();
            own.into_iter().for_each(|own| agent["compaction_settings"] = json!({"prompt": own}));
            fs::write(file, agent.to_string()).unwrap();
        }
        let builder = Runtime::builder("test").state_dir(dir.path()).provider(model.provider());
        let runtime = builder.server(local_server().await.unwrap()).start().await.unwrap();
        let desk = define("desk").tool(Ledger::default().tool(), Permission::Allow);
        chat(&runtime, desk).await.compact().await.unwrap();
        assert!(last_request(&model).mentions(own.unwrap_or("promises and decisions")), "{own:?}");
        runtime.shutdown().await.unwrap();
    }
}

#[tokio::test]
async fn an_agent_that_letta_0_34_98_left_in_the_middle_of_a_turn_goes_on() {
    let said = ["Pay five", "Think", "Pay six"];
    let (_dir, runtime, _) = go_on("letta-0.34.98/files.tar.gz", &said).await;
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn deleting_an_agent_takes_its_unfinished_input_out_of_the_ledger() {
    let dir = upgrade::unpack("letta-0.34.98/files.tar.gz");
    let builder = Runtime::builder("test").state_dir(dir.path());
    let runtime = builder.server(local_server().await.unwrap()).start().await.unwrap();
    assert!(files::mentions(&dir.path().join("letta/.letta/state"), "Think"));
    assert!(runtime.delete_agent("desk", None).await.unwrap());
    runtime.shutdown().await.unwrap();
    assert!(!files::mentions(dir.path(), "Think"));
}

/// Changes the memory of a fixture's agent and runs a turn, in which the user must have `said` this.
async fn go_on(fixture: &str, said: &[&str]) -> (TempDir, Runtime, Agent) {
    let (dir, model) = (upgrade::unpack(fixture), model().await);
    let builder = Runtime::builder("test").state_dir(dir.path()).provider(model.provider());
    let runtime = builder.server(local_server().await.unwrap()).start().await.unwrap();
    let desk = define("desk").tool(Ledger::default().tool(), Permission::Allow);
    let agent = runtime.open(desk.build().unwrap()).await.unwrap();
    assert_eq!(agent.letta_id(), fs::read_to_string(dir.path().join("ids")).unwrap());
    assert!(agent.memory().read("likes.md").await.unwrap().contains("Likes green tea."));
    agent.memory().write("pets.md", "Has a cat.").await.unwrap();

    model.push([pay(6)]);
    let outcome = run(&agent.conversation("main").await.unwrap(), "Pay six").await;
    assert_eq!((outcome.text.as_str(), outcome.rebuilt), ("ok", false));
    let request = last_request(&model);
    assert_eq!(request.user_texts(), said);
    assert_eq!(model.requests().len(), 2);
    assert!(request.mentions("paid 5") && request.mentions("paid 6"));
    assert!(["Likes green tea.", "Has a cat."].iter().all(|it| request.system().contains(it)));
    (dir, runtime, agent)
}
