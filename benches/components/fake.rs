//! A loopback server that knows just enough to serve histories, so that Letta's time stays out.

use std::collections::HashMap;

use anyhow::Result;
use futures::{SinkExt, StreamExt};
use letta_agent::{Agent, AgentDefinition, Runtime, Server};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
};
use tokio_tungstenite::{accept_async, tungstenite::Message};

const MODEL: &str = "fake/model";

/// An agent whose every conversation has this many records.
pub async fn agent(records: usize) -> Result<(Agent, TempDir)> {
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let server = Server::remote(format!("ws://{}", listener.local_addr()?)).without_gateway();
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            tokio::spawn(serve(stream, records));
        }
    });
    let dir = TempDir::new()?;
    let runtime = Runtime::builder("fake").state_dir(dir.path()).server(server).start().await?;
    let definition = AgentDefinition::builder("fake").model(MODEL).instructions("None.").build()?;
    Ok((runtime.open(definition).await?, dir))
}

async fn serve(mut stream: TcpStream, records: usize) -> Result<()> {
    stream.set_nodelay(true)?;
    let mut request = [0; 1024];
    let length = stream.peek(&mut request).await?;
    if request.starts_with(b"GET /app-server-info") {
        stream.read_exact(&mut request[..length]).await?;
        let version = letta_agent::LETTA_VERSION;
        let info =
            json!({"backend": "local", "letta_code_version": version, "protocol_version": 1});
        let response = format!("HTTP/1.1 200 OK\r\nconnection: close\r\n\r\n{info}");
        return Ok(stream.write_all(response.as_bytes()).await?);
    }
    let mut socket = accept_async(stream).await?;
    let mut pages = HashMap::new();
    while let Some(message) = socket.next().await {
        let Message::Text(text) = message? else { continue };
        let command: Value = serde_json::from_str(&text)?;
        let (id, query) = (&command["request_id"], &command["query"]);
        let body = match command["type"].as_str() {
            Some("conversation_messages_list") => {
                pages.entry(query.to_string()).or_insert_with(|| page(query, records)).clone()
            }
            _ => answer_to_any(id).to_string(),
        };
        let response = format!(r#"{{"type":"response","request_id":{id},{}"#, &body[1..]);
        socket.send(Message::text(response)).await?;
    }
    Ok(())
}

fn answer_to_any(id: &Value) -> Value {
    json!({
        "available_handles": [MODEL],
        "agent": {"id": "agent-1", "tags": ["git-memory-enabled"]},
        "reflection_settings": {"trigger": "off"},
        "conversation": {"id": id},
        "conversations": [],
    })
}

/// A record's id is its index.
fn page(query: &Value, records: usize) -> String {
    let end = query["before"].as_str().and_then(|id| id.parse().ok()).unwrap_or(records);
    let start = end.saturating_sub(query["limit"].as_u64().unwrap_or(0) as usize);
    let messages: Vec<_> = (start..end).rev().map(record).collect();
    json!({"messages": messages, "next_before": start.to_string(), "has_more": start > 0})
        .to_string()
}

/// A turn is a question, a call, its result and an answer.
fn record(index: usize) -> Value {
    let turn = index / 4;
    let call_id = format!("call-{turn}");
    let text = |text: String| json!([{"type": "text", "text": text}]);
    let mut record = match index % 4 {
        0 => json!({
            "message_type": "user_message",
            "otid": format!("la-{turn:032}-1"),
            "content": text(format!("Where is order {turn}? It was due at the café last week.")),
        }),
        1 => json!({
            "message_type": "approval_request_message",
            "tool_call": {"tool_call_id": call_id, "name": "lookup", "arguments": r#"{"order":"A-17"}"#},
        }),
        2 => json!({
            "message_type": "tool_return_message",
            "tool_call_id": call_id,
            "status": "success",
            "tool_return": "shipped",
        }),
        _ => json!({"message_type": "assistant_message", "content": text(crate::answer())}),
    };
    (record["id"], record["date"]) = (json!(index.to_string()), json!("2026-01-01T12:00:00.000Z"));
    record
}
