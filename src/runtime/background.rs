//! Starts the work that no caller does: follow-ups of parked calls, turns that were cut off, and
//! whatever an alarm is set for.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, SystemTime},
};

use tokio::sync::mpsc::UnboundedReceiver;

use super::{
    delivering,
    registry::{OpenAgents, WeakRuntime},
    scheduler::{self, Attempt, Task},
    serving, unfinished,
};
use crate::{
    agent::binding::Create,
    conversation::{
        decisions,
        inner::{AgentInner, RuntimeInner},
        resuming,
    },
    store::state::keys::{ALARMS, PARKED, PENDING},
    turn::{
        Due, Means, Services, Work,
        definition::AgentDefinition,
        waiting::{
            alarm::Alarm,
            lanes::{HORIZON, Handler, POLL, ROOM},
        },
    },
    types::{
        error::{ErrorKind, Result},
        ids::definition_in,
        time,
    },
};

const MIN_PATROL_INTERVAL: Duration = Duration::from_millis(500);
/// Reading the parked calls costs far more than listing journals, so only every so many rounds do.
const PARKED_EVERY: u64 = 8;

struct Chore {
    weak: WeakRuntime,
    due: Due,
}

/// Schedules the work that comes in, until the runtime closes.
pub(super) fn start(
    runtime: &Arc<RuntimeInner>,
    agents: Arc<OpenAgents>,
    due: UnboundedReceiver<Due>,
) {
    let (services, weak) =
        (&runtime.services, WeakRuntime { runtime: Arc::downgrade(runtime), agents });
    let closing = services.tasks.closing.clone();
    services.opener.get_or_init(|| Box::new(weak.clone()));
    if let Some(interval) = runtime.state().takeover_time() {
        let patrol = patrol(weak.clone(), MIN_PATROL_INTERVAL.max(interval / 2));
        tokio::spawn(closing.clone().run_until_cancelled_owned(patrol));
    }
    let services = Arc::clone(services);
    let task_of = move |due| Chore { weak: weak.clone(), due };
    tokio::spawn(async move {
        let work = futures::future::join(scheduler::run(due, task_of), poll(&services));
        closing.run_until_cancelled(work).await;
        services.lanes.close_all();
    });
}

/// Finds the alarms that other replicas set, and those that were too far off when they were set.
async fn poll(services: &Services) {
    let mut cursors = HashMap::new();
    loop {
        services.lanes.until_any().await;
        for name in services.lanes.names() {
            let cursor = cursors.entry(name.clone()).or_default();
            if let Err(error) = ring_due(services, &name, cursor).await {
                tracing::warn!(%error, "can't look for work that is due");
            }
        }
        let _ = tokio::time::timeout(POLL, services.lanes.until_opened()).await;
    }
}

/// It goes on after `cursor`, so that alarms which others are answering hide none behind them.
async fn ring_due(services: &Services, lane: &str, cursor: &mut String) -> Result<()> {
    let has_room = || services.lanes.get(lane).is_some_and(|it| it.room.available_permits() > 0);
    if !has_room() {
        return Ok(());
    }
    let (all, end) = (ALARMS.at(&format!("{lane}/")), Alarm::bound(lane, time::now() + HORIZON));
    let keys = services.state.list_range(&all, cursor, Some(end.as_str()), ROOM).await?;
    for key in &keys {
        if !has_room() {
            return Ok(());
        }
        Alarm::read(key).into_iter().for_each(|alarm| services.ring(alarm, None));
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
async fn patrol(weak: WeakRuntime, interval: Duration) {
    for round in 1.. {
        tokio::time::sleep(interval).await;
        let Some(runtime) = weak.runtime.upgrade() else { return };
        let (services, lanes) = (&runtime.services, &runtime.services.lanes);
        let resuming: HashMap<_, _> = (weak.agents.all().into_iter())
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
                true => unfinished::conclude_orphans(services).await,
                false => Ok(()),
            }
        };
        if let Err(error) = look.await {
            tracing::warn!(%error, "can't look for turns that were cut off");
        }
    }
}

/// `definition_of` is given an agent's path.
pub(super) async fn look_for_journals(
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

pub(super) async fn look_for_parked(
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

impl Chore {
    async fn take_up(&self) -> Result<()> {
        let Some(runtime) = self.weak.runtime.upgrade() else { return Ok(()) };
        match (&self.due.work, self.agent(&runtime).await?) {
            (Work::Answer { alarm, .. }, _) => {
                match runtime.services.lanes.get(&alarm.lane).map(|lane| lane.handler) {
                    Some(Handler::Serve(definition)) => {
                        serving::answer(&runtime, &self.weak.agents, &definition, alarm).await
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
        if !is_patrol && runtime.services.lanes.served(&address.id).is_some() {
            match self.weak.agents.open(runtime, address, definition, Create::Never).await {
                Err(error) if !error.is_retryable() => {}
                opened => return opened.map(Some),
            }
        }
        self.weak.agents.get(runtime, address, definition).await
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
