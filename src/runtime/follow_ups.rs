//! Starts the follow-up turn of each parked call that is decided or has expired.

use std::{
    sync::{Arc, Weak},
    time::SystemTime,
};

use tokio::sync::mpsc::UnboundedReceiver;

use super::{
    registry::OpenAgents,
    scheduler::{self, Attempt, Task},
};
use crate::{
    conversation::{decisions, inner::RuntimeInner},
    turn::DueApproval,
    types::error::Result,
};

struct FollowUp {
    /// Weak, so that a waiting follow-up keeps no runtime alive.
    runtime: Weak<RuntimeInner>,
    agents: Arc<OpenAgents>,
    approval: DueApproval,
}

/// Schedules the approvals that come in, until the runtime closes.
pub(super) fn start(
    runtime: &Arc<RuntimeInner>,
    agents: Arc<OpenAgents>,
    approvals: UnboundedReceiver<DueApproval>,
) {
    let (closing, runtime) = (runtime.services.tasks.closing.clone(), Arc::downgrade(runtime));
    let task_of =
        move |approval| FollowUp { runtime: runtime.clone(), agents: agents.clone(), approval };
    tokio::spawn(closing.run_until_cancelled_owned(scheduler::run(approvals, task_of)));
}

impl FollowUp {
    async fn take_up(&self) -> Result<()> {
        let Some(runtime) = self.runtime.upgrade() else { return Ok(()) };
        let DueApproval { id, agent, definition, .. } = &self.approval;
        match self.agents.get(&runtime, agent, definition).await? {
            Some(agent) => decisions::take_up(&agent, id).await,
            None => Ok(()),
        }
    }
}

impl Task for FollowUp {
    /// A decision must not wait behind the same approval's expiry, so the two have different keys.
    type Key = (String, bool);

    fn key(&self) -> Self::Key {
        (self.approval.id.clone(), self.approval.is_decided)
    }

    fn due(&self) -> SystemTime {
        self.approval.time
    }

    async fn attempt(&self) -> Attempt {
        let Err(error) = self.take_up().await else { return Attempt::Done };
        tracing::warn!(approval = self.approval.id, %error, "a follow-up turn didn't begin");
        if decisions::may_pass(&error) { Attempt::Again } else { Attempt::Done }
    }
}
