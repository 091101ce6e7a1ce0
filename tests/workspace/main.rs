//! Built-in tools, working directories and `run_until`, against real Letta.
#![cfg(unix)]

mod builtins;
#[path = "../common/mod.rs"]
mod common;
mod directories;
mod example;
mod processes;
mod reach;
mod restart;
mod runs;

use std::path::PathBuf;

use letta_agent::testing::{ScriptedModel, TestRuntime};
use tempfile::TempDir;

/// A temporary directory with its real path.
fn scratch() -> (TempDir, PathBuf) {
    let dir = TempDir::new().unwrap();
    let path = dir.path().canonicalize().unwrap();
    (dir, path)
}

async fn start_allowing(dir: &std::path::Path) -> (ScriptedModel, TestRuntime) {
    let model = common::model().await;
    let runtime = TestRuntime::start_with(&model, |builder| builder.allow_directory(dir));
    let runtime = runtime.await.unwrap();
    (model, runtime)
}
