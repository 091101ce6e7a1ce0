//! A bare client of a server that a runtime uses too.

use futures::{SinkExt, StreamExt};
use letta_agent::testing::TestServer;
use serde_json::{Value, json};
use tokio::net::TcpStream;
use tokio_tungstenite::{
    WebSocketStream, client_async,
    tungstenite::{Message, client::IntoClientRequest},
};

use super::within;

pub async fn dial(server: &TestServer) -> WebSocketStream<TcpStream> {
    let mut request = server.url().into_client_request().unwrap();
    let bearer = format!("Bearer {}", server.token());
    request.headers_mut().insert("authorization", bearer.parse().unwrap());
    let stream = TcpStream::connect(request.uri().authority().unwrap().as_str()).await.unwrap();
    client_async(request, stream).await.unwrap().0
}

pub struct OtherClient {
    socket: WebSocketStream<TcpStream>,
    scope: Value,
}

impl OtherClient {
    /// A client of no conversation in particular.
    pub async fn connect(server: &TestServer) -> Self {
        Self { socket: dial(server).await, scope: Value::Null }
    }

    pub async fn join(server: &TestServer, scope: Value) -> Self {
        let mut client = Self { scope, ..Self::connect(server).await };
        client
            .send(json!({"type": "sync", "request_id": "join", "recover_approvals": false}))
            .await;
        client.next("sync_response").await;
        client
    }

    pub async fn send(&mut self, mut command: Value) {
        command["runtime"] = self.scope.clone();
        self.tell(command).await;
    }

    /// Sends the command as it is.
    pub async fn tell(&mut self, command: Value) {
        self.socket.send(Message::text(command.to_string())).await.unwrap();
    }

    /// The answer to a command. What comes before it is dropped.
    pub async fn request(&mut self, mut command: Value) -> Value {
        let id = uuid::Uuid::new_v4().to_string();
        command["request_id"] = id.clone().into();
        self.tell(command).await;
        self.next_with("request_id", &id).await
    }

    /// Returns when Letta has closed its side too.
    pub async fn close(&mut self) {
        self.socket.close(None).await.unwrap();
        within(async { while self.socket.next().await.is_some_and(|read| read.is_ok()) {} }).await;
    }

    pub async fn next(&mut self, kind: &str) -> Value {
        self.next_with("type", kind).await
    }

    async fn next_with(&mut self, field: &str, value: &str) -> Value {
        within(async {
            loop {
                let message = self.socket.next().await.unwrap().unwrap();
                match serde_json::from_slice::<Value>(&message.into_data()) {
                    Ok(frame) if frame[field] == value => return frame,
                    _ => {}
                }
            }
        })
        .await
    }

    pub async fn say(&mut self, text: &str) {
        let messages = json!([{"role": "user", "content": text, "client_message_id": "theirs"}]);
        let input = json!({"kind": "create_message", "messages": messages, "client_toolset": {"base": "none"}, "client_tool_allowlist": ["pay"]});
        self.send(json!({"type": "input", "payload": input})).await;
    }

    pub async fn approve(&mut self, request: Value) {
        let decision = json!({"kind": "approval_response", "request_id": request["request_id"], "decision": {"behavior": "allow"}});
        self.send(json!({"type": "input", "payload": decision})).await;
    }
}
