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
    pub async fn join(server: &TestServer, scope: Value) -> Self {
        let mut client = Self { socket: dial(server).await, scope };
        client
            .send(json!({"type": "sync", "request_id": "join", "recover_approvals": false}))
            .await;
        client.next("sync_response").await;
        client
    }

    pub async fn send(&mut self, mut command: Value) {
        command["runtime"] = self.scope.clone();
        self.socket.send(Message::text(command.to_string())).await.unwrap();
    }

    pub async fn next(&mut self, kind: &str) -> Value {
        within(async {
            loop {
                let message = self.socket.next().await.unwrap().unwrap();
                match serde_json::from_slice::<Value>(&message.into_data()) {
                    Ok(frame) if frame["type"] == kind => return frame,
                    _ => {}
                }
            }
        })
        .await
    }

    pub async fn say(&mut self, text: &str) {
        // Letta 0.32.18 needs this before an input that closely follows a turn.
        self.send(json!({"type": "resume_queue"})).await;
        let messages = json!([{"role": "user", "content": text, "client_message_id": "theirs"}]);
        let input = json!({"kind": "create_message", "messages": messages, "client_toolset": {"base": "none"}, "client_tool_allowlist": ["pay"]});
        self.send(json!({"type": "input", "payload": input})).await;
    }

    pub async fn approve(&mut self, request: Value) {
        let decision = json!({"kind": "approval_response", "request_id": request["request_id"], "decision": {"behavior": "allow"}});
        self.send(json!({"type": "input", "payload": decision})).await;
    }
}
