//! What a host meets over thousands of turns, on servers that are never restarted.
//!
//! The method is in `docs/performance.md`.

#[path = "../clients/mod.rs"]
mod clients;

mod gateway;
mod servers;
#[path = "../support/mod.rs"]
mod support;
mod turns;

use anyhow::Result;
use tokio::runtime::Runtime;

const WORKLOADS: [&str; 4] = ["servers", "gateway", "turns", "cpu"];

fn main() -> Result<()> {
    match clients::worker::serve_if_asked() {
        Some(served) => served,
        None if support::is_cargo_bench() => Runtime::new()?.block_on(measure()),
        None => Ok(()),
    }
}

async fn measure() -> Result<()> {
    let chosen = support::chosen(&WORKLOADS, |name| name)?;
    let (model, mut ratios) = (clients::model().await?, Vec::new());
    let turns = turns::count()?;
    println!("| Workload | Measure | Value |\n|---|---|--:|");
    if chosen.contains(&"servers") {
        ratios.push(servers::two_vs_one(&model).await?);
    }
    if chosen.contains(&"gateway") {
        ratios.push(gateway::delay(&model).await?);
    }
    if chosen.contains(&"turns") || chosen.contains(&"cpu") {
        let mut stage = turns::Stage::start(&model).await?;
        if chosen.contains(&"turns") {
            ratios.extend(stage.sustain(turns).await?);
        }
        if chosen.contains(&"cpu") {
            ratios.push(stage.system_cpu().await?);
        }
        stage.stop().await?;
    }
    support::report(&ratios);
    Ok(())
}

fn print_row(workload: &str, measure: &str, value: f64) {
    println!("| {workload} | {measure} | {value:.2} |");
}
