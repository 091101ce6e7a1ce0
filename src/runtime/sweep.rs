//! Removes turn keys, what goes with them, and audit files, once they have been kept long enough.

use std::{
    collections::HashSet,
    sync::Arc,
    time::{Duration, SystemTime},
};

use serde::de::DeserializeOwned;

use crate::{
    store::state::{
        LeaseGuard, State,
        keys::{
            self, ACTIONS, BUDGETS, DECIDED, ERRANDS, Key, PENDING, PROGRESS, REQUESTS, RUNS,
            SETTLED, UNFINISHED,
        },
        records::{RunEntry, Swept},
    },
    tool::parking,
    turn::Services,
    types::{
        budget::UNNAMED,
        error::{ErrorKind, Result},
        ids::short_hash,
        time,
    },
};

const DAY: Duration = Duration::from_secs(24 * 60 * 60);
const UNNAMED_BUDGETS_KEPT_FOR: Duration = DAY.saturating_mul(400);

pub(super) fn start(services: &Arc<Services>, retention: Duration) {
    let (state, interval) = (services.state.clone(), retention.min(DAY));
    tokio::spawn(services.tasks.closing.clone().run_until_cancelled_owned(async move {
        loop {
            let swept = sweep_if_due(&state, retention, interval).await;
            if let Some(error) = swept.err().filter(|error| error.kind() != ErrorKind::Busy) {
                tracing::warn!(%error, "expired turn keys were not removed this time");
            }
            tokio::time::sleep((interval / 4).max(Duration::from_millis(100))).await;
        }
    }));
}

/// Each replica has audit files of its own, so this needs no lease.
pub(super) fn start_on_audit(services: &Arc<Services>, retention: Duration) {
    let audit = services.audit.clone();
    tokio::spawn(services.tasks.closing.clone().run_until_cancelled_owned(async move {
        loop {
            if let Err(error) = audit.remove_older_than(retention).await {
                tracing::warn!(%error, "expired audit files were not removed this time");
            }
            tokio::time::sleep(DAY / 24).await;
        }
    }));
}

fn is_older(time: SystemTime, age: Duration) -> bool {
    time::since(time) >= age
}

async fn sweep_if_due(state: &State, retention: Duration, interval: Duration) -> Result<()> {
    if state.get(&keys::swept()).await?.is_some_and(|last| !is_older(last.time, interval)) {
        return Ok(());
    }
    let lease = state.lease_within("sweep", "the sweep", Duration::ZERO).await?;
    // The cutoff is computed once for the whole sweep. If it moved, a record could expire later in
    // the sweep while an older record that depends on it had already been kept.
    let cutoff = time::now().checked_sub(retention);
    let expired = |time| cutoff.is_some_and(|cutoff| time <= cutoff);
    // Decisions are deleted before the keys of their follow-up turns. If the key went first,
    // resolving the approval again would start a new follow-up and run the call a second time.
    for key in state.list(&DECIDED.all()).await? {
        let Ok(Some(decided)) = state.get(&key).await else { continue };
        let parked = &decided.parked;
        // One that can't be read counts as still parked.
        if expired(decided.time)
            && parking::find(state, &parked.address.agent, &parked.id)
                .await
                .is_ok_and(|it| it.is_none())
        {
            lease.delete(&key).await?;
        }
    }
    // Runs are deleted before the keys of their rounds, or resuming a run could send a round again.
    // A run's age counts from its last entry.
    let mut kept_runs = HashSet::new();
    for key in state.list(&RUNS.all()).await? {
        let entries = match state.entries(&key).await {
            Err(error) if error.is_retryable() => return Err(error),
            read => read.unwrap_or_default(),
        };
        if entries.iter().rev().find_map(RunEntry::time).is_some_and(expired) {
            lease.delete(&key).await?;
        } else {
            kept_runs.extend(entries.first().and_then(RunEntry::round_stem));
        }
    }
    remove(state, &lease, &UNFINISHED.all(), |unfinished| expired(unfinished.time)).await?;
    remove(state, &lease, &ACTIONS.all(), |acted| expired(acted.time)).await?;
    remove_expired(state, &lease, &REQUESTS.all()).await?;
    remove_expired(state, &lease, &ERRANDS.all()).await?;
    // An input can wait for longer than keys are kept, and its budget with it.
    let is_long_unused = |time| expired(time) && is_older(time, UNNAMED_BUDGETS_KEPT_FOR);
    remove(state, &lease, &BUDGETS.at(UNNAMED), |spending| is_long_unused(spending.time)).await?;
    // An outcome is still needed while its journal, its decision, its run or its request is there.
    let mut taken = HashSet::new();
    for key in state.list(&PROGRESS.all()).await? {
        let progress = match state.get(&key).await {
            Err(error) if error.is_retryable() => return Err(error),
            read => read.unwrap_or_default(),
        };
        taken.extend(progress.and_then(|it| it.taken).map(|taken| taken.turn.to_string()));
    }
    let journals = state.list(&PENDING.all()).await?;
    let decisions = state.list(&DECIDED.all()).await?;
    let names: HashSet<_> =
        journals.iter().map(Key::name).chain(decisions.iter().map(Key::name)).collect();
    let is_needed = |key: &str| {
        names.contains(short_hash(key).as_str())
            || taken.contains(key)
            || parking::follows_up(key).is_some_and(|id| names.contains(id))
            || key.rsplit_once('-').is_some_and(|(stem, _)| kept_runs.contains(stem))
    };
    remove(state, &lease, &SETTLED.all(), |settled| {
        expired(settled.time) && !is_needed(&settled.outcome.key)
    })
    .await?;
    lease.put(&keys::swept(), &Swept { time: time::now() }).await?;
    lease.release().await;
    state.tidy().await
}

/// Deletes the records below `prefix` that are due. A record that can't be read is skipped, so that the
/// error surfaces when its conversation is used.
async fn remove<T: DeserializeOwned>(
    state: &State,
    lease: &LeaseGuard,
    prefix: &Key<T>,
    is_due: impl Fn(&T) -> bool,
) -> Result<()> {
    for key in state.list(prefix).await? {
        let is_due =
            state.entries(&key).await.is_ok_and(|entries| entries.first().is_some_and(&is_due));
        if is_due {
            lease.delete(&key).await?;
        }
    }
    Ok(())
}

/// The same for records that have their expiry in their names.
async fn remove_expired<T>(state: &State, lease: &LeaseGuard, prefix: &Key<T>) -> Result<()> {
    for key in state.list(prefix).await?.iter().filter(|key| key.has_expired()) {
        lease.delete(key).await?;
    }
    Ok(())
}
