//! The handle of one conversation.

pub(crate) mod creation;
pub(crate) mod decisions;
pub(crate) mod inner;
pub(crate) mod manage;
mod replay;
mod transport;

use std::{fmt, path::Path, sync::Arc, time::Duration};

use async_trait::async_trait;
use serde_json::json;

use self::inner::Bound;
use self::transport::AppServer;
use crate::{
    approval::broker::not_open,
    history::{History, Pager},
    store::{
        state::{
            keys,
            records::{Head, Health},
        },
        transcript::Transcript,
    },
    turn::{
        Job, Lane, Ownership, Turn, forgotten,
        input::Input,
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
    pub(crate) bound: Arc<Bound>,
    pub(crate) lane: Arc<Lane>,
}

/// Where a conversation comes from if its key is new.
pub(crate) enum Source {
    New,
    /// Nowhere: it is `NotFound`.
    Existing,
    Adopted(LettaConversationId),
}

impl Conversation {
    pub(crate) fn new(bound: &Arc<Bound>, address: &ConversationAddress) -> Self {
        Self { bound: Arc::clone(bound), lane: bound.core.services.lane(address) }
    }

    /// Opens the conversation, provided that its remembered directory is still allowed.
    pub(crate) async fn open(bound: &Arc<Bound>, key: &str, source: Source) -> Result<Self> {
        let this = Self::open_anywhere(bound, key, source).await?;
        if let Some(directory) = this.stored_head().await?.directory {
            bound.core.admit_directory(&directory).await?;
        }
        Ok(this)
    }

    /// Opens the conversation, and makes `dir` its working directory.
    pub(crate) async fn open_in(bound: &Arc<Bound>, key: &str, dir: &Path) -> Result<Self> {
        // First, so that a bad key creates no directory.
        ConversationKey::new(key)?;
        let directory = Some(bound.core.admit_directory(dir).await?);
        let this = Self::open_anywhere(bound, key, Source::New).await?;
        if this.stored_head().await?.directory == directory {
            return Ok(this);
        }
        this.detached(|this| async move {
            let mut desk = this.lane.desk().await;
            // A caller who was ahead at the desk may have set it, and sent a turn already.
            if this.stored_head().await?.directory != directory {
                let owner = this.lane.claim_idle(&mut desk).await?;
                owner.update_head(|head| head.directory = directory).await?;
                owner.release().await;
            }
            Ok(this)
        })
        .await
    }

    /// Creates the conversation if need be, and settles a turn that a crash left unfinished.
    async fn open_anywhere(bound: &Arc<Bound>, key: &str, source: Source) -> Result<Self> {
        let address =
            ConversationAddress { agent: bound.address.clone(), key: ConversationKey::new(key)? };
        Self::new(bound, &address)
            .detached(|this| async move {
                let give_up = crate::types::time::after(this.bound.state().patience());
                loop {
                    match this.try_open(&source).await {
                        // Another replica is at work in it, or is creating it just now.
                        Err(busy) if busy.kind() == ErrorKind::Busy => {
                            match (this.stored_head().await, &source) {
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

    async fn try_open(&self, source: &Source) -> Result<()> {
        let (bound, lane) = (&self.bound, &self.lane);
        let mut desk = lane.desk().await;
        let owner = lane.claim_within(&mut desk, Duration::ZERO).await?;
        match (self.live_head(&owner).await?, source) {
            (None, Source::Existing) => return Err(forgotten(&lane.address)),
            (None, Source::New) => {
                creation::create(bound, &owner, &lane.address).await?;
                self.confirm_creation(&owner).await?;
            }
            (None, Source::Adopted(id)) => {
                creation::adopt(bound, &owner, &lane.address, id).await?;
                self.confirm_creation(&owner).await?;
            }
            (Some(head), Source::Adopted(id))
                if head.adopted_from.as_ref() != Some(id) && head.letta_id != *id =>
            {
                return Err(self.already_exists());
            }
            // With Letta away, the next turn does this once it is back.
            (Some(head), _)
                if head.health == Health::Unconfirmed
                    && desk.is_idle()
                    && bound.core.link.is_up() =>
            {
                self.settle_in_letta(&owner).await?;
            }
            (Some(_), _) => {}
        }
        lane.open_transcript(&owner).await?;
        owner.release().await;
        Ok(())
    }

    /// Its head. If it has none, the key is cleared of what a removal or a fork has left.
    async fn live_head(&self, owner: &Ownership) -> Result<Option<Head>> {
        match owner.find_head().await {
            Some(head) if head.forgetting => self.remove(owner).await?,
            Some(head) => return self.check_agent(&head).await.map(|()| Some(head)),
            None => creation::abandon_fork(&self.bound, &self.lane.address).await?,
        }
        Ok(None)
    }

    async fn check_agent(&self, head: &Head) -> Result<()> {
        if head.letta_agent == self.bound.letta_id {
            return Ok(());
        }
        // Most likely it is this handle's agent that is gone.
        self.bound.record().await?;
        let message = format!(
            "the conversation {:?} is stored for the agent {}, and not for {}; use another key, or \
             restore that agent's records",
            self.key(),
            head.letta_agent,
            self.bound.letta_id
        );
        Err(Error::new(ErrorKind::AgentMissing, message))
    }

    /// Purges a new conversation if its agent's deletion has begun, which may have missed it.
    async fn confirm_creation(&self, owner: &Ownership) -> Result<()> {
        match self.bound.record().await {
            Err(gone) if gone.kind() == ErrorKind::AgentMissing => {
                manage::purge(&self.lane, owner).await.and(Err(gone))
            }
            found => found.map(drop),
        }
    }

    /// The host's key for it.
    pub fn key(&self) -> &str {
        self.lane.address.key.as_str()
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
        let input = input.into();
        input.validate(&self.bound.definition.0.limits)?;
        self.lane.submit(self.job(input)).await
    }

    /// The turn with this key, whether it is queued, running or ended, or `None` if the key is free.
    ///
    /// If another replica is running it, the error is [`ErrorKind::Busy`] and names that replica.
    pub async fn turn(&self, key: impl AsRef<str>) -> Result<Option<Turn>> {
        self.lane.look_up(TurnKey::new(key.as_ref())?).await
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
        run::run_until(&self.lane, self.job(input.into()), options, check).await
    }

    /// The turns that are running or queued, oldest first, each with its events from the start.
    ///
    /// If another replica has them, the error is [`ErrorKind::Busy`] and names that replica.
    pub async fn active_turns(&self) -> Result<Vec<Turn>> {
        self.detached(|this| async move {
            let mut desk = this.lane.desk().await;
            if this.lane.live_turns().is_empty() {
                this.lane.claim(&mut desk).await?.release().await;
            }
            Ok(this.lane.live_turns())
        })
        .await
    }

    /// Responds to this conversation's open prompt, and to no other conversation's.
    ///
    /// If another replica has the prompt, the error is [`ErrorKind::Busy`] and names that replica.
    pub async fn respond(&self, response: InteractionResponse) -> Result<()> {
        let broker = &self.bound.core.services.broker;
        if broker.is_open_in(&response.id, &self.lane.address) {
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
        self.lane.services.read_transcript(&self.lane.address, &self.bound.letta_id).await
    }

    fn job(&self, input: Input) -> Job {
        let definition = &self.bound.definition.0;
        Job {
            input,
            tools: self.bound.tools.clone(),
            limits: definition.limits.clone(),
            model: definition.model.clone(),
            output_limit: definition.settings.output_limit(),
            transport: Arc::new(AppServer(Arc::clone(&self.bound))),
            decided: None,
        }
    }

    /// The head as it is stored, read without the lease.
    async fn stored_head(&self) -> Result<Head> {
        let head = self.bound.state().get(&keys::head(&self.lane.address)).await?;
        head.filter(|head| head.lives_in(&self.bound.letta_id))
            .ok_or_else(|| forgotten(&self.lane.address))
    }

    /// Runs `work` to its end even if the caller stops waiting.
    pub(crate) async fn detached<T, Fut>(&self, work: impl FnOnce(Self) -> Fut) -> Result<T>
    where
        T: Send + 'static,
        Fut: Future<Output = Result<T>> + Send + 'static,
    {
        self.bound.core.services.tasks.finish(work(self.clone())).await
    }
}

#[async_trait]
impl Pager for Conversation {
    fn agent_id(&self) -> &str {
        self.bound.letta_id.as_str()
    }

    async fn fetch(&self, before: Option<&str>, limit: usize) -> Result<String> {
        let mut query = json!({"order": "desc", "limit": limit});
        if let Some(before) = before {
            query["before"] = before.into();
        }
        let id = self.stored_head().await?.letta_id;
        let list =
            json!({"type": "conversation_messages_list", "conversation_id": id, "query": query});
        self.bound.core.link.connection().await?.request_text(list).await
    }
}

impl fmt::Debug for Conversation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Conversation")
            .field("agent", &self.bound.address.id)
            .field("key", &self.key())
            .finish()
    }
}
