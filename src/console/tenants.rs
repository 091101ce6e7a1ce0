//! Pages and searches the agents.

use std::time::Duration;

use serde_json::{Value, json};
use tokio::time::Instant;

use super::Console;
use crate::{AgentInfo, Result};

const PAGE: usize = 50;
/// A search returns what it has after this, and the page asks for the rest.
const ENOUGH: Duration = Duration::from_millis(500);

/// The store has tenants by a digest of their keys, so a search for a part of one reads them all. A whole key
/// is found at once.
pub(super) async fn list(
    console: &Console,
    query: &str,
    mut after: Option<String>,
) -> Result<Value> {
    let (began, lowered, mut items) = (Instant::now(), query.to_lowercase(), Vec::new());
    let is_exact = |agent: &AgentInfo| {
        agent.tenant.as_deref() == Some(query) && console.definitions.contains_key(&agent.id)
    };
    if after.is_none() && (1..=256).contains(&query.len()) {
        for id in console.definitions.keys() {
            items.extend(console.runtime.find_agent(id, Some(query)).await?);
        }
    }
    let matches = |agent: &AgentInfo| {
        let mut names = agent.tenant.iter().chain([&agent.id]);
        !is_exact(agent) && names.any(|name| name.to_lowercase().contains(&lowered))
    };
    loop {
        let size = if query.is_empty() { PAGE } else { PAGE * 5 };
        let page = console.runtime.agents(after.as_deref(), size).await?;
        items.extend(page.items.into_iter().filter(matches));
        after = page.next;
        if after.is_none() || items.len() >= PAGE || began.elapsed() >= ENOUGH {
            return Ok(json!({"items": items, "next": after}));
        }
    }
}
