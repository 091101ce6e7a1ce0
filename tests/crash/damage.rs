//! Files in the state directory that aren't as the crate left them.

use std::{fs, os::unix::fs::symlink, path::Path};

use letta_agent::{
    CallStatus, Decision, Error, ErrorKind, Input, Outcome, Permission, Result, RunOptions,
    Runtime, Status, testing::TestServer,
};

use crate::{
    common::{files::files_below, *},
    rig::{Kind, Rig, in_host, job},
};

async fn send(runtime: &Runtime, text: &str) -> Result<Outcome> {
    let agent = runtime.open_for(define("desk").build()?, "main").await?;
    let turn = agent.conversation("main").await?.send(Input::text(text).key(text)).await?;
    Ok(within(turn.outcome()).await)
}

fn damaged(good: &str) -> [(Vec<u8>, ErrorKind); 6] {
    let newer = good.replacen("\"v\":2", "\"v\":3", 1);
    [
        (Vec::new(), ErrorKind::Corrupt),
        (good[..20].into(), ErrorKind::Corrupt),
        (format!("{}\n{good}", &good[..20]).into(), ErrorKind::Corrupt),
        (b"\xff\xfe\0\n".into(), ErrorKind::Corrupt),
        ("{\"v\":1,\"data\":[]}\n".into(), ErrorKind::Corrupt),
        (newer.into(), ErrorKind::NewerFormat),
    ]
}

/// Damages the file in each way, and leaves it as it was.
async fn assert_refused(file: &Path, refusal: impl AsyncFn() -> Error) {
    let good = fs::read_to_string(file).unwrap();
    let named = async || {
        let error = refusal().await;
        assert!(error.to_string().contains(file.to_str().unwrap()), "{error}");
        error
    };
    for (bytes, kind) in damaged(&good) {
        fs::write(file, &bytes).unwrap();
        assert_eq!(named().await.kind(), kind, "{file:?}");
        assert_eq!(fs::read(file).unwrap(), bytes);
    }
    let outside = tempfile::NamedTempFile::new().unwrap();
    fs::write(&outside, &good).unwrap();
    fs::remove_file(file).and_then(|()| symlink(&outside, file)).unwrap();
    assert!(named().await.to_string().contains("is a symlink"));
    assert_eq!(fs::read_to_string(&outside).unwrap(), good);
    fs::remove_file(file).and_then(|()| fs::write(file, good)).unwrap();
}

#[tokio::test]
#[ignore = "slow"]
async fn a_damaged_record_is_named_and_left_alone_and_a_torn_last_entry_is_dropped() {
    let mut rig = Rig::start(Kind::Remote).await;
    let done = rig.host.finish(&job("main", "pay first")).await;
    drop(rig.park(&job("main", "pay second"), in_host(&["after append", "tool_result"])).await);
    rig.host.kill().await;
    // The store remembers what it has read, so each look at the files takes a new runtime.
    let send = async |text: &str| {
        let runtime = rig.successor().start().await.unwrap();
        let sent = send(&runtime, text).await;
        runtime.shutdown().await.and(sent)
    };
    let records = rig.config.dir.join("state/records");
    let outside = rig.config.dir.join("outside");
    let asked = rig.model.requests().len();

    let check = async |table: &str| {
        let file = files_below(&records.join(table)).remove(0);
        let refusal = async || match table {
            "unfinished" => {
                let runtime = rig.successor().start().await.unwrap();
                let listed = runtime.unfinished_turns().await;
                runtime.shutdown().await.and(listed).unwrap_err()
            }
            _ => send("pay first").await.unwrap_err(),
        };
        assert_refused(&file, refusal).await;
        file
    };
    check("agents").await;
    check("conversations").await;
    let journal = check("pending").await;
    let whole = fs::read_to_string(&journal).unwrap();

    // The power went while the call's result was being written.
    fs::write(&journal, &whole[..whole.len() - 30]).unwrap();
    let torn = send("pay second").await.unwrap();
    assert_eq!((torn.status, statuses(&torn)), (Status::Interrupted, vec![CallStatus::Unknown]));
    check("unfinished").await;
    let is_torn =
        |file: &std::path::PathBuf| fs::read_to_string(file).unwrap().contains("pay second");
    let outcomes = files_below(&records.join("turns"));
    fs::remove_file(outcomes.into_iter().find(is_torn).unwrap()).unwrap();
    check("turns").await;

    // Nor is a directory followed, for reading or for writing.
    let pending = records.join("pending");
    fs::rename(&pending, &outside).and_then(|()| symlink(&outside, &pending)).unwrap();
    assert!(send("new").await.unwrap_err().to_string().contains("is a symlink"));
    assert!(files_below(&outside).is_empty());
    fs::remove_file(&pending).unwrap();

    assert_eq!(rig.model.requests().len(), asked);
    assert_eq!(send("pay first").await.unwrap(), done);
    assert_eq!(send("new").await.unwrap().text, "ok");
}

#[tokio::test]
#[ignore = "slow"]
async fn a_damaged_approval_decision_or_run_is_named_and_repeats_nothing() {
    let (model, server) = (model().await, TestServer::start().await.unwrap());
    let (dir, ledger) = (tempfile::tempdir().unwrap(), Ledger::default());
    let builder = Runtime::builder("damage")
        .server(server.remote().without_gateway())
        .provider(model.provider());
    let desk = define("desk").tool(ledger.tool(), Permission::Defer).build().unwrap();
    // A run that parks a call, and then the approval of that call.
    let work = async |approves: bool| {
        let runtime = builder.clone().state_dir(dir.path()).start().await.unwrap();
        let worked = within(async {
            let agent = runtime.open(desk.clone()).await?;
            let (task, once) = (Input::text("Pay").key("job"), RunOptions::new().max_rounds(1));
            let chat = agent.conversation("main").await?;
            let run = chat.run_until(task, once, |_| async { Ok(Vec::new()) }).await?;
            let id = run.rounds[0].tool_calls[0].approval_id.as_ref().unwrap();
            if approves {
                agent.resolve(id, Decision::approved_by("the manager")).await?.text().await?;
            }
            Ok(())
        });
        let worked = worked.await;
        runtime.shutdown().await.and(worked)
    };
    let check = async |table: &str| {
        let file = files_below(&dir.path().join("records").join(table)).remove(0);
        assert_refused(&file, async || work(true).await.unwrap_err()).await;
    };
    model.push([pay(5)]);
    work(false).await.unwrap();
    check("runs").await;
    check("approvals").await;
    assert!(ledger.cents().is_empty());

    work(true).await.unwrap();
    check("decisions").await;
    work(true).await.unwrap();
    assert_eq!((ledger.cents(), model.requests().len()), (vec![5], 3));
}
