//! Samples of the matrices that are too slow to run whole in every `cargo test`.
//!
//! `LETTA_AGENT_TEST_MATRIX=all` runs every case. Otherwise `LETTA_AGENT_TEST_SEED` decides which
//! ones run. Its default is fixed, so a run can be repeated.

use std::{env, fmt::Debug};

use sha2::{Digest, Sha256};

const MATRIX: &str = "LETTA_AGENT_TEST_MATRIX";
const SEED: &str = "LETTA_AGENT_TEST_SEED";
const DEFAULT_SEED: u64 = 1;

/// Whether every case is asked for. A test of scale then runs at its full size.
pub fn is_whole() -> bool {
    env::var(MATRIX).is_ok_and(|value| value == "all")
}

/// `count` of the cases, or all of them if that is asked for, in their own order.
///
/// It prints the seed, and each case as it is taken, so the output of a failed test has both. A case
/// is drawn by its `Debug` form, which must be the same in every run.
pub fn sample<T: Debug>(
    cases: impl IntoIterator<Item = T>,
    count: usize,
) -> impl Iterator<Item = T> {
    let mut cases: Vec<_> = cases.into_iter().enumerate().collect();
    let total = cases.len();
    assert!(count > 0 && total > 0, "an empty sample would test nothing");
    match env::var(MATRIX).unwrap_or_default().as_str() {
        "all" => println!("all {total} cases, since {MATRIX}=all"),
        "" => {
            let seed = env::var(SEED)
                .map_or(DEFAULT_SEED, |seed| seed.parse().expect("a seed is a whole number"));
            cases.sort_by_cached_key(|(_, case)| {
                Sha256::digest(format!("{seed} {case:?}")).to_vec()
            });
            cases.truncate(count);
            cases.sort_by_key(|(place, _)| *place);
            println!("{} of {total} cases, by {SEED}={seed}; {MATRIX}=all runs all", cases.len());
        }
        other => panic!("{MATRIX} is {other:?}; set it to \"all\", or leave it unset for a sample"),
    }
    cases.into_iter().map(|(_, case)| case).inspect(|case| println!("case {case:?}"))
}
