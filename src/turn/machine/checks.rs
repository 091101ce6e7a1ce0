//! What a call has to pass before any host code or person sees it.

use super::{CallIndex, Machine, ReviewStage, call_list::Stage};
use crate::{
    letta::protocol::{builtin, failure, mark::Flaw, note},
    store::state::journal::Mark,
    tool::{audit::UNKNOWN_TOOL, run::CallEnd, set::Action},
    types::{
        error::{Error, ErrorKind},
        failure::{ModelFailure, ModelFailureKind},
        nesting::{ArgumentLimits, MAX_STEP_ARGUMENT_BYTES},
        outcome::Ending,
    },
};

/// How many refusals a model gets past a limit on calls before its turn is stopped.
const CALLS_PAST_LIMIT: usize = 10;

/// How often in a row a turn may make the same call, unless its tool is idempotent.
const IDENTICAL_CALLS: usize = 3;

/// How many steps of one turn may hold a broken call. Each can cost the whole output limit.
const BROKEN_STEPS: u32 = 10;

impl Machine {
    /// The checks that need no host code, in order; then the permission.
    pub(super) fn check(&mut self, index: CallIndex, stage: ReviewStage) {
        if let Err(error) = self.check_for_runaway(index) {
            return self.stop(Ending::Failed(error));
        }
        if self.calls.get(index).gets_recorded_result {
            return self.give_recorded_result(index);
        }
        if self.calls.get(index).call.is_erased {
            return self.refuse(
                index,
                "erased",
                "Some of this call was erased, so it did not run.",
            );
        }
        let limit = self.plan.limits.tool_calls;
        let Some(tool) = self.tool(index) else {
            return self.refuse(index, UNKNOWN_TOOL, "There is no such tool.");
        };
        let repeats = if tool.idempotent { Vec::new() } else { self.calls.row_before(index) };
        let is_redirectable = tool.is_builtin() && self.shares_step_with_redirect(index);
        let entry = self.calls.get(index);
        let (call, flaw, mut value) = (&entry.call, entry.flaw, None);
        let problem = match (&tool.action, flaw) {
            (_, Some(flaw)) => Some(explain(flaw, self.plan.limits.arguments)),
            (Action::SubmitResult(result), _) => {
                result.read(&call.arguments).map(|read| value = Some(read)).err()
            }
            (Action::Builtin, _) => builtin::problem(call),
            _ => tool.schema.as_ref().and_then(|schema| schema.check(&call.arguments).err()),
        };
        match (&tool.action, problem) {
            (Action::SubmitResult(_), None) => {
                if let Some(value) = value.filter(|_| self.value.is_none()) {
                    self.mark(Mark::Value { value: value.clone() });
                    self.value = Some(value);
                }
                let answer = Stage::Answered(CallEnd::ok("The result is recorded. End your turn."));
                // A stop would keep the step's other calls from running, or lose their results.
                if self.ends_at_result && self.calls.indices().count() == 1 {
                    self.calls.get(index).stage = answer;
                    self.stop(Ending::Completed);
                } else {
                    self.approve(index, answer);
                }
            }
            (Action::SubmitResult(_), Some(problem)) => match self.spend_result_attempt(&problem) {
                Err(error) if self.value.is_none() => self.stop(Ending::Failed(error)),
                _ => self.refuse(
                    index,
                    "invalid_arguments",
                    format!("The result is invalid: {problem}. Mend it."),
                ),
            },
            _ if index.0 >= limit as usize => {
                let output = format!(
                    "This turn's limit of {limit} tool calls is reached. Answer without tools."
                );
                self.refuse(index, "call_limit", output);
            }
            (_, Some(problem)) => {
                let code =
                    if flaw == Some(Flaw::Cut) { "cut_arguments" } else { "invalid_arguments" };
                self.refuse(index, code, format!("The arguments are invalid: {problem}"));
            }
            _ if is_redirectable => self.refuse(
                index,
                "path_refused",
                "Another call of this reply could change where this one's paths lead, so this one \
                 did not run. Make it again in your next reply.",
            ),
            _ if repeats.len() >= IDENTICAL_CALLS => self.refuse_loop(index, &repeats),
            // Others are reviewed even under `Allow`: an identical call may be parked, or a path may
            // leave the directory.
            (_, None)
                if tool.is_always_allowed()
                    && (tool.name == builtin::BASH
                        || note::MEMORY_TOOLS.contains(&tool.name.as_str()))
                    && !self.repeats_unknown(index) =>
            {
                self.approve(index, Stage::Approved { warned: false });
            }
            _ => {
                self.calls.get(index).stage = Stage::AwaitingReview(stage);
                self.review_next();
            }
        }
    }

    /// Letta has all of a step's calls approved before it runs any.
    fn shares_step_with_redirect(&self, index: CallIndex) -> bool {
        let call = &self.calls.all[index.0].call;
        let mut builtins = self.calls.indices().filter(|other| self.is_builtin(*other));
        builtins.any(|other| builtin::can_redirect(&self.calls.all[other.0].call, call))
    }

    fn refuse_loop(&mut self, index: CallIndex, repeats: &[CallIndex]) {
        // The model has heard only of the calls of earlier steps.
        let heard = repeats.iter().filter(|earlier| earlier.0 < self.calls.step_start).count();
        if heard >= IDENTICAL_CALLS + CALLS_PAST_LIMIT {
            let message = format!(
                "the model kept repeating one call of {:?} after it was refused; mark the tool \
                 `idempotent` if repeats do no harm, or use a stronger model",
                self.calls.get(index).call.name
            );
            return self.stop(Ending::Failed(Error::new(ErrorKind::ToolCallLimit, message)));
        }
        let output = format!(
            "You have already made this same call {IDENTICAL_CALLS} times in a row, so this one did \
             not run. Don't repeat it. Use the results that you have, or do something else."
        );
        self.refuse(index, "repeated_call", output);
    }

    fn check_for_runaway(&self, index: CallIndex) -> Result<(), Error> {
        let limit = self.plan.limits.tool_calls as usize;
        if index.0 >= limit.saturating_add(CALLS_PAST_LIMIT) && self.calls.step_start > limit {
            let message = format!(
                "the model kept calling tools past the limit of {limit}; raise `Limits::max_tool_calls`"
            );
            return Err(Error::new(ErrorKind::ToolCallLimit, message));
        }
        let call = &self.calls.all[index.0].call;
        let is_repeat = self.calls.all[..self.calls.step_start].iter().any(|earlier| {
            earlier.result_is_dropped
                && earlier.call.status.started()
                && (&earlier.call.name, &earlier.call.arguments) == (&call.name, &call.arguments)
        });
        if is_repeat {
            let message = "the model's provider reuses call ids, so Letta drops the results and the \
                           model asked for a finished call again; use a provider with unique ids";
            return Err(Error::new(ErrorKind::Model, message));
        }
        Ok(())
    }

    /// Stops a turn whose model keeps breaking its calls, once a step's calls are announced.
    pub(super) fn stop_at_broken_steps(&mut self) {
        let mut step = self.calls.all.iter().skip(self.calls.step_start);
        let Some(flaw) = step.find_map(|call| call.flaw) else { return };
        self.broken_steps += 1;
        if self.broken_steps > BROKEN_STEPS {
            let kind = if flaw == Flaw::Cut {
                ModelFailureKind::OutputLimit
            } else {
                ModelFailureKind::Other
            };
            let failure =
                ModelFailure::new(kind, "its calls kept being cut off, malformed or too large");
            self.stop(Ending::Failed(failure::of_failure(failure, false)));
        }
    }

    /// Whether running the call could repeat an effect that is unknown, or was not undone.
    pub(super) fn repeats_unknown(&self, index: CallIndex) -> bool {
        let (call, is_in_doubt) = (&self.calls.all[index.0].call, self.plan.bounds.is_in_doubt);
        let tool = self
            .tool(index)
            .filter(|tool| !tool.idempotent && (is_in_doubt || !self.unknown.is_empty()));
        let is_listed = |is_named| self.unknown.contains(&call.guard_entry(is_named));
        tool.is_some_and(|tool| {
            is_in_doubt
                || is_listed(false)
                || tool.effect.once_per.is_none() && is_listed(true)
                || self.unknown.contains(&call.tool_guard_entry())
        })
    }
}

/// What the model is told of a broken call.
fn explain(flaw: Flaw, ArgumentLimits { bytes, depth }: ArgumentLimits) -> String {
    let words: &str = match flaw {
        Flaw::TooLarge => &format!(
            "they are too large, so nothing ran. Send at most {bytes} bytes in one call, and \
             {MAX_STEP_ARGUMENT_BYTES} in all the calls of one reply"
        ),
        Flaw::TooDeep => {
            &format!("they are nested too deeply, so nothing ran. Use at most {depth} levels")
        }
        Flaw::InText => "You wrote the call as text, so nothing ran. Make it again as a tool call.",
        Flaw::Cut => {
            "the call was cut off before its end, so nothing ran. Send it again, whole and if need be shorter"
        }
        Flaw::Rounded => {
            "an integer above 2^53 would be rounded, so nothing ran. Send it as a string"
        }
        Flaw::Malformed | Flaw::Reserved => {
            "they are not valid JSON, so nothing ran. Send one JSON object"
        }
    };
    words.to_owned()
}
