//! An input that is too long for the model fails its turn, and nothing else does.

use letta_agent::{
    Conversation, Input, ModelFailureKind, ModelSettings, Permission, Status, Tool,
    testing::{ModelRequest, Reply, ScriptedModel},
};
use serde_json::json;

use crate::{FORMATS, common::*, define_on, start_all_formats};

/// The bytes of a request that the model's context holds.
const CONTEXT: usize = 50_000;

fn small_model(request: &ModelRequest) -> Reply {
    let message = "This model's maximum context length is 8192 tokens.";
    let bytes = request.json().to_string().len();
    if bytes <= CONTEXT {
        let is_summary = request.user_text().ends_with("Generate the summary.");
        Reply::text(if is_summary { "Summary." } else { "ok" }).usage(bytes as u64 / 8, 0, 1)
    } else if request.path().ends_with("/responses") {
        // OpenAI says it within the stream.
        let error = json!({"code": "context_length_exceeded", "message": message});
        Reply::raw(format!("event: error\ndata: {}\n\n", json!({"type": "error", "error": error})))
    } else {
        Reply::error(400, message)
    }
}

fn words(word: &str, bytes: usize) -> String {
    format!("{word} ").repeat(bytes / (word.len() + 1)) + "\n[assistant] end"
}

async fn assert_too_long(chat: &Conversation, model: &ScriptedModel) {
    let outcome = run(chat, words("giant", 2 * CONTEXT)).await;
    assert_eq!(
        (outcome.status, outcome.retryable),
        (Status::Failed, false),
        "{chat:?}: {outcome:?}"
    );
    let error = outcome.error.unwrap();
    assert_eq!(
        error.model_failure().unwrap().kind,
        ModelFailureKind::InputTooLong,
        "{chat:?}: {error}"
    );
    assert!(error.to_string().contains("input is too long"), "{error}");

    for text in ["after", "and again"] {
        assert_eq!(run(chat, text).await.text, "ok", "{chat:?}");
        let request = last_request(model);
        assert!(request.user_text() == text && !request.mentions("giant"), "{chat:?}");
    }
}

async fn assert_read_whole(chat: &Conversation, model: &ScriptedModel, text: &str) {
    let outcome = run(chat, text).await;
    assert_eq!((outcome.status, outcome.text.as_str()), (Status::Completed, "ok"), "{outcome:?}");
    let requests = model.take_requests();
    assert!(requests.last().unwrap().user_text() == text, "{chat:?}");
    assert!(requests.iter().all(|request| !request.mentions("<system-reminder>seal")));
}

#[tokio::test]
#[ignore = "slow"]
async fn only_the_providers_refusal_of_the_input_itself_fails_a_turn() {
    let model = ScriptedModel::start(small_model).await.unwrap();
    let runtime = start_all_formats(&model).await;
    for name in FORMATS {
        // Letta takes the context to be large, and so compacts only after an overflow.
        let agent = runtime.open(define_on("unaware", name).build().unwrap()).await.unwrap();
        let chat = agent.conversation("too long").await.unwrap();
        assert_too_long(&chat, &model).await;
        assert_too_long(&chat, &model).await;
        assert_eq!(last_request(&model).user_texts(), ["after", "and again", "after", "and again"]);

        let chat = agent.conversation("long history").await.unwrap();
        let older = words("older", 30_000);
        assert_read_whole(&chat, &model, &older).await;
        assert_eq!(chat.history().tail(2).await.unwrap()[0].text(), older);
        assert_eq!(run(&chat, words("newer", 30_000)).await.text, "ok");
        let request = last_request(&model);
        assert!(request.mentions("Summary.") && request.user_text() == words("newer", 30_000));

        // Letta takes it to be smaller than it is, and compacts on its own estimate.
        let settings = ModelSettings::default().context_window(8192);
        let chat = self::chat(&runtime, define_on("wary", name).model_settings(settings)).await;
        assert_read_whole(&chat, &model, &words("fits", 36_000)).await;
        assert_too_long(&chat, &model).await;
    }

    // An input that failed and was then compacted doesn't come back in a later turn.
    let settings = ModelSettings::default().context_window(8192);
    let chat = chat(&runtime, define("compacted").model_settings(settings)).await;
    run(&chat, "first").await;
    model.push([Reply::error(400, "no"), Reply::text("Large. ".repeat(5_000))]);
    assert_eq!(run(&chat, words("stale", 2_000)).await.status, Status::Failed);
    chat.compact().await.unwrap();
    assert_eq!(run(&chat, "next").await.text, "ok");
    assert!(!last_request(&model).mentions("stale"));
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn an_input_that_the_model_has_acted_on_is_not_put_back_after_a_summary() {
    let model = ScriptedModel::start(|request| match request.user_text() {
        text if text.ends_with("Generate the summary.") => Reply::text("Summary."),
        // The step's usage can make Letta compact at once, and so can the large result.
        text if text.contains("fetch") && request.tool_results().is_empty() => {
            Reply::call("read", json!({})).usage(7_900, 0, 10)
        }
        _ => Reply::text("ok"),
    });
    let model = model.await.unwrap();
    let runtime = start_all_formats(&model).await;
    let read = Tool::new("read", "Read", |(), _| async { Ok("page ".repeat(6_000)) });
    let settings = ModelSettings::default().context_window(8192);
    let definition = define("reader").model_settings(settings).tool(read, Permission::Allow);
    let outcome =
        run(&chat(&runtime, definition).await, Input::text(words("fetch", 2_000)).max_steps(4))
            .await;
    assert_eq!((outcome.status, outcome.tool_calls.len()), (Status::Completed, 1));
    assert!(last_request(&model).mentions(&"page ".repeat(5_999)), "the result is read whole");
    runtime.shutdown().await.unwrap();
}
