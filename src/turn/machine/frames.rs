//! What Letta's frames mean for the turn: whose they are, its text, its steps and its end.

use std::sync::Arc;

use super::{Delivery, Machine, Phase, Step};
use crate::{
    letta::protocol::{
        failure,
        frame::{Delta, Frame, StopReason},
        mark::{self, SummaryMark},
        note::{STEP_SEPARATOR, SUBMIT_RESULT},
    },
    store::state::records::Health,
    types::{
        error::{Error, ErrorKind},
        event::{Event, Usage},
        outcome::Ending,
    },
};

impl Machine {
    pub(crate) fn on_frame(&mut self, frame: Frame) {
        let own_id = Arc::clone(&self.client_id);
        let is_ours = |client_id: &String| **client_id == *own_id;
        match frame {
            Frame::Call(request) => self.on_call(request),
            _ if !matches!(self.phase, Phase::Sent | Phase::Running) => {}
            Frame::Accepted { client_id, started: true } if is_ours(&client_id) => self.started(),
            Frame::Accepted { client_id, .. } if is_ours(&client_id) => self.is_queued = true,
            Frame::Rejected { client_id, .. }
                if is_ours(&client_id) && self.may_send_again() && self.ending.is_none() =>
            {
                self.send_again();
            }
            Frame::Rejected { client_id, error, .. } if is_ours(&client_id) => {
                let message = format!("Letta refused the input: {error}");
                self.finish(Ending::Failed(Error::new(ErrorKind::Server, message)));
            }
            Frame::Status { runs, .. } if runs == self.last_runs => {}
            Frame::Status { runs, .. } => {
                for (run, is_ours) in runs.serving(&own_id) {
                    if is_ours {
                        self.foreign_runs.remove(run);
                        self.started();
                    } else if !self.foreign_runs.contains(run) {
                        self.foreign_runs.insert(run.to_owned());
                    }
                }
                self.last_runs = runs;
            }
            Frame::Delta { run, seq, delta } => {
                match &delta {
                    Delta::Echo { client_id } if is_ours(client_id) => self.started(),
                    Delta::Error { client_ids, .. } if client_ids.iter().any(is_ours) => {
                        self.started()
                    }
                    Delta::Gap => {
                        let message =
                            "Letta dropped part of the turn, since the host read too slowly";
                        self.stop(Ending::Interrupted(Error::new(
                            ErrorKind::Disconnected,
                            message,
                        )));
                    }
                    _ => {}
                }
                if self.phase == Phase::Sent {
                    self.foreign_runs.extend(run);
                } else if self.owns(run.as_deref()) && self.is_new(run, seq) {
                    self.on_delta(delta);
                }
            }
            Frame::Approval(request) if self.phase == Phase::Running => self.on_approval(request),
            Frame::Finished { run, stop_reason, error } if self.owns(run.as_deref()) => {
                self.on_finished(run.is_some(), stop_reason, error);
            }
            Frame::Finished { run, .. } => self.foreign_runs.extend(run),
            _ => {}
        }
    }

    fn started(&mut self) {
        if self.phase == Phase::Sent {
            self.phase = Phase::Running;
            self.abort_again();
        }
    }

    /// Letta runs one turn at a time, so once this one has begun, every new run is its own.
    fn owns(&self, run: Option<&str>) -> bool {
        self.phase == Phase::Running && run.is_none_or(|run| !self.foreign_runs.contains(run))
    }

    fn is_new(&mut self, run: Option<String>, seq: Option<u64>) -> bool {
        let (Some(run), Some(seq)) = (run, seq) else { return true };
        let last = self.last_seq.entry(run).or_default();
        let is_new = seq >= *last;
        *last = seq.saturating_add(1).max(*last);
        is_new
    }

    fn on_delta(&mut self, delta: Delta) {
        let stopping = self.ending.is_some();
        self.has_partial_reply |=
            matches!(delta, Delta::Text(_) | Delta::Reasoning(_) | Delta::CallFragment { .. });
        match delta {
            Delta::Usage(usage) => {
                self.step.output_tokens = usage.output_tokens;
                self.count(usage);
            }
            Delta::Summary(summary) => self.on_summary(&summary),
            Delta::Report(report) => {
                if self.reports_seen.insert(report.id.clone()) {
                    report.usage.into_iter().for_each(|usage| self.count(usage));
                    self.refused.extend(report.refused.iter().cloned());
                    // A compaction that fails after a reply hides that reply's end.
                    let has_text = !self.step.ended && !self.step.text.is_empty();
                    if let Some(compaction) = report.compaction.filter(|_| has_text) {
                        (self.has_replied, self.has_answered) = (true, compaction.follows_answer);
                    }
                    self.report = Some(*report);
                }
            }
            _ if stopping => {}
            Delta::Overflow if !self.step.ended && !self.step.text.is_empty() => {
                self.on_retry(1, "the model's context was full".to_owned());
            }
            Delta::Text(text) => self.on_text(text),
            Delta::Reasoning(text) => {
                self.enter_step();
                self.emit(Event::Reasoning { text });
            }
            Delta::CallFragment { call_id, name, arguments } => {
                self.enter_step();
                self.calls.add_fragment(call_id, &name, &arguments);
            }
            Delta::CallStarted { call_id } => self.on_call_started(&call_id),
            Delta::CallReturned { call_id, ok, output } => {
                self.on_call_returned(&call_id, ok, output)
            }
            Delta::StepEnded(reason) => {
                // A step that failed before it said anything must not stand for the one before.
                self.enter_step();
                self.step.ended = true;
                self.steps += 1;
                if !matches!(reason, StopReason::Failed { .. }) {
                    (self.has_replied, self.has_partial_reply) = (true, false);
                }
                if reason == StopReason::AwaitsApproval {
                    (self.has_new_calls, self.results_had_images) = (true, false);
                    self.announce_calls();
                    self.stop_at_caps();
                    self.stop_at_broken_steps();
                }
            }
            Delta::Retry { id, attempt, reason } => {
                if id.is_empty() || self.retries_seen.insert(id) {
                    self.on_retry(attempt, reason);
                }
            }
            Delta::Error { retryable, .. } => self.model_error_is_transient |= retryable,
            Delta::Echo { .. } | Delta::Overflow | Delta::Gap => {}
        }
    }

    fn on_summary(&mut self, summary: &str) {
        let mark = SummaryMark::ending(summary).filter(|_| self.is_guarded);
        if let Some(mark) = mark.filter(|mark| mark.usage.steps > 0) {
            self.count(mark.usage);
        }
        // Letta reports a blank one where it has left the history as it was.
        let summary = mark::without_usage_marks(summary).trim().to_owned();
        if !summary.is_empty() {
            self.emit(Event::Compacted { summary });
        }
    }

    fn count(&mut self, usage: Usage) {
        self.tokens = self.tokens.saturating_add(usage.total_tokens());
        self.plan.bounds.budget.iter().for_each(|budget| budget.spend(usage.total_tokens()));
        self.emit(Event::Usage { usage, model: self.answering.clone() });
    }

    fn enter_step(&mut self) {
        if self.step.ended {
            self.has_text |= !self.step.text.is_empty();
            self.step = Step::default();
            self.calls.begin_step();
        }
    }

    fn on_text(&mut self, mut text: String) {
        self.enter_step();
        if self.is_guarded && text.contains(mark::REASONING_ENDS) {
            let discarded = std::mem::take(&mut self.step.text);
            let reason = "the text so far was the model's reasoning".to_owned();
            self.emit(Event::Retry { attempt: 1, reason, discarded });
            text = mark::answer_in(&text).to_owned();
        }
        if self.step.text.is_empty() {
            if text.trim_start().is_empty() {
                return;
            }
            let separator = if self.has_text { STEP_SEPARATOR } else { "" };
            text = format!("{separator}{}", text.trim_start());
        }
        self.step.text.push_str(&text);
        self.emit(Event::Text { text });
    }

    fn on_retry(&mut self, attempt: u32, reason: String) {
        // A step whose calls were announced is whole; the retry is of the request after it.
        if !self.calls.none_in_step() {
            self.enter_step();
        }
        self.calls.begin_step();
        (self.model_error_is_transient, self.report) = (false, None);
        let discarded = std::mem::take(&mut self.step.text);
        self.emit(Event::Retry { attempt, reason, discarded });
    }

    /// Whether another attempt would bring the model what Letta has lost: the input, or the results
    /// of the last step. It can't bring a result's images.
    fn may_show_unread_again(&self) -> bool {
        self.report.as_ref().is_some_and(|report| report.lost_unread)
            && !self.results_had_images
            && self.state().used_resumes < self.plan.limits.resumes
            && (self.state().used_resumes == 0 || self.has_new_calls)
    }

    fn on_finished(&mut self, ran: bool, stop_reason: StopReason, error: Option<String>) {
        let is_stuck =
            error.as_deref().is_some_and(|error| error.contains("already has an active run"));
        match if self.has_answered { StopReason::Completed } else { stop_reason } {
            StopReason::AwaitsApproval => {}
            _ if self.ending.is_some() => self.phase = Phase::Over { health: Health::Ready },
            _ if is_stuck && !ran && self.deliveries == 1 && self.last_seq.is_empty() => {
                self.deliver(Delivery::InputInFork);
            }
            StopReason::Completed
                if self.value.is_none() && self.tools.get(SUBMIT_RESULT).is_some() =>
            {
                let may_go_on = self.plan.bounds.check(self.steps, self.tokens);
                match self.spend_result_attempt("it answered in plain text").and(may_go_on) {
                    Ok(()) => self.deliver(Delivery::Nudge),
                    Err(error) => self.finish(Ending::Failed(error)),
                }
            }
            StopReason::Completed => self.finish(Ending::Completed),
            StopReason::Cancelled => self.finish(Ending::Cancelled),
            StopReason::OutputLimit => self.finish(Ending::Failed(failure::output_limit())),
            StopReason::Failed { .. } if self.may_show_unread_again() => {
                let message = "Letta summarised what the model had yet to read";
                self.finish(Ending::Interrupted(Error::new(ErrorKind::Interrupted, message)));
                self.starts_over = true;
            }
            StopReason::Failed { name, may_pass } => {
                let in_notes = self.calls.all.iter().filter(|entry| entry.repeatable_as.is_some());
                let in_notes = in_notes.map(|entry| entry.call.key().to_owned()).collect();
                self.attempts.intact = Some(in_notes).filter(|_| !self.has_partial_reply);
                let transient = self.model_error_is_transient || may_pass;
                let error = match self.report.take() {
                    Some(report) => failure::reported(report),
                    None => failure::unreported(error.as_deref().unwrap_or(&name), transient),
                };
                self.finish(Ending::Failed(error));
            }
        }
    }
}
