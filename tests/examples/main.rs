//! The command-line examples, run as real processes.
#![cfg(unix)]

#[path = "../common/mod.rs"]
mod common;
mod tutorial;
mod webhook_bot;

use std::fs;

use common::{
    example::{assert_in_order, command, output, stdout},
    *,
};
use letta_agent::testing::{Gate, Reply, ScriptedModel};
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

const PNG: &str = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8BQDwAEhQGAhKmMIQAAAABJRU5ErkJggg==";

#[tokio::test]
async fn the_readme_starts_with_the_quickstart_and_a_second_run_of_it_refunds_nothing() {
    let source = include_str!("../../examples/quickstart.rs");
    let first_code = include_str!("../../README.md").split("```rust,no_run\n").nth(1).unwrap();
    assert!(first_code.starts_with(source) && source.lines().count() < 40);

    let replies = [Reply::call("refund", json!({"order": "A-17"})), Reply::text("Refunded.")];
    let (model, home) =
        (ScriptedModel::with_replies(replies).await.unwrap(), tempfile::tempdir().unwrap());
    let mut quickstart = command("quickstart", home.path()).await;
    quickstart
        .env("LETTA_AGENT_MODEL", ScriptedModel::MODEL)
        .env("LETTA_AGENT_BASE_URL", model.base_url());
    assert_eq!(
        stdout(&mut quickstart, "").await,
        "Run refund with {\"order\":\"A-17\"}?\nRefunded.\n"
    );
    assert_eq!(stdout(&mut quickstart, "").await, "Refunded.\n");
    assert_eq!(model.requests().len(), 2);
}

#[tokio::test]
async fn chat_works_on_a_pipe_and_its_second_run_remembers_the_first() {
    use base64::prelude::*;
    let home = tempfile::tempdir().unwrap();
    fs::write(home.path().join("my cat's.png"), BASE64_STANDARD.decode(PNG).unwrap()).unwrap();
    fs::write(home.path().join("note.txt"), "the note").unwrap();
    let mut chat = command("chat", home.path()).await;

    let typed = "remember that I like tea\r\n/rename Drinks\nread note.txt\ny\nask me\n2\n/nope\nread note.txt\n";
    let first = output(&mut chat, typed).await;
    assert!(
        first.status.success()
            && String::from_utf8_lossy(&first.stderr).contains("scripted demo model"),
        "{first:?}"
    );
    let shown = [
        "Try:",
        "I'll remember",
        "approve?",
        "said: the note",
        "2. Coffee",
        "coffee",
        "no command /nope",
        "(denied)",
    ];
    assert_in_order(&String::from_utf8_lossy(&first.stdout), &shown);

    let typed = "/new\nwhat do you remember?\n/image \"my cat's.png\"\n/image ~/my\\ cat\\'s.png\n/image note.txt\nlook\n\
                 /history\n/list\n/search LIKE TEA\n/memory\n/switch drinks\n/help";
    let shown = [
        "conversation main: Drinks",
        "you> ask me",
        "conversation chat-2",
        "You told me: I like tea.",
        "image/png goes",
        "image/png goes",
        "error:",
        "message 2 of",
        "[image/png",
        "[image/png",
        "* chat-2",
        "Drinks",
        "main: remember that I like tea",
        "user.md",
        "conversation main",
        "/switch NAME",
    ];
    assert_in_order(&stdout(&mut chat, typed).await, &shown);
}

#[tokio::test]
async fn ctrl_c_in_chat_cancels_the_turn_and_not_the_program() {
    let (model, home, gate) = (model().await, tempfile::tempdir().unwrap(), Gate::new());
    let endless = |reply: Reply, _| {
        reply.and_text("la ").and_wait(&gate).and_delay(std::time::Duration::from_millis(20))
    };
    gate.open();
    model.push([(0..3000).fold(Reply::new(), endless)]);
    let mut chat = command("chat", home.path()).await;
    let mut chat = chat
        .args(["--base-url", &model.base_url(), "--conversation", "song"])
        .process_group(0)
        .spawn()
        .unwrap();
    chat.stdin.take().unwrap().write_all(b"sing\nhello\n").await.unwrap();

    within(gate.reached()).await;
    // To the whole group, as a terminal sends it.
    let interrupt = format!("kill -s INT -- -{}", chat.id().unwrap());
    assert!(
        tokio::process::Command::new("/bin/sh")
            .args(["-c", &interrupt])
            .status()
            .await
            .unwrap()
            .success()
    );

    let mut shown = String::new();
    within(chat.stdout.take().unwrap().read_to_string(&mut shown)).await.unwrap();
    assert_in_order(&shown, &["conversation song", "cancelled", "you> hello", "agent> ok"]);
    assert!(chat.wait().await.unwrap().success());
}

#[tokio::test]
#[ignore = "slow"]
async fn the_refund_desk_pays_a_large_refund_once_and_only_when_it_is_approved() {
    let home = tempfile::tempdir().unwrap();
    let desk = async |args: &[&str]| {
        stdout(command("refund_desk", home.path()).await.args(args), "").await
    };

    assert_in_order(
        &desk(&["ask", "Refund $100 on order B-1"]).await,
        &["PAID $100.00 to customer-42 for B-1"],
    );
    assert!(
        !desk(&["ask", "--customer", "customer-7", "Refund $250 on order A-17"])
            .await
            .contains("PAID")
    );
    let pending = desk(&["pending"]).await;
    let id = pending.split_whitespace().next().unwrap();
    assert_in_order(&pending, &["customer-7", "25000"]);
    assert_in_order(&desk(&["approve", id]).await, &["PAID $250.00 to customer-7", "approved"]);
    assert_eq!(desk(&["deny", id]).await, "Your refund was approved, and is on its way.\n");
}

#[tokio::test]
#[ignore = "slow"]
async fn the_assistant_recalls_dreams_explains_exports_and_erases() {
    let home = tempfile::tempdir().unwrap();
    let ask =
        async |args: &[&str]| stdout(command("assistant", home.path()).await.args(args), "").await;
    ask(&["say", "I like oolong. Marek fixed my boiler."]).await;
    assert!(
        ask(&["say", "--conversation", "later", "Who fixed the boiler?"]).await.contains("Marek")
    );
    let others = ask(&["--user", "bo", "say", "Where does Marek park?"]).await;
    assert!(others.contains("level 2") && !others.contains("boiler"), "{others}");
    assert_in_order(
        &ask(&["why"]).await,
        &["likes.md", "Likes oolong.", "they said: I like oolong."],
    );
    let export = tempfile::tempdir().unwrap();
    ask(&["export", export.path().to_str().unwrap()]).await;
    ask(&["erase"]).await;
    assert!(files::mentions(export.path(), "oolong") && !files::mentions(home.path(), "oolong"));
}

#[tokio::test]
#[ignore = "slow"]
async fn extract_does_only_what_is_left_after_a_kill() {
    let (home, gate) = (tempfile::tempdir().unwrap(), Gate::new());
    let held = gate.clone();
    let script = move |request: &letta_agent::testing::ModelRequest| {
        let title = request.user_texts().remove(0);
        let start = if title == "c" { Reply::new().and_wait(&held) } else { Reply::new() };
        match request.tool_results().len() {
            0 => start
                .and_call("submit_result", json!({"title": title, "summary": "", "keywords": []})),
            _ => Reply::text("Done."),
        }
    };
    let model = ScriptedModel::start(script).await.unwrap();
    let files: [(&str, &[u8]); 5] = [
        ("1", b"a"),
        ("2", b"\xef\xbb\xbfb"),
        ("3", b"c"),
        ("4", b"\xff\xfed\0"),
        ("5", b"\xff\0"),
    ];
    files.iter().for_each(|(name, bytes)| fs::write(home.path().join(name), bytes).unwrap());
    let mut extract = command("extract", home.path()).await;
    extract.args([".", "--output", "out.jsonl", "--jobs", "1", "--base-url", &model.base_url()]);

    let mut first = extract.spawn().unwrap();
    within(gate.reached()).await;
    first.kill().await.unwrap();
    let path = home.path().join("out.jsonl");
    let written = fs::read_to_string(&path).unwrap();
    fs::write(&path, &written[..written.len() - 9]).unwrap();
    model.take_requests();
    gate.open();

    let second = output(&mut extract, "").await;
    assert_in_order(
        &String::from_utf8_lossy(&second.stderr),
        &["5: it is not UTF-8", "3 extracted, 1 done before", "1 failed"],
    );
    let lines = fs::read_to_string(path).unwrap();
    let titles: Vec<_> = lines
        .lines()
        .map(|line| serde_json::from_str::<Value>(line).unwrap()["title"].clone())
        .collect();
    assert_eq!(titles, ["a", "b", "c", "d"]);
    assert_eq!(
        model.requests().iter().map(|request| request.user_texts()).collect::<Vec<_>>(),
        [["c"], ["d"]]
    );
}
