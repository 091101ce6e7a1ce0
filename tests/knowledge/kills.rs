//! Hosts that die at each write of an erasure. The next host has to finish it, unasked once it has begun.

use std::{
    fs,
    path::PathBuf,
    process::Stdio,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use letta_agent::{FileStateStore, Result, Runtime, StateStore, testing::local_server};
use serde::{Deserialize, Serialize};

use crate::{
    common::{
        store::{Hook, Hooked, Write},
        *,
    },
    planting::*,
};

const CONFIG_VARIABLE: &str = "LETTA_AGENT_TEST_ERASING_HOST";

/// Each kind, with more writes than it makes.
const ERASURES: [(Erasure, usize); 3] =
    [(Erasure::Text, 60), (Erasure::Conversation, 60), (Erasure::Agent, 60)];

/// The URL and the schema of a database, and its `pg_dump`.
pub type Database = Option<(String, String, PathBuf)>;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
enum Erasure {
    Text,
    Conversation,
    Agent,
}

/// The host dies after so many of its writes.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
struct Case(Erasure, usize);

#[derive(Serialize, Deserialize)]
struct Config {
    dir: PathBuf,
    database: Database,
    /// That of the host before, and this one's.
    cases: [Option<Case>; 2],
}

#[derive(Debug)]
struct Fuse {
    writes_left: Arc<AtomicUsize>,
    /// It is made by the write after which an erasure no longer needs its caller.
    begun: PathBuf,
}

impl Hook for Fuse {
    async fn around(&self, write: Write, make: impl Future<Output = Result<()>>) -> Result<()> {
        make.await?;

        if write.key.starts_with("erasing/") {
            fs::write(&self.begun, "").unwrap();
        }
        if self.writes_left.fetch_sub(1, SeqCst) == 1 {
            std::process::exit(9);
        }
        Ok(())
    }
}

impl Case {
    fn word(self) -> String {
        format!("Quokka{:?}{}x", self.0, self.1)
    }

    /// Those of the tenant and the conversation, which have the word if they are to go too.
    fn keys(self) -> [String; 2] {
        let (word, other) = (self.word(), format!("{:?} {}", self.0, self.1));
        match self.0 {
            Erasure::Text => [other.clone(), other],
            Erasure::Conversation => [other, word],
            Erasure::Agent => [word.clone(), word],
        }
    }

    async fn erase(self, runtime: &Runtime) -> Result<()> {
        let [tenant, key] = self.keys();
        let agent = runtime.open_for(shop(&Ledger::default()), &tenant).await?;
        match self.0 {
            Erasure::Text => agent.erase(&self.word()).await.map(drop),
            Erasure::Conversation => agent.conversation(key).await?.forget().await,
            Erasure::Agent => runtime.delete_agent("shop", Some(&tenant)).await.map(drop),
        }
    }

    fn traces(self, Config { dir, database, .. }: &Config) -> Vec<String> {
        if let Some((url, schema, pg_dump)) = database {
            let mut dump = std::process::Command::new(pg_dump);
            dump.args([url, "--schema", schema, "--file"]).arg(dir.join("dump.sql"));
            assert!(dump.status().unwrap().success());
        }
        traces(dir, &self.word())
    }
}

async fn be_host(config: Config) {
    let (model, state) = (model().await, config.dir.join("state"));
    let builder = Runtime::builder("host").state_dir(&state).lease_ttl(Duration::from_secs(3));
    let builder = builder.provider(model.vision_provider()).server(local_server().await.unwrap());
    let (files, builder): (Arc<dyn StateStore>, _) = match &config.database {
        #[cfg(feature = "postgres")]
        Some((url, schema, _)) => {
            let store = letta_agent::postgres::PostgresStore::builder(url).schema(schema);
            let store = store.connect().await.unwrap();
            (Arc::new(store.clone()), builder.transcript_store(store))
        }
        _ => (Arc::new(FileStateStore::open(&state).await.unwrap()), builder),
    };
    let (writes_left, begun) = (Arc::new(AtomicUsize::new(usize::MAX)), config.dir.join("begun"));
    let (had_begun, hook) = (begun.exists(), Fuse { writes_left: writes_left.clone(), begun });
    let store = Hooked { leases_expire: files.leases_expire(), files: files.clone(), hook };
    let runtime = builder.state_store(store).start().await.unwrap();

    if let Some(earlier) = config.cases[0] {
        if !had_begun {
            eventually(async || earlier.erase(&runtime).await.ok()).await;
        }
        eventually(async || files.list("erasing/").await.unwrap().is_empty().then_some(())).await;
        assert_eq!(earlier.traces(&config), [""; 0], "after {earlier:?}");
    }
    if let Some(case) = config.cases[1] {
        let [tenant, key] = case.keys();
        let agent = runtime.open_for(shop(&Ledger::default()), tenant).await.unwrap();
        if case.0 != Erasure::Conversation {
            plant_in_memory(&agent, &case.word()).await;
        }
        plant_in_conversation(&runtime, &model, &agent, &key, &case.word()).await;
        let has_store = |name: &String| name == "dump.sql" || name.starts_with("state/records");
        assert!(case.traces(&config).iter().any(has_store));
        let _ = fs::remove_file(config.dir.join("begun"));
        writes_left.store(case.1, SeqCst);
        case.erase(&runtime).await.unwrap();
        writes_left.store(usize::MAX, SeqCst);
    }
    runtime.shutdown().await.unwrap();
}

/// Whether this process is one of the hosts, which needs no database of its own.
pub fn is_host() -> bool {
    std::env::var_os(CONFIG_VARIABLE).is_some()
}

/// `test` is the caller's name, by which a host runs it again.
pub async fn at_each_write(test: &str, database: Database) {
    if is_host() {
        let config = std::env::var(CONFIG_VARIABLE).unwrap();
        return be_host(serde_json::from_str(&config).unwrap()).await;
    }
    let dir = tempfile::tempdir().unwrap();
    let has_died = async |cases| {
        let config = Config { dir: dir.path().into(), database: database.clone(), cases };
        let mut host = tokio::process::Command::new(std::env::current_exe().unwrap());
        host.args([test, "--exact", "--include-ignored", "--nocapture"])
            .stdout(Stdio::null())
            .kill_on_drop(true);
        host.env(CONFIG_VARIABLE, serde_json::to_string(&config).unwrap());
        let code = host.status().await.unwrap().code();
        assert!(matches!(code, Some(0 | 9)), "{cases:?}: {code:?}");
        code == Some(9)
    };
    let (mut earlier, mut deaths) = (None, 0);
    for (erasure, most) in ERASURES {
        for writes in matrix::sample(1..=most, 1) {
            let case = Some(Case(erasure, writes));
            if !has_died([std::mem::replace(&mut earlier, case), case]).await {
                break;
            }
            assert!(writes < most, "{erasure:?} makes more writes than are tried");
            deaths += 1;
        }
    }
    assert!(!has_died([earlier, None]).await && deaths > 0);
    println!("{deaths} hosts died");
}
