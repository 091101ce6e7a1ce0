//! A host that is killed in the middle of a fork.

use letta_agent::{Conversation, ConversationInfo, ErrorKind, Status};

use crate::{
    common::{
        define,
        files::{files_below, files_that_mention},
        last_request, matrix, run,
    },
    rig::{Fault, Heard, Kind, Rig, Watch, in_host, job, on_link, worker::Order},
};

const SAID: &str = "What the source was told";

/// The steps of a fork, and whether it is recorded by then.
fn steps() -> [(Watch, bool); 4] {
    [
        (in_host(&["after put pending/", "\"fork\""]), false),
        (on_link(&["to-host", "conversation_fork_response"]), false),
        (in_host(&["before put conversations/", "\"ready\""]), false),
        (in_host(&["after put conversations/", "\"ready\""]), true),
    ]
}

async fn kill_while_forking(rig: &mut Rig, key: &str, step: Watch) {
    let reached = rig.watch(step);
    drop(rig.host.order_unbounded::<()>(Order::Fork(job("source", SAID), key.into())));
    reached.await;
    rig.inflict(&[Fault::KillHost]).await;
}

/// What the model and the transcript each have of the user's messages, after one more.
async fn said_in(rig: &Rig, chat: &Conversation) -> [Vec<String>; 2] {
    run(chat, "next").await;
    let turns = chat.transcript().await.unwrap().unwrap().turns;
    let recorded = turns.iter().map(|turn| turn.messages[0].text()).collect();
    [last_request(&rig.model).user_texts(), recorded]
}

#[tokio::test]
async fn a_fork_that_is_cut_short_is_whole_or_leaves_nothing_under_its_key() {
    let mut rig = Rig::start(Kind::Remote).await;
    rig.host.finish(&job("source", SAID)).await;
    let mut forks = Vec::new();
    for (number, (step, is_recorded)) in matrix::sample(steps(), 2).enumerate() {
        let keys = ["retried", "reused", "untouched"].map(|fate| format!("{fate} {number}"));
        for key in &keys {
            kill_while_forking(&mut rig, key, step.clone()).await;
        }
        forks.push((keys, is_recorded));
    }
    rig.host.kill().await;

    let runtime = rig.successor().start().await.unwrap();
    let agent = runtime.open_for(define("desk").build().unwrap(), "main").await.unwrap();
    let source = agent.conversation("source").await.unwrap();
    for ([retried, reused, _], is_recorded) in &forks {
        let again = source.fork(retried).await.map(drop).map_err(|error| error.kind());
        assert_eq!(again, if *is_recorded { Err(ErrorKind::AlreadyExists) } else { Ok(()) });
        let retried = agent.conversation(retried).await.unwrap();
        assert_eq!(said_in(&rig, &retried).await, [[SAID, "next"]; 2]);

        let expected = if *is_recorded { &[SAID, "next"][..] } else { &["next"] };
        let chat = agent.conversation(reused).await.unwrap();
        assert_eq!(said_in(&rig, &chat).await, [expected; 2], "{reused}");
    }
    assert!(runtime.delete_agent("desk", Some("main")).await.unwrap());
    runtime.shutdown().await.unwrap();
    let left = files_that_mention(&rig.config.dir.join("state"), SAID);
    assert!(left.is_empty(), "{left:?}");
}

#[tokio::test]
async fn a_stuck_conversation_gets_its_fork_through_a_kill_at_any_step() {
    let mut rig = Rig::start(Kind::Remote).await;
    for (number, (step, _)) in matrix::sample(steps(), 1).enumerate() {
        let said = |text: &str| job(&number.to_string(), &format!("{text} {number}"));
        let (earlier, stuck, next) = (said("earlier"), said("pay slowly"), said("next"));
        let letta_id = async |rig: &Rig| {
            rig.host.order::<ConversationInfo>(Order::Info(next.clone())).await.unwrap().letta_id
        };
        rig.host.finish(&earlier).await;
        let before = letta_id(&rig).await;
        rig.get_stuck(&stuck).await;
        rig.inflict(&[Fault::KillHost]).await;

        // Settled first, since that too writes the conversation's record.
        assert_eq!(rig.host.finish(&stuck).await.status, Status::Interrupted);
        if !rig.has_pinned_letta().await {
            // Later versions don't get stuck, so there is no fork to cut short.
            assert_eq!(rig.host.finish(&next).await.text, "ok");
            assert_eq!(letta_id(&rig).await, before);
            break;
        }
        drop(rig.park(&next, step).await);
        rig.inflict(&[Fault::KillHost]).await;

        // It has its `sending` mark already.
        assert_eq!(rig.host.finish(&next).await.status, Status::Interrupted);
        let last = said("last");
        assert_eq!(rig.host.finish(&last).await.text, "ok");
        let texts = [earlier, stuck, last].map(|job| job.text);
        assert_eq!(last_request(&rig.model).user_texts(), texts);
        assert_ne!(letta_id(&rig).await, before);
    }
    Heard::default().assert_nothing_twice(&rig.model);
    assert!(files_below(&rig.config.dir.join("state/records/pending")).is_empty());
    rig.finish().await;
}
