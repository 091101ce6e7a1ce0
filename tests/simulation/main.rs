//! Seeded lives of two replicas under faults, with the crate's promises checked from outside.
//!
//! | Variable | Meaning |
//! |---|---|
//! | `SIM_FAULTS` | lives follow each other until this many faults have struck |
//! | `SIM_FROM` | the seed of the first of them |
//! | `SIM_SEED` | runs only this life, and keeps its log |

#[path = "../common/mod.rs"]
mod common;
mod contract;
mod faults;
mod flaky;
mod host;
mod letta;
mod life;
mod machine;
mod model;
mod plan;
mod promises;
mod store;
mod users;
mod world;

use std::{collections::BTreeMap, path::Path, sync::Mutex, thread};

use faults::Fault;
use life::Report;

const DEFAULT_FAULTS: u64 = 400;
/// A run stops early once this many lives have failed.
const MAX_FAILURES: usize = 10;
/// Tokio's `watch` and `select!` draw on randomness that a test can't seed, so a life may, rarely,
/// take another course when it is run again. One that is asked for by its seed is run until it
/// fails, at most this often.
const REPLAYS: usize = 3;

/// Lives that have found a fault in the crate. A change to the order of the crate's writes, or to
/// what a seed draws, sends them another way.
const REGRESSIONS: [u64; 2] = [
    4,    // A write fails while a resumed turn gets Letta ready.
    1139, // The same while a first attempt moves to a fork, after its input was sent.
];

#[derive(Default)]
struct Tally {
    lives: u64,
    turns: usize,
    faults: BTreeMap<Fault, u64>,
    failures: Vec<String>,
}

impl Tally {
    fn add(&mut self, seed: u64, report: &Report) {
        (self.lives, self.turns) = (self.lives + 1, self.turns + report.turns);
        for (fault, count) in &report.faults {
            *self.faults.entry(*fault).or_default() += count;
        }
        if let Some(failure) = &report.failure {
            self.failures.push(format!(
                "seed {seed}, after {} faults in all: {failure}\n  log: {}\n  again: \
                 SIM_SEED={seed} cargo test --test simulation lives",
                self.total(),
                save_log(seed, report),
            ));
        }
    }

    fn total(&self) -> u64 {
        self.faults.values().sum()
    }

    fn conclude(&self) {
        let Self { lives, turns, faults, failures } = self;
        println!("{lives} lives, {turns} turns, {} faults: {faults:?}", self.total());
        assert!(*lives > 0, "no life ran; set SIM_FAULTS to 1 or more");
        assert!(failures.is_empty(), "{} lives failed:\n{}", failures.len(), failures.join("\n"));
    }
}

fn setting(name: &str) -> Option<u64> {
    let value = std::env::var(name).ok()?;
    Some(value.parse().unwrap_or_else(|_| panic!("{name} must be a whole number, not {value:?}")))
}

fn save_log(seed: u64, report: &Report) -> String {
    let path = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("simulation-{seed}.log"));
    std::fs::write(&path, &report.log).unwrap();
    path.display().to_string()
}

/// Runs lives on every core, until the seeds run out or enough faults have struck.
fn run(seeds: impl Iterator<Item = u64> + Send, faults: u64) {
    let (seeds, tally) = (Mutex::new(seeds), Mutex::new(Tally::default()));
    let next = || {
        let tally = tally.lock().unwrap();
        let goes_on = tally.total() < faults && tally.failures.len() < MAX_FAILURES;
        seeds.lock().unwrap().next().filter(|_| goes_on)
    };
    thread::scope(|scope| {
        for _ in 0..thread::available_parallelism().map_or(1, usize::from) {
            scope.spawn(|| {
                while let Some(seed) = next() {
                    let report = life::live(seed);
                    tally.lock().unwrap().add(seed, &report);
                }
            });
        }
    });
    tally.into_inner().unwrap().conclude();
}

fn replay(seed: u64) {
    let mut tally = Tally::default();
    for _ in 0..REPLAYS {
        let report = life::live(seed);
        tally.add(seed, &report);
        if report.failure.is_some() {
            break;
        }
        println!("passed; log of {} bytes: {}", report.log.len(), save_log(seed, &report));
    }
    tally.conclude();
}

#[test]
fn lives_keep_the_promises() {
    match setting("SIM_SEED") {
        Some(seed) => replay(seed),
        None => {
            run(setting("SIM_FROM").unwrap_or(0).., setting("SIM_FAULTS").unwrap_or(DEFAULT_FAULTS))
        }
    }
}

#[test]
fn seeds_that_once_failed_pass() {
    run(REGRESSIONS.into_iter(), u64::MAX);
}
