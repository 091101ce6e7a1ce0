//! The core of the crate against real Letta.

#[path = "../common/mod.rs"]
mod common;
mod turns;
