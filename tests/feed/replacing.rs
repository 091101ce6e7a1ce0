//! Replacing turns by another, in one step.

use letta_agent::{Conversation, ErrorKind, Input, Permission, Status, testing::Reply};

use crate::{common::*, rewind::in_transcript, say};

async fn replace(
    chat: &Conversation,
    old: &str,
    new: &str,
) -> letta_agent::Result<letta_agent::Outcome> {
    Ok(within(chat.replace(old, Input::text(new).key(new)).await?.outcome()).await)
}

#[tokio::test]
async fn what_the_replaced_turns_did_is_still_shown_and_a_repeat_replaces_nothing() {
    let ((model, runtime), ledger) = (pool::start().await, Ledger::default());
    let chat = chat(&runtime, define("desk").tool(ledger.tool(), Permission::Allow)).await;
    model.push([Reply::text("Hello."), Reply::text("Yes?"), pay(49)]);
    for key in ["a", "b", "c"] {
        say(&chat, key).await;
    }
    let shown = async || {
        Vec::from_iter(
            chat.rewound_calls()
                .await
                .unwrap()
                .into_iter()
                .map(|(before, call)| (before, call.output.unwrap())),
        )
    };
    replace(&chat, "c", "d").await.unwrap();
    assert_eq!(shown().await, [(2, "paid 49".to_owned())]);
    let (first, copy) = tokio::join!(replace(&chat, "b", "e"), replace(&chat, "b", "e"));
    assert_eq!(first.unwrap(), copy.unwrap());
    assert_eq!(shown().await, [(1, "paid 49".to_owned())]);
    assert_eq!(last_request(&model).user_texts(), ["a", "e"]);

    replace(&chat, "a", "e").await.unwrap();
    assert_eq!(replace(&chat, "gone", "f").await.unwrap_err().kind(), ErrorKind::NotFound);
    assert_eq!(replace(&chat, "a", " ").await.unwrap_err().kind(), ErrorKind::InvalidInput);
    assert_eq!(
        (in_transcript(&chat).await, model.requests().len()),
        (vec!["a".into(), "e".into()], 6)
    );
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
#[ignore = "slow"]
async fn a_crash_at_any_write_leaves_the_old_turns_or_the_new_one() {
    let (_model, runtime) = pool::start().await;
    for definition in [define("once"), define("resumes").resume_after_crash()] {
        let agent = runtime.open(definition.build().unwrap()).await.unwrap();
        let (mut kept, mut replaced) = (0, 0);
        // The later steps are those of any turn.
        for step in 0..24 {
            let chat = agent.conversation(step.to_string()).await.unwrap();
            for key in ["a", "b"] {
                say(&chat, key).await;
            }
            runtime.cut_off_at(step);
            let _ = replace(&chat, "b", "new").await;
            if !runtime.was_cut_off() {
                break;
            }
            match chat.turn("new").await.unwrap() {
                Some(turn) => {
                    let status = within(turn.outcome()).await.status;
                    assert!(status == Status::Completed || agent.definition().id() == "once");
                    assert_eq!(in_transcript(&chat).await, ["a", "new"], "step {step}");
                    replaced += 1;
                }
                None => {
                    assert_eq!(in_transcript(&chat).await, ["a", "b"], "step {step}");
                    kept += 1;
                }
            }
        }
        assert!(kept >= 2 && replaced >= 4, "{kept} kept, {replaced} replaced");
    }
    runtime.shutdown().await.unwrap();
}
