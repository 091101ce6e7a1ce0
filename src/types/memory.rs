//! What a host is told of an agent's memory.

use std::time::SystemTime;

use serde::{Deserialize, Serialize};

/// A file in an agent's [`Memory`](crate::Memory).
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct MemoryFile {
    /// Its path within the memory.
    pub path: String,
    /// The description in its frontmatter.
    pub description: Option<String>,
    /// Its length without the frontmatter, in characters.
    pub chars: u64,
    /// The number of the [change](MemoryChange::version) that last wrote it.
    #[serde(default)]
    pub version: u64,
}

/// One version of one file in an agent's [`Memory`](crate::Memory).
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct MemoryChange {
    /// The hash of the git commit that it was taken from, or else a digest in the same form.
    pub commit: String,
    /// What was changed.
    pub message: String,
    /// When.
    #[serde(default, with = "crate::types::time::option")]
    pub time: Option<SystemTime>,
    /// Its number. An agent's changes are counted from 1, over all its files.
    #[serde(default)]
    pub version: u64,
    /// The file's path.
    #[serde(default)]
    pub path: String,
    /// Who made it.
    #[serde(default)]
    pub author: Author,
}

/// Who made a [change](MemoryChange) of memory.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
#[non_exhaustive]
pub enum Author {
    /// The host, through [`Memory`](crate::Memory).
    Host,
    /// The model, with a memory tool.
    #[non_exhaustive]
    Turn {
        /// The key of its conversation.
        conversation: String,
        /// The key of its turn.
        turn: String,
    },
    /// The model, in a [dream](crate::Dreaming).
    #[non_exhaustive]
    Dream {
        /// Tells the dream from others.
        dream: String,
        /// The key of the conversation that it read.
        conversation: String,
        /// The turns that the change rests on, each by its key or, if it was imported, by its id.
        turns: Vec<String>,
    },
    /// The model, in a conversation that has since been forgotten.
    Forgotten,
    /// It was found in Letta: in a commit of another client or of an earlier release.
    #[default]
    Letta,
}

impl Author {
    /// The key of the conversation that the change comes from, and the turns that it rests on.
    pub(crate) fn source(&self) -> Option<(&str, &[String])> {
        match self {
            Self::Turn { conversation, turn } => Some((conversation, std::slice::from_ref(turn))),
            Self::Dream { conversation, turns, .. } => Some((conversation, turns)),
            _ => None,
        }
    }
}

/// What became of the changes of memory that a [revert](crate::Memory::revert) or a
/// [rewind](crate::Conversation::rewind) was to undo.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Reverted {
    /// The paths of the files that were put back.
    pub undone: Vec<String>,
    /// Those of the files in which a change stays, since a later one rests on it.
    pub kept: Vec<String>,
}
