//! What is removed in time, and an agent that goes while it is in use.

use std::{fs, time::Duration};

use letta_agent::{
    Acquired, ErrorKind, FileStateStore, Permission, Result, StateStore,
    testing::{Gate, TestRuntime},
};

use crate::common::{
    store::{Hook, Hooked, Write},
    *,
};

#[tokio::test]
#[ignore = "slow"]
async fn old_audit_files_and_empty_folders_go() {
    let model = model().await;
    let runtime = TestRuntime::start_with(&model, |builder| {
        builder.key_retention(Duration::from_secs(1)).audit_retention(Duration::from_secs(60))
    });
    let mut runtime = runtime.await.unwrap();
    let chat =
        chat(&runtime, define("desk").tool(Ledger::default().tool(), Permission::Allow)).await;
    model.push([pay(1)]);
    run(&chat, "pay").await;
    let (audit, records) = (runtime.state_dir().join("audit"), runtime.state_dir().join("records"));
    let is_tidy = || !records.join("turns").exists() && !records.join("pending").exists();
    eventually(async || is_tidy().then_some(())).await;
    assert_eq!(run(&chat, "again").await.text, "ok");

    let today = fs::read_dir(&audit).unwrap().next().unwrap().unwrap().path();
    let (old, hosts) = (audit.join("2020-01-31.ndjson"), audit.join("2020-01-01.ndjson.gz"));
    [&old, &hosts].into_iter().for_each(|file| fs::write(file, "{}\n").unwrap());
    runtime.restart().await.unwrap();
    eventually(async || (!old.exists()).then_some(())).await;
    runtime.shutdown().await.unwrap();
    assert!(today.exists() && hosts.exists());
}

#[tokio::test]
async fn tidying_takes_no_folder_from_under_a_write() {
    let dir = tempfile::tempdir().unwrap();
    let store = FileStateStore::open(dir.path()).await.unwrap();
    let Ok(Acquired::Granted(lease)) = store.acquire("a", "me", PATIENCE).await else { panic!() };
    let write = async {
        for _ in 0..50 {
            store.put(&lease, "a/b/c/d", "entry").await.unwrap();
            store.delete(&lease, "a/b/c/d").await.unwrap();
        }
    };
    tokio::select! {
        () = write => {}
        () = async { loop { store.tidy().await.unwrap() } } => {}
    }
}

/// Holds up the creation of the conversation that comes after so many others, before Letta is asked.
#[derive(Debug)]
struct HoldCreation(std::sync::atomic::AtomicUsize, Gate);

impl Hook for HoldCreation {
    async fn around(
        &self,
        write: Write,
        make: impl Future<Output = Result<()>> + Send,
    ) -> Result<()> {
        make.await?;
        let is_creation = write.key.matches('/').count() == 3 && write.entry.contains("\"create\"");
        if is_creation && self.0.fetch_sub(1, std::sync::atomic::Ordering::SeqCst) == 0 {
            self.1.pass().await;
        }
        Ok(())
    }
}

#[tokio::test]
async fn conversations_are_listed_until_their_agent_is_missing() {
    const COUNT: usize = 12;
    let (model, gate, dir) = (model().await, Gate::new(), tempfile::tempdir().unwrap());
    let store = Hooked::open(dir.path(), HoldCreation(COUNT.into(), gate.clone())).await.unwrap();
    let runtime = TestRuntime::start_with(&model, |it| it.state_store(store)).await.unwrap();
    let open = async || runtime.open(define("desk").build().unwrap()).await.unwrap();
    let (agent, keys) = (open().await, (0..COUNT).map(|key| format!("{key:02}")));
    for key in keys.clone() {
        agent.conversation(key).await.unwrap();
    }
    let mut listed: Vec<_> =
        agent.conversations().await.unwrap().into_iter().map(|it| it.key).collect();
    listed.sort();
    assert_eq!(listed, keys.collect::<Vec<_>>());

    let delete = async {
        within(gate.reached()).await;
        runtime.delete_agent("desk", None).await.unwrap();
        gate.open();
    };
    let (opened, ()) = tokio::join!(agent.conversation("late"), delete);
    assert_eq!(opened.unwrap_err().kind(), ErrorKind::AgentMissing);

    // The same at whatever moment the two meet.
    for _ in 0..3 {
        let agent = open().await;
        let opens =
            futures::future::join_all((0..6).map(|key| agent.conversation(key.to_string())));
        let (opened, deleted) = tokio::join!(opens, runtime.delete_agent("desk", None));
        assert!(deleted.unwrap());
        for error in opened.into_iter().filter_map(Result::err) {
            assert_eq!(error.kind(), ErrorKind::AgentMissing, "{error}");
        }
    }
    runtime.shutdown().await.unwrap();
}
