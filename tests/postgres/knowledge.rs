//! Searching, erasing, importing and taking in, with the database as the store.

#[path = "../knowledge/either_store.rs"]
mod either_store;
#[path = "../knowledge/kills.rs"]
mod kills;

use letta_agent::{Input, history::Search, testing::TestRuntime};

use crate::{cluster::programs, common::*, database::Database, spread::restore};

#[tokio::test]
async fn an_erasure_is_finished_after_a_kill_at_any_write() {
    const TEST: &str = "knowledge::an_erasure_is_finished_after_a_kill_at_any_write";
    if kills::is_host() {
        return kills::at_each_write(TEST, None).await;
    }
    let pg_dump = programs().map(|dir| dir.join("pg_dump")).filter(|it| it.is_file());
    let (database, pg_dump) = (Database::start().await, pg_dump.unwrap_or("pg_dump".into()));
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

#[tokio::test]
async fn what_release_0_2_0_stored_opens_whole() {
    let (dir, _database, builder) = restore("0.2.0/postgres.tar.gz").await;
    either_store::assert_release_opens(dir.path(), builder, None).await;
}

#[tokio::test]
async fn a_search_on_one_replica_follows_the_turns_and_erasures_of_another() {
    let (database, model) = (Database::start().await, model().await);
    let mut replicas = Vec::new();
    for _ in 0..2 {
        let store = database.store().await;
        let runtime = TestRuntime::start_with(&model, |it| {
            it.state_store(store.clone()).transcript_store(store)
        });
        let runtime = runtime.await.unwrap();
        replicas.push((
            runtime.open_for(define("desk").build().unwrap(), "ann").await.unwrap(),
            runtime,
        ));
    }
    let finds =
        async |word| !replicas[1].0.search(Search::ranked(word)).await.unwrap().matches.is_empty();
    let chat = replicas[0].0.conversation("main").await.unwrap();
    for word in ["boiler", "kettle", "toaster"] {
        assert!(!finds(word).await);
        run(&chat, Input::text(word).key(word)).await;
        assert!(finds(word).await);
    }
    chat.rewind("toaster").await.unwrap();
    replicas[0].0.erase("kettle").await.unwrap();
    replicas[0].1.knowledge("desk").write("a/parking.md", "Level two.").await.unwrap();
    assert!(!finds("toaster kettle").await && finds("boiler").await && finds("level").await);
    for (_, runtime) in &replicas {
        runtime.shutdown().await.unwrap();
    }
}
