//! Does the work that waits, when it is due: inputs, follow-ups, recovery, deliveries, dreams, embeddings and
//! erasures.
//!
//! None of it keeps an idle runtime alive.

pub(crate) mod background;
pub(crate) mod completions;
mod continuing;
mod delivering;
mod dreaming;
mod embedding;
pub(crate) mod erasing;
mod inbox_turns;
mod refusal;
mod scheduler;
mod serving;
