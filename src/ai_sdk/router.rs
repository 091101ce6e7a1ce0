//! The protocol's routes for axum.

use std::{collections::HashMap, convert::Infallible, sync::Arc, time::Duration};

use axum::{
    Router,
    body::Body,
    extract::{FromRequestParts, Path, Request, State},
    http::{StatusCode, header, request::Parts},
    response::{AppendHeaders, IntoResponse, Response},
    routing::{get, post},
};
use futures::{FutureExt, StreamExt, future::BoxFuture};
use serde_json::Value;

use super::{Access, ChatRequest, ChatStream, Refusal, request::too_large};
use crate::util::threads::blocking;

/// How long a client may be silent in the middle of its body.
const BODY_PATIENCE: Duration = Duration::from_secs(60);

type Authorize = Arc<dyn Fn(Parts, String) -> BoxFuture<'static, Result<Access>> + Send + Sync>;
type Result<T> = std::result::Result<T, Refusal>;

/// The routes that the SDK's client needs, to nest at its `api` path.
///
/// | Route | Does |
/// |---|---|
/// | `POST /` | [`Access::post`] |
/// | `GET /{id}/stream` | [`Access::resume`] |
/// | `POST /{id}/cancel` | [`Access::cancel`] |
/// | `GET /{id}/messages` | [`Access::messages`] |
///
/// `authorize` gets the head of every request and the chat's id, and refuses it or says what this
/// caller may do. Prompts open only while a [renderer](crate::ToolInteractions::connect) is
/// connected, so keep one.
///
/// ```
/// # use letta_agent::{Agent, ai_sdk::{self, Access, Refusal}};
/// # fn example(agent: Agent, signed_in: fn(&axum::http::HeaderMap) -> Option<u64>) -> axum::Router {
/// let chat = ai_sdk::router(move |request, id| {
///     let user = signed_in(&request.headers).ok_or_else(|| Refusal::new(401, "Please sign in."));
///     std::future::ready(user.map(|user| Access::new(&agent, format!("{user}/{id}"))))
/// });
/// axum::Router::new().nest("/api/chat", chat)
/// # }
/// ```
pub fn router<S, F, Fut>(authorize: F) -> Router<S>
where
    S: Clone + Send + Sync + 'static,
    F: Fn(Parts, String) -> Fut + Send + Sync + 'static,
    Fut: Future<Output = std::result::Result<Access, Refusal>> + Send + 'static,
{
    let authorize: Authorize = Arc::new(move |head, id| authorize(head, id).boxed());
    Router::new()
        .route("/", post(send))
        .route("/{chat_id}/stream", get(resume))
        .route("/{chat_id}/cancel", post(cancel))
        .route("/{chat_id}/messages", get(messages))
        .with_state(authorize)
}

async fn send(State(authorize): State<Authorize>, request: Request) -> Result<ChatStream> {
    let (head, body) = request.into_parts();
    // Another site's form can post text with a user's cookies, but not JSON.
    let kind = head.headers.get(header::CONTENT_TYPE).and_then(|kind| kind.to_str().ok());
    let kind = kind.and_then(|kind| kind.split(';').next()).unwrap_or_default();
    if !kind.trim().eq_ignore_ascii_case("application/json") {
        return Err(Refusal::new(415, "The request must be JSON."));
    }
    let body = read(body).await?;
    let request = blocking(move || Ok(ChatRequest::parse(&body))).await??;
    authorize(head, request.id().to_owned()).await?.post(request).await
}

async fn read(body: Body) -> Result<Vec<u8>> {
    let cut_off = || Refusal::new(400, "The request didn't arrive whole.");
    let (mut chunks, mut bytes) = (body.into_data_stream(), Vec::new());
    while let Some(chunk) =
        tokio::time::timeout(BODY_PATIENCE, chunks.next()).await.map_err(|_| cut_off())?
    {
        let chunk = chunk.map_err(|_| cut_off())?;
        if bytes.len() + chunk.len() > ChatRequest::MAX_BYTES {
            return Err(too_large());
        }
        bytes.extend_from_slice(&chunk);
    }
    Ok(bytes)
}

async fn resume(Caller(access): Caller) -> Result<Response> {
    Ok(match access.resume().await? {
        Some(stream) => stream.into_response(),
        None => (StatusCode::NO_CONTENT, [(header::CACHE_CONTROL, "no-store")]).into_response(),
    })
}

async fn cancel(Caller(access): Caller) -> Result<StatusCode> {
    access.cancel().await.map(|()| StatusCode::NO_CONTENT)
}

async fn messages(Caller(access): Caller) -> Result<Response> {
    let messages = Value::from(access.messages().await?);
    let body = blocking(move || Ok(messages.to_string())).await?;
    let headers = [(header::CONTENT_TYPE, "application/json"), (header::CACHE_CONTROL, "no-store")];
    Ok((headers, body).into_response())
}

/// What the host allows in the chat that the path names.
struct Caller(Access);

impl FromRequestParts<Authorize> for Caller {
    type Rejection = Refusal;

    async fn from_request_parts(head: &mut Parts, authorize: &Authorize) -> Result<Self> {
        // The host's own path may have parameters too.
        let all = Path::<HashMap<String, String>>::from_request_parts(head, &()).await;
        let id = all.ok().and_then(|Path(mut all)| all.remove("chat_id"));
        let id = id.ok_or_else(|| Refusal::new(400, "The chat's id is invalid."))?;
        authorize(head.clone(), id).await.map(Self)
    }
}

impl IntoResponse for ChatStream {
    fn into_response(self) -> Response {
        let headers = AppendHeaders(Self::HEADERS.iter().copied());
        (headers, Body::from_stream(self.map(Ok::<_, Infallible>))).into_response()
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let status = StatusCode::from_u16(self.status()).unwrap_or(StatusCode::BAD_REQUEST);
        if let Some(error) = std::error::Error::source(&self).filter(|_| status.is_server_error()) {
            tracing::warn!(%error, "a chat's request failed");
        }
        (status, [(header::X_CONTENT_TYPE_OPTIONS, "nosniff")], self.to_string()).into_response()
    }
}
