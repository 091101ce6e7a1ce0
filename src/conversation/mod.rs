//! The handle of one conversation.

pub(crate) mod creation;
pub(crate) mod decisions;
pub(crate) mod inner;
pub(crate) mod manage;
mod replay;
mod transport;

use std::{fmt, path::Path, sync::Arc, time::Duration};

use async_trait::async_trait;

use self::inner::AgentInner;
use self::transport::AppServer;
use crate::{
    approval::broker::not_open,
    history::{History, Pager},
    store::{
        state::{
            keys,
            records::{ConversationRecord, Health},
        },
        transcript::Transcript,
    },
    turn::{
        ConversationLease, Exclusive, Job, Mode, Turn, TurnQueue, forgotten,
        input::Input,
        request::TurnRequest,
        run::{self, RunOptions},
    },
    types::{
        error::{Error, ErrorKind, Result},
        ids::{ConversationAddress, ConversationKey, LettaConversationId, TurnKey},
        interaction::InteractionResponse,
        outcome::{Outcome, RunOutcome},
    },
};

/// A thread of turns with one agent, named by the host. It is cheap to clone.
///
/// Its turns run one at a time, in the order that they were sent. Many conversations run at once.
#[derive(Clone)]
pub struct Conversation {
    pub(crate) inner: Arc<AgentInner>,
    pub(crate) queue: Arc<TurnQueue>,
}

/// Where a conversation comes from if its key is new.
pub(crate) enum Source {
    New,
    /// Nowhere: it is `NotFound`.
    Existing,
    Adopted(LettaConversationId),
}

impl Conversation {
    pub(crate) fn new(inner: &Arc<AgentInner>, address: &ConversationAddress) -> Self {
        Self { inner: Arc::clone(inner), queue: inner.runtime.services.queue(address) }
    }

    /// Opens the conversation, provided that its remembered directory is still allowed.
    pub(crate) async fn open(inner: &Arc<AgentInner>, key: &str, source: Source) -> Result<Self> {
        let this = Self::open_anywhere(inner, key, source).await?;
        if let Some(directory) = this.stored_record().await?.directory {
            inner.runtime.admit_directory(&directory).await?;
        }
        Ok(this)
    }

    /// Opens the conversation, and makes `dir` its working directory.
    pub(crate) async fn open_in(inner: &Arc<AgentInner>, key: &str, dir: &Path) -> Result<Self> {
        // First, so that a bad key creates no directory.
        ConversationKey::new(key)?;
        let directory = Some(inner.runtime.admit_directory(dir).await?);
        let this = Self::open_anywhere(inner, key, Source::New).await?;
        if this.stored_record().await?.directory == directory {
            return Ok(this);
        }
        this.exclusive(Mode::Wait, |this, owner| async move {
            // A caller who was ahead of this one may have set it, and sent a turn already.
            if owner.record().await?.directory != directory {
                owner.require_idle().await?;
                owner.update_record(|record| record.directory = directory).await?;
            }
            Ok(this)
        })
        .await
    }

    /// Creates the conversation if need be, and settles a turn that a crash left unfinished.
    async fn open_anywhere(inner: &Arc<AgentInner>, key: &str, source: Source) -> Result<Self> {
        let address =
            ConversationAddress { agent: inner.address.clone(), key: ConversationKey::new(key)? };
        Self::new(inner, &address)
            .detached(|this| async move {
                let give_up = crate::types::time::after(this.inner.state().patience());
                loop {
                    let open = |owner| this.try_open(owner, &source);
                    match this.queue.exclusive(Mode::NoWait, open).await {
                        // Another replica is at work in it, or is creating it just now.
                        Err(busy) if busy.kind() == ErrorKind::Busy => {
                            match (this.stored_record().await, &source) {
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

    async fn try_open(&self, owner: Exclusive, source: &Source) -> Result<()> {
        let (inner, queue) = (&self.inner, &self.queue);
        match (self.live_record(&owner).await?, source) {
            (None, Source::Existing) => return Err(forgotten(&queue.address)),
            (None, Source::New) => {
                // If the agent was deleted meanwhile, that is the cause of any failure too.
                let created = creation::create(inner, &owner, &queue.address).await;
                self.confirm_creation(&owner).await.and(created)?;
            }
            (None, Source::Adopted(id)) => {
                let adopted = creation::adopt(inner, &owner, &queue.address, id).await;
                self.confirm_creation(&owner).await.and(adopted)?;
            }
            (Some(record), Source::Adopted(id))
                if record.adopted_from.as_ref() != Some(id) && record.letta_id != *id =>
            {
                return Err(self.already_exists());
            }
            // With Letta away, the next turn does this once it is back.
            (Some(record), _)
                if record.health == Health::Unconfirmed
                    && owner.is_idle()
                    && inner.runtime.link.is_up() =>
            {
                self.settle_in_letta(&owner).await?;
            }
            (Some(_), _) => {}
        }
        queue.open_transcript(&owner).await
    }

    /// Its record. If it has none, the key is cleared of what a removal or a fork has left.
    async fn live_record(&self, owner: &ConversationLease) -> Result<Option<ConversationRecord>> {
        match owner.find_record().await {
            Some(record) if record.forgetting => self.remove(owner).await?,
            Some(record) => return self.check_agent(&record).await.map(|()| Some(record)),
            None => creation::abandon_fork(&self.inner, &self.queue.address).await?,
        }
        Ok(None)
    }

    async fn check_agent(&self, record: &ConversationRecord) -> Result<()> {
        if record.letta_agent == self.inner.letta_id {
            return Ok(());
        }
        // Most likely it is this handle's agent that is gone.
        self.inner.record().await?;
        let message = format!(
            "the conversation {:?} is stored for the agent {}, and not for {}; use another key, or \
             restore that agent's records",
            self.key(),
            record.letta_agent,
            self.inner.letta_id
        );
        Err(Error::new(ErrorKind::AgentMissing, message))
    }

    /// Purges a new conversation if its agent's deletion has begun, which may have missed it.
    async fn confirm_creation(&self, owner: &ConversationLease) -> Result<()> {
        match self.inner.record().await {
            Err(gone) if gone.kind() == ErrorKind::AgentMissing => {
                manage::purge(&self.queue, owner).await.and(Err(gone))
            }
            found => found.map(drop),
        }
    }

    /// The host's key for it.
    pub fn key(&self) -> &str {
        self.queue.address.key.as_str()
    }

    /// Sends a turn, and returns once it is recorded and queued.
    ///
    /// An error means that nothing was sent. After that, every end is an
    /// [`Outcome`]. If this future is dropped, the turn may be sent all the same;
    /// with a [key](Input::key), sending it again is safe.
    ///
    /// # Errors
    ///
    /// - [`InvalidInput`](ErrorKind::InvalidInput) or an image's kind, if the input is refused.
    /// - [`KeyConflict`](ErrorKind::KeyConflict), if its key was used with other input.
    /// - [`Busy`](ErrorKind::Busy), if another replica is at work in the conversation.
    /// - [`Archived`](ErrorKind::Archived), [`BudgetExhausted`](ErrorKind::BudgetExhausted),
    ///   [`ShutDown`](ErrorKind::ShutDown), or a store's error.
    pub async fn send(&self, input: impl Into<Input>) -> Result<Turn> {
        let request = input.into().into_request(&self.inner.definition.0.limits)?;
        self.queue.submit(self.job(request)).await
    }

    /// The turn with this key, whether it is queued, running or ended, or `None` if the key is free.
    ///
    /// If another replica is running it, the error is [`ErrorKind::Busy`] and names that replica.
    pub async fn turn(&self, key: impl AsRef<str>) -> Result<Option<Turn>> {
        self.queue.look_up(TurnKey::new(key.as_ref())?).await
    }

    /// Sends `input`, and prompts again with what is unmet until `check` finds nothing.
    ///
    /// `check` gets each round's outcome, a failed or interrupted one too, and returns the unmet
    /// items. It may run again for the same round after a restart. Later rounds keep the input's
    /// context, tools and caps.
    ///
    /// The input's [key](Input::key) names the run. Under the same key it goes on where it was and
    /// repeats no round, or returns how it ended. That also holds after an error, such as
    /// [`ErrorKind::CheckFailed`] or a round that couldn't be sent, and after this future is
    /// dropped, which leaves the current round running.
    ///
    /// ```
    /// # use letta_agent::{Conversation, Input, RunEnd, RunOptions};
    /// # async fn example(chat: Conversation) -> letta_agent::Result<()> {
    /// let task = Input::text("Write NOTES.md.").key("job-17");
    /// let run = chat
    ///     .run_until(task, RunOptions::new().max_rounds(5), |_round| async {
    ///         let written = tokio::fs::try_exists("/srv/app/NOTES.md").await?;
    ///         Ok(if written { vec![] } else { vec!["NOTES.md is missing".to_owned()] })
    ///     })
    ///     .await?;
    /// assert_eq!(run.end, RunEnd::Complete);
    /// # Ok(()) }
    /// ```
    pub async fn run_until<F, Fut>(
        &self,
        input: impl Into<Input>,
        options: RunOptions,
        check: F,
    ) -> Result<RunOutcome>
    where
        F: FnMut(Outcome) -> Fut + Send,
        Fut: Future<Output = Result<Vec<String>, Box<dyn std::error::Error + Send + Sync>>> + Send,
    {
        let request = input.into().into_request(&self.inner.definition.0.limits)?;
        run::run_until(&self.queue, self.job(request), options, check).await
    }

    /// The turns that are running or queued, oldest first, each with its events from the start.
    ///
    /// If another replica has them, the error is [`ErrorKind::Busy`] and names that replica.
    pub async fn active_turns(&self) -> Result<Vec<Turn>> {
        match self.queue.live_turns() {
            live if !live.is_empty() => self.detached(|_| async { Ok(live) }).await,
            _ => {
                self.exclusive(Mode::Wait, |this, _| async move { Ok(this.queue.live_turns()) })
                    .await
            }
        }
    }

    /// Responds to this conversation's open prompt, and to no other conversation's.
    ///
    /// If another replica has the prompt, the error is [`ErrorKind::Busy`] and names that replica.
    pub async fn respond(&self, response: InteractionResponse) -> Result<()> {
        let broker = &self.inner.runtime.services.broker;
        if broker.is_open_in(&response.id, &self.queue.address) {
            return broker.respond(response);
        }
        self.active_turns().await?;
        Err(not_open())
    }

    /// Letta's own record of it, which compaction shortens.
    pub fn history(&self) -> History {
        History::new(Arc::new(self.clone()))
    }

    /// The host's complete record of it, which outlives compaction. `None` before the first turn.
    pub async fn transcript(&self) -> Result<Option<Transcript>> {
        self.inner.transcript(&self.queue.address).read().await
    }

    fn job(&self, request: TurnRequest) -> Job {
        let definition = &self.inner.definition.0;
        Job {
            request,
            tools: self.inner.tools.clone(),
            limits: definition.limits.clone(),
            model: definition.model.clone(),
            output_limit: definition.settings.output_limit(),
            definition: Some(self.inner.definition.clone()),
            transport: Arc::new(AppServer(Arc::clone(&self.inner))),
        }
    }

    /// The record as it is stored, read without the lease.
    async fn stored_record(&self) -> Result<ConversationRecord> {
        let record = self.inner.state().get(&keys::conversation(&self.queue.address)).await?;
        record
            .filter(|record| record.lives_in(&self.inner.letta_id))
            .ok_or_else(|| forgotten(&self.queue.address))
    }

    /// Runs `work` with the sole right to the conversation, to its end even if the caller stops
    /// waiting.
    pub(crate) async fn exclusive<T, Work>(
        &self,
        mode: Mode,
        work: impl FnOnce(Self, Exclusive) -> Work + Send + 'static,
    ) -> Result<T>
    where
        T: Send + 'static,
        Work: Future<Output = Result<T>> + Send,
    {
        self.detached(|this| async move {
            this.queue.exclusive(mode, |owner| work(this.clone(), owner)).await
        })
        .await
    }

    /// Runs `work` to its end even if the caller stops waiting.
    pub(crate) async fn detached<T, Fut>(&self, work: impl FnOnce(Self) -> Fut) -> Result<T>
    where
        T: Send + 'static,
        Fut: Future<Output = Result<T>> + Send + 'static,
    {
        self.inner.runtime.services.tasks.finish(work(self.clone())).await
    }
}

#[async_trait]
impl Pager for Conversation {
    fn agent_id(&self) -> &str {
        self.inner.letta_id.as_str()
    }

    async fn fetch(&self, before: Option<&str>, limit: usize) -> Result<String> {
        let id = self.stored_record().await?.letta_id;
        self.inner.connection().await?.list_records(&id, before, limit).await
    }
}

impl fmt::Debug for Conversation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Conversation")
            .field("agent", &self.inner.address.id)
            .field("key", &self.key())
            .finish()
    }
}
