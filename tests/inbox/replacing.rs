//! What a replacing input cancels, and what the model then sees.

use letta_agent::{
    CallStatus, Decision, Permission, Status, Tool,
    testing::{Gate, Reply},
};

use crate::{Deliveries, common::*, inbox, message, serve, until_open};

#[tokio::test]
async fn the_model_sees_each_replaced_message_once() {
    let model = model().await;
    let runtime = pool::start_with(&model, |it| it.max_turns_in_flight(1)).await;
    let (mut deliveries, main) = (serve(&runtime, define("desk")).await, inbox(&runtime, "main"));
    let agent = runtime.open_for(define("desk").build().unwrap(), "ann").await.unwrap();
    let (chat, replacing) = (agent.conversation("main").await.unwrap(), main.clone().replacing());
    let until_live = async |key| {
        eventually(async || {
            chat.active_turns().await.unwrap().iter().any(|it| it.key() == key).then_some(())
        })
        .await
    };

    // The first has reached the model, and the others only wait for a place.
    let (asked, busy) = (Gate::new(), Gate::new());
    model.push([Reply::new().and_wait(&asked), Reply::new().and_wait(&busy).and_text("ok")]);
    main.send(message("Tuesday")).await.unwrap();
    within(asked.reached()).await;
    let other = agent.conversation("other").await.unwrap().send("busy").await.unwrap();
    for (replaced, key) in
        [("Tuesday", "Wednesday"), ("Wednesday", "Thursday"), ("Thursday", "Friday")]
    {
        replacing.send(message(key)).await.unwrap();
        let outcome = deliveries.next().await.outcome;
        assert_eq!((outcome.key.as_str(), outcome.status), (replaced, Status::Cancelled));
        until_live(key).await;
    }
    busy.open();
    within(other.outcome()).await;
    main.send(message("Thanks")).await.unwrap();
    until_open(&runtime, &[]).await;
    assert_eq!(
        last_request(&model).user_texts(),
        ["Tuesday", "Wednesday\nThursday\nFriday", "Thanks"]
    );
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_follow_up_behind_the_running_turn_is_not_cancelled() {
    let ((model, runtime), talking, paying) = (pool::start().await, Gate::new(), Gate::new());
    let tool = Tool::with_state("pay", "Pay", paying.clone(), async |gate, _: Payment, _| {
        gate.pass().await;
        Ok("paid")
    });
    let desk = define("desk").tool(tool, Permission::Defer).build().unwrap();
    let (mut deliveries, main) = (Deliveries::of(&runtime).await, inbox(&runtime, "main"));
    runtime.serve(desk.clone()).await.unwrap();
    model.push([pay(5), Reply::text("Asked."), Reply::text("Well").and_wait(&talking)]);
    main.send("pay").await.unwrap();
    let id = deliveries.completed().await.outcome.tool_calls.remove(0).approval_id.unwrap();
    main.send("talk").await.unwrap();
    within(talking.reached()).await;
    let agent = runtime.open_for(desk, "ann").await.unwrap();
    let follow_up = agent.resolve(&id, Decision::approved_by("Dana")).await.unwrap();

    main.clone().replacing().send("stop").await.unwrap();
    within(paying.reached()).await;
    // Each of these has the inbox looked at again, and the last one's answer shows that it was.
    main.send("more").await.unwrap();
    inbox(&runtime, "other").send("hello").await.unwrap();
    assert_eq!(deliveries.next().await.outcome.status, Status::Cancelled);
    assert_eq!(deliveries.completed().await.origin.conversation, "other");
    paying.open();
    let outcome = within(follow_up.outcome()).await;
    assert_eq!(
        (outcome.status, statuses(&outcome)),
        (Status::Completed, vec![CallStatus::Succeeded])
    );
    until_open(&runtime, &[]).await;
    runtime.shutdown().await.unwrap();
}
