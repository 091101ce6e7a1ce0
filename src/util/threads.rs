//! Keeps blocking work off the async runtime.

use std::sync::Arc;

use tokio::sync::Semaphore;

use crate::types::error::{Error, ErrorKind, Result};

/// Runs file or CPU work on a blocking thread.
pub(crate) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    #[cfg(feature = "testing")]
    if crate::types::simulator::current().is_some() {
        return work();
    }
    tokio::task::spawn_blocking(work).await.map_err(|error| {
        Error::new(ErrorKind::ShutDown, "the async runtime stopped during file work")
            .with_source(error)
    })?
}

/// [`blocking`] for a store, whose burst of turns would otherwise start hundreds of threads.
#[derive(Clone, Debug)]
pub(crate) struct Threads(Arc<Semaphore>);

impl Default for Threads {
    fn default() -> Self {
        Self(Arc::new(Semaphore::new(8)))
    }
}

impl Threads {
    pub(crate) async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let _thread = self.0.acquire().await;
        blocking(work).await
    }
}
