//! The migration from format version 1, on the fixture with every kind of record.

use std::{
    collections::BTreeMap,
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicIsize, Ordering::SeqCst},
    },
    time::Duration,
};

use letta_agent::{
    Acquired, Error, ErrorKind, Result, RuntimeBuilder, StateStore, WorkKind,
    testing::{TestServer, local_server},
};
use serde_json::{Value, json};

use super::{
    store::{Hook, Hooked, Write},
    *,
};

type Records = BTreeMap<String, Vec<String>>;

/// As a kill does, it lets no write through after a step. Each write has one before it and one
/// after. At the latest it strikes once the migration has ended, so that no work begins.
#[derive(Debug)]
struct Cut(AtomicIsize);

impl Hook for Cut {
    async fn around(&self, write: Write, make: impl Future<Output = Result<()>>) -> Result<()> {
        let step = |is_last| match self.0.fetch_sub(1, SeqCst) <= 0 || is_last {
            true => Err(Error::new(ErrorKind::Store, "cut off")),
            false => Ok(()),
        };
        step(false)?;
        make.await?;
        step(write.key == "format")
    }
}

async fn read_all(store: &dyn StateStore) -> Records {
    let mut records = Records::new();
    for key in store.list("").await.unwrap() {
        // The format's record holds a random id.
        let entries = store.get(&key).await.unwrap().unwrap();
        records.insert(key.clone(), if key == "format" { Vec::new() } else { entries });
    }
    records
}

/// Only records of one entry can differ.
async fn make_equal(store: &dyn StateStore, wanted: &Records) {
    let Ok(Acquired::Granted(lease)) =
        store.acquire("test", "test", Duration::from_secs(600)).await
    else {
        panic!("the lease is free")
    };
    let now = read_all(store).await;
    for key in now.keys().filter(|key| !wanted.contains_key(*key)) {
        store.delete(&lease, key).await.unwrap();
    }
    for (key, entries) in wanted.iter().filter(|(key, entries)| now.get(*key) != Some(entries)) {
        store.put(&lease, key, &entries[0]).await.unwrap();
    }
    store.release(&lease).await.unwrap();
}

/// What became of the fixture's parked call just before its host died.
#[derive(Clone, Copy, PartialEq)]
pub enum Parked {
    Approved,
    Expired,
}

fn amend(records: &mut Records, fate: Parked) {
    let (key, entries) = records.iter().find(|(key, _)| key.starts_with("approvals/")).unwrap();
    let mut parked = serde_json::from_str::<Value>(&entries[0]).unwrap()["data"].take();
    let (key, data) = match fate {
        Parked::Approved => (
            format!("decisions/desk/{}", parked["id"].as_str().unwrap()),
            json!({"parked": parked, "approved": true, "by": "Dana", "time": parked["time"]}),
        ),
        Parked::Expired => {
            parked["expires"] = "2020-01-01T00:00:00Z".into();
            (key.clone(), parked)
        }
    };
    records.insert(key, vec![json!({"v": 1, "data": data}).to_string()]);
}

/// Cuts the migration off at each step. The next one must leave the same records as if there had
/// been no cut, and opening the agents must then be enough for their work to go on.
pub async fn assert_survives_any_cut(
    dir: &Path,
    store: Arc<dyn StateStore>,
    builder: RuntimeBuilder,
    fate: Parked,
) {
    let (model, ledger, server) = (model().await, Ledger::default(), local_server().await.unwrap());
    let builder = builder.state_dir(dir).key_retention(Duration::MAX);
    // A start that fails has no use for its server, so these share one that is running already.
    let running = TestServer::start().await.unwrap();
    let failing = builder.clone().server(running.remote());
    let builder =
        builder.provider(model.provider()).server(server.clone()).add_server("second", server);
    let migrate = async |steps: isize| {
        let (files, leases_expire) = (store.clone(), store.leases_expire());
        let cut = Hooked { files, leases_expire, hook: Cut(steps.into()) };
        let error = failing.clone().state_store(cut).start().await.unwrap_err();
        assert_error(&error, ErrorKind::Store, "cut off");
        read_all(&*store).await
    };
    let mut before = read_all(&*store).await;
    amend(&mut before, fate);
    make_equal(&*store, &before).await;
    let whole = migrate(isize::MAX).await;
    for (key, entries) in &before {
        let parse = |line: &str| serde_json::from_str::<Value>(line).unwrap();
        match key.starts_with("agents/") {
            // That is what makes an older release refuse the agent.
            true => assert_eq!(parse(&whole[key][0])["v"], 2),
            false => assert_eq!(whole[key], *entries, "{key}"),
        }
    }

    for step in 0.. {
        make_equal(&*store, &before).await;
        let mut left = migrate(step).await;
        let has_ended = left.contains_key("format");
        if !has_ended {
            left = migrate(isize::MAX).await;
        }
        assert_eq!(left, whole, "step {step}");
        if has_ended {
            assert_eq!(step, 11, "two agents, three alarms and the format's record");
            break;
        }
    }

    let runtime = builder.state_store(store.clone()).start().await.unwrap();
    drop(runtime.open(every_record::desk(&ledger)).await.unwrap());
    drop(runtime.open_for(every_record::clerk(&ledger), "ann").await.unwrap());
    eventually(async || store.list("due/open_agents/").await.unwrap().is_empty().then_some(()))
        .await;
    let open = eventually(async || {
        let open = runtime.open_work(None, 100).await.unwrap().items;
        let is_over = |kind| ![WorkKind::Running, WorkKind::Parked].contains(&kind);
        open.iter().all(|work| is_over(work.kind)).then_some(open)
    });
    assert!(open.await.iter().any(|work| work.id == "next"), "an inbox waits to be served");
    let told = if fate == Parked::Approved { "refunded 2" } else { "expired" };
    let requests = model.requests();
    assert!(requests.iter().any(|request| request.reminders().contains(told)));
    assert!(requests.iter().any(|request| request.mentions("paid 9")));
    assert_eq!((requests.len(), ledger.cents()), (2, vec![]));
    runtime.shutdown().await.unwrap();
}
