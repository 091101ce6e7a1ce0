use std::{
    collections::HashMap,
    fmt,
    sync::{Arc, Mutex},
};

use async_trait::async_trait;

use super::TranscriptStore;
use crate::{types::error::Result, util::sync::lock};

/// Transcripts that last as long as the process. Clones share them.
#[derive(Clone, Default)]
pub struct InMemoryTranscriptStore(Arc<Mutex<HashMap<String, Vec<String>>>>);

impl InMemoryTranscriptStore {
    /// An empty store.
    pub fn new() -> Self {
        Self::default()
    }
}

impl fmt::Debug for InMemoryTranscriptStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("InMemoryTranscriptStore").finish_non_exhaustive()
    }
}

#[async_trait]
impl TranscriptStore for InMemoryTranscriptStore {
    async fn load(&self, id: &str) -> Result<Option<Vec<String>>> {
        Ok(lock(&self.0).get(id).cloned())
    }

    async fn header(&self, id: &str) -> Result<Option<String>> {
        Ok(lock(&self.0).get(id).and_then(|lines| lines.first().cloned()))
    }

    async fn save(&self, id: &str, lines: &[String]) -> Result<()> {
        lock(&self.0).insert(id.to_owned(), lines.to_vec());
        Ok(())
    }

    async fn append(&self, id: &str, header: &str, line: &str) -> Result<()> {
        let mut transcripts = lock(&self.0);
        let lines = transcripts.entry(id.to_owned()).or_insert_with(|| vec![header.to_owned()]);
        lines.push(line.to_owned());
        Ok(())
    }

    async fn list(&self, prefix: &str) -> Result<Vec<String>> {
        Ok(lock(&self.0).keys().filter(|id| id.starts_with(prefix)).cloned().collect())
    }

    async fn delete(&self, id: &str) -> Result<()> {
        lock(&self.0).remove(id);
        Ok(())
    }
}
