//! Whatever a provider refuses, the turn is repaired, or it fails alone.

use std::time::Duration;

use axum::{Json, http::StatusCode, response::IntoResponse};
use futures::StreamExt;
use letta_agent::{
    CallStatus, Decision, Event, Input, ModelFailureKind as Kind, ModelSettings, Outcome,
    Permission, Provider, Status, Tool,
    testing::{Gate, Reply, ScriptedModel, TestRuntime},
};
use serde_json::{Value, json};

use crate::{
    common::{front::front, *},
    picky::{Rule::*, *},
};

const CHAT: &str = ScriptedModel::MODEL;

fn kind(outcome: &Outcome) -> Kind {
    let failure = outcome.error.as_ref().and_then(|error| error.model_failure());
    failure.unwrap_or_else(|| panic!("{outcome:?}")).kind
}

#[tokio::test]
async fn a_refused_message_fails_its_turn_and_is_left_out_of_the_next() {
    for (rule, name) in [Word, WordInReply].into_iter().cycle().zip(ALL_FORMATS) {
        let picky = Picky::start(&[rule]).await;
        let chat = picky.chat(name).await;
        run(&chat, "one").await;
        for input in [Input::text(POISON).with_image(picture()), Input::event(POISON)] {
            assert_eq!(run(&chat, input).await.status, Status::Failed, "{name}");
        }
        let request = picky.costs_one_request(&chat).await;
        assert_eq!(
            (request.user_texts(), pictures(&request)),
            (vec!["one".into(), "And now?".into()], 0)
        );
        assert_unmarked(&request.json().to_string());

        // Nor does a summary get it, even straight after the failure.
        let chat = picky.runtime.open(picky.define(name).build().unwrap()).await.unwrap();
        let chat = chat.conversation("compacted").await.unwrap();
        run(&chat, "one").await;
        run(&chat, POISON).await;
        picky.model.take_requests();
        chat.compact().await.unwrap();
        let summaries = picky.model.take_requests();
        assert!(summaries.len() == 1 && summaries[0].mentions("one"), "{name}: {summaries:?}");
        picky.stop().await;
    }
}

#[tokio::test]
async fn a_message_that_failed_for_any_cause_is_shown_once_when_it_is_sent_again() {
    let (model, runtime) = pool::start().await;
    let chat = chat(&runtime, define("desk")).await;
    let hour = Duration::from_secs(3600);
    model.push([Reply::error(429, "Later").retry_after(hour), Reply::error(401, "No")]);
    for key in ["1", "2", "3"] {
        run(&chat, Input::text("Refund me").key(key)).await;
    }
    assert_eq!(last_request(&model).user_texts(), ["Refund me"]);

    // The model has answered this one, if not to the end.
    model.push([Reply::text("So").at_output_limit()]);
    run(&chat, "Why?").await;
    run(&chat, "Go on").await;
    assert_eq!(last_request(&model).user_texts(), ["Refund me", "Why?", "Go on"]);
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
#[ignore = "slow"]
async fn a_refused_result_or_earlier_text_is_withheld_and_the_call_is_still_told_of() {
    for (rule, name) in [WordInReply, Word].into_iter().cycle().zip(ALL_FORMATS) {
        let picky = Picky::start(&[]).await;
        let chat = picky.chat(name).await;
        for text in ["I am Ann", "do:say it", "do:muse", "do:pay 5"] {
            run(&chat, text).await;
        }
        picky.refuse(&[rule]);
        if rule == WordInReply {
            assert_eq!(run(&chat, "first").await.status, Status::Failed, "{name}");
        }
        // The repair is learnt on the way to the call, and the call's own result is refused.
        let outcome = run(&chat, "do:look").await;
        assert_eq!(
            (outcome.status, statuses(&outcome)),
            (Status::Failed, vec![CallStatus::Succeeded]),
            "{name}: {outcome:?}"
        );

        let turn = chat.send("next").await.unwrap();
        assert_eq!(within(turn.text()).await.unwrap(), "ok", "{name}");
        assert!(turn.collect::<Vec<_>>().await.iter().any(|it| matches!(it, Event::Retry { .. })));
        let request = last_request(&picky.model);
        for kept in ["I am Ann", "paid 5", "The call ran.", "look finished"] {
            assert!(request.mentions(kept), "{name}: {kept} in {}", request.json());
        }

        // A gateway that has forgotten the conversation finds the repair in its history.
        let gate = Gate::new();
        picky.model.push([Reply::new().and_wait(&gate)]);
        let turn = chat.send("wait").await.unwrap();
        within(gate.reached()).await;
        within(turn.cancel()).await;
        picky.costs_one_request(&chat).await;

        chat.compact().await.unwrap();
        assert!(last_request(&picky.model).mentions("I am Ann"), "{name}");
        assert_eq!(picky.ledger.cents(), [5]);
        picky.stop().await;
    }
}

#[tokio::test]
async fn a_decision_that_a_failed_turn_carried_is_told_again() {
    let (model, runtime) = pool::start().await;
    let ledger = Ledger::default();
    let desk = define("desk").tool(ledger.tool(), Permission::Defer);
    let agent = runtime.open(desk.build().unwrap()).await.unwrap();
    let chat = agent.conversation("main").await.unwrap();
    for (cents, decision, told) in [
        (1, Decision::approved_by("ann"), "paid 1"),
        (2, Decision::denied_by("bob"), "denied by bob"),
    ] {
        model.push([pay(cents), Reply::text("Asked."), Reply::error(400, "no")]);
        let id = run(&chat, "pay").await.tool_calls[0].approval_id.clone().unwrap();
        let follow_up = agent.resolve(&id, decision).await.unwrap();
        assert_eq!(within(follow_up.outcome()).await.status, Status::Failed);
        run(&chat, "Well?").await;
        assert!(last_request(&model).mentions(told));
    }
    assert_eq!(ledger.cents(), [1]);
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
#[ignore = "slow"]
async fn a_form_that_the_provider_refuses_is_repaired_once_for_all_conversations() {
    let [_, claude, gpt, gemini] = ALL_FORMATS;
    for (name, rules) in [
        (CHAT, &[Field("store"), Field("temperature"), Field("max_completion_tokens")][..]),
        (CHAT, &[Field("minimum"), SystemRole, LimitOver(8_192)]),
        (CHAT, &[UserAfterTool, UserAfterUser, LongCallId, ListOfParts]),
        (CHAT, &[Field("bytes"), WindowOf(32_000)]),
        (claude, &[Field("cache_control"), Field("temperature")]),
        (gpt, &[Field("prompt_cache_key"), Field("format")]),
        (gemini, &[Field("thinkingConfig"), Field("systemInstruction"), LimitOver(4_096)]),
    ] {
        let picky = Picky::start(rules).await;
        let gate = Gate::new();
        let slow = Tool::with_state("slow", "Wait", gate.clone(), |gate, (), _| async move {
            gate.pass().await;
            Ok(())
        });
        let desk = picky.define(name).tool(slow, Permission::Allow);
        let desk = desk.model_settings(ModelSettings::default().temperature(0.5));
        let agent = picky.runtime.open(desk.build().unwrap()).await.unwrap();
        let chat = agent.conversation("main").await.unwrap();
        run(&chat, "do:pay 1").await.into_result().unwrap_or_else(|it| panic!("{rules:?}: {it}"));

        // A cancel during a tool leaves a result with no reply after it.
        picky.model.push([Reply::call("slow", json!({}))]);
        let turn = chat.send("wait").await.unwrap();
        within(gate.reached()).await;
        within(turn.cancel()).await;
        run(&chat, "next").await.into_result().unwrap_or_else(|it| panic!("{rules:?}: {it}"));

        let request = picky.costs_one_request(&chat).await;
        let sent = request.json().to_string();
        assert!(sent.contains("You help customers.") && sent.contains("paid 1"), "{sent}");
        assert_eq!(sent.contains("temperature"), !rules.contains(&Field("temperature")), "{sent}");
        picky.costs_one_request(&agent.conversation("other").await.unwrap()).await;
        assert_eq!(picky.ledger.cents(), [1]);
        picky.stop().await;
    }
}

#[tokio::test]
async fn a_field_that_an_error_names_is_dropped_with_no_trial() {
    let model = ScriptedModel::start(|request| match request.json() {
        body if body.get("store").is_some() => Reply::error(
            400,
            "Invalid JSON payload received. Unknown name \"store\": Cannot find field.",
        ),
        body if body["temperature"] == 0.5 => Reply::error(
            400,
            "Unsupported value: 'temperature' does not support 0.5 with this model.",
        ),
        _ => Reply::text("ok"),
    });
    let model = model.await.unwrap();
    let runtime = pool::start_with(&model, |builder| builder).await;
    let warm = |id, it| define(id).model_settings(ModelSettings::default().temperature(it));
    let chat = chat(&runtime, warm("desk", 0.5)).await;
    for requests in [3, 1] {
        assert_eq!(
            (run(&chat, "hi").await.text.as_str(), model.take_requests().len()),
            ("ok", requests)
        );
    }
    run(&self::chat(&runtime, warm("other", 1.0)).await, "hi").await;
    assert_eq!(last_request(&model).json()["temperature"], 1.0);
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
#[ignore = "slow"]
async fn a_size_in_any_words_is_a_compaction_unless_it_is_the_inputs() {
    let said = [
        (400, "Fehler 7731"),
        (413, "<html>413</html>"),
        (
            429,
            "Request too large for gpt-4.1 in organization org-1 on tokens per min (TPM): Limit 3000",
        ),
        (400, "Prompt exceeds max length"),
        (400, "Your text and image input exceeds the context window of this model"),
    ];
    for ((status, words), name) in said.into_iter().zip(ALL_FORMATS.into_iter().cycle()) {
        let model = ScriptedModel::start(move |request| match request.json().to_string().len() {
            12_000.. => Reply::error(status, words),
            _ => Reply::text(if is_summary(request) { "Summary." } else { "ok" }),
        });
        let model = model.await.unwrap();
        let runtime = pool::start_with(&model, |builder| builder).await;
        let chat = chat(&runtime, define_on(name)).await;
        let mut compactions = 0;
        for turn in 0..4 {
            let text = format!("{turn} {}", "word ".repeat(700));
            let turn = chat.send(Input::text(&text).with_image(picture())).await.unwrap();
            assert_eq!(
                within(turn.text()).await.unwrap_or_else(|it| panic!("{words}: {it}")),
                "ok"
            );
            let request = last_request(&model);
            assert!(request.mentions(&text) && pictures(&request) > 0, "{words}");
            let is_compaction = |it: &Event| matches!(it, Event::Compacted { summary, .. } if summary == "Summary.");
            compactions +=
                turn.collect::<Vec<_>>().await.iter().filter(|it| is_compaction(it)).count();
        }
        assert!(compactions > 0, "{words}");

        model.take_requests();
        assert_eq!(kind(&run(&chat, "giant ".repeat(2_200)).await), Kind::InputTooLong, "{words}");
        assert!(!model.take_requests().iter().any(is_summary), "{words}");
        assert_eq!(run(&chat, "next").await.text, "ok");
        runtime.shutdown().await.unwrap();
    }
}

#[tokio::test]
async fn an_accounts_trouble_changes_nothing_in_the_conversation() {
    let picky = Picky::start(&[]).await;
    let chat = picky.chat(ScriptedModel::ANTHROPIC_MODEL).await;
    run(&chat, Input::text("one").with_image(picture())).await;
    let before = picky.costs_one_request(&chat).await;

    picky.model.push([Reply::error(400, "You have reached your specified API usage limits.")]);
    assert_eq!(kind(&run(&chat, Input::text("two").with_image(picture())).await), Kind::RateLimit);
    picky.refuse(&[BytesOver(0)]);
    assert_eq!(kind(&run(&chat, Input::text("three").with_image(picture())).await), Kind::Other);
    let requests = picky.model.take_requests();
    assert!(requests.len() <= 8 && !requests.iter().any(is_summary), "{}", requests.len());

    picky.refuse(&[]);
    let after = picky.costs_one_request(&chat).await;
    let frame = |request: &letta_agent::testing::ModelRequest| {
        let mut body = request.json().clone();
        body["messages"].take();
        (body, pictures(request))
    };
    assert_eq!(frame(&after), frame(&before));
    picky.stop().await;
}

#[tokio::test]
#[ignore = "slow"]
async fn a_picture_reaches_any_provider_or_fails_its_turn_alone() {
    for name in ALL_FORMATS {
        let picky = Picky::start(&[PicturesOver(2)]).await;
        let show = Tool::new("show", "Show", |(), cx| async move {
            cx.attach_image(picture());
            Ok("Here.")
        });
        let chat = chat(&picky.runtime, picky.define(name).tool(show, Permission::Allow)).await;
        run(&chat, Input::text("one").with_image(picture())).await.into_result().unwrap();
        picky.model.push([Reply::call("show", json!({}))]);
        run(&chat, "show").await.into_result().unwrap();
        assert_eq!(pictures(&picky.costs_one_request(&chat).await), 2, "{name}");

        // The earlier ones make room.
        run(&chat, Input::image(picture()).with_image(picture())).await.into_result().unwrap();
        assert_eq!(pictures(&picky.costs_one_request(&chat).await), 2, "{name}");

        picky.refuse(&[PicturesOver(0)]);
        assert_eq!(
            kind(&run(&chat, Input::text("two").with_image(picture())).await),
            Kind::ImageRefused
        );
        assert_eq!(run(&chat, "next").await.text, "ok", "{name}");
        let request = picky.costs_one_request(&chat).await;
        assert!(request.user_texts()[0].starts_with("one"), "{name}: {}", request.json());
        picky.stop().await;
    }
}

#[tokio::test]
async fn earlier_pictures_outlast_the_gateways_memory_and_reach_a_fork() {
    let (model, mut runtime) = start().await;
    let show = Tool::new("show", "Show", |(), cx| async move {
        cx.attach_image(picture());
        Ok("Here.")
    });
    let desk = || define("desk").tool(show.clone(), Permission::Allow);
    let main = chat(&runtime, desk()).await;
    model.push([Reply::call("show", json!({}))]);
    let input = Input::text("this").with_image(picture()).with_text("or").with_image(picture());
    run(&main, input).await.into_result().unwrap();
    let before = messages(last_request(&model).json()).to_vec();
    let fork = main.fork("copy").await.unwrap();

    runtime.restart().await.unwrap();
    let agent = runtime.open(desk().build().unwrap()).await.unwrap();
    for key in [fork.key(), main.key()] {
        run(&agent.conversation(key).await.unwrap(), "next").await.into_result().unwrap();
        let request = last_request(&model);
        assert_eq!((pictures(&request), &messages(request.json())[..before.len()]), (3, &*before));
    }
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_picture_outlasts_an_outage() {
    let (model, runtime) = pool::start().await;
    let chat = chat(&runtime, define_on(ScriptedModel::ANTHROPIC_MODEL)).await;
    model.push(vec![Reply::error(503, "Overloaded"); 3]);
    assert_eq!(run(&chat, Input::text("look").with_image(picture())).await.text, "ok");
    assert_eq!(pictures(&last_request(&model)), 1);
    runtime.shutdown().await.unwrap();
}

fn chat_stream(deltas: &[Value], finish_reason: &str) -> Reply {
    let event = |choice: Value| format!("data: {}\n\n", json!({"choices": [choice]}));
    let events: String = deltas.iter().map(|delta| event(json!({"delta": delta}))).collect();
    let end = event(json!({"delta": {}, "finish_reason": finish_reason}));
    Reply::raw(format!("{events}{end}data: [DONE]\n\n"))
}

#[tokio::test]
async fn a_calls_signature_goes_back_with_it_until_the_provider_refuses_it() {
    let valid = std::sync::Arc::new(std::sync::Mutex::new("c2ln"));
    let in_force = valid.clone();
    let model = ScriptedModel::start(move |request| {
        let calls = messages(request.json()).iter().filter_map(|it| it["tool_calls"].get(0));
        let mut signatures =
            calls.map(|call| &call["extra_content"]["google"]["thought_signature"]);
        let valid = *in_force.lock().unwrap();
        match signatures.all(|it| it == valid || it == "skip_thought_signature_validator") {
            true => Reply::text("ok"),
            false => Reply::error(400, "Function call is missing a thought_signature"),
        }
    });
    let model = model.await.unwrap();
    let (runtime, ledger) = (pool::start_with(&model, |builder| builder).await, Ledger::default());
    let chat = chat(&runtime, define("desk").tool(ledger.tool(), Permission::Allow)).await;
    let function = json!({"name": "pay", "arguments": "{\"cents\":1}"});
    let extra = json!({"google": {"thought_signature": "c2ln"}});
    // Gemini sends no index, and has sent no id.
    let call = json!({"id": "", "type": "function", "function": function, "extra_content": extra});
    model.push([chat_stream(&[json!({"tool_calls": [call]})], "stop")]);
    assert_eq!(run(&chat, "pay").await.text, "ok");
    assert_eq!(run(&chat, "next").await.text, "ok");
    let requests = model.take_requests();
    let sent = requests.last().unwrap().json().to_string();
    assert!(requests.len() == 3 && sent.contains("c2ln") && !sent.contains("reasoning"), "{sent}");

    *valid.lock().unwrap() = "another key's";
    assert_eq!(run(&chat, "again").await.text, "ok");
    assert!(last_request(&model).mentions("paid 1") && ledger.cents() == [1]);
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_chat_servers_own_ways_are_understood() {
    let (model, runtime) = pool::start().await;
    let ledger = Ledger::default();
    let chat = chat(&runtime, define("desk").tool(ledger.tool(), Permission::Allow)).await;
    let pieces =
        |pieces: &[&str]| pieces.iter().fold(Reply::new(), |it, piece| it.and_text(*piece));
    for reason in ["eos", "eos_token", "end_turn", "STOP"] {
        model.push([chat_stream(&[json!({"content": "Whole."})], reason)]);
        assert_eq!(run(&chat, "hi").await.into_result().unwrap().text, "Whole.");
    }

    for written in [
        &["<tool", "_call>{\"name\": \"pay\", \"arguments\": {\"cents\": 1}}", "</tool_call>"][..],
        &["[TOOL_CALLS]", "pay[ARGS]{\"cents\": 1}"],
        &["{\"name\": \"pay\", ", "\"parameters\": {\"cents\": 1}}"],
    ] {
        model.push([pieces(written)]);
        let outcome = run(&chat, "pay").await;
        assert_eq!((outcome.text.as_str(), statuses(&outcome)), ("ok", vec![CallStatus::Refused]));
        assert!(last_request(&model).tool_results()[0].contains("as text"));
    }
    assert!(ledger.cents().is_empty());

    for (said, answer) in [
        (&["{\"name\": ", "\"Ann\"}"][..], "{\"name\": \"Ann\"}"),
        (&["It ends at `</think>`."], "It ends at `</think>`."),
        (&["They sound ", "cross.</th", "ink>\n\nOne ", "moment."], "One moment."),
        // From now on the tag is expected, until a reply lacks it.
        (&["They sound ", "cross.</think>", "Two."], "Two."),
        (&["Just ", "text."], "Just text."),
        (&["They sound cross.</think>Three."], "Three."),
    ] {
        model.push([pieces(said)]);
        let turn = chat.send("hi").await.unwrap();
        assert_eq!(within(turn.text()).await.unwrap(), answer);
        assert_eq!(chat.history().tail(1).await.unwrap()[0].text(), answer);
        let was_taken_back =
            turn.collect::<Vec<_>>().await.iter().any(|it| matches!(it, Event::Retry { .. }));
        assert_eq!(was_taken_back, answer == "One moment.");
    }
    assert!(!last_request(&model).mentions("cross"));
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn what_a_server_reports_of_its_limits_is_used() {
    let model = ScriptedModel::start(|request| {
        let tokens = request.json().to_string().len() as u64 / 4;
        match tokens + output_limit(request.json()).unwrap() {
            8_193.. => Reply::error(400, "This model's maximum context length is 8192 tokens."),
            _ => Reply::text(if is_summary(request) { "Summary." } else { "ok" }),
        }
    });
    let model = model.await.unwrap();
    let limited = std::sync::Arc::new(std::sync::atomic::AtomicBool::new(true));
    let url = front(&model, move |request| {
        if request.uri().path().ends_with("/models") {
            let models = json!([{"id": "scripted", "max_model_len": 8192}, {"id": "scripted-2", "context_window": 8192, "max_completion_tokens": 512}]);
            return Some(Json(json!({"data": models})).into_response());
        }
        let error =
            Json(json!({"message": "Too many tokens processed", "code": "token_quota_exceeded"}));
        let is_first = limited.swap(false, std::sync::atomic::Ordering::SeqCst);
        is_first
            .then(|| (StatusCode::TOO_MANY_REQUESTS, [("retry-after", "1")], error).into_response())
    });
    let provider = Provider::openai_compatible(url.await);
    let runtime =
        TestRuntime::start_with(&model, |builder| builder.provider(provider)).await.unwrap();
    let chat = chat(&runtime, define("desk")).await;
    for _ in 0..8 {
        assert_eq!(run(&chat, "word ".repeat(900)).await.into_result().unwrap().text, "ok");
    }
    let requests = model.take_requests();
    let summaries = requests.iter().filter(|it| is_summary(it)).count();
    assert!(
        summaries > 0 && requests.len() == 8 + summaries,
        "none is refused: {}",
        requests.len()
    );

    run(&self::chat(&runtime, define("short").model(ScriptedModel::OTHER_MODEL)).await, "hi").await;
    assert_eq!(output_limit(last_request(&model).json()), Some(512));
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn one_conversations_size_costs_no_other_its_output_and_no_history_is_summarised_in_vain() {
    let picky = Picky::start(&[WindowOf(20_000)]).await;
    let agent = picky.runtime.open(picky.define(CHAT).build().unwrap()).await.unwrap();
    run(&agent.conversation("long").await.unwrap(), "word ".repeat(14_000))
        .await
        .into_result()
        .unwrap();
    assert_eq!(output_limit(last_request(&picky.model).json()), Some(1_024));
    let short = picky.costs_one_request(&agent.conversation("short").await.unwrap()).await;
    assert_eq!(output_limit(short.json()), Some(16_384));
    picky.stop().await;

    let model = ScriptedModel::start(|request| match request.mentions("You help customers.") {
        true => Reply::error(429, "Request too large on tokens per min (TPM): Limit 300"),
        false => Reply::text("Summary."),
    });
    let model = model.await.unwrap();
    let runtime = pool::start_with(&model, |builder| builder).await;
    let chat = chat(&runtime, define("desk")).await;
    model.push([Reply::text("ok")]);
    run(&chat, "one").await;
    for text in ["two".to_owned(), "long ".repeat(500)] {
        assert_eq!(kind(&run(&chat, text).await), Kind::InputTooLong);
    }
    assert!(!model.requests().iter().any(is_summary));
    runtime.shutdown().await.unwrap();
}
