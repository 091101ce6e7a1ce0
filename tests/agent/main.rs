//! The core of the crate against real Letta.

mod bad_input;
mod checks;
#[path = "../common/mod.rs"]
mod common;
mod definitions;
mod ledger;
mod memory;
mod operating;
mod prompts;
mod refusals;
mod secrets;
mod server;
mod shared;
mod spread;
mod stored;
mod stores;
mod timeouts;
#[cfg(all(feature = "tls", target_os = "linux"))]
mod tls;
mod tools;
mod turns;
mod versions;
