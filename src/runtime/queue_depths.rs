//! Reports how much work the store holds, if the host records metrics.

use std::{sync::Arc, time::Duration};

use crate::{
    store::state::{
        State,
        keys::{INBOX, INTENT_NAME, OUTBOX, PARKED, PENDING},
    },
    turn::Services,
    types::{error::Result, time},
    util::telemetry::{has_recorder, set_queue_depth},
    waiting::slot::Slot,
};

const INTERVAL: Duration = Duration::from_secs(15);

pub(super) fn start(services: &Arc<Services>) {
    let state = services.state.clone();
    tokio::spawn(services.tasks.closing.clone().run_until_cancelled_owned(async move {
        loop {
            if has_recorder()
                && let Err(error) = report(&state).await
            {
                tracing::warn!(%error, "can't count the work that waits");
            }
            tokio::time::sleep(INTERVAL).await;
        }
    }));
}

/// It lists keys, and reads no record.
async fn report(state: &State) -> Result<()> {
    let (inputs, now) = (state.list(&INBOX.all()).await?, time::now());
    let slots = inputs.iter().filter_map(|key| Slot::read(key.name()));
    let due = slots.filter(|slot| slot.is_due(now)).count();
    set_queue_depth("inbox", due);
    set_queue_depth("scheduled", inputs.len() - due);
    let journals = state.list(&PENDING.all()).await?;
    set_queue_depth("turns", journals.iter().filter(|key| key.name() != INTENT_NAME).count());
    set_queue_depth("parked", state.list(&PARKED.all()).await?.len());
    set_queue_depth("outbox", state.list(&OUTBOX.all()).await?.len());
    Ok(())
}
