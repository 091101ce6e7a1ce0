//! What waiting work costs with 100,000 inputs in the store, over what it costs with 1,000.
//!
//! Each figure is taken in a fresh host process, and the two sizes take turns. With `DATABASE_URL`
//! and the feature `postgres`, it runs on that database, in two schemas that it leaves behind.

use std::{
    collections::BTreeMap,
    path::PathBuf,
    time::{Duration, Instant, SystemTime},
};

use anyhow::{Context, Result, ensure};
use cpu_time::ProcessTime;
use futures::{StreamExt, TryStreamExt, stream};
use letta_agent::{
    AgentDefinition, Input, Permission, Provider, Runtime, Server, Tool,
    testing::{Reply, ScriptedModel, TestServer},
};
use serde::{Deserialize, Serialize};

const HOST_VARIABLE: &str = "LETTA_AGENT_BENCH_HOST";
const SIZES: [u32; 2] = [1_000, 100_000];
const PER_CONVERSATION: u32 = 10;
const ROUNDS: usize = 3;
const SAMPLES: usize = 30;
const DAY: Duration = Duration::from_secs(24 * 60 * 60);

#[derive(Serialize, Deserialize)]
struct Site {
    dir: PathBuf,
    schema: String,
    letta: (String, String),
    model_url: String,
}

type Figures = BTreeMap<String, f64>;

#[tokio::main]
async fn main() -> Result<()> {
    if let Ok(site) = std::env::var(HOST_VARIABLE) {
        println!("{}", serde_json::to_string(&measure(&serde_json::from_str(&site)?).await?)?);
        return Ok(());
    }
    let model = ScriptedModel::start(|request| match request.tool_results().is_empty() {
        true => Reply::call("note", serde_json::json!({})),
        false => Reply::text("ok"),
    });
    let (model, letta, root) = (model.await?, TestServer::start().await?, tempfile::tempdir()?);
    let sites = SIZES.map(|size| Site {
        dir: root.path().join(size.to_string()),
        schema: format!("bench_{}_{size}", std::process::id()),
        letta: (letta.url().to_owned(), letta.token().to_owned()),
        model_url: model.base_url(),
    });
    for (site, size) in sites.iter().zip(SIZES) {
        fill(site, size).await?;
    }
    let mut ratios = BTreeMap::<String, Vec<f64>>::new();
    for _ in 0..ROUNDS {
        let (few, many) = (in_new_host(&sites[0]).await?, in_new_host(&sites[1]).await?);
        for (name, cost) in many {
            println!("{name}: {:.2} with few, {cost:.2} with many", few[&name]);
            ratios.entry(name.clone()).or_default().push(cost / few[&name]);
        }
    }
    let medians: Figures = ratios.into_iter().map(|(name, all)| (name, median(all))).collect();
    println!("{}", serde_json::to_string(&medians)?);
    Ok(())
}

async fn start(site: &Site) -> Result<Runtime> {
    let builder = Runtime::builder("bench").state_dir(&site.dir);
    let builder =
        builder.server(Server::remote(&site.letta.0).without_gateway().token(&site.letta.1));
    let builder = builder.provider(Provider::openai_compatible(&site.model_url));
    #[cfg(feature = "postgres")]
    if let Ok(url) = std::env::var("DATABASE_URL") {
        let store = letta_agent::postgres::PostgresStore::builder(url).schema(&site.schema);
        return Ok(builder.state_store(store.connect().await?).start().await?);
    }
    Ok(builder.start().await?)
}

/// Ten inputs for each tenant, due at times spread over the month from tomorrow.
async fn fill(site: &Site, size: u32) -> Result<()> {
    let (runtime, tomorrow) = (start(site).await?, SystemTime::now() + DAY);
    let send = async |number: u32| {
        let tenant = (number % (size / PER_CONVERSATION)).to_string();
        let due = tomorrow + DAY * 30 / size * number;
        runtime
            .inbox("desk", Some(&tenant), "main")?
            .send_at(due, "Is it there yet?")
            .await
            .map(drop)
    };
    stream::iter(0..size).map(send).buffer_unordered(32).try_collect::<()>().await?;
    Ok(runtime.shutdown().await?)
}

async fn in_new_host(site: &Site) -> Result<Figures> {
    let mut host = tokio::process::Command::new(std::env::current_exe()?);
    let output = host.env(HOST_VARIABLE, serde_json::to_string(site)?).output().await?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    Ok(serde_json::from_slice(&output.stdout)?)
}

async fn measure(site: &Site) -> Result<Figures> {
    let (runtime, (sender, mut started)) =
        (start(site).await?, tokio::sync::mpsc::unbounded_channel());
    let note = Tool::with_state("note", "Note the time", sender, |sender, (), _| async move {
        Ok(sender.send(Instant::now())?)
    });
    let desk = AgentDefinition::builder("desk").model(ScriptedModel::MODEL).instructions("Help.");
    runtime.serve(desk.tool(note, Permission::Allow).build()?).await?;

    let (mut accepts, mut starts) = (Vec::new(), Vec::new());
    let inbox = runtime.inbox("desk", Some("0"), &format!("run {}", std::process::id()))?;
    for _ in 0..SAMPLES {
        let began = Instant::now();
        let key = inbox.send(Input::text("Now, please.")).await?;
        accepts.push(began.elapsed().as_secs_f64() * 1e3);
        let reached_tool = started.recv().await.context("the tool is gone")?;
        starts.push((reached_tool - began).as_secs_f64() * 1e3);
        while inbox.outcome(&key).await?.is_none() {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    }
    // The last turn's records are still being tidied.
    tokio::time::sleep(Duration::from_secs(2)).await;
    let cpu = ProcessTime::now();
    tokio::time::sleep(Duration::from_secs(60)).await;
    let idle = cpu.elapsed().as_secs_f64() * 1e3;
    let status = std::fs::read_to_string("/proc/self/status")?;
    let peak =
        status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.split_whitespace().next());
    let memory = peak.context("the peak memory is unknown")?.parse()?;
    runtime.shutdown().await?;
    let names = ["accept_ms", "start_ms", "idle_minute_cpu_ms", "memory_kb"].map(str::to_owned);
    Ok(names.into_iter().zip([median(accepts), median(starts), idle, memory]).collect())
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}
