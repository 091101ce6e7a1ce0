//! Dreams, which keep the notes in the background.

use std::{
    collections::VecDeque,
    sync::{Arc, Mutex},
};

use futures::StreamExt;
use letta_agent::{
    Agent, AgentDefinitionBuilder, Author, Budget, Dreaming, Input, MemoryAccess, NewTurn,
    Permission, Runtime, Start, TurnCause, WorkKind,
    testing::{Gate, ModelRequest, Reply, ScriptedModel, TestRuntime},
};
use serde_json::json;

use crate::{
    common::{memory::*, *},
    planting::{assert_gone, open_kinds, start_with},
};

/// A model whose dreams take their replies from a list of their own.
struct Dreamer {
    model: ScriptedModel,
    replies: Arc<Mutex<VecDeque<Reply>>>,
}

fn is_dream(request: &ModelRequest) -> bool {
    request.mentions("to look after your memory")
}

impl Dreamer {
    async fn start() -> (Self, TestRuntime) {
        let replies = Arc::new(Mutex::new(VecDeque::new()));
        let own = replies.clone();
        let script = move |request: &ModelRequest| match is_dream(request) {
            true => own.lock().unwrap().pop_front().unwrap_or(Reply::text("I dreamt.")),
            false if request.user_text() == "Pay" && request.tool_results().is_empty() => pay(4711),
            false => Reply::text("ok"),
        };
        let model = ScriptedModel::start(script).await.unwrap();
        let runtime = start_with(&model, |it| it.max_turns_in_flight(1)).await;
        (Self { model, replies }, runtime)
    }

    fn will(&self, replies: impl IntoIterator<Item = Reply>) {
        self.replies.lock().unwrap().extend(replies);
    }

    /// The requests of the dreams so far, once none is due or running.
    async fn dreams(&self, runtime: &TestRuntime) -> Vec<ModelRequest> {
        eventually(async || (!open_kinds(runtime).await.contains(&WorkKind::Dream)).then_some(()))
            .await;
        self.model.take_requests().into_iter().filter(is_dream).collect()
    }
}

async fn open(runtime: &Runtime, definition: AgentDefinitionBuilder) -> Agent {
    runtime.open(definition.build().unwrap()).await.unwrap()
}

#[tokio::test]
async fn a_dream_reads_the_new_turns_with_its_own_tools_model_and_budget() {
    let ((dreamer, runtime), budget) = (Dreamer::start().await, Budget::named("dreams", 1_000_000));
    let (own, delivered) = (budget.clone(), Arc::new(Mutex::new(Vec::new())));
    let hook = move |turn: NewTurn| {
        let cheap = Start::new().model(ScriptedModel::OTHER_MODEL).budget(own.clone());
        async move { Ok(if turn.cause == TurnCause::Dream { cheap } else { Start::new() }) }
    };
    let seen = delivered.clone();
    let consume = move |it: letta_agent::Delivery| {
        seen.lock().unwrap().push(it.origin.turn);
        async { Ok(()) }
    };
    runtime.outbox("replies").unwrap().consume(consume).await.unwrap();
    let desk = define("desk")
        .tool(Ledger::default().tool(), Permission::Allow)
        .memory(MemoryAccess::ReadOnly);
    let agent = open(&runtime, desk.dreaming(Dreaming::EverySteps(3)).before_turn(hook)).await;
    let (chat, feed, gate) =
        (agent.conversation("main").await.unwrap(), agent.feed().await.unwrap(), Gate::new());

    let tea = json!({"path": "tea.md", "content": "Likes oolong.", "turns": [1]});
    dreamer.will([
        Reply::new().and_wait(&gate).and_call("memory_write", tea),
        write("day.md", "Paid today."),
    ]);
    run(&chat, Input::text("I like oolong.").key("tea")).await;
    run(&chat, Input::text("Pay").key("pay")).await;
    within(gate.reached()).await;
    assert_eq!(run(&chat, Input::text("Meanwhile").key("meanwhile")).await.text, "ok");
    assert_eq!(agent.conversations().await.unwrap().len(), 1);
    gate.open();
    let dream = dreamer.dreams(&runtime).await.remove(0);
    assert!(
        dream.tool_names().len() == 6
            && dream.tool_names().iter().all(|it| it.starts_with("memory_"))
    );
    assert!(
        dream.reminders().contains(r#""from":"user","text":"I like oolong.""#)
            && !dream.mentions("4711")
    );
    assert!(dream.json()["model"] == "scripted-2" && runtime.spent(&budget).await.unwrap() > 0);

    let changes = agent.memory().changes(2).await.unwrap();
    let rests_on = |author: &Author| match author {
        Author::Dream { conversation, turns, .. } => json!([conversation, turns]),
        other => panic!("{other:?}"),
    };
    assert_eq!(
        [1, 0].map(|at| rests_on(&changes[at].author)),
        [json!(["main", ["tea"]]), json!(["main", ["tea", "pay"]])]
    );
    run(&chat, Input::text("Pay").key("again")).await;
    assert!(last_request(&dreamer.model).system().contains("Likes oolong."));
    let dream = dreamer.dreams(&runtime).await.remove(0).reminders();
    assert!(dream.contains("Meanwhile") && !dream.contains("oolong"), "{dream}");

    assert_eq!(chat.rewind("pay").await.unwrap().memory.undone, ["day.md"]);
    let reverted =
        agent.memory().revert(|change| matches!(change.author, Author::Dream { .. })).await;
    assert_eq!(reverted.unwrap().undone, ["tea.md"]);
    eventually(async || open_kinds(&runtime).await.is_empty().then_some(())).await;
    assert_eq!(*delivered.lock().unwrap(), ["tea", "pay", "meanwhile", "again"]);
    assert_gone(runtime.state_dir(), "I dreamt");
    runtime.shutdown().await.unwrap();
    assert!(feed.collect::<Vec<_>>().await.iter().all(|it| it.conversation == "main"));
}

#[tokio::test]
#[ignore = "slow"]
async fn a_dream_resumes_after_a_crash_and_loses_no_write_of_others() {
    let ((dreamer, mut runtime), gates) = (Dreamer::start().await, [Gate::new(), Gate::new()]);
    let desk = || define_for_strangers("desk").dreaming(Dreaming::OnCompaction);
    let agent = open(&runtime, desk()).await;
    let chat = agent.conversation("main").await.unwrap();
    chat.memory().write("list.md", "tea").await.unwrap();
    run(&chat, "Add milk").await;
    run(&agent.conversation("other").await.unwrap(), "Quokka").await;
    let add = || edit("list.md", "tea", "tea, milk");
    let stale = Reply::new()
        .and_wait(&gates[0])
        .and_call("memory_write", json!({"path": "list.md", "content": "milk"}));
    dreamer.will([stale, add(), Reply::text("Done").and_wait(&gates[1]), add()]);
    chat.compact().await.unwrap();
    within(gates[0].reached()).await;
    chat.memory().write("list.md", "jam, tea").await.unwrap();
    gates[0].open();
    within(gates[1].reached()).await;
    assert!(files::kill_letta_in(runtime.state_dir()));
    runtime.restart().await.unwrap();

    let agent = open(&runtime, desk()).await;
    assert!(dreamer.dreams(&runtime).await.iter().all(|it| !it.mentions("Quokka")));
    assert!(
        dreamer.replies.lock().unwrap().is_empty()
            && runtime.unfinished_turns().await.unwrap().is_empty()
    );
    assert_eq!(
        agent.conversation("main").await.unwrap().memory().read("list.md").await.unwrap(),
        "jam, tea, milk"
    );
    assert_eq!(agent.memory().changes(9).await.unwrap().len(), 1);
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
#[ignore = "slow"]
async fn forgetting_takes_what_dreams_learnt_from_a_conversation() {
    let ((dreamer, runtime), gate) = (Dreamer::start().await, Gate::new());
    let agent = open(&runtime, define("desk").dreaming(Dreaming::EverySteps(1))).await;
    let (memory, [secret, other]) =
        (agent.memory(), ["secret", "other"].map(|key| agent.conversation(key)));
    let (secret, other) = (secret.await.unwrap(), other.await.unwrap());
    memory.write("ann.md", "Lives in Oslo.\nLikes tea.").await.unwrap();
    dreamer.will([edit("ann.md", "Oslo", "Quokka Street"), write("pets/new.md", "Has a quokka.")]);
    run(&secret, "I have moved to Quokka Street, with my quokka.").await;
    dreamer.dreams(&runtime).await;
    dreamer.will([edit("ann.md", "tea", "jam")]);
    run(&other, "I like jam now.").await;
    dreamer.dreams(&runtime).await;
    memory.write("pets/cat.md", "Has a cat.").await.unwrap();
    dreamer.will([Reply::new()
        .and_wait(&gate)
        .and_call("memory_write", json!({"path": "late.md", "content": "Quokka"}))]);
    run(&secret, "Quokka again").await;
    within(gate.reached()).await;

    secret.forget().await.unwrap();
    gate.open();
    assert!(memory.read("ann.md").await.unwrap().ends_with("Lives in Oslo.\nLikes jam."));
    assert_gone(runtime.state_dir(), "quokka");
    assert_gone(&runtime.state_dir().join("records"), "secret");
    assert!(
        next_prompt_of(&dreamer, &other).await.contains("Oslo")
            && memory.read("pets/cat.md").await.is_ok()
    );
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
#[ignore = "slow"]
async fn turns_are_read_again_after_a_rewind_and_passed_over_if_they_always_fail() {
    let (dreamer, runtime) = Dreamer::start().await;
    let agent = open(&runtime, define("desk").dreaming(Dreaming::OnCompaction)).await;
    let chat = agent.conversation("main").await.unwrap();
    let dream_after = async |texts: &[&str]| {
        for text in texts {
            run(&chat, Input::text(*text).key(*text)).await;
        }
        chat.compact().await.unwrap();
        dreamer.dreams(&runtime).await.remove(0).reminders()
    };
    dreamer.will([write("tea.md", "Likes oolong.")]);
    dream_after(&["oolong", "regenerated"]).await;
    assert_eq!(chat.rewind("regenerated").await.unwrap().memory.undone, ["tea.md"]);
    assert!(dream_after(&["anew"]).await.contains("oolong"));

    run(&chat, "poison").await;
    for _ in 0..3 {
        dreamer.will([Reply::text("Too").at_output_limit()]);
        chat.compact().await.unwrap();
        assert!(dreamer.dreams(&runtime).await[0].mentions("poison"));
    }
    assert!(!dream_after(&["later"]).await.contains("poison"));
    assert!(agent.conversation("letta-agent:dream:0").await.is_err());
    runtime.shutdown().await.unwrap();
}

async fn next_prompt_of(dreamer: &Dreamer, chat: &letta_agent::Conversation) -> String {
    run(chat, "Hello").await.into_result().unwrap();
    dreamer.model.requests().into_iter().rfind(|it| !is_dream(it)).unwrap().system()
}
