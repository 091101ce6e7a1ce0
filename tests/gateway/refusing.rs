//! Where there is no gateway, no tool runs unless the host has said so.

use letta_agent::{
    AgentDefinitionBuilder, Dreaming, Error, ErrorKind, Input, MemoryAccess, Permission, Provider,
    Runtime, Status,
    testing::{Gate, Reply, ScriptedModel, TestRuntime, TestServer, local_server},
};
use serde_json::json;

use crate::{common::*, define_on};

const CLAUDE: &str = ScriptedModel::ANTHROPIC_MODEL;

#[track_caller]
fn assert_refused(error: &Error, way_out: &str) {
    assert_error(error, ErrorKind::InvalidConfig, way_out);
    assert_error(error, ErrorKind::InvalidConfig, "Server::without_gateway");
}

async fn refusal(runtime: &Runtime, definition: AgentDefinitionBuilder) -> Error {
    runtime.open(definition.build().unwrap()).await.unwrap_err()
}

#[tokio::test]
async fn on_a_remote_server_only_an_agent_that_runs_nothing_opens_without_a_word() {
    let (model, server) = (model().await, TestServer::start().await.unwrap());
    let runtime = TestRuntime::start_with(&model, |builder| builder.server(server.remote()));
    let (runtime, ledger) = (runtime.await.unwrap(), Ledger::default());
    let bare = || define("desk").memory(MemoryAccess::Off);
    for desk in [
        bare().tool(ledger.tool(), Permission::Ask),
        bare().ask_user(),
        bare().dreaming(Dreaming::EverySteps(25)),
        define("desk"),
    ] {
        assert_refused(&refusal(&runtime, desk).await, "Provider::through_gateway");
    }
    let agents = runtime.request(json!({"type": "agent_list"})).await.unwrap();
    assert_eq!(agents["agents"], json!([]));

    let talk = chat(&runtime, bare()).await;
    assert_eq!(run(&talk, "hi").await.text, "ok");
    let typed = run(&talk, Input::text("how much?").returning::<u32>()).await;
    assert_refused(&typed.error.unwrap(), "Provider::through_gateway");
    assert_eq!(model.requests().len(), 1);
    runtime.shutdown().await.unwrap();

    let accepted = server.remote().without_gateway();
    let runtime =
        TestRuntime::start_with(&model, |builder| builder.server(accepted)).await.unwrap();
    model.push([pay(7)]);
    run(&chat(&runtime, define("desk").tool(ledger.tool(), Permission::Allow)).await, "pay").await;
    assert_eq!(ledger.cents(), [7]);
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_login_and_a_provider_with_a_format_of_its_own_are_refused() {
    let model = model().await;
    let login = model.anthropic_provider().api_key("sk-ant-oat-login");
    let server = local_server().await.unwrap().env("AWS_BEARER_TOKEN_BEDROCK", "unused");
    let runtime = TestRuntime::start_with(&model, |it| it.server(server).provider(login));
    let runtime = runtime.await.unwrap();
    assert_refused(&refusal(&runtime, define_on(CLAUDE)).await, "an API key, not a login");
    let offered = runtime.models().await.unwrap();
    let bedrock = offered.iter().find(|name| name.contains("bedrock/")).unwrap();
    assert_refused(&refusal(&runtime, define("desk").model(bedrock)).await, "choose a model");
    // An agent that has no tools can still talk.
    let talk = chat(&runtime, define_on(CLAUDE).memory(MemoryAccess::Off)).await;
    assert_eq!(run(&talk, "hi").await.text, "ok");
    assert_eq!(last_request(&model).header("authorization"), Some("Bearer sk-ant-oat-login"));
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
#[ignore = "slow"]
async fn no_call_runs_once_a_provider_or_a_model_has_been_changed_to_go_direct() {
    let (model, mut server) = (model().await, TestServer::start().await.unwrap());
    let (_gateway, guarded) = pool::gateway_to(&model).await;
    let dirs = [(); 3].map(|()| tempfile::tempdir().unwrap());
    let host = async |dir: usize, provider: Option<Provider>| {
        let builder = Runtime::builder("test").state_dir(dirs[dir].path()).server(server.remote());
        provider
            .into_iter()
            .fold(builder, |it, provider| it.provider(provider))
            .start()
            .await
            .unwrap()
    };
    let (runtime, other) = (host(0, None).await, host(1, Some(model.anthropic_provider())).await);
    let guard = async || host(2, Some(guarded.clone())).await.shutdown().await.unwrap();
    let go_direct = async || {
        let fields = json!({"baseUrl": model.base_url()});
        let connect = json!({"type": "connect_provider", "target": "local", "provider_id": "openai-compatible", "fields": fields});
        other.request(connect).await.unwrap();
    };
    let ledger = Ledger::default();
    let desk = || define("desk").tool(ledger.tool(), Permission::Allow);

    // Another host connects the provider after this one has started.
    guard().await;
    let agent = runtime.open(desk().build().unwrap()).await.unwrap();
    let chat = agent.conversation("main").await.unwrap();
    let fails = async |reply: Reply| {
        model.push([reply]);
        let outcome = run(&chat, "pay").await;
        assert_eq!(outcome.status, Status::Failed, "{outcome:?}");
        assert_refused(&outcome.error.unwrap(), "Provider::through_gateway");
    };

    // In the middle of a turn.
    let gate = Gate::new();
    model.push([pay(1), pay(2).and_wait(&gate)]);
    let turn = chat.send("pay").await.unwrap();
    within(gate.reached()).await;
    go_direct().await;
    gate.open();
    assert_refused(&within(turn.outcome()).await.error.unwrap(), "Provider::through_gateway");
    model.take_requests();
    assert_eq!((run(&chat, "pay").await.status, model.requests().len()), (Status::Failed, 0));

    // Between turns.
    guard().await;
    model.push([pay(3)]);
    assert_eq!(run(&chat, "pay").await.text, "ok");
    go_direct().await;
    fails(pay(125)).await;

    // For one conversation, and then for the whole agent.
    guard().await;
    let id = chat.info().await.unwrap().letta_id;
    let of_chat = |model| json!({"type": "conversation_update", "conversation_id": id, "body": {"model": model}});
    let of_agent = |model| json!({"type": "agent_update", "agent_id": agent.letta_id(), "body": {"model": model}});
    other.request(of_chat(Some(CLAUDE))).await.unwrap();
    fails(pay(125)).await;
    other.request(of_chat(None)).await.unwrap();
    other.request(of_agent(CLAUDE)).await.unwrap();
    fails(Reply::call("memory_write", json!({"path": "a.md", "content": "Half"}))).await;
    assert!(agent.memory().read("a.md").await.is_err());
    assert_refused(
        &other.adopt(desk().build().unwrap(), None, agent.letta_id()).await.unwrap_err(),
        CLAUDE,
    );
    other.request(of_agent(ScriptedModel::MODEL)).await.unwrap();

    // While the link is down.
    go_direct().await;
    server.restart().await.unwrap();
    model.take_requests();
    assert_refused(&run(&chat, "pay").await.error.unwrap(), "Provider::through_gateway");
    assert_eq!((ledger.cents(), model.requests().len()), (vec![1, 3], 0));
    runtime.shutdown().await.unwrap();
    other.shutdown().await.unwrap();
}
