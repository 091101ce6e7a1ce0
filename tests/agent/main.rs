//! The core of the crate against real Letta.

mod bad_input;
#[path = "../common/mod.rs"]
mod common;
mod definitions;
mod memory;
mod prompts;
mod server;
mod shared;
mod tools;
mod turns;
