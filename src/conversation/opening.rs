//! Opens a conversation: creates or adopts it if its key is new, and clears up after a crash.

use std::{path::Path, sync::Arc, time::Duration};

use super::{Conversation, creation, forget, identity, inner::AgentInner};
use crate::{
    store::state::records::{ConversationRecord, Health},
    turn::{ConversationLease, Exclusive, Mode, forgotten},
    types::{
        error::{Error, ErrorKind, Result},
        ids::{ConversationAddress, ConversationKey, LettaConversationId},
    },
    util::boxed,
};

/// Where a conversation comes from if its key is new.
pub(crate) enum Source {
    New,
    /// It isn't created, and opening it fails with `NotFound`.
    Existing,
    Adopted(LettaConversationId),
}

impl Conversation {
    /// Opens the conversation, provided that its remembered directory is still allowed.
    #[boxed]
    pub(crate) async fn open(inner: &Arc<AgentInner>, key: &str, source: Source) -> Result<Self> {
        let this = Self::open_anywhere(inner, key, source).await?;
        if let Some(directory) = this.stored_record().await?.directory {
            inner.admit_directory(&directory).await?;
        }
        Ok(this)
    }

    /// Opens the conversation, and makes `dir` its working directory.
    pub(crate) async fn open_in(inner: &Arc<AgentInner>, key: &str, dir: &Path) -> Result<Self> {
        // Validate the key before the directory is admitted, since admitting it may create it.
        ConversationKey::new(key)?;
        let directory = Some(inner.admit_directory(dir).await?);
        let this = Self::open_anywhere(inner, key, Source::New).await?;
        if this.stored_record().await?.directory == directory {
            return Ok(this);
        }
        let wanted = directory.clone();
        let moved = this.exclusive(Mode::Wait, |_, owner| async move {
            // Check again under the lock. Another caller may have set the same directory and sent a
            // turn, and that must not make this call `Busy`.
            if owner.record().await?.directory != directory {
                owner.require_idle().await?;
                owner.update_record(|record| record.directory = directory).await?;
            }
            Ok(())
        });
        match moved.await {
            // Another replica may have done the same, and be running a turn there by now.
            Err(error)
                if error.kind() == ErrorKind::Busy
                    && this.stored_record().await?.directory == wanted =>
            {
                Ok(this)
            }
            moved => moved.map(|()| this),
        }
    }

    /// Creates the conversation if need be, and settles a turn that a crash left unfinished.
    async fn open_anywhere(inner: &Arc<AgentInner>, key: &str, source: Source) -> Result<Self> {
        let address =
            ConversationAddress { agent: inner.address.clone(), key: ConversationKey::new(key)? };
        Self::new(inner, &address)
            .detached(|this| async move {
                let give_up = crate::types::time::after(this.inner.state().patience());
                loop {
                    let (opening, source) = (&this, &source);
                    let open = |owner| async move { opening.try_open(&owner, source).await };
                    match this.queue.exclusive(Mode::NoWait, open).await {
                        // Another replica is at work in it, or is creating it just now.
                        Err(busy) if busy.kind() == ErrorKind::Busy => {
                            match (this.stored_record().await, source) {
                                (Ok(_), Source::New | Source::Existing) => return Ok(this),
                                _ if tokio::time::Instant::now() >= give_up => return Err(busy),
                                _ => tokio::time::sleep(Duration::from_millis(50)).await,
                            }
                        }
                        opened => return opened.map(|()| this),
                    }
                }
            })
            .await
    }

    #[boxed]
    pub(crate) async fn try_open(&self, owner: &Exclusive, source: &Source) -> Result<()> {
        let (inner, queue) = (&self.inner, &self.queue);
        match (self.live_record(owner).await?, source) {
            (None, Source::Existing) => return Err(forgotten(&queue.address)),
            (None, Source::New) => {
                // If the agent was deleted meanwhile, that is the cause of any failure too.
                let created = creation::create(inner, owner, &queue.address).await;
                self.confirm_creation(owner).await.and(created)?;
            }
            (None, Source::Adopted(id)) => {
                let adopted = creation::adopt(inner, owner, &queue.address, id).await;
                self.confirm_creation(owner).await.and(adopted)?;
            }
            (Some(record), Source::Adopted(id))
                if record.adopted_from.as_ref() != Some(id) && record.letta_id != *id =>
            {
                return Err(self.already_exists());
            }
            // The last turn may still be running or queued in Letta, so clear it away now. If the
            // link is down, the next turn does that instead.
            (Some(record), _) if record.health == Health::Unconfirmed && owner.is_idle() => {
                // If the id is no longer this conversation's, its next turn restores it.
                if let Some(copy) = inner.runtime.copies.existing(&inner.reference, false).await?
                    && identity::is_own(&inner.runtime, &copy, &record).await?
                {
                    self.settle_in_letta(owner, &copy).await?;
                }
            }
            (Some(_), _) => {}
        }
        queue.open_transcript(owner).await
    }

    /// The conversation's record, or `None` if the key is free. Before returning `None`, it clears
    /// away what an unfinished removal or fork has left under the key.
    pub(super) async fn live_record(
        &self,
        owner: &ConversationLease,
    ) -> Result<Option<ConversationRecord>> {
        match owner.find_record().await {
            Some(record) if record.forgetting => {
                self.check_agent(&record).await?;
                forget::remove(&self.inner.runtime, &self.queue, owner).await?;
            }
            Some(record) => return self.check_agent(&record).await.map(|()| Some(record)),
            None => creation::abandon_fork(&self.inner, owner, &self.queue.address).await?,
        }
        Ok(None)
    }

    pub(crate) async fn check_agent(&self, record: &ConversationRecord) -> Result<()> {
        if record.letta_agent == self.inner.identity {
            return Ok(());
        }
        // The usual cause is that this handle's agent was deleted and made again, so report that if
        // it is so.
        self.inner.record().await?;
        let message = format!(
            "the conversation {:?} is stored for the agent {}, and not for {}; use another key, or \
             restore that agent's records",
            self.key(),
            record.letta_agent,
            self.inner.identity
        );
        Err(Error::new(ErrorKind::AgentMissing, message))
    }

    /// Purges a conversation that was just created if its agent is being deleted. The deletion may
    /// have listed the agent's conversations before this one was stored.
    pub(super) async fn confirm_creation(&self, owner: &ConversationLease) -> Result<()> {
        match self.inner.record().await {
            Err(gone) if gone.kind() == ErrorKind::AgentMissing => {
                forget::purge(&self.queue, owner).await?;
                forget::delete_record(&self.queue, owner).await.and(Err(gone))
            }
            found => found.map(|_| self.queue.hub.touch()),
        }
    }
}
