use std::{
    collections::VecDeque,
    fmt, io,
    net::SocketAddr,
    sync::{Arc, Mutex},
    time::Duration,
};

use axum::{
    Json, Router,
    body::Body,
    extract::{DefaultBodyLimit, State},
    http::{StatusCode, header},
    response::{IntoResponse, Response},
    routing::{get, post},
    serve::ListenerExt,
};
use futures::{StreamExt, stream};
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio_util::sync::{CancellationToken, DropGuard};

use super::{ModelRequest, Reply, reply::Step};
use crate::{
    error::{Error, ErrorKind, Result},
    ids::random_id,
    provider::Provider,
    sync::lock,
};

const MODEL_IDS: [&str; 2] = ["scripted", "scripted-2"];

/// An OpenAI-compatible model server on loopback that answers from a script and logs its requests.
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
}

impl ScriptedModel {
    /// The model's name, for a definition.
    pub const MODEL: &str = "openai-compatible/scripted";
    /// Another name with the same script, to test a change of model.
    pub const OTHER_MODEL: &str = "openai-compatible/scripted-2";
    /// Its name through [`vision_provider`](Self::vision_provider).
    pub const VISION_MODEL: &str = "lmstudio/scripted";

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
        });
        let models = || async {
            Json(json!({"data": MODEL_IDS.map(|id| json!({"id": id, "type": "vlm"}))}))
        };
        let app = Router::new()
            .route("/v1/models", get(models))
            .route("/api/v0/models", get(models))
            .route("/v1/chat/completions", post(complete))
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

    /// The requests so far, oldest first.
    pub fn requests(&self) -> Vec<ModelRequest> {
        lock(&self.script.requests).clone()
    }

    /// Like [`requests`](Self::requests), but empties the log, which otherwise keeps growing.
    pub fn take_requests(&self) -> Vec<ModelRequest> {
        std::mem::take(&mut lock(&self.script.requests))
    }
}

async fn complete(State(script): State<Arc<Script>>, Json(body): Json<Value>) -> Response {
    let request = ModelRequest(Arc::new(body));
    lock(&script.requests).push(request.clone());
    let queued = lock(&script.queue).pop_front();
    let Reply { steps, failure, tokens } = queued.unwrap_or_else(|| (script.otherwise)(&request));
    if let Some((status, message)) = failure {
        let status = StatusCode::from_u16(status).unwrap_or(StatusCode::BAD_REQUEST);
        return (status, Json(json!({"error": {"message": message}}))).into_response();
    }
    let has_calls = steps.iter().any(|step| matches!(step, Step::Call { .. }));
    let input = tokens.input.saturating_add(tokens.cached);
    let end = json!({
        "choices": [{"index": 0, "delta": {}, "finish_reason": if has_calls { "tool_calls" } else { "stop" }}],
        "usage": {
            "prompt_tokens": input,
            "prompt_tokens_details": {"cached_tokens": tokens.cached},
            "completion_tokens": tokens.output,
            "total_tokens": input.saturating_add(tokens.output),
        },
    });
    let chunks = stream::iter(steps).enumerate().then(|(index, step)| play(index, step));
    let body = chunks.chain(stream::iter([Ok(format!("data: {end}\n\ndata: [DONE]\n\n"))]));
    ([(header::CONTENT_TYPE, "text/event-stream")], Body::from_stream(body)).into_response()
}

async fn play(index: usize, step: Step) -> io::Result<String> {
    const COMMENT: &str = ":\n\n";
    let delta = match step {
        Step::Text(text) => json!({"content": text}),
        Step::Reasoning(text) => json!({"reasoning_content": text}),
        Step::Call { id, name, arguments } => json!({"tool_calls": [{
            "index": index,
            "id": id.unwrap_or_else(|| format!("call_{}", random_id())),
            "type": "function",
            "function": {"name": name, "arguments": arguments},
        }]}),
        Step::Delay(delay) => {
            tokio::time::sleep(delay).await;
            return Ok(COMMENT.to_owned());
        }
        Step::Wait(gate) => {
            gate.pass().await;
            return Ok(COMMENT.to_owned());
        }
        Step::Cut => {
            // Lets what came before reach the socket.
            tokio::time::sleep(Duration::from_millis(50)).await;
            return Err(io::Error::other("cut by the script"));
        }
    };
    Ok(format!("data: {}\n\n", json!({"choices": [{"index": 0, "delta": delta}]})))
}

impl fmt::Debug for ScriptedModel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ScriptedModel").field("address", &self.address).finish_non_exhaustive()
    }
}
