//! Waiting work that replicas share.

use std::time::Duration;

use letta_agent::{
    Delivery, Runtime, Status,
    postgres::PostgresStore,
    testing::{Gate, Reply, TestRuntime},
};

use crate::{
    common::{define, within},
    database::Database,
    fleet::Fleet,
    kills, soak,
};

async fn database() -> (Database, kills::Database) {
    let database = Database::start().await;
    let access = (database.url.clone(), database.schema.clone());
    (database, Some(access))
}

#[tokio::test]
async fn a_kill_at_any_step_leaves_the_rest_to_another_replica() {
    kills::at_each_step("inbox::a_kill_at_any_step_leaves_the_rest_to_another_replica", database)
        .await;
}

#[tokio::test]
async fn two_replicas_answer_every_message_through_outages_and_kills() {
    soak::run("inbox::two_replicas_answer_every_message_through_outages_and_kills", database).await;
}

async fn replica(fleet: &Fleet) -> TestRuntime {
    let store = PostgresStore::builder(&fleet.database.url).schema(&fleet.database.schema);
    let store = store.connect().await.unwrap();
    let runtime = TestRuntime::start_with(&fleet.model, |builder| {
        builder
            .server(fleet.letta.remote().without_gateway())
            .state_store(store.clone())
            .transcript_store(store)
    });
    runtime.await.unwrap()
}

#[tokio::test]
async fn one_replica_accepts_and_delivers_what_another_runs_and_can_replace_its_turn() {
    let (fleet, gate) = (Fleet::start().await, Gate::new());
    let (front, worker) = (replica(&fleet).await, replica(&fleet).await);
    let (sender, mut delivered) = tokio::sync::mpsc::unbounded_channel();
    let consume =
        move |it: Delivery| std::future::ready(sender.send(it.outcome).map_err(Into::into));
    front.outbox("replies").unwrap().consume(consume).await.unwrap();
    worker.serve(define("desk").build().unwrap()).await.unwrap();
    let inbox = Runtime::inbox(&front, "desk", Some("ann"), "main").unwrap().replacing();
    fleet.model.push([Reply::new().and_wait(&gate)]);

    let old = inbox.send("old").await.unwrap();
    within(gate.reached()).await;
    let new = inbox
        .send_at(std::time::SystemTime::now() + Duration::from_millis(50), "new")
        .await
        .unwrap();
    for wanted in [(old, Status::Cancelled), (new, Status::Completed)] {
        let outcome = within(delivered.recv()).await.unwrap();
        assert_eq!((outcome.key, outcome.status), wanted);
    }
    front.shutdown().await.unwrap();
    worker.shutdown().await.unwrap();
}
