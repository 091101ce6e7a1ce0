//! The stored schemas. A field may be added with a default; any other change needs a new version.

mod agent;
mod call;
mod conversation;
mod turn;

use std::time::SystemTime;

use serde::{Deserialize, Serialize};

pub(crate) use self::{agent::*, call::*, conversation::*, turn::*};

/// When expired records were last removed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Swept {
    #[serde(with = "crate::types::time")]
    pub time: SystemTime,
}

/// Says that the store has been migrated to the format version that this entry carries.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Format {
    /// Tells it from other stores, whose copies the same server may hold.
    #[serde(default)]
    pub id: String,
}
