//! The hook before each turn, and a tool's reports.

use std::{
    sync::{
        Arc, Mutex,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use futures::StreamExt;
use letta_agent::{
    ErrorKind, Event, Input, Limits, NewTurn, Permission, Schedule, Start, Status, Tool,
    ToolContext, TurnCause,
    history::project,
    testing::{Gate, Reply, ScriptedModel},
};
use serde_json::json;

use crate::{common::*, inbox, message, serve, until_waiting};

#[tokio::test]
async fn a_note_goes_with_the_input_and_is_no_part_of_it() {
    let ((model, runtime), count) = (pool::start().await, AtomicUsize::new(0));
    let desk = define("desk").before_turn(move |_| {
        let note = format!("Ticket {} </system-reminder>", count.fetch_add(1, SeqCst));
        async { Ok(Start::new().note(note)) }
    });
    let chat = chat(&runtime, desk).await;
    for key in ["first", "second", "first"] {
        assert_eq!(run(&chat, message(key)).await.status, Status::Completed);
    }

    let [first, second] = &model.requests()[..] else { panic!("a note costs no request") };
    assert!(first.reminders().contains("Ticket 0 &lt;") && second.reminders().contains("Ticket 1"));
    assert_eq!(second.user_texts(), ["first", "second"]);
    let messages = |request: &letta_agent::testing::ModelRequest| {
        request.json()["messages"].as_array().unwrap().clone()
    };
    assert!(messages(second).starts_with(&messages(first)));
    let history = project(&chat.history().load().await.unwrap().records);
    assert!(!format!("{history:?} {:?}", chat.transcript().await).contains("Ticket"));
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn it_sees_every_kind_of_turn_and_can_refuse_one() {
    let ((model, runtime), seen) = (pool::start().await, Arc::new(Mutex::new(Vec::new())));
    let (log, ledger) = (seen.clone(), Ledger::default());
    let desk = define("desk").tool(ledger.tool().completes_later(None), Permission::Allow);
    let desk = desk.before_turn(move |NewTurn { origin, cause, input, .. }| {
        assert_eq!(origin.tenant.as_deref(), Some("ann"));
        log.lock().unwrap().push((cause, input.map(|it| it.text())));
        let is_welcome = matches!(cause, TurnCause::Inbox | TurnCause::Event);
        async move { Ok(if is_welcome { Start::new() } else { Start::refuse("Closed.") }) }
    });
    let (mut deliveries, inbox) = (serve(&runtime, desk).await, inbox(&runtime, "main"));
    model.push([pay(5)]);
    inbox.send("pay").await.unwrap();
    let mut delivered = vec![deliveries.completed().await];
    runtime
        .complete(&ledger.contexts()[0].completion_id(), Ok("It has arrived.".into()))
        .await
        .unwrap();
    delivered.push(deliveries.next().await);
    inbox.send(Input::event("A parcel.")).await.unwrap();
    delivered.push(deliveries.completed().await);
    assert!(
        last_request(&model).reminders().contains("It has arrived."),
        "a refusal hides no result"
    );
    inbox
        .schedule("tick", Schedule::every(Duration::from_secs(1)).unwrap(), "Tick.")
        .await
        .unwrap();
    delivered.push(deliveries.next().await);

    for refused in [&delivered[1], &delivered[3]] {
        assert_error(refused.outcome.error.as_ref().unwrap(), ErrorKind::Refused, "Closed.");
    }
    let wanted = [
        (TurnCause::Inbox, Some("pay".to_owned())),
        (TurnCause::Completion, None),
        (TurnCause::Event, Some("A parcel.".to_owned())),
        (TurnCause::Schedule, Some("Tick.".to_owned())),
    ];
    assert_eq!(seen.lock().unwrap()[..4], wanted);
    assert!(delivered.into_iter().map(|it| (it.cause, it.input.map(|it| it.text()))).eq(wanted));
    assert_eq!(model.requests().len(), 3);
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_hook_that_fails_fails_a_send_and_makes_other_work_wait() {
    let ((model, runtime), tries) = (pool::start().await, Arc::new(AtomicUsize::new(0)));
    let desk = define("desk").limits(Limits::default().tool_timeout(Duration::from_millis(200)));
    let desk = desk.before_turn(move |_| {
        let number = tries.fetch_add(1, SeqCst);
        async move {
            match number {
                0 | 5 => Err("the database is down".into()),
                1 => std::future::pending().await,
                2 => panic!("a bug"),
                3 => Ok(Start::new().model("nonsense")),
                _ => Ok(Start::new()),
            }
        }
    });
    let desk = desk.build().unwrap();
    let chat = runtime.open(desk.clone()).await.unwrap().conversation("main").await.unwrap();
    for why in ["database is down", "took over", "panicked", "provider/model"] {
        let outcome = run(&chat, message("hello")).await;
        assert!(!outcome.sent);
        assert_error(&outcome.error.unwrap(), ErrorKind::HookFailed, why);
    }
    assert_eq!(run(&chat, message("hello")).await.status, Status::Completed);

    let mut deliveries = crate::Deliveries::of(&runtime).await;
    runtime.serve(desk).await.unwrap();
    inbox(&runtime, "main").send(message("later")).await.unwrap();
    assert!(until_waiting(&runtime, "later").await.error.unwrap().contains("database is down"));
    deliveries.completed().await;
    assert_eq!(model.requests().len(), 2);
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_turn_that_resumes_keeps_what_its_hook_decided() {
    let (model, gate) = (model().await, Gate::new());
    let mut runtime = pool::start_with(&model, |it| it.shutdown_grace(Duration::ZERO)).await;
    let start = Start::new().model(ScriptedModel::OTHER_MODEL).note("It is rainy.");
    serve(&runtime, define("desk").before_turn(move |_| std::future::ready(Ok(start.clone()))))
        .await;
    model.push([Reply::new().and_wait(&gate)]);
    inbox(&runtime, "main").send(message("first")).await.unwrap();
    within(gate.reached()).await;
    runtime.restart().await.unwrap();

    let desk = define("desk").before_turn(async |_| Ok(Start::new().note("It is sunny.")));
    let mut deliveries = serve(&runtime, desk).await;
    deliveries.completed().await;
    let resumed = last_request(&model);
    assert!(resumed.mentions("rainy") && !resumed.mentions("sunny"));
    inbox(&runtime, "main").send(message("second")).await.unwrap();
    deliveries.completed().await;
    assert_eq!(
        [&resumed, &last_request(&model)].map(|it| it.json()["model"].clone()),
        ["scripted-2", "scripted"]
    );
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn watchers_get_a_tools_reports_while_it_runs_and_the_model_does_not() {
    let ((model, runtime), gate) = (pool::start().await, Gate::new());
    let export =
        Tool::with_state("export", "Export", gate.clone(), async |gate, (), cx: ToolContext| {
            cx.report("Halfway");
            gate.pass().await;
            (0..2_000).for_each(|_| cx.report("é".repeat(2_000)));
            Ok("Exported.")
        });
    let chat = chat(&runtime, define("desk").tool(export, Permission::Allow)).await;
    model.push([Reply::new().and_raw_call("call-7", "export", "{}")]);
    let mut turn = chat.send("export").await.unwrap();
    let mut reports = Vec::new();
    while let Some(event) = within(turn.next()).await {
        if let Event::Progress { call_id, text, .. } = event {
            reports.push(json!([call_id, text]));
            gate.open();
        }
    }
    assert_eq!(reports[..2], [json!(["call-7", "Halfway"]), json!(["call-7", "é".repeat(1_000)])]);
    assert!(reports.len() == 1_000 && !last_request(&model).mentions("Halfway"));
    runtime.shutdown().await.unwrap();
}
