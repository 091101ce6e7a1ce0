//! Exports agents to a folder, and imports them into either store.
//!
//! An archive holds no store key and no path: both are made from its numbers and addresses, which are
//! checked. Nothing is imported until all of it has been read once.

pub(crate) mod export;
mod format;
#[cfg(fuzzing)]
pub(crate) mod fuzz;
pub(crate) mod import;
mod readable;
pub(crate) mod release;
