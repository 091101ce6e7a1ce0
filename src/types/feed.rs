//! What the watchers of a conversation or an agent are told.

use serde::{Deserialize, Serialize};

use super::{event::Event, interaction::InteractionRequest, message::Message, outcome::Outcome};

/// One item of a [conversation's feed](crate::Conversation::feed).
///
/// As JSON it is flat: `{"number": 7, "type": "started", …}`. Like an [`Event`], it can hold what is
/// meant for the host and not for a browser.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct FeedItem {
    /// What to resume from. It is one more than the last item's, except in a
    /// [`Reload`](Update::Reload), and small enough for JavaScript.
    pub number: u64,
    /// What happened.
    #[serde(flatten)]
    pub update: Update,
}

/// Something that happened in a conversation.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
#[non_exhaustive]
pub enum Update {
    /// Drop what you have, and read the ended turns from the
    /// [transcript](crate::Conversation::transcript). Where it has a turn that the feed also tells
    /// of, go by the feed.
    #[non_exhaustive]
    Reload {
        /// The running turn and those that are queued, oldest first, as they stand at this number.
        active: Vec<ActiveTurn>,
    },
    /// A turn was accepted. It runs once the turns before it have ended.
    #[non_exhaustive]
    Started {
        /// The turn's key. If it is one that you know, that turn begins again.
        turn: String,
        /// What the user said. A follow-up's has no parts.
        input: Message,
    },
    /// Something happened in a turn, such as more text or a prompt.
    #[non_exhaustive]
    Event {
        /// The turn's key.
        turn: String,
        /// What a [`Turn`](crate::Turn) yields.
        event: Event,
    },
    /// A turn has ended.
    #[non_exhaustive]
    Ended {
        /// Its outcome, with its key and its whole reply.
        outcome: Box<Outcome>,
    },
}

/// A turn that has yet to end.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ActiveTurn {
    /// Its key.
    pub key: String,
    /// What the user said.
    pub input: Message,
    /// The reply so far, to [apply](Message::apply) the next events to.
    pub reply: Message,
    /// The prompt that it waits at.
    pub prompt: Option<InteractionRequest>,
}

/// One item of an [agent's feed](crate::Agent::feed): a conversation has changed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Activity {
    /// The conversation's key.
    pub conversation: String,
    /// Whether it now waits for a person, at a prompt or with a parked call.
    pub waiting: bool,
}
