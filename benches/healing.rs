//! How much longer a clean start takes with 10,000 conversations than with one.

use std::{
    fs,
    path::Path,
    time::{Duration, Instant, SystemTime},
};

use anyhow::{Context, Result};
use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use letta_agent::{
    AgentDefinition, Runtime, RuntimeBuilder,
    testing::{Reply, ScriptedModel, local_server},
};

const CONVERSATIONS: usize = 10_000;
const STARTS: usize = 5;

#[tokio::main]
async fn main() -> Result<()> {
    let model = ScriptedModel::start(|_| Reply::text("ok")).await?;
    let (small, large) = (tempfile::tempdir()?, tempfile::tempdir()?);
    let builder =
        Runtime::builder("bench").server(local_server().await?).provider(model.provider());
    let sites = [small.path(), large.path()].map(|dir| builder.clone().state_dir(dir));
    for site in &sites {
        let runtime = site.clone().start().await?;
        let definition = AgentDefinition::builder("desk")
            .model(ScriptedModel::MODEL)
            .instructions("Help.")
            .build()?;
        runtime
            .open(definition)
            .await?
            .conversation("main")
            .await?
            .send("Hi")
            .await?
            .text()
            .await?;
        runtime.shutdown().await?;
    }
    multiply(&large.path().join("letta/backend/conversations"))?;

    let mut times = [Vec::new(), Vec::new()];
    for _ in 0..STARTS {
        for (site, times) in sites.iter().zip(&mut times) {
            times.push(time_start(site).await?);
        }
    }
    let [one, many] = times.map(|mut times| {
        times.sort();
        times[STARTS / 2]
    });
    let ratio = many.as_secs_f64() / one.as_secs_f64();
    println!("median start: {one:.2?} with 1, {many:.2?} with {CONVERSATIONS}; ratio {ratio:.2}");
    Ok(())
}

async fn time_start(site: &RuntimeBuilder) -> Result<Duration> {
    let began = Instant::now();
    let runtime = site.clone().start().await?;
    let took = began.elapsed();
    runtime.shutdown().await?;
    Ok(took)
}

/// Copies the one conversation under new ids, as files that were written an hour ago.
fn multiply(conversations: &Path) -> Result<()> {
    let folder =
        |n| conversations.join(URL_SAFE_NO_PAD.encode(format!("conversation:local-conv-{n}")));
    let earlier = SystemTime::now() - Duration::from_secs(3600);
    for entry in fs::read_dir(folder(1)).context("Letta has named the conversation otherwise")? {
        let entry = entry?;
        let text = fs::read_to_string(entry.path())?;
        for n in 2..=CONVERSATIONS {
            fs::create_dir_all(folder(n))?;
            let copy = folder(n).join(entry.file_name());
            fs::write(&copy, text.replace("local-conv-1", &format!("local-conv-{n}")))?;
            fs::File::options().write(true).open(copy)?.set_modified(earlier)?;
        }
    }
    Ok(())
}
