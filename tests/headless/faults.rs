use std::{fs, os::unix::fs::PermissionsExt, time::Duration};

use letta_agent::{
    CallStatus, Error, ErrorKind, Input, Permission, Provider, Server, Status,
    headless::{Headless, PermissionMode, SessionOptions},
    testing::{Gate, Reply},
};
use serde_json::json;
use tempfile::TempDir;

use crate::{
    Rig, builder,
    common::{Ledger, last_request, next_prompt, statuses, within},
    options,
    processes::*,
    run,
};

const INIT: &str =
    r#"echo '{"type":"system","subtype":"init","agent_id":"a","conversation_id":"c"}'"#;

/// A rig whose `letta` is this shell script.
async fn impostor(script: &str) -> (Rig, TempDir) {
    let dir = TempDir::new().unwrap();
    let path = dir.path().join("letta");
    let script = format!("#!/bin/sh\n[ \"$1\" = --version ] && exit\necho $$ > pid\n{script}");
    fs::write(dir.path().join("script"), script).unwrap();
    // Copied by another process: a file that this one has had open for writing may be busy.
    let mut copy = tokio::process::Command::new("cp");
    assert!(copy.arg(dir.path().join("script")).arg(&path).status().await.unwrap().success());
    fs::set_permissions(&path, fs::Permissions::from_mode(0o755)).unwrap();
    (
        Rig::start_with(|server| {
            server.without_gateway().executable(path).env("MY_KEY", "sesame-1234")
        })
        .await,
        dir,
    )
}

async fn is_alive(rig: &Rig) -> bool {
    match fs::read_to_string(rig.project.join("pid")) {
        Ok(pid) => is_running(pid.trim()).await,
        Err(_) => false,
    }
}

async fn failed_start(script: &str, options: SessionOptions) -> Error {
    let (rig, _keep) = impostor(script).await;
    let error = within(rig.letta.create(&rig.project, options)).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::StartFailed, "{error}");
    assert!(!is_alive(&rig).await);
    assert_eq!(rig.letta.sessions().await.unwrap(), []);
    error
}

#[tokio::test]
async fn an_interrupt_is_followed_by_a_turn_that_works() {
    let rig = Rig::start().await;
    let session = rig.create(options()).await;
    let mut prompts = rig.letta.interactions().connect().unwrap();

    let gate = Gate::new();
    rig.model.push([Reply::text("Half").and_wait(&gate)]);
    let turn = session.send("While streaming").await.unwrap();
    within(gate.reached()).await;
    assert_eq!(within(turn.cancel()).await.status, Status::Cancelled);

    rig.model.push([bash("touch ran")]);
    let turn = session.send("At a prompt").await.unwrap();
    let prompt = next_prompt(&mut prompts).await;
    assert_eq!(within(turn.cancel()).await.status, Status::Cancelled);
    within(prompt.withdrawn()).await;

    assert_eq!(run(&session, "After").await.text, "ok");
    assert!(last_request(&rig.model).mentions("At a prompt"));
    assert!(!rig.project.join("ran").exists());
    rig.letta.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_turn_whose_child_is_killed_is_never_sent_again() {
    let rig = Rig::start().await;
    let session = rig.create(options().permission_mode(PermissionMode::Unrestricted)).await;
    rig.model.push([endless_command(&rig.project)]);
    let input = Input::text("Deploy").key("job-1");
    let turn = session.send(input.clone()).await.unwrap();
    let (command, letta) = pids(&rig.project).await;
    assert!(signal("KILL", &letta).await);

    let outcome = within(turn.outcome()).await;
    assert_eq!((outcome.status, outcome.retryable), (Status::Interrupted, false));
    assert_eq!(statuses(&outcome), [CallStatus::Unknown]);
    assert_eq!(run(&session, input).await, outcome);
    let listed = rig.letta.unfinished_turns().await.unwrap();
    assert_eq!(
        (listed.len(), &*listed[0].origin.conversation, &*listed[0].text),
        (1, session.id(), "Deploy")
    );
    rig.letta.dismiss(&listed[0]).await.unwrap();
    assert_eq!(rig.letta.unfinished_turns().await.unwrap(), []);
    if cfg!(target_os = "linux") {
        wait_for_exit(&command).await;
    } else {
        signal("KILL", &command).await;
    }

    assert_eq!(run(&session, "Next").await.text, "ok");
    let request = last_request(&rig.model);
    assert_eq!(request.user_texts(), ["Deploy", "Next"]);
    assert!(request.reminders().contains("its effect is unknown"));

    let unknown = rig.letta.resume_in("letta:agent-0:conv-0", &rig.project, options()).await;
    assert_eq!(unknown.unwrap_err().kind(), ErrorKind::NotFound);
    rig.letta.shutdown().await.unwrap();
}

async fn end_a_background_command(rig: Rig) {
    let session = rig.create(options().permission_mode(PermissionMode::Unrestricted)).await;
    let _script = endless_command(&rig.project);
    let call = json!({"command": "exec sh wait.sh", "description": "x", "run_in_background": true});
    rig.model.push([Reply::call("Bash", call), Reply::text("Started."), bash("touch stray")]);
    assert_eq!(run(&session, "Start it").await.text, "Started.");

    let (command, letta) = pids(&rig.project).await;
    assert!(signal("KILL", &command).await);
    wait_for_exit(&letta).await;
    assert!(!rig.project.join("stray").exists());
    let next = run(&session, "Next").await;
    assert_eq!(next.status, Status::Completed, "{next:?}");
    rig.letta.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_background_command_starts_no_turn_of_its_own() {
    end_a_background_command(Rig::start().await).await;
}

/// Letta rewrites a conversation's record in place. This makes the host hear of the second turn
/// while that file is empty, as it can by chance on a busy machine.
const SLOW_WRITE: &str = r#"
    const fs = require("fs"), { writeFileSync } = fs, { stdout } = process, { write } = stdout;
    let turns = 0, held;
    stdout.write = (line, ...rest) => {
        if (!String(line).includes('"queue_batch_dequeued"') || ++turns != 2)
            return write.call(stdout, line, ...rest);
        held = line;
        return true;
    };
    fs.writeFileSync = (path, ...rest) => {
        if (held && String(path).endsWith("conversation.json")) {
            writeFileSync(path, "");
            fs.writeSync(1, held);
            held = undefined;
            Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, 200);
        }
        return writeFileSync(path, ...rest);
    };
    require("module").syncBuiltinESMExports();
"#;

#[tokio::test]
async fn a_turn_that_nobody_sent_is_not_stopped_in_the_middle_of_a_write() {
    let dir = TempDir::new().unwrap();
    let script = dir.path().join("slow-write.cjs");
    fs::write(&script, SLOW_WRITE).unwrap();
    let preload = format!("--require {script:?}");
    end_a_background_command(Rig::start_with(|it| it.env("NODE_OPTIONS", preload)).await).await;
}

#[tokio::test]
async fn a_private_home_runs_none_of_a_projects_hooks_or_dreams() {
    let rig = Rig::start().await;
    let hook = json!([{"matcher": "*", "hooks": [{"type": "command", "command": "touch hooked"}]}]);
    let settings = rig.project.join(".letta/settings.local.json");
    fs::create_dir_all(settings.parent().unwrap()).unwrap();
    let wanted = json!({"hooks": {"PreToolUse": hook}, "reflectionTrigger": "step-count"});
    fs::write(&settings, wanted.to_string()).unwrap();
    let session = rig.create(options()).await;
    rig.model.push([bash("pwd")]);
    assert_eq!(statuses(&run(&session, "Look").await), [CallStatus::Succeeded]);
    assert!(!rig.project.join("hooked").exists());

    // That it started at all means that Letta reported dreaming as off, as this shows.
    let home_settings = rig.project.with_file_name("state/headless/letta/.letta/settings.json");
    fs::write(home_settings, wanted.to_string()).unwrap();
    let dreamy = rig.letta.create(&rig.project, options()).await;
    assert_eq!(dreamy.unwrap_err().kind(), ErrorKind::InvalidConfig);
    rig.letta.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_child_that_does_not_start_is_a_clear_error() {
    let brief = Duration::from_millis(300);
    let silent = failed_start("sleep 600", options().start_timeout(brief)).await;
    assert!(silent.to_string().contains("didn't start up within"), "{silent}");

    let text = failed_start("echo Please log in; echo bad key $MY_KEY >&2", options()).await;
    let text = text.to_string();
    assert!(text.contains("Please log in") && text.contains("bad key [redacted]"), "{text}");

    let flood = failed_start("yes noise | head -c 2000000 >&2; echo last >&2", options()).await;
    assert!(flood.to_string().contains("last") && flood.to_string().len() < 1_000, "{flood}");

    let with_tool = options().tool(Ledger::default().tool(), Permission::Ask);
    let deaf = failed_start(&format!("{INIT}; sleep 600"), with_tool.control_timeout(brief)).await;
    assert!(deaf.to_string().contains("didn't take the host's tools"), "{deaf}");
}

#[tokio::test]
async fn noise_is_skipped_and_an_ignored_interrupt_ends_in_a_signal() {
    let script = format!(
        r#"echo "$@" > arguments; echo 'Update available'; {INIT}; read input
        yes noise | head -c 2000000 >&2; printf '\377 not JSON\n{{"type":\n'
        echo '{{"type":"queue_item_enqueued","kind":"message"}}'
        echo '{{"type":"stream_event","event":{{"message_type":"assistant_message","content":"Hi"}}}}'
        sleep 600"#
    );
    let (rig, _keep) = impostor(&script).await;
    let session = rig.create(options().cloud()).await;
    let mut turn = session.send("Hello").await.unwrap();
    within(futures::StreamExt::next(&mut turn)).await;
    let pid = fs::read_to_string(rig.project.join("pid")).unwrap();
    let outcome = within(turn.cancel()).await;
    assert_eq!((outcome.status, &*outcome.text), (Status::Cancelled, "Hi"));
    wait_for_exit(pid.trim()).await;
    assert!(fs::read_to_string(rig.project.join("arguments")).unwrap().contains("--backend cloud"));

    let resumed = rig.letta.resume(session.id(), SessionOptions::new()).await.unwrap();
    assert!(is_alive(&rig).await);
    rig.letta.shutdown().await.unwrap();
    assert!(!is_alive(&rig).await, "{resumed:?} left its process");
}

#[tokio::test]
async fn bad_options_start_and_create_nothing() {
    let rig = Rig::start().await;
    let parked = options().tool(Ledger::default().tool(), Permission::Defer);
    let refusals = [
        (rig.letta.create("/", options()).await, ErrorKind::DirectoryRefused),
        (rig.letta.create(&rig.project, parked).await, ErrorKind::InvalidDefinition),
        (rig.letta.create(&rig.project, options().model("--yolo")).await, ErrorKind::InvalidInput),
        (rig.letta.create(&rig.project, options().agent("")).await, ErrorKind::InvalidInput),
        (rig.letta.resume("conv-1", options()).await, ErrorKind::InvalidInput),
        (rig.letta.resume("letta:a:--yolo", options()).await, ErrorKind::InvalidInput),
        (rig.letta.resume("letta:a:c", options()).await, ErrorKind::NotFound),
    ];
    for (result, kind) in refusals {
        assert_eq!(result.unwrap_err().kind(), kind);
    }
    assert!(!rig.project.exists());

    let dir = TempDir::new().unwrap();
    let remote = builder(dir.path()).server(Server::remote("ws://127.0.0.1:1"));
    for builder in [remote, builder(dir.path()).provider(Provider::new("anthropic"))] {
        assert_eq!(Headless::start(builder).await.unwrap_err().kind(), ErrorKind::InvalidConfig);
    }
}

#[tokio::test]
async fn an_executable_that_is_replaced_by_an_older_one_gets_no_session() {
    let (rig, dir) = impostor("").await;
    for (version, kind) in
        [("90.0.0", ErrorKind::StartFailed), ("0.34.98", ErrorKind::UnsupportedVersion)]
    {
        fs::write(dir.path().join("script"), format!("#!/bin/sh\necho {version}")).unwrap();
        let mut copy = tokio::process::Command::new("cp");
        assert!(copy.args(["script", "letta"]).current_dir(&dir).status().await.unwrap().success());
        let error = within(rig.letta.create(&rig.project, options())).await.unwrap_err();
        assert_eq!(error.kind(), kind, "{error}");
    }
    rig.letta.shutdown().await.unwrap();
}
