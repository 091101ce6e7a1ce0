use letta_agent::{ErrorKind, Input, Limits, Permission, Status, testing::Reply};
use serde_json::{Value, json};

use crate::common::*;

#[derive(Debug, PartialEq, serde::Deserialize, schemars::JsonSchema)]
struct Invoice {
    #[schemars(range(min = 1))]
    cents: u32,
}

fn submit(value: Value) -> Reply {
    Reply::call("submit_result", value)
}

#[tokio::test]
#[ignore = "slow"]
async fn a_typed_result_is_validated_mended_and_journalled() {
    let (model, mut runtime) = pool::start().await;
    let first = chat(&runtime, define("reader")).await;
    let input = |key: &str| Input::text("read").key(key).returning::<Invoice>();
    let read = async |key| {
        within(first.send(input(key)).await.unwrap().value::<Invoice>()).await.map_err(|e| e.kind())
    };
    let (valid, invalid) = (|| submit(json!({"cents": 5})), || submit(json!({"cents": 0})));

    model.push([valid()]);
    assert_eq!(read("at once").await, Ok(Invoice { cents: 5 }));
    assert!(model.requests()[0].json()["tools"].to_string().contains(r#""minimum":1"#));
    assert_eq!(run(&first, input("at once")).await.tool_calls, []);

    model.push([invalid(), submit(json!({})), valid()]);
    assert_eq!(read("mended").await, Ok(Invoice { cents: 5 }));
    assert!(last_request(&model).mentions("/cents: 0 is less than the minimum of 1"));

    model.push([Reply::text("It is five cents."), valid()]);
    assert_eq!(read("plain text, then mended").await, Ok(Invoice { cents: 5 }));

    for (key, replies) in [
        ("never valid", [invalid(), invalid(), invalid()]),
        ("plain text", ["a", "b", "c"].map(Reply::text)),
    ] {
        model.take_requests();
        model.push(replies);
        assert_eq!(
            (read(key).await, model.requests().len()),
            (Err(ErrorKind::InvalidResult), 3),
            "{key}"
        );
    }
    assert_eq!(
        last_request(&model).user_texts(),
        ["read"; 5],
        "a reminder is not the message again"
    );
    let strict = define("strict").limits(Limits::default().max_result_retries(0));
    let strict = chat(&runtime, strict).await;
    model.take_requests();
    model.push([Reply::text("It is five cents.")]);
    let error = run(&strict, input("no second chance")).await.error.unwrap();
    assert_eq!((error.kind(), model.requests().len()), (ErrorKind::InvalidResult, 1));

    model.push([submit(json!({"value": null}))]);
    let optional = || Input::text("list").key("wrapped").returning::<Option<Vec<String>>>();
    assert_eq!(run(&first, optional()).await.value_as::<Option<Vec<String>>>(), Ok(None));
    model.push([valid()]);
    assert_eq!(run(&first, input("on its last step").max_steps(1)).await.status, Status::Completed);
    assert_eq!(
        run(&first, "untyped").await.value_as::<Invoice>().unwrap_err().kind(),
        ErrorKind::InvalidResult
    );
    assert!(!last_request(&model).tool_names().contains(&"submit_result"));

    runtime.restart().await.unwrap();
    model.take_requests();
    let again = chat(&runtime, define("reader")).await;
    assert_eq!(again.send(input("mended")).await.unwrap().value().await, Ok(Invoice { cents: 5 }));
    assert_eq!(again.send(optional()).await.unwrap().value().await, Ok(None::<Vec<String>>));
    assert_eq!(
        again.send(Input::text("read").key("mended")).await.unwrap_err().kind(),
        ErrorKind::KeyConflict
    );
    assert!(model.requests().is_empty());
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_turn_that_ends_at_its_result_costs_one_request() {
    let ((model, runtime), ledger) = (pool::start().await, Ledger::default());
    let chat = chat(&runtime, define("reader").tool(ledger.tool(), Permission::Allow)).await;
    let input = |key: &str| Input::text(key).key(key).returning::<Invoice>().end_at_result();
    let (valid, invalid) = (json!({"cents": 5}), json!({"cents": 0}));
    for (key, replies, requests) in [
        ("at once", vec![submit(valid.clone())], 1),
        ("at once", vec![], 0),
        ("once more", vec![submit(valid.clone())], 1),
        ("mended", vec![submit(invalid), submit(valid.clone())], 2),
        ("after a call", vec![pay(1), submit(valid.clone())], 2),
        ("beside a call", vec![submit(valid).and_call("pay", json!({"cents": 2}))], 2),
    ] {
        model.push(replies);
        let outcome = run(&chat, input(key)).await;
        assert_eq!(outcome.value_as(), Ok(Invoice { cents: 5 }), "{key}");
        let found = (outcome.status, model.take_requests().len());
        assert_eq!(found, (Status::Completed, requests), "{key}");
        assert!(outcome.usage.steps > 0, "{key}");
    }
    assert_eq!(ledger.cents(), [1, 2]);
    assert_eq!(run(&chat, "untyped").await.text, "ok");
    let said = ["at once", "once more", "mended", "after a call", "beside a call", "untyped"];
    assert_eq!(last_request(&model).user_texts(), said);
    let untyped = chat.send(Input::text("read").end_at_result()).await.unwrap_err();
    assert_error(&untyped, ErrorKind::InvalidInput, "Input::returning");
    runtime.shutdown().await.unwrap();
}
