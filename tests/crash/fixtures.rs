//! State that format version 1 wrote must open for ever. The fixtures are never regenerated.

use std::{fs, path::Path, time::Duration};

use letta_agent::{
    AgentDefinition, CallStatus, Decision, Image, Input, Permission, Runtime, Status, Tool,
    testing::{ScriptedModel, TestServer},
};
use serde_json::{Value, json};

use crate::{
    common::{files::*, *},
    rig::create,
};

fn desk(pay: Tool) -> AgentDefinition {
    let refund = Tool::new("refund", "Refund", |_: Payment, _| async { Ok("refunded") });
    define("desk").tool(pay, Permission::Allow).tool(refund, Permission::Defer).build().unwrap()
}

fn first_input() -> Input {
    Input::text("Pay five").with_image(Image::from_base64(PIXEL).unwrap()).key("paid")
}

fn records(dir: &Path, table: &str) -> Vec<Value> {
    let read = |file| serde_json::from_slice::<Value>(&fs::read(file).unwrap()).unwrap();
    let files = files_below(&dir.join("records").join(table));
    files.into_iter().map(|file| read(file)["data"].take()).collect()
}

/// Letta's own files are no part of the format, so this server gets stand-ins and the copy their ids.
async fn point_at_stand_ins(dir: &Path, runtime: &Runtime) {
    let mut ids = Vec::new();
    for mut agent in records(dir, "agents") {
        let body = json!({"name": "desk", "model": ScriptedModel::MODEL});
        let (old, new) = (agent["letta_id"].take(), create(runtime, "agent", body).await);
        for head in records(dir, "conversations").iter().filter(|head| head["letta_agent"] == old) {
            let id = create(runtime, "conversation", json!({"agent_id": new})).await;
            ids.push((head["letta_id"].to_string(), id));
        }
        ids.push((old.to_string(), new));
    }
    for file in files_below(dir) {
        // Marked first, since an old id can be another's new one.
        let text = ids.iter().fold(fs::read_to_string(&file).unwrap(), |text, (old, new)| {
            text.replace(old, &format!("\"\0{new}\""))
        });
        fs::write(file, text.replace('\0', "")).unwrap();
    }
}

#[tokio::test]
async fn state_of_format_version_1_opens() {
    let (model, server, ledger) =
        (model().await, TestServer::start().await.unwrap(), Ledger::default());
    let (dir, scratch) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    let builder = Runtime::builder("fixtures")
        .server(server.remote().without_gateway())
        .provider(model.provider());
    copy_tree(&Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/v1"), dir.path());
    let helper = builder.clone().state_dir(scratch.path()).start().await.unwrap();
    point_at_stand_ins(dir.path(), &helper).await;
    helper.shutdown().await.unwrap();

    let runtime = builder.state_dir(dir.path()).key_retention(Duration::MAX).start().await.unwrap();
    let unfinished = runtime.unfinished_turns().await.unwrap();
    let listed: Vec<_> = unfinished.iter().map(|turn| (&*turn.origin.turn, turn.sent)).collect();
    assert_eq!(listed, [("cut-off", true), ("running", true), ("queued", false)]);
    assert_eq!(unfinished[2].origin.context, json!({"user": "customer-42"}));

    let agent = runtime.open(desk(ledger.tool())).await.unwrap();
    let main = agent.conversation("main").await.unwrap();
    let paid = run(&main, first_input()).await;
    assert_eq!((paid.status, paid.text.as_str()), (Status::Completed, "Paid."));
    assert_eq!(paid.tool_calls[0].output.as_deref(), Some("paid 5"));
    let transcript = main.transcript().await.unwrap().unwrap();
    assert_eq!(transcript.turns.len(), 4);
    assert_eq!(transcript.turns[0].messages[1], paid.message);
    let running = agent.conversation("running").await.unwrap().turn("running").await.unwrap();
    let recovered = running.unwrap().outcome().await;
    assert_eq!(statuses(&recovered), [CallStatus::Succeeded, CallStatus::Unknown]);

    let parked = main.turn("refund-1").await.unwrap().unwrap().outcome().await;
    let decided = parked.tool_calls[0].approval_id.as_ref().unwrap();
    let repeat = agent.resolve(decided, Decision::denied_by("auditor")).await.unwrap();
    assert_eq!(repeat.text().await.unwrap(), "Refunded.");
    assert!(model.requests().is_empty());
    let pending = agent.pending_approvals().await.unwrap();
    assert_eq!(pending.len(), 1);
    let follow_up = agent.resolve(&pending[0].id, Decision::approved_by("manager")).await.unwrap();
    assert_eq!(statuses(&within(follow_up.outcome()).await), [CallStatus::Succeeded]);

    // The unknown call is remembered, and with nobody to approve it, its repeat is denied.
    model.push([pay(13)]);
    let repeated = run(&agent.conversation("cut").await.unwrap(), "Go on").await;
    assert_eq!((statuses(&repeated), ledger.cents()), (vec![CallStatus::Denied], vec![]));
    assert!(last_request(&model).reminders().contains("its effect is unknown"));

    for key in ["intended", "copy"] {
        agent.conversation(key).await.unwrap();
    }
    let known = records(dir.path(), "agents");
    for (tenant, is_known) in [("customer-42", true), ("customer-43", false)] {
        let agent = runtime.open_for(desk(ledger.tool()), tenant).await.unwrap();
        assert_eq!(known.iter().any(|known| known["letta_id"] == agent.letta_id()), is_known);
    }
    runtime.shutdown().await.unwrap();
    assert!(files_below(&dir.path().join("records/pending")).is_empty());
}
