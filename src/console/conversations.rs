//! Pages an agent's conversations, and a conversation's turns.

use serde_json::{Value, json};

use crate::{Agent, Conversation, ErrorKind, Result};

const CONVERSATIONS: usize = 50;
const TURNS: usize = 20;

pub(super) async fn list(agent: &Agent, query: &str, skip: usize) -> Result<Value> {
    let (mut all, query) = (agent.conversations().await?, query.to_lowercase());
    all.retain(|info| {
        info.title.iter().chain([&info.key]).any(|name| name.to_lowercase().contains(&query))
    });
    let items = Vec::from_iter(all.iter().skip(skip).take(CONVERSATIONS));
    Ok(json!({"items": items, "total": all.len(), "page": CONVERSATIONS}))
}

/// The turns before the newest `skip`, or else the page that has the turn `around`.
pub(super) async fn turns(
    chat: &Conversation,
    skip: usize,
    around: Option<String>,
) -> Result<Value> {
    let all = chat.transcript().await?.unwrap_or_default().turns;
    let wanted = all
        .iter()
        .rev()
        .position(|turn| Some(turn.key.as_ref().unwrap_or(&turn.id)) == around.as_ref());
    let skip = wanted.map_or(skip, |newer| newer - newer % TURNS);
    let mut items = Vec::new();
    for (place, turn) in all.iter().enumerate().rev().skip(skip).take(TURNS).rev() {
        let (report, problem) = match &turn.key {
            Some(key) => match chat.report(key).await {
                Err(error) if error.kind() == ErrorKind::Corrupt => (None, Some(error.to_string())),
                report => (report?, None),
            },
            None => (None, None),
        };
        // A key can be used again once it has expired, and its report is then the later turn's.
        let is_latest = !all.iter().skip(place + 1).any(|later| later.key == turn.key);
        items.push(json!({"place": place, "turn": turn, "report": report.filter(|_| is_latest), "problem": problem}));
    }
    let rewound = chat.rewound_calls().await?;
    Ok(json!({"items": items, "total": all.len(), "skip": skip, "page": TURNS, "rewound": rewound}))
}
