//! Messages to many tenants, through outages of each kind and random kills, under default limits.
//!
//! The whole matrix has 500 messages to 20 tenants. On a database, two hosts are at work.

use std::{
    collections::BTreeMap,
    fs,
    path::PathBuf,
    process::Stdio,
    sync::{Arc, Mutex},
    time::Duration,
};

use letta_agent::{
    Audit, Delivery, Gateway, Input, Permission, Provider, Runtime, Server, Tool, ToolContext,
    testing::{ModelRequest, Reply, ScriptedModel, TestServer},
};
use serde::{Deserialize, Serialize};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    process::{Child, Command},
};

use crate::{
    common::{Payment, define, eventually, front, matrix, pay},
    kills::{Database, note},
};

const CONFIG_VARIABLE: &str = "LETTA_AGENT_TEST_SOAK_HOST";
const TOKEN: &str = "the token of the soak's gateway";
const OUTAGES: [Outage; 5] = [
    Outage::Status(429, "Rate limit reached"),
    Outage::Status(401, "Incorrect API key provided"),
    Outage::Status(400, "Your credit balance is too low"),
    Outage::Status(503, "Overloaded"),
    Outage::Unreachable,
];

#[derive(Clone, Copy)]
enum Outage {
    Status(u16, &'static str),
    Unreachable,
}

#[derive(Serialize, Deserialize)]
struct Config {
    letta: (String, String),
    model_url: String,
    gateway_url: String,
    dir: PathBuf,
    database: Database,
    tenants: u32,
    messages: u32,
}

/// Each message is a number, and the model pays as many cents.
fn script(request: &ModelRequest) -> Reply {
    let said = request.user_texts();
    let Some(cents) = said
        .last()
        .filter(|_| said.iter().map(|it| it.parse::<u32>().ok()).is_sorted_by(|a, b| a < b))
    else {
        return Reply::refusal(format!("The messages are out of order, or repeated: {said:?}"));
    };
    match request.mentions(&format!("paid {cents}.")) {
        true => Reply::text(format!("Done {cents}")),
        false => pay(cents.parse().unwrap()),
    }
}

/// The model's URL by a way that closes each request's connection while the model is unreachable.
async fn relay_to(model: &ScriptedModel, outage: Arc<Mutex<(u32, Outage)>>) -> String {
    let address = front::origin_of(model).replace("http://", "");
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}/v1", listener.local_addr().unwrap());
    tokio::spawn(async move {
        while let Ok((mut client, _)) = listener.accept().await {
            let (mut server, outage) =
                (TcpStream::connect(&address).await.unwrap(), outage.clone());
            tokio::spawn(async move {
                let ((mut requests, mut to_client), (mut replies, mut to_server)) =
                    (client.split(), server.split());
                let forward = async {
                    let mut bytes = vec![0; 1 << 16];
                    while let Ok(count @ 1..) = requests.read(&mut bytes).await {
                        if let (left @ 1.., Outage::Unreachable) = &mut *outage.lock().unwrap() {
                            return *left -= 1;
                        }
                        let _ = to_server.write_all(&bytes[..count]).await;
                    }
                };
                tokio::select! {
                    () = forward => {}
                    _ = tokio::io::copy(&mut replies, &mut to_client) => {}
                }
            });
        }
    });
    url
}

/// Offers every message, as a sender does that repeats itself, and serves until it is killed.
async fn be_host(config: Config) {
    let Config { letta, model_url, gateway_url, dir, database, tenants, messages } = config;
    let builder =
        Runtime::builder("host").audit(Audit::off()).server(Server::remote(letta.0).token(letta.1));
    let builder = builder
        .provider(Provider::openai_compatible(model_url).through_gateway(gateway_url, TOKEN));
    let builder = match database {
        #[cfg(feature = "postgres")]
        Some((url, schema)) => {
            let store = letta_agent::postgres::PostgresStore::builder(url)
                .schema(schema)
                .connect()
                .await
                .unwrap();
            let builder = builder
                .lease_ttl(Duration::from_secs(5))
                .state_dir(dir.join(std::process::id().to_string()));
            builder.state_store(store.clone()).transcript_store(store)
        }
        _ => builder.state_dir(dir.join("state")),
    };
    let runtime = builder.start().await.unwrap();
    let (effects, delivered) = (dir.join("effects"), dir.join("delivered"));
    let act = async |effects: PathBuf, payment: Payment, cx: ToolContext| {
        note(&effects, &format!("{} {}", payment.cents, cx.idempotency_key()));
        Ok(format!("paid {}.", payment.cents))
    };
    let tool = Tool::with_state("pay", "Pay", effects.clone(), act).timeout(Duration::from_secs(5));
    let tool = tool.reconcile(move |payment: Payment, cx: ToolContext| {
        let line = format!("{} {}\n", payment.cents, cx.idempotency_key());
        let has_paid = fs::read_to_string(&effects).unwrap_or_default().contains(&line);
        std::future::ready(Ok(has_paid.then(|| format!("paid {}.", payment.cents))))
    });
    let consume = move |Delivery { origin, outcome, .. }| {
        let tenant = origin.tenant.unwrap();
        note(
            &delivered,
            &format!("{tenant} {} {:?} {:?}", origin.turn, outcome.status, outcome.error),
        );
        async { Ok(()) }
    };
    runtime.outbox("replies").unwrap().consume(consume).await.unwrap();
    runtime.serve(define("desk").tool(tool, Permission::Allow).build().unwrap()).await.unwrap();
    for number in 0..messages {
        let inbox = runtime.inbox("desk", Some(&(number % tenants).to_string()), "main").unwrap();
        while inbox.send(Input::text(number.to_string()).key(number.to_string())).await.is_err() {}
    }
    std::future::pending().await
}

/// `test` is the caller's name, by which a host runs it again. `database` also gives its guard.
pub async fn run<T>(test: &str, database: impl AsyncFnOnce() -> (T, Database)) {
    if let Ok(config) = std::env::var(CONFIG_VARIABLE) {
        return be_host(serde_json::from_str(&config).unwrap()).await;
    }
    let (tenants, messages, faults) = if matrix::is_whole() { (20, 500, 10) } else { (2, 20, 2) };
    // The outage, with how many more requests it refuses.
    let outage = Arc::new(Mutex::new((0, OUTAGES[0])));
    let current = outage.clone();
    let model = ScriptedModel::start(move |request| match &mut *current.lock().unwrap() {
        (left @ 1.., Outage::Status(status, words)) => {
            *left -= 1;
            Reply::error(*status, *words)
        }
        _ => script(request),
    });
    let (model, letta, dir) =
        (model.await.unwrap(), TestServer::start().await.unwrap(), tempfile::tempdir().unwrap());
    let relay = relay_to(&model, outage.clone()).await;
    let provider = Provider::openai_compatible(&relay);
    let gateway = Gateway::start(([127, 0, 0, 1], 0).into(), TOKEN, [provider]).await.unwrap();
    let (_guard, database) = database().await;
    let host_count = if database.is_some() { 2 } else { 1 };
    let config = Config {
        letta: (letta.url().to_owned(), letta.token().to_owned()),
        model_url: relay,
        gateway_url: gateway.url().to_owned(),
        dir: dir.path().to_owned(),
        database,
        tenants,
        messages,
    };
    let spawn = || -> Child {
        let mut host = Command::new(std::env::current_exe().unwrap());
        host.args([test, "--exact", "--include-ignored", "--nocapture"])
            .env(CONFIG_VARIABLE, serde_json::to_string(&config).unwrap());
        host.stdout(Stdio::null()).kill_on_drop(true).spawn().unwrap()
    };
    let lines = |name| {
        Vec::from_iter(
            fs::read_to_string(dir.path().join(name))
                .unwrap_or_default()
                .lines()
                .map(str::to_owned),
        )
    };
    // Each tenant's deliveries, without the repeats that a kill brings.
    let delivered = || {
        let mut by_tenant = BTreeMap::<u32, Vec<String>>::new();
        for line in lines("delivered") {
            let (tenant, rest) = line.split_once(' ').unwrap();
            by_tenant.entry(tenant.parse().unwrap()).or_default().push(rest.to_owned());
        }
        by_tenant.values_mut().for_each(Vec::dedup);
        by_tenant
    };
    let until_delivered = async |count: u32| {
        eventually(async || {
            (delivered().values().flatten().count() >= count as usize).then_some(())
        })
        .await
    };

    let (mut hosts, mut dice) =
        (Vec::from_iter((0..host_count).map(|_| spawn())), fastrand::Rng::with_seed(1));
    let stretch = messages / (faults + 1);
    for fault in 0..faults {
        until_delivered(fault * stretch + dice.u32(1..stretch / 2)).await;
        *outage.lock().unwrap() = (dice.u32(1..=3), OUTAGES[(fault as usize + 3) % OUTAGES.len()]);
        until_delivered(fault * stretch + dice.u32(stretch / 2..stretch)).await;
        let host = &mut hosts[dice.usize(..host_count)];
        host.kill().await.unwrap();
        *host = spawn();
    }
    until_delivered(messages).await;

    for (tenant, outcomes) in delivered() {
        let numbers = (tenant..messages).step_by(tenants as usize);
        assert_eq!(
            outcomes,
            Vec::from_iter(numbers.map(|number| format!("{number} Completed None")))
        );
    }
    let mut paid = Vec::from_iter(
        lines("effects").iter().map(|line| line.split_once(' ').unwrap().0.parse::<u32>().unwrap()),
    );
    paid.sort_unstable();
    assert_eq!(paid, Vec::from_iter(0..messages));
}
