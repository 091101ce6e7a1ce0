//! The web example's routes and socket, on real Letta.

#[path = "../common/mod.rs"]
mod common;
mod site;

use base64::{Engine, engine::general_purpose::STANDARD};
use common::{PATIENCE, last_request, within};
use futures::StreamExt;
use letta_agent::testing::{Gate, Reply};
use reqwest::{Method, RequestBuilder};
use serde_json::{Value, json};
use site::{PNG, Program, Site};
use tokio::net::TcpStream;
use tokio_tungstenite::WebSocketStream;

/// What a page does in the conversation `main`.
struct Page {
    url: String,
    socket: WebSocketStream<TcpStream>,
}

impl Page {
    async fn open(url: &str) -> Self {
        let host = url.strip_prefix("http://").unwrap();
        let stream = TcpStream::connect(host).await.unwrap();
        let live = format!("ws://{host}/api/live?chat=main");
        let (socket, _) = tokio_tungstenite::client_async(live, stream).await.unwrap();
        Self { url: url.to_owned(), socket }
    }

    fn request(&self, method: Method, path: &str) -> RequestBuilder {
        let client = reqwest::Client::builder().no_proxy().timeout(PATIENCE).build().unwrap();
        let request = client.request(method, format!("{}{path}", self.url));
        request.header("content-type", "application/json")
    }

    async fn get(&self, path: &str) -> reqwest::Response {
        self.request(Method::GET, path).send().await.unwrap()
    }

    async fn post(&self, path: &str, body: Value) -> u16 {
        let request = self.request(Method::POST, &format!("/api/{path}")).body(body.to_string());
        request.send().await.unwrap().status().as_u16()
    }

    async fn say(&self, id: &str, text: &str) -> u16 {
        self.post("chat", message(id, text)).await
    }

    /// Skips to the next news that has something at this JSON pointer, and returns that.
    async fn next(&mut self, pointer: &str) -> Value {
        loop {
            let frame = within(self.socket.next()).await.unwrap().unwrap();
            let text = frame.to_text().unwrap();
            assert!(!text.contains("SECRET"), "{text}");
            if let Some(found) = serde_json::from_str::<Value>(text).unwrap().pointer(pointer) {
                return found.clone();
            }
        }
    }
}

fn message(id: &str, text: &str) -> Value {
    let parts = [json!({"type": "text", "text": text})];
    json!({"id": "main", "messages": [{"id": id, "role": "user", "parts": parts}]})
}

#[tokio::test]
async fn a_turn_can_be_repeated_rejoined_stopped_and_found() {
    let site = Site::start().await;
    let mut page = Page::open(&site.url).await;
    assert_eq!(page.next("/conversations").await, json!([]));
    let gate = Gate::new();
    site.model.push([Reply::text("Half,\r\n").and_wait(&gate).and_text("and whole.")]);
    assert_eq!(tokio::join!(page.say("k1", "Hello"), page.say("k1", "Hello")), (200, 200));
    gate.reached().await;
    page.say("k2", "Never mind").await;

    let mut page = Page::open(&site.url).await;
    let active = page.next("/active").await;
    assert_eq!([&active[0]["key"], &active[1]["key"]], ["k1", "k2"]);
    assert_eq!(page.post("stop?chat=main", json!("k2")).await, 200);
    assert_eq!(page.next("/outcome/sent").await, false);
    gate.open();
    assert_eq!(page.next("/outcome/text").await, "Half,\r\nand whole.");
    assert_eq!((page.say("k1", "Hello").await, page.say("k1", "Other words").await), (200, 409));
    assert_eq!(site.model.requests().len(), 1);

    site.model.push([site::endless(), Reply::error(400, "SECRET trouble")]);
    page.say("k3", "Explain the returns policy").await;
    page.next("/event/text").await;
    page.post("stop?chat=main", json!("k3")).await;
    let stopped = page.next("/outcome").await;
    assert_eq!(stopped["status"], "cancelled");
    page.say("k4", "Fail").await;
    assert_eq!(page.next("/outcome/error/message").await, "Something went wrong on our side.");
    let recorded = Page::open(&site.url).await.next("/recorded").await;
    assert_eq!(recorded[2]["messages"][1], stopped["message"]);

    let rename = page.request(Method::PUT, "/api/title?chat=main").body("\"Orders\"");
    assert_eq!(rename.send().await.unwrap().status(), 200);
    while page.next("/conversations/0/title").await != "Orders" {}
    let found = page.get("/api/search?q=WHOLE").await.text().await.unwrap();
    let found = &serde_json::from_str::<Value>(&found).unwrap()["matches"][0];
    assert_eq!([&found["title"], &found["snippet"]], ["Orders", "Half, and whole."]);
    site.runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn prompts_outlive_their_pages_and_an_order_is_refunded_once() {
    let site = Site::start().await;
    let mut page = Page::open(&site.url).await;
    site.model.push([Reply::text("Hello.")]);
    page.say("k0", "Hello").await;
    page.next("/active").await;
    page.say("k1", "Refund order b-42").await;
    page.next("/event/request").await;
    let mut page = Page::open(&site.url).await;
    let approval = page.next("/active/0/prompt").await;
    let id = &approval["id"];
    assert_eq!(approval["arguments"], json!({"order": "B-42", "cents": 2450}));
    let approve = json!({"id": id, "type": "approve"});
    assert_eq!(page.post("responses?chat=other", approve.clone()).await, 404);
    let unfit = json!({"id": id, "type": "answer", "text": "yes"});
    assert_eq!(page.post("responses?chat=main", unfit).await, 400);
    assert_eq!(page.post("responses?chat=main", approve.clone()).await, 200);
    assert_eq!(page.post("responses?chat=main", approve).await, 404);
    assert_eq!(
        page.next("/outcome/message/parts/3/call/output").await,
        "Refunded 2450 cents on B-42."
    );

    page.say("k2", "Refund B-42 again").await;
    assert!(page.next("/outcome/text").await.as_str().unwrap().contains("refunded already"));

    page.say("k3", "Refund A-17").await;
    let id = page.next("/event/request/id").await;
    page.post("responses?chat=main", json!({"id": id, "type": "deny", "reason": "too late"})).await;
    assert_eq!(page.next("/outcome/message/parts/3/call/status").await, "denied");
    assert!(last_request(&site.model).tool_results()[0].contains("too late"));

    page.say("k4", "Change my delivery").await;
    let answer = json!({"id": page.next("/event/request/id").await, "type": "answer", "options": ["Friday"]});
    page.post("responses?chat=main", answer).await;
    assert_eq!(page.next("/outcome/text").await, "You chose: Friday.");
    site.runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn other_sites_and_bad_requests_are_refused_and_change_nothing() {
    let site = Site::start().await;
    let page = Page::open(&site.url).await;
    let png = STANDARD.decode(PNG).unwrap();
    let upload = |bytes: &[u8], headers: &[(&str, &str)]| {
        let request = page.request(Method::POST, "/api/images").body(bytes.to_vec());
        headers.iter().fold(request, |request, (name, value)| request.header(*name, *value)).send()
    };
    for (name, value) in [
        ("host", "shop.example"),
        ("host", "localhost.shop.example:3000"),
        ("origin", "http://shop.example"),
        ("origin", "http://127.0.0.1:1"),
        ("origin", "null"),
        ("sec-fetch-site", "cross-site"),
        ("sec-fetch-site", "same-site"),
    ] {
        let chat = page.request(Method::POST, "/api/chat").body(message("k", "Hi").to_string());
        for request in [chat, page.request(Method::GET, "/api/live?chat=main")] {
            assert_eq!(request.header(name, value).send().await.unwrap().status(), 403, "{value}");
        }
    }
    assert_eq!(page.say("k", " ").await, 400);
    assert_eq!(page.post("stop?chat=main", json!("k")).await, 404);
    assert_eq!(page.get("/api/search?q=").await.status(), 400);
    assert_eq!(upload(b"not a picture", &[]).await.unwrap().status(), 400);
    assert_eq!(Page::open(&site.url).await.next("/conversations").await, json!([]));
    assert!(site.model.requests().is_empty());

    assert_eq!(upload(&png, &[("origin", &site.url)]).await.unwrap().status(), 200);
    let by_name = [("host", "localhost:3000"), ("origin", "http://localhost:3000")];
    let sha256 = upload(&png, &by_name).await.unwrap().text().await.unwrap();
    let kept = page.get(&format!("/api/images/{sha256}")).await;
    assert_eq!(kept.headers()["content-type"], "image/png");
    assert_eq!(kept.bytes().await.unwrap(), png);
    assert_eq!(page.get(&format!("/api/images/..%2Fuploads%2F{sha256}")).await.status(), 404);

    let linked = page.request(Method::GET, "/").header("sec-fetch-site", "cross-site");
    let linked = linked.send().await.unwrap();
    let policy = linked.headers()["content-security-policy"].to_str().unwrap();
    assert!(policy.starts_with("default-src 'none'") && !policy.contains("unsafe"), "{policy}");
    assert!(linked.text().await.unwrap().contains("<title>Support desk</title>"));
    site.runtime.shutdown().await.unwrap();
}

#[cfg(unix)]
#[tokio::test]
async fn the_program_serves_its_demo_and_stops_on_ctrl_c() {
    let home = tempfile::tempdir().unwrap();
    let server = Program::start(home.path(), "0").await;
    let mut page = Page::open(&server.url).await;
    page.say("k", "Refund A-17").await;
    while page.next("/conversations/0/waiting").await != true {}
    // Neither the open prompt nor the open socket holds it up.
    server.stop().await;
}
