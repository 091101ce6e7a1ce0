//! Lets a host's test cut a turn off at one of its writes, as a crash would.

use std::sync::Mutex;

use crate::{
    types::error::{Error, ErrorKind, Result},
    util::sync::lock,
};

/// The records that make up a turn's steps.
const WATCHED: [&str; 6] =
    ["budgets/", "contexts/", "pending/", "effects/", "approvals/", "turns/"];

#[derive(Debug, Default)]
pub(crate) struct Tripwire(Mutex<Wire>);

#[derive(Debug, Default)]
struct Wire {
    steps_left: Option<usize>,
    has_tripped: bool,
    cuts: u64,
}

impl Tripwire {
    pub(crate) fn set(&self, step: usize) {
        let mut wire = lock(&self.0);
        (wire.steps_left, wire.has_tripped) = (Some(step), false);
    }

    /// Says whether it was tripped.
    pub(crate) fn remove(&self) -> bool {
        let mut wire = lock(&self.0);
        wire.steps_left = None;
        wire.has_tripped
    }

    pub(super) fn cuts(&self) -> u64 {
        lock(&self.0).cuts
    }

    /// A write has two steps, one before it and one after. Once the wire has tripped, no lease from
    /// before writes again, since a host that has crashed writes nothing.
    pub(super) async fn around(
        &self,
        key: &str,
        cuts_before: u64,
        write: impl Future<Output = Result<()>>,
    ) -> Result<()> {
        self.pass(key, cuts_before)?;
        write.await?;
        self.pass(key, cuts_before)
    }

    fn pass(&self, key: &str, cuts_before: u64) -> Result<()> {
        let mut wire = lock(&self.0);
        if WATCHED.iter().any(|prefix| key.starts_with(prefix))
            && let Some(left) = wire.steps_left
        {
            wire.steps_left = left.checked_sub(1);
            wire.has_tripped = left == 0;
            wire.cuts += u64::from(left == 0);
        }
        match wire.cuts == cuts_before {
            true => Ok(()),
            false => Err(Error::new(ErrorKind::StoreUnavailable, "the test cut the turn off")),
        }
    }
}
