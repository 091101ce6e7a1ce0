//! A relay in front of llama-server, whose record is what the crate's accounts are checked against.

use std::{
    collections::BTreeMap,
    mem,
    sync::{Arc, Mutex},
};

use axum::{
    Router,
    body::{Body, Bytes},
    extract::State,
    http::{HeaderMap, Method, StatusCode, Uri, header::CONTENT_TYPE},
    response::{IntoResponse, Response},
};
use futures::stream;
use serde_json::Value;
use tokio::net::TcpListener;

#[derive(Clone)]
pub struct Relay {
    pub url: String,
    upstream: String,
    client: reqwest::Client,
    steps: Arc<Mutex<Vec<Arc<Mutex<Step>>>>>,
}

impl Relay {
    pub async fn start(upstream: &str) -> anyhow::Result<Self> {
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let relay = Self {
            url: format!("http://{}/v1", listener.local_addr()?),
            upstream: upstream.trim_end_matches('/').to_owned(),
            client: reqwest::Client::builder().no_proxy().build()?,
            steps: Arc::default(),
        };
        let app = Router::new().fallback(pass).with_state(relay.clone());
        tokio::spawn(axum::serve(listener, app).into_future());
        Ok(relay)
    }

    /// The steps since the last call.
    pub fn take(&self) -> Vec<Step> {
        let steps = mem::take(&mut *self.steps.lock().unwrap());
        steps.iter().map(|step| step.lock().unwrap().clone()).collect()
    }
}

async fn pass(
    State(relay): State<Relay>,
    method: Method,
    uri: Uri,
    body: Bytes,
) -> Result<Response, StatusCode> {
    let request = serde_json::from_slice(&body).unwrap_or_default();
    let step = Arc::new(Mutex::new(Step { request, response: Vec::new() }));
    if uri.path().ends_with("/chat/completions") {
        relay.steps.lock().unwrap().push(step.clone());
    }
    let request = relay.client.request(method, format!("{}{uri}", relay.upstream));
    let response = request.header(CONTENT_TYPE, "application/json").body(body).send().await;
    let response = response.map_err(|_| StatusCode::BAD_GATEWAY)?;

    let status = response.status();
    let mut headers = HeaderMap::new();
    headers.extend(response.headers().get(CONTENT_TYPE).map(|kind| (CONTENT_TYPE, kind.clone())));
    // Passed on piece by piece, so that the crate meets the server's own chunks and pace.
    let chunks = stream::try_unfold((response, step), async |(mut response, step)| {
        let chunk = response.chunk().await?;
        step.lock().unwrap().response.extend(chunk.iter().flatten());
        reqwest::Result::Ok(chunk.map(|chunk| (chunk, (response, step))))
    });
    Ok((status, headers, Body::from_stream(chunks)).into_response())
}

/// One request to the model, and its stream.
#[derive(Clone)]
pub struct Step {
    pub request: Value,
    pub response: Vec<u8>,
}

/// A tool call as the model wrote it.
#[derive(Debug, Default)]
pub struct Call {
    pub name: String,
    pub arguments: String,
}

impl Call {
    /// Its arguments, unless they were cut.
    pub fn whole(&self) -> Option<Value> {
        serde_json::from_str(&self.arguments).ok()
    }
}

impl Step {
    fn events(&self) -> Vec<Value> {
        let stream = String::from_utf8_lossy(&self.response);
        let data = stream.lines().filter_map(|line| line.strip_prefix("data:"));
        data.filter_map(|data| serde_json::from_str(data).ok()).collect()
    }

    fn deltas(&self) -> impl Iterator<Item = Value> {
        self.events().into_iter().map(|event| event["choices"][0]["delta"].clone())
    }

    /// Whether a message in one of these roles holds `text`.
    pub fn was_told(&self, roles: &[&str], text: &str) -> bool {
        let messages = self.request["messages"].as_array().into_iter().flatten();
        let mut messages = messages.filter(|sent| roles.iter().any(|role| sent["role"] == *role));
        messages.any(|sent| sent["content"].to_string().contains(text))
    }

    pub fn text(&self) -> String {
        self.deltas().filter_map(|delta| delta["content"].as_str().map(str::to_owned)).collect()
    }

    pub fn calls(&self) -> Vec<Call> {
        let mut calls = BTreeMap::<_, Call>::new();
        for delta in self.deltas() {
            for piece in delta["tool_calls"].as_array().into_iter().flatten() {
                let call = calls.entry(piece["index"].as_u64()).or_default();
                call.name += piece["function"]["name"].as_str().unwrap_or_default();
                call.arguments += piece["function"]["arguments"].as_str().unwrap_or_default();
            }
        }
        calls.into_values().collect()
    }

    pub fn ended_with(&self, reason: &str) -> bool {
        self.events().iter().any(|event| event["choices"][0]["finish_reason"] == reason)
    }

    /// The server's count of input and output, which it gives only when asked.
    pub fn tokens(&self) -> Option<u64> {
        self.events().iter().find_map(|event| event["usage"]["total_tokens"].as_u64())
    }
}
