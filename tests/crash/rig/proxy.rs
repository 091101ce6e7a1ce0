//! A loopback proxy that sees the frames between a host and Letta, and can lose them.

use std::{
    collections::HashSet,
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
};

use futures::{Sink, SinkExt, Stream, StreamExt};
use serde_json::Value;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    task::JoinSet,
};
use tokio_tungstenite::{
    WebSocketStream,
    tungstenite::{self, Message, protocol::Role},
};

use super::traps::Traps;
use crate::common::eventually;

/// Its moments are `to-server FRAME` and `to-host FRAME`, where a trap loses that frame and the
/// rest of its conversation's in that direction, and `forwarded FRAME`, where it loses nothing.
pub struct Proxy {
    pub url: String,
    pub traps: Traps,
    links: Arc<Mutex<JoinSet<Option<()>>>>,
}

impl Proxy {
    /// `upstream` is a file that has, or will have, the server's `WebSocket: URL` line.
    pub async fn start(upstream: PathBuf) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("ws://{}/ws", listener.local_addr().unwrap());
        let proxy = Self { url, traps: Traps::default(), links: Arc::default() };
        let (traps, links) = (proxy.traps.clone(), Arc::clone(&proxy.links));
        tokio::spawn(async move {
            while let Ok((host, _)) = listener.accept().await {
                links.lock().unwrap().spawn(relay(host, upstream.clone(), traps.clone()));
            }
        });
        proxy
    }

    /// Drops every connection, with no closing frames.
    pub async fn cut(&self) {
        let mut links = std::mem::take(&mut *self.links.lock().unwrap());
        links.shutdown().await;
    }
}

async fn relay(mut host: TcpStream, upstream: PathBuf, traps: Traps) -> Option<()> {
    let request = read_head(&mut host).await?;
    let address = eventually(move || std::future::ready(address_in(&upstream))).await;
    let mut server = TcpStream::connect(address).await.ok()?;
    host.set_nodelay(true).and(server.set_nodelay(true)).ok()?;
    if !request.to_lowercase().contains("upgrade: websocket") {
        let request = request.replacen("\r\n", "\r\nConnection: close\r\n", 1);
        server.write_all(request.as_bytes()).await.ok()?;
        return tokio::io::copy(&mut server, &mut host).await.ok().map(drop);
    }
    server.write_all(request.as_bytes()).await.ok()?;
    host.write_all(read_head(&mut server).await?.as_bytes()).await.ok()?;
    let (to_host, from_host) =
        WebSocketStream::from_raw_socket(host, Role::Server, None).await.split();
    let (to_server, from_server) =
        WebSocketStream::from_raw_socket(server, Role::Client, None).await.split();
    tokio::select! {
        ended = forward("to-server", from_host, to_server, &traps) => ended,
        ended = forward("to-host", from_server, to_host, &traps) => ended,
    }
}

async fn forward(
    direction: &str,
    mut from: impl Stream<Item = tungstenite::Result<Message>> + Unpin,
    mut to: impl Sink<Message> + Unpin,
    traps: &Traps,
) -> Option<()> {
    let mut lost = HashSet::new();
    loop {
        let Message::Text(text) = from.next().await?.ok()? else { continue };
        let frame: Value = serde_json::from_str(&text).unwrap_or_default();
        let conversation = frame["runtime"]["conversation_id"].as_str().map(str::to_owned);
        if conversation.as_ref().is_some_and(|id| lost.contains(id)) {
            continue;
        }
        if traps.springs(&format!("{direction} {text}")) {
            lost.extend(conversation);
            continue;
        }
        to.send(Message::Text(text.clone())).await.ok()?;
        traps.springs(&format!("forwarded {text}"));
    }
}

fn address_in(upstream: &Path) -> Option<String> {
    let output = std::fs::read_to_string(upstream).ok()?;
    let (address, _) = output.split_once("WebSocket: ws://")?.1.split_once('/')?;
    Some(address.to_owned())
}

/// Byte by byte, so that nothing after the head is consumed.
async fn read_head(stream: &mut TcpStream) -> Option<String> {
    let mut head = Vec::new();
    while !head.ends_with(b"\r\n\r\n") {
        head.push(stream.read_u8().await.ok()?);
    }
    String::from_utf8(head).ok()
}
