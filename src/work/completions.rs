//! Takes the results of long calls.

use std::sync::Arc;

use crate::{
    store::state::{cause::Cause, records::Effect, waiting::Waiting},
    tool::{
        effect_name::EffectName,
        run::{CallEnd, cut},
    },
    turn::{ConversationLease, Services, TurnQueue, long_calls},
    types::{
        error::{Error, ErrorKind, Result},
        ids::locate,
        limits::MAX_TOOL_OUTPUT_CHARS,
        message::ToolCall,
        time::{self, to_micros},
    },
    waiting::{
        mailbox::LockedInbox,
        slot::{Slot, SlotKind},
    },
};

/// Stores a long call's result. `false` if it has one already, or its deadline's follow-up has begun.
pub(crate) async fn complete(services: &Arc<Services>, id: &str, end: CallEnd) -> Result<bool> {
    let not_found = || {
        let message = format!(
            "no call awaits a result under the id {:?}; take it from `ToolContext::completion_id`",
            cut(id.to_owned(), 300)
        );
        Error::new(ErrorKind::NotFound, message)
    };
    let (path, key) =
        locate(id).map(|(path, name)| (path, long_calls::key(name))).ok_or_else(not_found)?;
    let mut mailbox = LockedInbox::lock(&services.backlog, &path).await?;
    let Some(slot) = mailbox.find(&key) else {
        return mailbox.settled(&key).await?.map(|_| false).ok_or_else(not_found);
    };
    if slot.kind != SlotKind::Awaited || mailbox.is_taken(&slot) {
        return Ok(false);
    }
    let (waiting, mut request) = mailbox.read(&slot).await?;
    if let Cause::Completion(call) = &mut request.cause {
        // Only whoever starts the follow-up knows the definition, and cuts it to that one's limit.
        (call.status, call.output) = (end.status, Some(cut(end.output, MAX_TOOL_OUTPUT_CHARS)));
    }
    let waiting = Waiting::new(&waiting.address, &key, &request)?;
    mailbox.insert(Slot::new(SlotKind::Completed, &key, to_micros(time::now())), &waiting).await?;
    mailbox.remove(|other| *other == slot).await?;
    mailbox.release().await;
    Ok(true)
}

impl TurnQueue {
    /// Stores how a long call ended, under its effect's name and in the conversation's record, which
    /// decide whether a repeat may run. It is safe to repeat.
    pub(crate) async fn note_result(
        &self,
        owner: &ConversationLease,
        call: &ToolCall,
    ) -> Result<()> {
        let state = &self.services.state;
        if let Some(name) = EffectName::of(&self.address.agent, call) {
            let busy = || Error::busy("the effect's name", "a call that is running");
            let held = name.hold(state, Default::default()).await?.ok_or_else(busy)?;
            if let Some(effect) =
                state.get(&name.key()).await?.filter(|it| it.call.key() == call.key())
            {
                held.store(&Effect { call: call.clone(), deadline: None, ..effect }).await?;
            }
            held.lease.release().await;
        }
        owner.update_record(|record| record.note_completed(call)).await
    }
}
