//! Finding, installing and starting Letta, and the home that it runs in.

pub(crate) mod child;
mod git_locks;
pub(crate) mod home;
pub(crate) mod install;
pub(crate) mod local;
#[cfg(feature = "headless")]
pub(crate) mod session_id;
#[cfg(feature = "headless")]
pub(crate) mod stdio;
