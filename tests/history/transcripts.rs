use letta_agent::{
    ErrorKind, InMemoryTranscriptStore, Retention, Status, TranscriptStore, Transcripts,
    testing::{Gate, Reply, ScriptedModel, TestRuntime},
};

use crate::{common::*, from_history, from_transcript, kind, texts};

#[tokio::test]
async fn a_transcript_outlives_a_restart_an_editor_and_a_change_of_model() {
    let (model, mut runtime) = pool::start().await;
    let before = chat(&runtime, define("desk")).await;
    assert_eq!(before.transcript().await.unwrap(), None);
    let gate = Gate::new();
    model.push([Reply::text("first").and_wait(&gate)]);
    let turn = before.send("one").await.unwrap();
    within(gate.reached()).await;
    assert_eq!(before.transcript().await.unwrap().unwrap().turns[0].status, None);
    assert_eq!(texts(&from_transcript(&before).await), ["one"]);
    gate.open();
    within(turn.text()).await.unwrap();
    let clean = before.transcript().await.unwrap().unwrap();
    assert_eq!(clean.model.as_deref(), Some(ScriptedModel::MODEL));

    let mut files = std::fs::read_dir(runtime.state_dir().join("transcripts/desk")).unwrap();
    let file = files.next().unwrap().unwrap().path();
    let edited =
        format!("\u{feff}{}", std::fs::read_to_string(&file).unwrap().replace('\n', "\r\n"));
    std::fs::write(&file, edited).unwrap();
    runtime.restart().await.unwrap();
    let after = chat(&runtime, define("desk").model(ScriptedModel::OTHER_MODEL)).await;
    assert_eq!(after.transcript().await.unwrap().unwrap(), clean);
    run(&after, "two").await;

    assert_eq!(last_request(&model).json()["model"], "scripted-2");
    let grown = after.transcript().await.unwrap().unwrap();
    assert_eq!(
        (grown.owner, grown.model.as_deref()),
        (clean.owner, Some(ScriptedModel::OTHER_MODEL))
    );
    assert_eq!(texts(&from_transcript(&after).await), ["one", "first", "two", "ok"]);

    // Neither opening nor recording reads older turns, so damage there shows only to a reader.
    let damaged = std::fs::read_to_string(&file).unwrap().replacen("\"turn\":{", "\"turn\":", 1);
    std::fs::write(&file, &damaged).unwrap();
    drop(after);
    runtime.restart().await.unwrap();
    let after = chat(&runtime, define("desk")).await;
    assert_eq!(run(&after, "three").await.status, Status::Completed);
    assert_eq!(kind(after.transcript().await), ErrorKind::Corrupt);
    assert!(std::fs::read_to_string(&file).unwrap().starts_with(&damaged));
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_clean_close_keeps_only_the_scratch_transcripts_that_ended_badly() {
    let (model, store) = (model().await, InMemoryTranscriptStore::new());
    let transcripts = Transcripts::new(store.clone());
    let mut runtime = TestRuntime::start_with(&model, |builder| {
        builder
            .transcript_store(store)
            .transcript_retention(Retention::Scratch)
            .max_failed_transcripts(1)
    })
    .await
    .unwrap();
    let agent = runtime.open(define("desk").build().unwrap()).await.unwrap();
    // A web handler opens its conversation anew for each request.
    for text in ["one", "two"] {
        run(&agent.conversation("main").await.unwrap(), text).await;
    }
    let bad = agent.conversation("main").await.unwrap().fork("bad").await.unwrap();
    model.push([Reply::error(400, "no")]);
    assert_eq!(run(&bad, "three").await.status, Status::Failed);
    assert_eq!(transcripts.ids().await.unwrap().len(), 2);
    assert!(!runtime.state_dir().join("transcripts").exists());

    runtime.restart().await.unwrap();
    let ids = transcripts.ids().await.unwrap();
    assert!(matches!(&ids[..], [id] if id.starts_with("_failed/desk/")), "{ids:?}");
    let kept = transcripts.clone().owned_by(agent.letta_id()).read(&ids[0]).await.unwrap().unwrap();
    let said: Vec<_> = kept.messages().map(|message| message.text()).collect();
    assert_eq!(said, ["one", "ok", "two", "ok", "three"]);
    let good = chat(&runtime, define("desk")).await;
    assert_eq!((good.transcript().await.unwrap(), from_history(&good).await.len()), (None, 4));

    model.push([Reply::error(400, "no")]);
    assert_eq!(run(&good, "four").await.status, Status::Failed);
    runtime.restart().await.unwrap();
    let newer = transcripts.ids().await.unwrap();
    assert!(newer.len() == 1 && newer != ids, "only the newest failure is kept: {newer:?}");

    runtime.delete_agent("desk", None).await.unwrap();
    assert_eq!(transcripts.ids().await.unwrap(), [""; 0]);
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_damaged_scratch_transcript_keeps_no_other_from_closing() {
    let (model, store) = (model().await, InMemoryTranscriptStore::new());
    let runtime = TestRuntime::start_with(&model, |builder| {
        builder.transcript_store(store.clone()).transcript_retention(Retention::Scratch)
    });
    let runtime = runtime.await.unwrap();
    let agent = runtime.open(define("desk").build().unwrap()).await.unwrap();
    let first = agent.conversation("first").await.unwrap();
    run(&first, "one").await;
    for copy in 1..12 {
        first.fork(copy.to_string()).await.unwrap();
    }
    // They close in any order, so half are damaged.
    let mut damaged = store.list("").await.unwrap().split_off(6);
    for id in &damaged {
        store.append(id, "", "not JSON").await.unwrap();
    }
    damaged.sort();

    assert_eq!(kind(runtime.shutdown().await), ErrorKind::Corrupt);
    assert_eq!(Transcripts::new(store).ids().await.unwrap(), damaged);
}
