use std::time::Duration;

use letta_agent::{
    Agent, Budget,
    CallStatus::*,
    Conversation, Decision, ErrorKind, Input, Limits, Message, Permission, Status, Tool,
    ToolContext,
    testing::{Gate, Reply, ScriptedModel},
};
use serde_json::{Value, json};

use crate::common::*;

pub async fn park(model: &ScriptedModel, chat: &Conversation, cents: u32) -> String {
    model.push([pay(cents)]);
    let outcome = run(chat, Input::text("pay").context("customer-42")).await;
    assert_eq!((outcome.status, statuses(&outcome)), (Status::Completed, vec![Pending]));
    outcome.tool_calls[0].approval_id.clone().unwrap()
}

pub async fn decide(agent: &Agent, id: &str, decision: Decision) -> letta_agent::Outcome {
    within(agent.resolve(id, decision).await.unwrap().outcome()).await
}

#[tokio::test]
async fn a_deferred_call_survives_a_restart_and_runs_once_with_the_arguments_shown() {
    let (model, mut runtime) = start().await;
    let ledger = Ledger::default();
    let definition = define("desk").tool(ledger.tool(), Permission::Ask).build().unwrap();
    let chat = runtime
        .open_for(definition.clone(), "tenant")
        .await
        .unwrap()
        .conversation("main")
        .await
        .unwrap();
    let mut prompts = runtime.interactions().connect().unwrap();

    let (id, deferred) =
        tokio::join!(park(&model, &chat, 250), async { next_prompt(&mut prompts).await.defer() });
    assert!(
        deferred && last_request(&model).tool_results()[0].contains("awaits a person's decision")
    );
    assert_eq!(park(&model, &chat, 250).await, id, "an identical call joins it, with no prompt");

    runtime.restart().await.unwrap();
    let [pending] = &runtime.pending_approvals().await.unwrap()[..] else {
        panic!("one is pending")
    };
    assert_eq!(
        (&pending.id, &pending.arguments, &pending.origin.context),
        (&id, &json!({"cents": 250}), &json!("customer-42"))
    );
    assert_eq!(serde_json::from_value::<letta_agent::Approval>(json!(pending)).unwrap(), *pending);
    let stranger = runtime.open(definition.clone()).await.unwrap();
    let agent =
        runtime.open_for(definition, pending.origin.tenant.as_ref().unwrap()).await.unwrap();
    for (agent, id) in [(&stranger, id.as_str()), (&agent, "../agents"), (&agent, "")] {
        assert_eq!(
            agent.resolve(id, Decision::approved_by("manager")).await.unwrap_err().kind(),
            ErrorKind::NotFound
        );
    }
    assert_eq!(
        agent.resolve(&id, Decision::approved_by(" ")).await.unwrap_err().kind(),
        ErrorKind::InvalidInput
    );
    assert!(ledger.cents().is_empty());

    let outcome =
        decide(&agent, &id, Decision::approved_by("the manager").reason("Receipt seen.")).await;
    assert_eq!((outcome.status, statuses(&outcome)), (Status::Completed, vec![Succeeded]));
    let told = last_request(&model).reminders();
    assert!(
        ["approved by the manager", "Receipt seen.", "paid 250"]
            .iter()
            .all(|words| told.contains(words)),
        "{told}"
    );
    assert_eq!(ledger.contexts()[0].context(), "customer-42");
    assert_eq!(decide(&agent, &id, Decision::denied_by("a latecomer")).await, outcome);
    assert_eq!((ledger.cents(), agent.pending_approvals().await.unwrap()), (vec![250], vec![]));
    let won = runtime.approval(&id).await.unwrap().unwrap().resolution.unwrap();
    assert_eq!((won.approved, won.by.as_deref()), (true, Some("the manager")));
    assert_eq!(ledger.contexts()[0].turn_key(), pending.origin.turn);

    let chat = agent.conversation("main").await.unwrap();
    let shown = |messages: Vec<&Message>| {
        messages
            .into_iter()
            .flat_map(Message::tool_calls)
            .map(|call| call.status)
            .collect::<Vec<_>>()
    };
    assert_eq!(shown(chat.history().tail(50).await.unwrap().iter().collect()), [Succeeded; 2]);
    assert_eq!(
        shown(chat.transcript().await.unwrap().unwrap().messages().collect()),
        [Pending, Pending, Succeeded]
    );
    runtime.shutdown().await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn denials_expiries_races_and_decisions_during_a_turn() {
    let (model, runtime) = pool::start().await;
    let ledger = Ledger::default();
    let definition = || define("desk").tool(ledger.tool(), Permission::Defer);
    let agent = runtime.open(definition().build().unwrap()).await.unwrap();
    let chat = agent.conversation("main").await.unwrap();

    let denied = park(&model, &chat, 1).await;
    assert_eq!(
        decide(&agent, &denied, Decision::denied_by("the manager").reason("No receipt."))
            .await
            .status,
        Status::Completed
    );
    assert!(
        last_request(&model).reminders().contains("denied by the manager. Reason: No receipt.")
    );
    let again = park(&model, &chat, 1).await;
    assert_ne!(again, denied, "a decision covers one call");

    let requests = model.requests().len();
    let (one, other) = tokio::join!(
        decide(&agent, &again, Decision::approved_by("one")),
        decide(&agent, &again, Decision::denied_by("other"))
    );
    assert_eq!((&one, model.requests().len()), (&other, requests + 1));
    let won = runtime.approval(&again).await.unwrap().unwrap().resolution.unwrap();
    assert_eq!([ledger.cents().len(), one.tool_calls.len()], [usize::from(won.approved); 2]);
    let paid = ledger.cents();

    let (id, gate) = (park(&model, &chat, 2).await, Gate::new());
    model.push([Reply::text("busy").and_wait(&gate)]);
    let busy = chat.send("meanwhile").await.unwrap();
    within(gate.reached()).await;
    let follow_up = agent.resolve(&id, Decision::approved_by("the manager")).await.unwrap();
    assert_eq!((ledger.cents(), agent.pending_approvals().await.unwrap()), (paid.clone(), vec![]));
    gate.open();
    assert_eq!(within(busy.text()).await.unwrap(), "busy");
    assert_eq!(statuses(&within(follow_up.outcome()).await), [Succeeded]);

    let hasty = definition().limits(Limits::default().parked_expiry(Duration::from_millis(300)));
    let id = park(&model, &crate::common::chat(&runtime, hasty).await, 3).await;
    eventually(async || last_request(&model).reminders().contains("expired").then_some(())).await;
    assert_eq!(decide(&agent, &id, Decision::approved_by("a latecomer")).await.tool_calls, []);
    assert_eq!(ledger.cents(), [paid, vec![2]].concat());
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_permission_can_depend_on_the_call_and_a_changed_tool_does_not_run() {
    let (model, runtime) = pool::start().await;
    let ledger = Ledger::default();
    let by_amount =
        define("desk").tool_when(ledger.tool(), |payment: Payment, cx: ToolContext| async move {
            match payment.cents {
                13 => panic!("the check is broken"),
                14 => Err("the check failed".into()),
                15 => Ok(Permission::Deny),
                _ if cx.context() == "trusted" => Ok(Permission::Allow),
                cents => Ok(if cents > 100 { Permission::Defer } else { Permission::Allow }),
            }
        });
    let chat = chat(&runtime, by_amount).await;
    let mut prompts = runtime.interactions().connect().unwrap();

    model.push([pay(100), pay(13), pay(14), pay(15)]);
    let turn = chat.send("pay").await.unwrap();
    assert!(next_prompt(&mut prompts).await.approve() && next_prompt(&mut prompts).await.deny(""));
    assert_eq!(statuses(&within(turn.outcome()).await), [Succeeded, Succeeded, Denied, Denied]);
    model.push([pay(500)]);
    assert_eq!(statuses(&run(&chat, Input::text("pay").context("trusted")).await), [Succeeded]);

    let other_schema =
        Tool::with_schema("pay", "", json!({"required": ["currency"]}), |_: Value, _| async {
            Ok("ran")
        });
    let changes = [
        (define("desk"), Refused),
        (define("desk").tool(ledger.tool(), Permission::Deny), Refused),
        (define("desk").tool(other_schema, Permission::Allow), Refused),
        (
            define("desk").tool_when(ledger.tool(), |_: Value, _| async { Ok(Permission::Deny) }),
            Denied,
        ),
    ];
    for (changed, status) in changes {
        let id = park(&model, &chat, 101).await;
        let agent = runtime.open(changed.build().unwrap()).await.unwrap();
        assert_eq!(
            statuses(&decide(&agent, &id, Decision::approved_by("the manager")).await),
            [status]
        );
        assert!(last_request(&model).reminders().contains("did not run"));
    }
    assert_eq!(ledger.cents(), [100, 13, 500]);
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_follow_up_has_the_bounds_of_its_turn_and_a_cancelled_one_tells_the_model() {
    let (model, runtime) = pool::start().await;
    let ledger = Ledger::default();
    let look = Tool::new("look", "", |(), _| async { Ok("seen") });
    let definition =
        define("desk").tool(ledger.tool(), Permission::Defer).tool(look, Permission::Allow);
    let agent = runtime.open(definition.build().unwrap()).await.unwrap();
    let chat = agent.conversation("main").await.unwrap();

    model.push([pay(1)]);
    let parked = run(&chat, Input::text("pay").only_tools(["pay"]).max_steps(2)).await;
    let id = parked.tool_calls[0].approval_id.as_ref().unwrap();
    let squatter = chat.send(Input::text("mine").key(format!("approval:{id}"))).await;
    assert_eq!(squatter.unwrap_err().kind(), ErrorKind::InvalidInput);
    let broke =
        agent.resolve(id, Decision::approved_by("the manager").budget(&Budget::tokens(0))).await;
    assert_eq!(broke.unwrap_err().kind(), ErrorKind::BudgetExhausted);
    let budget = Budget::tokens(1000);
    model.push([Reply::call("look", json!({})), Reply::call("look", json!({}))]);
    let outcome = decide(&agent, id, Decision::denied_by("the manager").budget(&budget)).await;
    assert_eq!((statuses(&outcome), budget.spent()), (vec![Refused, NotStarted], 30));
    assert_eq!(outcome.error.unwrap().kind(), ErrorKind::StepLimit);

    let (id, gate) = (park(&model, &chat, 2).await, Gate::new());
    model.push([Reply::text("busy").and_wait(&gate)]);
    let _busy = chat.send("meanwhile").await.unwrap();
    within(gate.reached()).await;
    let follow_up = agent.resolve(&id, Decision::approved_by("the manager")).await.unwrap();
    assert_eq!(statuses(&within(follow_up.cancel()).await), [NotStarted]);
    gate.open();
    run(&chat, "next").await;
    assert!(last_request(&model).reminders().contains(r#"pay {"cents":2} did not run"#));
    assert!(ledger.cents().is_empty());
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_call_expires_after_a_restart_though_the_host_drops_its_agent() {
    let model = model().await;
    let mut runtime = pool::start_with(&model, |it| it.lease_ttl(Duration::from_secs(1))).await;
    let limits = Limits::default().parked_expiry(Duration::from_secs(3));
    let desk = define("desk").tool(Ledger::default().tool(), Permission::Defer).limits(limits);
    let desk = desk.build().unwrap();
    let agent = runtime.open(desk.clone()).await.unwrap();
    let id = park(&model, &agent.conversation("main").await.unwrap(), 1).await;
    runtime.restart().await.unwrap();
    drop(runtime.open(desk).await.unwrap());
    let expired = eventually(async || runtime.approval(&id).await.unwrap()?.resolution).await;
    assert!(!expired.approved);
    runtime.shutdown().await.unwrap();
}
