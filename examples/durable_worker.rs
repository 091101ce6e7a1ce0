//! Works through a file of jobs, and can be killed and restarted at any moment.
//!
//! ```text
//! cargo run --example durable_worker -- examples/jobs.txt --dir ./worker
//! ```
//!
//! Each line is a job: an id, and then what to do. The id is the turn's key, so a job that is done
//! is not done again, and one that was cut off is reported and not sent again.

mod support;

use std::{
    collections::HashMap,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, bail, ensure};
use clap::Parser;
use letta_agent::{
    Agent, AgentDefinition, CallStatus, Input, Outcome, Permission, Runtime, Status, Tool,
    testing::{ModelRequest, Reply},
};
use tokio::{fs, io::AsyncWriteExt};

#[derive(Parser)]
#[command(about = "Books each job of a file in a ledger at most once, however often it is killed")]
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
    let ledger = options.dir.join("ledger.tsv");
    let bookkeeper = AgentDefinition::builder("bookkeeper")
        .model(&setup.model)
        .instructions("Book each job with one call of `book`, and then confirm it in one line.")
        .tool(book(ledger.clone()), Permission::Allow)
        .build()?;

    let worked = async { work(&setup.runtime.open(bookkeeper).await?, &jobs, &ledger).await }.await;
    setup.runtime.shutdown().await?;
    worked
}

async fn work(agent: &Agent, jobs: &[Job], ledger: &Path) -> anyhow::Result<()> {
    let mut undone = Vec::new();
    for Job { id, text } in jobs {
        // The worker keeps no progress of its own: a known key returns its recorded outcome.
        let turn = agent.conversation(id).await?.send(Input::text(text).key(id)).await?;
        let outcome = turn.outcome().await;
        println!("{id}: {:?}", outcome.status);
        if outcome.status != Status::Completed {
            undone.push(outcome);
        }
    }
    println!("{} of {} jobs completed.", jobs.len() - undone.len(), jobs.len());
    for outcome in undone {
        println!("{} {}", outcome.key, verdict(&outcome, ledger).await?);
    }
    Ok(())
}

/// The crate can't know whether a call that was cut off had its effect. The ledger does.
async fn verdict(outcome: &Outcome, ledger: &Path) -> anyhow::Result<String> {
    let mut is_booked = false;
    for call in &outcome.tool_calls {
        is_booked |= match (call.status, &call.idempotency_key) {
            (CallStatus::Unknown, Some(key)) if fs::try_exists(ledger).await? => {
                fs::read_to_string(ledger).await?.contains(&format!("\t{key}\t"))
            }
            (status, _) => status == CallStatus::Succeeded,
        };
    }
    let end = match &outcome.error {
        Some(error) if outcome.status != Status::Interrupted => format!("failed ({error})"),
        _ => "was interrupted".to_owned(),
    };
    Ok(match (is_booked, outcome.sent) {
        (true, _) => format!("{end} after it was booked; there is nothing left to do"),
        (false, true) => format!("{end} before it was booked; list it again under a new id"),
        (false, false) => format!("{end} before it was sent; run the worker again"),
    })
}

fn book(ledger: PathBuf) -> Tool {
    Tool::with_state(
        "book",
        "Add an entry to the ledger",
        ledger,
        |ledger, Booking { entry }, cx| async move {
            let line =
                format!("{}\t{}\t{}\n", cx.turn_key(), cx.idempotency_key(), one_line(&entry));
            let mut file = fs::File::options().create(true).append(true).open(ledger).await?;
            file.write_all(line.as_bytes()).await?;
            file.flush().await?;
            file.sync_data().await?;
            Ok("booked")
        },
    )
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
