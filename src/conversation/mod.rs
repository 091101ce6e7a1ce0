//! The handle of one conversation, and what connects its turns to the App Server.
//!
//! A host's key names one copy in Letta at a time, and moves to another if that is lost or gets stuck.
//! The conversation's record changes only under its lease, and an intent is stored before Letta is
//! asked to create or fork. No input is sent until Letta's replay of earlier ones is suppressed.

pub(crate) mod creation;
pub(crate) mod decisions;
mod feed;
pub(crate) mod forget;
mod identity;
mod import;
pub(crate) mod inner;
pub(crate) mod manage;
pub(crate) mod memory;
mod model;
mod opening;
mod pager;
mod pictures;
pub(crate) mod recall;
mod recap;
mod replay;
mod report;
pub(crate) mod restore;
pub(crate) mod rewind;
pub(crate) mod run;
pub(crate) mod tasks;
mod transport;

use std::{fmt, sync::Arc};

pub(crate) use self::opening::Source;
use self::{inner::AgentInner, run::RunOptions};
use crate::{
    definition::{input::Input, request::TurnRequest},
    memory::Memory,
    store::{
        state::{keys, operating::Wish, records::ConversationRecord},
        transcript::Transcript,
    },
    tool::prompts::not_open,
    turn::{Exclusive, Job, Mode, Turn, TurnQueue, forgotten},
    types::{
        error::{ErrorKind, Result},
        ids::{ConversationAddress, TurnKey},
        interaction::InteractionResponse,
        outcome::{Outcome, RunOutcome},
    },
};

/// A thread of turns with one agent, named by the host. It is cheap to clone.
///
/// Its turns run one at a time, in the order that they were sent. Many conversations run at once.
///
/// ```
/// # use letta_agent::Conversation;
/// # async fn example(chat: Conversation) -> letta_agent::Result<()> {
/// chat.send("My name is Ada.").await?.text().await?;
/// let reply = chat.send("What is my name?").await?.text().await?;
/// # Ok(()) }
/// ```
///
/// # Errors
///
/// Its methods share the [errors of a runtime](crate::Runtime#errors), and:
///
/// - [`NotFound`](ErrorKind::NotFound), if the conversation was forgotten or its agent deleted.
/// - [`Busy`](ErrorKind::Busy), if they change something while another replica is at work in the
///   conversation. [`Error::owner`](crate::Error::owner) names that replica.
#[derive(Clone)]
pub struct Conversation {
    pub(crate) inner: Arc<AgentInner>,
    pub(crate) queue: Arc<TurnQueue>,
}

impl Conversation {
    pub(crate) fn new(inner: &Arc<AgentInner>, address: &ConversationAddress) -> Self {
        let this = Self { inner: Arc::clone(inner), queue: inner.runtime.services.queue(address) };
        this.queue.recovery_job.set_if_missing(|| inner.job(TurnRequest::default()));
        this
    }

    /// The host's key for it.
    pub fn key(&self) -> &str {
        self.queue.address.key.as_str()
    }

    /// Sends a turn, and returns once it is recorded and queued.
    ///
    /// After that, every end is an [`Outcome`]. An error means that nothing was sent, unless it
    /// names a [turn in doubt](crate::Error::turn_in_doubt), which may still run. If this future is dropped,
    /// the turn may be sent all the same; with a [key](Input::key), sending it again is safe.
    ///
    /// ```
    /// # use letta_agent::{Conversation, Input};
    /// # async fn example(chat: Conversation) -> letta_agent::Result<()> {
    /// let turn = chat.send(Input::text("Refund order A-17").key("ticket-981")).await?;
    /// let outcome = turn.outcome().await;
    /// # Ok(()) }
    /// ```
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
    /// ```
    /// # use letta_agent::Conversation;
    /// # async fn example(chat: Conversation) -> letta_agent::Result<()> {
    /// if let Some(turn) = chat.turn("ticket-981").await? {
    ///     println!("{:?}", turn.outcome().await.status);
    /// }
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// - [`InvalidInput`](ErrorKind::InvalidInput), for the key.
    /// - [`Busy`](ErrorKind::Busy), if another replica is running the turn. It names that replica.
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
    /// A run that goes on keeps its first bounds. A failed or interrupted round is never sent
    /// again: the check runs, and a new message follows. Each round is an ordinary turn, so
    /// [`active_turns`](Self::active_turns) gives its events. A run's key can't clash with a
    /// turn's. Its [retention](crate::RuntimeBuilder::key_retention) counts from the run's last
    /// step, and its rounds' keys stay at least as long.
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
    ///
    /// # Errors
    ///
    /// - Those of [`send`](Self::send), and the error of a round that ended without being sent.
    /// - [`InvalidInput`](ErrorKind::InvalidInput), if the options have no bound, or one of zero.
    /// - [`CheckFailed`](ErrorKind::CheckFailed), if `check` returns an error.
    /// - [`NotFound`](ErrorKind::NotFound), if an earlier round is no longer stored.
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
    /// ```
    /// # use letta_agent::Conversation;
    /// # async fn example(chat: Conversation) -> letta_agent::Result<()> {
    /// for turn in chat.active_turns().await? {
    ///     turn.cancel().await;
    /// }
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// [`Busy`](ErrorKind::Busy), if another replica has them. It names that replica.
    pub async fn active_turns(&self) -> Result<Vec<Turn>> {
        match self.queue.live_turns() {
            live if !live.is_empty() => self.detached(|_| async { Ok(live) }).await,
            _ => {
                self.exclusive(Mode::Wait, |this, _| async move { Ok(this.queue.live_turns()) })
                    .await
            }
        }
    }

    /// [Cancels](Turn::cancel) the turn with this key, on whichever replica it runs, and returns how it ended.
    /// That is `None` if the key is free. An input that still waits in an inbox is
    /// [withdrawn](crate::Inbox::withdraw) instead.
    ///
    /// ```
    /// # async fn example(chat: letta_agent::Conversation) -> letta_agent::Result<()> {
    /// let outcome = chat.cancel("ticket-981").await?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// - [`InvalidInput`](ErrorKind::InvalidInput), for the key.
    /// - [`Busy`](ErrorKind::Busy), if another replica keeps the turn for the request timeout plus a lease's
    ///   lifetime.
    pub async fn cancel(&self, key: impl AsRef<str>) -> Result<Option<Outcome>> {
        let key = TurnKey::new(key.as_ref())?;
        self.detached(|this| async move {
            let give_up = crate::types::time::after(this.inner.state().patience());
            loop {
                match this.queue.find(&key).await {
                    Ok(Some(turn)) => return Ok(Some(turn.cancel().await)),
                    // The journal goes after the outcome is stored, and so this ends once the turn has.
                    Err(busy)
                        if busy.kind() == ErrorKind::Busy
                            && tokio::time::Instant::now() < give_up
                            && !this.queue.services.tasks.closing.is_cancelled() =>
                    {
                        this.queue.ask_elsewhere(Wish::Cancel(key.clone())).await?;
                    }
                    other => return other.map(|_| None),
                }
            }
        })
        .await
    }

    /// Responds to this conversation's open prompt, on whichever replica it is, and to no other conversation's.
    ///
    /// ```
    /// # use letta_agent::{Conversation, InteractionResponse};
    /// # async fn example(chat: Conversation, prompt_id: &str) -> letta_agent::Result<()> {
    /// chat.respond(InteractionResponse::approve(prompt_id)).await?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// - [`InvalidResponse`](ErrorKind::InvalidResponse), if the response doesn't fit. The prompt
    ///   stays open.
    /// - [`NotFound`](ErrorKind::NotFound), if the conversation has no such open prompt.
    /// - [`Busy`](ErrorKind::Busy), if another replica is at work in the conversation and doesn't answer
    ///   within three seconds. It names that replica.
    pub async fn respond(&self, response: InteractionResponse) -> Result<()> {
        let broker = &self.inner.runtime.services.broker;
        if broker.is_open_in(&response.id, &self.queue.address) {
            return broker.respond(response);
        }
        match self.active_turns().await {
            Err(busy) if busy.kind() == ErrorKind::Busy => {
                let ask =
                    |this: Self| async move { this.queue.ask_elsewhere(response.into()).await };
                self.detached(ask).await?.unwrap_or(Err(busy))
            }
            other => other.and(Err(not_open())),
        }
    }

    /// The host's complete record of it, which outlives compaction. `None` before the first turn.
    ///
    /// ```
    /// # use letta_agent::Conversation;
    /// # async fn example(chat: Conversation) -> letta_agent::Result<()> {
    /// for message in chat.transcript().await?.unwrap_or_default().messages() {
    ///     println!("{:?}: {}", message.role, message.text());
    /// }
    /// # Ok(()) }
    /// ```
    pub async fn transcript(&self) -> Result<Option<Transcript>> {
        self.kept_transcript().await
    }

    /// The files that its model writes, for the host to read and change. They are the
    /// [agent's](crate::Agent::memory) if that has a tenant or
    /// [shares its memory](crate::AgentDefinitionBuilder::share_memory), and otherwise its own.
    ///
    /// ```
    /// # async fn example(chat: letta_agent::Conversation) -> letta_agent::Result<()> {
    /// chat.memory().write("customer.md", "Prefers email.").await?;
    /// # Ok(()) }
    /// ```
    pub fn memory(&self) -> Memory {
        self.inner.notes_of(&self.queue.address)
    }

    pub(crate) fn job(&self, request: TurnRequest) -> Job {
        self.inner.job(request)
    }

    /// The record as it is stored, read without the lease.
    async fn stored_record(&self) -> Result<ConversationRecord> {
        let record = self.inner.state().get(&keys::conversation(&self.queue.address)).await?;
        record
            .filter(|record| record.lives_in(&self.inner.identity))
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

impl fmt::Debug for Conversation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Conversation")
            .field("agent", &self.inner.address.id)
            .field("key", &self.key())
            .finish()
    }
}
