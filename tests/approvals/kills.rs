//! Kills a real host before and after each write of a turn that parks a call, and of its follow-up.

use std::{
    env, fs,
    io::Write,
    os::unix::process::ExitStatusExt,
    path::{Path, PathBuf},
    sync::atomic::{AtomicI64, Ordering},
};

use letta_agent::{
    Agent, AgentDefinition, CallStatus, Decision, Input, Permission, Result, Runtime,
    RuntimeBuilder, Server, Status, Tool,
    testing::{ModelRequest, Reply, ScriptedModel, TestServer},
};
use tempfile::TempDir;

use crate::common::{
    store::{self, Hook, Hooked},
    *,
};

const ORDERS: &str = "LETTA_AGENT_TEST_ORDERS";

#[derive(serde::Serialize, serde::Deserialize)]
struct Orders {
    dir: PathBuf,
    url: String,
    token: String,
    work: Work,
    kill_at: i64,
}

#[derive(serde::Serialize, serde::Deserialize)]
enum Work {
    /// In the conversation with this key, which is also the turn's text and key.
    Park(String),
    Approve(String),
}

/// Steps until this process kills itself. It never gets to zero in the parent.
static FUSE: AtomicI64 = AtomicI64::new(-1);

fn step() {
    if FUSE.fetch_sub(1, Ordering::SeqCst) == 0 {
        let _ = std::process::Command::new("/bin/sh").args(["-c", "kill -s KILL $PPID"]).status();
    }
}

#[derive(Debug)]
struct Doom;

impl Hook for Doom {
    async fn around(&self, _: store::Write, make: impl Future<Output = Result<()>>) -> Result<()> {
        step();
        let result = make.await;
        step();
        result
    }
}

fn desk(dir: &Path) -> AgentDefinition {
    let pay = Tool::with_state(
        "pay",
        "Pay",
        dir.join("ledger"),
        |ledger, payment: Payment, _| async move {
            writeln!(
                fs::File::options().create(true).append(true).open(ledger)?,
                "{}",
                payment.cents
            )?;
            Ok(format!("paid {}", payment.cents))
        },
    );
    define("desk").tool(pay, Permission::Defer).build().unwrap()
}

fn builder(dir: &Path, server: Server) -> RuntimeBuilder {
    Runtime::builder("test").state_dir(dir).server(server)
}

#[tokio::test]
#[ignore = "not a test: the others run it as their host process"]
async fn host() {
    let Ok(orders) = env::var(ORDERS) else { return };
    let orders: Orders = serde_json::from_str(&orders).unwrap();
    let store = Hooked::open(&orders.dir, Doom).await.unwrap();
    let server = Server::remote(orders.url).without_gateway().token(orders.token);
    let runtime = builder(&orders.dir, server).state_store(store).start().await.unwrap();
    let agent = runtime.open(desk(&orders.dir)).await.unwrap();
    let light_fuse = || FUSE.store(orders.kill_at, Ordering::SeqCst);
    let turn = match orders.work {
        Work::Park(key) => {
            let chat = agent.conversation(&key).await.unwrap();
            light_fuse();
            chat.send(Input::text(&key).key(&key)).await
        }
        Work::Approve(id) => {
            light_fuse();
            agent.resolve(&id, Decision::approved_by("the manager")).await
        }
    };
    turn.unwrap().text().await.unwrap();
}

struct Bank {
    model: ScriptedModel,
    server: TestServer,
    dir: TempDir,
}

impl Bank {
    /// Its model pays any number that it is told.
    async fn open() -> Self {
        let script = |request: &ModelRequest| match request.user_text().parse() {
            Ok(cents) if request.tool_results().is_empty() => pay(cents),
            _ => Reply::text("ok"),
        };
        let model = ScriptedModel::start(script).await.unwrap();
        Self { model, server: TestServer::start().await.unwrap(), dir: TempDir::new().unwrap() }
    }

    async fn start(&self) -> (Runtime, Agent) {
        let builder = builder(self.dir.path(), self.server.remote().without_gateway());
        let runtime = builder.provider(self.model.provider()).start().await.unwrap();
        let agent = runtime.open(desk(self.dir.path())).await.unwrap();
        (runtime, agent)
    }

    /// Has another process do the work, and says whether it lived to its end.
    async fn survives(&self, work: Work, kill_at: i64) -> bool {
        let (url, token) = (self.server.url().to_owned(), self.server.token().to_owned());
        let orders = Orders { dir: self.dir.path().to_owned(), url, token, work, kill_at };
        let mut host = tokio::process::Command::new(env::current_exe().unwrap());
        host.args(["--exact", "--ignored", "kills::host"]);
        host.env(ORDERS, serde_json::to_string(&orders).unwrap());
        let exit = within(host.output()).await.unwrap();
        assert!(exit.status.success() || exit.status.signal() == Some(9), "{exit:?}");
        exit.status.success()
    }

    fn payments(&self, cents: &str) -> usize {
        let ledger = fs::read_to_string(self.dir.path().join("ledger")).unwrap_or_default();
        ledger.lines().filter(|line| *line == cents).count()
    }
}

#[tokio::test]
#[ignore = "slow"]
async fn a_kill_at_any_step_of_parking_runs_nothing_and_leaves_one_approval_at_most() {
    let (bank, mut seen) = (Bank::open().await, Vec::new());
    // This connects the model.
    bank.start().await.0.shutdown().await.unwrap();
    for kill_at in 0.. {
        let key = kill_at.to_string();
        let survived = bank.survives(Work::Park(key.clone()), kill_at).await;

        let (runtime, agent) = bank.start().await;
        let chat = agent.conversation(&key).await.unwrap();
        let outcome = run(&chat, Input::text(&key).key(&key)).await;
        let parked = agent.pending_approvals().await.unwrap();
        let mut promised = outcome.tool_calls.iter().filter_map(|call| call.approval_id.as_ref());
        assert!(promised.all(|id| parked[0].id == *id), "step {key}: {outcome:?}");
        seen.push((outcome.status, parked.len()));

        // Asked for again, the call joins the approval if there is one.
        let id = run(&chat, &key).await.tool_calls[0].approval_id.clone().unwrap();
        let pending = agent.pending_approvals().await.unwrap();
        assert!(pending.len() == 1 && (parked.is_empty() || parked == pending), "step {key}");
        assert_eq!(bank.payments(&key), 0, "step {key}");
        let follow_up = agent.resolve(&id, Decision::approved_by("the manager")).await.unwrap();
        within(follow_up.text()).await.unwrap();
        assert_eq!(bank.payments(&key), 1, "step {key}");
        runtime.shutdown().await.unwrap();
        if survived {
            break;
        }
    }
    for expected in [(Status::Interrupted, 0), (Status::Interrupted, 1), (Status::Completed, 1)] {
        assert!(seen.contains(&expected), "no kill gave {expected:?}: {seen:?}");
    }
}

#[tokio::test]
#[ignore = "slow"]
async fn a_kill_at_any_step_after_a_decision_runs_the_call_at_most_once_and_tells_the_model() {
    let bank = Bank::open().await;
    let (mut runtime, mut agent) = bank.start().await;
    let mut seen = Vec::new();

    for kill_at in 0.. {
        let key = kill_at.to_string();
        let chat = agent.conversation(&key).await.unwrap();
        let approval = run(&chat, &key).await.tool_calls[0].approval_id.clone().unwrap();
        runtime.shutdown().await.unwrap();
        let survived = bank.survives(Work::Approve(approval.clone()), kill_at).await;

        (runtime, agent) = bank.start().await;
        let chat = agent.conversation(&key).await.unwrap();
        let outcome = if agent.pending_approvals().await.unwrap().is_empty() {
            // The decision stands, and its follow-up needs nobody to repeat it.
            let turn =
                eventually(async || chat.turn(&format!("approval:{approval}")).await.unwrap())
                    .await;
            within(turn.outcome()).await
        } else {
            within(
                agent
                    .resolve(&approval, Decision::approved_by("the manager"))
                    .await
                    .unwrap()
                    .outcome(),
            )
            .await
        };
        let repeat = agent.resolve(&approval, Decision::denied_by("someone else")).await.unwrap();
        assert_eq!(within(repeat.outcome()).await, outcome);

        assert_eq!(run(&chat, "next").await.text, "ok");
        let (runs, request) = (bank.payments(&key), last_request(&bank.model));
        match statuses(&outcome)[..] {
            [CallStatus::Succeeded] => {
                assert!(runs == 1 && request.mentions(&format!("paid {key}")), "step {key}")
            }
            [CallStatus::Unknown] => {
                assert!(runs <= 1 && request.mentions("effect is unknown"), "step {key}")
            }
            _ => panic!("step {key}: {outcome:?}"),
        }
        assert!(
            request.json().to_string().matches("approved by the manager").count() <= 1,
            "step {key}"
        );
        assert_eq!(outcome.status, Status::Completed, "step {key}");
        seen.push((outcome.tool_calls[0].status, runs));
        if survived {
            break;
        }
    }
    for expected in [(CallStatus::Succeeded, 1), (CallStatus::Unknown, 0), (CallStatus::Unknown, 1)]
    {
        assert!(seen.contains(&expected), "no kill gave {expected:?}: {seen:?}");
    }
    runtime.shutdown().await.unwrap();
}
