use std::{fmt::Debug, sync::Arc};

use async_trait::async_trait;

use crate::types::error::{Error, Result};

/// Where transcripts are kept: named lists of opaque lines.
///
/// A line is one JSON object with no line break and no NUL, and the first line of a transcript is
/// its header. Ids are segments of `a-z 0-9 - _` joined by `/`; `a` and `a/b` are unrelated. The
/// rules on owners, versions and retention are in [`Transcripts`](super::Transcripts), so a store
/// has none to follow but these:
///
/// - a write is atomic, and durable when it returns;
/// - lines come back exactly as they were given, in order;
/// - `header` and `append` cost the same however long the transcript is;
/// - a failure that will pass is [`ErrorKind::StoreUnavailable`](crate::ErrorKind::StoreUnavailable).
///
/// A transcript has one writer at a time, but may be read meanwhile. The `testing` feature has a
/// conformance suite.
///
/// In SQL, one table `(id, position, line)` with a text column will do.
#[async_trait]
pub trait TranscriptStore: Debug + Send + Sync + 'static {
    /// All the lines, header first, or `None` if there is no such transcript.
    async fn load(&self, id: &str) -> Result<Option<Vec<String>>>;

    /// Only the first line, or `None` if there is no such transcript.
    async fn header(&self, id: &str) -> Result<Option<String>>;

    /// Creates or replaces a transcript. There is at least one line.
    async fn save(&self, id: &str, lines: &[String]) -> Result<()>;

    /// Adds `line` to the end. A missing transcript is created with `header` before it; an
    /// existing one keeps the header that it has.
    async fn append(&self, id: &str, header: &str, line: &str) -> Result<()>;

    /// Like [`append`](Self::append), for the line of a turn that has just begun. It need not be
    /// durable before the next write is.
    async fn mark_in_flight(&self, id: &str, header: &str, line: &str) -> Result<()> {
        self.append(id, header, line).await
    }

    /// Moves a transcript to an unused id, to set it aside or retain it as failed. A missing one
    /// is fine. A crash may leave both, but never neither.
    async fn rename(&self, from: &str, to: &str) -> Result<()> {
        if let Some(lines) = self.load(from).await? {
            self.save(to, &lines).await?;
            self.delete(from).await?;
        }
        Ok(())
    }

    /// The ids that start with `prefix`, in any order. The prefix is empty or ends with `/`.
    async fn list(&self, prefix: &str) -> Result<Vec<String>>;

    /// Deletes a transcript. A missing one is fine.
    async fn delete(&self, id: &str) -> Result<()>;

    /// Where a person finds the transcript, for error messages.
    fn locate(&self, id: &str) -> String {
        format!("the transcript {id}")
    }

    /// Whether several runtimes can write to it, which rules out a [scratch](crate::Retention)
    /// retention. Beside a state store whose [leases expire](crate::StateStore::leases_expire), any
    /// store counts as shared.
    fn is_shared(&self) -> bool {
        false
    }
}

/// For a store that is shared, or chosen at run time.
#[async_trait]
impl<S: TranscriptStore + ?Sized> TranscriptStore for Arc<S> {
    async fn load(&self, id: &str) -> Result<Option<Vec<String>>> {
        (**self).load(id).await
    }

    async fn header(&self, id: &str) -> Result<Option<String>> {
        (**self).header(id).await
    }

    async fn save(&self, id: &str, lines: &[String]) -> Result<()> {
        (**self).save(id, lines).await
    }

    async fn append(&self, id: &str, header: &str, line: &str) -> Result<()> {
        (**self).append(id, header, line).await
    }

    async fn mark_in_flight(&self, id: &str, header: &str, line: &str) -> Result<()> {
        (**self).mark_in_flight(id, header, line).await
    }

    async fn rename(&self, from: &str, to: &str) -> Result<()> {
        (**self).rename(from, to).await
    }

    async fn list(&self, prefix: &str) -> Result<Vec<String>> {
        (**self).list(prefix).await
    }

    async fn delete(&self, id: &str) -> Result<()> {
        (**self).delete(id).await
    }

    fn locate(&self, id: &str) -> String {
        (**self).locate(id)
    }

    fn is_shared(&self) -> bool {
        (**self).is_shared()
    }
}

pub(super) fn check_id(id: &str) -> Result<()> {
    let allowed = |byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-' | b'_');
    if id.split('/').all(|segment| !segment.is_empty() && segment.bytes().all(allowed)) {
        return Ok(());
    }
    Err(Error::invalid_input(format!(
        "{id:?} is not a transcript's id; use segments of a-z, 0-9, - and _ joined by /"
    )))
}
