//! Finds the server of an agent, or chooses one for an agent that is new.

use std::sync::Arc;

use crate::{
    conversation::inner::RuntimeInner,
    definition::Definition,
    letta::{Link, model::check_models},
    store::state::{keys, records::Intent},
    types::{
        error::{Error, ErrorKind, Result},
        ids::{AgentAddress, LettaAgentId},
    },
};

/// The server that the store has for the agent: in its record, or in the intent of a creation that
/// may have reached that server. It can change unless the identity lease is held.
pub(super) async fn stored<'a>(
    runtime: &'a RuntimeInner,
    address: &AgentAddress,
) -> Result<Option<&'a Arc<Link>>> {
    let name = match runtime.state().get(&keys::agent(address)).await? {
        Some(record) => record.server,
        None => match runtime.state().get(&keys::agent_intent(address)).await? {
            Some(Intent::Create { server, .. }) => server,
            _ => return Ok(None),
        },
    };
    runtime.links.named(name.as_deref()).map(Some)
}

/// The next server that is up and can serve the definition. Unless it `needs_model`, one whose
/// provider is down will do if there is no other.
pub(super) async fn choose<'a>(
    runtime: &'a RuntimeInner,
    definition: &Definition,
    needs_model: bool,
) -> Result<&'a Arc<Link>> {
    let (mut refusal, mut will_do) = (None, None);
    for link in runtime.links.in_turn() {
        match check(link, definition, true).await {
            Ok(()) => return Ok(link),
            Err(error) if error.is_outage() && !needs_model => will_do = will_do.or(Some(link)),
            Err(error) => refusal = refusal.or(Some(error)),
        }
    }
    will_do.ok_or_else(|| refusal.unwrap_or_else(Error::shut_down))
}

/// The server that has this Letta agent. Those that are down are waited for last.
pub(super) async fn find<'a>(
    runtime: &'a RuntimeInner,
    agent: &LettaAgentId,
) -> Result<&'a Arc<Link>> {
    let (up, down): (Vec<_>, Vec<_>) = runtime.links.all().partition(|link| link.is_up());
    let mut failure: Option<Error> = None;
    for link in up.into_iter().chain(down) {
        match async { link.connection().await?.retrieve_agent(agent).await }.await {
            Ok(_) => return Ok(link),
            // It is missing only if every server says so.
            Err(error) => {
                failure = failure.filter(|it| it.kind() != ErrorKind::NotFound).or(Some(error));
            }
        }
    }
    Err(failure.unwrap_or_else(Error::shut_down))
}

/// Fails unless the server can serve the definition.
pub(super) async fn check(link: &Link, definition: &Definition, needs_model: bool) -> Result<()> {
    if definition.tools.iter().any(|tool| tool.is_builtin()) {
        link.require_trusted_settings("built-in tools")?;
    }
    if needs_model {
        check_models(link, definition.models()).await?;
    }
    for model in definition.models().filter(|_| definition.runs_tools()) {
        link.require_guard(&*link.connection().await?, model).await?;
    }
    Ok(())
}
