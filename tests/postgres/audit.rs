//! The audit trail of replicas.

use std::time::{Duration, UNIX_EPOCH};

use letta_agent::{
    Action, AuditRecord, ErrorKind, Permission, RuntimeBuilder, testing::TestRuntime,
};

use crate::{common::*, database::Database};

#[tokio::test]
async fn the_trail_outlasts_a_replicas_disk_until_its_retention_ends() {
    let (database, model, ledger) = (Database::start().await, model().await, Ledger::default());
    let store = database.store().await;
    let shared = |builder: RuntimeBuilder| {
        builder.state_store(store.clone()).transcript_store(store.clone())
    };
    let first = TestRuntime::start_with(&model, shared).await.unwrap();
    model.push([pay(5)]);
    run(&chat(&first, define("desk").tool(ledger.tool(), Permission::Allow)).await, "pay").await;
    first.act(Action::new("Dana", "look", "1"), async { Ok(()) }).await.unwrap();
    first.shutdown().await.unwrap();
    drop(first);

    let second = TestRuntime::start_with(&model, shared).await.unwrap();
    let trail = second.shared_audit_trail(UNIX_EPOCH, 10).await.unwrap();
    let describe = |record: &AuditRecord| format!("{} {}", record.tool, record.code);
    assert_eq!(Vec::from_iter(trail.iter().map(describe)), ["pay ok", "look begun", "look ok"]);
    assert_eq!(second.shared_audit_trail(trail[1].time, 1).await.unwrap(), trail[1..2]);

    let brief =
        TestRuntime::start_with(&model, |it| shared(it).audit_retention(Duration::from_millis(1)));
    let brief = brief.await.unwrap();
    eventually(async || {
        second.shared_audit_trail(UNIX_EPOCH, 10).await.unwrap().is_empty().then_some(())
    })
    .await;
    let alone = TestRuntime::start(&model).await.unwrap();
    assert_eq!(
        alone.shared_audit_trail(UNIX_EPOCH, 1).await.unwrap_err().kind(),
        ErrorKind::InvalidConfig
    );
    for runtime in [second, brief, alone] {
        runtime.shutdown().await.unwrap();
    }
}
