use std::{
    collections::VecDeque,
    fmt, io,
    net::SocketAddr,
    sync::{Arc, Mutex},
    time::Duration,
};

use axum::{
    Json, Router,
    body::{Body, Bytes},
    extract::{DefaultBodyLimit, State},
    http::{HeaderMap, StatusCode, Uri, header},
    response::{IntoResponse, Response},
    serve::ListenerExt,
};
use futures::{StreamExt, stream};
use serde_json::json;
use tokio::net::TcpListener;
use tokio_util::sync::{CancellationToken, DropGuard};

use super::{
    ModelRequest, Reply,
    reply::{End, Step},
    stream as wire,
};
use crate::{
    gateway::{TRIAL_HEADER, WITHOUT_HISTORY, format::Format, wording},
    letta::provider::Provider,
    types::error::{Error, ErrorKind, Result},
    util::sync::lock,
};

const MODEL_IDS: [&str; 2] = ["scripted", "scripted-2"];
const KEY: &str = "sk-scripted";

/// A model server on loopback that answers from a script and logs its requests.
///
/// It speaks OpenAI's chat completions, Anthropic's messages, OpenAI's Responses and Gemini's own
/// format, below any path.
///
/// Clones share the server, which stops when the last one is dropped.
#[derive(Clone)]
pub struct ScriptedModel {
    address: SocketAddr,
    script: Arc<Script>,
    _stop: Arc<DropGuard>,
}

struct Script {
    queue: Mutex<VecDeque<Reply>>,
    otherwise: Box<dyn Fn(&ModelRequest) -> Reply + Send + Sync>,
    requests: Mutex<Vec<ModelRequest>>,
    /// The last reply, if it was a queued one that refused its request.
    refusal: Mutex<Option<Reply>>,
}

impl ScriptedModel {
    /// The model's name, for a definition.
    pub const MODEL: &str = "openai-compatible/scripted";
    /// Another name with the same script, to test a change of model.
    pub const OTHER_MODEL: &str = "openai-compatible/scripted-2";
    /// Its name through [`vision_provider`](Self::vision_provider).
    pub const VISION_MODEL: &str = "lmstudio/scripted";

    /// Its name through [`anthropic_provider`](Self::anthropic_provider).
    pub const ANTHROPIC_MODEL: &str = "anthropic/claude-haiku-4-5";
    /// Its name through [`openai_provider`](Self::openai_provider).
    pub const OPENAI_MODEL: &str = "openai/gpt-4.1";
    /// Its name through [`google_provider`](Self::google_provider).
    pub const GOOGLE_MODEL: &str = "google/gemini-3-flash-preview";

    /// Starts a model that answers each request with what `script` returns.
    pub async fn start(
        script: impl Fn(&ModelRequest) -> Reply + Send + Sync + 'static,
    ) -> Result<Self> {
        let failed = |error: io::Error| {
            Error::new(
                ErrorKind::StartFailed,
                format!("the scripted model can't listen on loopback: {error}"),
            )
        };
        let listener = TcpListener::bind("127.0.0.1:0").await.map_err(failed)?;
        let address = listener.local_addr().map_err(failed)?;
        let script = Arc::new(Script {
            queue: Mutex::default(),
            otherwise: Box::new(script),
            requests: Mutex::default(),
            refusal: Mutex::default(),
        });
        let app = Router::new()
            .fallback(serve)
            .layer(DefaultBodyLimit::disable())
            .with_state(Arc::clone(&script));
        let listener = listener.tap_io(|socket| drop(socket.set_nodelay(true)));
        let stop = CancellationToken::new();
        // Unlike dropping the listener, this also closes connections that are kept alive.
        let server =
            axum::serve(listener, app).with_graceful_shutdown(stop.clone().cancelled_owned());
        tokio::spawn(server.into_future());
        Ok(Self { address, script, _stop: Arc::new(stop.drop_guard()) })
    }

    /// Starts a model that gives these replies in order, and an error once they run out.
    pub async fn with_replies(replies: impl IntoIterator<Item = Reply>) -> Result<Self> {
        let model =
            Self::start(|_| Reply::error(400, "the scripted model has no reply left")).await?;
        model.push(replies);
        Ok(model)
    }

    /// Queues replies for the next requests, ahead of the script.
    ///
    /// After a refusal, the [gateway](crate::guide::models#the-gateway) tries the request in other forms. A queued
    /// refusal answers those too, and they aren't logged, so it fails one turn. One that says
    /// that the context is full is about the history, and so brings a compaction.
    pub fn push(&self, replies: impl IntoIterator<Item = Reply>) {
        lock(&self.script.queue).extend(replies);
    }

    /// Its URL, up to and with `/v1`.
    pub fn base_url(&self) -> String {
        format!("http://{}/v1", self.address)
    }

    /// The provider of [`MODEL`](Self::MODEL).
    pub fn provider(&self) -> Provider {
        Provider::openai_compatible(self.base_url())
    }

    /// The provider of [`VISION_MODEL`](Self::VISION_MODEL), through which Letta passes images.
    pub fn vision_provider(&self) -> Provider {
        Provider::lm_studio(self.base_url())
    }

    /// The provider of [`ANTHROPIC_MODEL`](Self::ANTHROPIC_MODEL), which speaks Anthropic's messages.
    pub fn anthropic_provider(&self) -> Provider {
        Provider::new("anthropic").base_url(format!("http://{}", self.address)).api_key(KEY)
    }

    /// The provider of [`OPENAI_MODEL`](Self::OPENAI_MODEL), which speaks OpenAI's Responses.
    pub fn openai_provider(&self) -> Provider {
        Provider::new("openai").base_url(self.base_url()).api_key(KEY)
    }

    /// The provider of [`GOOGLE_MODEL`](Self::GOOGLE_MODEL), which speaks Gemini's own format.
    ///
    /// As Google does, it sends no call whose arguments aren't JSON, and ends such a reply with
    /// `MALFORMED_FUNCTION_CALL`. It has no mark for a refusal, which is a reply that `SAFETY` stopped.
    pub fn google_provider(&self) -> Provider {
        Provider::new("google").base_url(format!("http://{}/v1beta", self.address)).api_key(KEY)
    }

    /// The requests so far, oldest first.
    pub fn requests(&self) -> Vec<ModelRequest> {
        lock(&self.script.requests).clone()
    }

    /// Like [`requests`](Self::requests), but empties the log, which otherwise keeps growing.
    pub fn take_requests(&self) -> Vec<ModelRequest> {
        std::mem::take(&mut lock(&self.script.requests))
    }
}

async fn serve(
    State(script): State<Arc<Script>>,
    uri: Uri,
    headers: HeaderMap,
    body: Bytes,
) -> Response {
    let path = uri.path();
    if path.ends_with("/models") {
        return Json(json!({"data": MODEL_IDS.map(|id| json!({"id": id, "type": "vlm"}))}))
            .into_response();
    }
    let format = path.match_indices('/').find_map(|(at, _)| Format::of_path(path.get(at + 1..)?));
    let (Some(format), Ok(body)) = (format, serde_json::from_slice(&body)) else {
        return StatusCode::NOT_FOUND.into_response();
    };
    let is_trial = headers.contains_key(TRIAL_HEADER);
    if let Some(refusal) = lock(&script.refusal).clone().filter(|_| is_trial) {
        let is_overflow = refusal.failure.as_ref().is_some_and(|(_, it)| wording::is_overflow(it));
        let fits = is_overflow && headers.get(TRIAL_HEADER).is_some_and(|it| it == WITHOUT_HISTORY);
        return respond(format, if fits { Reply::text("ok") } else { refusal });
    }
    let request = ModelRequest::new(path, headers, body);
    lock(&script.requests).push(request.clone());
    let queued = (!is_trial).then(|| lock(&script.queue).pop_front()).flatten();
    if !is_trial {
        *lock(&script.refusal) = queued.clone().filter(Reply::may_refuse);
    }
    respond(format, queued.unwrap_or_else(|| (script.otherwise)(&request)))
}

fn respond(format: Format, Reply { steps, failure, retry_after, end, tokens }: Reply) -> Response {
    if let Some((status, message)) = failure {
        let status = StatusCode::from_u16(status).unwrap_or(StatusCode::BAD_REQUEST);
        let wait = retry_after.map(|wait| [(header::RETRY_AFTER, wait.as_secs_f64().to_string())]);
        return (status, wait, Json(json!({"error": {"message": message}}))).into_response();
    }
    let opening = (end != End::Unwritten).then(|| Ok(wire::opening(format, tokens)));
    let closing = Ok(wire::closing(format, end, &steps, tokens));
    let chunks =
        stream::iter(steps).enumerate().then(move |(index, step)| play(format, index, step));
    let body = stream::iter(opening).chain(chunks).chain(stream::iter([closing]));
    ([(header::CONTENT_TYPE, "text/event-stream")], Body::from_stream(body)).into_response()
}

async fn play(format: Format, index: usize, step: Step) -> io::Result<String> {
    match &step {
        Step::Delay(delay) => tokio::time::sleep(*delay).await,
        Step::Wait(gate) => gate.pass().await,
        Step::Cut => {
            // Lets what came before reach the socket.
            tokio::time::sleep(Duration::from_millis(50)).await;
            return Err(io::Error::other("cut by the script"));
        }
        _ => {}
    }
    Ok(wire::events(format, index, &step))
}

impl fmt::Debug for ScriptedModel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ScriptedModel").field("address", &self.address).finish_non_exhaustive()
    }
}
