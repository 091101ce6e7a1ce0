//! Serves Letta's requests: checks the pass, forwards, waits as told, and streams the reply back.

use std::{
    convert::Infallible,
    sync::{Arc, Mutex},
    time::Duration,
};

use axum::{
    body::{Body, Bytes},
    extract::{Request, State},
    http::{HeaderMap, Method, StatusCode, header},
    response::{IntoResponse, Response},
};
use futures::stream;
use reqwest::Url;
use serde_json::json;
use tokio::time::{Instant, sleep, timeout};

use super::{
    fault::Fault,
    format::Format,
    reply::{self, Reply},
    request::{self, LongInput, Pictures, Repaired},
    tickets::{Ticket, Tickets},
    upstream::{Upstream, keys_in},
};
use crate::{
    letta::protocol::{
        detour::{CANCEL_PATH, Detour},
        mark::Nature,
    },
    types::{failure::ModelFailureKind, ids::sha256_hex},
    util::{secret::Secret, sync::lock, threads::blocking},
};

const MAX_REQUEST_BYTES: usize = 128 << 20;
const MAX_LISTING_BYTES: usize = 16 << 20;
const MAX_ERROR_BYTES: usize = 64 << 10;
/// A larger request is repaired off the async runtime.
const INLINE_BYTES: usize = 256 << 10;
/// A backstop. Letta's own timeout, or a turn's idle limit, comes first by default.
const SILENCE_LIMIT: Duration = Duration::from_secs(60 * 60);
/// How long Letta may hear nothing of a reply whose calls are being held back.
const HEARTBEAT: Duration = Duration::from_secs(15);
/// A provider that hasn't refused a request by then is taken to have accepted it.
const TRIAL_LIMIT: Duration = Duration::from_secs(30);

/// Letta tries a request again this often. After that it would store the user's message again.
const LETTA_RETRIES: u32 = 3;
/// The gateway's own waits once Letta's tries are used up, if the provider names none.
const BACKOFF: [Duration; 3] =
    [Duration::from_secs(4), Duration::from_secs(8), Duration::from_secs(16)];
/// How often, and how long in all, one request waits as the provider tells it to.
const MAX_WAITS: usize = 4;
const MAX_WAITING: Duration = Duration::from_secs(120);
const EMPTY_REPLY_RETRIES: u32 = 2;

/// What Letta asks a server about its models. Nothing else is forwarded, so that whoever has the
/// pass still can't use the key for a provider's other services.
const LISTINGS: [&str; 8] = [
    "v1/models",
    "models",
    "props",
    "api/v0/models",
    "api/tags",
    "api/ps",
    "api/show",
    "api/generate",
];

#[derive(Debug)]
pub(super) struct Relay {
    pub pass: Secret,
    pub upstreams: Mutex<Vec<Arc<Upstream>>>,
    pub tickets: Tickets,
}

pub(super) async fn serve(State(relay): State<Arc<Relay>>, request: Request) -> Response {
    let (head, body) = request.into_parts();
    // Digests are compared, so that the time it takes says nothing of the pass.
    let has_pass =
        |detour: &Detour| sha256_hex(detour.pass.expose()) == sha256_hex(relay.pass.expose());
    let Some((detour, path)) =
        Detour::parse(head.uri.path()).filter(|(detour, _)| has_pass(detour))
    else {
        let message = "the gateway refused the token; give `Provider::through_gateway` its own";
        return refuse(StatusCode::UNAUTHORIZED, Fault::lasting(message));
    };
    if let Some(ticket) = path.strip_prefix(CANCEL_PATH).filter(|_| head.method == Method::POST) {
        relay.tickets.get(Some(ticket)).cancelled.cancel();
        return StatusCode::NO_CONTENT.into_response();
    }

    let format = Format::of_path(path).filter(|_| head.method == Method::POST);
    let is_listing = LISTINGS.contains(&path) && matches!(head.method, Method::GET | Method::POST);
    let named = |upstream: &&Arc<Upstream>| upstream.known.id == detour.provider;
    let upstream = lock(&relay.upstreams).iter().rfind(named).cloned();
    // A listing passes even for the wrong URL, since only a turn's error can say what is wrong.
    let serves = |upstream: &Arc<Upstream>| {
        is_listing || format.is_some() && upstream.is_at(&detour.upstream)
    };
    let Some(upstream) = upstream.filter(serves) else {
        let message = format!(
            "the gateway doesn't forward this request for the provider {:?}; give it and the host \
             the same provider and URL",
            detour.provider
        );
        return refuse(StatusCode::NOT_FOUND, Fault::lasting(message));
    };
    let Ok(Ok(body)) = timeout(SILENCE_LIMIT, axum::body::to_bytes(body, MAX_REQUEST_BYTES)).await
    else {
        let fault = Fault::too_large("the request", MAX_REQUEST_BYTES);
        return refuse(StatusCode::PAYLOAD_TOO_LARGE, fault);
    };

    let target = Target {
        url: upstream.url(path, head.uri.query()),
        headers: upstream.headers(head.headers),
        method: head.method,
        upstream,
    };
    match format {
        Some(format) => complete(&relay, target, format, body).await,
        None => list(&target, body).await.unwrap_or(StatusCode::BAD_GATEWAY.into_response()),
    }
}

/// Where one request goes.
struct Target {
    upstream: Arc<Upstream>,
    method: Method,
    url: Url,
    headers: HeaderMap,
}

impl Target {
    async fn send(&self, body: Bytes) -> Result<reqwest::Response, Fault> {
        let request = self.upstream.client.request(self.method.clone(), self.url.clone());
        let sent = timeout(SILENCE_LIMIT, request.headers(self.headers.clone()).body(body).send());
        sent.await
            .map_err(|_| silent())?
            .map_err(|error| Fault::of_transport(error, Nature::Unreachable))
    }
}

async fn list(target: &Target, body: Bytes) -> Option<Response> {
    let mut response = target.send(body).await.ok().filter(|found| found.status().is_success())?;
    let body = read_up_to(&mut response, MAX_LISTING_BYTES).await;
    (body.len() <= MAX_LISTING_BYTES)
        .then(|| ([(header::CONTENT_TYPE, "application/json")], body).into_response())
}

/// Relays one request to a model.
async fn complete(relay: &Relay, mut target: Target, format: Format, body: Bytes) -> Response {
    let (is_large, is_ollama) = (body.len() > INLINE_BYTES, target.upstream.is_ollama());
    let repair = move || request::repair(format, &body, is_ollama);
    let repaired = match is_large {
        true => blocking(move || Ok(repair())).await.ok().flatten(),
        false => repair(),
    };
    let Some(mut request) = repaired else {
        return refuse(StatusCode::BAD_REQUEST, Fault::lasting("the request is not a JSON object"));
    };
    request.repair_headers(&mut target.headers);
    let (ticket, keys) = (relay.tickets.get(request.ticket.as_deref()), keys_in(&target.headers));
    if let Some(sealed) = request.summarised.take() {
        relay.tickets.get(Some(&sealed.ticket)).keep_input(sealed.unanswered);
    }
    if let (LongInput::Summarised, Some(input)) = (request.long_input, ticket.input()) {
        request.restore_input(format, input.expose());
    }

    let answered = ticket.cancelled.run_until_cancelled(ask(&target, &mut request, &ticket)).await;
    let suspect = match request.long_input {
        LongInput::Alone => Suspect::Input,
        LongInput::AfterHistory => Suspect::InputOrHistory(Box::new(target), request.body()),
        LongInput::None | LongInput::Summarised => Suspect::History,
    };
    match answered.unwrap_or_else(|| Err((cancelled(), false))) {
        Ok(response) => {
            let reply = Reply::new(format, request.expected);
            let (turn, written) = (request.turn, Instant::now());
            let stream = Stream { response, reply, format, ticket, keys, suspect, turn, written };
            let chunks =
                stream::unfold(Some(stream), |stream| async { Some(stream?.next().await) });
            ([(header::CONTENT_TYPE, "text/event-stream")], Body::from_stream(chunks))
                .into_response()
        }
        Err((mut fault, letta_tries_again)) => {
            suspect.examine(&mut fault, format, &ticket).await;
            ticket.settle(letta_tries_again);
            // The provider's own status is in the report. This one only steers Letta.
            let status = match letta_tries_again {
                true => StatusCode::SERVICE_UNAVAILABLE,
                false => StatusCode::BAD_REQUEST,
            };
            error_response(status, &fault.into_text(letta_tries_again, &keys))
        }
    }
}

/// Asks until the provider begins a reply. An error also says whether Letta is to try again.
async fn ask(
    target: &Target,
    request: &mut Repaired,
    ticket: &Ticket,
) -> Result<reqwest::Response, (Fault, bool)> {
    let (mut waits, mut waited) = (0, Duration::ZERO);
    loop {
        let fault = match target.send(request.body()).await {
            Ok(response) if response.status().is_success() => return Ok(response),
            Ok(mut response) => {
                let body = read_up_to(&mut response, MAX_ERROR_BYTES).await;
                let (status, body) = (response.status().as_u16(), String::from_utf8_lossy(&body));
                if matches!(status, 400 | 422) && request.drop_addition_named_in(&body) {
                    continue;
                }
                Fault::of_status(status, response.headers(), &body, request.pictures)
            }
            Err(fault) => fault,
        };
        let wait = match fault.failure.retry_after {
            _ if fault.nature == Nature::Lasting => None,
            Some(told) => Some(told).filter(|_| waits < MAX_WAITS),
            // Letta's own retries show as events, and it drops pictures from a request that is too large.
            None if ticket.failures() < LETTA_RETRIES => return Err((fault, true)),
            None => BACKOFF.get(waits).copied(),
        };
        let Some(wait) = wait.filter(|wait| waited.saturating_add(*wait) <= MAX_WAITING) else {
            return Err((fault, false));
        };
        tracing::info!(
            provider = target.upstream.known.id,
            ?wait,
            "waiting to ask the model again"
        );
        sleep(wait).await;
        (waits, waited) = (waits + 1, waited + wait);
    }
}

/// What is at fault if a request overflows the model's context.
enum Suspect {
    History,
    Input,
    /// Only asking again without the history can tell.
    InputOrHistory(Box<Target>, Bytes),
}

impl Suspect {
    /// Blames the turn's input for an overflow if the provider refuses it even by itself.
    async fn examine(&self, fault: &mut Fault, format: Format, ticket: &Ticket) {
        let is_input = match self {
            _ if !fault.is_overflow() => false,
            Self::History => false,
            Self::Input => true,
            Self::InputOrHistory(target, body) => {
                let trial = timeout(TRIAL_LIMIT, try_input_alone(target, format, body.clone()));
                let refusal = ticket.cancelled.run_until_cancelled(trial).await;
                matches!(refusal, Some(Ok(Some(refusal))) if refusal.is_overflow())
            }
        };
        if is_input {
            fault.blame_input();
        }
    }
}

/// How the request fails without its history. A reply is closed as soon as it begins.
async fn try_input_alone(target: &Target, format: Format, body: Bytes) -> Option<Fault> {
    let body = blocking(move || Ok(request::without_history(format, &body))).await.ok()??;
    let mut response = target.send(body).await.ok()?;
    if !response.status().is_success() {
        let body = read_up_to(&mut response, MAX_ERROR_BYTES).await;
        let (status, body) = (response.status().as_u16(), String::from_utf8_lossy(&body));
        return Some(Fault::of_status(status, response.headers(), &body, Pictures::None));
    }
    let mut reply = Reply::new(format, Default::default());
    while !reply.has_begun() {
        let Some(chunk) = response.chunk().await.ok()? else { return reply.finish().err() };
        if let Some(ended) = reply.push(chunk) {
            return ended.err();
        }
    }
    None
}

/// A reply on its way to Letta. Dropping it closes the provider's request.
struct Stream {
    response: reqwest::Response,
    reply: Reply,
    format: Format,
    ticket: Arc<Ticket>,
    keys: Vec<Secret>,
    suspect: Suspect,
    turn: Option<String>,
    written: Instant,
}

impl Stream {
    /// The next bytes for Letta, and the stream itself unless those were its last.
    async fn next(mut self) -> (Result<Vec<u8>, Infallible>, Option<Self>) {
        loop {
            let chunk = timeout(SILENCE_LIMIT, self.response.chunk());
            let ended = match self.ticket.cancelled.run_until_cancelled(chunk).await {
                Some(Ok(Ok(Some(chunk)))) => self.reply.push(chunk),
                // Whether the connection ended well or not, it is the reply that says if it is whole.
                Some(Ok(_)) => Some(self.reply.finish()),
                Some(Err(_)) => Some(Err(silent())),
                None => Some(Err(cancelled())),
            };
            let mut bytes = self.reply.take_output();
            match ended {
                Some(Ok(())) => {
                    if let Some(turn) = self.turn.take().filter(|_| self.reply.has_calls()) {
                        self.ticket.note_call(turn);
                    }
                    self.ticket.settle(false);
                    // Reading a reply to its end is what lets its connection be used again.
                    tokio::spawn(timeout(Duration::from_secs(1), async move {
                        read_up_to(&mut self.response, MAX_ERROR_BYTES).await
                    }));
                    return (Ok(bytes), None);
                }
                Some(Err(mut fault)) => {
                    // A context that fills during the reply did hold the input.
                    if !self.reply.has_begun() {
                        self.suspect.examine(&mut fault, self.format, &self.ticket).await;
                    }
                    bytes.extend(self.error_event(fault));
                    return (Ok(bytes), None);
                }
                None if !bytes.is_empty() => {}
                None if self.written.elapsed() >= HEARTBEAT => bytes.extend(b":\n\n"),
                None => continue,
            }
            self.written = Instant::now();
            return (Ok(bytes), Some(self));
        }
    }

    fn error_event(&self, mut fault: Fault) -> Vec<u8> {
        let letta_tries_again = match fault.failure.kind {
            ModelFailureKind::EmptyReply => self.ticket.failures() < EMPTY_REPLY_RETRIES,
            _ => fault.nature != Nature::Lasting,
        };
        self.ticket.settle(letta_tries_again);
        fault.usage = self.reply.usage().map(Box::new);
        reply::error_event(self.format, &fault.into_text(letta_tries_again, &self.keys))
    }
}

/// Reads a body until it ends, breaks off or has passed `limit`.
async fn read_up_to(response: &mut reqwest::Response, limit: usize) -> Vec<u8> {
    let mut body = Vec::new();
    while body.len() <= limit
        && let Ok(Ok(Some(chunk))) = timeout(SILENCE_LIMIT, response.chunk()).await
    {
        body.extend_from_slice(&chunk);
    }
    body
}

fn silent() -> Fault {
    Fault::passing(format!("the provider sent nothing for {SILENCE_LIMIT:?}"))
}

fn cancelled() -> Fault {
    Fault::lasting("the request was cancelled")
}

fn refuse(status: StatusCode, fault: Fault) -> Response {
    let plain = fault.failure.message.clone();
    error_response(status, &format!("{} {plain}", fault.into_text(false, &[])))
}

fn error_response(status: StatusCode, text: &str) -> Response {
    let body = json!({"error": {"message": text}}).to_string();
    (status, [(header::CONTENT_TYPE, "application/json")], body).into_response()
}
