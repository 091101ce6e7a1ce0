//! Calls that are cut off: by a cancel, a deadline, or the death of the server or the host.

use std::{path::Path, process::Stdio, time::Duration};

use letta_agent::{
    AgentDefinitionBuilder, CallStatus, Conversation, Input, Permission, Provider, Runtime, Status,
    Turn,
    mcp::McpServer,
    testing::{Reply, ScriptedModel, local_server},
};
use serde_json::json;

use crate::{call, common::*, servers::Bank, shown};

/// With a deadline that no test waits for.
async fn desk(server: McpServer) -> AgentDefinitionBuilder {
    let tools = server.connect().await.unwrap().tools(Permission::Allow);
    define("desk").mcp(tools.adjust_all(|tool| tool.timeout(Duration::from_secs(200))))
}

/// Returns once the bank has paid, and is keeping its answer back.
async fn held_payment(model: &ScriptedModel, chat: &Conversation, bank: &Bank, cents: u32) -> Turn {
    let payments = bank.cents().len();
    bank.set("hold");
    model.push([Reply::call("bank__pay", json!({"cents": cents}))]);
    let turn = chat.send("Pay").await.unwrap();
    bank.wait_for("pay", payments + 1).await;
    turn
}

async fn pay_status(model: &ScriptedModel, chat: &Conversation, cents: u32) -> CallStatus {
    call(model, chat, "bank__pay", json!({"cents": cents})).await.status
}

#[tokio::test]
async fn a_cancel_and_a_deadline_reach_the_server() {
    let (model, runtime) = pool::start().await;
    for is_http in [false, true] {
        let bank = Bank::new(&["pay"]);
        let _serving = if is_http { Some(bank.serve().await) } else { None };
        let server = if is_http { bank.http() } else { bank.stdio() };
        let tools = server.connect().await.unwrap().tools(Permission::Allow);
        let tools = tools.adjust("pay", |tool| tool.timeout(LIMIT));
        let chat = chat(&runtime, define(&format!("desk-{is_http}")).mcp(tools)).await;

        let turn = held_payment(&model, &chat, &bank, 1).await;
        drop(turn.cancel());
        let outcome = within(turn.outcome()).await;
        assert_eq!(
            (outcome.status, statuses(&outcome)),
            (Status::Cancelled, vec![CallStatus::Unknown])
        );
        bank.wait_for("cancelled", 1).await;

        let turn = held_payment(&model, &chat, &bank, 2).await;
        skip(LIMIT).await;
        let outcome = within(turn.outcome()).await;
        assert_eq!(outcome.tool_calls[0].error.as_deref(), Some("the tool passed its deadline"));
        bank.wait_for("cancelled", 2).await;
        assert_eq!((bank.cents(), bank.noted("start").len()), (vec![1, 2], 1));
    }
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_child_that_dies_in_a_call_leaves_it_unknown_and_is_restarted() {
    let ((model, runtime), bank) = (pool::start().await, Bank::new(&["pay"]));
    let chat = chat(&runtime, desk(bank.stdio()).await).await;
    let turn = held_payment(&model, &chat, &bank, 1).await;
    bank.kill().await;
    let cut_off = within(turn.outcome()).await.into_result().unwrap().tool_calls.remove(0);
    assert_eq!(cut_off.status, CallStatus::Unknown);
    assert!(
        cut_off.error.unwrap().ends_with("paying 1") && !cut_off.output.unwrap().contains("paying")
    );

    bank.clear("hold");
    bank.set("broken");
    let unsent = call(&model, &chat, "bank__pay", json!({"cents": 2})).await;
    assert!(
        unsent.status == CallStatus::Failed && unsent.error.unwrap().contains("vault is locked")
    );
    bank.clear("broken");
    assert_eq!(pay_status(&model, &chat, 1).await, CallStatus::Denied, "a repeat needs a person");
    assert_eq!(pay_status(&model, &chat, 2).await, CallStatus::Succeeded);
    assert_eq!(bank.cents(), [1, 2]);
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_call_over_http_is_never_sent_again() {
    let ((model, runtime), bank) = (pool::start().await, Bank::new(&["pay"]));
    let _first = bank.serve().await;
    let chat = chat(&runtime, desk(bank.http()).await).await;
    let turn = held_payment(&model, &chat, &bank, 1).await;
    bank.kill().await;
    assert_eq!(statuses(&within(turn.outcome()).await), [CallStatus::Unknown]);
    bank.clear("hold");
    assert_eq!(pay_status(&model, &chat, 2).await, CallStatus::Failed, "nobody is listening");

    let _second = bank.serve().await;
    assert_eq!(pay_status(&model, &chat, 3).await, CallStatus::Succeeded);
    // The bank pays, and then says that the session has expired.
    bank.set("expire");
    assert_eq!(pay_status(&model, &chat, 4).await, CallStatus::Unknown);
    bank.clear("expire");
    assert_eq!(pay_status(&model, &chat, 5).await, CallStatus::Succeeded);
    assert_eq!(bank.cents(), [1, 3, 4, 5]);
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_silent_server_holds_up_no_turn_and_is_replaced() {
    let ((model, runtime), bank) = (pool::start().await, Bank::new(&["pay"]));
    let chat = chat(&runtime, desk(bank.stdio().timeout(LIMIT)).await).await;
    bank.set("mute");
    for _ in 0..2 {
        assert_eq!(run(&chat, "Hello").await.text, "ok");
        assert_eq!(shown(&model), ["bank__pay"]);
    }
    assert_eq!(bank.noted("start").len(), 1);
    bank.clear("mute");
    skip(LIMIT).await;
    assert_eq!(pay_status(&model, &chat, 1).await, CallStatus::Succeeded);
    assert_eq!(bank.noted("start").len(), 2);
    runtime.shutdown().await.unwrap();
}

async fn start_host(dir: &Path, model_url: &str) -> (Runtime, Conversation) {
    let builder = Runtime::builder("host").state_dir(dir.join("state"));
    let builder = builder.provider(Provider::openai_compatible(model_url));
    let runtime = builder.server(local_server().await.unwrap()).start().await.unwrap();
    let chat = chat(&runtime, desk(Bank::stdio_in(dir)).await).await;
    (runtime, chat)
}

#[tokio::test]
#[ignore = "not a test: the next one runs it as its host process"]
async fn host() {
    let (Ok(dir), Ok(url)) = (std::env::var("BANK_DIR"), std::env::var("MODEL_URL")) else {
        return;
    };
    let (_runtime, chat) = start_host(Path::new(&dir), &url).await;
    run(&chat, Input::text("Pay").key("order-1")).await;
}

#[tokio::test]
async fn a_host_that_is_killed_in_a_call_takes_its_child_along_and_never_repeats_it() {
    let (model, bank) = (model().await, Bank::new(&["pay"]));
    bank.set("hold");
    model.push([Reply::call("bank__pay", json!({"cents": 1}))]);
    let mut host = tokio::process::Command::new(std::env::current_exe().unwrap());
    host.args(["kills::host", "--exact", "--ignored"]).stdout(Stdio::null()).kill_on_drop(true);
    let mut host =
        host.env("BANK_DIR", bank.dir()).env("MODEL_URL", model.base_url()).spawn().unwrap();
    bank.wait_for("pay", 1).await;
    host.kill().await.unwrap();
    bank.all_end().await;

    bank.clear("hold");
    let (runtime, chat) = start_host(bank.dir(), &model.base_url()).await;
    let outcome = run(&chat, Input::text("Pay").key("order-1")).await;
    assert_eq!(
        (outcome.status, statuses(&outcome)),
        (Status::Interrupted, vec![CallStatus::Unknown])
    );
    let key = outcome.tool_calls[0].idempotency_key.as_ref().unwrap();
    assert_eq!(pay_status(&model, &chat, 1).await, CallStatus::Denied, "a repeat needs a person");
    assert_eq!(bank.noted("pay"), [format!("1 {key}")]);
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_check_and_an_effects_name_work_as_for_any_tool() {
    let ((model, runtime), bank) = (pool::start().await, Bank::new(&["pay"]));
    let client = bank.connect().await;
    let tools = client.tools(Permission::Allow).adjust("pay", move |tool| {
        let client = client.clone();
        let check = move |_: serde_json::Value, cx: letta_agent::ToolContext| {
            let client = client.clone();
            async move {
                let found = client.call("find", json!({"key": cx.idempotency_key()})).await?;
                Ok((found == "paid").then_some(found))
            }
        };
        tool.timeout(PATIENCE).once_per(|_: serde_json::Value| "rent".to_owned()).reconcile(check)
    });
    let chat = chat(&runtime, define("desk").mcp(tools)).await;
    let turn = held_payment(&model, &chat, &bank, 1).await;
    bank.kill().await;
    assert_eq!(statuses(&within(turn.outcome()).await), [CallStatus::Succeeded]);
    assert_eq!(
        (pay_status(&model, &chat, 2).await, bank.cents()),
        (CallStatus::Succeeded, vec![1])
    );
    runtime.shutdown().await.unwrap();
}
