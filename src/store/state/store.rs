use std::{fmt::Debug, sync::Arc, time::Duration};

use async_trait::async_trait;

use crate::types::error::Result;

/// Fenced leases and opaque records: all the durable state of a [`Runtime`](crate::Runtime).
///
/// A record is a non-empty list of entries, each one line of UTF-8 text. Keys and lease names are
/// segments of `a-z 0-9 - _` joined by `/`, under 512 bytes in all.
///
/// An implementation must make sure that:
///
/// - a write is atomic, and durable when it returns;
/// - a write or renewal under a lease that has expired, was released or was taken over fails with
///   [`ErrorKind::LeaseLost`](crate::ErrorKind::LeaseLost) and changes nothing;
/// - a read sees every write that has returned, in any process;
/// - a failure that will pass is [`ErrorKind::StoreUnavailable`](crate::ErrorKind::StoreUnavailable).
///   A write that fails so, or that the crate stops waiting for, may still take effect, but not
///   once its lease has been granted again. The crate makes no further write under that lease.
///
/// The `testing` feature has a conformance suite.
#[async_trait]
pub trait StateStore: Debug + Send + Sync + 'static {
    /// Grants the lease `name` to `holder` for `ttl`, or says who has it. It never waits, and a
    /// lease that is held is not granted again, even to the same holder.
    async fn acquire(&self, name: &str, holder: &str, ttl: Duration) -> Result<Acquired>;

    /// Extends a lease to `ttl` from now.
    async fn renew(&self, lease: &Lease, ttl: Duration) -> Result<()>;

    /// Frees a lease. Releasing one that was lost does nothing.
    async fn release(&self, lease: &Lease) -> Result<()>;

    /// A record's entries, oldest first, or `None` if there is no such record.
    async fn get(&self, key: &str) -> Result<Option<Vec<String>>>;

    /// Creates or replaces a record, so that `entry` is its only entry.
    async fn put(&self, lease: &Lease, key: &str, entry: &str) -> Result<()>;

    /// Adds an entry to the end of a record, and creates the record if it is missing.
    async fn append(&self, lease: &Lease, key: &str, entry: &str) -> Result<()>;

    /// The keys that start with `prefix`, in byte order. The prefix is empty or ends with `/`.
    async fn list(&self, prefix: &str) -> Result<Vec<String>>;

    /// The first `limit` of those keys that sort after `after` and, if it is given, before `before`.
    ///
    /// The default lists them all. A store that serves much [waiting work](crate::Inbox) should read
    /// only the range, since a runtime asks for what is due every second.
    async fn list_range(
        &self,
        prefix: &str,
        after: &str,
        before: Option<&str>,
        limit: usize,
    ) -> Result<Vec<String>> {
        let is_wanted = |key: &String| {
            key.as_str() > after && before.is_none_or(|before| key.as_str() < before)
        };
        Ok(self.list(prefix).await?.into_iter().filter(is_wanted).take(limit).collect())
    }

    /// Deletes a record. A missing one is fine.
    async fn delete(&self, lease: &Lease, key: &str) -> Result<()>;

    /// Where a person finds the record, for error messages.
    fn locate(&self, key: &str) -> String {
        format!("the record {key}")
    }

    /// Whether a lease that isn't renewed ends. A store that serves one runtime at a time can say
    /// `false`, so that a laptop's sleep or a debugger's pause interrupts no turn.
    fn leases_expire(&self) -> bool {
        true
    }

    /// Clears away what deleted records leave behind, such as empty directories. A runtime calls it
    /// after it has removed expired keys, while other calls go on.
    async fn tidy(&self) -> Result<()> {
        Ok(())
    }

    /// Gives back whatever excludes other runtimes. A runtime calls it last when it shuts down.
    async fn close(&self) -> Result<()> {
        Ok(())
    }
}

/// For a store that is shared, or chosen at run time.
#[async_trait]
impl<S: StateStore + ?Sized> StateStore for Arc<S> {
    async fn acquire(&self, name: &str, holder: &str, ttl: Duration) -> Result<Acquired> {
        (**self).acquire(name, holder, ttl).await
    }

    async fn renew(&self, lease: &Lease, ttl: Duration) -> Result<()> {
        (**self).renew(lease, ttl).await
    }

    async fn release(&self, lease: &Lease) -> Result<()> {
        (**self).release(lease).await
    }

    async fn get(&self, key: &str) -> Result<Option<Vec<String>>> {
        (**self).get(key).await
    }

    async fn put(&self, lease: &Lease, key: &str, entry: &str) -> Result<()> {
        (**self).put(lease, key, entry).await
    }

    async fn append(&self, lease: &Lease, key: &str, entry: &str) -> Result<()> {
        (**self).append(lease, key, entry).await
    }

    async fn list(&self, prefix: &str) -> Result<Vec<String>> {
        (**self).list(prefix).await
    }

    async fn list_range(
        &self,
        prefix: &str,
        after: &str,
        before: Option<&str>,
        limit: usize,
    ) -> Result<Vec<String>> {
        (**self).list_range(prefix, after, before, limit).await
    }

    async fn delete(&self, lease: &Lease, key: &str) -> Result<()> {
        (**self).delete(lease, key).await
    }

    fn locate(&self, key: &str) -> String {
        (**self).locate(key)
    }

    fn leases_expire(&self) -> bool {
        (**self).leases_expire()
    }

    async fn tidy(&self) -> Result<()> {
        (**self).tidy().await
    }

    async fn close(&self) -> Result<()> {
        (**self).close().await
    }
}

/// The answer to [`StateStore::acquire`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Acquired {
    /// The lease is the caller's.
    Granted(Lease),
    /// This holder has it.
    HeldBy(String),
}

/// A right to write, until it is released or expires.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Lease {
    name: Arc<str>,
    fence: u64,
}

impl Lease {
    /// A grant of the lease `name`. Its `fence` must exceed that of every earlier grant of it.
    pub fn new(name: &str, fence: u64) -> Self {
        Self { name: name.into(), fence }
    }

    /// The lease's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The number that tells this grant from earlier and later ones.
    pub fn fence(&self) -> u64 {
        self.fence
    }
}
