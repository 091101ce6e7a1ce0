//! Which of an agent's conversations have changed since each of its watchers last asked.

use std::{
    collections::BTreeSet,
    sync::{Arc, Mutex, Weak},
};

use tokio::sync::Notify;

use crate::{
    types::ids::{AgentAddress, ConversationAddress},
    util::sync::{Registry, lock},
};

/// The watchers of all a runtime's agents.
#[derive(Debug, Default)]
pub(crate) struct Activities(Registry<AgentAddress, Watchers>);

type Watchers = Mutex<Vec<Weak<Changes>>>;

/// One watcher's unread changes. A conversation is in it once, however often it changed.
#[derive(Debug)]
pub(crate) struct Changes {
    keys: Mutex<BTreeSet<String>>,
    added: Notify,
    _list: Arc<Watchers>,
}

impl Activities {
    pub(crate) fn watch(&self, agent: &AgentAddress) -> Arc<Changes> {
        let list = self.0.get_or_insert(agent, Watchers::default);
        let changes =
            Arc::new(Changes { keys: Mutex::default(), added: Notify::new(), _list: list.clone() });
        let mut list = lock(&list);
        list.retain(|watcher| watcher.strong_count() > 0);
        list.push(Arc::downgrade(&changes));
        changes
    }

    pub(super) fn touch(&self, address: &ConversationAddress) {
        let Some(list) = self.0.get(&address.agent) else { return };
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
