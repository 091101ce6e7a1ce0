//! Erasing, importing and taking in, with the database as the store.

#[path = "../knowledge/either_store.rs"]
mod either_store;
#[path = "../knowledge/kills.rs"]
mod kills;

use crate::{cluster::programs, database::Database, spread::restore};

#[tokio::test]
async fn an_erasure_is_finished_after_a_kill_at_any_write() {
    const TEST: &str = "knowledge::an_erasure_is_finished_after_a_kill_at_any_write";
    if kills::is_host() {
        return kills::at_each_write(TEST, None).await;
    }
    let (database, pg_dump) =
        (Database::start().await, programs().unwrap_or_default().join("pg_dump"));
    kills::at_each_write(TEST, Some((database.url.clone(), database.schema.clone(), pg_dump)))
        .await;
}

#[tokio::test]
async fn a_tenant_is_the_same_after_an_export_and_an_import() {
    let database = Database::start().await;
    let store = database.store().await;
    either_store::assert_round_trip(|it| it.state_store(store.clone()).transcript_store(store))
        .await;
}

#[tokio::test]
async fn an_earlier_releases_agents_outlive_letta_once_they_are_taken_in() {
    let (dir, _database, builder) = restore("every-record/postgres.tar.gz").await;
    either_store::assert_outlives_letta(dir.path(), builder).await;
}
