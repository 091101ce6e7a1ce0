//! Brings a store of format version 1 up to date, once.
//!
//! That version had no alarms for journals and parked calls, and didn't note whose task a conversation
//! is. Each step here is safe to repeat, and the record that says that all are done comes last, so the
//! next start finishes one that was cut short. Other records stay as they are, and are upgraded as they
//! are read.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use futures::future::join_all;

use super::{Backlog, alarm::Alarm, follow_ups};
use crate::{
    store::{
        state::{
            LeaseGuard, State,
            journal::Entry,
            keys::{self, AGENTS, CONVERSATIONS, DECIDED, INTENT_NAME, Key, PARKED, PENDING},
            records::{AgentRecord, ConversationRecord, Format, HandedTask},
        },
        transcript::TimedTranscripts,
    },
    types::{
        error::{ErrorKind, Result},
        ids::random_id,
    },
};

/// How many records are written side by side, so that they share the wait for the disk.
const BATCH: usize = 16;
/// How long a replica waits for another's migration, which may read every transcript.
const PATIENCE: Duration = Duration::from_secs(60 * 60);

/// Returns the store's id.
pub(crate) async fn run(backlog: &Backlog, transcripts: &TimedTranscripts) -> Result<String> {
    let state = &backlog.state;
    if let Some(format) = state.get(&keys::format()).await? {
        return Ok(format.id);
    }
    let lease = state.lease_within("migration", "the upgrade of the store", PATIENCE).await?;
    let migrated = match state.get(&keys::format()).await? {
        Some(format) => Ok(format.id),
        None => migrate(backlog, transcripts, &lease).await,
    };
    lease.release().await;
    match migrated {
        // Such a store is left as it is, and whoever uses one of its records gets the error.
        Err(error) if error.kind() == ErrorKind::NewerFormat => Ok(random_id()),
        migrated => migrated,
    }
}

async fn migrate(
    backlog: &Backlog,
    transcripts: &TimedTranscripts,
    lease: &LeaseGuard,
) -> Result<String> {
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
    note_tasks(state, transcripts, lease).await?;
    let format = Format { id: random_id() };
    lease.put(&keys::format(), &format).await.map(|()| format.id)
}

/// Notes each task below the conversation that gave it, so that it is erased with that.
async fn note_tasks(
    state: &State,
    transcripts: &TimedTranscripts,
    lease: &LeaseGuard,
) -> Result<()> {
    let mut records = Vec::new();
    for keys in state.list(&CONVERSATIONS.all()).await?.chunks(BATCH) {
        for read in join_all(keys.iter().map(|key| state.get(key))).await {
            records.extend(unless_unreadable(read)?);
        }
    }
    // A task's key has its call's, which is the id of the caller's turn, a dash and a number.
    let mut tasks = BTreeMap::<_, BTreeMap<_, Vec<_>>>::new();
    for ConversationRecord { address, .. } in &records {
        let call = address.key.as_str().strip_prefix(HandedTask::KEY_PREFIX);
        if let Some((turn, _)) = call.and_then(|call| call.rsplit_once('-')) {
            let of_tenant = tasks.entry(address.agent.tenant_key()).or_default();
            of_tenant.entry(turn).or_default().push(HandedTask { address: address.clone() });
        }
    }
    // A fork has its source's turns too, and the tasks are the source's.
    let mut callers = Vec::from_iter(&records);
    callers.sort_by_key(|record| record.created);
    for ConversationRecord { address, letta_agent, .. } in callers {
        let of_tenant = tasks.get_mut(&address.agent.tenant_key());
        let Some(unclaimed) = of_tenant.filter(|tasks| !tasks.is_empty()) else { continue };
        let transcript =
            unless_unreadable(transcripts.of(address.path(), letta_agent).read().await)?;
        for turn in transcript.unwrap_or_default().turns {
            for task in unclaimed.remove(turn.id.as_str()).unwrap_or_default() {
                lease.put(&keys::task(address, &task), &task).await?;
            }
        }
    }
    Ok(())
}

/// One conversation that can't be read must not keep the runtime from starting.
fn unless_unreadable<T>(read: Result<Option<T>>) -> Result<Option<T>> {
    match read {
        Err(error)
            if matches!(
                error.kind(),
                ErrorKind::Corrupt | ErrorKind::NewerFormat | ErrorKind::Store
            ) =>
        {
            tracing::warn!(%error, "a conversation can't be read, so erasing it will leave its earlier tasks");
            Ok(None)
        }
        read => read,
    }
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
