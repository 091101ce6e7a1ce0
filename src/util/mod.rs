//! Files, threads, secrets, images, metrics and the allowlist of directories: tools that don't talk
//! to Letta or to a store.
//!
//! Blocking work runs off the async threads. The crate's own files are private to the user and
//! replaced atomically, and a secret is never printed.

pub(crate) mod fs;
pub(crate) mod image;
pub(crate) mod needle;
pub(crate) mod secret;
pub(crate) mod slots;
pub(crate) mod sync;
pub(crate) mod telemetry;
pub(crate) mod threads;
pub(crate) mod turn_clock;
pub(crate) mod workspace;
