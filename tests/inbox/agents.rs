//! One agent as another's tool.

use std::time::Duration;

use letta_agent::{
    AgentDefinition, AgentDefinitionBuilder, Budget, CallStatus, Conversation, ErrorKind, Input,
    Limits, Permission, Runtime, RuntimeBuilder, Status, Tool,
    testing::{Gate, Reply},
};
use serde_json::json;

use crate::{Deliveries, common::*, inbox, message, serve, until_open, until_waiting};

fn leading(id: &str, child: AgentDefinitionBuilder) -> AgentDefinitionBuilder {
    define(id).tool(Tool::agent("ask", "Ask", child.build().unwrap()), Permission::Allow)
}

fn ask(task: &str) -> Reply {
    Reply::call("ask", json!({"task": task}))
}

async fn open(runtime: &Runtime, lead: &AgentDefinition) -> Conversation {
    runtime.open_for(lead.clone(), "ann").await.unwrap().conversation("main").await.unwrap()
}

/// How the clerk's only task ended.
async fn task_status(runtime: &Runtime) -> Status {
    until_open(runtime, &[]).await;
    let clerk = runtime.open_for(define("clerk").build().unwrap(), "ann").await.unwrap();
    let key = clerk.conversations().await.unwrap().remove(0).key;
    let task = clerk.conversation(&key).await.unwrap().turn(&key).await.unwrap().unwrap();
    task.outcome().await.status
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
        let turn = chat.send(message(key)).await.unwrap();
        within(gate.reached()).await;
        turn
    };

    begin("cancelled").await.cancel().await;
    let delivery = deliveries.next().await;
    assert_eq!(
        (delivery.origin.agent.as_str(), delivery.outcome.status),
        ("lead", Status::Cancelled)
    );
    assert_eq!(task_status(&runtime).await, Status::Cancelled);

    begin("resumed").await;
    runtime.restart().await.unwrap();
    model.push([Reply::text("Forty-two.")]);
    let outcome = run(&open(&runtime, &lead).await, message("resumed")).await;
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
        run(&chat, message("go")).await;
        assert!(runtime.was_cut_off());
        let outcome = run(&chat, message("go")).await;
        assert_eq!(
            (outcome.status, statuses(&outcome)),
            (Status::Completed, vec![CallStatus::Succeeded])
        );
        assert_eq!(clerk.conversations().await.unwrap().len(), done + 1);
    }
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_task_waits_out_an_outage_for_longer_than_its_call_may_take() {
    let (model, runtime) = pool::start().await;
    let clerk = define("clerk").build().unwrap();
    let tool = Tool::agent("ask", "Ask", clerk).timeout(Duration::from_secs(4));
    let mut deliveries = serve(&runtime, define("desk").tool(tool, Permission::Allow)).await;
    let limited = Reply::error(429, "slow down").retry_after(Duration::from_secs(5));
    model.push([ask("think"), limited, Reply::text("Forty-two."), Reply::text("Done.")]);
    inbox(&runtime, "main").send(message("go")).await.unwrap();

    assert!(until_waiting(&runtime, "go").await.error.unwrap().contains("slow down"));
    // The task's answer goes to its caller, and not to the outbox.
    let outcome = deliveries.completed().await.outcome;
    assert_eq!((outcome.text.as_str(), statuses(&outcome)), ("Done.", vec![CallStatus::Succeeded]));
    assert!(last_request(&model).mentions("Forty-two."));
    assert_eq!(task_status(&runtime).await, Status::Completed);

    // One that then fails with no effect has failed, and isn't in doubt.
    model.push([ask("think again"), Reply::error(503, "down"), Reply::refusal("No.")]);
    inbox(&runtime, "main").send(message("again")).await.unwrap();
    assert_eq!(statuses(&deliveries.completed().await.outcome), [CallStatus::Failed]);
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_task_ends_when_its_caller_gives_up() {
    let model = model().await;
    let mut runtime = pool::start_with(&model, |it| it.shutdown_grace(Duration::ZERO)).await;
    let (lead, gate) = (|| leading("lead", define("clerk").resume_after_crash()), Gate::new());
    let chat = open(&runtime, &lead().resume_after_crash().build().unwrap()).await;
    model.push([ask("think"), Reply::new().and_wait(&gate)]);
    chat.send(message("go")).await.unwrap();
    within(gate.reached()).await;
    runtime.restart().await.unwrap();

    let chat = open(&runtime, &lead().build().unwrap()).await;
    assert_eq!(run(&chat, message("go")).await.status, Status::Interrupted);
    assert_eq!(task_status(&runtime).await, Status::Interrupted);
    assert_eq!(model.requests().len(), 2);
    runtime.shutdown().await.unwrap();
}
