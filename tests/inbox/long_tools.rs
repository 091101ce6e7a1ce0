//! Calls that are completed later.

use std::time::Duration;

use letta_agent::{
    CallStatus, ErrorKind, Input, Limits, Permission, Runtime, Tool, ToolError, WorkKind::Started,
};

use crate::{Deliveries, common::*, inbox, until_open};

#[tokio::test]
async fn a_result_from_another_process_starts_one_follow_up() {
    let ((model, mut runtime), ledger) = (pool::start().await, Ledger::default());
    let tool = ledger.tool().completes_later(None).once_per(|it: Payment| it.cents.to_string());
    let limits = Limits::default().max_tool_output_chars(500);
    let desk = define("desk").tool(tool, Permission::Allow).limits(limits).build().unwrap();
    let chat =
        runtime.open_for(desk.clone(), "ann").await.unwrap().conversation("main").await.unwrap();
    model.push([pay(1)]);
    assert_eq!(statuses(&run(&chat, Input::text("pay").context(9)).await), [CallStatus::Succeeded]);
    let id = ledger.contexts()[0].completion_id();
    assert_eq!(until_open(&runtime, &[Started]).await[0].id, id);

    runtime.restart().await.unwrap();
    assert_eq!(runtime.complete(&id, Ok(format!("receipt 17{}", "!".repeat(600)))).await, Ok(true));
    assert_eq!(runtime.complete(&id, Ok("receipt 18".into())).await, Ok(false));
    let mut deliveries = Deliveries::of(&runtime).await;
    runtime.serve(desk).await.unwrap();
    assert_eq!(deliveries.next().await.origin.context, 9);
    assert!(last_request(&model).reminders().contains("finished with the result: receipt 17"));
    assert!(!last_request(&model).mentions(&"!".repeat(500)), "the definition's limit holds");
    until_open(&runtime, &[]).await;
    assert_eq!(runtime.complete(&id, Ok("receipt 19".into())).await, Ok(false));

    model.push([pay(1)]);
    inbox(&runtime, "other").send("pay").await.unwrap();
    let shared = deliveries.next().await.outcome.tool_calls.remove(0).output.unwrap();
    assert!(
        shared.contains("receipt 17!") && shared.ends_with("truncated]") && ledger.cents() == [1],
        "{shared}"
    );
    for unknown in ["", "../../agents", "desk.a.b", &format!("{id}0")] {
        let refused = runtime.complete(unknown, Ok(String::new())).await.unwrap_err();
        assert_eq!(refused.kind(), ErrorKind::NotFound);
    }
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_call_can_fail_to_start_end_before_its_tool_returns_or_pass_its_deadline() {
    let (model, runtime) = pool::start().await;
    let start = |runtime: Runtime, Payment { cents }, cx: letta_agent::ToolContext| async move {
        match cents {
            1 => return Err(ToolError::for_model("The bank is closed.")),
            2 => {
                _ = runtime
                    .complete(&cx.completion_id(), Err(ToolError::for_model("Declined.")))
                    .await?
            }
            _ => {}
        }
        Ok("started")
    };
    let tool = |name, deadline: Duration| {
        Tool::with_state(name, "Pay", Runtime::clone(&runtime), start).completes_later(deadline)
    };
    let desk = define("desk").tool(tool("pay", PATIENCE), Permission::Allow);
    let desk = desk.tool(tool("rush", Duration::from_millis(1)), Permission::Allow);
    let (mut deliveries, mail) = (Deliveries::of(&runtime).await, inbox(&runtime, "main"));
    runtime.serve(desk.build().unwrap()).await.unwrap();
    let rush = || letta_agent::testing::Reply::call("rush", serde_json::json!({"cents": 3}));

    for (call, told) in
        [(pay(1), None), (pay(2), Some("the error: Declined.")), (rush(), Some("deadline passed"))]
    {
        model.push([call]);
        mail.send("pay").await.unwrap();
        deliveries.next().await;
        if let Some(told) = told {
            assert!(deliveries.next_key().await.starts_with("completion:"));
            assert!(last_request(&model).reminders().contains(told));
        }
        until_open(&runtime, &[]).await;
    }
    // Its effect is unknown, so a repeat needs a person.
    model.push([rush()]);
    mail.send("again").await.unwrap();
    assert_eq!(statuses(&deliveries.next().await.outcome), [CallStatus::Pending]);
    runtime.shutdown().await.unwrap();
}
