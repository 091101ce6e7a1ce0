//! A support bot that takes webhooks now and answers later. Kill it whenever you like.
//!
//! ```text
//! cargo run --example webhook_bot
//! curl localhost:8700/messages --json '{"id": "1", "customer": "ann", "text": "Export my orders"}'
//! ```
//!
//! `bot.rs` has all that uses the crate. A real bot would also check who calls its routes.
//! Replicas need `--features postgres`, and the same `--database-url`, `--letta-url` and model.
//! `letta-agent-gateway` has to run beside that server, with the model's provider.

mod bot;
#[path = "../support/console.rs"]
mod console;
mod outside;
#[path = "../support/mod.rs"]
mod support;

use std::net::SocketAddr;

use axum::{
    Json, Router,
    extract::{Path, State},
    http::StatusCode,
    routing::{get, post},
};
use clap::Parser;
use letta_agent::{
    Error, ErrorKind, Runtime, RuntimeBuilder, Schedule, Server,
    testing::{ModelRequest, Reply},
};

#[derive(Parser)]
#[command(about = "Takes messages at POST /messages, and delivers each reply")]
struct Options {
    #[arg(long, default_value = "127.0.0.1:8700")]
    listen: SocketAddr,
    /// The port of the operator's console on 127.0.0.1, or 0 for any free one.
    #[arg(long, default_value_t = 0)]
    console_port: u16,
    /// Where replies are posted. Without it, they are printed.
    #[arg(long)]
    reply_url: Option<reqwest::Url>,
    /// When each customer gets a digest, as a cron line.
    #[arg(long, default_value = "0 8 * * *")]
    digest: String,
    #[arg(long, default_value = "UTC")]
    time_zone: String,
    /// The tokens that each customer may use in a month.
    #[arg(long, default_value_t = 1_000_000)]
    monthly_tokens: u64,
    /// A model that answers while the first is down, as provider/model. It can be repeated.
    #[arg(long)]
    fallback_model: Vec<String>,
    /// The PostgreSQL database that replicas share. Without it, state is kept in files.
    #[arg(long, requires = "letta_url")]
    database_url: Option<String>,
    /// The Letta server that replicas share. Its token is read from LETTA_AGENT_TOKEN.
    #[arg(long, requires_all = ["model", "gateway_token"])]
    letta_url: Option<String>,
    /// The gateway beside that server, as the server sees it.
    #[arg(long, default_value = "http://127.0.0.1:4600")]
    gateway_url: String,
    #[arg(long, env = "LETTA_AGENT_GATEWAY_TOKEN", hide_env_values = true)]
    gateway_token: Option<String>,
    #[command(flatten)]
    model: support::ModelOptions,
}

type Answer = Result<StatusCode, (StatusCode, String)>;

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let options = Options::parse();
    let digest = Schedule::cron(&options.digest, &options.time_zone)?;
    let listener = tokio::net::TcpListener::bind(options.listen).await?;
    let own_url = format!("http://{}", listener.local_addr()?);
    let builder = with_database(Runtime::builder("webhook-bot"), options.database_url).await?;
    let remote = options.letta_url.zip(options.gateway_token).map(|(url, gateway_token)| {
        let token = std::env::var("LETTA_AGENT_TOKEN");
        let server = token.into_iter().fold(Server::remote(url), Server::token);
        support::Remote { server, gateway_url: options.gateway_url, gateway_token }
    });
    let support::Setup { runtime, model, demo: _demo } =
        options.model.start_on(remote, builder, demo_model).await?;
    let client = reqwest::Client::new();
    let outside =
        outside::Outside { client, reply_url: options.reply_url, own_url: own_url.clone() };
    let settings = bot::Settings {
        model,
        fallback_models: options.fallback_model,
        monthly_tokens: options.monthly_tokens,
        time_zone: options.time_zone,
    };
    let definition = bot::start(&runtime, settings, outside).await?;
    eprintln!(
        "The console is at {}",
        console::serve(&runtime, definition, options.console_port).await?
    );

    let accept = |State(runtime): State<Runtime>, Json(message)| async move {
        answer(bot::accept(&runtime, message, digest).await)
    };
    let report = |State(runtime): State<Runtime>, Path(id): Path<String>, link: String| async move {
        answer(bot::export_is_done(&runtime, &id, link).await)
    };
    let ready = |State(runtime): State<Runtime>| async move {
        if runtime.health().await.can_serve {
            StatusCode::OK
        } else {
            StatusCode::SERVICE_UNAVAILABLE
        }
    };
    let routes = Router::new()
        .route("/messages", post(accept))
        .route("/exports/{id}", post(report))
        .route("/ready", get(ready));
    println!("Listening on {own_url}");
    let stop = async { _ = tokio::signal::ctrl_c().await };
    axum::serve(listener, routes.with_state(runtime.clone())).with_graceful_shutdown(stop).await?;
    Ok(runtime.shutdown().await?)
}

fn answer(stored: Result<(), Error>) -> Answer {
    stored.map(|()| StatusCode::ACCEPTED).map_err(|error| match error.kind() {
        ErrorKind::InvalidInput => (StatusCode::BAD_REQUEST, error.to_string()),
        ErrorKind::KeyConflict => (StatusCode::CONFLICT, error.to_string()),
        ErrorKind::NotFound => (StatusCode::NOT_FOUND, error.to_string()),
        _ => {
            eprintln!("{error}");
            (StatusCode::SERVICE_UNAVAILABLE, "Try again later.".to_owned())
        }
    })
}

async fn with_database(
    builder: RuntimeBuilder,
    url: Option<String>,
) -> anyhow::Result<RuntimeBuilder> {
    match url {
        None => Ok(builder),
        #[cfg(feature = "postgres")]
        Some(url) => {
            let store = letta_agent::postgres::PostgresStore::builder(url).connect().await?;
            Ok(builder.state_store(store.clone()).transcript_store(store))
        }
        #[cfg(not(feature = "postgres"))]
        Some(_) => anyhow::bail!("--database-url needs `cargo run --features postgres`"),
    }
}

fn demo_model(request: &ModelRequest) -> Reply {
    let (said, told) = (request.user_text(), request.reminders());
    if !request.tool_results().is_empty() {
        Reply::text("I have started your export.")
    } else if said.to_lowercase().contains("export") {
        Reply::call("export", serde_json::json!({}))
    } else if told.contains("orders.csv") {
        Reply::text("Your export is ready: /files/orders.csv")
    } else if told.contains("daily digest") {
        Reply::text("Your digest: nothing new today.")
    } else {
        Reply::text(format!("You said: {said}"))
    }
}
