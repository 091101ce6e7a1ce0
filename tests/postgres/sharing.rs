//! Healthy replicas that serve one agent together.

use std::time::Duration;

use letta_agent::{
    Approval, CallStatus, ErrorKind, Outcome, Status,
    testing::{Gate, Reply},
};
use serde_json::{Value, json};

use crate::{
    common::{eventually, last_request, statuses, within},
    fleet::{Fleet, Process, assert_owned_by, call},
    replica::{Config, Order, serve_if_asked},
    tap::Tap,
};

/// The test that a replica's process is started as.
pub const REPLICA_TEST: &str = "sharing::replicas_that_start_together_share_one_agent";

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn replicas_that_start_together_share_one_agent() {
    if serve_if_asked().await {
        return;
    }
    let fleet = Fleet::start().await;
    let [mut a, mut b, mut c] = ["a", "b", "c"].map(|name| Process::launch(&fleet.config(name)));
    let agent: String = a.hear().await;
    assert_eq!([b.hear::<String>().await, c.hear().await], [agent.as_str(); 2]);

    // Each has a turn of the agent under way at the same time.
    for (replica, name) in [(&mut a, "a"), (&mut b, "b"), (&mut c, "c")] {
        fleet.model.push([call("pay_slowly", 1)]);
        replica.send(name, "first").await.unwrap();
        fleet.until_paid(&format!("{name} 1")).await;
    }
    fleet.finish_slow_payments();
    for chat in ["a", "b", "c"] {
        assert_eq!(statuses(&a.outcome(chat, "first").await), [CallStatus::Succeeded]);
    }

    // An idle conversation goes to whoever is asked, and its tools run there.
    fleet.model.push([call("pay", 2), Reply::text("ok"), call("pay", 3)]);
    b.complete("a", "second").await;
    a.complete("a", "third").await;
    assert_eq!(fleet.ledger()[3..], ["b 2", "a 3"]);
    assert_eq!(last_request(&fleet.model).user_texts(), ["first", "second", "third"]);
    assert_eq!(c.statuses("a").await, [Status::Completed; 3]);

    for replica in [a, b, c] {
        replica.retire().await;
    }
    assert_eq!(fleet.database.count("leases").await, 0);
}

#[tokio::test]
async fn a_busy_conversation_names_its_owner() {
    let fleet = Fleet::start().await;
    let (mut a, mut b) = fleet.pair().await;
    let earlier = b.complete("chat", "earlier").await;
    fleet.model.push([call("pay_if_approved", 5), call("pay_if_approved", 6)]);
    a.send("chat", "running").await.unwrap();
    let id = a.prompt().await.id;
    let approve = || Order::Approve { chat: "chat".into(), id: id.clone() };

    assert_owned_by("a", b.send("chat", "running").await);
    assert_owned_by("a", b.send("chat", "another").await);
    assert_owned_by("a", b.join("chat", "running").await);
    assert_owned_by("a", b.try_to(Order::Cancel("chat".into())).await);
    assert!(b.ask::<Vec<Value>>(Order::Prompts).await.is_empty(), "only the owner asks");
    b.send("chat", "earlier").await.expect("an ended turn needs no owner");
    assert_eq!(b.outcome("chat", "earlier").await, earlier);

    b.try_to(approve()).await.expect("an answer reaches the owner through the store");
    fleet.until_paid("a 5").await;
    assert_ne!(a.prompt().await.id, id);
    let cancelled: Outcome = a.ask(Order::Cancel("chat".into())).await;
    assert_eq!(cancelled.status, Status::Cancelled);
    assert_eq!(b.outcome("chat", "running").await, cancelled);
    assert_eq!(b.try_to(approve()).await.unwrap_err().kind(), ErrorKind::NotFound);
    b.complete("chat", "another").await;
    assert_eq!(fleet.ledger(), ["a 5"]);
}

#[tokio::test]
async fn one_key_sent_to_two_replicas_is_one_turn() {
    let fleet = Fleet::start().await;
    let (mut a, mut b) = fleet.pair().await;
    for round in 0..6 {
        // Half of the rounds also race to create the conversation.
        let (chat, key) = (format!("chat-{}", round / 2), format!("key-{round}"));
        fleet.model.push([call("pay", round)]);
        match tokio::join!(a.send(&chat, &key), b.send(&chat, &key)) {
            (Ok(_), Ok(_)) => {}
            (Ok(_), refused) => assert_owned_by("a", refused),
            (refused, accepted) => {
                accepted.unwrap();
                assert_owned_by("b", refused);
            }
        }
        assert_eq!(a.outcome(&chat, &key).await, b.outcome(&chat, &key).await);
        assert_eq!((fleet.beginnings(&key), fleet.ledger().len()), (1, round as usize + 1));
    }
}

#[tokio::test]
async fn a_parked_approval_is_resolved_anywhere_and_once() {
    let fleet = Fleet::start().await;
    let (mut a, mut b) = fleet.pair_with_first_doomed().await;
    let mut c = fleet.replica("c").await;
    fleet.model.push([call("pay_later", 7).and_call("pay_later", json!({"cents": 8}))]);
    a.complete("chat", "ask").await;
    a.kill().await;
    let parked: Vec<Approval> = b.ask(Order::Parked).await;
    let resolve = |n: usize, approve| Order::Resolve { id: parked[n].id.clone(), approve };

    let followed_up: Outcome = b.ask(resolve(0, true)).await;
    assert_eq!(statuses(&followed_up), [CallStatus::Succeeded]);
    assert_eq!(c.ask::<Outcome>(resolve(0, false)).await, followed_up, "the first decision wins");
    assert_eq!(fleet.ledger(), ["b 7"]);

    let raced = tokio::join!(b.try_to(resolve(1, true)), c.try_to(resolve(1, true)));
    let outcome = c.try_to(resolve(1, true)).await.unwrap();
    for result in [raced.0, raced.1] {
        match result {
            Ok(same) => assert_eq!(same, outcome),
            Err(error) => assert_eq!(error.kind(), ErrorKind::Busy),
        }
    }
    assert_eq!(fleet.ledger().len(), 2);
    assert!(b.ask::<Vec<Value>>(Order::Parked).await.is_empty());
}

#[tokio::test]
async fn memory_changes_from_all_replicas_land_and_reach_their_turns() {
    let fleet = Fleet::start().await;
    let (mut a, mut b) = fleet.pair().await;
    b.complete("chat", "before").await;
    let words = |prefix| (0..4).map(|n| format!("{prefix}{n}")).collect::<Vec<_>>();
    let notes = [words("left"), words("right")].concat().join(" ");
    a.ask::<()>(Order::WriteNotes(notes.clone())).await;

    // Each edit reads the file and writes it back, so any overlap would lose one.
    let edits =
        tokio::join!(a.ask(Order::Shout(words("left"))), b.ask(Order::Shout(words("right"))));
    assert_eq!(edits, (4_u8, 4_u8));
    assert!(a.ask::<String>(Order::ReadNotes).await.contains(&notes.to_uppercase()));
    b.complete("chat", "after").await;
    assert!(last_request(&fleet.model).system().contains(&notes.to_uppercase()));
}

#[tokio::test]
async fn an_old_replica_does_not_put_back_old_instructions() {
    let fleet = Fleet::start().await;
    let follows = |release: &str| last_request(&fleet.model).system().contains(release);
    let mut old = fleet.replica("old").await;
    old.complete("chat", "one").await;
    assert!(follows("release 1"));

    let gate = Gate::new();
    fleet.model.push([Reply::text("half").and_wait(&gate).and_text(" and half")]);
    old.send("chat", "two").await.unwrap();
    within(gate.reached()).await;
    let mut new = Process::replica(Config { revision: 2, ..fleet.config("new") }).await;
    gate.open();
    assert_eq!(old.outcome("chat", "two").await.text, "half and half");

    old.try_to(Order::OpenAgent).await.unwrap();
    old.complete("chat", "three").await;
    assert!(follows("release 2"));
    old.retire().await;
    fleet.replica("restarted-old").await.complete("other", "four").await;
    assert!(follows("release 2"));
    new.complete("chat", "five").await;
    assert!(follows("release 2") && !follows("release 1"));
}

#[tokio::test]
async fn a_replica_that_unregisters_its_tools_leaves_the_owners_alone() {
    let fleet = Fleet::start().await;
    let tap = Tap::start(&fleet.letta).await;
    let config = Config { registration_ttl: Duration::from_secs(2), ..fleet.config("a") };
    let mut a = Process::replica(Config { letta_url: tap.url.clone(), ..config }).await;
    let mut b = fleet.replica("b").await;
    a.complete("chat", "first").await;

    let gate = Gate::new();
    fleet.model.push([Reply::new().and_wait(&gate).and_call("pay", json!({"cents": 1}))]);
    b.send("chat", "second").await.unwrap();
    within(gate.reached()).await;
    eventually(async || (tap.registered() == 0).then_some(())).await;
    gate.open();
    assert_eq!(statuses(&b.outcome("chat", "second").await), [CallStatus::Succeeded]);
    fleet.model.push([call("pay", 2)]);
    b.complete("chat", "third").await;
    assert_eq!(fleet.ledger(), ["b 1", "b 2"]);
}
