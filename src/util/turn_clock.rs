//! A turn's idle and total limits, and its place among the turns in flight.

use std::{
    sync::{Arc, Mutex, OnceLock},
    time::Duration,
};

use tokio::{
    sync::OwnedSemaphorePermit,
    time::{Instant, sleep},
};

use super::{slots::Slots, sync::lock};
use crate::types::{
    error::{Error, ErrorKind},
    limits::Limits,
};

#[derive(Debug)]
pub(crate) struct Clock {
    slots: Mutex<Arc<Slots>>,
    tenant: OnceLock<String>,
    idle: Duration,
    total: Duration,
    times: Mutex<Times>,
}

#[derive(Debug, Default)]
struct Times {
    /// While the clock runs: the turn's permit among the turns in flight, and when the clock
    /// started.
    running: Option<(OwnedSemaphorePermit, Instant)>,
    used_before: Duration,
    /// Whether the next slot is waited for in the tenant's line, and not ahead of new turns.
    lines_up: bool,
    /// When the turn last made progress. It is `None` while a tool runs, since a tool has a
    /// deadline of its own.
    quiet_since: Option<Instant>,
}

impl Clock {
    pub(crate) fn new(slots: Arc<Slots>, limits: &Limits) -> Self {
        Self {
            slots: Mutex::new(slots),
            tenant: OnceLock::new(),
            idle: limits.idle,
            total: limits.total,
            times: Mutex::default(),
        }
    }

    /// Waits for the turn's first slot, and then starts the clock.
    pub(crate) async fn start(&self, tenant: String) {
        self.run_in(self.slots().take(self.tenant.get_or_init(|| tenant).clone()).await);
    }

    /// The same after a pause.
    pub(crate) async fn run(&self) {
        if self.is_paused() {
            let (slots, lines_up) = (self.slots(), lock(&self.times).lines_up);
            self.run_in(match self.tenant.get().filter(|_| lines_up) {
                Some(tenant) => slots.take(tenant.clone()).await,
                None => slots.take_again().await,
            });
        }
    }

    /// While it is paused: counts from zero again, and lines up for one of these slots as a new turn
    /// does. Otherwise all that one tenant has piled up in an outage would go first.
    pub(crate) fn reset(&self, slots: Arc<Slots>) {
        *lock(&self.slots) = slots;
        let mut times = lock(&self.times);
        (times.used_before, times.lines_up) = (Duration::ZERO, true);
    }

    fn slots(&self) -> Arc<Slots> {
        Arc::clone(&lock(&self.slots))
    }

    fn run_in(&self, slot: Option<OwnedSemaphorePermit>) {
        if let Some(slot) = slot {
            let mut times = lock(&self.times);
            (times.running, times.lines_up) = (Some((slot, Instant::now())), false);
            times.quiet_since = Some(Instant::now());
        }
    }

    /// Stops the clock and gives up the slot, so that a long wait holds up nobody.
    pub(crate) fn pause(&self) {
        let mut times = lock(&self.times);
        if let Some((_, since)) = times.running.take() {
            times.used_before += since.elapsed();
        }
    }

    fn is_paused(&self) -> bool {
        lock(&self.times).running.is_none()
    }

    pub(crate) fn progress(&self, tool_is_running: bool) {
        lock(&self.times).quiet_since = (!tool_is_running).then(Instant::now);
    }

    /// Resolves when a limit is passed.
    pub(crate) async fn expired(&self) -> Error {
        loop {
            let (used, quiet) = {
                let times = lock(&self.times);
                match &times.running {
                    Some((_, since)) => (
                        times.used_before + since.elapsed(),
                        times.quiet_since.map(|since| since.elapsed()).unwrap_or_default(),
                    ),
                    None => (times.used_before, Duration::ZERO),
                }
            };
            let message = if used >= self.total {
                format!("the turn took over {:?}; raise `Limits::total_timeout`", self.total)
            } else if quiet >= self.idle {
                format!("the turn made no progress for {:?}; check Letta and the model", self.idle)
            } else {
                sleep((self.total - used).min(self.idle - quiet).max(Duration::from_millis(10)))
                    .await;
                continue;
            };
            return Error::new(ErrorKind::Timeout, message);
        }
    }
}

#[cfg(test)]
mod tests {
    use futures::{FutureExt, StreamExt, stream::FuturesUnordered};

    use super::*;

    #[tokio::test]
    async fn turns_that_piled_up_in_an_outage_take_turns_with_another_tenants() {
        let slots = Slots::new(1);
        let new = || Clock::new(Arc::clone(&slots), &Limits::default());
        let (waited, running, other) = ([(); 10].map(|()| new()), new(), new());
        for clock in &waited {
            clock.start("ann".into()).await;
            clock.pause();
            clock.reset(Arc::clone(&slots));
        }
        running.start("ann".into()).await;
        let mut line: FuturesUnordered<_> =
            waited.iter().map(|clock| clock.run().map(move |()| clock).boxed()).collect();
        line.push(other.start("bob".into()).map(|()| &other).boxed());
        assert!(line.next().now_or_never().is_none());
        running.pause();
        for _ in 0..2 {
            let next = line.next().await.unwrap();
            if std::ptr::eq(next, &other) {
                return;
            }
            next.pause();
        }
        panic!("bob waits behind ann's whole backlog");
    }
}
