//! A Letta or a transcript store that doesn't answer.

use std::{
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering},
    },
    time::Duration,
};

use letta_agent::{
    ErrorKind, InMemoryTranscriptStore, Result, Retention, Server, TranscriptStore, async_trait,
    testing::{TestRuntime, TestServer},
};
use serde_json::json;
use tokio::{
    net::{TcpListener, TcpStream},
    task::JoinSet,
    time::Instant,
};

use crate::common::*;

/// Once it hangs, only `header` and `append` answer, which is all that a turn needs.
#[derive(Debug, Default)]
struct Hanging {
    lines: InMemoryTranscriptStore,
    hangs: AtomicBool,
    hung: AtomicUsize,
}

impl Hanging {
    async fn reach(&self) -> &InMemoryTranscriptStore {
        if self.hangs.load(Ordering::SeqCst) {
            self.hung.fetch_add(1, Ordering::SeqCst);
            std::future::pending::<()>().await;
        }
        &self.lines
    }

    /// Lets the request timeout pass once so many calls hang.
    async fn outwait<T>(&self, calls: usize, work: impl Future<Output = T>) -> T {
        let mut work = pin!(work);
        let all_hang = async || (self.hung.load(Ordering::SeqCst) == calls).then_some(());
        tokio::select! {
            _ = &mut work => panic!("it should be waiting"),
            () = eventually(all_hang) => self.hung.store(0, Ordering::SeqCst),
        }
        skip(Duration::from_secs(60)).await;
        within(work).await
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
    let (model, store) = (model().await, Arc::<Hanging>::default());
    let runtime = TestRuntime::start_with(&model, |builder| {
        builder.transcript_store(Arc::clone(&store)).transcript_retention(Retention::Scratch)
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
    let (unknown, read, forked, forgotten) = store.outwait(3, all).await;
    assert_error(&unknown.unwrap_err(), ErrorKind::Timeout, "no_such_command");
    assert_eq!(run(&kept, "still usable").await.text, "ok");
    let closed = store.outwait(1, runtime.shutdown()).await;
    for result in [read.map(drop), forked.map(drop), forgotten, closed] {
        assert_error(&result.unwrap_err(), ErrorKind::StoreUnavailable, "didn't answer");
    }
}

#[tokio::test]
async fn a_lost_server_is_redialled_ever_more_slowly() {
    let (model, server) = (model().await, TestServer::start().await.unwrap());
    let upstream = reqwest::Url::parse(server.url()).unwrap().port().unwrap();
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let relayed =
        Server::remote(format!("ws://{}", listener.local_addr().unwrap())).without_gateway();
    let relay = async |links: &mut JoinSet<_>| loop {
        let (mut host, _) = listener.accept().await.unwrap();
        let mut letta = TcpStream::connect(("127.0.0.1", upstream)).await.unwrap();
        links.spawn(async move { tokio::io::copy_bidirectional(&mut host, &mut letta).await });
    };
    let mut links = JoinSet::new();
    let start = TestRuntime::start_with(&model, |it| it.server(relayed.token(server.token())));
    let runtime = tokio::select! { started = start => started.unwrap(), _ = relay(&mut links) => unreachable!() };

    let mut lost = Instant::now();
    links.shutdown().await;
    for millis in [100, 200, 400, 800] {
        let attempt = within(listener.accept()).await.unwrap();
        assert!(lost.elapsed() >= Duration::from_millis(millis), "{:?}", lost.elapsed());
        lost = Instant::now();
        drop(attempt);
    }
    let greet = async { run(&chat(&runtime, define("desk")).await, "hello").await };
    let outcome =
        tokio::select! { outcome = greet => outcome, _ = relay(&mut links) => unreachable!() };
    assert_eq!(outcome.text, "ok");
    runtime.shutdown().await.unwrap();
}
