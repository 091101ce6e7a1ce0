//! A service of release 0.1.0 that crashed, and starts again on this release with a second server.

use std::{fs, path::Path, process::Command, time::Duration};

use letta_agent::{
    CallStatus, Decision, Input, Permission, RunEnd, RunOptions, RuntimeBuilder, Status, Tool,
    testing::local_server,
};
use tempfile::TempDir;

use super::*;

pub fn unpack(name: &str) -> TempDir {
    let dir = tempfile::tempdir().unwrap();
    let archive = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(name);
    let mut tar = Command::new("tar");
    assert!(tar.arg("-xzf").arg(archive).arg("-C").arg(dir.path()).status().unwrap().success());
    dir
}

pub async fn assert_opens_whole(dir: &Path, builder: RuntimeBuilder) {
    let (model, ledger, server) = (model().await, Ledger::default(), local_server().await.unwrap());
    let builder = builder.state_dir(dir).provider(model.provider()).key_retention(Duration::MAX);
    let builder = builder.server(server.clone()).add_server("second", server);
    let runtime = builder.start().await.unwrap();
    let unfinished = runtime.unfinished_turns().await.unwrap();
    let listed: Vec<_> = unfinished.iter().map(|turn| (&*turn.origin.turn, turn.sent)).collect();
    assert_eq!(listed, [("running", true), ("queued", false)]);

    let refund = Tool::new("refund", "Refund", |_: Payment, _| async { Ok("refunded") });
    let desk = define("desk").tool(ledger.tool(), Permission::Allow);
    let desk = desk.tool(refund, Permission::Defer).build().unwrap();
    let agent = runtime.open(desk.clone()).await.unwrap();
    let tenant = runtime.open_for(desk, "customer-42").await.unwrap();
    let ids = fs::read_to_string(dir.join("ids")).unwrap();
    assert_eq!(format!("{} {}", agent.letta_id(), tenant.letta_id()), ids);
    assert_eq!([agent.server_name(), tenant.server_name()], [None; 2]);
    assert!(agent.memory().read("likes.md").await.unwrap().contains("Likes green tea."));

    let main = agent.conversation("main").await.unwrap();
    let paid = run(&main, Input::text("Pay five").key("paid")).await;
    assert_eq!(
        (paid.text.as_str(), paid.tool_calls[0].output.as_deref()),
        ("Paid.", Some("paid 5"))
    );
    let transcript = main.transcript().await.unwrap().unwrap();
    assert_eq!((transcript.turns.len(), &transcript.turns[0].messages[1]), (2, &paid.message));
    let (task, options) = (Input::text("Fix it").key("job"), RunOptions::new().max_rounds(3));
    let work = tenant.conversation("work").await.unwrap();
    let job = work.run_until(task, options, |_| async { Err("it is checked already".into()) });
    let job = job.await.unwrap();
    assert_eq!((job.end, job.rounds.len()), (RunEnd::Complete, 2));
    let cut = agent.conversation("cut").await.unwrap();
    let running = run(&cut, Input::text("Pay thirteen").key("running")).await;
    assert_eq!(
        (running.status, statuses(&running)),
        (Status::Interrupted, vec![CallStatus::Unknown])
    );
    assert!(model.requests().is_empty());

    // Letta has its history still, and the input that it would replay is not run again.
    let queued = run(&cut, Input::text("And then").key("queued")).await;
    assert_eq!((queued.text.as_str(), queued.rebuilt), ("ok", false));
    assert_eq!(last_request(&model).user_texts(), ["Pay thirteen", "And then"]);
    let parked = agent.pending_approvals().await.unwrap().remove(0);
    let follow_up = agent.resolve(&parked.id, Decision::approved_by("manager")).await.unwrap();
    assert_eq!(statuses(&within(follow_up.outcome()).await), [CallStatus::Succeeded]);
    assert_eq!(last_request(&model).user_texts(), ["Pay five", "Refund it"]);
    assert!(last_request(&model).system().contains("Likes green tea."));
    assert_eq!((model.requests().len(), ledger.cents()), (2, vec![]));
    runtime.shutdown().await.unwrap();
}
