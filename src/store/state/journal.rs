//! A turn's journal, and recovery as a pure function of it.

mod state;
#[cfg(test)]
pub(crate) mod tests;

use std::{sync::Arc, time::SystemTime};

use serde::{Deserialize, Serialize, de::IgnoredAny};
use serde_json::Value;

pub(crate) use self::state::{HookDecision, Mark, ResultSeen, TurnState};
use super::{
    State,
    cause::Cause,
    keys::{Key, PENDING},
    records::{ConversationRecord, Details, Health, Settled, Unfinished},
};
use crate::types::{
    budget::{Allowance, Bounds},
    error::{Error, ErrorKind, Result},
    event::Event,
    ids::{ConversationAddress, TurnId, TurnKey},
    interaction::Origin,
    message::{Message, Part, ToolCall},
    outcome::Ending,
    work::TurnCause,
};

/// What the model and the host are told of a call that was running when its turn ended.
pub(crate) const CUT_OFF: &str =
    "The call was cut off while it ran. It may or may not have had its effect.";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Entry {
    /// Always the first entry: the intent to send.
    Queued(#[serde(deserialize_with = "super::v1::queued")] Arc<Queued>),
    /// The input may have been sent. This entry is made durable before its first byte goes out.
    Sending,
    /// What has happened since the last entry, and perhaps the key of a call about to start.
    Progress {
        events: Vec<Event>,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        starting: Option<String>,
        /// Each with the number of these events that came before it.
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        marks: Vec<(usize, Mark)>,
    },
}

/// An accepted turn, with all that another process needs to run it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Queued {
    pub id: TurnId,
    pub address: ConversationAddress,
    pub key: TurnKey,
    /// A digest of the input without its context, to notice a key that is reused for other input.
    pub digest: String,
    /// What the user said, with images as references.
    pub message: Message,
    pub model: String,
    #[serde(with = "crate::types::time")]
    pub time: SystemTime,
    pub cause: Cause,
    pub context: Value,
    pub bounds: Bounds,
    /// The request's `Content`, as JSON. Only a turn that resumes has to decode its images and
    /// compile its schema.
    pub content: String,
    /// Rises within a conversation's queue, even if the clock is set back.
    pub position: u64,
    /// How often it may go on after a cut that it may have caused. With zero, it never resumes.
    pub max_resumes: u32,
    #[serde(with = "crate::types::time")]
    pub resume_until: SystemTime,
    /// For a turn that replaces others: the count of rewinds that its conversation has once they are dropped.
    /// It is journalled before that rewind, and is void without it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub after_rewind: Option<u64>,
}

impl Queued {
    /// Whether it was accepted with any attempts beyond the first.
    pub(crate) fn can_resume(&self) -> bool {
        self.max_resumes > 0
    }

    pub(crate) fn has_attempts_left(&self, state: &TurnState, now: SystemTime) -> bool {
        let is_allowed = state.is_resting || state.used_resumes < self.max_resumes;
        self.can_resume() && is_allowed && now < self.resume_until
    }

    /// Whether it is recorded even if it ends unsent. Otherwise its input would go with the turns that it
    /// replaced.
    pub(crate) fn is_always_recorded(&self) -> bool {
        self.after_rewind.is_some()
    }

    /// Whether it was to replace turns, and their rewind never came.
    pub(crate) fn is_void(&self, record: &ConversationRecord) -> bool {
        self.after_rewind
            .is_some_and(|needed| record.rewinds < needed && record.rewinding.is_none())
    }

    /// The budgets that the store counts its tokens in.
    pub(crate) fn allowances(&self, state: &TurnState) -> Vec<Allowance> {
        let mut bounds = self.bounds.clone();
        state.hook.iter().flat_map(|hook| hook.allowance.clone()).for_each(|it| bounds.draw_on(it));
        bounds.allowances
    }

    /// Whether it would go on, if it were cut off now.
    pub(crate) fn may_resume(&self, state: &TurnState, now: SystemTime) -> bool {
        !state.is_cancelled && self.has_attempts_left(state, now)
    }

    /// Whether it is a task whose caller has ended, so that nobody will take its answer.
    pub(crate) async fn is_abandoned(&self, state: &State) -> Result<bool> {
        let Some(caller) = self.cause.callers().last() else { return Ok(false) };
        // A release puts an imported journal in its place before it deletes the held one.
        let caller = PENDING.at(caller);
        Ok(!state.has(&caller.held()).await? && !state.has(&caller).await?)
    }

    pub(crate) fn described_cause(&self) -> TurnCause {
        // An event is the one input with no message.
        self.cause.describe(self.message.parts.is_empty())
    }

    pub(crate) fn details(&self, state: &TurnState) -> Details {
        state.details(&self.cause, self.described_cause())
    }

    pub(crate) fn journal_path(&self) -> String {
        PENDING.of_turn(&self.address, &self.key).path().to_owned()
    }

    pub(crate) fn origin(&self) -> Origin {
        self.address.origin(self.key.as_str(), self.context.clone())
    }

    pub(crate) fn unfinished(&self, sent: bool) -> Unfinished {
        let bounds = self.is_plain_text().then(|| self.bounds.clone());
        Unfinished {
            origin: self.origin(),
            text: self.message.text(),
            sent,
            time: self.time,
            bounds,
        }
    }

    /// Whether its text, key, context and bounds are all that there is to its input.
    fn is_plain_text(&self) -> bool {
        #[derive(Deserialize)]
        struct Content {
            result: Option<IgnoredAny>,
        }
        let parts = &self.message.parts;
        matches!(self.cause, Cause::Send | Cause::Task { .. })
            && !parts.is_empty()
            && parts.iter().all(|part| matches!(part, Part::Text { .. }))
            && serde_json::from_str(&self.content).is_ok_and(|it: Content| it.result.is_none())
    }
}

/// What to do about a journal whose turn has no outcome, and doesn't resume.
#[derive(Debug, PartialEq)]
pub(crate) enum Recovery {
    /// Nothing left the host, so the key is free.
    NeverSent,
    /// It is never sent again. `cut_off` are the calls that were running.
    Interrupted { settled: Box<Settled>, cut_off: Vec<ToolCall> },
}

/// A journal's first entry and the rest, if there is such a journal.
pub(crate) async fn read(state: &State, key: &Key<Entry>) -> Result<Option<(Queued, Vec<Entry>)>> {
    let mut entries = state.entries(key).await?.into_iter();
    match entries.next() {
        Some(Entry::Queued(queued)) => Ok(Some((Arc::unwrap_or_clone(queued), entries.collect()))),
        Some(_) => Err(state.corrupt(key, "its first entry is missing")),
        None => Ok(None),
    }
}

/// Whether there is such a journal, and its turn has got further than the queue.
pub(crate) async fn has_begun(state: &State, key: &Key<Entry>) -> Result<bool> {
    Ok(state.entries(key).await?.len() > 1)
}

pub(crate) fn recover(queued: &Queued, entries: &[Entry], now: SystemTime) -> Recovery {
    let mut state = TurnState::of(queued, entries);
    // A background turn whose key is free is begun afresh, which would give it new attempts.
    let has_given_up = queued.cause.is_background()
        && !state.is_resting
        && state.used_resumes >= queued.max_resumes;
    if !state.is_committed() && !state.is_cancelled && !has_given_up && !queued.is_always_recorded()
    {
        return Recovery::NeverSent;
    }
    let cut_off = state.cut_off_calls();
    for call in &cut_off {
        state.add(&Event::ToolResult { call: Box::new(call.clone()) });
    }
    let message = "the host stopped in the middle of the turn; look at its tool calls, and use a \
                   new key to go on";
    let ending = match state.is_cancelled {
        true => Ending::Cancelled,
        false => Ending::Interrupted(Error::new(ErrorKind::Interrupted, message)),
    };
    let outcome = state.outcome(&queued.key, ending);
    let settled = Settled {
        health: if state.is_sent { Health::Unconfirmed } else { Health::Ready },
        call_ids: outcome.tool_calls.iter().map(|call| call.id.clone()).collect(),
        is_replaced: state.is_replaced,
        allowances: queued.allowances(&state),
        details: queued.details(&state),
        ..Settled::new(queued.id.clone(), queued.digest.clone(), now, outcome)
    };
    Recovery::Interrupted { settled: Box::new(settled), cut_off }
}
