//! Removes the alarms and the held work of a conversation or an agent that is being erased.

use std::{collections::BTreeSet, sync::Arc};

use super::{Backlog, alarm::Alarm, mailbox::LockedInbox, outbox};
use crate::{
    store::state::{
        LeaseGuard,
        keys::{ALARMS, INBOX, OUTBOX, PENDING, PROGRESS},
    },
    types::{error::Result, ids::definition_in},
    util::boxed,
};

/// `path` is an agent's or a conversation's. Its turns, calls and deliveries have to be gone.
#[boxed]
pub(crate) async fn clear(backlog: &Arc<Backlog>, lease: &LeaseGuard, path: &str) -> Result<()> {
    let (state, below) = (&backlog.state, format!("{path}/"));
    let is_within = |other: &str| other == path || other.starts_with(&below);
    lease.delete_all(&PENDING.at(&below).held()).await?;
    lease.delete_all(&INBOX.at(&below).held()).await?;
    for key in state.list(&PROGRESS.all().held()).await?.iter().filter(|key| is_within(key.path()))
    {
        lease.delete(key).await?;
    }
    for key in state.list(&OUTBOX.all().held()).await? {
        if outbox::consumer_and_path(&key).is_some_and(|(_, path)| is_within(path)) {
            lease.delete(&key).await?;
        }
    }
    let keys = state.list(&ALARMS.all()).await?;
    let alarms = keys.iter().filter_map(Alarm::read).filter(|alarm| is_within(&alarm.path));
    let (of_inboxes, others): (Vec<_>, Vec<_>) =
        alarms.partition(|it| it.lane == definition_in(path));
    for alarm in others {
        lease.delete(&alarm.key()).await?;
    }
    // An input may have come since, for the next conversation under the key.
    for path in BTreeSet::from_iter(of_inboxes.iter().map(|alarm| &alarm.path)) {
        let inbox = LockedInbox::lock(backlog, path).await?;
        for alarm in of_inboxes.iter().filter(|alarm| alarm.path == *path && inbox.slots.is_empty())
        {
            inbox.lease.delete(&alarm.key()).await?;
        }
        inbox.release().await;
    }
    Ok(())
}
