//! Keeps blocking work off the async runtime.

use std::{
    cell::Cell,
    panic::{AssertUnwindSafe, catch_unwind, resume_unwind},
    sync::Arc,
};

use futures::{FutureExt, future::BoxFuture};
use tokio::sync::Semaphore;

use crate::types::error::{Error, ErrorKind, Result};

thread_local! {
    /// Whether this is a blocking thread that is polling a future for [`Threads::begin`].
    static MAY_BLOCK: Cell<bool> = const { Cell::new(false) };
}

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
        if MAY_BLOCK.get() {
            return work();
        }
        let _thread = self.0.acquire().await;
        blocking(work).await
    }

    /// Begins `steps` on a blocking thread, where any [`run`](Self::run) is a plain call, and so
    /// makes one hop of many. Once they end or wait for something else, it returns the rest.
    pub(crate) async fn begin<T: Send + 'static>(
        &self,
        mut steps: BoxFuture<'static, T>,
    ) -> Result<BoxFuture<'static, T>> {
        let span = tracing::Span::current();
        let begin = move || {
            let _entered = span.enter();
            let before = MAY_BLOCK.replace(true);
            let polled = catch_unwind(AssertUnwindSafe(|| (&mut steps).now_or_never()));
            MAY_BLOCK.set(before);
            Ok((polled, steps))
        };
        match self.run(begin).await? {
            (Ok(Some(ended)), _) => Ok(std::future::ready(ended).boxed()),
            (Ok(None), rest) => Ok(rest),
            // A host's store panicked, which must look the same on whichever thread.
            (Err(panic), _) => resume_unwind(panic),
        }
    }
}

#[tokio::test]
async fn steps_share_a_thread_until_they_wait_and_never_block_the_runtime() {
    let here = || std::thread::current().id();
    let (runtime, threads) = (here(), Threads::default());
    let inner = threads.clone();
    let steps = async move {
        let early =
            [here(), inner.run(move || Ok(here())).await?, inner.run(move || Ok(here())).await?];
        tokio::task::yield_now().await;
        Ok::<_, Error>((early, here(), inner.run(move || Ok(here())).await?))
    };
    let (early, resumed, late) = threads.begin(steps.boxed()).await.unwrap().await.unwrap();
    assert_eq!((early, resumed), ([early[0]; 3], runtime));
    assert!(early[0] != runtime && late != runtime);
}
