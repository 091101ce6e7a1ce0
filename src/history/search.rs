//! Finds text in an agent's conversations.

use std::{
    fmt,
    sync::Arc,
    time::{Duration, SystemTime},
};

use futures::future::{BoxFuture, FutureExt, Shared, pending};
use serde::{Deserialize, Serialize};

use crate::{
    types::{
        error::{Error, ErrorKind, Result},
        message::{Message, Role},
        sanitize::sanitize,
    },
    util::{needle::Needle, threads::blocking},
};

const MAX_QUERY_CHARS: usize = 200;

/// What to look for in user and assistant text, and how hard. A plain `&str` converts into one.
///
/// The query is literal, and has 1 to 200 characters. Letter case, Unicode forms and line breaks are
/// ignored.
#[derive(Clone)]
#[must_use]
pub struct Search {
    query: String,
    max_conversations: usize,
    max_records_each: usize,
    max_records: usize,
    max_matches: usize,
    snippet_chars: usize,
    timeout: Duration,
    on_progress: Option<Arc<dyn Fn(SearchProgress) + Send + Sync>>,
    cancelled: Shared<BoxFuture<'static, ()>>,
}

impl Search {
    /// Looks for `query`, with the default limits.
    pub fn new(query: impl Into<String>) -> Self {
        Self {
            query: query.into(),
            max_conversations: 50,
            max_records_each: 500,
            max_records: 5_000,
            max_matches: 100,
            snippet_chars: 220,
            timeout: Duration::from_secs(30),
            on_progress: None,
            cancelled: pending().boxed().shared(),
        }
    }

    /// How many conversations to read, newest first. The default is 50.
    pub fn max_conversations(self, max_conversations: usize) -> Self {
        Self { max_conversations, ..self }
    }

    /// How many of each conversation's newest messages to read. The default is 500.
    pub fn max_records_each(self, max_records_each: usize) -> Self {
        Self { max_records_each, ..self }
    }

    /// How many messages to read in all. The default is 5,000.
    pub fn max_records(self, max_records: usize) -> Self {
        Self { max_records, ..self }
    }

    /// How many matches to return. The default is 100.
    pub fn max_matches(self, max_matches: usize) -> Self {
        Self { max_matches, ..self }
    }

    /// About how many characters a snippet has. The default is 220. It always holds the whole match.
    pub fn snippet_chars(self, snippet_chars: usize) -> Self {
        Self { snippet_chars, ..self }
    }

    /// When to stop and return what was found. The default is 30 s.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Calls `report` after each conversation, on the searching task. It must not block.
    pub fn on_progress(self, report: impl Fn(SearchProgress) + Send + Sync + 'static) -> Self {
        Self { on_progress: Some(Arc::new(report)), ..self }
    }

    /// Stops when `signal` completes, and returns what was found until then.
    pub fn cancel_on(self, signal: impl Future + Send + 'static) -> Self {
        Self { cancelled: signal.map(drop).boxed().shared(), ..self }
    }

    pub(crate) fn validate(&self) -> Result<()> {
        if self.query.trim().is_empty() || self.query.chars().count() > MAX_QUERY_CHARS {
            return Err(Error::invalid_input(format!(
                "the search query is blank or too long; use 1 to {MAX_QUERY_CHARS} characters"
            )));
        }
        let limits = [
            ("max_conversations", self.max_conversations == 0),
            ("max_records_each", self.max_records_each == 0),
            ("max_records", self.max_records == 0),
            ("max_matches", self.max_matches == 0),
            ("timeout", self.timeout.is_zero()),
        ];
        limits.iter().find(|(_, zero)| *zero).map_or(Ok(()), |(name, _)| {
            Err(Error::invalid_input(format!("the search's {name} is 0; raise it")))
        })
    }
}

impl From<&str> for Search {
    fn from(query: &str) -> Self {
        Self::new(query)
    }
}

impl From<String> for Search {
    fn from(query: String) -> Self {
        Self::new(query)
    }
}

impl From<&String> for Search {
    fn from(query: &String) -> Self {
        Self::new(query)
    }
}

impl fmt::Debug for Search {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Search").field("query", &self.query).finish_non_exhaustive()
    }
}

/// How far a search has come.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct SearchProgress {
    /// The conversations read so far.
    pub conversations: usize,
    /// The conversations to read, unless another limit comes first.
    pub total_conversations: usize,
    /// The messages read so far.
    pub records: usize,
    /// The matches so far.
    pub matches: usize,
}

/// What a search found.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct SearchResults {
    /// One for each matching message: newest conversation first, then newest message first.
    pub matches: Vec<Match>,
    /// How much was read.
    pub progress: SearchProgress,
    /// Whether there may be more matches: a limit or cancellation cut the search short, or a
    /// conversation could not be read.
    pub truncated: bool,
    /// Whether it was cancelled.
    pub cancelled: bool,
}

/// A message that holds the query.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Match {
    /// The key of its conversation.
    pub conversation: String,
    /// The title of its conversation, sanitised.
    pub title: Option<String>,
    /// Who wrote it.
    pub role: Role,
    /// When it began, if that is known.
    #[serde(default, with = "crate::types::time::option")]
    pub time: Option<SystemTime>,
    /// The text around the first occurrence, sanitised and on one line.
    pub snippet: String,
}

/// A conversation to search.
pub(crate) struct Target {
    pub key: String,
    pub title: Option<String>,
    /// Oldest first.
    pub messages: BoxFuture<'static, Result<Vec<Message>>>,
}

/// Searches `targets`, which come newest first.
pub(crate) async fn search(options: Search, targets: Vec<Target>) -> Result<SearchResults> {
    options.validate()?;
    let mut results = SearchResults::default();
    tokio::select! {
        biased;
        () = options.cancelled.clone() => (results.cancelled, results.truncated) = (true, true),
        () = tokio::time::sleep_until(crate::types::time::after(options.timeout)) => {
            results.truncated = true;
        }
        scanned = scan(&options, targets, &mut results) => scanned?,
    }
    Ok(results)
}

async fn scan(options: &Search, targets: Vec<Target>, results: &mut SearchResults) -> Result<()> {
    results.progress.total_conversations = targets.len().min(options.max_conversations);
    for Target { key, title, messages } in targets {
        let bound = options.max_records_each.min(options.max_records - results.progress.records);
        let room = options.max_matches - results.matches.len();
        if bound == 0 || room == 0 || results.progress.conversations == options.max_conversations {
            results.truncated = true;
            break;
        }
        let messages = match messages.await {
            Ok(mut all) => {
                results.truncated |= all.len() > bound;
                all.split_off(all.len().saturating_sub(bound))
            }
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::Corrupt) => {
                results.truncated = true;
                Vec::new()
            }
            Err(error) => return Err(error),
        };
        let (needle, read) = (Needle::new(&options.query), messages.len());
        let width = options.snippet_chars;
        let found = blocking(move || {
            let title = title.as_deref().map(sanitize);
            let found = messages.into_iter().rev().filter_map(|message| {
                Some(Match {
                    snippet: needle.snippet(&sanitize(&message.text()), width)?,
                    conversation: key.clone(),
                    title: title.clone(),
                    role: message.role,
                    time: message.time,
                })
            });
            Ok(found.collect::<Vec<_>>())
        })
        .await?;
        results.truncated |= found.len() > room;
        results.matches.extend(found.into_iter().take(room));
        results.progress.conversations += 1;
        results.progress.records += read;
        results.progress.matches = results.matches.len();
        if let Some(report) = &options.on_progress {
            report(results.progress);
        }
    }
    Ok(())
}
