//! Deleting an agent, so that a deletion that is cut short is finished by the next open.

use serde_json::json;

use super::binding::find_by_tag;
use crate::{
    conversation::{inner::Core, manage::purge},
    store::state::{
        IdentityLease,
        keys::{self, HEADS, PENDING},
        records::{AgentRecord, Intent},
    },
    types::{
        error::{ErrorKind, Result},
        ids::{AgentAddress, LettaAgentId},
    },
};

/// Says whether there was such an agent.
pub(crate) async fn delete(core: &Core, address: &AgentAddress) -> Result<bool> {
    let lease = core.state().identity_lease(address).await?;
    let Some(mut record) = core.state().get(&keys::agent(address)).await? else {
        let was_made = abandon_creation(core, &lease, address).await?;
        lease.release().await;
        return Ok(was_made);
    };
    record.deleting = true;
    lease.0.put(&keys::agent(address), &record).await?;
    finish(core, &lease, &record).await?;
    lease.release().await;
    Ok(true)
}

pub(super) async fn finish(core: &Core, lease: &IdentityLease, record: &AgentRecord) -> Result<()> {
    let AgentRecord { address, letta_id, duplicates, .. } = record;
    // The second pass is for the forks that the first waited for. None begins after the mark.
    for _pass in 0..2 {
        for head in core.state().get_all(&HEADS.of_agent(address)).await? {
            let lane = core.services.lane(&head.address);
            let mut desk = lane.desk().await;
            let owner = lane.claim_for_removal(&mut desk).await?;
            purge(&lane, &owner).await?;
            owner.release().await;
        }
    }
    // What is still pending has no conversation, but a fork may have copied a transcript.
    for intent in core.state().list(&PENDING.of_agent(address)).await? {
        if let Some(id) = intent.conversation_path() {
            core.state().bounded(core.services.transcripts.empty(id, letta_id.as_str())).await?;
        }
    }
    remove_from_letta(core, letta_id, duplicates).await?;
    lease.0.delete_all(&PENDING.of_agent(address)).await?;
    lease.0.delete(&keys::agent(address)).await
}

/// Deletes what a creation that was never recorded has made, and says whether it made anything.
async fn abandon_creation(
    core: &Core,
    lease: &IdentityLease,
    address: &AgentAddress,
) -> Result<bool> {
    let key = keys::agent_intent(address);
    let Some(Intent::Create { tag }) = core.state().get(&key).await? else { return Ok(false) };
    let made = find_by_tag(core, &tag).await?;
    if let Some((oldest, duplicates)) = &made {
        remove_from_letta(core, oldest, duplicates).await?;
    }
    lease.0.delete(&key).await.map(|()| made.is_some())
}

async fn remove_from_letta(core: &Core, agent: &LettaAgentId, duplicates: &[String]) -> Result<()> {
    for id in duplicates.iter().map(|id| id.as_str().into()).chain([agent.clone()]) {
        match core.link.request(json!({"type": "agent_delete", "agent_id": id})).await {
            Err(error) if error.kind() != ErrorKind::NotFound => return Err(error),
            _ => {}
        }
        if let Some(home) = core.link.home() {
            home.purge(&id).await?;
        }
    }
    Ok(())
}
