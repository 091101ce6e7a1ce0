//! Small helpers for sharing state between tasks.

use std::{
    collections::HashMap,
    hash::Hash,
    sync::{Arc, Mutex, MutexGuard, PoisonError, Weak},
    time::Duration,
};

use futures::{FutureExt, future::BoxFuture};
use tokio::sync::oneshot;
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use tracing::Instrument;

use crate::types::error::{Error, Result};

/// Locks a mutex. No host code runs under these locks, so poisoning carries no meaning.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// One shared value per key, for as long as someone uses it.
#[derive(Debug)]
pub(crate) struct Registry<K, V>(Mutex<HashMap<K, Weak<V>>>);

impl<K, V> Default for Registry<K, V> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<K: Clone + Eq + Hash, V> Registry<K, V> {
    pub(crate) fn get(&self, key: &K) -> Option<Arc<V>> {
        lock(&self.0).get(key).and_then(Weak::upgrade)
    }

    pub(crate) fn keys(&self) -> Vec<K> {
        let map = lock(&self.0);
        map.iter()
            .filter(|(_, value)| value.strong_count() > 0)
            .map(|(key, _)| key.clone())
            .collect()
    }

    pub(crate) fn is_empty(&self) -> bool {
        lock(&self.0).values().all(|value| value.strong_count() == 0)
    }

    pub(crate) fn insert(&self, key: &K, value: &Arc<V>) {
        Self::put(&mut lock(&self.0), key, value);
    }

    pub(crate) fn get_or_insert(&self, key: &K, make: impl FnOnce() -> V) -> Arc<V> {
        let mut map = lock(&self.0);
        if let Some(value) = map.get(key).and_then(Weak::upgrade) {
            return value;
        }
        let value = Arc::new(make());
        Self::put(&mut map, key, &value);
        value
    }

    fn put(map: &mut HashMap<K, Weak<V>>, key: &K, value: &Arc<V>) {
        // Sweeping only when the map would grow keeps an insertion constant on average.
        if map.len() == map.capacity() {
            map.retain(|_, value| value.strong_count() > 0);
            let live = map.len();
            map.reserve(live);
        }
        map.insert(key.clone(), Arc::downgrade(value));
    }
}

/// A runtime's own tasks, and the two stages of its shutdown.
#[derive(Clone, Debug, Default)]
pub(crate) struct Tasks {
    tracker: TaskTracker,
    /// No new work is taken.
    pub closing: CancellationToken,
    /// The grace period is over.
    pub aborting: CancellationToken,
}

impl Tasks {
    pub(crate) fn spawn(&self, work: impl Future<Output = ()> + Send + 'static) -> Result<()> {
        self.spawn_boxed(work.in_current_span().boxed())
    }

    /// With a box, Tokio's code for a task is compiled once and not for each caller.
    fn spawn_boxed(&self, work: BoxFuture<'static, ()>) -> Result<()> {
        // Counted before the check, so that a shutdown that has begun can't miss the task.
        let work = self.tracker.track_future(work);
        if self.closing.is_cancelled() {
            return Err(Error::shut_down());
        }
        tokio::spawn(work);
        Ok(())
    }

    /// For work that has to run in order to end in good order.
    pub(crate) fn spawn_while_closing(&self, work: BoxFuture<'static, ()>) {
        self.tracker.spawn(work);
    }

    /// Runs `work` to its end even if the caller stops waiting, so that no change is left half made.
    ///
    /// The work is boxed at once. It can be large, and would be copied along with each caller's future.
    pub(crate) fn finish<T: Send + 'static>(
        &self,
        work: impl Future<Output = Result<T>> + Send + 'static,
    ) -> impl Future<Output = Result<T>> {
        let work = work.boxed();
        async move {
            if self.closing.is_cancelled() {
                return Err(Error::shut_down());
            }
            self.finish_while_closing(work).await
        }
    }

    /// The same for work that a turn in its grace period may still need.
    pub(crate) async fn finish_while_closing<T: Send + 'static>(
        &self,
        work: BoxFuture<'static, Result<T>>,
    ) -> Result<T> {
        let (done, result) = oneshot::channel();
        let work = work.map(|result| drop(done.send(result)));
        self.spawn_while_closing(work.in_current_span().boxed());
        result.await.unwrap_or_else(|_| Err(Error::shut_down()))
    }

    /// Takes no new work, and says whether the rest ended in time.
    pub(crate) async fn drain(&self, limit: Duration) -> bool {
        self.closing.cancel();
        self.tracker.close();
        tokio::time::timeout(limit, self.tracker.wait()).await.is_ok()
    }
}
