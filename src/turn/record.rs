//! What a turn that has ended hands on to the next, in its conversation's record.

use crate::{
    definition::notes,
    store::state::{
        cause::Cause,
        journal::Queued,
        records::{ConversationRecord, Health, Replaced, Settled},
    },
    types::message::{CallStatus, Status, ToolCall},
};

/// A quick run of turns spares a write of the record for each.
const ACTIVITY_STEP: std::time::Duration = std::time::Duration::from_secs(5);
const MAX_UNTOLD: usize = 100;
const MAX_CALL_IDS: usize = 64;
/// Older names needn't be kept, since the seal of an earlier input has them.
const MAX_LEFT_OUT: usize = 128;
const MAX_REPLACED: usize = 50;
/// Enough for the pictures of one input, under the default limits.
const MAX_REPLACED_BYTES: usize = 16 << 20;

impl ConversationRecord {
    /// Takes in what a settled turn hands on to the next. It is safe to repeat.
    pub(super) fn note_settled(&mut self, queued: &Queued, settled: &Settled) {
        let outcome = &settled.outcome;
        if settled.health != Health::Ready {
            self.health = settled.health;
        }
        if outcome.status == Status::Completed {
            // Its input's seal told the gateway of both, and stays in Letta's history.
            (self.has_failed, self.left_out) = (false, Vec::new());
        }
        if outcome.sent && self.last_active.is_none_or(|last| last + ACTIVITY_STEP <= settled.time)
        {
            self.last_active = Some(settled.time);
        }
        self.has_failed |= outcome.status == Status::Failed && outcome.sent;
        self.has_given_up |= outcome.status == Status::Interrupted && queued.can_resume();
        self.left_out.retain(|name| !settled.left_out.contains(name));
        self.left_out.extend_from_slice(&settled.left_out);
        keep_newest(&mut self.left_out, MAX_LEFT_OUT);
        if outcome.status == Status::Completed {
            (self.has_history, self.restoring, self.has_given_up) = (true, false, false);
            self.untold_from.take_if(|first| first != queued.id.as_str());
            self.untold.retain(|call| !settled.told.iter().any(|key| key == call.key()));
        }
        for call in &outcome.tool_calls {
            call.track_unknown(&mut self.unknown);
            if outcome.status != Status::Completed {
                self.tell_later(call);
            }
        }
        if !outcome.was_answered() && (!outcome.sent || outcome.status == Status::Cancelled) {
            news_of(&queued.cause).inspect(|call| self.tell_later(call));
        }
        self.note_replaced(queued, settled);
        for id in &settled.call_ids {
            self.call_ids.retain(|known| known != id);
            self.call_ids.push(id.clone());
        }
        if self.untold.len() > MAX_UNTOLD {
            // A runaway model's refusals must not push out the calls that had an effect.
            self.untold.retain(|call| call.status.started() || call.status == CallStatus::Pending);
        }
        keep_newest(&mut self.untold, MAX_UNTOLD);
        keep_newest(&mut self.call_ids, MAX_CALL_IDS);
    }

    pub(crate) fn tell_later(&mut self, call: &ToolCall) {
        self.untold.retain(|told| told.key() != call.key());
        self.untold.push(notes::abridge(call));
    }

    fn note_replaced(&mut self, queued: &Queued, settled: &Settled) {
        let outcome = &settled.outcome;
        let is_unanswered = settled.is_replaced && !outcome.was_answered();
        if is_unanswered && queued.asked().input.is_some() {
            self.replaced.retain(|earlier| earlier.turn != queued.id);
            self.replaced.push(Replaced {
                turn: queued.id.clone(),
                content: queued.content.clone(),
                has_earlier: queued.cause.brings_replaced(),
            });
            let mut bytes = 0;
            let fits = |input: &&Replaced| {
                bytes += input.content.len();
                bytes <= MAX_REPLACED_BYTES
            };
            let count = self.replaced.iter().rev().take(MAX_REPLACED).take_while(fits).count();
            keep_newest(&mut self.replaced, count.max(1));
        } else if queued.cause.brings_replaced() && outcome.sent {
            self.replaced.clear();
        }
    }
}

/// The call whose end a follow-up was to tell the model of, unless it was to run that call itself.
pub(super) fn news_of(cause: &Cause) -> Option<ToolCall> {
    match cause {
        Cause::Completion(call) => Some(*call.clone()),
        Cause::Decision(decided) if !decided.approved => Some(decided.denied_call()),
        Cause::Decision(decided) if !decided.runs_call() => Some(decided.parked.call.clone()),
        _ => None,
    }
}

fn keep_newest<T>(items: &mut Vec<T>, count: usize) {
    items.drain(..items.len().saturating_sub(count));
}
