//! A runtime's way to its conversations' transcripts, in which every call has a time limit.

use std::{collections::HashSet, sync::Mutex, time::Duration};

use super::{Transcript, TranscriptTurn, Transcripts};
use crate::{
    store::within,
    types::{
        error::{Error, Result},
        ids::LettaAgentId,
    },
    util::sync::lock,
};

#[derive(Debug)]
pub(crate) struct TimedTranscripts {
    transcripts: Transcripts,
    timeout: Duration,
    /// The scratch transcripts that this runtime has begun, to be closed with it.
    scratch: Mutex<HashSet<String>>,
}

/// One conversation's transcript, as its agent sees it.
pub(crate) struct TranscriptHandle<'a> {
    all: &'a TimedTranscripts,
    id: String,
    owner: &'a str,
}

impl TimedTranscripts {
    pub(crate) fn new(transcripts: Transcripts, timeout: Duration) -> Self {
        Self { transcripts, timeout, scratch: Mutex::default() }
    }

    /// `id` is the conversation's path.
    pub(crate) fn of<'a>(&'a self, id: String, owner: &'a LettaAgentId) -> TranscriptHandle<'a> {
        TranscriptHandle { all: self, id, owner: owner.as_str() }
    }

    /// Purges a transcript with its copies, whoever owns it.
    pub(crate) async fn delete(&self, id: &str) -> Result<()> {
        within(self.timeout, self.transcripts.delete(id)).await
    }

    pub(crate) fn is_scratch(&self) -> bool {
        self.transcripts.is_scratch()
    }

    /// Takes a transcript as it is for this runtime's own, so that opening it won't empty it.
    pub(crate) fn keep(&self, id: &str) {
        if self.transcripts.is_scratch() {
            lock(&self.scratch).insert(id.to_owned());
        }
    }

    /// Applies the retention to the scratch transcripts.
    pub(crate) async fn close(&self) -> Result<()> {
        let ids = std::mem::take(&mut *lock(&self.scratch));
        let mut all = Ok(());
        for id in ids {
            let closed = within(self.timeout, self.transcripts.close(&id)).await;
            // A damaged transcript says nothing of the rest, but a silent store would hold up each.
            if closed.as_ref().is_err_and(Error::is_retryable) {
                return closed;
            }
            all = all.and(closed);
        }
        all
    }
}

impl TranscriptHandle<'_> {
    /// Makes it ready to be written to. This empties a scratch transcript, once in each runtime.
    pub(crate) async fn open(&self) -> Result<()> {
        if !lock(&self.all.scratch).contains(&self.id) {
            self.timed(self.all.transcripts.open(&self.id, self.owner)).await?;
        }
        self.all.keep(&self.id);
        Ok(())
    }

    pub(crate) async fn read(&self) -> Result<Option<Transcript>> {
        self.timed(self.all.transcripts.read_own(&self.id, self.owner)).await
    }

    pub(crate) async fn save(
        &self,
        transcript: Transcript,
        may_write: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        self.timed(self.all.transcripts.save(&self.id, self.owner, transcript, may_write)).await
    }

    pub(crate) async fn rewrite(
        &self,
        change: impl Fn(&mut TranscriptTurn) -> bool + Clone + Send + 'static,
        may_write: impl Fn() -> Result<()>,
    ) -> Result<bool> {
        self.timed(self.all.transcripts.rewrite(&self.id, change, may_write)).await
    }

    pub(crate) async fn empty(&self) -> Result<()> {
        self.timed(self.all.transcripts.empty(&self.id, self.owner)).await
    }

    pub(crate) async fn copy_to(&self, id: &str) -> Result<()> {
        self.timed(self.all.transcripts.copy(&self.id, id, self.owner)).await
    }

    pub(crate) async fn drop_from(
        &self,
        first: &str,
        may_write: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        self.timed(self.all.transcripts.drop_from(&self.id, self.owner, first, may_write)).await
    }

    pub(crate) async fn mark_in_flight(&self, model: &str, turn: &TranscriptTurn) -> Result<()> {
        self.timed(self.all.transcripts.mark_in_flight(&self.id, self.owner, model, turn)).await
    }

    pub(crate) async fn record(&self, model: &str, turn: &TranscriptTurn) -> Result<()> {
        self.timed(self.all.transcripts.record(&self.id, self.owner, model, turn)).await
    }

    /// Records the turn unless a run that crashed already did, which takes a full read.
    pub(crate) async fn record_once(&self, model: &str, turn: &TranscriptTurn) -> Result<()> {
        self.timed(self.all.transcripts.record_once(&self.id, self.owner, model, turn)).await
    }

    async fn timed<T>(&self, call: impl Future<Output = Result<T>>) -> Result<T> {
        within(self.all.timeout, call).await
    }
}
