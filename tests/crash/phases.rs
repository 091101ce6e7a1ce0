//! Each fault at each phase. One fault hits many conversations, each held at a phase of its own.

use std::collections::BTreeMap;

use letta_agent::{
    CallStatus::{self, NotStarted, Succeeded, Unknown},
    Outcome,
    Status::{self, Completed, Interrupted},
    UnfinishedTurn,
};
use serde_json::{Value, json};

use crate::{
    common::{matrix, statuses},
    rig::{
        Fault, Heard, Kind, Rig, Watch, in_host, job, on_link,
        traps::moment,
        worker::{Job, Order},
    },
};

pub struct Phase {
    pub job: Job,
    pub watch: Watch,
    status: Status,
    /// `None` where a host that lives on races the fault.
    calls: Option<&'static [CallStatus]>,
}

fn phase(name: &str, watch: Watch, status: Status, calls: &'static [CallStatus]) -> Phase {
    Phase { job: job(name, &format!("pay {name}")), watch, status, calls: Some(calls) }
}

pub fn phases(fault: Fault) -> Vec<Phase> {
    let host_dies = fault == Fault::KillHost;
    let new_agent = |name: &str, watch| {
        let mut phase = phase(name, watch, Completed, &[Succeeded]);
        phase.job.tenant = name.to_owned();
        phase
    };
    let completes = |name, watch| phase(name, watch, Completed, &[Succeeded]);
    let stops = |name, watch, calls| phase(name, watch, Interrupted, calls);
    let intent = || in_host(&["after put pending/", "\"create\""]);
    let starting =
        stops("start journalled", in_host(&["after append", "\"starting\""]), &[Unknown]);
    let unrecorded = if host_dies { Interrupted } else { Completed };
    vec![
        new_agent("agent intended", intent()),
        new_agent("agent created", on_link(&["to-host", "agent_create_response"])),
        completes("conversation intended", intent()),
        completes("conversation created", on_link(&["to-host", "conversation_create_response"])),
        completes("intent written", in_host(&["after put pending/", "\"queued\""])),
        completes("being started", on_link(&["to-host", "runtime_start_response"])),
        stops("marked as sending", in_host(&["after append", "\"sending\""]), &[]),
        stops("input on its way", on_link(&["to-server", "create_message"]), &[]),
        stops("input sent", on_link(&["to-host", "input_accepted"]), &[]),
        stops("streaming slowly", in_host(&["after append", "Paying."]), &[]),
        stops("prompt open", in_host(&["in-prompt"]), &[NotStarted]),
        Phase { calls: starting.calls.filter(|_| host_dies), ..starting },
        stops("tool running", in_host(&["in-tool"]), &[Unknown]),
        stops("result journalled", in_host(&["after append", "tool_result"]), &[Succeeded]),
        stops(
            "answer stored",
            on_link(&["to-host", "\"turn_finished\"", "end_turn"]),
            &[Succeeded],
        ),
        phase("recording the outcome", in_host(&["before put turns/"]), unrecorded, &[Succeeded]),
        completes("outcome recorded", in_host(&["after put turns/"])),
        // The first such deletion is of the conversation's intent.
        completes("transcribed", Watch::Host(moment(&["before delete pending/"]).skip(1))),
    ]
}

/// Steps in the recovery of a turn whose tool was running when host and server died.
fn recovery_phases() -> Vec<Phase> {
    [
        ("recovering", in_host(&["before put turns/"])),
        ("recovered the outcome", in_host(&["after put turns/"])),
        ("recovered the head", in_host(&["after put conversations/"])),
        ("recovered the transcript", in_host(&["before delete pending/"])),
        ("suppressing the replay", on_link(&["to-server", "remove_queue_item"])),
    ]
    .map(|(name, watch)| phase(name, watch, Interrupted, &[Unknown]))
    .into()
}

async fn survives(kind: Kind, fault: Fault) {
    let mut rig = Rig::start(kind).await;
    let mut all = recovery_phases();
    for phase in &all {
        if phase.job.conversation == "suppressing the replay" {
            rig.make_replayable(&phase.job).await;
        }
        drop(rig.park(&phase.job, in_host(&["in-tool"])).await);
    }
    rig.inflict(&[Fault::KillServer, Fault::KillHost]).await;
    all.extend(phases(fault));
    let mut running = Vec::new();
    for phase in &all {
        running.push(rig.park(&phase.job, phase.watch.clone()).await);
    }

    rig.inflict(&[fault]).await;

    let mut seen_live = BTreeMap::new();
    if fault == Fault::KillHost {
        assert_listed(&rig, &all, &["intent written", "being started"]).await;
    } else {
        for (phase, run) in all.iter().zip(running) {
            match run.await {
                Ok(outcome) => drop(seen_live.insert(phase.job.conversation.as_str(), outcome)),
                Err(error) => assert!(error.is_retryable(), "{:?}: {error:?}", phase.job),
            }
        }
        assert_eq!(seen_live["intent written"].status, Completed, "it is sent once Letta is back");
        assert_listed(&rig, &all, &[]).await;
    }
    for phase in &all {
        let outcome = rig.host.finish(&phase.job).await;
        let live = seen_live.get(phase.job.conversation.as_str());
        assert_eq!(live.unwrap_or(&outcome), &outcome, "the key should return what was seen");
        assert_settled(&rig, phase, &outcome).await;
    }
    Heard::default().assert_nothing_twice(&rig.model);
    assert_one_of_each(&rig, &all).await;
    assert_eq!(rig.host.order::<Vec<Value>>(Order::Unfinished).await.unwrap().len(), {
        all.iter().filter(|phase| phase.status == Interrupted).count()
    });
    rig.finish().await;
}

/// The list is right before any conversation has been opened again.
async fn assert_listed(rig: &Rig, all: &[Phase], never_sent: &[&str]) {
    let listed: Vec<UnfinishedTurn> = rig.host.order(Order::Unfinished).await.unwrap();
    for Phase { job, status, .. } in all {
        let found = listed.iter().find(|turn| turn.origin.conversation == job.conversation);
        let is_listed = *status == Interrupted || never_sent.contains(&job.conversation.as_str());
        assert_eq!(
            found.map(|turn| (turn.sent, &turn.text, turn.origin.context.clone())),
            is_listed.then(|| (*status == Interrupted, &job.text, json!(job))),
        );
    }
}

async fn assert_settled(rig: &Rig, phase: &Phase, outcome: &Outcome) {
    let Phase { job, status, calls, .. } = phase;
    assert_eq!(outcome.status, *status, "{job:?}: {outcome:?}");
    assert!(calls.is_none_or(|calls| calls == statuses(outcome)), "{job:?}: {outcome:?}");
    if job.text.contains("slowly") {
        assert_eq!(outcome.text, "Paying.");
    }

    let next = Job { text: format!("after {}", job.conversation), ..job.clone() };
    let reply = rig.host.run(&next).await.unwrap();
    assert_eq!((reply.status, reply.text.as_str()), (Completed, "ok"), "{next:?}: {reply:?}");
    let requests = rig.model.requests();
    let told = requests.iter().rfind(|request| request.user_text() == next.text).unwrap();
    let note = match (status, statuses(outcome).pop()) {
        (Interrupted, Some(Succeeded)) => Some("finished with the result: paid"),
        (Interrupted, Some(Unknown)) => Some("started, and its effect is unknown"),
        (Interrupted, Some(NotStarted)) => Some("did not run"),
        _ => None,
    };
    let note = note.map(|note| format!("pay {} {note}", json!({"job": job.text})));
    match note {
        Some(note) => assert!(told.reminders().contains(&note), "{}", told.reminders()),
        None => assert!(!told.reminders().contains("cut short"), "{job:?}"),
    }

    rig.assert_truthful(job, outcome);
    let mut turns: Vec<Value> = rig.host.order(Order::Transcript(job.clone())).await.unwrap();
    turns.retain(|turn| turn[1] != json!(Status::Cancelled));
    assert_eq!(json!(turns), json!([[job.text, status], [next.text, Completed]]));
}

/// Letta has one agent for each tenant and, apart from stuck ones, one conversation for each key.
async fn assert_one_of_each(rig: &Rig, all: &[Phase]) {
    let request = async |command| rig.host.order::<Value>(Order::Request(command)).await.unwrap();
    let agents = request(json!({"type": "agent_list", "query": {"limit": 100}})).await;
    let agents = agents["agents"].as_array().unwrap();
    assert_eq!(agents.len(), 3);
    let mut in_use = 0;
    for agent in agents {
        let query = json!({"agent_id": agent["id"], "limit": 100});
        let listed = request(json!({"type": "conversation_list", "query": query})).await;
        let listed = listed["conversations"].as_array().unwrap();
        in_use += listed.iter().filter(|found| found["archived"] != true).count();
    }
    assert_eq!(in_use, all.len());
}

async fn survives_faults(kind: Kind) {
    let cases = [Fault::KillHost, Fault::KillServer, Fault::CutLink].map(|fault| (kind, fault));
    for (kind, fault) in matrix::sample(cases, 1) {
        survives(kind, fault).await;
    }
}

#[tokio::test]
#[ignore = "slow"]
async fn a_killed_host_a_killed_server_or_a_cut_link_with_a_remote_server() {
    survives_faults(Kind::Remote).await;
}

#[tokio::test]
#[ignore = "slow"]
async fn a_killed_host_a_killed_server_or_a_cut_link_with_a_started_server() {
    survives_faults(Kind::Started).await;
}
