//! Checks that a model is on offer, and that its provider is up.

use std::time::Duration;

use super::{Link, connection::http_client};
use crate::{
    types::error::{Error, ErrorKind, Result},
    util::boxed,
};

const PROBE_LIMIT: Duration = Duration::from_secs(5);

/// Fails unless Letta offers one of the models, and each of the others or else nothing at all of its
/// provider's, which is then taken to be down.
pub(crate) async fn check_models(link: &Link, models: impl Iterator<Item = &String>) -> Result<()> {
    let (mut has_one, mut down) = (false, None);
    for model in models {
        match check_model(link, model).await {
            Ok(()) => has_one = true,
            Err(error)
                if error.is_outage() && !link.connection().await?.has_listed_provider_of(model) =>
            {
                down = down.or(Some(error));
            }
            Err(error) => return Err(error),
        }
    }
    down.filter(|_| !has_one).map_or(Ok(()), Err)
}

/// Fails unless Letta offers the model. Letta itself accepts an agent with an unknown model, and
/// only fails its first turn.
#[boxed]
pub(crate) async fn check_model(link: &Link, model: &str) -> Result<()> {
    const SHOWN: usize = 40;
    let connection = link.connection().await?;
    if connection.has_listed(model) {
        return Ok(());
    }
    let mut available = connection.list_models(true).await?;
    if available.iter().any(|listed| listed == model) {
        return Ok(());
    }

    probe_directly(link, model).await?;
    let prefix = model.split('/').next().unwrap_or_default();
    available.sort_by_key(|listed| !listed.starts_with(prefix));
    let more = available.len().saturating_sub(SHOWN);
    available.truncate(SHOWN);
    let offer = match (available.join(", "), more) {
        (none, _) if none.is_empty() => {
            "it offers none; add a `Provider` whose server is reachable and takes its key, or set an API key".to_owned()
        }
        (all, 0) => format!("use one of {all}"),
        (some, more) => format!("use one of {some}, or of the {more} more in `Runtime::models`"),
    };
    Err(Error::new(
        ErrorKind::UnknownModel,
        format!("Letta doesn't offer the model {model:?}: {offer}"),
    ))
}

/// Fails if the model's provider is found to be down: by its gateway, or else from here.
pub(crate) async fn check_provider(link: &Link, model: &str) -> Result<()> {
    let by_gateway = match link.open_connection() {
        Some(connection) => connection.probe_provider(model).await,
        None => None,
    };
    match by_gateway {
        Some(found) => found
            .map_err(|why| Error::new(ErrorKind::ModelUnreachable, format!("its server {why}"))),
        None => probe_directly(link, model).await,
    }
}

/// Letta says nothing of a model server that is down, so this asks it directly. A remote Letta may reach
/// addresses that this machine can't, so for one of those it asks nothing.
async fn probe_directly(link: &Link, model: &str) -> Result<()> {
    let provider = link.providers().iter().rfind(|provider| provider.serves(model));
    let address = provider.filter(|_| link.home().is_some()).and_then(|it| it.base_url.as_ref());
    let Some((address, Ok(url))) = address.map(|it| (it, reqwest::Url::parse(&it.0))) else {
        return Ok(());
    };
    if url.scheme() == "https" && !cfg!(feature = "tls") {
        return Ok(());
    }
    probe(&http_client(&url, PROBE_LIMIT).await?, url).await.map_err(|why| {
        let message =
            format!("the model server at {address} {why}; start it, or correct the provider's URL");
        Error::new(ErrorKind::ModelUnreachable, message)
    })
}

/// Sends no key, so a refusal shows that the server is up. The error says what the server does instead.
pub(crate) async fn probe(client: &reqwest::Client, url: reqwest::Url) -> Result<(), String> {
    match client.get(url).timeout(PROBE_LIMIT).send().await.map(|it| it.status().as_u16()) {
        Ok(status @ (500 | 502..)) => Err(format!("answers with the status {status}")),
        Ok(_) => Ok(()),
        Err(_) => Err("is unreachable".to_owned()),
    }
}
