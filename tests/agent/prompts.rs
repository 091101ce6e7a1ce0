use std::time::Duration;

use futures::FutureExt;
use letta_agent::{
    Answer, CallStatus::*, Decision, ErrorKind, InteractionKind, InteractionResponse, Limits,
    Permission, Status, testing::Reply,
};
use serde_json::json;

use crate::common::*;

#[tokio::test]
async fn every_way_of_not_answering_fails_closed_and_later_prompts_still_work() {
    let (model, runtime) = pool::start().await;
    let ledger = Ledger::default();
    let definition = || define("desk").tool(ledger.tool(), Permission::Ask);
    let hasty = chat(
        &runtime,
        definition().limits(Limits::default().prompt_expiry(Duration::from_millis(500))),
    )
    .await;
    let chat = chat(&runtime, definition()).await;
    let ask = async |chat: &letta_agent::Conversation, cents| {
        model.push([pay(cents)]);
        chat.send("pay").await.unwrap()
    };

    assert_eq!(statuses(&within(ask(&chat, 1).await.outcome()).await), [Denied], "no renderer");

    let mut prompts = runtime.interactions().connect().unwrap();
    assert_eq!(runtime.interactions().connect().unwrap_err().kind(), ErrorKind::AlreadyExists);
    let turn = ask(&chat, 2).await;
    drop(next_prompt(&mut prompts).await);
    assert_eq!(statuses(&within(turn.outcome()).await), [Denied], "dropped");

    let turn = ask(&hasty, 3).await;
    let prompt = next_prompt(&mut prompts).await;
    within(prompt.withdrawn()).await;
    assert!(!prompt.approve());
    assert_eq!(statuses(&within(turn.outcome()).await), [Denied], "expired");

    let turn = ask(&chat, 4).await;
    let prompt = next_prompt(&mut prompts).await;
    drop(prompts);
    assert!(!prompt.approve());
    assert_eq!(statuses(&within(turn.outcome()).await), [Denied], "disconnected");

    let mut prompts = runtime.interactions().connect().unwrap();
    let turn = ask(&chat, 5).await;
    assert!(next_prompt(&mut prompts).await.approve());
    assert_eq!(within(turn.outcome()).await.status, Status::Completed);
    assert_eq!(ledger.cents(), [5]);
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn parallel_calls_get_a_prompt_each_and_hold_up_no_other_conversation() {
    let (model, runtime) = pool::start().await;
    let ledger = Ledger::default();
    let note =
        letta_agent::Tool::with_schema("note", "", json!({}), |_: serde_json::Value, _| async {
            Ok(())
        });
    let desk = define("desk").tool(ledger.tool(), Permission::Ask).tool(note, Permission::Ask);
    let agent = runtime.open(desk.build().unwrap()).await.unwrap();
    let (slow, quick) =
        (agent.conversation("slow").await.unwrap(), agent.conversation("quick").await.unwrap());
    let mut prompts = runtime.interactions().connect().unwrap();

    model.push([pay(1).and_call("note", json!({"cents": 2, "memo": "\u{1b}[2J\u{202e}"})), pay(3)]);
    let parallel = slow.send("two").await.unwrap();
    let first = next_prompt(&mut prompts).await;
    let other = quick.send("one").await.unwrap();
    let others = next_prompt(&mut prompts).await;
    let origin = &others.request().origin;
    assert_eq!((origin.agent.as_str(), origin.conversation.as_str()), ("desk", "quick"));
    let approval = InteractionResponse::approve(&others.request().id);
    assert_eq!(slow.respond(approval.clone()).await.unwrap_err().kind(), ErrorKind::NotFound);
    quick.respond(approval).await.unwrap();
    assert_eq!(statuses(&within(other.outcome()).await), [Succeeded]);

    assert!(futures::StreamExt::next(&mut prompts).now_or_never().is_none(), "one at a time");
    assert!(
        matches!(&first.request().kind, InteractionKind::Approval { arguments, .. } if arguments["cents"] == 1)
    );
    assert_eq!(first.answer("yes").unwrap_err().kind(), ErrorKind::InvalidResponse);
    assert!(first.deny("Too early."));
    let second = next_prompt(&mut prompts).await;
    assert_eq!(second.request().text, r#"Run note with {"cents":2,"memo":"\u001b[2J\u202e"}?"#);
    assert!(second.approve());

    assert_eq!(statuses(&within(parallel.outcome()).await), [Denied, Succeeded]);
    assert!(last_request(&model).tool_results()[0].contains("Too early."));
    assert_eq!(ledger.cents(), [3]);
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_question_is_checked_asked_and_answered_as_a_tool_result() {
    let (model, runtime) = pool::start().await;
    let chat = chat(&runtime, define("desk").ask_user()).await;
    let mut prompts = runtime.interactions().connect().unwrap();
    let options = |ids: &[&str]| {
        ids.iter().map(|id| json!({"id": id, "label": "\u{1b}[31mRed"})).collect::<Vec<_>>()
    };
    let questions = [
        json!({"question": "x".repeat(1001)}),
        json!({"question": "Which?", "options": options(&["a"; 2])}),
        json!({"question": "Which?", "options": options(&"a b c d e f g h i j k l m".split(' ').collect::<Vec<_>>())}),
        json!({"question": "Which?", "free_text": false}),
        json!({"question": "Which\u{7}?", "options": options(&["a", "b"])}),
        json!({"question": "Why?"}),
    ];
    model.push([questions
        .into_iter()
        .fold(Reply::new(), |reply, question| reply.and_call("ask_user", question))]);

    let turn = chat.send("choose").await.unwrap();
    let which = next_prompt(&mut prompts).await;
    assert_eq!(which.request().text, "Which?");
    assert!(
        matches!(&which.request().kind, InteractionKind::Question { options, .. } if options[0].label == "Red")
    );
    assert_eq!(which.answer("typed").unwrap_err().kind(), ErrorKind::InvalidResponse);
    which.answer(Answer::options(["b"])).unwrap();
    assert!(next_prompt(&mut prompts).await.approve(), "approving a question cancels it");

    assert_eq!(
        statuses(&within(turn.outcome()).await),
        [Refused, Refused, Refused, Refused, Succeeded, Denied]
    );
    let request = last_request(&model);
    assert_eq!(request.tool_results()[4], r#"{"options":["b"]}"#);
    assert_eq!(request.user_texts(), ["choose"], "a response is never a chat message");
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn the_host_sets_the_sizes_of_questions_and_responses() {
    let (model, runtime) = pool::start().await;
    let limits = Limits::default().max_question_chars(1500).max_question_options(1);
    let desk = define("desk").ask_user().tool(Ledger::default().tool(), Permission::Ask);
    let agent = runtime.open(desk.limits(limits.max_response_chars(5)).build().unwrap());
    let agent = agent.await.unwrap();
    let mut prompts = runtime.interactions().connect().unwrap();
    let two = ["a", "b"].map(|id| json!({"id": id, "label": id}));
    model.push([Reply::call("ask_user", json!({"question": "Which?", "options": two}))
        .and_call("ask_user", json!({"question": "x".repeat(1501)}))
        .and_call("ask_user", json!({"question": "x".repeat(1500)}))
        .and_call("pay", json!({"cents": 1}))
        .and_call("pay", json!({"cents": 2}))]);

    let turn = agent.conversation("main").await.unwrap().send("ask").await.unwrap();
    let question = next_prompt(&mut prompts).await;
    let too_long = InteractionResponse::answer(&question.request().id, "éééééé");
    let error = runtime.interactions().respond(too_long).unwrap_err();
    assert!(error.to_string().contains("over 5 characters"), "{error}");
    question.answer("ééééé").unwrap();
    assert!(next_prompt(&mut prompts).await.deny("Never again"));
    assert!(next_prompt(&mut prompts).await.defer());

    let outcome = within(turn.outcome()).await;
    assert_eq!(statuses(&outcome), [Refused, Refused, Succeeded, Denied, Pending]);
    assert!(
        last_request(&model).mentions("Never") && !last_request(&model).mentions("Never again")
    );
    let parked = outcome.tool_calls[4].approval_id.as_ref().unwrap();
    let refused = agent.resolve(parked, Decision::denied_by("boss").reason("Never again")).await;
    assert_eq!(refused.unwrap_err().kind(), ErrorKind::InvalidInput);
    runtime.shutdown().await.unwrap();
}
