//! The model and the database, in a process of their own, and the replicas that use them.

use std::{env, process::Stdio, time::Duration};

use anyhow::{Context, Result, ensure};
use letta_agent::{
    AgentDefinition, Conversation, Input, Provider, Runtime,
    postgres::PostgresStore,
    testing::{ModelRequest, Reply, ScriptedModel, local_server},
};
use serde_json::json;
use tempfile::TempDir;
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, BufReader},
    process::{Child, Command},
};

use crate::{cluster::Cluster, support};

const SERVICES_VARIABLE: &str = "LETTA_BENCH_SERVICES";
pub const ID: &str = "assistant";
/// The model saves a message that begins with this as a new note.
pub const NOTE: &str = "Note ";

fn script(request: &ModelRequest) -> Reply {
    match request.user_text().strip_prefix(NOTE).filter(|_| request.tool_results().is_empty()) {
        Some(name) => Reply::call(
            "memory_write",
            json!({"path": format!("{name}.md"), "content": "Likes oolong tea."}),
        ),
        None if request.tool_results().iter().all(|result| !result.starts_with('[')) => {
            Reply::text("Noted.")
        }
        None => Reply::error(400, "the note was refused"),
    }
}

/// Says whether this process was started to be the services, which it is until its input ends.
pub async fn serve_if_asked() -> Result<bool> {
    if env::var_os(SERVICES_VARIABLE).is_none() {
        return Ok(false);
    }
    let model = ScriptedModel::start(script).await?;
    let cluster = match env::var("DATABASE_URL") {
        Ok(url) => Err(url),
        Err(_) => Ok(Cluster::start().await),
    };
    let database = cluster.as_ref().map_or_else(String::clone, Cluster::url);
    println!("{}", json!([model.base_url(), database]));
    let mut input = tokio::io::stdin();
    // The model keeps each request until it is taken.
    while tokio::time::timeout(Duration::from_secs(1), input.read(&mut [0])).await.is_err() {
        model.take_requests();
    }
    Ok(true)
}

pub struct Stage {
    services: Child,
    model_url: String,
    database_url: String,
}

/// A host with a private Letta and its gateway.
pub struct Replica {
    pub runtime: Runtime,
    pub definition: AgentDefinition,
    _dir: TempDir,
}

impl Stage {
    pub async fn start() -> Result<Self> {
        let mut command = Command::new(env::current_exe()?);
        let mut services = command
            .env(SERVICES_VARIABLE, "")
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()?;
        let output = services.stdout.take().context("no output")?;
        let line = BufReader::new(output)
            .lines()
            .next_line()
            .await?
            .context("the services didn't start")?;
        let (model_url, database_url) = serde_json::from_str(&line)?;
        Ok(Self { services, model_url, database_url })
    }

    /// Replicas of one `store` share a schema. Each is warmed up with a tenant of its own.
    pub async fn replica(&self, store: &str) -> Result<Replica> {
        let schema = format!("bench_{}_{store}", std::process::id());
        let store = PostgresStore::builder(&self.database_url).schema(schema).connect().await?;
        let (dir, provider) =
            (support::dir_on_disk()?, Provider::openai_compatible(&self.model_url));
        let builder = Runtime::builder("bench").state_dir(dir.path()).server(local_server().await?);
        let runtime = builder
            .provider(provider)
            .state_store(store.clone())
            .transcript_store(store)
            .start()
            .await?;
        let definition = AgentDefinition::builder(ID)
            .model(ScriptedModel::MODEL)
            .instructions("Help.")
            .build()?;
        let replica = Replica { runtime, definition, _dir: dir };
        let chat = replica.chat(&new_key(), "main").await?;
        for _ in 0..30 {
            turn(&chat, "Hello").await?;
        }
        Ok(replica)
    }

    /// The milliseconds of CPU that the work takes in this process, its Lettas and all their children.
    pub async fn cpu_of(&self, work: impl Future<Output = Result<()>>) -> Result<f64> {
        let before = self.settled_cpu().await?;
        work.await?;
        Ok(self.settled_cpu().await? - before)
    }

    /// Letta goes on for a moment after a turn has ended.
    async fn settled_cpu(&self) -> Result<f64> {
        tokio::time::sleep(Duration::from_millis(400)).await;
        let services = self.services.id().context("the services have ended")?;
        Ok(support::cpu::of_families(&[std::process::id()])?
            - support::cpu::of_families(&[services])?)
    }
}

impl Replica {
    pub async fn chat(&self, tenant: &str, key: &str) -> Result<Conversation> {
        Ok(self.runtime.open_for(self.definition.clone(), tenant).await?.conversation(key).await?)
    }
}

pub fn new_key() -> String {
    uuid::Uuid::new_v4().simple().to_string()
}

pub async fn turn(chat: &Conversation, text: &str) -> Result<()> {
    let reply = chat.send(Input::text(text).key(new_key())).await?.text().await?;
    ensure!(reply == "Noted.", "the reply is {reply:?}");
    Ok(())
}
