//! A host process, a proxy and real Letta, with the faults to put them through.

pub mod host;
pub mod processes;
pub mod proxy;
pub mod store;
pub mod traps;
pub mod worker;

use std::{
    collections::HashSet,
    fs,
    sync::{Arc, Mutex},
    time::Duration,
};

use futures::{FutureExt, future::BoxFuture};
use letta_agent::{
    CallStatus, Outcome, Runtime, RuntimeBuilder, Status,
    testing::{Gate, ModelRequest, Reply, ScriptedModel, TestServer},
};
use rustix::process::Signal;
use serde_json::{Value, json};
use tempfile::TempDir;

use self::{
    host::Host,
    processes::Launches,
    proxy::Proxy,
    traps::{Moment, moment},
    worker::{Config, Job, Order},
};
use crate::common::{is_pinned_letta, statuses, within};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fault {
    KillHost,
    KillServer,
    CutLink,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Remote,
    Started,
}

/// Where a moment is watched for.
#[derive(Clone, Debug)]
pub enum Watch {
    Host(Moment),
    Link(Moment),
}

pub fn in_host(words: &[&str]) -> Watch {
    Watch::Host(moment(words))
}

pub fn on_link(words: &[&str]) -> Watch {
    Watch::Link(moment(words))
}

/// Creates an `agent` or a `conversation` behind the crate's back.
pub async fn create(runtime: &Runtime, what: &str, body: Value) -> String {
    let made = runtime.request(json!({"type": format!("{what}_create"), "body": body})).await;
    made.unwrap()[what]["id"].as_str().unwrap().to_owned()
}

pub struct Rig {
    pub host: Host,
    pub proxy: Proxy,
    pub model: ScriptedModel,
    pub remote: Option<TestServer>,
    pub launches: Launches,
    pub config: Config,
    /// Holds the model in the middle of a reply to a job that says "slowly", until the next fault.
    stream: Arc<Mutex<Gate>>,
    _dir: TempDir,
}

pub fn job(conversation: &str, text: &str) -> Job {
    Job { tenant: "main".into(), conversation: conversation.into(), text: text.into() }
}

/// Pays whenever the user's last words ask for it, so a replayed input would pay again.
fn script(request: &ModelRequest, stream: &Gate) -> Reply {
    let job = request.user_texts().pop().unwrap_or_default();
    if !job.starts_with("pay") {
        return Reply::text("ok");
    }
    if !request.tool_results().is_empty() {
        return Reply::text("Paid.");
    }
    // After a crash, it asks again for half of the calls whose results are in a note.
    let asks_again = request.reminders().contains("What became of your call")
        && job.bytes().fold(0, |sum, byte| sum ^ byte) % 2 == 0;
    if request.mentions(&worker::receipt(&job)) && !asks_again {
        return Reply::text("Paid.");
    }
    let reply = Reply::text("Paying.");
    let reply = if job.contains("slowly") && !request.user_text().is_empty() {
        reply.and_wait(stream)
    } else {
        reply
    };
    reply.and_call("pay", json!({"job": job}))
}

impl Rig {
    pub async fn start(kind: Kind) -> Self {
        Self::start_with(kind, None).await
    }

    /// See [`Config::resuming`].
    pub async fn start_with(kind: Kind, resuming: Option<Duration>) -> Self {
        let dir = TempDir::with_prefix("letta-agent-crash-").unwrap();
        let stream = Arc::<Mutex<Gate>>::default();
        let gate = Arc::clone(&stream);
        let model = ScriptedModel::start(move |request| script(request, &gate.lock().unwrap()));
        let model = model.await.unwrap();
        let listening = dir.path().join("listening");
        let proxy = Proxy::start(listening.clone()).await;
        let launches = Launches::watch(dir.path(), Some(&proxy.url)).await;
        let mut remote = None;
        if kind == Kind::Remote {
            let server = remote.insert(TestServer::start().await.unwrap());
            fs::write(listening, format!("WebSocket: {}/\n", server.url())).unwrap();
        }
        fs::write(dir.path().join("ledger"), "").unwrap();
        let config = Config {
            dir: dir.path().to_owned(),
            model_url: model.base_url(),
            resuming,
            remote: remote.as_ref().map(|server| (proxy.url.clone(), server.token().to_owned())),
        };
        let host = Host::start(&config).await.unwrap();
        Self { host, proxy, model, remote, launches, config, stream, _dir: dir }
    }

    pub async fn has_pinned_letta(&self) -> bool {
        let info = Order::Request(json!({"type": "app_server_info"}));
        is_pinned_letta(&self.host.order(info).await.unwrap())
    }

    /// Sets a trap now. The future ends when it springs.
    pub fn watch(&self, watch: Watch) -> BoxFuture<'static, ()> {
        match watch {
            Watch::Host(moment) => self.host.order(Order::Trap(moment)).map(Result::unwrap).boxed(),
            Watch::Link(moment) => {
                let gate = self.proxy.traps.set(moment);
                async move { within(gate.reached()).await }.boxed()
            }
        }
    }

    /// Starts a job, and returns when it is held at the moment, with its eventual result.
    pub async fn park(
        &self,
        job: &Job,
        watch: Watch,
    ) -> BoxFuture<'static, letta_agent::Result<Outcome>> {
        let reached = self.watch(watch);
        let mut run = self.host.order_unbounded(Order::Run(job.clone()));
        tokio::select! {
            () = reached => within(run).boxed(),
            ended = &mut run => panic!("{job:?} never came to its moment: {ended:?}"),
        }
    }

    /// Holds a job in a reply that goes on streaming, where losing the link leaves the pinned Letta
    /// stuck.
    pub async fn get_stuck(&self, job: &Job) {
        let chunk =
            |reply: Reply, _| reply.and_text("Paying.").and_delay(Duration::from_millis(50));
        self.model.push([(0..10_000).fold(Reply::new(), chunk)]);
        drop(self.park(job, in_host(&["after append", "Paying."])).await);
    }

    /// Letta replays only an input that went through its queue, as the next after a cancel does.
    pub async fn make_replayable(&self, job: &Job) {
        let left_open = self.watch(in_host(&["in-prompt"]));
        let earlier = Job { text: format!("pay nothing in {}", job.conversation), ..job.clone() };
        let outcome: Outcome = self.host.order(Order::Cancel(earlier)).await.unwrap();
        assert_eq!(outcome.status, Status::Cancelled);
        left_open.await;
    }

    /// Inflicts the faults together, restarts what only an operator can, and lets all go on.
    pub async fn inflict(&mut self, faults: &[Fault]) {
        for fault in faults {
            match (fault, &mut self.remote) {
                (Fault::KillHost, _) => self.host.kill().await,
                (Fault::KillServer, Some(server)) => server.kill().await,
                (Fault::KillServer, None) => self.launches.signal_newest(Signal::KILL),
                (Fault::CutLink, _) => self.proxy.cut().await,
            }
        }
        self.proxy.traps.release();
        std::mem::take(&mut *self.stream.lock().unwrap()).open();
        if let Some(server) = self.remote.as_mut().filter(|server| server.pid().is_none()) {
            server.restart().await.unwrap();
        }
        if faults.contains(&Fault::KillHost) {
            self.host = Host::start(&self.config).await.unwrap();
        } else {
            self.host.order::<()>(Order::Release).await.unwrap();
        }
    }

    /// A runtime in this process on the state of a host that is gone, with the remote server.
    pub fn successor(&self) -> RuntimeBuilder {
        let server = self.remote.as_ref().unwrap().remote().without_gateway();
        Runtime::builder("crash").state_dir(self.config.dir.join("state")).server(server)
    }

    /// How often the job's tool had its effect.
    pub fn payments(&self, job: &Job) -> usize {
        let ledger = fs::read_to_string(self.config.dir.join("ledger")).unwrap();
        ledger.lines().filter(|line| line.split('\t').next() == Some(&job.text)).count()
    }

    /// No effect twice, and what the outcome says of the call is true.
    pub fn assert_truthful(&self, job: &Job, outcome: &Outcome) {
        let possible = match (outcome.status, statuses(outcome).as_slice()) {
            (Status::Completed | Status::Interrupted, [CallStatus::Succeeded]) => 1..=1,
            (Status::Interrupted, [CallStatus::Unknown]) => 0..=1,
            (Status::Interrupted, [] | [CallStatus::NotStarted]) => 0..=0,
            _ => panic!("{job:?} ended in a way that no fault explains: {outcome:?}"),
        };
        let paid = self.payments(job);
        assert!(possible.contains(&paid), "{job:?} paid {paid} times: {outcome:?}");
    }

    /// One payment, one call and one closing text, however often the turn resumed.
    pub fn assert_finished(&self, job: &Job, outcome: &Outcome) {
        let found = (outcome.status, statuses(outcome), self.payments(job));
        assert_eq!(
            found,
            (Status::Completed, vec![CallStatus::Succeeded], 1),
            "{job:?}: {outcome:?}"
        );
        assert_eq!(outcome.text.replace("Paying.\n\n", ""), "Paid.", "{job:?}: {outcome:?}");
    }

    /// Stops the host cleanly, and checks that nothing is left running.
    pub async fn finish(self) {
        self.host.order::<()>(Order::ShutDown).await.unwrap();
        self.launches.assert_all_end().await;
    }
}

/// No request has a user's message twice, and no message began two turns.
#[derive(Default)]
pub struct Heard(HashSet<String>);

impl Heard {
    pub fn assert_nothing_twice(&mut self, model: &ScriptedModel) {
        for request in model.take_requests() {
            let texts = request.user_texts();
            let said: Vec<_> = texts.iter().flat_map(|text| text.lines()).collect();
            assert_eq!(said.iter().collect::<HashSet<_>>().len(), said.len(), "twice: {said:?}");
            if let Some(last) = said
                .last()
                .filter(|_| request.tool_results().is_empty() && !request.user_text().is_empty())
            {
                assert!(self.0.insert(last.to_string()), "{last:?} began two turns");
            }
        }
    }
}
