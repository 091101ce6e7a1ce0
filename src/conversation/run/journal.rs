//! What a run has decided so far. Each entry is durable before it is acted on.

use std::{sync::Arc, time::SystemTime};

use super::RunOptions;
use crate::{
    definition::request::TurnRequest,
    store::state::{keys::RUNS, records::RunEntry},
    turn::{Mode, Turn, TurnQueue, archived, forgotten},
    types::{
        error::{Error, ErrorKind, Result},
        ids::{TurnKey, random_id},
        outcome::RunEnd,
        time::{self, FOREVER},
    },
};

pub(super) struct Journal {
    queue: Arc<TurnQueue>,
    key: TurnKey,
    entries: Vec<RunEntry>,
    /// What the keys of its rounds start with.
    stem: String,
    pub max_rounds: Option<u32>,
    pub deadline: Option<SystemTime>,
}

impl Journal {
    /// The journal of the run with this key, which begins now unless it has begun before.
    pub(super) async fn open(
        queue: &Arc<TurnQueue>,
        key: TurnKey,
        request: &TurnRequest,
        options: &RunOptions,
    ) -> Result<Self> {
        let (digest, time) = (request.digest(&request.message()), time::now());
        let (state, record) = (&queue.services.state, RUNS.of_turn(&queue.address, &key));
        let mut entries = state.entries(&record).await?;
        if entries.is_empty() {
            let begun = RunEntry::Begun {
                key: key.clone(),
                salt: random_id(),
                digest: digest.clone(),
                time,
                max_rounds: options.max_rounds,
                deadline: options.deadline.map(|span| time + span.min(FOREVER)),
            };
            entries = append_at(queue, &key, 0, begun).await?;
        }
        let Some((RunEntry::Begun { digest: recorded, max_rounds, deadline, .. }, stem)) =
            entries.first().and_then(|first| Some((first.clone(), first.round_stem()?)))
        else {
            return Err(state.corrupt(&record, "its first entry is missing"));
        };
        if recorded != digest {
            let message = format!(
                "the run key {:?} was already used with other input; use a new key",
                key.as_str()
            );
            return Err(Error::new(ErrorKind::KeyConflict, message));
        }
        Ok(Self { queue: Arc::clone(queue), key, entries, stem, max_rounds, deadline })
    }

    /// Appends an entry and reloads the journal. If another caller of the same run has appended one
    /// meanwhile, theirs is kept and this one is dropped.
    pub(super) async fn append(&mut self, entry: RunEntry) -> Result<()> {
        self.entries = append_at(&self.queue, &self.key, self.entries.len(), entry).await?;
        Ok(())
    }

    pub(super) fn round_key(&self, index: usize) -> Result<TurnKey> {
        TurnKey::new(&format!("{}-{}", self.stem, index + 1))
    }

    pub(super) async fn find_round(&self, index: usize) -> Result<Option<Turn>> {
        self.queue.look_up(self.round_key(index)?).await
    }

    /// The rounds that need nothing more: neither sending nor checking.
    pub(super) fn finished_rounds(&self) -> usize {
        match self.entries.last() {
            Some(RunEntry::Ended { rounds, .. }) => *rounds,
            _ => self.entries.len().saturating_sub(1),
        }
    }

    /// The message of the current round, unless that is the first.
    pub(super) fn message(&self) -> Option<&str> {
        match self.entries.last()? {
            RunEntry::Round { message, .. } => Some(message),
            _ => None,
        }
    }

    pub(super) fn unmet(&self) -> &[String] {
        match self.entries.last() {
            Some(RunEntry::Round { unmet, .. } | RunEntry::Ended { unmet, .. }) => unmet,
            _ => &[],
        }
    }

    pub(super) fn end(&self) -> Option<RunEnd> {
        match self.entries.last()? {
            RunEntry::Ended { end, .. } => Some(*end),
            _ => None,
        }
    }
}

/// Writes the entry only if the record has exactly `position` entries, and returns all the entries
/// that it then has.
async fn append_at(
    queue: &Arc<TurnQueue>,
    key: &TurnKey,
    position: usize,
    entry: RunEntry,
) -> Result<Vec<RunEntry>> {
    let (tasks, record) = (&queue.services.tasks, RUNS.of_turn(&queue.address, key));
    let queue = Arc::clone(queue);
    let append = async move {
        let queue = &queue;
        queue
            .exclusive(Mode::Wait, |owner| async move {
                if owner.record().await?.archived && position == 0 {
                    return Err(archived(&queue.address));
                }
                let mut entries = queue.services.state.entries(&record).await?;
                if entries.len() < position {
                    return Err(forgotten(&queue.address));
                }
                if entries.len() == position {
                    match position {
                        0 => owner.lease().put(&record, &entry).await?,
                        _ => owner.lease().append(&record, &entry).await?,
                    }
                    entries.push(entry);
                }
                Ok(entries)
            })
            .await
    };
    tasks.finish(append).await
}
