use std::time::Duration;

use futures::StreamExt;
use letta_agent::{
    AgentDefinitionBuilder,
    CallStatus::*,
    Decision, ErrorKind, Event, Input, InteractionResponse, Message, Permission, RuntimeBuilder,
    testing::{Gate, Reply, TestRuntime},
};
use serde_json::json;

use crate::{common::*, history, once, outcome_of};

fn desk(ledger: &Ledger, permission: Permission) -> AgentDefinitionBuilder {
    define("desk").tool_when(once(ledger.tool()), move |Payment { cents }, _| async move {
        Ok(if cents < 1000 { permission } else { Permission::Deny })
    })
}

fn for_cents(cents: impl Into<serde_json::Value>) -> Decision {
    Decision::approved_by("Dana").reason("half").arguments(json!({"cents": cents.into()}))
}

#[tokio::test]
async fn changed_arguments_are_validated_checked_named_and_shown_on_a_prompt_or_a_parked_call() {
    let (model, runtime) = pool::start().await;
    let mut prompts = runtime.interactions().connect().unwrap();
    for permission in [Permission::Ask, Permission::Defer] {
        let ledger = Ledger::default();
        let definition = desk(&ledger, permission).build().unwrap();
        let agent = runtime.open_for(definition, format!("{permission:?}")).await.unwrap();
        let chat = agent.conversation("main").await.unwrap();
        let mut change_to = async |cents: u32| {
            model.push([pay(900)]);
            let turn = chat.send("pay").await.unwrap();
            if permission == Permission::Ask {
                let prompt = next_prompt(&mut prompts).await;
                assert_error(
                    &prompt.decide(for_cents("all")).unwrap_err(),
                    ErrorKind::InvalidResponse,
                    "/cents",
                );
                prompt.decide(for_cents(cents)).unwrap();
                return within(turn.outcome()).await.tool_calls.remove(0);
            }
            let id = within(turn.outcome()).await.tool_calls.remove(0).approval_id.unwrap();
            assert_error(
                &agent.resolve(&id, for_cents("all")).await.unwrap_err(),
                ErrorKind::InvalidInput,
                "/cents",
            );
            let outcome =
                within(agent.resolve(&id, for_cents(cents)).await.unwrap().outcome()).await;
            assert_eq!(
                runtime.approval(&id).await.unwrap().unwrap().arguments,
                json!({"cents": cents})
            );
            outcome.tool_calls[0].clone()
        };

        let call = change_to(450).await;
        assert_eq!((call.status, &call.arguments), (Succeeded, &json!({"cents": 450})));
        let request = last_request(&model);
        assert!(request.mentions("changed") && request.mentions(r#"{"cents":450}"#));
        let shown =
            history(&chat).await.iter().flat_map(Message::tool_calls).next().cloned().unwrap();
        assert_eq!((shown.status, shown.arguments), (Succeeded, call.arguments));
        let approval = ledger.contexts()[0].approval().cloned().unwrap();
        assert_eq!(
            (approval.by.as_deref(), approval.reason.as_deref()),
            (Some("Dana"), Some("half"))
        );

        assert_eq!(change_to(5000).await.status, Denied);
        assert!(change_to(451).await.output.unwrap().contains("arguments were not used"));
        assert_eq!(ledger.cents(), [450]);
    }
    runtime.shutdown().await.unwrap();
}

#[test]
fn json_from_outside_cannot_name_an_approver_or_change_arguments() {
    let read = |json| serde_json::from_value::<InteractionResponse>(json);
    let forged = json!({"id": "1", "type": "approve", "by": "Dana", "arguments": {"cents": 9}});
    assert_eq!(read(forged).unwrap(), InteractionResponse::approve("1"));
    let decided = InteractionResponse::decide("1", for_cents(9));
    assert!(read(json!(decided)).is_err());
}

#[tokio::test]
#[ignore = "slow"]
async fn an_approval_counts_after_a_cut_while_its_turn_waits_for_a_slot() {
    let model = model().await;
    let one_at_a_time =
        |builder: RuntimeBuilder| builder.max_turns_in_flight(1).shutdown_grace(Duration::ZERO);
    let mut runtime = TestRuntime::start_with(&model, one_at_a_time).await.unwrap();
    for cents in [900, 450] {
        let (ledger, gate) = (Ledger::default(), Gate::new());
        let definition = desk(&ledger, Permission::Ask).resume_after_crash().build().unwrap();
        let tenant = cents.to_string();
        let agent = runtime.open_for(definition.clone(), &tenant).await.unwrap();
        let mut prompts = runtime.interactions().connect().unwrap();
        model.push([pay(900), Reply::text("Busy").and_wait(&gate)]);
        let input = Input::text("pay").key("k");
        let mut turn = agent.conversation("main").await.unwrap().send(input).await.unwrap();
        let prompt = next_prompt(&mut prompts).await;
        let other = chat(&runtime, define("other")).await;
        let _takes_the_slot = other.send("wait").await.unwrap();
        within(gate.reached()).await;
        prompt.decide(for_cents(cents)).unwrap();
        while !matches!(within(turn.next()).await.unwrap(), Event::PromptClosed { .. }) {}
        assert!(ledger.cents().is_empty());

        runtime.restart().await.unwrap();
        let agent = runtime.open_for(definition, &tenant).await.unwrap();
        let outcome = outcome_of(&agent.conversation("main").await.unwrap(), "k").await;
        assert_eq!((statuses(&outcome), ledger.cents()), (vec![Succeeded], vec![cents]));
    }
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_prompt_comes_back_though_its_renderer_left_before_the_shutdown() {
    let (model, ledger) = (model().await, Ledger::default());
    let mut runtime = pool::start_with(&model, |it| it.shutdown_grace(Duration::ZERO)).await;
    let definition = desk(&ledger, Permission::Ask).resume_after_crash().build().unwrap();
    let chat = runtime.open(definition.clone()).await.unwrap().conversation("main").await.unwrap();
    let mut prompts = runtime.interactions().connect().unwrap();
    model.push([pay(900)]);
    let mut turn = chat.send(Input::text("pay").key("k")).await.unwrap();
    drop((next_prompt(&mut prompts).await, prompts));
    while !matches!(within(turn.next()).await.unwrap(), Event::PromptClosed { .. }) {}

    runtime.restart().await.unwrap();
    let mut prompts = runtime.interactions().connect().unwrap();
    let chat = runtime.open(definition).await.unwrap().conversation("main").await.unwrap();
    next_prompt(&mut prompts).await.approve();
    assert_eq!(
        (statuses(&outcome_of(&chat, "k").await), ledger.cents()),
        (vec![Succeeded], vec![900])
    );
    runtime.shutdown().await.unwrap();
}
