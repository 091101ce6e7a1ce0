//! What the crate keeps: its own state, each agent's memory and contexts, and the host's transcripts.
//!
//! Every write of state is made under a lease, which the store checks, and is durable when it
//! returns. A runtime's calls to a store have a time limit. A record that is damaged or from a
//! newer release is reported and left untouched.

pub(crate) mod context;
pub(crate) mod erasures;
pub(crate) mod memory;
pub(crate) mod requests;
pub(crate) mod state;
pub(crate) mod transcript;

use std::time::Duration;

use crate::types::error::{Error, ErrorKind, Result};

/// Gives a call to a store its time limit, since a host's store may hang.
async fn within<T>(limit: Duration, call: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::time::timeout(limit, call).await.unwrap_or_else(|_| {
        let message = format!("a store didn't answer within {limit:?}; check its disk or database");
        Err(Error::new(ErrorKind::StoreUnavailable, message))
    })
}
