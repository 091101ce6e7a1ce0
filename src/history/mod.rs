//! Letta's own record of a conversation: paging, display and search.
//!
//! Compaction removes old records from history for good. A [`Transcript`](crate::Transcript) keeps
//! every turn, in the same [`Message`] type that [`project`] gives.

mod cursor;
#[cfg(fuzzing)]
pub(crate) mod fuzz;
mod page;
mod projection;
mod reader;
mod search;

#[cfg(test)]
mod tests;
mod user_text;

use std::{fmt, sync::Arc};

use async_trait::async_trait;
pub use cursor::Cursor;
use futures::{Stream, StreamExt, TryStreamExt, stream};
pub use page::Page;
pub(crate) use projection::project_text;
pub use projection::{project, project_within};
use reader::{Growth, Reader};
pub(crate) use search::{MAX_RANKED_CHARS, Target, is_between, search};
pub use search::{Match, MatchKind, Search, SearchProgress, SearchResults};

pub use crate::letta::protocol::record::{Record, RecordKind};
use crate::{
    types::{
        error::{Error, Result},
        message::Message,
    },
    util::threads::blocking,
};

const MAX_PAGE: usize = 10_000;
const DEFAULT_BOUND: usize = 10_000;
/// Up to here, parsing takes less than a hop to another thread.
const MAX_INLINE_BYTES: usize = 64 * 1024;

/// Where one conversation's pages come from.
#[async_trait]
pub(crate) trait Pager: Send + Sync {
    /// Letta's id of the agent whose records the last page should hold.
    fn agent_id(&self) -> String;

    /// The raw JSON text of the successful `conversation_messages_list_response` frame for
    /// `order:"desc"`.
    async fn fetch(&self, before: Option<&str>, limit: usize) -> Result<String>;
}

/// Reads one conversation's history from Letta. Cheap to clone.
///
/// Where a started server has no current copy of the conversation, the records come from the store,
/// without a turn that is still running. If a remote server has lost it, the error is `NotFound` or
/// `Corrupt` until a turn [rebuilds](crate::Outcome::rebuilt) it.
///
/// ```
/// # use letta_agent::Conversation;
/// # async fn example(chat: Conversation) -> letta_agent::Result<()> {
/// for message in chat.history().tail(20).await? {
///     println!("{:?}: {}", message.role, message.text());
/// }
/// # Ok(()) }
/// ```
///
/// # Errors
///
/// Its methods share the [errors of a runtime](crate::Runtime#errors), and:
///
/// - [`Server`](crate::ErrorKind::Server), for a page that makes no sense.
/// - [`NotFound`](crate::ErrorKind::NotFound), if the conversation was forgotten, or if a
///   compaction or a fork took away the place being read. In that case, start again.
#[derive(Clone)]
pub struct History {
    source: Arc<dyn Pager>,
    max_image_bytes: usize,
}

/// What [`History::load`] read.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Loaded {
    /// The records, oldest first.
    pub records: Vec<Record>,
    /// Why they don't reach back to the first turn, if they don't.
    pub cut: Option<Cut>,
}

/// Why a load lacks the oldest records.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Cut {
    /// Letta has more than the bound allowed.
    Bound,
    /// This is all that Letta has: compaction replaced the rest by a summary.
    Compaction,
}

impl History {
    pub(crate) fn new(source: Arc<dyn Pager>) -> Self {
        Self { source, max_image_bytes: projection::IMAGE_BUDGET }
    }

    /// How many bytes of the newest images come with their data in [`tail`](Self::tail), 48 MiB by
    /// default.
    #[must_use]
    pub fn max_image_bytes(self, max_image_bytes: usize) -> Self {
        Self { max_image_bytes, ..self }
    }

    /// Up to `limit` records (1 to 10,000): the newest, or those before a cursor.
    ///
    /// Records carry their images, so keep the limit low where there may be many. A page can begin
    /// in the middle of a turn: project it together with its neighbours.
    ///
    /// An answer of over 256 MiB closes the connection to Letta, which interrupts running turns. A
    /// cursor is one URL-safe string as text or JSON. It outlasts new turns, but not a fork or a
    /// compaction that removes its record.
    ///
    /// ```
    /// # use letta_agent::history::History;
    /// # async fn example(history: History) -> letta_agent::Result<()> {
    /// let newest = history.page(None, 100).await?;
    /// if let Some(cursor) = newest.older {
    ///     let before_those = history.page(Some(cursor), 100).await?;
    /// }
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput), if `limit` is out of range.
    pub async fn page(&self, before: Option<Cursor>, limit: usize) -> Result<Page> {
        if !(1..=MAX_PAGE).contains(&limit) {
            let message = format!("a history page can't have {limit} records; use 1 to {MAX_PAGE}");
            return Err(Error::invalid_input(message));
        }
        self.fetch(before, limit).await.map(|(page, _)| page)
    }

    /// Every record, newest first, fetched as it is needed. An error ends the stream.
    pub fn stream(&self) -> impl Stream<Item = Result<Record>> + Send + Unpin + 'static + use<> {
        let reader = Reader::new(self.clone(), Growth::Steady);
        let pages = stream::try_unfold(reader, |mut reader| async move {
            if reader.at_start() {
                return Ok::<_, Error>(None);
            }
            let records = reader.next(MAX_PAGE).await?;
            Ok(Some((stream::iter(records).map(Ok), reader)))
        });
        Box::pin(pages.try_flatten())
    }

    /// The newest 10,000 records.
    ///
    /// ```
    /// # use letta_agent::history::History;
    /// # async fn example(history: History) -> letta_agent::Result<()> {
    /// let loaded = history.load().await?;
    /// println!("{} records; cut short by: {:?}", loaded.records.len(), loaded.cut);
    /// # Ok(()) }
    /// ```
    pub async fn load(&self) -> Result<Loaded> {
        self.load_at_most(DEFAULT_BOUND).await
    }

    /// The newest records, up to `bound` of them.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput), if `bound` is 0.
    pub async fn load_at_most(&self, bound: usize) -> Result<Loaded> {
        if bound == 0 {
            return Err(Error::invalid_input("a history load's bound is 0; use 1 or more"));
        }
        let mut reader = Reader::new(self.clone(), Growth::Fastest);
        let mut records = Vec::new();
        while !reader.at_start() && records.len() < bound {
            records.extend(reader.next(bound - records.len()).await?);
        }
        records.reverse();
        let compacted = records.iter().any(|record| record.kind() == RecordKind::Summary);
        let cut =
            if reader.at_start() { compacted.then_some(Cut::Compaction) } else { Some(Cut::Bound) };
        Ok(Loaded { records, cut })
    }

    /// The last `count` messages, oldest first and ready to show. It reads only as far back as they
    /// need, and never past 10,000 records.
    pub async fn tail(&self, count: usize) -> Result<Vec<Message>> {
        let mut reader = Reader::new(self.clone(), Growth::Steady);
        let mut records = Vec::new();
        let mut enough = count == 0;
        while !enough && !reader.at_start() && records.len() < DEFAULT_BOUND {
            let mut older = reader.next(DEFAULT_BOUND - records.len()).await?;
            (enough, records) = blocking(move || {
                older.reverse();
                older.append(&mut records);
                Ok((projection::whole_messages(&older) >= count, older))
            })
            .await?;
        }
        let max_image_bytes = self.max_image_bytes;
        blocking(move || Ok(projection::project_last(&records, count, max_image_bytes))).await
    }

    /// A page, and the size of its frame.
    async fn fetch(&self, cursor: Option<Cursor>, limit: usize) -> Result<(Page, usize)> {
        let before = cursor.as_ref().map(|cursor| cursor.before.as_str());
        let frame = self.source.fetch(before, Page::request_size(limit)).await?;
        let (bytes, agent_id) = (frame.len(), self.source.agent_id());
        let parse = move || Page::parse(&frame, &agent_id, cursor.as_ref(), limit);
        let page = if bytes <= MAX_INLINE_BYTES { parse() } else { blocking(parse).await };
        Ok((page?, bytes))
    }
}

impl fmt::Debug for History {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("History").field("agent_id", &self.source.agent_id()).finish_non_exhaustive()
    }
}
