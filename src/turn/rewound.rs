//! Finishes a rewind that was cut short, and notes the results of long calls, which outlast one.

use super::{ConversationLease, TurnQueue};
use crate::{
    definition::notes,
    store::{
        context,
        memory::{Owner, Versions},
        state::{
            keys::UNFINISHED,
            knowledge::Version,
            records::{ConversationRecord, Rewinding},
        },
    },
    tool::run::cut,
    types::{error::Result, ids::TurnKey, memory::Reverted, message::ToolCall},
    util::boxed,
};

/// The record is read before every turn, so it keeps few of these, and little of each.
const MAX_COMPLETED_CALLS: usize = 10;
const MAX_ARGUMENT_CHARS: usize = 2_000;

impl TurnQueue {
    /// Drops what the record's rewind has yet to drop. Each step is safe to repeat.
    pub(crate) async fn finish_rewind(&self, owner: &ConversationLease) -> Result<Reverted> {
        let Some(ConversationRecord { rewinding: Some(rewinding), letta_agent, rewinds, .. }) =
            owner.find_record().await
        else {
            return Ok(Reverted::default());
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
        let reverted = self.undo_memory(&rewinding).await?;
        // A transcript store doesn't check leases, so the lease is checked here just before it writes.
        let transcript = self.services.transcripts.of(address.path(), &letta_agent);
        transcript.drop_from(&rewinding.first_turn, || lease.check()).await?;
        context::delete_others(state, lease, &owner.record().await?).await?;
        let rewinds = rewinds + 1;
        owner.update_record(|record| (record.rewinding, record.rewinds) = (None, rewinds)).await?;
        self.hub.reload(Some(rewinds));
        Ok(reverted)
    }

    /// The definition says which of the two memories the turns wrote to, and may have changed since.
    #[boxed]
    async fn undo_memory(&self, Rewinding { turns, since, .. }: &Rewinding) -> Result<Reverted> {
        let is_dropped = |_, version: &Version| {
            version.author.source().is_some_and(|(conversation, own)| {
                conversation == self.address.key.as_str() && own.iter().any(|it| turns.contains(it))
            })
        };
        let (mut all, address) = (Reverted::default(), self.address.clone());
        for owner in [Owner::Agent(address.agent.clone()), Owner::Conversation(address)]
            .iter()
            .filter(|_| since.is_some())
        {
            let mut locked = Versions::of(&self.services.state, owner).lock().await?;
            let Reverted { undone, kept } = locked.undo(*since, is_dropped).await?;
            locked.release().await;
            all.undone.extend(undone);
            all.kept.extend(kept);
        }
        Ok(all)
    }
}

impl ConversationRecord {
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
}

/// A call as the record keeps it.
pub(crate) fn brief(call: &ToolCall) -> ToolCall {
    let mut call = notes::abridge(call);
    let arguments = call.arguments.to_string();
    if arguments.len() > MAX_ARGUMENT_CHARS {
        call.arguments = cut(arguments, MAX_ARGUMENT_CHARS).into();
    }
    call
}
