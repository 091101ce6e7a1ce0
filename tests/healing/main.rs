//! Damages a real Letta's files as a crash, a power cut or a full disk does, with two tenants.
#![cfg(target_os = "linux")]

#[path = "../common/mod.rs"]
mod common;
mod files;
mod identity;
mod rebuilding;
mod site;
mod soak;
