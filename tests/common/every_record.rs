//! A service that crashed with every kind of record in its store, and starts again on this release.

use std::{collections::HashMap, fs, path::Path, time::Duration};

use letta_agent::{
    CallStatus, Decision, Delivery, Input, Permission, RunEnd, RunOptions, Runtime, RuntimeBuilder,
    Status, Tool, WorkKind,
    testing::{ScriptedModel, local_server},
};

use super::*;

pub fn desk(ledger: &Ledger) -> AgentDefinition {
    let refund = Tool::new("refund", "Refund", |it: Payment, _| async move {
        Ok(format!("refunded {}", it.cents))
    });
    let desk = define("desk").tool(ledger.tool(), Permission::Allow);
    desk.tool(refund, Permission::Defer).build().unwrap()
}

pub fn clerk(ledger: &Ledger) -> AgentDefinition {
    let export = Tool::new("export", "Export", |(), _| async { Ok("started") });
    let named = ledger.tool().once_per(|it: Payment| it.cents.to_string());
    let clerk = define("clerk").resume_after_crash().tool(named, Permission::Allow);
    clerk.tool(export.completes_later(None), Permission::Allow).build().unwrap()
}

pub async fn assert_opens_whole(dir: &Path, builder: RuntimeBuilder) {
    let (model, ledger, server) = (model().await, Ledger::default(), local_server().await.unwrap());
    let builder = builder.state_dir(dir).provider(model.provider()).key_retention(Duration::MAX);
    let runtime =
        builder.server(server.clone()).add_server("second", server).start().await.unwrap();
    let unfinished = runtime.unfinished_turns().await.unwrap();
    let listed: Vec<_> = unfinished.iter().map(|turn| (&*turn.origin.turn, turn.sent)).collect();
    assert_eq!(listed, [("interrupted", true), ("running", true), ("queued", false)]);

    let agent = runtime.open(desk(&ledger)).await.unwrap();
    assert_recorded(&agent).await;
    assert!(model.requests().is_empty());
    assert_goes_on(&agent, &model).await;
    for key in ["half-begun", "half-copied"] {
        let info = agent.conversation(key).await.unwrap().info().await.unwrap();
        assert_eq!(info.duplicates, [""; 0]);
    }
    let half_made = runtime.open_for(desk(&ledger), "half-made").await.unwrap();
    assert_eq!(half_made.duplicates(), [""; 0]);

    assert_waiting_work_is_finished(&runtime, &ledger).await;
    let tenant = runtime.open_for(clerk(&ledger), "ann").await.unwrap();
    let ids = fs::read_to_string(dir.join("ids")).unwrap();
    assert_eq!(format!("{} {}", agent.letta_id(), tenant.letta_id()), ids);
    assert_eq!([agent.server_name(), tenant.server_name()], [None, Some("second")]);
    // The turn that paid was rewound, and its effect is still known by its name.
    model.push([pay(7)]);
    let again = run(&tenant.conversation("edited").await.unwrap(), "Pay again").await;
    assert!(again.tool_calls[0].output.as_ref().unwrap().ends_with("paid 7"), "{again:?}");
    assert_eq!(last_request(&model).user_texts(), ["Hello", "Pay again"]);
    assert_eq!(ledger.cents(), [0; 0]);
    runtime.shutdown().await.unwrap();
}

/// What is there to read, with no request to the model.
async fn assert_recorded(agent: &Agent) {
    let outcome = async |conversation: &str, key: &str| {
        let turn = agent.conversation(conversation).await.unwrap().turn(key).await.unwrap();
        within(turn.unwrap().outcome()).await
    };
    assert!(agent.memory().read("likes.md").await.unwrap().contains("Likes green tea."));
    assert!(agent.memory().read("people/zoë.md").await.unwrap().contains("Zoë owes $5."));
    let (main, paid) = (agent.conversation("main").await.unwrap(), outcome("main", "paid").await);
    assert_eq!((&*paid.text, paid.tool_calls[0].output.as_deref()), ("Paid.", Some("paid 5")));
    let transcript = main.transcript().await.unwrap().unwrap();
    assert_eq!((transcript.turns.len(), &transcript.turns[0].messages[1]), (4, &paid.message));
    assert_eq!(main.info().await.unwrap().title.as_deref(), Some("Payments"));
    let copy = agent.conversation("copy").await.unwrap();
    assert!(copy.info().await.unwrap().archived);
    assert_eq!(copy.history().tail(10).await.unwrap()[0].text(), "Pay five");

    let decided = outcome("main", "decided").await.tool_calls.remove(0).approval_id.unwrap();
    let repeat = agent.resolve(&decided, Decision::denied_by("auditor")).await.unwrap();
    assert_eq!(repeat.text().await.unwrap(), "Refunded.");
    let (task, options) = (Input::text("Fix it").key("job"), RunOptions::new().max_rounds(3));
    let work = agent.conversation("work").await.unwrap();
    let job = work.run_until(task, options, |_| async { Err("it is checked already".into()) });
    let job = job.await.unwrap();
    assert_eq!((job.end, job.rounds.len()), (RunEnd::Complete, 2));
    assert_eq!(outcome("stopped", "interrupted").await.status, Status::Interrupted);
    assert_eq!(statuses(&outcome("cut", "running").await), [CallStatus::Unknown]);
}

/// Letta still has each conversation, and the memory.
async fn assert_goes_on(agent: &Agent, model: &ScriptedModel) {
    let cut = agent.conversation("cut").await.unwrap();
    let queued = run(&cut, Input::text("And then").key("queued")).await;
    assert_eq!((queued.text.as_str(), queued.rebuilt), ("ok", false));
    assert_eq!(last_request(model).user_texts(), ["Pay thirteen", "And then"]);
    assert!(!run(&agent.conversation("long").await.unwrap(), "Who am I?").await.rebuilt);
    assert!(last_request(model).mentions("Ann of Lyon."));

    let parked = agent.pending_approvals().await.unwrap().remove(0);
    let follow_up = agent.resolve(&parked.id, Decision::approved_by("manager")).await.unwrap();
    let follow_up = within(follow_up.outcome()).await;
    assert_eq!(follow_up.tool_calls[0].output.as_deref(), Some("refunded 2"));
    let request = last_request(model);
    assert!(["Pay five", "Refund one", "Refund two"].iter().all(|text| request.mentions(text)));
    assert!(request.system().contains("Likes green tea."));
    assert_eq!(model.requests().len(), 3);
}

async fn assert_waiting_work_is_finished(runtime: &Runtime, ledger: &Ledger) {
    let open_work = async || runtime.open_work(None, 100).await.unwrap().items;
    let open = open_work().await;
    let of_kind = |kind| open.iter().filter(move |work| work.kind == kind);
    let undelivered = of_kind(WorkKind::Undelivered).next().unwrap();
    assert_eq!(undelivered.error.as_deref(), Some("410 Gone"));
    let started = of_kind(WorkKind::Started).next().unwrap();
    assert_eq!(runtime.complete(&started.id, Ok("orders.csv".into())).await, Ok(true));
    let inbox = |key| runtime.inbox("clerk", Some("ann"), key).unwrap();
    assert_eq!(inbox("mail").withdraw("later").await, Ok(true));
    assert_eq!(inbox("digest").unschedule("leap").await, Ok(true));

    let (sender, mut deliveries) = tokio::sync::mpsc::unbounded_channel::<Delivery>();
    let consume = move |delivery| std::future::ready(sender.send(delivery).map_err(Into::into));
    runtime.outbox("replies").unwrap().consume(consume).await.unwrap();
    runtime.serve(clerk(ledger)).await.unwrap();
    let mut ended = HashMap::new();
    while !["export", "completion", "taken", "next"].iter().all(|key| ended.contains_key(*key)) {
        let Delivery { origin, outcome, .. } = within(deliveries.recv()).await.unwrap();
        assert!(origin.agent == "desk" || outcome.status == Status::Completed, "{outcome:?}");
        ended.insert(outcome.key.split(':').next().unwrap().to_owned(), outcome);
    }
    assert_eq!(ended["taken"].tool_calls[0].output.as_deref(), Some("paid 9"));
    eventually(async || open_work().await.is_empty().then_some(())).await;
}
