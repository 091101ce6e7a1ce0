//! Reads the agents and conversations in responses.

use serde_json::Value;

use crate::types::error::{Error, ErrorKind, Result};

/// The `id` of something in a response.
pub(crate) fn id_of<T: for<'a> From<&'a str>>(object: &Value) -> Result<T> {
    let id = object["id"].as_str().filter(|id| !id.is_empty()).map(T::from);
    id.ok_or_else(|| {
        Error::new(ErrorKind::Server, "Letta's answer has no id; check the server's version")
    })
}

/// Of the agents or conversations that carry a creation tag: the oldest, and the ids of the rest.
pub(crate) fn oldest_tagged<'a>(listed: &'a Value, tag: &str) -> Option<(&'a Value, Vec<String>)> {
    let has_tag = |item: &&Value| {
        item["tags"].as_array().is_some_and(|tags| tags.iter().any(|known| known == tag))
    };
    let mut tagged: Vec<_> = listed.as_array()?.iter().filter(has_tag).collect();
    // An agent has no creation time, but until it has run, this field holds it.
    tagged.sort_by_key(|item| item["created_at"].as_str().or(item["last_run_completion"].as_str()));
    let (oldest, rest) = tagged.split_first()?;
    let duplicates: Vec<String> = rest.iter().filter_map(|item| id_of(item).ok()).collect();
    if !duplicates.is_empty() {
        tracing::warn!(?duplicates, "a creation happened more than once; using the oldest");
    }
    Some((oldest, duplicates))
}
