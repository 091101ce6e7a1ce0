use std::{fmt, time::Duration};

use futures::{
    FutureExt,
    future::{BoxFuture, Shared},
};

use crate::types::error::{Error, Result};

/// When a [`run_until`](crate::Conversation::run_until) gives up. It needs a number of rounds, a
/// deadline or both.
///
/// A run that is taken up again under its key keeps the bounds that it began with.
///
/// ```
/// # use std::time::Duration;
/// let options = letta_agent::RunOptions::new().max_rounds(5).deadline(Duration::from_secs(3600));
/// ```
#[derive(Clone, Default)]
#[must_use]
pub struct RunOptions {
    pub(super) max_rounds: Option<u32>,
    pub(super) deadline: Option<Duration>,
    pub(super) max_failures: Option<u32>,
    pub(super) cancel: Option<Shared<BoxFuture<'static, ()>>>,
}

impl RunOptions {
    /// Options with no bound yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Ends the run after this many rounds, the first and failed ones included.
    pub fn max_rounds(self, rounds: u32) -> Self {
        Self { max_rounds: Some(rounds), ..self }
    }

    /// Ends the run this long after it first began, by the wall clock, so downtime and the wait for
    /// a person count. A running round is cancelled, and a running check is dropped.
    pub fn deadline(self, after: Duration) -> Self {
        Self { deadline: Some(after), ..self }
    }

    /// Ends the run after this many failed or interrupted rounds in a row, 3 by default. Unlike the
    /// other bounds, it isn't stored with the run.
    pub fn max_failures(self, rounds: u32) -> Self {
        Self { max_failures: Some(rounds), ..self }
    }

    /// Ends the run for good, in the same way, when `signal` resolves.
    pub fn cancel_on(self, signal: impl Future + Send + 'static) -> Self {
        Self { cancel: Some(signal.map(drop).boxed().shared()), ..self }
    }

    pub(super) fn validate(&self) -> Result<()> {
        let problem = match (self.max_rounds, self.deadline, self.max_failures) {
            (None, None, _) => "a run needs a finite bound; set `max_rounds` or `deadline`",
            (Some(0), ..) | (_, Some(Duration::ZERO), _) | (.., Some(0)) => {
                "a bound of zero allows no round; give it a positive value"
            }
            _ => return Ok(()),
        };
        Err(Error::invalid_input(problem))
    }
}

impl fmt::Debug for RunOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RunOptions")
            .field("max_rounds", &self.max_rounds)
            .field("deadline", &self.deadline)
            .field("max_failures", &self.max_failures)
            .finish_non_exhaustive()
    }
}
