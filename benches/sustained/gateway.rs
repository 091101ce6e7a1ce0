//! What the gateway adds to the wait for a reply's first delta.
//!
//! Letta's own time varies by far more than that. So one request of a real turn is recorded on
//! each side of the gateway, and sent again and again without Letta.

use std::{
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail};
use axum::{
    Router,
    body::Bytes,
    extract::State,
    http::{HeaderMap, Method, StatusCode, Uri},
};
use letta_agent::{
    Gateway,
    testing::{ScriptedModel, TestRuntime, TestServer},
};
use tokio::{net::TcpListener, time::sleep};

use crate::{
    clients::{DELTA, library},
    print_row,
    support::{Goal, Ratio, median, millis},
};

const TOKEN: &str = "the token of the benchmark's gateway";
const EARLIER_TURNS: usize = 10;
const PAIRS: usize = 300;
/// A real request finds the gateway's threads asleep.
const PAUSE: Duration = Duration::from_millis(10);

#[derive(Clone)]
struct Recorded {
    url: String,
    headers: HeaderMap,
    body: Bytes,
}

#[derive(Clone)]
struct Recorder {
    client: reqwest::Client,
    gateway_url: String,
    last: Arc<Mutex<Option<Recorded>>>,
}

pub async fn delay(model: &ScriptedModel) -> Result<Ratio> {
    let gateway = Gateway::start(([127, 0, 0, 1], 0).into(), TOKEN, [model.provider()]).await?;
    let client = reqwest::Client::builder().no_proxy().timeout(Duration::from_secs(60)).build()?;
    let recorder = Recorder { client, gateway_url: gateway.url().to_owned(), last: Arc::default() };
    let guarded = record_turns(model, recorder.clone()).await?;
    let passed_on = model.take_requests().pop().context("the model wasn't asked")?;
    let direct = Recorded {
        url: format!("{}/chat/completions", model.base_url()),
        headers: HeaderMap::new(),
        body: passed_on.json().to_string().into(),
    };
    let (mut with, mut without) = (Vec::new(), Vec::new());
    for _ in 0..PAIRS {
        with.push(time_first_delta(&recorder.client, &guarded).await?);
        without.push(time_first_delta(&recorder.client, &direct).await?);
    }
    model.take_requests();
    print_row("gateway", "ms to the first delta, with it", median(with.clone()));
    print_row("gateway", "ms to the first delta, without", median(without.clone()));
    let values = with.iter().zip(without).map(|(with, without)| with - without).collect();
    Ok(Ratio { key: "gateway_delay_ms", goal: Goal::AtMost(2.0), values })
}

/// The last request that Letta made of the gateway in a short conversation.
async fn record_turns(model: &ScriptedModel, recorder: Recorder) -> Result<Recorded> {
    let (listener, last) = (TcpListener::bind("127.0.0.1:0").await?, Arc::clone(&recorder.last));
    let provider =
        model.provider().through_gateway(format!("http://{}", listener.local_addr()?), TOKEN);
    let app = Router::new().fallback(pass_on).with_state(recorder);
    let relay = tokio::spawn(axum::serve(listener, app).into_future());
    let mut server = TestServer::start().await?;
    let runtime = TestRuntime::start_with(model, |builder| {
        builder.server(server.remote()).provider(provider)
    });
    let runtime = runtime.await?;
    let chat = runtime.open(library::definition()?).await?.conversation("main").await?;
    for _ in 0..=EARLIER_TURNS {
        chat.send("1").await?.text().await?;
    }
    runtime.shutdown().await?;
    server.kill().await;
    relay.abort();
    last.lock().ok().and_then(|mut last| last.take()).context("Letta didn't use the gateway")
}

async fn pass_on(
    State(recorder): State<Recorder>,
    method: Method,
    uri: Uri,
    headers: HeaderMap,
    body: Bytes,
) -> Result<(StatusCode, HeaderMap, Bytes), StatusCode> {
    let url = format!("{}{uri}", recorder.gateway_url);
    if url.ends_with("/chat/completions")
        && let Ok(mut last) = recorder.last.lock()
    {
        *last = Some(Recorded { url: url.clone(), headers: headers.clone(), body: body.clone() });
    }
    let sent = recorder.client.request(method, url).headers(headers).body(body).send();
    let reply = sent.await.map_err(|_| StatusCode::BAD_GATEWAY)?;
    let (status, mut headers) = (reply.status(), reply.headers().clone());
    headers.remove("transfer-encoding");
    Ok((status, headers, reply.bytes().await.map_err(|_| StatusCode::BAD_GATEWAY)?))
}

async fn time_first_delta(client: &reqwest::Client, request: &Recorded) -> Result<f64> {
    sleep(PAUSE).await;
    let Recorded { url, headers, body } = request.clone();
    let (began, mut text) = (Instant::now(), String::new());
    let mut reply = client.post(url).headers(headers).body(body).send().await?;
    while let Some(chunk) = reply.chunk().await? {
        text.push_str(&String::from_utf8_lossy(&chunk));
        if text.contains(&format!("\"{DELTA}\"")) {
            let took = millis(began.elapsed());
            // Reading to the end keeps the connection for the next request.
            return Ok(reply.bytes().await.map(|_| took)?);
        }
    }
    bail!("the reply has no delta: {text}")
}
