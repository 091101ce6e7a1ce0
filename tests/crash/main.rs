//! Kills hosts and servers, cuts links and breaks stores, with real processes and real Letta.
//!
//! It reads `/proc` and uses a subreaper, so it is for Linux.
#![cfg(target_os = "linux")]

#[path = "../common/mod.rs"]
mod common;
mod damage;
mod example;
mod facts;
mod fixtures;
mod forks;
mod identity;
mod keys;
mod memory;
mod phases;
mod replay;
mod resuming;
mod rig;
mod soak;
mod supervision;
mod upkeep;
mod writes;
