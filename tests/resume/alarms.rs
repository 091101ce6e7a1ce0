//! Who takes up a turn that was cut off, and what finding it costs.

use std::time::Duration;

use letta_agent::{
    CallStatus, Decision, Input, Limits, Permission, StateStore, Status, history::Search,
};

use crate::{
    common::{
        unreliable::{Mishap, Unreliable},
        *,
    },
    outcome_of,
};

#[tokio::test]
async fn using_an_old_handle_does_not_bring_back_its_permissions() {
    let ((model, runtime), ledger) = (pool::start().await, Ledger::default());
    for (id, is_served) in [("opened", false), ("served", true)] {
        let desk = |permission| {
            define(id).tool(ledger.tool(), permission).resume_after_crash().build().unwrap()
        };
        let old = runtime.open(desk(Permission::Allow)).await.unwrap();
        let chat = old.conversation("main").await.unwrap();
        match is_served {
            true => runtime.serve(desk(Permission::Defer)).await.unwrap(),
            false => drop(runtime.open(desk(Permission::Defer)).await.unwrap()),
        }
        model.push([pay(5)]);
        runtime.cut_off_at(2);
        assert!(run(&chat, Input::text("pay").key("k")).await.will_resume);
        assert!(runtime.was_cut_off());

        old.search(Search::new("pay")).await.unwrap();
        let outcome = outcome_of(&old.conversation("main").await.unwrap(), "k").await;
        assert_eq!(outcome.status, Status::Completed, "{id}");
        assert_eq!((statuses(&outcome), ledger.cents()), (vec![CallStatus::Pending], vec![]));
    }
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_plain_turn_sets_no_alarm_and_finished_work_leaves_none() {
    let ((model, runtime, store), ledger) =
        (Unreliable::start(false, |it| it).await, Ledger::default());
    store.hook.plan("put due/", Mishap::DiskFull);
    assert_eq!(run(&chat(&runtime, define("plain")).await, "hi").await.text, "ok");
    assert!(store.hook.has_plans());

    let limits = Limits::default().parked_expiry(Duration::from_secs(3_600));
    let desk = define("desk").limits(limits).tool(ledger.tool(), Permission::Defer);
    let agent = runtime.open(desk.resume_after_crash().build().unwrap()).await.unwrap();
    let chat = agent.conversation("main").await.unwrap();
    chat.send("A turn that could be lost is not accepted").await.unwrap_err();
    let alarms = async |count: usize| {
        eventually(async || (store.list("due/").await.unwrap().len() == count).then_some(())).await
    };
    model.push([pay(1), pay(2)]);
    let id = run(&chat, "pay").await.tool_calls[0].approval_id.clone().unwrap();
    alarms(2).await;
    let follow_up = agent.resolve(&id, Decision::approved_by("Dana")).await.unwrap();
    within(follow_up.outcome()).await;
    alarms(1).await;
    chat.forget().await.unwrap();
    assert_eq!(store.list("due/").await.unwrap(), [""; 0]);
    runtime.shutdown().await.unwrap();
}
