//! One turn after another: the crate on a private server, and its peers on a server like it.

use std::{env, time::Instant};

use anyhow::{Context, Result};
use letta_agent::testing::{ScriptedModel, TestServer};
use tempfile::TempDir;

use crate::{
    clients::{
        self, Client, Process,
        job::{Conversations, Setup},
    },
    print_row,
    support::cpu,
    support::{self, Goal, Ratio, median, millis},
};

const TURNS_VARIABLE: &str = "LETTA_BENCH_TURNS";
const TURNS_EACH: usize = 10;
/// Node takes a while to compile Letta, which would make the early turns look slow.
const WARM_UP_TURNS: usize = 200;
const CPU_ROUNDS: usize = 9;
const CPU_TURNS: usize = 50;

pub fn count() -> Result<usize> {
    let Ok(text) = env::var(TURNS_VARIABLE) else { return Ok(5000) };
    let turns = text.parse().ok().filter(|&turns: &usize| turns > 0 && turns.is_multiple_of(100));
    turns.with_context(|| format!("{TURNS_VARIABLE} is {text:?}; use a multiple of 100"))
}

pub struct Stage {
    host: Process,
    floor: Process,
    peers_setup: Setup,
    peers_server: TestServer,
    model: ScriptedModel,
    _dirs: [TempDir; 2],
}

#[derive(Default)]
struct Stretch {
    wall_ms: f64,
    resident_mib: f64,
}

impl Stretch {
    /// Creates one more conversation, and has its turns.
    async fn extend(&mut self, client: &mut Process) -> Result<()> {
        let began = Instant::now();
        let done = client.run(Conversations::New(1), TURNS_EACH, 1).await?;
        self.wall_ms += millis(began.elapsed());
        self.resident_mib = done.resident_mib()?;
        Ok(())
    }
}

impl Stage {
    pub async fn start(model: &ScriptedModel) -> Result<Self> {
        let dirs = [support::dir_on_disk()?, support::dir_on_disk()?];
        let (state_dir, model_url) = (dirs[0].path().to_owned(), model.base_url());
        let private = Setup::Private { state_dir, model_url, servers: 1, agents: 1 };
        let peers_server = TestServer::start().await?;
        let peers_setup = clients::set_up(&peers_server, model, dirs[1].path()).await?;
        let mut stage = Self {
            host: Process::start(Client::Crate, &private, model).await?,
            floor: Process::start(Client::Floor, &peers_setup, model).await?,
            peers_setup,
            peers_server,
            model: model.clone(),
            _dirs: dirs,
        };
        stage.alternate(WARM_UP_TURNS).await.map(|_| stage)
    }

    /// The crate's stretch and the floor's. They alternate, since the machine's speed drifts.
    async fn alternate(&mut self, turns: usize) -> Result<[Stretch; 2]> {
        let [mut ours, mut floor] = <[Stretch; 2]>::default();
        for _ in 0..turns / TURNS_EACH {
            ours.extend(&mut self.host).await?;
            floor.extend(&mut self.floor).await?;
        }
        Ok([ours, floor])
    }

    pub async fn sustain(&mut self, turns: usize) -> Result<[Ratio; 3]> {
        let (tenth, mut tenths) = (turns / 10, Vec::new());
        let each = |stretch: &Stretch| stretch.wall_ms / tenth as f64;
        for number in 1..=10 {
            let [ours, floor] = self.alternate(tenth).await?;
            eprintln!(
                "{} turns: crate {:.1} ms and {:.1} MiB, floor {:.1} ms",
                number * tenth,
                each(&ours),
                ours.resident_mib,
                each(&floor),
            );
            tenths.push([ours, floor]);
        }
        for (when, [ours, floor]) in [("first", &tenths[0]), ("last", &tenths[9])] {
            print_row("turns", &format!("crate, ms a turn in the {when} {tenth}"), each(ours));
            print_row("turns", &format!("floor, ms a turn in the {when} {tenth}"), each(floor));
            print_row("turns", &format!("host's MiB after the {when} {tenth}"), ours.resident_mib);
        }
        let (early, late) = (&tenths[0][0], &tenths[9][0]);
        let total = |who: usize| tenths.iter().map(|tenth| tenth[who].wall_ms).sum::<f64>();
        let ratios = [
            ("late_vs_early", 1.15, late.wall_ms / early.wall_ms),
            ("sustained_vs_floor", 1.15, total(0) / total(1)),
            ("host_rss_late_vs_early", 1.20, late.resident_mib / early.resident_mib),
        ];
        Ok(ratios.map(|(key, limit, value)| Ratio {
            key,
            goal: Goal::AtMost(limit),
            values: vec![value],
        }))
    }

    /// Letta's own client takes over the floor's server, which has had as many turns as the crate's.
    pub async fn system_cpu(&mut self) -> Result<Ratio> {
        let mut official = Process::start(Client::Official, &self.peers_setup, &self.model).await?;
        let server = [self.peers_server.pid().context("the server has ended")?];
        cpu_a_turn(&mut official, &server).await?;
        let (mut ours, mut theirs) = (Vec::new(), Vec::new());
        for _ in 0..CPU_ROUNDS {
            ours.push(cpu_a_turn(&mut self.host, &[]).await?);
            theirs.push(cpu_a_turn(&mut official, &server).await?);
        }
        official.stop().await?;
        print_row("cpu", "crate and Letta, ms a turn", median(ours.clone()));
        print_row("cpu", "official and Letta, ms a turn", median(theirs.clone()));
        let values = ours.iter().zip(theirs).map(|(ours, theirs)| ours / theirs).collect();
        Ok(Ratio { key: "system_cpu_vs_official", goal: Goal::AtMost(1.05), values })
    }

    pub async fn stop(mut self) -> Result<()> {
        self.host.stop().await?;
        self.floor.stop().await?;
        self.peers_server.kill().await;
        Ok(())
    }
}

/// Of the client, the servers that it has started, and these others.
async fn cpu_a_turn(client: &mut Process, servers: &[u32]) -> Result<f64> {
    let roots = [&[client.pid()?], servers].concat();
    let before = cpu::of_families(&roots)?;
    for _ in 0..CPU_TURNS / TURNS_EACH {
        client.run(Conversations::New(1), TURNS_EACH, 1).await?;
    }
    Ok((cpu::of_families(&roots)? - before) / CPU_TURNS as f64)
}
