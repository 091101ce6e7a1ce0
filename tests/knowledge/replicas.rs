//! Replicas that share a store, and have a Letta each.

use std::{sync::Arc, time::Duration};

use letta_agent::{
    Agent, FileStateStore, InMemoryTranscriptStore, Result, Runtime, RuntimeBuilder, StateStore,
    history::Search,
    testing::{Gate, Reply, ScriptedModel, TestRuntime, local_server},
};
use serde_json::json;
use tempfile::TempDir;

use crate::{
    common::{
        store::{Hook, Hooked, Write},
        *,
    },
    planting::traces,
    versions::{commit, texts_of},
};

#[derive(Debug)]
struct Plain;

impl Hook for Plain {
    const CLOSES: bool = false;

    async fn around(&self, _: Write, make: impl Future<Output = Result<()>>) -> Result<()> {
        make.await
    }
}

struct Service {
    model: ScriptedModel,
    store: Arc<dyn StateStore>,
    transcripts: InMemoryTranscriptStore,
    _dir: TempDir,
}

impl Service {
    async fn new() -> Self {
        let dir = tempfile::tempdir().unwrap();
        let files = FileStateStore::open(dir.path()).await.unwrap();
        let store = Arc::new(Hooked { files, hook: Plain, leases_expire: true });
        Self { model: model().await, store, transcripts: InMemoryTranscriptStore::new(), _dir: dir }
    }

    async fn replica(&self, configure: fn(RuntimeBuilder) -> RuntimeBuilder) -> TestRuntime {
        let replica = TestRuntime::start_with(&self.model, |builder| {
            let builder = builder.state_store(self.store.clone()).lease_ttl(Duration::from_secs(5));
            configure(builder.transcript_store(self.transcripts.clone()))
        });
        replica.await.unwrap()
    }
}

async fn open(runtime: &Runtime, tenant: &str) -> Agent {
    runtime.open_for(define("desk").build().unwrap(), tenant).await.unwrap()
}

/// The replica before may still hold the conversation for a moment.
async fn say(agent: &Agent, key: &str, text: &str) {
    let chat = agent.conversation(key).await.unwrap();
    let turn = eventually(async || chat.send(text).await.ok()).await;
    let outcome = within(turn.outcome()).await;
    assert_eq!((outcome.error, outcome.rebuilt), (None, false));
}

#[tokio::test]
#[ignore = "slow"]
async fn a_conversation_and_a_memory_go_back_and_forth() {
    let service = Service::new().await;
    let (model, (a, b)) =
        (&service.model, tokio::join!(service.replica(|it| it), service.replica(|it| it)));
    let agents = [open(&a, "ann").await, open(&b, "ann").await];
    // Each Letta numbers its conversations from one, so this has the id that `main` has on the other.
    say(&agents[1], "other", "Not for main").await;
    let said = ["one", "two", "three", "four"];
    for (number, text) in said.iter().enumerate() {
        let (here, there) = (&agents[number % 2], &agents[(number + 1) % 2]);
        there.memory().write("last.md", &format!("[{text}]")).await.unwrap();
        say(here, "main", text).await;
        assert_eq!(last_request(model).user_texts(), said[..=number]);
        assert!(last_request(model).system().contains(&format!("[{text}]")));
        let history = there.conversation("main").await.unwrap().history();
        assert_eq!(history.tail(20).await.unwrap().len(), 2 * number + 2);
        for agent in [here, there] {
            let found = agent.search(Search::ranked(*text)).await.unwrap().matches;
            assert_eq!(found.iter().filter(|it| it.snippet == *text).count(), 1, "{found:?}");
        }
    }

    // Between two steps of a turn.
    let gate = Gate::new();
    model.push([Reply::new().and_wait(&gate).and_call("memory_list", json!({}))]);
    tokio::join!(say(&agents[1], "main", "five"), async {
        within(gate.reached()).await;
        agents[0].memory().write("last.md", "[meanwhile]").await.unwrap();
        gate.open();
    });
    let request = last_request(model);
    assert!(request.system().contains("[meanwhile]") && !request.mentions("[four]"));

    // A commit in one copy loses to a change in the store, and is kept as an old version.
    say(&agents[0], "main", "six").await;
    let id = agents[0].letta_id();
    commit(&a.state_dir().join(format!("letta/backend/memfs/{id}/memory")), "last.md", "[dreamt]")
        .await;
    agents[1].memory().write("last.md", "[stored]").await.unwrap();
    say(&agents[0], "main", "seven").await;
    assert!(last_request(model).mentions("[stored]") && !last_request(model).mentions("[dreamt]"));
    assert_eq!(texts_of(&agents[1], "last.md").await[..3], ["[dreamt]", "[stored]", "[meanwhile]"]);
    for replica in [a, b] {
        replica.shutdown().await.unwrap();
    }
}

#[tokio::test]
#[ignore = "slow"]
async fn every_replica_drops_what_is_erased_and_one_that_was_down_does_so_first() {
    let service = Service::new().await;
    let (a, mut b) = tokio::join!(service.replica(|it| it), service.replica(|it| it));
    for is_down in [false, true] {
        let there = open(&b, "ann").await;
        there.memory().write("people.md", "Quokka one").await.unwrap();
        say(&there, "main", "Quokka one").await;
        say(&there, "forgotten", "Quokka two").await;
        say(&open(&b, "bob").await, "main", "Quokka three").await;
        assert!(!traces(b.state_dir(), "quokka").is_empty());
        if is_down {
            b.shutdown().await.unwrap();
        }
        let here = open(&a, "ann").await;
        here.erase("Quokka one").await.unwrap();
        here.conversation("forgotten").await.unwrap().forget().await.unwrap();
        a.erase_tenant("bob").await.unwrap();
        if is_down {
            b.restart().await.unwrap();
            assert_eq!(traces(b.state_dir(), "quokka"), [""; 0]);
        }
        eventually(async || traces(b.state_dir(), "quokka").is_empty().then_some(())).await;
        say(&open(&b, "ann").await, "main", "Go on").await;
        let request = last_request(&service.model);
        assert!(request.user_texts()[0] == "███" && !request.mentions("Quokka"));
    }
    for replica in [a, b] {
        replica.shutdown().await.unwrap();
    }
}

#[tokio::test]
async fn an_unused_copy_is_dropped_and_comes_back() {
    let service = Service::new().await;
    let replica = service.replica(|it| it.copy_retention(Duration::from_secs(2))).await;
    let agent = open(&replica, "ann").await;
    agent.memory().write("tea.md", "Likes oolong.").await.unwrap();
    say(&agent, "main", "Tell me of oolong").await;
    let theirs =
        json!({"type": "agent_create", "body": {"name": "theirs", "model": ScriptedModel::MODEL}});
    let theirs = replica.request(theirs).await.unwrap()["agent"]["id"].take();

    let memory = replica.state_dir().join("letta/backend/memfs").join(agent.letta_id());
    eventually(async || (!memory.exists()).then_some(())).await;
    assert_eq!(traces(replica.state_dir(), "oolong"), [""; 0]);
    replica.request(json!({"type": "agent_retrieve", "agent_id": theirs})).await.unwrap();
    say(&agent, "main", "More").await;
    let request = last_request(&service.model);
    assert_eq!(request.user_texts(), ["Tell me of oolong", "More"]);
    assert!(request.system().contains("Likes oolong."));
    replica.shutdown().await.unwrap();
}

#[tokio::test]
async fn the_agents_of_a_dead_server_go_on_elsewhere() {
    let (model, mut remote) =
        (model().await, letta_agent::testing::TestServer::start().await.unwrap());
    let (first, second) = (remote.remote().without_gateway(), local_server().await.unwrap());
    let runtime = TestRuntime::start_with(&model, |builder| {
        builder.server(first).add_server("second", second).lease_ttl(Duration::from_secs(1))
    });
    let runtime = runtime.await.unwrap();
    let pair = [open(&runtime, "ann").await, open(&runtime, "bob").await];
    let agent = pair.iter().find(|agent| agent.server_name().is_none()).unwrap();
    agent.memory().write("tea.md", "Likes oolong.").await.unwrap();
    say(agent, "main", "Before").await;

    remote.kill().await;
    eventually(async || (!agent.is_connected()).then_some(())).await;
    let outcome = run(&agent.conversation("main").await.unwrap(), "After").await;
    assert_eq!((outcome.text.as_str(), agent.server_name()), ("ok", Some("second")));
    assert!(["Before", "Likes oolong."].iter().all(|text| last_request(&model).mentions(text)));
    runtime.shutdown().await.unwrap();
}
