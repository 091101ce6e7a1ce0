//! Help for testing a host.

mod transcript_suite;

pub use transcript_suite::check_transcript_store;
