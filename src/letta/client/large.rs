//! Asks for an answer that may be too large for Letta to send.
//!
//! Since 0.34.98 Letta drops a frame of over 4 MiB and says nothing. It also closes the connection if
//! that much is waiting to be sent.

use std::time::Duration;

use serde_json::{Value, json};
use tokio::time::sleep;

use super::refusal::Subject;
use crate::{letta::connection::Connection, types::error::Result};

/// Most answers have come by then, and so cost no further request.
const PATIENCE: Duration = Duration::from_millis(50);
/// How many times shorter the next page is than one that was dropped.
pub(super) const SHRINK: usize = 4;

impl Connection {
    /// The unparsed response to a command for a list. `None` if Letta has dropped it for its size.
    /// Those that may be large are asked for one at a time.
    pub(super) async fn request_list(
        &self,
        command: Value,
        may_be_large: bool,
    ) -> Result<Option<String>> {
        let subject = Subject::of(&command);
        if !self.peer.version.drops_large_frames() {
            return self.explain(self.exchange_text(command).await.map(Some), subject).await;
        }
        let alone = if may_be_large { Some(self.large_lists.lock().await) } else { None };
        let answer = tokio::select! {
            biased;
            answer = self.exchange_text(command) => answer.map(Some),
            overtaken = self.overtake() => overtaken.map(|()| None),
        };
        drop(alone);
        self.explain(answer, subject).await
    }

    /// Ends once every list that was asked for earlier has been sent or dropped. Letta makes a list
    /// without waiting for anything, so only a command that came together with it can be answered
    /// first, and the second of these didn't.
    async fn overtake(&self) -> Result<()> {
        sleep(PATIENCE).await;
        for _ in 0..2 {
            self.round_trip().await?;
        }
        Ok(())
    }

    /// Has Letta answer a command that costs it nothing.
    pub(super) async fn round_trip(&self) -> Result<()> {
        match self.exchange(json!({"type": "agent_retrieve", "agent_id": "none"})).await {
            Err(error) if !error.is_refusal() => Err(error),
            _ => Ok(()),
        }
    }
}
