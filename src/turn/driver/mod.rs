//! Takes one admitted turn from its place in the queue to its recorded outcome.

mod commands;
mod outcome_guard;
mod recorder;

use std::{
    collections::HashMap,
    future::pending,
    sync::Arc,
    time::{Duration, SystemTime},
};

use futures::{FutureExt, StreamExt, future::BoxFuture, stream::FuturesUnordered};
use tokio::{
    sync::{mpsc, oneshot},
    time::{Instant, sleep_until},
};

use self::{outcome_guard::OutcomeGuard, recorder::Recorder};
use super::{
    ConversationLease, Job, TurnQueue,
    clock::Clock,
    feed::FeedWriter,
    machine::{CallIndex, Machine, Plan},
    review::{Reviewer, Ruling},
    settle::Pass,
};
use crate::{
    letta::protocol::{
        Channel,
        frame::{Delta, Frame},
    },
    store::state::{
        journal::Queued,
        records::{Health, Settled},
    },
    tool::run::CallEnd,
    types::{
        error::{Error, ErrorKind, Result},
        event::Event,
        message::{Status, ToolCall},
        outcome::{Ending, Outcome},
        time::after,
    },
};

const ABORT_RETRY: Duration = Duration::from_millis(50);
/// How many waiting frames are taken before looking at anything else.
const FRAME_BATCH: usize = 256;

/// A turn that is journalled and has its place in the queue.
pub(super) struct Ticket {
    pub queue: Arc<TurnQueue>,
    pub owner: ConversationLease,
    pub job: Job,
    pub queued: Arc<Queued>,
    pub feed: FeedWriter,
    pub previous: Option<oneshot::Receiver<()>>,
    /// Dropping it lets the next turn begin.
    pub done: oneshot::Sender<()>,
}

struct Driver {
    job: Job,
    reviewer: Reviewer,
    recorder: Recorder,
    machine: Machine,
    channel: Option<Box<dyn Channel>>,
    /// Resolves when the turn has to stop: on a cancel, a shutdown, a lost lease or a time limit.
    /// It is fused, so it resolves only once.
    stop: BoxFuture<'static, Ending>,
    review: Option<BoxFuture<'static, (CallIndex, ToolCall, Result<Ruling>)>>,
    tools: FuturesUnordered<BoxFuture<'static, (CallIndex, CallEnd)>>,
    started_at: HashMap<String, Instant>,
    abort_again_at: Option<Instant>,
    /// The keys of the earlier calls that the input told the model of.
    told: Vec<String>,
    /// Whether the input went into a conversation that is being restored from its transcript.
    is_rebuilt: bool,
}

pub(super) async fn run(ticket: Box<Ticket>) {
    let Ticket { queue, owner, job, queued, feed, mut previous, done } = *ticket;
    let guard = OutcomeGuard::new(&queue, feed, &queued, &owner);
    let mut driver = Driver::new(&queue, owner, job, queued, guard);

    let front = driver.reach_front(&mut previous).await;
    match front {
        Ok(()) => driver.drive().await,
        Err(ending) => driver.stop_in_queue(ending),
    }
    driver.reviewer.clock.pause();
    let (outcome, concluded) = driver.settle().await;
    if let Err(error) = &concluded {
        tracing::error!(%error, "can't finish recording a turn; recovery will");
    }
    driver.recorder.guard.retire(concluded.is_ok());
    record_in_span(&outcome);

    let is_unconfirmed = driver.machine.health().is_none();
    if is_unconfirmed {
        driver.recorder.publish();
        driver.recorder.guard.feed.end(|| outcome.clone());
        Box::pin(driver.await_late_confirmation()).await;
    }
    // Release the lease before publishing the outcome. A host that sees the outcome may send the
    // next turn to another replica at once, and that must not be `Busy`.
    let (owner, mut guard) = driver.into_recorder().finish();
    owner.release().await;
    guard.feed.end(|| outcome);
    if let Some(previous) = previous {
        let _ = previous.await;
    }
    drop(done);
}

impl Driver {
    fn new(
        queue: &Arc<TurnQueue>,
        owner: ConversationLease,
        job: Job,
        queued: Arc<Queued>,
        guard: OutcomeGuard,
    ) -> Self {
        let (prompts, prompt_events) = mpsc::unbounded_channel();
        let clock = Arc::new(Clock::new(Arc::clone(&queue.services.slots), &job.limits));
        let stop = {
            let (cancel, aborting) =
                (guard.feed.feed().cancel.clone(), queue.services.tasks.aborting.clone());
            let (clock, owner) = (Arc::clone(&clock), owner.clone());
            async move {
                tokio::select! {
                    biased;
                    () = cancel.cancelled() => Ending::Cancelled,
                    () = aborting.cancelled() => shutting_down(),
                    cause = owner.lease().lost() => Ending::Interrupted(cause),
                    cause = clock.expired() => Ending::Failed(cause),
                }
            }
        };
        let plan = Plan {
            id: queued.id.clone(),
            tools: job.tools.clone(),
            limits: job.limits.clone(),
            caps: job.request.caps.clone(),
            output_limit: job.output_limit,
        };
        let origin = Arc::new(queued.origin());
        Self {
            reviewer: Reviewer {
                queue: queue.clone(),
                prompts,
                clock,
                origin,
                limits: job.limits.clone(),
                parked: job.request.decided().map(|decided| Arc::new(decided.parked.clone())),
            },
            recorder: Recorder::new(owner, queued, guard, prompt_events),
            machine: Machine::new(plan),
            job,
            channel: None,
            stop: stop.fuse().boxed(),
            review: None,
            tools: FuturesUnordered::new(),
            started_at: HashMap::new(),
            abort_again_at: None,
            told: Vec::new(),
            is_rebuilt: false,
        }
    }

    /// Keeps the recorder and drops the rest of the driver, which withdraws a prompt that is still
    /// open.
    fn into_recorder(self) -> Recorder {
        self.recorder
    }

    /// Waits for the turns ahead and for a slot, and then begins.
    async fn reach_front(
        &mut self,
        previous: &mut Option<oneshot::Receiver<()>>,
    ) -> Result<(), Ending> {
        let Reviewer { queue, clock, .. } = &self.reviewer;
        let wait = async {
            if let Some(ahead) = previous {
                let _ = ahead.await;
                *previous = None;
            }
            clock.run().await;
        };
        tokio::select! {
            biased;
            ending = &mut self.stop => return Err(ending),
            () = wait => {}
        }
        let owner = &self.recorder.owner;
        if owner.has_orphans() {
            // Recovery needs the admission lock, but its holder may have cancelled this turn and be
            // waiting for it to end. So the wait gives way to a stop, or the two would deadlock.
            let mut admission = tokio::select! {
                ending = &mut self.stop => return Err(ending),
                admission = queue.admission() => admission,
            };
            Box::pin(queue.recover(owner, &mut admission)).await.map_err(Ending::Interrupted)?;
        }
        self.job.request.caps.check(0, 0).map_err(Ending::Failed)?;
        self.job.tools = tokio::select! {
            biased;
            ending = &mut self.stop => return Err(ending),
            tools = self.job.tools.current() => tools,
        };
        self.machine.set_tools(self.job.tools.clone());
        let record = owner.record().await.map_err(Ending::Failed)?;
        let span = tracing::Span::current();
        span.record("gen_ai.agent.id", record.letta_agent.as_str());
        span.record("gen_ai.conversation.id", record.letta_id.as_str());
        self.machine.begin(record.unknown, record.call_ids, self.approved_call());
        Ok(())
    }

    /// Stops a turn that never reached the front of the queue. If it follows up an approved call,
    /// the call is added to the outcome as not started, so that the model is told later.
    fn stop_in_queue(&mut self, ending: Ending) {
        if let Some(call) = self.approved_call() {
            self.recorder.add(Event::ToolCall { call: Box::new(call) });
            self.recorder.publish();
        }
        self.machine.stop(ending);
    }

    fn approved_call(&self) -> Option<ToolCall> {
        let approved = self.job.request.decided().filter(|decided| decided.approved);
        approved.map(|decided| decided.parked.call.clone())
    }

    /// Runs until Letta reports the end, or fails to confirm a stop in time.
    async fn drive(&mut self) {
        let mut give_up = None;
        loop {
            self.carry_out_commands().await;
            if self.machine.health().is_some() {
                return;
            }
            if give_up.is_none() && self.machine.ending().is_some() {
                // Wait for Letta for nine tenths of the cancel timeout, and leave the rest for
                // recording the outcome.
                give_up = Some(after(self.job.limits.cancel / 10 * 9));
            }
            if !self.step(give_up).await {
                return;
            }
        }
    }

    /// Feeds the machine whatever happens next. `false` once `give_up` has come.
    async fn step(&mut self, give_up: Option<Instant>) -> bool {
        let Self { channel, review, .. } = self;
        let frames = channel.as_mut().map(|channel| channel.frames().recv());
        tokio::select! {
            biased;
            Some((index, end)) = self.tools.next() => self.machine.ran(index, end),
            ending = &mut self.stop => self.stop_for(ending),
            () = until(give_up) => return false,
            Some(event) = self.recorder.prompts.recv() => self.recorder.show(event),
            (index, call, ruling) = or_never(review.as_mut()) => {
                self.review = None;
                Box::pin(self.apply_ruling(index, call, ruling)).await;
            }
            () = until(self.recorder.checkpoint_at) => self.checkpoint().await,
            () = until(self.abort_again_at) => {
                self.abort_again_at = None;
                self.machine.abort_again();
            }
            frame = or_never(frames) => self.on_frames(frame),
        }
        self.reviewer.clock.progress(!self.tools.is_empty() || self.machine.runs_shell());
        true
    }

    fn on_frames(&mut self, first: Option<Box<Frame>>) {
        let Some(channel) = &mut self.channel else { return };
        let Some(first) = first else { return self.machine.lost(channel.cause()) };
        let is_guarded = channel.is_guarded();
        let waiting = std::iter::from_fn(|| channel.frames().try_recv().ok());
        for mut frame in std::iter::once(first).chain(waiting).take(FRAME_BATCH) {
            if is_guarded && let Some((run, mut report)) = frame.take_report() {
                self.reviewer.queue.services.redact(&mut report.failure.message);
                let delta = Delta::Report(Box::new(report));
                self.machine.on_frame(Frame::Delta { run, seq: None, delta });
            }
            match &mut *frame {
                Frame::AbortMissed => self.abort_again_at = Some(after(ABORT_RETRY)),
                Frame::Finished { error: Some(text), .. }
                | Frame::Delta {
                    delta:
                        Delta::Retry { reason: text, .. } | Delta::CallReturned { output: text, .. },
                    ..
                } => {
                    self.reviewer.queue.services.redact(text);
                }
                _ => {}
            }
            self.machine.on_frame(*frame);
        }
        channel.want_statuses(self.machine.needs_statuses());
    }

    /// Stops the turn. If the lease is lost, no abort is sent to Letta, because it could hit the
    /// turn of the conversation's next owner.
    fn stop_for(&mut self, ending: Ending) {
        match self.recorder.owner.lease().check() {
            Ok(()) => self.machine.stop(ending),
            Err(lost) => self.machine.lost(lost),
        }
    }

    /// Records the outcome, and says whether the journal is gone. An outcome that can't be recorded
    /// becomes `Interrupted`.
    async fn settle(&mut self) -> (Outcome, Result<()>) {
        let (queue, recorder) = (&self.reviewer.queue, &self.recorder);
        let (owner, queued) = (&recorder.owner, &recorder.queued);
        let outcome =
            |ending| recorder.tally.clone().into_outcome(&queued.key, ending, recorder.committed);
        let mut ending = self.machine.ending().cloned().unwrap_or_else(shutting_down);
        // Letta reports a write that failed as if the model had.
        if let Ending::Failed(error) = &mut ending
            && matches!(error.kind(), ErrorKind::Model | ErrorKind::Server | ErrorKind::Timeout)
            && let Err(full) = self.job.transport.check_disk().await
        {
            *error = full;
        }
        if !recorder.committed && ending != Ending::Cancelled {
            return (outcome(ending), Box::pin(queue.free_key(owner, queued)).await);
        }
        let mut settled = Settled {
            id: queued.id.clone(),
            digest: queued.digest.clone(),
            time: SystemTime::now(),
            health: self.machine.health().unwrap_or(Health::Stuck),
            call_ids: self.machine.call_ids(),
            told: self.told.clone(),
            outcome: outcome(ending),
        };
        settled.outcome.rebuilt = self.is_rebuilt;
        settled.outcome.value = self.machine.value().cloned();
        let (queue, kept, queued) = (queue.clone(), owner.clone(), queued.clone());
        let steps = async move {
            queue.record_outcome(&kept, &queued, &settled).await?;
            let concluded = queue.conclude(&kept, &queued, &settled, Pass::First).await;
            Ok((settled.outcome, concluded))
        };
        let recorded = owner.lease().in_a_row(steps.boxed()).await;
        recorded.unwrap_or_else(|error| (outcome(Ending::Interrupted(error.clone())), Err(error)))
    }

    /// Gives Letta a second chance to confirm a stop, which spares the next turn a fork.
    async fn await_late_confirmation(&mut self) {
        let give_up = Some(after(self.job.limits.cancel));
        let closing = self.reviewer.queue.services.tasks.closing.clone();
        self.recorder.close();
        while self.machine.health().is_none()
            && closing.run_until_cancelled(self.step(give_up)).await == Some(true)
        {
            self.carry_out_commands().await;
        }
        if let Some(health) = self.machine.health() {
            let _ = self.recorder.owner.update_record(|record| record.health = health).await;
        }
    }
}

fn shutting_down() -> Ending {
    let message = "the runtime shut down before the turn ended; go on with it after a restart";
    Ending::Interrupted(Error::new(ErrorKind::Interrupted, message))
}

fn record_in_span(outcome: &Outcome) {
    let span = tracing::Span::current();
    let usage = &outcome.usage;
    span.record(
        "gen_ai.usage.input_tokens",
        usage.total_tokens().saturating_sub(usage.output_tokens),
    );
    span.record("gen_ai.usage.output_tokens", usage.output_tokens);
    span.record("letta_agent.status", tracing::field::debug(outcome.status));
    if let Some(error) = outcome.error.as_ref().filter(|_| outcome.status != Status::Completed) {
        span.record("error.type", error.kind().code());
    }
}

async fn or_never<F: Future>(future: Option<F>) -> F::Output {
    match future {
        Some(future) => future.await,
        None => pending().await,
    }
}

async fn until(deadline: Option<Instant>) {
    or_never(deadline.map(sleep_until)).await;
}
