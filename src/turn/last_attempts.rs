//! Lets only one turn at a time make its last attempt.
//!
//! A turn that kills its host takes all running turns with it, and each loses an attempt. By their
//! last, none of them runs beside it, so it alone gives up. Its conversation's later turns wait
//! here too, until one has completed.

use std::sync::Arc;

use tokio::sync::{Mutex, OnceCell, OwnedMutexGuard};

use crate::util::sync::Registry;

#[derive(Debug, Default)]
pub(crate) struct LastAttempts {
    running: Arc<Mutex<()>>,
    /// By the journal of a turn that is no task. Its tasks share its right, since it waits for them.
    rights: Registry<String, OnceCell<OwnedMutexGuard<()>>>,
}

/// The next turn may begin once every clone is dropped.
pub(super) type LastAttempt = Arc<OnceCell<OwnedMutexGuard<()>>>;

impl LastAttempts {
    pub(super) async fn begin(&self, journal: String) -> LastAttempt {
        let right = self.rights.get_or_insert(&journal, OnceCell::new);
        right.get_or_init(|| Arc::clone(&self.running).lock_owned()).await;
        right
    }
}
