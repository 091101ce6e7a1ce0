//! A conversation's lease, with the record and the alarm that it guards.

use std::sync::{
    Arc, Weak,
    atomic::{AtomicBool, AtomicU64, Ordering},
};

use tokio::sync::{Mutex, OwnedMutexGuard};
use tokio_util::sync::CancellationToken;

use crate::{
    store::state::{LeaseGuard, keys, records::ConversationRecord},
    types::{
        error::{Error, ErrorKind, Result},
        ids::ConversationAddress,
    },
    util::boxed,
    waiting::{Backlog, alarm::Alarm},
};

/// The right to run and change one conversation. The lease lasts as long as any clone does.
#[derive(Clone, Debug)]
pub(crate) struct ConversationLease(Arc<Owned>);

/// A way to the lease that doesn't keep it.
pub(crate) type SharedLease = Weak<Owned>;

#[derive(Debug)]
pub(crate) struct Owned {
    address: ConversationAddress,
    lease: LeaseGuard,
    backlog: Arc<Backlog>,
    /// Whether the alarm for its journals may be stored.
    has_alarm: AtomicBool,
    record: Arc<Mutex<Option<ConversationRecord>>>,
    /// Counts the times that a journal may have been left with no running turn to settle it.
    /// Recovery is due while this exceeds `recovered`.
    orphaned: AtomicU64,
    /// The value that `orphaned` had when the last successful recovery began.
    recovered: AtomicU64,
    /// Set once a turn is left to resume from its journal. No turn may run before it does, so none
    /// runs under this grant of the lease any more.
    suspended: CancellationToken,
}

impl ConversationLease {
    pub(super) async fn new(
        backlog: &Arc<Backlog>,
        address: &ConversationAddress,
        lease: LeaseGuard,
    ) -> Result<Self> {
        let record = Arc::new(Mutex::new(backlog.state.get(&keys::conversation(address)).await?));
        Ok(Self(Arc::new(Owned {
            address: address.clone(),
            lease,
            backlog: Arc::clone(backlog),
            has_alarm: false.into(),
            record,
            // Start with recovery due, since the lease's last holder may have left journals.
            orphaned: 1.into(),
            recovered: 0.into(),
            suspended: CancellationToken::new(),
        })))
    }

    pub(crate) fn share(&self) -> SharedLease {
        Arc::downgrade(&self.0)
    }

    pub(crate) fn from_shared(shared: &SharedLease) -> Option<Self> {
        shared.upgrade().filter(|owned| !owned.suspended.is_cancelled()).map(Self)
    }

    pub(crate) fn address(&self) -> &ConversationAddress {
        &self.0.address
    }

    pub(crate) fn lease(&self) -> &LeaseGuard {
        &self.0.lease
    }

    /// Stores the alarm by which a turn is found if it is cut off. It comes before the journal, and
    /// goes when the lease is released with no journal left.
    pub(super) async fn set_alarm(&self) -> Result<()> {
        self.expect_alarm();
        self.0.backlog.store_alarm(&self.0.lease, &self.0.alarm()).await
    }

    /// Before a journal is stored that no turn of this runtime looks after.
    pub(crate) async fn leave_for_recovery(&self) -> Result<()> {
        self.set_alarm().await.map(|()| self.note_orphan())
    }

    pub(super) fn expect_alarm(&self) {
        self.0.has_alarm.store(true, Ordering::SeqCst);
    }

    pub(super) fn suspend(&self) {
        self.0.suspended.cancel();
    }

    pub(super) async fn suspended(&self) -> Error {
        self.0.suspended.cancelled().await;
        suspension()
    }

    pub(crate) fn is_suspended(&self) -> bool {
        self.0.suspended.is_cancelled()
    }

    pub(super) fn check_not_suspended(&self) -> Result<()> {
        if self.is_suspended() { Err(suspension()) } else { Ok(()) }
    }

    pub(super) fn has_orphans(&self) -> bool {
        self.0.has_orphans()
    }

    pub(super) fn note_orphan(&self) {
        self.0.orphaned.fetch_add(1, Ordering::SeqCst);
        if self.0.has_alarm.load(Ordering::SeqCst) {
            self.0.backlog.ring_after_pause(self.0.alarm());
        }
    }

    /// Returns a closure to call once recovery has succeeded. It clears only the orphans noted so
    /// far, so one that is noted during the recovery gets another.
    pub(super) fn begin_recovery(&self) -> impl FnOnce() {
        let orphaned = self.0.orphaned.load(Ordering::SeqCst);
        move || self.0.recovered.store(orphaned, Ordering::SeqCst)
    }

    /// `None` if the conversation has yet to be created.
    pub(crate) async fn find_record(&self) -> Option<ConversationRecord> {
        self.0.record.lock().await.clone()
    }

    pub(crate) async fn record(&self) -> Result<ConversationRecord> {
        self.find_record()
            .await
            .filter(|record| !record.forgetting)
            .ok_or_else(|| forgotten(&self.0.address))
    }

    /// Changes the record, and stores it if that made a difference.
    pub(crate) async fn update_record(
        &self,
        change: impl FnOnce(&mut ConversationRecord),
    ) -> Result<()> {
        self.write_record(|record| {
            change(record.as_mut().ok_or_else(|| forgotten(&self.0.address))?);
            Ok(())
        })
        .await
    }

    pub(crate) async fn set_record(&self, new: Option<ConversationRecord>) -> Result<()> {
        self.write_record(|record| {
            *record = new;
            Ok(())
        })
        .await
    }

    async fn write_record(
        &self,
        change: impl FnOnce(&mut Option<ConversationRecord>) -> Result<()>,
    ) -> Result<()> {
        let current = Arc::clone(&self.0.record).lock_owned().await;
        let mut changed = current.clone();
        change(&mut changed)?;
        self.replace_record(current, changed).await
    }

    #[boxed]
    async fn replace_record(
        &self,
        mut current: OwnedMutexGuard<Option<ConversationRecord>>,
        changed: Option<ConversationRecord>,
    ) -> Result<()> {
        if changed == *current {
            return Ok(());
        }
        // The write runs in a task that holds the record's lock. If the caller is dropped, the
        // write still finishes before the next one begins, and the cached record is still updated.
        let owned = Arc::clone(&self.0);
        let write = tokio::spawn(async move {
            let key = keys::conversation(&owned.address);
            match &changed {
                Some(record) => owned.lease.put(&key, record).await?,
                None => owned.lease.delete(&key).await?,
            }
            *current = changed;
            Ok(())
        });
        write.await.unwrap_or_else(|_| Err(Error::shut_down()))
    }

    /// Like dropping it, but the last clone returns only once another replica can take over.
    pub(crate) async fn release(self) {
        if let Some(owned) = Arc::into_inner(self.0) {
            if owned.has_alarm.load(Ordering::SeqCst)
                && !owned.has_orphans()
                && !owned.suspended.is_cancelled()
            {
                // If this fails, whoever answers the alarm removes it.
                let _ = owned.backlog.clear_alarm(&owned.lease, &owned.alarm()).await;
            }
            owned.lease.release().await;
        }
    }
}

impl Owned {
    fn alarm(&self) -> Alarm {
        Alarm::of_journals(&self.address.path())
    }

    fn has_orphans(&self) -> bool {
        self.recovered.load(Ordering::SeqCst) < self.orphaned.load(Ordering::SeqCst)
    }
}

fn suspension() -> Error {
    Error::new(ErrorKind::Interrupted, "a turn of the conversation has to resume first; try again")
}

pub(crate) fn forgotten(address: &ConversationAddress) -> Error {
    let message = format!(
        "the conversation {:?} was forgotten or its agent deleted; open it again",
        address.key.as_str()
    );
    Error::new(ErrorKind::NotFound, message)
}
