//! What models were sent, where the host has asked to keep that.

use std::time::Duration;

use super::state::{
    LeaseGuard, State,
    keys::{self, Key, REQUESTS},
    operating::expiring_name,
};
use crate::types::{
    error::Result,
    ids::{AgentAddress, ConversationAddress, TurnKey},
    operation::SentRequest,
    time::{self, FOREVER},
};

/// How many of a conversation's turns have their requests kept.
const MAX_TURNS: usize = 10;

/// The records of the conversation's turns, oldest first.
async fn list(state: &State, address: &ConversationAddress) -> Result<Vec<Key<SentRequest>>> {
    let mut keys = state.list(&REQUESTS.of_conversation(address)).await?;
    keys.sort_by(|a, b| a.name().cmp(b.name()));
    Ok(keys)
}

pub(crate) async fn read(
    state: &State,
    address: &ConversationAddress,
    turn: &TurnKey,
) -> Result<Vec<SentRequest>> {
    let (keys, name) = (list(state, address).await?, turn.file_name());
    match keys.iter().rfind(|key| key.name().ends_with(&name) && !key.has_expired()) {
        Some(key) => state.entries(key).await,
        None => Ok(Vec::new()),
    }
}

/// Tells whether the agent has had an erasure between two calls. It is `None` while one is under way.
pub(crate) async fn erasure_mark(state: &State, agent: &AgentAddress) -> Result<Option<String>> {
    let record = state.get(&keys::agent(agent)).await?;
    Ok(record.filter(|it| !it.is_erasing && !it.deleting).map(|it| it.erasure))
}

/// These writes are large. Under a conversation's lease, one that timed out would cost a turn its outcome.
async fn lease(state: &State, agent: &AgentAddress) -> Result<LeaseGuard> {
    state.lease(&format!("requests/{}", agent.path()), "the kept requests").await
}

/// Adds an attempt's requests to those of its turn, unless there has been an erasure since `mark` was read.
pub(crate) async fn add(
    state: &State,
    (address, turn): (&ConversationAddress, &TurnKey),
    sent: Vec<SentRequest>,
    mark: String,
    retention: Duration,
) -> Result<()> {
    let lease = lease(state, &address.agent).await?;
    if sent.is_empty() || erasure_mark(state, &address.agent).await? != Some(mark) {
        return Ok(());
    }
    let mut all = read(state, address, turn).await?;
    all.extend(sent);
    SentRequest::keep_newest(&mut all);
    let (keys, name) = (list(state, address).await?, turn.file_name());
    let (own, others): (Vec<_>, Vec<_>) = keys.iter().partition(|key| key.name().ends_with(&name));
    for key in own.into_iter().chain(others.into_iter().rev().skip(MAX_TURNS - 1)) {
        lease.delete(key).await?;
    }
    let name = expiring_name(time::now() + retention.min(FOREVER), &name);
    lease.put_all(&REQUESTS.at(&format!("{}/{name}", address.path())), &all).await?;
    lease.release().await;
    Ok(())
}

/// Removes those of all the agent's conversations. Any of them can quote its memory or its past.
pub(crate) async fn remove_all(state: &State, agent: &AgentAddress) -> Result<()> {
    let lease = lease(state, agent).await?;
    lease.delete_all(&REQUESTS.of_agent(agent)).await?;
    lease.release().await;
    Ok(())
}
