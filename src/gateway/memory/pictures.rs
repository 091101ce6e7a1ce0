//! The pictures that hosts hand over, because Letta would keep them from the model.

use std::{
    collections::HashMap,
    fmt,
    sync::{Arc, Mutex},
    time::Duration,
};

use tokio::{sync::Notify, time::Instant};

use crate::util::sync::lock;

const MAX_BYTES: usize = 256 << 20;
/// A host hands them over again before each turn, but one turn can wait long for a person.
const KEPT_FOR: Duration = Duration::from_secs(24 * 60 * 60);

/// The data URLs of each run of pictures in an input or a result.
type Runs = Arc<Vec<Vec<String>>>;

/// By their holders, with when each was last used.
#[derive(Default)]
pub(crate) struct Pictures {
    held: Mutex<HashMap<String, (Runs, Instant)>>,
    arrival: Notify,
}

impl Pictures {
    /// Makes room by dropping those that have gone unused the longest.
    pub(crate) fn put(&self, holder: String, runs: Vec<Vec<String>>) {
        let mut held = lock(&self.held);
        held.insert(holder, (Arc::new(runs), Instant::now()));
        let mut newest_first: Vec<_> = held.drain().collect();
        newest_first.sort_by_key(|(_, (_, used))| std::cmp::Reverse(*used));
        let mut bytes = 0;
        held.extend(newest_first.into_iter().take_while(|(_, (runs, used))| {
            bytes += runs.iter().flatten().map(String::len).sum::<usize>();
            bytes <= MAX_BYTES && used.elapsed() < KEPT_FOR
        }));
        self.arrival.notify_waiters();
    }

    pub(crate) fn get(&self, holder: &str) -> Option<Runs> {
        let mut held = lock(&self.held);
        let (runs, used) = held.get_mut(holder)?;
        *used = Instant::now();
        Some(Arc::clone(runs))
    }

    /// Waits until a holder's pictures are there.
    pub(crate) async fn arrived(&self, holder: &str) {
        loop {
            let arrival = self.arrival.notified();
            if self.get(holder).is_some() {
                return;
            }
            arrival.await;
        }
    }
}

impl fmt::Debug for Pictures {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pictures").finish_non_exhaustive()
    }
}
