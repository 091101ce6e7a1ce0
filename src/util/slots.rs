//! A cap on work that is under way, such as the turns in flight.

use std::{pin::pin, sync::Arc, time::Duration};

use tokio::sync::{Mutex, OwnedSemaphorePermit, Semaphore};

use super::sync::Registry;

/// Given out to the tenants in turn, except that a turn that has had one goes ahead of those that
/// have not.
#[derive(Debug)]
pub(crate) struct Slots {
    free: Arc<Semaphore>,
    /// New turns line up here, so that only the first of them is in the semaphore's queue.
    newcomers: Mutex<()>,
    /// Before that they line up by tenant, so that each tenant has only one of the newcomers.
    tenants: Registry<String, Mutex<()>>,
}

impl Slots {
    pub(crate) fn new(count: usize) -> Arc<Self> {
        let free = Arc::new(Semaphore::new(count.min(Semaphore::MAX_PERMITS)));
        Arc::new(Self { free, newcomers: Mutex::default(), tenants: Registry::default() })
    }

    pub(crate) async fn take(&self, tenant: String) -> Option<OwnedSemaphorePermit> {
        let line = self.tenants.get_or_insert(&tenant, Mutex::default);
        let _first_of_tenant = line.lock().await;
        let _first_in_line = self.newcomers.lock().await;
        self.take_again().await
    }

    /// Does `work` in a slot. Work that takes longer than `hold` gives the slot back and goes on, so
    /// that work which is stuck holds up no other.
    pub(crate) async fn pace<T>(
        &self,
        tenant: String,
        hold: Duration,
        work: impl Future<Output = T>,
    ) -> T {
        let (slot, mut work) = (self.take(tenant).await, pin!(work));
        let done = tokio::time::timeout(hold, &mut work).await;
        drop(slot);
        match done {
            Ok(done) => done,
            Err(_) => work.await,
        }
    }

    pub(crate) async fn take_again(&self) -> Option<OwnedSemaphorePermit> {
        Arc::clone(&self.free).acquire_owned().await.ok()
    }
}

#[tokio::test(start_paused = true)]
async fn paced_work_takes_turns_unless_it_is_stuck() {
    let (slots, began) = (Slots::new(1), tokio::time::Instant::now());
    let start_of = |seconds| {
        slots.pace(String::new(), Duration::from_secs(5), async move {
            let start = began.elapsed().as_secs();
            tokio::time::sleep(Duration::from_secs(seconds)).await;
            start
        })
    };
    assert_eq!(futures::join!(start_of(2), start_of(60), start_of(1)), (0, 2, 7));
}
