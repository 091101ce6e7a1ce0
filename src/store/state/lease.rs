//! Holding a lease: waiting for it, renewing it, writing under it and giving it back.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use async_trait::async_trait;
use futures::future::BoxFuture;
use serde::Serialize;
use tokio::{
    sync::{OwnedMutexGuard, watch},
    task::JoinHandle,
    time::{Instant, sleep, timeout, timeout_at},
};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::{Acquired, Lease, Shared, State, encode, keys::Key, lease_lost};
use crate::{
    letta::{DialLock, connection::Connection},
    types::{
        error::{Error, ErrorKind, Result},
        ids::AgentAddress,
        time::{FOREVER, after},
    },
    util::boxed,
};

const POLL: Duration = Duration::from_millis(40);

/// A lease that is renewed until it is released or dropped.
#[derive(Debug)]
pub(crate) struct LeaseGuard {
    state: State,
    lease: Lease,
    /// When the lease ends at the earliest, by this machine's clock.
    safe_until: watch::Receiver<Instant>,
    /// Whether a write got no answer, and so may still land on top of a later one.
    in_doubt: AtomicBool,
    stop: DropGuard,
    keeper: JoinHandle<()>,
    #[cfg(feature = "testing")]
    cuts_before: u64,
}

impl State {
    /// Takes a lease, waiting long enough for a dead holder's to expire.
    pub(crate) async fn lease(&self, name: &str, what: &str) -> Result<LeaseGuard> {
        self.lease_within(name, what, self.patience()).await
    }

    pub(crate) fn patience(&self) -> Duration {
        self.0.timeout.saturating_add(self.0.lease_ttl)
    }

    /// Takes a lease unless another runtime has it for longer than `patience`. `what` names it.
    #[boxed]
    pub(crate) async fn lease_within(
        &self,
        name: &str,
        what: &str,
        patience: Duration,
    ) -> Result<LeaseGuard> {
        let give_up = after(patience);
        let turnstile = self.0.turnstiles.get_or_insert(&name.to_owned(), Default::default);
        let Ok(pass) = timeout(patience.max(self.patience()), turnstile.lock_owned()).await else {
            return Err(Error::busy(what, &self.0.holder));
        };
        loop {
            let expiry = self.next_expiry();
            match self.bounded(self.0.store.acquire(name, &self.0.holder, self.0.lease_ttl)).await?
            {
                Acquired::Granted(lease) => return Ok(self.hold(lease, expiry, pass)),
                Acquired::HeldBy(owner) if Instant::now() >= give_up => {
                    return Err(Error::busy(what, &owner));
                }
                Acquired::HeldBy(_) => sleep(POLL).await,
            }
        }
    }

    /// Takes a lease if nobody has it, in this runtime or another. It may be dropped at any point.
    #[boxed]
    pub(crate) async fn try_lease(&self, name: String) -> Result<Option<LeaseGuard>> {
        let Some(pass) = self.keep_runtime_off(&name) else { return Ok(None) };
        let state = self.clone();
        // In a task of its own, a grant that nobody waits for any more is still given back.
        let acquire = tokio::spawn(async move {
            let (expiry, Shared { store, holder, lease_ttl, .. }) =
                (state.next_expiry(), &*state.0);
            Ok(match state.bounded(store.acquire(&name, holder, *lease_ttl)).await? {
                Acquired::Granted(lease) => Some(state.hold(lease, expiry, pass)),
                Acquired::HeldBy(_) => None,
            })
        });
        acquire.await.unwrap_or_else(|_| Err(Error::shut_down()))
    }

    /// Keeps this runtime from taking a lease, unless it has it. Other replicas are not affected.
    pub(crate) fn keep_runtime_off(&self, name: &str) -> Option<OwnedMutexGuard<()>> {
        self.0.turnstiles.get_or_insert(&name.to_owned(), Default::default).try_lock_owned().ok()
    }

    /// When a lease that is granted or renewed now would expire. Call it before asking the store,
    /// so that the local expiry is never later than the store's.
    fn next_expiry(&self) -> Instant {
        after(if self.0.store.leases_expire() { self.0.lease_ttl } else { FOREVER })
    }

    fn hold(&self, lease: Lease, expiry: Instant, pass: OwnedMutexGuard<()>) -> LeaseGuard {
        let (expiry, safe_until) = watch::channel(expiry);
        let stop = CancellationToken::new();
        let (state, kept, stopped) = (self.clone(), lease.clone(), stop.clone());
        let keeper = tokio::spawn(async move {
            stopped.run_until_cancelled(state.renew_while_possible(&kept, &expiry)).await;
            drop(expiry);
            stopped.cancelled().await;
            // If this fails, the lease expires by itself.
            let _ = timeout(state.0.lease_ttl, state.0.store.release(&kept)).await;
            drop(pass);
        });
        LeaseGuard {
            state: self.clone(),
            lease,
            safe_until,
            in_doubt: false.into(),
            stop: stop.drop_guard(),
            keeper,
            #[cfg(feature = "testing")]
            cuts_before: self.0.tripwire.cuts(),
        }
    }

    async fn renew_while_possible(&self, lease: &Lease, expiry: &watch::Sender<Instant>) {
        if !self.0.store.leases_expire() {
            return std::future::pending().await;
        }
        loop {
            sleep(self.0.lease_ttl / 4).await;
            let (current, next) = (*expiry.borrow(), self.next_expiry());
            match timeout_at(current, self.0.store.renew(lease, self.0.lease_ttl)).await {
                Ok(Ok(())) => drop(expiry.send_replace(next)),
                Ok(Err(error))
                    if error.kind() != ErrorKind::LeaseLost && Instant::now() < current =>
                {
                    tracing::warn!(lease = lease.name(), %error, "can't renew a lease");
                }
                _ => return,
            }
        }
    }

    /// The lease that is held while dialling a shared server and while suppressing a replay on it.
    /// A new connection sets off every replay that is half suppressed, so the two must not overlap.
    pub(crate) async fn dial_lease(&self, server: Option<&str>) -> Result<LeaseGuard> {
        let name = server.map_or_else(|| "dial".to_owned(), |server| format!("dial/{server}"));
        self.lease(&name, "the server").await
    }

    pub(crate) async fn identity_lease(&self, agent: &AgentAddress) -> Result<IdentityLease> {
        self.identity_lease_within(agent, self.patience()).await
    }

    pub(crate) async fn identity_lease_within(
        &self,
        agent: &AgentAddress,
        patience: Duration,
    ) -> Result<IdentityLease> {
        let name = format!("identity/{}", agent.path());
        self.lease_within(&name, &format!("the agent {:?}", agent.id), patience)
            .await
            .map(IdentityLease)
    }
}

#[async_trait]
impl DialLock for State {
    async fn hold_during(
        &self,
        server: Option<&str>,
        dial: BoxFuture<'_, Result<Arc<Connection>>>,
    ) -> Result<Arc<Connection>> {
        let lease = self.dial_lease(server).await?;
        let connection = dial.await;
        lease.release().await;
        connection
    }
}

impl LeaseGuard {
    pub(crate) async fn put<T: Serialize>(&self, key: &Key<T>, record: &T) -> Result<()> {
        self.put_all(key, std::slice::from_ref(record)).await
    }

    /// Creates or replaces a record of several entries, in one write.
    pub(crate) async fn put_all<T: Serialize>(&self, key: &Key<T>, entries: &[T]) -> Result<()> {
        let entry = encode(entries)?;
        self.write(key.as_str(), self.state.0.store.put(&self.lease, key.as_str(), &entry)).await
    }

    pub(crate) async fn append<T: Serialize>(&self, key: &Key<T>, entry: &T) -> Result<()> {
        let entry = encode(std::slice::from_ref(entry))?;
        self.write(key.as_str(), self.state.0.store.append(&self.lease, key.as_str(), &entry)).await
    }

    pub(crate) async fn delete<T>(&self, key: &Key<T>) -> Result<()> {
        self.write(key.as_str(), self.state.0.store.delete(&self.lease, key.as_str())).await
    }

    /// Makes a write, unless an earlier one under this lease got no answer. That one could still
    /// land and overwrite this one. The next grant of the lease fences it off, and reads the store
    /// afresh.
    #[cfg_attr(not(feature = "testing"), expect(unused_variables))]
    #[boxed]
    async fn write<'a>(&self, key: &'a str, write: BoxFuture<'a, Result<()>>) -> Result<()> {
        self.check_no_doubt()?;
        #[cfg(feature = "testing")]
        let write = self.state.0.tripwire.around(key, self.cuts_before, write);
        self.state.bounded(write).await.inspect_err(|error| {
            self.in_doubt.fetch_or(error.kind() == ErrorKind::StoreUnavailable, Ordering::SeqCst);
        })
    }

    /// Fails if a write under this lease got no answer, and so may still land.
    pub(crate) fn check_no_doubt(&self) -> Result<()> {
        if self.in_doubt.load(Ordering::SeqCst) {
            let message = "the store left an earlier write unanswered; check its disk or database, \
                           and try again";
            return Err(Error::new(ErrorKind::StoreUnavailable, message));
        }
        Ok(())
    }

    /// Deletes every record below a key that ends with `/`.
    pub(crate) async fn delete_all<T>(&self, prefix: &Key<T>) -> Result<()> {
        for key in self.state.list(prefix).await? {
            self.delete(&key).await?;
        }
        Ok(())
    }

    /// Fails if the lease may have ended. Guards the actions that the store can't fence.
    pub(crate) fn check(&self) -> Result<()> {
        let kept =
            self.safe_until.has_changed().is_ok() && Instant::now() < *self.safe_until.borrow();
        if kept { Ok(()) } else { Err(lease_lost(&self.lease)) }
    }

    /// Resolves when the lease can no longer be renewed.
    pub(crate) async fn lost(&self) -> Error {
        let mut renewals = self.safe_until.clone();
        while renewals.changed().await.is_ok() {}
        lease_lost(&self.lease)
    }

    /// Like dropping it, but returns only once another holder can have it.
    pub(crate) async fn release(self) {
        drop(self.stop);
        let _ = self.keeper.await;
    }
}

/// The sole right to create an agent or change its definition or memory, across all replicas.
///
/// The crate takes it for each such change. A host can [hold it](crate::Agent::identity_lease) to
/// keep an agent still, for instance while it backs up its memory. Dropping it releases it.
#[derive(Debug)]
#[must_use = "dropping the lease releases it"]
pub struct IdentityLease(pub(crate) LeaseGuard);

impl IdentityLease {
    /// The number that tells this grant from earlier and later ones.
    pub fn fence(&self) -> u64 {
        self.0.lease.fence()
    }

    /// Whether the lease still stands. It ends by itself when its store can't be reached.
    pub fn is_held(&self) -> bool {
        self.0.check().is_ok()
    }

    /// Releases the lease, and returns once someone else can have it.
    pub async fn release(self) {
        self.0.release().await;
    }
}
