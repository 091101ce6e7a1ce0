//! Feeds and rewinding against real Letta.

#[path = "../common/mod.rs"]
mod common;
mod replacing;
mod replicas;
mod rewind;
mod watching;

use futures::{Stream, StreamExt};
use letta_agent::{Conversation, Event, FeedItem, Input, Outcome, Update};

/// Runs a turn whose text is its key.
async fn say(chat: &Conversation, key: &str) -> Outcome {
    common::run(chat, Input::text(key).key(key)).await
}

async fn next<T>(feed: &mut (impl Stream<Item = T> + Unpin)) -> T {
    common::within(feed.next()).await.expect("the feed should go on")
}

/// The items up to and including the first that `is_last`.
async fn until(
    feed: &mut (impl Stream<Item = FeedItem> + Unpin),
    is_last: impl Fn(&Update) -> bool,
) -> Vec<FeedItem> {
    let mut items: Vec<FeedItem> = Vec::new();
    while !items.last().is_some_and(|item| is_last(&item.update)) {
        items.push(next(feed).await);
    }
    items
}

fn ends(key: &str) -> impl Fn(&Update) -> bool {
    move |update| matches!(update, Update::Ended { outcome, .. } if outcome.key == key)
}

/// A line for each item but those of text, calls and usage.
fn outline(items: &[FeedItem]) -> Vec<String> {
    let line = |item: &FeedItem| match &item.update {
        Update::Reload { active, .. } => Some(format!("reload {}", active.len())),
        Update::Started { turn, input, .. } => Some(format!("start {turn}: {}", input.text())),
        Update::Event { event: Event::PromptOpened { .. }, .. } => Some("prompt".into()),
        Update::Event { event: Event::PromptClosed { .. }, .. } => Some("closed".into()),
        Update::Ended { outcome, .. } => Some(format!("end {}: {}", outcome.key, outcome.text)),
        _ => None,
    };
    items.iter().filter_map(line).collect()
}
