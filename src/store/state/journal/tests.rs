use std::time::Duration;

use serde_json::json;

use super::*;
use crate::types::{
    ids::{AgentAddress, ConversationKey},
    message::{
        CallStatus::{self, Denied, NotStarted, Succeeded, Unknown},
        Role, Status,
    },
};

pub(crate) fn queued() -> Queued {
    Queued {
        id: TurnId::random(),
        address: ConversationAddress {
            agent: AgentAddress::new("desk", None).unwrap(),
            key: ConversationKey::new("main").unwrap(),
        },
        key: TurnKey::new("ticket").unwrap(),
        digest: "digest".into(),
        message: Message::new(Role::User),
        context: Value::Null,
        model: "provider/model".into(),
        time: SystemTime::UNIX_EPOCH,
        cause: Cause::Send,
        bounds: Bounds::default(),
        content: String::new(),
        position: 0,
        max_resumes: 0,
        resume_until: SystemTime::UNIX_EPOCH,
        after_rewind: None,
    }
}

/// Every call has the same provider's id, so only its key tells it from the others.
fn call(key: &str, status: CallStatus) -> Box<ToolCall> {
    Box::new(ToolCall {
        idempotency_key: Some(key.into()),
        status,
        output: (status == Succeeded).then(|| "paid".into()),
        ..ToolCall::new("call_0".into(), "pay".into(), json!({}))
    })
}

fn asks(key: &str) -> Event {
    Event::ToolCall { call: call(key, NotStarted) }
}

fn ends(key: &str, status: CallStatus) -> Event {
    Event::ToolResult { call: call(key, status) }
}

fn says(text: &str) -> Event {
    Event::Text { text: text.into() }
}

fn progress<const N: usize>(events: [Event; N], starting: Option<&str>) -> Entry {
    Entry::Progress {
        events: events.into(),
        starting: starting.map(str::to_owned),
        marks: Vec::new(),
    }
}

fn interrupted(entries: &[Entry]) -> (Settled, Vec<ToolCall>) {
    let (queued, now) = (queued(), SystemTime::UNIX_EPOCH + Duration::from_secs(1));
    let recovery = recover(&queued, entries, now);
    assert_eq!(recovery, recover(&queued, entries, now));
    let Recovery::Interrupted { settled, cut_off } = recovery else { panic!("{entries:?}") };
    assert_eq!((&settled.id, &settled.digest, settled.time), (&queued.id, &queued.digest, now));
    assert_eq!((settled.outcome.status, settled.outcome.sent), (Status::Interrupted, true));
    (*settled, cut_off)
}

#[test]
fn every_prefix_of_a_journal_recovers_to_what_was_known_by_then() {
    let retry = Event::Retry { attempt: 1, reason: String::new(), discarded: "Oops".into() };
    let steps: [(Entry, &str, &[CallStatus]); 9] = [
        (Entry::Sending, "", &[]),
        (progress([says("Oops")], None), "Oops", &[]),
        (progress([retry, says("Paying.")], None), "Paying.", &[]),
        (progress([asks("1"), asks("2")], None), "Paying.", &[NotStarted, NotStarted]),
        (progress([], Some("1")), "Paying.", &[Unknown, NotStarted]),
        (progress([ends("1", Succeeded)], None), "Paying.", &[Succeeded, NotStarted]),
        (
            progress([ends("2", Denied), asks("3")], Some("3")),
            "Paying.",
            &[Succeeded, Denied, Unknown],
        ),
        (progress([ends("3", Succeeded)], None), "Paying.", &[Succeeded, Denied, Succeeded]),
        (progress([says(" Done.")], None), "Paying. Done.", &[Succeeded, Denied, Succeeded]),
    ];
    let mut journal = Vec::new();
    assert_eq!(recover(&queued(), &journal, SystemTime::now()), Recovery::NeverSent);
    for (entry, text, expected) in steps {
        journal.push(entry);
        let (Settled { outcome, health, .. }, cut_off) = interrupted(&journal);
        let calls = &outcome.tool_calls;
        let statuses: Vec<_> = calls.iter().map(|call| call.status).collect();
        assert_eq!((outcome.text.as_str(), statuses.as_slice()), (text, expected));
        assert!(cut_off.iter().eq(calls.iter().filter(|call| call.status == Unknown)));
        let mut finished = calls.iter().filter(|call| call.status == Succeeded);
        assert!(finished.all(|call| call.output.as_deref() == Some("paid")));
        assert_eq!(outcome.retryable, !expected.iter().any(|status| status.started()));
        assert_eq!(health, Health::Unconfirmed);
    }
}

#[test]
fn an_approved_call_uses_up_its_key_when_it_starts_though_nothing_was_sent() {
    let mut journal = vec![progress([asks("1")], None)];
    assert_eq!(recover(&queued(), &journal, SystemTime::now()), Recovery::NeverSent);

    journal.push(progress([], Some("1")));
    let (settled, cut_off) = interrupted(&journal);
    assert_eq!((settled.health, cut_off.len()), (Health::Ready, 1));
}

#[test]
fn a_journal_of_format_1_that_could_not_resume_has_no_attempts_and_keeps_its_cause() {
    let read = |more: Value| {
        let Queued { id, address, key, digest, model, .. } = queued();
        let message = Message { parts: vec![Part::text("Pay")], ..Message::new(Role::User) };
        let mut stored = json!({
            "id": id, "address": address, "key": key, "digest": digest, "message": message,
            "context": 7, "model": model, "time": "2026-01-02T03:04:05Z", "approval": null,
        });
        stored.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
        let Entry::Queued(queued) = serde_json::from_value(json!({"queued": stored})).unwrap()
        else {
            panic!("another entry")
        };
        assert!(!queued.can_resume() && queued.context == 7);
        queued
    };
    let plain = read(json!({"bounds": {"max_steps": 2}}));
    assert_eq!(plain.unfinished(false).bounds.map(|bounds| bounds.max_steps), Some(Some(2)));
    // With no bounds, it may have had a typed result, so it can't be made again.
    assert_eq!(read(json!({})).unfinished(false).bounds, None);
    let follow_up = &read(json!({"approval": "a-1", "runs_approved": true})).cause;
    assert_eq!((follow_up.approval(), follow_up.runs_approved_call()), (Some("a-1"), true));
    let burst = &read(json!({"is_posted": true, "merged": ["a", "b"]})).cause;
    assert!(burst.is_posted() && burst.merged() == ["a", "b"]);
}
