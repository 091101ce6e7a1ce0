//! Blanks a text everywhere in one agent, and erases tenants.
//!
//! An erasure is stored before it begins, each of its steps is safe to repeat, and any runtime finishes
//! one that was cut short. Only the store is rewritten: Letta's copies are made stale, and dropped.

mod blank;
pub(crate) mod calls;
mod conversation;
mod eraser;
pub(crate) mod forget;
mod shared;
pub(crate) mod tasks;
pub(crate) mod tenant;
pub(crate) mod text;
mod unlearning;
