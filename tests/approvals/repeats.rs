//! The ways in which a parked call might come to run twice, or late.

use std::time::Duration;

use letta_agent::{
    CallStatus::*, Decision, ErrorKind, Input, Limits, Permission, Tool, ToolError,
    testing::TestRuntime,
};

use crate::{
    common::*,
    parked::{decide, park},
};

fn approval() -> Decision {
    Decision::approved_by("the manager")
}

#[tokio::test]
async fn a_parked_call_is_joined_even_once_its_tool_is_allowed() {
    let ((model, runtime), ledger) = (pool::start().await, Ledger::default());
    let desk = |permission| define("desk").tool(ledger.tool(), permission);
    let id = park(&model, &chat(&runtime, desk(Permission::Defer)).await, 250).await;

    let agent = runtime.open(desk(Permission::Allow).build().unwrap()).await.unwrap();
    let chat = agent.conversation("main").await.unwrap();
    assert_eq!(park(&model, &chat, 250).await, id);
    assert_eq!(statuses(&decide(&agent, &id, approval()).await), [Succeeded]);
    assert_eq!(ledger.cents(), [250]);
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_repeat_of_a_call_in_doubt_is_parked_with_its_warning() {
    let ((model, runtime), ledger) = (pool::start().await, Ledger::default());
    let gateway =
        Tool::with_state("pay", "", ledger.clone(), |ledger, payment: Payment, cx| async move {
            ledger.enter(payment.cents, cx);
            match ledger.cents().len() {
                1 => Err(ToolError::from("the gateway timed out").effect_unknown()),
                _ => Ok("paid"),
            }
        });
    let desk = define("desk").tool(gateway, Permission::Allow).build().unwrap();
    let agent = runtime.open(desk).await.unwrap();
    let chat = agent.conversation("main").await.unwrap();
    let mut prompts = runtime.interactions().connect().unwrap();
    model.push([pay(5)]);
    assert_eq!(statuses(&run(&chat, "pay").await), [Unknown]);

    let (id, _) =
        tokio::join!(park(&model, &chat, 5), async { next_prompt(&mut prompts).await.defer() });
    let warning = runtime.approval(&id).await.unwrap().unwrap().warning.unwrap();
    assert!(warning.contains("effect is unknown") && ledger.cents() == [5], "{warning}");
    assert_eq!(statuses(&decide(&agent, &id, approval()).await), [Succeeded]);
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn an_approval_that_expired_unnoticed_runs_nothing() {
    let ((model, mut runtime), ledger) = (pool::start().await, Ledger::default());
    let limits = Limits::default().parked_expiry(Duration::from_secs(3600));
    let desk = define("desk").limits(limits).tool(ledger.tool(), Permission::Defer);
    let desk = desk.build().unwrap();
    let chat = runtime.open(desk.clone()).await.unwrap().conversation("main").await.unwrap();
    let id = park(&model, &chat, 5).await;

    // The hour passes while the host is down, and the approver races the new host's timer.
    runtime.shutdown().await.unwrap();
    let mut files = std::fs::read_dir(runtime.state_dir().join("records/approvals/desk")).unwrap();
    let file = files.next().unwrap().unwrap().path();
    let mut record: serde_json::Value =
        serde_json::from_slice(&std::fs::read(&file).unwrap()).unwrap();
    record["data"]["expires"] = record["data"]["time"].clone();
    std::fs::write(file, format!("{record}\n")).unwrap();
    runtime.restart().await.unwrap();

    assert_eq!(runtime.pending_approvals().await.unwrap(), []);
    let agent = runtime.open(desk).await.unwrap();
    assert_eq!(decide(&agent, &id, approval()).await.tool_calls, []);
    let won = runtime.approval(&id).await.unwrap().unwrap().resolution.unwrap();
    assert_eq!((won.approved, won.by, ledger.cents()), (false, None, vec![]));
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn expiring_keys_take_no_pending_call_and_free_no_decided_one() {
    let (model, ledger) = (model().await, Ledger::default());
    let brief = Duration::from_millis(200);
    let runtime = TestRuntime::start_with(&model, |builder| builder.key_retention(brief));
    let runtime = runtime.await.unwrap();
    let desk = define("desk").tool(ledger.tool(), Permission::Defer).build().unwrap();
    let agent = runtime.open(desk).await.unwrap();
    let chat = agent.conversation("main").await.unwrap();
    let id = park(&model, &chat, 5).await;
    run(&chat, Input::text("later").key("younger")).await;
    eventually(async || chat.turn("younger").await.unwrap().is_none().then_some(())).await;
    assert_eq!(runtime.pending_approvals().await.unwrap()[0].id, id);

    // The approval is repeated all through the sweeps that remove its records.
    let gone = eventually(async || match agent.resolve(&id, approval()).await {
        Ok(turn) => {
            turn.outcome().await;
            None
        }
        Err(error) => Some(error),
    });
    assert_eq!((gone.await.kind(), ledger.cents()), (ErrorKind::NotFound, vec![5]));
    runtime.shutdown().await.unwrap();
}
