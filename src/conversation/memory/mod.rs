//! What the model of one conversation is shown, finds and may change of its agent's memory.
//!
//! The agent's own files reach the prompt through Letta's copy. The library and a stranger's notes are
//! added by the gateway.

mod finding;
mod reading;
pub(crate) mod tools;
mod writing;

use std::{
    collections::{BTreeSet, HashSet},
    sync::{Arc, Mutex},
    time::SystemTime,
};

pub(crate) use self::finding::PAST;
use super::inner::AgentInner;
use crate::{
    copies::AgentCopy,
    letta::protocol::note::escape_tags,
    memory::{File, Memory},
    store::{
        memory::{
            Owner,
            shown::{self, NOT_SHOWN, Shown},
        },
        state::{keys::DREAMS, knowledge::Dream},
    },
    turn::{ConversationLease, SharedLease, forgotten},
    types::{
        error::{Error, ErrorKind, Result},
        ids::{ConversationAddress, short_hash},
        settings::MemoryAccess,
    },
    util::sync::lock,
};

/// The folder in which the model finds the library.
const LIBRARY: &str = "library/";
/// The conversation's record is read before every turn, so it remembers few notes as read.
const MAX_NOTES_READ: usize = 32;

/// One attempt at a turn, as the memory tools know it.
pub(crate) struct View {
    agent: Arc<AgentInner>,
    owner: SharedLease,
    /// Whose notes and past these are: the conversation itself, or the one that a dream reads.
    subject: ConversationAddress,
    dream: Option<Dream>,
    /// The files that the model writes.
    notes: Memory,
    /// What the model had read when it began its latest calls, and what it has been sent by now.
    seen: Mutex<(Seen, Seen)>,
    /// The digests of the calls that changed a file before the turn was cut off.
    landed: Mutex<Vec<String>>,
    /// The paths that this attempt has written or deleted anew, after which its edits are needed again.
    rewritten: Mutex<HashSet<String>>,
    /// Held to change the record of whom the conversation has quoted.
    quoting: tokio::sync::Mutex<()>,
}

#[derive(Clone, Default)]
struct Seen {
    /// The newest version in the prompt, and the files that had no room there.
    version: u64,
    cut: BTreeSet<String>,
    /// The digests of other texts.
    texts: HashSet<String>,
}

impl Seen {
    fn has(&self, file: &File) -> bool {
        let Some(((number, _), content)) = file.version.as_ref().zip(file.content()) else {
            return true;
        };
        file.is_always_shown && *number <= self.version && !self.cut.contains(&file.path)
            || self.texts.contains(&short_hash(content))
    }
}

impl View {
    /// `resumed` is when the turn was queued, if it has been cut off since.
    pub(super) async fn open(
        agent: &Arc<AgentInner>,
        owner: &ConversationLease,
        resumed: Option<SystemTime>,
    ) -> Result<Arc<Self>> {
        let (mut subject, mut dream) = (owner.address().clone(), None);
        if let Some(path) = subject.dreamt_path() {
            let open = agent.state().get(&DREAMS.at(&path)).await?.and_then(|dreamt| dreamt.open);
            subject.key =
                dream.insert(open.ok_or_else(|| forgotten(&subject))?).conversation.clone();
        }
        let (mut notes, mut landed) = (agent.notes_of(&subject), Vec::new());
        notes.dreamt = dream.as_ref().map(|dream| (subject.clone(), dream.clone()));
        if resumed.is_some() {
            let versions = notes.versions();
            let latest = versions.since(versions.index().await?.version, resumed).await?;
            landed.extend(latest.into_iter().filter_map(|(_, version)| version.call));
        }
        let seen = Seen {
            texts: owner.record().await?.notes_read.into_iter().collect(),
            ..Seen::default()
        };
        let view = Arc::new(Self {
            agent: Arc::clone(agent),
            owner: owner.share(),
            seen: Mutex::new((seen.clone(), seen)),
            landed: Mutex::new(landed),
            rewritten: Default::default(),
            quoting: Default::default(),
            subject,
            dream,
            notes,
        });
        agent.runtime.views.insert(&owner.address().path(), &view);
        Ok(view)
    }

    /// Makes the text that has to be added to the prompt that Letta has compiled from this copy.
    /// `send` is given it, and says whether the model's next step gets it.
    pub(super) async fn show<Sent: Future<Output = bool>>(
        &self,
        copy: &AgentCopy,
        send: impl FnOnce(String) -> Sent,
    ) -> Result<()> {
        let ((mut version, fit), mut text) = (copy.shown(), String::new());
        let (limit, mut cut) = (shown::limit(fit.window), fit.cut.clone());
        let library = self.agent.runtime.copies.library(&self.agent.address).await?;
        let taken = render(&mut text, &library, LIBRARY, limit).0 + fit.chars;
        if library.index.files.len() > library.files.len()
            && self.agent.definition.0.memory != MemoryAccess::Off
        {
            text += &format!(
                "The application's documents are in {LIBRARY}. Search them with memory_search.\n\n"
            );
        }
        if self.has_own_notes() {
            let versions = self.notes.versions();
            let own = Shown::read(&versions, versions.index().await?).await?;
            (version, cut) =
                (own.index.version, render(&mut text, &own, "", limit.saturating_sub(taken)).1);
        }
        if send(escape_tags(text.trim_end())).await || !self.has_own_notes() {
            let sent = &mut lock(&self.seen).1;
            (sent.version, sent.cut) = (version, cut);
        }
        Ok(())
    }

    pub(super) fn begin_calls(&self) {
        let (read, sent) = &mut *lock(&self.seen);
        read.clone_from(sent);
    }

    fn has_own_notes(&self) -> bool {
        matches!(self.notes.owner, Owner::Conversation(_))
    }

    fn lease(&self) -> Result<ConversationLease> {
        ConversationLease::from_shared(&self.owner)
            .ok_or_else(|| Error::new(ErrorKind::Interrupted, "the turn is over"))
    }

    /// Notes that the model is being sent this file's text, or with `is_own` that it wrote that.
    async fn note_read(&self, file: &File, is_own: bool) -> Result<()> {
        let Some(digest) = file.content().map(short_hash) else { return Ok(()) };
        {
            let (read, sent) = &mut *lock(&self.seen);
            read.texts.extend(is_own.then(|| digest.clone()));
            sent.texts.insert(digest.clone());
            if file.is_always_shown && !sent.cut.contains(&file.path) {
                return Ok(());
            }
        }
        let owner = self.lease()?;
        owner
            .update_record(|record| {
                let read = &mut record.notes_read;
                read.extend((!read.contains(&digest)).then_some(digest));
                read.drain(..read.len().saturating_sub(MAX_NOTES_READ));
            })
            .await
    }
}

/// Returns the characters of the files that fit, and the paths of the rest.
fn render(
    text: &mut String,
    shown: &Shown,
    folder: &str,
    room: usize,
) -> (usize, BTreeSet<String>) {
    let (chars, cut) = shown.index.fit(room);
    for (path, content) in &shown.files {
        let content = if cut.contains(path) { NOT_SHOWN } else { content.trim_end() };
        *text += &format!("<{folder}{path}>\n{content}\n</{folder}{path}>\n\n");
    }
    (chars, cut)
}

impl std::fmt::Debug for View {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("View")
    }
}
