//! The CPU of a note, a new tenant and a restore, over that of a plain turn.

use anyhow::{Result, ensure};
use futures::future::try_join_all;

use crate::{
    print_row,
    stage::{NOTE, Replica, Stage, new_key, turn},
    support::{self, Goal, Ratio, median},
};

/// How many of a kind are measured together, since the kernel counts in steps of 10 ms.
const BATCH: usize = 20;
const MESSAGES: usize = 200;
const NOTES: usize = 20;

/// The mean CPU of a turn with this text, in a warm conversation of a new tenant.
async fn warm_turn(
    stage: &Stage,
    replica: &Replica,
    text: impl Fn(usize) -> String,
) -> Result<f64> {
    let chat = replica.chat(&new_key(), "main").await?;
    turn(&chat, "Hello").await?;
    let turns = async {
        for number in 0..BATCH {
            turn(&chat, &text(number)).await?;
        }
        Ok(())
    };
    let cpu = stage.cpu_of(turns).await?;
    let notes = if text(0).starts_with(NOTE) { BATCH } else { 0 };
    // The other file is the memory's index.
    ensure!(chat.memory().list().await?.len() == notes + 1, "not every note was saved");
    Ok(cpu / BATCH as f64)
}

fn over(key: &'static str, goal: f64, costs: &[f64], plain: &[f64]) -> Ratio {
    let values = costs.iter().zip(plain).map(|(cost, plain)| cost / plain).collect();
    Ratio { key, goal: Goal::AtMost(goal), values }
}

pub async fn notes_and_tenants(stage: &Stage) -> Result<[Ratio; 2]> {
    let replica = stage.replica("costs").await?;
    let (mut plain, mut noted, mut new) = (Vec::new(), Vec::new(), Vec::new());
    for _ in 0..support::repeats(5)? {
        plain.push(warm_turn(stage, &replica, |_| "Hello".to_owned()).await?);
        noted.push(warm_turn(stage, &replica, |number| format!("{NOTE}{number}")).await?);
        let tenants = async {
            for _ in 0..BATCH {
                turn(&replica.chat(&new_key(), "main").await?, "Hello").await?;
            }
            Ok(())
        };
        new.push(stage.cpu_of(tenants).await? / BATCH as f64);
    }
    replica.runtime.shutdown().await?;
    for (what, costs) in [
        ("a plain turn", &plain),
        ("a turn that saves a note", &noted),
        ("a new tenant and its first turn", &new),
    ] {
        print_row(&format!("CPU of {what} (ms)"), median(costs.clone()));
    }
    Ok([over("note_vs_turn", 3.0, &noted, &plain), over("new_tenant_vs_turn", 4.0, &new, &plain)])
}

pub async fn restore(stage: &Stage) -> Result<Ratio> {
    let first = stage.replica("restore").await?;
    let tenants = Vec::from_iter((0..support::repeats(5)?).map(|_| new_key()));
    let fill = async |tenant: &String| {
        let chat = first.chat(tenant, "main").await?;
        for number in 0..NOTES {
            chat.memory().write(&format!("{number}.md"), "Likes oolong tea.").await?;
        }
        for _ in 0..MESSAGES / 2 {
            turn(&chat, "Hello").await?;
        }
        anyhow::Ok(())
    };
    try_join_all(tenants.iter().map(fill)).await?;
    first.runtime.shutdown().await?;

    let second = stage.replica("restore").await?;
    let (mut plain, mut restored) = (Vec::new(), Vec::new());
    for tenant in &tenants {
        plain.push(warm_turn(stage, &second, |_| "Hello".to_owned()).await?);
        restored.push(
            stage
                .cpu_of(async { turn(&second.chat(tenant, "main").await?, "Hello").await })
                .await?,
        );
        let history = second.chat(tenant, "main").await?.history().tail(MESSAGES * 2).await?;
        ensure!(
            history.len() == MESSAGES + 2,
            "Letta has {} messages after a restore",
            history.len()
        );
    }
    second.runtime.shutdown().await?;
    print_row("CPU of a first turn that restores (ms)", median(restored.clone()));
    Ok(over("restore_vs_turn", 8.0, &restored, &plain))
}
