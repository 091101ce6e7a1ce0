//! What a provider refuses, and how history is summarised, through the gateway and real Letta.

#[path = "../common/mod.rs"]
mod common;
mod memory;
mod picky;
mod random_rules;
mod repairs;
mod summaries;
