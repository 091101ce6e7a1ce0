use futures::{StreamExt, future::try_join_all};
use letta_agent::{Agent, Dreaming, ErrorKind, Event, MemoryAccess, testing::Reply};
use serde_json::json;

use crate::common::*;

async fn paths(agent: &Agent) -> Vec<String> {
    agent.memory().list().await.unwrap().into_iter().map(|file| file.path).collect()
}

/// When Letta last compiled each conversation's system prompt.
fn prompts_compiled(state_dir: &std::path::Path) -> Vec<String> {
    let conversations = std::fs::read_dir(state_dir.join("letta/backend/conversations")).unwrap();
    let compiled = |dir: std::fs::DirEntry| {
        let prompt = std::fs::read(dir.path().join("system-prompt.json")).unwrap();
        serde_json::from_slice::<serde_json::Value>(&prompt).unwrap()["compiledAt"]
            .as_str()
            .unwrap()
            .to_owned()
    };
    conversations.flatten().map(compiled).collect()
}

#[tokio::test]
async fn what_is_remembered_reaches_every_later_turn_of_that_tenant_alone() {
    let (model, mut runtime) = start().await;
    let definition = define("desk").build().unwrap();
    let agent = runtime.open_for(definition.clone(), "A").await.unwrap();
    let (first, second) =
        (agent.conversation("1").await.unwrap(), agent.conversation("2").await.unwrap());
    run(&second, "before").await;

    let write = Reply::call("memory_write", json!({"path": "user.md", "content": "Likes tea."}));
    let edit = Reply::call(
        "memory_edit",
        json!({"path": "user.md", "old_text": "tea", "new_text": "oolong"}),
    );
    let escape = Reply::call("memory_read", json!({"path": "../../../settings.md"}));
    model.push([write, edit, escape.and_call("memory_list", json!({}))]);
    let turn = first.send("remember").await.unwrap();
    assert_eq!(within(turn.outcome()).await.tool_calls, []);
    assert!(
        !turn
            .any(async |event| matches!(event, Event::ToolCall { .. } | Event::ToolResult { .. }))
            .await
    );
    let results = last_request(&model).tool_results();
    assert!(
        results[0].contains("not a memory path") && results[1].contains("user.md"),
        "{results:?}"
    );

    for chat in [&first, &second] {
        run(chat, "later").await;
        assert!(last_request(&model).system().contains("Likes oolong."));
    }
    let compiled = prompts_compiled(runtime.state_dir());
    run(&second, "later").await;
    assert_eq!(
        prompts_compiled(runtime.state_dir()),
        compiled,
        "nothing changed, so nothing is recompiled"
    );
    let stranger = runtime.open_for(definition.clone(), "a").await.unwrap();
    run(&stranger.conversation("1").await.unwrap(), "hello").await;
    assert!(!last_request(&model).mentions("oolong"));

    runtime.restart().await.unwrap();
    let again = runtime.open_for(definition, "A").await.unwrap();
    assert_eq!(again.letta_id(), agent.letta_id());
    run(&again.conversation("2").await.unwrap(), "back").await;
    let request = last_request(&model);
    assert!(
        request.system().contains("Likes oolong.") && request.system().contains("memory_write")
    );
    assert_eq!(request.user_texts(), ["before", "later", "later", "back"]);
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn concurrent_changes_all_land_and_a_refusal_leaves_nothing() {
    let (model, runtime) = start().await;
    let agent =
        runtime.open(define("desk").memory(MemoryAccess::ReadOnly).build().unwrap()).await.unwrap();
    let memory = agent.memory();

    let odd = "Ünï c.md";
    try_join_all(["a.md", "b.md", odd, "deep/d.md"].map(|path| memory.write(path, "text")))
        .await
        .unwrap();
    memory.delete("b.md").await.unwrap();
    let expected = ["MEMORY.md", "a.md", "deep/MEMORY.md", "deep/d.md", odd];
    assert_eq!(paths(&agent).await, expected);
    assert_eq!(memory.changes(100).await.unwrap().len(), 7);

    // Letta refuses a key that is there twice.
    let (before, bad_frontmatter) = (
        memory.read("a.md").await.unwrap(),
        "---\nname: one\nname: two\ndescription: a\nread_only: true\n---\ntext",
    );
    let mut refusals = vec![
        memory.write("a.md", bad_frontmatter).await,
        memory.write("e.md", bad_frontmatter).await,
        memory.write("big.md", &"x".repeat(20_001)).await,
        memory.edit("a.md", "absent", "").await,
        memory.edit("a.md", "", "x").await,
    ];
    refusals.push(memory.write("new/e.md", bad_frontmatter).await);
    refusals.extend([memory.delete("MEMORY.md").await, memory.delete("deep/MEMORY.md").await]);
    let told = refusals[0].as_ref().unwrap_err().to_string();
    assert!(told.contains("frontmatter"), "the model can't mend it by this: {told}");
    for path in [
        "/etc/a.md",
        "../a.md",
        "deep/../a.md",
        ".git/a.md",
        ".a.md",
        "a.txt",
        "",
        "a\\b.md",
        "*.md",
        "~/a.md",
    ] {
        refusals.push(memory.write(path, "text").await);
    }
    let dir = runtime.state_dir().join("letta/backend/memfs").join(agent.letta_id()).join("memory");
    #[cfg(unix)]
    {
        let outside = runtime.state_dir().join("outside.md");
        std::fs::write(&outside, "private").unwrap();
        std::os::unix::fs::symlink(&outside, dir.join("soft.md")).unwrap();
        std::os::unix::fs::symlink(runtime.state_dir(), dir.join("up")).unwrap();
        std::fs::hard_link(&outside, dir.join("hard.md")).unwrap();
        for path in ["soft.md", "hard.md", "up/outside.md"] {
            assert_eq!(memory.read(path).await.unwrap_err().kind(), ErrorKind::NotFound);
            memory.write(path, "text").await.unwrap();
            memory.delete(path).await.unwrap();
        }
        memory.delete("up/MEMORY.md").await.unwrap();
        assert_eq!(std::fs::read_to_string(outside).unwrap(), "private");
    }
    for (index, refusal) in refusals.into_iter().enumerate() {
        assert_eq!(
            refusal.map_err(|error| error.kind()),
            Err(ErrorKind::MemoryRefused),
            "refusal {index}"
        );
    }
    assert_eq!(memory.read("b.md").await.unwrap_err().kind(), ErrorKind::NotFound);
    assert_eq!(
        (paths(&agent).await, memory.read("a.md").await.unwrap()),
        (expected.iter().map(ToString::to_string).collect(), before)
    );
    let status = std::process::Command::new("git")
        .args(["status", "--porcelain"])
        .current_dir(&dir)
        .output()
        .unwrap();
    assert_eq!(String::from_utf8_lossy(&status.stdout), "");

    let chat = agent.conversation("main").await.unwrap();
    model.push([Reply::call("memory_write", json!({"path": "model.md", "content": "x"}))]);
    run(&chat, "try").await;
    assert_eq!(last_request(&model).tool_names(), ["memory_list", "memory_read", "memory_search"]);
    assert_eq!(paths(&agent).await, expected);
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn lettas_own_dreaming_is_turned_off_whatever_an_agent_had() {
    let (_model, runtime) = start().await;
    let dreamer = define("dreamer").dreaming(Dreaming::EverySteps(1)).build().unwrap();
    let agent = runtime.open(dreamer.clone()).await.unwrap();
    assert_eq!(dreaming_trigger(&runtime, &agent).await, "off");

    let scope = json!({"agent_id": agent.letta_id(), "conversation_id": "default"});
    let settings = json!({"trigger": "step-count", "step_count": 1});
    let set = json!({"type": "set_reflection_settings", "runtime": scope, "scope": "global", "settings": settings});
    runtime.request(set).await.unwrap();
    assert_eq!(dreaming_trigger(&runtime, &agent).await, "step-count");
    assert_eq!(dreaming_trigger(&runtime, &runtime.open(dreamer).await.unwrap()).await, "off");
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn what_the_model_deletes_leaves_every_later_prompt() {
    let (model, runtime) = pool::start().await;
    let agent = runtime.open(define("desk").build().unwrap()).await.unwrap();
    agent.memory().write("tea.md", "Likes oolong.").await.unwrap();
    let (first, second) =
        (agent.conversation("1").await.unwrap(), agent.conversation("2").await.unwrap());
    run(&second, "before").await;
    assert!(last_request(&model).system().contains("Likes oolong."));

    let delete = |path| Reply::call("memory_delete", json!({"path": path}));
    model.push([delete("../tea.md"), delete("tea.md")]);
    run(&first, "forget it").await;
    let requests = model.requests();
    let results: Vec<_> = requests.iter().flat_map(|request| request.tool_results()).collect();
    assert!(results[0].contains("not a memory path") && results[1] == "Deleted.", "{results:?}");
    assert!(!paths(&agent).await.contains(&"tea.md".to_owned()));
    for chat in [&first, &second] {
        run(chat, "later").await;
        assert!(!last_request(&model).system().contains("oolong"));
    }
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn letta_checks_every_commit_of_memory_but_the_first() {
    let (model, dir) = (model().await, tempfile::tempdir().unwrap());
    let trace = dir.path().join("git.log");
    let server = letta_agent::testing::local_server().await.unwrap();
    let server = server.env("GIT_TRACE", trace.to_str().unwrap());
    let runtime = letta_agent::testing::TestRuntime::start_with(&model, |it| it.server(server))
        .await
        .unwrap();
    // The check lists the files.
    let has_checked = || std::fs::read_to_string(&trace).unwrap().contains("git ls-files");
    let agent = runtime.open(define("desk").build().unwrap()).await.unwrap();
    assert!(!has_checked());

    let write = json!({"type": "write_memory_file", "agent_id": agent.letta_id(), "path": "a.md", "content": "No frontmatter."});
    assert_eq!(agent.request(write).await.unwrap_err().kind(), ErrorKind::Server);
    assert!(has_checked());
    runtime.shutdown().await.unwrap();
}
