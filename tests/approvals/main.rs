//! Approvals that wait, typed results and budgets, against real Letta.

mod budgets;
#[path = "../common/mod.rs"]
mod common;
#[cfg(unix)]
mod kills;
mod parked;
mod repeats;
mod stores;
mod typed;
