//! Checks that a model is on offer.

use std::time::Duration;

use super::{Link, connection::http_client, provider::Provider};
use crate::types::error::{Error, ErrorKind, Result};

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
    // Probe the provider only for a server that the runtime started. A remote server may reach
    // addresses that this machine can't, so a probe from here would prove nothing.
    let provider = link.providers().iter().find(|provider| provider.serves(model));
    if let Some(provider) = provider.filter(|_| link.home().is_some()) {
        probe(provider).await?;
    }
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

/// Letta says nothing of a model server that is down, so this asks it directly.
async fn probe(provider: &Provider) -> Result<()> {
    const LIMIT: Duration = Duration::from_secs(5);
    let Some(address) = &provider.base_url else { return Ok(()) };
    let Ok(url) = reqwest::Url::parse(&address.0) else { return Ok(()) };
    if url.scheme() == "https" && !cfg!(feature = "tls") {
        return Ok(());
    }
    match http_client(&url, LIMIT).await?.head(url).timeout(LIMIT).send().await {
        Ok(_) => Ok(()),
        Err(error) => {
            let message = format!(
                "the model server at {address} is unreachable; start it, or correct the provider's URL"
            );
            Err(Error::new(ErrorKind::ModelUnreachable, message).with_source(error.without_url()))
        }
    }
}
