//! Works through a file of jobs, and can be killed and restarted at any moment.
//!
//! ```text
//! cargo run --example durable_worker -- examples/jobs.txt --dir ./worker
//! ```
//!
//! Each line is a job: an id, and then what to do. The id is the turn's key, so a job that is done
//! is not done again, and one that was cut off goes on where it was.

mod support;

use std::{collections::HashMap, path::PathBuf, time::Duration};

use anyhow::{Context, bail, ensure};
use clap::Parser;
use letta_agent::{
    AgentDefinition, Input, Permission, Runtime, Status, Tool, ToolContext,
    testing::{ModelRequest, Reply},
};
use tokio::{fs, io::AsyncWriteExt};

#[derive(Parser)]
#[command(about = "Books each job of a file in a ledger once, however often it is killed")]
struct Options {
    /// A UTF-8 text file with one job a line: an id, a space, and what to do.
    jobs: PathBuf,
    /// Where the ledger and the agent's state go.
    #[arg(long, default_value = "worker")]
    dir: PathBuf,
    #[command(flatten)]
    model: support::ModelOptions,
}

struct Job {
    id: String,
    text: String,
}

#[derive(serde::Deserialize, schemars::JsonSchema)]
struct Booking {
    /// What to write in the ledger.
    entry: String,
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let options = Options::parse();
    let jobs = fs::read(&options.jobs).await.map_err(anyhow::Error::from).and_then(parse_jobs);
    let jobs = jobs.with_context(|| format!("can't use {}", options.jobs.display()))?;
    let builder = Runtime::builder("durable-worker").state_dir(options.dir.join("state"));
    let setup = options.model.start(builder, demo_model).await?;
    let bookkeeper = AgentDefinition::builder("bookkeeper")
        .model(&setup.model)
        .instructions("Book each job with one call of `book`, and then confirm it in one line.")
        .tool(book(options.dir.join("ledger.tsv")), Permission::Allow)
        .resume_after_crash()
        .build()?;

    let worked = work(&setup.runtime, bookkeeper, &jobs).await;
    setup.runtime.shutdown().await?;
    worked
}

async fn work(runtime: &Runtime, bookkeeper: AgentDefinition, jobs: &[Job]) -> anyhow::Result<()> {
    let (agent, mut completed) = (runtime.open(bookkeeper).await?, 0);
    for Job { id, text } in jobs {
        // The worker keeps no progress of its own: a known key joins its turn, or has its outcome.
        let turn = agent.conversation(id).await?.send(Input::text(text).key(id)).await?;
        let outcome = turn.outcome().await;
        let cause = outcome.error.map(|error| format!(" ({error})")).unwrap_or_default();
        println!("{id}: {:?}{cause}", outcome.status);
        completed += usize::from(outcome.status == Status::Completed);
    }
    println!("{completed} of {} jobs completed.", jobs.len());
    Ok(())
}

fn book(ledger: PathBuf) -> Tool {
    let add = |ledger: PathBuf, Booking { entry }, cx: ToolContext| async move {
        let line = format!("{}\t{}\t{}\n", cx.turn_key(), cx.idempotency_key(), one_line(&entry));
        let mut file = fs::File::options().create(true).append(true).open(ledger).await?;
        file.write_all(line.as_bytes()).await?;
        file.flush().await?;
        file.sync_data().await?;
        Ok("booked")
    };
    let tool = Tool::with_state("book", "Add an entry to the ledger", ledger.clone(), add);
    // The crate can't know whether a call that was cut off had its effect. The ledger does.
    tool.timeout(Duration::from_secs(5)).reconcile(move |_: Booking, cx: ToolContext| {
        let (ledger, mark) = (ledger.clone(), format!("\t{}\t", cx.idempotency_key()));
        async move {
            let is_booked =
                fs::try_exists(&ledger).await? && fs::read_to_string(ledger).await?.contains(&mark);
            Ok(is_booked.then_some("booked"))
        }
    })
}

/// Spacing and line ends are normalised: an editor that changes them must not change a job.
fn parse_jobs(bytes: Vec<u8>) -> anyhow::Result<Vec<Job>> {
    let text = String::from_utf8(bytes).ok().filter(|text| !text.contains('\0'));
    let text = text.context("it is not UTF-8 text; save it as UTF-8")?;
    let text = text.replace('\u{feff}', "").replace("\r\n", "\n");
    let (mut jobs, mut first_lines) = (Vec::new(), HashMap::new());
    for (number, line) in (1..).zip(text.split(['\n', '\r']).map(one_line)) {
        if line.is_empty() || line.starts_with('#') {
            continue;
        }
        let Some((id, text)) = line.split_once(' ') else {
            bail!("line {number} has only the id {line:?}; add what to do");
        };
        if let Some(first) = first_lines.insert(id.to_owned(), number) {
            bail!("lines {first} and {number} have the same id {id:?}; give each job its own");
        }
        jobs.push(Job { id: id.to_owned(), text: text.to_owned() });
    }
    ensure!(!jobs.is_empty(), "it has no jobs; write one a line, as an id and what to do");
    Ok(jobs)
}

fn one_line(text: &str) -> String {
    text.split_whitespace().collect::<Vec<_>>().join(" ")
}

/// Slow enough to be killed in the middle of a job.
fn demo_model(request: &ModelRequest) -> Reply {
    let reply = Reply::new().and_delay(Duration::from_millis(300));
    if request.tool_results().is_empty() {
        reply.and_call("book", serde_json::json!({"entry": request.user_text()}))
    } else {
        reply.and_text("Booked.")
    }
}
