//! What is more than Letta Code 0.34.98 sends in one frame, which is 4 MiB, or loads of a conversation.

use base64::{Engine, engine::general_purpose::STANDARD};
use letta_agent::{
    CallStatus::Succeeded,
    Image, Input, ModelSettings, Permission, Role, Tool,
    history::RecordKind,
    testing::{Reply, ScriptedModel},
};
use serde_json::json;

use crate::{common::*, start_all_formats};

/// Letta keeps the padding.
fn padded(size: usize) -> Image {
    let mut bytes = STANDARD.decode(PIXEL).unwrap();
    bytes.resize(size, 0);
    Image::from_bytes(bytes).unwrap()
}

/// Two of them are too much for a frame.
fn picture() -> Image {
    padded(1_600_000)
}

#[tokio::test]
#[ignore = "slow"]
async fn a_conversation_with_large_pictures_is_read_and_goes_on_after_a_restart() {
    let model = model().await;
    let mut runtime = start_all_formats(&model).await;
    let show = Tool::new("show", "Show", |(), cx| async move {
        cx.attach_image(picture());
        cx.attach_image(picture());
        Ok("Here.")
    });
    let desk = || define_on(ScriptedModel::GOOGLE_MODEL).tool(show.clone(), Permission::Allow);
    let main = chat(&runtime, desk()).await;
    let two = |text| Input::text(text).with_image(picture()).with_image(picture());
    run(&main, two("first")).await.into_result().unwrap();
    model.push([Reply::error(401, "No")]);
    assert!(run(&main, "second").await.error.is_some());
    model.push([Reply::call("show", json!({}))]);
    let outcome = run(&main, two("third").key("third")).await.into_result().unwrap();
    assert_eq!(statuses(&outcome), [Succeeded]);

    let loaded = main.history().load().await.unwrap();
    let kinds: Vec<_> = loaded.records.iter().map(|record| record.kind()).collect();
    use RecordKind::*;
    let is_pinned = has_pinned_letta(&runtime).await;
    let inputs = if is_pinned { &[User, User][..] } else { &[User] };
    assert_eq!(kinds, [&[User, Assistant], inputs, &[ToolCall, ToolResult, Assistant]].concat());
    let messages = main.history().tail(10).await.unwrap();
    let said = messages.iter().filter(|it| it.role == Role::User).map(|it| it.text());
    let said: Vec<_> =
        said.map(|it| if it.contains("too large") { "?".into() } else { it }).collect();
    assert_eq!(said, if is_pinned { &["first", "second", "third"][..] } else { &["?", "?"] });

    runtime.restart().await.unwrap();
    let main = chat(&runtime, desk()).await;
    let outcome = run(&main, "fourth").await;
    assert_eq!((outcome.text.as_str(), outcome.rebuilt), ("ok", false));
    assert_eq!(last_request(&model).user_texts(), ["first", "third", "fourth"]);

    main.rewind("third").await.unwrap();
    run(&main, "fifth").await.into_result().unwrap();
    let request = last_request(&model);
    assert!(request.mentions("first") && !request.user_texts().contains(&"third".to_owned()));
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_long_list_of_conversations_is_whole() {
    let (_model, runtime) = pool::start().await;
    let agent = runtime.open(define("desk").build().unwrap()).await.unwrap();
    for key in 0..6 {
        let chat = agent.conversation(key.to_string()).await.unwrap();
        run(&chat, "one").await;
        let id = chat.info().await.unwrap().letta_id;
        let body = json!({"summary": "x".repeat(900_000)});
        let update = json!({"type": "conversation_update", "conversation_id": id, "body": body});
        runtime.request(update).await.unwrap();
    }
    let listed = agent.conversations().await.unwrap();
    // Only Letta's list says when each was last active.
    assert_eq!(Vec::from_iter(listed.iter().map(|it| it.last_active > it.created)), [true; 6]);
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_conversation_with_many_bytes_for_its_tokens_is_whole_after_a_restart() {
    let (model, mut runtime) = start().await;
    // Letta 0.34.98 would load the last 128 KiB.
    let desk = || define("desk").model_settings(ModelSettings::default().context_window(16_384));
    let main = chat(&runtime, desk()).await;
    run(&main, "first").await;
    run(&main, Input::text("second").with_image(padded(200_000))).await.into_result().unwrap();
    runtime.restart().await.unwrap();
    let main = chat(&runtime, desk()).await;
    run(&main, "third").await.into_result().unwrap();
    assert_eq!(last_request(&model).user_texts(), ["first", "second", "third"]);

    // The real window still counts, in the provider's tokens, and leaves room for an answer.
    model.push([Reply::text("Full. ".repeat(6_000)), Reply::text("ok").usage(15_000, 0, 1)]);
    for text in ["fourth", "fifth", "sixth"] {
        run(&main, text).await.into_result().unwrap();
    }
    let limits = model.requests().into_iter().map(|it| it.json()["max_completion_tokens"].as_u64());
    assert!(limits.min().flatten() >= Some(2_048));
    assert!(main.history().load().await.unwrap().records[0].kind() == RecordKind::Summary);
    runtime.shutdown().await.unwrap();
}
