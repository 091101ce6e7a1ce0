use std::{
    fmt,
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
};

use async_trait::async_trait;

use super::{PermissionMode, SessionOptions, Shared, launch::Launch};
use crate::{
    conversation::run::{self, RunOptions},
    definition::input::Input,
    letta::{
        process::{session_id::SessionId, stdio::Process},
        protocol::Channel,
    },
    store::{state::records::ConversationRecord, transcript::Transcript},
    tool::set::Toolset,
    turn::{ConversationLease, Exclusive, Job, Mode, Transport, Turn, TurnQueue},
    types::{
        error::{Error, ErrorKind, Result},
        ids::TurnKey,
        limits::Limits,
        outcome::{Outcome, RunOutcome},
    },
    util::{slots::Slots, sync::lock},
};

/// A session's one process, which all its handles share.
pub(super) type Slot = tokio::sync::Mutex<Option<(Launch, Process)>>;

/// One conversation of Letta Code, in a working directory. It is cheap to clone.
///
/// Its process is replaced when need be, and stops once every handle is dropped and no turn is left.
///
/// ```
/// # use letta_agent::{Input, headless::Session};
/// # async fn example(session: Session) -> letta_agent::Result<()> {
/// let turn = session.send(Input::text("Fix the typos.").key("job-17")).await?;
/// println!("{}", turn.text().await?);
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Session {
    shared: Arc<Shared>,
    id: SessionId,
    queue: Arc<TurnQueue>,
    slot: Arc<Slot>,
    directory: PathBuf,
    tools: Toolset,
    options: Arc<Mutex<SessionOptions>>,
}

/// A session as one turn sees it, with the options that it had when the turn was sent.
struct Stdio {
    session: Session,
    options: SessionOptions,
}

impl Session {
    /// Takes the conversation over, with `started` as its process if it is new.
    pub(super) async fn open(
        shared: Arc<Shared>,
        id: SessionId,
        launch: Launch,
        options: SessionOptions,
        started: Option<Process>,
    ) -> Result<Self> {
        let queue = shared.services.queue(&id.address()?);
        let slot = shared.slots.get_or_insert(&id.to_string(), Slot::default);
        let this = Self {
            directory: launch.directory.clone(),
            tools: launch.tools.clone(),
            options: Arc::new(Mutex::new(options.clone())),
            shared,
            id,
            queue,
            slot,
        };
        let take_over = |owner| this.take_over(owner, launch, options, started);
        this.queue.exclusive(Mode::Wait, take_over).await?;
        Ok(this)
    }

    async fn take_over(
        &self,
        owner: Exclusive,
        launch: Launch,
        options: SessionOptions,
        started: Option<Process>,
    ) -> Result<()> {
        let is_idle = !self.queue.has_live_turns();
        if is_idle {
            owner.require_idle().await?;
        }
        let record = owner.find_record().await;
        let mut slot = self.slot.lock().await;
        if let Some(process) = started {
            *slot = Some((launch.clone(), process));
        }
        if is_idle {
            self.ready(&mut slot, launch, &options).await?;
        } else if !slot.as_ref().is_some_and(|(running, _)| running.serves(&launch)) {
            // Other options need another process, and this one is in the middle of a turn.
            let holder = self.shared.services.state.holder();
            return Err(Error::busy(&format!("the session {}", self.id), holder));
        }
        drop(slot);
        let SessionId { agent, conversation } = self.id.clone();
        let record = record.unwrap_or_else(|| {
            ConversationRecord::new(self.queue.address.clone(), agent, conversation)
        });
        owner
            .set_record(Some(ConversationRecord {
                directory: Some(self.directory.clone()),
                ..record
            }))
            .await?;
        self.queue.open_transcript(&owner).await
    }

    /// `letta:<agent>:<conversation>`, by which it is [resumed](super::Headless::resume).
    pub fn id(&self) -> &str {
        self.queue.address.key.as_str()
    }

    /// The real path of its working directory.
    pub fn directory(&self) -> &Path {
        &self.directory
    }

    /// Sends a turn, just as [`Conversation::send`](crate::Conversation::send) does.
    ///
    /// # Errors
    ///
    /// Those of [`Conversation::send`](crate::Conversation::send). If Letta Code fails to start,
    /// that is in the turn's outcome.
    pub async fn send(&self, input: impl Into<Input>) -> Result<Turn> {
        self.queue.submit(self.job(input.into())?).await
    }

    /// The turn with this key, whether it is queued, running or ended, or `None` if the key is free.
    ///
    /// # Errors
    ///
    /// Those of [`Conversation::turn`](crate::Conversation::turn).
    pub async fn turn(&self, key: impl AsRef<str>) -> Result<Option<Turn>> {
        self.queue.look_up(TurnKey::new(key.as_ref())?).await
    }

    /// Prompts until `check` passes, just as
    /// [`Conversation::run_until`](crate::Conversation::run_until) does.
    ///
    /// # Errors
    ///
    /// Those of [`Conversation::run_until`](crate::Conversation::run_until).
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
        run::run_until(&self.queue, self.job(input.into())?, options, check).await
    }

    /// Sets the mode of the turns and runs that are sent from now on. It costs a new process.
    pub fn set_permission_mode(&self, mode: PermissionMode) {
        lock(&self.options).mode = mode;
    }

    /// The host's record of the turns that went through the crate. `None` before the first.
    pub async fn transcript(&self) -> Result<Option<Transcript>> {
        self.queue.services.transcripts.of(self.queue.address.path(), &self.id.agent).read().await
    }

    fn job(&self, input: Input) -> Result<Job> {
        let mut options = lock(&self.options).clone();
        Ok(Job {
            request: input.into_request(&options.limits)?,
            tools: self.tools.clone(),
            limits: options.limits.clone(),
            // Letta has stored it, and naming it again could change the model of a whole agent.
            model: options.model.take().unwrap_or_default(),
            output_limit: None,
            definition: None,
            seat: None,
            transport: Arc::new(Stdio { session: self.clone(), options }),
        })
    }

    /// The session's process, after replacing one that is spent or was started otherwise.
    async fn ready<'a>(
        &self,
        slot: &'a mut Option<(Launch, Process)>,
        launch: Launch,
        options: &SessionOptions,
    ) -> Result<&'a Process> {
        let is_stale = |(running, process): &&(Launch, Process)| {
            !running.serves(&launch) || !process.is_usable()
        };
        if let Some((_, process)) = slot.as_ref().filter(is_stale) {
            process.stop().await;
            *slot = None;
        }
        let Shared { letta, services, directories, .. } = &*self.shared;
        let (_, process) = match slot {
            Some(running) => running,
            None => {
                directories.admit(&launch.directory).await?;
                let process = letta.start(Some(&self.id), &launch, options, services).await?;
                slot.insert((launch, process))
            }
        };
        let served = process.ready().await?;
        if served != self.id {
            process.stop().await;
            let message =
                format!("Letta has no session {}, but has {served}; check the id", self.id);
            return Err(Error::new(ErrorKind::NotFound, message));
        }
        Ok(process)
    }
}

#[async_trait]
impl Transport for Stdio {
    fn slots(&self) -> Arc<Slots> {
        Arc::clone(&self.session.shared.in_flight)
    }

    async fn directory(&self, _: &ConversationLease) -> Result<Option<PathBuf>> {
        Ok(Some(self.session.directory.clone()))
    }

    async fn prepare(
        &self,
        _: &ConversationLease,
        tools: &Toolset,
        _: &Limits,
        _: &crate::turn::ModelChoice,
        _: Option<std::time::SystemTime>,
    ) -> Result<Box<dyn Channel>> {
        let Self { session, options } = self;
        session.shared.letta.admit(tools)?;
        let launch = Launch::new(session.directory.clone(), tools.clone(), options);
        let mut slot = session.slot.lock().await;
        Ok(Box::new(session.ready(&mut slot, launch, options).await?.attach()))
    }
}

impl fmt::Debug for Session {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Session")
            .field("id", &self.id())
            .field("directory", &self.directory)
            .finish()
    }
}
