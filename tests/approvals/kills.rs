//! Kills a real host before and after each write between a decision and the end of its follow-up.

use std::{
    env, fs,
    io::Write,
    os::unix::process::ExitStatusExt,
    path::{Path, PathBuf},
    sync::atomic::{AtomicI64, Ordering},
    time::Duration,
};

use letta_agent::{
    Acquired, AgentDefinition, CallStatus, Decision, FileStateStore, Lease, Permission, Result,
    Runtime, RuntimeBuilder, Server, StateStore, Status, Tool, async_trait,
    testing::{Reply, ScriptedModel, TestServer},
};

use crate::common::*;

const ORDERS: &str = "LETTA_AGENT_TEST_ORDERS";

#[derive(serde::Serialize, serde::Deserialize)]
struct Orders {
    dir: PathBuf,
    url: String,
    token: String,
    approval: String,
    kill_at: i64,
}

/// Steps until this process kills itself. It never gets to zero in the parent.
static FUSE: AtomicI64 = AtomicI64::new(-1);

fn step() {
    if FUSE.fetch_sub(1, Ordering::SeqCst) == 0 {
        let _ = std::process::Command::new("/bin/sh").args(["-c", "kill -s KILL $PPID"]).status();
    }
}

async fn between_steps<T>(write: impl Future<Output = T>) -> T {
    step();
    let result = write.await;
    step();
    result
}

#[derive(Debug)]
struct Doomed(FileStateStore);

#[async_trait]
impl StateStore for Doomed {
    async fn acquire(&self, name: &str, holder: &str, ttl: Duration) -> Result<Acquired> {
        self.0.acquire(name, holder, ttl).await
    }
    async fn renew(&self, lease: &Lease, ttl: Duration) -> Result<()> {
        self.0.renew(lease, ttl).await
    }
    async fn release(&self, lease: &Lease) -> Result<()> {
        self.0.release(lease).await
    }
    async fn get(&self, key: &str) -> Result<Option<Vec<String>>> {
        self.0.get(key).await
    }
    async fn list(&self, prefix: &str) -> Result<Vec<String>> {
        self.0.list(prefix).await
    }
    async fn put(&self, lease: &Lease, key: &str, entry: &str) -> Result<()> {
        between_steps(self.0.put(lease, key, entry)).await
    }
    async fn append(&self, lease: &Lease, key: &str, entry: &str) -> Result<()> {
        between_steps(self.0.append(lease, key, entry)).await
    }
    async fn delete(&self, lease: &Lease, key: &str) -> Result<()> {
        between_steps(self.0.delete(lease, key)).await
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

async fn approve_until_killed(orders: Orders) {
    let store = Doomed(FileStateStore::open(&orders.dir).await.unwrap());
    let server = Server::remote(orders.url).token(orders.token);
    let runtime = builder(&orders.dir, server).state_store(store).start().await.unwrap();
    let agent = runtime.open(desk(&orders.dir)).await.unwrap();
    FUSE.store(orders.kill_at, Ordering::SeqCst);
    agent
        .resolve(&orders.approval, Decision::approved_by("the manager"))
        .await
        .unwrap()
        .text()
        .await
        .unwrap();
}

#[tokio::test]
async fn a_kill_at_any_step_after_a_decision_runs_the_call_at_most_once_and_tells_the_model() {
    if let Ok(orders) = env::var(ORDERS) {
        return approve_until_killed(serde_json::from_str(&orders).unwrap()).await;
    }
    let script = |request: &letta_agent::testing::ModelRequest| match request.user_text().parse() {
        Ok(cents) if request.tool_results().is_empty() => pay(cents),
        _ => Reply::text("ok"),
    };
    let (model, server) =
        (ScriptedModel::start(script).await.unwrap(), TestServer::start().await.unwrap());
    let dir = tempfile::tempdir().unwrap();
    let builder = builder(dir.path(), server.remote());
    let mut runtime = builder.clone().provider(model.provider()).start().await.unwrap();
    let mut seen = Vec::new();

    for kill_at in 0.. {
        let key = kill_at.to_string();
        let chat = runtime.open(desk(dir.path())).await.unwrap().conversation(&key).await.unwrap();
        let approval = run(&chat, &key).await.tool_calls[0].approval_id.clone().unwrap();
        runtime.shutdown().await.unwrap();
        let (url, token) = (server.url().to_owned(), server.token().to_owned());
        let orders =
            Orders { dir: dir.path().to_owned(), url, token, approval: approval.clone(), kill_at };
        let mut host = tokio::process::Command::new(env::current_exe().unwrap());
        host.arg("kills::").env(ORDERS, serde_json::to_string(&orders).unwrap());
        let exit = within(host.output()).await.unwrap();
        assert!(exit.status.success() || exit.status.signal() == Some(9), "{exit:?}");

        runtime = builder.clone().start().await.unwrap();
        let agent = runtime.open(desk(dir.path())).await.unwrap();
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
        let ledger = fs::read_to_string(dir.path().join("ledger")).unwrap_or_default();
        let (runs, request) =
            (ledger.lines().filter(|line| *line == key).count(), last_request(&model));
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
        seen.push((outcome.status, outcome.tool_calls[0].status, runs));
        if exit.status.success() {
            break;
        }
    }
    for expected in [
        (Status::Completed, CallStatus::Succeeded, 1),
        (Status::Interrupted, CallStatus::Unknown, 0),
        (Status::Interrupted, CallStatus::Unknown, 1),
        (Status::Interrupted, CallStatus::Succeeded, 1),
    ] {
        assert!(seen.contains(&expected), "no kill gave {expected:?}: {seen:?}");
    }
    runtime.shutdown().await.unwrap();
}
