//! Which cuts use up a turn's attempts.

use std::{path::Path, process::Stdio, sync::Arc, time::Duration};

use futures::StreamExt;
use letta_agent::{
    AgentDefinitionBuilder, Audit, Limits, NewTurn, Permission, Provider, Runtime, Server, Start,
    Status, Tool, ToolContext, TurnCause,
    testing::{Gate, ModelRequest, Reply, ScriptedModel, TestServer},
};

use crate::{common::*, inbox, kills::note, message, serve};

const HOST_VARIABLE: &str = "LETTA_AGENT_TEST_ATTEMPTS_HOST";

fn one_resume(definition: AgentDefinitionBuilder) -> AgentDefinitionBuilder {
    definition.limits(Limits::default().max_resumes(1))
}

#[tokio::test]
#[ignore = "slow"]
async fn orderly_restarts_use_up_none() {
    let (model, ledger) = (model().await, Ledger::default());
    let mut runtime = pool::start_with(&model, |it| it.shutdown_grace(Duration::ZERO)).await;
    let desk = || one_resume(define("desk").tool(ledger.tool(), Permission::Ask));
    inbox(&runtime, "main").send(message("pay")).await.unwrap();
    for _ in 0..3 {
        let gate = Gate::new();
        model.push([Reply::new().and_wait(&gate)]);
        serve(&runtime, desk()).await;
        within(gate.reached()).await;
        runtime.restart().await.unwrap();
    }
    model.push([pay(5)]);
    for restarts_left in (0..=4).rev() {
        let mut prompts = runtime.interactions().connect().unwrap();
        let mut deliveries = serve(&runtime, desk()).await;
        let prompt = next_prompt(&mut prompts).await;
        if restarts_left > 0 {
            runtime.restart().await.unwrap();
        } else {
            assert!(prompt.approve());
            assert_eq!(deliveries.completed().await.cause, TurnCause::Inbox);
        }
    }
    assert_eq!(ledger.cents(), [5]);
    runtime.shutdown().await.unwrap();
}

async fn start(letta_url: &str, token: &str, model_url: &str, dir: &Path) -> Runtime {
    let builder = Runtime::builder("host").audit(Audit::off()).state_dir(dir.join("state"));
    let builder = builder.server(Server::remote(letta_url).without_gateway().token(token));
    builder.provider(Provider::openai_compatible(model_url)).start().await.unwrap()
}

/// Eve's tool or hook kills its host, the first time only once the others' tools are running. Theirs
/// take a second, and Dan's waits for a person.
async fn be_host(config: &[String]) {
    let dir = Path::new(&config[3]).to_owned();
    let is_first = !dir.join("has-run").exists();
    note(&dir.join("has-run"), "");
    let runtime = start(&config[0], &config[1], &config[2], &dir).await;
    let all = Arc::new(tokio::sync::Barrier::new(if is_first { 5 } else { 1 }));
    let (mut prompts, asked) = (runtime.interactions().connect().unwrap(), all.clone());
    let deadly = (config[4] == "hook").then(|| all.clone());
    let hook = move |turn: NewTurn| {
        let deadly = deadly.clone().filter(|_| turn.origin.tenant.as_deref() == Some("eve"));
        async move {
            if let Some(all) = deadly {
                all.wait().await;
                std::process::exit(9);
            }
            Ok(Start::new())
        }
    };
    let work = Tool::with_state("pay", "Pay", all, async |all, _: Payment, cx: ToolContext| {
        all.wait().await;
        if cx.tenant_key() == Some("eve") {
            std::process::exit(9);
        }
        tokio::time::sleep(Duration::from_secs(1)).await;
        Ok("paid")
    });
    let permission = async |_: Payment, cx: ToolContext| {
        Ok(if cx.tenant_key() == Some("dan") { Permission::Ask } else { Permission::Allow })
    };
    let desk = define("desk").tool_when(work.idempotent(), permission).before_turn(hook);
    runtime.serve(desk.limits(Limits::default().max_resumes(2)).build().unwrap()).await.unwrap();
    let prompt = prompts.next().await.unwrap();
    asked.wait().await;
    let outcome = async |tenant| {
        runtime.inbox("desk", Some(tenant), "main").unwrap().outcome("go").await.unwrap()
    };
    eventually(async || outcome("eve").await).await;
    assert!(prompt.approve());
    crate::until_open(&runtime, &[]).await;
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
#[ignore = "slow"]
async fn a_turn_that_kills_its_host_is_the_only_one_to_give_up() {
    if let Ok(config) = std::env::var(HOST_VARIABLE) {
        return be_host(&serde_json::from_str::<Vec<String>>(&config).unwrap()).await;
    }
    for killer in ["tool", "hook"] {
        kill_hosts_by(killer).await;
    }
}

async fn kill_hosts_by(killer: &str) {
    let script = |request: &ModelRequest| {
        if request.mentions("paid") { Reply::text("Done.") } else { pay(5) }
    };
    let (model, letta) =
        (ScriptedModel::start(script).await.unwrap(), TestServer::start().await.unwrap());
    let (dir, model_url) = (tempfile::tempdir().unwrap(), model.base_url());
    let tenants = ["ann", "bob", "cy", "dan", "eve"];
    let runtime = start(letta.url(), letta.token(), &model_url, dir.path()).await;
    for tenant in tenants {
        runtime.inbox("desk", Some(tenant), "main").unwrap().send(message("go")).await.unwrap();
    }
    runtime.shutdown().await.unwrap();

    let config =
        serde_json::json!([letta.url(), letta.token(), model_url, dir.path(), killer]).to_string();
    for code in [9, 9, 9, 0] {
        let mut host = tokio::process::Command::new(std::env::current_exe().unwrap());
        host.args([
            "attempts::a_turn_that_kills_its_host_is_the_only_one_to_give_up",
            "--exact",
            "--ignored",
        ]);
        host.env(HOST_VARIABLE, &config).stdout(Stdio::null()).kill_on_drop(true);
        assert_eq!(within(host.status()).await.unwrap().code(), Some(code), "{killer}");
    }
    let runtime = start(letta.url(), letta.token(), &model_url, dir.path()).await;
    for tenant in tenants {
        let outcome = runtime
            .inbox("desk", Some(tenant), "main")
            .unwrap()
            .outcome("go")
            .await
            .unwrap()
            .unwrap();
        let wanted = if tenant == "eve" { Status::Interrupted } else { Status::Completed };
        assert_eq!(outcome.status, wanted, "{killer}, {tenant}: {outcome:?}");
    }
    runtime.shutdown().await.unwrap();
}
