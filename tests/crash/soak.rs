//! Random faults, one after another, on the same agent. `SOAK_KILLS` and `SOAK_SEED` set the run.
//!
//! The seed decides each fault and its moment. How far Letta has got by then is up to the scheduler.

use std::collections::BTreeMap;

use fastrand::Rng;
use letta_agent::{Outcome, Status};

use crate::{
    common::statuses,
    rig::{
        Fault, Heard, Kind, Rig, Watch, in_host, job,
        traps::moment,
        worker::{Job, Order},
    },
};

pub const TURNS_PER_CONVERSATION: usize = 16;

pub fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |value| value.parse().expect("a whole number"))
}

struct Soak {
    rig: Rig,
    outcomes: Vec<(Job, Outcome)>,
}

impl Soak {
    /// The job in hand. It is sent under the same key until it has an outcome.
    fn job(&self) -> Job {
        let number = self.outcomes.len();
        job(&format!("batch {}", number / TURNS_PER_CONVERSATION), &format!("pay {number}"))
    }

    async fn work_until(&mut self, watch: Watch) {
        let mut sprung = self.rig.watch(watch);
        loop {
            let result = tokio::select! {
                () = &mut sprung => return,
                result = self.rig.host.run(&self.job()) => result,
            };
            match result {
                Ok(outcome) if outcome.sent => self.note(outcome),
                Ok(outcome) => assert!(outcome.retryable, "{outcome:?}"),
                Err(error) => assert!(error.is_retryable(), "{error:?}"),
            }
        }
    }

    async fn finish_job(&mut self) {
        let outcome = self.rig.host.finish(&self.job()).await;
        self.note(outcome);
    }

    fn note(&mut self, outcome: Outcome) {
        self.rig.assert_truthful(&self.job(), &outcome);
        self.outcomes.push((self.job(), outcome));
    }
}

/// The ranges cover the recovery of one turn and the whole of the next.
pub fn random_moment(rng: &mut Rng) -> Watch {
    match rng.u8(..10) {
        0..4 => Watch::Host(moment(&["store"]).skip(rng.usize(..32))),
        4 => in_host(&["in-tool"]),
        5..7 => Watch::Link(moment(&["to-host"]).skip(rng.usize(..56))),
        _ => Watch::Link(moment(&["forwarded"]).skip(rng.usize(..64))),
    }
}

#[tokio::test]
#[ignore = "slow"]
async fn random_faults_never_repeat_a_turn_or_a_tool() {
    let (kills, seed) = (setting("SOAK_KILLS", 20), setting("SOAK_SEED", 7));
    let (mut rng, mut heard) = (Rng::with_seed(seed), Heard::default());
    let rig = Rig::start(Kind::Remote).await;
    let mut soak = Soak { rig, outcomes: Vec::new() };
    let mut counts = BTreeMap::<String, usize>::new();
    for kill in 1..=kills {
        // A server takes far longer to start than a host.
        let fault = match rng.u8(..25) {
            0 => Fault::KillServer,
            1..13 => Fault::KillHost,
            _ => Fault::CutLink,
        };
        let watch = random_moment(&mut rng);
        println!("{kill}: {fault:?} at {watch:?}");
        soak.work_until(watch).await;
        soak.rig.inflict(&[fault]).await;
        if fault == Fault::KillServer {
            // Otherwise the faults that follow would often come before the replay is even met.
            soak.finish_job().await;
        }
        heard.assert_nothing_twice(&soak.rig.model);
        *counts.entry(format!("{fault:?}")).or_default() += 1;
    }
    soak.finish_job().await;

    for (job, outcome) in &soak.outcomes {
        assert_eq!(soak.rig.host.run(job).await.as_ref(), Ok(outcome));
        soak.rig.assert_truthful(job, outcome);
        let paid = soak.rig.payments(job);
        let kind = format!("{:?}, calls {:?}, paid {paid}", outcome.status, statuses(outcome));
        *counts.entry(kind).or_default() += 1;
    }
    let mut expected = BTreeMap::<_, Vec<_>>::new();
    for (job, outcome) in &soak.outcomes {
        expected.entry(&job.conversation).or_default().push((job.text.clone(), outcome.status));
    }
    for (conversation, turns) in expected {
        let last = job(conversation, &format!("after {conversation}"));
        let transcript = soak.rig.host.order(Order::Transcript(last.clone()));
        assert_eq!(transcript.await, Ok(turns));
        assert_eq!(soak.rig.host.finish(&last).await.status, Status::Completed);
    }
    heard.assert_nothing_twice(&soak.rig.model);
    println!("{kills} faults with seed {seed}, {} turns: {counts:#?}", soak.outcomes.len());
    soak.rig.finish().await;
}
