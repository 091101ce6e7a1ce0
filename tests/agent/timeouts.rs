//! Requests that get no answer, from Letta or from a host's own transcript store.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use letta_agent::{
    ErrorKind, InMemoryTranscriptStore, Result, Retention, TranscriptStore, async_trait,
    testing::{TestRuntime, TestServer},
};
use serde_json::json;

use crate::{bad_input::assert_error, common::*};

/// Once it hangs, only `header` and `append` answer, which is all that a turn needs.
#[derive(Debug, Default)]
struct Hanging {
    lines: InMemoryTranscriptStore,
    hangs: AtomicBool,
}

impl Hanging {
    async fn reach(&self) -> &InMemoryTranscriptStore {
        if self.hangs.load(Ordering::SeqCst) { std::future::pending().await } else { &self.lines }
    }
}

#[async_trait]
impl TranscriptStore for Hanging {
    async fn load(&self, id: &str) -> Result<Option<Vec<String>>> {
        self.reach().await.load(id).await
    }

    async fn header(&self, id: &str) -> Result<Option<String>> {
        self.lines.header(id).await
    }

    async fn save(&self, id: &str, lines: &[String]) -> Result<()> {
        self.reach().await.save(id, lines).await
    }

    async fn append(&self, id: &str, header: &str, line: &str) -> Result<()> {
        self.lines.append(id, header, line).await
    }

    async fn list(&self, prefix: &str) -> Result<Vec<String>> {
        self.reach().await.list(prefix).await
    }

    async fn delete(&self, id: &str) -> Result<()> {
        self.reach().await.delete(id).await
    }
}

#[tokio::test]
async fn nothing_waits_longer_than_the_request_timeout() {
    let (model, server) = (model().await, TestServer::start().await.unwrap());
    let store = Arc::<Hanging>::default();
    let runtime = TestRuntime::start_with(&model, |builder| {
        (builder.server(server.remote()).request_timeout(Duration::from_secs(10)))
            .transcript_store(Arc::clone(&store))
            .transcript_retention(Retention::Scratch)
    });
    let runtime = runtime.await.unwrap();
    let agent = runtime.open(define("desk").build().unwrap()).await.unwrap();
    let (kept, unwanted) =
        (agent.conversation("kept").await.unwrap(), agent.conversation("unwanted").await.unwrap());
    store.hangs.store(true, Ordering::SeqCst);

    // Letta answers a command that it doesn't know with silence.
    let unknown = runtime.request(json!({"type": "no_such_command"}));
    let all =
        async { tokio::join!(unknown, kept.transcript(), kept.fork("copy"), unwanted.forget()) };
    let (unknown, read, forked, forgotten) = within(all).await;
    assert_error(&unknown.unwrap_err(), ErrorKind::Timeout, "no_such_command");
    assert_eq!(run(&kept, "still usable").await.text, "ok");
    let closed = within(runtime.shutdown()).await;
    for result in [read.map(drop), forked.map(drop), forgotten, closed] {
        assert_error(&result.unwrap_err(), ErrorKind::StoreUnavailable, "didn't answer");
    }
}
