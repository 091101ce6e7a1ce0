//! Files, threads, secrets and other tools that know nothing of Letta or of turns.

pub(crate) mod fs;
pub(crate) mod image;
pub(crate) mod secret;
pub(crate) mod sync;
pub(crate) mod threads;
pub(crate) mod workspace;
