//! Persistent agents on Letta.

mod error;
mod fs;
mod ids;
mod message;
mod protocol;
mod state;
mod sync;
mod time;

pub use error::{Error, ErrorKind, Result};
pub use message::{CallStatus, ImageRef, Message, Part, Role, Status, ToolCall};
pub use state::{Acquired, Lease, StateStore};
