//! Made-up fields, a model that loops, and schemas that providers refuse.

use letta_agent::{
    CallStatus::*,
    Decision, ErrorKind, Input, InteractionKind, Permission, Status, Tool,
    testing::{Reply, ScriptedModel},
};
use serde_json::{Value, json};

use crate::common::*;

#[derive(serde::Deserialize, schemars::JsonSchema)]
struct Order {
    #[serde(alias = "amount", default)]
    cents: u32,
    #[serde(flatten)]
    address: Address,
}

#[derive(Debug, PartialEq, serde::Deserialize, schemars::JsonSchema)]
struct Address {
    town: String,
}

#[tokio::test]
async fn a_made_up_field_is_refused_before_anybody_is_asked() {
    let ((model, runtime), ledger) = (pool::start().await, Ledger::default());
    let order = Tool::new("order", "", |order: Order, _| async move {
        Ok(format!("{} to {}", order.cents, order.address.town))
    });
    let desk = define("desk").tool(ledger.tool(), Permission::Ask).tool(order, Permission::Allow);
    let agent = runtime.open(desk.build().unwrap()).await.unwrap();
    let chat = agent.conversation("main").await.unwrap();
    let mut prompts = runtime.interactions().connect().unwrap();

    let dry_run = json!({"cents": 90_000, "dry_run": true});
    model.push([
        Reply::call("pay", dry_run.clone())
            .and_call("order", json!({"cents": 1, "town": "Oslo", "gift": true}))
            .and_call("order", json!({"amount": 1, "town": "Oslo"})),
        pay(5),
    ]);
    let turn = chat.send("Pay").await.unwrap();
    let prompt = next_prompt(&mut prompts).await;
    let InteractionKind::Approval { arguments, .. } = &prompt.request().kind else { panic!() };
    assert_eq!(*arguments, json!({"cents": 5}));
    let told = last_request(&model).tool_results();
    assert!(told[0].contains("/dry_run: no such field") && told[1].contains("/gift"), "{told:?}");
    assert_eq!(told[2], "1 to Oslo");

    // A person's arguments are held to the same, on a prompt and on a parked call.
    let changed = || Decision::approved_by("Dana").arguments(dry_run.clone());
    assert_error(&prompt.decide(changed()).unwrap_err(), ErrorKind::InvalidResponse, "/dry_run");
    prompt.defer();
    let outcome = within(turn.outcome()).await;
    assert_eq!(statuses(&outcome), [Refused, Refused, Succeeded, Pending]);
    let id = outcome.tool_calls[3].approval_id.as_ref().unwrap();
    let error = agent.resolve(id, changed()).await.unwrap_err();
    assert_error(&error, ErrorKind::InvalidInput, "/dry_run");
    assert!(ledger.cents().is_empty());

    let submit = |result| Reply::call("submit_result", result);
    model
        .push([submit(json!({"town": "Oslo", "unsure": true})), submit(json!({"town": "Bergen"}))]);
    let outcome = run(&chat, Input::text("Where?").returning::<Address>()).await;
    assert_eq!(outcome.value_as::<Address>().unwrap(), Address { town: "Bergen".into() });
    assert!(last_request(&model).mentions("/unsure: no such field"));
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn the_fourth_identical_call_in_a_row_is_refused() {
    let (model, runtime) = pool::start().await;
    let tool = |name| Tool::with_schema(name, "", json!({}), |_: Value, _| async { Ok("sent") });
    let desk = define("desk").tool(tool("send"), Permission::Allow);
    let chat = chat(&runtime, desk.tool(tool("poll").idempotent(), Permission::Allow)).await;
    let send = |to: &str| Reply::call("send", json!({"to": to, "text": "Hi"}));

    let reordered = Reply::new().and_raw_call("other", "send", r#"{ "text": "Hi", "to": "a" }"#);
    model.push([send("a"), send("a"), send("a"), reordered, send("a"), send("b"), send("a")]);
    let outcome = run(&chat, "Write").await;
    assert_eq!(outcome.status, Status::Completed);
    assert_eq!(
        statuses(&outcome),
        [Succeeded, Succeeded, Succeeded, Refused, Refused, Succeeded, Succeeded]
    );
    assert!(last_request(&model).mentions("this same call 3 times in a row"));

    // The count starts again with each turn, and takes in the calls of one step.
    let at_once = |name: &str| {
        (0..5).fold(Reply::new(), |reply, _| reply.and_call(name, json!({"to": "a", "text": "Hi"})))
    };
    model.push([at_once("send"), at_once("poll")]);
    let expected = [&[Succeeded; 3][..], &[Refused; 2], &[Succeeded; 5]].concat();
    assert_eq!(statuses(&run(&chat, "Again").await), expected);

    model.push((0..14).map(|_| send("c")));
    let outcome = run(&chat, "For ever").await;
    assert_eq!(statuses(&outcome), [&[Succeeded; 3][..], &[Refused; 10], &[NotStarted]].concat());
    assert_error(&outcome.error.unwrap(), ErrorKind::ToolCallLimit, "kept repeating");
    assert_eq!(run(&chat, "Next").await.text, "ok");
    runtime.shutdown().await.unwrap();
}

/// Whether a schema anywhere in it has a form that OpenAI or Anthropic refuses.
fn is_refused(value: &Value) -> bool {
    match value {
        Value::Array(items) => items.iter().any(is_refused),
        Value::Object(keywords) => {
            value["type"] == "array" && !value["items"].is_object()
                || value["exclusiveMinimum"].is_boolean()
                || keywords.values().any(is_refused)
        }
        _ => false,
    }
}

#[tokio::test]
async fn a_tool_whose_schema_providers_refuse_works_in_every_format() {
    let model = ScriptedModel::start(|request| match is_refused(&request.json()["tools"]) {
        true => Reply::error(400, "Invalid schema for function 'tag': array schema missing items"),
        false if request.tool_results().is_empty() => Reply::call("tag", json!({"tags": [1, "a"]})),
        false => Reply::text("Tagged."),
    });
    let model = model.await.unwrap();
    let runtime = pool::start_with(&model, |builder| builder).await;
    let schema = json!({"type": "object", "properties": {
        "tags": {"type": "array"},
        "pair": {"type": "array", "items": [{"type": "string"}, {"type": "array"}]},
        "weight": {"type": "number", "minimum": 0, "exclusiveMinimum": true},
    }});
    let tag = Tool::with_schema("tag", "", schema, |args: Value, _| async { Ok(args) });
    let names = [ScriptedModel::MODEL, ScriptedModel::ANTHROPIC_MODEL, ScriptedModel::OPENAI_MODEL];
    for (index, name) in names.into_iter().enumerate() {
        let desk =
            define(&format!("desk-{index}")).model(name).tool(tag.clone(), Permission::Allow);
        let outcome = run(&chat(&runtime, desk).await, "Hello").await;
        assert_eq!((statuses(&outcome), &*outcome.text), (vec![Succeeded], "Tagged."), "{name}");
        assert_eq!(model.take_requests().len(), 2, "{name}");
    }
    runtime.shutdown().await.unwrap();
}
