//! Stores that add up the time spent in them, which is what recording a turn costs.

use std::{
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use letta_agent::{Acquired, Lease, Result, StateStore, TranscriptStore, async_trait};

#[derive(Clone, Debug, Default)]
pub struct Stopwatch(Arc<Mutex<Duration>>);

impl Stopwatch {
    /// The time since it was last taken.
    pub fn take(&self) -> Duration {
        std::mem::take(&mut self.0.lock().unwrap())
    }

    async fn time<T>(&self, call: impl Future<Output = T>) -> T {
        let start = Instant::now();
        let value = call.await;
        *self.0.lock().unwrap() += start.elapsed();
        value
    }
}

#[derive(Debug)]
pub struct Timed<S>(pub S, pub Stopwatch);

#[async_trait]
impl<S: StateStore> StateStore for Timed<S> {
    async fn acquire(&self, name: &str, holder: &str, ttl: Duration) -> Result<Acquired> {
        self.1.time(self.0.acquire(name, holder, ttl)).await
    }

    async fn renew(&self, lease: &Lease, ttl: Duration) -> Result<()> {
        self.1.time(self.0.renew(lease, ttl)).await
    }

    async fn release(&self, lease: &Lease) -> Result<()> {
        self.1.time(self.0.release(lease)).await
    }

    async fn get(&self, key: &str) -> Result<Option<Vec<String>>> {
        self.1.time(self.0.get(key)).await
    }

    async fn put(&self, lease: &Lease, key: &str, entry: &str) -> Result<()> {
        self.1.time(self.0.put(lease, key, entry)).await
    }

    async fn append(&self, lease: &Lease, key: &str, entry: &str) -> Result<()> {
        self.1.time(self.0.append(lease, key, entry)).await
    }

    async fn list(&self, prefix: &str) -> Result<Vec<String>> {
        self.1.time(self.0.list(prefix)).await
    }

    async fn delete(&self, lease: &Lease, key: &str) -> Result<()> {
        self.1.time(self.0.delete(lease, key)).await
    }

    fn leases_expire(&self) -> bool {
        self.0.leases_expire()
    }

    async fn close(&self) -> Result<()> {
        self.0.close().await
    }
}

#[async_trait]
impl<S: TranscriptStore> TranscriptStore for Timed<S> {
    async fn load(&self, id: &str) -> Result<Option<Vec<String>>> {
        self.1.time(self.0.load(id)).await
    }

    async fn header(&self, id: &str) -> Result<Option<String>> {
        self.1.time(self.0.header(id)).await
    }

    async fn save(&self, id: &str, lines: &[String]) -> Result<()> {
        self.1.time(self.0.save(id, lines)).await
    }

    async fn append(&self, id: &str, header: &str, line: &str) -> Result<()> {
        self.1.time(self.0.append(id, header, line)).await
    }

    async fn mark_in_flight(&self, id: &str, header: &str, line: &str) -> Result<()> {
        self.1.time(self.0.mark_in_flight(id, header, line)).await
    }

    async fn list(&self, prefix: &str) -> Result<Vec<String>> {
        self.1.time(self.0.list(prefix)).await
    }

    async fn delete(&self, id: &str) -> Result<()> {
        self.1.time(self.0.delete(id)).await
    }
}
