//! Clears the locks that git leaves in a memory repository when it is killed.

use std::fs;

use crate::{types::error::Result, util::fs::PrivateDir};

/// What adding and committing lock. While one of them is there, every change to the memory fails.
const LOCKS: [&str; 4] = ["index.lock", "HEAD.lock", "config.lock", "refs/heads/main.lock"];

/// Only for a backend that no server runs on, where a lock can't be anyone's. It blocks.
pub(crate) fn clear(backend: &PrivateDir) -> Result<()> {
    for agent in fs::read_dir(backend.path().join("memfs")).into_iter().flatten().flatten() {
        for name in LOCKS {
            let lock = format!("memfs/{}/memory/.git/{name}", agent.file_name().display());
            // One agent's odd repository must not keep the server from starting.
            if backend.path().join(&lock).exists() {
                let removed = backend.remove(&lock);
                tracing::warn!(lock, ?removed, "a killed git left a lock");
            }
        }
    }
    Ok(())
}
