//! Exporting and importing.

use letta_agent::{
    CallStatus, Input, Permission, Runtime, Tool, WorkKind,
    testing::{Gate, Reply},
};
use serde_json::{Value, json};

use crate::{common::*, either_store::assert_round_trip, planting::*};

#[tokio::test]
#[ignore = "slow"]
async fn a_tenant_is_the_same_after_an_export_and_an_import() {
    assert_round_trip(|builder| builder).await;
}

#[tokio::test]
#[ignore = "slow"]
async fn work_that_was_open_is_held_and_then_repeats_nothing() {
    let (model, ledger, dir) = (model().await, Ledger::default(), tempfile::tempdir().unwrap());
    let (old, new) = tokio::join!(start_with(&model, |it| it), start_with(&model, |it| it));
    let look = Tool::new("look", "Look", |(), _| async { Ok("seen") }).idempotent();
    let desk = define("desk").resume_after_crash().tool(look, Permission::Allow);
    let desk = desk.tool(ledger.tool(), Permission::Allow).build().unwrap();
    let send = async |key: &str| {
        let inbox = old.inbox("desk", Some("ann"), "main").unwrap();
        inbox.send(Input::text(key).key(key)).await.unwrap();
    };
    let outcome = async |runtime: &Runtime, key: &str| {
        let inbox = runtime.inbox("desk", Some("ann"), "main").unwrap();
        eventually(async || inbox.outcome(key).await.unwrap()).await
    };

    // The original pays for both messages after the export, which is made in the first one's turn.
    let gate = Gate::new();
    let rest =
        || [pay(2), Reply::text("ok"), pay(3).and_call("look", json!({})), Reply::text("ok")];
    model.push([pay(1), Reply::new().and_wait(&gate).and_call("look", json!({}))]);
    model.push(rest());
    old.serve(desk.clone()).await.unwrap();
    send("running").await;
    within(gate.reached()).await;
    send("waiting").await;
    old.export("ann", dir.path()).await.unwrap();
    gate.open();
    outcome(&old, "waiting").await;
    old.shutdown().await.unwrap();
    assert_eq!(ledger.cents(), [1, 2, 3]);

    new.serve(desk.clone()).await.unwrap();
    new.import(dir.path()).await.unwrap();
    let agent = new.open_for(desk, "ann").await.unwrap();
    assert_eq!(run(&agent.conversation("new").await.unwrap(), "Hello").await.text, "ok");
    assert_eq!(open_kinds(&new).await, [WorkKind::Held; 2]);
    model.push(rest());
    new.release_imported("desk", Some("ann")).await.unwrap();
    let (running, waiting) = (outcome(&new, "running").await, outcome(&new, "waiting").await);
    assert_eq!(running.tool_calls[0].output.as_deref(), Some("paid 1"));
    assert_eq!(statuses(&running), [CallStatus::Succeeded, CallStatus::Pending]);
    assert_eq!(statuses(&waiting), [CallStatus::Pending, CallStatus::Succeeded]);
    assert_eq!(ledger.cents(), [1, 2, 3]);
    let parked = agent.pending_approvals().await.unwrap().into_iter().map(|it| it.arguments);
    assert_eq!(Value::from_iter(parked), json!([{"cents": 2}, {"cents": 3}]));
    new.shutdown().await.unwrap();
}

/// Fails each write of an outcome of the agent `lead`, while it is set.
#[derive(Debug, Clone)]
struct FailsLead(std::sync::Arc<std::sync::atomic::AtomicBool>);

impl store::Hook for FailsLead {
    async fn around(
        &self,
        write: store::Write,
        make: impl Future<Output = letta_agent::Result<()>>,
    ) -> letta_agent::Result<()> {
        if write.to_string().starts_with("put turns/lead")
            && self.0.swap(false, std::sync::atomic::Ordering::SeqCst)
        {
            return Err(letta_agent::Error::new(letta_agent::ErrorKind::Store, "the disk is full"));
        }
        make.await
    }
}

#[tokio::test]
async fn an_import_that_is_undone_leaves_the_tasks_of_the_agents_before_it() {
    let (model, dir) = (model().await, tempfile::tempdir().unwrap());
    let hook = FailsLead(std::sync::Arc::new(true.into()));
    let store = store::Hooked::open(&dir.path().join("new"), hook).await.unwrap();
    let (old, new) =
        tokio::join!(start_with(&model, |it| it), start_with(&model, |it| it.state_store(store)));
    let clerk = define("clerk").build().unwrap();
    let lead = define("lead")
        .tool(letta_agent::Tool::agent("ask", "Asks", clerk.clone()), Permission::Allow);
    let agent = old.open_for(lead.build().unwrap(), "ann").await.unwrap();
    model.push([Reply::call("ask", serde_json::json!({"task": "Count"}))]);
    run(&agent.conversation("main").await.unwrap(), "Ask").await;
    let archive = dir.path().join("ann");
    old.export("ann", &archive).await.unwrap();

    new.import(&archive).await.unwrap_err();
    eventually(async || new.import(&archive).await.ok()).await;
    let clerk = new.open_for(clerk, "ann").await.unwrap();
    let erasing = dir.path().join("new/records/erasing");
    eventually(async || {
        (!erasing.exists() || files::files_below(&erasing).is_empty()).then_some(())
    })
    .await;
    assert_eq!(clerk.conversations().await.unwrap().len(), 1);
    for runtime in [old, new] {
        runtime.shutdown().await.unwrap();
    }
}

#[tokio::test]
async fn what_release_0_2_0_stored_and_exported_opens_whole() {
    let stored = upgrade::unpack("0.2.0/files.tar.gz");
    crate::either_store::assert_release_opens(
        stored.path(),
        letta_agent::Runtime::builder("test"),
        None,
    )
    .await;
    let (archive, empty) = (upgrade::unpack("0.2.0/archive.tar.gz"), tempfile::tempdir().unwrap());
    crate::either_store::assert_release_opens(
        empty.path(),
        letta_agent::Runtime::builder("test"),
        Some(archive.path()),
    )
    .await;
}
