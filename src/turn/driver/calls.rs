//! Takes a call through its review, its tool and its record.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use futures::FutureExt;
use tokio::time::{Instant, timeout_at};
use tracing::{Instrument, field::Empty};

use super::Driver;
use crate::{
    letta::protocol::note,
    store::state::{
        journal::{CUT_OFF, Mark},
        records::{Effect, Parked},
    },
    tool::{
        ToolContext,
        effect_name::HeldName,
        effects::Claim,
        parking,
        reconcile::{Doubt, Finding, NO_EFFECT},
        review::{Case, Ruling, Verdict},
        run::{self, CallEnd, Failure, WIND_UP},
        set::Action,
    },
    turn::{
        long_calls,
        machine::{CallIndex, Review},
    },
    types::{
        error::Result,
        limits::MAX_TOOL_TIMEOUT,
        message::{CallStatus, ToolCall},
        outcome::Ending,
        time::{self, FOREVER, until},
    },
    util::sync::lock,
};

/// How long a turn that resumes waits for the host to connect its renderer, unless the call is
/// known to have had a prompt.
const RENDERER_GRACE: Duration = Duration::from_secs(5);
/// The same for a call that had one. It is parked after that, since this replica may have no
/// renderer at all, and would keep the conversation from those that do.
const PROMPT_GRACE: Duration = Duration::from_secs(60);

/// How a call's run or check came out.
pub(super) enum Ran {
    Ended(CallEnd),
    /// Its tool proved that it had no effect.
    NoEffect,
}

impl Driver {
    pub(super) async fn begin_review(&mut self, review: Review) -> Result<()> {
        let Review { index, call, stage, repeats_unknown } = review;
        let Some(tool) = self.job.tools.get(&call.name).cloned() else { return Ok(()) };
        let attended = self.queue.services.broker.has_renderer();
        if !note::is_hidden_tool(&call.name) {
            self.machine.note(Mark::Checked { key: call.key().to_owned(), attended });
        }
        // A call that may wait for a person, or be parked, is journalled first.
        if !tool.is_always_allowed() || repeats_unknown || tool.is_builtin() {
            self.flush(None).await?;
        }
        let directory = match tool.is_builtin() {
            true => self.job.transport.directory(&self.recorder.owner).await?,
            false => None,
        };
        let facts = self.machine.state().facts(&call);
        let had_prompt =
            self.machine.is_recovered() && facts.is_some_and(|facts| facts.was_attended);
        let parks_unattended = (had_prompt || self.reviewer.is_unattended)
            && matches!(tool.action, Action::Host { .. });
        let renderer_patience = match (self.machine.is_recovered(), had_prompt) {
            (false, _) => Duration::ZERO,
            (true, false) => RENDERER_GRACE.saturating_sub(self.began.elapsed()),
            (true, true) if parks_unattended => PROMPT_GRACE,
            (true, true) => until(self.recorder.queued.resume_until),
        };
        let case = Box::new(Case {
            grant: facts.and_then(|facts| facts.grant.clone()),
            may_wait: self.names.is_empty(),
            held: None,
            tool,
            call,
            stage,
            repeats_unknown,
            directory,
            renderer_patience,
            parks_unattended,
        });
        self.review_case(index, case, false);
        Ok(())
    }

    fn review_case(&mut self, index: CallIndex, mut case: Box<Case>, is_just_approved: bool) {
        let reviewer = self.reviewer.clone();
        let review = async move {
            let ruling = match is_just_approved {
                true => reviewer.after_approval(&mut case).await,
                false => reviewer.review(&mut case).await,
            };
            (index, case, ruling)
        };
        self.review = Some(review.boxed());
    }

    pub(super) async fn apply_ruling(
        &mut self,
        index: CallIndex,
        case: Box<Case>,
        ruling: Result<Ruling>,
    ) {
        if let Err(error) = self.record_ruling(index, case, ruling).await {
            self.stop_for(Ending::Interrupted(error));
        }
    }

    async fn record_ruling(
        &mut self,
        index: CallIndex,
        case: Box<Case>,
        ruling: Result<Ruling>,
    ) -> Result<()> {
        let key = case.call.key().to_owned();
        if self.machine.revise(index, &case.call, case.grant.as_ref()) {
            self.flush(None).await?;
        }
        let verdict = match ruling? {
            Ruling::Final(verdict) => verdict,
            Ruling::Approved => {
                self.review_case(index, case, true);
                return Ok(());
            }
            Ruling::Park { warning, joins } => {
                self.park(case.call, warning, joins, case.held.as_ref()).await?
            }
        };
        let mut held = case.held;
        self.names.extend(
            held.take_if(|_| matches!(verdict, Verdict::Run { .. })).map(|held| (key, held)),
        );
        if let Some(held) = held {
            held.lease.release().await;
        }
        self.machine.reviewed(index, verdict);
        Ok(())
    }

    async fn park(
        &mut self,
        call: ToolCall,
        warning: Option<String>,
        joins: Option<Box<Parked>>,
        held: Option<&HeldName>,
    ) -> Result<Verdict> {
        self.machine.note(Mark::Parking);
        self.flush(None).await?;
        let (queue, now) = (&self.queue, time::now());
        let (state, address) = (&queue.services.state, &queue.address);
        if joins.is_some()
            && let Some(joined) = parking::find_identical(state, address, &call).await?
        {
            return Ok(Verdict::Parked { id: joined.approval_id().to_owned() });
        }
        let expires = self.job.limits.parked_expiry.map(|expiry| now + expiry.min(FOREVER));
        let parked = Parked {
            id: parking::new_id(address, &call),
            address: address.clone(),
            origin: (*self.reviewer.origin).clone(),
            revision: self.job.tools.get(&call.name).and_then(|tool| tool.revision.clone()),
            call,
            warning,
            bounds: self.job.request.bounds.without_budget(),
            time: now,
            expires: joins.as_ref().map_or(expires, |first| first.expires),
            joins: joins.map(|first| first.id),
        };
        // The name comes first: one that points to no parked call is free.
        if let Some(held) = held.filter(|_| parked.joins.is_none()) {
            let approval_id = Some(parked.id.clone());
            let call = ToolCall { status: CallStatus::Pending, approval_id, ..parked.call.clone() };
            held.store(&Effect { call, origin: parked.origin.clone(), deadline: None }).await?;
        }
        queue.services.backlog.park(self.recorder.owner.lease(), &parked).await?;
        Ok(Verdict::Parked { id: parked.approval_id().to_owned() })
    }

    pub(super) async fn mark_started(&mut self, call: ToolCall) -> Result<()> {
        let (key, tool) = (call.key().to_owned(), self.job.tools.get(&call.name));
        let long = tool.and_then(|tool| tool.effect.long);
        let checked = tool.filter(|tool| tool.effect.can_tell());
        let deadline = checked.map(|tool| time::now() + tool.timeout(&self.job.limits) + WIND_UP);
        // A memory tool has no effect outside Letta, and isn't among the turn's calls.
        if !note::is_hidden_tool(&call.name) {
            deadline
                .into_iter()
                .for_each(|time| self.machine.note(Mark::Deadline { key: key.clone(), time }));
            self.flush(Some(key.clone())).await?;
        }
        // After the journal, so that a call that the journal doesn't know as started never is.
        if let Some(held) = self.names.get(&key) {
            let origin = Arc::unwrap_or_clone(self.context(&call).origin);
            let call = ToolCall { status: CallStatus::Unknown, ..call.clone() };
            held.store(&Effect { call, origin, deadline }).await?;
            held.lease.check()?;
        }
        // Before the tool starts, since its result can come before it returns.
        if let Some(long) = long {
            self.queue.await_result(&call, long, &self.job.request).await?;
        }
        // The store checked the lease for the write above, but the process may have been paused
        // since. Check it again before the tool starts.
        self.recorder.owner.lease().check()?;
        self.started_at.entry(key).or_insert_with(Instant::now);
        Ok(())
    }

    fn context(&self, call: &ToolCall) -> ToolContext {
        let facts = self.machine.state().facts(call);
        self.reviewer.context(call, facts.and_then(|facts| facts.grant.as_ref()))
    }

    fn deadline(&self, call: &ToolCall) -> Option<SystemTime> {
        self.machine.state().facts(call)?.deadline
    }

    pub(super) fn run_tool(&mut self, index: CallIndex, call: ToolCall) {
        let tool = self.job.tools.get(&call.name).cloned();
        let Some((Action::Host { handler, .. }, tool)) =
            tool.map(|tool| (tool.action.clone(), tool))
        else {
            let end = CallEnd::new(
                CallStatus::Refused,
                "not_a_host_tool",
                "The application can't run this tool.",
            );
            return self.machine.ran(index, end);
        };
        let span = tracing::info_span!(
            "execute_tool",
            otel.name = %format_args!("execute_tool {}", call.name),
            gen_ai.operation.name = "execute_tool",
            gen_ai.tool.name = call.name,
            gen_ai.tool.call.id = call.id,
            "error.type" = Empty,
        );
        let (cx, deadline, limits) =
            (self.context(&call), self.deadline(&call), self.job.limits.clone());
        // Letta waits no longer for a result, however often the tool starts.
        let give_up =
            *self.started_at.get(call.key()).unwrap_or(&Instant::now()) + MAX_TOOL_TIMEOUT;
        let running = async move {
            let timeout = tool.timeout(&limits);
            // Others rely on the journalled deadline, so the time since it was set counts.
            let left = deadline.map_or(timeout, |deadline| until(deadline).saturating_sub(WIND_UP));
            let run_cx = cx.afresh();
            let images = Arc::clone(&run_cx.images);
            let end = CallEnd::from(match left.is_zero() {
                true => Err(Failure::Timeout),
                false => {
                    run::call(handler, call.arguments.clone(), run_cx, left.min(timeout)).await
                }
            });
            let mut end = end.with_images(&lock(&images), &limits);
            if tool.effect.long.is_some() && end.status == CallStatus::Succeeded {
                end.output.push_str(long_calls::GOES_ON);
            }
            if end.status != CallStatus::Succeeded {
                tracing::Span::current().record("error.type", end.code);
            }
            if end.status != CallStatus::Unknown {
                return Ran::Ended(end);
            }
            let doubt =
                Doubt { tool: &tool, limits: &limits, arguments: &call.arguments, cx, deadline };
            match timeout_at(give_up, doubt.settle()).await.unwrap_or(Finding::Unknown) {
                Finding::NoEffect if Instant::now() + timeout > give_up => {
                    let failed = CallEnd::new(CallStatus::Failed, "no_effect", NO_EFFECT);
                    Ran::Ended(CallEnd { error: end.error, ..failed })
                }
                finding => Ran::by(finding, end),
            }
        };
        self.tools.push(running.map(move |ran| (index, Ok(ran))).instrument(span).boxed());
    }

    pub(super) fn reconcile(&mut self, index: CallIndex, call: ToolCall) {
        let (reviewer, cx, deadline) =
            (self.reviewer.clone(), self.context(&call), self.deadline(&call));
        let checking = async move {
            let unknown = CallEnd::new(CallStatus::Unknown, "crash", CUT_OFF);
            let unknown = CallEnd { error: call.error.clone(), ..unknown };
            let Some(tool) = reviewer.tools.get(&call.name) else { return Ok(Ran::Ended(unknown)) };
            let name = reviewer.name_effect(tool, &call).await.ok().flatten();
            // A call writes its name's record before it starts, so that knows all that there is.
            let Some(name) = name.filter(|name| name.idempotency_key() == call.tool_key()) else {
                let (limits, arguments) = (&reviewer.limits, &call.arguments);
                let doubt = Doubt { tool, limits, arguments, cx, deadline };
                return Ok(Ran::by(reviewer.off_the_clock(doubt.settle()).await, unknown));
            };
            let patience = reviewer.limits.resume_within;
            Ok(match reviewer.off_the_clock(reviewer.claim(&name, &call, patience)).await? {
                Claim::Ended(end) => Ran::Ended(end),
                Claim::Taken => Ran::Ended(unknown),
                Claim::Free(held) | Claim::Parked(_, held) => {
                    held.lease.release().await;
                    Ran::NoEffect
                }
            })
        };
        self.tools.push(checking.map(move |ran| (index, ran)).boxed());
    }

    pub(super) fn follow(&mut self, index: CallIndex, call: ToolCall) {
        let reviewer = self.reviewer.clone();
        let following = async move {
            let name = match reviewer.tools.get(&call.name) {
                Some(tool) => reviewer.name_effect(tool, &call).await.ok().flatten(),
                None => None,
            };
            if let Some(name) = name {
                let claim = reviewer.claim(&name, &call, MAX_TOOL_TIMEOUT);
                let claim = tokio::time::timeout(MAX_TOOL_TIMEOUT, claim).await.ok().transpose()?;
                if let Some(Claim::Ended(end)) = claim {
                    return Ok(Ran::Ended(end));
                }
            }
            let output = "This call did not run. It waited for an earlier call for the same effect, \
                          which failed or has not ended. Ask again if it is still needed.";
            Ok(Ran::Ended(CallEnd::new(CallStatus::Refused, "once_per", output)))
        };
        self.tools.push(following.map(move |ran| (index, ran)).boxed());
    }

    /// Journals and audits a call's result. The result is durable before the model or a watcher
    /// hears of it.
    pub(super) async fn record_call(&mut self, call: ToolCall, code: &'static str) -> Result<()> {
        let took =
            self.started_at.remove(call.key()).map_or(Duration::ZERO, |start| start.elapsed());
        if let Some(held) = self.names.remove(call.key()) {
            if matches!(call.status, CallStatus::Succeeded | CallStatus::Failed) {
                let origin = Arc::unwrap_or_clone(self.context(&call).origin);
                let effect = Effect { call: call.clone(), origin, deadline: None };
                if let Err(error) = held.store(&effect).await {
                    tracing::warn!(%error, "can't store a named effect's result, so it stays unknown");
                }
            }
            held.lease.release().await;
        }
        let is_long = self.job.tools.get(&call.name).is_some_and(|tool| tool.effect.long.is_some());
        if is_long
            && !matches!(call.status, CallStatus::Succeeded | CallStatus::Unknown)
            && let Err(error) = self.queue.await_no_result(&call).await
        {
            tracing::warn!(%error, "a long call that failed to start is still awaited");
        }
        let mut journalled = Ok(());
        if !note::is_hidden_tool(&call.name) {
            self.recorder.show(self.machine.add_result(call.clone()));
            journalled = self.flush(None).await;
        }
        let queue = &self.queue;
        queue.services.audit.record(&queue.address.agent.id, &call, code, took).await;
        journalled
    }
}

impl Ran {
    fn by(finding: Finding, unknown: CallEnd) -> Self {
        match finding {
            Finding::Happened(output) => {
                Self::Ended(CallEnd { code: "reconciled", ..CallEnd::ok(output) })
            }
            Finding::NoEffect => Self::NoEffect,
            Finding::Unknown => Self::Ended(unknown),
        }
    }
}
