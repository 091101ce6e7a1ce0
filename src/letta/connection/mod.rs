//! One WebSocket to an App Server.

mod dial;
mod flood;
mod gateway;
mod socket;
mod switchboard;

use std::time::Duration;

#[cfg(feature = "mcp")]
pub(crate) use dial::build_client;
pub(crate) use dial::{Endpoint, dial, http_client, is_loopback, root_cause};
pub(crate) use switchboard::{Attachment, Connection, Route};

use super::protocol::version::Version;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Timeouts {
    pub request: Duration,
    /// A server that sends nothing for this long, not even a pong, is taken for dead.
    pub silence: Duration,
    /// A conversation that is idle for this long gives back its tool registration.
    pub idle: Duration,
}

/// What the preflight tells of a server.
#[derive(Debug)]
pub(crate) struct Peer {
    /// The kind of backend that it runs on.
    pub backend: String,
    pub version: Version,
    /// Whether it is on this machine, so that a loopback URL means the same to it as to the host.
    pub is_local: bool,
}

/// How much is known of a conversation on one connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Proof {
    /// Its id still stands for it.
    Identity,
    /// Letta also has all of its messages.
    Content,
}
