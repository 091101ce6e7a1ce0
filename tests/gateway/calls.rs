//! A tool gets what the model said, or doesn't run.

use std::sync::{Arc, Mutex};

use futures::StreamExt;
use letta_agent::{
    CallStatus::{Refused, Succeeded},
    Event, Input, ModelFailureKind, ModelSettings, Permission, Status, Tool,
    testing::{Reply, ScriptedModel},
};
use serde_json::{Value, json};

use crate::{FORMATS, assert_unmarked, common::*, define_on, start_all_formats};

/// The witness of a tool that runs on any arguments at all, as a purge with no filter does.
#[derive(Clone, Default)]
struct Purges(Arc<Mutex<Vec<Value>>>);

impl Purges {
    fn tool(&self) -> Tool {
        let purges = self.clone();
        Tool::with_schema("purge", "Purge", json!({}), move |arguments: Value, _| {
            purges.0.lock().unwrap().push(arguments);
            async { Ok("purged") }
        })
    }

    fn take(&self) -> Vec<Value> {
        std::mem::take(&mut self.0.lock().unwrap())
    }
}

fn chat_stream(deltas: &[&str], finish: &str) -> Reply {
    let event = |delta: &&str| format!("data: {{\"choices\":[{{\"delta\":{delta}}}]}}\n\n");
    let end = json!({"choices": [{"delta": {}, "finish_reason": finish}]});
    Reply::raw(format!(
        "{}data: {end}\n\ndata: [DONE]\n\n",
        deltas.iter().map(event).collect::<String>()
    ))
}

#[tokio::test]
async fn a_broken_call_runs_nothing_and_asks_nobody_in_any_format() {
    let (model, runtime) = start_all_formats().await;
    let mut prompts = runtime.interactions().connect().unwrap();
    for name in FORMATS {
        let (ledger, purges) = (Ledger::default(), Purges::default());
        let desk = define_on(name).tool(ledger.tool(), Permission::Allow);
        let desk = desk.tool(purges.tool(), Permission::Ask).builtin("Bash", Permission::Allow);
        let agent = runtime.open(desk.build().unwrap()).await.unwrap();
        let chat = agent.conversation("main").await.unwrap();
        assert!(runtime.is_guarded(name).await.unwrap());

        let broken = [
            ("pay", r#"{"cents": 125"#, "cut off"),
            (
                "purge",
                r#"{"to": "a customer", "body": "We will refund you in full, unless"#,
                "cut off",
            ),
            ("purge", "customer=c-7", "not valid JSON"),
            ("purge", "{'customer': 'c-7'}", "not valid JSON"),
            ("purge", "[1]", "not valid JSON"),
            ("purge", r#"{"customer": 9007199254740993}"#, "rounded"),
            ("Bash", r#"{"description": "Make it", "command": "touch cut"#, "cut off"),
        ];
        let first = broken.iter().enumerate().fold(pay(7), |reply, (id, (tool, sent, _))| {
            reply.and_raw_call(format!("c{id}"), *tool, *sent)
        });
        let at_limit = pay(8)
            .and_raw_call("blank", "purge", "")
            .and_raw_call("note", "memory_write", r#"{"path": "a.md", "content": "Half of"#)
            .and_raw_call("last", "purge", r#"{"custo"#);
        model.take_requests();
        model.push([first, at_limit.at_output_limit(), pay(12_500)]);
        let outcome = run(&chat, "go").await;

        assert_eq!(outcome.status, Status::Completed, "{name}: {outcome:?}");
        assert_eq!((ledger.cents(), purges.take()), (vec![7, 8, 12_500], vec![]), "{name}");
        let expected = [&[Succeeded][..], &[Refused; 7], &[Succeeded, Refused, Refused, Succeeded]];
        assert_eq!(statuses(&outcome), expected.concat(), "{name}");
        let requests = model.take_requests();
        let shown = outcome.tool_calls[1..].iter().zip(requests[1].tool_results().split_off(1));
        for ((tool, sent, why), (call, told)) in broken.iter().zip(shown) {
            assert_eq!((call.name.as_str(), &call.arguments), (*tool, &json!(sent)));
            assert!(told.contains(why), "{name}: {told}");
        }
        assert!(requests[2].tool_results()[1..].iter().all(|told| told.contains("cut off")));
        assert!(agent.memory().read("a.md").await.is_err());
        assert!(!runtime.state_dir().join("workspace/cut").exists());

        requests.iter().for_each(|request| assert_unmarked(&request.json().to_string()));
        let history = chat.history().tail(100).await.unwrap();
        assert_unmarked(&json!([history, outcome]).to_string());
        let in_history =
            history[1].tool_calls().map(|call| (&call.name, &call.arguments, call.status));
        assert!(in_history.eq(outcome.tool_calls.iter().map(|call| (
            &call.name,
            &call.arguments,
            call.status
        ))));
    }
    runtime.shutdown().await.unwrap();
    assert!(within(prompts.next()).await.is_none(), "nobody was asked");
}

#[tokio::test]
#[ignore = "slow"]
async fn calls_with_one_id_or_none_each_run_once_and_get_their_own_result() {
    let (model, runtime) = pool::start().await;
    for name in FORMATS {
        let ledger = Ledger::default();
        let chat = chat(&runtime, define_on(name).tool(ledger.tool(), Permission::Allow)).await;
        let pay_as = |reply: Reply, id, cents| {
            reply.and_raw_call(id, "pay", json!({"cents": cents}).to_string())
        };
        // The last id has the form of the gateway's own.
        let ids = ["call_0", "call_0", "", "", "lag_123456789YQ"];
        for turn in 0..2 {
            let step = ids
                .iter()
                .zip(1..)
                .fold(Reply::new(), |reply, (id, cents)| pay_as(reply, *id, cents));
            model.take_requests();
            model.push([step, pay_as(Reply::new(), "call_0", 1)]);
            let outcome = run(&chat, "pay").await;

            let requests = model.take_requests();
            assert_eq!(
                requests[1].tool_results(),
                ["paid 1", "paid 2", "paid 3", "paid 4", "paid 5"],
                "{name}"
            );
            assert_eq!(requests[2].tool_results(), ["paid 1"], "{name} in turn {turn}");
            assert_unmarked(&requests[2].json().to_string());
            // Letta joins the id of a Responses item to the call's.
            let given = outcome.tool_calls.iter().map(|call| call.id.split('|').next().unwrap());
            assert!(given.eq(ids.into_iter().chain(["call_0"])), "{outcome:?}");
            let history = chat.history().tail(100).await.unwrap().pop().unwrap();
            assert!(
                history
                    .tool_calls()
                    .map(|call| &call.id)
                    .eq(outcome.tool_calls.iter().map(|call| &call.id))
            );
        }
        assert_eq!(ledger.cents(), [1, 2, 3, 4, 5, 1].repeat(2));

        chat.compact().await.unwrap();
        for cents in [6, 7] {
            model.push([pay_as(Reply::new(), "call_0", cents)]);
            run(&chat, "after a compaction").await;
            assert_eq!(last_request(&model).tool_results(), [format!("paid {cents}")], "{name}");
        }

        // Some models number their calls afresh in each step, with a character that others forbid.
        model.take_requests();
        model.push([8, 9].map(|cents| pay_as(Reply::new(), "pay:0", cents)));
        let outcome = run(&chat, "in two steps").await;
        let requests = model.take_requests();
        let told: Vec<_> = requests[1..].iter().map(|request| request.tool_results()).collect();
        assert_eq!(told, [["paid 8"], ["paid 9"]], "{name}");
        assert!(outcome.tool_calls.iter().all(|call| call.id.starts_with("pay:0")), "{outcome:?}");
        assert_eq!(ledger.cents()[12..], [6, 7, 8, 9], "{name}");
    }
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn the_quirks_of_chat_servers_are_mended_and_good_replies_are_left_alone() {
    let (model, runtime) = pool::start().await;
    let purges = Purges::default();
    let chat = chat(&runtime, define("desk").tool(purges.tool(), Permission::Allow)).await;
    let said = async |reply| {
        model.push([reply]);
        let turn = chat.send("hello").await.unwrap();
        let text = within(turn.text()).await.unwrap();
        let thought = |event| async move {
            if let Event::Reasoning { text, .. } = event { Some(text) } else { None }
        };
        (turn.filter_map(thought).collect::<String>().await, text)
    };
    let pieces =
        |pieces: &[&str]| pieces.iter().fold(Reply::new(), |reply, piece| reply.and_text(*piece));
    let parts = r#"{"content":[{"type":"thinking","thinking":[{"type":"text","text":"Hm."}]},{"type":"text","text":"Hi."}]}"#;
    for (reply, reasoning, text) in [
        (
            pieces(&["<th", "ink>They sound cross.", "</think>\n\n", "Hello."]),
            "They sound cross.",
            "Hello.",
        ),
        (pieces(&["Use <think>", "this</think> tag."]), "", "Use <think>this</think> tag."),
        (Reply::new().and_reasoning("Hm.").and_text("<think>a</think>"), "Hm.", "<think>a</think>"),
        (pieces(&["<", "b>Bold"]), "", "<b>Bold"),
        (chat_stream(&[parts], "stop"), "Hm.", "Hi."),
        (
            chat_stream(&[r#"{"content":"Done \ud83d"}"#, r#"{"content":"\ude00 now"}"#], "stop"),
            "",
            "Done 😀 now",
        ),
    ] {
        assert_eq!(said(reply).await, (reasoning.to_owned(), text.to_owned()));
    }
    assert!(!last_request(&model).json().to_string().contains("They sound cross"));

    for (function, expected) in [
        (r#""arguments":"{\"body\": \"One\nTwo\"}""#, json!({"body": "One\nTwo"})),
        (r#""arguments":"""#, json!({})),
        (r#""arguments":"null""#, json!({})),
        (r#""arguments":null"#, json!({})),
        (r#""other":1"#, json!({})),
        (r#""arguments":{"customer":"c-7"}"#, json!({"customer": "c-7"})),
    ] {
        // It has no index and no usage either, and ends with `stop`.
        let call =
            format!(r#"{{"tool_calls":[{{"id":"a","function":{{"name":"purge",{function}}}}}]}}"#);
        model.push([chat_stream(&[&call], "stop")]);
        assert_eq!(statuses(&run(&chat, "purge").await), [Succeeded], "{function}");
        assert_eq!(purges.take(), [expected]);
    }
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_result_in_a_string_is_read_and_a_tools_argument_is_not() {
    #[derive(Debug, PartialEq, serde::Deserialize, schemars::JsonSchema)]
    struct Place {
        city: String,
    }
    #[derive(Debug, PartialEq, serde::Deserialize, schemars::JsonSchema)]
    struct Trip {
        note: String,
        stop: Option<Place>,
    }
    let (model, runtime) = pool::start().await;
    let ledger = Ledger::default();
    let chat = chat(&runtime, define("desk").tool(ledger.tool(), Permission::Allow)).await;
    let oslo = || Place { city: "Oslo".into() };

    model.push([Reply::call("submit_result", json!({"value": r#"[{"city": "Oslo"}]"#}))]);
    assert_eq!(
        run(&chat, Input::text("list").returning::<Vec<Place>>()).await.value_as(),
        Ok(vec![oslo()])
    );
    model.push([Reply::call(
        "submit_result",
        json!({"note": "[1]", "stop": r#"{"city": "Oslo"}"#}),
    )]);
    let trip = run(&chat, Input::text("trip").returning::<Trip>()).await.value_as();
    assert_eq!(trip, Ok(Trip { note: "[1]".into(), stop: Some(oslo()) }));
    let cut =
        Reply::new().and_raw_call("cut", "submit_result", r#"{"city": "Os"#).at_output_limit();
    model.push([cut, Reply::call("submit_result", json!({"city": "Oslo"}))]);
    assert_eq!(run(&chat, Input::text("one").returning::<Place>()).await.value_as(), Ok(oslo()));

    model.push([Reply::call("pay", json!({"cents": "5"}))]);
    assert_eq!(statuses(&run(&chat, "pay").await), [Refused]);

    model.push(
        (0..11).map(|id| Reply::new().and_raw_call(format!("c{id}"), "pay", "{").at_output_limit()),
    );
    let error = run(&chat, "pay for ever").await.error.unwrap();
    assert_eq!(error.model_failure().unwrap().kind, ModelFailureKind::OutputLimit);
    assert!(ledger.cents().is_empty());
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn with_no_gateway_the_last_call_of_a_step_at_the_hosts_limit_is_refused() {
    let (model, runtime) = start_unguarded().await;
    let (ledger, settings) = (Ledger::default(), ModelSettings::default().max_output_tokens(50));
    let desk = define("desk").model_settings(settings).tool(ledger.tool(), Permission::Allow);
    let chat = chat(&runtime, desk).await;
    assert!(!runtime.is_guarded(ScriptedModel::MODEL).await.unwrap());

    let cut = pay(7).and_raw_call("cut", "pay", r#"{"cents": 125"#).at_output_limit();
    model.push([cut.usage(10, 0, 50), pay(12_500).usage(10, 0, 49)]);
    let outcome = run(&chat, "pay").await;
    if has_pinned_letta(&runtime).await {
        assert_eq!(statuses(&outcome), [Succeeded, Refused, Succeeded]);
        assert_eq!(ledger.cents(), [7, 12_500]);
    } else {
        // Later versions fail the whole step themselves.
        assert_eq!((outcome.status, ledger.cents()), (letta_agent::Status::Failed, vec![]));
    }
    assert_unmarked(&last_request(&model).json().to_string());
    runtime.shutdown().await.unwrap();
}
