//! Measures how well and how fast a ranked search finds: `cargo bench --bench recall -- locomo10.json`.
//!
//! The method is in `docs/performance.md`.

mod locomo;
#[allow(dead_code, reason = "it is the history benchmark's")]
#[path = "../history/seed.rs"]
mod seed;
#[path = "../support/mod.rs"]
mod support;

use std::{
    env, fs,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use letta_agent::{
    Agent, AgentDefinition, Embedder, Message, Part, Runtime, RuntimeBuilder,
    history::Search,
    testing::{Reply, ScriptedModel, letta_executable, local_server},
};
use locomo::Chat;
use support::{Goal, Ratio, measure, median};
use tokio::process::Command;

/// The base URL of an embeddings server, for `recall_hybrid`.
const EMBEDDINGS_VARIABLE: &str = "LETTA_BENCH_EMBEDDINGS";
/// Set for a process that only makes a first query: the tenant, a space and the state directory.
const FIRST_QUERY_VARIABLE: &str = "LETTA_BENCH_FIRST_QUERY";
const SIZES: [usize; 2] = [10_000, 100_000];
const PER_CONVERSATION: usize = 500;
const QUERY: &str = "When did Caroline go to the support group?";

async fn builder(dir: &Path, model: &ScriptedModel) -> Result<RuntimeBuilder> {
    Ok(Runtime::builder("recall")
        .state_dir(dir)
        .server(local_server().await?)
        .provider(model.provider()))
}

async fn open(runtime: &Runtime, tenant: impl ToString) -> Result<Agent> {
    let definition =
        AgentDefinition::builder("recall").model(ScriptedModel::MODEL).instructions("You chat.");
    Ok(runtime.open_for(definition.build()?, tenant.to_string()).await?)
}

#[tokio::main]
async fn main() -> Result<()> {
    let model = ScriptedModel::start(|request| Reply::text(request.user_text())).await?;
    if let Ok(asked) = env::var(FIRST_QUERY_VARIABLE) {
        return first_query(&asked, &model).await;
    }
    if !support::is_cargo_bench() {
        return Ok(());
    }
    let path = env::args().skip(1).find(|it| !it.starts_with("--"));
    let chats =
        locomo::read(path.context("give the path of LoCoMo's locomo10.json after `--`")?.as_ref())?;
    let mut ratios = Vec::new();
    for workload in support::chosen(&["words", "hybrid", "speed"], |name| name)? {
        match (workload, env::var(EMBEDDINGS_VARIABLE)) {
            ("words", _) => ratios.push(one(
                "recall_words",
                Goal::AtLeast(70.0),
                recall(&chats, &model, None).await?,
            )),
            ("hybrid", Ok(url)) => {
                let embedder = Embedder::server(&url, "all-MiniLM-L6-v2", None)?;
                ratios.push(one(
                    "recall_hybrid",
                    Goal::AtLeast(74.0),
                    recall(&chats, &model, Some(embedder)).await?,
                ));
            }
            ("hybrid", Err(_)) => {
                println!("`recall_hybrid` needs an embeddings server: run scripts/recall-hybrid.")
            }
            _ => ratios.extend(speed(&chats, &model).await?),
        }
    }
    support::report(&ratios);
    Ok(())
}

fn one(key: &'static str, goal: Goal, value: f64) -> Ratio {
    Ratio { key, goal, values: vec![value] }
}

async fn recall(chats: &[Chat], model: &ScriptedModel, embedder: Option<Embedder>) -> Result<f64> {
    let (dir, mut shares) = (support::dir_on_disk()?, Vec::new());
    let runtime = embedder
        .into_iter()
        .fold(builder(dir.path(), model).await?, RuntimeBuilder::embeddings)
        .start()
        .await?;
    for (tenant, chat) in chats.iter().enumerate() {
        let agent = open(&runtime, tenant).await?;
        chat.tell(&agent).await?;
        let embedded = async {
            while agent.search(Search::ranked(QUERY)).await?.unembedded > 0 {
                tokio::time::sleep(Duration::from_millis(500)).await;
            }
            anyhow::Ok(())
        };
        tokio::time::timeout(Duration::from_secs(600), embedded)
            .await
            .context("the embeddings don't come")??;
        shares.extend(chat.ask(&agent).await?);
    }
    runtime.shutdown().await?;
    println!("{} questions", shares.len());
    Ok(100.0 * shares.iter().sum::<f64>() / shares.len() as f64)
}

/// LoCoMo's messages over and over, each with a word of its own.
fn messages(chats: &[Chat], count: usize) -> Vec<Message> {
    let all = chats.iter().flat_map(|chat| &chat.sessions).flat_map(|(_, messages)| messages);
    let numbered = |(mut message, number): (Message, usize)| {
        message.parts = vec![Part::text(format!("{} #{number}", message.text()))];
        message
    };
    all.cloned().cycle().zip(0..count).map(numbered).collect()
}

async fn speed(chats: &[Chat], model: &ScriptedModel) -> Result<Vec<Ratio>> {
    let (dir, repeats) = (support::dir_on_disk()?, support::repeats(3)?);
    let runtime = builder(dir.path(), model).await?.start().await?;
    let mut agents = vec![open(&runtime, "none").await?];
    for size in SIZES {
        let agent = open(&runtime, size).await?;
        for (key, part) in messages(chats, size).chunks(PER_CONVERSATION).enumerate() {
            agent.conversation(key.to_string()).await?.import(part.to_vec()).await?;
        }
        agent.search(Search::ranked(QUERY)).await?;
        agents.push(agent);
    }
    let mut ours = Vec::new();
    for (question, _) in chats.iter().flat_map(|chat| &chat.questions).step_by(20) {
        ours.push(measure(agents[1].search(Search::ranked(question))).await?.1.wall_ms);
    }
    let (turns, ours) = (turn_with_past(&agents[0], &agents[2], repeats).await?, median(ours));
    let seeded = open(&runtime, "seeded").await?;
    seeded.conversation("main").await?.send("The seed").await?.text().await?;
    runtime.shutdown().await?;

    let files = seed::Files::find(dir.path(), dir.path(), "The seed")?;
    let before = lettas_search(dir.path(), seeded.letta_id(), repeats).await?;
    files.add_to_letta(
        SIZES[0] / 2,
        &Vec::from_iter(messages(chats, SIZES[0]).iter().map(Message::text)),
    )?;
    let after = lettas_search(dir.path(), seeded.letta_id(), repeats).await?;
    ensure!(after.1.contains("support group"), "Letta's search found nothing: {}", after.1);
    println!(
        "A warm query takes {ours:.2} ms. Letta's takes {:.0} ms, and {:.0} ms with no messages.",
        after.0, before.0
    );

    let (mut time, mut memory) = (Vec::new(), Vec::new());
    for _ in 0..repeats {
        let [small, large] = [
            in_new_process(dir.path(), SIZES[0]).await?,
            in_new_process(dir.path(), SIZES[1]).await?,
        ];
        println!(
            "First queries take {:.0} and {:.0} ms, and {:.1} and {:.1} MiB.",
            small[0], large[0], small[1], large[1]
        );
        time.push(large[0] / small[0]);
        memory.push(large[1] / small[1]);
    }
    Ok(vec![
        one("letta_search_vs_ours", Goal::AtLeast(20.0), (after.0 - before.0) / ours),
        Ratio { key: "first_query_growth", goal: Goal::AtMost(12.0), values: time },
        Ratio { key: "index_memory_growth", goal: Goal::AtMost(12.0), values: memory },
        Ratio { key: "turn_with_past_vs_none", goal: Goal::AtMost(1.1), values: turns },
    ])
}

async fn turn_with_past(without: &Agent, with: &Agent, repeats: usize) -> Result<Vec<f64>> {
    let mut ratios = Vec::new();
    for repeat in 0..repeats {
        let key = format!("new {repeat}");
        let (chats, mut times) =
            ([without.conversation(&key).await?, with.conversation(&key).await?], [vec![], vec![]]);
        for round in 0..30 {
            for which in [round % 2, 1 - round % 2] {
                times[which].push(
                    measure(async { chats[which].send("And now?").await?.text().await })
                        .await?
                        .1
                        .wall_ms,
                );
            }
        }
        let [without, with] = times.map(median);
        ratios.push(with / without);
    }
    Ok(ratios)
}

/// The median milliseconds of `letta messages search`, and what it printed.
async fn lettas_search(state_dir: &Path, agent: &str, repeats: usize) -> Result<(f64, String)> {
    let (home, mut times, mut printed) = (state_dir.join("letta"), Vec::new(), String::new());
    let mut command = Command::new(letta_executable().await?);
    command.args(["--backend", "local", "messages", "search", "--query", QUERY, "--agent", agent]);
    command.env_clear().env("PATH", env::var_os("PATH").unwrap_or_default()).env("HOME", &home);
    command.env("LETTA_LOCAL_BACKEND_DIR", home.join("backend")).env("LETTA_CODE_TELEM", "0");
    command.env("DO_NOT_TRACK", "1").env("DISABLE_AUTOUPDATER", "1");
    for _ in 0..2 * repeats + 1 {
        let (output, cost) = measure(command.output()).await?;
        ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        times.push(cost.wall_ms);
        printed = String::from_utf8_lossy(&output.stdout).into_owned();
    }
    Ok((median(times), printed))
}

async fn in_new_process(dir: &Path, size: usize) -> Result<[f64; 2]> {
    let mut command = Command::new(env::current_exe()?);
    let output =
        command.env(FIRST_QUERY_VARIABLE, format!("{size} {}", dir.display())).output().await?;
    serde_json::from_slice(&output.stdout)
        .with_context(|| String::from_utf8_lossy(&output.stderr).into_owned())
}

/// Prints its milliseconds, and the MiB that the process has grown by.
async fn first_query(asked: &str, model: &ScriptedModel) -> Result<()> {
    let (tenant, dir) = asked.split_once(' ').context("no directory")?;
    let runtime = builder(&PathBuf::from(dir), model).await?.start().await?;
    let (agent, before) = (open(&runtime, tenant).await?, resident_mib()?);
    let (found, cost) = measure(agent.search(Search::ranked(QUERY))).await?;
    ensure!(found.progress.records >= tenant.parse()?, "it read {:?}", found.progress);
    println!("[{}, {}]", cost.wall_ms, resident_mib()? - before);
    Ok(runtime.shutdown().await?)
}

fn resident_mib() -> Result<f64> {
    let status = fs::read_to_string("/proc/self/status").context("this needs Linux")?;
    let kib = status.lines().find_map(|line| {
        line.strip_prefix("RssAnon:")?.split_whitespace().next()?.parse::<f64>().ok()
    });
    Ok(kib.context("no RssAnon")? / 1024.0)
}
