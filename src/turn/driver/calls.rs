//! Takes a call through its review, its tool and its record.

use std::{sync::Arc, time::Duration};

use futures::FutureExt;
use tokio::time::Instant;
use tracing::{Instrument, field::Empty};

use super::Driver;
use crate::{
    letta::protocol::note,
    store::state::{
        journal::Mark,
        records::{Effect, Parked},
    },
    tool::{
        ToolContext,
        effect_name::HeldName,
        execute::{Ran, StartedCall},
        parking,
        review::{Case, Ruling, Verdict},
        run::WIND_UP,
        set::Action,
    },
    turn::machine::{CallIndex, Review},
    types::{
        error::Result,
        message::{CallStatus, ToolCall},
        outcome::Ending,
        time::{self, FOREVER, until},
    },
    util::boxed,
};

/// How long a turn that resumes waits for the host to connect its renderer, unless the call is
/// known to have had a prompt.
const RENDERER_GRACE: Duration = Duration::from_secs(5);
/// The same for a call that had one. It is parked after that, since this replica may have no
/// renderer at all, and would keep the conversation from those that do.
const PROMPT_GRACE: Duration = Duration::from_secs(60);

impl Driver {
    #[boxed]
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

    #[boxed]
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
            Ruling::Park { summary, warning, joins } => {
                self.park(case.call, summary, warning, joins, case.held.as_ref()).await?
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
        summary: Option<String>,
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
            summary,
            warning,
            bounds: self.job.request.bounds.without_budget(),
            time: now,
            expires: joins.as_ref().map_or(expires, |first| first.expires),
            joins: joins.map(|first| first.id),
        };
        // The effect's name is stored first. After a crash in between, it points to no parked call, and
        // so counts as free.
        if let Some(held) = held.filter(|_| parked.joins.is_none()) {
            let approval_id = Some(parked.id.clone());
            let call = ToolCall { status: CallStatus::Pending, approval_id, ..parked.call.clone() };
            held.store(&Effect { call, origin: parked.origin.clone(), deadline: None }).await?;
        }
        queue.services.backlog.park(self.recorder.owner.lease(), &parked).await?;
        Ok(Verdict::Parked { id: parked.approval_id().to_owned() })
    }

    #[boxed]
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
        // The effect's record is written second, so that it never says that a call started of which the
        // journal doesn't know.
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

    fn started(&self, call: ToolCall) -> StartedCall {
        let deadline = self.machine.state().facts(&call).and_then(|facts| facts.deadline);
        StartedCall { cx: self.context(&call), deadline, call }
    }

    pub(super) fn run_tool(&mut self, index: CallIndex, call: ToolCall) {
        let span = tracing::info_span!(
            "execute_tool",
            otel.name = %format_args!("execute_tool {}", call.name),
            gen_ai.operation.name = "execute_tool",
            gen_ai.tool.name = call.name,
            gen_ai.tool.call.id = call.id,
            "error.type" = Empty, otel.status_code = Empty,
        );
        let first_start = self.started_at.get(call.key()).copied().unwrap_or_else(Instant::now);
        let (reviewer, call) = (self.reviewer.clone(), self.started(call));
        let running = async move { (index, Ok(reviewer.run_call(call, first_start).await)) };
        self.tools.push(running.instrument(span).boxed());
    }

    #[boxed]
    pub(super) async fn on_ran(&mut self, index: CallIndex, ran: Result<Ran>) {
        match ran {
            Ok(Ran::Ended(end)) => self.machine.ran(index, end),
            Ok(Ran::NoEffect) => self.machine.had_no_effect(index),
            Err(error) => self.stop_for(Ending::Interrupted(error)),
        }
        // The call may have timed out in the middle of a pause.
        if self.machine.ending().is_none() && self.review.is_none() {
            self.go_on().await.unwrap_or_else(|ending| self.stop_for(ending));
        }
    }

    pub(super) fn reconcile(&mut self, index: CallIndex, call: ToolCall) {
        let (reviewer, call) = (self.reviewer.clone(), self.started(call));
        self.tools.push(async move { (index, reviewer.reconcile_call(call).await) }.boxed());
    }

    pub(super) fn follow(&mut self, index: CallIndex, call: ToolCall) {
        let reviewer = self.reviewer.clone();
        self.tools.push(async move { (index, reviewer.follow_call(call).await) }.boxed());
    }

    /// Journals and audits a call's result. The result is durable before the model or a watcher
    /// hears of it.
    #[boxed]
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
        if self.machine.has_answered_step() {
            self.requests.begin();
        }
        journalled
    }
}
