//! Compares the crate with Letta's own client and with a bare socket, on one real Letta.
//!
//! The method is in `docs/performance.md`.

#[path = "../clients/mod.rs"]
mod clients;
mod stage;
#[path = "../support/mod.rs"]
mod support;

use std::collections::HashMap;

use anyhow::Result;
use clients::{Client, job::Conversations, worker};
use stage::Stage;
use support::{Goal, Ratio, median};
use tokio::runtime::Runtime;

/// An open is short and so noisy, and is taken this many times in each repeat.
const OPENS: usize = 7;
/// The length of the conversation that each client opens.
const EARLIER_TURNS: usize = 20;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Workload {
    Open,
    Turns,
    Stream,
    Fanout,
}

impl Workload {
    const ALL: [Self; 4] = [Self::Open, Self::Turns, Self::Stream, Self::Fanout];

    fn name(self) -> &'static str {
        match self {
            Self::Open => "open",
            Self::Turns => "turns",
            Self::Stream => "stream",
            Self::Fanout => "fanout",
        }
    }
}

#[derive(Clone, Copy)]
struct Sample {
    wall_ms: f64,
    cpu_ms: f64,
    peak_mib: f64,
}

/// The samples of each workload and client, in the order of the rounds.
type Samples = HashMap<(Workload, Client), Vec<Sample>>;
type Metric = fn(&Sample) -> f64;

fn main() -> Result<()> {
    match worker::serve_if_asked() {
        Some(served) => served,
        None if support::is_cargo_bench() => Runtime::new()?.block_on(compare()),
        None => Ok(()),
    }
}

async fn compare() -> Result<()> {
    let workloads = support::chosen(&Workload::ALL, Workload::name)?;
    let repeats = support::repeats(3)?;
    let mut stage = Stage::start().await?;
    stage.mark().await?;
    let mut existing = HashMap::new();
    for client in Client::ALL {
        let done = stage.run(client, Conversations::New(1), EARLIER_TURNS, 1).await?;
        existing.insert(client, Conversations::Existing(done.conversation));
    }

    let mut samples = Samples::new();
    for &workload in &workloads {
        let rounds = if workload == Workload::Open { repeats * OPENS } else { repeats };
        eprintln!("{}: {rounds} rounds", workload.name());
        for round in 0..rounds {
            // The machine's speed drifts, so each client leads in turn.
            for client in Client::ALL.into_iter().cycle().skip(round).take(Client::ALL.len()) {
                let (conversations, turns, deltas) = match workload {
                    Workload::Open => (existing[&client].clone(), 1, 1),
                    Workload::Turns => (Conversations::New(1), 100, 1),
                    Workload::Stream => (Conversations::New(1), 1, 10_000),
                    Workload::Fanout => (Conversations::New(100), 1, 1),
                };
                if workload != Workload::Open {
                    stage.rewind().await?;
                }
                let done = stage.run(client, conversations, turns, deltas).await?;
                samples.entry((workload, client)).or_default().push(Sample {
                    wall_ms: done.cost.wall_ms,
                    cpu_ms: done.cost.cpu_ms,
                    peak_mib: done.peak_mib()?,
                });
            }
        }
    }
    print_medians(&workloads, &samples);
    support::report(&ratios(&samples, repeats));
    Ok(())
}

fn print_medians(workloads: &[Workload], samples: &Samples) {
    println!("| Workload | Client | Wall (ms) | CPU (ms) | Peak (MiB) |\n|---|---|--:|--:|--:|");
    for &workload in workloads {
        for client in Client::ALL {
            let of = |metric: Metric| median(samples[&(workload, client)].iter().map(metric));
            println!(
                "| {} | {} | {:.1} | {:.1} | {:.1} |",
                workload.name(),
                client.name(),
                of(|sample| sample.wall_ms),
                of(|sample| sample.cpu_ms),
                of(|sample| sample.peak_mib),
            );
        }
    }
}

/// The crate over its peer, round by round, for the workloads that ran.
fn ratios(samples: &Samples, repeats: usize) -> Vec<Ratio> {
    let (wall, cpu): (Metric, Metric) = (|sample| sample.wall_ms, |sample| sample.cpu_ms);
    let ratio = |key, limit, workload, metric: Metric, peer| {
        let ours = samples.get(&(workload, Client::Crate))?;
        let pairs = ours.iter().zip(&samples[&(workload, peer)]);
        let values = pairs.map(|(ours, theirs)| metric(ours) / metric(theirs)).collect();
        Some(Ratio { key, goal: Goal::AtMost(limit), values })
    };
    let peak = |client, round: usize| {
        let own = samples.iter().filter(|((_, whose), _)| *whose == client);
        own.map(|(_, rounds)| rounds[round].peak_mib).fold(0.0, f64::max)
    };
    let peaks =
        (0..repeats).map(|round| peak(Client::Crate, round) / peak(Client::Official, round));
    let ratios = [
        ratio("turn_wall_vs_floor", 1.10, Workload::Turns, wall, Client::Floor),
        ratio("turn_cpu_vs_official", 1.20, Workload::Turns, cpu, Client::Official),
        ratio("stream_cpu_vs_official", 0.50, Workload::Stream, cpu, Client::Official),
        ratio("fanout_wall_vs_official", 1.10, Workload::Fanout, wall, Client::Official),
        Some(Ratio { key: "rss_vs_official", goal: Goal::AtMost(0.35), values: peaks.collect() }),
        ratio("warm_open_vs_floor", 1.30, Workload::Open, wall, Client::Floor),
    ];
    ratios.into_iter().flatten().collect()
}
