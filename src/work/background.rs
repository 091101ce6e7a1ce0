//! Finds the alarms that are due, and hands each to what answers it.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
    time::{Duration, SystemTime},
};

use tokio::{
    sync::mpsc::UnboundedReceiver,
    time::{timeout, timeout_at},
};

use super::{
    continuing, delivering, dreaming, embedding,
    scheduler::{self, Attempt, Task},
    serving,
};
use crate::{
    conversation::{decisions, inner::RuntimeInner},
    store::state::{
        keys::{ALARMS, Key},
        waiting::AlarmRecord,
    },
    turn::dreams,
    types::{
        error::{ErrorKind, Result},
        time::{self, after},
    },
    util::boxed,
    waiting::{
        Backlog, Due, HORIZON,
        alarm::{AGENTS_LANE, Alarm},
        lanes::{Handler, Wanted},
        room::SEATS,
    },
};

/// How often the alarms of inboxes and consumers are looked through.
const POLL: Duration = Duration::from_secs(1);

struct Answer {
    runtime: Weak<RuntimeInner>,
    due: Due,
}

/// Answers alarms until the runtime closes.
pub(crate) fn start(runtime: &Arc<RuntimeInner>, due: UnboundedReceiver<Due>) {
    let (closing, backlog) =
        (runtime.services.tasks.closing.clone(), Arc::clone(&runtime.services.backlog));
    let services = Arc::clone(&runtime.services);
    let (index, runtime) = (Arc::clone(&runtime.services.index), Arc::downgrade(runtime));
    let embeddings = embedding::run(runtime.clone(), index);
    let answers = scheduler::run(due, move |due| Answer { runtime: runtime.clone(), due });
    tokio::spawn(async move {
        let work = futures::future::join5(
            answers,
            services.run_errands(),
            embeddings,
            poll_lanes(&backlog),
            poll_agents(&backlog),
        );
        closing.run_until_cancelled(work).await;
        backlog.lanes.close_all();
    });
}

/// Finds the alarms that other replicas set, and those that were too far off when they were set.
async fn poll_lanes(backlog: &Backlog) {
    let mut cursors = HashMap::new();
    loop {
        backlog.lanes.until_any().await;
        for name in backlog.lanes.names() {
            let cursor = cursors.entry(name.clone()).or_default();
            if let Err(error) = poll_lane(backlog, &name, cursor).await {
                tracing::warn!(%error, "can't look for work that is due");
            }
        }
        let _ = timeout(POLL, backlog.lanes.until_opened()).await;
    }
}

/// It goes on after `cursor`, so that alarms which others are answering hide none behind them.
async fn poll_lane(backlog: &Backlog, lane: &str, cursor: &mut String) -> Result<()> {
    if backlog.lanes.get(lane).is_none_or(|lane| lane.room.is_full()) {
        return Ok(());
    }
    let keys = due_after(backlog, lane, cursor, HORIZON).await?;
    for key in &keys {
        Alarm::read(key).into_iter().for_each(|alarm| backlog.schedule(alarm.due(), alarm, false));
        key.as_str().clone_into(cursor);
    }
    if keys.len() < SEATS {
        cursor.clear();
    }
    Ok(())
}

/// The same for [`AGENTS_LANE`]. Most of its alarms are of turns that are running elsewhere, and
/// can't be taken over before a lease has run out, so it is polled at that pace.
async fn poll_agents(backlog: &Backlog) {
    let interval = (backlog.state.lease_ttl() / 2).max(POLL / 2);
    let (mut next_poll, mut wanted) = (after(interval), Wanted::default());
    loop {
        let is_poll = timeout_at(next_poll, backlog.lanes.until_wanted()).await.is_err()
            || after(Duration::ZERO) >= next_poll;
        if is_poll {
            next_poll = after(interval);
        }
        let more = backlog.lanes.take_wanted();
        wanted.everyone |= more.everyone;
        wanted.agents.extend(more.agents);
        let look = async {
            let mut cursor = String::new();
            while !backlog.lanes.is_empty() {
                let keys = due_after(backlog, AGENTS_LANE, &cursor, interval).await?;
                for alarm in keys.iter().filter_map(Alarm::read) {
                    let is_news = wanted.everyone || wanted.agents.contains_key(alarm.agent());
                    if is_news || is_poll {
                        backlog.schedule(alarm.due(), alarm, is_news);
                    }
                }
                match keys.get(SEATS - 1) {
                    Some(last) => last.as_str().clone_into(&mut cursor),
                    None => break,
                }
            }
            Result::<()>::Ok(())
        };
        match look.await {
            Ok(()) => wanted = Wanted::default(),
            Err(error) => {
                tracing::warn!(%error, "can't look for turns and follow-ups that are due");
                next_poll = next_poll.min(after(POLL));
            }
        }
    }
}

/// A page of the lane's alarms that are due within `horizon`.
async fn due_after(
    backlog: &Backlog,
    lane: &str,
    cursor: &str,
    horizon: Duration,
) -> Result<Vec<Key<AlarmRecord>>> {
    let (all, end) = (ALARMS.at(&format!("{lane}/")), Alarm::bound(lane, time::now() + horizon));
    backlog.state.list_range(&all, cursor, Some(end.as_str()), SEATS).await
}

impl Answer {
    #[boxed]
    async fn run(&self) -> Result<()> {
        let (Some(runtime), alarm) = (self.runtime.upgrade(), &self.due.alarm) else {
            return Ok(());
        };
        if !runtime.state().has(&alarm.key()).await? {
            return Ok(());
        }
        match runtime.services.backlog.lanes.get(&alarm.lane) {
            Some(lane) => match &lane.handler {
                Handler::Serve(definition) => {
                    serving::answer(&runtime, definition, &lane, alarm).await
                }
                Handler::Consume(_) => match lane.room.enter(alarm.agent()) {
                    // Dropped at a shutdown, a delivery that is under way would be made again.
                    Some(_seat) => {
                        let (services, alarm) = (Arc::clone(&runtime.services), alarm.clone());
                        let deliver = async move { delivering::answer(&services, &alarm).await };
                        runtime.services.tasks.finish(deliver).await
                    }
                    None => Ok(()),
                },
            },
            None if alarm.lane == AGENTS_LANE && alarm.name.starts_with(dreams::ALARM) => {
                dreaming::answer(&runtime, alarm).await
            }
            None if alarm.lane == AGENTS_LANE => continuing::answer(&runtime, alarm).await,
            None => Ok(()),
        }
    }
}

impl Task for Answer {
    type Key = Alarm;

    fn key(&self) -> Alarm {
        self.due.alarm.clone()
    }

    fn due(&self) -> SystemTime {
        self.due.time
    }

    fn is_news(&self) -> bool {
        self.due.is_news
    }

    async fn attempt(&self) -> Attempt {
        let Err(error) = self.run().await else { return Attempt::Done };
        // These last while a turn runs, a conversation is archived or the host stops, and are no fault.
        if !matches!(error.kind(), ErrorKind::Busy | ErrorKind::Archived | ErrorKind::ShutDown) {
            tracing::warn!(%error, "work that is due has to wait");
        }
        // The alarm is still stored, so a later poll finds it. Only the slow one is not waited for.
        match self.due.alarm.lane == AGENTS_LANE && decisions::is_worth_retrying(&error) {
            true => Attempt::Again,
            false => Attempt::Done,
        }
    }
}
