//! The versions of a memory, and the commits that others make in Letta's copy.

use std::{fs, path::Path, process::Command};

use letta_agent::{Agent, Author, ErrorKind, Input, testing::Reply};
use serde_json::json;

use crate::common::*;

/// After a turn, a git of Letta's may hold the lock for a moment.
async fn git(dir: &Path, arguments: &str) {
    let mut git = Command::new("git");
    git.args(
        "-c user.name=other -c user.email=other@localhost -c core.hooksPath=/dev/null".split(' '),
    );
    git.args(arguments.split(' ')).current_dir(dir);
    eventually(async || git.output().unwrap().status.success().then_some(())).await;
}

pub async fn commit(dir: &Path, path: &str, text: &str) {
    fs::write(dir.join(path), format!("---\nname: a\ndescription: b\n---\n{text}\n")).unwrap();
    git(dir, "add --all").await;
    git(dir, "commit -m Theirs").await;
}

pub async fn texts_of(agent: &Agent, path: &str) -> Vec<String> {
    let mut texts = Vec::new();
    for change in agent.memory().changes(100).await.unwrap().iter().filter(|it| it.path == path) {
        let text = agent.memory().read_version(change.version).await.unwrap().unwrap_or_default();
        texts.push(text.lines().last().unwrap_or_default().to_owned());
    }
    texts
}

#[tokio::test]
async fn every_version_has_its_author_and_can_be_gone_back_to() {
    let (model, runtime) = pool::start().await;
    let agent = runtime.open(define("desk").build().unwrap()).await.unwrap();
    let (memory, chat) = (agent.memory(), agent.conversation("main").await.unwrap());
    memory.write("tea.md", "Oolong").await.unwrap();
    model.push([Reply::call("memory_write", json!({"path": "tea.md", "content": "Sencha"}))]);
    run(&chat, Input::text("Note it").key("noted")).await;
    memory.delete("tea.md").await.unwrap();

    let changes = memory.changes(3).await.unwrap();
    assert_eq!([&changes[0].author, &changes[2].author], [&Author::Host; 2]);
    let author = json!({"type": "turn", "conversation": "main", "turn": "noted"});
    assert_eq!(json!(changes[1].author), author);
    assert!(changes.is_sorted_by(|later, earlier| later.time >= earlier.time));
    memory.go_back_to(changes[2].version).await.unwrap();
    assert_eq!(texts_of(&agent, "tea.md").await, ["Oolong", "", "Sencha", "Oolong"]);
    run(&chat, "And now?").await;
    assert!(last_request(&model).system().contains("Oolong"));
    for unknown in [0, 99, u64::MAX] {
        assert_error(
            &memory.go_back_to(unknown).await.unwrap_err(),
            ErrorKind::NotFound,
            "version",
        );
    }
    for clash in ["memory.md", "TEA.md", "tea.md/more.md"] {
        assert_eq!(memory.write(clash, "x").await.unwrap_err().kind(), ErrorKind::MemoryRefused);
    }
    chat.forget().await.unwrap();
    assert_eq!(memory.changes(3).await.unwrap()[2].author, Author::Forgotten);
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_commit_of_anothers_is_taken_in_and_any_other_difference_is_undone() {
    let (model, mut runtime) = start().await;
    let desk = define("desk").build().unwrap();
    let agent = runtime.open(desk.clone()).await.unwrap();
    let dir = runtime.state_dir().join(format!("letta/backend/memfs/{}/memory", agent.letta_id()));
    let prompt = async |agent: &Agent| {
        run(&agent.conversation("main").await.unwrap(), "Hello").await;
        last_request(&model).system()
    };
    agent.memory().write("tea.md", "Oolong").await.unwrap();
    commit(&dir, "tea.md", "Dreamt of sencha").await;
    assert!(prompt(&agent).await.contains("Dreamt of sencha"));
    let change = agent.memory().changes(1).await.unwrap().remove(0);
    assert_eq!((change.author, change.message.as_str()), (Author::Letta, "Theirs"));

    // The store changes the file too, before this copy is looked at again.
    runtime.restart().await.unwrap();
    commit(&dir, "tea.md", "Dreamt of matcha").await;
    // Before any turn, since Letta goes on writing here after one.
    let aside = dir.with_extension("aside");
    files::copy_tree(&dir, &aside);
    let agent = runtime.open(desk).await.unwrap();
    assert!(prompt(&agent).await.contains("Dreamt of matcha"));

    agent.memory().write("tea.md", "Assam").await.unwrap();

    // A copy that doesn't descend from the crate's last commit is stale, whatever it has gained.
    commit(&aside, "stale.md", "Never known").await;
    fs::rename(&dir, dir.with_extension("gone")).unwrap();
    fs::rename(&aside, &dir).unwrap();
    let shown = prompt(&agent).await;
    assert!(shown.contains("Assam") && !shown.contains("Never known"), "{shown}");
    let all = ["Assam", "Dreamt of matcha", "Dreamt of sencha", "Oolong"];
    assert_eq!(
        (texts_of(&agent, "tea.md").await, texts_of(&agent, "stale.md").await),
        (all.map(Into::into).into(), vec![])
    );
    runtime.shutdown().await.unwrap();
}
