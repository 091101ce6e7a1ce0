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
    /// The model, in a conversation that has since been forgotten.
    Forgotten,
    /// It was found in Letta: in a commit of a dream, of another client or of an earlier release.
    #[default]
    Letta,
}
