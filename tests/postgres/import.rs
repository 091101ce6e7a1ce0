//! Moving from files to the database.

use letta_agent::{
    Decision, ErrorKind, Input, Permission, Runtime, StateStore, TranscriptStore,
    testing::{TestServer, local_server},
};

use crate::{
    common::{Ledger, define, last_request, model, pay, run, upgrade, within},
    database::Database,
    store::{LONG, grant},
};

#[tokio::test]
async fn a_service_carries_on_from_its_state_directory() {
    let (model, mut letta) = (model().await, TestServer::start().await.unwrap());
    // The service begins with a server of its own, on the files that the shared one will serve.
    letta.kill().await;
    let (database, dir) = (Database::start().await, letta.dir().to_owned());
    let (store, ledger) = (database.store().await, Ledger::default());
    let definition = define("support").tool(ledger.tool(), Permission::Defer).build().unwrap();
    let builder = Runtime::builder("test").provider(model.provider());
    let input = || Input::text("Pay").key("ticket-1");

    let on_files = builder.clone().state_dir(&dir).server(local_server().await.unwrap());
    let on_files = on_files.start().await.unwrap();
    let agent = on_files.open(definition.clone()).await.unwrap();
    let chat = agent.conversation("main").await.unwrap();
    model.push([pay(5)]);
    let (outcome, transcript) = (run(&chat, input()).await, chat.transcript().await.unwrap());
    assert_eq!(store.import(&dir).await.unwrap_err().kind(), ErrorKind::Busy);
    let mistyped = dir.join("mistyped");
    assert_eq!(store.import(&mistyped).await.unwrap_err().kind(), ErrorKind::NotFound);
    assert!(!mistyped.exists() && database.count("records").await == 0);
    on_files.shutdown().await.unwrap();

    let lease = grant(&store, "test", LONG).await;
    let swept = r#"{"v":1,"data":{"time":"2100-01-01T00:00:00Z"}}"#;
    store.put(&lease, "swept", swept).await.unwrap();
    let first = store.import(&dir).await.unwrap();
    assert_eq!((first.records, first.transcripts, first.skipped), (8, 1, 1));
    assert_eq!(store.get("swept").await.unwrap().unwrap(), [swept], "nothing is overwritten");

    letta.restart().await.unwrap();
    let builder = builder
        .server(letta.remote().without_gateway())
        .state_dir(dir.join("new"))
        .state_store(store.clone());
    let on_database = builder.transcript_store(store.clone()).start().await.unwrap();
    let moved = on_database.open(definition).await.unwrap();
    assert_eq!(moved.letta_id(), agent.letta_id());
    let chat = moved.conversation("main").await.unwrap();
    assert_eq!(chat.transcript().await.unwrap(), transcript);
    assert_eq!(run(&chat, input()).await, outcome);
    let parked = moved.pending_approvals().await.unwrap().remove(0);
    within(moved.resolve(&parked.id, Decision::approved_by("manager")).await.unwrap().text())
        .await
        .unwrap();
    assert_eq!(ledger.cents(), [5]);
    assert!(last_request(&model).user_texts().contains(&"Pay".to_owned()));
    on_database.shutdown().await.unwrap();

    let id = TranscriptStore::list(&store, "").await.unwrap().remove(0);
    let grown = store.load(&id).await.unwrap();
    let again = store.import(&dir).await.unwrap();
    assert_eq!((again.records, again.transcripts, again.skipped), (0, 0, 10));
    assert_eq!(store.load(&id).await.unwrap(), grown);
    assert_eq!(database.count("records WHERE key LIKE 'approvals/%'").await, 0);
}

#[tokio::test]
async fn records_of_an_earlier_release_are_migrated_though_the_database_already_is() {
    let (database, dir) = (Database::start().await, upgrade::unpack("every-record/files.tar.gz"));
    let store = database.store().await;
    let lease = grant(&store, "test", LONG).await;
    for is_first in [true, false] {
        store.put(&lease, "format", r#"{"v":2,"data":{}}"#).await.unwrap();
        assert_eq!(store.import(dir.path()).await.unwrap().records > 0, is_first);
        assert_eq!(store.get("format").await.unwrap().is_none(), is_first);
    }
}
