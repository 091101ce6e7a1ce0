//! The orderly end of a runtime's turns, Letta and stores.

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use futures::{
    FutureExt,
    future::{BoxFuture, Shared},
};

use crate::{
    turn::Services,
    types::error::{Error, Result},
};

/// How long aborted turns get for Letta's confirmation and for recording their outcomes.
const ABORT_LIMIT: Duration = Duration::from_secs(7);

#[derive(Clone)]
pub(crate) struct Shutdown {
    grace: Duration,
    once: Arc<OnceLock<Shared<BoxFuture<'static, Result<()>>>>>,
}

impl Shutdown {
    pub(super) fn new(grace: Duration) -> Self {
        Self { grace, once: Arc::default() }
    }

    /// The first call starts the shutdown in a task of its own, and every call waits for that task.
    pub(crate) async fn run(
        &self,
        services: &Arc<Services>,
        close_letta: impl Future<Output = ()> + Send + 'static,
    ) -> Result<()> {
        let begin = || {
            services.tasks.closing.cancel();
            let task = tokio::spawn(shut_down(Arc::clone(services), self.grace, close_letta));
            task.map(|joined| joined.unwrap_or_else(|_| Err(Error::shut_down()))).boxed().shared()
        };
        self.once.get_or_init(begin).clone().await
    }
}

async fn shut_down(
    services: Arc<Services>,
    grace: Duration,
    close_letta: impl Future<Output = ()>,
) -> Result<()> {
    services.tasks.drain(grace).await;
    services.tasks.aborting.cancel();
    services.tasks.drain(ABORT_LIMIT).await;
    services.broker.close();
    close_letta.await;
    // Closing Letta has failed the tasks that were still waiting for it. Give them time to record
    // that before the stores close.
    services.tasks.drain(ABORT_LIMIT).await;
    let transcripts = services.transcripts.close().await;
    services.state.close().await.and(transcripts)
}
