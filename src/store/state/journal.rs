//! A turn's journal, and recovery as a pure function of it.

mod state;
#[cfg(test)]
mod tests;

use std::{sync::Arc, time::SystemTime};

use serde::{Deserialize, Serialize};
use serde_json::Value;

pub(crate) use self::state::{Mark, Receipt, TurnState};
use super::{
    State,
    keys::Key,
    records::{Bounds, Health, Settled, Unfinished},
};
use crate::types::{
    error::{Error, ErrorKind, Result},
    event::Event,
    ids::{ConversationAddress, TurnId, TurnKey},
    interaction::Origin,
    message::{Message, ToolCall},
    outcome::Ending,
};

/// What the model and the host are told of a call that was running when its turn ended.
pub(crate) const CUT_OFF: &str =
    "The call was cut off while it ran. It may or may not have had its effect.";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Entry {
    /// Always the first entry: the intent to send.
    Queued(Arc<Queued>),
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

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Queued {
    pub id: TurnId,
    pub address: ConversationAddress,
    pub key: TurnKey,
    /// A digest of the input without its context, to notice a key that is reused for other input.
    pub digest: String,
    /// What the user said, with images as references.
    pub message: Message,
    pub context: Value,
    pub model: String,
    #[serde(with = "crate::types::time")]
    pub time: SystemTime,
    /// The parked approval that this turn follows up.
    pub approval: Option<String>,
    /// Whether it is to run that call first.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub runs_approved: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub bounds: Option<Bounds>,
    /// Earlier releases stored none for a turn that didn't resume.
    #[serde(default)]
    pub resumable: Resumable,
    /// Whether an inbox keeps its request, and starts it again if it is never sent.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_posted: bool,
    /// The keys of the inputs that were merged into it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub merged: Vec<String>,
}

/// What a turn needs in order to go on in another process.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Resumable {
    /// The whole request. As text, its depth doesn't add to the entry's.
    pub request: String,
    /// Rises within a conversation's queue, even if the clock is set back.
    pub position: u64,
    pub max_resumes: u32,
    #[serde(with = "crate::types::time")]
    pub until: SystemTime,
}

impl Default for Resumable {
    fn default() -> Self {
        Self { request: String::new(), position: 0, max_resumes: 0, until: SystemTime::UNIX_EPOCH }
    }
}

impl Queued {
    /// Whether it was accepted with any attempts beyond the first.
    pub(crate) fn can_resume(&self) -> bool {
        self.resumable.max_resumes > 0
    }

    pub(crate) fn has_attempts_left(&self, state: &TurnState, now: SystemTime) -> bool {
        state.resumes < self.resumable.max_resumes && now < self.resumable.until
    }

    /// Whether it would go on, if it were cut off now.
    pub(crate) fn may_resume(&self, state: &TurnState, now: SystemTime) -> bool {
        !state.is_cancelled && self.has_attempts_left(state, now)
    }

    pub(crate) fn origin(&self) -> Origin {
        self.address.origin(self.key.as_str(), self.context.clone())
    }

    pub(crate) fn unfinished(&self, sent: bool) -> Unfinished {
        let (origin, bounds) = (self.origin(), self.bounds.clone());
        Unfinished { origin, text: self.message.text(), sent, time: self.time, bounds }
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

pub(crate) fn recover(queued: &Queued, entries: &[Entry], now: SystemTime) -> Recovery {
    let mut state = TurnState::of(queued, entries);
    if !state.is_committed() && !state.is_cancelled {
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
        left_out: Vec::new(),
        id: queued.id.clone(),
        digest: queued.digest.clone(),
        time: now,
        health: if state.is_sent { Health::Unconfirmed } else { Health::Ready },
        told: Vec::new(),
        call_ids: outcome.tool_calls.iter().map(|call| call.id.clone()).collect(),
        outcome,
    };
    Recovery::Interrupted { settled: Box::new(settled), cut_off }
}
