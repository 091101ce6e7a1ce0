//! What a rewind leaves in the conversation's record, and the steps that finish it.

use super::{ConversationLease, TurnQueue};
use crate::{
    definition::notes,
    store::state::{keys::UNFINISHED, records::ConversationRecord},
    tool::run::cut,
    types::{error::Result, ids::TurnKey, message::ToolCall},
};

/// The record is read before every turn, so it keeps few of these, and little of each.
const MAX_DROPPED_CALLS: usize = 50;
const MAX_COMPLETED_CALLS: usize = 10;
const MAX_ARGUMENT_CHARS: usize = 2_000;

impl TurnQueue {
    /// Drops what the record's rewind has yet to drop. Each step is safe to repeat.
    pub(crate) async fn finish_rewind(&self, owner: &ConversationLease) -> Result<()> {
        let Some(ConversationRecord { rewinding: Some(rewinding), letta_agent, rewinds, .. }) =
            owner.find_record().await
        else {
            return Ok(());
        };
        let (state, lease, address) = (&self.services.state, owner.lease(), &self.address);
        for id in &rewinding.parked {
            self.services.backlog.unpark(lease, &address.agent, id).await?;
        }
        for key in &rewinding.turns {
            let listed = UNFINISHED.of_turn(address, &TurnKey::new(key)?);
            if state.has(&listed).await? {
                lease.delete(&listed).await?;
            }
        }
        // A transcript store doesn't check leases, so the lease is checked here just before it writes.
        let transcript = self.services.transcripts.of(address.path(), &letta_agent);
        transcript.drop_from(&rewinding.first_turn, || lease.check()).await?;
        let rewinds = rewinds + 1;
        owner.update_record(|record| (record.rewinding, record.rewinds) = (None, rewinds)).await?;
        self.hub.reload(Some(rewinds));
        Ok(())
    }
}

impl ConversationRecord {
    /// Whether a rewind that has yet to finish drops this parked call.
    pub(crate) fn is_withdrawing(&self, id: &str) -> bool {
        self.rewinding.iter().flat_map(|rewinding| &rewinding.parked).any(|parked| parked == id)
    }

    /// Makes a repeat of these calls need approval, as that of an unknown effect does.
    pub(crate) fn guard_repeats<'a>(&mut self, calls: impl Iterator<Item = &'a ToolCall>) {
        for entry in calls.map(|call| call.guard_entry(call.own_key.is_some())) {
            if !self.unknown.contains(&entry) {
                self.unknown.push(entry);
            }
        }
    }

    /// Notes how a long call ended. It is safe to repeat.
    pub(crate) fn note_completed(&mut self, call: &ToolCall) {
        match self.dropped_calls.iter_mut().find(|dropped| dropped.key() == call.key()) {
            // Its turn was rewound, so a repeat needs approval however it ended.
            Some(dropped) => *dropped = brief(call),
            None => call.track_unknown(&mut self.unknown),
        }
        self.completed.retain(|known| known.key() != call.key());
        self.completed.push(brief(call));
        self.completed.drain(..self.completed.len().saturating_sub(MAX_COMPLETED_CALLS));
    }

    /// Has the next turn tell the model of `kept` calls, and of all the effects that were rewound.
    /// Those of earlier rewinds are among them, since the turn that told of them may be dropped.
    pub(crate) fn retell<'a>(
        &mut self,
        kept: impl Iterator<Item = &'a ToolCall>,
        effects: &[ToolCall],
    ) {
        for call in effects {
            self.dropped_calls.retain(|known| known.key() != call.key());
            self.dropped_calls.push(brief(call));
        }
        self.dropped_calls.drain(..self.dropped_calls.len().saturating_sub(MAX_DROPPED_CALLS));
        self.untold = kept.map(notes::abridge).collect();
        self.untold.drain(..self.untold.len().saturating_sub(MAX_DROPPED_CALLS));
        self.untold.extend(self.dropped_calls.iter().cloned());
    }
}

fn brief(call: &ToolCall) -> ToolCall {
    let mut call = notes::abridge(call);
    let arguments = call.arguments.to_string();
    if arguments.len() > MAX_ARGUMENT_CHARS {
        call.arguments = cut(arguments, MAX_ARGUMENT_CHARS).into();
    }
    call
}
