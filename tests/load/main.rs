//! Many conversations on one runtime: `LETTA_AGENT_LOAD=1000 cargo test --test load`.
//!
//! The variable is the number of conversations, ten to a tenant. Each runs one turn with a tool
//! call, and every fourth also a call that needs approval.

mod backend;
mod gauges;
mod tap;

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use futures::{StreamExt, future::join_all, stream};
use letta_agent::{
    AgentDefinition, Conversation, Event, InteractionKind, Limits, Permission, Prompt, Provider,
    Runtime, Server, Tool, ToolContext, Turn,
    testing::{Gate, ScriptedModel},
};
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::{sync::oneshot, time::sleep};

use self::{backend::Backend, gauges::Gauges};

const MAX_IN_FLIGHT: usize = 100;
/// The order whose prompt stays open until every other turn has ended.
const UNANSWERED: usize = 0;
/// The next order, whose turn is not read until then.
const STALLED: usize = 1;
/// Letta forgets a turn's tools after this many newer turns, and the turn then has to resume.
const REMEMBERED_TURNS: usize = 4_096;
/// Bounds each wait for Letta, which a hundred turns make slow.
const PATIENCE: Duration = Duration::from_secs(299);

/// What one conversation is about. Its number is in everything that the conversation sees.
#[derive(Clone, Copy, Serialize, Deserialize, schemars::JsonSchema)]
struct Order {
    number: usize,
}

impl Order {
    fn tenant(self) -> String {
        format!("tenant-{}", self.number / 10)
    }

    fn conversation(self) -> String {
        format!("order-{}", self.number)
    }

    fn is_refunded(self) -> bool {
        self.number.is_multiple_of(4)
    }

    fn reply_pieces(self) -> impl Iterator<Item = String> {
        (0..20).map(move |piece| format!("[{}.{piece}]", self.number))
    }

    fn expected_events(self) -> Vec<String> {
        let arguments = json!(self);
        let mut events =
            vec![format!("call look_up {arguments}"), format!("result found {}", self.number)];
        if self.is_refunded() {
            events.extend([
                format!("call refund {arguments}"),
                format!("prompt {}", self.conversation()),
                "prompt closed".to_owned(),
                format!("result refunded {}", self.number),
            ]);
        }
        events.push(self.reply_pieces().collect());
        events
    }
}

/// The numbers of the orders that a tool has run for, in the order that it began.
#[derive(Clone, Default)]
struct Calls(Arc<Mutex<Vec<usize>>>);

impl Calls {
    fn tool(&self, name: &str, verb: &'static str, gate: &Gate) -> Tool {
        let state = (self.clone(), gate.clone());
        Tool::with_state(
            name,
            name,
            state,
            move |(calls, gate), order: Order, cx: ToolContext| async move {
                assert_eq!(cx.conversation_key(), order.conversation());
                assert_eq!(cx.tenant_key(), Some(order.tenant().as_str()));
                calls.0.lock().unwrap().push(order.number);
                gate.pass().await;
                Ok(format!("{verb} {}", order.number))
            },
        )
    }

    fn numbers(&self) -> Vec<usize> {
        self.0.lock().unwrap().clone()
    }

    fn sorted(&self) -> Vec<usize> {
        let mut numbers = self.numbers();
        numbers.sort_unstable();
        numbers
    }
}

#[tokio::main]
async fn main() {
    if std::env::args().nth(1).as_deref() == Some(backend::ARGUMENT) {
        return backend::serve().await;
    }
    let size = std::env::var("LETTA_AGENT_LOAD").map_or(Ok(100), |size| size.parse());
    let size = size.ok().filter(|&size| size >= 4);
    run(size.expect("LETTA_AGENT_LOAD should be a number of conversations, 4 or more")).await;
}

async fn run(size: usize) {
    let in_flight = size.min(MAX_IN_FLIGHT);
    println!("{size} conversations, {} tenants, {in_flight} turns in flight\n", size.div_ceil(10));
    let (mut backend, dir) = (Backend::start().await, tempfile::tempdir().unwrap());
    let addresses = &backend.addresses;
    let runtime = Runtime::builder("load")
        .state_dir(dir.path())
        .server(
            Server::remote(&addresses.letta_url).without_gateway().token(&addresses.letta_token),
        )
        .provider(Provider::openai_compatible(&addresses.model_url))
        .max_turns_in_flight(in_flight)
        .request_timeout(PATIENCE)
        .silence_timeout(Duration::from_secs(120));
    let runtime = runtime.start().await.unwrap();
    let unanswered = approve_all_but_one(&runtime);
    let gauges = Gauges::start(addresses.letta_pid);
    let started = gauges.report("started").host;

    let (look_ups, refunds, gate) = (Calls::default(), Calls::default(), Gate::new());
    let definition = AgentDefinition::builder("orders")
        .model(ScriptedModel::MODEL)
        .instructions("You help customers with their orders.")
        .tool(look_ups.tool("look_up", "found", &gate), Permission::Allow)
        .tool(refunds.tool("refund", "refunded", &gate), Permission::Ask)
        .limits(Limits::default().tool_timeout(PATIENCE));
    let orders: Vec<_> = (0..size).map(|number| Order { number }).collect();
    let chats = open(&runtime, &definition.build().unwrap(), &orders).await;
    gauges.report("all open");

    let mut turns = Vec::new();
    for (order, chat) in orders.iter().zip(&chats) {
        turns.push((*order, chat.send(order.number.to_string()).await.unwrap()));
    }
    let mut others = turns.split_off(STALLED + 1);
    let fill_and_release = async {
        until("the slots fill", async || look_ups.numbers().len() >= in_flight).await;
        gauges.report("slots full");
        assert_eq!(backend.registered().await, in_flight, "only turns with a slot reach Letta");
        assert_eq!(look_ups.numbers().len(), in_flight, "the cap holds");
        gate.open();
    };
    // The readers share this task, so that they don't count among the crate's.
    let read_others = join_all(others.drain(..).map(|(order, turn)| check_events(order, turn)));
    tokio::join!(fill_and_release, read_others);
    assert!(unanswered.await.unwrap().approve(), "the prompt stayed open");
    let resumes = join_all(turns.into_iter().map(|(order, turn)| check_events(order, turn))).await;
    // The unanswered turn may have reached Letta at any place among the first in flight.
    if size.abs_diff(REMEMBERED_TURNS) > in_flight {
        assert_eq!(resumes[UNANSWERED], u64::from(size > REMEMBERED_TURNS), "resumes");
    }
    gauges.report_peak();

    assert!(look_ups.sorted().into_iter().eq(0..size), "each look-up ran once");
    assert!(refunds.sorted().into_iter().eq((0..size).step_by(4)), "each refund ran once");
    for (began_before, number) in look_ups.numbers().into_iter().enumerate() {
        // Every earlier turn has had a slot, and only those that still have one can be behind.
        assert!(number < began_before + in_flight, "order {number} jumped the queue");
    }

    until("the tools are unregistered", async || backend.registered().await == 0).await;
    until("tasks and files are given back", async || {
        let now = gauges.read().host;
        now.tasks <= started.tasks && now.descriptors <= started.descriptors
    })
    .await;
    gauges.report("idle again");
    check_events(orders[STALLED], chats[STALLED].send(STALLED.to_string()).await.unwrap()).await;

    runtime.shutdown().await.unwrap();
    backend.stop().await;
    println!("\nok");
}

async fn open(
    runtime: &Runtime,
    definition: &AgentDefinition,
    orders: &[Order],
) -> Vec<Conversation> {
    let tenants = stream::iter(orders.chunks(10)).map(async |orders| {
        let agent = runtime.open_for(definition.clone(), orders[0].tenant()).await.unwrap();
        join_all(orders.iter().map(|order| agent.conversation(order.conversation()))).await
    });
    tenants.buffered(4).concat().await.into_iter().map(Result::unwrap).collect()
}

fn approve_all_but_one(runtime: &Runtime) -> oneshot::Receiver<Prompt> {
    let mut prompts = runtime.interactions().connect().unwrap();
    let (keep, kept) = oneshot::channel();
    let mut keep = Some(keep);
    tokio::spawn(async move {
        while let Some(prompt) = prompts.next().await {
            let request = prompt.request();
            let InteractionKind::Approval { arguments, .. } = &request.kind else { continue };
            let order = Order::deserialize(arguments).unwrap();
            assert_eq!(request.origin.conversation, order.conversation());
            match keep.take_if(|_| order.number == UNANSWERED) {
                Some(keep) => keep.send(prompt).unwrap(),
                None => assert!(prompt.approve()),
            }
        }
    });
    kept
}

/// The turn has exactly its own order's events, in their order. Returns how often it resumed.
async fn check_events(order: Order, mut turn: Turn) -> u64 {
    let (mut events, mut reply, mut steps) = (Vec::new(), String::new(), 0);
    let mut resumes = 0;
    while let Some(event) = turn.next().await {
        match event {
            Event::Retry { .. } if order.number == UNANSWERED => resumes += 1,
            Event::Text { text, .. } => reply.push_str(&text),
            Event::Usage { usage, .. } => steps += usage.steps,
            Event::ToolCall { call, .. } => {
                events.push(format!("call {} {}", call.name, call.arguments));
            }
            Event::ToolResult { call, .. } => {
                events.push(format!("result {}", call.output.unwrap_or_default()));
            }
            Event::PromptOpened { request, .. } => {
                events.push(format!("prompt {}", request.origin.conversation));
            }
            Event::PromptClosed { .. } => events.push("prompt closed".to_owned()),
            other => events.push(format!("{other:?}")),
        }
    }
    assert_eq!(turn.text().await.unwrap(), reply);
    events.push(reply);
    assert_eq!(events, order.expected_events());
    // The step that follows Letta's refusal may end before the abort reaches it.
    let planned = 2 + u64::from(order.is_refunded());
    assert!(resumes <= 1 && (planned..=planned + resumes).contains(&steps), "{resumes} {steps}");
    resumes
}

async fn until(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    let wait = async {
        while !holds().await {
            sleep(Duration::from_millis(100)).await;
        }
    };
    assert!(tokio::time::timeout(PATIENCE, wait).await.is_ok(), "gave up waiting until {what}");
}
