//! A host of the router, with routes by which the Node scripts play the model and the staff.

use std::sync::Arc;

use axum::{
    Json, Router,
    extract::{Path, State},
    http::request::Parts,
    routing::post,
};
use letta_agent::{
    Agent, AgentDefinition, Budget, Input, InteractionResponse, Permission, Prompts, Tool,
    ai_sdk::{self, Access, Refusal},
    testing::{Gate, Reply, ScriptedModel, TestRuntime},
};
use serde_json::{Value, json};
use tokio::{net::TcpListener, sync::Mutex};

use crate::common::{self, Ledger, Payment};

pub struct Host {
    pub url: String,
    desk: Shared,
}

type Shared = Arc<Mutex<Desk>>;

struct Desk {
    model: ScriptedModel,
    runtime: TestRuntime,
    agent: Agent,
    ledger: Ledger,
    gate: Gate,
    _renderer: Prompts,
}

fn definition(ledger: &Ledger) -> AgentDefinition {
    let plain = |name| Tool::new(name, "A tool", |_: Payment, _| async { Ok(json!({"ok": 1})) });
    let broken = Tool::new("broken", "Fails", |_: Payment, _| async {
        Err::<(), _>(std::io::Error::other("the SECRET database is down").into())
    });
    (common::define("desk").model(ScriptedModel::VISION_MODEL))
        .tool(
            ledger.tool().summary(|it: Payment| format!("Pay {} cents.", it.cents)),
            Permission::Ask,
        )
        .tool(plain("look").idempotent(), Permission::Allow)
        .tool(plain("note"), Permission::Allow)
        .tool(plain("ship"), Permission::Defer)
        .tool(broken, Permission::Allow)
        .ask_user()
        .resume_after_crash()
        .build()
        .unwrap()
}

impl Host {
    pub async fn start() -> Self {
        let (model, ledger) = (common::model().await, Ledger::default());
        let runtime = TestRuntime::start_with(&model, |it| {
            it.provider(model.vision_provider()).shutdown_grace(std::time::Duration::ZERO)
        });
        let runtime = runtime.await.unwrap();
        let _renderer = runtime.interactions().connect().unwrap();
        let agent = runtime.open(definition(&ledger)).await.unwrap();
        let desk = Desk { model, runtime, agent, ledger, gate: Gate::new(), _renderer };
        let desk = Arc::new(Mutex::new(desk));

        let shared = desk.clone();
        let chat = ai_sdk::router(move |head, id| authorize(shared.clone(), head, id));
        let router = Router::new().nest("/{shop}/chat", chat).route("/test/{order}", post(obey));
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        tokio::spawn(axum::serve(listener, router.with_state(desk.clone())).into_future());
        Self { url, desk }
    }

    pub async fn shutdown(self) {
        self.desk.lock().await.runtime.shutdown().await.unwrap();
    }
}

async fn authorize(desk: Shared, head: Parts, id: String) -> Result<Access, Refusal> {
    let access = Access::new(&desk.lock().await.agent, id).context(json!({"user": "SECRET user"}));
    match head.headers.get("x-role").and_then(|role| role.to_str().ok()) {
        Some("staff") => Ok(access.may_approve(true)),
        Some("customer") => Ok(access),
        Some("guest") => Ok(access.only_tools(["look"]).max_steps(1)),
        Some("broke") => Ok(access.budget(&Budget::tokens(0))),
        _ => Err(Refusal::new(401, "Please sign in.")),
    }
}

async fn obey(
    State(desk): State<Shared>,
    Path(order): Path<String>,
    Json(body): Json<Value>,
) -> Json<Value> {
    let desk = &mut *desk.lock().await;
    let open = desk.runtime.interactions().open_requests();
    match order.as_str() {
        "script" => {
            desk.gate = Gate::new();
            desk.model.take_requests();
            desk.model.push(body.as_array().unwrap().iter().map(|steps| reply(steps, &desk.gate)));
        }
        "go" => desk.gate.open(),
        "event" => {
            let chat = desk.agent.conversation(body.as_str().unwrap()).await.unwrap();
            drop(chat.send(Input::event("SECRET parcel").key("event")).await.unwrap());
        }
        "approve" => {
            let response = InteractionResponse::approve(&open[0].id);
            desk.runtime.interactions().respond(response).unwrap();
        }
        "restart" => {
            desk.runtime.restart().await.unwrap();
            desk._renderer = desk.runtime.interactions().connect().unwrap();
            desk.agent = desk.runtime.open(definition(&desk.ledger)).await.unwrap();
        }
        _ => {
            let requests = desk.model.requests().into_iter().map(|request| {
                let (said, results) = (request.user_texts(), request.tool_results());
                let (tools, all) = (request.tool_names(), request.json().to_string());
                json!({"said": said, "results": results, "tools": tools, "all": all})
            });
            let chats = desk.agent.conversations().await.unwrap().into_iter().map(|it| it.key);
            return Json(json!({
                "requests": requests.collect::<Vec<_>>(),
                "paid": desk.ledger.cents(),
                "context": desk.ledger.contexts().last().map(|cx| cx.context().clone()),
                "prompts": open,
                "parked": desk.agent.pending_approvals().await.unwrap(),
                "chats": chats.collect::<Vec<_>>(),
            }));
        }
    }
    Json(Value::Null)
}

/// A reply is a list of steps: text, `{think}`, `{call, input}`, `{fail}`, `{cut}` or `{wait}`.
fn reply(steps: &Value, gate: &Gate) -> Reply {
    steps.as_array().unwrap().iter().fold(Reply::new().usage(100, 0, 7), |reply, step| {
        let text = |field: &str| step[field].as_str();
        match (step.as_str(), text("think"), text("call"), text("fail")) {
            (Some(text), ..) => reply.and_text(text),
            (_, Some(thought), ..) => reply.and_reasoning(thought),
            (_, _, Some(tool), _) => reply.and_call(tool, step["input"].clone()),
            (.., Some(message)) => Reply::error(400, message),
            _ if step["cut"] == true => reply.and_cut(),
            _ => reply.and_wait(gate),
        }
    })
}
