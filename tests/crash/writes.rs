//! A store whose writes fail.

use letta_agent::{ErrorKind, FileStateStore, Outcome, Result, Status, testing::check_state_store};
use serde_json::{Value, json};

use crate::{
    common::{files::files_below, matrix},
    rig::{
        Heard, Kind, Rig, job,
        traps::moment,
        worker::{Job, Order},
    },
};

#[tokio::test]
async fn the_file_store_conforms_and_clears_what_a_crash_left_half_written() {
    let dir = tempfile::tempdir().unwrap();
    check_state_store(&FileStateStore::open(dir.path()).await.unwrap()).await;

    let draft = dir.path().join("records/.draft-abc123");
    std::fs::write(&draft, "{\"v\":1,\"da").unwrap();
    FileStateStore::open(dir.path()).await.unwrap();
    assert!(!draft.exists());
}

fn was_heard(rig: &Rig, job: &Job) -> bool {
    rig.model.requests().iter().any(|request| request.user_texts().contains(&job.text))
}

/// With the store mended, the key ends in one true outcome and the conversation goes on.
async fn assert_recovers(rig: &Rig, job: &Job, first: Result<Outcome>) -> (Job, Outcome) {
    let seen = first.inspect_err(|error| assert_eq!(error.kind(), ErrorKind::Store, "{error:?}"));
    let seen = seen.ok().filter(|outcome| outcome.sent);
    assert!(seen.is_some() || !was_heard(rig, job), "{job:?} was sent, and the host wasn't told");
    let outcome = rig.host.finish(job).await;
    if let Some(seen) = seen.filter(|seen| seen.status != Status::Interrupted) {
        assert_eq!(seen, outcome, "an outcome that was reported must stand");
    }
    let next = Job { text: format!("after {}", job.text), ..job.clone() };
    assert_eq!(rig.host.finish(&next).await.text, "ok");
    let transcript: Value = rig.host.order(Order::Transcript(job.clone())).await.unwrap();
    assert_eq!(transcript, json!([[job.text, outcome.status], [next.text, Status::Completed]]));
    (job.clone(), outcome)
}

async fn assert_nothing_lost(rig: Rig, outcomes: Vec<(Job, Outcome)>) {
    for (job, outcome) in &outcomes {
        assert_eq!(rig.host.run(job).await.as_ref(), Ok(outcome));
        rig.assert_truthful(job, outcome);
    }
    Heard::default().assert_nothing_twice(&rig.model);
    let pending = files_below(&rig.config.dir.join("state/records/pending"));
    assert!(pending.is_empty(), "{pending:?}");
    rig.finish().await;
}

/// Each write fails in two ways: before it is made, and after, as when its answer is lost.
async fn fail_every_write(stays_full: bool) {
    let rig = Rig::start(Kind::Remote).await;
    let (mut outcomes, mut failed) = (Vec::new(), Vec::<String>::new());
    // Each write of an agent's creation fails for a new tenant. Then the count starts again, with one.
    let mut tenants = 0;
    for mut n in 0.. {
        if !failed.iter().any(|at| at.starts_with("store after put agents/")) {
            tenants += 1;
        } else {
            n -= tenants;
        }
        let tenant = format!("tenant {tenants}");
        let name = format!("write {}", failed.len());
        let job = Job { tenant, ..job(&name, &format!("pay {name}")) };
        let fail = Order::FailAt { moment: moment(&["store"]).skip(n), stays_full };
        rig.host.order::<()>(fail).await.unwrap();
        let first = rig.host.run(&job).await;
        let Some(now) = rig.host.order::<Option<String>>(Order::Mend).await.unwrap() else { break };

        let got_past =
            |mark| failed.iter().any(|at| at.contains("store after") && at.contains(mark));
        assert!(got_past("\"sending\"") || !was_heard(&rig, &job), "sent with no mark: {now}");
        assert!(got_past("\"starting\"") || rig.payments(&job) == 0, "ran with no mark: {now}");
        outcomes.push(assert_recovers(&rig, &job, first).await);
        failed.push(now);
    }
    for write in ["put agents/", "put conversations/", "tool_result", "put turns/"] {
        assert!(failed.iter().any(|at| at.contains(write)), "{write} never failed");
    }
    assert!(failed.last().unwrap().starts_with("store after delete pending/"));
    let list = json!({"type": "agent_list", "query": {"limit": 100}});
    let listed: Value = rig.host.order(Order::Request(list)).await.unwrap();
    assert_eq!(listed["agents"].as_array().unwrap().len(), tenants);
    assert_nothing_lost(rig, outcomes).await;
}

#[tokio::test]
#[ignore = "slow"]
async fn any_one_write_may_fail_and_the_disk_may_fill_up_at_any() {
    // The writes aren't sampled, since each is judged by the ones that came before it.
    for (_, stays_full) in matrix::sample([("one write", false), ("a full disk", true)], 1) {
        fail_every_write(stays_full).await;
    }
}

#[tokio::test]
async fn the_kernel_may_cut_a_write_short() {
    let rig = Rig::start(Kind::Remote).await;
    let first = job("first", "pay first");
    let mut outcomes = vec![(first.clone(), rig.host.finish(&first).await)];
    let mut cut_after_sending = 0;
    for bytes in (0..1400).step_by(170) {
        let job = job(&format!("limit {bytes}"), &format!("pay within {bytes}"));
        rig.host.order::<Value>(Order::Info(job.clone())).await.unwrap();
        rig.host.order::<()>(Order::LimitFileSize(Some(bytes))).await.unwrap();
        let first = rig.host.run(&job).await;
        rig.host.order::<()>(Order::LimitFileSize(None)).await.unwrap();
        let error = first.clone().and_then(Outcome::into_result).err();
        assert!(bytes > 0 || error.as_ref().is_some_and(|e| e.to_string().contains("free space")));
        cut_after_sending += usize::from(error.is_some() && first.as_ref().is_ok_and(|o| o.sent));
        outcomes.push(assert_recovers(&rig, &job, first).await);
    }
    assert!(cut_after_sending > 0);
    assert_nothing_lost(rig, outcomes).await;
}
