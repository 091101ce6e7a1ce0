//! Turns that resume on another replica, and effects that replicas share.

use letta_agent::{CallStatus, Status};

use crate::{
    common::{eventually, statuses},
    fleet::{Fleet, Process, call},
    replica::{Config, Order},
};

async fn pair(fleet: &Fleet) -> (Process, Process) {
    let replica = |name| Process::replica(Config { resumes: true, ..fleet.doomed(name) });
    tokio::join!(replica("a"), replica("b"))
}

#[tokio::test]
async fn a_replica_finishes_the_turns_of_one_that_died_or_froze_without_being_asked() {
    for signal in ["KILL", "STOP"] {
        let fleet = Fleet::start().await;
        let (mut a, mut b) = pair(&fleet).await;
        fleet.model.push([call("pay_slowly", 1)]);
        a.send("tool", "paying").await.unwrap();
        fleet.until_paid("a 1").await;
        a.send("tool", "queued").await.unwrap();
        fleet.model.push([call("pay_if_approved", 2)]);
        a.send("prompt", "asking").await.unwrap();
        a.prompt().await;
        a.signal(signal).await;

        let id = b.prompt().await.id;
        b.try_to(Order::Approve { chat: "prompt".into(), id }).await.unwrap();
        eventually(async || (fleet.beginnings("queued") == 1).then_some(())).await;
        if signal == "STOP" {
            fleet.finish_slow_payments();
            a.signal("CONT").await;
        }
        for (chat, key) in [("tool", "paying"), ("prompt", "asking")] {
            let outcome = b.outcome(chat, key).await;
            assert_eq!(
                (outcome.status, statuses(&outcome)),
                (Status::Completed, vec![CallStatus::Succeeded])
            );
            assert_eq!(fleet.beginnings(key), 1);
        }
        b.outcome("tool", "queued").await;
        assert_eq!(b.statuses("tool").await, [Status::Completed; 2]);
        assert_eq!(fleet.ledger(), ["a 1", "b 2"]);
    }
}

#[tokio::test]
async fn a_call_waits_for_the_same_effect_on_another_replica() {
    let fleet = Fleet::start().await;
    let (mut a, mut b) = pair(&fleet).await;
    fleet.model.push([call("pay_slowly", 1), call("pay_if_approved", 1)]);
    a.send("first", "paying").await.unwrap();
    fleet.until_paid("a 1").await;
    b.send("second", "again").await.unwrap();
    eventually(async || (fleet.beginnings("again") == 1).then_some(())).await;
    fleet.finish_slow_payments();

    let shared = b.outcome("second", "again").await.tool_calls.remove(0);
    assert_eq!(
        shared.idempotency_key,
        a.outcome("first", "paying").await.tool_calls[0].idempotency_key
    );
    assert_eq!((shared.status, fleet.ledger()), (CallStatus::Succeeded, vec!["a 1".to_owned()]));
}
