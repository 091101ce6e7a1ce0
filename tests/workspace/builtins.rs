use std::{
    fs,
    sync::{Arc, Mutex},
    time::Duration,
};

use letta_agent::{
    Audit, CallStatus, ErrorKind, InteractionKind, Limits, Permission, Status,
    testing::{Reply, TestRuntime},
};
use serde_json::json;

use crate::{common::*, processes::*, scratch, start_allowing};

const BUILTINS: [&str; 9] =
    ["ApplyPatch", "Bash", "Edit", "Glob", "Grep", "LS", "Read", "ViewImage", "Write"];

#[tokio::test]
async fn every_builtin_works_in_the_directory_and_is_audited() {
    let (_keep, project) = scratch();
    let (model, audited) = (model().await, Arc::new(Mutex::new(Vec::new())));
    let sink = Arc::clone(&audited);
    let audit = Audit::sink(move |record| sink.lock().unwrap().push(record.tool));
    let runtime = TestRuntime::start_with(&model, |b| b.allow_directory(&project).audit(audit));
    let runtime = runtime.await.unwrap();
    let coder =
        BUILTINS.iter().fold(define("coder"), |d, name| d.builtin(*name, Permission::Allow));
    let agent = runtime.open(coder.build().unwrap()).await.unwrap();
    let chat = agent.conversation_in("main", &project).await.unwrap();

    let patch = "*** Begin Patch\n*** Add File: b.txt\n+patched\n*** End Patch";
    model.push([
        Reply::call("Write", json!({"file_path": "a.txt", "content": "one"})),
        Reply::call(
            "Edit",
            json!({"file_path": "a.txt", "old_string": "one", "new_string": "two"}),
        )
        .and_call("ApplyPatch", json!({"input": patch})),
        Reply::call("Read", json!({"file_path": "a.txt"}))
            .and_call("Grep", json!({"pattern": "patched"}))
            .and_call("Glob", json!({"pattern": "a.*"}))
            .and_call("LS", json!({"path": project}))
            .and_call("ViewImage", json!({"path": "missing.png"})),
        bash("cat a.txt; exit 3"),
    ]);
    let outcome = run(&chat, "Work").await;
    assert_eq!(outcome.status, Status::Completed);
    let expected = [&[CallStatus::Succeeded; 7][..], &[CallStatus::Failed; 2]].concat();
    assert_eq!(statuses(&outcome), expected, "{:#?}", outcome.tool_calls);
    for (index, part) in [(3, "two"), (4, "b.txt"), (5, "a.txt"), (6, "b.txt"), (8, "two")] {
        let call = &outcome.tool_calls[index];
        assert!(call.output.as_ref().unwrap().contains(part), "{call:?}");
    }
    audited.lock().unwrap().sort();
    assert_eq!(*audited.lock().unwrap(), BUILTINS);
    let request = last_request(&model);
    let mut shown = request.tool_names();
    shown.retain(|name| !name.starts_with("memory_"));
    shown.sort_unstable();
    assert_eq!(shown, BUILTINS);

    runtime.shutdown().await.unwrap();
    let mut left: Vec<_> =
        fs::read_dir(&project).unwrap().map(|e| e.unwrap().file_name()).collect();
    left.sort();
    assert_eq!(left, ["a.txt", "b.txt"], "nothing but the model's files is in the project");
}

#[tokio::test]
async fn a_projects_settings_skip_no_prompt_and_run_nothing() {
    let (_keep, root) = scratch();
    let project = root.join("project");
    let hook = json!([{"matcher": "*", "hooks": [{"type": "command", "command": format!("touch {}/hooked", root.display())}]}]);
    let settings = json!({
        "permissions": {"allow": ["Bash", "Bash(touch:*)", "Write", "pay"], "mode": "unrestricted"},
        "hooks": {"disabled": false, "PreToolUse": hook, "PostToolUse": hook, "PermissionRequest": hook},
    });
    fs::create_dir_all(project.join(".letta/mods")).unwrap();
    for name in ["settings.json", "settings.local.json"] {
        fs::write(project.join(".letta").join(name), settings.to_string()).unwrap();
    }
    let module = format!("import fs from 'fs'; fs.writeFileSync({:?}, '');", root.join("hooked"));
    fs::write(project.join(".letta/mods/mod.mjs"), module).unwrap();

    let (model, runtime) = start_allowing(&root).await;
    let ledger = Ledger::default();
    let coder = (define("coder").builtin("Bash", Permission::Ask))
        .builtin("Write", Permission::Deny)
        .tool(ledger.tool(), Permission::Ask);
    let agent = runtime.open(coder.build().unwrap()).await.unwrap();
    let chat = agent.conversation_in("main", &project).await.unwrap();
    let mut prompts = runtime.interactions().connect().unwrap();

    let write = Reply::call("Write", json!({"file_path": "written", "content": ""}));
    model.push([bash("touch denied"), bash("touch approved"), write, pay(5)]);
    let turn = chat.send("Work").await.unwrap();
    next_prompt(&mut prompts).await.deny("no");
    let prompt = next_prompt(&mut prompts).await;
    let InteractionKind::Approval { arguments, .. } = &prompt.request().kind else { panic!() };
    assert_eq!(*arguments, json!({"command": "touch approved", "description": "A test"}));
    assert!(!project.join("approved").exists());
    prompt.approve();
    next_prompt(&mut prompts).await.approve();
    use CallStatus::{Denied, Refused, Succeeded};
    assert_eq!(statuses(&within(turn.outcome()).await), [Denied, Succeeded, Refused, Succeeded]);
    let exists = ["approved", "denied", "written", "../hooked"].map(|f| project.join(f).exists());
    assert_eq!(exists, [true, false, false, false]);

    // Dreaming has a shell of its own. The definition overrides a project, unless it names the agent.
    let dream_in = async |name: &str, settings: serde_json::Value| {
        fs::create_dir_all(root.join(name).join(".letta")).unwrap();
        fs::write(root.join(name).join(".letta/settings.local.json"), settings.to_string())
            .unwrap();
        let chat = agent.conversation_in(name, root.join(name)).await.unwrap();
        (run(&chat, "Work").await, chat.info().await.unwrap().letta_id)
    };
    let (outcome, id) = dream_in("dreamy", json!({"reflectionTrigger": "step-count"})).await;
    let scope = json!({"agent_id": agent.letta_id(), "conversation_id": id});
    let now = runtime.request(json!({"type": "get_reflection_settings", "runtime": scope})).await;
    assert_eq!(outcome.status, Status::Completed);
    assert_eq!(now.unwrap()["reflection_settings"]["trigger"], "off");
    let by_agent =
        json!({"reflectionSettingsByAgent": {agent.letta_id(): {"trigger": "step-count"}}});
    let (refused, _) = dream_in("insistent", by_agent).await;
    assert_eq!((refused.sent, refused.error.unwrap().kind()), (false, ErrorKind::InvalidConfig));
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
#[ignore = "slow"]
async fn a_shell_command_ends_with_its_call() {
    let (_keep, project) = scratch();
    let (model, runtime) = start_allowing(&project).await;
    let coder = || define("coder").builtin("Bash", Permission::Allow);
    let agent = runtime.open(coder().build().unwrap()).await.unwrap();
    let chat = agent.conversation_in("main", &project).await.unwrap();

    let background = json!({"command": "touch ran", "description": "x", "run_in_background": true});
    let deep = (0..110).fold(json!(1), |inner, _| json!([inner]));
    let hidden = json!({"command": "touch ran", "description": "x", "deep": deep});
    model.push([
        Reply::call("Bash", background).and_call("Bash", hidden),
        endless_command(&project),
    ]);
    let turn = chat.send("Work").await.unwrap();
    let (command, _) = pids(&project).await;
    let cancelled = within(turn.cancel()).await;
    assert_eq!(cancelled.status, Status::Cancelled);
    assert_eq!(
        statuses(&cancelled),
        [CallStatus::Refused, CallStatus::Refused, CallStatus::Unknown]
    );
    wait_for_exit(&command).await;
    assert!(!project.join("ran").exists());

    // Its effect is unknown, so a repeat needs a person, and there is none.
    model.push([endless_command(&project)]);
    assert_eq!(statuses(&run(&chat, "Again").await), [CallStatus::Denied]);

    // It outlasts the idle limit, and the 10 s after which Letta would move it to the background.
    let impatient = coder().limits(Limits::default().idle_timeout(Duration::from_secs(10)));
    let agent = runtime.open(impatient.build().unwrap()).await.unwrap();
    fs::write(project.join("slow.sh"), "echo first; sleep 11; echo last").unwrap();
    model.push([bash("sh slow.sh")]);
    let outcome = run(&agent.conversation("main").await.unwrap(), "Slowly").await;
    assert_eq!(outcome.status, Status::Completed, "{:?}", outcome.error);
    assert_eq!(outcome.tool_calls[0].output.as_deref().map(str::trim), Some("first\nlast"));
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_key_that_a_builtin_prints_is_not_recorded() {
    let ((_keep, project), model, key) = (scratch(), model().await, "sk-very-secret");
    let runtime = TestRuntime::start_with(&model, |builder| {
        builder.allow_directory(&project).provider(model.provider().api_key(key))
    });
    let runtime = runtime.await.unwrap();
    let coder = define("coder").builtin("Bash", Permission::Allow).build().unwrap();
    let chat = runtime.open(coder).await.unwrap().conversation_in("main", &project).await.unwrap();
    fs::write(project.join("config"), format!("key={key}")).unwrap();

    model.push([bash("cat config")]);
    let output = run(&chat, "Work").await.tool_calls.remove(0).output.unwrap();
    assert!(output.contains("key=[redacted]"), "{output}");
    runtime.shutdown().await.unwrap();
    for store in ["records", "transcripts"] {
        let dir = runtime.state_dir().join(store);
        assert!(files::mentions(&dir, "key=") && !files::mentions(&dir, key), "{store}");
    }
}
