//! The three ways in which a call that passed its review gets a result: its tool runs, its tool is
//! asked about an earlier run, or it shares the result of another call for the same effect.

use std::{sync::Arc, time::SystemTime};

use tokio::time::{Instant, timeout_at};

use super::{
    ToolContext,
    context::Reporter,
    effect_name::EffectName,
    effects::Claim,
    reconcile::{Doubt, Finding, NO_EFFECT},
    review::Reviewer,
    run::{self, CallEnd, Failure, WIND_UP},
    set::Action,
};
use crate::{
    store::state::journal::CUT_OFF,
    types::{
        error::Result,
        limits::MAX_TOOL_TIMEOUT,
        message::{CallStatus, ToolCall},
        time::until,
    },
    util::{sync::lock, telemetry},
};

/// Follows the output with which a long tool says that it has started.
const GOES_ON: &str =
    "\n[The work goes on. You will be told its result in a later message, so don't call it again.]";

/// A call whose start is in the journal.
pub(crate) struct StartedCall {
    pub call: ToolCall,
    pub cx: ToolContext,
    /// By the journal, when its tool will surely have stopped.
    pub deadline: Option<SystemTime>,
}

/// How a call's run or check came out.
pub(crate) enum Ran {
    Ended(CallEnd),
    /// Its tool proved that it had no effect.
    NoEffect,
}

impl Ran {
    fn from_finding(finding: Finding, unknown: CallEnd) -> Self {
        match finding {
            Finding::Happened(output) => {
                Self::Ended(CallEnd { code: "reconciled", ..CallEnd::ok(output) })
            }
            Finding::NoEffect => Self::NoEffect,
            Finding::Unknown => Self::Ended(unknown),
        }
    }
}

impl Reviewer {
    /// Runs the host's tool. `first_start` is when it first started for this call.
    pub(crate) async fn run_call(&self, started: StartedCall, first_start: Instant) -> Ran {
        let (StartedCall { call, cx, deadline }, limits) = (started, &self.limits);
        let Some((Action::Host { handler, .. }, tool)) =
            self.tools.get(&call.name).map(|tool| (tool.action.clone(), tool))
        else {
            let output = "The application can't run this tool.";
            return Ran::Ended(CallEnd::new(CallStatus::Refused, "not_a_host_tool", output));
        };
        let timeout = tool.timeout(limits);
        // Others rely on the journalled deadline, so the time since it was set counts.
        let left = deadline.map_or(timeout, |deadline| until(deadline).saturating_sub(WIND_UP));
        let (call_id, events) = (call.id.clone(), self.events.clone());
        let reporter = Arc::new(Reporter { call_id, events, count: 0.into() });
        let run_cx = ToolContext { reporter: Some(Arc::clone(&reporter)), ..cx.afresh() };
        let images = Arc::clone(&run_cx.images);
        let end = CallEnd::from(match left.is_zero() {
            true => Err(Failure::Timeout),
            false => run::call(handler, call.arguments.clone(), run_cx, left.min(timeout)).await,
        });
        reporter.close();
        let mut end = end.with_images(&lock(&images), limits);
        if tool.effect.long.is_some() && end.status == CallStatus::Succeeded {
            end.output.push_str(GOES_ON);
        }
        if end.status != CallStatus::Succeeded {
            telemetry::record_error(&tracing::Span::current(), end.code);
        }
        if end.status != CallStatus::Unknown {
            return Ran::Ended(end);
        }
        // Letta waits no longer for a result, however often the tool starts.
        let give_up = first_start + MAX_TOOL_TIMEOUT;
        let doubt = Doubt { tool, limits, arguments: &call.arguments, cx, deadline };
        match timeout_at(give_up, doubt.settle()).await.unwrap_or(Finding::Unknown) {
            Finding::NoEffect if Instant::now() + timeout > give_up => {
                let failed = CallEnd::new(CallStatus::Failed, "no_effect", NO_EFFECT);
                Ran::Ended(CallEnd { error: end.error, ..failed })
            }
            finding => Ran::from_finding(finding, end),
        }
    }

    /// Finds out whether a call that was cut off had its effect.
    pub(crate) async fn reconcile_call(&self, started: StartedCall) -> Result<Ran> {
        let StartedCall { call, cx, deadline } = started;
        let unknown = CallEnd::new(CallStatus::Unknown, "crash", CUT_OFF);
        let unknown = CallEnd { error: call.error.clone(), ..unknown };
        let Some(tool) = self.tools.get(&call.name) else { return Ok(Ran::Ended(unknown)) };
        if let Action::Host { handler, .. } = &tool.action
            && tool.effect.joins_when_run_again
            && tool.effect.once_per.is_none()
        {
            let limit = tool.timeout(&self.limits);
            let again = run::call(Arc::clone(handler), call.arguments, cx.afresh(), limit);
            return Ok(Ran::Ended(match self.off_the_clock(again).await {
                // Only an error that is meant for the model says how the work ended.
                Err(Failure::Error(error)) if error.for_model.is_none() => unknown,
                ended => CallEnd { code: "reconciled", ..CallEnd::from(ended) },
            }));
        }
        // A call writes its name's record before it starts, so that record knows all that there is.
        let name = self.name_of(&call).await;
        let Some(name) = name.filter(|name| name.idempotency_key() == call.tool_key()) else {
            let doubt =
                Doubt { tool, limits: &self.limits, arguments: &call.arguments, cx, deadline };
            return Ok(Ran::from_finding(self.off_the_clock(doubt.settle()).await, unknown));
        };
        Ok(match self.off_the_clock(self.claim(&name, &call, self.limits.resume_within)).await? {
            Claim::Ended(end) => Ran::Ended(end),
            Claim::Taken => Ran::Ended(unknown),
            Claim::Free(held) | Claim::Parked(_, held) => {
                held.lease.release().await;
                Ran::NoEffect
            }
        })
    }

    /// Waits for the call that holds this one's effect name, and takes its result.
    pub(crate) async fn follow_call(&self, call: ToolCall) -> Result<Ran> {
        if let Some(name) = self.name_of(&call).await {
            let claim = self.claim(&name, &call, MAX_TOOL_TIMEOUT);
            let claim = tokio::time::timeout(MAX_TOOL_TIMEOUT, claim).await.ok().transpose()?;
            if let Some(Claim::Ended(end)) = claim {
                return Ok(Ran::Ended(end));
            }
        }
        let output = "This call did not run. It waited for an earlier call for the same effect, \
                      which failed or has not ended. Ask again if it is still needed.";
        Ok(Ran::Ended(CallEnd::new(CallStatus::Refused, run::REPEAT, output)))
    }

    async fn name_of(&self, call: &ToolCall) -> Option<EffectName> {
        self.name_effect(self.tools.get(&call.name)?, call).await.ok()?
    }
}
