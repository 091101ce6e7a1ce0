//! Titles, archiving, forking and compacting.

use std::{cmp::Ordering, path::PathBuf, time::SystemTime};

use serde::{Deserialize, Serialize};

use super::{Conversation, creation, identity, replay, restore};
use crate::{
    copies::AgentCopy,
    letta::{
        client::{ConversationChange, LettaConversation},
        protocol::seal::Seal,
    },
    store::state::records::{ConversationRecord, Health},
    turn::{ConversationLease, Exclusive, Mode},
    types::{
        error::{Error, ErrorKind, Result},
        ids::{ConversationAddress, ConversationKey},
        sanitize::sanitize,
        time,
    },
};

const MAX_TITLE_CHARS: usize = 120;

/// What is known of a conversation.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ConversationInfo {
    /// The host's key.
    pub key: String,
    /// Its title, if it was given one.
    pub title: Option<String>,
    /// Whether it refuses turns.
    pub archived: bool,
    /// When it was created.
    #[serde(with = "crate::types::time")]
    pub created: SystemTime,
    /// When it last had a message, or else when it was created.
    #[serde(with = "crate::types::time")]
    pub last_active: SystemTime,
    /// Its working directory, if it has one.
    pub directory: Option<PathBuf>,
    /// The id of its copy in Letta, which changes when it is restored, rewound or stuck. It is empty
    /// from an erasure or an import until the next turn.
    pub letta_id: String,
    /// Letta's ids of unused copies, if a crash made its creation happen more than once.
    pub duplicates: Vec<String>,
}

impl ConversationInfo {
    pub(crate) fn new(record: ConversationRecord, in_letta: Option<&LettaConversation>) -> Self {
        let is_own = |found: &&LettaConversation| {
            record.letta_created.is_none_or(|created| found.created() == Some(created))
        };
        let in_letta = in_letta.filter(is_own);
        Self {
            key: record.address.key.to_string(),
            title: record.title,
            archived: record.archived,
            created: record.created,
            last_active: in_letta
                .and_then(LettaConversation::last_active)
                .max(record.last_active)
                .unwrap_or(record.created),
            directory: record.directory,
            letta_id: record.letta_id.to_string(),
            duplicates: record.duplicates,
        }
    }
}

impl Conversation {
    /// Its title, times and state.
    pub async fn info(&self) -> Result<ConversationInfo> {
        let record = self.stored_record().await?;
        let runtime = &self.inner.runtime;
        let in_letta = match runtime.copies.existing(&self.inner.reference, false).await? {
            Some(copy) => identity::find(runtime, &copy, &record).await?,
            None => None,
        };
        Ok(ConversationInfo::new(record, in_letta.as_ref()))
    }

    /// Sets its title, of 1 to 120 characters. The title is sanitised and put on one line.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](ErrorKind::InvalidInput), if the sanitised title is empty or too long.
    pub async fn rename(&self, title: &str) -> Result<()> {
        let title = sanitize(title).split_whitespace().collect::<Vec<_>>().join(" ");
        if !(1..=MAX_TITLE_CHARS).contains(&title.chars().count()) {
            return Err(Error::invalid_input(format!(
                "a title must have 1 to {MAX_TITLE_CHARS} characters"
            )));
        }
        self.update(ConversationChange::Title(title.clone()), |record| record.title = Some(title))
            .await
    }

    /// Makes it refuse new turns. Its history and recorded outcomes stay.
    pub async fn archive(&self) -> Result<()> {
        self.update(ConversationChange::Archived(true), |record| record.archived = true).await
    }

    /// Makes it take turns again.
    pub async fn unarchive(&self) -> Result<()> {
        self.update(ConversationChange::Archived(false), |record| record.archived = false).await?;
        // An archived conversation refuses follow-up turns, and some may have come due meanwhile.
        self.inner.wake();
        Ok(())
    }

    /// Copies its history, its transcript and its own notes into a new conversation with this key. Turn keys and
    /// parked approvals stay behind.
    ///
    /// ```
    /// # use letta_agent::Conversation;
    /// # async fn example(chat: Conversation) -> letta_agent::Result<()> {
    /// let what_if = chat.fork("ticket-981-draft").await?;
    /// what_if.send("Suppose that we refuse the refund.").await?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// - [`InvalidInput`](ErrorKind::InvalidInput), for the key.
    /// - [`AlreadyExists`](ErrorKind::AlreadyExists), if the key names a conversation.
    /// - [`Busy`](ErrorKind::Busy), while a turn is queued or running.
    /// - [`AgentMissing`](ErrorKind::AgentMissing), if the agent is being deleted.
    pub async fn fork(&self, key: impl AsRef<str>) -> Result<Self> {
        let address = ConversationAddress {
            agent: self.inner.address.clone(),
            key: ConversationKey::new(key.as_ref())?,
        };
        let copy = Self::new(&self.inner, &address);
        self.detached(|this| async move {
            // Both conversations are locked in the order of their keys, so that two forks in
            // opposite directions can't deadlock.
            let (this, to) = (&this, &copy);
            match this.key().cmp(to.key()) {
                Ordering::Equal => return Err(to.already_exists()),
                Ordering::Less => {
                    let with_copy = |source| {
                        to.queue.exclusive(Mode::Wait, |target| this.copy(source, to, target))
                    };
                    this.queue.exclusive(Mode::Idle, with_copy).await?;
                }
                Ordering::Greater => {
                    let with_source = |target| {
                        this.queue.exclusive(Mode::Idle, |source| this.copy(source, to, target))
                    };
                    to.queue.exclusive(Mode::Wait, with_source).await?;
                }
            }
            Ok(copy)
        })
        .await
    }

    async fn copy(&self, owner: Exclusive, copy: &Self, copy_owner: Exclusive) -> Result<()> {
        if copy.live_record(&copy_owner).await?.is_some() {
            return Err(copy.already_exists());
        }
        let (inner, address) = (&self.inner, copy.queue.address.clone());
        let agent = inner.copy().await?;
        restore::ensure_whole(&inner.runtime, &agent, &owner).await?;
        self.settle_in_letta(&owner, &agent).await?;
        let source = owner.record().await?;
        creation::announce_fork(&copy_owner, &address, &source.letta_id).await?;
        let (made, context) =
            creation::fork(inner, &agent, &copy_owner, &address, &source.letta_id, None).await?;
        let transcript = address.path();
        inner.transcript(&source.address).copy_to(&transcript).await?;
        creation::copy_memory(inner.state(), &copy_owner, &source.address, &address).await?;
        let record = ConversationRecord {
            address,
            letta_created: made.created(),
            letta_id: made.id,
            former_ids: Vec::new(),
            adopted_from: None,
            created: time::now(),
            archived: false,
            context,
            prompt: None,
            last_active: None,
            may_have_held_work: false,
            failed_turn: None,
            health: Health::Ready,
            duplicates: Vec::new(),
            ..source
        };
        creation::note_new(&agent, &record);
        creation::save_record(&copy_owner, record).await?;
        inner.runtime.services.transcripts.keep(&transcript);
        copy.queue.hub.touch();
        Ok(())
    }

    /// Has Letta replace its older history by a summary, for good. The transcript keeps every turn.
    ///
    /// If Letta doesn't answer, it may still finish late and erase any turns that came in between.
    /// That is why the conversation then goes on in a fork.
    ///
    /// # Errors
    ///
    /// - [`Busy`](ErrorKind::Busy), while a turn is queued or running.
    /// - [`Server`](ErrorKind::Server), if the model gives no whole summary. The history stays.
    /// - [`Timeout`](ErrorKind::Timeout), if Letta doesn't answer within the [request
    ///   timeout](crate::RuntimeBuilder::request_timeout). The next turn then goes on in a fork.
    pub async fn compact(&self) -> Result<()> {
        self.exclusive(Mode::Idle, |this, owner| async move {
            let (runtime, copy) = (&this.inner.runtime, this.inner.copy().await?);
            let (connection, record) =
                (&copy.connection, restore::ensure_whole(runtime, &copy, &owner).await?);
            // A summary of nothing would take the place of the recap that the next turn brings.
            if record.restoring
                && !connection.records(&record.letta_id, record.has_pictures).any().await?
            {
                return Ok(Ok(()));
            }
            // Mark the conversation as stuck until Letta answers. A compaction that finishes after
            // a timeout would erase the turns sent since, so those turns have to go to a fork.
            owner.update_record(|record| record.health = Health::Stuck).await?;
            let scope = copy.scope(&record.letta_id);
            // No seal in the history names the turns that failed last.
            let is_guarded = connection.detour_for(&this.inner.definition.0.model).is_some();
            let seal = (is_guarded && !record.left_out.is_empty())
                .then(|| Seal { left_out: record.left_out.clone(), ..Seal::default() });
            let compacted = connection.compact_conversation(&scope, seal).await;
            if compacted.as_ref().err().is_none_or(Error::is_refusal) {
                owner.update_record(|now| now.health = record.health).await?;
                restore::keep(runtime, &owner, None).await?;
            }
            if compacted.is_ok() {
                this.queue.dream_after_compaction(&owner).await;
            }
            // Its failure is passed on as a value, so that the lease is released in good order.
            Ok(compacted)
        })
        .await?
    }

    /// Suppresses Letta's replay of an unfinished turn, and aborts it if it is running.
    pub(super) async fn settle_in_letta(
        &self,
        owner: &ConversationLease,
        copy: &AgentCopy,
    ) -> Result<()> {
        let mut route = copy.connection.route(&copy.scope(&owner.record().await?.letta_id))?;
        replay::suppress(&self.inner, owner, copy, &mut route, &self.inner.definition.0.limits)
            .await
            .map(drop)
    }

    async fn update(
        &self,
        in_letta: ConversationChange,
        change: impl FnOnce(&mut ConversationRecord) + Send + 'static,
    ) -> Result<()> {
        self.exclusive(Mode::Wait, |this, owner| async move {
            owner.let_turns_in();
            this.update_in_letta(&owner.record().await?, &in_letta).await?;
            owner.update_record(change).await.map(|()| this.queue.hub.touch())
        })
        .await
    }

    /// The record is what counts, so there is nothing to do in Letta if that is down, or has no copy.
    async fn update_in_letta(
        &self,
        record: &ConversationRecord,
        change: &ConversationChange,
    ) -> Result<()> {
        let runtime = &self.inner.runtime;
        match runtime.copies.existing(&self.inner.reference, false).await? {
            Some(copy) if identity::is_own(runtime, &copy, record).await? => {
                copy.connection.update_conversation(&record.letta_id, change).await
            }
            _ => Ok(()),
        }
    }

    pub(super) fn already_exists(&self) -> Error {
        let message =
            format!("there already is a conversation {:?}; choose another key", self.key());
        Error::new(ErrorKind::AlreadyExists, message)
    }
}
