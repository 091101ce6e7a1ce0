//! The started and the remote server. These tests watch processes, so they need Linux.
#![cfg(target_os = "linux")]

use std::{
    fs,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use letta_agent::{
    CallStatus, ErrorKind, Permission, Runtime, Server, Status,
    testing::{Gate, Reply, TestRuntime, TestServer, letta_executable},
};
use serde_json::json;
use tokio::process::Command;

use crate::{bad_input::start_error, common::*};

/// The processes whose working directory lies below `dir`.
fn processes_in(dir: &Path) -> Vec<PathBuf> {
    let all = fs::read_dir("/proc").unwrap().flatten().map(|entry| entry.path());
    all.filter(|process| process.join("cwd").read_link().is_ok_and(|cwd| cwd.starts_with(dir)))
        .collect()
}

pub fn script(path: &Path, body: &str) {
    // Written by a child, since a file that this process has open can't be run from its forks.
    let text = format!("#!/bin/sh\n{body}\n");
    let write = std::process::Command::new("/bin/sh")
        .args(["-c", r#"printf %s "$1" > "$0""#])
        .arg(path)
        .arg(text)
        .status();
    assert!(write.unwrap().success());
    fs::set_permissions(path, fs::Permissions::from_mode(0o755)).unwrap();
}

async fn signal(name: &str, pid: u32) {
    let kill =
        Command::new("/bin/sh").args(["-c", &format!("kill -s {name} {pid}")]).status().await;
    assert!(kill.unwrap().success());
}

#[tokio::test]
async fn a_started_server_is_private_and_ends_with_its_handles() {
    let (_model, mut runtime) = start().await;
    let dir = runtime.state_dir().to_owned();
    let server = processes_in(&dir).pop().unwrap();
    let read =
        |file| String::from_utf8_lossy(&fs::read(server.join(file)).unwrap()).replace('\0', " ");
    assert!(
        read("cmdline")
            .contains("--listen ws://127.0.0.1:0 --ws-auth capability-token --ws-token-sha256")
    );
    for setting in
        [&format!("HOME={}/letta ", dir.display()), "LETTA_CODE_TELEM=0", "DISABLE_AUTOUPDATER=1"]
    {
        assert!(read("environ").contains(setting), "{setting}");
    }
    let second = Runtime::builder("test").state_dir(&dir).start().await.unwrap_err();
    assert_error(&second, ErrorKind::Busy, &format!("process {}", std::process::id()));

    runtime.restart().await.unwrap();
    assert!(!server.exists());
    drop(runtime);
    eventually(async || processes_in(&dir).is_empty().then_some(())).await;
    let _ = fs::remove_dir_all(dir);
}

#[tokio::test]
async fn a_remote_server_needs_its_token_and_cannot_hang_the_caller() {
    let (model, server) = (model().await, TestServer::start().await.unwrap());
    let wrong = start_error(Server::remote(server.url()).token("not-the-token")).await;
    assert_error(&wrong, ErrorKind::Unauthorized, "Server::token");
    assert!(!format!("{wrong:?}").contains("not-the-token"));

    let configure =
        |builder: letta_agent::RuntimeBuilder| builder.server(server.remote().without_gateway());
    let runtime = TestRuntime::start_with(&model, configure).await.unwrap();
    let chat = chat(&runtime, define("desk")).await;
    let gate = Gate::new();
    model.push([Reply::text("so far").and_wait(&gate)]);
    let mut turn = chat.send("hello").await.unwrap();
    within(futures::StreamExt::next(&mut turn)).await;

    signal("STOP", server.pid().unwrap()).await;
    let (request, ()) = tokio::join!(runtime.models(), skip_until_disconnected(&runtime));
    let outcome = within(turn.outcome()).await;
    signal("CONT", server.pid().unwrap()).await;
    gate.open();

    assert_eq!(
        (outcome.status, outcome.text.as_str(), outcome.retryable),
        (Status::Interrupted, "so far", true)
    );
    assert_error(&outcome.error.unwrap(), ErrorKind::Disconnected, "silent");
    assert_eq!(request.unwrap_err().kind(), ErrorKind::Disconnected);
    assert_eq!(run(&chat, "next").await.text, "ok");
    assert_eq!(last_request(&model).user_texts(), ["hello", "next"]);
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_shared_server_keeps_its_defaults_and_its_allow_rules_approve_nothing() {
    let (model, server) = (model().await, TestServer::start().await.unwrap());
    let settings = server.dir().join("letta/.letta/settings.json");
    fs::write(
        &settings,
        json!({"permissions": {"allow": ["pay"]}, "reflectionTrigger": "step-count"}).to_string(),
    )
    .unwrap();
    let configure =
        |builder: letta_agent::RuntimeBuilder| builder.server(server.remote().without_gateway());
    let runtime = TestRuntime::start_with(&model, configure).await.unwrap();
    let (ledger, mut prompts) = (Ledger::default(), runtime.interactions().connect().unwrap());
    let definition = define("desk").tool(ledger.tool(), Permission::Ask);
    let chat = chat(&runtime, definition).await;

    model.push([pay(1)]);
    assert_eq!(statuses(&run(&chat, "pay").await), [CallStatus::Refused]);
    assert!(
        ledger.cents().is_empty()
            && futures::FutureExt::now_or_never(next_prompt(&mut prompts)).is_none()
    );
    assert!(!fs::read_to_string(settings).unwrap().contains("\"off\""));
    assert!(
        fs::read_to_string(server.dir().join("workspace/.letta/settings.local.json"))
            .unwrap()
            .contains("\"off\"")
    );
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn what_a_failing_server_prints_is_shown_without_its_keys() {
    let dir = tempfile::tempdir().unwrap();
    let letta = dir.path().join("letta");
    script(&letta, r#"echo "$OPENAI_API_KEY is wrong" >&2; exit 1"#);
    let server = Server::local().executable(letta).env_clear().env("OPENAI_API_KEY", "sk-secret");
    let unguarded = server.clone().without_gateway();
    assert_error(&start_error(unguarded).await, ErrorKind::StartFailed, "[redacted] is wrong");
    // Behind the gateway, Letta isn't given the key at all.
    assert_error(&start_error(server).await, ErrorKind::StartFailed, r#""is wrong""#);
}

#[tokio::test]
async fn a_host_in_a_git_hook_keeps_memory_in_the_backend_that_it_names() {
    let dir = tempfile::tempdir().unwrap();
    let (theirs, backend) = (dir.path().join("theirs"), dir.path().join("backend"));
    let init = Command::new("git").args(["init", "--quiet"]).arg(&theirs).status().await;
    assert!(init.unwrap().success());
    let before = files::files_below(&theirs);

    let mut host = Command::new(std::env::current_exe().unwrap());
    host.args(["--ignored", "--exact", "server::hooked_host"]).kill_on_drop(true).env_clear();
    host.env("PATH", std::env::var_os("PATH").unwrap()).env("HOME", dir.path());
    host.env("LETTA_AGENT_CLI", letta_executable().await.unwrap()).env("HOST_BACKEND", &backend);
    host.env("GIT_DIR", theirs.join(".git")).env("GIT_INDEX_FILE", theirs.join(".git/index"));
    let output = within(host.output()).await.unwrap();

    assert!(String::from_utf8_lossy(&output.stdout).contains("1 passed"), "{output:?}");
    assert_eq!(files::files_below(&theirs), before);
    assert!(files::mentions(&backend, "oolong") && backend.join("letta-agent.lock").exists());
}

#[tokio::test]
#[ignore = "the host that another test starts"]
async fn hooked_host() {
    let Ok(backend) = std::env::var("HOST_BACKEND") else { return };
    // Unlike other tests' servers, it inherits the host's environment.
    let server = Server::local().env("LETTA_LOCAL_BACKEND_DIR", backend);
    let runtime = TestRuntime::start_with(&model().await, |it| it.server(server)).await.unwrap();
    let agent = runtime.open(define("desk").build().unwrap()).await.unwrap();
    agent.memory().write("tea.md", "Likes oolong.").await.unwrap();
    runtime.shutdown().await.unwrap();
}

const REPORT: &str = "LETTA_AGENT_TEST_REPORT";

/// A host in a process of its own, with only `home/bin` on its `PATH`. It gives its start's error.
async fn isolated_start(home: &Path, install: bool) -> letta_agent::Error {
    let report = tempfile::NamedTempFile::new().unwrap();
    let mut host = Command::new(std::env::current_exe().unwrap());
    host.args(["--exact", "server::missing_programs_are_named_and_an_install_is_whole_or_unused"])
        .env_clear();
    host.env(REPORT, report.path()).env("HOME", home).env("PATH", home.join("bin"));
    let output = within(host.envs(install.then_some(("INSTALL", "1"))).output()).await.unwrap();
    serde_json::from_slice(&fs::read(report.path()).unwrap())
        .unwrap_or_else(|_| panic!("{output:?}"))
}

#[tokio::test]
async fn missing_programs_are_named_and_an_install_is_whole_or_unused() {
    if let Some(report) = std::env::var_os(REPORT) {
        let server = if std::env::var_os("INSTALL").is_some() {
            Server::local().install_if_missing()
        } else {
            Server::local()
        };
        return fs::write(report, json!(start_error(server).await).to_string()).unwrap();
    }
    let home = tempfile::tempdir().unwrap();
    let (home, bin) = (home.path(), home.path().join("bin"));
    fs::create_dir(&bin).unwrap();
    assert_error(
        &isolated_start(home, false).await,
        ErrorKind::LettaNotFound,
        "install_if_missing",
    );
    assert_error(&isolated_start(home, true).await, ErrorKind::MissingProgram, "python3");
    assert!(!home.join(".cache").exists());

    // This stands in for Python, so that the install can be broken off and counted.
    let python = r#"PATH=/bin:/usr/bin
        if [ "$2" = venv ]; then mkdir -p "$3/bin"; cp "$0" "$3/bin/python"; exit; fi
        echo >> "$HOME/installs"
        printf '#!/bin/sh\n: > "$HOME/.settings"\n[ "$1" = --version ] || { echo "no server here" >&2; exit 3; }\n' > "${0%/*}/letta"
        chmod +x "${0%/*}/letta"
        [ -e "$HOME/online" ] || { echo "network is unreachable" >&2; exit 1; }"#;
    script(&bin.join("python3"), python);
    assert_error(
        &isolated_start(home, true).await,
        ErrorKind::InstallFailed,
        "network is unreachable",
    );
    assert_eq!(
        isolated_start(home, false).await.kind(),
        ErrorKind::LettaNotFound,
        "half an install is not used"
    );

    fs::write(home.join("online"), "").unwrap();
    let (one, other) = tokio::join!(isolated_start(home, true), isolated_start(home, true));
    [one, other].iter().for_each(|error| assert_error(error, ErrorKind::MissingProgram, "git"));
    assert_eq!(fs::read_to_string(home.join("installs")).unwrap().lines().count(), 2);

    script(&bin.join("git"), "");
    assert_error(&isolated_start(home, false).await, ErrorKind::StartFailed, "no server here");
    assert_eq!(processes_in(home), [] as [PathBuf; 0]);
    assert!(!home.join(".settings").exists(), "Letta ran in the user's home");
}
