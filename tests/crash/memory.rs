//! Changes to memory that git doesn't get to commit.

use std::{
    fs,
    path::{Path, PathBuf},
};

use letta_agent::{Agent, Result, Server};

use crate::{
    common::*,
    rig::{Kind, Rig, on_link, processes::Launches},
    supervision::watched,
};

fn git_dir(home: &Path, agent: &Agent) -> PathBuf {
    home.join(format!("letta/backend/memfs/{}/memory/.git", agent.letta_id()))
}

/// Leaves the repository as a power cut does while git commits: locked, and with `tea.md` changed on disk.
async fn cut_short(git: &Path, launches: &Launches, change: impl Future<Output = Result<()>>) {
    launches.kill_newest_group();
    fs::write(git.join("index.lock"), "").unwrap();
    fs::write(git.with_file_name("tea.md"), "Likes half a wo").unwrap();
    change.await.unwrap();
}

#[tokio::test]
#[ignore = "slow"]
async fn a_kill_in_the_middle_of_a_memory_commit_needs_no_repair() {
    let (dir, model) = (tempfile::tempdir().unwrap(), model().await);
    let (launches, builder) = watched(dir.path(), &model).await;
    let runtime = builder.start().await.unwrap();
    let agent = runtime.open(define("desk").build().unwrap()).await.unwrap();
    let (memory, chat) = (agent.memory(), agent.conversation("main").await.unwrap());
    let git = git_dir(&dir.path().join("state"), &agent);
    let is_told = async |text: &str| {
        eventually(async || (run(&chat, "What do I like?").await.text == "ok").then_some(())).await;
        last_request(&model).system().contains(text)
    };

    assert!(!is_told("Likes").await);
    cut_short(&git, &launches, memory.write("tea.md", "Likes oolong.")).await;
    assert!(is_told("Likes oolong.").await);
    cut_short(&git, &launches, memory.edit("tea.md", "oolong", "sencha")).await;
    assert!(is_told("Likes sencha.").await);
    cut_short(&git, &launches, memory.delete("tea.md")).await;
    assert!(!is_told("Likes").await && memory.read("tea.md").await.is_err());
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
