//! Writes that a test can stop at or fail.

use std::{io, sync::Mutex};

use letta_agent::{Error, ErrorKind, Result};

use super::traps::{Moment, Traps};
use crate::common::store::{Hook, Write};

/// Its moments are `store before put KEY ENTRY`, `store after append KEY ENTRY` and so on.
#[derive(Debug)]
pub struct Watcher {
    pauses: Traps,
    failures: Traps,
    disk: Mutex<Disk>,
}

#[derive(Debug, Default)]
struct Disk {
    stays_full: bool,
    failed_at: Option<String>,
}

impl Watcher {
    pub fn new(pauses: Traps) -> Self {
        Self { pauses, failures: Traps::default(), disk: Mutex::default() }
    }

    /// Reports a full disk at the moment, and perhaps for every write from then on.
    pub fn fail_at(&self, moment: Moment, stays_full: bool) {
        self.failures.set(moment);
        self.disk.lock().unwrap().stays_full = stays_full;
    }

    /// Ends the failures, and returns the moment of the first.
    pub fn mend(&self) -> Option<String> {
        self.failures.release();
        std::mem::take(&mut *self.disk.lock().unwrap()).failed_at
    }

    async fn reach(&self, now: &str) -> Result<()> {
        self.pauses.pass(now).await;
        let mut disk = self.disk.lock().unwrap();
        // Checkpoints of streamed text come by the clock, so they too stay out of the count.
        let steps = ["\"sending\"", "\"tool_call\"", "\"starting\"", "\"tool_result\""];
        let counts = !now.contains(" append ") || steps.iter().any(|step| now.contains(step));
        if disk.stays_full && disk.failed_at.is_some() || counts && self.failures.springs(now) {
            disk.failed_at.get_or_insert(now.to_owned());
            let full = io::Error::from(rustix::io::Errno::NOSPC);
            return Err(Error::new(ErrorKind::Store, full.to_string()).with_source(full));
        }
        Ok(())
    }
}

impl Hook for Watcher {
    async fn around(&self, write: Write, make: impl Future<Output = Result<()>>) -> Result<()> {
        // The sweep runs in the background, and would make the count of writes vary.
        if write.key == "swept" {
            return make.await;
        }
        self.reach(&format!("store before {write}")).await?;
        make.await?;
        self.reach(&format!("store after {write}")).await
    }
}
