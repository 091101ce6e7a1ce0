//! The file store, with writes that a test can stop at or fail.

use std::{
    io,
    path::Path,
    sync::{Arc, Mutex},
    time::Duration,
};

use letta_agent::{
    Acquired, Error, ErrorKind, FileStateStore, Lease, Result, StateStore, async_trait,
};

use super::traps::{Moment, Traps};

/// Its moments are `store before put KEY ENTRY`, `store after append KEY ENTRY` and so on.
#[derive(Clone, Debug)]
pub struct WatchedStore {
    files: FileStateStore,
    pauses: Traps,
    failures: Traps,
    disk: Arc<Mutex<Disk>>,
}

#[derive(Debug, Default)]
struct Disk {
    stays_full: bool,
    failed_at: Option<String>,
}

impl WatchedStore {
    pub async fn open(dir: &Path, pauses: Traps) -> Result<Self> {
        let files = FileStateStore::open(dir).await?;
        Ok(Self { files, pauses, failures: Traps::default(), disk: Arc::default() })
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

    async fn write(&self, what: String, write: impl Future<Output = Result<()>>) -> Result<()> {
        // The sweep runs in the background, and would make the count of writes vary.
        if what.starts_with("put swept") {
            return write.await;
        }
        self.reach(&format!("store before {what}")).await?;
        write.await?;
        self.reach(&format!("store after {what}")).await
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

#[async_trait]
impl StateStore for WatchedStore {
    async fn acquire(&self, name: &str, holder: &str, ttl: Duration) -> Result<Acquired> {
        self.files.acquire(name, holder, ttl).await
    }

    async fn renew(&self, lease: &Lease, ttl: Duration) -> Result<()> {
        self.files.renew(lease, ttl).await
    }

    async fn release(&self, lease: &Lease) -> Result<()> {
        self.files.release(lease).await
    }

    async fn get(&self, key: &str) -> Result<Option<Vec<String>>> {
        self.files.get(key).await
    }

    async fn put(&self, lease: &Lease, key: &str, entry: &str) -> Result<()> {
        self.write(format!("put {key} {entry}"), self.files.put(lease, key, entry)).await
    }

    async fn append(&self, lease: &Lease, key: &str, entry: &str) -> Result<()> {
        self.write(format!("append {key} {entry}"), self.files.append(lease, key, entry)).await
    }

    async fn list(&self, prefix: &str) -> Result<Vec<String>> {
        self.files.list(prefix).await
    }

    async fn delete(&self, lease: &Lease, key: &str) -> Result<()> {
        self.write(format!("delete {key}"), self.files.delete(lease, key)).await
    }

    fn locate(&self, key: &str) -> String {
        self.files.locate(key)
    }

    fn leases_expire(&self) -> bool {
        self.files.leases_expire()
    }

    async fn close(&self) -> Result<()> {
        self.files.close().await
    }
}
