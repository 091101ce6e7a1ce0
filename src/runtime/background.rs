//! Starts the turns that no caller does: follow-ups of parked calls, and turns that were cut off.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
    time::{Duration, SystemTime},
};

use tokio::sync::mpsc::UnboundedReceiver;

use super::{
    registry::OpenAgents,
    scheduler::{self, Attempt, Task},
};
use crate::{
    conversation::{decisions, inner::RuntimeInner, resuming},
    store::state::keys::PENDING,
    turn::{Due, Work},
    types::error::{ErrorKind, Result},
};

const MIN_PATROL_INTERVAL: Duration = Duration::from_millis(500);

struct Chore {
    /// Weak, so that waiting work keeps no runtime alive.
    runtime: Weak<RuntimeInner>,
    agents: Arc<OpenAgents>,
    due: Due,
}

/// Schedules the work that comes in, until the runtime closes.
pub(super) fn start(
    runtime: &Arc<RuntimeInner>,
    agents: Arc<OpenAgents>,
    due: UnboundedReceiver<Due>,
) {
    let (closing, weak) = (runtime.services.tasks.closing.clone(), Arc::downgrade(runtime));
    if let Some(interval) = runtime.state().takeover_time() {
        let patrol = patrol(weak.clone(), agents.clone(), MIN_PATROL_INTERVAL.max(interval / 2));
        tokio::spawn(closing.clone().run_until_cancelled_owned(patrol));
    }
    let task_of = move |due| Chore { runtime: weak.clone(), agents: agents.clone(), due };
    tokio::spawn(closing.run_until_cancelled_owned(scheduler::run(due, task_of)));
}

/// A replica that dies tells nobody, so the others keep looking for the turns that it left.
async fn patrol(runtime: Weak<RuntimeInner>, agents: Arc<OpenAgents>, interval: Duration) {
    loop {
        tokio::time::sleep(interval).await;
        let Some(runtime) = runtime.upgrade() else { return };
        if let Err(error) = look_for_journals(&runtime, &agents).await {
            tracing::warn!(%error, "can't look for turns that were cut off");
        }
    }
}

async fn look_for_journals(runtime: &RuntimeInner, agents: &OpenAgents) -> Result<()> {
    let resuming: HashMap<_, _> = (agents.all().into_iter())
        .filter(|agent| agent.definition.0.resumes)
        .map(|agent| (agent.address.path(), agent))
        .collect();
    if resuming.is_empty() {
        return Ok(());
    }
    for path in resuming::conversations_of(&runtime.state().list(&PENDING.all()).await?) {
        if let Some(agent) = path.split_once('/').and_then(|(agent, _)| resuming.get(agent)) {
            resuming::watch(agent, path).await?;
        }
    }
    Ok(())
}

impl Chore {
    async fn take_up(&self) -> Result<()> {
        let Some(runtime) = self.runtime.upgrade() else { return Ok(()) };
        let Due { work, agent, definition, .. } = &self.due;
        let Some(agent) = self.agents.get(&runtime, agent, definition).await? else {
            return Ok(());
        };
        match work {
            Work::FollowUp { approval, .. } => decisions::take_up(&agent, approval).await,
            Work::Resume { conversation, .. } => resuming::take_up(&agent, conversation).await,
        }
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
        }
        if decisions::may_pass(&error) { Attempt::Again } else { Attempt::Done }
    }
}
