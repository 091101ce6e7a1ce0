//! The web example's routes, over HTTP and on real Letta.

#[path = "../common/mod.rs"]
mod common;
mod site;

use base64::{Engine, engine::general_purpose::STANDARD};
use common::{PATIENCE, last_request, within};
use letta_agent::testing::{Gate, Reply};
use reqwest::{Method, RequestBuilder, Response};
use serde_json::{Value, json};
use site::{PNG, Site};
use tokio::io::{AsyncBufReadExt, BufReader};

const CHAT: &str = "/api/conversations/main";

impl Site {
    fn request(&self, method: Method, path: &str) -> RequestBuilder {
        let client = reqwest::Client::builder().no_proxy().timeout(PATIENCE).build().unwrap();
        client
            .request(method, format!("{}{path}", self.url))
            .header("content-type", "application/json")
    }

    async fn call(&self, method: Method, path: &str, body: String) -> (u16, Value) {
        let response = self.request(method, path).body(body).send().await.unwrap();
        let status = response.status().as_u16();
        (status, serde_json::from_str(&response.text().await.unwrap()).unwrap_or_default())
    }

    async fn get(&self, path: &str) -> (u16, Value) {
        self.call(Method::GET, path, String::new()).await
    }

    async fn post(&self, route: &str, body: Value) -> (u16, Value) {
        self.call(Method::POST, &format!("{CHAT}/{route}"), body.to_string()).await
    }

    async fn create(&self, path: &str) {
        let title = json!({"title": "Orders"}).to_string();
        assert_eq!(self.call(Method::PUT, path, title).await.0, 200);
    }

    async fn say(&self, key: &str, text: &str) -> Events {
        assert_eq!(self.post("turns", json!({"key": key, "text": text})).await.0, 202);
        self.events(key).await
    }

    async fn events(&self, key: &str) -> Events {
        let request = self.request(Method::GET, &format!("{CHAT}/turns/{key}/events"));
        Events {
            response: request.send().await.unwrap().error_for_status().unwrap(),
            unread: Vec::new(),
        }
    }
}

struct Events {
    response: Response,
    unread: Vec<u8>,
}

impl Events {
    /// Skips to the next event that has this field, and returns the event.
    async fn with(&mut self, field: &str) -> Value {
        loop {
            let Some(end) = self.unread.iter().position(|byte| *byte == b'\n') else {
                let chunk = self.response.chunk().await.unwrap();
                self.unread.extend(chunk.unwrap_or_else(|| panic!("no event has {field:?}")));
                continue;
            };
            let line: Vec<_> = self.unread.drain(..=end).collect();
            let Some(data) = line.strip_prefix(b"data: ") else { continue };
            let event: Value = serde_json::from_slice(data).unwrap();
            if event.get(field).is_some() {
                return event;
            }
        }
    }

    async fn prompt(mut self) -> Value {
        self.with("request").await["request"].take()
    }

    async fn outcome(mut self) -> Value {
        self.with("status").await
    }
}

fn refusal((status, body): &(u16, Value)) -> (u16, &str) {
    (*status, body["kind"].as_str().unwrap_or_default())
}

#[tokio::test]
async fn a_turn_can_be_repeated_rejoined_stopped_and_found() {
    let site = Site::start().await;
    site.create(CHAT).await;
    let gate = Gate::new();
    site.model.push([Reply::text("Half,\r\n").and_wait(&gate).and_text("and whole.")]);
    let hello = json!({"key": "k1", "text": "Hello"});

    let (first, second) =
        tokio::join!(site.post("turns", hello.clone()), site.post("turns", hello.clone()));
    assert_eq!((first.0, &first), (202, &second));
    // The first reader goes away, as a page does that is reloaded.
    assert_eq!(site.events("k1").await.with("text").await["text"], "Half,\r\n");
    let queued = site.say("k2", "Never mind").await;
    let active = &site.get(CHAT).await.1["active"];
    assert_eq!((&active[0], &active[1]["key"]), (&first.1, &json!("k2")));
    assert_eq!(site.post("turns/k2/stop", json!({})).await.1["status"], "cancelled");
    assert_eq!(queued.outcome().await["sent"], false);
    let mut rejoined = site.events("k1").await;
    assert_eq!(rejoined.with("text").await["text"], "Half,\r\n");
    gate.open();
    let outcome = rejoined.outcome().await;
    assert_eq!(outcome["text"], "Half,\r\nand whole.");

    assert_eq!(site.post("turns", hello).await.0, 202);
    assert_eq!(site.events("k1").await.outcome().await, outcome);
    assert_eq!(site.model.requests().len(), 1);
    let other = site.post("turns", json!({"key": "k1", "text": "Other words"})).await;
    assert_eq!(refusal(&other), (409, "key_conflict"));

    site.model.push([site::endless()]);
    let mut long = site.say("k3", "Explain the returns policy").await;
    long.with("text").await;
    let stopped = site.post("turns/k3/stop", json!({})).await.1;
    assert_eq!((&stopped["status"], &long.outcome().await), (&json!("cancelled"), &stopped));
    let shown = site.get(CHAT).await.1;
    assert_eq!(shown["active"], json!([]));
    assert_eq!(shown["recorded"][2]["messages"][1], stopped["message"]);
    let found = &site.get("/api/search?q=WHOLE").await.1["matches"];
    assert_eq!(
        (&found[0]["title"], &found[0]["snippet"]),
        (&json!("Orders"), &json!("Half, and whole."))
    );
    site.runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn prompts_outlive_their_readers_and_images_reach_the_model() {
    let site = Site::start().await;
    site.create(CHAT).await;
    site.create("/api/conversations/other").await;

    let approval = site.say("k1", "Refund order b-42").await.prompt().await;
    assert_eq!(approval["arguments"], json!({"order": "B-42", "cents": 2450}));
    assert_eq!(site.events("k1").await.prompt().await, approval);
    assert_eq!(site.get("/api/conversations").await.1["prompts"], json!([approval]));
    let approve = json!({"id": approval["id"], "type": "approve"});
    let elsewhere =
        site.call(Method::POST, "/api/conversations/other/responses", approve.to_string()).await;
    assert_eq!(refusal(&elsewhere), (404, "not_found"));
    let unfit = site
        .post("responses", json!({"id": approval["id"], "type": "answer", "text": "yes"}))
        .await;
    assert_eq!(refusal(&unfit), (400, "invalid_response"));
    assert_eq!(site.post("responses", approve.clone()).await.0, 200);
    assert_eq!(site.post("responses", approve).await.0, 404);
    let outcome = site.events("k1").await.outcome().await;
    assert_eq!(outcome["tool_calls"][1]["output"], "Refunded 2450 cents on B-42.");

    let id = &site.say("k2", "Refund A-17").await.prompt().await["id"];
    site.post("responses", json!({"id": id, "type": "deny", "reason": "too late"})).await;
    assert_eq!(site.events("k2").await.outcome().await["tool_calls"][1]["status"], "denied");
    assert!(last_request(&site.model).tool_results()[0].contains("too late"));

    let id = &site.say("k3", "Change my delivery").await.prompt().await["id"];
    site.post("responses", json!({"id": id, "type": "answer", "options": ["Friday"]})).await;
    assert_eq!(site.events("k3").await.outcome().await["text"], "You chose: Friday.");

    let upload =
        |url: String| site.post("turns", json!({"key": "k4", "text": "", "images": [url]}));
    let mislabelled = upload(format!("data:image/jpeg;base64,{PNG}")).await;
    assert_eq!(refusal(&mislabelled), (400, "image_invalid"));
    assert_eq!(refusal(&upload(site.url.clone()).await), (400, "image_remote_url"));
    let huge = upload(format!("data:image/png;base64,{}", "A".repeat(7 << 20))).await;
    assert_eq!(refusal(&huge), (400, "image_too_large"));
    site.model.push([Reply::text("A red square.")]);
    let sent = upload(format!("data:image/png;base64,{PNG}")).await.1;
    site.events("k4").await.outcome().await;
    assert!(last_request(&site.model).json().to_string().contains(PNG));
    let sha256 = sent["messages"][0]["parts"][0]["image"]["sha256"].as_str().unwrap();
    let kept = site.request(Method::GET, &format!("/api/images/{sha256}")).send().await.unwrap();
    assert_eq!(kept.headers()["content-type"], "image/png");
    assert_eq!(STANDARD.encode(kept.bytes().await.unwrap()), PNG);
    assert_eq!(site.get(&format!("/api/images/..%2Fuploads%2F{sha256}")).await.0, 404);
    site.runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn other_sites_and_bad_requests_are_refused_and_change_nothing() {
    let site = Site::start().await;
    let create = |headers: &[(&str, &str)]| {
        let request = site.request(Method::PUT, CHAT).body(json!({"title": "Orders"}).to_string());
        headers.iter().fold(request, |request, (name, value)| request.header(*name, *value)).send()
    };
    for header in [
        ("host", "shop.example"),
        ("host", "localhost.shop.example:3000"),
        ("origin", "http://shop.example"),
        ("origin", "http://127.0.0.1:1"),
        ("origin", "null"),
        ("sec-fetch-site", "cross-site"),
        ("sec-fetch-site", "same-site"),
    ] {
        assert_eq!(create(&[header]).await.unwrap().status(), 403, "{header:?}");
    }
    assert_eq!(refusal(&site.get(CHAT).await), (404, "not_found"));
    assert_eq!(site.post("turns", json!({"key": "k", "text": "Hello"})).await.0, 404);
    assert_eq!(site.get("/api/conversations").await.1["conversations"], json!([]));

    assert_eq!(create(&[("origin", &site.url)]).await.unwrap().status(), 200);
    let by_name = [("host", "localhost:3000"), ("origin", "http://localhost:3000")];
    assert_eq!(create(&by_name).await.unwrap().status(), 200);
    let blank = site.post("turns", json!({"key": "k", "text": " "})).await;
    assert_eq!(refusal(&blank), (400, "invalid_input"));
    assert_eq!(site.post("turns", json!({"text": "no key"})).await.0, 422);
    assert_eq!(site.post("turns/k/stop", json!({})).await.0, 404);
    assert_eq!(refusal(&site.get("/api/search?q=").await), (400, "invalid_input"));
    assert!(site.model.requests().is_empty());

    let linked = site.request(Method::GET, "/").header("sec-fetch-site", "cross-site");
    let page = linked.send().await.unwrap();
    let policy = page.headers()["content-security-policy"].to_str().unwrap();
    assert!(policy.starts_with("default-src 'none'") && !policy.contains("unsafe"), "{policy}");
    assert!(page.text().await.unwrap().contains("<title>Support desk</title>"));
    site.runtime.shutdown().await.unwrap();
}

#[cfg(unix)]
#[tokio::test]
async fn the_program_serves_its_demo_and_stops_on_ctrl_c() {
    let home = tempfile::tempdir().unwrap();
    let mut command = common::example::command("web", home.path()).await;
    let mut server = command.args(["--port", "0"]).spawn().unwrap();
    let mut lines = BufReader::new(server.stdout.take().unwrap()).lines();
    let line = within(lines.next_line()).await.unwrap().expect("it should print its address");
    let chat = format!("{}{CHAT}", line.split(' ').nth(1).unwrap());
    let client = reqwest::Client::builder().no_proxy().timeout(PATIENCE).build().unwrap();
    for (request, body) in [
        (client.put(&chat), json!({"title": "Orders"})),
        (client.post(format!("{chat}/turns")), json!({"key": "k", "text": "Refund A-17"})),
    ] {
        let request = request.header("content-type", "application/json").body(body.to_string());
        request.send().await.unwrap().error_for_status().unwrap();
    }
    let response = client.get(format!("{chat}/turns/k/events")).send().await.unwrap();
    let mut events = Events { response, unread: Vec::new() };
    assert_eq!(events.with("request").await["request"]["tool"], "refund");

    // Neither the open prompt nor the open stream holds it up.
    let pid = server.id().unwrap().to_string();
    tokio::process::Command::new("sh").args(["-c", "kill -INT $0", &pid]).status().await.unwrap();
    let output = within(server.wait_with_output()).await.unwrap();
    assert!(output.status.success(), "{output:?}");
}
