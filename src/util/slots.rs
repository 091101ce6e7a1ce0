//! The cap on turns in flight.

use std::sync::Arc;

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

    pub(crate) async fn take_again(&self) -> Option<OwnedSemaphorePermit> {
        Arc::clone(&self.free).acquire_owned().await.ok()
    }
}
