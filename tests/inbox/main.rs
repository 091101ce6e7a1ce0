//! Work that waits, against real Letta.

mod agents;
mod attempts;
mod budgets;
#[path = "../common/mod.rs"]
mod common;
mod fairness;
mod fallback;
mod hook;
mod inputs;
mod kills;
mod long_tools;
mod outages;
mod outbox;
mod replacing;
mod schedules;
mod soak;
mod stored;

use letta_agent::{Delivery, Inbox, Input, OpenWork, Runtime, Status, WorkKind};
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

use crate::common::{eventually, within};

#[tokio::test]
async fn a_kill_at_any_step_leaves_each_message_one_turn_and_a_delivery() {
    kills::at_each_step(
        "a_kill_at_any_step_leaves_each_message_one_turn_and_a_delivery",
        async || ((), None),
    )
    .await;
}

#[tokio::test]
#[ignore = "slow"]
async fn every_message_is_answered_through_outages_and_kills() {
    soak::run("every_message_is_answered_through_outages_and_kills", async || ((), None)).await;
}

struct Deliveries(UnboundedReceiver<Delivery>);

impl Deliveries {
    async fn of(runtime: &Runtime) -> Self {
        Self::of_consumer(runtime, "test").await
    }

    async fn of_consumer(runtime: &Runtime, name: &str) -> Self {
        // Background work tells only the log why it waits. A test that fails prints this.
        let log = tracing_subscriber::fmt().with_test_writer();
        let _ = log.with_max_level(tracing::Level::WARN).try_init();
        let (sender, receiver) = unbounded_channel();
        let consume = move |delivery| std::future::ready(sender.send(delivery).map_err(Into::into));
        runtime.outbox(name).unwrap().consume(consume).await.unwrap();
        Self(receiver)
    }

    async fn next(&mut self) -> Delivery {
        within(self.0.recv()).await.unwrap()
    }

    /// The next one, which has to be of a turn that completed.
    async fn completed(&mut self) -> Delivery {
        let delivery = self.next().await;
        assert_eq!(delivery.outcome.status, Status::Completed, "{delivery:?}");
        delivery
    }

    async fn next_key(&mut self) -> String {
        self.next().await.origin.turn
    }
}

fn inbox(runtime: &Runtime, conversation: &str) -> Inbox {
    runtime.inbox("desk", Some("ann"), conversation).unwrap()
}

/// A message whose text is its key.
fn message(key: &str) -> Input {
    Input::text(key).key(key)
}

/// Read in pages of two.
async fn open_work(runtime: &Runtime) -> Vec<OpenWork> {
    let (mut all, mut after) = (Vec::new(), None);
    loop {
        let page = runtime.open_work(after.as_deref(), 2).await.unwrap();
        all.extend(page.items);
        let Some(next) = page.next else { return all };
        after = Some(next);
    }
}

async fn until_open(runtime: &Runtime, kinds: &[WorkKind]) -> Vec<OpenWork> {
    let is_it = |all: &Vec<OpenWork>| all.iter().map(|work| &work.kind).eq(kinds);
    eventually(async || Some(open_work(runtime).await).filter(is_it)).await
}

/// The work with this id, once it waits for its model, its hook or its task.
async fn until_waiting(runtime: &Runtime, id: &str) -> OpenWork {
    let is_it = |work: &OpenWork| work.kind == WorkKind::Waiting && work.id == id;
    eventually(async || runtime.open_work(None, 1_000).await.unwrap().items.into_iter().find(is_it))
        .await
}

/// Serves the definition, and returns its deliveries.
async fn serve(runtime: &Runtime, definition: letta_agent::AgentDefinitionBuilder) -> Deliveries {
    let deliveries = Deliveries::of(runtime).await;
    runtime.serve(definition.build().unwrap()).await.unwrap();
    deliveries
}
