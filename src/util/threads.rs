//! Keeps blocking work off the async runtime.

use std::sync::Arc;

use tokio::{
    sync::{Semaphore, oneshot},
    task::JoinHandle,
};

use crate::types::error::{Error, ErrorKind, Result};

/// Runs file or CPU work on a blocking thread.
pub(crate) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    #[cfg(feature = "testing")]
    if crate::types::simulator::current().is_some() {
        return work();
    }
    let (done, mut result) = oneshot::channel();
    spawn(Box::new(move || drop(done.send(work())))).await.map_err(|error| {
        Error::new(ErrorKind::ShutDown, "the async runtime stopped during file work")
            .with_source(error)
    })?;
    result.try_recv().unwrap_or_else(|_| Err(Error::shut_down()))
}

/// It takes a box, so that Tokio's code for a task is compiled once and not for each caller.
fn spawn(work: Box<dyn FnOnce() + Send>) -> JoinHandle<()> {
    tokio::task::spawn_blocking(work)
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
