//! Work that waits, as hosts see it.

use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::{
    approval::Approval,
    interaction::{InteractionRequest, Origin},
    message::Message,
    outcome::Outcome,
};

/// An outcome on its way to a consumer of the [`Outbox`](crate::Outbox).
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Delivery {
    /// The same each time that it is delivered, so a receiver can drop repeats.
    pub id: String,
    /// The turn's agent, tenant, conversation, key and context.
    #[serde(flatten)]
    pub origin: Origin,
    /// What caused the turn.
    #[serde(default)]
    pub cause: TurnCause,
    /// What the turn was sent: the user's message, or the text of an [event](crate::Input::event)
    /// or a reminder. A follow-up has none.
    #[serde(default)]
    pub input: Option<Message>,
    /// The keys of the inputs that were [merged](crate::Inbox::merging) into the turn, if any.
    pub merged: Vec<String>,
    /// How the turn ended.
    pub outcome: Outcome,
    /// How often the consumer has failed to take it.
    pub failures: u32,
}

/// What caused a turn.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum TurnCause {
    /// [`Conversation::send`](crate::Conversation::send), or a round of
    /// [`run_until`](crate::Conversation::run_until).
    Send,
    /// A user's message in an [inbox](crate::Inbox).
    Inbox,
    /// An [event](crate::Input::event) in an inbox.
    Event,
    /// A [schedule](crate::Inbox::schedule).
    Schedule,
    /// A [reminder](crate::AgentDefinitionBuilder::reminders) that the model set.
    Reminder,
    /// A parked call was decided, or expired.
    Decision,
    /// A [long call](crate::Tool::completes_later) got its result, or passed its deadline.
    Completion,
    /// Another agent handed over a [task](crate::Tool::agent).
    Task,
    /// The agent [dreams](crate::Dreaming). Only a hook sees this one.
    Dream,
    /// An earlier release didn't record the cause, or it is one of a newer release.
    #[default]
    #[serde(other)]
    Other,
}

/// One page of an inventory.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Listing<T> {
    /// The page's items.
    pub items: Vec<T>,
    /// Where the next page begins. `None` on the last.
    pub next: Option<String>,
}

/// An agent, as the store has it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct AgentInfo {
    /// Its definition's id.
    pub id: String,
    /// Its tenant's key, if it has one.
    pub tenant: Option<String>,
    /// Letta's id for it.
    pub letta_id: String,
}

/// Something that the crate has accepted and not yet finished.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct OpenWork {
    /// What it waits for.
    pub kind: WorkKind,
    /// What to act on it by, as its kind says.
    pub id: String,
    /// Whose it is.
    #[serde(flatten)]
    pub origin: Origin,
    /// When it runs, expires or is next tried, if that is set.
    #[serde(default, with = "crate::types::time::option")]
    pub due: Option<SystemTime>,
    /// The consumer that has yet to get it.
    pub consumer: Option<String>,
    /// How often in a row it has been held up: by its model, its hook, its consumer, or whatever
    /// keeps its conversation's inbox from starting a turn.
    pub failures: u32,
    /// Why it was last held up, or what is damaged.
    pub error: Option<String>,
    /// When it was first held up.
    #[serde(default, with = "crate::types::time::option")]
    pub since: Option<SystemTime>,
    /// When it was queued or parked, came due or failed. A delivery has the time of its turn, and work that
    /// is not due yet has none.
    #[serde(default, with = "crate::types::time::option")]
    pub time: Option<SystemTime>,
    /// The prompt that its turn waits at. [`Conversation::respond`](crate::Conversation::respond) answers
    /// it from any replica.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub prompt: Option<Box<InteractionRequest>>,
    /// For a parked call that awaits a decision, what is to be decided.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub approval: Option<Box<Approval>>,
}

/// What a piece of [`OpenWork`] waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum WorkKind {
    /// Its turn to run, or a host that serves its definition. Its id is its key.
    Queued,
    /// Its time. Its id is an input's key or a schedule's name, by which it can be withdrawn.
    Scheduled,
    /// The end of its turn, which may have been cut off. Its id is its key.
    Running,
    /// A decision, or the follow-up of one. Its id is the approval's.
    Parked,
    /// A [long tool](crate::Tool::completes_later)'s result. Its id is the one to complete it by.
    Started,
    /// Its consumer. Its id is the [`Delivery`]'s.
    Undelivered,
    /// An operator, since its record can't be read. Its id is the record's key, and its error says
    /// where that is. Its origin has at most the agent and the tenant. Deleting the agent removes it.
    Damaged,
    /// A model that is down or limited, or a hook that fails. Its id is its key.
    Waiting,
    /// The host, to [release](crate::Runtime::release_imported) it after an import. Its id is its key.
    Held,
    /// The end of a [dream](crate::Dreaming) about the conversation. Its id is the dream's, once that has
    /// begun.
    Dream,
    /// Nothing: it is a conversation's last turn, and it failed or was interrupted. Its id is its key. Only
    /// [`open_work_of`](crate::Runtime::open_work_of) lists these.
    Failed,
}
