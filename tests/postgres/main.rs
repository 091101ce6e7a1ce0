//! The PostgreSQL store, and replicas on it as real processes.
//!
//! Each test starts a throwaway server, or makes a schema of its own at `DATABASE_URL`, which must
//! accept connections without TLS. The tests in `own_server` and `certificates` always
//! start their own.
#![cfg(unix)]

mod audit;
mod certificates;
mod cluster;
#[path = "../common/mod.rs"]
mod common;
mod database;
mod failures;
mod fleet;
mod import;
mod inbox;
#[path = "../inbox/kills.rs"]
mod kills;
mod knowledge;
mod own_letta;
mod own_server;
#[allow(dead_code)]
#[path = "../knowledge/planting.rs"]
mod planting;
mod replica;
mod resuming;
mod sharing;
#[path = "../inbox/soak.rs"]
mod soak;
mod spread;
mod store;
#[path = "../load/tap.rs"]
mod tap;
