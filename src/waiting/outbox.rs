//! Keeps a copy of each outcome for each consumer.

use std::{
    collections::BTreeSet,
    sync::Mutex,
    time::{Duration, Instant},
};

use serde_json::Value;

use super::{Backlog, alarm::Alarm};
use crate::{
    store::state::{
        LeaseGuard, State,
        keys::{CONSUMERS, Key, OUTBOX},
        records::Settled,
        waiting::{Asked, Undelivered},
    },
    types::{
        error::Result,
        ids::ConversationAddress,
        time::{self, to_micros},
    },
    util::sync::lock,
};

/// How long a replica caches the consumers' names. Adding or removing one waits as long, so that
/// every replica has seen the change.
pub(crate) const CONSUMERS_CACHED_FOR: Duration = Duration::from_secs(1);
/// Ends the name of a record that stands in for a consumer until its deliveries are removed.
pub(crate) const LEAVING: &str = "_leaving";

/// The consumers' names, remembered so that a turn seldom has to ask a database for them.
#[derive(Debug, Default)]
pub(crate) struct Consumers(Mutex<Option<(Instant, Vec<String>)>>);

impl Consumers {
    pub(super) async fn names(&self, state: &State) -> Result<Vec<String>> {
        let asked = Instant::now();
        if let Some((time, names)) = &*lock(&self.0)
            && asked.duration_since(*time) < CONSUMERS_CACHED_FOR
        {
            return Ok(names.clone());
        }
        let mut names = names(state).await?;
        names.retain(|name| !name.ends_with(LEAVING));
        // The file store has its own cache, which is never stale.
        *lock(&self.0) = state.is_shared().then(|| (asked, names.clone()));
        Ok(names)
    }
}

async fn names(state: &State) -> Result<Vec<String>> {
    Ok(state.list(&CONSUMERS.all()).await?.iter().map(|key| key.name().to_owned()).collect())
}

/// No definition's id has an underscore, so the two can't clash.
pub(crate) fn lane(consumer: &str) -> String {
    format!("to_{consumer}")
}

pub(crate) fn consumer_of(lane: &str) -> &str {
    lane.strip_prefix("to_").unwrap_or(lane)
}

pub(crate) fn deliveries(consumer: &str, path: &str) -> Key<Undelivered> {
    OUTBOX.at(&format!("{consumer}/{path}/"))
}

/// A delivery's consumer, and the path of its conversation.
pub(crate) fn consumer_and_path(key: &Key<Undelivered>) -> Option<(&str, &str)> {
    key.path().rsplit_once('/')?.0.split_once('/')
}

/// A delivery's name is its place in its conversation's order, and its turn's id.
pub(crate) fn split_name(name: &str) -> (u64, &str) {
    let (place, turn) = name.split_once('-').unwrap_or_default();
    (u64::from_str_radix(place, 16).unwrap_or_default(), turn)
}

/// Each delivery has its own alarm. A shared one could be removed by the worker that finishes an
/// earlier delivery, just as this one is stored.
pub(crate) fn alarm(consumer: &str, path: &str, place: u64) -> Alarm {
    Alarm { lane: lane(consumer), path: path.to_owned(), time: 0, name: format!("{place:x}") }
}

/// Held to change or remove a conversation's deliveries, but not while a consumer runs.
pub(crate) async fn lease(state: &State, path: &str) -> Result<LeaseGuard> {
    state.lease(&format!("outbox/{path}"), "the conversation's outbox").await
}

/// Stores a delivery of the outcome for each consumer. It is safe to repeat, though an outcome that
/// was acknowledged in between is then delivered again.
pub(crate) async fn post(
    backlog: &Backlog,
    address: &ConversationAddress,
    lease: &LeaseGuard,
    context: &Value,
    asked: impl Fn() -> Asked,
    settled: &Settled,
) -> Result<()> {
    for consumer in backlog.consumers.names(&backlog.state).await? {
        let path = address.path();
        let waiting = backlog.state.list(&deliveries(&consumer, &path)).await?;
        let mut names = waiting.iter().map(|key| split_name(key.name()));
        let after_last = names.clone().next_back().map_or(0, |(place, _)| place.saturating_add(1));
        let known = names.find(|(_, turn)| *turn == settled.id.as_str());
        // A repeat of an acknowledged delivery needs a new place, since the alarm of its old one may be
        // about to go.
        let place = known.map_or(after_last.max(to_micros(time::now())), |(place, _)| place);
        if known.is_none() {
            let delivery = Undelivered {
                origin: address.origin(&settled.outcome.key, context.clone()),
                asked: asked(),
                outcome: settled.outcome.clone(),
                backoff: None,
            };
            let key = OUTBOX.at(&format!("{consumer}/{path}/{place:016x}-{}", settled.id));
            lease.put(&key, &delivery).await?;
            // If the consumer was removed during the write, the removal may have missed this delivery.
            if !backlog.consumers.names(&backlog.state).await?.contains(&consumer) {
                lease.delete(&key).await?;
                continue;
            }
        }
        backlog.set_alarm(lease, alarm(&consumer, &path, place)).await?;
    }
    Ok(())
}

/// The keys of what a conversation has yet to deliver to anyone, and last those that are held.
pub(crate) async fn keys_of(state: &State, path: &str) -> Result<Vec<Key<Undelivered>>> {
    let mut keys = Vec::new();
    for consumer in
        BTreeSet::from_iter(names(state).await?.iter().map(|it| it.trim_end_matches(LEAVING)))
    {
        keys.extend(state.list(&deliveries(consumer, path)).await?);
    }
    let held = state.list(&OUTBOX.all().held()).await?.into_iter();
    keys.extend(held.filter(|key| consumer_and_path(key).is_some_and(|(_, of)| of == path)));
    Ok(keys)
}

/// Removes what a conversation has yet to deliver.
pub(crate) async fn clear(state: &State, path: &str) -> Result<()> {
    for consumer in names(state).await? {
        clear_one(state, consumer.trim_end_matches(LEAVING), path).await?;
    }
    Ok(())
}

/// Removes what waits for a consumer.
pub(crate) async fn clear_consumer(state: &State, consumer: &str) -> Result<()> {
    let keys = state.list(&OUTBOX.at(&format!("{consumer}/"))).await?;
    let paths: BTreeSet<_> =
        keys.iter().filter_map(consumer_and_path).map(|(_, path)| path).collect();
    for path in paths {
        clear_one(state, consumer, path).await?;
    }
    Ok(())
}

async fn clear_one(state: &State, consumer: &str, path: &str) -> Result<()> {
    let lease = lease(state, path).await?;
    lease.delete_all(&deliveries(consumer, path)).await?;
    lease.release().await;
    Ok(())
}
