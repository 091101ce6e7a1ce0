//! Has an agent edit a project until a command passes.
//!
//! ```sh
//! cargo run --example fix_until_green
//! cargo run --example fix_until_green -- --model anthropic/MODEL --dir ~/src/app --check "cargo test"
//! ```
//!
//! The agent reads and edits the directory's files without asking. It has no shell, but the check
//! runs what it wrote, so this is no sandbox.

mod support;

use std::{
    io,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, ensure};
use clap::Parser;
use letta_agent::{
    AgentDefinition, Input, Outcome, Permission, RunEnd, RunOptions, RunOutcome, Runtime, sanitize,
    testing::{ModelRequest, Reply},
};
use serde_json::json;
use support::{ModelOptions, Setup};

const DEMO_CHECK: &str = r#"said=$(sh greet.sh); echo "$said"; [ "$said" = "Hello, world" ]"#;
const TAIL_CHARS: usize = 6_000;

/// Has an agent edit files until a command passes. With no options, it runs a scripted demo.
#[derive(Parser)]
struct Options {
    /// The project's directory.
    #[arg(long, requires = "check")]
    dir: Option<PathBuf>,
    /// The shell command that has to pass there.
    #[arg(long, requires = "dir")]
    check: Option<String>,
    /// The most rounds to try.
    #[arg(long, default_value_t = 5)]
    rounds: u32,
    /// The most minutes to take.
    #[arg(long, default_value_t = 30)]
    minutes: u32,
    /// Names the job. Run again under the same key, it goes on where it was.
    #[arg(long)]
    key: Option<String>,
    #[command(flatten)]
    model: ModelOptions,
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let run = fix(Options::parse()).await?;
    ensure!(run.end == RunEnd::Complete, "gave up ({:?}) with the check still failing", run.end);
    println!("Green after {} round(s).", run.rounds.len());
    Ok(())
}

async fn fix(options: Options) -> anyhow::Result<RunOutcome> {
    let scratch = tempfile::tempdir()?;
    let mut builder = Runtime::builder("fix-until-green");
    let (dir, check) = match options.dir.as_ref().zip(options.check.as_deref()) {
        Some((dir, check)) => (dir.canonicalize().with_context(|| format!("no {dir:?}"))?, check),
        None => {
            let dir = scratch.path().join("project");
            eprintln!("No --dir is given, so this is a demo in {}.", dir.display());
            std::fs::create_dir(&dir)?;
            std::fs::write(dir.join("greet.sh"), "echo 'Helo, wrold'\n")?;
            builder = builder.state_dir(scratch.path().join("state"));
            (dir, DEMO_CHECK)
        }
    };
    let setup = options.model.start(builder.allow_directory(&dir), demo_model).await?;
    let run = work(&setup, &options, &dir, check).await;
    setup.runtime.shutdown().await?;
    run
}

async fn work(
    setup: &Setup,
    options: &Options,
    dir: &Path,
    check: &str,
) -> anyhow::Result<RunOutcome> {
    ensure!(setup.demo.is_none() || options.dir.is_none(), "a real project needs a --model");
    let mut fixer = AgentDefinition::builder("fixer")
        .resume_after_crash()
        .model(&setup.model)
        .instructions("You fix projects with small edits. Mend the cause, never the check.");
    for tool in ["Read", "Glob", "Grep", "Edit", "Write"] {
        fixer = fixer.builtin(tool, Permission::Allow);
    }
    let agent = setup.runtime.open(fixer.build()?).await?;
    let chat = agent.conversation_in(dir.to_string_lossy(), dir).await?;

    let mut task = Input::text(format!("Edit this project so that `{check}` passes. I run it."));
    if let Some(key) = &options.key {
        task = task.key(key);
    }
    let bounds = RunOptions::new()
        .max_rounds(options.rounds)
        .deadline(Duration::from_secs(u64::from(options.minutes) * 60))
        .cancel_on(tokio::signal::ctrl_c());
    let run = chat.run_until(task, bounds, |round| async move {
        show(&round);
        Ok(unmet(dir, check).await?)
    });
    Ok(run.await?)
}

fn show(round: &Outcome) {
    for call in &round.tool_calls {
        println!("  {}: {:?}", sanitize(&call.name), call.status);
    }
    let said = round.error.as_ref().map_or(round.text.clone(), ToString::to_string);
    println!("{}", sanitize(&said));
}

/// Nothing if the command passes, and otherwise the end of its output.
async fn unmet(dir: &Path, check: &str) -> io::Result<Vec<String>> {
    let mut command = tokio::process::Command::new("sh");
    command.arg("-c").arg(format!("exec 2>&1; {check}")).current_dir(dir).kill_on_drop(true);
    let output = command.output().await?;
    if output.status.success() {
        return Ok(Vec::new());
    }
    println!("The check fails ({}).", output.status);
    let text = String::from_utf8_lossy(&output.stdout);
    let tail: String = text.chars().skip(text.chars().count().saturating_sub(TAIL_CHARS)).collect();
    Ok(vec![format!("The check fails ({}):\n{tail}", output.status)])
}

/// Mends one typo a round: the second only once the check has shown it.
fn demo_model(request: &ModelRequest) -> Reply {
    let (old, new) =
        if request.user_text().contains("wrold") { ("wrold", "world") } else { ("Helo", "Hello") };
    if request.tool_results().is_empty() {
        Reply::call("Edit", json!({"file_path": "greet.sh", "old_string": old, "new_string": new}))
    } else {
        Reply::text(format!("I changed {old:?} to {new:?}."))
    }
}
