//! Deleting an agent, so that a deletion that is cut short is finished by the next open.

use serde_json::json;

use crate::{
    bound::Core,
    conversation::manage::purge,
    error::{ErrorKind, Result},
    ids::AgentAddress,
    state::{
        IdentityLease,
        keys::{self, HEADS, PENDING},
        records::AgentRecord,
    },
};

/// Says whether there was such an agent.
pub(crate) async fn delete(core: &Core, address: &AgentAddress) -> Result<bool> {
    let lease = core.state().identity_lease(address).await?;
    let Some(mut record) = core.state().get(&keys::agent(address)).await? else { return Ok(false) };
    record.deleting = true;
    lease.0.put(&keys::agent(address), &record).await?;
    finish(core, &lease, &record).await?;
    lease.release().await;
    Ok(true)
}

pub(super) async fn finish(core: &Core, lease: &IdentityLease, record: &AgentRecord) -> Result<()> {
    let AgentRecord { address, letta_id, .. } = record;
    for head in core.state().get_all(&HEADS.of_agent(address)).await? {
        let lane = core.services.lane(&head.address);
        let mut desk = lane.desk().await;
        let owner = lane.claim_for_removal(&mut desk).await?;
        purge(&core.services, &lane, owner).await?;
    }
    match core.link.request(json!({"type": "agent_delete", "agent_id": letta_id})).await {
        Err(error) if error.kind() != ErrorKind::NotFound => return Err(error),
        _ => {}
    }
    if let Some(home) = core.link.home() {
        home.purge(letta_id).await?;
    }
    lease.0.delete_all(&PENDING.of_agent(address)).await?;
    lease.0.delete(&keys::agent(address)).await
}
