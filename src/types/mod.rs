//! What hosts see, and the vocabulary that all other modules share.
//!
//! Nothing here does I/O. Many of these types are stored or serialised by hosts, so a field may be
//! added with a default, but none may change its name or meaning.

pub(crate) mod approval;
pub(crate) mod budget;
pub(crate) mod erased;
pub(crate) mod error;
pub(crate) mod event;
pub(crate) mod failure;
pub(crate) mod feed;
pub(crate) mod ids;
pub(crate) mod interaction;
pub(crate) mod limits;
pub(crate) mod memory;
pub(crate) mod message;
pub(crate) mod nesting;
pub(crate) mod operation;
pub(crate) mod outcome;
pub(crate) mod sanitize;
pub(crate) mod schedule;
#[cfg(test)]
pub(crate) mod seeded;
pub(crate) mod settings;
#[cfg(feature = "testing")]
pub(crate) mod simulator;
pub(crate) mod time;
pub(crate) mod work;
