//! The crate on a real model that llama.cpp serves. `scripts/real-model` starts one and runs this.
//!
//! A model may ignore what it is asked, so that is only counted. The run fails if the crate does
//! wrong, or if the model never plays its part in a scenario, which then has checked nothing.

mod host;
mod relay;
mod scenarios;

use std::{process::ExitCode, time::Duration};

use anyhow::{Context, Result};
use clap::{Parser, ValueEnum};
use tokio::time::timeout;

use self::{host::Host, scenarios::TRIES};

/// Bounds one try, on a slow processor too.
const PATIENCE: Duration = Duration::from_secs(600);

#[derive(Clone, Parser)]
struct Options {
    /// Where llama-server listens, without `/v1`.
    #[arg(long)]
    url: String,
    /// The model's name there.
    #[arg(long)]
    model: String,
    /// Print every request, stream and outcome.
    #[arg(long)]
    verbose: bool,
    /// The scenarios to run, if not all.
    scenarios: Vec<Scenario>,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Scenario {
    Chat,
    Approval,
    Memory,
    Recall,
    Dream,
    Typed,
    Budget,
    Cut,
}

impl Scenario {
    fn part(self) -> &'static str {
        match self {
            Self::Chat => "answers correctly",
            Self::Approval | Self::Budget => "calls the tool",
            Self::Memory | Self::Recall => "says the fact",
            Self::Dream => "ends a dream",
            Self::Typed => "submits a valid value",
            Self::Cut => "is cut within a call",
        }
    }

    async fn run(self, host: &mut Host, n: usize, played: &mut bool) -> Result<()> {
        match self {
            Self::Chat => scenarios::chat(host, n, played).await,
            Self::Approval => scenarios::approval(host, n, played).await,
            Self::Memory => scenarios::memory(host, n, played).await,
            Self::Recall => scenarios::recall(host, n, played).await,
            Self::Dream => scenarios::dream(host, n, played).await,
            Self::Typed => scenarios::typed(host, n, played).await,
            Self::Budget => scenarios::budget(host, n, played).await,
            Self::Cut => scenarios::cut(host, n, played).await,
        }
    }
}

#[tokio::main]
async fn main() -> Result<ExitCode> {
    let options = Options::parse();
    let scenarios = match &options.scenarios[..] {
        [] => Scenario::value_variants(),
        chosen => chosen,
    };
    let mut host = Host::start(options.clone()).await?;
    let mut rows = Vec::new();
    for &scenario in scenarios {
        let name = format!("{scenario:?}").to_lowercase();
        let (mut plays, mut violations) = (0, 0);
        for n in 0..TRIES {
            let mut played = false;
            let result = timeout(PATIENCE, scenario.run(&mut host, n, &mut played)).await;
            // A turn that still runs would spoil the records of the next.
            if let Err(violation) = result.with_context(|| format!("{name} didn't end"))? {
                eprintln!("{name} {}: {violation:#}", n + 1);
                violations += 1;
            }
            plays += usize::from(played);
        }
        rows.push((name, scenario.part(), plays, violations));
    }
    host.runtime.shutdown().await?;

    println!("\n{:<10}{:<24}{:<8}Crate", "Scenario", "The model", "Times");
    let mut code = ExitCode::SUCCESS;
    for (name, part, plays, violations) in rows {
        let verdict = match (plays, violations) {
            (0, 0) => "NOT CHECKED".to_owned(),
            (_, 0) => "ok".to_owned(),
            _ => format!("WRONG in {violations}"),
        };
        if plays == 0 || violations > 0 {
            code = ExitCode::FAILURE;
        }
        println!("{name:<10}{part:<24}{:<8}{verdict}", format!("{plays}/{TRIES}"));
    }
    Ok(code)
}
