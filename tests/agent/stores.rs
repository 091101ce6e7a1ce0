//! A host's own store that misbehaves.

use std::sync::{Arc, Mutex};

use letta_agent::{
    CallStatus, Error, ErrorKind, Input, Permission, Result, StateStore, Status,
    testing::{Gate, Reply, ScriptedModel, TestRuntime},
};
use tempfile::TempDir;

use crate::common::{
    store::{Hook, Hooked, Write},
    *,
};

#[derive(Debug)]
enum Mishap {
    /// A `put` times out, and is kept to land later.
    Lag,
    Panic,
}

#[derive(Debug)]
struct Unreliable {
    /// What befalls the next write of an entry with these words.
    next: Mutex<Option<(&'static str, Mishap)>>,
    lagging: Mutex<Option<Write>>,
    _dir: TempDir,
}

impl Hook for Unreliable {
    async fn around(&self, write: Write, make: impl Future<Output = Result<()>>) -> Result<()> {
        let next = self.next.lock().unwrap().take_if(|(words, _)| write.entry.contains(*words));
        match next {
            None => make.await,
            Some((_, Mishap::Panic)) => panic!("the store has a bug"),
            Some((_, Mishap::Lag)) => {
                *self.lagging.lock().unwrap() = Some(write);
                Err(Error::new(ErrorKind::StoreUnavailable, "no answer"))
            }
        }
    }
}

async fn start_unreliable(
    leases_expire: bool,
) -> (ScriptedModel, TestRuntime, Arc<Hooked<Unreliable>>) {
    let (model, dir) = (model().await, TempDir::new().unwrap());
    let (path, (next, lagging)) = (dir.path().to_owned(), Default::default());
    let store = Hooked::open(&path, Unreliable { next, lagging, _dir: dir }).await.unwrap();
    let store = Arc::new(Hooked { leases_expire, ..store });
    let chosen: Arc<dyn StateStore> = store.clone();
    let runtime = TestRuntime::start_with(&model, |builder| builder.state_store(chosen));
    let runtime = runtime.await.unwrap();
    (model, runtime, store)
}

#[tokio::test]
async fn a_write_that_lands_late_wipes_no_journal() {
    let ((model, runtime, store), gate) = (start_unreliable(true).await, Gate::new());
    let chat = chat(&runtime, define("desk")).await;
    model.push([Reply::new().and_wait(&gate).and_text("first")]);
    let first = chat.send("keeps the lease").await.unwrap();
    within(gate.reached()).await;

    *store.hook.next.lock().unwrap() = Some(("ticket", Mishap::Lag));
    let input = Input::text("once").key("ticket");
    for _ in 0..2 {
        let error = chat.send(input.clone()).await.unwrap_err();
        assert_eq!((error.kind(), error.is_retryable()), (ErrorKind::StoreUnavailable, true));
    }
    gate.open();
    assert_eq!(within(first.outcome()).await.status, Status::Interrupted);

    let retried = chat.send(input).await.unwrap();
    let Write { lease, key, entry, .. } = store.hook.lagging.lock().unwrap().take().unwrap();
    let late = store.files.put(&lease, &key, &entry).await;
    assert_eq!(late.unwrap_err().kind(), ErrorKind::LeaseLost);
    assert_eq!(within(retried.text()).await.unwrap(), "ok");
    assert_eq!(last_request(&model).user_texts(), ["keeps the lease", "once"]);
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_store_that_panics_interrupts_the_turn_and_frees_no_key() {
    let ((model, runtime, store), ledger) = (start_unreliable(true).await, Ledger::default());
    let chat = chat(&runtime, define("desk").tool(ledger.tool(), Permission::Allow)).await;
    *store.hook.next.lock().unwrap() = Some(("tool_result", Mishap::Panic));
    model.push([pay(5)]);
    let input = Input::text("pay").key("ticket");

    let seen = run(&chat, input.clone()).await;
    assert_eq!((seen.status, seen.sent, seen.retryable), (Status::Interrupted, true, false));
    let recorded = run(&chat, input).await;
    assert_eq!((statuses(&recorded), ledger.cents()), (vec![CallStatus::Unknown], vec![5]));
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_store_that_panics_on_a_file_thread_sends_nothing_twice() {
    let (model, runtime, store) = start_unreliable(false).await;
    let chat = chat(&runtime, define("desk")).await;
    // The writes that admit, mark and settle a turn.
    for (word, status) in [
        ("\"queued\"", Status::Completed),
        ("\"sending\"", Status::Completed),
        ("\"outcome\"", Status::Interrupted),
    ] {
        *store.hook.next.lock().unwrap() = Some((word, Mishap::Panic));
        let input = Input::text("once").key(word.to_uppercase());
        if let Ok(turn) = chat.send(input.clone()).await {
            assert_eq!(within(turn.outcome()).await.status, Status::Interrupted, "{word}");
        }
        assert!(store.hook.next.lock().unwrap().is_none(), "{word} was never written");
        let outcome = run(&chat, input).await;
        assert_eq!((outcome.status, model.take_requests().len()), (status, 1), "{word}");
    }
    assert_eq!(run(&chat, "next").await.text, "ok");
    runtime.shutdown().await.unwrap();
}
