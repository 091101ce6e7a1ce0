//! The routes. Turns and prompts live in the runtime, so no request or page has anything to lose.
//!
//! Messages, edits and regenerations go to `/api/chat`, which also serves any `useChat` page.

use std::{future::ready, io, path::PathBuf, sync::Arc};

use axum::{
    Json, Router,
    body::Bytes,
    extract::{DefaultBodyLimit, FromRequestParts, Path, Query, Request, State, WebSocketUpgrade},
    http::{StatusCode, header, request::Parts},
    middleware::{self, Next},
    response::{IntoResponse, Response},
    routing::{get, post, put},
};
use letta_agent::{
    Agent, Conversation, Image, InteractionResponse, Prompts, Runtime,
    ai_sdk::{self, Access, Refusal},
};
use serde::Deserialize;

use super::live;

/// More than an image may have, so that the crate's own check is the one that speaks.
const MAX_BODY: usize = 8 * 1024 * 1024;
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; \
    img-src 'self' data:; connect-src 'self'; base-uri 'none'; form-action 'none'; \
    frame-ancestors 'none'; require-trusted-types-for 'script'";

struct App {
    agent: Agent,
    /// Transcripts hold only an image's hash, so the host keeps the bytes under that name.
    uploads: PathBuf,
    /// Held and never read: prompts then stay open until a request answers them.
    _renderer: Prompts,
}

type Shared = State<Arc<App>>;
/// A refusal is a status and a sentence that is fit for a customer.
type Result<T> = std::result::Result<T, Refusal>;

pub fn router(runtime: &Runtime, agent: Agent, uploads: PathBuf) -> anyhow::Result<Router> {
    std::fs::create_dir_all(&uploads)?;
    let app = App { agent: agent.clone(), uploads, _renderer: runtime.interactions().connect()? };
    // This desk has one user. A service checks here who calls, and lets only its staff approve.
    let chat = ai_sdk::router(move |_, id| ready(Ok(Access::new(&agent, id).may_approve(true))));
    let file = |kind, text: &'static str| get(([(header::CONTENT_TYPE, kind)], text));
    Ok(Router::new()
        .route("/", file("text/html; charset=utf-8", include_str!("index.html")))
        .route("/page.css", file("text/css", include_str!("page.css")))
        .route("/page.js", file("text/javascript", include_str!("page.js")))
        .route("/turns.js", file("text/javascript", include_str!("turns.js")))
        .route("/composer.js", file("text/javascript", include_str!("composer.js")))
        .route("/shared.js", file("text/javascript", include_str!("shared.js")))
        .nest("/api/chat", chat)
        .route("/api/live", get(watch))
        .route("/api/title", put(rename))
        .route("/api/stop", post(stop))
        .route("/api/responses", post(respond))
        .route("/api/images", post(upload))
        .route("/api/images/{sha256}", get(image))
        .route("/api/search", get(search))
        .layer(DefaultBodyLimit::max(MAX_BODY))
        .layer(middleware::from_fn(guard))
        .with_state(Arc::new(app)))
}

/// A conversation's key travels in the query, where no text has a meaning of its own, as `..` has
/// in a path.
#[derive(Deserialize)]
struct Named {
    chat: String,
}

/// It is a WebSocket because a browser allows a site six HTTP streams, across all its tabs.
async fn watch(State(app): Shared, Query(named): Query<Named>, up: WebSocketUpgrade) -> Response {
    let agent = app.agent.clone();
    up.max_message_size(1024).on_upgrade(|socket| live::serve(socket, agent, named.chat))
}

async fn rename(Chat(chat): Chat, Json(title): Json<String>) -> Result<()> {
    Ok(chat.rename(&title).await?)
}

/// Stops one turn, and leaves those that are queued behind it.
async fn stop(Chat(chat): Chat, Json(key): Json<String>) -> Result<()> {
    chat.turn(key).await?.ok_or_else(|| missing("message"))?.cancel().await;
    Ok(())
}

async fn respond(Chat(chat): Chat, Json(response): Json<InteractionResponse>) -> Result<()> {
    Ok(chat.respond(response).await?)
}

/// An image is kept from the moment that it is attached, so a draft needs only its hash.
async fn upload(State(app): Shared, body: Bytes) -> Result<String> {
    let keep = move || {
        let image = Image::from_bytes(body)?;
        // Renamed into place, so that a reader never gets half a file.
        let partial = app.uploads.join(format!("{}.partial", uuid::Uuid::new_v4()));
        std::fs::write(&partial, image.bytes()).map_err(not_kept)?;
        std::fs::rename(partial, app.uploads.join(image.sha256())).map_err(not_kept)?;
        Ok(image.sha256().to_owned())
    };
    tokio::task::spawn_blocking(keep).await.map_err(|error| not_kept(error.into()))?
}

fn not_kept(error: io::Error) -> Refusal {
    eprintln!("can't keep an upload: {error}");
    Refusal::new(500, "That image couldn't be saved. Please try again.")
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

/// The conversation that the query names. A service with users checks here, and in `watch`, whose
/// it is.
struct Chat(Conversation);

impl FromRequestParts<Arc<App>> for Chat {
    type Rejection = Refusal;

    async fn from_request_parts(parts: &mut Parts, app: &Arc<App>) -> Result<Self> {
        let named =
            Query::<Named>::try_from_uri(&parts.uri).map_err(|_| missing("conversation"))?;
        let found = app.agent.find_conversation(&named.chat).await?;
        found.map(Self).ok_or_else(|| missing("conversation"))
    }
}

fn missing(what: &str) -> Refusal {
    Refusal::new(404, format!("That {what} is no longer there."))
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
