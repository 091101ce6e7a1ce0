//! What the gateway remembers of one conversation's requests.
//!
//! Letta keeps reading a model's reply after an abort, so a host cancels at the gateway, by the
//! ticket in its directive. A cancelled ticket stays so, since a request may still be on its way.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use crate::{
    gateway::fault::Next,
    letta::protocol::mark::AddedMemory,
    types::{operation::SentRequest, time},
    util::{secret::Secret, sync::lock},
};

/// Longer than Letta waits between two tries.
const KEPT_FOR: Duration = Duration::from_secs(120);
/// Longer than Letta takes to begin a compaction after a reply.
const JUST_NOW: Duration = Duration::from_secs(30);
const MAX_REFUSED: usize = 256;
/// Longer than a compaction takes.
const INPUT_KEPT_FOR: Duration = Duration::from_secs(60 * 60);

#[derive(Debug)]
pub(crate) struct Tickets {
    stop: CancellationToken,
    known: Mutex<HashMap<String, (Arc<Ticket>, Instant)>>,
}

#[derive(Debug)]
pub(crate) struct Ticket {
    pub cancelled: CancellationToken,
    state: Mutex<State>,
}

#[derive(Debug, Default)]
struct State {
    /// How many requests in a row have failed and been left to Letta to try again.
    failures: u32,
    /// Whether Letta has been told to compact since the last reply.
    asked_compaction: bool,
    /// When the last request had a whole answer with no call, if it did.
    answered: Option<Instant>,
    /// An input and its turn, from when Letta summarises it until the model has been asked.
    input: Option<(String, Secret)>,
    /// The pieces that the provider refuses, until the host has put them in a seal.
    refused: Vec<String>,
    /// How many tokens the provider counted in the last prompt, for each hundred of the estimate.
    counted_percent: u64,
    /// What the last directive said of that.
    fails_fast: bool,
    /// The id and the text of the added memory that the host has posted.
    added_memory: Option<(String, Secret)>,
    /// What the provider has been sent, from when a directive asks for that.
    sent: Option<Sent>,
}

#[derive(Default)]
struct Sent(Vec<SentRequest>);

impl std::fmt::Debug for Sent {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} requests", self.0.len())
    }
}

impl Tickets {
    /// `stop` cancels every ticket.
    pub(crate) fn new(stop: CancellationToken) -> Self {
        Self { stop, known: Mutex::default() }
    }

    /// A request with no directive gets a ticket that nobody else has.
    pub(crate) fn get(&self, name: Option<&str>) -> Arc<Ticket> {
        let new =
            || Arc::new(Ticket { cancelled: self.stop.child_token(), state: Mutex::default() });
        let Some(name) = name else { return new() };
        let (mut known, now) = (lock(&self.known), Instant::now());
        // Sweeping only when the map would grow keeps an insertion constant on average.
        if known.len() == known.capacity() {
            known.retain(|_, (ticket, used)| {
                let state = lock(&ticket.state);
                let is_awaited =
                    state.input.is_some() || state.sent.iter().any(|it| !it.0.is_empty());
                let kept_for = if is_awaited { INPUT_KEPT_FOR } else { KEPT_FOR };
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
    pub(crate) fn failures(&self) -> u32 {
        lock(&self.state).failures
    }

    pub(crate) fn fails_fast(&self) -> bool {
        lock(&self.state).fails_fast
    }

    pub(crate) fn set_fails_fast(&self, fails_fast: bool) {
        lock(&self.state).fails_fast = fails_fast;
    }

    pub(crate) fn set_added_memory(&self, AddedMemory { id, text }: AddedMemory) {
        lock(&self.state).added_memory = Some((id, Secret::new(text)));
    }

    /// The text of a directive's added memory, or what has been posted in its place.
    pub(crate) fn added_memory(&self, in_directive: &AddedMemory) -> String {
        match &lock(&self.state).added_memory {
            Some((id, text)) if *id == in_directive.id => text.expose().to_owned(),
            _ => in_directive.text.clone(),
        }
    }

    pub(crate) fn keep_requests(&self) {
        lock(&self.state).sent.get_or_insert_default();
    }

    pub(crate) fn note_sent(&self, body: &[u8], is_trial: bool) {
        if let Some(Sent(sent)) = &mut lock(&self.state).sent {
            let fits = body.len() <= SentRequest::MAX_BYTES;
            let body = fits.then(|| String::from_utf8_lossy(body).into_owned());
            sent.push(SentRequest { time: time::now(), body, is_trial });
            SentRequest::keep_newest(sent);
        }
    }

    pub(crate) fn take_sent(&self) -> Vec<SentRequest> {
        lock(&self.state).sent.as_mut().map(std::mem::take).unwrap_or_default().0
    }

    pub(crate) fn has_asked_compaction(&self) -> bool {
        lock(&self.state).asked_compaction
    }

    pub(crate) fn note_count(&self, estimate: u64, counted: u64) {
        lock(&self.state).counted_percent = counted.saturating_mul(100) / estimate.max(1);
    }

    /// Raises an estimate of tokens for a conversation whose text has few bytes to a token.
    pub(crate) fn as_counted(&self, estimate: u64) -> u64 {
        estimate * lock(&self.state).counted_percent.clamp(100, 200) / 100
    }

    pub(crate) fn note_answer(&self) {
        lock(&self.state).answered = Some(Instant::now());
    }

    pub(crate) fn has_just_answered(&self) -> bool {
        let answered = lock(&self.state).answered;
        !self.cancelled.is_cancelled() && answered.is_some_and(|at| at.elapsed() < JUST_NOW)
    }

    pub(crate) fn keep_input(&self, turn: String, input: Secret) {
        lock(&self.state).input = Some((turn, input));
    }

    pub(crate) fn input(&self, turn: &str) -> Option<Secret> {
        let input = lock(&self.state).input.clone();
        input.filter(|(kept, _)| kept == turn).map(|(_, input)| input)
    }

    pub(crate) fn refused(&self) -> Vec<String> {
        lock(&self.state).refused.clone()
    }

    pub(crate) fn note_refused(&self, names: &[String]) {
        let refused = &mut lock(&self.state).refused;
        refused.extend_from_slice(names);
        refused.drain(..refused.len().saturating_sub(MAX_REFUSED));
    }

    /// Notes what Letta is to do after a request. `None` if it had a reply.
    pub(crate) fn settle(&self, next: Option<Next>) {
        let mut state = lock(&self.state);
        state.answered = None;
        match next {
            Some(Next::TryAgain) => state.failures = state.failures.saturating_add(1),
            Some(Next::Compact) => state.asked_compaction = true,
            Some(Next::Fail) | None => {
                (state.failures, state.asked_compaction, state.input) = (0, false, None);
            }
        }
    }
}
