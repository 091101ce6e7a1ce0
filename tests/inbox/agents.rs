//! One agent as another's tool.

use std::time::Duration;

use letta_agent::{
    AgentDefinition, AgentDefinitionBuilder, Budget, CallStatus, Conversation, ErrorKind, Input,
    Limits, Permission, Runtime, RuntimeBuilder, Status, Tool,
    testing::{Gate, Reply},
};
use serde_json::json;

use crate::{Deliveries, common::*};

fn leading(id: &str, child: AgentDefinitionBuilder) -> AgentDefinitionBuilder {
    define(id).tool(Tool::agent("ask", "Ask", child.build().unwrap()), Permission::Allow)
}

fn ask(task: &str) -> Reply {
    Reply::call("ask", json!({"task": task}))
}

async fn open(runtime: &Runtime, lead: &AgentDefinition) -> Conversation {
    runtime.open_for(lead.clone(), "ann").await.unwrap().conversation("main").await.unwrap()
}

#[tokio::test]
async fn a_task_runs_in_its_callers_slot_with_its_tenant_context_and_budget() {
    let (model, ledger) = (model().await, Ledger::default());
    let runtime =
        pool::start_with(&model, |it| it.max_turns_in_flight(1).max_queued_turns(1)).await;
    let clerk = define("clerk").tool(ledger.tool(), Permission::Allow);
    let chat = open(&runtime, &leading("lead", clerk).build().unwrap()).await;
    let costing = |reply: Reply| reply.usage(100, 0, 0);
    model.push(
        [ask("pay 5"), pay(5), Reply::text("It is paid."), Reply::text("Done.")].map(costing),
    );
    let budget = Budget::tokens(1_000);
    let outcome = run(&chat, Input::text("go").context(3).budget(&budget).max_tokens(900)).await;

    assert_eq!(
        (outcome.tool_calls[0].output.as_deref(), budget.spent()),
        (Some("It is paid."), 400)
    );
    let cx = &ledger.contexts()[0];
    assert_eq!((cx.agent_id(), cx.tenant_key(), cx.context()), ("clerk", Some("ann"), &json!(3)));

    model.push([ask("pay 6"), pay(6).usage(500, 0, 0), ask("try again")]);
    let capped = run(&chat, Input::text("go").max_tokens(400)).await;
    assert_eq!(capped.error.unwrap().kind(), ErrorKind::BudgetExhausted);
    assert_eq!(ledger.cents(), [5]);
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn agents_nest_up_to_the_callers_limit() {
    let (model, runtime) = pool::start().await;
    let lead = leading("lead", leading("middle", define("clerk")));
    let chat =
        open(&runtime, &lead.limits(Limits::default().max_agent_depth(1)).build().unwrap()).await;
    model.push([ask("pass it on"), ask("do it")]);
    assert_eq!(statuses(&run(&chat, "go").await), [CallStatus::Succeeded]);
    assert!(model.requests()[2].tool_results()[0].contains("Too many agents"));
    assert_eq!(runtime.find_agent("clerk", Some("ann")).await, Ok(None));
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_cancel_reaches_the_child_and_a_restart_does_not() {
    let model = model().await;
    let quick = |builder: RuntimeBuilder| builder.shutdown_grace(Duration::ZERO);
    let mut runtime = pool::start_with(&model, quick).await;
    let lead =
        leading("lead", define("clerk").resume_after_crash()).resume_after_crash().build().unwrap();
    let (mut deliveries, chat) = (Deliveries::of(&runtime).await, open(&runtime, &lead).await);
    let begin = async |key| {
        let gate = Gate::new();
        model.push([ask(key), Reply::new().and_wait(&gate)]);
        let turn = chat.send(crate::message(key)).await.unwrap();
        within(gate.reached()).await;
        turn
    };

    begin("cancelled").await.cancel().await;
    for _ in ["lead", "clerk"] {
        assert_eq!(deliveries.next().await.outcome.status, Status::Cancelled);
    }

    begin("resumed").await;
    runtime.restart().await.unwrap();
    model.push([Reply::text("Forty-two.")]);
    let outcome = run(&open(&runtime, &lead).await, crate::message("resumed")).await;
    assert_eq!(outcome.tool_calls[0].output.as_deref(), Some("Forty-two."), "{outcome:?}");
    let clerk = runtime.open_for(define("clerk").build().unwrap(), "ann").await.unwrap();
    assert_eq!(clerk.conversations().await.unwrap().len(), 2);
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_cut_at_any_step_leaves_one_task_and_its_answer() {
    let script =
        |asked: &letta_agent::testing::ModelRequest| match asked.tool_names().contains(&"ask") {
            true if !asked.mentions("Forty-two.") => ask("think"),
            true => Reply::text("Done."),
            false => Reply::text("Forty-two."),
        };
    let model = letta_agent::testing::ScriptedModel::start(script).await.unwrap();
    let runtime = pool::start_with(&model, |builder| builder).await;
    let clerk = || define("clerk").resume_after_crash();
    let lead = leading("lead", clerk()).resume_after_crash().build().unwrap();
    let (lead, clerk) =
        (runtime.open(lead).await.unwrap(), runtime.open(clerk().build().unwrap()).await.unwrap());
    for (done, step) in matrix::sample((5..24).step_by(2), 2).enumerate() {
        let chat = lead.conversation(step.to_string()).await.unwrap();
        runtime.cut_off_at(step);
        run(&chat, crate::message("go")).await;
        assert!(runtime.was_cut_off());
        let outcome = run(&chat, crate::message("go")).await;
        assert_eq!(
            (outcome.status, statuses(&outcome)),
            (Status::Completed, vec![CallStatus::Succeeded])
        );
        assert_eq!(clerk.conversations().await.unwrap().len(), done + 1);
    }
    runtime.shutdown().await.unwrap();
}
