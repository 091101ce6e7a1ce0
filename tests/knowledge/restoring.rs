//! Letta loses its files, or is not there, and the store makes up for it.

use std::{
    fs,
    path::Path,
    sync::{Arc, Mutex},
    time::Duration,
};

use axum::{http::StatusCode, response::IntoResponse};
use letta_agent::{
    Agent, Input, Permission, Provider, Result, Runtime, Status,
    testing::{ModelRequest, Reply, ScriptedModel, TestRuntime, TestServer, local_server},
};
use serde_json::Value;

use crate::common::{
    files::{copy_tree, files_below},
    store::{Hook, Hooked, Write},
    *,
};

const MODELS: [&str; 4] = [
    ScriptedModel::VISION_MODEL,
    ScriptedModel::ANTHROPIC_MODEL,
    ScriptedModel::OPENAI_MODEL,
    ScriptedModel::GOOGLE_MODEL,
];

async fn start_in(dir: &Path, model: &ScriptedModel) -> Runtime {
    let providers = [
        model.vision_provider(),
        model.anthropic_provider(),
        model.openai_provider(),
        model.google_provider(),
    ];
    let builder = Runtime::builder("test").state_dir(dir).server(local_server().await.unwrap());
    providers.into_iter().fold(builder, |it, provider| it.provider(provider)).start().await.unwrap()
}

/// What comes before the new input, as the provider gets it.
fn earlier_messages(request: &ModelRequest) -> Vec<Value> {
    let all = ["messages", "input", "contents"].iter().find_map(|it| request.json()[it].as_array());
    all.unwrap().split_last().unwrap().1.to_vec()
}

#[tokio::test]
#[ignore = "slow"]
async fn without_lettas_directory_the_model_is_sent_the_same_in_every_format() {
    let (model, ledger) = (model().await, Ledger::default());
    let dirs = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let open = async |runtime: &Runtime, name| -> Agent {
        let pay = ledger.tool().once_per(|it: Payment| it.cents.to_string());
        runtime.open(define_on(name).tool(pay, Permission::Allow).build().unwrap()).await.unwrap()
    };
    let runtime = start_in(dirs[0].path(), &model).await;
    for name in MODELS {
        let agent = open(&runtime, name).await;
        agent.memory().write("tea.md", "Pays $$5 for oolong.").await.unwrap();
        run(&agent.conversation("unused").await.unwrap(), "Hello").await;
        let chat = agent.conversation("main").await.unwrap();
        run(&chat, "Long ago").await;
        model.push([Reply::text("The summary")]);
        chat.compact().await.unwrap();
        let call =
            Reply::new().and_reasoning("Hm").and_call("pay", serde_json::json!({"cents": 5}));
        model.push([call, Reply::new().and_reasoning("So").and_text("Paid 😀")]);
        run(&chat, Input::text("Pay this").with_image(pixel())).await;
        model.push([Reply::error(400, "No")]);
        assert_eq!(run(&chat, "Fails").await.status, Status::Failed);
        run(&chat, "Last").await;
    }
    runtime.shutdown().await.unwrap();
    copy_tree(dirs[0].path(), dirs[1].path());
    fs::remove_dir_all(dirs[1].path().join("letta")).unwrap();

    let mut sent = Vec::new();
    for dir in &dirs {
        let runtime = start_in(dir.path(), &model).await;
        for name in MODELS {
            let chat = open(&runtime, name).await.conversation("main").await.unwrap();
            model.push([pay(5)]);
            model.take_requests();
            let outcome = run(&chat, "Again").await;
            assert_eq!(
                (outcome.status, outcome.rebuilt),
                (Status::Completed, false),
                "{outcome:?}"
            );
            assert_eq!(chat.transcript().await.unwrap().unwrap().turns.len(), 5);
            sent.push(model.requests().remove(0));
        }
        runtime.shutdown().await.unwrap();
    }
    for (kept, restored) in sent.iter().zip(&sent[MODELS.len()..]) {
        assert_eq!(earlier_messages(kept), earlier_messages(restored));
        assert_eq!(kept.system(), restored.system());
        let body = restored.json().to_string();
        for part in ["Pays $$5 for oolong.", "The summary", PIXEL, "paid 5", "Paid 😀"] {
            assert!(body.contains(part), "{part} is not in {body}");
        }
    }
    assert!(sent.iter().any(|request| request.json().to_string().contains("\"signature\"")));
    assert_eq!(ledger.cents().len(), MODELS.len());
    assert!(!files::mentions(&dirs[1].path().join("letta"), "Hello"), "only what a turn needs");
}

#[derive(Debug, Default)]
struct Sizes(Arc<Mutex<Vec<usize>>>);

impl Hook for Sizes {
    async fn around(&self, write: Write, make: impl Future<Output = Result<()>>) -> Result<()> {
        let size = write.key.starts_with("contexts/").then_some(write.entry.len());
        self.0.lock().unwrap().extend(size);
        make.await
    }
}

#[tokio::test]
#[ignore = "slow"]
async fn a_turn_stores_only_what_is_new_and_a_half_made_repository_heals() {
    let (model, dir, sizes) = (model().await, tempfile::tempdir().unwrap(), Sizes::default());
    let (written, store) = (sizes.0.clone(), Hooked::open(dir.path(), sizes).await.unwrap());
    let runtime = TestRuntime::start_with(&model, |it| it.state_store(store)).await.unwrap();
    let main = chat(&runtime, define("desk")).await;
    for _ in 0..8 {
        run(&main, "Hello").await;
    }
    let sizes = written.lock().unwrap().clone();
    assert!(sizes.len() == 8 && sizes[7] < sizes[1] + 50, "{sizes:?}");
    runtime.shutdown().await.unwrap();

    // A git that is killed in `init` leaves a folder with no objects and no branch.
    let mut runtime = TestRuntime::start(&model).await.unwrap();
    let agent = runtime.open(define("desk").build().unwrap()).await.unwrap();
    let git =
        runtime.state_dir().join(format!("letta/backend/memfs/{}/memory/.git", agent.letta_id()));
    fs::remove_dir_all(&git).unwrap();
    fs::create_dir_all(git.join("hooks")).unwrap();
    runtime.restart().await.unwrap();
    let agent = runtime.open(define("desk").build().unwrap()).await.unwrap();
    agent.memory().write("tea.md", "Likes oolong.").await.unwrap();
    assert_eq!(run(&agent.conversation("main").await.unwrap(), "Hello").await.text, "ok");
    assert!(last_request(&model).system().contains("Likes oolong."));
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn reading_needs_neither_the_model_nor_letta_and_creates_nothing() {
    let (model, dir, mut server) =
        (model().await, tempfile::tempdir().unwrap(), TestServer::start().await.unwrap());
    let desk = define("desk").tool(Ledger::default().tool(), Permission::Defer).build().unwrap();
    let builder = Runtime::builder("test").state_dir(dir.path());
    let builder = builder.server(server.remote().without_gateway());
    let runtime = builder.clone().provider(model.provider()).start().await.unwrap();
    let agent = runtime.open_for(desk.clone(), "ann").await.unwrap();
    agent.memory().write("tea.md", "Likes oolong.").await.unwrap();
    model.push([pay(5)]);
    run(&agent.conversation("main").await.unwrap(), "Pay the plumber").await;
    runtime.shutdown().await.unwrap();

    server.restart().await.unwrap();
    let down = front::front(&model, |_| Some(StatusCode::BAD_GATEWAY.into_response())).await;
    let builder = builder.provider(Provider::openai_compatible(down + "/v1"));
    let runtime = builder.request_timeout(Duration::from_secs(600)).start().await.unwrap();
    for is_letta_up in [true, false] {
        if !is_letta_up {
            server.kill().await;
            eventually(async || (!runtime.is_connected()).then_some(())).await;
        }
        within(async {
            let agent = runtime.open_for(desk.clone(), "ann").await.unwrap();
            let chat = agent.find_conversation("main").await.unwrap().unwrap();
            assert_eq!(chat.transcript().await.unwrap().unwrap().turns.len(), 1);
            assert!(agent.memory().read("tea.md").await.unwrap().contains("oolong"));
            agent.memory().write("milk.md", &is_letta_up.to_string()).await.unwrap();
            assert_eq!(agent.search("plumber").await.unwrap().matches.len(), 1);
            assert_eq!(agent.pending_approvals().await.unwrap().len(), 1);
            assert_eq!(agent.conversations().await.unwrap().len(), 1);
            assert!(runtime.open_existing(desk.clone(), Some("bob")).await.unwrap().is_none());
            assert_eq!(runtime.agents(None, 10).await.unwrap().items.len(), 1);
            assert_eq!(runtime.open_work(None, 10).await.unwrap().items.len(), 1);
        })
        .await;
    }
    runtime.shutdown().await.unwrap();
    assert_eq!(files_below(&dir.path().join("records/agents")).len(), 1);
}
