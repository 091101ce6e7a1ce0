//! What a host pays for an agent for each user: notes, new tenants, restores, bursts and replicas.
//!
//! The method is in `docs/performance.md`.

#[allow(dead_code)]
#[path = "../../tests/postgres/cluster.rs"]
mod cluster;
mod costs;
mod crowds;
mod stage;
#[path = "../support/mod.rs"]
mod support;

/// What the tests' cluster needs of their helpers.
mod common {
    pub async fn eventually<T>(mut check: impl AsyncFnMut() -> Option<T>) -> T {
        for _ in 0..6_000 {
            match check().await {
                Some(value) => return value,
                None => tokio::time::sleep(std::time::Duration::from_millis(10)).await,
            }
        }
        panic!("PostgreSQL didn't start within a minute")
    }
}

use anyhow::Result;

const WORKLOADS: [&str; 5] = ["costs", "restore", "bystander", "replicas", "burst"];

#[tokio::main]
async fn main() -> Result<()> {
    if stage::serve_if_asked().await? || !support::is_cargo_bench() {
        return Ok(());
    }
    let (stage, mut ratios) = (stage::Stage::start().await?, Vec::new());
    println!("| Measure | Value |\n|---|--:|");
    for workload in support::chosen(&WORKLOADS, |name| name)? {
        match workload {
            "costs" => ratios.extend(costs::notes_and_tenants(&stage).await?),
            "restore" => ratios.push(costs::restore(&stage).await?),
            "bystander" => ratios.push(crowds::bystander(&stage).await?),
            "replicas" => ratios.push(crowds::replicas(&stage).await?),
            _ => ratios.push(crowds::burst(&stage).await?),
        }
    }
    support::report(&ratios);
    Ok(())
}

fn print_row(measure: &str, value: f64) {
    println!("| {measure} | {value:.1} |");
}
