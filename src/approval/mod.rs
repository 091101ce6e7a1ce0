//! Getting a decision from a person: at once through the broker, or later for a parked call.
//!
//! The broker lives in memory and fails closed: a prompt that nobody can see, or that is dropped,
//! lets nothing run. Parked calls live in the state store, one for each distinct call in a
//! conversation. Deciding them is in `conversation::decisions`, because that starts a turn.

pub(crate) mod broker;
pub(crate) mod effect;
pub(crate) mod parking;
