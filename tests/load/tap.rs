//! A relay in front of Letta that keeps count of the conversations with tools registered.

use std::{
    collections::{HashSet, VecDeque},
    sync::{Arc, Mutex},
};

use futures::StreamExt;
use letta_agent::testing::TestServer;
use serde_json::Value;
use tokio::{
    io::{self, AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::{
        TcpListener, TcpStream,
        tcp::{OwnedReadHalf, OwnedWriteHalf},
    },
};
use tokio_tungstenite::{
    WebSocketStream,
    tungstenite::{Message, protocol::Role},
};

#[derive(Clone)]
pub struct Tap {
    pub url: String,
    registrations: Arc<Mutex<Registrations>>,
}

#[derive(Default)]
struct Registrations {
    conversations: HashSet<Value>,
    /// Updates count only once Letta has confirmed them.
    unconfirmed: VecDeque<Value>,
}

impl Tap {
    pub async fn start(server: &TestServer) -> Self {
        let letta = server.url().split('/').nth(2).unwrap().to_owned();
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("ws://{}", listener.local_addr().unwrap());
        let tap = Self { url, registrations: Arc::default() };
        let relay = tap.clone();
        tokio::spawn(async move {
            while let Ok((host, _)) = listener.accept().await {
                let (from_letta, to_letta) = TcpStream::connect(&letta).await.unwrap().into_split();
                let (from_host, to_host) = host.into_split();
                tokio::spawn(relay.clone().pass(from_host, to_letta, Role::Server));
                tokio::spawn(relay.clone().pass(from_letta, to_host, Role::Client));
            }
        });
        tap
    }

    pub fn registered(&self) -> usize {
        self.registrations.lock().unwrap().conversations.len()
    }

    /// Copies bytes unchanged, and reads a second copy as the side in `role` would.
    async fn pass(self, mut from: OwnedReadHalf, mut to: OwnedWriteHalf, role: Role) {
        to.as_ref().set_nodelay(true).unwrap();
        let (mut copy, copied) = io::duplex(1 << 16);
        tokio::spawn(async move {
            let (mut copied, mut line, mut upgrades) =
                (BufReader::new(copied), String::new(), false);
            while !(upgrades && line == "\r\n") {
                line.clear();
                if copied.read_line(&mut line).await.unwrap_or(0) == 0 {
                    return;
                }
                upgrades |= line.to_lowercase().starts_with("upgrade: websocket");
            }
            let mut frames =
                WebSocketStream::from_raw_socket(io::join(copied, io::sink()), role, None).await;
            while let Some(Ok(frame)) = frames.next().await {
                if let Message::Text(text) = frame
                    && text.contains("external_tools")
                {
                    self.registrations.lock().unwrap().note(serde_json::from_str(&text).unwrap());
                }
            }
        });
        let mut buffer = vec![0; 1 << 16];
        while let Ok(count @ 1..) = from.read(&mut buffer).await {
            let _ = copy.write_all(&buffer[..count]).await;
            if to.write_all(&buffer[..count]).await.is_err() {
                return;
            }
        }
    }
}

impl Registrations {
    fn note(&mut self, frame: Value) {
        match frame["type"].as_str().unwrap_or_default() {
            "runtime_start" => self.set(&frame, &frame["external_tools"]),
            "runtime_external_tools_update" => self.unconfirmed.push_back(frame),
            "runtime_external_tools_update_response" => {
                let confirmed = self.unconfirmed.pop_front().filter(|_| frame["success"] == true);
                for update in confirmed.iter().flat_map(|sent| sent["updates"].as_array().unwrap())
                {
                    for runtime in update["runtimes"].as_array().unwrap() {
                        self.set(runtime, &update["external_tools"]);
                    }
                }
            }
            _ => {}
        }
    }

    fn set(&mut self, runtime: &Value, tools: &Value) {
        let conversation = &runtime["conversation_id"];
        if tools.as_array().is_none_or(Vec::is_empty) {
            self.conversations.remove(conversation);
        } else {
            self.conversations.insert(conversation.clone());
        }
    }
}
