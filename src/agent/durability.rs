//! Keeps an agent's files on a private server safe from a power cut, and mends its memory.

use std::time::SystemTime;

use crate::{
    conversation::inner::AgentInner,
    letta::{Link, process::repair::Repair},
    store::state::keys,
    types::{error::Result, ids::LettaAgentId},
    util::sync::lock,
};

/// Flushes the agent's record in Letta, and keeps a copy of it. This comes before the crate's own
/// record says that the agent exists or has changed.
pub(super) async fn keep_record(link: &Link, agent: &LettaAgentId) -> Result<()> {
    let agent = agent.clone();
    link.repair(move |repair| repair.keep_agent(&agent)).await.map(drop)
}

/// The same for an agent that was just created or adopted, with all of its memory.
pub(super) async fn keep_new(link: &Link, agent: &LettaAgentId) -> Result<()> {
    let id = agent.clone();
    link.repair(move |repair| repair.sync_memory(&id, SystemTime::UNIX_EPOCH)).await?;
    keep_record(link, agent).await
}

/// Checks the agent's files when it is first opened in this runtime. A power cut restarts the host
/// too, so no handle of the agent can exist before that.
pub(super) async fn secure(inner: &AgentInner) -> Result<()> {
    let (runtime, link, agent) = (&inner.runtime, &inner.link, &inner.letta_id);
    let is_checked = || lock(&runtime.checked_memories).contains(agent);
    if is_checked() {
        return Ok(());
    }
    let Some(repair) = link.repair(|repair| Ok(Repair::clone(repair))).await? else {
        return Ok(());
    };
    let lease = inner.state().identity_lease(&inner.address).await?;
    if !is_checked() {
        let mut record = inner.record().await?;
        keep_record(link, agent).await?;
        let healed = match inner.connection().await?.retrieve_agent(agent).await?.has_memfs() {
            true => repair.heal_memory(agent).await,
            false => Ok(false),
        };
        if healed != Ok(false) {
            // Each conversation then compiles its prompt again, from the memory as it is now.
            record.end_prompt_change();
            lease.0.put(&keys::agent(&inner.address), &record).await?;
        }
        healed?;
        lock(&runtime.checked_memories).insert(agent.clone());
    }
    lease.release().await;
    Ok(())
}
