//! The routes. Turns and prompts live in the runtime, so no request or page has anything to lose.

use std::{collections::HashMap, io, path::PathBuf, sync::Arc};

use axum::{
    Json, Router,
    extract::{DefaultBodyLimit, FromRequestParts, Path, Query, Request, State},
    http::{StatusCode, header, request::Parts},
    middleware::{self, Next},
    response::{IntoResponse, Response, Sse, sse},
    routing::{get, post},
};
use futures::{FutureExt, StreamExt};
use letta_agent::{
    Agent, Conversation, Error, ErrorKind, Image, Input, InteractionResponse, Prompts, Runtime,
    ToolInteractions, Turn,
};
use serde::Deserialize;
use serde_json::json;

/// A turn's 10 MiB of images as base64, and its text.
const MAX_BODY: usize = 16 * 1024 * 1024;
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; \
    img-src 'self' data:; connect-src 'self'; base-uri 'none'; form-action 'none'; \
    frame-ancestors 'none'; require-trusted-types-for 'script'";

struct App {
    agent: Agent,
    interactions: ToolInteractions,
    /// Transcripts hold only an image's hash, so the host keeps the bytes under that name.
    uploads: PathBuf,
    /// Held and never read: prompts then stay open until a request answers them.
    _renderer: Prompts,
}

type Shared = State<Arc<App>>;
type Result<T> = std::result::Result<T, Refusal>;

pub fn router(runtime: &Runtime, agent: Agent, uploads: PathBuf) -> anyhow::Result<Router> {
    std::fs::create_dir_all(&uploads)?;
    let interactions = runtime.interactions().clone();
    let app = App { agent, uploads, _renderer: interactions.connect()?, interactions };
    let file = |kind, text: &'static str| get(([(header::CONTENT_TYPE, kind)], text));
    Ok(Router::new()
        .route("/", file("text/html; charset=utf-8", include_str!("index.html")))
        .route("/page.css", file("text/css", include_str!("page.css")))
        .route("/page.js", file("text/javascript", include_str!("page.js")))
        .route("/api/conversations", get(list))
        .route("/api/conversations/{chat}", get(show).put(name))
        .route("/api/conversations/{chat}/turns", post(send))
        .route("/api/conversations/{chat}/turns/{turn}/events", get(events))
        .route("/api/conversations/{chat}/turns/{turn}/stop", post(stop))
        .route("/api/conversations/{chat}/responses", post(respond))
        .route("/api/images/{sha256}", get(image))
        .route("/api/search", get(search))
        .layer(DefaultBodyLimit::max(MAX_BODY))
        .layer(middleware::from_fn(guard))
        .with_state(Arc::new(app)))
}

async fn list(State(app): Shared) -> Result<impl IntoResponse> {
    let conversations = app.agent.conversations().await?;
    Ok(Json(json!({"conversations": conversations, "prompts": app.interactions.open_requests()})))
}

#[derive(Deserialize)]
struct Naming {
    title: String,
}

/// Creates the conversation, or renames it.
async fn name(State(app): Shared, Path(key): Path<String>, body: Json<Naming>) -> Result<()> {
    Ok(app.agent.conversation(key).await?.rename(&body.title).await?)
}

async fn show(Chat(chat): Chat) -> Result<impl IntoResponse> {
    // In this order, a turn that ends between the two reads is in both lists and not in neither.
    let active = chat.active_turns().await?;
    let recorded = chat.transcript().await?.unwrap_or_default().turns;
    let active: Vec<_> = active.iter().map(summary).collect();
    Ok(Json(json!({"recorded": recorded, "active": active})))
}

#[derive(Deserialize)]
struct Said {
    /// Made by the page, so that a repeated request is the same turn.
    key: String,
    text: String,
    /// As `data:` URLs.
    #[serde(default)]
    images: Vec<String>,
}

async fn send(State(app): Shared, Chat(chat): Chat, said: Json<Said>) -> Result<impl IntoResponse> {
    let mut input = Input::text(&said.text).key(&said.key);
    for url in &said.images {
        let image = Image::from_data_url(url)?;
        keep(&app, &image).await?;
        input = input.with_image(image);
    }
    Ok((StatusCode::ACCEPTED, Json(summary(&chat.send(input).await?))))
}

/// Renamed into place, so that a repeated request never shows a reader half a file.
async fn keep(app: &App, image: &Image) -> io::Result<()> {
    let partial = app.uploads.join(format!("{}.partial", uuid::Uuid::new_v4()));
    tokio::fs::write(&partial, image.bytes()).await?;
    tokio::fs::rename(partial, app.uploads.join(image.sha256())).await
}

fn summary(turn: &Turn) -> serde_json::Value {
    json!({"key": turn.key(), "messages": Vec::from_iter(turn.input())})
}

/// The turn's events from its start, whenever the page joins, and then its outcome.
async fn events(Joined(turn): Joined) -> impl IntoResponse {
    let end = turn.outcome().map(|end| sse::Event::default().event("outcome").json_data(end));
    let events = turn.map(|event| sse::Event::default().json_data(event));
    Sse::new(events.chain(end.into_stream())).keep_alive(sse::KeepAlive::default())
}

async fn stop(Joined(turn): Joined) -> impl IntoResponse {
    Json(turn.cancel().await)
}

async fn respond(Chat(chat): Chat, Json(response): Json<InteractionResponse>) -> Result<()> {
    Ok(chat.respond(response).await?)
}

async fn image(State(app): Shared, Path(sha256): Path<String>) -> Result<impl IntoResponse> {
    if !sha256.bytes().all(|byte| byte.is_ascii_hexdigit()) {
        return Err(missing("image"));
    }
    let image = Image::from_file(app.uploads.join(sha256)).await.map_err(|_| missing("image"))?;
    Ok(([(header::CONTENT_TYPE, image.media_type())], image.bytes().to_vec()))
}

#[derive(Deserialize)]
struct Searching {
    q: String,
}

async fn search(State(app): Shared, query: Query<Searching>) -> Result<impl IntoResponse> {
    Ok(Json(app.agent.search(&query.q).await?))
}

/// The conversation that the path names. A service with users checks here whose it is.
struct Chat(Conversation);

impl FromRequestParts<Arc<App>> for Chat {
    type Rejection = Refusal;

    async fn from_request_parts(parts: &mut Parts, app: &Arc<App>) -> Result<Self> {
        let found = app.agent.find_conversation(parameter(parts, "chat").await?).await?;
        found.map(Self).ok_or_else(|| missing("conversation"))
    }
}

/// The turn that the path names, whether it is queued, running or ended.
struct Joined(Turn);

impl FromRequestParts<Arc<App>> for Joined {
    type Rejection = Refusal;

    async fn from_request_parts(parts: &mut Parts, app: &Arc<App>) -> Result<Self> {
        let Chat(chat) = Chat::from_request_parts(parts, app).await?;
        let found = chat.turn(&parameter(parts, "turn").await?).await?;
        found.map(Self).ok_or_else(|| missing("turn"))
    }
}

async fn parameter(parts: &mut Parts, name: &str) -> Result<String> {
    let all = Path::<HashMap<String, String>>::from_request_parts(parts, &()).await;
    all.ok().and_then(|mut all| all.remove(name)).ok_or_else(|| missing("path"))
}

/// Keeps other sites out. They can aim a browser at loopback, or point a name of their own at it.
async fn guard(request: Request, next: Next) -> Response {
    let (headers, path) = (request.headers(), request.uri().path());
    let get = |name| headers.get(name).map(|value| value.to_str().unwrap_or_default());
    let host = get("host").unwrap_or_default();
    let name = host.rsplit_once(':').map_or(host, |(name, _port)| name);
    let allowed = matches!(name, "127.0.0.1" | "localhost")
        && get("origin").is_none_or(|origin| origin.strip_prefix("http://") == Some(host))
        // An image or a script tag sends no origin. A link to the page itself is fine.
        && (path == "/"
            || matches!(get("sec-fetch-site"), None | Some("same-origin" | "none")));
    if !allowed {
        return (StatusCode::FORBIDDEN, "only this server's own page may call it").into_response();
    }
    let policies = [
        (header::CONTENT_SECURITY_POLICY, POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::CACHE_CONTROL, "no-store"),
    ];
    (policies, next.run(request).await).into_response()
}

/// The crate's error as JSON, with a fitting status.
struct Refusal(Error);

fn missing(what: &str) -> Refusal {
    Refusal(Error::new(ErrorKind::NotFound, format!("there is no such {what}")))
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        Self(error)
    }
}

impl From<io::Error> for Refusal {
    fn from(error: io::Error) -> Self {
        Self(Error::new(ErrorKind::Store, format!("can't keep the upload: {error}")))
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let status = match self.0.kind() {
            ErrorKind::NotFound => StatusCode::NOT_FOUND,
            ErrorKind::KeyConflict | ErrorKind::Archived => StatusCode::CONFLICT,
            ErrorKind::InvalidInput | ErrorKind::InvalidResponse => StatusCode::BAD_REQUEST,
            kind if kind.code().starts_with("image") => StatusCode::BAD_REQUEST,
            _ if self.0.is_retryable() => StatusCode::SERVICE_UNAVAILABLE,
            _ => StatusCode::INTERNAL_SERVER_ERROR,
        };
        (status, Json(self.0)).into_response()
    }
}
