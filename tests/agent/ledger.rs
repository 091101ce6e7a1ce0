//! Letta rewrites a ledger of the last hour's inputs for each one that enters it.

use letta_agent::{
    Permission, Status,
    testing::{Gate, Reply},
};
use serde_json::json;

use crate::common::{files::mentions, *};

#[tokio::test]
async fn only_an_input_that_has_to_queue_enters_the_ledger_which_stays_short() {
    let (model, runtime) = start().await;
    let chat = chat(&runtime, define("desk").tool(Ledger::default().tool(), Permission::Ask)).await;
    for text in ["one", "two"] {
        assert_eq!(run(&chat, text).await.text, "ok");
    }
    let mut prompts = runtime.interactions().connect().unwrap();
    model.push([pay(1)]);
    let turn = chat.send("cancelled").await.unwrap();
    let _open = next_prompt(&mut prompts).await;
    assert_eq!(within(turn.cancel()).await.status, Status::Cancelled);
    for text in ["after the cancel", "last"] {
        assert_eq!(run(&chat, text).await.text, "ok");
    }
    let said = ["one", "two", "cancelled", "after the cancel", "last"];
    assert_eq!(last_request(&model).user_texts(), said);

    let list = json!({
        "type": "conversation_messages_list",
        "conversation_id": chat.info().await.unwrap().letta_id,
        "query": {"order": "asc", "limit": 100},
    });
    let history = runtime.request(list).await.unwrap()["messages"].take();
    let otids = history.as_array().unwrap().iter().filter_map(|record| record["otid"].as_str());
    let state = runtime.state_dir().join("letta/.letta/state");
    let entered: Vec<_> =
        otids.filter(|id| id.starts_with("la-")).map(|id| mentions(&state, id)).collect();
    // Later versions queue every input.
    let all = !has_pinned_letta(&runtime).await;
    assert_eq!(entered, [all, all, all, true, all]);

    // An input that queues on any version makes the ledger long, and it is emptied under its turn.
    model.push([pay(2)]);
    let turn = chat.send("cancelled too").await.unwrap();
    let _open = next_prompt(&mut prompts).await;
    within(turn.cancel()).await;
    let gate = Gate::new();
    model.push([Reply::new().and_wait(&gate).and_text("Read.")]);
    let turn = chat.send("a long letter ".repeat(2000)).await.unwrap();
    within(gate.reached()).await;
    eventually(async || (!mentions(&state, "\"disposition\"")).then_some(())).await;
    gate.open();
    assert_eq!(within(turn.text()).await.unwrap(), "Read.");
    assert_eq!(run(&chat, "more").await.text, "ok");
    assert_eq!(model.requests().len(), 8);
    runtime.shutdown().await.unwrap();
}
