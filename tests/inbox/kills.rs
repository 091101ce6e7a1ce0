//! Hosts that die at each write from a message's acceptance to its acknowledgement.
//!
//! Each host takes two messages for a conversation of its own, and also finds what the hosts before
//! it left. On a database, a second replica is at work all the while.

use std::{
    fs::{self, File},
    io::Write as _,
    path::{Path, PathBuf},
    process::Stdio,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use letta_agent::{
    Audit, Delivery, FileStateStore, Input, Limits, Provider, Result, Runtime, Server, StateStore,
    testing::TestServer,
};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::common::{
    define, eventually, matrix, model,
    store::{Hook, Hooked, Write},
};

const CONFIG_VARIABLE: &str = "LETTA_AGENT_TEST_INBOX_HOST";
const KEYS: [&str; 2] = ["first", "second"];
/// There is a step before and after each write. The last is past the end, to show that.
const STEPS: usize = 96;

/// A database's URL and schema.
pub type Database = Option<(String, String)>;

#[derive(Clone, Serialize, Deserialize)]
struct Config {
    letta: (String, String),
    model_url: String,
    dir: PathBuf,
    database: Database,
    /// The step to die at, which also names the conversation.
    step: Option<usize>,
}

#[derive(Debug)]
struct Fuse {
    /// As it appears in the keys of the conversation's records.
    conversation: String,
    steps_left: AtomicUsize,
}

impl Hook for Fuse {
    async fn around(&self, write: Write, make: impl Future<Output = Result<()>>) -> Result<()> {
        let step = || {
            if write.key.contains(&self.conversation)
                && self.steps_left.fetch_sub(1, Ordering::SeqCst) == 0
            {
                // No destructor runs, and no other thread gets any further.
                std::process::exit(9);
            }
        };
        step();
        make.await.inspect(|()| step())
    }
}

pub fn note(file: &Path, line: &str) {
    let mut file = File::options().create(true).append(true).open(file).unwrap();
    file.write_all(format!("{line}\n").as_bytes()).unwrap();
}

/// The keys that a file has for a step's conversation.
fn noted(file: &Path, step: usize) -> Vec<String> {
    let (text, start) = (fs::read_to_string(file).unwrap_or_default(), format!("{step} "));
    text.lines().filter_map(|line| line.strip_prefix(&start)).map(str::to_owned).collect()
}

async fn start(config: &Config) -> Runtime {
    let builder = Runtime::builder("host").audit(Audit::off()).lease_ttl(Duration::from_secs(4));
    let builder =
        builder.server(Server::remote(&config.letta.0).without_gateway().token(&config.letta.1));
    let builder = builder.provider(Provider::openai_compatible(&config.model_url));
    let state = config.dir.join("state");
    let (store, builder): (Arc<dyn StateStore>, _) = match &config.database {
        #[cfg(feature = "postgres")]
        Some((url, schema)) => {
            let store = letta_agent::postgres::PostgresStore::builder(url).schema(schema);
            let store = store.connect().await.unwrap();
            (Arc::new(store.clone()), builder.transcript_store(store))
        }
        _ => (Arc::new(FileStateStore::open(&state).await.unwrap()), builder),
    };
    let name = config.step.map_or("none".to_owned(), |step| step.to_string());
    let conversation =
        Sha256::digest(name)[..16].iter().map(|byte| format!("{byte:02x}")).collect();
    let hook = Fuse { conversation, steps_left: config.step.unwrap_or_default().into() };
    let store = Hooked { leases_expire: store.leases_expire(), files: store, hook };
    let runtime = builder.state_dir(state).state_store(store).start().await.unwrap();

    let delivered = config.dir.join("delivered");
    let consume = move |Delivery { origin, outcome, .. }| {
        note(&delivered, &format!("{} {} {:?}", origin.conversation, origin.turn, outcome.status));
        async { Ok(()) }
    };
    runtime.outbox("replies").unwrap().consume(consume).await.unwrap();
    // A turn may be cut off again by each of the hosts after its own.
    let desk = define("desk").limits(Limits::default().max_resumes(100));
    runtime.serve(desk.build().unwrap()).await.unwrap();
    runtime
}

async fn send(runtime: &Runtime, dir: &Path, step: usize) {
    let inbox = runtime.inbox("desk", None, &step.to_string()).unwrap();
    for key in KEYS {
        inbox.send(Input::text(format!("{step} {key}")).key(key)).await.unwrap();
        note(&dir.join("accepted"), &format!("{step} {key}"));
    }
}

async fn until_idle(runtime: &Runtime, is_wanted: impl Fn(&str) -> bool) {
    eventually(async || {
        let open = runtime.open_work(None, 1_000).await.unwrap().items;
        (!open.iter().any(|work| is_wanted(&work.origin.conversation))).then_some(())
    })
    .await;
}

/// `test` is the caller's name, by which a host runs it again. `database` also gives its guard.
pub async fn at_each_step<T>(test: &str, database: impl AsyncFnOnce() -> (T, Database)) {
    if let Ok(config) = std::env::var(CONFIG_VARIABLE) {
        let config: Config = serde_json::from_str(&config).unwrap();
        let (runtime, step) = (start(&config).await, config.step.unwrap());
        send(&runtime, &config.dir, step).await;
        until_idle(&runtime, |conversation| conversation == step.to_string()).await;
        return runtime.shutdown().await.unwrap();
    }
    let (model, letta, dir) =
        (model().await, TestServer::start().await.unwrap(), tempfile::tempdir().unwrap());
    let ((_guard, database), dir) = (database().await, dir.path());
    let letta_access = (letta.url().to_owned(), letta.token().to_owned());
    let config = Config {
        letta: letta_access,
        model_url: model.base_url(),
        dir: dir.into(),
        database,
        step: None,
    };
    let mut survivor = None;
    if config.database.is_some() {
        survivor = Some(start(&config).await);
    }
    let (steps, mut deaths): (Vec<_>, _) =
        (matrix::sample(0..STEPS, 6).chain([STEPS]).collect(), 0);
    for &step in &steps {
        let config = serde_json::to_string(&Config { step: Some(step), ..config.clone() }).unwrap();
        let mut host = tokio::process::Command::new(std::env::current_exe().unwrap());
        host.args([test, "--exact", "--include-ignored", "--nocapture"])
            .env(CONFIG_VARIABLE, config)
            .stdout(Stdio::null());
        let code = host.kill_on_drop(true).status().await.unwrap().code();
        assert!(code == Some(0) || code == Some(9) && step < STEPS, "step {step}: {code:?}");
        deaths += usize::from(code == Some(9));
    }
    println!("{deaths} of {} hosts died", steps.len());
    assert!(deaths > 0);

    let runtime = match survivor {
        Some(runtime) => runtime,
        None => start(&config).await,
    };
    let delivered = |step| {
        let mut lines = noted(&dir.join("delivered"), step);
        lines.dedup();
        lines
    };
    for &step in &steps {
        let accepted = noted(&dir.join("accepted"), step).len();
        eventually(async || (delivered(step).len() >= accepted).then_some(())).await;
        // A sender that got no answer tries again, and one that got one may too.
        send(&runtime, dir, step).await;
    }
    for &step in &steps {
        eventually(async || (delivered(step).len() >= KEYS.len()).then_some(())).await;
    }
    until_idle(&runtime, |_| true).await;

    let agent = runtime.open(define("desk").build().unwrap()).await.unwrap();
    for &step in &steps {
        assert_eq!(delivered(step), ["first Completed", "second Completed"], "step {step}");
        let transcript = agent.conversation(step.to_string()).await.unwrap().transcript().await;
        let turns = transcript.unwrap().unwrap().turns;
        assert!(turns.iter().map(|turn| turn.key.as_deref().unwrap()).eq(KEYS), "step {step}");
    }
    for asked in model.requests() {
        let mut said = asked.user_texts();
        said.retain(|text| !text.is_empty());
        assert!(said.is_sorted_by(|earlier, later| earlier < later), "{said:?}");
    }
    runtime.shutdown().await.unwrap();
}
