//! Several servers in one runtime.

use std::path::Path;

use futures::future::join_all;
use letta_agent::{
    Agent, Error, ErrorKind, Result, Runtime, RuntimeBuilder, Server, Status,
    testing::{Gate, Reply, ScriptedModel, TestRuntime, TestServer, local_server},
};
use serde_json::json;

use crate::common::{
    files::mentions,
    store::{Hook, Hooked, Write},
    *,
};

async fn open(runtime: &Runtime, tenant: &str) -> Result<Agent> {
    runtime.open_for(define("desk").build()?, tenant).await
}

/// Two new agents: the one on the first server, and the other.
async fn open_pair(runtime: &Runtime, tenants: [&str; 2]) -> [Agent; 2] {
    let mut pair = [open(runtime, tenants[0]).await, open(runtime, tenants[1]).await]
        .map(|agent| agent.unwrap());
    pair.sort_by_key(|agent| agent.server_name().is_some());
    assert_eq!(pair.each_ref().map(Agent::server_name), [None, Some("second")]);
    pair
}

async fn say(agent: &Agent, text: &str) -> String {
    run(&agent.conversation("main").await.unwrap(), text).await.text
}

async fn count_agents(on_its_server: &Agent) -> usize {
    let listed = on_its_server.request(json!({"type": "agent_list", "query": {}})).await;
    listed.unwrap()["agents"].as_array().unwrap().len()
}

fn builder(model: &ScriptedModel, dir: &Path, [first, second]: &[TestServer; 2]) -> RuntimeBuilder {
    let builder = Runtime::builder("test").state_dir(dir).provider(model.provider());
    builder
        .server(first.remote().without_gateway())
        .add_server("second", second.remote().without_gateway())
}

async fn two_servers() -> [TestServer; 2] {
    let (first, second) = tokio::join!(TestServer::start(), TestServer::start());
    [first.unwrap(), second.unwrap()]
}

#[tokio::test]
#[ignore = "slow"]
async fn started_servers_each_keep_their_own_agents() {
    let (model, second) = (model().await, local_server().await.unwrap());
    let runtime = TestRuntime::start_with(&model, |builder| builder.add_server("second", second));
    let mut runtime = runtime.await.unwrap();
    assert!(runtime.is_guarded(ScriptedModel::MODEL).await.unwrap());
    let pair = open_pair(&runtime, ["ann", "bob"]).await;
    // Each server numbers its conversations from one, so these two have the same id.
    let said = ["first's own words", "second's own words"];
    assert_eq!(join_all([say(&pair[0], said[0]), say(&pair[1], said[1])]).await, ["ok"; 2]);

    runtime.restart().await.unwrap();
    for (agent, words) in pair.iter().zip(said) {
        let again = open(&runtime, agent.tenant_key().unwrap()).await.unwrap();
        assert_eq!(
            (again.letta_id(), again.server_name()),
            (agent.letta_id(), agent.server_name())
        );
        say(&again, "more").await;
        assert_eq!(last_request(&model).user_texts(), [words, "more"]);
    }
    let homes = ["letta", "servers/second/letta"].map(|home| runtime.state_dir().join(home));
    let holders = |words| homes.each_ref().map(|home| mentions(home, words));
    assert_eq!(said.map(holders), [[true, false], [false, true]]);

    assert!(runtime.delete_agent("desk", pair[1].tenant_key()).await.unwrap());
    assert!(!homes[1].join("backend/memfs").join(pair[1].letta_id()).exists());
    assert_eq!(
        say(&open(&runtime, pair[0].tenant_key().unwrap()).await.unwrap(), "hi").await,
        "ok"
    );
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
#[ignore = "slow"]
async fn a_dead_server_disturbs_only_its_own_agents() {
    let (model, dir, mut servers) =
        (model().await, tempfile::tempdir().unwrap(), two_servers().await);
    let builder = builder(&model, dir.path(), &servers).max_turns_in_flight(1);
    let runtime = builder.clone().start().await.unwrap();
    let [spared, hit] = open_pair(&runtime, ["ann", "bob"]).await;
    let (gates, mut turns) = ([Gate::new(), Gate::new()], Vec::new());
    for (agent, gate) in [&spared, &hit].into_iter().zip(&gates) {
        model.push([Reply::new().and_wait(gate).and_text("done")]);
        turns.push(agent.conversation("main").await.unwrap().send("begin").await.unwrap());
        within(gate.reached()).await;
    }
    let hit_chat = hit.conversation("main").await.unwrap();

    servers[1].kill().await;
    assert_eq!(within(turns.remove(1).outcome()).await.status, Status::Interrupted);
    eventually(async || (!hit.is_connected()).then_some(())).await;
    // This one waits for its server, and holds that server's only place meanwhile.
    let waiting = hit_chat.send("later").await.unwrap();
    gates.iter().for_each(Gate::open);
    assert_eq!(within(turns.remove(0).text()).await.unwrap(), "done");
    assert_eq!(say(&spared, "again").await, "ok");
    assert!(runtime.is_connected() && spared.is_connected());
    for tenant in ["cy", "di"] {
        assert_eq!(open(&runtime, tenant).await.unwrap().server_name(), None);
    }
    servers[1].restart().await.unwrap();
    assert_eq!(within(waiting.text()).await.unwrap(), "ok");
    runtime.shutdown().await.unwrap();

    // Nor does it keep a host from starting, unless it is the last.
    servers[0].kill().await;
    let runtime = builder.clone().start().await.unwrap();
    assert_eq!(say(&open(&runtime, hit.tenant_key().unwrap()).await.unwrap(), "hi").await, "ok");
    runtime.shutdown().await.unwrap();
    servers[1].kill().await;
    assert_eq!(builder.start().await.unwrap_err().kind(), ErrorKind::Disconnected);
}

/// Fails the write of every agent's record, which comes after Letta has made the agent.
#[derive(Debug)]
struct NoAgentRecords;

impl Hook for NoAgentRecords {
    async fn around(
        &self,
        write: Write,
        make: impl Future<Output = Result<()>> + Send,
    ) -> Result<()> {
        match write.key.starts_with("agents/") {
            true => Err(Error::new(ErrorKind::Store, "the disk is full")),
            false => make.await,
        }
    }
}

#[tokio::test]
async fn an_agent_stays_where_it_was_put() {
    let (model, dir, servers) = (model().await, tempfile::tempdir().unwrap(), two_servers().await);
    let both = builder(&model, dir.path(), &servers);
    let store = Hooked::open(dir.path(), NoAgentRecords).await.unwrap();
    let runtime = both.clone().state_store(store).start().await.unwrap();
    for tenant in ["ann", "bob"] {
        assert_eq!(open(&runtime, tenant).await.unwrap_err().kind(), ErrorKind::Store);
    }
    runtime.shutdown().await.unwrap();

    // Creations that were cut short end where they began. Racing opens agree on one server.
    let runtime = both.clone().start().await.unwrap();
    let pair = open_pair(&runtime, ["bob", "ann"]).await;
    assert_eq!([count_agents(&pair[0]).await, count_agents(&pair[1]).await], [1, 1]);
    let [one, other] =
        join_all([open(&runtime, "cy"), open(&runtime, "cy")]).await.try_into().unwrap();
    assert_eq!(one.unwrap().letta_id(), other.unwrap().letta_id());
    assert_eq!(count_agents(&pair[0]).await + count_agents(&pair[1]).await, 3);

    let body = json!({"name": "theirs", "model": ScriptedModel::MODEL});
    let made = pair[1].request(json!({"type": "agent_create", "body": body})).await.unwrap();
    let id = made["agent"]["id"].as_str().unwrap();
    let adopted = runtime.adopt(define("theirs").build().unwrap(), None, id).await.unwrap();
    assert_eq!(adopted.server_name(), Some("second"));
    let missing = runtime.adopt(define("none").build().unwrap(), None, "agent-local-none").await;
    assert_eq!(missing.unwrap_err().kind(), ErrorKind::NotFound);
    runtime.shutdown().await.unwrap();

    // Without its server it is restored on the first, and with it again it goes back.
    let first_only = Runtime::builder("test").state_dir(dir.path()).provider(model.provider());
    let runtime = first_only.server(servers[0].remote().without_gateway()).start().await.unwrap();
    let tenant = pair[1].tenant_key().unwrap();
    let moved = open(&runtime, tenant).await.unwrap();
    assert_eq!((say(&moved, "hi").await.as_str(), moved.server_name()), ("ok", None));
    runtime.shutdown().await.unwrap();
    let runtime = both.start().await.unwrap();
    let back = open(&runtime, tenant).await.unwrap();
    assert_eq!((say(&back, "back").await.as_str(), back.letta_id()), ("ok", pair[1].letta_id()));
    assert!(last_request(&model).mentions("hi"));
    runtime.shutdown().await.unwrap();

    let wrong_token = Server::remote(servers[1].url()).token("not-the-token");
    let first = Runtime::builder("test").state_dir(dir.path()).server(servers[0].remote());
    let refused = first.clone().add_server("second", wrong_token).start().await.unwrap_err();
    assert_eq!(refused.kind(), ErrorKind::Unauthorized);
    let (second, long) = (|| servers[1].remote(), "x".repeat(65));
    let bad_names = ["", "../up", "Second", &long]
        .map(|name| (first.clone().add_server(name, second()), "needs a name"));
    let repeats = [
        (first.clone().add_server("a", second()).add_server("a", Server::local()), "added twice"),
        (first.add_server("a", servers[0].remote()), "the URL of another"),
    ];
    for (builder, words) in bad_names.into_iter().chain(repeats) {
        let refused = builder.start().await.unwrap_err();
        assert_error(&refused, ErrorKind::InvalidConfig, words);
    }
}

#[tokio::test]
async fn a_state_directory_of_the_first_release_opens_whole_and_keeps_its_server() {
    let dir = upgrade::unpack("0.1.0/files.tar.gz");
    upgrade::assert_opens_whole(dir.path(), Runtime::builder("test")).await;
}
