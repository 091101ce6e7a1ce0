//! The feeds of a runtime that shares its stores with the one that runs the turns.

use std::sync::Arc;

use letta_agent::{
    InMemoryTranscriptStore, Input, Permission, RuntimeBuilder, Update,
    testing::{Gate, Reply, ScriptedModel, TestRuntime, TestServer},
};

use crate::{
    common::{store::Hooked, unreliable::Unreliable, *},
    ends, next, outline, say, until,
};

/// Two runtimes on one Letta and one pair of stores.
pub struct Pair {
    pub model: ScriptedModel,
    pub runtimes: [TestRuntime; 2],
    pub store: Arc<Hooked<Unreliable>>,
    _server: TestServer,
}

impl Pair {
    pub async fn start() -> Self {
        let server = TestServer::start().await.unwrap();
        let transcripts = Arc::new(InMemoryTranscriptStore::default());
        let share = |it: RuntimeBuilder| {
            it.server(server.remote().without_gateway()).transcript_store(transcripts.clone())
        };
        let (model, first, store) = Unreliable::start(true, share).await;
        let second = TestRuntime::start_with(&model, |it| share(it).state_store(store.clone()));
        let runtimes = [first, second.await.unwrap()];
        Self { model, runtimes, store, _server: server }
    }

    pub async fn shutdown(self) {
        for runtime in &self.runtimes {
            runtime.shutdown().await.unwrap();
        }
    }
}

#[tokio::test]
async fn another_replica_gets_each_start_and_outcome_once() {
    let pair = Pair::start().await;
    let (model, [first, second]) = (&pair.model, &pair.runtimes);
    let desk = || define("desk").tool(Ledger::default().tool(), Permission::Defer);
    let (there, here) = (&chat(first, desk()).await, &chat(second, desk()).await);
    let agent = second.open(desk().build().unwrap()).await.unwrap();

    say(there, "old").await;
    let gate = Gate::new();
    model.push([Reply::text("Slow").and_wait(&gate)]);
    let slow = there.send(Input::text("slow").key("slow")).await.unwrap();
    let mut feed = here.feed(None).await.unwrap();
    gate.open();
    within(slow.outcome()).await;
    for key in ["quick", "quicker"] {
        say(there, key).await;
    }
    let lines = outline(&until(&mut feed, ends("quicker")).await);
    let quick =
        ["start quick: quick", "end quick: ok", "start quicker: quicker", "end quicker: ok"];
    assert_eq!(lines, [&["reload 1", "end slow: Slow"][..], &quick].concat());

    // Its own turn is in the store too, and must not come twice.
    say(here, "own").await;
    let mut activity = agent.feed().await.unwrap();
    model.push([pay(5)]);
    say(there, "park").await;
    let lines = outline(&until(&mut feed, ends("park")).await);
    assert_eq!(lines, ["start own: own", "end own: ok", "start park: park", "end park: ok"]);
    while !next(&mut activity).await.waiting {}

    there.rewind("own").await.unwrap();
    assert!(matches!(next(&mut feed).await.update, Update::Reload { .. }));
    assert_eq!(here.transcript().await.unwrap().unwrap().turns.len(), 4);
    while next(&mut activity).await.waiting {}
    pair.shutdown().await;
}
