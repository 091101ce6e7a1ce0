//! Agents of which Letta has the only copy: those of earlier releases, and those on a remote server.

use std::{fs, time::Duration};

use letta_agent::{
    ErrorKind, Permission, Runtime,
    testing::{TestServer, local_server},
};

use crate::{
    common::{
        unreliable::{Mishap, Unreliable},
        *,
    },
    either_store::assert_outlives_letta,
    planting::{assert_gone, traces},
};

#[tokio::test]
#[ignore = "slow"]
async fn an_earlier_releases_agents_outlive_letta_once_they_are_taken_in() {
    let dir = upgrade::unpack("every-record/files.tar.gz");
    assert_outlives_letta(dir.path(), Runtime::builder("test")).await;
}

#[tokio::test]
async fn until_then_nothing_is_remade_and_an_erasure_takes_them_in_first() {
    let (dir, model) = (upgrade::unpack("0.1.0/files.tar.gz"), model().await);
    let builder = Runtime::builder("test").state_dir(dir.path()).provider(model.provider());
    let builder = builder.server(local_server().await.unwrap()).key_retention(Duration::MAX);
    let desk = define("desk").tool(Ledger::default().tool(), Permission::Allow).build().unwrap();
    let (home, away) = (dir.path().join("letta"), tempfile::tempdir().unwrap());
    fs::rename(&home, away.path().join("letta")).unwrap();
    let runtime = builder.clone().start().await.unwrap();
    let refusals = [
        runtime.open(desk.clone()).await.map(drop),
        runtime.take_in_agents().await,
        runtime.export_all(away.path().join("archive")).await,
    ];
    for refusal in refusals {
        assert_error(&refusal.unwrap_err(), ErrorKind::AgentMissing, "take_in_agents");
    }
    runtime.shutdown().await.unwrap();
    fs::remove_dir_all(&home).unwrap();
    fs::rename(away.path().join("letta"), &home).unwrap();

    // Each of these writes fails once, which leaves what a kill before it would.
    let store = Unreliable::open(dir.path()).await;
    let runtime = builder.state_store(store.clone()).start().await.unwrap();
    for write in ["put versions/", "0000000000000002", "put specs/", "\"spec\":"] {
        store.hook.plan(write, Mishap::DiskFull);
        assert_eq!(
            runtime.open(desk.clone()).await.unwrap_err().kind(),
            ErrorKind::Store,
            "{write}"
        );
    }
    let agent = runtime.open(desk).await.unwrap();
    assert_eq!(agent.memory().changes(99).await.unwrap().len(), 2);
    let texts = ["green tea", "Pay five"];
    assert!(texts.iter().all(|text| !traces(&home, text).is_empty()));
    for text in texts {
        agent.erase(text).await.unwrap();
        assert_gone(dir.path(), text);
    }
    assert!(!run(&agent.conversation("main").await.unwrap(), "Go on").await.rebuilt);
    assert_eq!(last_request(&model).user_texts(), ["███", "Refund it", "Go on"]);
    assert!(last_request(&model).system().contains("Likes ███."));
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_host_leaves_a_shared_server() {
    let (model, dir, server) =
        (model().await, tempfile::tempdir().unwrap(), TestServer::start().await.unwrap());
    let desk = define("desk").tool(Ledger::default().tool(), Permission::Allow).build().unwrap();
    let builder = Runtime::builder("test").state_dir(dir.path()).provider(model.provider());
    let runtime = builder.clone().server(server.remote().without_gateway()).start().await.unwrap();
    let agent = runtime.open(desk.clone()).await.unwrap();
    agent.memory().write("tea.md", "Likes oolong.").await.unwrap();
    model.push([pay(5)]);
    run(&agent.conversation("main").await.unwrap(), "Pay five").await;
    runtime.take_in_agents().await.unwrap();
    runtime.shutdown().await.unwrap();
    drop(server);

    let runtime = builder.server(local_server().await.unwrap()).start().await.unwrap();
    let chat = runtime.open(desk).await.unwrap().conversation("main").await.unwrap();
    assert!(!run(&chat, "Go on").await.rebuilt);
    let request = last_request(&model);
    assert_eq!(request.user_texts(), ["Pay five", "Go on"]);
    assert!(request.mentions("paid 5") && request.system().contains("Likes oolong."));
    runtime.shutdown().await.unwrap();
}
