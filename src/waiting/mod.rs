//! The storage of work that waits: inputs, follow-ups, deliveries, and the alarms that wake them.
//!
//! - Whatever has to happen with no caller has a stored alarm, no later than it is due. The alarm is
//!   stored first, and one that finds nothing to do is harmless.
//! - An inbox changes only under its own lease, which is never held while Letta is asked anything.
//! - A request leaves its inbox only once its turn has an outcome. Until then its key makes it safe
//!   to start again.
//! - An outcome is put in the outbox before its journal is dropped.

pub(crate) mod alarm;
pub(crate) mod follow_ups;
pub(crate) mod lanes;
pub(crate) mod mailbox;
pub(crate) mod migration;
pub(crate) mod outbox;
pub(crate) mod pick;
pub(crate) mod removal;
pub(crate) mod room;
pub(crate) mod slot;

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use tokio::sync::mpsc::UnboundedSender;
use tokio_util::sync::CancellationToken;

use self::{
    alarm::{AGENTS_LANE, Alarm, WHOLE},
    lanes::{Handler, Lanes, OpenAgent},
    outbox::Consumers,
};
use crate::{
    store::state::{LeaseGuard, State, waiting::AlarmRecord},
    types::{
        error::{Error, Result},
        ids::{AgentAddress, definition_in},
        time::{self, until},
    },
};

/// How far ahead the scheduler is given the alarms of inboxes and consumers.
pub(crate) const HORIZON: Duration = Duration::from_secs(2);
/// How long a store that has failed is left alone.
const RETRY_PAUSE: Duration = Duration::from_secs(2);

/// A runtime's way to the work that waits in its store.
#[derive(Debug)]
pub(crate) struct Backlog {
    pub state: State,
    pub lanes: Lanes,
    /// A headless runtime has none.
    scheduler: Option<UnboundedSender<Due>>,
    consumers: Consumers,
    closing: CancellationToken,
}

/// An alarm, as the scheduler is given it.
#[derive(Debug)]
pub(crate) struct Due {
    pub alarm: Alarm,
    pub time: SystemTime,
    /// Whether something has changed that an answer which is under way may have missed.
    pub is_news: bool,
    /// The host may have dropped its handles of the agent by the time that the alarm is due.
    _agent: Option<Arc<OpenAgent>>,
}

impl Backlog {
    pub(crate) fn new(
        state: State,
        closing: CancellationToken,
        scheduler: Option<UnboundedSender<Due>>,
    ) -> Arc<Self> {
        let (lanes, consumers) = Default::default();
        Arc::new(Self { state, lanes, scheduler, consumers, closing })
    }

    pub(crate) fn open_lane(&self, name: &str, handler: Handler) -> Result<()> {
        self.lanes.open(name, handler);
        if self.closing.is_cancelled() {
            self.lanes.close(name);
            return Err(Error::shut_down());
        }
        Ok(())
    }

    /// Whether a turn's outcome is wanted even if its caller has gone.
    pub(crate) async fn wants_outcomes_of(&self, agent: &AgentAddress) -> Result<bool> {
        Ok(self.lanes.served(&agent.id).is_some()
            || !self.consumers.names(&self.state).await?.is_empty())
    }

    /// Stores an alarm, and has this runtime answer it if it can.
    pub(crate) async fn set_alarm(&self, lease: &LeaseGuard, alarm: Alarm) -> Result<()> {
        self.store_alarm(lease, &alarm).await.map(|()| self.ring(alarm))
    }

    pub(crate) async fn store_alarm(&self, lease: &LeaseGuard, alarm: &Alarm) -> Result<()> {
        match self.state.has(&alarm.key()).await? {
            true => Ok(()),
            false => lease.put(&alarm.key(), &AlarmRecord {}).await,
        }
    }

    pub(crate) async fn clear_alarm(&self, lease: &LeaseGuard, alarm: &Alarm) -> Result<()> {
        match self.state.has(&alarm.key()).await? {
            true => lease.delete(&alarm.key()).await,
            false => Ok(()),
        }
    }

    /// Has this runtime answer a stored alarm when it is due, if it can.
    pub(crate) fn ring(&self, alarm: Alarm) {
        self.schedule(alarm.due(), alarm, true);
    }

    /// The same after a write has failed.
    pub(crate) fn ring_after_pause(&self, alarm: Alarm) {
        self.schedule(time::now() + RETRY_PAUSE, alarm, true);
    }

    /// An alarm that is left out here stays in the store, for a later poll or another runtime.
    pub(crate) fn schedule(&self, time: SystemTime, alarm: Alarm, is_news: bool) {
        let mut _agent = None;
        let is_ours = if alarm.lane == AGENTS_LANE {
            _agent = self.lanes.open_agent(alarm.agent());
            // The poll finds the later alarms of a served agent, and those of an open one only for
            // as long as something keeps it open.
            match self.lanes.served(definition_in(&alarm.path)) {
                Some(_) => until(time) <= self.state.lease_ttl().max(RETRY_PAUSE),
                // Some journals can be concluded with no definition.
                None => _agent.is_some() || alarm.name == WHOLE && !self.lanes.is_empty(),
            }
        } else {
            until(time) <= HORIZON && self.lanes.get(&alarm.lane).is_some()
        };
        if let Some(scheduler) = self.scheduler.as_ref().filter(|_| is_ours) {
            let _ = scheduler.send(Due { alarm, time, is_news, _agent });
        }
    }
}
