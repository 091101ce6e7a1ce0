//! The erasures that have begun, by which one that a crash cut short is finished.

use super::state::{
    LeaseGuard, State,
    keys::{self, ERASURES, Key},
    knowledge::{Erasure, LastErasure},
};
use crate::types::{error::Result, ids::random_id};

/// An erasure that this runtime is working on. If it is dropped, any runtime takes it up.
pub(crate) struct PendingErasure {
    pub id: String,
    lease: LeaseGuard,
}

impl PendingErasure {
    pub(crate) async fn begin(state: &State, erasure: &Erasure) -> Result<Self> {
        let id = random_id();
        let lease = state.lease(ERASURES.at(&id).as_str(), "the erasure").await?;
        lease.put(&ERASURES.at(&id), erasure).await?;
        Ok(Self { id, lease })
    }

    /// `None` while somebody is working on it.
    pub(crate) async fn take_up(state: &State, key: &Key<Erasure>) -> Result<Option<Self>> {
        let lease = state.try_lease(key.as_str().to_owned()).await?;
        Ok(lease.map(|lease| Self { id: key.name().to_owned(), lease }))
    }

    /// Has every runtime look for the copies that it has made stale.
    pub(crate) async fn announce(&self) -> Result<()> {
        self.lease.put(&keys::last_erasure(), &LastErasure { id: random_id() }).await
    }

    /// Lets any runtime take it up at once.
    pub(crate) async fn leave(self) {
        self.lease.release().await;
    }

    pub(crate) async fn end(self, announce: bool) -> Result<()> {
        if announce {
            self.announce().await?;
        }
        self.lease.delete(&ERASURES.at(&self.id)).await?;
        self.lease.release().await;
        Ok(())
    }
}
