//! Finds out whether a call's effect has happened already, by its `once_per` name or its tool's check.

use std::{sync::Arc, time::Duration};

use super::{
    effect_name::{EffectName, HeldName},
    parking,
    reconcile::{Doubt, Finding},
    review::{BRIEF_WAIT, Reviewer, context},
    run::{self, BRIEF, CallEnd, REPEAT, cut},
    set::RegisteredTool,
};
use crate::{
    store::state::{
        journal::CUT_OFF,
        records::{Effect, Parked},
    },
    types::{
        error::Result,
        event::Event,
        message::{CallStatus, ToolCall},
    },
};

/// What a call finds under its effect's name.
pub(crate) enum Claim {
    /// No call has had the effect.
    Free(HeldName),
    /// One has, or may have. This is what the claiming call is told.
    Ended(CallEnd),
    Parked(Box<Parked>, HeldName),
    /// One is still running, or waiting for a person.
    Taken,
}

impl Reviewer {
    /// A call that can't be named must not run, since it might be a second one.
    pub(crate) async fn name_effect(
        &self,
        tool: &RegisteredTool,
        call: &ToolCall,
    ) -> Result<Option<EffectName>, CallEnd> {
        let Some(namer) = tool.effect.once_per.clone() else { return Ok(None) };
        let (arguments, cx) = (call.arguments.clone(), self.context(call, None));
        let error = match run::call(namer, arguments, cx, self.limits.tool_timeout).await {
            Ok(name) if name.trim().is_empty() => Some("`once_per` gave a blank name".to_owned()),
            Ok(name) => return Ok(Some(EffectName::new(&self.address.agent, &name))),
            Err(failure) => CallEnd::from(Err::<String, _>(failure)).error,
        };
        let output = "The application could not name this call's effect, so nothing ran.";
        Err(CallEnd { error, ..CallEnd::new(CallStatus::Refused, "unnamed_effect", output) })
    }

    /// Takes the effect's name, and says what is stored under it. It is safe to cancel, since no write
    /// depends on a later one.
    pub(crate) async fn claim(
        &self,
        name: &EffectName,
        call: &ToolCall,
        patience: Duration,
    ) -> Result<Claim> {
        let (state, agent) = (&self.state, &self.address.agent);
        let Some(held) = self.hold(name, patience).await? else { return Ok(Claim::Taken) };
        let Some(mut effect) = state.get(&name.key()).await? else { return Ok(Claim::Free(held)) };
        let is_own = effect.call.key() == call.key();
        match (effect.call.status, &effect.call.approval_id) {
            (CallStatus::Pending, _) if self.parked_as(call).is_some() && is_own => {
                return Ok(Claim::Free(held));
            }
            (CallStatus::Pending, Some(id)) => {
                return Ok(match parking::find(state, agent, id).await? {
                    Some(first) => Claim::Parked(Box::new(first), held),
                    None => Claim::Free(held),
                });
            }
            (CallStatus::Unknown, _) => match self.check_effect(&effect).await {
                Finding::Happened(output) => {
                    effect.call.status = CallStatus::Succeeded;
                    effect.call.output = Some(cut(output, self.limits.tool_output_chars));
                    held.store(&effect).await?;
                }
                Finding::NoEffect => {
                    held.lease.delete(&name.key()).await?;
                    return Ok(Claim::Free(held));
                }
                Finding::Unknown => {}
            },
            (CallStatus::Succeeded, _) => {}
            _ if is_own => {}
            _ => return Ok(Claim::Free(held)),
        }
        held.lease.release().await;
        if self.has_strangers && effect.origin.conversation != self.address.key.as_str() {
            return Ok(Claim::Ended(CallEnd::new(
                effect.call.status,
                REPEAT,
                told_to_stranger(effect.call.status),
            )));
        }
        Ok(Claim::Ended(result_of(effect.call, is_own)))
    }

    /// A turn that has to wait for the name rests meanwhile, and its watchers are told why.
    async fn hold(&self, name: &EffectName, patience: Duration) -> Result<Option<HeldName>> {
        let held = name.hold(&self.state, patience.min(BRIEF_WAIT)).await?;
        if held.is_some() || patience <= BRIEF_WAIT {
            return Ok(held);
        }
        let reason = "the same effect was asked for in another conversation, where it is running \
                      or waits for a person";
        self.show(Event::Waiting { reason: reason.to_owned() });
        self.pauses.begin().await;
        let held = name.hold(&self.state, patience).await;
        self.pauses.end().await;
        held
    }

    async fn check_effect(&self, Effect { call, origin, deadline }: &Effect) -> Finding {
        let Some(tool) = self.tools.get(&call.name).filter(|_| !call.is_erased) else {
            return Finding::Unknown;
        };
        let cx = context(call, Arc::new(origin.clone()), None);
        let (limits, arguments) = (&self.limits, &call.arguments);
        Doubt { tool, limits, arguments, cx, deadline: *deadline }.settle().await
    }
}

/// All that a conversation learns of the call of another person's that has the same effect.
pub(crate) fn told_to_stranger(status: CallStatus) -> String {
    let fate = match status {
        CallStatus::Succeeded => "is done",
        CallStatus::Unknown => "may or may not have happened",
        _ => "did not happen",
    };
    format!(
        "This call did not run: the same effect was asked for in another conversation, and {fate}."
    )
}

fn result_of(first: ToolCall, is_own: bool) -> CallEnd {
    let output = first.output.as_deref().unwrap_or(CUT_OFF);
    if is_own {
        return CallEnd {
            error: first.error.clone(),
            ..CallEnd::new(first.status, "reconciled", output)
        };
    }
    let output = format!(
        "This call did not run, and its arguments were not used: the same effect was asked for \
         earlier, as {} {}. That call's result: {output}",
        first.name,
        cut(first.arguments.to_string(), BRIEF)
    );
    CallEnd::new(first.status, REPEAT, output)
}
