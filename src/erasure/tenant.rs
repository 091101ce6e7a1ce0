//! Finds and erases all the agents of one tenant.

use std::collections::BTreeSet;

use crate::{
    agent::deletion,
    conversation::inner::RuntimeInner,
    store::state::{
        State,
        keys::{AGENTS, INBOX, PENDING},
    },
    types::{
        erased::Erased,
        error::Result,
        ids::{AgentAddress, TenantKey, definition_in, is_of_tenant},
    },
};

/// The paths of all agents, with those that so far have only waiting inputs or a creation.
pub(crate) async fn agent_paths(state: &State) -> Result<BTreeSet<String>> {
    let agent_in = |path: &str| path.split('/').next().unwrap_or(path).to_owned();
    let mut paths = BTreeSet::from_iter(
        state.list(&AGENTS.all()).await?.iter().map(|key| agent_in(key.path())),
    );
    for requests in [INBOX.all(), INBOX.all().held()] {
        paths.extend(state.list(&requests).await?.iter().map(|key| agent_in(key.path())));
    }
    paths.extend(state.list(&PENDING.all()).await?.iter().map(|key| agent_in(key.path())));
    Ok(paths)
}

pub(crate) async fn agents_of(state: &State, tenant: &TenantKey) -> Result<Vec<AgentAddress>> {
    let own = agent_paths(state).await?.into_iter().filter(|path| is_of_tenant(path, tenant));
    Ok(own
        .map(|path| AgentAddress {
            id: definition_in(&path).to_owned(),
            tenant: Some(tenant.clone()),
        })
        .collect())
}

pub(crate) async fn erase(runtime: &RuntimeInner, tenant: &TenantKey) -> Result<Erased> {
    let mut report = Erased::default();
    // A runtime that finishes the deletions after a crash doesn't see to this, so it comes first.
    runtime.services.erase_budgets(tenant.as_str()).await?;
    // A turn that was running in the first round may have handed a task to an agent that was new.
    for _round in 0..2 {
        let addresses = agents_of(runtime.state(), tenant).await?;
        if addresses.is_empty() {
            break;
        }
        let Erased { agents, unreached, .. } = deletion::delete(runtime, addresses).await?;
        report.agents.extend(agents);
        report.unreached.extend(unreached);
    }
    // The turns that were cancelled have been charged since.
    runtime.services.erase_budgets(tenant.as_str()).await?;
    runtime.state().tidy().await.map(|()| report)
}
