//! Does the work that waits, when it is due: inputs, follow-ups, recovery and deliveries.
//!
//! None of it keeps an idle runtime alive.

pub(crate) mod background;
mod continuing;
mod delivering;
mod posted;
mod scheduler;
mod serving;
