//! The files of a private server, which the crate reads into the store and writes from it.
//!
//! Letta rewrites most of its files in place and syncs few of them, so after a crash any recent one
//! can be empty or cut short. Only what would keep Letta from starting is mended here. A damaged
//! conversation or memory is restored from the store when it is next needed.

mod agents;
mod conversations;
pub(super) mod git_hooks;
pub(super) mod git_locks;
mod log;
mod memory;
mod quarantine;

use std::{fs, path::Path};

pub(crate) use agents::REMADE_NAME;
use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
pub(crate) use log::{Log, Position};
pub(crate) use memory::Repository;
use serde_json::Value;

use crate::{types::error::Result, util::fs::PrivateDir};

/// The two directories that hold a private server's files. All methods block.
#[derive(Clone, Debug)]
pub(crate) struct Files {
    home: PrivateDir,
    pub backend: PrivateDir,
}

impl Files {
    pub(super) fn new(home: PrivateDir, backend: PrivateDir) -> Self {
        Self { home, backend: backend.with_drafts_on_top() }
    }

    /// Mends what would keep Letta from starting, and installs the hooks. No server may be running.
    pub(super) fn before_start(&self) -> Result<()> {
        self.backend.remove_dead_drafts("");
        self.remove_unreadable_shared_files()?;
        self.remove_dropped_again(std::time::Duration::ZERO)?;
        self.remake_damaged_agents();
        git_hooks::install(&self.backend)
    }

    /// Empties the ledger, which holds the text of each input whose turn was cut off.
    pub(crate) fn empty_ledger(&self) -> Result<()> {
        super::ledger::empty_if_over(&self.home, 0)
    }

    /// Letta makes each of these anew if it is missing, but fails every agent if it is unreadable.
    fn remove_unreadable_shared_files(&self) -> Result<()> {
        let state = names_in(&self.home.path().join(".letta/state"));
        let folders = state.iter().map(|name| format!(".letta/state/{name}"));
        let folders = folders.chain([".letta".to_owned()]).map(|folder| (&self.home, folder));
        for (root, folder) in folders.chain([(&self.backend, "providers".to_owned())]) {
            for name in names_in(&root.path().join(&folder)) {
                let file = format!("{folder}/{name}");
                let is_readable = |bytes: Vec<u8>| parse(&bytes).is_some();
                if name.ends_with(".json") && !root.read(&file)?.is_none_or(is_readable) {
                    tracing::warn!(file, "one of Letta's files is damaged, and is made anew");
                    root.remove(&file)?;
                }
            }
        }
        Ok(())
    }
}

/// A file's JSON, if it is an object or a list as JavaScript would read it.
fn parse(bytes: &[u8]) -> Option<Value> {
    let mended = || crate::letta::protocol::mend_surrogates(&String::from_utf8_lossy(bytes));
    let json = serde_json::from_slice(bytes).or_else(|_| serde_json::from_str(&mended())).ok();
    json.filter(|json: &Value| json.is_object() || json.is_array())
}

fn names_in(dir: &Path) -> Vec<String> {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().into_string().ok()).collect()
}

/// Letta names a file or a folder by an id in base64.
pub(crate) fn encode_name(id: &str) -> String {
    URL_SAFE_NO_PAD.encode(id)
}

pub(crate) fn decode_name(name: &str) -> Option<String> {
    String::from_utf8(URL_SAFE_NO_PAD.decode(name).ok()?).ok()
}
