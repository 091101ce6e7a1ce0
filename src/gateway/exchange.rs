//! One of Letta's requests on its way to a provider: asked, waited for as told, and asked again.

use std::{sync::Arc, time::Duration};

use axum::body::Bytes;
use reqwest::{
    Method, Response, Url,
    header::{HeaderMap, HeaderValue},
};
use tokio::time::{sleep, timeout};

use super::{
    TRIAL_HEADER, WITHOUT_HISTORY,
    fault::{Fault, Next},
    memory::Memory,
    request::{self, Original, Repaired, Span, Variant},
    upstream::Upstream,
};
use crate::{letta::protocol::mark::Nature, util::threads::blocking};

pub(super) const MAX_ERROR_BYTES: usize = 64 << 10;
/// A larger request is repaired off the async runtime.
const INLINE_BYTES: usize = 256 << 10;
/// A backstop. Letta's own timeout, or a turn's idle limit, comes first by default.
pub(super) const SILENCE_LIMIT: Duration = Duration::from_secs(60 * 60);

/// The waits in seconds between tries, if the provider names none.
const BACKOFF: [u64; 6] = [1, 2, 4, 4, 8, 16];
/// Letta tries a request again this often. After that it would store the user's message again.
const LETTA_RETRIES: usize = 3;
/// Letta takes a passing failure of a larger request for an overflow.
const LETTA_LARGE_BYTES: usize = 7_000_000;
/// How often, and how long in all, one request waits as the provider tells it to.
const MAX_WAITS: usize = 4;
const MAX_WAITING: Duration = Duration::from_secs(120);

/// Where one request goes.
pub(super) struct Target {
    pub upstream: Arc<Upstream>,
    pub method: Method,
    pub url: Url,
    pub headers: HeaderMap,
}

impl Target {
    /// A response whose status is not a success is a fault.
    pub(super) async fn send(&self, headers: HeaderMap, body: Bytes) -> Result<Response, Fault> {
        let request = self.upstream.client.request(self.method.clone(), self.url.clone());
        let sent = timeout(SILENCE_LIMIT, request.headers(headers).body(body).send()).await;
        let sent = sent.map_err(|_| silent())?;
        let mut response = sent.map_err(|error| Fault::of_transport(error, Nature::Unreachable))?;
        if response.status().is_success() {
            return Ok(response);
        }
        let body = read_up_to(&mut response, MAX_ERROR_BYTES).await;
        let (status, body) = (response.status().as_u16(), String::from_utf8_lossy(&body));
        Err(Fault::of_status(status, response.headers(), &body))
    }
}

pub(super) struct Exchange {
    pub target: Target,
    pub original: Original,
    pub memory: Arc<Memory>,
}

impl Exchange {
    pub(super) async fn build(&self, variant: &Variant) -> Result<Repaired, Fault> {
        let repaired = if self.original.body.len() > INLINE_BYTES {
            let (original, memory, variant) =
                (self.original.clone(), Arc::clone(&self.memory), variant.clone());
            blocking(move || Ok(request::repair(&original, &memory, &variant))).await.ok().flatten()
        } else {
            request::repair(&self.original, &self.memory, variant)
        };
        repaired.ok_or_else(|| Fault::lasting("the request is not a JSON object"))
    }

    /// `trial` is set for a request of a trial.
    pub(super) async fn send(
        &self,
        request: &Repaired,
        trial: Option<Span>,
    ) -> Result<Response, Fault> {
        let mut headers = self.target.headers.clone();
        request.repair_headers(&mut headers);
        if let Some(span) = trial {
            let messages = if span == Span::All { "all" } else { WITHOUT_HISTORY };
            headers.insert(TRIAL_HEADER, HeaderValue::from_static(messages));
        }
        // A request for a summary has no directive, so it goes by the conversation's last step.
        let named =
            request.summary.as_ref().map(|it| self.memory.tickets.get(it.ticket.as_deref()));
        named.as_ref().unwrap_or(&request.ticket).note_sent(&request.body, trial.is_some());
        self.target.send(headers, request.body.clone()).await
    }

    /// Asks until the provider begins a reply. `request` is built from `variant`, and is changed if
    /// the provider names a field that it doesn't take.
    pub(super) async fn ask(
        &self,
        variant: &Variant,
        request: &mut Repaired,
    ) -> Result<Response, Fault> {
        // Letta's own retries show as events. But it drops pictures on the way, and after a
        // compaction it would begin the whole step again.
        let letta_retries = request.summary.is_none()
            && !request.has_pictures
            && self.original.body.len() < LETTA_LARGE_BYTES;
        let mut backoff = BACKOFF.into_iter().skip(if letta_retries { LETTA_RETRIES } else { 0 });
        let (mut waits, mut waited, mut named) = (0, Duration::ZERO, Vec::new());
        loop {
            let mut fault = match self.send(request, None).await {
                Ok(response) => {
                    self.memory.lessons.learn(&request.model, named);
                    return Ok(response);
                }
                Err(fault) => fault,
            };
            let wait = match fault.failure.retry_after {
                _ if fault.nature == Nature::Lasting => {
                    let mut without = Variant { wants_makeup: true, ..variant.clone() };
                    without.repairs.extend(named.iter().cloned());
                    let options = match fault.failure.status {
                        Some(400 | 422) => self.build(&without).await?.makeup.options,
                        _ => return Err(fault),
                    };
                    let repair = options.named_in(&fault.failure.message).ok_or(fault)?;
                    without.repairs.push(repair.clone());
                    named.push(repair);
                    *request = self.build(&without).await?;
                    continue;
                }
                _ if request.fails_fast => None,
                Some(told) => {
                    waits += 1;
                    Some(told).filter(|_| waits <= MAX_WAITS)
                }
                None if letta_retries && (request.ticket.failures() as usize) < LETTA_RETRIES => {
                    fault.next = Next::TryAgain;
                    None
                }
                None => backoff.next().map(Duration::from_secs),
            };
            let wait =
                wait.filter(|wait| waited.saturating_add(*wait) <= MAX_WAITING).ok_or(fault)?;
            let provider = self.original.provider;
            tracing::info!(provider, ?wait, "waiting to ask the model again");
            sleep(wait).await;
            waited += wait;
        }
    }
}

/// Reads a body until it ends, breaks off or has passed `limit`.
pub(super) async fn read_up_to(response: &mut Response, limit: usize) -> Vec<u8> {
    let mut body = Vec::new();
    while body.len() <= limit
        && let Ok(Ok(Some(chunk))) = timeout(SILENCE_LIMIT, response.chunk()).await
    {
        body.extend_from_slice(&chunk);
    }
    body
}

pub(super) fn silent() -> Fault {
    Fault::passing(format!("the provider sent nothing for {SILENCE_LIMIT:?}"))
}
