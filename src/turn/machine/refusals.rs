//! Sends an input again that Letta refused. A refused input is unread, whatever the reason.
//!
//! On 0.34.12, an input that may not queue stays out of Letta's ledger, which costs more with each
//! entry, and Letta refuses it unless it can begin at once. After a cancel it never can. After a
//! turn that was queued, it can as soon as Letta has cleaned up, and queueing it sooner would make
//! every later turn of a backlog queue too.
//!
//! An input that may queue is refused if the ledger is emptied just as it is being entered.

use std::time::Duration;

use super::{Command, Machine, Phase};
use crate::letta::protocol::frame::LastRun;

/// Each pause is this much longer than the last, and all of them take about two seconds.
const PAUSE: Duration = Duration::from_millis(20);
pub(super) const PAUSES: u32 = 14;
/// How often the input is then sent again in the form that may wait in Letta's queue.
pub(super) const QUEUEINGS: u32 = 4;

impl Machine {
    /// Takes note of how the turn before ended.
    pub(crate) fn note_last_run(&mut self, last: Option<LastRun>) {
        self.expect_refusals(last.as_ref().is_some_and(|last| !last.was_cancelled));
        self.foreign_runs.extend(last.map(|last| last.id));
    }

    /// Begins the count for an input. It skips the pauses unless Letta may be cleaning up.
    pub(super) fn expect_refusals(&mut self, is_worth_waiting: bool) {
        self.refusals = if is_worth_waiting { 0 } else { PAUSES };
    }

    /// Whether the last input would be sent again, if Letta refused it now.
    pub(crate) fn may_send_again(&self) -> bool {
        self.phase == Phase::Sent && !self.is_queued && self.refusals < PAUSES + QUEUEINGS
    }

    pub(super) fn send_again(&mut self) {
        self.refusals += 1;
        let may_queue = self.refusals > PAUSES;
        let pause = PAUSE * if may_queue { self.refusals - PAUSES - 1 } else { self.refusals };
        self.commands.push_back(Command::SendAgain { pause, may_queue });
    }
}
