//! Deletes an agent. Its record is marked first and deleted last, so that one that is cut short is
//! finished by the next open, or by a runtime that finds its erasure.

use crate::{
    conversation::{forget, inner::RuntimeInner},
    letta::client::Tagged,
    recall::remove_vectors,
    store::{
        erasures::PendingErasure,
        memory::Versions,
        state::{
            IdentityLease,
            keys::{
                self, CONTEXTS, CONVERSATIONS, DECIDED, DREAMS, EFFECTS, PARKED, PENDING, QUOTES,
                SPECS, TASKS, VECTORS,
            },
            knowledge::Erasure,
            records::{AgentRecord, Intent},
        },
    },
    turn::{Exclusive, Mode},
    types::{
        erased::Erased,
        error::Result,
        ids::{AgentAddress, LettaAgentId},
    },
    util::boxed,
    waiting::{mailbox, removal},
};

/// Deletes the agents at these addresses. Once the erasure is stored, they go whatever happens.
pub(crate) async fn delete(runtime: &RuntimeInner, addresses: Vec<AgentAddress>) -> Result<Erased> {
    let mut agents = Vec::new();
    for address in addresses {
        let record = runtime.state().get(&keys::agent(&address)).await?;
        // An agent whose only copy is on a server that isn't here can't be deleted, and must stay whole.
        record.iter().try_for_each(|record| runtime.copies.server_of(record).map(drop))?;
        agents.push((address, record.map(|record| record.identity)));
    }
    let pending = PendingErasure::begin(runtime.state(), &Erasure::Agents(agents.clone())).await?;
    // All are marked before any is deleted, so that none can start work in another.
    for (address, _) in &agents {
        mark(runtime, address, |_| true).await?;
    }
    complete(runtime, agents.into_iter().map(|(address, _)| address).collect(), pending).await
}

/// Goes on with a deletion that was cut short. It spares the agents that have been made since.
pub(crate) async fn take_up(
    runtime: &RuntimeInner,
    agents: Vec<(AgentAddress, Option<LettaAgentId>)>,
    pending: PendingErasure,
) -> Result<Erased> {
    for (address, identity) in &agents {
        let is_meant = |found: Option<&AgentRecord>| {
            found.map(|it| &it.identity) == identity.as_ref()
                && !found.is_some_and(|it| it.deleting)
        };
        mark(runtime, address, is_meant).await?;
    }
    complete(runtime, agents.into_iter().map(|(address, _)| address).collect(), pending).await
}

/// Empties the agent's inboxes and marks it as deleted. From then on it takes no turn, and a new input
/// is for the next agent at its address.
async fn mark(
    runtime: &RuntimeInner,
    address: &AgentAddress,
    is_meant: impl FnOnce(Option<&AgentRecord>) -> bool,
) -> Result<()> {
    let (lease, key) = (runtime.state().identity_lease(address).await?, keys::agent(address));
    let record = runtime.state().get(&key).await?;
    if is_meant(record.as_ref()) {
        mailbox::clear_agent(&runtime.services.backlog, address).await?;
        if let Some(record) = record {
            lease.0.put(&key, &AgentRecord { deleting: true, ..record }).await?;
        }
    }
    lease.release().await;
    Ok(())
}

/// Deletes those of the agents that are marked or were never recorded. One that fails spares no other.
#[boxed]
pub(crate) async fn complete(
    runtime: &RuntimeInner,
    addresses: Vec<AgentAddress>,
    pending: PendingErasure,
) -> Result<Erased> {
    let (mut report, mut all) = (Erased::default(), Ok(()));
    for address in addresses {
        match complete_one(runtime, &address).await {
            Ok(Some(unreached)) => {
                report.agents.push(address.id);
                report.unreached.extend(unreached);
            }
            other => all = all.and(other.map(drop)),
        }
    }
    all?;
    pending.end(runtime.copies.has_others()).await?;
    runtime.state().tidy().await.map(|()| report)
}

/// `None` if there was no agent, and otherwise what may be left of it.
async fn complete_one(
    runtime: &RuntimeInner,
    address: &AgentAddress,
) -> Result<Option<Vec<String>>> {
    let lease = runtime.state().identity_lease(address).await?;
    let unreached = match runtime.state().get(&keys::agent(address)).await? {
        Some(record) if record.deleting => Some(finish(runtime, &lease, &record).await?),
        // An open has finished the deletion, and made a new agent.
        Some(_) => Some(Vec::new()),
        None => abandon_creation(runtime, &lease, address).await?.then(Vec::new),
    };
    lease.release().await;
    Ok(unreached)
}

pub(crate) async fn finish(
    runtime: &RuntimeInner,
    lease: &IdentityLease,
    record: &AgentRecord,
) -> Result<Vec<String>> {
    let (address, transcripts) = (&record.address, &runtime.services.transcripts);
    // A fork that was under way during the first pass can add a conversation that the pass didn't
    // list, so there is a second. No new fork begins once the agent is marked as `deleting`.
    for _pass in 0..2 {
        for record in runtime.state().get_all(&CONVERSATIONS.of_agent(address)).await? {
            let queue = &runtime.services.queue(&record.address);
            let purge = |owner: Exclusive| async move {
                forget::purge(queue, &owner).await?;
                forget::delete_record(queue, &owner).await
            };
            queue.exclusive(Mode::Removal, purge).await?;
        }
    }
    // The intents that remain belong to conversations that were never recorded. An unfinished fork
    // may already have copied a transcript there, which has to go too.
    for intent in runtime.state().list(&PENDING.of_agent(address)).await? {
        if let Some(id) = intent.conversation_path() {
            transcripts.of(id.to_owned(), &record.identity).empty().await?;
        }
    }
    transcripts.delete(&address.path()).await?;
    let unreached = runtime.copies.drop_all_of(lease, record).await?;
    delete_the_rest(runtime, lease, address).await?;
    lease.0.delete(&keys::agent(address)).await.map(|()| unreached)
}

/// What belongs to the agent as a whole, and what is too damaged to name its conversation.
#[boxed]
async fn delete_the_rest(
    runtime: &RuntimeInner,
    lease: &IdentityLease,
    address: &AgentAddress,
) -> Result<()> {
    lease.0.delete_all(&PARKED.of_agent(address)).await?;
    lease.0.delete_all(&DECIDED.of_agent(address)).await?;
    lease.0.delete_all(&EFFECTS.of_agent(address)).await?;
    lease.0.delete_all(&CONTEXTS.of_agent(address)).await?;
    lease.0.delete_all(&SPECS.of_agent(address)).await?;
    Versions::of_agent(runtime.state(), address).delete_all().await?;
    remove_vectors(runtime.state(), &address.path()).await?.release().await;
    lease.0.delete_all(&VECTORS.of_agent(address)).await?;
    lease.0.delete_all(&QUOTES.of_agent(address)).await?;
    lease.0.delete_all(&TASKS.of_agent(address)).await?;
    lease.0.delete_all(&DREAMS.of_agent(address)).await?;
    runtime.services.index.forget(&address.path());
    removal::clear(&runtime.services.backlog, &lease.0, &address.path()).await?;
    lease.0.delete_all(&PENDING.of_agent(address)).await?;
    runtime.services.drop_charges_of(address).await
}

/// Deletes what a creation that was never recorded has made, and says whether it made anything.
async fn abandon_creation(
    runtime: &RuntimeInner,
    lease: &IdentityLease,
    address: &AgentAddress,
) -> Result<bool> {
    let mut has_made = false;
    if let Some(Intent::Create { tag, server }) =
        runtime.state().get(&keys::agent_intent(address)).await?
    {
        let link = runtime.copies.links.named(server.as_deref())?;
        if let Some(Tagged { oldest, duplicates }) =
            link.connection().await?.find_agent(&tag).await?
        {
            for id in duplicates.iter().map(|id| id.as_str().into()).chain([oldest]) {
                runtime.copies.remove_from_letta(link, &id).await?;
            }
            has_made = true;
        }
    }
    delete_the_rest(runtime, lease, address).await.map(|()| has_made)
}
