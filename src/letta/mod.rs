//! All that the crate knows of Letta: its wire formats, its socket, its process and its files.
//!
//! Other modules use the typed methods of `client` and the decoded frames of `protocol`, and can't
//! send a raw request. A command is sent once and never repeated here. A `Connection` that has
//! closed stays closed, while the `Link` replaces it and stays valid. A runtime has one link for
//! each of its servers.

pub(crate) mod client;
pub(crate) mod connection;
pub(crate) mod guard;
mod link;
mod links;
pub(crate) mod model;
pub(crate) mod process;
pub(crate) mod protocol;
pub(crate) mod provider;
pub(crate) mod server;

pub(crate) use link::{Backend, DialLock, Link, LinkOptions};
pub(crate) use links::Links;
pub use server::Server;
