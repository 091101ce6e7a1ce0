use std::{fs, os::unix::fs::symlink, path::PathBuf};

use letta_agent::{
    Conversation, ErrorKind, Permission, Runtime,
    testing::{Gate, Reply, ScriptedModel, TestServer, local_server},
};

use crate::{common::*, processes::bash, scratch};

async fn pwd(model: &ScriptedModel, chat: &Conversation) -> PathBuf {
    model.push([bash("pwd -P")]);
    run(chat, "Where?").await.tool_calls[0].output.as_ref().unwrap().trim().into()
}

#[tokio::test]
async fn directories_lie_within_the_allowlist_and_are_remembered() {
    let (_keep, base) = scratch();
    let (allowed, outside) = (base.join("work"), base.join("outside"));
    fs::create_dir(&allowed).unwrap();
    fs::create_dir(&outside).unwrap();
    fs::write(allowed.join("file"), "").unwrap();
    symlink(&outside, allowed.join("exit")).unwrap();
    symlink(outside.join("nowhere"), allowed.join("dangling")).unwrap();

    let model = model().await;
    let builder = (Runtime::builder("test").state_dir(base.join("state")))
        .server(local_server().await.unwrap())
        .provider(model.provider());
    let relative = builder.clone().allow_directory("work").start().await.unwrap_err();
    assert_eq!(relative.kind(), ErrorKind::InvalidConfig);
    let runtime = builder.clone().allow_directory(&allowed).start().await.unwrap();
    let coder = define("coder").builtin("Bash", Permission::Allow).build().unwrap();
    let agent = runtime.open(coder.clone()).await.unwrap();

    let refusals = [
        (PathBuf::from("work/new"), "is relative"),
        (PathBuf::new(), "is relative"),
        (PathBuf::from("~/letta-agent-never-created"), "outside the allowlist"),
        (allowed.join("file"), "is a file"),
        (allowed.join("file/new"), "can't be used"),
        (outside.join("new"), "outside the allowlist"),
        (base.join("work-other"), "outside the allowlist"),
        (allowed.join("../outside/new"), "`..`"),
        (allowed.join("exit/new/deeper"), "leads to"),
        (allowed.join("dangling/new"), "leads to"),
    ];
    for (dir, cause) in refusals {
        let error = agent.conversation_in("main", &dir).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::DirectoryRefused, "{dir:?}");
        assert!(error.to_string().contains(cause), "{error}");
    }
    let bad_key = agent.conversation_in("", allowed.join("new")).await.unwrap_err();
    assert_eq!(bad_key.kind(), ErrorKind::InvalidInput);
    let counts = [&base, &allowed, &outside].map(|dir| fs::read_dir(dir).unwrap().count());
    assert_eq!(counts, [3, 3, 0], "a refusal creates nothing");
    assert_eq!(agent.conversations().await.unwrap(), []);

    let (first, second) = (allowed.join("new/Ünï first"), allowed.join("second"));
    let chat = agent.conversation_in("main", &first).await.unwrap();
    assert_eq!(pwd(&model, &chat).await, first);

    let gate = Gate::new();
    model.push([Reply::text("ok").and_wait(&gate)]);
    let turn = chat.send("Wait").await.unwrap();
    agent.conversation_in("main", &first).await.unwrap();
    assert_eq!(agent.conversation_in("main", &second).await.unwrap_err().kind(), ErrorKind::Busy);
    gate.open();
    within(turn.outcome()).await;
    agent.conversation_in("main", &second).await.unwrap();
    assert_eq!(pwd(&model, &chat).await, second);
    agent.conversation_in("dropped", &first).await.unwrap();
    runtime.shutdown().await.unwrap();

    let runtime = builder.allow_directory(&second).start().await.unwrap();
    let agent = runtime.open(coder).await.unwrap();
    let chat = agent.conversation("main").await.unwrap();
    assert_eq!(chat.info().await.unwrap().directory.as_ref(), Some(&second));
    assert_eq!(pwd(&model, &chat).await, second);
    let dropped = agent.conversation("dropped").await.unwrap_err();
    assert_eq!(dropped.kind(), ErrorKind::DirectoryRefused);
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn another_server_needs_the_hosts_trust() {
    let (_keep, base) = scratch();
    let (model, server, project) =
        (model().await, TestServer::start().await.unwrap(), base.join("p"));
    let builder = (Runtime::builder("test").state_dir(base.join("state")))
        .provider(model.provider())
        .allow_directory(&project);
    let coder = define("coder").builtin("Bash", Permission::Allow).build().unwrap();

    let wary = builder.clone().server(server.remote().without_gateway()).start().await.unwrap();
    assert_eq!(wary.open(coder.clone()).await.unwrap_err().kind(), ErrorKind::InvalidConfig);
    let plain = wary.open(define("coder").build().unwrap()).await.unwrap();
    let refused = plain.conversation_in("main", &project).await.unwrap_err();
    assert!(refused.to_string().contains("accept_server_settings"), "{refused}");
    assert!(!project.exists());
    wary.shutdown().await.unwrap();

    let trusting = builder
        .server(server.remote().without_gateway().accept_server_settings())
        .start()
        .await
        .unwrap();
    let chat = trusting.open(coder).await.unwrap().conversation_in("main", &project).await.unwrap();
    assert_eq!(pwd(&model, &chat).await, project);
    trusting.shutdown().await.unwrap();
}
