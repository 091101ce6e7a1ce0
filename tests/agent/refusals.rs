//! Letta's refusals are told apart without their words, which a relay here replaces.

use axum::{
    Json, Router,
    extract::{WebSocketUpgrade, ws},
    routing::get,
};
use futures::{SinkExt, StreamExt};
use letta_agent::{
    ErrorKind, Server,
    testing::{TestRuntime, TestServer},
};
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio_tungstenite::tungstenite::Message;

use crate::common::{
    other_client::{OtherClient, dial},
    *,
};

/// Serves one connection to `server`, on which every refusal has these words.
async fn reworded(server: &TestServer, words: &'static str) -> Server {
    let info = OtherClient::connect(server).await.request(json!({"type": "app_server_info"})).await;
    let letta = std::sync::Arc::new(tokio::sync::Mutex::new(dial(server).await));
    let relay = async move |upgrade: WebSocketUpgrade| {
        upgrade.on_upgrade(async move |mut host| {
            let mut letta = letta.lock().await;
            loop {
                tokio::select! {
                    command = host.next() => match command {
                        Some(Ok(ws::Message::Text(text))) => {
                            letta.send(Message::text(text.as_str())).await.unwrap();
                        }
                        Some(Ok(_)) => {}
                        _ => return,
                    },
                    Some(Ok(frame)) = letta.next() => {
                        let Ok(mut frame) = serde_json::from_slice::<Value>(&frame.into_data()) else {
                            continue;
                        };
                        if frame["success"] == false {
                            frame["error"] = words.into();
                        }
                        let _ = host.send(ws::Message::text(frame.to_string())).await;
                    }
                }
            }
        })
    };
    let app = Router::new().route("/app-server-info", get(async move || Json(info)));
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("ws://{}", listener.local_addr().unwrap());
    tokio::spawn(axum::serve(listener, app.route("/ws", get(relay))).into_future());
    Server::remote(url).without_gateway()
}

#[tokio::test]
async fn what_is_missing_is_found_out_whatever_letta_says() {
    let (model, server) = (model().await, TestServer::start().await.unwrap());
    for words in ["Nein.", "404 ending in not found"] {
        let remote = reworded(&server, words).await;
        let runtime = TestRuntime::start_with(&model, |it| it.server(remote)).await.unwrap();
        let agent = runtime.open(define("desk").build().unwrap()).await.unwrap();
        let memory = agent.memory();
        assert_eq!(memory.read("tea.md").await.unwrap_err().kind(), ErrorKind::NotFound);
        memory.write("tea.md", "Likes oolong.").await.unwrap();
        let unknown = agent.adopt_conversation("other", "local-conv-999").await.unwrap_err();
        assert_eq!(unknown.kind(), ErrorKind::NotFound);

        let id = agent.letta_id();
        let kind = async |command| runtime.request(command).await.unwrap_err().kind();
        let outside = json!({"type": "read_memory_file", "agent_id": id, "path": "../a.md"});
        assert_eq!(kind(outside).await, ErrorKind::Server, "its agent is there");
        runtime.request(json!({"type": "agent_delete", "agent_id": id})).await.unwrap();
        let retrieve = json!({"type": "agent_retrieve", "agent_id": id});
        assert_eq!(kind(retrieve).await, ErrorKind::NotFound);
        runtime.delete_agent("desk", None).await.unwrap();
        runtime.shutdown().await.unwrap();
    }
}
