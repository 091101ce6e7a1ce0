//! The `ai-sdk` feature, with the real `ai` package on Node as its client and real Letta behind it.
//!
//! It needs `node` and `npm`, and installs the versions in `package.json` below `target/tmp`.

#[path = "../common/mod.rs"]
mod common;
mod host;

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
    sync::LazyLock,
};

const FILES: [(&str, &str); 4] = [
    ("package.json", include_str!("package.json")),
    ("client.js", include_str!("client.js")),
    ("chatting.js", include_str!("chatting.js")),
    ("guards.js", include_str!("guards.js")),
];

static INSTALLED: LazyLock<PathBuf> = LazyLock::new(|| {
    let dir = Path::new(env!("CARGO_TARGET_TMPDIR")).join("ai-sdk");
    fs::create_dir_all(&dir).unwrap();
    FILES.iter().for_each(|(name, text)| fs::write(dir.join(name), text).unwrap());
    let mut install = Command::new("npm");
    install.args(["install", "--ignore-scripts", "--no-audit", "--no-fund", "--no-package-lock"]);
    let output = install.current_dir(&dir).output().expect("this suite needs Node and npm");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    dir
});

async fn run(script: &str, package: &str) {
    let dir = tokio::task::spawn_blocking(|| INSTALLED.clone()).await.unwrap();
    let host = host::Host::start().await;
    let mut node = tokio::process::Command::new("node");
    node.arg(script).current_dir(dir).env("HOST_URL", &host.url).env("AI_PACKAGE", package);
    let output = tokio::time::timeout(common::PATIENCE * 4, node.kill_on_drop(true).output());
    let output = output.await.expect("the script should have ended").unwrap();
    let [report, errors] = [&output.stdout, &output.stderr].map(|it| String::from_utf8_lossy(it));
    assert!(output.status.success() && report.contains("passed"), "{report}\n{errors}");
    host.shutdown().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn version_7_chats() {
    run("chatting.js", "ai").await;
}

#[tokio::test(flavor = "multi_thread")]
async fn version_6_chats() {
    run("chatting.js", "ai-6").await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_client_gets_no_more_than_it_is_allowed() {
    run("guards.js", "ai").await;
}
