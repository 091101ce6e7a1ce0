//! Titles, archiving, forking, compacting and forgetting.

use std::{cmp::Ordering, path::PathBuf, time::SystemTime};

use serde::{Deserialize, Serialize};

use super::{Conversation, creation, decisions, replay};
use crate::{
    approval::parking,
    letta::client::{ConversationChange, LettaConversation},
    store::state::{
        keys::{DECIDED, PARKED, PENDING, RUNS, SETTLED, UNFINISHED},
        records::{ConversationRecord, Health},
    },
    turn::{ConversationLease, Exclusive, Mode, TurnQueue},
    types::{
        error::{Error, ErrorKind, Result},
        ids::{ConversationAddress, ConversationKey},
        sanitize::sanitize,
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
            self.inner.connection().await?.retrieve_conversation(&record.letta_id).await?;
        Ok(ConversationInfo::new(record, Some(&in_letta)))
    }

    /// Sets its title, of 1 to 120 characters. The title is sanitised and put on one line.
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
        // Approvals that came due meanwhile could get no follow-up.
        decisions::resume(&self.inner).await
    }

    /// Copies its history and transcript into a new conversation with this key. Turn keys and
    /// parked approvals stay behind.
    ///
    /// It is [`ErrorKind::Busy`] while a turn is queued or running.
    pub async fn fork(&self, key: impl AsRef<str>) -> Result<Self> {
        let address = ConversationAddress {
            agent: self.inner.address.clone(),
            key: ConversationKey::new(key.as_ref())?,
        };
        let copy = Self::new(&self.inner, &address);
        self.detached(|this| async move {
            // In the order of their keys, so that two forks can't wait for each other.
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
        self.settle_in_letta(&owner).await?;
        let (source, connection) = (owner.record().await?, inner.connection().await?);
        let letta_id =
            creation::fork(inner, &copy_owner, &address, &connection, &source.letta_id).await?;
        let transcript = address.path();
        inner.transcript(&source.address).copy_to(&transcript).await?;
        let record = ConversationRecord {
            address,
            letta_id,
            adopted_from: None,
            created: SystemTime::now(),
            archived: false,
            compiled: None,
            health: Health::Ready,
            duplicates: Vec::new(),
            ..source
        };
        creation::save_record(&copy_owner, record).await?;
        inner.runtime.services.transcripts.keep(&transcript);
        Ok(())
    }

    /// Has Letta replace its older history by a summary, for good. The transcript keeps every turn.
    ///
    /// It is [`ErrorKind::Busy`] while a turn is queued or running. If Letta doesn't answer within
    /// the [request timeout](crate::RuntimeBuilder::request_timeout), the next turn goes on in a fork.
    pub async fn compact(&self) -> Result<()> {
        self.exclusive(Mode::Idle, |this, owner| async move {
            let (record, connection) =
                (owner.record().await?, this.inner.runtime.link.connection().await?);
            // One that Letta finishes late would erase the turns since, so those need a fork.
            owner.update_record(|record| record.health = Health::Stuck).await?;
            let scope = this.inner.scope(&record.letta_id);
            let compacted = connection.compact_conversation(&scope).await;
            // The gateway may have kept a failed turn's input, which no later turn is to get.
            connection.drop_ticket(&scope);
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
    pub async fn forget(&self) -> Result<()> {
        self.exclusive(Mode::Removal, |this, owner| async move { this.remove(&owner).await }).await
    }

    pub(super) async fn remove(&self, owner: &ConversationLease) -> Result<()> {
        if let Some(record) = owner.find_record().await {
            self.check_agent(&record).await?;
            // First, so that a purge that is cut short takes no turn on freed keys.
            owner.update_record(|record| record.forgetting = true).await?;
            let (connection, archive) =
                (self.inner.connection().await?, ConversationChange::Archived(true));
            match connection.update_conversation(&record.letta_id, &archive).await {
                Err(error) if error.kind() != ErrorKind::NotFound => return Err(error),
                _ => {}
            }
        }
        purge(&self.queue, owner).await
    }

    /// Suppresses Letta's replay of an unfinished turn, and aborts it if it is running.
    pub(super) async fn settle_in_letta(&self, owner: &ConversationLease) -> Result<()> {
        let connection = self.inner.runtime.link.connection().await?;
        let mut route = connection.route(&self.inner.scope(&owner.record().await?.letta_id))?;
        replay::suppress(
            &self.inner,
            owner,
            &connection,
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
            let id = owner.record().await?.letta_id;
            this.inner.connection().await?.update_conversation(&id, &in_letta).await?;
            owner.update_record(change).await
        })
        .await
    }

    pub(super) fn already_exists(&self) -> Error {
        let message =
            format!("there already is a conversation {:?}; choose another key", self.key());
        Error::new(ErrorKind::AlreadyExists, message)
    }
}

/// Deletes all that the stores hold of a conversation, its record last.
pub(crate) async fn purge(queue: &TurnQueue, owner: &ConversationLease) -> Result<()> {
    let (state, lease, address) = (&queue.services.state, owner.lease(), &queue.address);
    for parked in state.get_all(&PARKED.of_agent(&address.agent)).await? {
        if parked.address == *address {
            lease.delete(&parking::key(&address.agent, &parked.id)).await?;
        }
    }
    for decided in state.get_all(&DECIDED.of_agent(&address.agent)).await? {
        if decided.parked.address == *address {
            lease.delete(&DECIDED.named(&address.agent, &decided.parked.id)).await?;
        }
    }
    queue.services.transcripts.delete(&address.path()).await?;
    lease.delete_all(&PENDING.of_conversation(address)).await?;
    lease.delete_all(&UNFINISHED.of_conversation(address)).await?;
    lease.delete_all(&RUNS.of_conversation(address)).await?;
    lease.delete_all(&SETTLED.of_conversation(address)).await?;
    owner.set_record(None).await
}
