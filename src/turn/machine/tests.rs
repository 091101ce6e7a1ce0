//! Feeds the machine the frames of a turn as Letta sends them: repeated, late, unknown and cut off.

use std::{
    sync::LazyLock,
    time::{Duration, UNIX_EPOCH},
};

use proptest::prelude::*;
use serde_json::json;

use super::*;
use crate::{
    definition::tool::Tool,
    letta::protocol::{
        frame::{Envelope, LastRun},
        note::STEP_SEPARATOR,
    },
    store::state::journal::tests::queued,
    tool::{
        Permission,
        run::CallEnd,
        set::{RegisteredTool, Rule},
    },
    types::{message::CallStatus, outcome::Tally},
};

static TOOLS: LazyLock<Toolset> = LazyLock::new(|| {
    let tool = Tool::with_schema("pay", "", json!({}), |_: Value, _| async { Ok(()) });
    Toolset::default().with(RegisteredTool::host(tool, Rule::Always(Permission::Ask)))
});

/// One model step: its pieces of text, and for each of its calls whether the person approves.
type ModelStep = (Vec<String>, Vec<bool>);

fn steps() -> impl Strategy<Value = Vec<ModelStep>> {
    let texts = || prop::collection::vec("[a-zé]{1,4}", 0..4);
    let with_calls =
        prop::collection::vec((texts(), prop::collection::vec(any::<bool>(), 1..4)), 0..4);
    (with_calls, texts()).prop_map(|(mut steps, last)| {
        steps.push((last, Vec::new()));
        steps
    })
}

fn delta(run: &str, seq: usize, mut body: Value) -> Value {
    (body["run_id"], body["seq_id"]) = (json!(run), json!(seq));
    json!({"type": "stream_delta", "delta": body, "a_new_field": [1]})
}

fn text(run: &str, seq: usize, text: &str) -> Value {
    delta(
        run,
        seq,
        json!({"message_type": "assistant_message", "content": [{"type": "text", "text": text}]}),
    )
}

/// Call ids start again in each step, and arguments come in two fragments.
fn frames(client_id: &str, steps: &[ModelStep]) -> Vec<Value> {
    let mut runs = json!({"earlier": ["la-earlier"]});
    let mut frames = vec![
        json!({"type": "update_loop_status", "loop_status": {"status": "WAITING_ON_INPUT", "client_message_ids_by_run_id": runs}}),
    ];
    frames.push(json!({"type": "input_accepted", "request_id": client_id, "accepted": true, "disposition": "started"}));
    for (step, (texts, calls)) in steps.iter().enumerate() {
        let run = format!("run-{step}");
        runs[&run] = json!([client_id]);
        frames.push(json!({"type": "update_loop_status", "loop_status": {"status": "WAITING_ON_INPUT", "client_message_ids_by_run_id": runs}}));
        frames.push(delta(
            &run,
            1,
            json!({"message_type": "reasoning_message", "reasoning": "THOUGHT"}),
        ));
        for piece in texts {
            frames.push(text(&run, frames.len(), piece));
        }
        let arguments = |call: usize| json!({"step": step, "approve": calls[call], "call": call});
        for call in 0..calls.len() {
            let whole = arguments(call).to_string();
            let (record, tail) = whole.split_at(5);
            for fragment in [
                json!({"tool_call_id": format!("c{call}"), "name": "pay", "arguments": record}),
                json!({"arguments": tail}),
            ] {
                frames.push(delta(
                    &run,
                    frames.len(),
                    json!({"message_type": "approval_request_message", "tool_call": fragment}),
                ));
            }
        }
        frames.push(delta(
            &run,
            frames.len(),
            json!({"message_type": "usage_statistics", "prompt_tokens": 2}),
        ));
        let stop_reason = if calls.is_empty() { "end_turn" } else { "requires_approval" };
        frames.push(delta(
            &run,
            frames.len(),
            json!({"message_type": "stop_reason", "stop_reason": stop_reason}),
        ));
        let request = |call: usize| json!({"tool_call_id": format!("c{call}"), "tool_name": "pay", "input": arguments(call)});
        frames.extend((0..calls.len()).map(|call| json!({"type": "control_request", "request_id": format!("perm-c{call}"), "request": request(call)})));
        // Letta asks for denied calls too here, as it would if another client had approved them.
        for call in 0..calls.len() {
            let mut frame = request(call);
            (frame["type"], frame["request_id"]) =
                (json!("external_tool_call_request"), json!(format!("{run}-{call}")));
            frames.push(frame);
        }
        if calls.is_empty() {
            frames.push(json!({"type": "turn_finished", "run_id": run, "stop_reason": "end_turn"}));
        }
    }
    frames
}

fn noise(kind: usize) -> Value {
    let foreign = json!({"tool_call_id": "theirs", "tool_name": "pay", "input": {"approve": true}});
    let mut background = text("dream", 1, "DREAM");
    background["subagent_id"] = json!("reflection");
    let all = [
        text("earlier", 999, "LATE"),
        json!({"type": "turn_finished", "run_id": "earlier", "stop_reason": "cancelled"}),
        json!({"type": "control_request", "request_id": "perm-theirs", "request": foreign}),
        json!({"type": "stream_delta", "delta": {"message_type": "user_message", "content": "DREAM", "otid": "x"}}),
        json!({"type": "stream_delta", "delta": {"message_type": "from_the_future"}}),
        json!({"type": "stream_delta", "delta": 7}),
        json!({"type": "from_the_future", "runtime": null}),
        background,
    ];
    all[kind % all.len()].clone()
}

/// Plays the driver, and keeps what the machine asked of it.
struct Bench {
    machine: Machine,
    client_id: String,
    /// For each time that the input was sent again, whether it could queue.
    sent_again: Vec<bool>,
    tally: Tally,
    marked: Vec<String>,
    ran: Vec<Value>,
    sent: Vec<Outbound>,
    /// A tool that has started, and ends before the next frame.
    running: Option<CallIndex>,
}

impl Bench {
    fn new() -> Self {
        Self::with_resumes(0)
    }

    fn with_resumes(max_resumes: u32) -> Self {
        let plan = Plan {
            queued: Arc::new(Queued {
                max_resumes,
                resume_until: UNIX_EPOCH + Duration::from_secs(60),
                after_rewind: None,
                ..queued()
            }),
            content: Content::default(),
            limits: Limits::default(),
            bounds: Bounds::default(),
            output_limit: None,
            model: "provider/model".into(),
            fallbacks: Vec::new(),
        };
        let mut machine = Machine::new(plan, None);
        machine.begin(Start { tools: TOOLS.clone(), ..Start::default() });
        let Some(Command::Deliver { client_id, .. }) = machine.next_command() else {
            panic!("no input")
        };
        let tally = Tally::new(UNIX_EPOCH);
        Self {
            machine,
            client_id,
            sent_again: Vec::new(),
            tally,
            marked: Vec::new(),
            ran: Vec::new(),
            sent: Vec::new(),
            running: None,
        }
    }

    fn feed(&mut self, frame: &Value) {
        if let Some(index) = self.running.take() {
            self.machine.ran(index, CallEnd::ok("paid"));
        }
        let text = frame.to_string();
        if let Some(frame) = Envelope::parse(&text).and_then(|envelope| envelope.to_frame(&text)) {
            self.machine.on_frame(frame);
        }
        self.obey();
    }

    fn obey(&mut self) {
        while let Some(command) = self.machine.next_command() {
            match command {
                Command::Deliver { .. } => panic!("the input is sent twice"),
                Command::SendAgain { may_queue, .. } => self.sent_again.push(may_queue),
                Command::Send(outbound) => self.sent.push(outbound),
                Command::Emit(event) => self.tally.add(&event),
                Command::Record { call, .. } => {
                    self.tally.add(&Event::ToolResult { call: Box::new(call) })
                }
                Command::Review(Review { index, call, .. }) => {
                    let denial = Verdict::Reject(CallEnd::new(CallStatus::Denied, "denied", "no"));
                    let approved = call.arguments["approve"] == true;
                    self.machine.reviewed(
                        index,
                        if approved { Verdict::Run { warned: false } } else { denial },
                    );
                }
                Command::MarkStarted(call) => self.marked.push(call.key().to_owned()),
                Command::Run(index, call) => {
                    assert_eq!(
                        self.marked.last().map(String::as_str),
                        Some(call.key()),
                        "run before it is journalled"
                    );
                    assert!(
                        call.arguments["approve"] == true && !self.ran.contains(&call.arguments),
                        "{call:?}"
                    );
                    assert!(self.machine.ending().is_none(), "run after a stop");
                    self.ran.push(call.arguments);
                    self.running = Some(index);
                }
                Command::Reconcile(..) | Command::Follow(..) => panic!("no call is in doubt"),
                Command::CheckBudgets => panic!("it has no budget"),
                Command::Mark(_) | Command::Flush | Command::DropReview | Command::SignalTools => {}
            }
        }
    }

    fn count(&self, wanted: impl Fn(&Outbound) -> bool) -> usize {
        self.sent.iter().filter(|outbound| wanted(outbound)).count()
    }
}

fn reply(steps: &[ModelStep]) -> String {
    let texts = steps.iter().map(|(texts, _)| texts.concat()).filter(|text| !text.is_empty());
    texts.collect::<Vec<_>>().join(STEP_SEPARATOR)
}

proptest! {
    #![proptest_config(crate::types::seeded::config())]

    #[test]
    fn repeated_late_and_unknown_frames_change_nothing(
        steps in steps(),
        disturbances in prop::collection::vec((any::<bool>(), any::<prop::sample::Index>(), 0..24_usize), 120),
    ) {
        let mut bench = Bench::new();
        let frames = frames(&bench.client_id, &steps);
        for (at, (frame, (repeat, earlier, kind))) in frames.iter().zip(disturbances).enumerate() {
            prop_assert!(bench.machine.health().is_none(), "over before `turn_finished`");
            bench.feed(frame);
            if repeat {
                bench.feed(frame);
            }
            // A request for approval has no run or sequence number, so Letta can't repeat it late.
            let old = &frames[earlier.index(at + 1)];
            if old["type"] != "control_request" {
                bench.feed(old);
            }
            if kind < 8 {
                bench.feed(&noise(kind));
            }
        }
        let calls: Vec<_> = steps.iter().flat_map(|(_, calls)| calls.iter().copied()).collect();
        let statuses: Vec<_> = bench.tally.message.tool_calls().map(|call| call.status == CallStatus::Succeeded).collect();
        prop_assert_eq!((bench.machine.ending(), bench.machine.health()), (Some(&Ending::Completed), Some(Health::Ready)));
        prop_assert_eq!(&bench.tally.text, &reply(&steps));
        prop_assert_eq!(bench.tally.usage.input_tokens, 2 * steps.len() as u64);
        prop_assert_eq!(&statuses, &calls);
        prop_assert_eq!(bench.count(|sent| matches!(sent, Outbound::Approve { .. } | Outbound::Deny { .. })), calls.len());
        prop_assert_eq!(bench.count(|sent| matches!(sent, Outbound::CallResult { .. })), calls.len());
    }

    #[test]
    fn a_turn_that_is_cut_off_or_cancelled_starts_nothing_more_and_accounts_for_what_it_started(
        steps in steps(),
        cut in any::<prop::sample::Index>(),
        is_lost in any::<bool>(),
    ) {
        let mut bench = Bench::new();
        let frames = frames(&bench.client_id, &steps);
        let (before, after) = frames.split_at(cut.index(frames.len()));
        before.iter().for_each(|frame| bench.feed(frame));
        let (was_running, text, cause) = (bench.running.is_some(), bench.tally.text.clone(), Error::shut_down());
        let sent_before = bench.sent.len();
        if is_lost { bench.machine.lost(cause.clone()) } else { bench.machine.stop(Ending::Cancelled) }
        bench.obey();
        after.iter().for_each(|frame| bench.feed(frame));

        let calls: Vec<_> = bench.tally.message.tool_calls().collect();
        prop_assert_eq!(calls.iter().filter(|call| call.status.started()).count(), bench.ran.len());
        prop_assert_eq!(calls.iter().filter(|call| call.status == CallStatus::Unknown).count(), usize::from(was_running));
        prop_assert!(bench.tally.text == text && reply(&steps).starts_with(&text));
        let requests = frames.iter().filter(|frame| frame["type"] == "external_tool_call_request").count();
        prop_assert_eq!(bench.count(|sent| matches!(sent, Outbound::CallResult { .. })), requests, "Letta is left waiting");
        if is_lost {
            prop_assert_eq!((bench.machine.ending(), bench.machine.health()), (Some(&Ending::Interrupted(cause)), Some(Health::Unconfirmed)));
        } else {
            prop_assert_eq!(bench.sent.get(sent_before), Some(&Outbound::Abort));
            prop_assert_eq!((bench.machine.ending(), bench.machine.health()), (Some(&Ending::Cancelled), Some(Health::Ready)));
        }
    }
}

#[test]
fn a_turn_queued_behind_another_clients_ignores_it_and_does_not_abort_it() {
    let mut bench = Bench::new();
    bench.feed(
        &json!({"type": "input_accepted", "request_id": bench.client_id, "disposition": "queued"}),
    );
    bench.machine.stop(Ending::Cancelled);
    let theirs = frames("theirs", &[(vec!["THEIRS".into()], vec![true]), (Vec::new(), Vec::new())]);
    theirs
        .iter()
        .filter(|frame| frame["type"] != "external_tool_call_request")
        .for_each(|frame| bench.feed(frame));
    assert_eq!(
        (bench.machine.health(), bench.sent.len(), bench.tally.message.parts.len()),
        (None, 0, 0)
    );

    bench.feed(&json!({"type": "stream_delta", "delta": {"message_type": "user_message", "otid": bench.client_id}}));
    assert_eq!(bench.sent, [Outbound::Abort]);
}

#[test]
fn a_turn_whose_frames_letta_dropped_is_interrupted_and_not_cancelled() {
    let mut bench = Bench::new();
    bench.feed(
        &json!({"type": "input_accepted", "request_id": bench.client_id, "disposition": "started"}),
    );
    let message = "Outbound capacity exceeded for this conversation. Sync to recover its state.";
    let notice = json!({"message_type": "loop_error", "message": message, "is_terminal": false});
    bench.feed(&json!({"type": "stream_delta", "delta": notice}));
    bench.feed(&json!({"type": "turn_finished", "stop_reason": "cancelled"}));
    assert!(matches!(bench.machine.ending(), Some(Ending::Interrupted(_))));
}

#[test]
fn a_cancel_while_letta_is_made_ready_is_journalled() {
    let mut bench = Bench::new();
    bench.machine.undelivered(Ending::Cancelled);
    assert!(matches!(bench.machine.next_command(), Some(Command::Flush)));
    assert!(bench.machine.state().is_cancelled);
}

#[test]
fn an_abort_that_came_too_early_is_repeated() {
    let mut bench = Bench::new();
    bench.feed(
        &json!({"type": "input_accepted", "request_id": bench.client_id, "disposition": "started"}),
    );
    bench.machine.stop(Ending::Cancelled);
    bench.machine.abort_again();
    bench.feed(&json!({"type": "turn_finished", "stop_reason": "cancelled"}));
    bench.machine.abort_again();
    bench.obey();
    assert_eq!(bench.sent, [Outbound::Abort, Outbound::Abort]);
}

#[test]
fn a_refused_input_is_sent_again_a_few_times_unless_its_turn_has_stopped() {
    let refusal = |bench: &Bench| json!({"type": "input_accepted", "request_id": bench.client_id, "accepted": false, "error": "No"});
    for (is_cancelled, queued) in [(false, super::refusals::QUEUEINGS as usize), (true, 0)] {
        let mut bench = Bench::new();
        if is_cancelled {
            bench.machine.stop(Ending::Cancelled);
        }
        (0..=queued).for_each(|_| bench.feed(&refusal(&bench)));
        assert_eq!(bench.sent_again, vec![true; queued]);
        assert_eq!(bench.machine.health(), Some(Health::Ready));
        assert_eq!(bench.machine.ending() == Some(&Ending::Cancelled), is_cancelled);
    }
    for (was_cancelled, pauses) in [(true, 0), (false, super::refusals::PAUSES as usize)] {
        let mut bench = Bench::new();
        bench.machine.note_last_run(Some(LastRun { id: "last".into(), was_cancelled }));
        (0..=pauses).for_each(|_| bench.feed(&refusal(&bench)));
        assert_eq!(bench.sent_again, [vec![false; pauses], vec![true]].concat());
        assert_eq!(bench.machine.health(), None);
    }
}

#[test]
fn earlier_runs_are_told_apart_with_no_status() {
    let mut bench = Bench::new();
    let finished = |run| json!({"type": "turn_finished", "run_id": run, "stop_reason": "end_turn"});
    bench.machine.note_last_run(Some(LastRun { id: "last".into(), was_cancelled: false }));
    bench.feed(&text("streaming", 1, "THEIRS"));
    bench.feed(&finished("ended"));
    bench.feed(
        &json!({"type": "input_accepted", "request_id": bench.client_id, "disposition": "started"}),
    );
    for run in ["last", "streaming", "ended"] {
        bench.feed(&text(run, 2, "LATE"));
        bench.feed(&finished(run));
    }
    bench.feed(&text("own", 1, "ok"));
    assert_eq!((bench.tally.text.as_str(), bench.machine.health()), ("ok", None));
}

#[test]
fn what_follows_an_attempt_depends_on_how_it_ended_and_on_the_attempts_left() {
    let (cause, too_late) = (Error::shut_down(), UNIX_EPOCH + Duration::from_secs(60));
    let interrupted = || Next::Settle(Ending::Interrupted(cause.clone()));
    let cases = [
        (1, UNIX_EPOCH, true, false, Next::TryAgain(cause.clone())),
        (1, UNIX_EPOCH, false, false, Next::Suspend(cause.clone())),
        (1, UNIX_EPOCH, true, true, Next::Settle(Ending::Cancelled)),
        (1, too_late, true, false, interrupted()),
        (0, UNIX_EPOCH, true, false, interrupted()),
        (0, UNIX_EPOCH, false, false, interrupted()),
    ];
    for (max_resumes, now, loses_link, is_cancelled, next) in cases {
        let mut machine = Bench::with_resumes(max_resumes).machine;
        if loses_link {
            machine.link_lost(cause.clone(), now);
            machine.tools_are_idle();
        } else {
            machine.stop(Ending::Interrupted(cause.clone()));
        }
        assert_eq!(machine.after_attempt(is_cancelled, now), next);
    }
}

#[test]
fn a_turn_with_no_attempts_left_journals_its_cancel_before_it_aborts() {
    let mut bench = Bench::new();
    bench.feed(
        &json!({"type": "input_accepted", "request_id": bench.client_id, "disposition": "started"}),
    );
    bench.machine.cancel();
    let commands = [bench.machine.next_command(), bench.machine.next_command()];
    assert_eq!(commands, [Some(Command::Flush), Some(Command::Send(Outbound::Abort))]);
    let marks = vec![(0, Mark::Cancelled)];
    let entry = Entry::Progress { events: Vec::new(), starting: None, marks };
    assert_eq!(bench.machine.take_entry(None), Some(entry));
}

#[test]
fn the_time_that_a_turn_may_wait_starts_again_at_each_step() {
    let (mut machine, day) = (Bench::new().machine, Limits::default().resume_within);
    assert_eq!(machine.give_up_at(UNIX_EPOCH), UNIX_EPOCH + day);
    assert_eq!(machine.give_up_at(UNIX_EPOCH + day / 2), UNIX_EPOCH + day);
    machine.journal.state.steps += 1;
    assert_eq!(machine.give_up_at(UNIX_EPOCH + day * 2), UNIX_EPOCH + day * 3);
}
