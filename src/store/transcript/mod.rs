//! The host's own record of each conversation, and the rules that hold for every store.

mod file;
mod format;
#[cfg(fuzzing)]
pub(crate) mod fuzz;
mod memory;
mod store;
#[cfg(test)]
mod tests;
mod timed;

use std::{sync::Arc, time::SystemTime};

pub use file::FileTranscriptStore;
pub use format::{Transcript, TranscriptTurn};
pub use memory::InMemoryTranscriptStore;
pub use store::TranscriptStore;
pub(crate) use timed::{TimedTranscripts, TranscriptHandle};

use crate::{
    types::{error::Result, message::Status, time},
    util::threads::blocking,
};

// No agent's id starts with `_`, so these never meet a conversation's transcript.
const SET_ASIDE: &str = "_aside/";
const FAILED: &str = "_failed/";
pub(crate) const MAX_FAILED: usize = 50;

/// How long a transcript lives.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Retention {
    /// Until its conversation or agent is deleted.
    #[default]
    Keep,
    /// It starts empty, and a clean close deletes it. If its last turn failed or was interrupted,
    /// it moves below `_failed/` instead, where the
    /// [newest](crate::RuntimeBuilder::max_failed_transcripts) are kept.
    Scratch,
    /// Like [`Scratch`](Self::Scratch), but one that a crash left behind is carried on.
    ScratchResuming,
}

/// A [`TranscriptStore`] with the rules on versions, owners and retention. Cheap to clone.
///
/// ```
/// # use letta_agent::{FileTranscriptStore, Transcripts};
/// # async fn example() -> letta_agent::Result<()> {
/// let transcripts = Transcripts::new(FileTranscriptStore::open("state/transcripts").await?);
/// for id in transcripts.ids().await? {
///     let turns = transcripts.read(&id).await?.unwrap_or_default().turns;
///     println!("{id}: {} turns", turns.len());
/// }
/// # Ok(()) }
/// ```
///
/// # Owners
///
/// A runtime's transcripts are owned by the Letta agent's id. If it finds one with another owner or
/// none, it moves that to `_aside/<id>_<time>` and starts a new one. A change of model keeps a
/// transcript. Opening checks only the header, and reading checks every line. Deleting a
/// conversation's transcript deletes its copies in `_aside/` and `_failed/` too.
///
/// # Errors
///
/// Its methods pass on the store's errors, such as [`Store`](crate::ErrorKind::Store) or
/// [`StoreUnavailable`](crate::ErrorKind::StoreUnavailable).
#[derive(Clone, Debug)]
pub struct Transcripts {
    store: Arc<dyn TranscriptStore>,
    retention: Retention,
    max_failed: usize,
    owner: Option<String>,
    model: Option<String>,
}

impl Transcripts {
    /// Keeps transcripts in `store`.
    pub fn new(store: impl TranscriptStore) -> Self {
        Self {
            store: Arc::new(store),
            retention: Retention::Keep,
            max_failed: MAX_FAILED,
            owner: None,
            model: None,
        }
    }

    /// Makes [`read`](Self::read) skip a transcript that has another owner, or none.
    #[must_use]
    pub fn owned_by(self, owner: impl Into<String>) -> Self {
        Self { owner: Some(owner.into()), ..self }
    }

    /// Makes [`read`](Self::read) skip a transcript whose latest turn had another model. A
    /// reasoning effort such as `:high` or `-low` doesn't count.
    #[must_use]
    pub fn for_model(self, model: impl Into<String>) -> Self {
        Self { model: Some(model.into()), ..self }
    }

    pub(crate) fn retention(mut self, retention: Retention) -> Self {
        self.retention = retention;
        self
    }

    pub(crate) fn max_failed(self, max_failed: usize) -> Self {
        Self { max_failed, ..self }
    }

    /// The ids of all transcripts, sorted, with those below `_aside/` and `_failed/`.
    pub async fn ids(&self) -> Result<Vec<String>> {
        let mut ids = self.store.list("").await?;
        ids.sort_unstable();
        Ok(ids)
    }

    /// Reads a transcript, and changes nothing.
    ///
    /// It is `None` if it is missing or skipped. One that is damaged or of an unknown version is an
    /// error, whoever owns it.
    ///
    /// # Errors
    ///
    /// - [`InvalidInput`](crate::ErrorKind::InvalidInput), if `id` can't be a transcript's.
    /// - [`Corrupt`](crate::ErrorKind::Corrupt) or [`NewerFormat`](crate::ErrorKind::NewerFormat),
    ///   if it is damaged or of an unknown version.
    pub async fn read(&self, id: &str) -> Result<Option<Transcript>> {
        self.read_matching(id, self.owner.as_deref(), self.model.as_deref()).await
    }

    async fn read_matching(
        &self,
        id: &str,
        owner: Option<&str>,
        model: Option<&str>,
    ) -> Result<Option<Transcript>> {
        store::check_id(id)?;
        let Some(lines) = self.store.load(id).await? else { return Ok(None) };
        let place = self.store.locate(id);
        let transcript = blocking(move || format::decode(&place, &lines)).await?;
        let foreign = owner.is_some() && transcript.owner.as_deref() != owner;
        let other_model = (model.zip(transcript.model.as_deref()))
            .is_some_and(|(wanted, found)| without_effort(wanted) != without_effort(found));
        Ok((!foreign && !other_model).then_some(transcript))
    }

    pub(crate) async fn read_own(&self, id: &str, owner: &str) -> Result<Option<Transcript>> {
        self.read_matching(id, Some(owner), None).await
    }

    /// Makes `id` ready for `owner` to write to. It reads only the header.
    pub(crate) async fn open(&self, id: &str, owner: &str) -> Result<()> {
        match self.retention {
            Retention::Scratch => self.empty(id, owner).await,
            _ => self.claim(id, owner).await.map(drop),
        }
    }

    /// Leaves nothing at `id`: `owner`'s transcript is deleted, and another's is set aside.
    pub(crate) async fn empty(&self, id: &str, owner: &str) -> Result<()> {
        if self.claim(id, owner).await? {
            self.store.delete(id).await?;
        }
        Ok(())
    }

    /// Notes that a turn has begun. The transcript must have been opened.
    pub(crate) async fn mark_in_flight(
        &self,
        id: &str,
        owner: &str,
        model: &str,
        turn: &TranscriptTurn,
    ) -> Result<()> {
        let line =
            format::encode_turn(TranscriptTurn { status: None, ..turn.clone() }, Some(model))?;
        self.store.mark_in_flight(id, &format::encode_header(owner, Some(model))?, &line).await
    }

    /// Adds a finished turn, durably. The transcript must have been opened.
    pub(crate) async fn record(
        &self,
        id: &str,
        owner: &str,
        model: &str,
        turn: &TranscriptTurn,
    ) -> Result<()> {
        let line = format::encode_turn(turn.clone(), Some(model))?;
        self.store.append(id, &format::encode_header(owner, Some(model))?, &line).await
    }

    /// Adds a finished turn unless a run that crashed already did.
    pub(crate) async fn record_once(
        &self,
        id: &str,
        owner: &str,
        model: &str,
        turn: &TranscriptTurn,
    ) -> Result<()> {
        self.claim(id, owner).await?;
        let turns = self.read_own(id, owner).await?.unwrap_or_default().turns;
        if turns.iter().any(|known| known.id == turn.id && known.status.is_some()) {
            return Ok(());
        }
        self.record(id, owner, model, turn).await
    }

    /// Makes `to` hold the finished turns of `from`; one in flight would never end there.
    pub(crate) async fn copy(&self, from: &str, to: &str, owner: &str) -> Result<()> {
        let source = self.read_own(from, owner).await?;
        match source {
            Some(source) => self.save(to, owner, source, || Ok(())).await,
            None => self.empty(to, owner).await,
        }
    }

    /// Ends the transcript before the turn `first`, if it has that turn and `may_write` agrees.
    pub(crate) async fn drop_from(
        &self,
        id: &str,
        owner: &str,
        first: &str,
        may_write: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let Transcript { model, mut turns, .. } =
            self.read_own(id, owner).await?.unwrap_or_default();
        let Some(kept) = turns.iter().position(|turn| turn.id == first) else { return Ok(()) };
        turns.truncate(kept);
        let lines = encode_finished(owner, model, turns).await?;
        may_write()?;
        self.store.save(id, &lines).await
    }

    /// Applies the retention at a clean close.
    pub(crate) async fn close(&self, id: &str) -> Result<()> {
        if !self.is_scratch() {
            return Ok(());
        }
        let Some(transcript) = self.read(id).await? else { return Ok(()) };
        let ended_well = |turn: &TranscriptTurn| {
            matches!(turn.status, Some(Status::Completed | Status::Cancelled))
        };
        if transcript.turns.last().is_none_or(ended_well) {
            return self.store.delete(id).await;
        }
        self.shelve(FAILED, id).await?;
        let mut failed = self.store.list(FAILED).await?;
        failed.sort_by(|a, b| split_stamp(b).1.cmp(split_stamp(a).1));
        for old in failed.iter().skip(self.max_failed) {
            self.store.delete(old).await?;
        }
        Ok(())
    }

    pub(crate) fn is_scratch(&self) -> bool {
        self.retention != Retention::Keep
    }

    /// Purges a transcript with its set-aside and failed copies.
    pub(crate) async fn delete(&self, id: &str) -> Result<()> {
        for id in self.with_copies(id).await? {
            self.store.delete(&id).await?;
        }
        Ok(())
    }

    /// Has `change` see each line's turn in a transcript and its copies, and stores those of which it says
    /// that it changed any, if `may_write` agrees. Says whether there was one.
    pub(crate) async fn rewrite(
        &self,
        id: &str,
        change: impl Fn(&mut TranscriptTurn) -> bool + Clone + Send + 'static,
        may_write: impl Fn() -> Result<()>,
    ) -> Result<bool> {
        let mut is_changed = false;
        for id in self.with_copies(id).await? {
            let Some(lines) = self.store.load(&id).await? else { continue };
            let (place, change) = (self.store.locate(&id), change.clone());
            if let Some(lines) = blocking(move || format::rewrite(&place, lines, change)).await? {
                may_write()?;
                self.store.save(&id, &lines).await?;
                is_changed = true;
            }
        }
        Ok(is_changed)
    }

    /// Replaces `owner`'s transcript by these turns.
    pub(crate) async fn save(
        &self,
        id: &str,
        owner: &str,
        transcript: Transcript,
        may_write: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        self.claim(id, owner).await?;
        let lines = encode_finished(owner, transcript.model, transcript.turns).await?;
        may_write()?;
        self.store.save(id, &lines).await
    }

    /// The ids of a transcript's set-aside and failed copies, and last its own.
    async fn with_copies(&self, id: &str) -> Result<Vec<String>> {
        store::check_id(id)?;
        let mut ids = Vec::new();
        for shelf in [SET_ASIDE, FAILED] {
            let copies = self.store.list(shelf).await?.into_iter();
            ids.extend(copies.filter(|copy| split_stamp(copy).0.strip_prefix(shelf) == Some(id)));
        }
        ids.push(id.to_owned());
        Ok(ids)
    }

    /// Sets a foreign transcript aside, and says whether `owner` has one at `id`.
    async fn claim(&self, id: &str, owner: &str) -> Result<bool> {
        store::check_id(id)?;
        let Some(line) = self.store.header(id).await? else { return Ok(false) };
        if format::decode_header(&self.store.locate(id), &line)?.owner.as_deref() == Some(owner) {
            return Ok(true);
        }
        let moved_to = self.shelve(SET_ASIDE, id).await?;
        tracing::warn!(id, moved_to, "set aside a transcript of another owner");
        Ok(false)
    }

    async fn shelve(&self, shelf: &str, id: &str) -> Result<String> {
        let now = time::since(SystemTime::UNIX_EPOCH).as_nanos();
        let copy = format!("{shelf}{id}_{now:020}");
        self.store.rename(id, &copy).await.map(|()| copy)
    }
}

async fn encode_finished(
    owner: &str,
    model: Option<String>,
    turns: Vec<TranscriptTurn>,
) -> Result<Vec<String>> {
    let header = format::encode_header(owner, model.as_deref());
    blocking(move || {
        let finished = turns.into_iter().filter(|turn| turn.status.is_some());
        let lines = finished.map(|turn| format::encode_turn(turn, None));
        std::iter::once(header).chain(lines).collect()
    })
    .await
}

/// A shelved copy's id, as what comes before its time stamp and the stamp.
fn split_stamp(copy: &str) -> (&str, &str) {
    copy.rsplit_once('_').unwrap_or((copy, ""))
}

fn without_effort(model: &str) -> &str {
    const EFFORTS: [&str; 6] = ["none", "minimal", "low", "medium", "high", "xhigh"];
    match model.rsplit_once([':', '-']) {
        Some((base, effort)) if EFFORTS.contains(&effort) => base,
        // After a hyphen, `max` is part of some models' names.
        _ => model.strip_suffix(":max").unwrap_or(model),
    }
}
