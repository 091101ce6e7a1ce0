//! Many tenants at once: beside an old one, in a burst, and on two replicas.

use std::{
    env,
    sync::atomic::{AtomicBool, Ordering},
    time::Instant,
};

use anyhow::{Context, Result, ensure};
use futures::{StreamExt, TryStreamExt, future::try_join_all, stream};
use letta_agent::{Conversation, Delivery, Status};

use crate::{
    print_row,
    stage::{ID, Replica, Stage, new_key, turn},
    support::{self, Goal, Ratio, median, millis},
};

const NEW_TENANTS: usize = 200;
const TENANTS: usize = 20;
const CONVERSATIONS_EACH: usize = 10;

/// The waits for replies to turns in a row, for as long as `goes_on` says.
async fn waits(chat: &Conversation, goes_on: impl Fn(usize) -> bool) -> Result<Vec<f64>> {
    let mut waits = Vec::new();
    while goes_on(waits.len()) {
        let began = Instant::now();
        turn(chat, "Hello").await?;
        waits.push(millis(began.elapsed()));
    }
    Ok(waits)
}

fn mean(values: &[f64]) -> f64 {
    values.iter().sum::<f64>() / values.len() as f64
}

pub async fn bystander(stage: &Stage) -> Result<Ratio> {
    let (replica, mut values) = (stage.replica("bystander").await?, Vec::new());
    for _ in 0..support::repeats(3)? {
        let (chat, is_over) = (replica.chat(&new_key(), "main").await?, AtomicBool::new(false));
        let idle = mean(&waits(&chat, |count| count <= 30).await?[1..]);
        let rush = async {
            let arrive = async |_| turn(&replica.chat(&new_key(), "main").await?, "Hello").await;
            let all = try_join_all((0..NEW_TENANTS).map(arrive)).await;
            is_over.store(true, Ordering::Relaxed);
            all
        };
        let (_, busy) = tokio::try_join!(rush, waits(&chat, |_| !is_over.load(Ordering::Relaxed)))?;
        print_row("an old tenant's mean wait when idle (ms)", idle);
        print_row("the same while tenants are created (ms)", mean(&busy));
        print_row("the longest of those (ms)", busy.iter().copied().fold(0.0, f64::max));
        values.push(mean(&busy) / idle);
    }
    replica.runtime.shutdown().await?;
    Ok(Ratio { key: "bystander_vs_idle", goal: Goal::AtMost(5.0), values })
}

pub async fn burst(stage: &Stage) -> Result<Ratio> {
    let count = env::var("LETTA_BENCH_TURNS").map_or(Ok(5_000), |turns| turns.parse::<usize>());
    let count = count
        .ok()
        .filter(|count| *count >= 100)
        .context("LETTA_BENCH_TURNS must be 100 or more")?;
    let replica = stage.replica("burst").await?;
    let open = async |number: usize| {
        replica.chat(&(number / CONVERSATIONS_EACH).to_string(), &number.to_string()).await
    };
    let chats: Vec<_> = stream::iter(0..count).map(open).buffered(8).try_collect().await?;
    let began = Instant::now();
    let first_turn = async |chat| turn(chat, "Hello").await.map(|()| began.elapsed().as_secs_f64());
    let mut ends = try_join_all(chats.iter().map(first_turn)).await?;
    replica.runtime.shutdown().await?;
    ends.push(0.0);
    ends.sort_by(f64::total_cmp);
    let tenth = count / 10;
    let spans = Vec::from_iter((0..10).map(|part| ends[(part + 1) * tenth] - ends[part * tenth]));
    for (part, span) in spans.iter().enumerate() {
        print_row(
            &format!("first turns a minute in tenth {} of the burst", part + 1),
            tenth as f64 * 60.0 / span,
        );
    }
    Ok(Ratio {
        key: "burst_late_vs_early",
        goal: Goal::AtMost(1.3),
        values: vec![spans[9] / spans[0]],
    })
}

/// Replicas that serve one store, and the outcomes that they deliver.
struct Fleet {
    replicas: Vec<Replica>,
    ended: tokio::sync::mpsc::UnboundedReceiver<Status>,
}

impl Fleet {
    async fn start(stage: &Stage, size: usize) -> Result<Self> {
        let ((sender, ended), mut replicas) = (tokio::sync::mpsc::unbounded_channel(), Vec::new());
        for _ in 0..size {
            replicas.push(stage.replica(&format!("fleet{size}")).await?);
        }
        for Replica { runtime, definition, .. } in &replicas {
            let sender = sender.clone();
            let count = move |it: Delivery| {
                std::future::ready(sender.send(it.outcome.status).map_err(Into::into))
            };
            runtime.outbox("bench")?.consume(count).await?;
            runtime.serve(definition.clone()).await?;
        }
        Ok(Self { replicas, ended })
    }

    /// The inputs reach the replicas in turn, as from a load balancer.
    async fn turns_a_second(&mut self, round: usize) -> Result<f64> {
        let (began, count) = (Instant::now(), TENANTS * CONVERSATIONS_EACH);
        let send = async |number: usize| {
            let runtime =
                &self.replicas[(number / TENANTS + number + round) % self.replicas.len()].runtime;
            runtime
                .inbox(ID, Some(&(number % TENANTS).to_string()), &number.to_string())?
                .send("Hello")
                .await
        };
        stream::iter(0..count).map(send).buffer_unordered(16).try_collect::<Vec<_>>().await?;
        for _ in 0..count {
            ensure!(self.ended.recv().await == Some(Status::Completed), "a turn didn't complete");
        }
        Ok(count as f64 / began.elapsed().as_secs_f64())
    }
}

pub async fn replicas(stage: &Stage) -> Result<Ratio> {
    let mut fleets = [Fleet::start(stage, 1).await?, Fleet::start(stage, 2).await?];
    let mut rates = [Vec::new(), Vec::new()];
    // The first round creates the tenants, and doesn't count.
    for round in 0..=support::repeats(3)? {
        for which in [round % 2, 1 - round % 2] {
            rates[which]
                .extend(Some(fleets[which].turns_a_second(round).await?).filter(|_| round > 0));
        }
    }
    for replica in fleets.iter().flat_map(|fleet| &fleet.replicas) {
        replica.runtime.shutdown().await?;
    }
    let [one, two] = rates;
    print_row("turns a second on one replica", median(one.clone()));
    print_row("turns a second on two", median(two.clone()));
    let values = two.iter().zip(one).map(|(two, one)| two / one).collect();
    Ok(Ratio { key: "two_replicas_vs_one", goal: Goal::AtLeast(1.30), values })
}
