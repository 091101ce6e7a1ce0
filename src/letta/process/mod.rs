//! Finding, installing and starting Letta, and the home that it runs in.

pub(crate) mod child;
pub(crate) mod disk;
pub(crate) mod files;
pub(crate) mod home;
pub(crate) mod install;
mod ledger;
pub(crate) mod local;
#[cfg(feature = "headless")]
pub(crate) mod session_id;
#[cfg(feature = "headless")]
pub(crate) mod stdio;
pub(crate) mod versions;
