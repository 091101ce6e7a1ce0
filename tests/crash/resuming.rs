//! The same faults for turns that resume, with a tool that checks its ledger.

use std::{collections::BTreeMap, time::Duration};

use fastrand::Rng;
use letta_agent::{Outcome, Status};
use serde_json::{Value, json};

use crate::{
    common::matrix,
    phases::phases,
    rig::{
        Fault, Heard, Kind, Rig, in_host, job, on_link,
        worker::{Job, Order},
    },
    soak::{TURNS_PER_CONVERSATION, random_moment, setting},
};

const FAULTS: [Fault; 3] = [Fault::KillHost, Fault::KillServer, Fault::CutLink];
const MAX_RESUMES: usize = 3;

/// A call that had no effect starts again only after its timeout, so each such case takes as long.
async fn rig(kind: Kind, timeout_seconds: u64) -> Rig {
    Rig::start_with(kind, Some(Duration::from_secs(timeout_seconds))).await
}

async fn assert_one_turn(rig: &Rig, job: &Job) {
    let outcome = rig.host.finish(job).await;
    rig.assert_finished(job, &outcome);
    let transcript: Value = rig.host.order(Order::Transcript(job.clone())).await.unwrap();
    assert_eq!(transcript, json!([[job.text, Status::Completed]]));
}

#[tokio::test]
#[ignore = "slow"]
async fn every_turn_finishes_after_each_fault_at_each_phase() {
    let cases = [Kind::Remote, Kind::Started]
        .into_iter()
        .flat_map(|kind| FAULTS.map(|fault| (kind, fault)));
    for (kind, fault) in matrix::sample(cases, 1) {
        let mut rig = rig(kind, 12).await;
        // Or the first phase that stops at an intent would stop at that of the agent that all share.
        rig.host.finish(&job("first", "hello")).await;
        let mut all: Vec<_> =
            phases(fault).into_iter().map(|phase| (phase.job, phase.watch)).collect();
        all.push((job("tool begun", "pay tool begun"), in_host(&["before-effect"])));
        all.push((job("approved", "pay approved"), in_host(&["after append", "\"approved\""])));
        let mut running = Vec::new();
        for (job, watch) in &all {
            running.push(rig.park(job, watch.clone()).await);
        }

        rig.inflict(&[fault]).await;

        if fault != Fault::KillHost {
            for ((job, _), run) in all.iter().zip(running) {
                match run.await {
                    Ok(outcome) if outcome.sent => rig.assert_finished(job, &outcome),
                    Ok(outcome) => assert!(outcome.retryable, "{outcome:?}"),
                    Err(error) => assert!(error.is_retryable(), "{job:?}: {error:?}"),
                }
            }
        }
        for (job, _) in &all {
            assert_one_turn(&rig, job).await;
        }
        Heard::default().assert_nothing_twice(&rig.model);
        assert_eq!(rig.host.order::<Vec<Value>>(Order::Unfinished).await, Ok(Vec::new()));
        rig.finish().await;
    }
}

#[tokio::test]
#[ignore = "slow"]
async fn a_fault_at_each_step_of_resuming_is_survived_too() {
    let steps = [
        ("counting", in_host(&["before append", "resumed"])),
        ("counted", in_host(&["after append", "resumed"])),
        ("checking", in_host(&["in-check"])),
        ("checked", in_host(&["after append", "succeeded"])),
        ("clearing", on_link(&["to-server", "\"sync\""])),
        ("marked", in_host(&["after append", "\"sending\""])),
        ("sending", on_link(&["to-server", "create_message"])),
        ("sent", on_link(&["to-host", "input_accepted"])),
    ];
    let cases = steps.iter().flat_map(|(name, _)| FAULTS.map(|fault| (*name, fault)));
    let mut rig = rig(Kind::Remote, 12).await;
    for (name, fault) in matrix::sample(cases, 4) {
        let job = job(&format!("{name} {fault:?}"), &format!("pay {name} {fault:?}"));
        drop(rig.park(&job, in_host(&["in-tool"])).await);
        rig.inflict(&[Fault::KillHost]).await;
        let (_, watch) = steps.iter().find(|(known, _)| *known == name).unwrap();
        drop(rig.park(&job, watch.clone()).await);
        rig.inflict(&[fault]).await;
        assert_one_turn(&rig, &job).await;
    }
    Heard::default().assert_nothing_twice(&rig.model);
    rig.finish().await;
}

#[tokio::test]
async fn a_turn_that_keeps_killing_its_host_ends_and_says_what_its_tool_did() {
    let (mut rig, job) = (rig(Kind::Remote, 12).await, job("main", "pay and die"));
    drop(rig.park(&job, in_host(&["in-tool"])).await);
    for _ in 0..MAX_RESUMES {
        rig.inflict(&[Fault::KillHost]).await;
        drop(rig.park(&job, in_host(&["in-check"])).await);
    }
    rig.inflict(&[Fault::KillHost]).await;

    let outcome = rig.host.finish(&job).await;
    assert_eq!((outcome.status, outcome.will_resume), (Status::Interrupted, false));
    assert_eq!(
        (outcome.tool_calls[0].status, rig.payments(&job)),
        (letta_agent::CallStatus::Succeeded, 1)
    );
    assert_eq!(rig.host.order::<Vec<Value>>(Order::Unfinished).await.unwrap().len(), 1);
    rig.finish().await;
}

#[tokio::test]
#[ignore = "slow"]
async fn a_soak_of_random_faults_finishes_every_turn_with_one_effect() {
    let (faults, seed) = (setting("SOAK_KILLS", 20), setting("SOAK_SEED", 7));
    let (mut rng, mut heard) = (Rng::with_seed(seed), Heard::default());
    let mut rig = rig(Kind::Remote, 1).await;
    let nth = |n: usize| job(&format!("batch {}", n / TURNS_PER_CONVERSATION), &format!("pay {n}"));
    let (mut outcomes, mut hits) = (Vec::<Outcome>::new(), BTreeMap::<usize, usize>::new());
    let mut counts = BTreeMap::<String, usize>::new();
    for number in 1..=faults {
        // A server takes far longer to start than a host.
        let fault = match rng.u8(..25) {
            0 => Fault::KillServer,
            1..13 => Fault::KillHost,
            _ => Fault::CutLink,
        };
        let watch = random_moment(&mut rng);
        println!("{number}: {fault:?} at {watch:?}");
        let mut sprung = rig.watch(watch);
        loop {
            tokio::select! {
                () = &mut sprung => break,
                result = rig.host.run(&nth(outcomes.len())) => match result {
                    Ok(outcome) if outcome.sent => outcomes.push(outcome),
                    Ok(outcome) => assert!(outcome.retryable, "{outcome:?}"),
                    Err(error) => assert!(error.is_retryable(), "{error:?}"),
                },
            }
        }
        rig.inflict(&[fault]).await;
        *hits.entry(outcomes.len()).or_default() += 1;
        *counts.entry(format!("{fault:?}")).or_default() += 1;
        // Otherwise the next fault may hit this turn again while it resumes.
        if rng.u8(..5) < 3 || number == faults {
            outcomes.push(rig.host.finish(&nth(outcomes.len())).await);
        }
        heard.assert_nothing_twice(&rig.model);
    }

    for (n, outcome) in outcomes.iter().enumerate() {
        let (job, hits) = (nth(n), hits.get(&n).copied().unwrap_or(0));
        assert_eq!(rig.host.run(&job).await.as_ref(), Ok(outcome));
        if outcome.status == Status::Completed || hits <= MAX_RESUMES {
            rig.assert_finished(&job, outcome);
        } else if outcome
            .tool_calls
            .iter()
            .any(|call| call.status == letta_agent::CallStatus::Failed)
        {
            assert_eq!(rig.payments(&job), 0, "{outcome:?}");
        } else {
            rig.assert_truthful(&job, outcome);
        }
        *counts.entry(format!("{:?} after {hits} faults", outcome.status)).or_default() += 1;
    }
    println!("{faults} faults with seed {seed}, {} turns: {counts:#?}", outcomes.len());
    let interrupted = outcomes.iter().filter(|outcome| outcome.status != Status::Completed).count();
    // In a short run, one turn is already more than 2%.
    assert!(interrupted <= outcomes.len().div_ceil(50), "{interrupted} turns were interrupted");
    rig.finish().await;
}
