//! A page for whoever is on call, as an axum router. The [manual](crate::guide::operating#the-console) says
//! what it shows and does.
//!
//! It is built on the crate's public API alone, so its source also shows how to make one of your own.

mod actions;
mod conversations;
mod export;
mod memory;
mod overview;
mod tenants;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use axum::{
    Json, Router,
    extract::{FromRequest, Request, State},
    http::{HeaderMap, StatusCode, header, request::Parts},
    response::{IntoResponse, Response},
    routing::get,
};
use futures::{FutureExt, TryFutureExt, future::BoxFuture};
use serde::Deserialize;
use serde_json::json;

use crate::{Agent, AgentDefinition, Conversation, Error, ErrorKind, Result, Runtime};

const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; \
    img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
    require-trusted-types-for 'script'";
/// They are one script, since a module can't import another by a query alone.
const SCRIPT: &str = concat!(
    include_str!("page/shared.js"),
    include_str!("page/overview.js"),
    include_str!("page/tenants.js"),
    include_str!("page/conversation.js"),
    include_str!("page/memory.js"),
    include_str!("page/main.js"),
);
/// How long a client may take over its body.
const BODY_PATIENCE: Duration = Duration::from_secs(30);

/// Who a caller is, and what they may do.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Operator {
    name: String,
    may_act: bool,
}

impl Operator {
    /// They may look at everything, all tenants' conversations included, and change nothing.
    pub fn viewer(name: impl Into<String>) -> Self {
        Self { name: name.into(), may_act: false }
    }

    /// They may also act. The name, of 1 to 256 bytes, goes into the audit trail and into their decisions.
    pub fn admin(name: impl Into<String>) -> Self {
        Self { name: name.into(), may_act: true }
    }
}

type Authorize = Box<dyn Fn(Parts) -> BoxFuture<'static, Result<Operator, Response>> + Send + Sync>;

struct Console {
    runtime: Runtime,
    definitions: BTreeMap<String, AgentDefinition>,
    authorize: Authorize,
}

/// The console, to nest under any path.
///
/// `definitions` are those that this runtime runs, with the ones that they use as tools: a call that an
/// operator approves runs by its definition here. The agents of others are listed, and can't be opened.
///
/// `authorize` gets the head of every request. It says who the caller is, or gives the response that turns
/// them away, such as a redirect to your login. If it lets callers in for being on loopback, have it check the
/// `Host` header too, or another site could point a name of its own there.
///
/// ```
/// # use axum::http::{HeaderMap, StatusCode};
/// # use letta_agent::{AgentDefinition, Runtime, console::{self, Operator}};
/// # fn example(runtime: Runtime, desk: AgentDefinition, staff: fn(&HeaderMap) -> Option<String>) -> axum::Router {
/// let console = console::router(&runtime, [desk], move |request| async move {
///     staff(&request.headers).map(Operator::admin).ok_or(StatusCode::FORBIDDEN)
/// });
/// axum::Router::new().nest("/ops", console)
/// # }
/// ```
pub fn router<S, F, Fut, R>(
    runtime: &Runtime,
    definitions: impl IntoIterator<Item = AgentDefinition>,
    authorize: F,
) -> Router<S>
where
    S: Clone + Send + Sync + 'static,
    F: Fn(Parts) -> Fut + Send + Sync + 'static,
    Fut: Future<Output = Result<Operator, R>> + Send + 'static,
    R: IntoResponse + 'static,
{
    let console = Console {
        runtime: runtime.clone(),
        definitions: definitions.into_iter().map(|it| (it.id().to_owned(), it)).collect(),
        authorize: Box::new(move |head| authorize(head).map_err(R::into_response).boxed()),
    };
    // With one route, the page needn't know its own path, which a proxy may change.
    Router::new().route("/", get(serve).post(serve)).with_state(Arc::new(console))
}

async fn serve(State(console): State<Arc<Console>>, request: Request) -> Response {
    let (head, body) = request.into_parts();
    let operator = match (console.authorize)(head.clone()).await {
        Ok(operator) => operator,
        Err(refusal) => return refusal,
    };
    let file = |kind, text: &'static str| ([(header::CONTENT_TYPE, kind)], text).into_response();
    let response = match (head.method.is_safe(), head.uri.query()) {
        (true, Some("file=page.js")) => file("text/javascript; charset=utf-8", SCRIPT),
        (true, Some("file=page.css")) => {
            file("text/css; charset=utf-8", include_str!("page/page.css"))
        }
        (true, _) => file("text/html; charset=utf-8", include_str!("page/index.html")),
        _ if !is_from_own_page(&head.headers) => {
            (StatusCode::FORBIDDEN, "Only the console's own page may call it.").into_response()
        }
        _ => {
            let read = Json::from_request(Request::from_parts(head, body), &());
            match tokio::time::timeout(BODY_PATIENCE, read).await {
                Ok(Ok(Json(ask))) => answer(console, operator, ask).await.unwrap_or_else(refuse),
                Ok(Err(rejection)) => rejection.into_response(),
                Err(_) => StatusCode::REQUEST_TIMEOUT.into_response(),
            }
        }
    };
    let policies = [
        (header::CONTENT_SECURITY_POLICY, POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::REFERRER_POLICY, "same-origin"),
        (header::CACHE_CONTROL, "no-store"),
    ];
    (policies, response).into_response()
}

/// A browser says where a request comes from. This holds even if the host lets other sites post JSON.
fn is_from_own_page(headers: &HeaderMap) -> bool {
    let get = |name| headers.get(name).map(|value| value.to_str().unwrap_or_default());
    match (get("sec-fetch-site"), get("origin")) {
        (Some(site), _) => site == "same-origin",
        // Over plain HTTP, only loopback gets the first header.
        (None, Some(origin)) => {
            origin.split_once("://").is_some_and(|(_, host)| Some(host) == get("host"))
        }
        (None, None) => true,
    }
}

/// What the page posts. Reads are posted too, which keeps tenants' keys out of access logs.
#[derive(Deserialize)]
#[serde(tag = "ask", rename_all = "snake_case")]
enum Ask {
    Operator,
    Overview { after: BTreeMap<String, String> },
    Tenants { query: String, after: Option<String> },
    Conversations { place: Place, query: String, skip: usize },
    Turns { place: Place, skip: usize, around: Option<String> },
    Requests { place: Place, turn: String },
    Notes { place: Place },
    Versions { place: Place, path: String, skip: usize },
    Search { place: Place, query: String },
    Act { place: Place, key: String, action: actions::Kind },
}

async fn answer(console: Arc<Console>, operator: Operator, ask: Ask) -> Result<Response> {
    let value = match ask {
        Ask::Operator => json!({"name": operator.name, "may_act": operator.may_act}),
        Ask::Overview { after } => overview::read(&console.runtime, &after).await,
        Ask::Tenants { query, after } => tenants::list(&console, &query, after).await?,
        Ask::Conversations { place, query, skip } => {
            conversations::list(&console.agent(&place).await?, &query, skip).await?
        }
        Ask::Turns { place, skip, around } => {
            conversations::turns(&console.conversation(&place).await?, skip, around).await?
        }
        Ask::Requests { place, turn } => {
            json!(console.conversation(&place).await?.requests(turn).await?)
        }
        Ask::Notes { place } => memory::notes(&console.memory(&place).await?).await?,
        Ask::Versions { place, path, skip } => {
            memory::versions(&console.memory(&place).await?, &path, skip).await?
        }
        Ask::Search { place, query } => {
            memory::search(&console.agent(&place).await?, query).await?
        }
        Ask::Act { .. } if !operator.may_act => {
            return Ok((StatusCode::FORBIDDEN, "You may only look.").into_response());
        }
        Ask::Act { place, key, action } => {
            return actions::take(console, operator, place, key, action).boxed().await;
        }
    };
    Ok(Json(value).into_response())
}

/// An operator gets the whole message, as a host does.
fn refuse(error: Error) -> Response {
    let status = match error.kind() {
        ErrorKind::InvalidInput | ErrorKind::InvalidResponse => StatusCode::BAD_REQUEST,
        ErrorKind::NotFound | ErrorKind::AgentMissing => StatusCode::NOT_FOUND,
        ErrorKind::Busy
        | ErrorKind::KeyConflict
        | ErrorKind::AlreadyExists
        | ErrorKind::Archived => StatusCode::CONFLICT,
        _ => StatusCode::SERVICE_UNAVAILABLE,
    };
    (status, error.to_string()).into_response()
}

fn gone(what: &str) -> Error {
    Error::new(ErrorKind::NotFound, format!("that {what} is no longer there"))
}

/// An agent, and perhaps one of its conversations.
#[derive(Deserialize)]
struct Place {
    agent: String,
    tenant: Option<String>,
    conversation: Option<String>,
}

impl Console {
    async fn agent(&self, place: &Place) -> Result<Agent> {
        let definition = self.definitions.get(&place.agent).cloned().ok_or_else(|| {
            let message = format!(
                "the console lacks the definition {:?}; give it to `console::router`",
                place.agent
            );
            Error::new(ErrorKind::NotFound, message)
        })?;
        self.runtime
            .open_existing(definition, place.tenant.as_deref())
            .await?
            .ok_or_else(|| gone("agent"))
    }

    async fn conversation(&self, place: &Place) -> Result<Conversation> {
        let key = place.conversation.as_deref().unwrap_or_default();
        self.agent(place).await?.peek_conversation(key).await?.ok_or_else(|| gone("conversation"))
    }

    async fn memory(&self, place: &Place) -> Result<crate::Memory> {
        match place.conversation {
            Some(_) => Ok(self.conversation(place).await?.memory()),
            None => Ok(self.agent(place).await?.memory().clone()),
        }
    }
}
