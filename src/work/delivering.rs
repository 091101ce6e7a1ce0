//! Hands a conversation's outcomes to a consumer, one at a time and in order.

use std::{panic::AssertUnwindSafe, time::Duration};

use futures::FutureExt;

use crate::{
    store::state::{
        keys::Key,
        waiting::{Asked, Backoff, Undelivered},
    },
    tool::run::cut,
    turn::Services,
    types::{error::Result, ids::located_id, time::to_micros, work::Delivery},
    waiting::{
        alarm::{Alarm, WHOLE},
        lanes::{Consume, Handler},
        outbox,
    },
};

const LONGEST_PAUSE: Duration = Duration::from_secs(10 * 60);
const MAX_ERROR_CHARS: usize = 1_000;

pub(crate) async fn answer(services: &Services, alarm: &Alarm) -> Result<()> {
    let (state, consumer, path) = (&services.state, outbox::consumer_of(&alarm.lane), &alarm.path);
    let Some(worker) = state.try_lease(format!("delivery/{consumer}/{path}")).await? else {
        return Ok(());
    };
    let deliveries = outbox::deliveries(consumer, path);
    while let Some(key) = state.list_range(&deliveries, "", None, 1).await?.pop() {
        let Some(waiting) = state.get(&key).await? else { continue };
        if let Some(time) = waiting.backoff.as_ref().and_then(|it| it.pause_until(LONGEST_PAUSE)) {
            let later = Alarm { time: to_micros(time), name: WHOLE.into(), ..alarm.clone() };
            if later == *alarm {
                return Ok(());
            }
            services.backlog.set_alarm(&worker, later).await?;
            break;
        }
        let Some(Handler::Consume(consume)) =
            services.backlog.lanes.get(&alarm.lane).map(|it| it.handler)
        else {
            return Ok(());
        };
        let (place, turn) = outbox::split_name(key.name());
        worker.check()?;
        let deliver = deliver(consume, describe(located_id(path, turn), waiting), state.timeout());
        let delivered = match services.tasks.closing.is_cancelled() {
            true => None,
            false => services.tasks.aborting.run_until_cancelled(deliver).await,
        };
        let Some(delivered) = delivered else {
            worker.release().await;
            return Ok(());
        };
        match delivered {
            Ok(()) => {
                // Without the lease, a retry that has read the delivery could write it back.
                let lease = outbox::lease(state, path).await?;
                lease.delete(&key).await?;
                lease.release().await;
                // The alarm that is being answered stays until the last delivery, in case of a crash.
                let own = outbox::alarm(consumer, path, place);
                if own != *alarm {
                    worker.delete(&own.key()).await?;
                }
            }
            Err(why) => note_failure(services, path, &key, why).await?,
        }
    }
    worker.delete(&alarm.key()).await?;
    worker.release().await;
    Ok(())
}

fn describe(id: String, Undelivered { origin, asked, outcome, backoff }: Undelivered) -> Delivery {
    let (Asked { cause, input, merged }, failures) = (asked, backoff.map_or(0, |it| it.failures));
    Delivery { id, origin, cause, input, merged, outcome, failures }
}

async fn deliver(consume: Consume, delivery: Delivery, limit: Duration) -> Result<(), String> {
    let consuming = AssertUnwindSafe(async move { consume(delivery).await }).catch_unwind();
    match tokio::time::timeout(limit, consuming).await {
        Ok(consumed) => consumed.unwrap_or_else(|_| Err("the consumer panicked".to_owned())),
        Err(_) => Err(format!("the consumer took over {limit:?}")),
    }
}

async fn note_failure(
    services: &Services,
    path: &str,
    key: &Key<Undelivered>,
    why: String,
) -> Result<()> {
    tracing::warn!("a consumer didn't take a delivery");
    let lease = outbox::lease(&services.state, path).await?;
    // It may have been dropped meanwhile.
    if let Some(mut waiting) = services.state.get(key).await? {
        let why = cut(why, MAX_ERROR_CHARS);
        waiting.backoff = Some(Backoff::after(waiting.backoff.as_ref(), why, LONGEST_PAUSE));
        lease.put(key, &waiting).await?;
    }
    lease.release().await;
    Ok(())
}
