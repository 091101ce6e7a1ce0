//! A host's own store that misbehaves.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use letta_agent::{
    Acquired, CallStatus, Error, ErrorKind, FileStateStore, Input, Lease, Permission, Result,
    StateStore, Status, async_trait,
    testing::{Gate, Reply, ScriptedModel, TestRuntime},
};
use tempfile::TempDir;

use crate::common::*;

#[derive(Debug)]
enum Mishap {
    /// A `put` times out, and is kept to land later.
    Lag,
    Panic,
}

#[derive(Debug)]
struct Unreliable {
    files: FileStateStore,
    /// What befalls the next write of an entry with these words.
    next: Mutex<Option<(&'static str, Mishap)>>,
    lagging: Mutex<Option<(Lease, String, String)>>,
    _dir: TempDir,
}

impl Unreliable {
    fn write(&self, lease: &Lease, key: &str, entry: &str) -> Result<()> {
        let next = self.next.lock().unwrap().take_if(|(words, _)| entry.contains(*words));
        match next {
            None => Ok(()),
            Some((_, Mishap::Panic)) => panic!("the store has a bug"),
            Some((_, Mishap::Lag)) => {
                *self.lagging.lock().unwrap() = Some((lease.clone(), key.into(), entry.into()));
                Err(Error::new(ErrorKind::StoreUnavailable, "no answer"))
            }
        }
    }
}

#[async_trait]
impl StateStore for Unreliable {
    async fn acquire(&self, name: &str, holder: &str, ttl: Duration) -> Result<Acquired> {
        self.files.acquire(name, holder, ttl).await
    }

    async fn renew(&self, lease: &Lease, ttl: Duration) -> Result<()> {
        self.files.renew(lease, ttl).await
    }

    async fn release(&self, lease: &Lease) -> Result<()> {
        self.files.release(lease).await
    }

    async fn get(&self, key: &str) -> Result<Option<Vec<String>>> {
        self.files.get(key).await
    }

    async fn put(&self, lease: &Lease, key: &str, entry: &str) -> Result<()> {
        self.write(lease, key, entry)?;
        self.files.put(lease, key, entry).await
    }

    async fn append(&self, lease: &Lease, key: &str, entry: &str) -> Result<()> {
        self.write(lease, key, entry)?;
        self.files.append(lease, key, entry).await
    }

    async fn list(&self, prefix: &str) -> Result<Vec<String>> {
        self.files.list(prefix).await
    }

    async fn delete(&self, lease: &Lease, key: &str) -> Result<()> {
        self.files.delete(lease, key).await
    }
}

async fn start_unreliable() -> (ScriptedModel, TestRuntime, Arc<Unreliable>) {
    let (model, dir) = (model().await, TempDir::new().unwrap());
    let files = FileStateStore::open(dir.path()).await.unwrap();
    let (next, lagging) = Default::default();
    let store = Arc::new(Unreliable { files, next, lagging, _dir: dir });
    let chosen: Arc<dyn StateStore> = store.clone();
    let runtime = TestRuntime::start_with(&model, |builder| builder.state_store(chosen));
    let runtime = runtime.await.unwrap();
    (model, runtime, store)
}

#[tokio::test]
async fn a_write_that_lands_late_wipes_no_journal() {
    let ((model, runtime, store), gate) = (start_unreliable().await, Gate::new());
    let chat = chat(&runtime, define("desk")).await;
    model.push([Reply::new().and_wait(&gate).and_text("first")]);
    let first = chat.send("keeps the lease").await.unwrap();
    within(gate.reached()).await;

    *store.next.lock().unwrap() = Some(("ticket", Mishap::Lag));
    let input = Input::text("once").key("ticket");
    for _ in 0..2 {
        let error = chat.send(input.clone()).await.unwrap_err();
        assert_eq!((error.kind(), error.is_retryable()), (ErrorKind::StoreUnavailable, true));
    }
    gate.open();
    assert_eq!(within(first.outcome()).await.status, Status::Interrupted);

    let retried = chat.send(input).await.unwrap();
    let (lease, key, entry) = store.lagging.lock().unwrap().take().unwrap();
    let late = store.files.put(&lease, &key, &entry).await;
    assert_eq!(late.unwrap_err().kind(), ErrorKind::LeaseLost);
    assert_eq!(within(retried.text()).await.unwrap(), "ok");
    assert_eq!(last_request(&model).user_texts(), ["keeps the lease", "once"]);
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_store_that_panics_interrupts_the_turn_and_frees_no_key() {
    let ((model, runtime, store), ledger) = (start_unreliable().await, Ledger::default());
    let chat = chat(&runtime, define("desk").tool(ledger.tool(), Permission::Allow)).await;
    *store.next.lock().unwrap() = Some(("tool_result", Mishap::Panic));
    model.push([pay(5)]);
    let input = Input::text("pay").key("ticket");

    let seen = run(&chat, input.clone()).await;
    assert_eq!((seen.status, seen.sent, seen.retryable), (Status::Interrupted, true, false));
    let recorded = run(&chat, input).await;
    assert_eq!((statuses(&recorded), ledger.cents()), (vec![CallStatus::Unknown], vec![5]));
    runtime.shutdown().await.unwrap();
}
