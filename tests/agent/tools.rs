use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use letta_agent::{
    Audit, CallStatus::*, ErrorKind, Input, InteractionKind, Limits, MemoryAccess, Permission,
    Status, Tool, ToolContext, ToolError, testing::Reply,
};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::common::*;

#[tokio::test]
async fn a_call_runs_only_if_it_is_known_exposed_valid_and_as_approved() {
    let (model, runtime) = pool::start().await;
    let ledger = Ledger::default();
    let tool = |name: &str, schema: Value| {
        let ledger = ledger.clone();
        Tool::with_schema(name, "", schema, move |_: Value, cx| {
            ledger.enter(0, cx);
            async { Ok(json!({"done": true})) }
        })
    };
    let definition = define("desk")
        .memory(MemoryAccess::Off)
        .tool(ledger.tool(), Permission::Allow)
        .tool(tool("raw", json!({"type": "object"})), Permission::Allow)
        .tool(tool("hidden", json!({})), Permission::Deny);
    let agent = runtime.open_for(definition.build().unwrap(), "tenant-1").await.unwrap();
    let chat = agent.conversation("main").await.unwrap();

    model.push([Reply::call("hidden", json!({}))
        .and_call("Bash", json!({"command": "true"}))
        .and_call("pay", json!({"cents": "five"}))
        .and_call("pay", json!({"cents": 5_000_000_000_u64}))
        .and_raw_call("call-array", "raw", "[1]")
        .and_call("raw", json!({"any": "thing"}))
        .and_call("pay", json!({"cents": 5}))]);
    let outcome =
        run(&chat, Input::text("go").key("k").context(json!({"user": "private-7"}))).await;

    assert_eq!(
        statuses(&outcome),
        [Refused, Refused, Refused, Refused, Refused, Succeeded, Succeeded]
    );
    assert_eq!((outcome.status, ledger.cents()), (Status::Completed, vec![0, 5]));
    let request = last_request(&model);
    assert_eq!(
        request.tool_names().into_iter().collect::<std::collections::BTreeSet<_>>(),
        ["pay", "raw"].into()
    );
    let results = request.tool_results();
    assert!(results[2].contains("/cents") && results[4].contains("one JSON object"), "{results:?}");
    assert_eq!(results[5], r#"{"done":true}"#);
    assert!(!request.json().to_string().contains("private-7"));
    let cx = &ledger.contexts()[1];
    assert_eq!(
        (cx.agent_id(), cx.tenant_key(), cx.conversation_key(), cx.turn_key()),
        ("desk", Some("tenant-1"), "main", "k")
    );
    assert_eq!(cx.context()["user"], "private-7");
    assert_eq!(outcome.tool_calls[6].idempotency_key.as_deref(), Some(cx.idempotency_key()));

    model.push([pay(6)]);
    assert_eq!(statuses(&run(&chat, Input::text("subset").only_tools(["raw"])).await), [Refused]);
    assert_eq!(last_request(&model).tool_names(), ["raw"]);
    let unknown = chat.send(Input::text("x").only_tools(["hidden"])).await.unwrap_err();
    assert_eq!(unknown.kind(), ErrorKind::InvalidInput);

    let audit = eventually(async || {
        let days = files::files_below(&runtime.state_dir().join("audit"));
        let audit: String = days.iter().map(|day| std::fs::read_to_string(day).unwrap()).collect();
        (audit.matches('\n').count() >= 8).then_some(audit)
    })
    .await;
    let codes: Vec<_> = audit
        .lines()
        .map(|line| serde_json::from_str::<Value>(line).unwrap()["code"].clone())
        .collect();
    let expected = "unknown_tool unknown_tool invalid_arguments invalid_arguments invalid_arguments ok ok unknown_tool";
    assert_eq!(json!(codes), json!(expected.split(' ').collect::<Vec<_>>()));
    let paid: letta_agent::AuditRecord =
        serde_json::from_str(audit.lines().nth(6).unwrap()).unwrap();
    let hash =
        Sha256::digest(cx.idempotency_key()).iter().map(|byte| format!("{byte:02x}")).collect();
    assert_eq!((&*paid.tool, paid.status, paid.call_sha256), ("pay", Succeeded, hash));
    assert!(
        !["cents", "paid", "thing", cx.idempotency_key()].iter().any(|text| audit.contains(text)),
        "{audit}"
    );
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn errors_panics_and_floods_stay_within_their_call() {
    let (model, records) = (model().await, Arc::new(Mutex::new(Vec::new())));
    let sink = Arc::clone(&records);
    let audit = Audit::sink(move |record| sink.lock().unwrap().push(record.code));
    let runtime = pool::start_with(&model, |builder| builder.audit(audit)).await;
    let misbehave = Tool::with_schema("act", "", json!({}), |args: Value, _| async move {
        match args["how"].as_str().unwrap() {
            "std" => drop("secret-1".parse::<u8>()?),
            "anyhow" => Err(anyhow::anyhow!("secret-2").context("outer"))?,
            "boxed" => Err(Box::<dyn std::error::Error + Send + Sync>::from("secret-3"))?,
            "marked" => Err(ToolError::from("secret-4").tell_model("Out of stock."))?,
            "panic" => panic!("secret-5"),
            _ => {}
        }
        Ok("🙂".repeat(40_000))
    });
    let chat = chat(&runtime, define("desk").tool(misbehave, Permission::Allow)).await;

    let ways = ["std", "anyhow", "boxed", "marked", "panic", "flood"];
    model.push([ways
        .iter()
        .fold(Reply::new(), |reply, how| reply.and_call("act", json!({"how": how})))]);
    let outcome = run(&chat, "go").await;

    assert_eq!(
        (outcome.status, statuses(&outcome)),
        (Status::Completed, vec![Failed, Failed, Failed, Failed, Unknown, Succeeded])
    );
    assert_eq!(outcome.tool_calls[1].error.as_deref(), Some("outer: secret-2"));
    assert_eq!(outcome.tool_calls[4].error.as_deref(), Some("the tool panicked: secret-5"));
    let request = last_request(&model);
    let results = request.tool_results();
    assert!(!request.mentions("secret-") && !request.mentions("invalid digit"));
    assert!(
        results[3].contains("Out of stock.") && results[4].contains("unknown"),
        "{:?}",
        &results[..5]
    );
    assert!(
        results[5].ends_with("🙂\n[output truncated]")
            && results[5].encode_utf16().count() <= 32_000
    );
    assert_eq!(*records.lock().unwrap(), ["error", "error", "error", "error", "panic", "ok"]);
    assert!(!runtime.state_dir().join("audit").exists());
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_call_that_timed_out_is_not_simply_run_again() {
    let (model, mut runtime) = start().await;
    let ledger = Ledger::default();
    let hang = |name: &str| {
        let tool = Tool::with_state(
            name,
            "",
            ledger.clone(),
            |ledger, payment: Payment, cx: ToolContext| async move {
                ledger.enter(payment.cents, cx.clone());
                if ledger.cents().len() < 4 {
                    cx.cancelled().await;
                }
                Ok("done")
            },
        );
        tool.timeout(Duration::from_millis(500))
    };
    let definition = || {
        define("desk")
            .tool(hang("pay"), Permission::Allow)
            .tool(hang("poll").idempotent(), Permission::Allow)
    };
    let first = chat(&runtime, definition()).await;

    let poll = || Reply::call("poll", json!({"cents": 0}));
    model.push([pay(9).and_call("pay", json!({"cents": 9})), pay(9), poll(), poll()]);
    let outcome = run(&first, "pay").await;
    assert_eq!(statuses(&outcome), [Unknown, Refused, Denied, Unknown, Unknown]);
    assert!(model.requests()[1].tool_results()[0].contains("effect is unknown"));
    assert_eq!(ledger.cents(), [9, 0, 0]);

    runtime.restart().await.unwrap();
    let chat = chat(&runtime, definition()).await;
    let mut prompts = runtime.interactions().connect().unwrap();
    model.push([pay(8), pay(9), pay(9)]);
    let turn = chat.send("again").await.unwrap();
    let prompt = next_prompt(&mut prompts).await;
    assert_eq!(ledger.cents(), [9, 0, 0, 8], "other arguments need no approval");
    assert!(
        matches!(&prompt.request().kind, InteractionKind::Approval { warning: Some(why), .. } if why.contains("unknown"))
    );
    assert!(prompt.approve());
    assert_eq!(
        statuses(&within(turn.outcome()).await),
        [Succeeded; 3],
        "a success clears the doubt"
    );
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn the_count_of_calls_starts_again_each_turn_and_a_runaway_model_is_stopped() {
    let (model, runtime) = start_unguarded().await;
    let ledger = Ledger::default();
    let chat = chat(
        &runtime,
        define("desk")
            .limits(Limits::default().max_tool_calls(2))
            .tool(ledger.tool(), Permission::Allow),
    )
    .await;

    model.push([pay(1), pay(2), pay(3)]);
    let outcome = run(&chat, "thrice").await;
    assert_eq!(
        (outcome.status, statuses(&outcome)),
        (Status::Completed, vec![Succeeded, Succeeded, Refused])
    );

    model.push((4..17).map(pay));
    assert_eq!(run(&chat, "for ever").await.error.unwrap().kind(), ErrorKind::ToolCallLimit);
    assert_eq!(ledger.cents(), [1, 2, 4, 5]);

    // Letta drops the result of a reused id, so a real model would ask for that call for ever.
    let same_id = |cents: u32| {
        Reply::new().and_raw_call("call_0", "pay", json!({"cents": cents}).to_string())
    };
    model.push([same_id(20), same_id(21)]);
    assert_eq!(statuses(&run(&chat, "ids count within their step").await), [Succeeded; 2]);
    let keys: Vec<_> = ledger.contexts().iter().map(|cx| cx.idempotency_key().to_owned()).collect();
    assert_eq!(keys.iter().collect::<std::collections::HashSet<_>>().len(), 6);
    model.push([same_id(22), same_id(22)]);
    let outcome = run(&chat, "loop").await;
    assert!(
        !last_request(&model).mentions("paid 22"),
        "Letta has started to pass these results on"
    );
    assert_eq!((outcome.status, statuses(&outcome)), (Status::Failed, vec![Succeeded, NotStarted]));
    assert_eq!(run(&chat, "next").await.text, "ok");
    assert!(last_request(&model).reminders().contains("paid 22"));
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_flood_of_refused_calls_keeps_no_finished_one_from_the_next_turn() {
    let (model, runtime) = pool::start().await;
    let chat = chat(&runtime, define("desk").tool(Ledger::default().tool(), Permission::Allow));
    let chat = chat.await;
    let flood = (0..105).fold(Reply::new(), |reply, _| reply.and_call("unknown", json!({})));
    model.push([pay(5), flood, Reply::error(400, "no")]);
    let outcome = run(&chat, "pay").await;
    assert_eq!((outcome.status, outcome.tool_calls.len()), (Status::Failed, 106));

    run(&chat, "next").await;
    assert!(last_request(&model).reminders().contains("finished with the result: paid 5"));
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn without_a_gateway_a_call_whose_arguments_change_after_its_approval_is_refused() {
    let (model, runtime) = start_unguarded().await;
    let raw =
        Tool::with_schema("raw", "", json!({"type": "object"}), |_: Value, _| async { Ok("ran") });
    let definition = define("desk").tool(raw, Permission::Allow);
    let chat = chat(&runtime, definition).await;
    // Letta shows this one as `{}` at the approval, and then passes `[1]`.
    model.push([Reply::text("").and_raw_call("call-array", "raw", "[1]")]);
    let outcome = run(&chat, "go").await;
    if !has_pinned_letta(&runtime).await {
        // Later versions fail the step themselves.
        assert_eq!((outcome.status, statuses(&outcome)), (Status::Failed, vec![]));
        assert_eq!(run(&chat, "next").await.text, "ok");
        return runtime.shutdown().await.unwrap();
    }
    assert_eq!(statuses(&outcome), [Refused]);
    assert!(last_request(&model).tool_results()[0].contains("differ"));
    let audit = runtime.state_dir().join("audit");
    let is_audited = || audit.exists() && files::mentions(&audit, "arguments_changed");
    eventually(async || is_audited().then_some(())).await;
    runtime.shutdown().await.unwrap();
}
