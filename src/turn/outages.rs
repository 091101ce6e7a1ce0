//! Which models are down or limited, for all turns and all replicas.
//!
//! A turn that finds a model down notes that in its provider's record. Once the pause is over, one turn
//! at a time probes the provider with its own request, and the first answer ends the outage.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
    time::{Duration, SystemTime},
};

use tokio::{
    sync::{Notify, futures::Notified},
    time::Instant,
};

use crate::{
    letta::protocol::failure,
    store::state::{
        State,
        keys::OUTAGES,
        waiting::{Outage, Probe, ProviderHealth},
    },
    types::{
        error::{Error, ErrorKind, Result},
        failure::{ModelFailure, ModelFailureKind},
        ids::{TurnId, short_hash},
        time::{self, until},
    },
    util::sync::lock,
};

/// The longest pause between two probes, unless the provider asks for more.
pub(super) const LONGEST_PAUSE: Duration = Duration::from_secs(25);
/// How long a probe that gets no answer keeps others back. The gateway gives up on a connection sooner.
const PROBE_LIMIT: Duration = Duration::from_secs(35);
/// The longest `Retry-After` that is obeyed in full.
const LONGEST_TOLD: Duration = Duration::from_secs(24 * 60 * 60);
/// How long a record is remembered.
const CACHED_FOR: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub(crate) struct Outages {
    state: State,
    /// By provider. Each is locked while the store is asked, so that all who wait share one read.
    cached: Mutex<HashMap<String, Arc<tokio::sync::Mutex<Cached>>>>,
    changed: Notify,
}

type Cached = Option<(Instant, ProviderHealth)>;

/// Whether a turn may ask a model.
pub(super) enum Access {
    Free,
    /// It may, and has to [report](Outages::report) what came of it.
    Probe,
    /// Not before this time, because of this error.
    Wait(SystemTime, Error),
}

/// What a turn has found out about a model.
pub(super) enum Finding<'a> {
    Up,
    Down(&'a Error),
    Nothing,
}

/// The pause after so many failures. It doubles from a second.
pub(super) fn pause_after(failures: usize) -> Duration {
    LONGEST_PAUSE.min(Duration::from_secs(1 << failures.saturating_sub(1).min(8)))
}

/// How long the provider has asked to be left alone.
pub(super) fn told_pause(error: &Error) -> Option<Duration> {
    Some(error.model_failure()?.retry_after?.clamp(pause_after(1), LONGEST_TOLD))
}

impl Outages {
    pub(crate) fn new(state: State) -> Self {
        Self { state, cached: Mutex::default(), changed: Notify::new() }
    }

    /// Resolves once a turn of this runtime has reported on any model.
    pub(super) fn changed(&self) -> Notified<'_> {
        self.changed.notified()
    }

    pub(super) async fn access(&self, model: &str, turn: &TurnId) -> Result<Access> {
        let (provider, cached) = self.provider_of(model);
        let mut cached = cached.lock().await;
        let access = match cached.as_ref().filter(|(read, _)| read.elapsed() < CACHED_FOR) {
            Some((_, health)) => health.access(model, turn),
            None => {
                let health = self.read(&provider).await?;
                cached.insert((Instant::now(), health)).1.access(model, turn)
            }
        };
        let Access::Probe = access else { return Ok(access) };
        let claim = |health: &mut ProviderHealth| {
            let access = health.access(model, turn);
            if let Access::Probe = access {
                health.probe = Some(Probe { turn: turn.clone(), until: time::now() + PROBE_LIMIT });
            }
            access
        };
        self.change(&provider, &mut cached, claim).await
    }

    /// Why turns wait for the model, if they do. An outage that no turn has probed lately may be long over.
    pub(crate) async fn of(&self, model: &str) -> Result<Option<Error>> {
        let outage = self.read(&self.provider_of(model).0).await?.outages.remove(model);
        Ok(outage.filter(|it| is_ahead(it.retry_at + PROBE_LIMIT, LONGEST_TOLD)).map(|it| it.error))
    }

    /// A failure to store it is only logged, since each turn also pauses after its own failures.
    pub(super) async fn report(&self, model: &str, turn: &TurnId, finding: Finding<'_>) {
        let (provider, cached) = self.provider_of(model);
        let note = |health: &mut ProviderHealth| health.note(model, turn, finding);
        if let Err(error) = self.change(&provider, &mut *cached.lock().await, note).await {
            tracing::warn!(%error, "can't record whether a model is down");
        }
        self.changed.notify_waiters();
    }

    fn provider_of(&self, model: &str) -> (String, Arc<tokio::sync::Mutex<Cached>>) {
        let provider = short_hash(model.split('/').next().unwrap_or_default());
        let cached = Arc::clone(lock(&self.cached).entry(provider.clone()).or_default());
        (provider, cached)
    }

    async fn read(&self, provider: &str) -> Result<ProviderHealth> {
        Ok(self.state.get_unless_damaged(&OUTAGES.at(provider)).await?.unwrap_or_default())
    }

    async fn change<T>(
        &self,
        provider: &str,
        cached: &mut Cached,
        change: impl FnOnce(&mut ProviderHealth) -> T,
    ) -> Result<T> {
        let lease = self.state.lease(&format!("outage/{provider}"), "a provider's record").await?;
        let (key, stored) = (OUTAGES.at(provider), self.read(provider).await?);
        let mut health = stored.clone();
        let done = change(&mut health);
        *cached = None;
        match health.outages.is_empty() {
            _ if health == stored => {}
            true => lease.delete(&key).await?,
            false => lease.put(&key, &health).await?,
        }
        *cached = Some((Instant::now(), health));
        lease.release().await;
        Ok(done)
    }
}

impl ProviderHealth {
    fn access(&self, model: &str, turn: &TurnId) -> Access {
        let Some(outage) = self.outages.get(model) else { return Access::Free };
        let is_taken = |probe: &Probe| probe.turn != *turn && is_ahead(probe.until, PROBE_LIMIT);
        if is_ahead(outage.retry_at, LONGEST_TOLD) {
            Access::Wait(outage.retry_at, outage.error.clone())
        } else if self.probe.as_ref().is_some_and(is_taken) {
            Access::Wait(time::now() + CACHED_FOR, outage.error.clone())
        } else {
            Access::Probe
        }
    }

    fn note(&mut self, model: &str, turn: &TurnId, finding: Finding<'_>) {
        let is_probe = self.probe.take_if(|probe| probe.turn == *turn).is_some();
        let (now, known) = (time::now(), self.outages.remove(model));
        // A request that was under way when the provider named a pause doesn't shorten that.
        let told_until = known
            .as_ref()
            .filter(|it| told_pause(&it.error).is_some() && is_ahead(it.retry_at, LONGEST_TOLD))
            .map(|it| it.retry_at);
        let outlasts = |error| told_until > Some(now + told_pause(error).unwrap_or_default());
        let outage = match finding {
            Finding::Up => known.filter(|_| told_until.is_some()),
            Finding::Nothing => known,
            Finding::Down(error) if outlasts(error) => known,
            Finding::Down(error) => {
                let (earlier, mut failed_probes) =
                    known.map_or((now, Vec::new()), |it| (it.retry_at, it.failed_probes));
                // The pause grows only with the number of turns, so that one whose own request brings
                // an error each time can't keep the others waiting.
                let pause = |probes: &[TurnId]| pause_after(probes.len() + 1);
                if is_probe
                    && !failed_probes.contains(turn)
                    && pause(&failed_probes) < LONGEST_PAUSE
                {
                    failed_probes.push(turn.clone());
                }
                let retry_at = now + told_pause(error).unwrap_or(pause(&failed_probes));
                let retry_at = if is_probe { retry_at } else { retry_at.max(earlier) };
                Some(Outage { error: for_others(error), retry_at, failed_probes })
            }
        };
        self.outages.extend(outage.map(|outage| (model.to_owned(), outage)));
    }
}

/// A time that is much further off than the `longest` pause means that the clock was set back.
fn is_ahead(time: SystemTime, longest: Duration) -> bool {
    !until(time).is_zero() && until(time) <= longest * 2
}

/// The error without words that may quote the request, since other tenants' turns show it.
fn for_others(error: &Error) -> Error {
    let mut failure = match error.model_failure() {
        Some(it) if it.kind == ModelFailureKind::Other => it.clone(),
        None if error.kind() == ErrorKind::Model => ModelFailure::new(ModelFailureKind::Other, ""),
        _ => return error.clone(),
    };
    "it has just failed another request".clone_into(&mut failure.message);
    failure::of_failure(failure, true)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn down(retry_after: Option<Duration>) -> Error {
        let failure = ModelFailure::new(ModelFailureKind::RateLimit, "slow down");
        failure::of_failure(ModelFailure { retry_after, ..failure }, true)
    }

    #[test]
    fn no_request_that_was_under_way_shortens_a_pause_that_the_provider_named() {
        let (prober, other) = (TurnId::random(), TurnId::random());
        let probe = Probe { turn: prober.clone(), until: time::now() + PROBE_LIMIT };
        let mut health = ProviderHealth { probe: Some(probe), ..Default::default() };
        health.note("m", &other, Finding::Down(&down(Some(Duration::from_secs(600)))));
        let named = health.outages.clone();
        health.note("m", &prober, Finding::Down(&down(None)));
        health.note("m", &other, Finding::Down(&down(Some(Duration::from_secs(5)))));
        health.note("m", &other, Finding::Up);
        assert_eq!(health.outages, named);
        health.note("m", &other, Finding::Down(&down(Some(Duration::from_secs(900)))));
        assert!(health.outages["m"].retry_at > named["m"].retry_at);
    }
}
