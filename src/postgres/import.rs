//! Copies a state directory into the database.

use std::path::Path;

use super::{
    PostgresStore,
    records::{Change, Records},
};
use crate::{
    store::{
        state::{FileStateStore, StateStore, keys},
        transcript::{FileTranscriptStore, TranscriptStore},
    },
    types::error::{Error, ErrorKind, Result},
};

/// What [`PostgresStore::import`] did.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Imported {
    /// State records that were copied.
    pub records: usize,
    /// Transcripts that were copied.
    pub transcripts: usize,
    /// Records and transcripts that the database has already, or got from an earlier import.
    pub skipped: usize,
}

impl PostgresStore {
    /// Copies the records and transcripts of a [state directory](crate::RuntimeBuilder::state_dir),
    /// and leaves them there too. Do it before the replicas first start.
    ///
    /// It is safe to repeat, after a failure as well: it overwrites nothing, and doesn't bring back
    /// what was deleted since. Agents come with their memory and their messages, once the store has
    /// [taken them in](crate::Runtime::take_in_agents).
    ///
    /// ```
    /// # use letta_agent::postgres::PostgresStore;
    /// # async fn example(store: PostgresStore) -> letta_agent::Result<()> {
    /// let imported = store.import("/var/lib/my-app").await?;
    /// println!("{} records, {} transcripts", imported.records, imported.transcripts);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// - [`NotFound`](ErrorKind::NotFound), if the directory has no records.
    /// - [`Busy`](ErrorKind::Busy), if a runtime has it open.
    /// - [`Corrupt`](ErrorKind::Corrupt), [`Store`](ErrorKind::Store) or
    ///   [`StoreUnavailable`](ErrorKind::StoreUnavailable), if a file can't be read or the database
    ///   fails.
    pub async fn import(&self, state_dir: impl AsRef<Path>) -> Result<Imported> {
        let dir = state_dir.as_ref();
        // Opening would create it, and a mistyped path would then pass for an empty store.
        if !tokio::fs::try_exists(dir.join("records")).await.unwrap_or(true) {
            let message = format!(
                "{} has no records; name the directory that the runtime had as its `state_dir`",
                dir.display()
            );
            return Err(Error::new(ErrorKind::NotFound, message));
        }
        // Its lock keeps runtimes out until the copy is done.
        let records = FileStateStore::open(dir).await?;
        let transcripts = FileTranscriptStore::open(dir.join("transcripts")).await?;
        let (keys, ids) = (records.list("").await?, transcripts.list("").await?);
        let mut imported = Imported::default();
        for id in &ids {
            imported.transcripts +=
                copy(self.transcripts(), id, transcripts.load(id).await?).await?;
        }
        for key in &keys {
            imported.records += copy(self.state(), key, records.get(key).await?).await?;
        }
        // Without this record the next start migrates the store, as these records need.
        let format = keys::format();
        if imported.records > 0 && !keys.iter().any(|key| key == format.as_str()) {
            self.state().write(None, format.as_str(), Change::Delete).await?;
        }
        imported.skipped = keys.len() + ids.len() - imported.records - imported.transcripts;
        Ok(imported)
    }
}

/// How many were copied: one or none.
async fn copy(to: Records<'_>, key: &str, lines: Option<Vec<String>>) -> Result<usize> {
    let Some(lines) = lines else { return Ok(0) };
    to.write(None, key, Change::Import(&lines)).await.map(usize::from)
}
