//! The task that owns the socket. It never runs host code and never waits for a reader.

use std::sync::{
    Arc,
    atomic::{AtomicU32, Ordering},
};

use futures::{FutureExt, SinkExt, StreamExt};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    sync::mpsc,
    time::sleep,
};
use tokio_tungstenite::{WebSocketStream, tungstenite::Message};

use super::{
    Timeouts,
    flood::{self, Flood},
    switchboard::Switchboard,
};
use crate::types::error::{Error, ErrorKind};

/// Silence is counted in ticks and not by the clock, so that a host that was paused doesn't blame
/// the server.
const TICKS_OF_SILENCE: u32 = 6;

pub(super) async fn run(
    socket: WebSocketStream<impl AsyncRead + AsyncWrite + Unpin>,
    mut outbox: mpsc::UnboundedReceiver<Message>,
    board: Arc<Switchboard>,
    timeouts: Timeouts,
) {
    let (mut sink, mut stream) = socket.split();
    let silent_ticks = AtomicU32::new(0);
    // Reading and writing go on side by side: Letta drops a client that stops reading.
    let read = async {
        let (mut flood, mut is_flooded) = (Flood::new(), false);
        loop {
            let next = if !std::mem::take(&mut is_flooded) {
                stream.next().await
            } else if let Some(waiting) = stream.next().now_or_never() {
                waiting
            } else {
                sleep(flood::PAUSE).await;
                continue;
            };
            match next {
                Some(Ok(Message::Text(text))) => {
                    is_flooded = flood.includes(&text);
                    board.dispatch(text);
                }
                Some(Ok(Message::Close(_))) | None => return "the server closed it".to_owned(),
                Some(Ok(_)) => {}
                Some(Err(error)) => return error.to_string(),
            }
            silent_ticks.store(0, Ordering::Relaxed);
        }
    };
    let write = async {
        while let Some(message) = outbox.recv().await {
            if let Err(error) = sink.send(message).await {
                return error.to_string();
            }
        }
        "the host closed it".to_owned()
    };
    let watch = async {
        loop {
            sleep(timeouts.silence / TICKS_OF_SILENCE).await;
            if silent_ticks.fetch_add(1, Ordering::Relaxed) >= TICKS_OF_SILENCE {
                return format!("the server was silent for {:?}", timeouts.silence);
            }
            board.tick(timeouts.idle);
        }
    };
    let cause = tokio::select! {
        biased;
        cause = write => cause,
        cause = read => cause,
        cause = watch => cause,
        () = board.closed.cancelled() => return,
    };
    let message = format!("the link to Letta broke ({cause}); it is being restored, so try again");
    board.close(Error::new(ErrorKind::Disconnected, message));
}
