//! Finds out whether a runtime can serve.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use futures::future::join_all;
use tokio::{
    sync::Mutex,
    time::{Instant, timeout},
};

use super::Runtime;
use crate::{
    letta::{model::check_provider, protocol::catalog::KnownProvider},
    store::state::keys,
    types::{
        error::{Error, ErrorKind, Result},
        operation::Health,
    },
};

const LIMIT: Duration = Duration::from_secs(3);
/// A provider is asked no more often than this, however often the runtime is.
const PROBED_EVERY: Duration = Duration::from_secs(5);

/// When the providers were last asked, and what came of it.
pub(super) type Probes = Mutex<Option<(Instant, BTreeMap<String, Result<()>>)>>;

impl Runtime {
    /// Checks the store, the servers and the providers, for a readiness probe. Each gets three seconds.
    ///
    /// A provider is down if its server doesn't answer, or answers with a server error, when it is asked
    /// for its models. That costs no tokens and uses no key, and is done at most every five seconds. A model
    /// is down too while [turns wait for it](crate::guide::background). So a wrong key shows only in turns, as
    /// does a provider that has no gateway and no URL that this machine can ask.
    ///
    /// ```
    /// # async fn example(runtime: letta_agent::Runtime) {
    /// let status = if runtime.health().await.can_serve { 200 } else { 503 };
    /// # }
    /// ```
    pub async fn health(&self) -> Health {
        let (services, links) = (&self.inner.services, &self.inner.copies.links);
        let definitions = services.backlog.lanes.models();
        let models = BTreeSet::from_iter(definitions.iter().flatten());
        let mut names = BTreeSet::from_iter(models.iter().map(|it| provider_of(it).to_owned()));
        let given = links.first().providers().iter();
        let unused = given.filter(|given| !models.iter().any(|model| given.serves(model)));
        names.extend(unused.map(|given| given.known().map_or(given.id(), |it| it.id).to_owned()));

        let store = async {
            let outages = join_all(models.iter().map(|model| services.outages.of(model)));
            let read = async {
                services.state.has(&keys::format()).await?;
                outages.await.into_iter().collect::<Result<Vec<_>>>()
            };
            within_limit(ErrorKind::StoreUnavailable, read).await
        };
        let (outages, mut providers) = futures::join!(store, self.probe(&names));
        let store = outages.as_ref().map(drop).map_err(Error::clone);
        let outages = BTreeMap::from_iter(models.into_iter().zip(outages.unwrap_or_default()));

        let is_up = |model: &String| {
            providers.get(provider_of(model)).is_none_or(Result::is_ok)
                && outages.get(model).is_none_or(Option::is_none)
        };
        let has_models = match definitions.is_empty() {
            true => providers.is_empty() || providers.values().any(Result::is_ok),
            false => definitions.iter().all(|models| models.iter().any(is_up)),
        };
        for (model, error) in outages.into_iter().filter_map(|(model, it)| Some((model, it?))) {
            providers.insert(provider_of(model).to_owned(), Err(error));
        }
        let servers =
            links.all().map(|link| (link.name().unwrap_or("(first)").to_owned(), link.status()));
        let servers = BTreeMap::from_iter(servers);
        let can_serve = has_models
            && store.is_ok()
            && servers.values().any(Result::is_ok)
            && !services.tasks.closing.is_cancelled();
        Health { can_serve, store, servers, providers }
    }

    async fn probe(&self, providers: &BTreeSet<String>) -> BTreeMap<String, Result<()>> {
        let mut last = self.probes.lock().await;
        let is_fresh = |(time, found): &&(Instant, BTreeMap<_, _>)| {
            time.elapsed() < PROBED_EVERY && found.keys().eq(providers)
        };
        if let Some((_, found)) = last.as_ref().filter(is_fresh) {
            return found.clone();
        }
        let links = &self.inner.copies.links;
        let link = links.all().find(|link| link.is_up()).unwrap_or(links.first());
        let probes = providers.iter().map(async |name| {
            let any_model = format!("{name}/");
            let check = check_provider(link, &any_model);
            (name.clone(), within_limit(ErrorKind::ModelUnreachable, check).await)
        });
        let found = BTreeMap::from_iter(join_all(Vec::from_iter(probes)).await);
        last.insert((Instant::now(), found)).1.clone()
    }
}

fn provider_of(model: &str) -> &str {
    KnownProvider::of_model(model).map_or(model.split('/').next().unwrap_or_default(), |it| it.id)
}

async fn within_limit<T>(kind: ErrorKind, check: impl Future<Output = Result<T>>) -> Result<T> {
    let silent = |_| Error::new(kind, format!("it didn't answer within {LIMIT:?}"));
    timeout(LIMIT, check).await.map_err(silent)?
}
