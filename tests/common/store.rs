//! A store, by default the files, with a test's own code around each write.

use std::{fmt, path::Path, time::Duration};

use letta_agent::{Acquired, FileStateStore, Lease, Result, StateStore, async_trait};

/// Displayed as `put KEY ENTRY`, `append KEY ENTRY` or `delete KEY`.
#[derive(Clone, Debug)]
pub struct Write {
    verb: &'static str,
    pub lease: Lease,
    pub key: String,
    pub entry: String,
}

impl Write {
    fn new(verb: &'static str, lease: &Lease, key: &str, entry: &str) -> Self {
        Self { verb, lease: lease.clone(), key: key.into(), entry: entry.into() }
    }
}

impl fmt::Display for Write {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(format!("{} {} {}", self.verb, self.key, self.entry).trim_end())
    }
}

pub trait Hook: fmt::Debug + Send + Sync + 'static {
    /// Whether a runtime's shutdown closes the store, which others may still be using.
    const CLOSES: bool = true;

    /// The write happens if and when `make` is awaited.
    fn around(
        &self,
        write: Write,
        make: impl Future<Output = Result<()>> + Send,
    ) -> impl Future<Output = Result<()>> + Send;

    fn before_get(&self, _key: &str) -> impl Future<Output = Result<()>> + Send {
        async { Ok(()) }
    }
}

#[derive(Debug)]
pub struct Hooked<H, S = FileStateStore> {
    pub files: S,
    pub hook: H,
    /// Makes the runtime treat it as it would a database.
    pub leases_expire: bool,
}

impl<H> Hooked<H> {
    pub async fn open(dir: &Path, hook: H) -> Result<Self> {
        Ok(Self { files: FileStateStore::open(dir).await?, hook, leases_expire: false })
    }
}

#[async_trait]
impl<H: Hook, S: StateStore> StateStore for Hooked<H, S> {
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
        self.hook.before_get(key).await?;
        self.files.get(key).await
    }

    async fn put(&self, lease: &Lease, key: &str, entry: &str) -> Result<()> {
        let make = self.files.put(lease, key, entry);
        self.hook.around(Write::new("put", lease, key, entry), make).await
    }

    async fn append(&self, lease: &Lease, key: &str, entry: &str) -> Result<()> {
        let make = self.files.append(lease, key, entry);
        self.hook.around(Write::new("append", lease, key, entry), make).await
    }

    async fn list(&self, prefix: &str) -> Result<Vec<String>> {
        self.files.list(prefix).await
    }

    async fn delete(&self, lease: &Lease, key: &str) -> Result<()> {
        let make = self.files.delete(lease, key);
        self.hook.around(Write::new("delete", lease, key, ""), make).await
    }

    fn locate(&self, key: &str) -> String {
        self.files.locate(key)
    }

    fn leases_expire(&self) -> bool {
        self.leases_expire
    }

    async fn close(&self) -> Result<()> {
        if H::CLOSES { self.files.close().await } else { Ok(()) }
    }
}
