//! Asks the tools what became of the calls that an interrupted turn left unknown.

use std::{sync::Arc, time::Duration};

use super::{Job, TurnQueue};
use crate::{
    store::state::journal::{Queued, ResultSeen, TurnState},
    tool::{
        reconcile::{Doubt, Finding, NO_EFFECT},
        review::context,
        run::cut,
    },
    types::message::{CallStatus, ToolCall},
};

impl TurnQueue {
    /// For a turn that ends as interrupted: those of its unknown calls that their tools can settle
    /// at once, with their real results.
    pub(super) async fn ask_tools_about_unknown(
        &self,
        job: &Job,
        queued: &Queued,
        state: &TurnState,
    ) -> Vec<ToolCall> {
        let mut settled = Vec::new();
        let unknown = state
            .tally
            .message
            .tool_calls()
            .filter(|call| call.status == CallStatus::Unknown && !call.is_erased);
        let unknown: Vec<_> = unknown.collect();
        if unknown.is_empty() {
            return settled;
        }
        let tools = job.tools.current().await;
        for call in unknown {
            let facts = state.facts(call).filter(|facts| facts.seen == ResultSeen::Maybe);
            let Some((tool, facts)) = tools.get(&call.name).zip(facts) else { continue };
            let cx = context(call, Arc::new(queued.origin()), facts.grant.as_ref());
            let (limits, arguments) = (&job.limits, &call.arguments);
            let doubt = Doubt { tool, limits, arguments, cx, deadline: facts.deadline };
            let finding = self.services.tasks.closing.run_until_cancelled(doubt.settle_now()).await;
            let (status, output) = match finding {
                Some(Finding::Happened(output)) => (CallStatus::Succeeded, output),
                Some(Finding::NoEffect) => (CallStatus::Failed, NO_EFFECT.to_owned()),
                Some(Finding::Unknown) | None => continue,
            };
            if status == CallStatus::Failed
                && tool.effect.long.is_some()
                && let Err(error) = self.await_no_result(call).await
            {
                tracing::warn!(%error, "a long call that never started is still awaited");
            }
            let output = Some(cut(output, limits.tool_output_chars));
            let call = ToolCall { status, output, ..call.clone() };
            let audit = &self.services.audit;
            audit.record(&self.address.agent.id, &call, "reconciled", Duration::ZERO).await;
            settled.push(call);
        }
        settled
    }
}
