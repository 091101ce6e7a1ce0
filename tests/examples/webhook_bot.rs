//! `examples/webhook_bot`, with a receiver of its replies that is down at first.

use axum::{Json, Router, http::StatusCode, routing::post};
use letta_agent::testing::{Reply, ScriptedModel};
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, BufReader};

use crate::common::{example::command, within};

#[tokio::test]
async fn the_webhook_bot_answers_202_and_delivers_replies_exports_and_digests() {
    let (sender, mut replies) = tokio::sync::mpsc::unbounded_channel();
    let is_up = std::sync::Arc::new(std::sync::atomic::AtomicBool::new(false));
    let receive = move |Json(reply): Json<Value>| async move {
        if !is_up.swap(true, std::sync::atomic::Ordering::SeqCst) {
            return StatusCode::BAD_GATEWAY;
        }
        sender.send(reply).map_or(StatusCode::GONE, |()| StatusCode::OK)
    };
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let reply_url = format!("http://{}/", listener.local_addr().unwrap());
    tokio::spawn(axum::serve(listener, Router::new().route("/", post(receive))).into_future());

    let home = tempfile::tempdir().unwrap();
    let mut bot = command("webhook_bot", home.path()).await;
    bot.args(["--listen", "127.0.0.1:0", "--reply-url", &reply_url, "--digest", "*/10 * * * * *"]);
    let mut bot = bot.spawn().unwrap();
    let mut lines = BufReader::new(bot.stdout.take().unwrap()).lines();
    let line = within(lines.next_line()).await.unwrap().unwrap();
    let url = format!("{}/messages", line.strip_prefix("Listening on ").unwrap());
    let send = async |id: &str, text: &str| {
        let body = json!({"id": id, "customer": "ann", "text": text}).to_string();
        let request = reqwest::Client::new().post(&url).header("content-type", "application/json");
        request.body(body).send().await.unwrap().status().as_u16()
    };
    let export = "Export my orders";
    let codes = [
        send("1", export).await,
        send("1", export).await,
        send("1", "No").await,
        send("2", " ").await,
    ];
    assert_eq!(codes, [202, 202, 409, 400]);

    let (mut answers, mut digests) = (Vec::new(), 0);
    while answers.len() < 2 || digests == 0 {
        let reply = within(replies.recv()).await.unwrap();
        assert_eq!(reply["customer"], "ann");
        match reply["text"].as_str().unwrap() {
            text if text.starts_with("Your digest") => digests += 1,
            text => answers.push(text.to_owned()),
        }
    }
    assert_eq!(answers, ["I have started your export.", "Your export is ready: /files/orders.csv"]);
}

#[tokio::test]
async fn the_webhook_bot_falls_back_and_tells_a_customer_what_failed() {
    let model = ScriptedModel::start(|request| match request.user_text().as_str() {
        _ if request.json()["model"] == "scripted" => Reply::error(503, "down"),
        "rude" => Reply::refusal("No."),
        _ if request.reminders().contains("2 orders") => {
            Reply::text("Two orders.").usage(5_000, 0, 0)
        }
        _ => Reply::text("I don't know."),
    });
    let (model, home) = (model.await.unwrap(), tempfile::tempdir().unwrap());
    let mut bot = command("webhook_bot", home.path()).await;
    bot.args(["--listen", "127.0.0.1:0", "--model", "scripted", "--base-url", &model.base_url()]);
    bot.args(["--fallback-model", ScriptedModel::OTHER_MODEL, "--monthly-tokens", "5000"]);
    let mut bot = bot.spawn().unwrap();
    let mut lines = BufReader::new(bot.stdout.take().unwrap()).lines();
    let line = within(lines.next_line()).await.unwrap().unwrap();
    let url = format!("{}/messages", line.strip_prefix("Listening on ").unwrap());
    for (said, told) in [("rude", "Sorry"), ("orders?", "Two orders."), ("more", "month's limit")] {
        let body = json!({"id": said, "customer": "ann", "text": said}).to_string();
        let request = reqwest::Client::new().post(&url).header("content-type", "application/json");
        request.body(body).send().await.unwrap().error_for_status().unwrap();
        let reply = within(lines.next_line()).await.unwrap().unwrap();
        assert!(reply.contains(told), "{reply}");
    }
}
