//! Gets an input past Letta's ledger, which costs more with each input of the last hour.
//!
//! An input that may not queue stays out of the ledger, and Letta refuses it unread unless it can
//! begin at once. After a cancel it never can. After a turn that was queued, it can as soon as Letta
//! has cleaned up, and queueing it sooner would make every later turn of a backlog queue too.

use std::time::Duration;

use super::{Command, Machine, Phase};
use crate::letta::protocol::frame::LastRun;

/// Each pause is this much longer than the last, and all of them take about two seconds.
const PAUSE: Duration = Duration::from_millis(20);
pub(super) const PAUSES: u32 = 14;

impl Machine {
    /// Takes note of how the turn before ended.
    pub(crate) fn follow(&mut self, last: Option<LastRun>) {
        self.refusals = last.as_ref().is_some_and(|last| !last.was_cancelled).then_some(0);
        self.foreign_runs.extend(last.map(|last| last.id));
    }

    /// Whether Letta may yet refuse the last input for needing its queue.
    pub(crate) fn may_send_again(&self) -> bool {
        self.phase == Phase::Sent && !self.is_queued
    }

    pub(super) fn send_again(&mut self) {
        self.refusals = self.refusals.map(|count| count + 1).filter(|&count| count <= PAUSES);
        self.is_queued = self.refusals.is_none();
        let pause = PAUSE * self.refusals.unwrap_or(0);
        self.commands.push_back(Command::SendAgain { pause, may_queue: self.is_queued });
    }
}
