//! One agent for each definition and one conversation for each key: kept, adopted and removed.

use std::{
    fs,
    path::{Path, PathBuf},
};

use letta_agent::{
    Agent, AgentDefinition, ErrorKind, Input, Result, Runtime, RuntimeBuilder, Server, Status,
    testing::{Gate, Reply, ScriptedModel, TestServer, local_server},
};
use serde_json::{Value, json};

use crate::{
    common::{files::*, *},
    rig::{Kind, Rig, create, host::Host, job, on_link, worker::Job},
};

fn builder(dir: &Path, server: Server, model: &ScriptedModel) -> RuntimeBuilder {
    Runtime::builder("identity").state_dir(dir).server(server).provider(model.provider())
}

fn desk() -> AgentDefinition {
    define("desk").build().unwrap()
}

async fn agent_ids(runtime: &Runtime) -> Vec<Value> {
    let listed = runtime.request(json!({"type": "agent_list", "query": {"limit": 100}})).await;
    listed.unwrap()["agents"].as_array().unwrap().iter().map(|agent| agent["id"].clone()).collect()
}

fn pending_tag(dir: &Path) -> Value {
    let intent = fs::read(&files_below(dir)[0]).unwrap();
    serde_json::from_slice::<Value>(&intent).unwrap()["data"]["create"]["tag"].take()
}

#[tokio::test]
#[ignore = "slow"]
async fn two_processes_race_and_pending_creations_are_resolved_by_their_tags() {
    let mut rig = Rig::start(Kind::Remote).await;
    rig.host.kill().await;
    let (one, other) = futures::join!(Host::start(&rig.config), Host::start(&rig.config));
    let ((Ok(winner), Err(refusal)) | (Err(refusal), Ok(winner))) = (one, other) else {
        panic!("exactly one should have started");
    };
    assert_eq!(refusal.kind(), ErrorKind::Busy);
    rig.host = winner;
    let Err(refusal) = Host::start(&rig.config).await else { panic!("it should be refused") };
    assert_eq!(refusal.owner(), Some(format!("process {}", rig.host.pid()).as_str()));

    let of = |tenant: &str| Job { tenant: tenant.into(), ..job("main", "hello") };
    drop(rig.park(&of("main"), on_link(&["to-host", "conversation_create_response"])).await);
    for tenant in ["twice", "unwanted"] {
        drop(rig.park(&of(tenant), on_link(&["to-host", "agent_create_response"])).await);
    }
    rig.host.kill().await;
    let runtime = rig.successor().start().await.unwrap();
    let pending = rig.config.dir.join("state/records/pending");

    // An agent that was made but never recorded can be deleted.
    assert!(runtime.delete_agent("desk", Some("unwanted")).await.unwrap());
    assert_eq!(agent_ids(&runtime).await.len(), 2);

    // A request that was still under way at a crash can make a second one with the same tag.
    let agent = runtime.open_for(desk(), "main").await.unwrap();
    let is_agents = |file: &&PathBuf| file.parent().unwrap().parent() == Some(&pending);
    let intents = files_below(&pending);
    let tag = pending_tag(intents.iter().find(|file| !is_agents(file)).unwrap());
    let copy =
        create(&runtime, "conversation", json!({"agent_id": agent.letta_id(), "tags": [tag]}));
    let copy = copy.await;
    let chat = agent.conversation("main").await.unwrap();
    assert_eq!(chat.info().await.unwrap().duplicates, [copy]);

    let body =
        json!({"name": "desk", "model": ScriptedModel::MODEL, "tags": [pending_tag(&pending)]});
    let copy = create(&runtime, "agent", body).await;
    let twice = runtime.open_for(desk(), "twice").await.unwrap();
    assert_eq!(twice.duplicates(), [copy]);
    assert!(files_below(&pending).is_empty());
    assert!(runtime.delete_agent("desk", Some("twice")).await.unwrap());
    assert_eq!(agent_ids(&runtime).await, [agent.letta_id()]);

    // An agent that is gone comes back from the store, and is not mistaken for one with its name.
    agent.memory().write("tea.md", "Likes oolong.").await.unwrap();
    runtime.request(json!({"type": "agent_delete", "agent_id": agent.letta_id()})).await.unwrap();
    let namesake =
        create(&runtime, "agent", json!({"name": "desk", "model": ScriptedModel::MODEL}));
    let namesake = namesake.await;
    let restored = runtime.open_for(desk(), "main").await.unwrap();
    run(&restored.conversation("later").await.unwrap(), "What do I like?").await;
    assert!(last_request(&rig.model).mentions("Likes oolong."));
    assert_eq!(agent_ids(&runtime).await.len(), 2);
    assert!(runtime.delete_agent("desk", Some("main")).await.unwrap());
    assert_eq!(agent_ids(&runtime).await, [namesake]);
    assert_ne!(runtime.open_for(desk(), "main").await.unwrap().letta_id(), agent.letta_id());
    runtime.shutdown().await.unwrap();
}

/// The steps in `docs/storage.md`, once the backend directory has been copied.
async fn come_from_ai_sdk_letta(runtime: &Runtime, mapping: &Value) -> Result<Agent> {
    let id = |name: &str| mapping[name].as_str().unwrap_or_default();
    let agent = runtime.adopt(desk(), None, id("agentId")).await?;
    agent.adopt_conversation("main", id("conversationId")).await?;
    Ok(agent)
}

#[tokio::test]
#[ignore = "slow"]
async fn an_agent_from_elsewhere_is_adopted_with_its_memory_and_history() {
    let (model, mut server) = (model().await, TestServer::start().await.unwrap());
    let (old_dir, new_dir) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    let old =
        builder(old_dir.path(), server.remote().without_gateway(), &model).start().await.unwrap();
    let theirs = define("theirs").instructions("You are the old assistant.").build().unwrap();
    let agent = old.open(theirs.clone()).await.unwrap();
    agent.memory().write("tea.md", "Likes oolong.").await.unwrap();
    let chat = agent.conversation("any").await.unwrap();
    run(&chat, "Before the move").await;
    let mapping = json!({
        "backend": server.dir().join("letta/backend"),
        "agentId": agent.letta_id(),
        "conversationId": chat.info().await.unwrap().letta_id,
    });
    old.shutdown().await.unwrap();
    server.kill().await;

    // The same records need nothing of that backend.
    let local = local_server().await.unwrap();
    let lost = builder(old_dir.path(), local.clone(), &model).start().await.unwrap();
    run(&lost.open(theirs).await.unwrap().conversation("any").await.unwrap(), "Elsewhere").await;
    let request = last_request(&model);
    assert!(request.mentions("Likes oolong.") && request.mentions("Before the move"));
    lost.shutdown().await.unwrap();

    copy_tree(mapping["backend"].as_str().unwrap().as_ref(), &new_dir.path().join("letta/backend"));
    let runtime = builder(new_dir.path(), local, &model).start().await.unwrap();
    let unknown = runtime.adopt(desk(), None, "agent-local-unknown").await.unwrap_err();
    assert_eq!(unknown.kind(), ErrorKind::NotFound);
    come_from_ai_sdk_letta(&runtime, &mapping).await.unwrap();
    let agent = come_from_ai_sdk_letta(&runtime, &mapping).await.unwrap();
    assert_eq!(runtime.open(desk()).await.unwrap().letta_id(), mapping["agentId"]);
    let chat = agent.conversation("main").await.unwrap();
    run(&chat, "After the move").await;
    let request = last_request(&model);
    assert_eq!(request.user_texts(), ["Before the move", "After the move"]);
    assert!(request.mentions("Likes oolong.") && request.mentions("You are the old assistant."));
    agent.memory().write("milk.md", "Takes none.").await.unwrap();

    let id = chat.info().await.unwrap().letta_id;
    assert_eq!(id, mapping["conversationId"]);
    let errors = [
        agent.adopt_conversation("second", &id).await.unwrap_err(),
        agent.adopt_conversation("main", "default").await.unwrap_err(),
        runtime.adopt(desk(), Some("tenant"), agent.letta_id()).await.unwrap_err(),
    ];
    assert_eq!(errors.map(|error| error.kind()), [ErrorKind::AlreadyExists; 3]);
    let default = agent.adopt_conversation("home", "default").await.unwrap();
    let fork = default.info().await.unwrap().letta_id;
    assert_ne!(fork, "default");
    assert_eq!(run(&default, "Hello").await.text, "ok");
    let again = agent.adopt_conversation("home", "default").await.unwrap();
    assert_eq!(again.info().await.unwrap().letta_id, fork);
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn state_can_be_moved_a_conversation_forgotten_and_an_agent_deleted() {
    let (model, parent) = (model().await, tempfile::tempdir().unwrap());
    let (here, there) = (parent.path().join("here"), parent.path().join("over there"));
    let local = local_server().await.unwrap();
    let runtime = builder(&here, local.clone(), &model).start().await.unwrap();
    let agent = runtime.open(desk()).await.unwrap();
    agent.memory().write("tea.md", "Likes oolong.").await.unwrap();
    let input = || Input::text("A secret").key("first");
    let first = run(&agent.conversation("main").await.unwrap(), input()).await;
    runtime.shutdown().await.unwrap();

    fs::rename(&here, &there).unwrap();
    let runtime = builder(&there, local, &model).start().await.unwrap();
    let moved = runtime.open(desk()).await.unwrap();
    let chat = moved.conversation("main").await.unwrap();
    assert_eq!((moved.letta_id(), run(&chat, input()).await), (agent.letta_id(), first));
    moved.memory().write("milk.md", "Takes none.").await.unwrap();
    run(&chat, "Moved").await;
    let request = last_request(&model);
    assert_eq!(request.user_texts(), ["A secret", "Moved"]);
    assert!(request.mentions("Likes oolong.") && request.mentions("Takes none."));
    assert!(!here.exists());

    chat.forget().await.unwrap();
    assert_eq!(chat.send("Hello?").await.unwrap_err().kind(), ErrorKind::NotFound);
    assert_eq!(files_that_mention(&there, "A secret"), [] as [PathBuf; 0]);
    let chat = moved.conversation("main").await.unwrap();
    run(&chat, Input::text("Afresh").key("first")).await;
    assert_eq!(last_request(&model).user_texts(), ["Afresh"]);

    let gate = Gate::new();
    model.push([Reply::text("Busy").and_wait(&gate)]);
    let running = chat.send("Still running").await.unwrap();
    within(gate.reached()).await;
    let (deleted, outcome) = futures::join!(runtime.delete_agent("desk", None), async {
        let outcome = within(running.outcome()).await;
        gate.open();
        outcome
    });
    assert_eq!((deleted, outcome.status), (Ok(true), Status::Cancelled));
    assert!(!runtime.delete_agent("desk", None).await.unwrap());
    assert_eq!(moved.conversation("main").await.unwrap_err().kind(), ErrorKind::AgentMissing);
    assert!(agent_ids(&runtime).await.is_empty());
    runtime.shutdown().await.unwrap();
    for text in ["A secret", "Afresh", "Still running", "oolong"] {
        let left = files_that_mention(&there, text);
        assert!(left.is_empty(), "{text:?} is still in {left:?}");
    }
    let records = files_below(&there.join("records"));
    let of_the_store = ["format.jsonl", "swept.jsonl"].map(|name| there.join("records").join(name));
    assert!(records.iter().all(|file| of_the_store.contains(file)), "{records:?}");
}
