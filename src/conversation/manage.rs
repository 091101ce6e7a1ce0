//! Titles, archiving, forking, compacting and forgetting.

use std::{path::PathBuf, time::SystemTime};

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{Conversation, creation, decisions, replay};
use crate::{
    approval::parking,
    store::state::{
        keys::{DECIDED, PARKED, PENDING, RUNS, SETTLED, UNFINISHED},
        records::{Head, Health},
    },
    turn::{Lane, Ownership},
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
    pub(crate) fn new(head: Head, in_letta: &Value) -> Self {
        Self {
            key: head.address.key.to_string(),
            title: head.title,
            archived: head.archived,
            created: head.created,
            last_active: in_letta["last_message_at"]
                .as_str()
                .and_then(crate::types::time::parse)
                .unwrap_or(head.created),
            directory: head.directory,
            letta_id: head.letta_id.to_string(),
            duplicates: head.duplicates,
        }
    }
}

impl Conversation {
    /// Its title, times and state.
    pub async fn info(&self) -> Result<ConversationInfo> {
        let head = self.stored_head().await?;
        let retrieve = json!({"type": "conversation_retrieve", "conversation_id": head.letta_id});
        Ok(ConversationInfo::new(
            head,
            &self.bound.core.link.request(retrieve).await?["conversation"],
        ))
    }

    /// Sets its title, of 1 to 120 characters. The title is sanitised and put on one line.
    pub async fn rename(&self, title: &str) -> Result<()> {
        let title = sanitize(title).split_whitespace().collect::<Vec<_>>().join(" ");
        if !(1..=MAX_TITLE_CHARS).contains(&title.chars().count()) {
            return Err(Error::invalid_input(format!(
                "a title must have 1 to {MAX_TITLE_CHARS} characters"
            )));
        }
        self.update(json!({"summary": title}), |head| head.title = Some(title)).await
    }

    /// Makes it refuse new turns. Its history and recorded outcomes stay.
    pub async fn archive(&self) -> Result<()> {
        self.update(json!({"archived": true}), |head| head.archived = true).await
    }

    /// Makes it take turns again.
    pub async fn unarchive(&self) -> Result<()> {
        self.update(json!({"archived": false}), |head| head.archived = false).await?;
        // Approvals that came due meanwhile could get no follow-up.
        decisions::resume(&self.bound).await
    }

    /// Copies its history and transcript into a new conversation with this key. Turn keys and
    /// parked approvals stay behind.
    ///
    /// It is [`ErrorKind::Busy`] while a turn is queued or running.
    pub async fn fork(&self, key: impl AsRef<str>) -> Result<Self> {
        let address = ConversationAddress {
            agent: self.bound.address.clone(),
            key: ConversationKey::new(key.as_ref())?,
        };
        let copy = Self::new(&self.bound, &address);
        self.detached(|this| async move {
            // In a fixed order, so that two forks can't wait for each other.
            let (mut desk, mut copy_desk) = match this.key().cmp(copy.key()) {
                std::cmp::Ordering::Less => (this.lane.desk().await, copy.lane.desk().await),
                std::cmp::Ordering::Equal => return Err(copy.already_exists()),
                std::cmp::Ordering::Greater => {
                    let copy_desk = copy.lane.desk().await;
                    (this.lane.desk().await, copy_desk)
                }
            };
            let (owner, copy_owner) =
                (this.lane.claim_idle(&mut desk).await?, copy.lane.claim(&mut copy_desk).await?);
            if copy.live_head(&copy_owner).await?.is_some() {
                return Err(copy.already_exists());
            }
            this.bound.record().await?;
            this.settle_in_letta(&owner).await?;
            let (bound, source) = (&this.bound, owner.head().await?);
            let connection = bound.core.link.connection().await?;
            let letta_id =
                creation::fork(bound, &copy_owner, &address, &connection, &source.letta_id).await?;
            let (from, to) = (source.address.path(), address.path());
            let transcripts = &bound.core.services.transcripts;
            bound.state().bounded(transcripts.copy(&from, &to, bound.letta_id.as_str())).await?;
            let head = Head {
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
            creation::record_head(&copy_owner, head).await?;
            copy.lane.keep_transcript();
            futures::join!(owner.release(), copy_owner.release());
            drop(copy_desk);
            Ok(copy)
        })
        .await
    }

    /// Has Letta replace its older history by a summary, for good. The transcript keeps every turn.
    ///
    /// It is [`ErrorKind::Busy`] while a turn is queued or running. If Letta doesn't answer within
    /// the [request timeout](crate::RuntimeBuilder::request_timeout), the next turn goes on in a fork.
    pub async fn compact(&self) -> Result<()> {
        self.detached(|this| async move {
            let mut desk = this.lane.desk().await;
            let owner = this.lane.claim_idle(&mut desk).await?;
            let (head, connection) =
                (owner.head().await?, this.bound.core.link.connection().await?);
            let (id, body) = (head.letta_id, json!({"agent_id": this.bound.letta_id}));
            let compact =
                json!({"type": "conversation_compact", "conversation_id": id, "body": body});
            // One that Letta finishes late would erase the turns since, so those need a fork.
            owner.update_head(|head| head.health = Health::Stuck).await?;
            let compacted = connection.request(compact).await;
            if compacted.as_ref().err().is_none_or(Error::is_refusal) {
                owner.update_head(|now| now.health = head.health).await?;
            }
            owner.release().await;
            compacted.map(drop)
        })
        .await
    }

    /// Cancels its turns, and purges its transcript, turn keys and parked approvals. Opening the
    /// key again starts a new conversation.
    ///
    /// Letta can't delete one conversation, so **its messages stay there**, archived. Deleting the
    /// agent removes them.
    pub async fn forget(&self) -> Result<()> {
        self.detached(|this| async move {
            let mut desk = this.lane.desk().await;
            let owner = this.lane.claim_for_removal(&mut desk).await?;
            this.remove(&owner).await?;
            owner.release().await;
            Ok(())
        })
        .await
    }

    pub(super) async fn remove(&self, owner: &Ownership) -> Result<()> {
        if let Some(head) = owner.find_head().await {
            self.check_agent(&head).await?;
            // First, so that a purge that is cut short takes no turn on freed keys.
            owner.update_head(|head| head.forgetting = true).await?;
            let archive = creation::update(&head, json!({"archived": true}));
            match self.bound.core.link.request(archive).await {
                Err(error) if error.kind() != ErrorKind::NotFound => return Err(error),
                _ => {}
            }
        }
        purge(&self.lane, owner).await
    }

    /// Suppresses Letta's replay of an unfinished turn, and aborts it if it is running.
    pub(super) async fn settle_in_letta(&self, owner: &Ownership) -> Result<()> {
        let connection = self.bound.core.link.connection().await?;
        let mut route = connection.route(&self.bound.scope(&owner.head().await?.letta_id))?;
        replay::suppress(
            &self.bound,
            owner,
            &connection,
            &mut route,
            &self.bound.definition.0.limits,
        )
        .await
        .map(drop)
    }

    async fn update(
        &self,
        body: Value,
        change: impl FnOnce(&mut Head) + Send + 'static,
    ) -> Result<()> {
        self.detached(|this| async move {
            let owner = this.lane.claim(&mut *this.lane.desk().await).await?;
            this.bound.core.link.request(creation::update(&owner.head().await?, body)).await?;
            owner.update_head(change).await?;
            owner.release().await;
            Ok(())
        })
        .await
    }

    pub(super) fn already_exists(&self) -> Error {
        let message =
            format!("there already is a conversation {:?}; choose another key", self.key());
        Error::new(ErrorKind::AlreadyExists, message)
    }
}

/// Deletes all that the stores hold of a conversation, its head last.
pub(crate) async fn purge(lane: &Lane, owner: &Ownership) -> Result<()> {
    let (state, lease, address) = (&lane.services.state, owner.lease(), &lane.address);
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
    state.bounded(lane.services.transcripts.delete(&address.path())).await?;
    lease.delete_all(&PENDING.of_conversation(address)).await?;
    lease.delete_all(&UNFINISHED.of_conversation(address)).await?;
    lease.delete_all(&RUNS.of_conversation(address)).await?;
    lease.delete_all(&SETTLED.of_conversation(address)).await?;
    owner.set_head(None).await
}
