//! Starts the work that no caller does: follow-ups of parked calls, turns that were cut off, and
//! whatever an alarm is set for.

use std::{
    collections::{HashMap, HashSet},
    sync::{Arc, Weak},
    time::{Duration, SystemTime},
};

use tokio::sync::mpsc::UnboundedReceiver;

use super::{
    delivering,
    scheduler::{self, Attempt, Task},
    serving,
};
use crate::{
    agent::{binding::Create, registry},
    conversation::{
        decisions,
        inner::{AgentInner, RuntimeInner},
        resuming,
    },
    definition::AgentDefinition,
    store::state::{
        journal::{self, Entry},
        keys::{ALARMS, INTENT_NAME, Key, PARKED, PENDING, SETTLED},
    },
    turn::{Mode, Services},
    types::{
        error::{ErrorKind, Result},
        ids::definition_in,
        time,
    },
    waiting::{
        alarm::Alarm,
        lanes::{Due, HORIZON, Handler, Means, POLL, ROOM, Work},
    },
};

const MIN_PATROL_INTERVAL: Duration = Duration::from_millis(500);
/// Reading the parked calls costs far more than listing journals, so only every so many rounds do.
const PARKED_EVERY: u64 = 8;

struct Chore {
    weak: Weak<RuntimeInner>,
    due: Due,
}

/// Schedules the work that comes in, until the runtime closes.
pub(crate) fn start(runtime: &Arc<RuntimeInner>, due: UnboundedReceiver<Due>) {
    let (services, weak) = (&runtime.services, Arc::downgrade(runtime));
    let closing = services.tasks.closing.clone();
    if let Some(interval) = runtime.state().takeover_time() {
        let patrol = patrol(weak.clone(), MIN_PATROL_INTERVAL.max(interval / 2));
        tokio::spawn(closing.clone().run_until_cancelled_owned(patrol));
    }
    let services = Arc::clone(services);
    let task_of = move |due| Chore { weak: weak.clone(), due };
    tokio::spawn(async move {
        let work = futures::future::join(scheduler::run(due, task_of), poll(&services));
        closing.run_until_cancelled(work).await;
        services.backlog.lanes.close_all();
    });
}

/// Finds the alarms that other replicas set, and those that were too far off when they were set.
async fn poll(services: &Services) {
    let mut cursors = HashMap::new();
    loop {
        services.backlog.lanes.until_any().await;
        for name in services.backlog.lanes.names() {
            let cursor = cursors.entry(name.clone()).or_default();
            if let Err(error) = ring_due(services, &name, cursor).await {
                tracing::warn!(%error, "can't look for work that is due");
            }
        }
        let _ = tokio::time::timeout(POLL, services.backlog.lanes.until_opened()).await;
    }
}

/// It goes on after `cursor`, so that alarms which others are answering hide none behind them.
async fn ring_due(services: &Services, lane: &str, cursor: &mut String) -> Result<()> {
    let has_room =
        || services.backlog.lanes.get(lane).is_some_and(|it| it.room.available_permits() > 0);
    if !has_room() {
        return Ok(());
    }
    let (all, end) = (ALARMS.at(&format!("{lane}/")), Alarm::bound(lane, time::now() + HORIZON));
    let keys = services.state.list_range(&all, cursor, Some(end.as_str()), ROOM).await?;
    for key in &keys {
        if !has_room() {
            return Ok(());
        }
        Alarm::read(key).into_iter().for_each(|alarm| services.backlog.ring(alarm, None));
        key.as_str().clone_into(cursor);
        // The scheduler gives the room back if it has that alarm already.
        tokio::task::yield_now().await;
    }
    if keys.len() < ROOM {
        cursor.clear();
    }
    Ok(())
}

/// A replica that dies tells nobody, so the others keep looking for the turns that it left.
async fn patrol(weak: Weak<RuntimeInner>, interval: Duration) {
    for round in 1.. {
        tokio::time::sleep(interval).await;
        let Some(runtime) = weak.upgrade() else { return };
        let (services, lanes) = (&runtime.services, &runtime.services.backlog.lanes);
        let resuming: HashMap<_, _> = (runtime.agents.values().into_iter())
            .filter(|agent| agent.definition.0.resumes)
            .map(|agent| (agent.address.path(), agent.definition.clone()))
            .collect();
        let served = |agent: &str| lanes.served(definition_in(agent));
        let serves_any = lanes.names().iter().any(|name| served(name).is_some());
        let look = async {
            if serves_any || !resuming.is_empty() {
                let definition_of =
                    |agent: &str| served(agent).or_else(|| resuming.get(agent).cloned());
                look_for_journals(services, definition_of, None).await?;
            }
            if round % PARKED_EVERY == 0 && serves_any {
                look_for_parked(services, served).await?;
            }
            match round % PARKED_EVERY == 0 && lanes.names().iter().any(|it| served(it).is_none()) {
                true => conclude_orphans(services).await,
                false => Ok(()),
            }
        };
        if let Err(error) = look.await {
            tracing::warn!(%error, "can't look for turns that were cut off");
        }
    }
}

/// `definition_of` is given an agent's path.
pub(crate) async fn look_for_journals(
    services: &Services,
    definition_of: impl Fn(&str) -> Option<AgentDefinition>,
    occasion: Option<String>,
) -> Result<()> {
    for path in resuming::conversations_of(&services.state.list(&PENDING.all()).await?) {
        if let Some(definition) = path.split_once('/').and_then(|(agent, _)| definition_of(agent)) {
            resuming::watch(services, &definition, path, occasion.clone()).await?;
        }
    }
    Ok(())
}

pub(crate) async fn look_for_parked(
    services: &Services,
    definition_of: impl Fn(&str) -> Option<AgentDefinition>,
) -> Result<()> {
    for key in services.state.list(&PARKED.all()).await? {
        let Some(definition) = definition_of(key.path()) else { continue };
        let resume = async {
            let Some(parked) = services.state.get(&key).await? else { return Ok(()) };
            decisions::resume_one(services, &definition, &parked).await
        };
        match resume.await {
            // One damaged record must not keep the others waiting.
            Err(error) if !error.is_retryable() => tracing::warn!(%error, "can't follow a call up"),
            resumed => resumed?,
        }
    }
    Ok(())
}

/// Finishes the turns that were cut off between their outcome and the outbox. That takes no
/// definition, and nobody may serve theirs.
pub(crate) async fn conclude_orphans(services: &Arc<Services>) -> Result<()> {
    let mut ended = Vec::new();
    for key in services.state.list(&PENDING.all()).await? {
        if services.state.has(&SETTLED.at(key.path())).await? {
            ended.push(key);
        }
    }
    settle_orphans(services, ended).await
}

/// Recovers the conversations of these journals, unless another replica is at work in them.
pub(crate) async fn settle_orphans(
    services: &Arc<Services>,
    journals: Vec<Key<Entry>>,
) -> Result<()> {
    let mut seen = HashSet::new();
    for key in &journals {
        if key.name() == INTENT_NAME || seen.contains(&key.conversation_path()) {
            continue;
        }
        let Some((queued, _)) = journal::read(&services.state, key).await? else { continue };
        seen.insert(key.conversation_path());
        let queue = services.queue(&queued.address);
        match queue.exclusive(Mode::NoWait, |_| async { Ok(()) }).await {
            Err(error) if error.kind() == ErrorKind::Busy => {}
            settled => settled?,
        }
    }
    Ok(())
}

impl Chore {
    async fn take_up(&self) -> Result<()> {
        let Some(runtime) = self.weak.upgrade() else { return Ok(()) };
        match (&self.due.work, self.agent(&runtime).await?) {
            (Work::Answer { alarm, .. }, _) => {
                match runtime.services.backlog.lanes.get(&alarm.lane).map(|lane| lane.handler) {
                    Some(Handler::Serve(definition)) => {
                        serving::answer(&runtime, &definition, alarm).await
                    }
                    Some(Handler::Consume(_)) => delivering::answer(&runtime.services, alarm).await,
                    None => Ok(()),
                }
            }
            (Work::FollowUp { approval, .. }, Some(agent)) => {
                decisions::take_up(&agent, approval).await
            }
            (Work::Resume { conversation, .. }, Some(agent)) => {
                resuming::take_up(&agent, conversation).await
            }
            (_, None) => Ok(()),
        }
    }

    async fn agent(&self, runtime: &Arc<RuntimeInner>) -> Result<Option<Arc<AgentInner>>> {
        let Means::Agent(address, definition) = &self.due.means else { return Ok(None) };
        // Nobody may have opened a served agent yet, which mends its files and applies its
        // definition. A patrol's look is spared that, as it mostly finds another replica at work.
        let is_patrol = matches!(self.due.work, Work::Resume { occasion: None, .. });
        if !is_patrol && runtime.services.backlog.lanes.served(&address.id).is_some() {
            match registry::open(runtime, address, definition, Create::Never).await {
                Err(error) if !error.is_retryable() => {}
                opened => return opened.map(Some),
            }
        }
        registry::get(runtime, address, definition).await
    }
}

impl Task for Chore {
    type Key = Work;

    fn key(&self) -> Work {
        self.due.work.clone()
    }

    fn due(&self) -> SystemTime {
        self.due.time
    }

    async fn attempt(&self) -> Attempt {
        let Err(error) = self.take_up().await else { return Attempt::Done };
        match &self.due.work {
            Work::FollowUp { approval, .. } => {
                tracing::warn!(approval, %error, "a follow-up turn didn't begin");
            }
            // That is how a turn looks that another replica is running.
            Work::Resume { .. } if error.kind() == ErrorKind::Busy => {}
            Work::Resume { .. } => tracing::warn!(%error, "a turn that was cut off didn't resume"),
            Work::Answer { .. } => {
                tracing::warn!(%error, "work that is due has to wait for the store");
                // Its alarm is still stored, and a later poll finds it.
                return Attempt::Done;
            }
        }
        if decisions::may_pass(&error) { Attempt::Again } else { Attempt::Done }
    }
}
