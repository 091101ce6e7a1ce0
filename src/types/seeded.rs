//! Settings that make property tests quick and repeatable.

use proptest::test_runner::{Config, RngSeed};

pub(crate) fn config() -> Config {
    Config { rng_seed: RngSeed::Fixed(4), failure_persistence: None, ..Config::with_cases(256) }
}
