//! Chooses the server of an agent that is new, and checks that a server can serve a definition.

use std::sync::Arc;

use crate::{
    conversation::inner::RuntimeInner,
    definition::Definition,
    letta::{Link, model::check_models},
    store::state::records::AgentRecord,
    types::{
        error::{Error, ErrorKind, Result},
        ids::LettaAgentId,
    },
    util::boxed,
};

/// The next server that is up and can serve the definition. Unless it `needs_model`, one whose
/// provider is down will do if there is no other.
pub(super) async fn choose<'a>(
    runtime: &'a RuntimeInner,
    definition: &Definition,
    needs_model: bool,
) -> Result<&'a Arc<Link>> {
    let (mut refusal, mut will_do) = (None, None);
    for link in runtime.copies.links.in_turn() {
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
    let (up, down): (Vec<_>, Vec<_>) = runtime.copies.links.all().partition(|link| link.is_up());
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
#[boxed]
pub(super) async fn check(link: &Link, definition: &Definition, needs_model: bool) -> Result<()> {
    check_builtins(link, definition)?;
    if needs_model {
        check_models(link, definition.models()).await?;
    }
    for model in definition.models().filter(|_| definition.runs_tools()) {
        link.require_guard(&*link.connection().await?, model).await?;
    }
    Ok(())
}

/// The same for an agent that the store has, which opens while its server or its provider is down.
pub(super) async fn check_stored(
    link: &Link,
    definition: &Definition,
    record: &AgentRecord,
    needs_model: bool,
) -> Result<()> {
    let Some(connection) = link.open_connection() else { return check_builtins(link, definition) };
    let is_provider_down = || {
        record.model.as_ref() == Some(&definition.model)
            && !connection.has_listed_provider_of(&definition.model)
    };
    match check(link, definition, needs_model).await {
        Err(error) if error.kind() == ErrorKind::Disconnected => Ok(()),
        Err(error) if error.is_outage() && is_provider_down() => {
            check(link, definition, false).await
        }
        checked => checked,
    }
}

fn check_builtins(link: &Link, definition: &Definition) -> Result<()> {
    match definition.tools.iter().any(|tool| tool.is_builtin()) {
        true => link.require_trusted_settings("built-in tools"),
        false => Ok(()),
    }
}
