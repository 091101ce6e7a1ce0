//! The host's handle of one consumer of outcomes.

use std::{fmt, sync::Arc};

use futures::FutureExt;

use super::Runtime;
use crate::{
    store::state::{
        LeaseGuard, State,
        keys::{ALARMS, CONSUMERS},
        waiting::Consumer,
    },
    turn::Services,
    types::{
        error::{Error, Result},
        ids::{is_logical_id, locate},
        time::{self, to_micros},
        work::Delivery,
    },
    waiting::{
        alarm::Alarm,
        lanes::Handler,
        outbox::{self, CONSUMERS_CACHED_FOR, LEAVING},
    },
};

/// The outcomes that wait for one named consumer. It is cheap to clone.
///
/// Its methods can have the store's and the shutdown's [errors](Runtime#errors), and need no Letta.
///
/// ```
/// # use letta_agent::{Delivery, Runtime};
/// # async fn post(_: &str, _: &str) -> std::io::Result<()> { Ok(()) }
/// # async fn example(runtime: Runtime) -> letta_agent::Result<()> {
/// let reply = |Delivery { origin, outcome, .. }| async move {
///     match outcome.error {
///         Some(_) => post(&origin.conversation, "Sorry, that went wrong.").await?,
///         None if outcome.text.trim().is_empty() => {}
///         None => post(&origin.conversation, &outcome.text).await?,
///     }
///     Ok(())
/// };
/// runtime.outbox("replies")?.consume(reply).await?;
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Outbox {
    runtime: Runtime,
    name: String,
}

impl Runtime {
    /// The outbox of the consumer with this name. Nothing is stored yet.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput), unless the name is 1 to 64 of `a-z 0-9 -`.
    pub fn outbox(&self, consumer: &str) -> Result<Outbox> {
        if !is_logical_id(consumer) {
            return Err(Error::invalid_input(
                "a consumer's name must be 1 to 64 of `a-z 0-9 -`, with no `-` at either end",
            ));
        }
        Ok(Outbox { runtime: self.clone(), name: consumer.to_owned() })
    }
}

impl Outbox {
    /// Registers the consumer if it is new, and has this runtime deliver to it until it shuts down.
    ///
    /// From then on, the store keeps every outcome of every agent for it, whether or not any host
    /// is delivering. `Ok` acknowledges one. After an error, a panic, a crash or the
    /// [request timeout](crate::RuntimeBuilder::request_timeout) it is delivered again, with pauses
    /// that double from a second to ten minutes. It holds up its own conversation's later outcomes,
    /// and no others.
    ///
    /// A turn that will resume has no recorded outcome and so no delivery, and the same goes for one of
    /// `Conversation::send` that was never sent.
    /// Nor has a [task](crate::Tool::agent), whose answer goes to its caller.
    /// A delivery doesn't expire with its turn's key. On a database, adding or removing a consumer
    /// takes a second, because replicas read the list of consumers only that often.
    pub async fn consume<F, Fut>(&self, deliver: F) -> Result<()>
    where
        F: Fn(Delivery) -> Fut + Send + Sync + 'static,
        Fut: Future<Output = Result<(), Box<dyn std::error::Error + Send + Sync>>> + Send + 'static,
    {
        let consume = move |delivery| {
            deliver(delivery).map(|done| done.map_err(|why| format!("{why:#}"))).boxed()
        };
        self.detached(|services, name| async move {
            let (state, key) = (&services.state, CONSUMERS.at(&name));
            let known = state.get(&key).await?;
            if known.is_none() {
                let lease = registration(state, &name).await?;
                lease.put(&key, &Consumer { since: time::now() }).await?;
                lease.release().await;
            }
            if known.is_none_or(|known| time::since(known.since) <= CONSUMERS_CACHED_FOR * 2) {
                let_replicas_notice(state).await;
            }
            services
                .backlog
                .open_lane(&outbox::lane(&name), Handler::Consume(Arc::new(consume)))?;
            Ok(())
        })
        .await
    }

    /// Ends the pause of a delivery that keeps failing, and says whether there is such a delivery.
    /// [`Runtime::open_work`] has their ids.
    pub async fn retry(&self, id: &str) -> Result<bool> {
        self.change(id, false).await
    }

    /// Drops a delivery, so that its conversation's next can go, and says whether there was one.
    pub async fn discard(&self, id: &str) -> Result<bool> {
        self.change(id, true).await
    }

    /// Removes the consumer with all that waits for it, and says whether there was one.
    pub async fn remove(&self) -> Result<bool> {
        self.detached(|services, name| async move {
            let (state, key, lane) = (&services.state, CONSUMERS.at(&name), outbox::lane(&name));
            let lease = registration(state, &name).await?;
            let was_known = state.has(&key).await?;
            let leaving = CONSUMERS.at(&format!("{name}{LEAVING}"));
            lease.put(&leaving, &Consumer { since: time::now() }).await?;
            lease.delete(&key).await?;
            services.backlog.lanes.close(&lane);
            let_replicas_notice(state).await;
            outbox::clear_consumer(state, &name).await?;
            lease.delete_all(&ALARMS.at(&format!("{lane}/"))).await?;
            lease.delete(&leaving).await?;
            lease.release().await;
            Ok(was_known)
        })
        .await
    }

    async fn change(&self, id: &str, discards: bool) -> Result<bool> {
        let Some((path, turn)) = locate(id).map(|(path, turn)| (path, turn.to_owned())) else {
            return Ok(false);
        };
        self.detached(move |services, name| async move {
            let (state, now) = (&services.state, time::now());
            let lease = outbox::lease(state, &path).await?;
            let keys = state.list(&outbox::deliveries(&name, &path)).await?;
            let Some(key) = keys.iter().find(|key| outbox::split_name(key.name()).1 == turn) else {
                return Ok(false);
            };
            if discards {
                lease.delete(key).await?;
            } else if let Some(mut waiting) = state.get(key).await? {
                waiting.backoff.iter_mut().for_each(|backoff| backoff.retry_at = now);
                lease.put(key, &waiting).await?;
            }
            let alarm = Alarm {
                lane: outbox::lane(&name),
                path,
                time: 0,
                name: format!("{:x}", to_micros(now)),
            };
            services.backlog.set_alarm(&lease, alarm).await?;
            lease.release().await;
            Ok(true)
        })
        .await
    }

    async fn detached<T, Work>(&self, work: impl FnOnce(Arc<Services>, String) -> Work) -> Result<T>
    where
        T: Send + 'static,
        Work: Future<Output = Result<T>> + Send + 'static,
    {
        let services = &self.runtime.inner.services;
        services.tasks.finish(work(Arc::clone(services), self.name.clone())).await
    }
}

async fn registration(state: &State, name: &str) -> Result<LeaseGuard> {
    state.lease(&format!("consumer/{name}"), &format!("the consumer {name:?}")).await
}

async fn let_replicas_notice(state: &State) {
    if state.is_shared() {
        tokio::time::sleep(CONSUMERS_CACHED_FOR).await;
    }
}

impl fmt::Debug for Outbox {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Outbox").field("consumer", &self.name).finish()
    }
}
