//! The report of an erasure.

use serde::{Deserialize, Serialize};

/// What [`Agent::erase`](crate::Agent::erase) or [`Runtime::erase_tenant`](crate::Runtime::erase_tenant)
/// changed.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Erased {
    /// The ids of the definitions whose agents were deleted.
    pub agents: Vec<String>,
    /// The keys of the conversations that had the text.
    pub conversations: Vec<String>,
    /// How many versions of memory files had it.
    pub versions: usize,
    /// How many named effects had it.
    pub effects: usize,
    /// How many waiting inputs, schedules and deliveries had it.
    pub waiting: usize,
    /// The ids of the parked calls that had it, and can no longer be decided.
    pub withdrawn: Vec<String>,
    /// Where the text may still be, in sentences for an operator. It is empty for started servers that
    /// only the crate has used.
    pub unreached: Vec<String>,
}
