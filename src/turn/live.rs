//! A conversation's queued and running turns.

use std::{collections::HashMap, sync::Arc};

use tokio::sync::OwnedSemaphorePermit;

use super::feed::Feed;
use crate::types::ids::TurnKey;

/// They are found by their journals' names, so that no step takes longer in a long queue.
#[derive(Debug, Default)]
pub(super) struct LiveTurns {
    turns: HashMap<String, LiveTurn>,
    admitted: u64,
}

#[derive(Debug)]
struct LiveTurn {
    number: u64,
    feed: Arc<Feed>,
    /// Its place among the runtime's turns. A follow-up goes without if there is none.
    _place: Option<OwnedSemaphorePermit>,
}

impl LiveTurns {
    pub(super) fn len(&self) -> usize {
        self.turns.len()
    }

    pub(super) fn add(
        &mut self,
        key: &TurnKey,
        feed: Arc<Feed>,
        place: Option<OwnedSemaphorePermit>,
    ) {
        self.admitted += 1;
        self.turns.insert(key.file_name(), LiveTurn { number: self.admitted, feed, _place: place });
    }

    pub(super) fn get(&self, file_name: &str) -> Option<&Arc<Feed>> {
        self.turns.get(file_name).map(|turn| &turn.feed)
    }

    /// A later turn that has taken the key stays.
    pub(super) fn remove(&mut self, key: &TurnKey, feed: &Arc<Feed>) {
        let name = key.file_name();
        if self.get(&name).is_some_and(|live| Arc::ptr_eq(live, feed)) {
            self.turns.remove(&name);
        }
    }

    pub(super) fn oldest_first(&self) -> impl Iterator<Item = &Arc<Feed>> {
        let mut turns: Vec<_> = self.turns.values().collect();
        turns.sort_unstable_by_key(|turn| turn.number);
        turns.into_iter().map(|turn| &turn.feed)
    }
}

/// How many turns of a runtime are queued or running.
#[derive(Debug, Default)]
pub(crate) struct LiveCount(tokio::sync::watch::Sender<usize>);

/// Counts one turn until it is dropped.
pub(super) struct Counted<'a>(&'a LiveCount);

impl LiveCount {
    pub(super) fn add(&self) -> Counted<'_> {
        self.0.send_modify(|count| *count += 1);
        crate::util::telemetry::add_live_turns(1.0);
        Counted(self)
    }

    pub(crate) async fn until_any(&self) {
        let _ = self.0.subscribe().wait_for(|count| *count > 0).await;
    }
}

impl Drop for Counted<'_> {
    fn drop(&mut self) {
        self.0.0.send_modify(|count| *count -= 1);
        crate::util::telemetry::add_live_turns(-1.0);
    }
}
