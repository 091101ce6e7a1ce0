//! Clears away what an unfinished turn left in Letta.
//!
//! After a restart, Letta queues each unfinished input of its ledger again, and runs it as soon as
//! the conversation is started. After a disconnect, the old turn may still be running.

use std::time::Duration;

use tokio::time::{sleep, timeout};

use super::inner::AgentInner;
use crate::{
    copies::AgentCopy,
    letta::{
        connection::{Attachment, Connection, Route},
        protocol::{
            command::{Outbound, Scope},
            frame::Frame,
            note::CLIENT_ID_PREFIX,
        },
    },
    store::state::records::Health,
    turn::ConversationLease,
    types::{
        error::{Error, ErrorKind, Result},
        limits::Limits,
    },
};

/// Removes the crate's inputs from Letta's queue, and aborts a turn of the crate's that is still
/// running. Returns the conversation's health, which is `Stuck` if it has to go on in a fork.
pub(super) async fn suppress(
    inner: &AgentInner,
    owner: &ConversationLease,
    copy: &AgentCopy,
    route: &mut Route,
    limits: &Limits,
) -> Result<Health> {
    let record = owner.record().await?;
    let (connection, scope) = (&copy.connection, copy.scope(&record.letta_id));
    if record.health == Health::Ready && connection.attachment(&scope).is_some() {
        return Ok(Health::Ready);
    }
    if record.health == Health::Ready && has_empty_queue(connection, &scope, route).await {
        connection.set_attachment(Attachment::unstarted(scope));
        return Ok(Health::Ready);
    }
    let dial = match record.health {
        Health::Ready => None,
        _ => Some(inner.state().dial_lease(copy.link.name()).await?),
    };
    let found = clear_queue(connection, &scope, route).await;
    if let Some(dial) = dial {
        dial.release().await;
    }
    let health = match (record.health, found?) {
        (Health::Stuck, _) => Health::Stuck,
        // The crate's last turn is known to have ended, so a running turn belongs to another client
        // and is left alone.
        (Health::Ready, Found::Idle | Found::Running) => Health::Ready,
        // A turn that a disconnect cancelled looks idle, yet holds back every input until its model
        // speaks again. Only an abort tells the two apart.
        (_, found) => {
            owner.lease().check()?;
            timeout(limits.cancel, abort(connection, &scope, route, found))
                .await
                .unwrap_or(Ok(Health::Stuck))?
        }
    };
    owner.update_record(|record| record.health = health).await?;
    if connection.attachment(&scope).is_none() {
        connection.set_attachment(Attachment::unstarted(scope));
    }
    Ok(health)
}

/// Whether Letta's queue for the conversation is known to be empty. This is faster than `sync`, for
/// which Letta runs git. If Letta doesn't report the queue, the result is `false`.
async fn has_empty_queue(connection: &Connection, scope: &Scope, route: &mut Route) -> bool {
    route.discard_waiting();
    // Ask twice to remove an item that doesn't exist. Letta reports the queue after each response,
    // so the first report has arrived by the time that the second response has.
    let probe = || connection.remove_queued(scope, "none");
    let _ = futures::join!(probe(), probe());
    let waiting = std::iter::from_fn(|| route.waiting_between_turns());
    let mut queues = waiting.filter_map(|frame| match frame {
        Frame::Queue { items } => Some(items),
        _ => None,
    });
    queues.next().is_some_and(|items| items.is_empty())
}

enum Found {
    Idle,
    Running,
    /// A queued input began before it could be removed.
    Replaying,
}

async fn clear_queue(connection: &Connection, scope: &Scope, route: &mut Route) -> Result<Found> {
    route.discard_waiting();
    connection.sync(scope).await?;
    let snapshot = async {
        let (mut status, mut queue) = (None, None);
        while status.is_none() || queue.is_none() {
            match route.next_between_turns().await.ok_or_else(|| connection.cause())? {
                Frame::Status { idle, .. } => status = Some(idle),
                Frame::Queue { items } => queue = Some(items),
                _ => {}
            }
        }
        Ok::<_, Error>((status == Some(true), queue.unwrap_or_default()))
    };
    let (idle, queue) = timeout(connection.request_timeout, snapshot).await.map_err(|_| {
        Error::new(ErrorKind::Timeout, "Letta didn't report the conversation's queue; try again")
    })??;
    let mut found = if idle { Found::Idle } else { Found::Running };
    // While a turn runs, other clients' inputs are simply waiting for it, so only the crate's are
    // removed. With no turn running, everything in the queue is a replay.
    for item in
        queue.iter().filter(|item| idle || item.client_message_id.starts_with(CLIENT_ID_PREFIX))
    {
        match connection.remove_queued(scope, &item.id).await {
            Err(error) if error.is_refusal() => found = Found::Replaying,
            removed => removed?,
        }
    }
    Ok(found)
}

async fn abort(
    connection: &Connection,
    scope: &Scope,
    route: &mut Route,
    found: Found,
) -> Result<Health> {
    // Letta reports a missed abort both for a turn that is about to begin and for one that has just
    // ended. So the abort is repeated, and this many misses are taken to mean that it has ended.
    const MISSES_THAT_MEAN_IDLE: u32 = 20;
    let mut misses = 0;
    connection.send_in_turn(scope, Outbound::Abort);
    while misses < MISSES_THAT_MEAN_IDLE {
        match route.next_between_turns().await.ok_or_else(|| connection.cause())? {
            Frame::Finished { .. } => break,
            // A miss proves that a conversation that looked idle is.
            Frame::AbortMissed if matches!(found, Found::Idle) => break,
            Frame::AbortMissed => {
                misses += 1;
                sleep(Duration::from_millis(50)).await;
                connection.send_in_turn(scope, Outbound::Abort);
            }
            _ => {}
        }
    }
    Ok(Health::Ready)
}
