//! Which of an agent's conversations have changed since each of its watchers last asked.

use std::{
    collections::BTreeSet,
    sync::{Arc, Mutex, Weak},
};

use tokio::sync::Notify;

use super::Hub;
use crate::{
    types::ids::{AgentAddress, ConversationAddress},
    util::sync::{Registry, lock},
};

/// The feeds of all a runtime's agents and conversations.
#[derive(Debug, Default)]
pub(crate) struct Activities {
    agents: Registry<AgentAddress, Watchers>,
    hubs: Registry<ConversationAddress, Hub>,
}

type Watchers = Mutex<Vec<Weak<Changes>>>;

/// One watcher's unread changes. A conversation is in it once, however often it changed.
#[derive(Debug)]
pub(crate) struct Changes {
    keys: Mutex<BTreeSet<String>>,
    added: Notify,
    _list: Arc<Watchers>,
}

impl Activities {
    /// A hub can outlive its conversation's queue, for a watcher who comes back.
    pub(crate) fn hub(self: &Arc<Self>, address: &ConversationAddress) -> Arc<Hub> {
        self.hubs.get_or_insert(address, || Hub::new(address.clone(), Arc::clone(self)))
    }

    pub(crate) fn watch(&self, agent: &AgentAddress) -> Arc<Changes> {
        let list = self.agents.get_or_insert(agent, Watchers::default);
        let changes =
            Arc::new(Changes { keys: Mutex::default(), added: Notify::new(), _list: list.clone() });
        let mut list = lock(&list);
        list.retain(|watcher| watcher.strong_count() > 0);
        list.push(Arc::downgrade(&changes));
        changes
    }

    pub(super) fn touch(&self, address: &ConversationAddress) {
        let Some(list) = self.agents.get(&address.agent).filter(|_| !address.is_for_dreams())
        else {
            return;
        };
        for changes in lock(&list).iter().filter_map(Weak::upgrade) {
            lock(&changes.keys).insert(address.key.to_string());
            changes.added.notify_one();
        }
    }
}

impl Changes {
    pub(crate) fn take(&self) -> BTreeSet<String> {
        std::mem::take(&mut lock(&self.keys))
    }

    pub(crate) async fn added(&self) {
        self.added.notified().await;
    }
}
