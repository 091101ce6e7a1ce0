//! Serves the operator's console on loopback, to whoever uses this machine.

use std::net::Ipv4Addr;

use axum::http::{StatusCode, request::Parts};
use letta_agent::{
    AgentDefinition, Runtime,
    console::{self, Operator},
};

/// Returns its address. With the port 0, any free one is taken.
pub async fn serve(
    runtime: &Runtime,
    agent: AgentDefinition,
    port: u16,
) -> std::io::Result<String> {
    let listener = tokio::net::TcpListener::bind((Ipv4Addr::LOCALHOST, port)).await?;
    let url = format!("http://{}", listener.local_addr()?);
    tokio::spawn(axum::serve(listener, console::router(runtime, [agent], operator)).into_future());
    Ok(url)
}

/// A service checks its own login here. Another site can point a name of its own at loopback, so the name
/// that the browser used is checked.
async fn operator(request: Parts) -> Result<Operator, StatusCode> {
    let host = request.headers.get("host").and_then(|host| host.to_str().ok()).unwrap_or_default();
    match host.split(':').next() {
        Some("127.0.0.1" | "localhost") => {
            Ok(Operator::admin(std::env::var("USER").unwrap_or("local".into())))
        }
        _ => Err(StatusCode::FORBIDDEN),
    }
}
