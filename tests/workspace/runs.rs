use std::{collections::HashSet, error::Error, fs, future::ready, time::Duration};

use letta_agent::{
    Budget, Conversation, ErrorKind, Input, Outcome, RunEnd, RunOptions, RunOutcome, Status,
    testing::{Gate, Reply, TestRuntime},
};

use serde_json::Value;

use crate::common::*;

pub type Checked = Result<Vec<String>, Box<dyn Error + Send + Sync>>;

pub fn rounds(max: u32) -> RunOptions {
    RunOptions::new().max_rounds(max)
}

pub async fn never_checked(_: Outcome) -> Checked {
    panic!("the check should not run")
}

/// A run whose check finds these items unmet, one each round, and then none.
pub async fn run_with(
    chat: &Conversation,
    key: &str,
    options: RunOptions,
    unmet: &[&str],
) -> RunOutcome {
    let mut unmet = unmet.iter();
    let check = |_| ready(Ok(unmet.next().map(|item| item.to_string()).into_iter().collect()));
    within(chat.run_until(Input::text("Fix it").key(key), options, check)).await.unwrap()
}

pub fn round_statuses(run: &RunOutcome) -> Vec<Status> {
    run.rounds.iter().map(|round| round.status).collect()
}

#[tokio::test]
async fn a_run_goes_on_until_its_check_passes() {
    let (model, runtime) = pool::start().await;
    let chat = chat(&runtime, define("coder")).await;
    let task = || Input::text("Fix it").key("job");

    for options in [RunOptions::new(), rounds(0), RunOptions::new().deadline(Duration::ZERO)] {
        let refused = chat.run_until(task(), options, never_checked).await.unwrap_err();
        assert_eq!(refused.kind(), ErrorKind::InvalidInput);
    }
    assert!(model.requests().is_empty());

    model.push(["first try", "second try", "third try"].map(Reply::text));
    let done = run_with(&chat, "job", rounds(3), &["tests fail", "lints fail"]).await;
    assert_eq!((done.end, done.unmet.len()), (RunEnd::Complete, 0));
    assert_eq!(done.rounds.iter().map(|round| &round.key).collect::<HashSet<_>>().len(), 3);
    let [_, _, third] = &model.take_requests()[..] else { panic!("three requests") };
    for said in ["Fix it", "first try", "tests fail", "second try"] {
        assert!(third.mentions(said), "{said}");
    }
    assert!(third.user_text().ends_with("- lints fail"));
    let json = serde_json::to_value(&done).unwrap();
    assert_eq!(json["end"], "complete");
    assert_eq!(serde_json::from_value::<RunOutcome>(json).unwrap(), done);

    let handle = chat.clone();
    let again =
        tokio::spawn(async move { handle.run_until(task(), rounds(9), never_checked).await });
    assert_eq!(again.await.unwrap().unwrap(), done);
    let other = chat.run_until(Input::text("Other").key("job"), rounds(3), never_checked).await;
    assert_eq!(other.unwrap_err().kind(), ErrorKind::KeyConflict);
    assert!(model.requests().is_empty());
    assert_eq!(run(&chat, task()).await.text, "ok", "a turn's key is apart from a run's");

    // Two callers of one run, with the longest key, and checks that disagree.
    let key = "k".repeat(256);
    model.take_requests();
    let (one, two) = tokio::join!(
        run_with(&chat, &key, rounds(2), &["a"; 9]),
        run_with(&chat, &key, rounds(2), &["b"; 9]),
    );
    assert_eq!((one.end, model.take_requests().len()), (RunEnd::Rounds, 2));
    assert_eq!(one, two);

    // A check that fails, or a round that can't be sent, loses nothing.
    let flaky = || Input::text("Fix it").key("flaky");
    let failed = chat.run_until(flaky(), rounds(2), |_| async { Err("no disk".into()) }).await;
    let failed = failed.unwrap_err();
    assert!(failed.kind() == ErrorKind::CheckFailed && failed.to_string().contains("no disk"));
    let spent = flaky().budget(&Budget::tokens(0));
    let unsent = chat.run_until(spent, rounds(2), |_| async { Ok(vec!["more".into()]) }).await;
    assert_eq!(unsent.unwrap_err().kind(), ErrorKind::BudgetExhausted);
    assert_eq!(run_with(&chat, "flaky", rounds(2), &[]).await.rounds.len(), 2);
    assert_eq!(model.requests().len(), 2);
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_run_says_why_it_gave_up() {
    let (model, runtime) = pool::start().await;
    let chat = chat(&runtime, define("coder")).await;

    let fail = || Reply::error(400, "broken");
    model.push([fail(), fail(), Reply::text("ok"), fail(), fail(), fail()]);
    let failing = run_with(&chat, "failing", rounds(9), &["unmet"; 9]).await;
    use Status::{Cancelled, Completed, Failed};
    assert_eq!(round_statuses(&failing), [Failed, Failed, Completed, Failed, Failed, Failed]);
    assert_eq!((failing.end, failing.unmet), (RunEnd::Failures, vec!["unmet".to_owned()]));

    model.push([fail()]);
    let impatient = run_with(&chat, "impatient", rounds(9).max_failures(1), &["unmet"; 9]).await;
    assert_eq!((impatient.end, round_statuses(&impatient)), (RunEnd::Failures, vec![Failed]));

    let early = run_with(&chat, "early", rounds(9).cancel_on(ready(())), &[]).await;
    assert_eq!((early.end, early.rounds.len()), (RunEnd::Cancelled, 0));

    let gate = Gate::new();
    model.push([Reply::text("ok"), Reply::text("…").and_wait(&gate)]);
    let signal = async move {
        gate.reached().await;
        tokio::spawn(async move { gate.open() });
    };
    let cancelled = run_with(&chat, "cancelled", rounds(9).cancel_on(signal), &["unmet"; 9]).await;
    assert_eq!(
        (cancelled.end, round_statuses(&cancelled)),
        (RunEnd::Cancelled, vec![Completed, Cancelled])
    );
    assert_eq!(run_with(&chat, "cancelled", rounds(9), &[]).await, cancelled);

    // The deadline is the first call's, and ends a check that hangs.
    let (task, soon) = (Input::text("Fix it").key("late"), Duration::from_secs(1));
    let begin = chat.run_until(task.clone(), RunOptions::new().deadline(soon), |_| async {
        Err("stop here".into())
    });
    let _ = within(begin).await;
    let later = RunOptions::new().deadline(Duration::MAX);
    let late = within(chat.run_until(task, later, |_| std::future::pending())).await.unwrap();
    assert_eq!(late.end, RunEnd::Deadline);
    runtime.shutdown().await.unwrap();
}

/// Restarts with the first `lines` of each run and outcome made old, and waits for the sweep.
async fn sweep_aged(runtime: &mut TestRuntime, lines: usize) {
    runtime.shutdown().await.unwrap();
    let records = runtime.state_dir().join("records");
    for file in ["runs", "turns"].iter().flat_map(|it| files::files_below(&records.join(it))) {
        let age = |(number, line): (usize, &str)| {
            let mut record: Value = serde_json::from_str(line).unwrap();
            for at in ["/data/time", "/data/begun/time", "/data/round/time", "/data/ended/time"] {
                if let Some(time) = record.pointer_mut(at).filter(|_| number < lines) {
                    *time = "2000-01-01T00:00:00Z".into();
                }
            }
            format!("{record}\n")
        };
        let aged: String =
            fs::read_to_string(&file).unwrap().lines().enumerate().map(age).collect();
        fs::write(file, aged).unwrap();
    }
    let swept = records.join("swept.jsonl");
    fs::remove_file(&swept).unwrap();
    runtime.restart().await.unwrap();
    eventually(async || swept.exists().then_some(())).await;
}

#[tokio::test]
async fn a_run_and_its_rounds_are_kept_from_its_last_step_on() {
    let (model, mut runtime) = pool::start().await;
    let run = async |runtime: &TestRuntime| {
        run_with(&chat(runtime, define("coder")).await, "job", rounds(3), &["unmet"]).await
    };
    let done = run(&runtime).await;
    let swept = runtime.state_dir().join("records/swept.jsonl");
    eventually(async || swept.exists().then_some(())).await;

    sweep_aged(&mut runtime, 1).await;
    assert_eq!((run(&runtime).await, model.requests().len()), (done, 2));
    sweep_aged(&mut runtime, usize::MAX).await;
    for table in ["runs", "turns"] {
        assert!(files::files_below(&runtime.state_dir().join("records").join(table)).is_empty());
    }
    runtime.shutdown().await.unwrap();
}
