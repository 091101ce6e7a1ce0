//! The model's changes: only of its own files, never over text that it hasn't seen, and each once.

use std::sync::{Arc, Mutex};

use serde_json::json;

use super::{LIBRARY, View};
use crate::{
    memory::{Change, File},
    tool::ToolContext,
    types::{
        error::{Error, ErrorKind, Result},
        ids::json_hash,
        memory::Author,
    },
    util::sync::lock,
};

/// Why a change was not made.
#[derive(Clone, Copy)]
enum Held {
    HasLanded,
    Unseen,
}

impl View {
    /// `turns` are the numbers of those of a dream's turns that the change rests on.
    pub(super) async fn change(
        &self,
        path: &str,
        change: Change,
        turns: Option<Vec<u32>>,
        cx: &ToolContext,
    ) -> Result<&'static str> {
        self.require_own(path).await?;
        let (arguments, done) = match &change {
            Change::Write(content) => (json!([content]), "Saved."),
            Change::Edit { old, new } => (json!([old, new]), "Saved."),
            Change::Delete => (json!([]), "Deleted."),
        };
        let call = json_hash(json!([cx.conversation_key(), cx.turn_key(), path, arguments]));
        let mut notes = self.notes.clone();
        notes.author = self.author(turns.unwrap_or_default(), cx);
        let is_repeat = {
            let mut landed = lock(&self.landed);
            landed.iter().position(|it| *it == call).map(|at| landed.swap_remove(at)).is_some()
        };
        notes.call = Some(call);
        let is_edit = matches!(change, Change::Edit { .. });
        let is_repeat = is_repeat && !(is_edit && lock(&self.rewritten).contains(path));

        // Whether the file's text was seen, and why the change is held back if it is.
        let verdict = Arc::new(Mutex::new((false, None)));
        let (seen, wanted, author, found) = (
            lock(&self.seen).0.clone(),
            change.clone(),
            notes.author.clone(),
            Arc::clone(&verdict),
        );
        let agrees = move |file: &File| {
            let is_seen = seen.has(file);
            let held = match &wanted {
                _ if is_repeat && has_landed(&wanted, file, &author) => Some(Held::HasLanded),
                Change::Write(_) | Change::Delete if !is_seen => Some(Held::Unseen),
                _ => None,
            };
            *lock(&found) = (is_seen, held);
            Ok(held.is_none())
        };
        let changed = notes.change(path, change, agrees).await?;
        let (was_seen, held) = *lock(&verdict);
        lock(&self.rewritten).extend((held.is_none() && !is_edit).then(|| path.to_owned()));
        if let Some(Held::Unseen) = held {
            return Err(self.unseen(path).await?);
        }
        // The change is stored, so it must not be reported as a failure.
        if let Some(file) = changed.filter(|_| was_seen)
            && let Err(error) = self.note_read(&file, true).await
        {
            tracing::warn!(%error, "a later turn will have to read a note before it replaces that");
        }
        Ok(done)
    }

    async fn require_own(&self, path: &str) -> Result<()> {
        let library = self.agent.runtime.copies.library(&self.agent.address).await?;
        let is_hosts = path.starts_with(LIBRARY) && !library.index.files.is_empty()
            || self.has_own_notes()
                && self.agent.memory.find(path).await.is_ok_and(|it| it.version.is_some());
        if !is_hosts || self.notes.find(path).await?.version.is_some() {
            return Ok(());
        }
        let message = format!(
            "{path} is the application's, and you can't change it; keep your notes under another path"
        );
        Err(Error::new(ErrorKind::MemoryRefused, message))
    }

    fn author(&self, numbers: Vec<u32>, cx: &ToolContext) -> Author {
        let conversation = self.subject.key.to_string();
        let Some(dream) = &self.dream else {
            return Author::Turn { conversation, turn: cx.turn_key().to_owned() };
        };
        let named = dream.turns.iter().zip(1..).filter(|(_, number)| numbers.contains(number));
        let named = Vec::from_iter(named.map(|(turn, _)| turn.clone()));
        let turns = if named.is_empty() { dream.turns.clone() } else { named };
        Author::Dream { dream: dream.key.clone(), conversation, turns }
    }

    /// The refusal has the file's text, which spares the model a step.
    async fn unseen(&self, path: &str) -> Result<Error> {
        let (file, why) = (
            self.notes.find(path).await?,
            "has text that you haven't seen, so nothing was changed",
        );
        let message = match file.content().filter(|content| self.fits_result(content)) {
            Some(content) => {
                self.note_read(&file, false).await?;
                format!(
                    "{path} {why}. Try again and keep what still holds of it, or use memory_edit. It now says:\n{content}"
                )
            }
            None => {
                format!("{path} {why}. Read it with memory_read, and change it with memory_edit.")
            }
        };
        Ok(Error::new(ErrorKind::MemoryRefused, message))
    }
}

/// For a call that an earlier attempt made too. A write over the turn's own text is safe to make again,
/// and the model may mean it.
fn has_landed(change: &Change, file: &File, author: &Author) -> bool {
    let is_own = file.version.as_ref().is_some_and(|(_, version)| version.author == *author);
    matches!(change, Change::Edit { .. }) || !is_own
}
