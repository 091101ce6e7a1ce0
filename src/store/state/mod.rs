//! Durable state: the store trait, and the crate's typed, versioned records on top of it.

mod cache;
pub(crate) mod cause;
mod file;
#[cfg(fuzzing)]
pub(crate) mod fuzz;
pub(crate) mod journal;
pub(crate) mod keys;
pub(crate) mod knowledge;
mod lease;
pub(crate) mod operating;
pub(crate) mod records;
mod store;
#[cfg(feature = "testing")]
mod tripwire;
pub(crate) mod v1;
pub(crate) mod waiting;

use std::{sync::Arc, time::Duration};

pub use file::FileStateStore;
pub use lease::IdentityLease;
pub(crate) use lease::LeaseGuard;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::value::RawValue;
pub use store::{Acquired, Lease, StateStore};

use self::keys::Key;
use crate::{
    types::error::{Error, ErrorKind, Result},
    util::{boxed, sync::Registry},
};

/// Written into every entry. Raise it, with a migration, when old code would misread new entries.
const FORMAT_VERSION: u64 = 2;

/// A store as one runtime sees it.
#[derive(Clone, Debug)]
pub(crate) struct State(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    store: Arc<dyn StateStore>,
    holder: String,
    lease_ttl: Duration,
    timeout: Duration,
    /// Lines up this runtime's own waiters for a lease, so that they don't poll the store.
    turnstiles: Registry<String, tokio::sync::Mutex<()>>,
    #[cfg(feature = "testing")]
    tripwire: tripwire::Tripwire,
}

#[derive(Serialize)]
struct Versioned<T> {
    v: u64,
    data: T,
}

/// An entry that stands for several, so that one write can replace a whole record.
#[derive(Serialize)]
struct Bundle<'a, T> {
    v: u64,
    all: &'a [T],
}

/// Either of those two, as it is read.
#[derive(Deserialize)]
struct Line<'a> {
    v: u64,
    #[serde(borrow)]
    data: Option<&'a RawValue>,
    #[serde(borrow)]
    all: Option<Vec<&'a RawValue>>,
}

impl State {
    pub(crate) fn new(
        store: Arc<dyn StateStore>,
        holder: String,
        lease_ttl: Duration,
        timeout: Duration,
    ) -> Self {
        Self(Arc::new(Shared {
            store,
            holder,
            lease_ttl,
            timeout,
            turnstiles: Registry::default(),
            #[cfg(feature = "testing")]
            tripwire: Default::default(),
        }))
    }

    pub(crate) fn holder(&self) -> &str {
        &self.0.holder
    }

    #[cfg(feature = "testing")]
    pub(crate) fn tripwire(&self) -> &tripwire::Tripwire {
        &self.0.tripwire
    }

    pub(crate) fn lease_ttl(&self) -> Duration {
        self.0.lease_ttl
    }

    /// Whether other replicas may be writing to the store.
    pub(crate) fn is_shared(&self) -> bool {
        self.0.store.leases_expire()
    }

    /// A record that has one entry.
    pub(crate) async fn get<T: DeserializeOwned>(&self, key: &Key<T>) -> Result<Option<T>> {
        Ok(self.entries(key).await?.pop())
    }

    /// A record's entries; none if it is missing.
    pub(crate) async fn entries<T: DeserializeOwned>(&self, key: &Key<T>) -> Result<Vec<T>> {
        let lines = self.lines(key.as_str()).await?.unwrap_or_default();
        let mut entries = Vec::with_capacity(lines.len());
        for line in &lines {
            entries.extend(self.decode(key, line)?);
        }
        Ok(entries)
    }

    #[boxed]
    async fn lines(&self, key: &str) -> Result<Option<Vec<String>>> {
        self.bounded(self.0.store.get(key)).await
    }

    /// Whether there is such a record, be it readable or not.
    pub(crate) async fn has<T>(&self, key: &Key<T>) -> Result<bool> {
        match self.lines(key.as_str()).await {
            Err(error) if error.kind() == ErrorKind::Corrupt => Ok(true),
            read => read.map(|entries| entries.is_some()),
        }
    }

    /// The keys below a key that ends with `/`.
    pub(crate) async fn list<T>(&self, prefix: &Key<T>) -> Result<Vec<Key<T>>> {
        let keys = self.bounded(self.0.store.list(prefix.as_str())).await?;
        Ok(keys.into_iter().map(Key::new).collect())
    }

    /// The first `limit` of those keys after `after` and before `before`.
    pub(crate) async fn list_range<T>(
        &self,
        prefix: &Key<T>,
        after: &str,
        before: Option<&str>,
        limit: usize,
    ) -> Result<Vec<Key<T>>> {
        let keys = self.bounded(self.0.store.list_range(prefix.as_str(), after, before, limit));
        Ok(keys.await?.into_iter().map(Key::new).collect())
    }

    /// How long a call of the store, or of Letta, may take.
    pub(crate) fn timeout(&self) -> Duration {
        self.0.timeout
    }

    /// The one-entry records below a key that ends with `/`.
    pub(crate) async fn get_all<T: DeserializeOwned>(&self, prefix: &Key<T>) -> Result<Vec<T>> {
        let mut records = Vec::new();
        for key in self.list(prefix).await? {
            records.extend(self.get(&key).await?);
        }
        Ok(records)
    }

    /// Like [`get`](Self::get), for work that one damaged record must not stop. Whoever needs that
    /// record itself gets the error.
    pub(crate) async fn get_unless_damaged<T: DeserializeOwned>(
        &self,
        key: &Key<T>,
    ) -> Result<Option<T>> {
        match self.get(key).await {
            Err(error) if error.kind() == ErrorKind::Corrupt => {
                tracing::warn!(%error, "a damaged record is passed over");
                Ok(None)
            }
            read => read,
        }
    }

    /// Like [`get_all`](Self::get_all), without those that are damaged.
    pub(crate) async fn get_undamaged<T: DeserializeOwned>(
        &self,
        prefix: &Key<T>,
    ) -> Result<Vec<T>> {
        let mut records = Vec::new();
        for key in self.list(prefix).await? {
            records.extend(self.get_unless_damaged(&key).await?);
        }
        Ok(records)
    }

    pub(crate) async fn tidy(&self) -> Result<()> {
        self.bounded(self.0.store.tidy()).await
    }

    pub(crate) async fn close(&self) -> Result<()> {
        self.bounded(self.0.store.close()).await
    }

    pub(crate) fn corrupt<T>(&self, key: &Key<T>, why: impl std::fmt::Display) -> Error {
        Error::corrupt(self.0.store.locate(key.as_str()), why)
    }

    fn decode<T: DeserializeOwned>(&self, key: &Key<T>, line: &str) -> Result<Vec<T>> {
        let line: Line = serde_json::from_str(line).map_err(|error| self.corrupt(key, error))?;
        if !(1..=FORMAT_VERSION).contains(&line.v) {
            return Err(Error::newer_format(self.0.store.locate(key.as_str()), line.v));
        }
        let entries = line.all.unwrap_or_else(|| vec![line.data.unwrap_or(RawValue::NULL)]);
        let decode = |entry: &RawValue| {
            serde_json::from_str(entry.get()).map_err(|error| self.corrupt(key, error))
        };
        entries.into_iter().map(decode).collect()
    }

    async fn bounded<T>(&self, call: impl Future<Output = Result<T>>) -> Result<T> {
        super::within(self.0.timeout, call).await
    }
}

fn encode<T: Serialize>(entries: &[T]) -> Result<String> {
    let line = match entries {
        [data] => serde_json::to_string(&Versioned { v: FORMAT_VERSION, data }),
        all => serde_json::to_string(&Bundle { v: FORMAT_VERSION, all }),
    };
    line.map_err(|error| Error::new(ErrorKind::Store, format!("can't encode a record: {error}")))
}

pub(crate) fn lease_lost(lease: &Lease) -> Error {
    let message =
        format!("the lease {} expired or was taken over; send the request again", lease.name());
    Error::new(ErrorKind::LeaseLost, message)
}
