//! Three replicas with a Letta each, through random faults. `SOAK_FAULTS` sets how many.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::{Path, PathBuf},
    process::Stdio,
    sync::{Arc, Mutex},
    time::Duration,
};

use letta_agent::{
    Delivery, Input, Limits, Permission, Provider, Runtime, Tool, ToolContext,
    postgres::PostgresStore,
    testing::{ModelRequest, Reply, ScriptedModel, local_server},
};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::{
    process::{Child, Command},
    time::sleep,
};

use crate::{common::*, database::Database, kills::note};

const TEST: &str = "own_letta::three_replicas_lose_nothing_with_their_disks";
const CONFIG_VARIABLE: &str = "LETTA_AGENT_TEST_OWN_LETTA";
const LEASE: Duration = Duration::from_secs(4);

/// Message `n` goes to conversation `n % 4`, of the tenant `n % 2`.
const CONVERSATIONS: u32 = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Fault {
    LoseDisk,
    Kill,
    KillLetta,
    Freeze,
    CutDatabase,
    ModelDown,
}

#[derive(Serialize, Deserialize)]
struct Config {
    database: (String, String),
    model_url: String,
    dir: PathBuf,
    name: String,
}

/// What the model has been asked, and has said.
#[derive(Default)]
struct Seen {
    refusals_left: u32,
    /// The messages whose note it was told is saved.
    saved: BTreeSet<u32>,
    /// Each request with its message. An answer names its position here.
    requests: Vec<(u32, ModelRequest)>,
}

fn script(seen: &mut Seen, request: &ModelRequest) -> Reply {
    let said = request.user_texts();
    let Some(number) = said.last().and_then(|it| it.parse::<u32>().ok()) else {
        return Reply::text("ok");
    };
    if let Some(left) = seen.refusals_left.checked_sub(1) {
        seen.refusals_left = left;
        return Reply::error(503, "Overloaded");
    }
    seen.requests.push((number, request.clone()));
    seen.saved.extend((request.tool_results() == ["Saved."]).then_some(number));
    let (reply, note) =
        (Reply::new().and_delay(Duration::from_millis(150)), format!("[note {number}]"));
    if number % 3 == 0 && !request.system().contains(&note) {
        reply.and_call("memory_write", json!({"path": format!("{number}.md"), "content": note}))
    } else if !request.mentions(&format!("paid {number}.")) {
        reply.and_call("pay", json!({"cents": number}))
    } else {
        reply.and_text(format!("#{}", seen.requests.len() - 1))
    }
}

fn lines(file: &Path) -> Vec<String> {
    fs::read_to_string(file).unwrap_or_default().lines().map(str::to_owned).collect()
}

/// Offers each message that the test has listed, as a sender does that repeats itself.
async fn be_replica(Config { database: (url, schema), model_url, dir, name }: Config) {
    let mut url = reqwest::Url::parse(&url).unwrap();
    url.query_pairs_mut().append_pair("application_name", &name);
    let runtime = eventually(async || {
        let store = PostgresStore::builder(url.clone()).schema(&schema).connect().await.ok()?;
        let builder = Runtime::builder("replica").state_dir(dir.join(&name)).lease_ttl(LEASE);
        let builder = builder.state_store(store.clone()).transcript_store(store);
        let builder = builder.provider(Provider::openai_compatible(&model_url));
        builder.server(local_server().await.unwrap()).start().await.ok()
    });
    let (runtime, effects, delivered) = (runtime.await, dir.join("effects"), dir.join("delivered"));
    let act = async |effects: PathBuf, Payment { cents }, _: ToolContext| {
        note(&effects, &cents.to_string());
        Ok(format!("paid {cents}."))
    };
    let pay = Tool::with_state("pay", "Pay", effects.clone(), act).timeout(Duration::from_secs(3));
    let pay =
        pay.once_per(|it: Payment| it.cents.to_string()).reconcile(move |Payment { cents }, _| {
            let has_paid = lines(&effects).contains(&cents.to_string());
            std::future::ready(Ok(has_paid.then(|| format!("paid {cents}."))))
        });
    // Faults follow each other faster than a turn's three attempts would survive.
    let desk =
        define("desk").limits(Limits::default().max_resumes(100)).tool(pay, Permission::Allow);
    let consume = move |Delivery { origin, outcome, .. }| {
        let calls = Some(&outcome.tool_calls).filter(|_| outcome.error.is_some());
        let ending = (outcome.status, outcome.rebuilt, outcome.error.as_ref().zip(calls));
        note(&delivered, &format!("{} {ending:?} {}", origin.turn, outcome.text));
        async { Ok(()) }
    };
    let (desk, outbox) = (desk.build().unwrap(), runtime.outbox("replies").unwrap());
    eventually(async || outbox.consume(consume.clone()).await.ok()).await;
    eventually(async || runtime.serve(desk.clone()).await.ok()).await;
    fs::write(dir.join(&name).join("ready"), "").unwrap();
    for number in
        lines(&dir.join("accepted")).iter().flat_map(|it| it.parse().ok()).max().unwrap_or(0u32)..
    {
        while lines(&dir.join("offered")).len() <= number as usize {
            sleep(Duration::from_millis(20)).await;
        }
        let [tenant, key, text] =
            [number % 2, number % CONVERSATIONS, number].map(|it| it.to_string());
        let inbox = runtime.inbox("desk", Some(&tenant), &key).unwrap();
        eventually(async || inbox.send(Input::text(&text).key(&text)).await.ok()).await;
        note(&dir.join("accepted"), &text);
    }
}

async fn signal(replica: &Child, name: &str) {
    let pid = replica.id().unwrap().to_string();
    assert!(Command::new("kill").args(["-s", name, &pid]).status().await.unwrap().success());
}

#[tokio::test]
async fn three_replicas_lose_nothing_with_their_disks() {
    if let Ok(config) = std::env::var(CONFIG_VARIABLE) {
        return be_replica(serde_json::from_str(&config).unwrap()).await;
    }
    let faults = std::env::var("SOAK_FAULTS").map_or(6, |it| it.parse().expect("a whole number"));
    let (seen, database) = (Arc::new(Mutex::new(Seen::default())), Database::start().await);
    let witness = seen.clone();
    let model = ScriptedModel::start(move |request| script(&mut witness.lock().unwrap(), request));
    let (model, dir) = (model.await.unwrap(), tempfile::tempdir().unwrap());
    let (dir, admin) = (dir.path(), database.client().await);
    let spawn = |name: String| {
        let _ = fs::remove_file(dir.join(&name).join("ready"));
        let database = (database.url.clone(), database.schema.clone());
        let config =
            Config { database, model_url: model.base_url(), dir: dir.into(), name: name.clone() };
        let mut replica = Command::new(std::env::current_exe().unwrap());
        replica
            .args([TEST, "--exact", "--nocapture"])
            .env(CONFIG_VARIABLE, json!(config).to_string());
        (replica.stdout(Stdio::null()).kill_on_drop(true).spawn().unwrap(), name)
    };
    let delivered = || {
        let mut all = BTreeMap::<u32, BTreeSet<String>>::new();
        for line in lines(&dir.join("delivered")) {
            let (number, ending) = line.split_once(' ').unwrap();
            all.entry(number.parse().unwrap()).or_default().insert(ending.to_owned());
        }
        all
    };

    let mut replicas = ["a", "b", "c"].map(|name| spawn(name.into()));
    let (mut dice, mut struck) = (fastrand::Rng::with_seed(1), BTreeMap::<_, u32>::new());
    let kinds = [
        Fault::LoseDisk,
        Fault::Kill,
        Fault::KillLetta,
        Fault::Freeze,
        Fault::CutDatabase,
        Fault::ModelDown,
    ];
    // For each message, the notes that were saved before it was offered.
    let mut known = Vec::new();
    for round in 0..faults {
        let at = dice.usize(..replicas.len());
        let (replica, name) = &mut replicas[at];
        eventually(async || dir.join(&*name).join("ready").exists().then_some(())).await;
        eventually(async || (delivered().len() + 6 >= known.len()).then_some(())).await;
        let asked = seen.lock().unwrap().requests.len();
        for _ in 0..2 {
            known.push(seen.lock().unwrap().saved.clone());
            note(&dir.join("offered"), "");
        }
        // The fault strikes at some moment of a turn.
        eventually(async || (seen.lock().unwrap().requests.len() > asked).then_some(())).await;
        sleep(Duration::from_millis(dice.u64(..500))).await;
        let fault = kinds.get(round).or(dice.choice(&kinds)).copied().unwrap();
        *struck.entry(fault).or_default() += 1;
        match fault {
            Fault::LoseDisk | Fault::Kill => {
                replica.kill().await.unwrap();
                let name = if fault == Fault::Kill { name.clone() } else { format!("new-{round}") };
                replicas[at] = spawn(name);
            }
            Fault::KillLetta => drop(files::kill_letta_in(&dir.join(name))),
            Fault::Freeze => {
                signal(replica, "STOP").await;
                sleep(LEASE.mul_f64(1.5 * dice.f64())).await;
                signal(replica, "CONT").await;
            }
            Fault::CutDatabase => {
                let cut = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE application_name = $1";
                admin.execute(cut, &[&*name]).await.unwrap();
            }
            Fault::ModelDown => seen.lock().unwrap().refusals_left = dice.u32(1..3),
        }
    }
    eventually(async || (delivered().len() == known.len()).then_some(())).await;
    println!("{} messages through {struck:?}", known.len());

    let answers = Vec::from_iter(delivered().into_iter().map(|(number, endings)| {
        let ending = endings.first().filter(|_| endings.len() == 1);
        let text = ending.and_then(|it| it.strip_prefix("(Completed, false, None) "));
        let text = text.unwrap_or_else(|| panic!("message {number} has ended as {endings:?}"));
        text.rsplit('#').next().unwrap().parse::<usize>().unwrap()
    }));
    let paid = lines(&dir.join("effects"));
    for (number, answer) in answers.iter().enumerate() {
        let times = paid.iter().filter(|it| **it == number.to_string()).count();
        assert_eq!(times, 1, "{}", seen.lock().unwrap().requests[*answer].1.json());
    }
    assert_nothing_lost(&seen.lock().unwrap().requests, &answers, &known);
}

/// `answers` has, for each message, the position of the request whose answer was delivered.
fn assert_nothing_lost(
    requests: &[(u32, ModelRequest)],
    answers: &[usize],
    known: &[BTreeSet<u32>],
) {
    let messages = |request: &ModelRequest| -> Vec<Value> {
        request.json()["messages"].as_array().unwrap()[1..].to_vec()
    };
    for (number, request) in requests {
        let said = (number % CONVERSATIONS..=*number).step_by(CONVERSATIONS as usize);
        assert_eq!(request.user_texts(), Vec::from_iter(said.map(|it| it.to_string())));
        let system = request.system();
        for note in &known[*number as usize] {
            let is_shown = system.contains(&format!("[note {note}]"));
            assert_eq!(is_shown, note % 2 == number % 2, "note {note} with message {number}");
        }
        if let Some(before) = number.checked_sub(CONVERSATIONS) {
            let answer = answers[before as usize];
            let (earlier, now) = (messages(&requests[answer].1), messages(request));
            assert_eq!(now[..earlier.len()], earlier, "message {number}");
            assert_eq!(now[earlier.len()]["content"], format!("#{answer}"), "message {number}");
        }
    }
}
