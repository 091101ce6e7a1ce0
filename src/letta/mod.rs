//! All that the crate knows of Letta: its wire formats, its socket, its process and its files.
//!
//! No other module names a command, a frame or a field of Letta's.

pub(crate) mod client;
pub(crate) mod connection;
mod link;
pub(crate) mod process;
pub(crate) mod protocol;
pub(crate) mod provider;
pub(crate) mod server;

pub(crate) use link::{Backend, DialLock, Link, LinkOptions};
pub use server::Server;
