use std::time::Duration;

use letta_agent::{
    AgentDefinition, Dreaming, ErrorKind, Limits, ModelSettings, Permission, ReasoningEffort, Tool,
    testing::ScriptedModel,
};
use serde_json::{Value, json};

use crate::common::*;

#[test]
fn invalid_definitions_are_refused_with_their_cause() {
    let tool = |name: &str| Tool::new(name, "", |(), _| async { Ok(()) });
    let with_schema = |schema| Tool::with_schema("raw", "", schema, |_: Value, _| async { Ok(()) });
    let with = |tool| define("a").tool(tool, Permission::Allow);
    let mut cases = vec![
        (AgentDefinition::builder("a").instructions("x"), "provider/model"),
        (define("a").model("bare"), "provider/model"),
        (define("a").model("a/"), "provider/model"),
        (define("a").instructions(" \n"), "blank"),
        (define("a").name(""), "name"),
        (define("a").name("é".repeat(121)), "name"),
        (define("a").dreaming(Dreaming::EverySteps(0)), "10,000"),
        (define("a").dreaming(Dreaming::EverySteps(10_001)), "10,000"),
        (define("a").model_settings(ModelSettings::default().temperature(f64::NAN)), "temperature"),
        (define("a").limits(Limits::default().tool_timeout(Duration::from_secs(300))), "299 s"),
        (define("a").limits(Limits::default().idle_timeout(Duration::ZERO)), "zero"),
        (with(tool("t").timeout(Duration::ZERO)), "1 ms"),
        (with(tool("t")).tool(tool("t"), Permission::Deny), "twice"),
        (with(Tool::new("t", "", |_: String, _| async { Ok(()) })), "object"),
        (with(with_schema(json!({"properties": 1}))), "Schema is invalid"),
        (with(with_schema(json!({"$ref": "http://127.0.0.1:1/schema.json"}))), "Schema is invalid"),
    ];
    cases.extend(
        ["", "-a", "a-", "A", "a_b", "a/b", &"a".repeat(65)].map(|id| (define(id), "its id")),
    );
    cases.extend(["", "a b", "é", &"a".repeat(65)].map(|name| (with(tool(name)), "1 to 64")));
    cases.extend(
        ["ask_user", "memory_write", "submit_result", "Bash", "Task"]
            .map(|name| (with(tool(name)), "reserved")),
    );
    for (builder, cause) in cases {
        let error = builder.build().unwrap_err();
        assert!(
            error.kind() == ErrorKind::InvalidDefinition && error.to_string().contains(cause),
            "{cause}: {error}"
        );
    }
    let widest = define(&"a".repeat(64))
        .name("é".repeat(120))
        .tool(tool(&"A_-9".repeat(16)), Permission::Ask);
    assert!(widest.build().is_ok());
    assert_eq!(define("a-1").build().unwrap().name(), "a-1");
}

#[tokio::test]
async fn a_changed_definition_reaches_the_same_agent_and_its_existing_conversations() {
    let (model, runtime) = pool::start().await;
    let settings = ModelSettings::default().max_output_tokens(77).temperature(0.25).top_p(0.5);
    let settings = settings.reasoning_effort(ReasoningEffort::Low).context_window(50_000);
    let before =
        runtime.open(define("desk").model_settings(settings).build().unwrap()).await.unwrap();
    before.memory().write("kept.md", "Still here.").await.unwrap();
    run(&before.conversation("main").await.unwrap(), "one").await;
    let stored = async || {
        runtime
            .request(json!({"type": "agent_retrieve", "agent_id": before.letta_id()}))
            .await
            .unwrap()
    };
    let sent_settings = || {
        let request = last_request(&model);
        json!(
            ["model", "max_completion_tokens", "temperature", "top_p", "reasoning_effort"]
                .map(|name| &request.json()[name])
        )
    };
    assert_eq!(sent_settings(), json!(["scripted", 77, 0.25, 0.5, "low"]));
    assert_eq!(stored().await["agent"]["llm_config"]["context_window"], 50_000);

    let changed = define("desk")
        .name("Desk")
        .model(ScriptedModel::OTHER_MODEL)
        .instructions("Be brief.")
        .revision(2);
    let after = runtime.open(changed.build().unwrap()).await.unwrap();
    let outdated = chat(&runtime, define("desk").revision(1)).await;
    run(&outdated, "two").await;

    let request = last_request(&model);
    assert_eq!(after.letta_id(), before.letta_id());
    assert!(request.system().starts_with("Be brief.") && request.system().contains("Still here."));
    assert_eq!(request.user_texts(), ["one", "two"]);
    assert_eq!(sent_settings(), json!(["scripted-2", 32_000, null, null, null]));
    let agent = &stored().await["agent"];
    assert_eq!(
        (&agent["name"], &agent["llm_config"]["context_window"]),
        (&json!("Desk"), &json!(128_000))
    );
    runtime.shutdown().await.unwrap();
}

#[test]
fn handles_and_futures_can_cross_threads() {
    use letta_agent::{Agent, Conversation, Error, Prompt, Prompts, Runtime, Turn};
    fn shared<T: Send + Sync + 'static>() {}
    fn cloned<T: Clone + Send + Sync + 'static>() {}
    fn sent(_: impl Future + Send) {}

    // This one is checked by the compiler.
    let _ = (
        cloned::<Runtime>,
        cloned::<Agent>,
        cloned::<Conversation>,
        cloned::<AgentDefinition>,
        cloned::<Error>,
    );
    let _ = (shared::<Turn>, shared::<Prompt>, shared::<Prompts>);
    sent(async {
        let runtime = Runtime::builder("a").start().await?;
        let agent = runtime.open_for(define("a").build()?, "tenant").await?;
        let _ = (agent.search("x").await, agent.memory().list().await, agent.conversations().await);
        agent.conversation("a").await?.send("x").await?.text().await?;
        runtime.shutdown().await
    });
    assert_eq!(size_of::<letta_agent::Result<()>>(), size_of::<usize>());
}

#[test]
fn the_default_limits_are_the_documented_ones() {
    let seconds = std::time::Duration::from_secs;
    let documented = letta_agent::Limits::default()
        .max_input_chars(250_000)
        .max_images(4)
        .max_total_image_bytes(10 * 1024 * 1024)
        .max_result_retries(2)
        .idle_timeout(seconds(600))
        .total_timeout(seconds(6 * 3600))
        .cancel_timeout(seconds(5))
        .tool_timeout(seconds(30))
        .max_tool_calls(100)
        .max_tool_output_chars(32_000);
    assert_eq!(documented, letta_agent::Limits::default());
}
