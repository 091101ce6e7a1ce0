//! Decides what follows each attempt at a turn, and how the turn ends.
//!
//! | The attempt ended | The turn has attempts left | It has none |
//! |---|---|---|
//! | since its model is down, and it may wait or has another | tries again | tries again |
//! | to wait for its task | tries again | tries again |
//! | since Letta lost its tools or its input | tries again | tries again, a few times |
//! | since the link to Letta was lost | tries again | settles as interrupted |
//! | with a shutdown, a lost lease or a failed write | is suspended | settles as interrupted |
//! | in any other way, or with a cancel | settles | settles |
//!
//! A turn that was resting when it was cut off always has an attempt left.

use std::time::SystemTime;

use super::{Command, Machine, models::Models};
use crate::{
    store::state::{
        journal::Mark,
        records::{Health, Settled},
    },
    types::{
        error::{Error, ErrorKind},
        event::Event,
        outcome::{Ending, Outcome},
    },
};

/// What one attempt hands on to the next, apart from the journal.
#[derive(Debug, Default)]
pub(super) struct Attempts {
    /// Whether the turn was taken up from its journal.
    pub is_recovered: bool,
    /// Whether an earlier attempt may have left something in Letta, and the conversation's record
    /// doesn't say so yet.
    pub left_unconfirmed: bool,
    /// The keys of the calls of earlier turns that the input told the model of.
    pub told: Vec<String>,
    /// Whether the input went into a conversation that is being restored from its transcript.
    pub is_rebuilt: bool,
    /// Set if the last request failed before its reply began, and the model has nothing new to be told.
    /// It has the keys of the calls whose results that request had only in a note.
    pub intact: Option<Vec<String>>,
    /// What the gateway knew the last input by.
    pub ticket: Option<String>,
    /// Whether the turn has failed in a way that sending it again wouldn't mend.
    pub has_failed_for_good: bool,
    pub models: Models,
}

#[derive(Debug, PartialEq)]
pub(crate) enum Next {
    /// Another attempt, under the same lease.
    TryAgain(Error),
    /// The turn is left to its journal, for the lease's next holder.
    Suspend(Error),
    Settle(Ending),
}

impl Machine {
    pub(crate) fn is_recovered(&self) -> bool {
        self.attempts.is_recovered
    }

    /// Whether nobody would send the turn again if it ended unsent.
    pub(crate) fn has_no_caller(&self) -> bool {
        self.plan.queued.cause.is_background() || self.attempts.is_recovered
    }

    pub(crate) fn left_unconfirmed(&self) -> bool {
        self.attempts.left_unconfirmed
    }

    /// Whether a turn whose outcome can't be stored may go on from its journal.
    pub(crate) fn has_attempts_left(&self, now: SystemTime) -> bool {
        self.plan.queued.has_attempts_left(self.state(), now)
    }

    /// Whether the turn has been cut off, and is to go on.
    pub(crate) fn will_resume(&self, now: SystemTime) -> bool {
        matches!(self.ending, Some(Ending::Interrupted(_)))
            && (self.awaits_task || self.may_resume(now))
    }

    /// Whether a crash in this attempt would make the turn give up.
    pub(crate) fn is_last_attempt(&self) -> bool {
        let (state, queued) = (self.state(), &self.plan.queued);
        let is_to_be_counted = !self.is_counted && !state.is_resting;
        queued.can_resume()
            && state.used_resumes.saturating_add(is_to_be_counted.into()) >= queued.max_resumes
    }

    /// Nothing of the turn's runs from now on. Says whether the journal has yet to be told.
    pub(crate) fn rest(&mut self) -> bool {
        // An earlier crash that has yet to be counted stays the turn's.
        let is_news = self.is_counted && !self.state().is_resting;
        is_news.then(|| self.note(Mark::Rests)).is_some()
    }

    pub(crate) fn go_on(&mut self) {
        if self.is_counted && self.state().is_resting {
            self.note(Mark::GoesOn);
        }
    }

    /// Ends the attempt, so that the turn can wait for its task for longer than Letta would.
    pub(crate) fn stop_for_task(&mut self, reason: &str) {
        self.stop(Ending::Interrupted(Error::new(ErrorKind::Interrupted, reason)));
        self.awaits_task = true;
    }

    /// A turn with no caller that fails so has an outcome, even if it was never sent.
    pub(crate) fn fail_for_good(&mut self, error: Error) -> Ending {
        self.attempts.has_failed_for_good = true;
        Ending::Failed(error)
    }

    fn may_resume(&self, now: SystemTime) -> bool {
        self.plan.queued.may_resume(self.state(), now)
    }

    /// The host has cancelled the turn. That is journalled before anything else, so that it outlasts
    /// a crash during the wait for Letta.
    pub(crate) fn cancel(&mut self) {
        let could_go_on = matches!(self.ending, None | Some(Ending::Interrupted(_)));
        self.stop(Ending::Cancelled);
        if could_go_on && !self.state().is_cancelled {
            self.journal.mark(Mark::Cancelled);
            self.commands.push_front(Command::Flush);
        }
    }

    /// The link to Letta is gone. A turn that can try again first lets its tools finish, so that their
    /// results are known, and then this returns `true`.
    pub(crate) fn link_lost(&mut self, cause: Error, now: SystemTime) -> bool {
        let waits = self.ending.is_none() && self.may_resume(now);
        match waits {
            true => self.lost_link = Some(cause),
            false => self.lost(cause),
        }
        waits
    }

    /// None of the host's tools is running.
    pub(crate) fn tools_are_idle(&mut self) {
        if let Some(cause) = self.lost_link.clone() {
            self.lost(cause);
        }
    }

    /// How the attempt ends if the conversation can't be made ready for its input.
    pub(crate) fn not_prepared(&mut self, error: Error) -> Ending {
        let is_resumed = self.state().resumes > 0;
        let is_of_store = matches!(
            error.kind(),
            ErrorKind::Store | ErrorKind::StoreUnavailable | ErrorKind::LeaseLost
        );
        if error.is_outage() {
            Ending::Failed(error)
        } else if is_resumed && error.is_retryable() {
            self.lost_link = Some(error.clone());
            Ending::Interrupted(error)
        } else if is_of_store && (is_resumed || self.state().is_committed()) {
            // The turn has begun, so this cuts it off as any other failed write does.
            Ending::Interrupted(error)
        } else {
            Ending::Failed(error)
        }
    }

    /// Call it once the attempt has an ending. After [`Next::TryAgain`], the machine is ready for
    /// [`count_attempt`](Self::count_attempt).
    pub(crate) fn after_attempt(&mut self, is_cancelled: bool, now: SystemTime) -> Next {
        let cause = match self.ending.clone().unwrap_or_else(shutting_down) {
            Ending::Interrupted(_) if is_cancelled => return Next::Settle(Ending::Cancelled),
            Ending::Interrupted(cause) => cause,
            Ending::Failed(error) if !is_cancelled && self.outlasts(&error, now) => {
                self.rest();
                return self.try_again(error);
            }
            ending => return Next::Settle(ending),
        };
        let may_resume = self.may_resume(now);
        let tries_again = match self.starts_over {
            _ if self.awaits_task => true,
            // Nothing crashed and nothing is in doubt, so this is for every turn.
            true => self.state().used_resumes < self.plan.limits.resumes,
            false => may_resume && self.lost_link.as_ref() == Some(&cause),
        };
        if !tries_again {
            return if may_resume {
                Next::Suspend(cause)
            } else {
                Next::Settle(Ending::Interrupted(cause))
            };
        }
        self.attempts.intact = None;
        self.try_again(cause)
    }

    fn try_again(&mut self, cause: Error) -> Next {
        self.attempts.left_unconfirmed |= self.health() != Some(Health::Ready);
        let last = std::mem::replace(self, Self::new(self.plan.clone(), None));
        (self.journal, self.attempts) = (last.journal, last.attempts);
        (self.is_counted, self.refused) = (false, last.refused);
        Next::TryAgain(cause)
    }

    /// Journals another attempt before it does anything, so that a turn that kills its host is
    /// counted too. The conversation's record must say by now what was
    /// [left unconfirmed](Self::left_unconfirmed).
    pub(crate) fn count_attempt(&mut self, reason: String) {
        (self.attempts.left_unconfirmed, self.is_counted) = (false, true);
        self.end_cut_off_calls();
        let attempt = self.state().resumes.saturating_add(1);
        let discarded = self.state().unfinished_text().to_owned();
        self.mark(if self.state().is_resting { Mark::Continued } else { Mark::Resumed });
        self.emit(Event::Retry { attempt, reason, discarded });
        self.commands.push_back(Command::Flush);
    }

    fn end_cut_off_calls(&mut self) {
        let calls = self.state().cut_off_calls().into_iter();
        self.commands.extend(calls.map(|call| Command::Record { call, code: "crash" }));
    }

    /// Accounts for the calls that no attempt got to, before the turn settles.
    pub(crate) fn close_calls(&mut self) {
        // An approved call shows as not started, so that the model is told of it later.
        if let Some((call, _)) = self.unseen_approved_call() {
            self.emit(Event::ToolCall { call: Box::new(call) });
        }
        if self.attempts.is_recovered {
            self.end_cut_off_calls();
        }
    }

    pub(crate) fn outcome(&self, ending: Ending) -> Outcome {
        self.state().outcome(&self.plan.queued.key, ending)
    }

    /// What is recorded of the turn. `None` if it never left the host, and so its key is free.
    pub(crate) fn settled(&self, ending: Ending, now: SystemTime) -> Option<Settled> {
        let is_final = self.attempts.has_failed_for_good && self.has_no_caller()
            || self.plan.queued.is_always_recorded();
        if !self.state().is_committed() && ending != Ending::Cancelled && !is_final {
            return None;
        }
        let is_replaced = ending == Ending::Cancelled && self.state().is_replaced;
        let mut outcome = self.outcome(ending);
        outcome.rebuilt = self.attempts.is_rebuilt;
        outcome.value = self.value.clone().or(outcome.value);
        let health = self.health().unwrap_or(Health::Stuck);
        Some(Settled {
            id: self.plan.queued.id.clone(),
            digest: self.plan.queued.digest.clone(),
            time: now,
            health: if self.attempts.left_unconfirmed { Health::Unconfirmed } else { health },
            call_ids: self.calls.all.iter().map(|call| call.call.id.clone()).collect(),
            told: self.attempts.told.clone(),
            left_out: self.left_out(),
            is_replaced,
            allowances: self.allowances(),
            details: self.plan.queued.details(self.state()),
            outcome,
        })
    }
}

pub(crate) fn shutting_down() -> Ending {
    let message = "the runtime shut down before the turn ended; go on with it after a restart";
    Ending::Interrupted(Error::new(ErrorKind::Interrupted, message))
}
