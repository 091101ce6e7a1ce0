//! A conversation: where its copy and its context are, and what its next turn has to know.

use std::{collections::BTreeMap, path::PathBuf, time::SystemTime};

use serde::{Deserialize, Serialize};

use crate::types::{
    ids::{ConversationAddress, LettaAgentId, LettaConversationId, TurnId, TurnKey, short_hash},
    message::ToolCall,
    time,
};

/// Where a conversation's messages are kept as the model sees them.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Context {
    /// Only in its copy, which may hold more than the transcript: it is adopted, or of format version 1.
    #[default]
    OnlyInLetta,
    /// In its copy, as on a remote server. Without that, a recap of the transcript has to do.
    InCopy,
    /// In the store under this name, up to the last completed turn.
    Stored(String),
}

/// Binds a conversation key to its Letta conversation, with what one turn hands on to the next.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct ConversationRecord {
    pub address: ConversationAddress,
    /// Its agent's identity.
    pub letta_agent: LettaAgentId,
    /// The id of its one current copy, on whichever server. It is empty if there is none.
    pub letta_id: LettaConversationId,
    /// The id that the host adopted it by, which a fork doesn't change.
    pub adopted_from: Option<LettaConversationId>,
    #[serde(with = "crate::types::time")]
    pub created: SystemTime,
    pub title: Option<String>,
    pub archived: bool,
    pub directory: Option<PathBuf>,
    #[serde(default)]
    pub context: Context,
    /// What its copy's system prompt was last compiled from.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub prompt: Option<String>,
    /// The agent's `applied` at that time.
    pub applied: String,
    /// When its last turn ended, to within a few seconds.
    #[serde(default, with = "crate::types::time::option", skip_serializing_if = "Option::is_none")]
    pub last_active: Option<SystemTime>,
    /// The id of its transcript's last turn, which may have yet to be written. It tells other replicas
    /// that their index is behind, and has a turn's steps counted once. Where neither is needed a turn
    /// leaves it empty, and so mostly doesn't have to write this record.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub last_turn: Option<String>,
    /// The model's steps since a dream was last called for.
    #[serde(default)]
    pub undreamt_steps: u64,
    /// The digests of the latest notes that the model has read or written, and isn't always shown.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub notes_read: Vec<String>,
    /// The id of the first message that its copy was restored with.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub restored_with: Option<String>,
    /// The id of the first turn that only the transcript has, as after an import. The next input tells
    /// the model of it and the later ones.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub untold_from: Option<String>,
    /// The latest erasures that it has been through.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub erasures: Vec<String>,
    /// Whether turns or inputs were imported for it, which are held until their release.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub may_have_held_work: bool,
    /// The model that Letta may have for it in place of the agent's: a fallback, or a hook's choice.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub model: Option<String>,
    pub health: Health,
    /// The inputs that were replaced before the model answered them, oldest first. The inbox's next
    /// turn brings them along.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub replaced: Vec<Replaced>,
    /// Calls of turns that didn't complete, which the model has yet to be told of.
    pub untold: Vec<ToolCall>,
    /// Fingerprints of calls whose effect is unknown.
    pub unknown: Vec<String>,
    /// The provider's latest call ids, to notice when it reuses one.
    pub call_ids: Vec<String>,
    /// Other conversations with the same creation tag.
    pub duplicates: Vec<String>,
    /// Set until its records are purged, which the next open finishes if need be.
    #[serde(default)]
    pub forgetting: bool,
    /// When Letta made the conversation that `letta_id` stood for. An earlier release didn't note it.
    #[serde(default, with = "crate::types::time::option", skip_serializing_if = "Option::is_none")]
    pub letta_created: Option<SystemTime>,
    /// In format version 1, the ids that it had before a fork or a rebuild. Later, that of a damaged copy
    /// which the store could not take in, and which stays until an erasure.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub former_ids: Vec<LettaConversationId>,
    /// Whether a turn has completed in it, so that it can't rightly be empty in Letta.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_history: bool,
    /// Whether Letta may have a picture among its messages.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_pictures: bool,
    /// Set from a rebuild until a turn has completed after it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub restoring: bool,
    /// Whether a turn has failed since the last one that completed.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_failed: bool,
    /// Whether one that could resume has been interrupted since then.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_given_up: bool,
    /// What the next input's seal has to keep from the model.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub left_out: Vec<String>,
    /// Set from the moment that a rewind counts until all that it drops is gone.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rewinding: Option<Rewinding>,
    /// How many rewinds have finished, by which other replicas notice one.
    #[serde(default)]
    pub rewinds: u64,
    /// The latest calls that had an effect in turns that were rewound.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub dropped_calls: Vec<ToolCall>,
    /// By the key of each of those, how many of the transcript's turns came before it.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub dropped_after: BTreeMap<String, usize>,
    /// The key of its last turn, if that failed or was interrupted.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub failed_turn: Option<TurnKey>,
    /// The latest long calls with their results, for a rewind that drops the turn that told of one.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub completed: Vec<ToolCall>,
}

/// The input of a turn that a [replacing](crate::Inbox::replacing) input cancelled.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Replaced {
    pub turn: TurnId,
    /// As its journal had it.
    pub content: String,
    /// Whether its turn brought along those before it.
    pub has_earlier: bool,
}

/// What a rewind drops.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Rewinding {
    /// The id of the turn before which the transcript ends.
    pub first_turn: String,
    /// The keys of the turns, and the ids of their parked calls.
    pub turns: Vec<String>,
    pub parked: Vec<String>,
    /// When the first of them began. Without it, their changes of memory stay.
    #[serde(default, with = "crate::types::time::option")]
    pub since: Option<SystemTime>,
}

impl ConversationRecord {
    /// False for what is left of a forgotten conversation, and for another agent's.
    pub(crate) fn lives_in(&self, agent: &LettaAgentId) -> bool {
        self.letta_agent == *agent && !self.forgetting
    }

    /// Names what a connection has proven: that this id stands for this key's conversation.
    pub(crate) fn proof_key(&self) -> String {
        proof_key(&self.address.path(), &self.letta_id, self.letta_created)
    }

    /// Goes on in another of Letta's conversations.
    pub(crate) fn move_to(&mut self, id: LettaConversationId, created: Option<SystemTime>) {
        (self.letta_id, self.letta_created, self.health) = (id, created, Health::Ready);
        (self.prompt, self.restored_with) = (None, None);
    }

    /// Makes every copy stale, so that the next use restores one.
    pub(crate) fn disown_copy(&mut self) {
        self.move_to("".into(), None);
    }

    pub(crate) fn has_copy(&self) -> bool {
        !self.letta_id.as_str().is_empty()
    }

    pub(crate) fn new(
        address: ConversationAddress,
        letta_agent: LettaAgentId,
        letta_id: LettaConversationId,
    ) -> Self {
        Self {
            address,
            letta_agent,
            letta_id,
            adopted_from: None,
            created: time::now(),
            title: None,
            archived: false,
            directory: None,
            context: Context::default(),
            prompt: None,
            applied: String::new(),
            last_active: None,
            last_turn: None,
            undreamt_steps: 0,
            notes_read: Vec::new(),
            restored_with: None,
            untold_from: None,
            erasures: Vec::new(),
            may_have_held_work: false,
            model: None,
            health: Health::Ready,
            replaced: Vec::new(),
            untold: Vec::new(),
            unknown: Vec::new(),
            call_ids: Vec::new(),
            duplicates: Vec::new(),
            forgetting: false,
            letta_created: None,
            former_ids: Vec::new(),
            has_history: false,
            has_pictures: false,
            restoring: false,
            has_failed: false,
            has_given_up: false,
            left_out: Vec::new(),
            rewinding: None,
            rewinds: 0,
            dropped_calls: Vec::new(),
            dropped_after: BTreeMap::new(),
            failed_turn: None,
            completed: Vec::new(),
        }
    }
}

pub(crate) fn proof_key(
    path: &str,
    id: &LettaConversationId,
    created: Option<SystemTime>,
) -> String {
    short_hash(&format!("{path} {id} {created:?}"))
}

/// What the last turn may have left behind in Letta.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Health {
    /// Nothing: Letta reported its end.
    Ready,
    /// The link or the host went away, so it may still be running, or queued for replay.
    Unconfirmed,
    /// Letta never confirmed an abort or a compaction, so only a fork is safe.
    Stuck,
}
