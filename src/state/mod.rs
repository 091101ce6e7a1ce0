mod store;
pub use store::{Acquired, Lease, StateStore};
