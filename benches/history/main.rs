//! Shows on real Letta that a long conversation costs the crate no more than it must.
//!
//! The method is in `docs/performance.md`.

mod seed;
#[path = "../support/mod.rs"]
mod support;
mod timed;

use anyhow::{Result, ensure};
use letta_agent::{
    Agent, AgentDefinition, FileStateStore, FileTranscriptStore, Input, Runtime,
    history::History,
    testing::{Reply, ScriptedModel, TestServer},
};
use seed::Files;
use serde_json::json;
use support::{Cost, Goal, Ratio, measure, median, millis, socket::Socket};
use tempfile::TempDir;
use timed::{Stopwatch, Timed};

const LONG: usize = 10_000;
const SHORT: usize = 100;
/// The messages that a returning user is shown.
const TAIL: usize = 20;
/// Opens and turns are short and so noisy, and are taken this many times in each repeat.
const ROUNDS: usize = 7;

struct Stage {
    server: TestServer,
    model: ScriptedModel,
    state_dir: TempDir,
    in_stores: Stopwatch,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    if !support::is_cargo_bench() {
        return Ok(());
    }
    let workloads = support::chosen(&["load", "open", "record"], |name| name)?;
    let repeats = support::repeats(2)?;
    let mut stage = Stage {
        server: TestServer::start().await?,
        model: ScriptedModel::start(|request| Reply::text(format!("Re: {}", request.user_text())))
            .await?,
        state_dir: support::dir_on_disk()?,
        in_stores: Stopwatch::default(),
    };
    let letta_ids = stage.seed().await?;

    println!("| Workload | Measure | Median (ms) |\n|---|---|--:|");
    let mut ratios = Vec::new();
    for workload in workloads {
        ratios.push(match workload {
            "load" => load(&stage, repeats).await?,
            "open" => open(&stage, &letta_ids, repeats * ROUNDS).await?,
            _ => record(&stage, repeats * ROUNDS).await?,
        });
    }
    support::report(&ratios);
    Ok(())
}

impl Stage {
    async fn connect(&self) -> Result<(Runtime, Agent)> {
        let dir = self.state_dir.path();
        let transcripts = FileTranscriptStore::open(dir.join("transcripts")).await?;
        let runtime = Runtime::builder("history")
            .state_dir(dir)
            .state_store(Timed(FileStateStore::open(dir).await?, self.in_stores.clone()))
            .transcript_store(Timed(transcripts, self.in_stores.clone()))
            .server(self.server.remote().without_gateway())
            .provider(self.model.provider())
            .start()
            .await?;
        let definition = AgentDefinition::builder("history").model(ScriptedModel::MODEL);
        let agent = runtime.open(definition.instructions("You help customers.").build()?).await?;
        Ok((runtime, agent))
    }

    /// Runs real turns in a new conversation, and finds its files.
    async fn begin(&self, agent: &Agent, key: &str, turns: usize) -> Result<Files> {
        let (chat, question) = (agent.conversation(key).await?, format!("Where is order {key}?"));
        for _ in 0..turns {
            chat.send(question.as_str()).await?.text().await?;
        }
        Files::find(self.server.dir(), self.state_dir.path(), &question)
    }

    /// Makes the conversations `short` and `long`, and returns Letta's ids for them.
    async fn seed(&mut self) -> Result<[String; 2]> {
        // Only a conversation's first turn has Letta's reminders in it.
        const REAL_TURNS: usize = 2;
        let (runtime, agent) = self.connect().await?;
        let short = self.begin(&agent, "short", REAL_TURNS).await?;
        let long = self.begin(&agent, "long", REAL_TURNS).await?;
        runtime.shutdown().await?;
        self.server.kill().await;
        for (files, records) in [(&short, SHORT), (&long, LONG)] {
            files.add_to_letta(records / 2 - REAL_TURNS, &[])?;
            files.add_to_stores(records / 2 - REAL_TURNS)?;
        }
        self.server.restart().await?;
        Ok([short.letta_id, long.letta_id])
    }
}

fn print_median(workload: &str, measure: &str, values: impl IntoIterator<Item = f64>) {
    println!("| {workload} | {measure} | {:.2} |", median(values));
}

fn ratio(key: &'static str, goal: Goal, over: &[f64], under: &[f64]) -> Ratio {
    Ratio { key, goal, values: over.iter().zip(under).map(|(over, under)| over / under).collect() }
}

async fn load(stage: &Stage, repeats: usize) -> Result<Ratio> {
    let (runtime, agent) = stage.connect().await?;
    let history = agent.conversation("long").await?.history();
    // Letta reads the conversation from disk once, which neither way should pay for.
    history.page(None, 1).await?;
    let (mut at_once, mut paged) = (Vec::new(), Vec::new());
    for _ in 0..repeats {
        let (loaded, cost) = measure(history.load()).await?;
        ensure!(loaded.records.len() == LONG, "loaded {} records", loaded.records.len());
        at_once.push(cost.wall_ms);
        let (count, cost) = measure(count_in_pages(&history)).await?;
        ensure!(count == LONG, "paged through {count} records");
        paged.push(cost.wall_ms);
    }
    runtime.shutdown().await?;
    print_median("load", "10,000 records by `load`, wall", at_once.clone());
    print_median("load", "10,000 records in pages of 100, wall", paged.clone());
    Ok(ratio("pages_vs_load", Goal::AtLeast(15.0), &paged, &at_once))
}

async fn count_in_pages(history: &History) -> Result<usize> {
    let (mut count, mut cursor) = (0, None);
    loop {
        let page = history.page(cursor, 100).await?;
        count += page.records.len();
        cursor = page.older;
        if cursor.is_none() {
            return Ok(count);
        }
    }
}

async fn open(stage: &Stage, letta_ids: &[String; 2], rounds: usize) -> Result<Ratio> {
    let mut socket = Socket::connect(stage.server.url(), stage.server.token()).await?;
    let (mut whole, mut lettas_share) = ([vec![], vec![]], [vec![], vec![]]);
    for round in 0..rounds {
        for which in [round % 2, 1 - round % 2] {
            let query = json!({"order": "desc", "limit": 100});
            let id = &letta_ids[which];
            let list = json!({"type": "conversation_messages_list", "conversation_id": id, "query": query});
            lettas_share[which].push(measure(socket.request(list)).await?.1.wall_ms);
            whole[which].push(open_once(stage, ["short", "long"][which]).await?);
        }
    }
    let cpu =
        whole.each_ref().map(|costs| costs.iter().map(|cost| cost.cpu_ms).collect::<Vec<_>>());
    for (which, size) in ["100", "10,000"].into_iter().enumerate() {
        let wall = whole[which].iter().map(|cost| cost.wall_ms);
        print_median("open", &format!("{size} records, wall"), wall);
        print_median("open", &format!("{size} records, the crate's CPU"), cpu[which].clone());
        print_median(
            "open",
            &format!("{size} records, Letta's share"),
            lettas_share[which].clone(),
        );
    }
    Ok(ratio("open_long_vs_short", Goal::AtMost(1.5), &cpu[1], &cpu[0]))
}

/// Opens a conversation and reads its tail, in a runtime that has never seen it.
async fn open_once(stage: &Stage, key: &str) -> Result<Cost> {
    let (runtime, agent) = stage.connect().await?;
    let (tail, cost) =
        measure(async { agent.conversation(key).await?.history().tail(TAIL).await }).await?;
    ensure!(tail.len() == TAIL, "the tail has {} messages", tail.len());
    runtime.shutdown().await?;
    Ok(cost)
}

/// Letta's history stays as short in the old conversation as in the young, as compaction keeps it.
async fn record(stage: &Stage, rounds: usize) -> Result<Ratio> {
    const REAL_TURNS: usize = 9;
    let (runtime, agent) = stage.connect().await?;
    stage.begin(&agent, "young", REAL_TURNS).await?;
    stage.begin(&agent, "old", REAL_TURNS).await?.add_to_stores(LONG - 1 - REAL_TURNS)?;
    let chats = [agent.conversation("young").await?, agent.conversation("old").await?];
    let mut times = [vec![], vec![]];
    for round in 0..rounds {
        for which in [round % 2, 1 - round % 2] {
            stage.in_stores.take();
            let input = Input::text("And now?").key(format!("round-{round}"));
            chats[which].send(input).await?.text().await?;
            times[which].push(millis(stage.in_stores.take()));
        }
    }
    let recorded = chats[1].transcript().await?.map_or(0, |transcript| transcript.turns.len());
    ensure!(recorded == LONG - 1 + rounds, "the old transcript has {recorded} turns");
    runtime.shutdown().await?;
    print_median("record", "from turn 10, in the stores", times[0].clone());
    print_median("record", "from turn 10,000, in the stores", times[1].clone());
    Ok(ratio("record_late_vs_early", Goal::AtMost(1.5), &times[1], &times[0]))
}
