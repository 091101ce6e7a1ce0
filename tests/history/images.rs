use axum::{
    Json, Router,
    extract::State,
    routing::{get, post},
};
use base64::{Engine, engine::general_purpose::STANDARD};
use letta_agent::{
    ErrorKind, Image, ImageRef, Input, Message, Part, Provider, Status,
    testing::{Gate, ModelRequest, Reply, ScriptedModel, TestRuntime},
};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::{
    common::{files::*, *},
    from_history, from_transcript, kind,
};

// Squares of 8 by 8 pixels.
const PNG: &str = "iVBORw0KGgoAAAANSUhEUgAAAAgAAAAICAIAAABLbSncAAAACXBIWXMAAAPoAAAD6AG1e1JrAAAAEklEQVR4nGP4z8CAFWEXHbQSACj/P8Fu7N9hAAAAAElFTkSuQmCC";
const JPEG: &str = "/9j/2wBDAAYEBQYFBAYGBQYHBwYIChAKCgkJChQODwwQFxQYGBcUFhYaHSUfGhsjHBYWICwgIyYnKSopGR8tMC0oMCUoKSj/2wBDAQcHBwoIChMKChMoGhYaKCgoKCgoKCgoKCgoKCgoKCgoKCgoKCgoKCgoKCgoKCgoKCgoKCgoKCgoKCgoKCgoKCj/wAARCAAIAAgDASIAAhEBAxEB/8QAFQABAQAAAAAAAAAAAAAAAAAAAAj/xAAUEAEAAAAAAAAAAAAAAAAAAAAA/8QAFQEBAQAAAAAAAAAAAAAAAAAABQj/xAAUEQEAAAAAAAAAAAAAAAAAAAAA/9oADAMBAAIRAxEAPwCewFIh3//Z";
const GIF: &str = "R0lGODlhCAAIAIAAAExpcQCAACH5BAUAAAAALAAAAAAIAAgAAAIHjI+py+1dAAA7";
const WEBP: &str =
    "UklGRjoAAABXRUJQVlA4IC4AAACQAQCdASoIAAgAAUAmJaACdLoAA5gA/vqiz/+mzf/TZv/ps3/ps37UogpK2AAA";

fn image(base64: &str) -> Image {
    Image::from_base64(base64).unwrap()
}

fn sha256(base64: &str) -> String {
    let digest = Sha256::digest(STANDARD.decode(base64).unwrap());
    digest.iter().map(|byte| format!("{byte:02x}")).collect()
}

fn references(message: &Message) -> Vec<&ImageRef> {
    let images = message.parts.iter().filter_map(|part| match part {
        Part::Image { image, .. } => Some(image),
        _ => None,
    });
    images.collect()
}

/// The texts and image URLs of the last message, without reminders.
fn received(request: &ModelRequest) -> Vec<String> {
    let content = &request.json()["messages"].as_array().unwrap().last().unwrap()["content"];
    let parts = content.as_array().unwrap().iter();
    let parts =
        parts.map(|part| part["text"].as_str().or(part["image_url"]["url"].as_str()).unwrap());
    parts.filter(|part| !part.starts_with("<system-reminder>")).map(str::to_owned).collect()
}

#[tokio::test]
async fn images_arrive_in_order_and_only_the_models_context_keeps_more_than_their_hashes() {
    let model = model().await;
    let runtime =
        TestRuntime::start_with(&model, |builder| builder.provider(model.vision_provider()))
            .await
            .unwrap();
    let chat = chat(&runtime, define("desk").model(ScriptedModel::VISION_MODEL)).await;
    let input = |second| {
        Input::text("this")
            .with_image(image(PNG))
            .with_text("or that")
            .with_image(image(second))
            .key("k")
    };
    let holds_only_hashes = |store: &str| {
        let dir = runtime.state_dir().join(store);
        [PNG, JPEG].iter().all(|sent| mentions(&dir, &sha256(sent)) && !mentions(&dir, &sent[..24]))
    };
    let gate = Gate::new();
    model.push([Reply::text("this").and_wait(&gate)]);

    let turn = chat.send(input(JPEG)).await.unwrap();
    within(gate.reached()).await;
    assert!(holds_only_hashes("records"), "the journal");
    gate.open();
    within(turn.text()).await.unwrap();
    assert!(holds_only_hashes("transcripts"));
    let holders = files_that_mention(&runtime.state_dir().join("records"), &PNG[..24]);
    assert!(
        matches!(&holders[..], [context] if context.to_str().unwrap().contains("contexts")),
        "{holders:?}"
    );
    let urls = [format!("data:image/png;base64,{PNG}"), format!("data:image/jpeg;base64,{JPEG}")];
    assert_eq!(received(&last_request(&model)), ["this", &urls[0], "or that", &urls[1]]);
    assert_eq!(run(&chat, input(JPEG)).await.text, "this");
    assert_eq!(kind(chat.send(input(GIF)).await), ErrorKind::KeyConflict);

    run(&chat, Input::image(image(GIF)).with_image(image(WEBP))).await;
    let converted = received(&last_request(&model));
    assert_eq!(converted.iter().map(|url| &url[..15]).collect::<Vec<_>>(), ["data:image/png;"; 2]);
    let (history, transcript) = (from_history(&chat).await, from_transcript(&chat).await);
    let restored: Vec<_> = references(&history[0])
        .iter()
        .map(|image| (image.sha256.clone(), image.data.as_deref()))
        .collect();
    assert_eq!(restored, [(sha256(PNG), Some(PNG)), (sha256(JPEG), Some(JPEG))]);
    assert_eq!(references(&history[2]).len(), 2);
    let sent: Vec<_> = transcript.iter().flat_map(references).map(|image| &*image.sha256).collect();
    assert_eq!(sent, [PNG, JPEG, GIF, WEBP].map(sha256));

    let five =
        (0..5).fold(Input::text("many").key("free"), |input, _| input.with_image(image(PNG)));
    assert_eq!(kind(chat.send(five).await), ErrorKind::ImagesTooMany);
    assert_eq!(run(&chat, Input::text("fewer").key("free")).await.text, "ok");
    // It begins like a PNG, so only Letta's decoder finds it out.
    let damaged = Image::from_bytes(*b"\x89PNG\r\n\x1a\n and no more").unwrap();
    let failed = run(&chat, damaged).await;
    assert_eq!((failed.status, failed.retryable), (Status::Failed, false));
    assert!(failed.error.unwrap().to_string().to_lowercase().contains("image"));
    assert_eq!(run(&chat, "after").await.text, "ok");
    assert_eq!(last_request(&model).user_texts(), ["this\nor that", "fewer", "after"]);
    runtime.shutdown().await.unwrap();
}

/// The scripted model behind llama.cpp's and Ollama's discovery routes.
async fn local_servers(model: &ScriptedModel) -> String {
    let answer = |body: Value| move || std::future::ready(Json(body.clone()));
    let llama_cpp = json!({"data": [
        {"id": "sighted", "architecture": {"input_modalities": ["text", "image"]}},
        {"id": "blind", "architecture": {"input_modalities": ["text"]}},
    ]});
    let ollama = json!({"models": [{"name": "sighted:latest", "context_length": 128_000}]});
    let relay = async |State(url): State<String>, body: String| {
        let client = reqwest::Client::builder().no_proxy().build().unwrap();
        let request = client.post(url).header("content-type", "application/json").body(body);
        let events = request.send().await.unwrap().text().await.unwrap();
        ([("content-type", "text/event-stream")], events)
    };
    let app = Router::new()
        .route("/models", get(answer(llama_cpp)))
        .route("/api/tags", get(answer(ollama.clone())))
        .route("/api/ps", get(answer(ollama)))
        .route("/api/show", post(answer(json!({"capabilities": ["tools", "vision"]}))))
        .route("/api/generate", post(answer(json!({}))))
        .route("/v1/chat/completions", post(relay))
        .with_state(format!("{}/chat/completions", model.base_url()));
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}/v1", listener.local_addr().unwrap());
    tokio::spawn(axum::serve(listener, app).into_future());
    url
}

#[tokio::test]
async fn an_image_reaches_the_model_unless_its_server_reports_no_vision() {
    let model = model().await;
    let url = local_servers(&model).await;
    let runtime = TestRuntime::start_with(&model, |builder| {
        builder.provider(Provider::llama_cpp(&url)).provider(Provider::ollama(&url))
    })
    .await
    .unwrap();

    for (name, arrives) in [
        ("llama.cpp/sighted", true),
        ("llama.cpp/blind", false),
        ("ollama/sighted:latest", true),
        (ScriptedModel::MODEL, true),
    ] {
        let agent = runtime.open(define("desk").model(name).build().unwrap()).await.unwrap();
        let chat = agent.conversation(name).await.unwrap();
        let outcome = run(&chat, Input::text("look").with_image(image(PNG))).await;
        let failure = outcome.error.as_ref().and_then(|error| error.model_failure());
        let refused = (!arrives).then_some(letta_agent::ModelFailureKind::ImageRefused);
        assert_eq!(failure.map(|failure| failure.kind), refused, "{name}");
        assert_eq!(run(&chat, "next").await.text, "ok", "{name}");
        let request = last_request(&model);
        assert_eq!(request.json().to_string().contains(PNG), arrives, "{name}");
        assert!(!request.mentions("image omitted"), "{name}");
        assert_eq!(references(&from_history(&chat).await[0]).len(), 1, "{name}");
    }
    runtime.shutdown().await.unwrap();
}
