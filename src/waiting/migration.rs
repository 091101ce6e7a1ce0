//! Brings a store of format version 1 up to date, once.
//!
//! That version had no alarms for journals and parked calls. Each step here is safe to repeat, and
//! the record that says that all are done comes last, so the next start finishes one that was cut
//! short. Other records stay as they are, and are upgraded as they are read.

use std::collections::BTreeSet;

use futures::future::join_all;

use super::{Backlog, alarm::Alarm, follow_ups};
use crate::{
    store::state::{
        LeaseGuard, State,
        journal::Entry,
        keys::{self, AGENTS, DECIDED, INTENT_NAME, Key, PARKED, PENDING},
        records::{AgentRecord, Format},
    },
    types::{
        error::{ErrorKind, Result},
        ids::random_id,
    },
};

/// How many records are written side by side, so that they share the wait for the disk.
const BATCH: usize = 16;

/// Returns the store's id.
pub(crate) async fn run(backlog: &Backlog) -> Result<String> {
    let state = &backlog.state;
    if let Some(format) = state.get(&keys::format()).await? {
        return Ok(format.id);
    }
    let lease = state.lease("migration", "the upgrade of the store").await?;
    let migrated = match state.get(&keys::format()).await? {
        Some(format) => Ok(format.id),
        None => migrate(backlog, &lease).await,
    };
    lease.release().await;
    match migrated {
        // Such a store is left as it is, and whoever uses one of its records gets the error.
        Err(error) if error.kind() == ErrorKind::NewerFormat => Ok(random_id()),
        migrated => migrated,
    }
}

async fn migrate(backlog: &Backlog, lease: &LeaseGuard) -> Result<String> {
    let state = &backlog.state;
    // Once its record has the new version, an older release refuses the agent, and so can't give it
    // work that has no alarm.
    for keys in state.list(&AGENTS.all()).await?.chunks(BATCH) {
        side_by_side(keys.iter().map(|key| rewrite_agent(state, key))).await?;
    }
    let journals = state.list(&PENDING.all()).await?;
    let mut alarms: Vec<_> =
        conversations_of(&journals).into_iter().map(Alarm::of_journals).collect();
    for key in state.list(&PARKED.all()).await? {
        let Some(parked) = state.get_unless_damaged(&key).await? else { continue };
        alarms.extend(match state.has(&DECIDED.named(&parked.address.agent, &parked.id)).await? {
            true => Some(follow_ups::at_once(&parked)),
            false => follow_ups::undecided(&parked),
        });
    }
    for alarms in alarms.chunks(BATCH) {
        side_by_side(alarms.iter().map(|alarm| backlog.store_alarm(lease, alarm))).await?;
    }
    let format = Format { id: random_id() };
    lease.put(&keys::format(), &format).await.map(|()| format.id)
}

/// Waits for all of them before it returns an error, so that no write lands after a failed start.
async fn side_by_side(
    writes: impl Iterator<Item = impl Future<Output = Result<()>>>,
) -> Result<()> {
    join_all(writes).await.into_iter().collect()
}

async fn rewrite_agent(state: &State, key: &Key<AgentRecord>) -> Result<()> {
    let Some(AgentRecord { address, .. }) = state.get_unless_damaged(key).await? else {
        return Ok(());
    };
    let lease = state.identity_lease(&address).await?;
    if let Some(record) = state.get(key).await? {
        lease.0.put(key, &record).await?;
    }
    lease.release().await;
    Ok(())
}

fn conversations_of(journals: &[Key<Entry>]) -> BTreeSet<&str> {
    journals
        .iter()
        .filter(|key| key.name() != INTENT_NAME)
        .filter_map(Key::conversation_path)
        .collect()
}
