//! Decisions on a store that fails or is slow.

use std::time::Duration;

use letta_agent::{
    Agent, Decision, ErrorKind, Permission, Runtime, StateStore, Status, WorkKind,
    testing::{Gate, Reply},
};

use crate::{
    common::{
        store::Write,
        unreliable::{Mishap, Unreliable},
        *,
    },
    parked::{decide, park},
};

async fn open(runtime: &Runtime, ledger: &Ledger) -> Agent {
    let desk = define("desk").tool(ledger.tool(), Permission::Defer);
    runtime.open(desk.build().unwrap()).await.unwrap()
}

#[tokio::test]
async fn a_decision_is_followed_up_if_and_only_if_it_was_stored() {
    let ((model, runtime, store), ledger) =
        (Unreliable::start(true, |builder| builder).await, Ledger::default());
    let agent = open(&runtime, &ledger).await;
    let chat = agent.conversation("main").await.unwrap();
    let undecided = park(&model, &chat, 1).await;
    store.hook.plan("put decisions/", Mishap::DiskFull);
    agent.resolve(&undecided, Decision::approved_by("the manager")).await.unwrap_err();

    let cases = [
        vec![("put decisions/", Mishap::Unanswered)],
        // The caller's try fails, and then two of those in the background.
        vec![
            ("\"queued\"", Mishap::DiskFull),
            ("\"queued\"", Mishap::DiskFull),
            ("\"sending\"", Mishap::DiskFull),
        ],
    ];
    for (cents, mishaps) in (2..).zip(cases) {
        let id = park(&model, &chat, cents).await;
        mishaps.into_iter().for_each(|(words, mishap)| store.hook.plan(words, mishap));
        agent.resolve(&id, Decision::approved_by("the manager")).await.unwrap_err();
        eventually(async || ledger.cents().contains(&cents).then_some(())).await;
        decide(&agent, &id, Decision::approved_by("the manager")).await;
        assert!(!store.hook.has_plans());
    }
    assert_eq!(ledger.cents(), [2, 3]);
    assert_eq!(agent.pending_approvals().await.unwrap()[0].id, undecided);
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_decision_goes_through_while_its_follow_up_is_being_cut_off() {
    let (model, runtime, store) = Unreliable::start(true, |builder| builder).await;
    let (ledger, sending, repeat) = (Ledger::default(), Gate::new(), Gate::new());
    let agent = open(&runtime, &ledger).await;
    let id = park(&model, &agent.conversation("main").await.unwrap(), 5).await;
    store.hook.plan("\"sending\"", Mishap::FailAfter(sending.clone()));
    let first = agent.resolve(&id, Decision::approved_by("the manager")).await.unwrap();
    within(sending.reached()).await;

    // The repeat shares the follow-up's lease at the moment when that is suspended.
    store.hook.plan("get agents/", Mishap::Wait(repeat.clone()));
    let cut_off_meanwhile = async {
        within(repeat.reached()).await;
        sending.open();
        assert!(within(first.outcome()).await.will_resume);
        repeat.open();
    };
    let again = decide(&agent, &id, Decision::approved_by("the manager"));
    let (outcome, ()) = tokio::join!(within(again), cut_off_meanwhile);
    assert_eq!((outcome.status, ledger.cents()), (Status::Completed, vec![5]));
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_damaged_approval_is_listed_as_such_and_blocks_only_itself() {
    let ((model, mut runtime), ledger) = (pool::start().await, Ledger::default());
    let desk = define("desk").tool(ledger.tool(), Permission::Defer).build().unwrap();
    let ann = runtime.open_for(desk.clone(), "ann").await.unwrap();
    let chat = ann.conversation("main").await.unwrap();
    let damaged = park(&model, &chat, 1).await;
    let folder = runtime.state_dir().join("records/approvals");
    let file = files::files_below(&folder).remove(0);
    let whole = park(&model, &chat, 2).await;
    runtime.shutdown().await.unwrap();
    std::fs::write(&file, "{\"v\":2,\"data\":\n").unwrap();

    runtime.restart().await.unwrap();
    let ann = runtime.open_for(desk, "ann").await.unwrap();
    let pending = runtime.pending_approvals().await.unwrap();
    assert_eq!(Vec::from_iter(pending.iter().map(|it| &it.id)), [&whole]);
    let work = runtime.open_work(None, 10).await.unwrap().items;
    let listed = work.iter().find(|it| it.kind == WorkKind::Damaged).unwrap();
    assert_eq!((work.len(), listed.origin.tenant.as_deref()), (2, Some("ann")));
    assert!(listed.error.as_ref().unwrap().contains(file.to_str().unwrap()), "{listed:?}");
    let refused = ann.resolve(&damaged, Decision::approved_by("bob")).await.unwrap_err();
    assert_eq!(refused.kind(), ErrorKind::Corrupt);
    decide(&ann, &whole, Decision::approved_by("bob")).await;
    assert_eq!((ledger.cents(), runtime.unfinished_turns().await.unwrap().len()), (vec![2], 0));
    assert!(runtime.delete_agent("desk", Some("ann")).await.unwrap());
    assert!(files::files_below(&folder).is_empty());
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_repeated_decision_that_races_the_sweep_runs_nothing() {
    let brief = Duration::from_millis(200);
    let (model, runtime, store) = Unreliable::start(true, |it| it.key_retention(brief)).await;
    let (ledger, sweep, repeat) = (Ledger::default(), Gate::new(), Gate::new());
    let agent = open(&runtime, &ledger).await;
    let id = park(&model, &agent.conversation("main").await.unwrap(), 5).await;
    store.hook.plan("delete decisions/", Mishap::Wait(sweep.clone()));
    decide(&agent, &id, Decision::approved_by("the manager")).await;
    within(sweep.reached()).await;

    // The repeat has read the decision when the sweep takes that and then the follow-up's key.
    store.hook.plan("get turns/", Mishap::Wait(repeat.clone()));
    let sweep_meanwhile = async {
        within(repeat.reached()).await;
        sweep.open();
        eventually(async || store.list("turns/").await.unwrap().is_empty().then_some(())).await;
        repeat.open();
    };
    let (repeated, ()) =
        tokio::join!(agent.resolve(&id, Decision::approved_by("the manager")), sweep_meanwhile);
    runtime.shutdown().await.unwrap();
    assert_eq!(ledger.cents(), [5]);
    assert_eq!(repeated.unwrap_err().kind(), ErrorKind::NotFound);
}

#[tokio::test]
async fn a_decision_that_lands_late_is_followed_up() {
    let ((model, runtime, store), ledger, gate) =
        (Unreliable::start(true, |it| it).await, Ledger::default(), Gate::new());
    let agent = open(&runtime, &ledger).await;
    let chat = agent.conversation("main").await.unwrap();
    let id = park(&model, &chat, 5).await;
    model.push([Reply::new().and_wait(&gate).and_text("ok")]);
    chat.send("keeps the lease").await.unwrap();
    within(gate.reached()).await;

    store.hook.plan("put decisions/", Mishap::Lag);
    agent.resolve(&id, Decision::approved_by("the manager")).await.unwrap_err();
    // The look that follows the error is ahead of this one at the conversation.
    chat.info().await.and(chat.active_turns().await).unwrap();
    let Write { lease, key, entry, .. } = store.hook.lagging.lock().unwrap().take().unwrap();
    store.files.put(&lease, &key, &entry).await.unwrap();
    gate.open();
    eventually(async || (ledger.cents() == [5]).then_some(())).await;
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_removal_that_is_cut_short_leaves_no_call_to_approve() {
    let ((model, runtime, store), ledger) =
        (Unreliable::start(true, |it| it).await, Ledger::default());
    let agent = open(&runtime, &ledger).await;
    let (chat, other) =
        (agent.conversation("main").await.unwrap(), agent.conversation("other").await.unwrap());
    let (forgotten, kept) = (park(&model, &chat, 1).await, park(&model, &other, 2).await);
    let refusal = async |id| {
        agent.resolve(id, Decision::approved_by("the manager")).await.unwrap_err().kind()
    };

    store.hook.plan("delete approvals/", Mishap::DiskFull);
    chat.forget().await.unwrap_err();
    let pending = runtime.pending_approvals().await.unwrap();
    assert!(pending.iter().map(|approval| &approval.id).eq([&kept]), "{pending:?}");
    assert_eq!(refusal(&forgotten).await, ErrorKind::NotFound);
    assert_eq!(chat.unarchive().await.unwrap_err().kind(), ErrorKind::NotFound);

    store.hook.plan("delete approvals/", Mishap::DiskFull);
    runtime.delete_agent("desk", None).await.unwrap_err();
    assert_eq!(refusal(&kept).await, ErrorKind::AgentMissing);
    assert!(ledger.cents().is_empty());
    runtime.shutdown().await.unwrap();
}
