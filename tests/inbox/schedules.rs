//! The host's schedules and the model's reminders.

use std::{
    fs,
    path::Path,
    time::{Duration, SystemTime},
};

use letta_agent::{
    CallStatus::*, ErrorKind, Input, Limits, Permission, Schedule, WorkKind::Scheduled,
    testing::Reply,
};
use serde_json::{Value, json};

use crate::{Deliveries, common::*, inbox, until_open};

/// Changes the stored recurrences while no runtime has them open, as time passing would.
fn rewrite(dir: &Path, change: &impl Fn(&mut Value)) {
    for path in fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path()) {
        if path.is_dir() {
            rewrite(&path, change);
            continue;
        }
        let mut record: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
        // A shutdown can leave an input here whose turn has just ended. It has no recurrence.
        if let Some(recurrence) = record["data"].get_mut("recurrence") {
            change(recurrence);
            fs::write(path, format!("{record}\n")).unwrap();
        }
    }
}

#[tokio::test]
async fn each_occurrence_is_one_turn_and_setting_a_schedule_again_changes_nothing() {
    let (_model, runtime) = pool::start().await;
    let (mut deliveries, mail) = (Deliveries::of(&runtime).await, inbox(&runtime, "main"));
    let set = async |seconds| {
        let every = Schedule::every(Duration::from_secs(seconds)).unwrap();
        mail.schedule("tick", every, Input::event("Tick.").context("clock")).await.unwrap()
    };
    let first = set(3_600).await;
    assert_eq!(set(3_600).await, first);
    assert_eq!(until_open(&runtime, &[Scheduled]).await[0].due, Some(first));
    assert!(set(1).await < first);

    runtime.serve(define("desk").build().unwrap()).await.unwrap();
    let (one, two) = (deliveries.next().await, deliveries.next().await);
    assert!(one.origin.turn.starts_with("schedule:tick:") && one.origin.turn < two.origin.turn);
    assert_eq!(two.origin.context, "clock");
    assert_eq!(
        (mail.unschedule("tick").await, mail.unschedule("tick").await),
        (Ok(true), Ok(false))
    );
    until_open(&runtime, &[]).await;

    let daily = Schedule::cron("@daily", "UTC").unwrap();
    for (name, input) in [("", Input::text("hi")), ("keyed", Input::text("hi").key("k"))] {
        let refused = mail.schedule(name, daily.clone(), input).await.unwrap_err();
        assert_eq!(refused.kind(), ErrorKind::InvalidInput);
    }
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn after_downtime_only_the_latest_missed_occurrence_runs_and_only_once() {
    let (model, mut runtime) = pool::start().await;
    // Months from today either way, so that no occurrence falls within the test.
    let latest = jiff::Timestamp::now() - Duration::from_secs(180 * 24 * 3_600);
    let yearly = Schedule::cron(&latest.strftime("0 0 1 %-m *").to_string(), "UTC").unwrap();
    let next = inbox(&runtime, "main").schedule("year", yearly, "Happy new year").await.unwrap();
    // The second round is what a clock that was set back, or a crash before the schedule moved on, leaves.
    for round in ["first", "second"] {
        runtime.shutdown().await.unwrap();
        let long_ago = |recurrence: &mut Value| recurrence["next"] = json!("2001-01-01T00:00:00Z");
        rewrite(&runtime.state_dir().join("records/inbox"), &long_ago);
        runtime.restart().await.unwrap();
        let mut deliveries = Deliveries::of(&runtime).await;
        runtime.serve(define("desk").build().unwrap()).await.unwrap();
        inbox(&runtime, "main").send(crate::message(round)).await.unwrap();
        if round == "first" {
            assert_eq!(
                deliveries.next_key().await,
                latest.strftime("schedule:year:%Y-%m-01T00:00:00Z").to_string()
            );
        }
        assert_eq!(deliveries.next_key().await, round);
        assert_eq!(until_open(&runtime, &[Scheduled]).await[0].due, Some(next));
    }
    assert_eq!(last_request(&model).user_texts(), ["Happy new year", "first", "second"]);
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_reminder_keeps_its_turns_context_and_tools_within_limits() {
    let ((model, mut runtime), ledger) = (pool::start().await, Ledger::default());
    let desk = define("desk").tool(ledger.tool(), Permission::Allow).reminders();
    let desk = desk.limits(Limits::default().max_reminders(2)).build().unwrap();
    let chat =
        runtime.open_for(desk.clone(), "ann").await.unwrap().conversation("main").await.unwrap();
    let set = |name: &str, mut when: Value| {
        (when["name"], when["note"]) = (name.into(), "Ask about the parcel.".into());
        Reply::call("set_reminder", when)
    };
    model.push([
        set("parcel", json!({"in_minutes": 90})),
        set("past", json!({"at": "2001-01-01T00:00:00Z"})),
        set("often", json!({"cron": "*/5 * * * *", "time_zone": "UTC"})),
        set("daily", json!({"cron": "0 9 * * *", "time_zone": "Asia/Tokyo", "at": ""})),
        set("third", json!({"in_minutes": 5})),
        Reply::call("cancel_reminder", json!({"name": "daily"})),
        Reply::call("list_reminders", json!({})),
    ]);
    let tools = ["cancel_reminder", "list_reminders", "set_reminder"];
    let outcome = run(&chat, Input::text("Remind me").context("ann's").only_tools(tools)).await;
    assert_eq!(
        statuses(&outcome),
        [Succeeded, Failed, Failed, Succeeded, Failed, Succeeded, Succeeded]
    );
    let listed: Value =
        serde_json::from_str(outcome.tool_calls[6].output.as_ref().unwrap()).unwrap();
    assert_eq!((listed.as_array().unwrap().len(), &listed[0]["name"]), (1, &json!("parcel")));
    let waiting = until_open(&runtime, &[Scheduled]).await.remove(0);
    assert!(
        waiting.id == "reminder:parcel"
            && waiting.due > Some(SystemTime::now() + Duration::from_secs(5_000))
    );

    runtime.shutdown().await.unwrap();
    let due = |it: &mut Value| {
        *it = json!({"rule": {"once": "2001-01-01T00:00:00Z"}, "next": "2001-01-01T00:00:00Z"})
    };
    rewrite(&runtime.state_dir().join("records/inbox"), &due);
    runtime.restart().await.unwrap();
    let mut deliveries = Deliveries::of(&runtime).await;
    model.take_requests();
    runtime.serve(desk).await.unwrap();
    inbox(&runtime, "main").send("Any news?").await.unwrap();

    let origin = deliveries.next().await.origin;
    assert_eq!((origin.tenant.as_deref(), origin.context), (Some("ann"), "ann's".into()));
    let asked = model.requests().remove(0);
    assert!(asked.reminders().contains("Ask about the parcel."));
    assert!(asked.tool_names().contains(&"set_reminder") && !asked.tool_names().contains(&"pay"));
    until_open(&runtime, &[]).await;
    runtime.shutdown().await.unwrap();
}
