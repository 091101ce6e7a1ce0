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

/// Makes an `async fn` return a boxed future, for one that is large or has many callers.
///
/// Without it, the function's state is part of each caller's, and its code is compiled again in each
/// module and each host's crate that awaits it. An argument that the body never names is dropped at the
/// call, so a guard has to be named there. `self: &'a Arc<Self>` needs its `'a` on another argument too.
pub(crate) use async_recursion::async_recursion as boxed;
