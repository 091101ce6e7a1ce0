//! Getting a decision from a person: at once through the broker, or later for a parked call.

pub(crate) mod broker;
pub(crate) mod parking;
