//! The host's side: this test binary again, doing what its standard input says.

use std::{
    collections::HashMap, future::pending, io::Write, path::PathBuf, sync::Arc, time::Duration,
};

use futures::{FutureExt, StreamExt};
use letta_agent::{
    Agent, Conversation, Event, Input, Limits, Permission, Provider, Result, Runtime, Server, Tool,
    ToolContext, testing::local_server,
};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    signal::unix::{SignalKind, signal},
};

use super::{
    store::Watcher,
    traps::{Moment, Traps},
};
use crate::common::{PATIENCE, define, store::Hooked};

pub const CONFIG_VARIABLE: &str = "CRASH_TEST_HOST";

#[derive(Clone, Serialize, Deserialize)]
pub struct Config {
    pub dir: PathBuf,
    pub model_url: String,
    /// The URL and token of a remote server. Without them, the host starts `letta` in `dir`.
    pub remote: Option<(String, String)>,
    /// If set, turns resume, and the tool checks the ledger and has this timeout.
    pub resuming: Option<Duration>,
}

/// One turn. Its text is also its key.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Job {
    pub tenant: String,
    pub conversation: String,
    pub text: String,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Order {
    /// Answered when it springs. Beside the store's moments there are `in-prompt` and
    /// `in-tool`, which last until the turn ends. If turns resume, `before-effect`, `in-tool` and
    /// `in-check` last until the release.
    Trap(Moment),
    Release,
    FailAt {
        moment: Moment,
        stays_full: bool,
    },
    /// Answered with the moment at which the store failed, if it did.
    Mend,
    Run(Job),
    /// Sends the job, and cancels it at its first prompt.
    Cancel(Job),
    Fork(Job, String),
    Compact(Job),
    Forget(Job),
    DeleteAgent(String),
    Transcript(Job),
    Info(Job),
    Unfinished,
    Request(Value),
    LimitFileSize(Option<u64>),
    ShutDown,
}

#[derive(Deserialize, schemars::JsonSchema)]
struct Payment {
    job: String,
}

struct Worker {
    runtime: Runtime,
    store: Arc<Hooked<Watcher>>,
    pay: Tool,
    resumes: bool,
    agents: std::sync::Mutex<HashMap<String, Agent>>,
}

#[tokio::test]
#[ignore = "not a test: the others run it as their host process"]
async fn main() {
    let Ok(config) = std::env::var(CONFIG_VARIABLE) else { return };
    let traps = Traps::default();
    // With a handler, passing the limit on file size is an error and not the end of the process.
    let _too_large = signal(SignalKind::from_raw(rustix::process::Signal::XFSZ.as_raw())).unwrap();
    let started = Worker::start(serde_json::from_str(&config).unwrap(), traps.clone()).await;
    answer(0, started.as_ref().map(|_| Value::Null).map_err(Clone::clone));
    let Ok(worker) = started.map(Arc::new) else { return };
    let mut orders = BufReader::new(tokio::io::stdin()).lines();
    while let Ok(Some(line)) = orders.next_line().await {
        let (id, order) = serde_json::from_str(&line).unwrap();
        // Traps are set and released here, so that it is done before the next order begins.
        let work = match order {
            Order::Trap(moment) => {
                let gate = traps.set(moment);
                async move { Ok(json!(gate.reached().await)) }.boxed()
            }
            Order::Release => std::future::ready(Ok(json!(traps.release()))).boxed(),
            order => Arc::clone(&worker).obey(order).boxed(),
        };
        tokio::spawn(work.map(move |result| answer(id, result)));
    }
}

/// Pays whenever it runs, whatever its key, so that only the crate prevents a second payment.
fn checked_pay(ledger: PathBuf, traps: Traps) -> Tool {
    let state = (ledger, traps);
    let pay = |(ledger, traps): (PathBuf, Traps), Payment { job }, cx: ToolContext| async move {
        traps.pass("before-effect").await;
        let entry = format!("{job}\t{}\n", cx.idempotency_key());
        std::fs::File::options().append(true).open(ledger)?.write_all(entry.as_bytes())?;
        traps.pass("in-tool").await;
        Ok(receipt(&job))
    };
    Tool::with_state("pay", "Pay", state.clone(), pay).reconcile(move |Payment { job }, cx| {
        let (ledger, traps) = state.clone();
        async move {
            traps.pass("in-check").await;
            let entry = format!("\t{}\n", cx.idempotency_key());
            Ok(std::fs::read_to_string(ledger)?.contains(&entry).then(|| receipt(&job)))
        }
    })
}

pub fn receipt(job: &str) -> String {
    format!("receipt for {job}.")
}

fn answer(id: u64, result: Result<Value>) {
    println!("\n{}", json!((id, result)));
}

impl Worker {
    async fn start(config: Config, traps: Traps) -> Result<Self> {
        let server = match config.remote {
            Some((url, token)) => Server::remote(url).without_gateway().token(token),
            None => local_server().await?.executable(config.dir.join("letta")),
        };
        let state = config.dir.join("state");
        let store = Arc::new(Hooked::open(&state, Watcher::new(traps.clone())).await?);
        let runtime = Runtime::builder("crash")
            .state_store(store.clone())
            .state_dir(state)
            .server(server)
            .provider(Provider::openai_compatible(config.model_url))
            .request_timeout(PATIENCE * 3)
            .silence_timeout(PATIENCE)
            .start()
            .await?;
        // Everything is approved, so only the crate stands between a replay and a second payment.
        let (mut prompts, watching) = (runtime.interactions().connect()?, traps.clone());
        tokio::spawn(async move {
            let mut left_open = Vec::new();
            while let Some(prompt) = prompts.next().await {
                if watching.springs("in-prompt") {
                    left_open.push(prompt);
                } else {
                    prompt.approve();
                }
            }
        });
        let ledger = std::fs::File::options().append(true).open(config.dir.join("ledger"));
        let state = (Arc::new(ledger.unwrap()), traps.clone());
        let pay = Tool::with_state("pay", "Pay", state, |state, Payment { job }, _| async move {
            (&*state.0).write_all(format!("{job}\n").as_bytes())?;
            if state.1.springs("in-tool") {
                pending::<()>().await;
            }
            Ok("paid")
        });
        let pay = config
            .resuming
            .map_or(pay, |timeout| checked_pay(config.dir.join("ledger"), traps).timeout(timeout));
        Ok(Self {
            runtime,
            store,
            pay,
            resumes: config.resuming.is_some(),
            agents: Default::default(),
        })
    }

    async fn obey(self: Arc<Self>, order: Order) -> Result<Value> {
        Ok(match order {
            Order::FailAt { moment, stays_full } => {
                json!(self.store.hook.fail_at(moment, stays_full))
            }
            Order::Mend => json!(self.store.hook.mend()),
            Order::Run(job) => {
                let input = Input::text(&job.text).key(&job.text).context(&job);
                json!(self.open(&job).await?.send(input).await?.outcome().await)
            }
            Order::Cancel(job) => {
                let mut turn = self.open(&job).await?.send(job.text.as_str()).await?;
                while turn.next().await.is_some_and(|it| !matches!(it, Event::PromptOpened { .. }))
                {
                }
                json!(turn.cancel().await)
            }
            Order::Fork(job, key) => json!(self.open(&job).await?.fork(key).await.map(drop)?),
            Order::Compact(job) => json!(self.open(&job).await?.compact().await?),
            Order::Forget(job) => json!(self.open(&job).await?.forget().await?),
            Order::DeleteAgent(tenant) => {
                json!(self.runtime.delete_agent("desk", Some(&tenant)).await?)
            }
            Order::Transcript(job) => {
                let turns = self.open(&job).await?.transcript().await?.unwrap_or_default().turns;
                turns.iter().map(|turn| json!((&turn.key, turn.status))).collect()
            }
            Order::Info(job) => json!(self.open(&job).await?.info().await?),
            Order::Unfinished => json!(self.runtime.unfinished_turns().await?),
            Order::Request(command) => self.runtime.request(command).await?,
            Order::LimitFileSize(bytes) => {
                let maximum = getrlimit(Resource::Fsize).maximum;
                setrlimit(Resource::Fsize, Rlimit { current: bytes.or(maximum), maximum }).unwrap();
                Value::Null
            }
            Order::ShutDown => json!(self.runtime.shutdown().await?),
            Order::Trap(_) | Order::Release => unreachable!("the main loop obeys these"),
        })
    }

    async fn open(&self, job: &Job) -> Result<Conversation> {
        let known = self.agents.lock().unwrap().get(&job.tenant).cloned();
        let agent = match known {
            Some(agent) => agent,
            None => {
                let desk = define("desk")
                    .tool(self.pay.clone(), Permission::Ask)
                    .limits(Limits::default().tool_timeout(PATIENCE * 3));
                let desk = if self.resumes { desk.resume_after_crash() } else { desk };
                self.runtime.open_for(desk.build()?, &job.tenant).await?
            }
        };
        self.agents.lock().unwrap().insert(job.tenant.clone(), agent.clone());
        agent.conversation(&job.conversation).await
    }
}
