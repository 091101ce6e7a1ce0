//! Turn keys, and the files that keys of any kind lead to.

use std::{
    collections::HashSet,
    fs::{self, Permissions},
    os::unix::fs::PermissionsExt,
    path::Path,
    time::Duration,
};

use futures::future::try_join_all;
use letta_agent::{
    ErrorKind, Input, Permission, Runtime, Status,
    testing::{Gate, Reply, TestRuntime, TestServer},
};

use crate::common::{files::files_below, *};

#[tokio::test(flavor = "multi_thread")]
async fn one_key_is_one_turn_whoever_sends_it_and_however_it_ended() {
    let (model, mut runtime) = start().await;
    let (ledger, gate) = (Ledger::default(), Gate::new());
    let desk = || define("desk").tool(ledger.tool(), Permission::Allow);
    model.push([pay(5), Reply::text("Paid.").and_wait(&gate)]);
    let input = || Input::text("Pay five").key("ticket");

    let tasks = (0..20).map(|task| {
        let (runtime, desk) = (Runtime::clone(&runtime), desk());
        let input = input().context(task);
        tokio::spawn(async move { chat(&runtime, desk).await.send(input).await.unwrap() })
    });
    let turns = within(try_join_all(tasks)).await.unwrap();
    let main = chat(&runtime, desk()).await;
    let conflict = async |chat: &letta_agent::Conversation| {
        let error = chat.send(Input::text("Pay six").key("ticket")).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::KeyConflict);
    };
    conflict(&main).await;
    gate.open();
    let outcome = within(turns[0].outcome()).await;
    for turn in turns {
        assert_eq!(within(turn.outcome()).await, outcome);
    }
    assert_eq!((outcome.text.as_str(), ledger.cents()), ("Paid.", vec![5]));

    model.push([Reply::error(400, "no")]);
    let failed = run(&main, Input::text("Fail").key("failed")).await;
    assert_eq!(failed.status, Status::Failed);
    runtime.restart().await.unwrap();
    let main = chat(&runtime, desk()).await;
    conflict(&main).await;
    assert_eq!(run(&main, input()).await, outcome);
    assert_eq!(run(&main, Input::text("Fail").key("failed")).await, failed);
    assert_eq!(main.turn("ticket").await.unwrap().unwrap().outcome().await, outcome);
    assert!(main.turn("unused").await.unwrap().is_none());
    assert_eq!(model.requests().len(), 3);
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_key_is_free_again_once_it_has_expired() {
    let model = model().await;
    let runtime = TestRuntime::start_with(&model, |builder| {
        builder.key_retention(Duration::from_millis(300))
    });
    let runtime = runtime.await.unwrap();
    let chat = chat(&runtime, define("desk")).await;
    run(&chat, Input::text("first").key("daily")).await;

    eventually(async || chat.turn("daily").await.unwrap().is_none().then_some(())).await;

    assert_eq!(run(&chat, Input::text("second").key("daily")).await.status, Status::Completed);
    assert_eq!(last_request(&model).user_texts(), ["first", "second"]);
    assert_eq!(chat.transcript().await.unwrap().unwrap().turns.len(), 2);
    runtime.shutdown().await.unwrap();
}

fn mode(path: &Path) -> u32 {
    fs::metadata(path).unwrap().permissions().mode() & 0o777
}

#[tokio::test]
async fn odd_keys_stay_distinct_in_files_that_only_their_owner_can_read() {
    let (model, server) = (model().await, TestServer::start().await.unwrap());
    let parent = tempfile::tempdir().unwrap();
    let dir = parent.path().join("the user's own");
    fs::create_dir(&dir).unwrap();
    fs::set_permissions(&dir, Permissions::from_mode(0o755)).unwrap();
    let builder = Runtime::builder("keys")
        .server(server.remote().without_gateway())
        .provider(model.provider());
    let blank = builder.clone().state_dir(" ").start().await.unwrap_err();
    assert_eq!(blank.kind(), ErrorKind::InvalidConfig);
    let runtime = builder.state_dir(&dir).start().await.unwrap();
    let desk = define("desk").build().unwrap();
    let agent = runtime.open(desk.clone()).await.unwrap();

    let longest = "é".repeat(128);
    let keys = ["a", "A", "../a", "a/b", "Ünï", "U\u{308}ni\u{308}", "intent", " \n\0", &longest];
    let main = agent.conversation("main").await.unwrap();
    let mut conversations = HashSet::new();
    for (number, key) in keys.iter().enumerate() {
        let outcome = run(&main, Input::text(format!("turn {number}")).key(*key)).await;
        assert_eq!((outcome.key.as_str(), outcome.status), (*key, Status::Completed));
        let info = agent.conversation(key).await.unwrap().info().await.unwrap();
        assert!(info.key == *key && conversations.insert(info.letta_id));
    }
    assert_eq!(model.requests().len(), keys.len());
    let mut agents = HashSet::from([agent.letta_id().to_owned()]);
    for tenant in &keys[..3] {
        let agent = runtime.open_for(desk.clone(), tenant).await.unwrap();
        assert!(agents.insert(agent.letta_id().to_owned()));
    }
    for key in [String::new(), format!("{longest}!")] {
        let errors = [
            runtime.open_for(desk.clone(), &key).await.unwrap_err(),
            agent.conversation(&key).await.unwrap_err(),
            main.send(Input::text("hello").key(key)).await.unwrap_err(),
        ];
        assert_eq!(errors.map(|error| error.kind()), [ErrorKind::InvalidInput; 3]);
    }
    runtime.shutdown().await.unwrap();

    assert_eq!(mode(&dir), 0o755);
    for file in files_below(parent.path()) {
        assert!(file.starts_with(&dir) && mode(&file) == 0o600, "{file:?}");
        let mut above = file.ancestors().skip(1).take_while(|above| *above != dir);
        assert!(above.all(|above| mode(above) == 0o700), "{file:?}");
    }
}
