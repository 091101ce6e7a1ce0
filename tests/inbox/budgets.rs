//! Budgets that the store counts.

use std::time::Duration;

use letta_agent::{
    Budget, Decision, ErrorKind, Input, Permission, Start, Status, Tool,
    testing::{Gate, Reply, ScriptedModel},
};
use serde_json::json;

use crate::{common::*, inbox, message, serve};

/// Each of its steps costs 1,100 tokens.
async fn costly() -> ScriptedModel {
    ScriptedModel::start(|_| Reply::text("ok").usage(1_000, 0, 100)).await.unwrap()
}

#[tokio::test]
async fn an_inboxs_turns_draw_on_a_budget_even_after_a_restart() {
    let model = costly().await;
    let mut runtime = pool::start_with(&model, |builder| builder).await;
    let (budget, mut deliveries) = (Budget::tokens(3_000), serve(&runtime, define("desk")).await);
    inbox(&runtime, "main").send(message("first").budget(&budget)).await.unwrap();
    deliveries.completed().await;
    assert_eq!(budget.spent(), 1_100);

    runtime.restart().await.unwrap();
    for number in 0..9 {
        inbox(&runtime, "main").send(message(&number.to_string()).budget(&budget)).await.unwrap();
    }
    runtime.restart().await.unwrap();
    let mut deliveries = serve(&runtime, define("desk")).await;
    for number in 0..9 {
        let error = deliveries.next().await.outcome.error.map(|error| error.kind());
        assert_eq!(error, (number >= 2).then_some(ErrorKind::BudgetExhausted));
    }
    assert_eq!((runtime.spent(&budget).await, budget.remaining()), (Ok(3_300), 0));
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn tasks_follow_ups_and_compactions_draw_on_a_named_budget() {
    let (model, ledger) = (costly().await, Ledger::default());
    let runtime = pool::start_with(&model, |builder| builder).await;
    let monthly = || Budget::monthly("ann", 100_000, "Europe/Paris").unwrap();
    let clerk = Tool::agent("ask", "Ask", define("clerk").build().unwrap());
    let desk = define("desk").tool(clerk, Permission::Allow).tool(ledger.tool(), Permission::Defer);
    let desk = desk.before_turn(async |_| Ok(Start::new().budget(Budget::named("all", 100_000))));
    let agent = runtime.open(desk.build().unwrap()).await.unwrap();
    let chat = agent.conversation("main").await.unwrap();

    let ask = Reply::call("ask", json!({"task": "think"}));
    model.push([ask, Reply::text("Do."), pay(5)].map(|reply| reply.usage(100, 0, 0)));
    let parked = run(&chat, Input::text("go").budget(&monthly())).await.tool_calls.remove(1);
    assert_eq!(runtime.spent(&monthly()).await, Ok(1_400));
    model.push([Reply::error(400, "prompt is too long")]);
    let decided = agent.resolve(&parked.approval_id.unwrap(), Decision::approved_by("Dana")).await;
    let outcome = within(decided.unwrap().outcome()).await;
    assert_eq!(outcome.usage.total_tokens(), 2_200, "a summary and an answer");
    for budget in [monthly(), Budget::named("all", 1)] {
        assert_eq!(runtime.spent(&budget).await, Ok(3_600));
    }
    for other in [Budget::named("bob", 1), Budget::daily("ann", 1, "Europe/Paris").unwrap()] {
        assert_eq!(runtime.spent(&other).await, Ok(0));
    }
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_budget_that_both_the_input_and_the_hook_name_is_charged_once() {
    let model = costly().await;
    let runtime = pool::start_with(&model, |builder| builder).await;
    for (id, budget) in [("a", Budget::tokens(2_000)), ("b", Budget::named("b", 2_000))] {
        let start = Start::new().budget(budget.clone());
        let chat =
            chat(&runtime, define(id).before_turn(move |_| std::future::ready(Ok(start.clone()))))
                .await;
        run(&chat, message("hello").budget(&budget)).await;
        assert_eq!(budget.spent(), 1_100);
    }
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn so_is_one_that_both_the_input_and_the_decision_name() {
    let (model, ledger, budget) = (costly().await, Ledger::default(), Budget::tokens(10_000));
    let runtime = pool::start_with(&model, |builder| builder).await;
    let desk = || define("desk").tool(ledger.tool(), Permission::Defer);
    let mut deliveries = serve(&runtime, desk()).await;
    model.push([pay(5).usage(100, 0, 0)]);
    inbox(&runtime, "main").send(message("pay").budget(&budget)).await.unwrap();
    let id = deliveries.completed().await.outcome.tool_calls.remove(0).approval_id.unwrap();
    let agent = runtime.open_for(desk().build().unwrap(), "ann").await.unwrap();
    agent.resolve(&id, Decision::approved_by("Dana").budget(&budget)).await.unwrap();
    deliveries.completed().await;
    assert_eq!(budget.spent(), 2_300);
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn turns_that_run_at_once_overshoot_by_a_step_each() {
    let (gate, ledger) = (Gate::new(), Ledger::default());
    let held = gate.clone();
    let model =
        ScriptedModel::start(move |_| pay(1).and_wait(&held).usage(1_000, 0, 0)).await.unwrap();
    let runtime = pool::start_with(&model, |builder| builder).await;
    let desk = define("desk").tool(ledger.tool().idempotent(), Permission::Allow);
    let (mut deliveries, budget) = (serve(&runtime, desk).await, Budget::named("ann", 4_500));
    for key in ["a", "b", "c"] {
        inbox(&runtime, key).send(message(key).budget(&budget)).await.unwrap();
    }
    eventually(async || (model.requests().len() == 3).then_some(())).await;
    gate.open();
    for _ in 0..3 {
        assert_eq!(
            deliveries.next().await.outcome.error.unwrap().kind(),
            ErrorKind::BudgetExhausted
        );
    }
    let steps = model.requests().len() as u64;
    assert!((5..=7).contains(&steps) && budget.spent() == steps * 1_000, "{steps}: {budget:?}");
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_cut_at_any_step_takes_a_turns_tokens_once() {
    let script = |request: &letta_agent::testing::ModelRequest| match request.mentions("paid") {
        true => Reply::text("Done."),
        false => pay(5),
    };
    let (model, ledger) = (ScriptedModel::start(script).await.unwrap(), Ledger::default());
    let runtime = pool::start_with(&model, |builder| builder).await;
    let tool = ledger.tool().idempotent().timeout(Duration::from_secs(5));
    let desk = define("desk").tool(tool, Permission::Allow).resume_after_crash();
    let agent = runtime.open(desk.build().unwrap()).await.unwrap();
    for step in matrix::sample(4..18, 4) {
        let (chat, budget) = (
            agent.conversation(step.to_string()).await.unwrap(),
            Budget::named(step.to_string(), 1_000),
        );
        runtime.cut_off_at(step);
        run(&chat, message("go").budget(&budget)).await;
        assert!(runtime.was_cut_off());
        let outcome = run(&chat, message("go").budget(&budget)).await;
        assert_eq!(outcome.status, Status::Completed);
        assert_eq!(runtime.spent(&budget).await, Ok(outcome.usage.total_tokens()));
    }
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_budget_that_is_named_by_a_tenants_key_is_erased_with_the_tenant() {
    let runtime = pool::start_with(&costly().await, |it| it).await;
    let agent = runtime.open_for(define("desk").build().unwrap(), "ann").await.unwrap();
    let chat = agent.conversation("main").await.unwrap();
    let budgets = [
        Budget::monthly("ann", 9_000, "UTC").unwrap(),
        Budget::named("ann", 9_000),
        Budget::named("all", 9_000),
    ];
    for budget in &budgets {
        run(&chat, Input::text("Hi").budget(budget)).await;
        assert_eq!(runtime.spent(budget).await, Ok(1_100));
    }
    runtime.erase_tenant("ann").await.unwrap();
    for (budget, spent) in budgets.iter().zip([0, 0, 1_100]) {
        assert_eq!(runtime.spent(budget).await, Ok(spent));
    }
    runtime.shutdown().await.unwrap();
}
