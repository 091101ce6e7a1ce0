//! Takes one admitted turn from its place in the queue to its recorded outcome.
//!
//! The driver does the I/O that the machine asks for, and tells the machine what came of it.

mod attempts;
mod calls;
mod commands;
mod delivery;
mod guard;
mod outcome_guard;
mod recorder;
mod requests;
mod start;
mod waits;

use std::{collections::HashMap, future::pending, sync::Arc, time::Duration};

use futures::{FutureExt, StreamExt, future::BoxFuture, stream::FuturesUnordered};
use tokio::{
    sync::{mpsc, oneshot},
    time::{Instant, sleep_until},
};

use self::{outcome_guard::OutcomeGuard, recorder::Recorder, requests::Requests};
use super::{
    ConversationLease, Job, TurnQueue,
    feed::FeedWriter,
    last_attempts::LastAttempt,
    machine::{CallIndex, Machine, Next, Plan, shutting_down},
};
use crate::{
    letta::protocol::{
        Channel, Guard,
        command::Outbound,
        frame::{Delta, Frame},
    },
    store::state::{
        cause::Cause,
        journal::{Queued, TurnState},
    },
    tool::{
        context::Caller,
        effect_name::HeldName,
        execute::Ran,
        pauses::{Pause, Pauses, WaitingTask},
        review::{Case, Reviewer, Ruling},
    },
    types::{
        error::{ErrorKind, Result},
        message::Status,
        outcome::{Ending, Outcome},
        time::{self, after},
    },
    util::{boxed, slots::Slots, telemetry, turn_clock::Clock},
};

const ABORT_RETRY: Duration = Duration::from_millis(50);
/// How many waiting frames are taken before looking at anything else.
const FRAME_BATCH: usize = 256;

/// A turn that is journalled and has its place in the queue.
pub(super) struct AdmittedTurn {
    pub queue: Arc<TurnQueue>,
    pub owner: ConversationLease,
    pub job: Job,
    pub queued: Arc<Queued>,
    /// How far the turn had got, if it was taken up from its journal.
    pub recovered: Option<TurnState>,
    pub feed: FeedWriter,
    pub previous: Option<oneshot::Receiver<()>>,
    /// Dropping it lets the next turn begin.
    pub done: oneshot::Sender<()>,
}

type Reviewed = (CallIndex, Box<Case>, Result<Ruling>);

struct Driver {
    queue: Arc<TurnQueue>,
    job: Job,
    reviewer: Reviewer,
    recorder: Recorder,
    machine: Machine,
    channel: Option<Box<dyn Channel>>,
    /// The last attempt's channel. It is never read, and keeps the conversation's ticket from expiring.
    last_channel: Option<Box<dyn Channel>>,
    step_guard: guard::StepGuard,
    /// The last input, for as long as it may have to be sent again for Letta's queue.
    input: Option<Outbound>,
    /// Resolves when the turn has to stop: on a cancel, a shutdown, a lost or suspended lease or a time limit.
    /// It is fused, so it resolves only once.
    stop: BoxFuture<'static, Ending>,
    review: Option<BoxFuture<'static, Reviewed>>,
    tools: FuturesUnordered<BoxFuture<'static, (CallIndex, Result<Ran>)>>,
    started_at: HashMap<String, Instant>,
    /// The effect names of the calls that may run or are running, by their keys.
    names: HashMap<String, HeldName>,
    began: Instant,
    abort_again_at: Option<Instant>,
    pauses: mpsc::UnboundedReceiver<Pause>,
    /// The task that the turn waits for between two attempts.
    task: Option<Box<WaitingTask>>,
    last_attempt: Option<LastAttempt>,
    /// Whether the turn before it gave up after crashes, so that it may kill the host too.
    is_suspect: bool,
    /// The model that is down, if this turn is the one that asks it again.
    probed: Option<String>,
    /// The tokens that this driver has charged to the turn's stored budgets.
    charged: u64,
    requests: Requests,
}

#[boxed]
pub(super) async fn run(turn: Box<AdmittedTurn>) {
    let AdmittedTurn { queue, owner, job, queued, recovered, feed, mut previous, done } = *turn;
    let guard = OutcomeGuard::new(&queue, feed, &queued, &owner);
    let mut driver = Driver::new(&queue, owner, job, queued, recovered, guard);

    let _live = queue.services.live.add();

    let mut begun = driver.reach_front(&mut previous).await;
    let (outcome, journal_is_gone) = loop {
        begun.unwrap_or_else(|ending| driver.stop_for(ending));
        driver.drive().await;
        driver.report_ending().await;
        driver.end_requests().await;
        driver.machine.ending().cloned().inspect(|ending| driver.excuse(ending));
        let next = driver.machine.after_attempt(driver.is_cancelled(), time::now());
        if !matches!(next, Next::TryAgain(_)) {
            driver.reviewer.clock.pause();
            driver.names.clear();
        }
        match next {
            Next::TryAgain(cause) => begun = driver.try_again(cause).await,
            Next::Suspend(cause) => break (driver.suspend(&cause).await, false),
            Next::Settle(ending) => break driver.settle(ending).await,
        }
    };
    driver.last_attempt = None;
    driver.recorder.guard.retire(journal_is_gone);
    record_in_span(&outcome);
    let cause = driver.recorder.queued.described_cause();
    telemetry::turn_ended(&queue.address.agent.id, cause, &outcome, driver.began.elapsed());

    let is_unconfirmed = driver.machine.health().is_none();
    if is_unconfirmed {
        driver.recorder.publish();
        driver.recorder.guard.feed.end(|| outcome.clone());
        driver.await_late_confirmation().await;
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
        mut job: Job,
        queued: Arc<Queued>,
        recovered: Option<TurnState>,
        guard: OutcomeGuard,
    ) -> Self {
        let (events, side_events) = mpsc::unbounded_channel();
        let (pauses, asked_pauses) = mpsc::unbounded_channel();
        let slots = match queued.cause {
            // A task runs in the slot of the turn that waits for it, or the two could starve.
            Cause::Task { .. } => Slots::new(1),
            Cause::Dream => Arc::clone(&queue.services.dream_slots),
            _ => job.transport.slots(),
        };
        let clock = Arc::new(Clock::new(slots, &job.limits));
        let is_recovered = recovered.is_some();
        let is_served = || queue.services.backlog.lanes.served(&queue.address.agent.id).is_some();
        let is_unattended = match queued.cause {
            Cause::Task { is_unattended: true, .. } => true,
            Cause::Decision(_) => is_served(),
            _ => queued.cause.is_posted() || is_recovered && is_served(),
        };
        let caller = job.tools.iter().any(|tool| tool.effect.needs_caller).then(|| {
            job.request
                .bounds
                .share(recovered.as_ref().map_or(0, |it| it.tally.usage.total_tokens()));
            Caller {
                address: queue.address.clone(),
                bounds: job.request.bounds.clone(),
                hooks_allowance: None,
                limits: job.limits.clone(),
                is_unattended,
                is_background: queued.cause.is_background(),
                journals: [queued.cause.callers(), &[queued.journal_path()]].concat(),
                pauses: Pauses(pauses.clone()),
                events: events.clone(),
                will_resume: Arc::default(),
            }
        });
        let stop = stop_signal(queue, &guard, &clock, &owner);
        let plan = Plan {
            queued: Arc::clone(&queued),
            content: std::mem::take(&mut job.request.content),
            limits: job.limits.clone(),
            bounds: job.request.bounds.clone(),
            output_limit: job.output_limit,
            model: job.model.clone(),
            fallbacks: job.definition.iter().flat_map(|it| it.0.fallbacks.clone()).collect(),
        };
        let origin = Arc::new(queued.origin());
        Self {
            queue: queue.clone(),
            reviewer: Reviewer {
                address: queue.address.clone(),
                state: queue.services.state.clone(),
                broker: queue.services.broker.clone(),
                reach: Arc::clone(&queue.services.bounds),
                closing: queue.services.tasks.closing.clone(),
                can_park: job.definition.is_some(),
                has_strangers: job
                    .definition
                    .iter()
                    .any(|it| it.0.has_strangers(&queue.address.agent)),
                events,
                pauses: Pauses(pauses),
                clock,
                origin,
                tools: job.tools.clone(),
                limits: job.limits.clone(),
                is_resumable: queued.can_resume(),
                is_unattended,
                caller,
                parked: queued.cause.decided().map(|decided| Arc::new(decided.parked.clone())),
            },
            recorder: Recorder::new(owner, queued, guard, side_events),
            machine: Machine::new(plan, recovered),
            job,
            channel: None,
            last_channel: None,
            step_guard: Default::default(),
            input: None,
            stop,
            review: None,
            tools: FuturesUnordered::new(),
            started_at: HashMap::new(),
            names: HashMap::new(),
            began: Instant::now(),
            abort_again_at: None,
            pauses: asked_pauses,
            task: None,
            last_attempt: None,
            is_suspect: false,
            probed: None,
            charged: 0,
            requests: Requests::default(),
        }
    }

    /// Keeps the recorder and drops the rest of the driver, which withdraws a prompt that is still
    /// open.
    fn into_recorder(self) -> Recorder {
        self.recorder
    }

    /// Runs until Letta reports the end, or fails to confirm a stop in time.
    async fn drive(&mut self) {
        let mut give_up = None;
        loop {
            self.carry_out_commands().await;
            self.report_answer().await;
            if self.tools.is_empty() {
                self.machine.tools_are_idle();
                self.carry_out_commands().await;
            }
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
        let Self { channel, review, step_guard: guard::StepGuard { check, .. }, .. } = self;
        let frames =
            channel.as_mut().filter(|_| check.is_none()).map(|channel| channel.frames().recv());
        tokio::select! {
            biased;
            Some((index, ran)) = self.tools.next() => self.on_ran(index, ran).await,
            ending = &mut self.stop => self.stop_for(ending),
            () = until(give_up) => return false,
            Some(event) = self.recorder.side_events.recv() => self.recorder.show_side_event(*event),
            Some(pause) = self.pauses.recv() => {
                self.on_pause(pause).await.unwrap_or_else(|ending| self.stop_for(ending));
            }
            (index, case, ruling) = or_never(review.as_mut()) => {
                self.review = None;
                self.apply_ruling(index, case, ruling).await;
            }
            () = until(self.recorder.checkpoint_at) => {
                if let Err(error) = self.flush(None).await {
                    self.stop_for(Ending::Interrupted(error));
                }
            }
            () = until(self.abort_again_at) => {
                self.abort_again_at = None;
                self.machine.abort_again();
            }
            (frame, guard) = or_never(check.as_mut()) => {
                self.step_guard.check = None;
                match guard {
                    Guard::Holds => self.on_frames(Some(frame)),
                    Guard::Unproven(error) => self.stop_for(Ending::Failed(error)),
                    Guard::Unanswered(error) => self.stop_for(Ending::Interrupted(error)),
                    Guard::LettaIsLost => self.on_frames(None),
                }
            }
            frame = or_never(frames) => self.on_frames(frame),
        }
        self.reviewer.clock.progress(!self.tools.is_empty() || self.machine.runs_shell());
        true
    }

    fn on_frames(&mut self, first: Option<Box<Frame>>) {
        let Some(channel) = &mut self.channel else { return };
        let Some(first) = first else {
            if self.machine.link_lost(channel.cause(), time::now()) {
                self.channel = None;
            }
            return;
        };
        let is_guarded = channel.is_guarded();
        let mut first = Some(first);
        for _ in 0..FRAME_BATCH {
            let next = first.take().or_else(|| channel.frames().try_recv().ok());
            let Some(mut frame) = next.and_then(|frame| self.step_guard.admit(frame, &**channel))
            else {
                break;
            };
            if is_guarded && let Some((run, mut report)) = frame.take_report() {
                self.queue.services.redact(&mut report.failure.message);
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
                    self.queue.services.redact(text);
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
        if let Err(lost) = self.recorder.owner.lease().check() {
            self.machine.lost(lost);
        }
        self.excuse(&ending);
        match ending {
            Ending::Cancelled => self.machine.cancel(),
            ending => self.machine.stop(ending),
        }
    }

    /// A cut that the turn can't have caused uses up none of its attempts.
    fn excuse(&mut self, ending: &Ending) {
        if let Ending::Interrupted(cause) = ending
            && self.recorder.queued.can_resume()
            && (matches!(cause.kind(), ErrorKind::LeaseLost | ErrorKind::StoreUnavailable)
                || self.queue.services.tasks.closing.is_cancelled()
                || self.recorder.owner.is_suspended())
        {
            self.machine.rest();
        }
    }

    fn is_cancelled(&self) -> bool {
        self.recorder.guard.feed.feed().cancel.is_cancelled()
    }

    /// Gives Letta a second chance to confirm a stop, which spares the next turn a fork.
    #[boxed]
    async fn await_late_confirmation(&mut self) {
        let give_up = Some(after(self.job.limits.cancel));
        let closing = self.queue.services.tasks.closing.clone();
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

fn stop_signal(
    queue: &TurnQueue,
    guard: &OutcomeGuard,
    clock: &Arc<Clock>,
    owner: &ConversationLease,
) -> BoxFuture<'static, Ending> {
    let (cancel, aborting) =
        (guard.feed.feed().cancel.clone(), queue.services.tasks.aborting.clone());
    let (clock, owner) = (Arc::clone(clock), owner.clone());
    let stop = async move {
        tokio::select! {
            biased;
            () = cancel.cancelled() => Ending::Cancelled,
            () = aborting.cancelled() => shutting_down(),
            cause = owner.lease().lost() => Ending::Interrupted(cause),
            cause = owner.suspended() => Ending::Interrupted(cause),
            cause = clock.expired() => Ending::Failed(cause),
        }
    };
    stop.fuse().boxed()
}

fn record_in_span(outcome: &Outcome) {
    let span = tracing::Span::current();
    let usage = &outcome.usage;
    span.record("gen_ai.usage.input_tokens", usage.all_input_tokens());
    span.record("gen_ai.usage.output_tokens", usage.output_tokens);
    span.record("letta_agent.status", tracing::field::debug(outcome.status));
    if let Some(error) = outcome.error.as_ref().filter(|_| outcome.status != Status::Completed) {
        telemetry::record_error(&span, error.kind().code());
    }
}

/// Runs `work`, unless the turn has to stop first.
async fn unless<T>(
    stop: &mut BoxFuture<'static, Ending>,
    work: impl Future<Output = T>,
) -> Result<T, Ending> {
    tokio::select! {
        biased;
        ending = stop => Err(ending),
        done = work => Ok(done),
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
