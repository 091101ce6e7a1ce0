//! Real processes to kill: a second host, and a shell command that waits.
#![allow(dead_code)]

use std::{fs, path::Path, process::Stdio};

use letta_agent::testing::Reply;
use serde_json::json;
use tokio::process::Command;

use crate::common::eventually;

/// Runs one of this binary's ignored tests as a host of its own.
pub fn host(test: &str, dir: &Path, base_url: &str) -> Command {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--exact", test, "--ignored", "--nocapture"]);
    command.env("HOST_DIR", dir).env("HOST_MODEL", base_url);
    command.stdin(Stdio::null()).kill_on_drop(true);
    command
}

pub fn given(name: &str) -> String {
    std::env::var(name).expect("another test starts this one")
}

pub fn bash(command: &str) -> Reply {
    Reply::call("Bash", json!({"command": command, "description": "A test"}))
}

/// A call that writes its process id and its parent's into `pids`, and then waits.
pub fn endless_command(dir: &Path) -> Reply {
    let _ = fs::remove_file(dir.join("pids"));
    let script = "trap '' TERM; echo $$ $PPID > pids.new; mv pids.new pids; exec sleep 600";
    fs::write(dir.join("wait.sh"), script).unwrap();
    bash("exec sh wait.sh")
}

/// The ids of the endless command and of Letta, once it runs.
pub async fn pids(dir: &Path) -> (String, String) {
    let pids = eventually(async || fs::read_to_string(dir.join("pids")).ok()).await;
    pids.trim().split_once(' ').map(|(own, parent)| (own.into(), parent.into())).unwrap()
}

pub async fn is_running(pid: &str) -> bool {
    if cfg!(target_os = "linux") {
        // A zombie counts as gone: in a container, nobody may reap it.
        return fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|s| !s.contains(") Z"));
    }
    signal("0", pid).await
}

pub async fn wait_for_exit(pid: &str) {
    eventually(async || (!is_running(pid).await).then_some(())).await;
}

pub async fn signal(name: &str, pid: &str) -> bool {
    let kill = Command::new("sh").args(["-c", &format!("kill -s {name} {pid}")]).output();
    kill.await.unwrap().status.success()
}
