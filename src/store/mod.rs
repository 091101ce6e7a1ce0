//! What the crate keeps: its own state, with leases and journals, and the host's transcripts.

pub(crate) mod state;
pub(crate) mod transcript;
