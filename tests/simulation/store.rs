//! A state store in memory, whose leases expire by the simulated clock.

use std::{
    collections::BTreeMap,
    ops::Bound,
    sync::{Mutex, MutexGuard},
    time::Duration,
};

use letta_agent::{Acquired, Error, ErrorKind, Lease, Result, StateStore, async_trait};

use crate::machine::{Machine, now};

#[derive(Debug, Default)]
pub struct MemoryStore(Mutex<Tables>);

#[derive(Debug, Default)]
struct Tables {
    records: BTreeMap<String, Vec<String>>,
    leases: BTreeMap<String, Grant>,
    last_fence: u64,
}

#[derive(Debug)]
struct Grant {
    holder: String,
    fence: u64,
    until: Duration,
}

impl MemoryStore {
    /// The keys of the records that have `text` in them.
    pub fn find(&self, text: &str) -> Vec<String> {
        let tables = self.0.lock().unwrap();
        let has_it = |entries: &[String]| entries.iter().any(|entry| entry.contains(text));
        tables.records.iter().filter(|it| has_it(it.1)).map(|it| it.0.clone()).collect()
    }

    fn under(&self, lease: &Lease) -> Result<MutexGuard<'_, Tables>> {
        let tables = self.0.lock().unwrap();
        match tables.leases.get(lease.name()) {
            Some(grant) if grant.fence == lease.fence() && now() < grant.until => Ok(tables),
            _ => Err(Error::new(ErrorKind::LeaseLost, format!("{} was lost", lease.name()))),
        }
    }
}

#[async_trait]
impl StateStore for MemoryStore {
    async fn acquire(&self, name: &str, holder: &str, ttl: Duration) -> Result<Acquired> {
        let mut tables = self.0.lock().unwrap();
        if let Some(grant) = tables.leases.get(name).filter(|grant| now() < grant.until) {
            return Ok(Acquired::HeldBy(grant.holder.clone()));
        }
        tables.last_fence += 1;
        let fence = tables.last_fence;
        let grant = Grant { holder: holder.to_owned(), fence, until: now() + ttl };
        tables.leases.insert(name.to_owned(), grant);
        Ok(Acquired::Granted(Lease::new(name, fence)))
    }

    async fn renew(&self, lease: &Lease, ttl: Duration) -> Result<()> {
        self.under(lease)?.leases.get_mut(lease.name()).unwrap().until = now() + ttl;
        Ok(())
    }

    async fn release(&self, lease: &Lease) -> Result<()> {
        if let Ok(mut tables) = self.under(lease) {
            tables.leases.remove(lease.name());
        }
        Ok(())
    }

    async fn get(&self, key: &str) -> Result<Option<Vec<String>>> {
        Ok(self.0.lock().unwrap().records.get(key).cloned())
    }

    async fn put(&self, lease: &Lease, key: &str, entry: &str) -> Result<()> {
        self.under(lease)?.records.insert(key.to_owned(), vec![entry.to_owned()]);
        Ok(())
    }

    async fn append(&self, lease: &Lease, key: &str, entry: &str) -> Result<()> {
        self.under(lease)?.records.entry(key.to_owned()).or_default().push(entry.to_owned());
        Ok(())
    }

    async fn list(&self, prefix: &str) -> Result<Vec<String>> {
        let tables = self.0.lock().unwrap();
        let from = tables.records.range::<str, _>((Bound::Included(prefix), Bound::Unbounded));
        Ok(from.map(|it| it.0).take_while(|key| key.starts_with(prefix)).cloned().collect())
    }

    async fn delete(&self, lease: &Lease, key: &str) -> Result<()> {
        self.under(lease)?.records.remove(key);
        Ok(())
    }
}

#[test]
fn the_memory_store_conforms() {
    let store = MemoryStore::default();
    let check = letta_agent::testing::check_state_store(&store);
    Machine::new(Duration::ZERO, 0, || None).block_on(check);
}
