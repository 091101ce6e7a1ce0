//! Serves Letta's and the hosts' requests: checks the pass, and hands each to its part of the gateway.

use std::{
    convert::Infallible,
    sync::{Arc, Mutex},
};

use axum::{
    body::{Body, Bytes},
    extract::{Request, State},
    http::{Method, StatusCode, header},
    response::{IntoResponse, Response},
};
use futures::{FutureExt, Stream, StreamExt, stream};
use serde_json::json;
use tokio::time::timeout;

use super::{
    exchange::{Exchange, SILENCE_LIMIT, Target, read_up_to},
    fault::{Fault, Next},
    format::Format,
    memory::Memory,
    reply::{HEARTBEAT, HEARTBEAT_EVERY},
    request::{Original, Variant},
    step, summary,
    upstream::{Upstream, keys_in},
};
use crate::{
    letta::{
        model::probe,
        protocol::detour::{
            CANCEL_PATH, Detour, MEMORY_PATH, PICTURES_PATH, PROBE_PATH, REQUESTS_PATH, WINDOW_PATH,
        },
    },
    types::ids::sha256_hex,
    util::{secret::Secret, sync::lock, threads::blocking},
};

const MAX_REQUEST_BYTES: usize = 128 << 20;
const MAX_LISTING_BYTES: usize = 16 << 20;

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
    pub memory: Arc<Memory>,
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
        relay.memory.tickets.get(Some(ticket)).cancelled.cancel();
        return StatusCode::NO_CONTENT.into_response();
    }

    if let Some(holder) = path.strip_prefix(PICTURES_PATH).filter(|_| head.method == Method::POST) {
        return take_pictures(&relay, holder.to_owned(), body).await.into_response();
    }

    if let Some(ticket) = path.strip_prefix(MEMORY_PATH).filter(|_| head.method == Method::POST) {
        let Ok(memory) = serde_json::from_slice(&read(body).await.unwrap_or_default()) else {
            return refuse(StatusCode::BAD_REQUEST, Fault::lasting("the memory can't be read"));
        };
        relay.memory.tickets.get(Some(ticket)).set_added_memory(memory);
        return StatusCode::NO_CONTENT.into_response();
    }
    if let Some(ticket) = path.strip_prefix(REQUESTS_PATH).filter(|_| head.method == Method::POST) {
        let sent = relay.memory.tickets.get(Some(ticket)).take_sent();
        return blocking(move || Ok(json!(sent).to_string()))
            .await
            .unwrap_or_default()
            .into_response();
    }
    if path == WINDOW_PATH && head.method == Method::POST {
        let name = read(body).await.unwrap_or_default();
        let model = format!("{} {}", detour.provider, String::from_utf8_lossy(&name));
        return json!(relay.memory.lessons.of(&model).reported.window).to_string().into_response();
    }
    let format = Format::of_path(path).filter(|_| head.method == Method::POST);
    let is_listing = LISTINGS.contains(&path) && matches!(head.method, Method::GET | Method::POST);
    let named = |upstream: &&Arc<Upstream>| upstream.known.id == detour.provider;
    let upstream = lock(&relay.upstreams).iter().rfind(named).cloned();
    if let Some(upstream) =
        upstream.as_ref().filter(|_| path == PROBE_PATH && head.method == Method::POST)
    {
        return json!(probe(&upstream.client, upstream.url("v1/models", None)).await.err())
            .to_string()
            .into_response();
    }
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
    let Some(body) = read(body).await else {
        let fault = Fault::too_large("the request", MAX_REQUEST_BYTES);
        return refuse(StatusCode::PAYLOAD_TOO_LARGE, fault);
    };

    let target = Target {
        url: upstream.url(path, head.uri.query()),
        headers: upstream.headers(head.headers),
        method: head.method,
        upstream,
    };
    let memory = Arc::clone(&relay.memory);
    let Some(format) = format else {
        return list(target, memory, body).await.unwrap_or(StatusCode::BAD_GATEWAY.into_response());
    };
    let (provider, is_for_ollama) = (target.upstream.known.id, target.upstream.is_ollama());
    let original = Original { format, body, provider, path: path.to_owned(), is_for_ollama };
    complete(Exchange { target, original, memory }).await
}

async fn read(body: Body) -> Option<Bytes> {
    timeout(SILENCE_LIMIT, axum::body::to_bytes(body, MAX_REQUEST_BYTES)).await.ok()?.ok()
}

async fn take_pictures(relay: &Relay, holder: String, body: Body) -> StatusCode {
    let (body, memory) = (read(body).await.unwrap_or_default(), Arc::clone(&relay.memory));
    let keep = move || Ok(serde_json::from_slice(&body).map(|it| memory.pictures.put(holder, it)));
    match blocking(keep).await {
        Ok(Ok(())) => StatusCode::NO_CONTENT,
        _ => StatusCode::BAD_REQUEST,
    }
}

async fn list(target: Target, memory: Arc<Memory>, body: Bytes) -> Option<Response> {
    let mut response = target.send(target.headers.clone(), body).await.ok()?;
    let body = read_up_to(&mut response, MAX_LISTING_BYTES).await;
    if body.len() > MAX_LISTING_BYTES {
        return None;
    }
    let body = blocking(move || {
        memory.lessons.read_list(target.upstream.known.id, &body);
        Ok(body)
    });
    Some(([(header::CONTENT_TYPE, "application/json")], body.await.ok()?).into_response())
}

/// Relays one request to a model.
async fn complete(exchange: Exchange) -> Response {
    let mut request = match exchange.build(&Variant::default()).await {
        Ok(request) => request,
        Err(fault) => return refuse(StatusCode::BAD_REQUEST, fault),
    };
    let (ticket, keys) = (Arc::clone(&request.ticket), keys_in(&exchange.target.headers));
    if let Some(wanted) = request.summary.take() {
        let answer = summary::answer(exchange, wanted);
        let answer = ticket.cancelled.clone().run_until_cancelled_owned(answer).boxed();
        return events(stream::unfold(Some(answer), |answer| async {
            let mut answer = answer?;
            match timeout(HEARTBEAT_EVERY, &mut answer).await {
                Ok(bytes) => Some((bytes?, None)),
                Err(_) => Some((HEARTBEAT.to_vec(), Some(answer))),
            }
        }));
    }

    let begun =
        ticket.cancelled.run_until_cancelled(Box::pin(step::begin(exchange, request))).await;
    match begun.unwrap_or_else(|| Err(Fault::cancelled())) {
        Ok(reply) => {
            events(stream::unfold(Some(reply), |reply| async { Some(reply?.next().await) }))
        }
        Err(fault) => {
            ticket.settle(Some(fault.next));
            // The provider's own status is in the report. This one only steers Letta.
            let status = match fault.next {
                Next::TryAgain => StatusCode::SERVICE_UNAVAILABLE,
                Next::Fail | Next::Compact => StatusCode::BAD_REQUEST,
            };
            error_response(status, &fault.into_text(&keys))
        }
    }
}

fn events(chunks: impl Stream<Item = Vec<u8>> + Send + 'static) -> Response {
    let body = Body::from_stream(chunks.map(Ok::<_, Infallible>));
    ([(header::CONTENT_TYPE, "text/event-stream")], body).into_response()
}

fn refuse(status: StatusCode, fault: Fault) -> Response {
    let plain = fault.failure.message.clone();
    error_response(status, &format!("{} {plain}", fault.into_text(&[])))
}

fn error_response(status: StatusCode, text: &str) -> Response {
    let body = json!({"error": {"message": text}}).to_string();
    (status, [(header::CONTENT_TYPE, "application/json")], body).into_response()
}
