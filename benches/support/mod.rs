//! What the benchmarks on real Letta share. Each uses a part of it.
#![allow(dead_code)]

pub mod cpu;
pub mod socket;

use std::{
    env,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use cpu_time::ProcessTime;
use serde::{Deserialize, Serialize};
use tempfile::TempDir;

const ONLY_VARIABLE: &str = "LETTA_BENCH_ONLY";
const REPEATS_VARIABLE: &str = "LETTA_BENCH_REPEATS";

/// `cargo test --all-targets` starts a benchmark too, but without this flag.
pub fn is_cargo_bench() -> bool {
    env::args().any(|argument| argument == "--bench")
}

pub fn repeats(default: usize) -> Result<usize> {
    let Ok(text) = env::var(REPEATS_VARIABLE) else { return Ok(default) };
    let repeats = text.parse().ok().filter(|&repeats| repeats > 0);
    repeats.with_context(|| format!("{REPEATS_VARIABLE} is {text:?}; use a number from 1"))
}

/// The workloads that the environment asks for, or all of them.
pub fn chosen<T: Copy>(all: &[T], name: impl Fn(T) -> &'static str) -> Result<Vec<T>> {
    let Ok(only) = env::var(ONLY_VARIABLE) else { return Ok(all.to_vec()) };
    let names: Vec<_> = all.iter().map(|&workload| name(workload)).collect();
    let wanted: Vec<_> = only.split(',').map(str::trim).collect();
    for wanted in &wanted {
        ensure!(names.contains(wanted), "{ONLY_VARIABLE} has {wanted:?}; use some of {names:?}");
    }
    Ok(all.iter().copied().filter(|&workload| wanted.contains(&name(workload))).collect())
}

/// Below `target`, since the system's temporary directory may be in memory, where fsync is free.
pub fn dir_on_disk() -> Result<TempDir> {
    Ok(TempDir::new_in(env!("CARGO_TARGET_TMPDIR"))?)
}

/// What a span of work took. The CPU time is of all this process's threads, user and system.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Cost {
    pub wall_ms: f64,
    pub cpu_ms: f64,
}

pub async fn measure<T, E: Into<anyhow::Error>>(
    work: impl Future<Output = Result<T, E>>,
) -> Result<(T, Cost)> {
    let (wall, cpu) = (Instant::now(), ProcessTime::now());
    let value = work.await.map_err(Into::into)?;
    Ok((value, Cost { wall_ms: millis(wall.elapsed()), cpu_ms: millis(cpu.elapsed()) }))
}

pub fn millis(duration: Duration) -> f64 {
    duration.as_secs_f64() * 1e3
}

pub fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    let mut values: Vec<_> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    (values[(values.len() - 1) / 2] + values[values.len() / 2]) / 2.0
}

/// A figure with its goal, and its value in each repeat.
pub struct Ratio {
    pub key: &'static str,
    pub goal: Goal,
    pub values: Vec<f64>,
}

#[derive(Clone, Copy)]
pub enum Goal {
    AtMost(f64),
    AtLeast(f64),
}

/// Prints a Markdown table, and then the medians as one line of JSON.
pub fn report(ratios: &[Ratio]) {
    println!("\n| Ratio | Median | Range | Goal | Met |\n|---|--:|--:|--:|---|");
    let mut medians = serde_json::Map::new();
    for Ratio { key, goal, values } in ratios {
        let median = median(values.iter().copied());
        let least = values.iter().copied().fold(f64::INFINITY, f64::min);
        let most = values.iter().copied().fold(0.0, f64::max);
        let (goal, met) = match *goal {
            Goal::AtMost(limit) => (format!("≤ {limit:.2}"), median <= limit),
            Goal::AtLeast(limit) => (format!("≥ {limit:.2}"), median >= limit),
        };
        let met = if met { "yes" } else { "no" };
        println!("| `{key}` | {median:.2} | {least:.2}–{most:.2} | {goal} | {met} |");
        medians.insert((*key).to_owned(), ((median * 1e3).round() / 1e3).into());
    }
    println!("\n{}", serde_json::Value::Object(medians));
}
