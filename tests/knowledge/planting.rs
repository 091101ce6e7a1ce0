//! Puts a word everywhere that text can go, and looks for it everywhere that it can be kept.

use std::{
    fs,
    path::Path,
    process::Command,
    time::{Duration, SystemTime},
};

use letta_agent::{
    Agent, AgentDefinition, CallStatus, Decision, Input, Permission, RunOptions, Runtime,
    RuntimeBuilder, Schedule, Status, Tool, ToolError, WorkKind,
    testing::{Reply, ScriptedModel, TestRuntime},
};
use serde_json::json;

use crate::common::{files::files_below, *};

#[derive(serde::Deserialize, schemars::JsonSchema)]
pub struct Order {
    pub cents: u32,
    pub memo: String,
}

pub fn order(tool: &str, cents: u32, memo: &str) -> Reply {
    Reply::call(tool, json!({"cents": cents, "memo": memo}))
}

/// Each tool enters its amount in the ledger, and gives its memo back.
pub fn shop(ledger: &Ledger) -> AgentDefinition {
    let tool = |name: &'static str| {
        Tool::with_state(name, "Acts", ledger.clone(), move |ledger, it: Order, cx| async move {
            ledger.enter(it.cents, cx);
            match name {
                "wire" => Err(ToolError::for_model(it.memo).effect_unknown()),
                _ => Ok(json!({"done": it.memo})),
            }
        })
    };
    let shop = define("shop").model(ScriptedModel::VISION_MODEL);
    shop.tool(tool("refund").once_per(|it: Order| it.cents.to_string()), Permission::Allow)
        .tool(tool("charge"), Permission::Allow)
        .tool(tool("wire"), Permission::Allow)
        .tool(tool("ship"), Permission::Defer)
        .tool(tool("export").completes_later(Duration::from_secs(3600)), Permission::Allow)
        .build()
        .unwrap()
}

pub async fn plant_in_memory(agent: &Agent, word: &str) {
    let memory = agent.memory();
    memory.write("deleted.md", &format!("Once {word}.")).await.unwrap();
    memory.delete("deleted.md").await.unwrap();
    memory.write("people.md", &format!("Knows {}.", word.to_uppercase())).await.unwrap();
    memory.write(&format!("{word}/{word}.md"), "Named after it.").await.unwrap();
}

/// Leaves a call parked, one unknown and one started, and an input and a schedule waiting. The turn
/// `first` refunds 1 cent.
pub async fn plant_in_conversation(
    runtime: &Runtime,
    model: &ScriptedModel,
    agent: &Agent,
    key: &str,
    word: &str,
) {
    let refuse = async |_| Err("the chat service is down".into());
    let _ = runtime.outbox("replies").unwrap().consume(refuse).await;
    let chat = agent.conversation(key).await.unwrap();
    let say = async |input: Input, replies: Vec<Reply>| {
        model.push(replies);
        let outcome = run(&chat, input).await;
        assert_eq!(outcome.status, Status::Completed, "{outcome:?}");
        outcome
    };
    let said = || Input::text(format!("I am {word}."));
    chat.rename(word).await.unwrap();

    let (start, end) = word.split_at(5);
    let reply = Reply::new().and_reasoning(word).and_text(format!("Hi {start}")).and_text(end);
    let first = said().with_image(pixel()).key("first");
    say(first, vec![order("refund", 1, word), reply]).await;
    model.push([Reply::text(format!("The user is {word}."))]);
    chat.compact().await.unwrap();

    say(said().key("rewound"), vec![order("charge", 2, word)]).await;
    chat.rewind("rewound").await.unwrap();
    let decided = say(said(), vec![order("ship", 3, word)]).await.tool_calls.remove(0);
    let decision = Decision::approved_by(word).reason(word);
    agent.resolve(&decided.approval_id.unwrap(), decision).await.unwrap().text().await.unwrap();
    let open = [("ship", 4), ("wire", 5), ("export", 6)]
        .into_iter()
        .fold(Reply::new(), |all, it| all.and_call(it.0, json!({"cents": it.1, "memo": word})));
    let open = say(said().context(json!({word: word})), vec![open]).await;
    assert_eq!(statuses(&open)[..2], [CallStatus::Pending, CallStatus::Unknown]);

    let unmet = word.to_owned();
    let check = move |_| std::future::ready(Ok(vec![unmet.clone()]));
    chat.run_until(said().key("job"), RunOptions::new().max_rounds(1), check).await.unwrap();
    model.push([Reply::error(400, format!("No {word}"))]);
    assert_eq!(run(&chat, said()).await.status, Status::Failed);

    let (inbox, hour) = (runtime.inbox("shop", agent.tenant_key(), key), Duration::from_secs(3600));
    let inbox = inbox.unwrap();
    inbox.send_at(SystemTime::now() + hour, said().key("later")).await.unwrap();
    inbox.schedule("daily", Schedule::every(hour * 24).unwrap(), said()).await.unwrap();
}

/// The files below `dir` whose name or content has the text in any case, and the repositories with
/// such an object.
pub fn traces(dir: &Path, text: &str) -> Vec<String> {
    let has_it =
        |bytes: &[u8]| String::from_utf8_lossy(bytes).to_lowercase().contains(&text.to_lowercase());
    let mut found = Vec::new();
    for file in files_below(dir) {
        let mut bytes = fs::read(&file).unwrap_or_default();
        if file.ends_with("HEAD") && file.with_file_name("objects").is_dir() {
            let mut git = Command::new("git");
            git.args(["cat-file", "--batch-all-objects", "--batch"]);
            bytes = git.env("GIT_DIR", file.parent().unwrap()).output().unwrap().stdout;
        }
        let name = file.strip_prefix(dir).unwrap().display().to_string();
        found.extend((has_it(name.as_bytes()) || has_it(&bytes)).then_some(name));
    }
    found
}

#[track_caller]
pub fn assert_gone(dir: &Path, text: &str) {
    assert_eq!(traces(dir, text), [""; 0], "{text:?} is left");
}

pub async fn start_with(
    model: &ScriptedModel,
    configure: impl FnOnce(RuntimeBuilder) -> RuntimeBuilder,
) -> TestRuntime {
    let runtime =
        TestRuntime::start_with(model, |it| configure(it.provider(model.vision_provider())));
    runtime.await.unwrap()
}

pub async fn open_kinds(runtime: &Runtime) -> Vec<WorkKind> {
    runtime.open_work(None, 100).await.unwrap().items.iter().map(|work| work.kind).collect()
}
