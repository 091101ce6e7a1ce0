//! The host's handle of one conversation's inbox.

use std::{
    fmt,
    sync::Arc,
    time::{Duration, SystemTime},
};

use super::Runtime;
use crate::{
    definition::{input::Input, request::TurnRequest},
    store::state::{cause::Cause, keys::SETTLED, waiting::Waiting},
    tool::{
        ToolError, parking,
        run::{CallEnd, Failure},
    },
    types::{
        error::{Error, ErrorKind, Result},
        ids::{AgentAddress, ConversationAddress, ConversationKey, TurnKey, random_id},
        limits::Limits,
        outcome::Outcome,
        schedule::Schedule,
        time::{self, FOREVER, to_micros, until},
    },
    waiting::{
        mailbox::{LockedInbox, MAX_SCHEDULES},
        slot::{Slot, SlotKind},
    },
    work::completions,
};

/// Of the keys that an inbox gives to turns.
const OWN_PREFIXES: [&str; 4] = ["burst:", "completion:", "reminder:", "schedule:"];
const MAX_NAME_BYTES: usize = 128;
const MAX_QUIET: Duration = Duration::from_secs(60 * 60);

/// Takes inputs for one conversation now, to be run by whichever host
/// [serves](Runtime::serve) its definition. It is cheap to clone.
///
/// Its methods can have the store's and the shutdown's [errors](Runtime#errors). They need no Letta,
/// and neither the agent nor the conversation has to exist yet. Inputs are checked against the
/// definition's [`Limits`] if this runtime serves it, and otherwise against the default ones.
///
/// ```
/// # use letta_agent::{Input, Runtime};
/// # async fn example(runtime: Runtime) -> letta_agent::Result<()> {
/// let inbox = runtime.inbox("desk", Some("customer-42"), "whatsapp")?;
/// inbox.send(Input::text("Where is my order?").key("message-7")).await?;
/// # Ok(()) }
/// ```
#[derive(Clone)]
#[must_use]
pub struct Inbox {
    runtime: Runtime,
    address: ConversationAddress,
    quiet: Option<Duration>,
    replaces: bool,
}

impl Runtime {
    /// The inbox of a conversation, by its definition's id, its tenant and its key.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput), for the id or a key.
    pub fn inbox(&self, id: &str, tenant_key: Option<&str>, conversation: &str) -> Result<Inbox> {
        let (agent, key) =
            (AgentAddress::new(id, tenant_key)?, ConversationKey::new(conversation)?);
        let address = ConversationAddress { agent, key };
        Ok(Inbox { runtime: self.clone(), address, quiet: None, replaces: false })
    }

    /// Gives a [long tool](crate::Tool::completes_later)'s call its result, and returns once that is
    /// stored. It needs no Letta, and no open agent.
    ///
    /// It is `false` if the call has a result already, or the model has been told of its deadline.
    ///
    /// ```
    /// # use letta_agent::Runtime;
    /// # async fn example(runtime: Runtime, id: &str) -> letta_agent::Result<()> {
    /// runtime.complete(id, Ok("The export is at /files/orders.csv".into())).await?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// [`NotFound`](crate::ErrorKind::NotFound), if no such call was made, its tool failed, or its
    /// conversation was forgotten.
    pub async fn complete(
        &self,
        completion_id: &str,
        result: Result<String, ToolError>,
    ) -> Result<bool> {
        let (services, id) = (Arc::clone(&self.inner.services), completion_id.to_owned());
        let end = CallEnd::from(result.map_err(Failure::Error));
        self.inner
            .services
            .tasks
            .finish(async move { completions::complete(&services, &id, end).await })
            .await
    }
}

impl Inbox {
    /// Makes the inputs of this handle wait until none has come for `quiet`, at most an hour, and
    /// run as one turn.
    ///
    /// Only neighbours with the same context, tool subset and result type are merged, under the
    /// lowest of their caps. A burst has up to 50 inputs, and waits for at most ten such spells.
    pub fn merging(self, quiet: Duration) -> Self {
        Self { quiet: Some(quiet.min(MAX_QUIET)), ..self }
    }

    /// Makes each input of this handle cancel the turn that is running when it comes due. Several
    /// that wait together are [merged](Self::merging).
    ///
    /// The replaced turn ends as `Cancelled`, and the model sees its input too. If it hadn't yet,
    /// that comes with the inbox's next turn, as do up to 50 that were replaced in a row. A turn that
    /// is queued behind the running one isn't cancelled.
    pub fn replacing(self) -> Self {
        Self { replaces: true, quiet: self.quiet.or(Some(Duration::ZERO)), ..self }
    }

    /// Stores an input, to run after those before it, and returns its key.
    ///
    /// A [key](Input::key) that is known changes nothing, so a webhook can be repeated.
    ///
    /// # Errors
    ///
    /// - [`InvalidInput`](crate::ErrorKind::InvalidInput) or an image's error, for the input. Its
    ///   key can't begin with `burst:`, `completion:`, `reminder:` or `schedule:`.
    /// - [`KeyConflict`](crate::ErrorKind::KeyConflict), if the key was used with other input.
    /// - [`BudgetExhausted`](crate::ErrorKind::BudgetExhausted), if its budget has no name and is
    ///   used up.
    /// - [`Busy`](crate::ErrorKind::Busy), if the inbox is [full](Limits::max_waiting_inputs).
    /// - A store's error. If it names a [turn in doubt](Error::turn_in_doubt), the input may be stored.
    pub async fn send(&self, input: impl Into<Input>) -> Result<String> {
        self.send_at(SystemTime::UNIX_EPOCH, input).await
    }

    /// Like [`send`](Self::send), but the input is due at `time`. One in the past means now.
    ///
    /// # Errors
    ///
    /// Those of `send`, and [`InvalidInput`](crate::ErrorKind::InvalidInput) for a time over 100
    /// years ahead.
    pub async fn send_at(&self, time: SystemTime, input: impl Into<Input>) -> Result<String> {
        if until(time) > FOREVER {
            return Err(Error::invalid_input("the time is over 100 years ahead; check its unit"));
        }
        let (request, limits) = self.check(input.into())?;
        let key = TurnKey::new(&request.key.clone().unwrap_or_else(random_id))?.to_string();
        parking::check_not_reserved(&key)?;
        if let Some(prefix) = OWN_PREFIXES.iter().find(|prefix| key.starts_with(**prefix)) {
            let message =
                format!("keys that begin with {prefix:?} are the inbox's own; use another");
            return Err(Error::invalid_input(message));
        }
        let waiting = Waiting { quiet: self.quiet, ..Waiting::new(&self.address, &key, &request)? };
        let (replaces, has_key) = (self.replaces, request.key.is_some());
        self.locked(move |mut mailbox| async move {
            let now = time::now();
            let kind = if time > now { SlotKind::Timed } else { SlotKind::Now };
            let slot = Slot { replaces, ..Slot::new(kind, &key, to_micros(time.max(now))) };
            match mailbox.accept(slot, &waiting, limits.waiting_inputs).await {
                // A write that failed may have landed.
                Err(error)
                    if matches!(error.kind(), ErrorKind::Store | ErrorKind::StoreUnavailable) =>
                {
                    Err(error.with_turn_in_doubt(&key, has_key))
                }
                accepted => accepted.map(|()| key),
            }
        })
        .await
    }

    /// Takes an input out, and frees its key. It is `false` if there is none, or its turn has begun.
    pub async fn withdraw(&self, key: &str) -> Result<bool> {
        let key = key.to_owned();
        self.locked(|mut mailbox| async move { mailbox.withdraw(&key).await }).await
    }

    /// The outcome under a key, once there is one. Merged inputs all have that of their turn.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput), for the key.
    pub async fn outcome(&self, key: &str) -> Result<Option<Outcome>> {
        let (state, key) = (self.runtime.inner.state().clone(), TurnKey::new(key)?);
        let record = SETTLED.of_turn(&self.address, &key);
        self.locked(|mut mailbox| async move {
            // A merged input gets its copy of the outcome here, if no worker has seen to that yet.
            mailbox.finish().await?;
            Ok(state.get(&record).await?.map(|settled| settled.outcome))
        })
        .await
    }

    /// Runs `input` at each of a schedule's times, and returns the next of them.
    ///
    /// Each occurrence is one turn, with the key `schedule:<name>:<time>`. After downtime only the
    /// latest missed one runs. Setting a name again replaces its input, and keeps its times unless
    /// the schedule differs, so a host can do it at every start.
    ///
    /// ```
    /// # use letta_agent::{Inbox, Input, Schedule};
    /// # async fn example(inbox: Inbox) -> letta_agent::Result<()> {
    /// let mornings = Schedule::cron("0 8 * * *", "Europe/Paris")?;
    /// inbox.schedule("digest", mornings, Input::event("Write the daily digest.")).await?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput), for the input, if that has a key, unless
    /// the name has 1 to 128 bytes, or if the conversation has 100 other schedules.
    pub async fn schedule(
        &self,
        name: &str,
        schedule: Schedule,
        input: impl Into<Input>,
    ) -> Result<SystemTime> {
        let (request, _) = self.check(input.into())?;
        if !(1..=MAX_NAME_BYTES).contains(&name.len()) {
            let message = format!("a schedule's name must have 1 to {MAX_NAME_BYTES} bytes");
            return Err(Error::invalid_input(message));
        }
        if request.key.is_some() {
            return Err(Error::invalid_input(
                "each occurrence gets a key of its own; give the input none",
            ));
        }
        let waiting = Waiting::new(&self.address, name, &request)?;
        self.locked(|mut mailbox| async move {
            mailbox.schedule(SlotKind::Schedule, schedule.0, waiting, MAX_SCHEDULES).await
        })
        .await
    }

    /// Ends a schedule, and says whether there was one. An occurrence that has begun goes on.
    ///
    /// It ends one of the model's [reminders](crate::AgentDefinitionBuilder::reminders) by the id
    /// in [`Runtime::open_work`], which is `reminder:<name>`.
    pub async fn unschedule(&self, name: &str) -> Result<bool> {
        let name = name.to_owned();
        self.locked(|mut mailbox| async move {
            match (
                mailbox.unschedule(SlotKind::Schedule, &name).await?,
                name.strip_prefix("reminder:"),
            ) {
                (false, Some(reminder)) => mailbox.unschedule(SlotKind::Reminder, reminder).await,
                (was_set, _) => Ok(was_set),
            }
        })
        .await
    }

    fn check(&self, input: Input) -> Result<(TurnRequest, Limits)> {
        let served = self.runtime.inner.services.backlog.lanes.served(&self.address.agent.id);
        let limits = served.map(|served| served.0.limits.clone()).unwrap_or_default();
        let cause = Cause::Inbox { merged: Vec::new() };
        let mut request = TurnRequest { cause, ..input.into_request(&limits)? };
        request.bounds.check(0, 0)?;
        self.runtime.inner.services.store_budget(&mut request.bounds);
        Ok((request, limits))
    }

    /// Runs to its end even if the caller stops waiting.
    async fn locked<T, Work>(
        &self,
        work: impl FnOnce(LockedInbox) -> Work + Send + 'static,
    ) -> Result<T>
    where
        T: Send + 'static,
        Work: Future<Output = Result<T>> + Send,
    {
        let (services, path) = (Arc::clone(&self.runtime.inner.services), self.address.path());
        let locked = async move { work(LockedInbox::lock(&services.backlog, &path).await?).await };
        self.runtime.inner.services.tasks.finish(locked).await
    }
}

impl fmt::Debug for Inbox {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Inbox")
            .field("agent", &self.address.agent.id)
            .field("conversation", &self.address.key.as_str())
            .finish_non_exhaustive()
    }
}
