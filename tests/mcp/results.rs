//! What the model gets of a result, from an MCP tool and from the host's own.

use letta_agent::{
    CallStatus, Decision, Image, Limits, Part, Permission, Status, Tool, ToolContext, ToolError,
    testing::{Reply, ScriptedModel, TestRuntime},
};
use serde_json::{Value, json};

use crate::{call, common::*, servers::Bank};

/// A square of 8 by 8 pixels.
const PNG: &str = "iVBORw0KGgoAAAANSUhEUgAAAAgAAAAICAIAAABLbSncAAAACXBIWXMAAAPoAAAD6AG1e1JrAAAAEklEQVR4nGP4z8CAFWEXHbQSACj/P8Fu7N9hAAAAAElFTkSuQmCC";

fn images_seen(model: &ScriptedModel) -> usize {
    last_request(model).json().to_string().matches(PNG).count()
}

#[tokio::test]
async fn every_kind_of_result_has_its_status_and_its_text() {
    let ((model, runtime), bank) = (pool::start().await, Bank::new(&["reply", "long"]));
    let chat =
        chat(&runtime, define("desk").mcp(bank.connect().await.tools(Permission::Allow))).await;
    let text = |text: &str| json!({"type": "text", "text": text});
    let parts = json!([
        {"type": "resource", "resource": {"uri": "a://b", "text": "B"}},
        {"type": "resource_link", "uri": "a://c", "name": "C"},
        {"type": "audio", "mimeType": "audio/wav", "data": ""},
        {"type": "image", "mimeType": "image/svg+xml", "data": "PHN2Zy8+"},
    ]);
    let lines = "[resource a://b]\nB\n[link to C: a://c]\n[audio was left out: audio/wav]\n[an image was left out";
    let error = |code: i32| json!({"error": {"code": code, "message": "inner workings"}});
    use CallStatus::*;
    for (reply, status, begins) in [
        (
            json!({"result": {"content": [text("1"), text("2")], "structuredContent": {}}}),
            Succeeded,
            "1\n2",
        ),
        (
            json!({"result": {"content": [], "structuredContent": {"a": 1}}}),
            Succeeded,
            r#"{"a":1}"#,
        ),
        (json!({"result": {"content": parts}}), Succeeded, lines),
        (json!({"result": {"content": [text("No funds")], "isError": true}}), Failed, "No funds"),
        (error(-32601), Failed, "The tool's server refused"),
        (error(-32603), Unknown, "The tool failed. Its effect is unknown"),
        (json!({"result": {"content": "odd"}}), Unknown, "The tool failed. Its effect is unknown"),
    ] {
        let ended = call(&model, &chat, "bank__reply", reply.clone()).await;
        let output = ended.output.unwrap();
        assert!(ended.status == status && output.starts_with(begins), "{reply}: {output}");
        assert!(!output.contains("inner workings"));
        assert_eq!(
            reply["error"].is_object(),
            ended.error.unwrap_or_default().contains("inner workings")
        );
    }

    let order = json!({"id": 7, "total": 12});
    let (blob, image) =
        ("QUJD".repeat(60), json!({"type": "image", "mimeType": "image/png", "data": PNG}));
    let audio = json!({"type": "audio", "mimeType": "audio/wav", "data": blob});
    for (parts, structured, output) in [
        (
            json!([text("Found 1 order.")]),
            json!({"orders": [order]}),
            format!("Found 1 order.\n{{\"orders\":[{order}]}}"),
        ),
        (json!([text("1")]), json!({"deleted": 1}), "1\n{\"deleted\":1}".to_owned()),
        (json!([image]), order.clone(), format!("[image 1]\n{order}")),
        (
            json!([audio]),
            json!({"clip": blob, "s": 2}),
            "[audio was left out: audio/wav]\n{\"clip\":\"[as above]\",\"s\":2}".to_owned(),
        ),
        (
            json!([text("Found:"), text(&format!("{order:#}"))]),
            order.clone(),
            format!("Found:\n{order:#}"),
        ),
        (json!([text("Done")]), json!({"result": "Done"}), "Done".to_owned()),
        (json!([text("1"), text("2")]), json!({"result": [1, 2]}), "1\n2".to_owned()),
        (json!([image]), json!({"content": [image]}), "[image 1]".to_owned()),
    ] {
        let reply = json!({"result": {"content": parts, "structuredContent": structured}});
        assert_eq!(call(&model, &chat, "bank__reply", reply).await.output.unwrap(), output);
    }

    // The SDKs answer so after the tool has run, so a repeat needs a person, and there is none.
    let words = "Invalid structured content for tool pay: total is required";
    for reply in [
        json!({"error": {"code": -32602, "message": words}}),
        json!({"error": {"code": -32602, "message": "Invalid params", "data": words}}),
        json!({"result": {"content": [text(&format!("Output validation error: {words}"))], "isError": true}}),
    ] {
        let ended = call(&model, &chat, "bank__reply", reply.clone()).await;
        let told = last_request(&model).tool_results().pop().unwrap();
        assert!(
            ended.status == Unknown && told.contains(words) && told.contains("unknown"),
            "{told}"
        );
        assert_eq!(call(&model, &chat, "bank__reply", reply).await.status, Denied);
    }
    let long = call(&model, &chat, "bank__long", json!({"length": 17_000_000})).await;
    let output = long.output.unwrap();
    assert!(
        long.status == Succeeded
            && output.len() <= 32_000
            && output.ends_with("[output truncated]")
    );
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_hosts_tool_returns_images_within_the_limits_in_every_format() {
    let model = model().await;
    let providers = [model.vision_provider(), model.anthropic_provider(), model.openai_provider()];
    let runtime = TestRuntime::start_with(&model, |builder| {
        providers.into_iter().fold(builder, |builder, provider| builder.provider(provider))
    });
    let runtime = runtime.await.unwrap();
    let look =
        Tool::with_schema("look", "Look", json!({}), |args: Value, cx: ToolContext| async move {
            for _ in 0..args["images"].as_u64().unwrap() {
                cx.attach_image(Image::from_base64(args["data"].as_str().unwrap_or(PNG))?);
            }
            args["say"].as_str().map(str::to_owned).ok_or(ToolError::for_model("Too dark"))
        });
    let desk = |id: &str, name: &str, permission| {
        define(id)
            .model(name)
            .limits(Limits::default().max_images(2))
            .tool(look.clone(), permission)
    };
    let names =
        [ScriptedModel::VISION_MODEL, ScriptedModel::ANTHROPIC_MODEL, ScriptedModel::OPENAI_MODEL];
    for (index, name) in names.into_iter().enumerate() {
        let chat = chat(&runtime, desk(&format!("desk-{index}"), name, Permission::Allow)).await;
        call(&model, &chat, "look", json!({"images": 1})).await;
        assert_eq!(images_seen(&model), 0, "a failure has none");
        call(&model, &chat, "look", json!({"images": 1, "say": ""})).await;
        assert_eq!(images_seen(&model), 1, "{name}");
        let many = call(&model, &chat, "look", json!({"images": 3, "say": "Doors"})).await;
        assert_eq!(many.output.unwrap(), "Doors\n[images over the limit: 2 of 3 shown]");
        assert!(images_seen(&model) == 3 && last_request(&model).mentions("Doors"), "{name}");
    }

    let agent =
        runtime.open(desk("parks", names[0], Permission::Defer).build().unwrap()).await.unwrap();
    let parks = agent.conversation("main").await.unwrap();
    let id = call(&model, &parks, "look", json!({"images": 1, "say": "Door"}))
        .await
        .approval_id
        .unwrap();
    within(agent.resolve(&id, Decision::approved_by("ada")).await.unwrap().text()).await.unwrap();
    assert_eq!(images_seen(&model), 1);
    let history = parks.history().tail(10).await.unwrap();
    let mut parts = history.iter().flat_map(|message| &message.parts);
    assert!(!parts.any(|part| matches!(part, Part::Image { .. })), "the user sent no image");
    // The store has a picture only where the model is to be shown it again.
    for store in ["records", "transcripts"] {
        let files = crate::common::files::files_that_mention(&runtime.state_dir().join(store), PNG);
        assert!(
            files.iter().all(|file| file.starts_with(runtime.state_dir().join("records/contexts"))),
            "{files:?}"
        );
    }

    // Only Letta decodes an image, so a damaged one costs its turn, and no more than that.
    let chat = chat(&runtime, desk("damaged", names[0], Permission::Allow)).await;
    model.push([Reply::call("look", json!({"images": 1, "say": "Door", "data": &PNG[..60]}))]);
    let error = run(&chat, "Look").await.error.unwrap();
    assert!(error.to_string().contains("Failed to prepare image"), "{error}");
    assert_eq!(run(&chat, "Again").await.status, Status::Completed);
    assert!(last_request(&model).reminders().contains("finished with the result: Door"));
    runtime.shutdown().await.unwrap();
}
