//! The program that each replica runs, written as the manual says. It uses only the public API.

use std::{
    error::Error,
    path::PathBuf,
    sync::{Arc, Mutex},
    time::Duration,
};

use futures::{StreamExt, future::BoxFuture};
use letta_agent::{
    Agent, AgentDefinition, AgentDefinitionBuilder, Audit, Conversation, Decision, Inbox,
    InteractionKind, Limits, NewTurn, Permission, Prompt, Provider, Result, Runtime, Server, Start,
    Tool, ToolContext, ToolError, testing::ScriptedModel,
};
use serde_json::{Value, json};
use tokio::{
    sync::mpsc::{UnboundedSender, unbounded_channel},
    time::sleep,
};

use crate::{
    faults::Work,
    flaky::Flaky,
    machine::now,
    plan::{self, Arguments, DESK, Ending, KIOSK, Place, RESEARCHER, Verdict, receipt},
    users,
    world::World,
};

/// Nothing is ever sent there: the simulator takes the dial, and the crate doesn't call a gateway
/// on the loopback of another machine.
const NOWHERE: &str = "127.0.0.1:1";
const TOOL_TIMEOUT: Duration = Duration::from_secs(5);
const EXPORT_DEADLINE: Duration = Duration::from_secs(25);

/// Takes a user's request. Dropping it shuts the replica down.
pub type Door = UnboundedSender<Box<dyn FnOnce(Host) -> BoxFuture<'static, ()> + Send>>;

#[derive(Clone)]
pub struct Host {
    pub runtime: Runtime,
    program: Arc<Program>,
    handles: Arc<Mutex<Vec<Agent>>>,
}

pub struct Program {
    world: Arc<World>,
    state_dir: PathBuf,
    definitions: [AgentDefinition; 3],
}

impl Host {
    pub async fn agent(&self, id: &str, tenant: &str) -> Result<Agent> {
        let definition = self.program.definitions.iter().find(|it| it.id() == id).unwrap();
        let agent = self.runtime.open_for(definition.clone(), tenant).await?;
        if self.program.world.plan.keeps_handles {
            self.handles.lock().unwrap().push(agent.clone());
        }
        Ok(agent)
    }

    pub async fn chat(&self, place: Place) -> Result<Conversation> {
        self.agent(place.agent, place.tenant).await?.conversation(place.chat).await
    }

    pub fn inbox(&self, place: Place) -> Result<Inbox> {
        self.runtime.inbox(place.agent, Some(place.tenant), place.chat)
    }
}

impl Program {
    pub fn new(world: &Arc<World>, state_dir: PathBuf) -> Arc<Self> {
        let tool = |name| Tool::with_state(name, "Acts", world.clone(), act).timeout(TOOL_TIMEOUT);
        let bank = world.clone();
        let refund = tool("refund")
            .once_per(|arguments: Arguments| format!("refund:{}", arguments.order))
            .reconcile(move |_: Arguments, cx| {
                std::future::ready(Ok(bank.book().look_up(cx.idempotency_key())))
            });
        let define = |id| {
            let builder = AgentDefinition::builder(id).model(ScriptedModel::MODEL);
            let builder = builder.instructions("Help.").tool(tool("pay"), Permission::Allow);
            let builder = builder.tool(refund.clone(), Permission::Allow);
            let fallback = world.plan.has_fallback.then_some(ScriptedModel::OTHER_MODEL);
            fallback.into_iter().fold(builder, AgentDefinitionBuilder::fallback_model)
        };
        let limits = || match world.plan.parked_calls_expire {
            true => Limits::default().parked_expiry(Duration::from_secs(5)),
            false => Limits::default(),
        };
        // A life has more crashes than a turn's three attempts would survive.
        let patient = || limits().max_resumes(if world.plan.has_crashes { 1_000 } else { 1 });
        let researcher = define(RESEARCHER).resume_after_crash().limits(patient()).build().unwrap();
        let front = |id| {
            let world = world.clone();
            match world.plan.has_hook {
                true => define(id).before_turn(move |turn| before_turn(world.clone(), turn)),
                false => define(id),
            }
            .tool(tool("wire"), Permission::Ask)
            .tool(tool("ship"), Permission::Defer)
            .tool(tool("export").completes_later(EXPORT_DEADLINE), Permission::Allow)
            .tool(Tool::agent("research", "Finds out", researcher.clone()), Permission::Allow)
        };
        let desk = front(DESK).resume_after_crash().limits(patient()).build().unwrap();
        let definitions = [desk, front(KIOSK).limits(patient()).build().unwrap(), researcher];
        Arc::new(Self { world: world.clone(), state_dir, definitions })
    }

    /// Runs until its door is dropped.
    pub async fn run(self: Arc<Self>, replica: usize) {
        let world = &self.world;
        let runtime = self.retry(|| self.start(replica)).await;
        if replica < world.plan.renderers {
            let (world, prompts) = (world.clone(), runtime.interactions().connect().unwrap());
            tokio::spawn(prompts.for_each_concurrent(None, move |it| render(world.clone(), it)));
        }
        let (outbox, reader) = (runtime.outbox("replies").unwrap(), world.clone());
        let deliver = move |delivery| {
            let world = reader.clone();
            async move {
                world.book().delivered(&world.plan, delivery);
                sleep(Duration::from_millis(2)).await;
                Ok(())
            }
        };
        self.retry(|| outbox.consume(deliver.clone())).await;
        for definition in self.definitions.iter().filter(|_| replica < world.plan.servers) {
            self.retry(|| runtime.serve(definition.clone())).await;
        }
        let (door, mut requests) = unbounded_channel();
        world.state().doors[replica] = Some(door);
        let host =
            Host { runtime: runtime.clone(), program: self.clone(), handles: Arc::default() };
        while let Some(request) = requests.recv().await {
            tokio::spawn(request(host.clone()));
        }
        if let Err(error) = runtime.shutdown().await {
            world.log(format_args!("{replica} shut down with: {error}"));
        }
    }

    async fn start(&self, replica: usize) -> Result<Runtime> {
        let stores = Flaky { world: self.world.clone(), replica };
        let server = Server::remote(format!("ws://{NOWHERE}"));
        let provider = Provider::openai_compatible(format!("http://{NOWHERE}/v1"));
        let (server, provider) = match self.world.plan.is_guarded {
            true => (server, provider.through_gateway(format!("http://{NOWHERE}"), "token")),
            false => (server.without_gateway(), provider),
        };
        Runtime::builder("simulation")
            .state_dir(&self.state_dir)
            .replica_name(format!("replica-{replica}-{}", now().as_millis()))
            .lease_ttl(self.world.plan.lease_ttl)
            .server(server)
            .provider(provider)
            .state_store(stores.clone())
            .transcript_store(stores)
            .audit(Audit::off())
            .start()
            .await
    }

    async fn retry<T, F: Future<Output = Result<T>>>(&self, step: impl Fn() -> F) -> T {
        loop {
            match step().await {
                Ok(done) => return done,
                Err(error) => self.world.log(format_args!("a replica can't start yet: {error}")),
            }
            sleep(Duration::from_secs(1)).await;
        }
    }
}

async fn before_turn(
    world: Arc<World>,
    turn: NewTurn,
) -> Result<Start, Box<dyn Error + Send + Sync>> {
    sleep(Duration::from_millis(3)).await;
    if now() < world.state().hook_down_until {
        world.book().failed_hooks.insert(turn.origin.turn);
        return Err("the customers' database is down".into());
    }
    let budget = plan::budget(&turn.origin.tenant.unwrap());
    Ok(Start::new().note(plan::briefing(&turn.origin.turn)).budget(budget))
}

/// Every tool but `research`.
async fn act(
    world: Arc<World>,
    arguments: Arguments,
    cx: ToolContext,
) -> Result<String, ToolError> {
    let (number, began) = (arguments.call, now());
    cx.report(plan::PROGRESS);
    let (call, replica) = (&world.plan.calls[number], world.state().running);
    world.log(format_args!("{replica} TOOL starts call {number} as {}", cx.idempotency_key()));
    world.book().tool_starts(&world.plan, &arguments, &cx);
    world.work(replica, Work::Tool);
    sleep(call.work).await;
    if call.ending == Ending::Fails {
        world.book().failed_clearly(call, &cx);
        return Err(ToolError::for_model("The bank says no."));
    }
    // A check can be trusted only if no effect comes after the deadline, as it would after a freeze.
    if now() - began >= TOOL_TIMEOUT {
        return Err(ToolError::from("the bank refused a stale request").effect_unknown());
    }
    world.log(format_args!("{replica} TOOL has the effect of call {number}"));
    world.book().effect(&world.plan, call, &cx);
    if let plan::Tool::Export(span) = call.tool {
        world.outside.spawn(users::complete(world.clone(), number, cx.completion_id(), span));
    }
    world.work(replica, Work::Tool);
    sleep(if call.ending == Ending::Hangs { TOOL_TIMEOUT * 2 } else { call.work }).await;
    Ok(receipt(number))
}

async fn render(world: Arc<World>, prompt: Prompt) {
    let InteractionKind::Approval { arguments, .. } = &prompt.request().kind else { return };
    let call = arguments["call"].as_u64().map(|number| &world.plan.calls[number as usize]);
    sleep(call.map_or(Duration::ZERO, |call| call.work * 3)).await;
    match call {
        Some(call) if call.is_deferred => drop(prompt.defer()),
        _ => drop(prompt.decide(decide(&world, &prompt.request().id, arguments))),
    }
}

/// What a person decides at the prompt or the parked call `id`.
pub fn decide(world: &World, id: &str, arguments: &Value) -> Decision {
    let call = arguments["call"].as_u64().map(|number| &world.plan.calls[number as usize]);
    let Some(call) = call.filter(|call| call.verdict != Verdict::Deny) else {
        return Decision::denied_by("the manager");
    };
    // The reason reaches the tool, and tells one approval from another.
    let approval = Decision::approved_by("the manager").reason(id);
    match call.verdict {
        Verdict::Change => approval.arguments(json!(call.approved_arguments())),
        _ => approval,
    }
}
