//! Durable state: the store trait, and the crate's typed, versioned records on top of it.

mod cache;
mod file;
#[cfg(fuzzing)]
pub(crate) mod fuzz;
pub(crate) mod journal;
pub(crate) mod keys;
mod lease;
pub(crate) mod records;
mod store;
#[cfg(feature = "testing")]
mod tripwire;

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
    util::{sync::Registry, threads::Threads},
};

/// Written into every entry. Raise it, with a migration, when old code would misread new entries.
const FORMAT_VERSION: u64 = 1;

/// How many records are read in one go, and how few are likely to be in the file store's memory.
const READ_BATCH: usize = 256;
const FEW_RECORDS: usize = 8;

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
    threads: Threads,
    #[cfg(feature = "testing")]
    tripwire: tripwire::Tripwire,
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    v: u64,
    data: T,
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
            threads: Threads::default(),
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

    /// How soon the work of a replica that has died can be taken over. `None` if there are no
    /// other replicas.
    pub(crate) fn takeover_time(&self) -> Option<Duration> {
        self.0.store.leases_expire().then_some(self.0.lease_ttl)
    }

    /// Whether other replicas may be writing to the store.
    pub(crate) fn is_shared(&self) -> bool {
        self.takeover_time().is_some()
    }

    /// A record that has one entry.
    pub(crate) async fn get<T: DeserializeOwned>(&self, key: &Key<T>) -> Result<Option<T>> {
        Ok(self.entries(key).await?.pop())
    }

    /// A record's entries; none if it is missing.
    pub(crate) async fn entries<T: DeserializeOwned>(&self, key: &Key<T>) -> Result<Vec<T>> {
        let lines = self.bounded(self.0.store.get(key.as_str())).await?.unwrap_or_default();
        lines.iter().map(|line| self.decode(key, line)).collect()
    }

    /// Whether there is such a record, be it readable or not.
    pub(crate) async fn has<T>(&self, key: &Key<T>) -> Result<bool> {
        match self.bounded(self.0.store.get(key.as_str())).await {
            Err(error) if error.kind() == ErrorKind::Corrupt => Ok(true),
            read => read.map(|entries| entries.is_some()),
        }
    }

    /// The keys below a key that ends with `/`.
    pub(crate) async fn list<T>(&self, prefix: &Key<T>) -> Result<Vec<Key<T>>> {
        let keys = self.bounded(self.0.store.list(prefix.as_str())).await?;
        Ok(keys.into_iter().map(Key::new).collect())
    }

    /// The one-entry records below a key that ends with `/`.
    pub(crate) async fn get_all<T: DeserializeOwned>(&self, prefix: &Key<T>) -> Result<Vec<T>> {
        let (mut keys, mut records) = (self.list(prefix).await?.into_iter().peekable(), Vec::new());
        while keys.peek().is_some() {
            let batch: Vec<_> = keys.by_ref().take(READ_BATCH).collect();
            let read = self.read_batch(batch.iter().map(|key| key.as_str().to_owned()).collect());
            for (key, lines) in batch.iter().zip(read.await?) {
                let entries = lines.iter().map(|line| self.decode(key, line));
                records.extend(entries.collect::<Result<Vec<T>>>()?.pop());
            }
        }
        Ok(records)
    }

    /// A hop to a file thread costs many times what a read does, so many records share one.
    async fn read_batch(&self, keys: Vec<String>) -> Result<Vec<Vec<String>>> {
        let is_worth_a_hop = keys.len() > FEW_RECORDS && !self.0.store.leases_expire();
        let state = self.clone();
        let reads = async move {
            let mut records = Vec::new();
            for key in keys {
                records.push(state.bounded(state.0.store.get(&key)).await?.unwrap_or_default());
            }
            Ok(records)
        };
        match is_worth_a_hop {
            true => self.bounded(self.0.threads.begin(Box::pin(reads))).await?.await,
            false => reads.await,
        }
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

    fn decode<T: DeserializeOwned>(&self, key: &Key<T>, line: &str) -> Result<T> {
        let entry: Versioned<Option<&RawValue>> =
            serde_json::from_str(line).map_err(|error| self.corrupt(key, error))?;
        if entry.v != FORMAT_VERSION {
            return Err(Error::newer_format(self.0.store.locate(key.as_str()), entry.v));
        }
        serde_json::from_str(entry.data.map_or("null", RawValue::get))
            .map_err(|error| self.corrupt(key, error))
    }

    async fn bounded<T>(&self, call: impl Future<Output = Result<T>>) -> Result<T> {
        super::within(self.0.timeout, call).await
    }
}

fn encode<T: Serialize>(data: &T) -> Result<String> {
    let line = serde_json::to_string(&Versioned { v: FORMAT_VERSION, data });
    line.map_err(|error| Error::new(ErrorKind::Store, format!("can't encode a record: {error}")))
}

pub(crate) fn lease_lost(lease: &Lease) -> Error {
    let message =
        format!("the lease {} expired or was taken over; send the request again", lease.name());
    Error::new(ErrorKind::LeaseLost, message)
}
