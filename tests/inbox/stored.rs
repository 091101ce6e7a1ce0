//! Waiting work as it is on users' disks.

use std::{collections::HashMap, time::Duration};

use letta_agent::{
    Input, Permission, Runtime, Status, Tool,
    WorkKind::*,
    testing::{ModelRequest, Reply, ScriptedModel, local_server},
};

use crate::{Deliveries, common::*, inbox, open_work};

#[tokio::test]
async fn the_work_in_a_stored_state_directory_is_finished() {
    let (dir, ledger) = (upgrade::unpack("waiting/files.tar.gz"), Ledger::default());
    // The stored schedule recurs each minute, so one more of its turns can come at any point.
    let script = |request: &ModelRequest| match request.user_text() == "Pay again" {
        true if request.tool_results().is_empty() => pay(5),
        _ => Reply::text("ok"),
    };
    let (model, server) =
        (ScriptedModel::start(script).await.unwrap(), local_server().await.unwrap());
    let builder = Runtime::builder("test").state_dir(dir.path()).key_retention(Duration::MAX);
    let builder = builder.server(server.clone()).add_server("second", server);
    let runtime = builder.provider(model.provider()).start().await.unwrap();
    let open = open_work(&runtime).await;
    let count = |kind| open.iter().filter(|work| work.kind == kind).count();
    assert_eq!([Running, Started, Undelivered].map(count), [1; 3], "{open:?}");
    assert_eq!(count(Queued) + count(Scheduled), 4, "{open:?}");
    let started = open.iter().find(|work| work.kind == Started).unwrap();
    assert_eq!(runtime.complete(&started.id, Ok("orders.csv".into())).await, Ok(true));

    let export = Tool::new("export", "Export", |(), _| async { Ok("started") });
    let named = ledger.tool().once_per(|it: Payment| it.cents.to_string());
    let desk = define("desk").resume_after_crash().tool(named, Permission::Allow);
    let desk = desk.tool(export.completes_later(None), Permission::Allow).build().unwrap();
    let mut deliveries = Deliveries::of_consumer(&runtime, "replies").await;
    runtime.serve(desk.clone()).await.unwrap();
    let mut ended = HashMap::new();
    while ended.len() < 6 {
        let outcome = deliveries.next().await.outcome;
        assert_eq!(outcome.status, Status::Completed, "{outcome:?}");
        ended.insert(outcome.key.split(':').next().unwrap().to_owned(), outcome);
    }
    for key in ["export", "completion", "now", "soon", "schedule", "running"] {
        assert!(ended.contains_key(key), "{key}: {ended:?}");
    }
    assert_eq!(ended["running"].tool_calls[0].output.as_deref(), Some("paid 13"));
    assert_eq!(inbox(&runtime, "mail").withdraw("later").await, Ok(true));
    assert_eq!(inbox(&runtime, "digest").unschedule("digest").await, Ok(true));
    crate::until_open(&runtime, &[]).await;

    let agent = runtime.open_for(desk, "ann").await.unwrap();
    assert_eq!(agent.server_name(), Some("second"));
    let again = run(&agent.conversation("edited").await.unwrap(), Input::text("Pay again")).await;
    assert!(again.tool_calls[0].output.as_ref().unwrap().ends_with("paid 5"), "{again:?}");
    let asked = model.requests().into_iter().rfind(|request| request.mentions("Pay again"));
    assert_eq!(asked.unwrap().user_texts(), ["Hello", "Pay again"]);
    assert!(ledger.cents().is_empty());
    runtime.shutdown().await.unwrap();
}
