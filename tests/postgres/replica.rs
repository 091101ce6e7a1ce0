//! A replica: this test binary run again, as a host that takes orders on its input.

use std::{
    fs::File,
    io::Write,
    path::{Path, PathBuf},
    time::Duration,
};

use futures::{StreamExt, future::try_join_all};
use letta_agent::{
    Agent, Audit, Decision, IdentityLease, Input, InteractionResponse, Permission, Provider,
    Result, Runtime, Server, Tool, ToolContext, postgres::PostgresStore,
};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, BufReader};

use crate::common::{Payment, define};

pub const CONFIG_VARIABLE: &str = "LETTA_AGENT_TEST_REPLICA";
/// Sets the replica's answers apart from the test harness's output.
pub const MARK: &str = "answer: ";

#[derive(Clone, Serialize, Deserialize)]
pub struct Config {
    pub name: String,
    pub database_url: String,
    pub schema: String,
    pub letta_url: String,
    pub letta_token: String,
    pub model_url: String,
    /// Holds the ledger that all replicas' tools write to.
    pub dir: PathBuf,
    pub lease_ttl: Duration,
    pub registration_ttl: Duration,
    pub revision: u64,
    /// Makes turns resume, and each amount be paid once.
    pub resumes: bool,
}

#[derive(Serialize, Deserialize)]
pub enum Order {
    /// Opens the agent again, and gives its Letta id.
    OpenAgent,
    Open(String),
    Send {
        chat: String,
        key: String,
    },
    /// Joins a turn, and gives its outcome if there is such a turn.
    Join {
        chat: String,
        key: String,
    },
    Cancel(String),
    Prompts,
    Approve {
        chat: String,
        id: String,
    },
    Parked,
    Resolve {
        id: String,
        approve: bool,
    },
    /// Replaces each of these words in `notes.md` by its upper case, all at once.
    Shout(Vec<String>),
    WriteNotes(String),
    ReadNotes,
    HoldIdentity,
    Transcript(String),
    Unfinished,
}

pub fn say(answer: &impl Serialize) {
    println!("\n{MARK}{}", json!(answer));
}

/// Becomes a replica if the parent test asks for one, and returns whether it did.
pub async fn serve_if_asked() -> bool {
    let Ok(config) = std::env::var(CONFIG_VARIABLE) else { return false };
    let config: Config = serde_json::from_str(&config).unwrap();
    let mut url = reqwest::Url::parse(&config.database_url).unwrap();
    url.query_pairs_mut().append_pair("application_name", &config.name);
    let store = PostgresStore::builder(url).schema(&config.schema).connect().await.unwrap();
    let runtime = Runtime::builder("replica")
        .state_dir(config.dir.join(&config.name))
        .server(Server::remote(&config.letta_url).without_gateway().token(&config.letta_token))
        .provider(Provider::openai_compatible(&config.model_url))
        .state_store(store.clone())
        .transcript_store(store)
        .audit(Audit::off())
        .replica_name(&config.name)
        .lease_ttl(config.lease_ttl)
        .registration_ttl(config.registration_ttl);
    let runtime = runtime.start().await.unwrap();
    let mut prompts = runtime.interactions().connect().unwrap();
    tokio::spawn(async move {
        let mut open = Vec::new();
        while let Some(prompt) = prompts.next().await {
            open.push(prompt);
        }
    });
    let agent = open_agent(&runtime, &config).await.unwrap();
    say(&agent.letta_id());
    let mut host = Host { config, runtime, agent, identity: None };
    let mut orders = BufReader::new(tokio::io::stdin()).lines();
    while let Some(order) = orders.next_line().await.unwrap() {
        say(&host.obey(serde_json::from_str(&order).unwrap()).await);
    }
    host.runtime.shutdown().await.unwrap();
    true
}

async fn open_agent(runtime: &Runtime, config: &Config) -> Result<Agent> {
    let tool = |name: &'static str| {
        let run = move |config: Config, payment: Payment, _: ToolContext| async move {
            let mut ledger = File::options().create(true).append(true).open(ledger(&config.dir))?;
            ledger.write_all(format!("{} {}\n", config.name, payment.cents).as_bytes())?;
            while name == "pay_slowly" && !go_ahead(&config.dir).exists() {
                tokio::time::sleep(Duration::from_millis(10)).await;
            }
            Ok(format!("paid {}", payment.cents))
        };
        let tool =
            Tool::with_state(name, "Pay", config.clone(), run).timeout(Duration::from_secs(200));
        if !config.resumes {
            return tool;
        }
        let ledger = ledger(&config.dir);
        tool.once_per(|payment: Payment| payment.cents.to_string()).reconcile(
            move |Payment { cents }, _| {
                let is_paid =
                    std::fs::read_to_string(&ledger).unwrap().contains(&format!(" {cents}\n"));
                async move { Ok(is_paid.then(|| format!("paid {cents}"))) }
            },
        )
    };
    let definition = define("support")
        .instructions(format!("You follow the rules of release {}.", config.revision))
        .revision(config.revision)
        .tool(tool("pay"), Permission::Allow)
        .tool(tool("pay_slowly"), Permission::Allow)
        .tool(tool("pay_if_approved"), Permission::Ask)
        .tool(tool("pay_later"), Permission::Defer);
    let definition = if config.resumes { definition.resume_after_crash() } else { definition };
    runtime.open(definition.build()?).await
}

/// One line for each tool call that began: the replica's name and the amount.
pub fn ledger(dir: &Path) -> PathBuf {
    dir.join("ledger")
}

/// `pay_slowly` returns once this file exists.
pub fn go_ahead(dir: &Path) -> PathBuf {
    dir.join("go-ahead")
}

struct Host {
    config: Config,
    runtime: Runtime,
    agent: Agent,
    identity: Option<IdentityLease>,
}

impl Host {
    async fn obey(&mut self, order: Order) -> Result<Value> {
        let Self { config, runtime, agent, identity } = self;
        Ok(match order {
            Order::OpenAgent => json!(open_agent(runtime, config).await?.letta_id()),
            Order::Open(chat) => json!(agent.conversation(chat).await?.key()),
            Order::Send { chat, key } => {
                let input = Input::text(&key).key(key);
                json!(agent.conversation(chat).await?.send(input).await?.key())
            }
            Order::Join { chat, key } => match agent.conversation(chat).await?.turn(&key).await? {
                Some(turn) => json!(turn.outcome().await),
                None => Value::Null,
            },
            Order::Cancel(chat) => {
                let turns = agent.conversation(chat).await?.active_turns().await?;
                json!(turns[0].cancel().await)
            }
            Order::Prompts => json!(runtime.interactions().open_requests()),
            Order::Approve { chat, id } => {
                let chat = agent.conversation(chat).await?;
                json!(chat.respond(InteractionResponse::approve(id)).await?)
            }
            Order::Parked => json!(runtime.pending_approvals().await?),
            Order::Resolve { id, approve } => {
                let decision = if approve {
                    Decision::approved_by("manager")
                } else {
                    Decision::denied_by("manager")
                };
                json!(agent.resolve(&id, decision).await?.outcome().await)
            }
            Order::Shout(words) => {
                let shout = async |word: &String| {
                    agent.memory().edit("notes.md", word, &word.to_uppercase()).await
                };
                json!(try_join_all(words.iter().map(shout)).await?.len())
            }
            Order::WriteNotes(text) => json!(agent.memory().write("notes.md", &text).await?),
            Order::ReadNotes => json!(agent.memory().read("notes.md").await?),
            Order::HoldIdentity => json!(identity.insert(agent.identity_lease().await?).fence()),
            Order::Transcript(chat) => json!(agent.conversation(chat).await?.transcript().await?),
            Order::Unfinished => json!(runtime.unfinished_turns().await?),
        })
    }
}
