use std::{
    future::pending,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering},
    },
    time::{Duration, SystemTime},
};

use letta_agent::{
    Agent,
    CallStatus::*,
    Decision, ErrorKind, Input, Message, Permission, Runtime, Status, Tool, ToolError, WorkKind,
    testing::{Gate, Reply},
};
use serde_json::json;

use crate::{common::*, history, once, outcome_of};

async fn open(runtime: &Runtime, tool: Tool, permission: Permission) -> Agent {
    runtime.open(define("desk").tool(tool, permission).build().unwrap()).await.unwrap()
}

/// Its first run goes as `first` says, and later ones pay.
fn shaky<Fut>(ledger: &Ledger, first: fn(Ledger, u32, letta_agent::ToolContext) -> Fut) -> Tool
where
    Fut: Future<Output = Result<String, ToolError>> + Send + 'static,
{
    let state = (ledger.clone(), Arc::new(AtomicU32::new(0)));
    Tool::with_state("pay", "Pay", state, move |(ledger, runs), Payment { cents }, cx| async move {
        if runs.fetch_add(1, Ordering::SeqCst) == 0 {
            return first(ledger, cents, cx).await;
        }
        ledger.enter(cents, cx);
        Ok(format!("paid {cents}"))
    })
}

fn doubt() -> ToolError {
    ToolError::from("the bank hung up").effect_unknown()
}

#[tokio::test]
#[ignore = "slow"]
async fn a_check_settles_a_timeout_and_a_call_starts_again_only_after_its_deadline() {
    let (model, runtime) = pool::start().await;
    // A start whose journal takes this long to write is skipped, and three starts are counted below.
    let timeout = Duration::from_secs(3);
    let pay_with = async |tool: Tool| {
        model.push([pay(7)]);
        let agent = open(&runtime, tool.timeout(timeout), Permission::Allow).await;
        run(&agent.conversation("main").await.unwrap(), "pay").await.tool_calls.remove(0)
    };

    let ledger = Ledger::default();
    let hangs_after = shaky(&ledger, |ledger, cents, cx| async move {
        ledger.enter(cents, cx);
        pending().await
    });
    let call = pay_with(ledger.checking(hangs_after)).await;
    assert_eq!(
        (call.status, call.output.as_deref(), ledger.cents()),
        (Succeeded, Some("paid 7"), vec![7])
    );

    let (ledger, began) = (Ledger::default(), SystemTime::now());
    let call = pay_with(ledger.checking(shaky(&ledger, |_, _, _| async { Err(doubt()) }))).await;
    assert_eq!((call.status, ledger.cents()), (Succeeded, vec![7]));
    assert_eq!(call.idempotency_key.unwrap(), ledger.contexts()[0].idempotency_key());
    assert!(began.elapsed().unwrap() > timeout);

    let starts = Ledger::default();
    let never =
        Tool::with_state("pay", "Pay", starts.clone(), |starts, _: Payment, cx| async move {
            starts.enter(0, cx);
            Err::<(), _>(doubt())
        });
    let call = pay_with(Ledger::default().checking(never)).await;
    assert_eq!((call.status, starts.cents().len()), (Failed, 3));

    let broken = shaky(&Ledger::default(), |_, _, _| async { Err(doubt()) })
        .reconcile(|_: Payment, _| async { Err::<Option<()>, _>("the bank is closed".into()) });
    assert_eq!(pay_with(broken.clone()).await.status, Unknown);
    assert_eq!(pay_with(broken).await.status, Denied, "a repeat needs a person");
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_turn_that_does_not_resume_still_has_its_cut_off_call_checked() {
    let ((model, runtime), ledger) = (pool::start().await, Ledger::default());
    let agent = open(&runtime, ledger.checking(ledger.tool()), Permission::Allow).await;
    let mut seen = Vec::new();
    for step in 4..9 {
        let chat = agent.conversation(step.to_string()).await.unwrap();
        model.push([pay(step as u32)]);
        runtime.cut_off_at(step);
        run(&chat, Input::text("pay").key("k")).await;
        runtime.was_cut_off();
        let outcome = outcome_of(&chat, "k").await;
        assert_eq!(statuses(&outcome) == [Succeeded], ledger.cents().contains(&(step as u32)));
        seen.push((outcome.status, statuses(&outcome)));
    }
    assert!(seen.contains(&(Status::Interrupted, vec![Succeeded])), "{seen:?}");
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_named_effect_happens_once_across_steps_turns_and_conversations_until_it_is_freed() {
    let ((model, runtime), ledger) = (pool::start().await, Ledger::default());
    let definition = define("desk").tool(once(ledger.tool()), Permission::Allow).build().unwrap();
    let agent = runtime.open(definition.clone()).await.unwrap();
    let chat = agent.conversation("a").await.unwrap();
    model.push([pay(101).and_call("pay", json!({"cents": 102})), pay(103)]);
    let outcome = run(&chat, "pay").await;

    assert_eq!((statuses(&outcome), ledger.cents()), (vec![Succeeded; 3], vec![101]));
    let [first, second, third] = &outcome.tool_calls[..] else { panic!("{outcome:?}") };
    assert!(first.key() != second.key() && first.idempotency_key == third.idempotency_key);
    assert_eq!(first.idempotency_key.as_deref(), Some(ledger.contexts()[0].idempotency_key()));
    let told = &last_request(&model).tool_results()[0];
    assert!(told.contains("its arguments were not used") && told.ends_with("paid 101"), "{told}");

    chat.forget().await.unwrap();
    let pay_in = async |agent: &Agent, cents| {
        model.push([pay(cents)]);
        run(&agent.conversation("b").await.unwrap(), "pay").await.tool_calls.remove(0)
    };
    assert_eq!((pay_in(&agent, 104).await.status, ledger.cents()), (Succeeded, vec![101]));
    let other = pay_in(&runtime.open_for(definition.clone(), "tenant").await.unwrap(), 105).await;
    assert_ne!(other.idempotency_key, first.idempotency_key);
    assert_eq!(
        (agent.free_effect("order:1").await, agent.free_effect("order:1").await),
        (Ok(true), Ok(false))
    );
    assert_eq!(pay_in(&agent, 106).await.idempotency_key, first.idempotency_key);
    runtime.delete_agent("desk", None).await.unwrap();
    pay_in(&runtime.open(definition).await.unwrap(), 107).await;
    assert_eq!(ledger.cents(), [101, 105, 106, 107]);
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_clear_failure_frees_a_name_and_an_unknown_effect_keeps_it() {
    let (model, runtime) = pool::start().await;
    let twice = async |tool: Tool, cents: u32| {
        model.push([pay(cents), pay(cents + 1)]);
        let agent = open(&runtime, tool, Permission::Allow).await;
        statuses(&run(&agent.conversation("main").await.unwrap(), "pay").await)
    };
    let ledger = Ledger::default();
    let refused = shaky(&ledger, |_, _, _| async { Err(ToolError::for_model("no funds")) });
    assert_eq!(twice(once(refused), 100).await, [Failed, Succeeded]);
    let lost =
        || once(shaky(&ledger, |_, _, _| async { Err(doubt()) })).timeout(Duration::from_secs(1));
    assert_eq!(twice(lost(), 200).await, [Unknown, Unknown]);
    assert_eq!(ledger.cents(), [101]);

    // A later release of the host can check, and finds that the first call had no effect.
    assert_eq!(twice(ledger.checking(once(ledger.tool())), 202).await, [Succeeded; 2]);
    let nameless = ledger.tool().once_per(|_: Payment| panic!("no name"));
    assert_eq!(twice(nameless, 300).await, [Refused; 2]);
    assert_eq!(ledger.cents(), [101, 202]);
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_second_call_waits_for_the_firsts_prompt_and_asks_only_if_that_is_denied() {
    let model = model().await;
    let runtime = pool::start_with(&model, |builder| builder.max_turns_in_flight(1)).await;
    let (ledger, mut prompts) = (Ledger::default(), runtime.interactions().connect().unwrap());
    let agent = open(&runtime, once(ledger.tool()), Permission::Ask).await;
    let send = async |chat: &str, cents| {
        let gate = Gate::new();
        model.push([Reply::new().and_wait(&gate).and_call("pay", json!({"cents": cents}))]);
        let turn = agent.conversation(chat).await.unwrap().send("pay").await.unwrap();
        within(gate.reached()).await;
        gate.open();
        eventually(async || turn.message().tool_calls().next().map(drop)).await;
        turn
    };
    for (base, approves) in [(100, true), (200, false)] {
        let first = send("a", base).await;
        let prompt = next_prompt(&mut prompts).await;
        let second = send("b", base + 1).await;
        assert_eq!(
            agent.free_effect(&format!("order:{}", base / 100)).await.unwrap_err().kind(),
            ErrorKind::Busy
        );
        assert_eq!(runtime.interactions().open_requests().len(), 1);
        if approves {
            prompt.approve();
        } else {
            prompt.deny("not that much");
            next_prompt(&mut prompts).await.approve();
        }
        assert_eq!(
            statuses(&within(first.outcome()).await),
            [if approves { Succeeded } else { Denied }]
        );
        assert_eq!(statuses(&within(second.outcome()).await), [Succeeded]);
    }
    assert_eq!(ledger.cents(), [100, 201]);
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn calls_join_a_parked_one_and_every_conversation_hears_of_its_result() {
    let ((model, runtime), ledger) = (pool::start().await, Ledger::default());
    let agent = open(&runtime, once(ledger.tool()), Permission::Defer).await;
    let (a, b) = (agent.conversation("a").await.unwrap(), agent.conversation("b").await.unwrap());
    for (base, decision, fate) in [
        (100, Decision::denied_by("Dana"), Denied),
        (200, Decision::approved_by("Dana"), Succeeded),
    ] {
        let mut ids = Vec::new();
        for (chat, cents) in [(&a, base), (&a, base + 1), (&b, base + 2), (&b, base + 2)] {
            model.push([pay(cents)]);
            ids.push(run(chat, "pay").await.tool_calls.remove(0).approval_id.unwrap());
        }
        let [pending] = &agent.pending_approvals().await.unwrap()[..] else {
            panic!("one is pending")
        };
        assert_eq!(ids, [pending.id.as_str(); 4]);

        within(agent.resolve(&pending.id, decision).await.unwrap().outcome()).await;
        // A call that joined stays parked until its own follow-up has been sent.
        eventually(async || {
            let open = runtime.open_work(None, 100).await.unwrap().items;
            open.iter().all(|work| work.kind != WorkKind::Parked).then_some(())
        })
        .await;
        for chat in [&a, &b] {
            let calls = eventually(async || {
                let shown = history(chat).await;
                let calls: Vec<_> = shown.iter().flat_map(Message::tool_calls).cloned().collect();
                let is_idle = chat.active_turns().await.unwrap().is_empty();
                (is_idle && calls.iter().all(|call| call.status != Pending)).then_some(calls)
            });
            let last = calls.await.pop().unwrap();
            assert_eq!((last.status, last.arguments), (fate, json!({"cents": base})));
        }
    }
    assert_eq!(ledger.cents(), [200]);
    assert!(last_request(&model).reminders().contains("paid 200"));
    runtime.shutdown().await.unwrap();
}
