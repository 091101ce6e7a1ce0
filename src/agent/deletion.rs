//! Deleting an agent, so that a deletion that is cut short is finished by the next open.

use crate::{
    conversation::{inner::RuntimeInner, manage::purge},
    letta::{Link, client::Tagged},
    store::state::{
        IdentityLease,
        keys::{self, CONVERSATIONS, DECIDED, EFFECTS, PARKED, PENDING},
        records::{AgentRecord, Intent},
    },
    turn::Mode,
    types::{
        error::{ErrorKind, Result},
        ids::{AgentAddress, LettaAgentId},
    },
    waiting::mailbox,
};

/// Deletes the agent at `address`, and returns whether there was one.
pub(crate) async fn delete(runtime: &RuntimeInner, address: &AgentAddress) -> Result<bool> {
    let lease = runtime.state().identity_lease(address).await?;
    // An agent whose server isn't here can't be deleted, and must stay whole.
    super::placement::stored(runtime, address).await?;
    mailbox::clear_agent(&runtime.services.backlog, address).await?;
    let Some(mut record) = runtime.state().get(&keys::agent(address)).await? else {
        let was_made = abandon_creation(runtime, &lease, address).await?;
        lease.release().await;
        return Ok(was_made);
    };
    record.deleting = true;
    lease.0.put(&keys::agent(address), &record).await?;
    finish(runtime, &lease, &record).await?;
    lease.release().await;
    Ok(true)
}

pub(super) async fn finish(
    runtime: &RuntimeInner,
    lease: &IdentityLease,
    record: &AgentRecord,
) -> Result<()> {
    let AgentRecord { address, letta_id, duplicates, server, .. } = record;
    let link = runtime.links.named(server.as_deref())?;
    // A fork that was under way during the first pass can add a conversation that the pass didn't
    // list, so there is a second. No new fork begins once the agent is marked as `deleting`.
    for _pass in 0..2 {
        for record in runtime.state().get_all(&CONVERSATIONS.of_agent(address)).await? {
            let queue = &runtime.services.queue(&record.address);
            queue
                .exclusive(Mode::Removal, |owner| async move { purge(link, queue, &owner).await })
                .await?;
        }
    }
    // The intents that remain belong to conversations that were never recorded. An unfinished fork
    // may already have copied a transcript there, which has to go too.
    for intent in runtime.state().list(&PENDING.of_agent(address)).await? {
        if let Some(id) = intent.conversation_path() {
            runtime.services.transcripts.of(id.to_owned(), letta_id).empty().await?;
        }
    }
    remove_from_letta(link, letta_id, duplicates).await?;
    // Those that are damaged belong to no conversation that is known.
    lease.0.delete_all(&PARKED.of_agent(address)).await?;
    lease.0.delete_all(&DECIDED.of_agent(address)).await?;
    lease.0.delete_all(&EFFECTS.of_agent(address)).await?;
    lease.0.delete_all(&PENDING.of_agent(address)).await?;
    lease.0.delete(&keys::agent(address)).await
}

/// Deletes what a creation that was never recorded has made, and says whether it made anything.
async fn abandon_creation(
    runtime: &RuntimeInner,
    lease: &IdentityLease,
    address: &AgentAddress,
) -> Result<bool> {
    let key = keys::agent_intent(address);
    let Some(Intent::Create { tag, server }) = runtime.state().get(&key).await? else {
        return Ok(false);
    };
    let link = runtime.links.named(server.as_deref())?;
    let made = link.connection().await?.find_agent(&tag).await?;
    if let Some(Tagged { oldest, duplicates }) = &made {
        remove_from_letta(link, oldest, duplicates).await?;
    }
    lease.0.delete(&key).await.map(|()| made.is_some())
}

async fn remove_from_letta(link: &Link, agent: &LettaAgentId, duplicates: &[String]) -> Result<()> {
    for id in duplicates.iter().map(|id| id.as_str().into()).chain([agent.clone()]) {
        match link.connection().await?.delete_agent(&id).await {
            Err(error) if error.kind() != ErrorKind::NotFound => return Err(error),
            _ => {}
        }
        if let Some(home) = link.home() {
            home.purge(&id).await?;
        }
    }
    Ok(())
}
