//! What the machine asks of its driver, and what the driver answers.

use super::CallIndex;
use crate::{
    letta::protocol::command::Outbound,
    store::state::journal::Mark,
    tool::review::ReviewStage,
    types::{event::Event, message::ToolCall},
};

/// What the driver has to do, in order. Each is complete before the next begins.
#[derive(Debug, PartialEq)]
pub(crate) enum Command {
    /// Make the conversation ready, journal the `sending` mark, and send an input.
    Deliver {
        client_id: String,
        what: Delivery,
    },
    /// Send the last input again after a pause. Letta has refused it unread, for needing its queue.
    SendAgain {
        pause: std::time::Duration,
        may_queue: bool,
    },
    Send(Outbound),
    Emit(Event),
    /// Nothing: the machine adds it to the journal when its place in this order comes.
    Mark(Mark),
    /// Write what the machine has for the journal.
    Flush,
    /// Charge the turn's tokens to its stored budgets, and stop it if one is used up.
    CheckBudgets,
    /// Decide whether the call may run, and answer with `Machine::reviewed`.
    Review(Review),
    DropReview,
    /// Journal that the call is about to start.
    MarkStarted(ToolCall),
    /// Run the host's tool, and answer with `Machine::ran` or `Machine::had_no_effect`.
    Run(CallIndex, ToolCall),
    /// Find out whether a call of an earlier attempt had its effect, and answer the same way.
    Reconcile(CallIndex, ToolCall),
    /// Wait for the call that has this one's effect name, and answer with `Machine::ran`.
    Follow(CallIndex, ToolCall),
    /// Journal, audit and announce how the call ended.
    Record {
        call: ToolCall,
        code: &'static str,
    },
    /// Signal the tools that are running.
    SignalTools,
}

#[derive(Debug, PartialEq)]
pub(crate) enum Delivery {
    /// The turn's own input or, if Letta has that from an earlier attempt, a note to go on.
    Input,
    /// The same in a fork, since Letta refused it unread: the conversation is stuck.
    InputInFork,
    /// A reminder to hand in the typed result.
    Nudge,
}

#[derive(Debug, PartialEq)]
pub(crate) struct Review {
    pub index: CallIndex,
    pub call: ToolCall,
    pub stage: ReviewStage,
    /// An identical call's effect is unknown.
    pub repeats_unknown: bool,
}
