//! A bare WebSocket to Letta, with none of the crate in it.

use anyhow::{Context, Result};
use futures::{SinkExt, StreamExt};
use serde_json::Value;
use tokio::net::TcpStream;
use tokio_tungstenite::{
    WebSocketStream, client_async_with_config,
    tungstenite::{Message, Utf8Bytes, client::IntoClientRequest, protocol::WebSocketConfig},
};

pub struct Socket(WebSocketStream<TcpStream>);

impl Socket {
    pub async fn connect(url: &str, token: &str) -> Result<Self> {
        let mut request = url.into_client_request()?;
        request.headers_mut().insert("authorization", format!("Bearer {token}").parse()?);
        let address = request.uri().authority().context("the URL has no host")?.as_str();
        let stream = TcpStream::connect(address).await?;
        stream.set_nodelay(true)?;
        // The default buffer is far larger, and is zeroed before every read.
        let config = WebSocketConfig::default().read_buffer_size(16 << 10);
        Ok(Self(client_async_with_config(request, stream, Some(config)).await?.0))
    }

    pub async fn send(&mut self, command: &Value) -> Result<()> {
        Ok(self.0.send(Message::text(command.to_string())).await?)
    }

    /// The next frame of one of these types. The rest are skipped unparsed: Letta writes the type
    /// first.
    pub async fn next_of(&mut self, types: &[&str]) -> Result<Utf8Bytes> {
        loop {
            if let Message::Text(text) =
                self.0.next().await.context("Letta closed the socket")??
                && let Some(rest) = text.strip_prefix(r#"{"type":""#)
                && types.iter().any(|kind| rest.starts_with(kind))
            {
                return Ok(text);
            }
        }
    }

    /// The unparsed response to a command.
    pub async fn request(&mut self, mut command: Value) -> Result<Utf8Bytes> {
        command["request_id"] = "bare".into();
        self.send(&command).await?;
        let kind = command["type"].as_str().context("the command has no type")?;
        self.next_of(&[&format!("{kind}_response")]).await
    }
}
