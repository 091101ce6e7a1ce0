//! Replicas that are killed, frozen or cut off.

use std::collections::HashSet;

use letta_agent::{
    CallStatus, ErrorKind, StateStore, Status, UnfinishedTurn,
    postgres::PostgresStore,
    testing::{Gate, Reply},
};
use serde_json::json;

use crate::{
    common::{eventually, last_request, statuses, within},
    database::{Database, Relay},
    fleet::{Fleet, Process, assert_owned_by, call},
    replica::{Config, Order, say},
    store::{LONG, grant},
};

#[tokio::test]
async fn the_next_replica_settles_a_killed_ones_turns() {
    let fleet = Fleet::start().await;
    let (mut a, mut b) = fleet.pair_with_first_doomed().await;
    // With `b` subscribed, Letta carries these on after `a` has died.
    b.complete("tool", "subscribe").await;
    b.complete("prompt", "subscribe").await;
    let gate = Gate::new();
    fleet.model.push([call("pay", 1), call("pay_slowly", 2)]);
    a.send("tool", "paying").await.unwrap();
    fleet.until_paid("a 2").await;
    a.send("tool", "queued").await.unwrap();
    fleet.model.push([call("pay_if_approved", 3)]);
    a.send("prompt", "asking").await.unwrap();
    a.prompt().await;
    fleet.model.push([Reply::text("half").and_wait(&gate)]);
    a.send("stream", "streaming").await.unwrap();
    within(gate.reached()).await;
    a.try_to(Order::HoldIdentity).await.unwrap();
    a.kill().await;

    let paying = b.outcome("tool", "paying").await;
    assert_eq!(paying.status, Status::Interrupted);
    assert_eq!(statuses(&paying), [CallStatus::Succeeded, CallStatus::Unknown]);
    assert_eq!(statuses(&b.outcome("prompt", "asking").await), [CallStatus::NotStarted]);
    assert_eq!(b.outcome("stream", "streaming").await.status, Status::Interrupted);
    let unfinished: Vec<UnfinishedTurn> = b.ask(Order::Unfinished).await;
    let unfinished: Vec<_> =
        unfinished.iter().map(|turn| (turn.text.as_str(), turn.sent)).collect();
    assert_eq!(
        unfinished,
        [("paying", true), ("queued", false), ("asking", true), ("streaming", true)]
    );

    b.send("tool", "paying").await.unwrap();
    assert_eq!(b.outcome("tool", "paying").await, paying);
    b.complete("tool", "queued").await;
    assert!(last_request(&fleet.model).reminders().contains("pay_slowly"));
    b.complete("prompt", "next").await;
    // Letta calls this one idle, though it would queue any input behind the silent model.
    b.complete("stream", "next").await;
    b.ask::<()>(Order::WriteNotes("The dead replica's lease has run out.".into())).await;
    assert_eq!(fleet.ledger(), ["a 1", "a 2"]);
    assert_eq!(
        ["paying", "queued", "asking", "streaming"].map(|key| fleet.beginnings(key)),
        [1; 4]
    );
    assert_eq!(
        b.statuses("tool").await,
        [Status::Completed, Status::Interrupted, Status::Completed]
    );
}

#[tokio::test]
async fn a_frozen_replica_starts_no_tool_and_its_turn_is_aborted() {
    let fleet = Fleet::start().await;
    let (mut a, mut b) = fleet.pair_with_first_doomed().await;
    let gate = Gate::new();
    fleet.model.push([Reply::new().and_wait(&gate).and_call("pay", json!({"cents": 1}))]);
    a.send("chat", "frozen").await.unwrap();
    within(gate.reached()).await;
    let before = fleet.letta_id_of("chat").await;
    a.signal("STOP").await;
    // The call waits in the frozen replica's socket.
    gate.open();

    let settled = b.outcome("chat", "frozen").await;
    assert_eq!(settled.status, Status::Interrupted);
    fleet.model.push([call("pay_if_approved", 2)]);
    b.send("chat", "next").await.unwrap();
    let id = b.prompt().await.id;
    assert_eq!(fleet.letta_id_of("chat").await, before, "a confirmed abort needs no fork");

    // It wakes in the middle of the new owner's turn, and must neither answer nor abort that.
    a.signal("CONT").await;
    eventually(async || a.join("chat", "frozen").await.ok().filter(|seen| *seen == json!(settled)))
        .await;
    eventually(async || a.send("chat", "late").await.err().filter(|e| e.kind() == ErrorKind::Busy))
        .await;
    assert_owned_by("b", a.join("chat", "next").await);
    b.try_to(Order::Approve { chat: "chat".into(), id }).await.unwrap();
    assert_eq!(statuses(&b.outcome("chat", "next").await), [CallStatus::Succeeded]);
    a.complete("chat", "late").await;
    assert_eq!(fleet.ledger(), ["b 2"]);
    assert_eq!(
        a.statuses("chat").await,
        [Status::Interrupted, Status::Completed, Status::Completed]
    );
}

#[tokio::test]
async fn a_replica_frozen_in_a_tool_writes_no_result_and_is_forked_away_from() {
    let fleet = Fleet::start().await;
    let (mut a, mut b) = fleet.pair_with_first_doomed().await;
    a.complete("chat", "first").await;
    let before = fleet.letta_id_of("chat").await;
    fleet.model.push([call("pay_slowly", 1).and_call("pay", json!({"cents": 2}))]);
    a.send("chat", "frozen").await.unwrap();
    fleet.until_paid("a 1").await;
    a.signal("STOP").await;
    fleet.finish_slow_payments();

    // Letta confirms no abort while a tool request is open.
    let settled = b.outcome("chat", "frozen").await;
    assert_eq!(statuses(&settled), [CallStatus::Unknown, CallStatus::NotStarted]);
    b.complete("chat", "next").await;
    assert_ne!(fleet.letta_id_of("chat").await, before);
    assert_eq!(last_request(&fleet.model).user_texts(), ["first", "frozen", "next"]);

    a.signal("CONT").await;
    eventually(async || a.send("chat", "late").await.ok()).await;
    assert_eq!(a.outcome("chat", "late").await.status, Status::Completed);
    assert_eq!(a.outcome("chat", "frozen").await, settled);
    assert_eq!(fleet.ledger(), ["a 1"]);
    assert_eq!(fleet.database.count("records WHERE key LIKE 'pending/%'").await, 0);
    assert_eq!(a.statuses("chat").await[1..3], [Status::Interrupted, Status::Completed]);
}

#[tokio::test]
async fn a_writer_frozen_at_any_moment_holds_no_lock() {
    const WRITE_TO: &str = "LETTA_AGENT_TEST_WRITE_TO";
    if let Ok(target) = std::env::var(WRITE_TO) {
        let (schema, url) = target.split_once(' ').unwrap();
        let store = PostgresStore::builder(url).schema(schema);
        let store = store.connect().await.unwrap();
        say(&());
        let entry = "x".repeat(100_000);
        loop {
            let lease = grant(&store, "lease", LONG).await;
            store.put(&lease, "key", &entry).await.unwrap();
            store.append(&lease, "key", &entry).await.unwrap();
            store.renew(&lease, LONG).await.unwrap();
            store.release(&lease).await.unwrap();
            // Fails once the test is gone, which ends this process.
            say(&());
        }
    }
    let database = Database::start().await;
    let target = format!("{} {}", database.schema, database.url);
    let test = "failures::a_writer_frozen_at_any_moment_holds_no_lock";
    let mut writer = Process::spawn(test, WRITE_TO, &target);
    writer.hear::<()>().await;
    let client = database.client().await;
    for _ in 0..40 {
        writer.hear::<()>().await;
        writer.signal("STOP").await;
        within(client.batch_execute("BEGIN; LOCK leases, records, later_lines; COMMIT"))
            .await
            .unwrap();
        writer.signal("CONT").await;
    }
}

#[tokio::test]
async fn letta_replays_nothing_when_replicas_redial() {
    let mut fleet = Fleet::start().await;
    let (mut a, mut b) = fleet.pair().await;
    for (replica, name) in [(&mut a, "a"), (&mut b, "b")] {
        fleet.model.push([call("pay_slowly", 1)]);
        replica.send(name, &format!("cut-{name}")).await.unwrap();
        fleet.until_paid(&format!("{name} 1")).await;
    }
    fleet.letta.restart().await.unwrap();
    assert_eq!(a.outcome("a", "cut-a").await.status, Status::Interrupted);
    assert_eq!(b.outcome("b", "cut-b").await.status, Status::Interrupted);
    let (_, _, mut c) =
        tokio::join!(a.complete("b", "next"), b.complete("a", "next"), fleet.replica("c"));
    c.complete("a", "last").await;
    assert_eq!(last_request(&fleet.model).user_texts(), ["cut-a", "next", "last"]);
    assert_eq!(["cut-a", "cut-b"].map(|key| fleet.beginnings(key)), [1; 2]);
    assert_eq!(fleet.ledger(), ["a 1", "b 1"]);
}

#[tokio::test]
async fn dialling_and_replay_suppression_wait_for_each_other() {
    let fleet = Fleet::start().await;
    let (mut a, mut b) = fleet.pair_with_first_doomed().await;
    fleet.model.push([call("pay_slowly", 1)]);
    a.send("chat", "cut").await.unwrap();
    fleet.until_paid("a 1").await;
    a.kill().await;

    // The test stands in for a replica that is in the middle of either.
    let store = fleet.database.store().await;
    let dial = grant(&store, "dial", LONG).await;
    eventually(async || {
        (fleet.database.count("leases WHERE expires > now()").await == 1).then_some(())
    })
    .await;
    let mut c = Process::launch(&fleet.config("c"));
    let release_once_both_wait = async {
        // Only a replica that is refused asks this often, and no other lease is held.
        let asked = "SELECT query_start::text FROM pg_stat_activity \
                     WHERE application_name = $1 AND query LIKE '%' || current_schema || '%acquire%'";
        let client = fleet.database.client().await;
        for replica in ["b", "c"] {
            let mut times = HashSet::<String>::new();
            eventually(async || {
                let rows = client.query(asked, &[&replica]).await.unwrap();
                times.extend(rows.iter().map(|row| row.get::<_, String>(0)));
                (times.len() > 10).then_some(())
            })
            .await;
        }
        assert_eq!(fleet.beginnings("next"), 0);
        store.release(&dial).await.unwrap();
    };
    tokio::join!(b.complete("chat", "next"), c.hear::<String>(), release_once_both_wait);
}

#[tokio::test]
async fn without_the_database_nothing_is_sent_and_service_resumes() {
    let fleet = Fleet::start().await;
    let relay = Relay::start(&fleet.database).await;
    let mut a =
        Process::replica(Config { database_url: relay.url.clone(), ..fleet.doomed("a") }).await;
    a.complete("idle", "before").await;
    let gate = Gate::new();
    fleet.model.push([Reply::new().and_wait(&gate).and_call("pay", json!({"cents": 1}))]);
    a.send("running", "cut").await.unwrap();
    within(gate.reached()).await;

    relay.cut();
    gate.open();
    let refused = a.send("idle", "during").await.unwrap_err();
    assert_eq!(refused.kind(), ErrorKind::StoreUnavailable);
    assert!(refused.is_retryable() && refused.to_string().contains("is unavailable"), "{refused}");
    let expired = async || fleet.database.count("leases WHERE expires > now()").await == 0;
    eventually(async || expired().await.then_some(())).await;
    assert_eq!(fleet.beginnings("during"), 0);

    relay.mend();
    a.complete("idle", "during").await;
    assert_eq!(a.outcome("running", "cut").await.status, Status::Interrupted);
    a.complete("running", "after").await;
    assert!(fleet.ledger().is_empty(), "a call that can't be journalled doesn't start");
}
