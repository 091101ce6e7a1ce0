//! Prompts again and again, until the host's check passes.

mod journal;
mod options;

use std::{future::pending, sync::Arc};

use futures::FutureExt;
pub use options::RunOptions;

use self::journal::Journal;
use crate::{
    store::state::records::RunEntry,
    turn::{Job, Turn, TurnQueue},
    types::{
        error::{Error, ErrorKind, Result},
        ids::{TurnKey, random_id},
        message::Status,
        outcome::{Outcome, RunEnd, RunOutcome},
        time::{self, until},
    },
};

/// What a check returns: the unmet items, or why it couldn't tell.
pub(crate) type Checked = Result<Vec<String>, Box<dyn std::error::Error + Send + Sync>>;

const FAILURES_IN_A_ROW: u32 = 3;

/// `first` is the job of the first round, and the pattern of the rest.
pub(crate) async fn run_until<Fut: Future<Output = Checked>>(
    queue: &Arc<TurnQueue>,
    first: Job,
    options: RunOptions,
    mut check: impl FnMut(Outcome) -> Fut,
) -> Result<RunOutcome> {
    options.validate()?;
    first.request.tools(&first.tools)?;
    let key = TurnKey::new(&first.request.key.clone().unwrap_or_else(random_id))?;
    let mut journal = Journal::open(queue, key.clone(), &first.request, &options).await?;

    let max_failures = options.max_failures.unwrap_or(FAILURES_IN_A_ROW);
    let (deadline, cancel) = (journal.deadline, options.cancel);
    let stop = async move {
        // A deadline that has passed is checked directly. A timer isn't ready on its first poll
        // even then, and `now_or_never` below polls only once.
        let expired = async {
            match deadline {
                Some(deadline) if deadline <= time::now() => {}
                Some(deadline) => tokio::time::sleep(until(deadline)).await,
                None => pending().await,
            }
        };
        tokio::select! {
            biased;
            () = expired => RunEnd::Deadline,
            () = cancel.unwrap_or_else(|| pending().boxed().shared()) => RunEnd::Cancelled,
        }
    };
    let stop = stop.shared();

    let mut rounds = Vec::new();
    loop {
        // Bring `rounds` in line with the journal, which may hold another caller's entry in place
        // of the one that this caller tried to append.
        rounds.truncate(journal.finished_rounds());
        while rounds.len() < journal.finished_rounds() {
            rounds.push(recall(&journal, rounds.len()).await?);
        }
        if let Some(end) = journal.end() {
            let unmet = journal.unmet().to_vec();
            return Ok(RunOutcome { key: key.to_string(), end, rounds, unmet });
        }

        let turn = match stop.clone().now_or_never() {
            Some(_) => journal.find_round(rounds.len()).await?,
            None => Some(queue.submit(round(&first, &journal)?).await?),
        };
        let outcome = match turn {
            Some(turn) => Some(finish(&turn, stop.clone()).await?),
            None => None,
        };
        rounds.extend(outcome.clone());

        let checked = async {
            match outcome {
                Some(outcome) if outcome.status != Status::Cancelled => Some(check(outcome).await),
                _ => None,
            }
        };
        if queue.services.tasks.closing.is_cancelled() {
            return Err(Error::shut_down());
        }
        let mut unmet = journal.unmet().to_vec();
        let end = tokio::select! {
            biased;
            end = stop.clone() => Some(end),
            checked = checked => match checked {
                Some(checked) => {
                    unmet = checked.map_err(check_failed)?;
                    verdict(&rounds, &unmet, journal.max_rounds, max_failures)
                }
                None => Some(RunEnd::Cancelled),
            },
        };
        let time = Some(time::now());
        let entry = match end {
            Some(end) => RunEntry::Ended { end, rounds: rounds.len(), unmet, time },
            None => {
                let message = follow_up(&unmet, first.limits.input_chars);
                RunEntry::Round { message, unmet, time }
            }
        };
        journal.append(entry).await?;
    }
}

/// The job of the round that the journal is at. Its key is the same on every attempt, so submitting
/// it again sends it only if it was never sent.
fn round(first: &Job, journal: &Journal) -> Result<Job> {
    let key = journal.round_key(journal.finished_rounds())?.to_string();
    Ok(Job { request: first.request.round(key, journal.message()), ..first.clone() })
}

async fn finish(turn: &Turn, stop: impl Future<Output = RunEnd>) -> Result<Outcome> {
    let outcome = tokio::select! {
        biased;
        outcome = turn.outcome() => outcome,
        _ = stop => turn.cancel().await,
    };
    // A round that was never sent is returned as an error and doesn't count. Its key is still free,
    // so resuming the run sends it. Nor does one count that has yet to end.
    if outcome.sent && !outcome.will_resume || outcome.status == Status::Cancelled {
        Ok(outcome)
    } else {
        outcome.into_result()
    }
}

async fn recall(journal: &Journal, index: usize) -> Result<Outcome> {
    let turn = journal.find_round(index).await?.ok_or_else(|| {
        let message = format!("round {} of the run is no longer stored; use a new key", index + 1);
        Error::new(ErrorKind::NotFound, message)
    })?;
    Ok(turn.outcome().await)
}

fn verdict(
    rounds: &[Outcome],
    unmet: &[String],
    max_rounds: Option<u32>,
    max_failures: u32,
) -> Option<RunEnd> {
    let failures = rounds.iter().rev().take_while(|round| round.status != Status::Completed);
    if unmet.is_empty() {
        Some(RunEnd::Complete)
    } else if failures.count() >= max_failures as usize {
        Some(RunEnd::Failures)
    } else {
        max_rounds.filter(|&max| rounds.len() >= max as usize).map(|_| RunEnd::Rounds)
    }
}

fn follow_up(unmet: &[String], max_chars: usize) -> String {
    let items: String = unmet.iter().map(|item| format!("\n- {item}")).collect();
    let message = format!("The work is not finished. Go on, and see to what is unmet:{items}");
    message.chars().take(max_chars).collect()
}

fn check_failed(cause: Box<dyn std::error::Error + Send + Sync>) -> Error {
    let message =
        format!("the run's check failed ({cause}); mend it, and run again under the same key");
    Error::new(ErrorKind::CheckFailed, message).with_source(cause)
}
