//! Ranks what an agent knows against a query.
//!
//! Each conversation and each file is a segment, which is made from the store when a search needs it and
//! is kept in memory for as long as there is room. Only embeddings are stored.

mod embedder;
mod index;
mod rank;
pub(crate) mod segment;
mod vectors;
mod words;

pub use embedder::Embedder;
pub(crate) use embedder::MAX_CHARS;
pub(crate) use index::{DEFAULT_MAX_BYTES, Index, Talk};
pub(crate) use rank::{Hit, Place, Query, Source, rank};
pub(crate) use vectors::{Vector, Vectors, lease_vectors, remove_vectors};
