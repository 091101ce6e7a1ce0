use futures::future::join_all;
use letta_agent::{
    Budget, ErrorKind, Input, Permission, Status,
    testing::{Reply, ScriptedModel, TestRuntime},
};

use crate::common::*;

const TOKENS_A_STEP: u64 = 100;

#[tokio::test]
async fn caps_and_budgets_stop_a_model_that_calls_tools_for_ever() {
    let model = ScriptedModel::start(|_| pay(1).usage(50, 20, 30)).await.unwrap();
    let runtime = TestRuntime::start(&model).await.unwrap();
    let ledger = Ledger::default();
    let agent = runtime
        .open(define("desk").tool(ledger.tool(), Permission::Allow).build().unwrap())
        .await
        .unwrap();
    let chat = agent.conversation("main").await.unwrap();

    for (input, kind) in [
        (Input::text("go").max_steps(3), ErrorKind::StepLimit),
        (Input::text("go").max_tokens(250), ErrorKind::TokenLimit),
    ] {
        let outcome = run(&chat, input).await;
        assert_eq!(
            (outcome.status, outcome.error.unwrap().kind(), outcome.retryable),
            (Status::Failed, kind, false)
        );
        assert_eq!(
            (outcome.usage.total_tokens(), model.take_requests().len()),
            (3 * TOKENS_A_STEP, 3)
        );
    }
    assert_eq!(ledger.cents().len(), 4, "the last step's calls don't run");
    model.push([Reply::text("done").usage(999, 0, 0)]);
    assert_eq!(
        run(&chat, Input::text("go").max_steps(1).max_tokens(1)).await.status,
        Status::Completed
    );
    model.take_requests();

    let (limit, keys) = (1_001, ["a", "b", "c", "d"]);
    let budget = Budget::tokens(limit);
    let input = || Input::text("go").key("k").budget(&budget);
    let chats = join_all(keys.map(async |key| agent.conversation(key).await.unwrap())).await;
    let turns = join_all(chats.iter().map(async |chat| chat.send(input()).await.unwrap())).await;
    let outcomes = within(join_all(turns.iter().map(|turn| turn.outcome()))).await;
    assert!(
        outcomes
            .iter()
            .all(|outcome| outcome.error.as_ref().unwrap().kind() == ErrorKind::BudgetExhausted)
    );
    assert_eq!(budget.spent(), model.take_requests().len() as u64 * TOKENS_A_STEP);
    assert!(
        (limit..limit + keys.len() as u64 * TOKENS_A_STEP).contains(&budget.spent()),
        "{budget:?}"
    );

    assert_eq!(chat.send(input()).await.unwrap_err().kind(), ErrorKind::BudgetExhausted);
    let sent = outcomes.iter().position(|outcome| outcome.sent).unwrap();
    assert_eq!(
        run(&chats[sent], input()).await,
        outcomes[sent],
        "a recorded outcome costs nothing"
    );
    assert!(model.requests().is_empty());
    runtime.shutdown().await.unwrap();
}
