//! Several servers, with the agents' places in the database.

use futures::future::join_all;
use letta_agent::{Runtime, testing::TestServer};

use crate::{
    common::{define, model, run, upgrade},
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
        let builder = builder.server(first.remote()).add_server("second", second.remote());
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
    let (dir, database) = (upgrade::unpack("0.1.0/postgres.tar.gz"), Database::start().await);
    let dump = std::fs::read_to_string(dir.path().join("dump.sql")).unwrap();
    let dump = dump.replace("fixture_schema", &database.schema);
    database.client().await.batch_execute(&dump).await.unwrap();
    let store = database.store().await;
    let builder = Runtime::builder("test").state_store(store.clone()).transcript_store(store);
    upgrade::assert_opens_whole(dir.path(), builder).await;
}
