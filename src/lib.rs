//! Persistent agents on Letta.

mod error;
mod fs;
pub mod history;
mod ids;
mod input;
mod message;
mod protocol;
mod sanitize;
#[cfg(test)]
mod seeded;
mod state;
mod sync;
#[cfg(feature = "testing")]
pub mod testing;
mod time;
mod transcript;

/// The attribute that an implementation of a store trait needs.
pub use async_trait::async_trait;
pub use error::{Error, ErrorKind, Result};
pub use input::image::Image;
pub use message::{CallStatus, ImageRef, Message, Part, Role, Status, ToolCall};
pub use sanitize::sanitize;
pub use state::{Acquired, Lease, StateStore};
pub use transcript::{
    FileTranscriptStore, MemoryTranscriptStore, Retention, Transcript, TranscriptStore,
    TranscriptTurn, Transcripts,
};
