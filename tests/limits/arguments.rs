//! The size and depth of a call's arguments, and the size of a tool's error.

use letta_agent::{
    CallStatus::{Failed, Refused, Succeeded},
    ErrorKind, Limits, Permission, Runtime, Status, Tool, ToolError,
    testing::{Gate, Reply, ScriptedModel},
};
use serde_json::{Value, json};

use crate::{FORMATS, common::*, define_on, start_all_formats};

fn keep() -> Tool {
    Tool::with_schema("keep", "Keep", json!({}), |_: Value, _| async { Ok("kept") })
}

fn sized(bytes: usize) -> String {
    format!(r#"{{"a":"{}"}}"#, "x".repeat(bytes - 8))
}

fn nested(levels: usize) -> String {
    format!(r#"{{"a":{}{}}}"#, "[".repeat(levels - 1), "]".repeat(levels - 1))
}

fn calls(arguments: impl IntoIterator<Item = String>) -> Reply {
    let add =
        |reply: Reply, (id, arguments)| reply.and_raw_call(format!("c{id}"), "keep", arguments);
    arguments.into_iter().enumerate().fold(Reply::new(), add)
}

async fn check_limits(runtime: &Runtime, model: &ScriptedModel, name: &str) {
    let limits = Limits::default().max_tool_argument_bytes(1_000).max_tool_argument_depth(5);
    let chat =
        chat(runtime, define_on("strict", name).tool(keep(), Permission::Allow).limits(limits))
            .await;
    model.push([calls([
        sized(1_000),
        sized(1_001),
        nested(5),
        nested(6),
        nested(125),
        nested(300),
    ])]);
    let outcome = run(&chat, "go").await;
    assert_eq!(outcome.status, Status::Completed, "{name}: {outcome:?}");
    assert_eq!(statuses(&outcome), [Succeeded, Refused, Succeeded, Refused, Refused, Refused]);
    assert_eq!(outcome.tool_calls[3].arguments, json!(nested(6)));
    assert_eq!(run(&chat, "next").await.text, "ok");
    chat.history().load().await.unwrap();
}

#[tokio::test]
#[ignore = "slow"]
async fn an_oversized_call_never_reaches_letta_or_disturbs_another_turn() {
    let (model, gate) = (model().await, Gate::new());
    let runtime = start_all_formats(&model).await;
    model.push([Reply::new().and_wait(&gate).and_text("undisturbed")]);
    let bystander = chat(&runtime, define("other")).await.send("wait").await.unwrap();
    within(gate.reached()).await;

    for name in FORMATS.into_iter().chain([ScriptedModel::GOOGLE_MODEL]) {
        check_limits(&runtime, &model, name).await;
        let chat = chat(&runtime, define_on("desk", name).tool(keep(), Permission::Allow)).await;
        let bytes = if name == ScriptedModel::MODEL { 10 << 20 } else { (1 << 20) + 1 };
        model.push([calls([sized(bytes), nested(101), nested(100)])]);
        let outcome = run(&chat, "go").await;
        assert_eq!(statuses(&outcome), [Refused, Refused, Succeeded], "{name}");
        let request = last_request(&model);
        let told = request.tool_results();
        assert!(told[0].contains("too large") && told[1].contains("100 levels"), "{told:?}");
        assert!(request.json().to_string().len() < 50_000);
    }

    // The most that any limit allows, which leaves nothing for the step's other calls.
    let limits = Limits::default().max_tool_argument_bytes(4 << 20);
    let chat = chat(&runtime, define("roomy").tool(keep(), Permission::Allow).limits(limits)).await;
    model.push([calls([sized(4 << 20), sized(100)])]);
    let outcome = run(&chat, "go").await;
    // Later versions can't send so much in one frame, and would cancel the turn.
    let is_pinned = has_pinned_letta(&runtime).await;
    let expected = if is_pinned { [Succeeded, Refused] } else { [Refused, Succeeded] };
    assert_eq!(statuses(&outcome), expected);
    // What they take gets through, even if each character needs an escape in the frame.
    let escaped = |letter| format!(r#"{{"{letter}":"{}"}}"#, r"\\".repeat(999_996));
    model.push([calls([escaped('a'), escaped('b')])]);
    assert_eq!(statuses(&run(&chat, "go").await), [Succeeded, Succeeded]);

    gate.open();
    assert_eq!(within(bystander.text()).await.unwrap(), "undisturbed");
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn without_a_gateway_the_turn_refuses_the_call_and_cuts_an_error() {
    let (model, runtime) = start_unguarded().await;
    let limits = Limits::default().max_tool_argument_bytes(1_000).max_tool_argument_depth(5);
    let desk =
        define("desk").tool(keep(), Permission::Allow).limits(limits.max_tool_output_chars(200));
    let fail = Tool::with_schema("fail", "Fail", json!({}), |_: Value, _| async {
        Err::<String, _>(ToolError::for_model("é".repeat(1 << 20)))
    });
    let chat = chat(&runtime, desk.tool(fail, Permission::Allow)).await;
    let sent = [sized(1_000), sized(1_001), nested(5), nested(6), nested(125), nested(300)];
    model.push([calls(sent).and_call("fail", json!({}))]);
    let outcome = run(&chat, "go").await;
    assert_eq!(outcome.status, Status::Completed, "{outcome:?}");
    assert_eq!(
        statuses(&outcome),
        [Succeeded, Refused, Succeeded, Refused, Refused, Refused, Failed]
    );
    let told = last_request(&model).tool_results();
    assert!(told[1].contains("1000 bytes") && told[5].contains("5 levels"), "{told:?}");
    for text in [&outcome.tool_calls[6].error, &outcome.tool_calls[6].output] {
        let text = text.as_deref().unwrap();
        assert!(text.chars().count() <= 200 && text.ends_with("truncated]"));
    }
    assert_eq!(run(&chat, "next").await.text, "ok");
    chat.history().load().await.unwrap();
    runtime.shutdown().await.unwrap();
}

#[test]
fn a_limit_out_of_range_is_an_invalid_definition() {
    let limits = Limits::default;
    for limits in [
        limits().max_tool_argument_bytes(0),
        limits().max_tool_argument_bytes((4 << 20) + 1),
        limits().max_tool_argument_depth(0),
        limits().max_tool_argument_depth(101),
        limits().max_queued_turns(0),
    ] {
        let error = define("desk").limits(limits).build().unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidDefinition);
    }
}
