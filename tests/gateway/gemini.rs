//! Gemini's own format, where it differs from the others.

use letta_agent::{
    CallStatus::{Refused, Succeeded},
    Image, Input, MemoryAccess, ModelFailureKind as Kind, ModelSettings, Permission,
    testing::{Reply, ScriptedModel},
};
use serde_json::{Value, json};

use crate::{assert_unmarked, common::*, define_on};

/// Letta sends the ids of calls to the first, and not to the second.
const MODELS: [&str; 2] = [ScriptedModel::GOOGLE_MODEL, "google/gemini-2.5-flash"];

fn parts<'a>(request: &'a Value, kind: &'a str) -> impl Iterator<Item = &'a Value> {
    let contents = request["contents"].as_array().unwrap().iter();
    let parts = contents.flat_map(|content| content["parts"].as_array().unwrap());
    parts.filter(move |part| part.get(kind).is_some())
}

#[tokio::test]
async fn whole_calls_run_and_go_back_signed_and_broken_ones_run_nothing() {
    let (model, runtime) = pool::start().await;
    for name in MODELS {
        let ledger = Ledger::default();
        let chat = chat(&runtime, define_on(name).tool(ledger.tool(), Permission::Allow)).await;
        let with_id =
            |cents| Reply::new().and_raw_call("a", "pay", format!(r#"{{"cents":{cents}}}"#));
        model.take_requests();
        model.push([
            Reply::new().and_raw_call("cut", "pay", r#"{"cents": 125"#),
            pay(1).and_call("pay", json!({"cents": 125})).at_output_limit(),
            Reply::new().and_reasoning("Hm.").and_call("pay", json!({"cents": 2})),
            with_id(3),
            with_id(4),
        ]);
        let outcome = run(&chat, "pay").await;
        assert_eq!((outcome.text.as_str(), ledger.cents()), ("ok", vec![1, 2, 3, 4]), "{name}");
        assert_eq!(
            statuses(&outcome),
            [Refused, Succeeded, Refused, Succeeded, Succeeded, Succeeded]
        );
        assert_eq!(outcome.usage.total_tokens(), 6 * 15);

        let requests = model.take_requests();
        let told: Vec<_> = requests[1..].iter().map(|it| it.tool_results().join("; ")).collect();
        assert!(told[0].contains("not valid JSON") && told[1].contains("cut off"), "{told:?}");
        assert_eq!(told[2..], ["paid 2", "paid 3", "paid 4"], "{name}");
        let last = requests.last().unwrap();
        assert_eq!(last.header("x-goog-api-key"), Some("sk-scripted"));
        assert!(
            last.path().starts_with("/v1beta/models/gemini-") && last.tool_names().contains(&"pay")
        );
        assert_unmarked(&last.json().to_string());
        for kind in ["functionCall", "functionResponse"] {
            let names: Vec<_> = parts(last.json(), kind).map(|part| &part[kind]["name"]).collect();
            assert_eq!(names, ["pay"; 6], "{name}");
        }
        assert!(
            parts(last.json(), "functionCall").all(|part| part["thoughtSignature"].is_string())
        );
        for pair in requests.windows(2) {
            let [earlier, later] = [0, 1].map(|at| pair[at].json()["contents"].as_array().unwrap());
            assert!(later.starts_with(earlier), "{name}");
        }
    }
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn failures_reach_the_host_with_their_report() {
    let (model, runtime) = pool::start().await;
    let chat = chat(&runtime, define_on(ScriptedModel::GOOGLE_MODEL)).await;
    let event = |data: Value| format!("data: {data}\r\n\r\n");
    let blocked = json!({
        "promptFeedback": {"blockReason": "PROHIBITED_CONTENT"},
        "usageMetadata": {"promptTokenCount": 7},
    });
    let begun = event(json!({"candidates": [{"content": {"parts": [{"text": "So"}]}}]}));
    let error = |code| json!({"error": {"code": code, "message": "Not now.", "status": "X"}});
    let bad_key = "API key not valid. Please pass a valid API key.";
    for (reply, kind, words, tokens) in [
        (Reply::text("So").filtered(), Kind::ContentFilter, "SAFETY", 15),
        (Reply::raw(event(blocked)), Kind::ContentFilter, "PROHIBITED_CONTENT", 7),
        (Reply::text("So").at_output_limit(), Kind::OutputLimit, "output limit", 15),
        (Reply::error(400, bad_key), Kind::BadKey, bad_key, 0),
        (Reply::raw(format!("{begun}{:#}\n", error(402))), Kind::RateLimit, "Not now.", 0),
    ] {
        model.push([reply]);
        let outcome = run(&chat, "hello").await;
        let error = outcome.error.clone().unwrap_or_else(|| panic!("{words}: {outcome:?}"));
        let failure = error.model_failure().unwrap_or_else(|| panic!("{error}"));
        assert_eq!((failure.kind, outcome.usage.total_tokens()), (kind, tokens), "{error}");
        assert!(failure.message.contains(words), "{error}");
        assert_unmarked(&json!(outcome).to_string());
    }
    for passing in [Reply::error(503, "Overloaded"), Reply::raw(event(error(503))), Reply::new()] {
        model.push([passing]);
        assert_eq!(run(&chat, "again").await.text, "ok");
    }
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn requests_get_the_repairs_of_the_other_formats() {
    let (model, runtime) = pool::start().await;
    let settings = ModelSettings::default().max_output_tokens(77).temperature(0.2).top_p(0.9);
    let desk = define_on(ScriptedModel::GOOGLE_MODEL).memory(MemoryAccess::Off);
    let chat = chat(&runtime, desk.model_settings(settings)).await;
    let picture = || Image::from_bytes(include_bytes!("../../docs/console.png").to_vec()).unwrap();
    let pictures = || parts(last_request(&model).json(), "inlineData").count();

    assert_eq!(run(&chat, Input::text("good").with_image(picture())).await.text, "ok");
    let request = last_request(&model);
    let mut fields: Vec<_> = request.json().as_object().unwrap().keys().collect();
    fields.sort();
    assert_eq!(fields, ["contents", "generationConfig", "systemInstruction"]);
    let config = &request.json()["generationConfig"];
    let sent = json!([config["maxOutputTokens"], config["temperature"], config["topP"]]);
    assert_eq!((sent, pictures()), (json!([77, 0.2, 0.9]), 1));
    assert!(request.system().contains("You help customers.") && !request.mentions("agent-local"));
    assert!(!request.mentions("automated message"));

    model.push([Reply::error(400, "Unable to process input image. Please retry.")]);
    let error = run(&chat, Input::text("bad").with_image(picture())).await.error.unwrap();
    assert_eq!(error.model_failure().unwrap().kind, Kind::ImageRefused);
    assert_eq!((run(&chat, "next").await.text.as_str(), pictures()), ("ok", 1));

    let full =
        "The input token count (1100000) exceeds the maximum number of tokens allowed (1048576).";
    model.push([Reply::error(400, full), Reply::text("Summary.").usage(100, 0, 10)]);
    let outcome = run(&chat, "more").await;
    assert_eq!((outcome.text.as_str(), outcome.usage.total_tokens()), ("ok", 125));
    assert!(last_request(&model).mentions("Summary."));
    assert_unmarked(&last_request(&model).json().to_string());
    runtime.shutdown().await.unwrap();
}
