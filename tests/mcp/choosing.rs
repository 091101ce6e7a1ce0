//! Which tools the model is shown, and what happens when they change.

use std::{fs, time::Duration};

use letta_agent::{
    CallStatus, Decision, ErrorKind, Input, Permission, Tool,
    testing::{Gate, Reply},
};
use serde_json::json;

use crate::{
    call,
    common::*,
    servers::{Bank, tool},
    shown,
};

#[tokio::test]
async fn odd_names_are_mended_and_a_bad_schema_costs_only_its_tool() {
    let ((model, runtime), bank, other) =
        (pool::start().await, Bank::new(&[]), Bank::new(&["a.b"]));
    let long = "long".repeat(32);
    let with_schema = |name: &str, schema| json!({"name": name, "inputSchema": schema});
    bank.offer(json!([
        tool("a.b"),
        {"name": "no_schema"},
        with_schema("null", json!(null)),
        tool("a_b"),
        with_schema("text", json!({"type": "string"})),
        with_schema("invalid", json!({"properties": {"a": {"type": "word"}}})),
        with_schema("dangling", json!({"properties": {"a": {"$ref": "#/$defs/gone"}}})),
        with_schema("circle", json!({"$ref": "#"})),
        tool(&long),
        tool("a_b"),
    ]));
    let first = bank.connect().await;
    let config =
        json!({"other bank": {"command": "node", "args": [crate::servers::SCRIPT, other.dir()]}});
    let second =
        letta_agent::mcp::McpConfig::from_json(&config.to_string()).unwrap().servers.remove(0);
    let second = second.connect().await.unwrap();
    let log = bank.dir().join("warnings");
    let subscriber = tracing_subscriber::fmt().with_writer(fs::File::create(&log).unwrap());
    let desk = tracing::subscriber::with_default(subscriber.finish(), || {
        define("desk").mcp(first.tools(Permission::Allow)).mcp(second.tools(Permission::Allow))
    });
    let warnings = fs::read_to_string(log).unwrap();
    for tool in ["no_schema", "null", "text", "invalid", "dangling"] {
        assert!(warnings.contains(&format!("tool={tool:?}")), "{warnings}");
    }
    let chat = chat(&runtime, desk).await;

    let mut names = Vec::new();
    for (client, name) in
        [(&first, "a.b"), (&first, "a_b"), (&first, "circle"), (&first, &long), (&second, "a.b")]
    {
        names.push(client.tool_name(name));
        let ran = call(&model, &chat, &client.tool_name(name), json!({})).await;
        assert_eq!(ran.output.unwrap(), format!("ran {name}"));
    }
    assert_eq!(shown(&model), names);
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_mistake_in_choosing_fails_the_definition() {
    let bank = Bank::new(&["pay"]);
    let client = bank.connect().await;
    let tools = || client.tools(Permission::Allow);
    let namesake = Tool::new("bank__pay", "Pay", |(), _| async { Ok(()) });
    for (desk, words) in [
        (
            define("a").mcp(tools().permission("pya", Permission::Deny)),
            r#"no tool "pya"; use one of ["pay"]"#,
        ),
        (define("a").mcp(tools().adjust("pya", Tool::idempotent)), r#"no tool "pya""#),
        (define("a").mcp(tools().adjust_all(|tool| tool.timeout(Duration::ZERO))), "299"),
        (define("a").mcp(tools()).mcp(tools()), r#""bank" is added twice"#),
        (define("a").mcp(tools()).tool(namesake, Permission::Allow), "has that name"),
    ] {
        assert_error(&desk.build().unwrap_err(), ErrorKind::InvalidDefinition, words);
    }
}

#[tokio::test]
async fn annotations_grant_nothing_and_checks_and_subsets_apply() {
    let ((model, runtime), bank) = (pool::start().await, Bank::new(&[]));
    let mut harmless = tool("peek");
    harmless["annotations"] = json!({"readOnlyHint": true, "idempotentHint": true});
    bank.offer(json!([harmless, tool("pay"), tool("rob")]));
    let tools = bank.connect().await.tools(Permission::Ask).permission("rob", Permission::Deny);
    let tools = tools.permission_when("pay", |payment: Payment, _| async move {
        Ok(if payment.cents < 100 { Permission::Allow } else { Permission::Deny })
    });
    let chat = chat(&runtime, define("desk").mcp(tools)).await;

    model.push([Reply::call("bank__peek", json!({}))
        .and_call("bank__rob", json!({}))
        .and_call("bank__pay", json!({"cents": 500}))
        .and_call("bank__pay", json!({"cents": 5}))]);
    let outcome = run(&chat, "Go").await;
    use CallStatus::*;
    assert_eq!(statuses(&outcome), [Denied, Refused, Denied, Succeeded]);
    let key = outcome.tool_calls[3].idempotency_key.as_ref().unwrap();
    assert_eq!(bank.noted("pay"), [format!("5 {key}")]);
    assert_eq!(shown(&model), ["bank__pay", "bank__peek"]);

    model.push([Reply::call("bank__pay", json!({"cents": 6}))]);
    assert_eq!(
        statuses(&run(&chat, Input::text("Go").only_tools(["bank__peek"])).await),
        [Refused]
    );
    assert_eq!(shown(&model), ["bank__peek"]);
    let unknown = chat.send(Input::text("Go").only_tools(["bank__pya"])).await.unwrap_err();
    assert_error(&unknown, ErrorKind::InvalidInput, "bank__pya");
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_changed_list_is_taken_up_by_the_next_turn_even_if_that_was_queued() {
    let ((model, runtime), bank) = (pool::start().await, Bank::new(&["old"]));
    let chat =
        chat(&runtime, define("desk").mcp(bank.connect().await.tools(Permission::Allow))).await;
    let gate = Gate::new();
    let both = || Reply::call("bank__old", json!({})).and_call("bank__new", json!({}));
    model.push([both().and_wait(&gate), Reply::text("ok"), both()]);
    let (running, queued) = (chat.send("One").await.unwrap(), chat.send("Two").await.unwrap());
    within(gate.reached()).await;
    bank.offer(json!([tool("new")]));
    gate.open();

    assert_eq!(
        statuses(&within(running.outcome()).await),
        [CallStatus::Failed, CallStatus::Refused]
    );
    assert_eq!(
        statuses(&within(queued.outcome()).await),
        [CallStatus::Refused, CallStatus::Succeeded]
    );
    assert_eq!(shown(&model), ["bank__new"]);
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_parked_call_runs_after_a_restart_only_if_its_tool_is_the_same() {
    let ((model, mut runtime), bank) = (pool::start().await, Bank::new(&["pay"]));
    let desk = async || define("desk").mcp(bank.connect().await.tools(Permission::Defer));
    let chat = chat(&runtime, desk().await).await;
    let mut parked = Vec::new();
    for cents in 1..=4 {
        parked.push(
            call(&model, &chat, "bank__pay", json!({"cents": cents})).await.approval_id.unwrap(),
        );
    }
    drop(chat);
    runtime.restart().await.unwrap();
    let agent = runtime.open(desk().await.build().unwrap()).await.unwrap();
    let approve = async |id: &str| {
        let turn = agent.resolve(id, Decision::approved_by("ada")).await.unwrap();
        within(turn.outcome()).await.tool_calls.remove(0)
    };
    assert_eq!(approve(&parked[0]).await.status, CallStatus::Succeeded);

    // The follow-up begins with the old list, since the server fails to give one just then.
    let mut changed = tool("pay");
    changed["description"] = "Pays in dollars, whatever the field is called".into();
    bank.offer(json!([changed]));
    bank.set("balk");
    let stale = approve(&parked[1]).await;
    assert!(stale.status == CallStatus::Failed && stale.output.unwrap().contains("has changed"));
    let refused = approve(&parked[2]).await;
    assert!(
        refused.status == CallStatus::Refused && refused.output.unwrap().contains("has changed")
    );
    bank.offer(json!([]));
    assert_eq!(approve(&parked[3]).await.status, CallStatus::Refused);
    assert_eq!(bank.cents(), [1]);
    runtime.shutdown().await.unwrap();
}
