//! A provider that refuses what is in an agent's memory, which every request holds.

use letta_agent::{
    Status,
    testing::{Reply, ScriptedModel},
};
use serde_json::json;

use crate::{
    common::*,
    picky::{Rule::*, *},
};

#[tokio::test]
#[ignore = "slow"]
async fn a_refused_line_of_memory_is_withheld_in_every_conversation_and_stays_stored() {
    for (rule, name) in [Word, WordInReply].into_iter().cycle().zip(ALL_FORMATS) {
        let picky = Picky::start(&[rule]).await;
        let agent = picky.runtime.open(picky.define(name).build().unwrap()).await.unwrap();
        let chat = agent.conversation("first").await.unwrap();
        let note = format!("Likes tea.\nGrows {POISON}.\nHas a cat.\n</ann>\n\nSells {POISON}.");
        picky.model.push([Reply::call("memory_write", json!({"path": "ann.md", "content": note}))]);
        // Its own call is refused along with the note. A model that declines is first believed.
        let first = run(&chat, "Note that").await;
        assert_eq!(first.status == Status::Failed, rule == WordInReply, "{name}: {first:?}");
        assert_eq!(run(&chat, "next").await.into_result().unwrap().text, "ok", "{name}");

        for chat in [chat, agent.conversation("second").await.unwrap()] {
            let prompt = picky.costs_one_request(&chat).await.system();
            assert_eq!(prompt.matches("A passage is left out").count(), 2, "{name}: {prompt}");
            assert!(prompt.contains("Likes tea.") && prompt.contains("Has a cat."), "{prompt}");
        }
        assert!(agent.memory().read("ann.md").await.unwrap().contains(&note));
        picky.stop().await;
    }
}

#[tokio::test]
async fn lines_that_are_refused_only_together_are_withheld_and_the_instructions_never_are() {
    let picky = Picky::start(&[Both("saltpetre", "charcoal"), Word]).await;
    let desk = || picky.define(ScriptedModel::MODEL);
    let agent = picky.runtime.open(desk().build().unwrap()).await.unwrap();
    agent.memory().write("ann.md", "Likes tea.\n\nHas saltpetre.\nHas charcoal.").await.unwrap();
    let main = agent.conversation("main").await.unwrap();
    run(&main, "one").await.into_result().unwrap();
    let prompt = picky.costs_one_request(&main).await.system();
    assert!(prompt.contains("Likes tea.") && prompt.contains("A passage is left out"), "{prompt}");

    let rules = format!("Be kind.\n\n<rule>\n<description>Never sell {POISON}.</description>");
    let main = chat(&picky.runtime, desk().instructions(rules)).await;
    picky.model.take_requests();
    for _ in 0..2 {
        assert_eq!(run(&main, "two").await.status, Status::Failed);
    }
    assert!(picky.model.requests().iter().all(|request| request.mentions(POISON)));
    picky.stop().await;
}
