//! Compacting, forgetting, deleting and first opens that are cut short or overlap.

use std::fs;

use letta_agent::{
    Agent, ConversationInfo, Dreaming, ErrorKind, Input, Runtime,
    testing::{Gate, Reply},
};
use serde_json::json;

use crate::{
    common::{files::*, *},
    rig::{Kind, Rig, in_host, job, worker::Order},
};

async fn take_over(rig: &mut Rig) -> (Runtime, Agent) {
    rig.host.kill().await;
    let runtime = rig.successor().start().await.unwrap();
    let agent = runtime.open_for(define("desk").build().unwrap(), "main").await.unwrap();
    (runtime, agent)
}

#[tokio::test]
async fn a_compaction_that_outlives_its_host_erases_no_later_turn() {
    let (mut rig, summary) = (Rig::start(Kind::Remote).await, Gate::new());
    let said = |text| job("main", text);
    for text in ["one", "two", "three"] {
        rig.host.finish(&said(text)).await;
    }
    let before: ConversationInfo = rig.host.order(Order::Info(said(""))).await.unwrap();
    rig.model.push([Reply::new().and_wait(&summary).and_text("A summary.")]);
    drop(rig.host.order_unbounded::<()>(Order::Compact(said(""))));
    within(summary.reached()).await;

    let (runtime, agent) = take_over(&mut rig).await;
    let chat = agent.conversation("main").await.unwrap();
    run(&chat, "meanwhile").await;
    summary.open();
    let list = json!({"type": "conversation_messages_list", "conversation_id": before.letta_id});
    let is_compacted =
        async || runtime.request(list.clone()).await.unwrap().to_string().contains("A summary.");
    eventually(async || is_compacted().await.then_some(())).await;
    run(&chat, "afterwards").await;
    assert!(last_request(&rig.model).user_texts().contains(&"meanwhile".to_owned()));

    // One that Letta answers, even with a refusal, needs no fork.
    let id = chat.info().await.unwrap().letta_id;
    rig.model.push([Reply::error(400, "no")]);
    chat.compact().await.unwrap_err();
    chat.compact().await.unwrap();
    run(&chat, "last").await;
    assert_eq!(chat.info().await.unwrap().letta_id, id);
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_conversation_that_is_half_forgotten_never_comes_back() {
    let mut rig = Rig::start(Kind::Remote).await;
    for key in ["opened", "found"] {
        let secret = job(key, "A secret");
        rig.host.finish(&secret).await;
        let reached = rig.watch(in_host(&["after delete turns/"]));
        drop(rig.host.order_unbounded::<()>(Order::Forget(secret)));
        reached.await;
    }

    let (runtime, agent) = take_over(&mut rig).await;
    assert_eq!(agent.conversations().await.unwrap(), []);
    assert!(agent.find_conversation("found").await.unwrap().is_none());
    let chat = agent.conversation("opened").await.unwrap();
    run(&chat, Input::text("Afresh").key("A secret")).await;
    assert_eq!(last_request(&rig.model).user_texts(), ["Afresh"]);
    runtime.shutdown().await.unwrap();
    assert!(!mentions(&rig.config.dir.join("state"), "found"));
}

#[tokio::test]
async fn a_conversation_created_while_its_agent_is_deleted_blocks_no_key() {
    let mut rig = Rig::start(Kind::Remote).await;
    let late = rig.park(&job("late", "hello"), in_host(&["before put conversations/"])).await;
    assert!(rig.host.order::<bool>(Order::DeleteAgent("main".into())).await.unwrap());
    rig.inflict(&[]).await;
    assert_eq!(
        late.await.and_then(|it| it.into_result()).unwrap_err().kind(),
        ErrorKind::AgentMissing
    );

    let (runtime, agent) = take_over(&mut rig).await;
    assert_eq!(agent.conversations().await.unwrap(), []);
    assert_eq!(run(&agent.conversation("late").await.unwrap(), "hello").await.text, "ok");
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn an_agent_whose_first_open_was_cut_short_inherits_no_dreaming() {
    let mut rig = Rig::start(Kind::Remote).await;
    drop(rig.park(&job("main", "hello"), in_host(&["after put agents/"])).await);

    let (runtime, agent) = take_over(&mut rig).await;
    let dreamer = define("dreamer").dreaming(Dreaming::EverySteps(1));
    runtime.open(dreamer.build().unwrap()).await.unwrap();
    assert_eq!(dreaming_trigger(&runtime, &agent).await, "off");
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn another_agents_conversation_is_refused_and_left_whole() {
    let mut rig = Rig::start(Kind::Remote).await;
    rig.host.finish(&job("main", "A secret")).await;
    rig.host.kill().await;
    // As when a state directory is imported into a store that has the agent already.
    let state = rig.config.dir.join("state");
    fs::remove_dir_all(state.join("records/agents")).unwrap();
    let head = files_below(&state.join("records/conversations")).remove(0);
    fs::copy(&head, head.with_file_name("stray.jsonl")).unwrap();
    let before = files_that_mention(&state, "A secret");

    let (runtime, agent) = take_over(&mut rig).await;
    assert_eq!(agent.conversation("main").await.unwrap_err().kind(), ErrorKind::AgentMissing);
    assert_eq!(agent.conversations().await.unwrap(), []);
    assert_eq!(files_that_mention(&state, "A secret"), before);
    assert!(within(runtime.delete_agent("desk", Some("main"))).await.unwrap());
    runtime.shutdown().await.unwrap();
}
