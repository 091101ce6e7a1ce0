//! Many turns at once, on one started server and on two.

use anyhow::Result;
use letta_agent::testing::ScriptedModel;

use crate::{
    clients::{
        Client, Process,
        job::{Conversations, Setup},
    },
    print_row,
    support::{self, Goal, Ratio, median},
};

const AGENTS: usize = 20;
const CONVERSATIONS: usize = 100;
const TURNS_EACH: usize = 2;

pub async fn two_vs_one(model: &ScriptedModel) -> Result<Ratio> {
    let (dirs, mut hosts) = ([support::dir_on_disk()?, support::dir_on_disk()?], Vec::new());
    for (dir, servers) in dirs.iter().zip([1, 2]) {
        let (state_dir, model_url) = (dir.path().to_owned(), model.base_url());
        let setup = Setup::Private { state_dir, model_url, servers, agents: AGENTS };
        let mut host = Process::start(Client::Crate, &setup, model).await?;
        turns_a_second(&mut host).await?;
        hosts.push(host);
    }
    let mut rates = [Vec::new(), Vec::new()];
    for round in 0..support::repeats(3)? {
        for which in [round % 2, 1 - round % 2] {
            rates[which].push(turns_a_second(&mut hosts[which]).await?);
        }
    }
    for host in hosts {
        host.stop().await?;
    }
    let [one, two] = rates;
    print_row("servers", "turns a second on one", median(one.clone()));
    print_row("servers", "turns a second on two", median(two.clone()));
    let values = two.iter().zip(one).map(|(two, one)| two / one).collect();
    Ok(Ratio { key: "two_servers_vs_one", goal: Goal::AtLeast(1.30), values })
}

async fn turns_a_second(host: &mut Process) -> Result<f64> {
    let done = host.run(Conversations::New(CONVERSATIONS), TURNS_EACH, 1).await?;
    Ok((CONVERSATIONS * TURNS_EACH) as f64 / done.cost.wall_ms * 1e3)
}
