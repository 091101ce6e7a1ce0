use std::path::Path;

use letta_agent::{
    CallStatus, Conversation, ErrorKind, Input, Permission, Provider, RunEnd, Runtime, Status,
    testing::{Reply, local_server},
};

use crate::{
    common::{files::copy_tree, *},
    processes::*,
    runs::*,
    scratch,
};

async fn open(dir: &Path, base_url: &str) -> (Runtime, Conversation) {
    let builder = (Runtime::builder("test").state_dir(dir.join("state")))
        .key_retention(std::time::Duration::MAX)
        .server(local_server().await.unwrap())
        .provider(Provider::openai_compatible(base_url));
    let runtime = builder.allow_directory(dir).start().await.unwrap();
    let coder = define("coder").builtin("Bash", Permission::Allow).build().unwrap();
    let chat = runtime.open(coder).await.unwrap().conversation_in("main", dir).await.unwrap();
    (runtime, chat)
}

#[tokio::test]
#[ignore = "the host that another test starts and kills"]
async fn doomed_host() {
    if std::env::var_os("HOST_MODEL").is_none() {
        return;
    }
    let (_runtime, chat) = open(given("HOST_DIR").as_ref(), &given("HOST_MODEL")).await;
    run_with(&chat, "job", rounds(3), &["before the crash"; 3]).await;
    panic!("it should have been killed");
}

#[tokio::test]
#[ignore = "slow"]
async fn a_killed_run_goes_on_and_repeats_no_round() {
    let ((_keep, dir), model) = (scratch(), model().await);
    model.push([Reply::text("first try"), endless_command(&dir)]);
    let mut host = host("restart::doomed_host", &dir, &model.base_url()).spawn().unwrap();
    let (command, letta) = pids(&dir).await;
    host.kill().await.unwrap();
    wait_for_exit(&letta).await;
    if cfg!(target_os = "linux") {
        wait_for_exit(&command).await;
    } else {
        signal("KILL", &command).await;
    }

    let (runtime, chat) = open(&dir, &model.base_url()).await;
    let run = run_with(&chat, "job", rounds(1), &["after the crash"]).await;
    assert_eq!(run.end, RunEnd::Complete);
    assert_eq!(round_statuses(&run), [Status::Completed, Status::Interrupted, Status::Completed]);
    assert_eq!(run.rounds[0].text, "first try");
    assert_eq!(statuses(&run.rounds[1]), [CallStatus::Unknown]);
    let said = last_request(&model).user_texts();
    let endings: Vec<_> = said.iter().map(|text| text.rsplit("- ").next().unwrap()).collect();
    assert_eq!(endings, ["Fix it", "before the crash", "after the crash"]);
    runtime.shutdown().await.unwrap();
}

/// The records are those that the test above left.
#[tokio::test]
async fn a_run_stored_in_format_1_opens() {
    let ((_keep, dir), model) = (scratch(), model().await);
    open(&dir, &model.base_url()).await.0.shutdown().await.unwrap();
    let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/workspace/fixtures/v1");
    copy_tree(&fixtures, &dir.join("state/records"));

    let (runtime, chat) = open(&dir, &model.base_url()).await;
    let run = chat.run_until(Input::text("Fix it").key("job"), rounds(3), never_checked).await;
    let run = run.unwrap();
    assert_eq!((run.end, run.rounds.len()), (RunEnd::Complete, 3));
    assert_eq!(run.rounds[1].error.as_ref().unwrap().kind(), ErrorKind::Interrupted);
    assert!(model.requests().is_empty());
    runtime.shutdown().await.unwrap();
}
