//! Changes to memory that git doesn't get to commit.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use letta_agent::{Agent, ErrorKind, Result, Server};

use crate::{
    common::*,
    rig::{Kind, Rig, on_link, processes::Launches},
    supervision::watched,
};

fn git_dir(home: &Path, agent: &Agent) -> PathBuf {
    home.join(format!("letta/backend/memfs/{}/memory/.git", agent.letta_id()))
}

/// Kills the server once the change is on disk, while git holds the index's lock.
async fn cut_short(git: &Path, launches: &Launches, change: impl Future<Output = Result<()>>) {
    // Git asks its file system monitor under that lock. This one waits there for good.
    let (armed, stalled) = (git.join("armed"), git.join("stalled"));
    let stall = format!(
        "cd '{}'; [ -e index.lock ] && [ -e armed ] && touch stalled && sleep 600; false",
        git.display()
    );
    let mut configure = Command::new("git");
    configure.args(["config", "--file"]).arg(git.join("config")).arg("core.fsmonitor");
    assert!(configure.arg(stall).status().unwrap().success());
    let _ = fs::remove_file(&stalled);
    fs::write(&armed, "").unwrap();
    let (changed, ()) = futures::join!(change, async {
        eventually(async || stalled.exists().then_some(())).await;
        fs::remove_file(&armed).unwrap();
        launches.kill_newest_group();
    });
    assert_eq!(changed.unwrap_err().kind(), ErrorKind::Disconnected);
}

#[tokio::test]
async fn a_kill_in_the_middle_of_a_memory_commit_needs_no_repair() {
    let (dir, model) = (tempfile::tempdir().unwrap(), model().await);
    let (launches, builder) = watched(dir.path(), &model).await;
    let runtime = builder.start().await.unwrap();
    let desk = define("desk").build().unwrap();
    let agent = runtime.open(desk.clone()).await.unwrap();
    let (memory, chat) = (agent.memory(), agent.conversation("main").await.unwrap());
    let git = git_dir(&dir.path().join("state"), &agent);
    let is_told = async |text: &str| {
        run(&chat, "What do I like?").await;
        last_request(&model).system().contains(text)
    };

    // Opening the agent, as a restarted host does, makes the files agree with the prompt.
    cut_short(&git, &launches, memory.write("tea.md", "Likes oolong.")).await;
    runtime.open(desk.clone()).await.unwrap();
    assert!(memory.read("tea.md").await.is_ok() && is_told("Likes oolong.").await);
    cut_short(&git, &launches, memory.delete("tea.md")).await;
    runtime.open(desk).await.unwrap();
    assert!(memory.read("tea.md").await.is_ok() && is_told("Likes oolong.").await);

    // So does the next change, which can thus be the same again.
    cut_short(&git, &launches, memory.edit("tea.md", "oolong", "sencha")).await;
    memory.edit("tea.md", "oolong", "sencha").await.unwrap();
    assert!(is_told("Likes sencha.").await);
    cut_short(&git, &launches, memory.delete("tea.md")).await;
    memory.delete("tea.md").await.unwrap();
    assert!(!is_told("Likes").await);
    runtime.shutdown().await.unwrap();
    launches.assert_all_end().await;
}

#[tokio::test]
async fn a_change_waits_for_a_git_that_letta_runs_by_itself() {
    let mut rig = Rig::start(Kind::Remote).await;
    rig.host.kill().await;
    let (url, token) = rig.config.remote.clone().unwrap();
    let runtime = rig
        .successor()
        .server(Server::remote(url).without_gateway().token(token))
        .start()
        .await
        .unwrap();
    let agent = runtime.open(define("desk").build().unwrap()).await.unwrap();
    let (memory, lock) =
        (agent.memory(), git_dir(rig.remote.as_ref().unwrap().dir(), &agent).join("index.lock"));
    let hold_lock = || {
        fs::write(&lock, "").unwrap();
        let refused = rig.watch(on_link(&["forwarded", "index.lock"]));
        async {
            refused.await;
            fs::remove_file(&lock).unwrap();
        }
    };
    let commits = async || memory.changes(100).await.unwrap().len();
    let before = commits().await;

    futures::join!(hold_lock(), memory.write("tea.md", "Likes oolong.")).1.unwrap();
    assert_eq!(commits().await, before + 1);
    futures::join!(hold_lock(), memory.delete("tea.md")).1.unwrap();
    assert_eq!(commits().await, before + 2);
    runtime.shutdown().await.unwrap();
}
