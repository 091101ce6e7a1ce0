#[cfg(fuzzing)]
pub(super) mod fuzz;
mod range;

use std::{
    collections::HashMap,
    fs::File,
    path::Path,
    sync::{Arc, Mutex},
    time::{Duration, SystemTime},
};

use async_trait::async_trait;

use super::{
    Acquired, Lease, StateStore,
    cache::{Cache, Query},
};
use crate::{
    types::error::{Error, ErrorKind, Result},
    util::{
        fs::{Flush, PrivateDir},
        sync::lock,
        threads::{Threads, blocking},
    },
};

const EXTENSION: &str = ".jsonl";

/// The default [`StateStore`]: one file for each record, one line for each entry.
///
/// It serves one runtime at a time, under an OS lock that a crash frees. It remembers what it has
/// read, so change its files only while it is closed.
///
/// # Files
///
/// Directories have the mode 0700 and files 0600, and no symlink is followed below the top. A
/// record is JSON Lines, and each line has its format version. Writes are atomic and flushed, and a
/// torn last line of a journal is dropped.
///
/// | In `records/` | Holds |
/// |---|---|
/// | `agents/`, `specs/` | the agent of each definition and tenant, and its name, model and instructions |
/// | `versions/`, `memory/` | every version of each file of memory or of a library, and an index of the newest |
/// | `vectors/`, `quotes/` | embeddings, and which conversations a search has quoted in which |
/// | `dreams/` | how far each conversation has been dreamt about |
/// | `conversations/`, `contexts/` | each conversation with its unknown calls, and its messages as the model sees them |
/// | `copies/` | what each remote server's copy of an agent holds |
/// | `erasing/` | erasures that have begun |
/// | `held-…/` | imported work that waits for the host to release it |
/// | `pending/` | the journals of turns that haven't ended, and creations and forks that have begun |
/// | `turns/` | turn keys and their outcomes |
/// | `unfinished/` | what `unfinished_turns` lists |
/// | `approvals/`, `decisions/` | parked calls, and the decisions on them |
/// | `effects/` | the names of `once_per`, each with its call |
/// | `inbox/`, `progress/` | waiting inputs, schedules and long calls, and which of them has its turn |
/// | `consumers/`, `outbox/` | the outbox's consumers, and what waits for each |
/// | `due/` | when each conversation next has work: an input, a delivery, a follow-up or a turn to recover |
/// | `budgets/` | what each budget has spent |
/// | `outages/` | the models that are down or limited, and when each is asked again |
/// | `tasks/` | the conversations in which other agents did each conversation's tasks |
/// | `runs/` | the rounds of `run_until` |
/// | `format.jsonl` | that the store has been migrated to this format |
/// | `swept.jsonl` | when expired keys were last removed |
#[derive(Clone, Debug)]
pub struct FileStateStore {
    records: PrivateDir,
    books: Arc<Mutex<Books>>,
    /// Held while a directory is removed and while a write begins, and only on file threads.
    layout: Arc<Mutex<()>>,
    threads: Threads,
}

#[derive(Debug)]
struct Books {
    /// `None` once the store is closed.
    os_lock: Option<OsLock>,
    last_fence: u64,
    /// The fence and the holder of each lease.
    held: HashMap<String, (u64, String)>,
    writes: Vec<Write>,
    cache: Cache,
}

/// A write that a file thread has begun. It goes on even if its caller has given up.
#[derive(Debug)]
struct Write {
    lease: Lease,
    key: String,
    /// Whether another write of the key overlapped it, so that either may have come last.
    contended: bool,
}

#[derive(Debug)]
struct OsLock(File);

impl Drop for OsLock {
    // Unlock explicitly. Closing the file wouldn't release the lock while a child process, between
    // fork and exec, holds a copy of the descriptor.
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
            let (held, writes, cache) = Default::default();
            let books = Books { os_lock: Some(os_lock), last_fence, held, writes, cache };
            let records = root.subdir("records")?.with_drafts_on_top();
            records.remove_dead_drafts("");
            Ok(Self {
                records,
                books: Arc::new(Mutex::new(books)),
                layout: Arc::default(),
                threads: Threads::default(),
            })
        })
        .await
    }

    async fn read(
        &self,
        query: Query,
        name: &str,
        work: fn(&Self, &str) -> Result<Vec<String>>,
    ) -> Result<Vec<String>> {
        let read = match lock(&self.books).cache.look_up(query, name) {
            Ok(known) => return Ok(known),
            Err(read) => read,
        };
        let (store, owned) = (self.clone(), name.to_owned());
        let answer = self.threads.run(move || work(&store, &owned)).await?;
        let mut books = lock(&self.books);
        if books.os_lock.is_some() {
            books.cache.fill(query, name, read, &answer);
        }
        Ok(answer)
    }

    fn read_record(&self, key: &str) -> Result<Vec<String>> {
        let bytes = self.records.read(&format!("{key}{EXTENSION}"))?;
        let read = bytes.as_deref().map_or(Ok(Vec::new()), entries);
        read.map_err(|why| Error::corrupt(self.locate(key), why))
    }

    fn read_listing(&self, prefix: &str) -> Result<Vec<String>> {
        let files = self.records.files_below(prefix)?;
        let keys = files.iter().filter_map(|file| file.strip_suffix(EXTENSION));
        let mut keys: Vec<_> = keys.map(str::to_owned).collect();
        keys.sort_unstable();
        Ok(keys)
    }

    /// A write that is under way may have made the directory, and be about to fill it.
    fn remove_if_unused(&self, dir: &str) {
        let (_layout, books) = (lock(&self.layout), lock(&self.books));
        let is_unused =
            books.os_lock.is_some() && !books.writes.iter().any(|write| write.key.starts_with(dir));
        drop(books);
        if is_unused {
            self.records.remove_if_empty(dir);
        }
    }

    /// `exists` is whether there is such a record once `work` has succeeded.
    async fn write(
        &self,
        lease: &Lease,
        key: &str,
        exists: bool,
        work: impl FnOnce(&PrivateDir, &str) -> Result<()> + Send + 'static,
    ) -> Result<()> {
        let (store, lease, key) = (self.clone(), lease.clone(), key.to_owned());
        let write = move || {
            let layout = lock(&store.layout);
            lock(&store.books).begin_write(&lease, &key)?;
            drop(layout);
            let written = work(&store.records, &format!("{key}{EXTENSION}"));
            lock(&store.books).end_write(&lease, &key, written.is_ok().then_some(exists));
            written
        };
        self.threads.run(write).await
    }
}

impl Books {
    fn check(&self, lease: &Lease) -> Result<()> {
        match self.held.get(lease.name()) {
            Some((fence, _)) if *fence == lease.fence() => Ok(()),
            _ => Err(super::lease_lost(lease)),
        }
    }

    fn begin_write(&mut self, lease: &Lease, key: &str) -> Result<()> {
        self.check(lease)?;
        let mut contended = false;
        for other in self.writes.iter_mut().filter(|other| other.key == key) {
            (other.contended, contended) = (true, true);
        }
        self.writes.push(Write { lease: lease.clone(), key: key.to_owned(), contended });
        Ok(())
    }

    fn end_write(&mut self, lease: &Lease, key: &str, exists: Option<bool>) {
        let at = self.writes.iter().position(|write| write.key == key && write.lease == *lease);
        let contended = at.is_none_or(|at| self.writes.remove(at).contended);
        self.cache.note_write(key, exists.filter(|_| !contended));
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
        let mut books = lock(&self.books);
        if books.os_lock.is_none() {
            return Err(Error::new(ErrorKind::ShutDown, "the file store is closed; open it again"));
        }
        if let Some((_, holder)) = books.held.get(name) {
            return Ok(Acquired::HeldBy(holder.clone()));
        }
        // Refuse the lease while a write of its last holder is still running, as on a stalled disk.
        // Otherwise that write could land on top of the next holder's.
        if books.writes.iter().any(|write| write.lease.name() == name) {
            return Ok(Acquired::HeldBy(holder.to_owned()));
        }
        books.last_fence += 1;
        let fence = books.last_fence;
        books.held.insert(name.to_owned(), (fence, holder.to_owned()));
        Ok(Acquired::Granted(Lease::new(name, fence)))
    }

    async fn renew(&self, lease: &Lease, _ttl: Duration) -> Result<()> {
        lock(&self.books).check(lease)
    }

    async fn release(&self, lease: &Lease) -> Result<()> {
        let mut books = lock(&self.books);
        if books.check(lease).is_ok() {
            books.held.remove(lease.name());
        }
        Ok(())
    }

    async fn get(&self, key: &str) -> Result<Option<Vec<String>>> {
        let entries = self.read(Query::Record, key, Self::read_record).await?;
        Ok(Some(entries).filter(|entries| !entries.is_empty()))
    }

    async fn put(&self, lease: &Lease, key: &str, entry: &str) -> Result<()> {
        let line = line(entry)?;
        self.write(lease, key, true, move |dir, file| dir.write(file, line.as_bytes())).await
    }

    async fn append(&self, lease: &Lease, key: &str, entry: &str) -> Result<()> {
        let line = line(entry)?;
        self.write(lease, key, true, move |dir, file| dir.append(file, line.as_bytes(), Flush::Now))
            .await
    }

    async fn list(&self, prefix: &str) -> Result<Vec<String>> {
        self.read(Query::Listing, prefix, Self::read_listing).await
    }

    async fn list_range(
        &self,
        prefix: &str,
        after: &str,
        before: Option<&str>,
        limit: usize,
    ) -> Result<Vec<String>> {
        let (store, prefix) = (self.clone(), prefix.to_owned());
        let range = range::Range { after: after.to_owned(), before: before.map(Into::into), limit };
        self.threads.run(move || range.below(&store, &prefix)).await
    }

    async fn delete(&self, lease: &Lease, key: &str) -> Result<()> {
        self.write(lease, key, false, |dir, file| dir.remove(file)).await
    }

    fn locate(&self, key: &str) -> String {
        format!("{}/{key}{EXTENSION}", self.records.path().display())
    }

    fn leases_expire(&self) -> bool {
        false
    }

    async fn tidy(&self) -> Result<()> {
        let store = self.clone();
        let tidy = move || {
            for dir in store.records.empty_dirs()? {
                store.remove_if_unused(&dir);
            }
            Ok(())
        };
        self.threads.run(tidy).await
    }

    async fn close(&self) -> Result<()> {
        let mut books = lock(&self.books);
        books.held.clear();
        books.cache.clear();
        books.os_lock = None;
        Ok(())
    }
}
