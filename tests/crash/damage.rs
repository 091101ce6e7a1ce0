//! Files in the state directory that aren't as the crate left them.

use std::{fs, os::unix::fs::symlink};

use letta_agent::{CallStatus, ErrorKind, Input, Outcome, Result, Runtime, Status};

use crate::{
    common::{define, files::files_below, statuses, within},
    rig::{Kind, Rig, in_host, job},
};

async fn send(runtime: &Runtime, text: &str) -> Result<Outcome> {
    let agent = runtime.open_for(define("desk").build()?, "main").await?;
    let turn = agent.conversation("main").await?.send(Input::text(text).key(text)).await?;
    Ok(within(turn.outcome()).await)
}

fn damaged(good: &str) -> [(Vec<u8>, ErrorKind); 6] {
    let newer = good.replacen("\"v\":1", "\"v\":2", 1);
    [
        (Vec::new(), ErrorKind::Corrupt),
        (good[..20].into(), ErrorKind::Corrupt),
        (format!("{}\n{good}", &good[..20]).into(), ErrorKind::Corrupt),
        (b"\xff\xfe\0\n".into(), ErrorKind::Corrupt),
        ("{\"v\":1,\"data\":[]}\n".into(), ErrorKind::Corrupt),
        (newer.into(), ErrorKind::NewerFormat),
    ]
}

#[tokio::test]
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
        let good = fs::read_to_string(&file).unwrap();
        let refusal = async || {
            let error = match table {
                "unfinished" => {
                    let runtime = rig.successor().start().await.unwrap();
                    let listed = runtime.unfinished_turns().await;
                    runtime.shutdown().await.and(listed).unwrap_err()
                }
                _ => send("pay first").await.unwrap_err(),
            };
            assert!(error.to_string().contains(file.to_str().unwrap()), "{error}");
            error
        };
        for (bytes, kind) in damaged(&good) {
            fs::write(&file, &bytes).unwrap();
            assert_eq!(refusal().await.kind(), kind, "{table}");
            assert_eq!(fs::read(&file).unwrap(), bytes);
        }
        fs::write(&outside, &good).unwrap();
        fs::remove_file(&file).and_then(|()| symlink(&outside, &file)).unwrap();
        assert!(refusal().await.to_string().contains("is a symlink"));
        assert_eq!(fs::read_to_string(&outside).unwrap(), good);
        fs::rename(&outside, &file).unwrap();
        (file, good)
    };
    check("agents").await;
    check("conversations").await;
    let (journal, whole) = check("pending").await;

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
