//! Notes, their versions as diffs, and search.

use std::{collections::BTreeSet, time::Duration};

use serde_json::{Value, json};
use similar::TextDiff;

use crate::{Agent, Error, ErrorKind, Memory, Result, history::Search};

const VERSIONS: usize = 10;
/// How many changes back a note that was deleted is still listed.
const RECENT: usize = 200;
const CONTEXT_LINES: usize = 3;

pub(super) async fn notes(memory: &Memory) -> Result<Value> {
    let (files, changes) = (memory.list().await?, memory.changes(RECENT).await?);
    let is_there = |path: &String| {
        files.iter().any(|file| {
            changes.iter().any(|it| it.path == *path && it.version == file.version)
                || file.path == *path
        })
    };
    let paths = BTreeSet::from_iter(changes.iter().map(|change| &change.path));
    let deleted = Vec::from_iter(paths.into_iter().filter(|path| !is_there(path)));
    Ok(json!({"files": files, "deleted": deleted}))
}

/// A note's versions, newest first, each with what it changed.
pub(super) async fn versions(memory: &Memory, path: &str, skip: usize) -> Result<Value> {
    let mut changes = memory.changes(usize::MAX).await?;
    // An agent of an older layout lists a file under a shorter path than its versions have.
    let current =
        memory.list().await?.into_iter().find(|file| file.path == path).map(|file| file.version);
    let stored =
        changes.iter().find(|change| Some(change.version) == current).map(|it| it.path.clone());
    changes.retain(|change| change.path == stored.as_deref().unwrap_or(path));
    let mut texts = Vec::new();
    for change in changes.iter().skip(skip).take(VERSIONS + 1) {
        texts.push(memory.read_version(change.version).await?.unwrap_or_default());
    }
    texts.push(String::new());
    let diffs = move || {
        Vec::from_iter(texts.iter().zip(texts.iter().skip(1)).map(|(new, old)| diff(old, new)))
    };
    let diffs = tokio::task::spawn_blocking(diffs).await;
    let diffs = diffs.map_err(|error| Error::new(ErrorKind::Other, error.to_string()))?;
    let shown = changes.iter().skip(skip).take(VERSIONS).zip(diffs);
    let items =
        Vec::from_iter(shown.map(|(change, hunks)| json!({"change": change, "hunks": hunks})));
    Ok(json!({"items": items, "total": changes.len(), "page": VERSIONS, "current": current}))
}

/// Hunks of lines, each line with `+`, `-` or a space.
fn diff(old: &str, new: &str) -> Vec<Vec<(String, String)>> {
    let diff = TextDiff::configure().timeout(Duration::from_millis(200)).diff_lines(old, new);
    let hunks = diff.grouped_ops(CONTEXT_LINES).into_iter().map(|operations| {
        let lines = operations.iter().flat_map(|operation| diff.iter_changes(operation));
        lines
            .map(|line| (line.tag().to_string(), line.value().trim_end_matches('\n').to_owned()))
            .collect()
    });
    hunks.collect()
}

pub(super) async fn search(agent: &Agent, query: String) -> Result<Value> {
    Ok(json!(agent.search(Search::ranked(query).max_matches(10)).await?))
}
