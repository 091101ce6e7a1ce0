//! The entry points of the targets in `fuzz/`. Each panics if its input breaks an invariant.

#[cfg(feature = "postgres")]
pub use crate::postgres::fuzz::postgres_url;
pub use crate::{
    archive::fuzz::archive,
    gateway::fuzz::{reply, request},
    history::fuzz::history,
    letta::protocol::fuzz::frames,
    memory::fuzz::memory,
    store::{state::fuzz::journal, transcript::fuzz::transcript},
    util::image::fuzz::image,
};
