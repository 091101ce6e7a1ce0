//! Titles, archiving, forking, compacting and forgetting.

use std::{cmp::Ordering, path::PathBuf, time::SystemTime};

use serde::{Deserialize, Serialize};

use super::{Conversation, creation, identity, rebuild, replay};
use crate::{
    letta::{
        Link,
        client::{ConversationChange, LettaConversation},
        connection::Connection,
        process::repair::Repair,
        protocol::seal::Seal,
    },
    store::state::{
        keys::{DECIDED, PARKED, PENDING, RUNS, SETTLED, UNFINISHED},
        records::{ConversationRecord, Health},
    },
    turn::{ConversationLease, Exclusive, Mode, TurnQueue},
    types::{
        error::{Error, ErrorKind, Result},
        ids::{ConversationAddress, ConversationKey},
        sanitize::sanitize,
        time,
    },
    waiting::{
        alarm::Alarm,
        mailbox, outbox,
        slot::{Slot, SlotKind},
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
    /// Letta's id for it, which changes if it gets stuck and goes on in a fork.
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
        let in_letta =
            identity::find(&self.inner, &self.inner.connection().await?, &record).await?;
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

    /// Copies its history and transcript into a new conversation with this key. Turn keys and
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
        inner.record().await?;
        let connection = inner.connection().await?;
        rebuild::ensure_whole(inner, &owner, &connection).await?;
        self.settle_in_letta(&owner, &connection).await?;
        let source = owner.record().await?;
        let made =
            creation::fork(inner, &copy_owner, &address, &connection, &source.letta_id).await?;
        let transcript = address.path();
        inner.transcript(&source.address).copy_to(&transcript).await?;
        let record = ConversationRecord {
            address,
            letta_created: made.created(),
            letta_id: made.id,
            former_ids: Vec::new(),
            adopted_from: None,
            created: time::now(),
            archived: false,
            compiled: None,
            health: Health::Ready,
            duplicates: Vec::new(),
            ..source
        };
        creation::note_new(&connection, &record);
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
            let connection = this.inner.connection().await?;
            let record = rebuild::ensure_whole(&this.inner, &owner, &connection).await?;
            // A summary of nothing would take the place of the recap that the next turn brings.
            if record.restoring
                && !connection.records(&record.letta_id, record.has_pictures).any().await?
            {
                return Ok(Ok(()));
            }
            // Mark the conversation as stuck until Letta answers. A compaction that finishes after
            // a timeout would erase the turns sent since, so those turns have to go to a fork.
            owner.update_record(|record| record.health = Health::Stuck).await?;
            let scope = this.inner.scope(&record.letta_id);
            // No seal in the history names the turns that failed last.
            let is_guarded = connection.detour_for(&this.inner.definition.0.model).is_some();
            let seal = (is_guarded && !record.left_out.is_empty())
                .then(|| Seal { left_out: record.left_out.clone(), ..Seal::default() });
            let compacted = connection.compact_conversation(&scope, seal).await;
            if compacted.as_ref().err().is_none_or(Error::is_refusal) {
                owner.update_record(|now| now.health = record.health).await?;
            }
            // Its failure is passed on as a value, so that the lease is released in good order.
            Ok(compacted)
        })
        .await?
    }

    /// Cancels its turns, and purges its transcript, turn keys and parked approvals. Opening the
    /// key again starts a new conversation.
    ///
    /// Letta can't delete one conversation, so **its messages stay there**, archived. Deleting the
    /// agent removes them.
    ///
    /// Its waiting inputs, schedules and undelivered outcomes go too. If a crash cuts this short,
    /// it is finished when the conversation is next opened.
    pub async fn forget(&self) -> Result<()> {
        let forget = |this: Self, owner: Exclusive| async move {
            if let Some(record) = owner.find_record().await {
                this.check_agent(&record).await?;
            }
            mailbox::clear(&this.queue.services.backlog, &this.queue.address.path(), |_| true)
                .await?;
            this.remove(&owner).await
        };
        self.exclusive(Mode::Removal, forget).await?;
        // Calls of other conversations may have joined one that was parked here.
        self.inner.wake();
        Ok(())
    }

    pub(super) async fn remove(&self, owner: &ConversationLease) -> Result<()> {
        if let Some(record) = owner.find_record().await {
            self.check_agent(&record).await?;
            // Mark the record before deleting anything. If the purge is cut short, some turn keys
            // are already free, and the mark keeps the conversation from running those turns again.
            owner.update_record(|record| record.forgetting = true).await?;
            match self.update_in_letta(&record, &ConversationChange::Archived(true)).await {
                Err(error) if error.kind() != ErrorKind::NotFound => return Err(error),
                _ => {}
            }
        }
        purge(&self.inner.link, &self.queue, owner).await
    }

    /// Suppresses Letta's replay of an unfinished turn, and aborts it if it is running.
    pub(super) async fn settle_in_letta(
        &self,
        owner: &ConversationLease,
        connection: &Connection,
    ) -> Result<()> {
        let mut route = connection.route(&self.inner.scope(&owner.record().await?.letta_id))?;
        replay::suppress(
            &self.inner,
            owner,
            connection,
            &mut route,
            &self.inner.definition.0.limits,
        )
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

    /// The record is what counts, so there is nothing to do in Letta if it has lost the conversation.
    async fn update_in_letta(
        &self,
        record: &ConversationRecord,
        change: &ConversationChange,
    ) -> Result<()> {
        let connection = self.inner.connection().await?;
        match identity::is_own(&self.inner, &connection, record).await? {
            true => connection.update_conversation(&record.letta_id, change).await,
            false => Ok(()),
        }
    }

    pub(super) fn already_exists(&self) -> Error {
        let message =
            format!("there already is a conversation {:?}; choose another key", self.key());
        Error::new(ErrorKind::AlreadyExists, message)
    }
}

/// Deletes all that the stores hold of a conversation, its record last.
pub(crate) async fn purge(link: &Link, queue: &TurnQueue, owner: &ConversationLease) -> Result<()> {
    let (state, lease, address) = (&queue.services.state, owner.lease(), &queue.address);
    for parked in state.get_undamaged(&PARKED.of_agent(&address.agent)).await? {
        if parked.address == *address {
            queue.services.backlog.unpark(lease, &address.agent, &parked.id).await?;
        }
    }
    for decided in state.get_undamaged(&DECIDED.of_agent(&address.agent)).await? {
        if decided.parked.address == *address {
            lease.delete(&DECIDED.named(&address.agent, &decided.parked.id)).await?;
        }
    }
    // The host's own inputs and schedules went before the purge began. Any that are there now came
    // since, and are for the next conversation under this key.
    let is_a_turns = |slot: &Slot| {
        matches!(slot.kind, SlotKind::Reminder | SlotKind::Awaited | SlotKind::Completed)
    };
    mailbox::clear(&queue.services.backlog, &address.path(), is_a_turns).await?;
    outbox::clear(state, &address.path()).await?;
    queue.services.transcripts.delete(&address.path()).await?;
    if let Some(ConversationRecord { letta_id, former_ids, .. }) = owner.find_record().await {
        let purge = move |repair: &Repair| {
            former_ids.iter().chain([&letta_id]).try_for_each(|id| repair.purge_conversation(id))
        };
        link.repair(purge).await?;
    }
    lease.delete_all(&PENDING.of_conversation(address)).await?;
    queue.services.backlog.clear_alarm(lease, &Alarm::of_journals(&address.path())).await?;
    lease.delete_all(&UNFINISHED.of_conversation(address)).await?;
    lease.delete_all(&RUNS.of_conversation(address)).await?;
    lease.delete_all(&SETTLED.of_conversation(address)).await?;
    owner.set_record(None).await.map(|()| queue.hub.reload(None))
}
