//! Notices text that arrives far faster than anyone reads it.
//!
//! Waking up for a delta costs many times what decoding it does, so a flood is read in batches.

use std::time::Duration;

use tokio::time::Instant;

/// How long frames gather between two batches, which is less than a screen takes to refresh.
pub(super) const PAUSE: Duration = Duration::from_millis(10);
/// Deltas that keep coming closer together than this are a flood.
const SPACING: Duration = Duration::from_millis(4);
/// How many such deltas make a flood. It is high enough that a short reply is never held up.
const THRESHOLD: u32 = 32;

/// A leaky bucket: each delta adds [`SPACING`], and time drains it.
pub(super) struct Flood {
    drained_at: Instant,
}

impl Flood {
    pub(super) fn new() -> Self {
        Self { drained_at: Instant::now() }
    }

    /// Whether this frame is part of a flood. Only text and reasoning deltas count, since Letta may
    /// be waiting for the reply to any other frame.
    pub(super) fn includes(&mut self, frame: &str) -> bool {
        let is_text = frame.starts_with(r#"{"type":"stream_delta""#)
            && (frame.contains(r#""assistant_message""#)
                || frame.contains(r#""reasoning_message""#));
        if !is_text {
            return false;
        }
        let (now, full) = (Instant::now(), SPACING * THRESHOLD);
        self.drained_at = (self.drained_at + SPACING).clamp(now, now + full + PAUSE * 2);
        self.drained_at > now + full
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TEXT: &str = r#"{"type":"stream_delta","delta":{"message_type":"assistant_message"}}"#;

    #[tokio::test(start_paused = true)]
    async fn only_fast_and_lasting_text_is_a_flood() {
        let mut flood = Flood::new();
        for _ in 0..1000 {
            tokio::time::advance(SPACING * 2).await;
            assert!(!flood.includes(TEXT));
        }
        assert!((0..THRESHOLD).all(|_| !flood.includes(TEXT)));
        assert!((0..1000).all(|_| flood.includes(TEXT)));
        assert!(!flood.includes(r#"{"type":"control_request"}"#));
        tokio::time::advance(PAUSE).await;
        assert!(flood.includes(TEXT));
        tokio::time::advance(PAUSE * 3).await;
        assert!(!flood.includes(TEXT));
    }
}
