//! The little that the gateway remembers between requests.
//!
//! Letta keeps reading a model's reply after an abort, so a host cancels at the gateway, by the
//! ticket in its directive. A cancelled ticket stays so, since a request may still be on its way.

use std::{
    collections::HashMap,
    sync::{
        Arc, Mutex,
        atomic::{AtomicU32, Ordering},
    },
    time::Duration,
};

use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use crate::util::{secret::Secret, sync::lock};

/// Longer than Letta waits between two tries.
const KEPT_FOR: Duration = Duration::from_secs(120);
/// Longer than a compaction takes.
const INPUT_KEPT_FOR: Duration = Duration::from_secs(60 * 60);

#[derive(Debug)]
pub(super) struct Tickets {
    stop: CancellationToken,
    known: Mutex<HashMap<String, (Arc<Ticket>, Instant)>>,
}

#[derive(Debug)]
pub(super) struct Ticket {
    pub cancelled: CancellationToken,
    /// How many requests in a row have failed and been left to Letta to try again.
    failures: AtomicU32,
    /// The turn's input, from when Letta summarises it away until the model has been asked.
    input: Mutex<Option<Secret>>,
    /// The note of time that tells apart the last turn in which the model made a call.
    acted_in: Mutex<Option<String>>,
}

impl Tickets {
    /// `stop` cancels every ticket.
    pub(super) fn new(stop: CancellationToken) -> Self {
        Self { stop, known: Mutex::default() }
    }

    /// A request with no directive gets a ticket that nobody else has.
    pub(super) fn get(&self, name: Option<&str>) -> Arc<Ticket> {
        let new = || {
            Arc::new(Ticket {
                cancelled: self.stop.child_token(),
                failures: 0.into(),
                input: Mutex::default(),
                acted_in: Mutex::default(),
            })
        };
        let Some(name) = name else { return new() };
        let (mut known, now) = (lock(&self.known), Instant::now());
        // Sweeping only when the map would grow keeps an insertion constant on average.
        if known.len() == known.capacity() {
            known.retain(|_, (ticket, used)| {
                let kept_for =
                    if lock(&ticket.input).is_some() { INPUT_KEPT_FOR } else { KEPT_FOR };
                Arc::strong_count(ticket) > 1 || now - *used < kept_for
            });
            let kept = known.len();
            known.reserve(kept);
        }
        let (ticket, used) = known.entry(name.to_owned()).or_insert_with(|| (new(), now));
        *used = now;
        Arc::clone(ticket)
    }
}

impl Ticket {
    pub(super) fn failures(&self) -> u32 {
        self.failures.load(Ordering::Relaxed)
    }

    /// A transcript for a summary leaves out a call that is under way, so its input can look
    /// unanswered. Putting that input back would ask the model to make the call again.
    pub(super) fn keep_input(&self, input: Option<String>) {
        let acted_in = lock(&self.acted_in).clone();
        let input = input.filter(|input| acted_in.is_none_or(|turn| !input.contains(&turn)));
        *lock(&self.input) = input.map(Secret::new);
    }

    pub(super) fn note_call(&self, turn: String) {
        *lock(&self.acted_in) = Some(turn);
    }

    pub(super) fn input(&self) -> Option<Secret> {
        lock(&self.input).clone()
    }

    /// Notes how a request ended.
    pub(super) fn settle(&self, letta_tries_again: bool) {
        let failures = if letta_tries_again { self.failures().saturating_add(1) } else { 0 };
        self.failures.store(failures, Ordering::Relaxed);
        if !letta_tries_again {
            self.keep_input(None);
        }
    }
}
