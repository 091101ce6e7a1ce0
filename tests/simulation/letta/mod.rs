//! A stand-in for the pinned Letta: its frames and its habits, with no process and no network.
//!
//! It has the commands that the crate sends, and panics at any other. `contract.rs` holds it to
//! what the real server does. Unlike that server it loses all of its files or none, and never compacts.

mod data;
mod turn;

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, MutexGuard, Weak},
    time::Duration,
};

pub use data::{Body, ToolUse};
use futures::{SinkExt, StreamExt};
use serde_json::{Value, json};
use tokio::{
    io::DuplexStream,
    runtime::Handle,
    sync::mpsc::{UnboundedSender, unbounded_channel},
};
use tokio_tungstenite::{
    WebSocketStream,
    tungstenite::{
        Message,
        protocol::{Role, WebSocketConfig},
    },
};

/// What the model is shown.
pub struct Request<'a> {
    pub model: &'a str,
    pub system: &'a str,
    pub messages: Vec<&'a Body>,
}

/// One step of the model.
#[derive(Default)]
pub struct Step {
    pub chunks: Vec<String>,
    pub calls: Vec<(String, Value)>,
    /// How long each chunk takes, and the end after them.
    pub pace: Duration,
    /// The provider refuses the request.
    pub fails: bool,
    /// The provider is down.
    pub is_down: bool,
}

/// Whatever is around the server: the model, and someone who watches the wire.
pub trait Surroundings: Send + Sync {
    fn model(&self, request: &Request<'_>) -> Step;

    /// A frame has come from `client`, or is on its way there.
    fn on_frame(&self, _client: usize, _is_command: bool, _frame: &str) {}
}

#[derive(Clone)]
pub struct StandIn(Arc<Mutex<Server>>);

type SocketId = u64;

struct Socket {
    client: usize,
    frames: UnboundedSender<String>,
}

struct Server {
    this: Weak<Mutex<Server>>,
    machine: Handle,
    surroundings: Arc<dyn Surroundings>,
    is_up: bool,
    last_id: u64,
    /// What outlives a restart.
    data: data::Data,
    sockets: BTreeMap<SocketId, Socket>,
    loaded: BTreeMap<String, turn::Loaded>,
}

impl StandIn {
    pub fn start(machine: &Handle, surroundings: Arc<dyn Surroundings>) -> Self {
        Self(Arc::new_cyclic(|this| {
            Mutex::new(Server {
                this: this.clone(),
                machine: machine.clone(),
                surroundings,
                is_up: true,
                last_id: 0,
                data: data::Data::default(),
                sockets: BTreeMap::new(),
                loaded: BTreeMap::new(),
            })
        }))
    }

    fn lock(&self) -> MutexGuard<'_, Server> {
        self.0.lock().unwrap()
    }

    /// A WebSocket that is past its handshake, unless the server is down.
    pub fn dial(&self, client: usize) -> Option<DuplexStream> {
        let mut server = self.lock();
        server.is_up.then_some(())?;
        let ((near, far), (frames, mut outbox)) = (tokio::io::duplex(1 << 20), unbounded_channel());
        let (id, this) = (server.next_id(), self.clone());
        server.sockets.insert(id, Socket { client, frames });
        server.machine.spawn(async move {
            // The library clears the whole buffer for each read.
            let config = WebSocketConfig::default().read_buffer_size(4 << 10);
            let socket = WebSocketStream::from_raw_socket(far, Role::Server, Some(config)).await;
            let (mut sink, mut stream) = socket.split();
            this.lock().on_connect();
            let read = async {
                while let Some(Ok(message)) = stream.next().await {
                    if let Message::Text(text) = message {
                        this.lock().receive(id, &text);
                    }
                }
            };
            let write = async {
                while let Some(frame) = outbox.recv().await
                    && sink.send(Message::text(frame)).await.is_ok()
                {}
            };
            tokio::select! {
                biased;
                () = read => {}
                () = write => {}
            }
            this.lock().sockets.remove(&id);
            this.lock().on_disconnect(id);
        });
        Some(near)
    }

    /// Breaks the client's connections.
    pub fn cut(&self, client: usize) {
        self.lock().sockets.retain(|_, socket| socket.client != client);
    }

    pub fn kill(&self) {
        let mut server = self.lock();
        server.is_up = false;
        server.sockets.clear();
        server.loaded.clear();
    }

    pub fn restart(&self) {
        self.kill();
        self.lock().is_up = true;
    }

    /// Starts again on an empty disk.
    pub fn lose_disk(&self) {
        self.restart();
        self.lock().data.lose_all();
    }

    /// Whether any conversation or memory has `text` in it.
    pub fn remembers(&self, text: &str) -> bool {
        self.lock().data.mentions(text)
    }
}

impl Server {
    fn next_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    fn receive(&mut self, from: SocketId, frame: &str) {
        let Some(socket) = self.sockets.get(&from) else { return };
        self.surroundings.on_frame(socket.client, true, frame);
        let command = &serde_json::from_str(frame).unwrap();
        if !self.command_for_turns(from, command) {
            let answer = self.data.command(command);
            self.respond(from, command, answer);
        }
    }

    fn respond(&self, to: SocketId, command: &Value, answer: Result<Value, String>) {
        let is_ok = answer.is_ok();
        let mut frame = answer.unwrap_or_else(|error| json!({"error": error}));
        frame["success"] = is_ok.into();
        frame["type"] = format!("{}_response", text(&command["type"])).into();
        frame["request_id"] = command["request_id"].clone();
        self.send(to, &frame);
    }

    fn send(&self, to: SocketId, frame: &Value) {
        if let Some(socket) = self.sockets.get(&to) {
            let frame = frame.to_string();
            self.surroundings.on_frame(socket.client, false, &frame);
            let _ = socket.frames.send(frame);
        }
    }

    fn after(&self, delay: Duration, work: impl FnOnce(&mut Self) + Send + 'static) {
        let this = self.this.clone();
        self.machine.spawn(async move {
            tokio::time::sleep(delay).await;
            if let Some(server) = this.upgrade() {
                work(&mut server.lock().unwrap());
            }
        });
    }
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}
