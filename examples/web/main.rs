//! A support desk in the browser: `cargo run --example web`, then open the address that it prints.
//!
//! It has no login, so it listens on loopback only.

mod app;
mod desk;
mod live;
#[allow(dead_code)]
#[path = "../support/mod.rs"]
mod support;

use std::{net::Ipv4Addr, path::PathBuf, time::Duration};

use anyhow::Context;
use clap::Parser;
use letta_agent::Runtime;
use tokio::net::TcpListener;

/// A support desk in the browser.
#[derive(Parser)]
struct Options {
    /// The port on 127.0.0.1, or 0 for any free one.
    #[arg(long, default_value_t = 3000)]
    port: u16,
    /// Where conversations and uploads are kept. The default is the platform's state location.
    #[arg(long, env = "LETTA_AGENT_STATE_DIR")]
    state_dir: Option<PathBuf>,
    #[command(flatten)]
    model: support::ModelOptions,
}

const NAME: &str = "letta-agent-web";

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let Options { port, state_dir, model } = Options::parse();
    let listener = (TcpListener::bind((Ipv4Addr::LOCALHOST, port)).await)
        .with_context(|| format!("can't listen on port {port}; choose another with --port"))?;
    let dir = state_dir.or_else(default_dir).context("no home directory; pass --state-dir")?;
    let builder = Runtime::builder(NAME).state_dir(&dir).shutdown_grace(Duration::from_secs(2));
    let setup = model.start(builder, desk::script).await?;
    let agent = setup.runtime.open(desk::definition(&setup.model)?).await?;

    let router = app::router(&setup.runtime, agent, dir.join("uploads"))?;
    println!("Open http://{} (Ctrl-C stops the server)", listener.local_addr()?);
    // It serves on through the shutdown, so that open pages learn how their turns ended.
    tokio::spawn(axum::serve(listener, router).into_future());
    tokio::signal::ctrl_c().await?;
    Ok(setup.runtime.shutdown().await?)
}

fn default_dir() -> Option<PathBuf> {
    let dirs = directories::BaseDirs::new()?;
    Some(dirs.state_dir().unwrap_or(dirs.data_local_dir()).join(NAME))
}
