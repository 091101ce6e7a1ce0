//! One database, one Letta server and one model, and the replicas that share them.

use std::{fs, process::Stdio, time::Duration};

use letta_agent::{
    Error, ErrorKind, InteractionRequest, Outcome, Result, Status, Transcript,
    testing::{Reply, ScriptedModel, TestServer},
};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines},
    process::{Child, ChildStdout, Command},
};

use crate::{
    common::{eventually, model, within},
    database::Database,
    replica::{self, CONFIG_VARIABLE, Config, MARK, Order},
};

pub struct Fleet {
    pub model: ScriptedModel,
    pub letta: TestServer,
    pub database: Database,
    dir: TempDir,
}

/// This test binary, running one test with one more variable.
pub struct Process {
    child: Child,
    output: Lines<BufReader<ChildStdout>>,
}

pub fn call(tool: &str, cents: u32) -> Reply {
    Reply::call(tool, json!({"cents": cents}))
}

pub fn assert_owned_by(owner: &str, refused: Result<Value>) {
    let error = refused.unwrap_err();
    assert_eq!((error.kind(), error.owner()), (ErrorKind::Busy, Some(owner)), "{error}");
}

impl Fleet {
    pub async fn start() -> Self {
        let (letta, database) = tokio::join!(TestServer::start(), Database::start());
        Self { model: model().await, letta: letta.unwrap(), database, dir: TempDir::new().unwrap() }
    }

    pub fn config(&self, name: &str) -> Config {
        Config {
            name: name.to_owned(),
            database_url: self.database.url.clone(),
            schema: self.database.schema.clone(),
            letta_url: self.letta.url().to_owned(),
            letta_token: self.letta.token().to_owned(),
            model_url: self.model.base_url(),
            dir: self.dir.path().to_owned(),
            lease_ttl: Duration::from_secs(60),
            registration_ttl: Duration::from_secs(60),
            revision: 1,
            resumes: false,
        }
    }

    /// For a replica whose leases the test will wait out. A busy machine can still renew them.
    pub fn doomed(&self, name: &str) -> Config {
        Config { lease_ttl: Duration::from_secs(6), ..self.config(name) }
    }

    pub async fn pair_with_first_doomed(&self) -> (Process, Process) {
        tokio::join!(Process::replica(self.doomed("a")), self.replica("b"))
    }

    pub async fn replica(&self, name: &str) -> Process {
        Process::replica(self.config(name)).await
    }

    pub async fn pair(&self) -> (Process, Process) {
        tokio::join!(self.replica("a"), self.replica("b"))
    }

    pub fn ledger(&self) -> Vec<String> {
        let text = fs::read_to_string(replica::ledger(self.dir.path())).unwrap_or_default();
        text.lines().map(str::to_owned).collect()
    }

    pub async fn until_paid(&self, entry: &str) {
        eventually(async || self.ledger().iter().any(|paid| paid == entry).then_some(())).await;
    }

    pub fn finish_slow_payments(&self) {
        fs::write(replica::go_ahead(self.dir.path()), "").unwrap();
    }

    /// How many times the model has been asked to begin the turn with this key.
    pub fn beginnings(&self, key: &str) -> usize {
        let requests = self.model.requests().into_iter();
        requests.filter(|asked| asked.user_text() == key && asked.tool_results().is_empty()).count()
    }

    /// Letta's id for the conversation, which a fork changes.
    pub async fn letta_id_of(&self, chat: &str) -> String {
        let sql = "SELECT first_line::json #>> '{data,letta_id}' FROM records \
                   WHERE key LIKE 'conversations/%' AND first_line::json #>> '{data,address,key}' = $1";
        self.database.client().await.query_one(sql, &[&chat]).await.unwrap().get(0)
    }
}

impl Process {
    pub fn spawn(test: &str, variable: &str, value: &str) -> Self {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args([test, "--exact", "--nocapture"]).env(variable, value);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).kill_on_drop(true);
        let mut child = command.spawn().unwrap();
        Self { output: BufReader::new(child.stdout.take().unwrap()).lines(), child }
    }

    /// Returns once the replica has opened the agent.
    pub async fn replica(config: Config) -> Self {
        let mut replica = Self::launch(&config);
        replica.hear::<String>().await;
        replica
    }

    /// Its first answer is the agent's Letta id.
    pub fn launch(config: &Config) -> Self {
        Self::spawn(crate::sharing::REPLICA_TEST, CONFIG_VARIABLE, &json!(config).to_string())
    }

    pub async fn hear<T: DeserializeOwned>(&mut self) -> T {
        loop {
            let line = within(self.output.next_line()).await.unwrap().expect("the process ended");
            if let Some(answer) = line.strip_prefix(MARK) {
                return serde_json::from_str(answer).unwrap();
            }
        }
    }

    pub async fn try_to(&mut self, order: Order) -> Result<Value> {
        let line = format!("{}\n", json!(order));
        self.child.stdin.as_mut().unwrap().write_all(line.as_bytes()).await.unwrap();
        self.hear::<Result<Value, Error>>().await
    }

    pub async fn ask<T: DeserializeOwned>(&mut self, order: Order) -> T {
        serde_json::from_value(self.try_to(order).await.unwrap()).unwrap()
    }

    /// Sends a turn whose text is its key.
    pub async fn send(&mut self, chat: &str, key: &str) -> Result<Value> {
        self.try_to(Order::Send { chat: chat.into(), key: key.into() }).await
    }

    pub async fn join(&mut self, chat: &str, key: &str) -> Result<Value> {
        self.try_to(Order::Join { chat: chat.into(), key: key.into() }).await
    }

    /// The turn's outcome, once no other replica has the conversation.
    pub async fn outcome(&mut self, chat: &str, key: &str) -> Outcome {
        let joined = eventually(async || match self.join(chat, key).await {
            Err(error) if error.is_retryable() => None,
            joined => Some(joined.unwrap()),
        });
        serde_json::from_value(joined.await).expect("the turn should be known")
    }

    pub async fn complete(&mut self, chat: &str, key: &str) -> Outcome {
        self.send(chat, key).await.unwrap();
        let outcome = self.outcome(chat, key).await;
        assert_eq!(outcome.status, Status::Completed, "{outcome:?}");
        outcome
    }

    pub async fn prompt(&mut self) -> InteractionRequest {
        eventually(async || self.ask::<Vec<_>>(Order::Prompts).await.pop()).await
    }

    pub async fn statuses(&mut self, chat: &str) -> Vec<Status> {
        let transcript: Transcript = self.ask(Order::Transcript(chat.into())).await;
        transcript.turns.iter().map(|turn| turn.status.unwrap()).collect()
    }

    pub async fn kill(&mut self) {
        self.child.kill().await.unwrap();
    }

    pub async fn signal(&self, name: &str) {
        let kill = format!("kill -s {name} {}", self.child.id().unwrap());
        assert!(Command::new("/bin/sh").args(["-c", &kill]).status().await.unwrap().success());
    }

    /// Closes its input, upon which it shuts down.
    pub async fn retire(mut self) {
        assert!(within(self.child.wait()).await.unwrap().success());
    }
}
