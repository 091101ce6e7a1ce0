//! Starting, dialling and ending servers, with no Letta.

use std::time::Duration;

use letta_agent::{ErrorKind, mcp::McpServer};
use serde_json::json;

use crate::{
    common::*,
    servers::{Bank, is_running},
};

#[tokio::test]
async fn a_server_that_cannot_be_used_says_why_and_shows_no_secret() {
    let (broken, bank) = (Bank::new(&[]), Bank::new(&["pay"]));
    broken.set("broken");
    let _serving = bank.serve().await;
    let (token, url) = ("Bearer the-banks-token", bank.url());
    let http = |url: &str, token: &str| McpServer::http("bank", url).header("Authorization", token);
    let silent = McpServer::stdio("bank", "sleep").args(["600"]).timeout(Duration::from_millis(50));
    use ErrorKind::*;
    for (server, kind, words) in [
        (
            broken.stdio().env("BANK_KEY", "open-secret"),
            StartFailed,
            "exit status: 3; its standard error ends:\nthe vault is locked, and [redacted] doesn't",
        ),
        (
            McpServer::stdio("bank", "no-such-program"),
            StartFailed,
            "no program \"no-such-program\"",
        ),
        (McpServer::stdio("bank", "node --key secret"), StartFailed, "its arguments in `args`"),
        (bank.stdio().current_dir(bank.dir().join("no")), StartFailed, "is not a directory"),
        (silent, Timeout, "didn't answer within 50ms"),
        (http(&url, "Bearer wrong-secret"), Unauthorized, "check its headers"),
        (http(&format!("{url}/sse?key=secret"), token), Disconnected, "404"),
        (http("localhost:1/mcp", token), InvalidConfig, "not an http:// or https:// URL"),
        (http(&url, "secret\nsecret"), InvalidConfig, "header \"Authorization\""),
        (http(&url, "Bearer\u{a0}secret"), InvalidConfig, "retype it"),
        (bank.http().args(["--key", "secret"]), InvalidConfig, "only a program takes"),
    ] {
        let described = format!("{server:?}");
        let error = within(server.connect()).await.unwrap_err();
        assert_error(&error, kind, words);
        assert_error(&error, kind, "the MCP server \"bank\" ");
        assert!(!format!("{described} {error:?}").contains("secret"), "{described} {error:?}");
    }
}

#[tokio::test]
async fn a_child_and_its_own_children_end_at_a_close_or_a_drop() {
    let bank = Bank::new(&["pay"]);
    let client = bank.connect().await;
    within(client.close()).await;
    assert!(!is_running(&bank.noted("start")[0]));
    assert_error(&client.list_tools().await.unwrap_err(), ErrorKind::ShutDown, "was closed");
    drop(bank.connect().await);
    bank.all_end().await;
    assert_eq!(bank.noted("start").len(), 2);
}

#[tokio::test]
async fn a_server_with_only_the_newer_handshake_works() {
    let bank = Bank::new(&["pay"]);
    bank.set("modern");
    assert_eq!(bank.connect().await.call("pay", json!({"cents": 1})).await.unwrap(), "paid 1");
}

#[tokio::test]
async fn many_calls_at_once_restart_a_dead_server_once() {
    let bank = Bank::new(&["pay"]);
    let client = bank.connect().await;
    bank.kill().await;
    let calls = (0..20).map(|cents| client.call("pay", json!({"cents": cents})));
    within(futures::future::try_join_all(calls)).await.unwrap();
    assert_eq!((bank.noted("start").len(), bank.cents().len()), (2, 20));
}
