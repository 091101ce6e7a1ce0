//! What the crate keeps: its own state, with leases and journals, and the host's transcripts.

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
