//! Heals the files of a private server after a crash or a power cut.
//!
//! Letta rewrites most of its files in place and syncs few of them, so any recent one can be left
//! empty or cut short. Healing deletes nothing: whatever it replaces goes into the quarantine first.
//! Each step can itself be cut short, and is then taken again at the next start.

mod agents;
mod conversations;
pub(super) mod git_locks;
mod memory;
mod quarantine;

use std::{
    fs,
    path::Path,
    time::{Duration, SystemTime},
};

pub(crate) use agents::REMADE_NAME;
use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use serde_json::Value;

use self::quarantine::Shelf;
use crate::{types::error::Result, util::fs::PrivateDir};

/// Its time of modification is when the files were last checked.
const STAMP: &str = "letta-agent/checked";
/// A file that was this new at the last check may not have been on the disk yet.
const UNSYNCED: Duration = Duration::from_secs(120);

/// The two directories that hold a private server's files. All methods block unless they are async.
#[derive(Clone, Debug)]
pub(crate) struct Repair {
    home: PrivateDir,
    backend: PrivateDir,
}

/// Tells the files that could have been damaged since the last check from those that could not.
#[derive(Clone, Copy)]
struct Since(Option<SystemTime>);

impl Repair {
    pub(super) fn new(home: PrivateDir, backend: PrivateDir) -> Self {
        Self { home, backend }
    }

    /// Heals what would keep Letta from starting, or from reading an agent or a conversation. No
    /// server may be running.
    pub(super) fn before_start(&self) -> Result<()> {
        let checked = modified(&self.backend.path().join(STAMP));
        // A stamp from the future means that the clock was set back, and so proves nothing.
        let checked = checked.filter(|time| *time <= SystemTime::now());
        let since = Since(checked.and_then(|time| time.checked_sub(UNSYNCED)));
        self.heal_shared_files()?;
        let (agents, conversations) = (self.heal_agents(since), self.heal_conversations(since));
        // What failed is tried again at the next start, and meanwhile costs only its own agent.
        if agents && conversations { self.backend.write(STAMP, b"") } else { Ok(()) }
    }

    /// Letta makes each of these anew if it is missing, but fails every agent if it is unreadable.
    fn heal_shared_files(&self) -> Result<()> {
        let state = names_in(&self.home.path().join(".letta/state"));
        let folders = state.iter().map(|name| format!(".letta/state/{name}"));
        let folders = folders.chain([".letta".to_owned()]).map(|folder| (&self.home, folder));
        for (root, folder) in folders.chain([(&self.backend, "providers".to_owned())]) {
            for name in names_in(&root.path().join(&folder)) {
                let file = format!("{folder}/{name}");
                let is_readable = |bytes: Vec<u8>| parse(&bytes).is_some();
                if name.ends_with(".json") && !root.read(&file)?.is_none_or(is_readable) {
                    self.quarantine(root, &file, Shelf::Shared)?;
                }
            }
        }
        Ok(())
    }
}

impl Since {
    fn is_suspect(self, file: &Path) -> bool {
        let Ok(found) = fs::metadata(file) else { return true };
        found.len() == 0 || self.0.zip(found.modified().ok()).is_none_or(|(since, at)| at >= since)
    }
}

/// A file's JSON, if it is an object or a list as JavaScript would read it.
fn parse(bytes: &[u8]) -> Option<Value> {
    let mended = || crate::letta::protocol::mend_surrogates(&String::from_utf8_lossy(bytes));
    let json = serde_json::from_slice(bytes).or_else(|_| serde_json::from_str(&mended())).ok();
    json.filter(|json: &Value| json.is_object() || json.is_array())
}

/// Logs a failure to heal one thing, and says whether there was none.
fn attempted(what: &str, healed: Result<()>) -> bool {
    healed.inspect_err(|error| tracing::error!(what, %error, "can't heal Letta's files")).is_ok()
}

fn names_in(dir: &Path) -> Vec<String> {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().into_string().ok()).collect()
}

fn modified(file: &Path) -> Option<SystemTime> {
    fs::metadata(file).and_then(|found| found.modified()).ok()
}

/// Letta names a file or a folder by an id in base64.
fn encode_name(id: &str) -> String {
    URL_SAFE_NO_PAD.encode(id)
}

fn decode_name(name: &str) -> Option<String> {
    String::from_utf8(URL_SAFE_NO_PAD.decode(name).ok()?).ok()
}
