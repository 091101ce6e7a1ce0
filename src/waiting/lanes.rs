//! The definitions, consumers and open agents whose alarms this runtime answers.

use std::{
    collections::BTreeMap,
    fmt,
    sync::{Arc, Mutex},
};

use futures::future::BoxFuture;
use tokio::sync::Notify;

use super::room::Room;
use crate::{
    definition::AgentDefinition,
    types::{error::Result, ids::AgentAddress, work::Delivery},
    util::sync::{Registry, lock},
};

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
    pub room: Arc<Room>,
    /// For the conversations of agents that have yet to be created, which takes long.
    pub room_for_new: Arc<Room>,
}

/// The definition that an agent was last opened with. It lasts while the agent has a handle or a
/// scheduled alarm.
#[derive(Debug)]
pub(crate) struct OpenAgent {
    pub path: String,
    definition: Mutex<AgentDefinition>,
}

impl OpenAgent {
    pub(crate) fn definition(&self) -> AgentDefinition {
        lock(&self.definition).clone()
    }

    pub(crate) fn redefine(&self, definition: AgentDefinition) {
        let _old = std::mem::replace(&mut *lock(&self.definition), definition);
    }
}

/// Whose alarms are to be looked for now, and not only at the next poll.
#[derive(Debug, Default)]
pub(crate) struct Wanted {
    pub everyone: bool,
    pub agents: BTreeMap<String, Arc<OpenAgent>>,
}

/// By name: a definition's id, or a [consumer's lane](super::outbox::lane).
#[derive(Debug, Default)]
pub(crate) struct Lanes {
    lanes: Mutex<BTreeMap<String, Lane>>,
    opened: Notify,
    agents: Registry<String, OpenAgent>,
    wanted: Mutex<Wanted>,
    has_wanted: Notify,
    /// The models of each definition that has been opened or served, by its id.
    models: Mutex<BTreeMap<String, Vec<String>>>,
}

// Handlers hold host code, which must not be dropped under the lock.
impl Lanes {
    /// Opens a lane, or gives it another handler.
    pub(super) fn open(&self, name: &str, handler: Handler) {
        if let Handler::Serve(definition) = &handler {
            self.note_models(definition);
        }
        let mut lanes = lock(&self.lanes);
        let rooms = lanes.get(name).map(|it| (Arc::clone(&it.room), Arc::clone(&it.room_for_new)));
        let (room, room_for_new) = rooms.unwrap_or_default();
        let _old = lanes.insert(name.to_owned(), Lane { handler, room, room_for_new });
        drop(lanes);
        self.opened.notify_one();
        self.wake_all();
    }

    pub(crate) fn note_models(&self, definition: &AgentDefinition) {
        lock(&self.models)
            .insert(definition.id().to_owned(), definition.0.models().cloned().collect());
    }

    pub(crate) fn models(&self) -> Vec<Vec<String>> {
        lock(&self.models).values().cloned().collect()
    }

    /// Has every agent's alarms that are due answered now.
    pub(crate) fn wake_all(&self) {
        lock(&self.wanted).everyone = true;
        self.has_wanted.notify_one();
    }

    /// Keeps an agent open. `definition` counts only if it wasn't.
    pub(crate) fn hold_agent(
        &self,
        address: &AgentAddress,
        definition: &AgentDefinition,
    ) -> Arc<OpenAgent> {
        let path = address.path();
        let make = || OpenAgent { path: path.clone(), definition: Mutex::new(definition.clone()) };
        self.agents.get_or_insert(&path, make)
    }

    pub(crate) fn open_agent(&self, path: &str) -> Option<Arc<OpenAgent>> {
        self.agents.get(&path.to_owned())
    }

    /// Has the agent's alarms that are due answered now.
    pub(crate) fn wake(&self, agent: &Arc<OpenAgent>) {
        lock(&self.wanted).agents.insert(agent.path.clone(), Arc::clone(agent));
        self.has_wanted.notify_one();
    }

    pub(crate) async fn until_wanted(&self) {
        self.has_wanted.notified().await;
    }

    pub(crate) fn take_wanted(&self) -> Wanted {
        std::mem::take(&mut *lock(&self.wanted))
    }

    /// Whether there is no alarm that this runtime could answer.
    pub(crate) fn is_empty(&self) -> bool {
        lock(&self.lanes).is_empty() && self.agents.is_empty()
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
        self.take_wanted();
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

impl fmt::Debug for Handler {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Serve(definition) => definition.id().fmt(f),
            Self::Consume(_) => f.write_str("Consume"),
        }
    }
}
