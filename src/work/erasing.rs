//! Finishes erasures that were cut short, and drops the copies that are stale or unused.

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use tokio::time::{Instant, sleep};

use crate::{
    agent::deletion,
    conversation::inner::RuntimeInner,
    copies::AgentRef,
    erasure::{self, text::Pass},
    store::{
        erasures::PendingErasure,
        state::{
            keys::{self, ERASURES, Key},
            knowledge::{Erasure, LastErasure},
        },
    },
    types::error::{ErrorKind, Result},
    util::boxed,
};

/// The longest times between two looks for erasures, and from one that is found to a look at all copies.
const POLL: Duration = Duration::from_secs(5);
const SWEEP_PAUSE: Duration = Duration::from_secs(20);
const HOUR: Duration = Duration::from_secs(60 * 60);

pub(crate) struct Upkeep {
    runtime: Weak<RuntimeInner>,
    /// How long a copy may lie unused. `None` unless the store is shared.
    idle: Option<Duration>,
    /// When the copies were last looked at, and the last erasure before that, if all went well.
    swept: Option<(Instant, Option<Option<LastErasure>>)>,
}

/// On a shared store it first drops what other replicas have erased while this one was down.
pub(crate) async fn start(runtime: &Arc<RuntimeInner>, idle: Duration) {
    let (state, closing) = (runtime.state(), runtime.services.tasks.closing.clone());
    let (idle, poll) = (state.is_shared().then_some(idle), POLL.min(state.lease_ttl() / 2));
    let mut upkeep = Upkeep { runtime: Arc::downgrade(runtime), idle, swept: None };
    if state.is_shared() && runtime.copies.links.all().any(|link| link.files().is_some()) {
        warn(upkeep.sweep_if_due(runtime).await);
    }
    tokio::spawn(closing.run_until_cancelled_owned(async move {
        while let Some(runtime) = upkeep.runtime.upgrade() {
            warn(finish_erasures(&runtime).await);

            warn(upkeep.sweep_if_due(&runtime).await);
            drop(runtime);
            sleep(poll.max(Duration::from_millis(100))).await;
        }
    }));
}

fn warn(done: Result<()>) {
    if let Some(error) =
        done.err().filter(|it| !matches!(it.kind(), ErrorKind::Busy | ErrorKind::ShutDown))
    {
        tracing::warn!(%error, "an erasure, or the upkeep of a copy in Letta, has to wait");
    }
}

impl Upkeep {
    async fn sweep_if_due(&mut self, runtime: &RuntimeInner) -> Result<()> {
        let (state, copies) = (runtime.state(), &runtime.copies);
        let last = Some(state.get_unless_damaged(&keys::last_erasure()).await?);
        let pause = match &self.swept {
            Some((_, seen)) if *seen == last => self.idle.map_or(HOUR, |idle| HOUR.min(idle / 4)),
            _ => SWEEP_PAUSE.min(state.lease_ttl()),
        };
        if self.swept.as_ref().is_some_and(|(at, _)| at.elapsed() < pause) {
            return copies.clear_late_writes().await;
        }
        if self
            .swept
            .as_ref()
            .is_some_and(|(_, seen)| seen.as_ref().is_some_and(|seen| Some(seen) != last.as_ref()))
        {
            // No search would find what another replica has erased, but it shouldn't stay in memory.
            runtime.services.index.forget("");
        }
        let swept = copies.sweep(None, self.idle).await;
        self.swept = Some((Instant::now(), last.filter(|_| swept.is_ok())));
        swept
    }
}

async fn finish_erasures(runtime: &Arc<RuntimeInner>) -> Result<()> {
    let mut all = Ok(());
    for key in runtime.state().list(&ERASURES.all()).await? {
        let own = Arc::clone(runtime);
        all = all.and(runtime.services.tasks.finish(async move { finish(&own, &key).await }).await);
    }
    all
}

#[boxed]
async fn finish(runtime: &RuntimeInner, key: &Key<Erasure>) -> Result<()> {
    let (state, announce) = (runtime.state(), runtime.copies.has_others());
    let pending = PendingErasure::take_up(state, key).await?;
    let Some(erasure) = state.get(key).await? else { return Ok(()) };
    match (erasure, pending) {
        (Erasure::Conversation { address, created, .. }, Some(pending)) => {
            erasure::forget::take_up(runtime, &address, created, pending).await
        }
        (Erasure::Agents(agents), Some(pending)) => {
            deletion::take_up(runtime, agents, pending).await.map(drop)
        }
        (Erasure::Import(address), Some(pending)) => {
            deletion::complete(runtime, vec![address], pending).await.map(drop)
        }
        (Erasure::Text { agent, identity, text }, pending) => {
            let agent = AgentRef { address: agent, identity };
            let is_gone =
                agent.record(state).await.is_err_and(|it| it.kind() == ErrorKind::AgentMissing);
            let pass = Pass::new(runtime, agent, &text)?;
            match pending {
                Some(pending) if is_gone => pending.end(announce).await,
                Some(pending) => pass
                    .finish(pending, Duration::ZERO)
                    .await
                    .map(|_| runtime.services.backlog.lanes.wake_all()),
                None if state.is_shared() && !is_gone => pass.help(key.name()).await,
                None => Ok(()),
            }
        }
        (_, None) => Ok(()),
    }
}
