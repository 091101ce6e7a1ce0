//! Finds text in an agent's conversations.

use std::{
    fmt,
    ops::Range,
    sync::Arc,
    time::{Duration, SystemTime},
};

use futures::future::{BoxFuture, FutureExt, Shared, pending};
use serde::{Deserialize, Serialize};

use crate::{
    store::transcript::TranscriptTurn,
    types::{
        error::{Error, ErrorKind, Result},
        message::Role,
        sanitize::sanitize,
    },
    util::{needle::Needle, threads::blocking},
};

const MAX_LITERAL_CHARS: usize = 200;
pub(crate) const MAX_RANKED_CHARS: usize = 2_000;

/// What to look for, and how hard. A plain `&str` converts into a [literal](Self::new) one.
#[derive(Clone)]
#[must_use]
pub struct Search {
    pub(crate) query: String,
    pub(crate) is_ranked: bool,
    pub(crate) after: Option<SystemTime>,
    pub(crate) before: Option<SystemTime>,
    pub(crate) max_conversations: usize,
    max_records_each: usize,
    max_records: usize,
    pub(crate) max_matches: usize,
    pub(crate) snippet_chars: usize,
    timeout: Duration,
    on_progress: Option<Arc<dyn Fn(SearchProgress) + Send + Sync>>,
    cancelled: Shared<BoxFuture<'static, ()>>,
}

impl Search {
    /// Looks for this very text, of 1 to 200 characters, in titles and in what users and the agent said.
    /// Letter case, Unicode forms and line breaks are ignored.
    pub fn new(query: impl Into<String>) -> Self {
        Self {
            query: query.into(),
            is_ranked: false,
            after: None,
            before: None,
            max_conversations: usize::MAX,
            max_records_each: usize::MAX,
            max_records: usize::MAX,
            max_matches: 100,
            snippet_chars: 220,
            timeout: Duration::from_secs(30),
            on_progress: None,
            cancelled: pending().boxed().shared(),
        }
    }

    /// Looks for what best answers a question or some words, of 1 to 2,000 characters, in messages,
    /// calls, notes and the definition's [library](crate::Runtime::knowledge).
    ///
    /// It needs no model, and takes any script. Words count by BM25, English ones by their stems, and a
    /// message gains from those around it. With an [`Embedder`](crate::Embedder), meaning counts too.
    /// It doesn't find a turn that is still running, or one that was rewound, apart from the latest 50
    /// calls whose effect stays.
    ///
    /// ```
    /// # use letta_agent::{Agent, history::Search};
    /// # async fn example(agent: Agent) -> letta_agent::Result<()> {
    /// for found in agent.search(Search::ranked("who fixed the boiler?")).await?.matches {
    ///     println!("{:?} in {}: {}", found.time, found.conversation, found.snippet);
    /// }
    /// # Ok(()) }
    /// ```
    pub fn ranked(query: impl Into<String>) -> Self {
        Self { is_ranked: true, max_matches: 10, ..Self::new(query) }
    }

    /// Finds only what is from this time or later.
    pub fn after(self, time: SystemTime) -> Self {
        Self { after: Some(time), ..self }
    }

    /// Finds only what is from before this time.
    pub fn before(self, time: SystemTime) -> Self {
        Self { before: Some(time), ..self }
    }

    /// How many conversations to read, newest first. By default it reads all.
    pub fn max_conversations(self, max_conversations: usize) -> Self {
        Self { max_conversations, ..self }
    }

    /// How many of each conversation's newest messages a literal search reads. By default it reads all.
    pub fn max_records_each(self, max_records_each: usize) -> Self {
        Self { max_records_each, ..self }
    }

    /// How many messages a literal search reads in all. By default there is no limit.
    pub fn max_records(self, max_records: usize) -> Self {
        Self { max_records, ..self }
    }

    /// How many matches to return. The default is 100, or 10 if it is ranked.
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

    /// Resolves when it has to stop, and says whether it was cancelled.
    pub(crate) fn stop(&self) -> impl Future<Output = bool> + use<> {
        let (cancelled, deadline) =
            (self.cancelled.clone(), crate::types::time::after(self.timeout));
        async move {
            tokio::select! {
                biased;
                () = cancelled => true,
                () = tokio::time::sleep_until(deadline) => false,
            }
        }
    }

    pub(crate) fn report(&self, progress: SearchProgress) {
        self.on_progress.iter().for_each(|report| report(progress));
    }

    pub(crate) fn validate(&self) -> Result<()> {
        let max_chars = if self.is_ranked { MAX_RANKED_CHARS } else { MAX_LITERAL_CHARS };
        if self.query.trim().is_empty() || self.query.chars().count() > max_chars {
            return Err(Error::invalid_input(format!(
                "the search query is blank or too long; use 1 to {max_chars} characters"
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
    /// At most one for each message. Those of a ranked search come best first, and those of a literal one
    /// by their conversations and then newest first.
    pub matches: Vec<Match>,
    /// How much was read.
    pub progress: SearchProgress,
    /// Whether there may be more matches: a limit or cancellation cut the search short, or a
    /// conversation could not be read.
    pub truncated: bool,
    /// Whether it was cancelled.
    pub cancelled: bool,
    /// How many texts a ranked search judged by their words alone, since their
    /// [embeddings](crate::Embedder) have yet to be made.
    #[serde(default)]
    pub unembedded: usize,
}

/// One thing that a search found.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Match {
    /// The key of its conversation. It is empty for a file of the agent's or of the library.
    pub conversation: String,
    /// The title of its conversation, sanitised.
    pub title: Option<String>,
    /// Who wrote it. It is `User` for a title, and `Assistant` for a file.
    pub role: Role,
    /// When it began or was last written, if that is known.
    #[serde(default, with = "crate::types::time::option")]
    pub time: Option<SystemTime>,
    /// The text around what was found, sanitised and on one line.
    pub snippet: String,
    /// What it is.
    #[serde(default)]
    pub kind: MatchKind,
    /// The key of its turn or, if that was imported, its id.
    #[serde(default)]
    pub turn: Option<String>,
    /// The path of its file.
    #[serde(default)]
    pub path: Option<String>,
    /// Where the query's words are in the snippet, in bytes. A message that is found for its meaning or
    /// its neighbours may have none.
    #[serde(default)]
    pub words: Vec<Range<usize>>,
}

/// What a [`Match`] is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum MatchKind {
    /// What a user or the agent said.
    #[default]
    Message,
    /// A conversation's title.
    Title,
    /// A tool call, with how it ended.
    Call,
    /// A passage of a memory file of the agent's or of a conversation's.
    Note,
    /// A passage of the definition's library.
    Knowledge,
}

/// What has no time is in no span.
pub(crate) fn is_between(
    time: Option<SystemTime>,
    after: Option<SystemTime>,
    before: Option<SystemTime>,
) -> bool {
    after.is_none_or(|after| time >= Some(after))
        && before.is_none_or(|before| time.is_some_and(|it| it < before))
}

/// A conversation to search.
pub(crate) struct Target {
    pub key: String,
    pub title: Option<String>,
    pub last_active: SystemTime,
    pub turns: BoxFuture<'static, Result<Vec<TranscriptTurn>>>,
}

/// Searches `targets` for literal text. They come newest first.
pub(crate) async fn search(options: Search, targets: Vec<Target>) -> Result<SearchResults> {
    options.validate()?;
    let mut results = SearchResults::default();
    tokio::select! {
        biased;
        is_cancelled = options.stop() => (results.cancelled, results.truncated) = (is_cancelled, true),
        scanned = scan(&options, targets, &mut results) => scanned?,
    }
    Ok(results)
}

async fn scan(options: &Search, targets: Vec<Target>, results: &mut SearchResults) -> Result<()> {
    results.progress.total_conversations = targets.len().min(options.max_conversations);
    for Target { key, title, last_active, turns } in targets {
        let bound = options.max_records_each.min(options.max_records - results.progress.records);
        let room = options.max_matches - results.matches.len();
        if bound == 0 || room == 0 || results.progress.conversations == options.max_conversations {
            results.truncated = true;
            break;
        }
        let turns = match turns.await {
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::Corrupt) => {
                results.truncated = true;
                Vec::new()
            }
            turns => turns?,
        };
        let count = turns.iter().map(|turn| turn.messages.len()).sum::<usize>();
        let Search { snippet_chars, after, before, .. } = *options;
        let needle = Needle::new(&options.query);
        let found = blocking(move || {
            let title = title.as_deref().map(sanitize);
            let look = |text: &str, role, time, turn: Option<&TranscriptTurn>| {
                let text = Some(text).filter(|_| is_between(time, after, before)).map(sanitize)?;
                let snippet = needle.snippet(&text, snippet_chars)?;
                Some(Match {
                    conversation: key.clone(),
                    title: title.clone(),
                    kind: turn.map_or(MatchKind::Title, |_| MatchKind::Message),
                    turn: turn.map(|turn| turn.name().to_owned()),
                    words: Vec::from_iter(needle.find(&snippet)),
                    path: None,
                    role,
                    time,
                    snippet,
                })
            };
            let messages =
                turns.iter().flat_map(|turn| turn.messages.iter().map(move |it| (it, turn)));
            let in_title =
                title.as_ref().and_then(|it| look(it, Role::User, Some(last_active), None));
            let found = messages
                .rev()
                .take(bound)
                .filter_map(|(it, turn)| look(&it.text(), it.role, it.time, Some(turn)));
            Ok(Vec::from_iter(in_title.into_iter().chain(found).take(room.saturating_add(1))))
        })
        .await?;
        results.truncated |= found.len() > room || count > bound;
        results.matches.extend(found.into_iter().take(room));
        results.progress.conversations += 1;
        results.progress.records += count.min(bound);
        results.progress.matches = results.matches.len();
        options.report(results.progress);
    }
    Ok(())
}
