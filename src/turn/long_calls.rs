//! Calls whose result comes after their tool has returned.
//!
//! Before the tool starts, a follow-up turn that reports no result is put in the inbox, due at the
//! deadline. A result replaces it with one that is due at once, under the same key.

use super::TurnQueue;
use crate::{
    definition::request::TurnRequest,
    store::state::{cause::Cause, waiting::Waiting},
    tool::{context::completion_name, set::Long},
    types::{
        error::Result,
        message::{CallStatus, ToolCall},
        time::{self, FOREVER, to_micros},
    },
    waiting::{
        mailbox::LockedInbox,
        slot::{NEVER, Slot, SlotKind},
    },
};

const LAPSED: &str = "Its deadline passed with no result.";
const KEY_PREFIX: &str = "completion:";

/// The key of a follow-up turn, by the last part of the completion id.
pub(crate) fn key(name: &str) -> String {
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
        let mut mailbox = LockedInbox::lock(&self.services.backlog, &self.address.path()).await?;
        mailbox.accept(Slot::new(SlotKind::Awaited, &key, time), &waiting, usize::MAX).await?;
        mailbox.release().await;
        Ok(())
    }

    /// Withdraws the follow-up of a call whose tool failed to start the work.
    pub(crate) async fn await_no_result(&self, call: &ToolCall) -> Result<()> {
        let mut mailbox = LockedInbox::lock(&self.services.backlog, &self.address.path()).await?;
        let key = follow_up_key(call);
        if mailbox.find(&key).is_some_and(|slot| slot.kind == SlotKind::Awaited) {
            mailbox.withdraw(&key).await?;
        }
        mailbox.release().await;
        Ok(())
    }
}
