//! Calls whose result comes after their tool has returned.
//!
//! Before the tool starts, the call's follow-up turn is put in the inbox as it would be at the
//! deadline. A result replaces it by one that is due at once, under the same key.

use std::sync::Arc;

use super::{ConversationLease, Services, TurnQueue};
use crate::{
    definition::request::TurnRequest,
    store::state::{cause::Cause, records::Effect, waiting::Waiting},
    tool::{
        context::completion_name,
        effect_name::EffectName,
        run::{CallEnd, cut},
        set::Long,
    },
    types::{
        error::{Error, ErrorKind, Result},
        ids::{definition_in, locate},
        limits::Limits,
        message::{CallStatus, ToolCall},
        time::{self, FOREVER, to_micros},
    },
    waiting::{
        mailbox::Mailbox,
        slot::{NEVER, Slot, Sort},
    },
};

/// Follows the output with which a long tool says that it has started.
pub(crate) const GOES_ON: &str =
    "\n[The work goes on. You will be told its result in a later message, so don't call it again.]";
const LAPSED: &str = "Its deadline passed with no result.";
const KEY_PREFIX: &str = "completion:";

fn key(name: &str) -> String {
    format!("{KEY_PREFIX}{name}")
}

/// The key of the turn that tells the model how a call ended.
pub(crate) fn follow_up_key(call: &ToolCall) -> String {
    key(&completion_name(call.key()))
}

/// The last part of the completion id, by the follow-up's key.
pub(crate) fn name_in(key: &str) -> &str {
    key.strip_prefix(KEY_PREFIX).unwrap_or(key)
}

impl TurnQueue {
    /// `caller` is the request of the turn that makes the call.
    pub(crate) async fn await_result(
        &self,
        call: &ToolCall,
        long: Long,
        caller: &TurnRequest,
    ) -> Result<()> {
        let key = follow_up_key(call);
        let lapsed =
            ToolCall { status: CallStatus::Unknown, output: Some(LAPSED.into()), ..call.clone() };
        let request = TurnRequest {
            cause: Cause::Completion(Box::new(lapsed)),
            context: caller.context.clone(),
            bounds: caller.bounds.without_budget(),
            ..TurnRequest::default()
        };
        let waiting = Waiting::new(&self.address, &key, &request)?;
        let time = long.deadline.map_or(NEVER, |span| to_micros(time::now() + span.min(FOREVER)));
        let mut mailbox = Mailbox::lock(&self.services.backlog, &self.address.path()).await?;
        mailbox.accept(Slot::new(Sort::Awaited, &key, time), &waiting, usize::MAX).await?;
        mailbox.release().await;
        Ok(())
    }

    /// For a call whose tool failed to start the work.
    pub(crate) async fn await_no_result(&self, call: &ToolCall) -> Result<()> {
        let mut mailbox = Mailbox::lock(&self.services.backlog, &self.address.path()).await?;
        let key = follow_up_key(call);
        if mailbox.find(&key).is_some_and(|slot| slot.sort == Sort::Awaited) {
            mailbox.withdraw(&key).await?;
        }
        mailbox.release().await;
        Ok(())
    }

    /// Lets the guards against repeats know how a long call ended. It is safe to repeat.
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

/// Says whether this is the result that counts.
pub(crate) async fn complete(services: &Arc<Services>, id: &str, end: CallEnd) -> Result<bool> {
    let not_found = || {
        let message = format!(
            "no call awaits a result under the id {:?}; take it from `ToolContext::completion_id`",
            cut(id.to_owned(), 300)
        );
        Error::new(ErrorKind::NotFound, message)
    };
    let (path, key) = locate(id).map(|(path, name)| (path, key(name))).ok_or_else(not_found)?;
    let served = services.backlog.lanes.served(definition_in(&path));
    let limit =
        served.map_or(Limits::default().tool_output_chars, |it| it.0.limits.tool_output_chars);
    let mut mailbox = Mailbox::lock(&services.backlog, &path).await?;
    let Some(slot) = mailbox.find(&key) else {
        return mailbox.settled(&key).await?.map(|_| false).ok_or_else(not_found);
    };
    if slot.sort != Sort::Awaited || mailbox.is_taken(&slot) {
        return Ok(false);
    }
    let (waiting, mut request) = mailbox.read(&slot).await?;
    if let Cause::Completion(call) = &mut request.cause {
        (call.status, call.output) = (end.status, Some(cut(end.output, limit)));
    }
    let waiting = Waiting::new(&waiting.address, &key, &request)?;
    mailbox.insert(Slot::new(Sort::Completed, &key, to_micros(time::now())), &waiting).await?;
    mailbox.remove(|other| *other == slot).await?;
    mailbox.release().await;
    Ok(true)
}
