//! Delivering outcomes.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use letta_agent::{
    Delivery, Error, ErrorKind, FileStateStore, Result, Status, WorkKind::Undelivered,
    testing::Gate,
};
use tokio::sync::mpsc::unbounded_channel;

use crate::{
    Deliveries,
    common::{
        store::{Hooked, Write},
        *,
    },
    inbox, message, open_work, until_open,
};

#[tokio::test]
async fn a_failing_delivery_holds_up_only_its_conversation_until_it_is_dropped() {
    let model = model().await;
    let brief =
        |builder: letta_agent::RuntimeBuilder| builder.key_retention(Duration::from_millis(200));
    let runtime = pool::start_with(&model, brief).await;
    let agent = runtime.open(define("desk").build().unwrap()).await.unwrap();
    let (a, b) = (agent.conversation("a").await.unwrap(), agent.conversation("b").await.unwrap());
    run(&a, message("before")).await;
    assert!(!runtime.state_dir().join("records/outbox").exists());

    let (outbox, (sender, receiver)) = (runtime.outbox("replies").unwrap(), unbounded_channel());
    let consume = move |delivery: Delivery| {
        assert!(delivery.origin.turn != "panics" || delivery.failures > 0);
        let is_poison = delivery.origin.turn == "poison";
        std::future::ready(match is_poison {
            true => Err("410 Gone".into()),
            false => sender.send(delivery).map_err(Into::into),
        })
    };
    outbox.consume(consume).await.unwrap();
    let mut deliveries = Deliveries(receiver);
    for (chat, key) in [(&a, "poison"), (&a, "behind"), (&b, "panics"), (&b, "free")] {
        run(chat, message(key)).await;
    }
    assert_eq!([deliveries.next_key().await, deliveries.next_key().await], ["panics", "free"]);

    eventually(async || a.turn("behind").await.unwrap().is_none().then_some(())).await;
    let stuck = until_open(&runtime, &[Undelivered; 2]).await.remove(0);
    assert_eq!(
        (stuck.error.as_deref(), stuck.consumer.as_deref()),
        (Some("410 Gone"), Some("replies"))
    );
    assert_eq!(outbox.retry(&stuck.id).await, Ok(true));
    eventually(async || (open_work(&runtime).await[0].failures > stuck.failures).then_some(()))
        .await;
    assert_eq!(outbox.discard(&stuck.id).await, Ok(true));
    assert_eq!(deliveries.next_key().await, "behind");
    assert_eq!(
        (outbox.retry(&stuck.id).await, outbox.discard("../x").await),
        (Ok(false), Ok(false))
    );

    run(&a, message("poison")).await;
    assert_eq!((outbox.remove().await, outbox.remove().await), (Ok(true), Ok(false)));
    run(&a, message("after")).await;
    assert_eq!(open_work(&runtime).await, []);
    runtime.shutdown().await.unwrap();
}

/// Holds up one write to the outbox, after letting so many through.
#[derive(Debug)]
struct SlowOutbox {
    before: AtomicUsize,
    gate: Gate,
    landed: Gate,
}

impl store::Hook for SlowOutbox {
    async fn around(&self, write: Write, make: impl Future<Output = Result<()>>) -> Result<()> {
        if !write.key.starts_with("outbox/") || self.before.fetch_sub(1, SeqCst) != 0 {
            return make.await;
        }
        self.gate.pass().await;
        make.await.inspect(|()| self.landed.open())
    }
}

#[tokio::test]
async fn a_write_that_is_under_way_leaves_nothing_for_a_removed_consumer() {
    for (before, write) in ["the outcome", "its failure"].into_iter().enumerate() {
        let (model, dir) = (model().await, tempfile::tempdir().unwrap());
        let (gate, landed) = (Gate::new(), Gate::new());
        let slow = SlowOutbox { before: before.into(), gate: gate.clone(), landed: landed.clone() };
        let store = Hooked::open(dir.path(), slow).await.unwrap();
        let runtime = pool::start_with(&model, |builder| builder.state_store(store)).await;
        let outbox = runtime.outbox("replies").unwrap();
        outbox.consume(|_| async { Err("410 Gone".into()) }).await.unwrap();
        let turn = chat(&runtime, define("desk")).await.send("hi").await.unwrap();
        within(gate.reached()).await;

        let mut removal = tokio::spawn(async move { outbox.remove().await.unwrap() });
        // The removal may wait for the write. If it doesn't, this lets it finish first.
        let early = tokio::time::timeout(Duration::from_secs(1), &mut removal).await;
        gate.open();
        let removed = match early {
            Ok(removed) => removed,
            Err(_) => within(removal).await,
        };
        assert!(removed.unwrap());
        // A shutdown would drop the write.
        within(landed.pass()).await;
        within(turn.outcome()).await;
        runtime.shutdown().await.unwrap();
        let left = files::files_below(&dir.path().join("records/outbox"));
        assert!(left.is_empty(), "{write}: {left:?}");
    }
}

#[derive(Debug)]
struct NoOutbox;

impl store::Hook for NoOutbox {
    async fn around(&self, write: Write, make: impl Future<Output = Result<()>>) -> Result<()> {
        match write.key.starts_with("outbox/") {
            true => Err(Error::new(ErrorKind::Store, "the disk is full")),
            false => make.await,
        }
    }
}

#[tokio::test]
async fn an_outcome_that_missed_the_outbox_is_delivered_though_nobody_opens_its_agent() {
    let (model, dir) = (model().await, tempfile::tempdir().unwrap());
    let failing = Hooked::open(dir.path(), NoOutbox).await.unwrap();
    let runtime = pool::start_with(&model, |builder| builder.state_store(failing)).await;
    let _registered = Deliveries::of(&runtime).await;
    let agent = runtime.open(define("desk").build().unwrap()).await.unwrap();
    run(&agent.conversation("main").await.unwrap(), message("late")).await;
    runtime.shutdown().await.unwrap();

    let files = FileStateStore::open(dir.path()).await.unwrap();
    let runtime = pool::start_with(&model, |builder| builder.state_store(files)).await;
    assert_eq!(Deliveries::of(&runtime).await.next_key().await, "late");
    runtime.shutdown().await.unwrap();
}

#[derive(Debug)]
struct NoOutcomes(Arc<AtomicBool>);

impl store::Hook for NoOutcomes {
    async fn around(&self, write: Write, make: impl Future<Output = Result<()>>) -> Result<()> {
        match write.key.starts_with("turns/") && self.0.load(SeqCst) {
            true => Err(Error::new(ErrorKind::Store, "the disk is full")),
            false => make.await,
        }
    }
}

#[tokio::test]
async fn a_refusal_that_was_delivered_stands_though_its_cause_goes_away() {
    let (model, dir) = (model().await, tempfile::tempdir().unwrap());
    let is_full = Arc::new(AtomicBool::new(true));
    let store = Hooked::open(dir.path(), NoOutcomes(is_full.clone())).await.unwrap();
    let runtime = pool::start_with(&model, |builder| builder.state_store(store)).await;
    let (mut deliveries, desk) = (Deliveries::of(&runtime).await, define("desk").build().unwrap());
    let agent = runtime.open_for(desk.clone(), "ann").await.unwrap();
    let chat = agent.conversation("main").await.unwrap();
    chat.archive().await.unwrap();
    runtime.serve(desk).await.unwrap();
    let mail = inbox(&runtime, "main");
    mail.send(message("late")).await.unwrap();
    let delivered = deliveries.next().await.outcome;
    assert_eq!(delivered.status, Status::Failed);

    chat.unarchive().await.unwrap();
    is_full.store(false, SeqCst);
    assert_eq!(eventually(async || mail.outcome("late").await.unwrap()).await, delivered);
    until_open(&runtime, &[]).await;
    assert_eq!(model.requests().len(), 0);
    runtime.shutdown().await.unwrap();
}

/// Once armed, holds a write to the outbox until a delivery is removed, or it is plain that none is.
#[derive(Clone, Debug, Default)]
struct SlowRetry {
    is_armed: Arc<AtomicBool>,
    writing: Gate,
    removed: Gate,
}

impl store::Hook for SlowRetry {
    async fn around(&self, write: Write, make: impl Future<Output = Result<()>>) -> Result<()> {
        let write = write.to_string();
        if write.starts_with("put outbox/") && self.is_armed.swap(false, SeqCst) {
            self.writing.open();
            let _ = tokio::time::timeout(Duration::from_millis(500), self.removed.pass()).await;
        }
        make.await?;
        if write.starts_with("delete outbox/") {
            self.removed.open();
        }
        Ok(())
    }
}

#[tokio::test]
async fn a_retry_does_not_bring_back_a_delivery_that_is_acknowledged_meanwhile() {
    let (model, dir, hook) = (model().await, tempfile::tempdir().unwrap(), SlowRetry::default());
    let store = Hooked::open(dir.path(), hook.clone()).await.unwrap();
    let runtime = pool::start_with(&model, |builder| builder.state_store(store)).await;
    let (taken, writing) = (Arc::new(AtomicUsize::new(0)), hook.writing.clone());
    let count = Arc::clone(&taken);
    let consume = move |_| {
        let (count, writing) = (Arc::clone(&count), writing.clone());
        async move {
            count.fetch_add(1, SeqCst);
            writing.pass().await;
            Ok(())
        }
    };
    let outbox = runtime.outbox("test").unwrap();
    outbox.consume(consume).await.unwrap();
    run(&chat(&runtime, define("desk")).await, "one").await;
    within(hook.writing.reached()).await;

    let id = until_open(&runtime, &[Undelivered]).await.remove(0).id;
    hook.is_armed.store(true, SeqCst);
    assert_eq!(outbox.retry(&id).await, Ok(true));
    until_open(&runtime, &[]).await;
    assert_eq!(taken.load(SeqCst), 1);
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_shutdown_lets_a_delivery_finish_and_it_is_not_repeated() {
    let (_model, mut runtime) = pool::start().await;
    let (begun, mut has_begun) = unbounded_channel();
    let may_end = Arc::new(tokio::sync::Notify::new());
    let wait = may_end.clone();
    let consume = move |_| {
        let (begun, wait) = (begun.clone(), wait.clone());
        async move {
            begun.send(())?;
            wait.notified().await;
            Ok(())
        }
    };
    runtime.outbox("test").unwrap().consume(consume).await.unwrap();
    runtime.serve(define("desk").build().unwrap()).await.unwrap();
    inbox(&runtime, "main").send(message("hello")).await.unwrap();
    within(has_begun.recv()).await;
    let (restarted, ()) = futures::join!(runtime.restart(), async { may_end.notify_one() });
    restarted.unwrap();
    assert!(open_work(&runtime).await.iter().all(|work| work.kind != Undelivered));
    runtime.shutdown().await.unwrap();
}
