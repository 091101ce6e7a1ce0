//! The definitions and consumers whose alarms this runtime answers.

use std::{
    collections::BTreeMap,
    fmt,
    sync::{Arc, Mutex},
    time::{Duration, SystemTime},
};

use futures::future::BoxFuture;
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore};

use super::{Backlog, alarm::Alarm};
use crate::{
    definition::AgentDefinition,
    store::state::{LeaseGuard, waiting::Bell},
    types::{
        error::{Error, Result},
        ids::{AgentAddress, ConversationAddress, random_id},
        time::until,
        work::Delivery,
    },
    util::sync::lock,
};

/// How often a lane's alarms are looked through.
pub(crate) const POLL: Duration = Duration::from_secs(1);
/// How far ahead the scheduler is given alarms. Later ones wait in the store alone.
pub(crate) const HORIZON: Duration = Duration::from_secs(2);
/// How many of a lane's conversations are seen to at once.
pub(crate) const ROOM: usize = 512;

/// A host's consumer. Its error is the reason to show in the inventory.
pub(crate) type Consume =
    Arc<dyn Fn(Delivery) -> BoxFuture<'static, Result<(), String>> + Send + Sync>;

#[derive(Clone)]
pub(crate) enum Handler {
    Serve(AgentDefinition),
    Consume(Consume),
}

#[derive(Clone, Debug)]
pub(crate) struct Lane {
    pub handler: Handler,
    pub room: Arc<Semaphore>,
}

/// Work that has to begin at some time, with no help from the host.
#[derive(Debug)]
pub(crate) struct Due {
    pub work: Work,
    pub means: Means,
    pub time: SystemTime,
}

#[derive(Debug)]
pub(crate) enum Means {
    /// The definition is carried here because the host may have dropped all its handles of the
    /// agent by the time that the work is due.
    Agent(AgentAddress, AgentDefinition),
    /// A place in an alarm's lane.
    Lane { _room: OwnedSemaphorePermit },
}

/// The scheduler drops work that equals some that it has already.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Work {
    /// A decision must not wait behind the same approval's expiry, so the two differ.
    FollowUp { approval: String, is_decided: bool },
    /// Recover a conversation's journals. `occasion` keeps a look that is under way, and may be too
    /// early, from standing in for this one.
    Resume { conversation: ConversationAddress, occasion: Option<String> },
    /// See to a conversation's inbox or outbox.
    Answer { alarm: Alarm, occasion: Option<String> },
}

/// By name: a definition's id, or a [consumer's lane](super::outbox::lane).
#[derive(Debug, Default)]
pub(crate) struct Lanes {
    lanes: Mutex<BTreeMap<String, Lane>>,
    opened: Notify,
}

// Handlers hold host code, which must not be dropped under the lock.
impl Lanes {
    /// Opens a lane, or gives it another handler.
    fn open(&self, name: &str, handler: Handler) {
        let mut lanes = lock(&self.lanes);
        let room = lanes.get(name).map(|lane| Arc::clone(&lane.room));
        let room = room.unwrap_or_else(|| Arc::new(Semaphore::new(ROOM)));
        let _old = lanes.insert(name.to_owned(), Lane { handler, room });
        drop(lanes);
        self.opened.notify_one();
    }

    pub(crate) async fn until_opened(&self) {
        self.opened.notified().await;
    }

    pub(crate) async fn until_any(&self) {
        while lock(&self.lanes).is_empty() {
            self.until_opened().await;
        }
    }

    pub(crate) fn close(&self, name: &str) {
        let _old = lock(&self.lanes).remove(name);
    }

    /// A handler may hold the runtime, which would then never be freed.
    pub(crate) fn close_all(&self) {
        let _old = std::mem::take(&mut *lock(&self.lanes));
    }

    pub(crate) fn get(&self, name: &str) -> Option<Lane> {
        lock(&self.lanes).get(name).cloned()
    }

    pub(crate) fn names(&self) -> Vec<String> {
        lock(&self.lanes).keys().cloned().collect()
    }

    pub(crate) fn served(&self, id: &str) -> Option<AgentDefinition> {
        match self.get(id)?.handler {
            Handler::Serve(definition) => Some(definition),
            Handler::Consume(_) => None,
        }
    }
}

impl Backlog {
    pub(crate) fn open_lane(&self, name: &str, handler: Handler) -> Result<()> {
        self.lanes.open(name, handler);
        if self.closing.is_cancelled() {
            self.lanes.close(name);
            return Err(Error::shut_down());
        }
        Ok(())
    }

    /// Stores an alarm, and has this runtime answer it if it can.
    pub(crate) async fn set_alarm(&self, lease: &LeaseGuard, alarm: Alarm) -> Result<()> {
        let key = alarm.key();
        if !self.state.has(&key).await? {
            lease.put(&key, &Bell {}).await?;
        }
        // An answer that is just ending must not stand in for this one.
        let occasion = (alarm.time == 0).then(random_id);
        self.ring(alarm, occasion);
        Ok(())
    }

    /// Gives the scheduler an alarm that is due soon. With no room, a later poll finds it again.
    pub(crate) fn ring(&self, alarm: Alarm, occasion: Option<String>) {
        let time = alarm.due();
        if let Some((scheduler, lane)) = self.due.as_ref().zip(self.lanes.get(&alarm.lane))
            && until(time) <= HORIZON
            && let Ok(room) = lane.room.try_acquire_owned()
        {
            let means = Means::Lane { _room: room };
            let _ = scheduler.send(Due { work: Work::Answer { alarm, occasion }, means, time });
        }
    }
}

impl fmt::Debug for Handler {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Serve(definition) => definition.id().fmt(f),
            Self::Consume(_) => f.write_str("Consume"),
        }
    }
}
