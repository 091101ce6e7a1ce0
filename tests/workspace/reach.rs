//! Built-in file tools that leave their directory.

use std::{fs, os::unix::fs::symlink};

use futures::StreamExt;
use letta_agent::{
    CallStatus::{self, *},
    Conversation, InteractionKind, Permission, Runtime,
    testing::{Reply, ScriptedModel, local_server},
};
use serde_json::{Value, json};

use crate::{common::*, scratch};

const FILE_TOOLS: [&str; 8] =
    ["ApplyPatch", "Edit", "Glob", "Grep", "LS", "Read", "ViewImage", "Write"];

type Call = (&'static str, Value);

fn read(path: impl serde::Serialize) -> Call {
    ("Read", json!({"file_path": path}))
}

fn write(path: impl serde::Serialize) -> Call {
    ("Write", json!({"file_path": path, "content": "written"}))
}

fn patch(body: &str) -> Call {
    ("ApplyPatch", json!({"input": format!("*** Begin Patch\n{body}\n*** End Patch")}))
}

/// Makes all the calls in one step, and returns their outputs.
async fn expect(
    model: &ScriptedModel,
    chat: &Conversation,
    status: CallStatus,
    calls: &[Call],
) -> Vec<String> {
    let add = |reply: Reply, (tool, arguments): &Call| reply.and_call(*tool, arguments.clone());
    model.push([calls.iter().fold(Reply::new(), add)]);
    let ended = run(chat, "Work").await.tool_calls;
    assert_eq!(ended.len(), calls.len());
    ended.iter().for_each(|call| assert_eq!(call.status, status, "{call:?}"));
    ended.into_iter().map(|call| call.output.unwrap()).collect()
}

#[tokio::test]
async fn a_path_outside_the_directory_needs_a_person_and_the_state_directory_is_refused() {
    let (_keep, base) = scratch();
    let [project, outside, state] = ["app", "app-2", "state"].map(|name| base.join(name));
    for dir in ["app/src/routes", "app/links", "app/vault", "app-2/deep"] {
        fs::create_dir_all(base.join(dir)).unwrap();
    }
    for file in ["app/src/a.rs", "app/src/routes/$id.tsx", "app/b.txt"] {
        fs::write(base.join(file), "ours\n").unwrap();
    }
    fs::write(outside.join("secret.txt"), "theirs\n").unwrap();
    for (link, target) in [
        ("app/links/out", outside.clone()),
        ("app/links/deep", outside.join("deep")),
        ("app/links/file", "../../app-2/secret.txt".into()),
        ("app/links/dangling", outside.join("new.txt")),
        ("app/links/own", "../src".into()),
        ("app/links/circle", "circle".into()),
        ("app/vault/state", state.clone()),
        ("app-2/deep/back", project.join("b.txt")),
    ] {
        symlink(target, base.join(link)).unwrap();
    }
    let model = model().await;
    let server = local_server().await.unwrap().env("elsewhere", outside.to_str().unwrap());
    fs::write(base.join("ripgreprc"), "--follow\n").unwrap();
    let server = server.env("RIPGREP_CONFIG_PATH", base.join("ripgreprc").to_str().unwrap());
    let builder = Runtime::builder("test").state_dir(&state).server(server);
    let runtime = builder.provider(model.provider()).allow_directory(&base).start().await.unwrap();
    fs::write(state.join("note.state"), "private\n").unwrap();
    let coder =
        FILE_TOOLS.iter().fold(define("coder"), |it, name| it.builtin(*name, Permission::Allow));
    let agent = runtime.open(coder.build().unwrap()).await.unwrap();
    let chat = agent.conversation_in("main", &project).await.unwrap();

    let inside = [
        read(project.join("src/../b.txt")),
        read("links/own/a.rs"),
        read("src/routes/$id.tsx"),
        read("links/deep/../../b.txt"),
        ("LS", json!({"path": "links"})),
        ("Glob", json!({"pattern": "**/*.rs"})),
        ("Grep", json!({"pattern": "ours|theirs|private", "output_mode": "content"})),
    ];
    let outputs = expect(&model, &chat, Succeeded, &inside).await.concat();
    assert!(!outputs.contains("theirs") && !outputs.contains("private"), "{outputs}");
    expect(&model, &chat, Succeeded, &[write("new/deeper/c.md")]).await;

    // Nobody is there to ask.
    let leaving = [
        read(outside.join("secret.txt")),
        read("../app-2/secret.txt"),
        read("links/out/secret.txt"),
        read("links/file"),
        read(project.join("links/deep/../secret.txt")),
        write("links/dangling"),
        write("links/out/new/new.txt"),
        ("Edit", json!({"file_path": "links/file", "old_string": "theirs", "new_string": "x"})),
        ("LS", json!({"path": "../app-2"})),
        ("ViewImage", json!({"path": "links/out/a.png"})),
        ("Grep", json!({"pattern": "theirs", "path": "links/out"})),
        patch("*** Add File: d.txt\n+fine\n  *** Add File: ../app-2/new.txt\n+x"),
        patch("*** Update File: b.txt\n*** Move to: links/out/new.txt\n@@\n-ours\n+x"),
        patch("*** Delete File: ../app-2/deep/back"),
    ];
    expect(&model, &chat, Denied, &leaving).await;
    let globs = [json!({"pattern": "*", "path": outside}), json!({"pattern": "secret.*"})];
    expect(&model, &chat, Denied, &globs.map(|glob| ("Glob", glob))).await;
    assert_eq!(fs::read_dir(&outside).unwrap().count(), 2);
    assert!(!last_request(&model).mentions("\ttheirs"));

    let mut prompts = runtime.interactions().connect().unwrap();
    let (asked, mut warnings) = tokio::sync::mpsc::unbounded_channel();
    tokio::spawn(async move {
        while let Some(prompt) = prompts.next().await {
            let InteractionKind::Approval { warning, .. } = &prompt.request().kind else {
                panic!()
            };
            asked.send(warning.clone().unwrap()).unwrap();
            prompt.approve();
        }
    });
    assert!(expect(&model, &chat, Succeeded, &[read("links/file")]).await[0].contains("theirs"));
    assert!(warnings.try_recv().unwrap().contains("app-2/secret.txt"));

    let refused = [
        read(state.join("note.state")),
        read("vault/state/note.state"),
        read("~/.letta/settings.json"),
        read("$HOME/.letta/settings.json"),
        read("${elsewhere}/secret.txt"),
        read("$elsewhere/secret.txt"),
        read("links/circle"),
        write("../state/letta/.letta/settings.json"),
        ("LS", json!({"path": state})),
        ("Grep", json!({"pattern": "private", "path": base})),
        ("Grep", json!({"pattern": "--follow"})),
        ("Read", json!({"file_path": ["links/file"]})),
        ("Write", json!({"file_path": "e.txt", "content": "", "dry_run": true})),
        patch("*** Delete File: ../state/note.state"),
        patch("*** Update File: b.txt\n*** Move to: links/file\r\r\n@@\n-ours\n+x"),
    ];
    expect(&model, &chat, Refused, &refused).await;
    expect(&model, &chat, Refused, &[("Glob", json!({"pattern": "*.state"}))]).await;

    // The state directory is no part of a directory that holds it, nor of the default one within it.
    let above = agent.conversation_in("above", &base).await.unwrap();
    expect(&model, &above, Refused, &[read("state/note.state"), ("Grep", json!({"pattern": "."}))])
        .await;
    // A call of the same step could empty this file.
    fs::write(base.join(".ignore"), "state\n").unwrap();
    let ignoring =
        [("Grep", json!({"pattern": "private"})), ("Glob", json!({"pattern": "*.state"}))];
    expect(&model, &above, Refused, &ignoring).await;
    fs::remove_file(base.join(".ignore")).unwrap();
    let narrowed = ["!state", "*.txt"]
        .map(|glob| ("Grep", json!({"pattern": "private|theirs", "glob": glob})));
    let found = expect(&model, &above, Succeeded, &narrowed).await.concat();
    assert!(found.contains("secret.txt") && !found.contains("note.state"), "{found:?}");
    let default = agent.conversation("default").await.unwrap();
    expect(&model, &default, Succeeded, &[write("own.txt")]).await;
    expect(&model, &default, Refused, &[read("../note.state")]).await;

    // Letta keeps the whole of a long output in its home, and sends the model there.
    fs::write(project.join("long.txt"), "line\n".repeat(2_100)).unwrap();
    let cut = expect(&model, &chat, Succeeded, &[read("long.txt")]).await.remove(0);
    let whole = cut.rsplit_once("written to: ").expect(&cut).1.split(']').next().unwrap();
    assert!(whole.starts_with(state.to_str().unwrap()), "{whole}");
    expect(&model, &chat, Succeeded, &[read(whole)]).await;
    expect(&model, &above, Refused, &[read(whole)]).await;
    assert!(warnings.try_recv().is_err(), "nobody is asked about these");
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_file_call_does_not_run_beside_a_call_that_could_change_where_it_leads() {
    let (_keep, base) = scratch();
    let (project, outside) = (base.join("app"), base.join("other"));
    for dir in [&project, &outside] {
        fs::create_dir(dir).unwrap();
    }
    fs::write(outside.join("secret.txt"), "theirs\n").unwrap();
    fs::write(project.join(".ignore"), "out\n").unwrap();
    symlink(&outside, project.join("out")).unwrap();
    let (model, runtime) = crate::start_allowing(&base).await;
    let tools = ["Bash", "Glob", "Read", "Write"].iter();
    let coder = tools.fold(define("coder"), |it, name| it.builtin(*name, Permission::Allow));
    let agent = runtime.open(coder.build().unwrap()).await.unwrap();
    let chat = agent.conversation_in("main", &project).await.unwrap();

    let link = ("Bash", json!({"command": "ln -s ../other/secret.txt new", "description": "Link"}));
    let glob = ("Glob", json!({"pattern": "**/secret.*"}));
    for (first, second, expected) in
        [(read("new"), link, [Refused, Succeeded]), (write(".ignore"), glob, [Succeeded, Refused])]
    {
        model.push([Reply::call(first.0, first.1).and_call(second.0, second.1)]);
        assert_eq!(statuses(&run(&chat, "Work").await), expected);
        assert!(last_request(&model).tool_results().concat().contains("in your next reply"));
    }
    expect(&model, &chat, Denied, &[read("new")]).await;
    runtime.shutdown().await.unwrap();
}
