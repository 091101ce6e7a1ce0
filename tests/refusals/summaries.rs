//! A summary replaces history only if it is whole, and never what the model has yet to read.

use futures::StreamExt;
use letta_agent::{
    CallStatus, Event, Input, ModelFailureKind, ModelSettings, Status,
    history::RecordKind,
    testing::{Reply, ScriptedModel},
};

use crate::{
    common::*,
    picky::{Rule::*, *},
};

fn small_window() -> ModelSettings {
    ModelSettings::default().context_window(8192)
}

#[tokio::test]
async fn a_blank_or_cut_summary_is_asked_for_again_or_the_history_stays() {
    let picky = Picky::start(&[]).await;
    let blank = || Reply::new().and_reasoning("Hm.");
    for name in ALL_FORMATS {
        let chat = picky.chat(name).await;
        run(&chat, "I am Ann").await;
        picky.model.push([blank(), Reply::text(" \n"), Reply::text("Ann sa").at_output_limit()]);
        assert_error(
            &chat.compact().await.unwrap_err(),
            letta_agent::ErrorKind::Server,
            "history stays",
        );
        assert!(picky.costs_one_request(&chat).await.mentions("I am Ann"), "{name}");

        picky.model.push([blank(), Reply::text("Ann sa").at_output_limit()]);
        chat.compact().await.unwrap();
        let prompt = last_request(&picky.model).system();
        assert!(prompt.contains("promises") && !prompt.contains("code"), "{prompt}");
        let records = chat.history().load().await.unwrap().records;
        assert_eq!(
            (records[0].kind(), records[0].text()),
            (RecordKind::Summary, "Summary.".into())
        );
    }

    // An answer stands even where a compaction follows it at once and fails. Newer versions of Letta
    // wait for the next turn, which then fails alone.
    let chat = chat(&picky.runtime, define("full").model_settings(small_window())).await;
    let long = "Noted.".repeat(4_500);
    picky.model.push([Reply::text(&long).usage(7_000, 0, 5), blank(), blank(), blank()]);
    assert_eq!(run(&chat, "I am Bob").await.into_result().unwrap().text, long);
    run(&chat, "next").await;
    assert_eq!(run(&chat, "again").await.text, "ok");
    let summary = picky.model.requests().into_iter().rfind(is_summary).unwrap();
    assert!(summary.mentions("I am Bob") && summary.mentions("Noted."));
    picky.stop().await;
}

#[tokio::test]
async fn a_transcript_that_is_too_long_is_summarised_whole_in_parts() {
    let picky = Picky::start(&[]).await;
    let chat = picky.chat(ScriptedModel::MODEL).await;
    let facts: String = (0..1_500).map(|number| format!("fact-{number}. ")).collect();
    run(&chat, facts).await;
    picky.refuse(&[BytesOver(8_000)]);
    picky.model.take_requests();
    chat.compact().await.unwrap();
    let is_taken = |it: &&_| !is_trial(it) && it.json().to_string().len() <= 8_000;
    let requests = picky.model.take_requests();
    let parts: Vec<_> = requests.iter().filter(is_taken).collect();
    assert!(parts.len() > 1 && parts[1..].iter().all(|part| part.mentions("Summary.")));
    assert!(
        (0..1_500).all(|number| parts.iter().any(|it| it.mentions(&format!("fact-{number}."))))
    );
    picky.stop().await;
}

#[tokio::test]
#[ignore = "slow"]
async fn what_the_model_has_yet_to_read_is_shown_or_fails_the_turn() {
    let picky = Picky::start(&[BytesOver(33_000)]).await;
    for name in ALL_FORMATS {
        let agent =
            picky.runtime.open(picky.define(name).model_settings(small_window()).build().unwrap());
        let agent = agent.await.unwrap();
        let chat = agent.conversation("result").await.unwrap();
        let outcome = run(&chat, "do:read 27000").await;
        assert_eq!(
            (outcome.text.as_str(), statuses(&outcome)),
            ("ok", vec![CallStatus::Succeeded]),
            "{name}: {outcome:?}"
        );
        let step = picky.model.take_requests().into_iter().rfind(|it| !is_summary(it)).unwrap();
        assert!(step.mentions(&format!("{}The end.", "page ".repeat(5_400))), "{name}");

        let outcome = run(&chat, "do:read 31900").await;
        let kind = outcome.error.as_ref().and_then(|it| it.model_failure()).map(|it| it.kind);
        assert_eq!(
            (outcome.status, kind),
            (Status::Failed, Some(ModelFailureKind::InputTooLong)),
            "{name}: {outcome:?}"
        );
        assert_eq!(run(&chat, "next").await.text, "ok", "{name}");

        // With so few messages, Letta summarises them all.
        for (key, input) in
            [("short", Input::text("Why?")), ("picture", Input::text("Why?").with_image(picture()))]
        {
            let chat = agent.conversation(key).await.unwrap();
            run(&chat, "one").await;
            picky.model.push([Reply::error(400, "prompt is too long")]);
            let turn = chat.send(input).await.unwrap();
            assert_eq!(within(turn.text()).await.unwrap(), "ok", "{name}");
            let request = last_request(&picky.model);
            assert_eq!(
                (request.user_text().as_str(), pictures(&request)),
                ("Why?", usize::from(key == "picture")),
                "{name}"
            );
            let events = turn.collect::<Vec<_>>().await;
            assert_eq!(events.iter().filter(|it| matches!(it, Event::Compacted { .. })).count(), 1);
        }
    }
    picky.stop().await;
}

#[tokio::test]
async fn a_failed_input_that_a_summary_took_in_is_not_left_standing() {
    let (model, runtime) = pool::start().await;
    let chat = chat(&runtime, define("desk")).await;
    run(&chat, "one").await;
    let overflow = Reply::error(400, "prompt is too long");
    model.push([overflow, Reply::text("They want a refund."), Reply::error(401, "No")]);
    assert_eq!(run(&chat, "Refund me").await.status, Status::Failed);
    run(&chat, "Hello?").await;
    assert!(
        last_request(&model)
            .mentions("They want a refund. (The user's last request in this summary failed")
    );
    runtime.shutdown().await.unwrap();
}
