use std::{
    collections::HashMap,
    fs::File,
    path::Path,
    sync::{Arc, Mutex},
    time::{Duration, SystemTime},
};

use async_trait::async_trait;
use tokio::sync::Semaphore;

use super::{Acquired, Lease, StateStore};
use crate::{
    error::{Error, ErrorKind, Result},
    fs::{Flush, PrivateDir, blocking},
    sync::lock,
};

const EXTENSION: &str = ".jsonl";
/// Each operation takes a thread, and a burst of turns would otherwise start hundreds.
const OPERATIONS_AT_ONCE: usize = 8;

/// The default [`StateStore`]: one file for each record, one line for each entry.
///
/// It serves one runtime at a time, under an OS lock that a crash frees.
#[derive(Clone, Debug)]
pub struct FileStateStore {
    records: PrivateDir,
    grants: Arc<Mutex<Grants>>,
    threads: Arc<Semaphore>,
}

#[derive(Debug)]
struct Grants {
    /// `None` once the store is closed.
    os_lock: Option<OsLock>,
    last_fence: u64,
    held: HashMap<String, (u64, String)>,
}

#[derive(Debug)]
struct OsLock(File);

impl Drop for OsLock {
    // Closing isn't enough while another thread's child, between fork and exec, has a copy.
    fn drop(&mut self) {
        let _ = fs2::FileExt::unlock(&self.0);
    }
}

impl FileStateStore {
    /// Opens the store of the state directory `dir`, and creates it if it is missing.
    ///
    /// If another runtime has it open, the error is [`ErrorKind::Busy`] and names the process.
    pub async fn open(dir: impl AsRef<Path>) -> Result<Self> {
        let dir = dir.as_ref().to_owned();
        blocking(move || {
            let root = PrivateDir::open(&dir)?;
            let os_lock =
                OsLock(root.try_lock("lock", &format!("process {}", std::process::id()))?);
            // Starting from the clock keeps fences rising across restarts with nothing stored.
            let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
            let last_fence = u64::try_from(now.as_micros()).unwrap_or(0);
            let grants = Grants { os_lock: Some(os_lock), last_fence, held: HashMap::new() };
            let records = root.subdir("records")?.for_sole_writer()?;
            let threads = Arc::new(Semaphore::new(OPERATIONS_AT_ONCE));
            Ok(Self { records, grants: Arc::new(Mutex::new(grants)), threads })
        })
        .await
    }

    fn check(&self, lease: &Lease) -> Result<()> {
        match lock(&self.grants).held.get(lease.name()) {
            Some((fence, _)) if *fence == lease.fence() => Ok(()),
            _ => Err(super::lease_lost(lease)),
        }
    }

    async fn on_thread<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let _thread = self.threads.acquire().await;
        blocking(work).await
    }

    async fn write(
        &self,
        lease: &Lease,
        key: &str,
        work: impl FnOnce(&PrivateDir, &str) -> Result<()> + Send + 'static,
    ) -> Result<()> {
        let (store, lease, file) = (self.clone(), lease.clone(), format!("{key}{EXTENSION}"));
        self.on_thread(move || store.check(&lease).and_then(|()| work(&store.records, &file))).await
    }
}

fn line(entry: &str) -> Result<String> {
    if entry.contains('\n') {
        return Err(Error::invalid_input("an entry has a line break; encode it as one line"));
    }
    Ok(format!("{entry}\n"))
}

/// The whole lines of a record. What follows the last line end is a torn append.
fn entries(bytes: &[u8]) -> Result<Vec<String>, &'static str> {
    let end = bytes.iter().rposition(|&byte| byte == b'\n').ok_or("it is empty or cut short")?;
    let text = std::str::from_utf8(&bytes[..=end]).map_err(|_| "it is not UTF-8")?;
    Ok(text.trim_start_matches('\u{feff}').lines().map(str::to_owned).collect())
}

#[async_trait]
impl StateStore for FileStateStore {
    async fn acquire(&self, name: &str, holder: &str, _ttl: Duration) -> Result<Acquired> {
        let mut grants = lock(&self.grants);
        if grants.os_lock.is_none() {
            return Err(Error::new(ErrorKind::ShutDown, "the file store is closed; open it again"));
        }
        if let Some((_, holder)) = grants.held.get(name) {
            return Ok(Acquired::HeldBy(holder.clone()));
        }
        grants.last_fence += 1;
        let fence = grants.last_fence;
        grants.held.insert(name.to_owned(), (fence, holder.to_owned()));
        Ok(Acquired::Granted(Lease::new(name, fence)))
    }

    async fn renew(&self, lease: &Lease, _ttl: Duration) -> Result<()> {
        self.check(lease)
    }

    async fn release(&self, lease: &Lease) -> Result<()> {
        let held = &mut lock(&self.grants).held;
        if held.get(lease.name()).is_some_and(|(fence, _)| *fence == lease.fence()) {
            held.remove(lease.name());
        }
        Ok(())
    }

    async fn get(&self, key: &str) -> Result<Option<Vec<String>>> {
        let (records, file) = (self.records.clone(), format!("{key}{EXTENSION}"));
        let bytes = self.on_thread(move || records.read(&file)).await?;
        bytes
            .map(|bytes| entries(&bytes).map_err(|why| Error::corrupt(self.locate(key), why)))
            .transpose()
    }

    async fn put(&self, lease: &Lease, key: &str, entry: &str) -> Result<()> {
        let line = line(entry)?;
        self.write(lease, key, move |dir, file| dir.write(file, line.as_bytes())).await
    }

    async fn append(&self, lease: &Lease, key: &str, entry: &str) -> Result<()> {
        let line = line(entry)?;
        self.write(lease, key, move |dir, file| dir.append(file, line.as_bytes(), Flush::Now)).await
    }

    async fn list(&self, prefix: &str) -> Result<Vec<String>> {
        let (records, prefix) = (self.records.clone(), prefix.to_owned());
        let files = self.on_thread(move || records.files_below(&prefix)).await?;
        let mut keys: Vec<_> = files
            .iter()
            .filter_map(|file| file.strip_suffix(EXTENSION).map(str::to_owned))
            .collect();
        keys.sort_unstable();
        Ok(keys)
    }

    async fn delete(&self, lease: &Lease, key: &str) -> Result<()> {
        self.write(lease, key, |dir, file| dir.remove(file)).await
    }

    fn locate(&self, key: &str) -> String {
        format!("{}/{key}{EXTENSION}", self.records.path().display())
    }

    fn leases_expire(&self) -> bool {
        false
    }

    async fn close(&self) -> Result<()> {
        let mut grants = lock(&self.grants);
        grants.held.clear();
        grants.os_lock = None;
        Ok(())
    }
}
