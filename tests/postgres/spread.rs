//! Several servers, with the agents' places in the database.

use futures::future::join_all;
use letta_agent::{Runtime, RuntimeBuilder, testing::TestServer};
use tempfile::TempDir;

use crate::{
    common::{define, every_record, migration, model, run, upgrade},
    database::Database,
};

#[tokio::test]
async fn replicas_agree_on_each_agents_server() {
    let (model, database) = (model().await, Database::start().await);
    let (first, second) = tokio::join!(TestServer::start(), TestServer::start());
    let (first, second, dir) = (first.unwrap(), second.unwrap(), tempfile::tempdir().unwrap());
    let mut replicas = Vec::new();
    for name in ["a", "b"] {
        let store = database.store().await;
        let builder = Runtime::builder("test").state_dir(dir.path().join(name)).replica_name(name);
        let builder = builder.state_store(store.clone()).transcript_store(store);
        let builder = builder
            .server(first.remote().without_gateway())
            .add_server("second", second.remote().without_gateway());
        replicas.push(builder.provider(model.provider()).start().await.unwrap());
    }
    let desk = define("desk").build().unwrap();
    for tenant in ["ann", "bob"] {
        let opens = replicas.iter().map(|replica| replica.open_for(desk.clone(), tenant));
        let agents: Vec<_> = join_all(opens).await.into_iter().map(Result::unwrap).collect();
        let [here, there] = [0, 1].map(|at| (agents[at].letta_id(), agents[at].server_name()));
        assert_eq!(here, there);
        for agent in &agents {
            assert_eq!(run(&agent.conversation("main").await.unwrap(), "hi").await.text, "ok");
        }
        // One more on a single replica, so that the two are out of step in one of the races.
        replicas[0].open_for(desk.clone(), format!("{tenant}'s friend")).await.unwrap();
    }
    for replica in replicas {
        replica.shutdown().await.unwrap();
    }
}

#[tokio::test]
async fn a_schema_of_the_first_release_opens_whole_and_keeps_its_server() {
    let (dir, _database, builder) = restore("0.1.0/postgres.tar.gz").await;
    upgrade::assert_opens_whole(dir.path(), builder).await;
}

#[tokio::test]
async fn a_database_with_every_kind_of_record_opens_whole() {
    let (dir, _database, builder) = restore("every-record/postgres.tar.gz").await;
    every_record::assert_opens_whole(dir.path(), builder).await;
}

#[tokio::test]
async fn a_migration_that_is_cut_off_is_finished_and_the_work_goes_on() {
    let (dir, database, builder) = restore("every-record/postgres.tar.gz").await;
    let (store, fate) = (std::sync::Arc::new(database.store().await), migration::Parked::Approved);
    migration::assert_survives_any_cut(dir.path(), store, builder, fate).await;
}

/// A fixture's state directory, and a runtime's builder on a database that holds its dump.
pub async fn restore(fixture: &str) -> (TempDir, Database, RuntimeBuilder) {
    let (dir, database) = (upgrade::unpack(fixture), Database::start().await);
    let dump = std::fs::read_to_string(dir.path().join("dump.sql")).unwrap();
    // The dead writer's leases have run out, whatever this machine's clock says.
    let script = dump + "UPDATE fixture_schema.leases SET expires = now();";
    let script = script.replace("fixture_schema", &database.schema);
    database.client().await.batch_execute(&script).await.unwrap();
    let store = database.store().await;
    (dir, database, Runtime::builder("test").state_store(store.clone()).transcript_store(store))
}
