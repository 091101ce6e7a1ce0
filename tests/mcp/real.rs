//! The reference servers `filesystem` and `everything`.

use std::{fs, process::Stdio, time::Duration};

use letta_agent::{
    CallStatus, Permission,
    mcp::{McpServer, rmcp::ServiceExt},
    testing::{Reply, ScriptedModel},
};
use serde_json::{Map, Value, json};
use tempfile::TempDir;

use crate::{
    call,
    common::{files::mentions, *},
    servers::{Bank, kill, reference},
    shown,
};

#[tokio::test]
async fn two_servers_from_a_config_file_run_under_the_hosts_permissions() {
    let ((model, runtime), dir) = (start().await, TempDir::new().unwrap());
    let config = json!({"mcpServers": {
        "files": {"command": reference("filesystem").await, "args": ["${workspaceFolder}"], "autoApprove": ["write_file"]},
        "demo": {"command": reference("everything").await, "env": {"GIVEN": "yes"}},
    }});
    fs::write(dir.path().join("mcp.json"), config.to_string()).unwrap();
    let servers = McpServer::from_config_file(dir.path().join("mcp.json")).await.unwrap();
    let clients = futures::future::try_join_all(servers.into_iter().map(McpServer::connect));
    let [demo, files] = clients.await.unwrap().try_into().unwrap();
    let of_files =
        files.tools(Permission::Ask).permission("move_file", Permission::Deny).permission_by(
            |tool| tool.annotations.as_ref()?.read_only_hint?.then_some(Permission::Allow),
        );
    let chat =
        chat(&runtime, define("desk").mcp(of_files).mcp(demo.tools(Permission::Allow))).await;
    let mut prompts = runtime.interactions().connect().unwrap();

    let note = dir.path().join("note.txt");
    model.push([Reply::call("files__write_file", json!({"path": note, "content": "Buy tea"}))]);
    let turn = chat.send("Note it").await.unwrap();
    let prompt = next_prompt(&mut prompts).await;
    assert!(prompt.request().text.starts_with("Run files__write_file with") && !note.exists());
    prompt.approve();
    assert_eq!(statuses(&within(turn.outcome()).await), [CallStatus::Succeeded]);
    assert_eq!(fs::read_to_string(&note).unwrap(), "Buy tea");
    assert!(mentions(&runtime.state_dir().join("audit"), "files__write_file"));
    let listed = demo.list_tools().await.unwrap().len() + files.list_tools().await.unwrap().len();
    assert_eq!(shown(&model).len(), listed - 1, "every real schema is usable");
    assert!(!shown(&model).contains(&files.tool_name("move_file")));

    call(&model, &chat, "files__read_text_file", json!({"path": note})).await;
    assert_eq!(last_request(&model).tool_results(), ["Buy tea"]);
    let missing =
        call(&model, &chat, "files__read_text_file", json!({"path": dir.path().join("no")})).await;
    assert!(missing.status == CallStatus::Failed && missing.output.unwrap().contains("ENOENT"));
    let invalid = call(&model, &chat, "demo__get-sum", json!({"a": "1"})).await;
    assert_eq!(invalid.status, CallStatus::Refused);

    let seen = call(&model, &chat, "demo__get-env", json!({})).await.output.unwrap();
    let seen: Map<String, Value> = serde_json::from_str(&seen).unwrap();
    assert!(std::env::var_os("CARGO_MANIFEST_DIR").is_some() && seen.contains_key("PATH"));
    assert!(
        seen["GIVEN"] == "yes" && !seen.keys().any(|name| name.starts_with("CARGO")),
        "{seen:?}"
    );
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_real_server_that_is_killed_in_a_call_is_restarted_and_its_images_arrive() {
    let ((model, runtime), notes) = (pool::start().await, Bank::new(&[]));
    // The server's input is copied to the log, which shows when a call has been sent.
    let script =
        "echo start $$ >> log; mkfifo in$$; exec 3<&0; tee -a log <&3 > in$$ & exec \"$0\" < in$$";
    let server = McpServer::stdio("demo", "sh").args(["-c", script]).current_dir(notes.dir());
    let server = server.args([reference("everything").await]);
    let tools = server.connect().await.unwrap().tools(Permission::Allow);
    let tools = tools.adjust_all(|tool| tool.timeout(Duration::from_secs(200)));
    let chat =
        chat(&runtime, define("desk").model(ScriptedModel::ANTHROPIC_MODEL).mcp(tools)).await;
    let sent = || notes.noted("{").iter().filter(|line| line.contains("trigger-long")).count();

    model.push([Reply::call("demo__trigger-long-running-operation", json!({"duration": 600}))]);
    let turn = chat.send("Work").await.unwrap();
    eventually(async || (sent() == 1).then_some(())).await;
    kill(&notes.noted("start")[0]);
    assert_eq!(statuses(&within(turn.outcome()).await), [CallStatus::Unknown]);

    let image = call(&model, &chat, "demo__get-tiny-image", json!({})).await;
    assert!(image.output.unwrap().contains("[image 1]"));
    assert!(last_request(&model).json().to_string().contains("\"iVBORw0KGgo"));
    assert_eq!((notes.noted("start").len(), sent()), (2, 1));
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_host_can_hand_in_its_own_client() {
    let (model, runtime) = pool::start().await;
    let mut server = tokio::process::Command::new(reference("everything").await);
    server.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).kill_on_drop(true);
    let mut server = server.spawn().unwrap();
    let own =
        ().serve((server.stdout.take().unwrap(), server.stdin.take().unwrap())).await.unwrap();
    let demo = McpServer::peer("demo", own.peer().clone()).connect().await.unwrap();
    let tools = demo.tools(Permission::Deny).permission("echo", Permission::Allow);
    let chat = chat(&runtime, define("desk").mcp(tools)).await;

    let echo = call(&model, &chat, "demo__echo", json!({"message": "hi"})).await;
    assert_eq!(echo.output.unwrap(), "Echo: hi");
    assert_eq!(shown(&model), ["demo__echo"]);
    own.cancel().await.unwrap();
    let late = call(&model, &chat, "demo__echo", json!({"message": "hi"})).await;
    assert!(late.status == CallStatus::Failed && late.output.unwrap().contains("did not run"));
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn the_chat_example_asks_before_each_call() {
    let home = TempDir::new().unwrap();
    let config = json!({"mcpServers": {"demo": {"command": reference("everything").await}}});
    fs::write(home.path().join("mcp.json"), config.to_string()).unwrap();
    let mut chat = example::command("chat", home.path()).await;
    let typed =
        "call demo__echo {\"message\": \"one\"}\ny\ncall demo__echo {\"message\": \"two\"}\nn\n";
    let said = example::stdout(chat.args(["--mcp-config", "mcp.json"]), typed).await;
    example::assert_in_order(
        &said,
        &["demo__echo", "approve?", "Echo: one", "approve?", "(denied)"],
    );
    assert!(!said.contains("Echo: two"));
}
