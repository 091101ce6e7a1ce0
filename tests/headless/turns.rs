use std::fs;

use futures::StreamExt;
use letta_agent::{
    CallStatus::{Denied, Refused, Succeeded},
    ErrorKind, Event, Input, Permission, RunEnd, RunOptions, Status,
    headless::PermissionMode,
    testing::Reply,
};
use serde_json::json;

use crate::{
    Rig,
    common::{Ledger, assert_error, last_request, next_prompt, pay, statuses, within},
    options,
    processes::bash,
    run,
};

fn edit(old: &str, new: &str) -> Reply {
    Reply::call("Edit", json!({"file_path": "a.txt", "old_string": old, "new_string": new}))
}

#[tokio::test]
async fn a_session_has_the_same_turns_as_a_conversation() {
    let (rig, ledger) = (Rig::start().await, Ledger::default());
    let session = rig.create(options().tool(ledger.tool(), Permission::Allow)).await;
    let model = &rig.model;
    assert!(session.id().starts_with("letta:agent-"), "{}", session.id());

    let calls = pay(5).and_call("pay", json!({"cents": "many"})).and_call("Agent", json!({}));
    model.push([calls.and_text("Paying."), Reply::new().and_reasoning("Hm").and_text("Paid.")]);
    let input = Input::text("Pay\u{2028}now").key("job-1");
    let mut turn = session.send(input.clone()).await.unwrap();
    let events: Vec<_> = within(turn.by_ref().collect()).await;
    let outcome = turn.outcome().await;
    assert_eq!((outcome.status, &*outcome.text), (Status::Completed, "Paying.\n\nPaid."));
    assert_eq!(statuses(&outcome), [Succeeded, Refused, Refused]);
    assert_eq!((outcome.usage.steps, outcome.usage.output_tokens), (2, 10));
    assert!(events.iter().any(|event| matches!(event, Event::Reasoning { .. })));
    assert_eq!(last_request(model).user_text(), "Pay\u{2028}now");
    assert_eq!(last_request(model).tool_results()[0], "paid 5");

    assert_eq!(run(&session, input).await, outcome);
    assert_eq!(session.turn("job-1").await.unwrap().unwrap().outcome().await, outcome);
    let conflict = session.send(Input::text("Other").key("job-1")).await.unwrap_err();
    assert_eq!(conflict.kind(), ErrorKind::KeyConflict);
    assert_eq!((ledger.cents(), model.take_requests().len()), (vec![5], 2));

    model.push([Reply::error(400, "out of credit")]);
    let failed = run(&session, "Fail").await.error.unwrap();
    assert!(failed.kind() == ErrorKind::Model && failed.to_string().contains("out of credit"));

    let mut unmet = vec![vec![], vec!["tests fail".to_owned()]];
    let check = move |_| std::future::ready(Ok(unmet.pop().unwrap()));
    let (handle, bounds) = (session.clone(), RunOptions::new().max_rounds(3));
    let done = tokio::spawn(async move { handle.run_until("Fix it", bounds, check).await });
    let done = within(done).await.unwrap();
    assert_eq!(done.map(|run| (run.end, run.rounds.len())), Ok((RunEnd::Complete, 2)));

    model.push([Reply::text("Seven."), Reply::call("submit_result", json!({"value": 7}))]);
    let typed = Input::text("Count").only_tools(["Read"]).returning::<u32>();
    assert_eq!(run(&session, typed).await.value, Some(json!(7)));
    assert_eq!(last_request(model).tool_names(), ["Read", "submit_result"]);

    assert_eq!(session.transcript().await.unwrap().unwrap().turns.len(), 5);
    rig.letta.shutdown().await.unwrap();
    assert_eq!(fs::read_dir(&rig.project).unwrap().count(), 0, "the project is left as it was");
    assert_eq!(session.send("Late").await.unwrap_err().kind(), ErrorKind::ShutDown);
}

#[tokio::test]
async fn the_permission_mode_decides_which_builtins_prompt() {
    let (rig, ledger) = (Rig::start().await, Ledger::default());
    let session = rig.create(options().tool(ledger.tool(), Permission::Ask)).await;
    let mut prompts = rig.letta.interactions().connect().unwrap();
    let file = rig.project.join("a.txt");
    fs::write(&file, "one").unwrap();

    let read = Reply::call("Read", json!({"file_path": "a.txt"}));
    rig.model.push([read, edit("one", "denied"), edit("one", "two"), pay(1)]);
    let turn = session.send("Standard").await.unwrap();
    let prompt = next_prompt(&mut prompts).await;
    assert!(prompt.request().text.starts_with("Run Edit"));
    assert_eq!(prompt.request().origin.conversation, session.id());
    prompt.deny("not that");
    next_prompt(&mut prompts).await.approve();
    next_prompt(&mut prompts).await.defer();
    assert_eq!(statuses(&within(turn.outcome()).await), [Succeeded, Denied, Succeeded, Denied]);
    assert_eq!(fs::read_to_string(&file).unwrap(), "two");
    assert!(last_request(&rig.model).mentions("not that"));

    session.set_permission_mode(PermissionMode::AcceptEdits);
    rig.model.push([edit("two", "three"), bash("touch asked")]);
    let turn = session.send("Accept edits").await.unwrap();
    let prompt = next_prompt(&mut prompts).await;
    assert!(prompt.request().text.starts_with("Run Bash"));
    prompt.approve();
    assert_eq!(statuses(&within(turn.outcome()).await), [Succeeded, Succeeded]);
    assert_eq!(fs::read_to_string(&file).unwrap(), "three");

    // A host tool keeps its permission even here.
    session.set_permission_mode(PermissionMode::Unrestricted);
    rig.model.push([bash("touch unasked"), pay(2).and_call("pay", json!({"cents": 3}))]);
    let turn = session.send("Unrestricted").await.unwrap();
    next_prompt(&mut prompts).await.deny("too little");
    next_prompt(&mut prompts).await.approve();
    assert_eq!(statuses(&within(turn.outcome()).await), [Succeeded, Denied, Succeeded]);
    assert!(rig.project.join("asked").exists() && rig.project.join("unasked").exists());
    assert_eq!(ledger.cents(), [3]);
    assert_eq!(last_request(&rig.model).user_texts(), ["Standard", "Accept edits", "Unrestricted"]);
    rig.letta.shutdown().await.unwrap();
}

#[tokio::test]
async fn sessions_run_side_by_side() {
    let rig = Rig::start().await;
    let (one, two) = tokio::join!(rig.create(options()), rig.create(options()));
    let agent = one.id().split(':').nth(1).unwrap();
    let sibling = rig.create(options().agent(agent)).await;
    assert!(sibling.id().contains(agent) && sibling.id() != one.id() && !two.id().contains(agent));
    let outcomes = tokio::join!(run(&one, "one"), run(&two, "two"), run(&sibling, "sibling"));
    assert_eq!([outcomes.0.text, outcomes.1.text, outcomes.2.text], ["ok"; 3]);
    assert!(rig.model.requests().iter().all(|request| request.user_texts().len() == 1));
    assert_eq!(rig.letta.sessions().await.unwrap().len(), 3);
    rig.letta.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_call_id_may_be_reused_within_a_turn() {
    let (rig, ledger) = (Rig::start().await, Ledger::default());
    let session = rig.create(options().tool(ledger.tool(), Permission::Allow)).await;
    let same_id = |arguments| Reply::new().and_raw_call("call_0", "pay", arguments);
    rig.model.push([same_id(r#"{"cents":1}"#), same_id(r#"{"cents":2}"#)]);
    assert_eq!(statuses(&run(&session, "Pay twice").await), [Succeeded; 2]);
    assert_eq!(ledger.cents(), [1, 2]);
    rig.letta.shutdown().await.unwrap();
}

#[tokio::test]
async fn the_hosts_own_tools_need_its_word_since_there_is_no_gateway() {
    let rig = Rig::start_with(|server| server).await;
    let with_tool = options().tool(Ledger::default().tool(), Permission::Allow);
    let refused = rig.letta.create(&rig.project, with_tool.clone()).await.unwrap_err();
    assert_error(&refused, ErrorKind::InvalidConfig, "Server::without_gateway");

    let session = rig.create(options()).await;
    assert_eq!(run(&session, "hi").await.text, "ok");
    let typed = run(&session, Input::text("Count").returning::<u32>()).await.error.unwrap();
    let resumed = rig.letta.resume(session.id(), with_tool).await.unwrap_err();
    for refused in [typed, resumed] {
        assert_error(&refused, ErrorKind::InvalidConfig, "Server::without_gateway");
    }
    assert_eq!(rig.model.requests().len(), 1);
    rig.letta.shutdown().await.unwrap();
}
