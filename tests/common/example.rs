//! Runs an example as its users do.

use std::{
    path::Path,
    process::{Output, Stdio},
};

use tokio::{io::AsyncWriteExt, process::Command};

/// A command for the example, on a scripted model and with `home` for its home and state.
pub async fn command(name: &str, home: &Path) -> Command {
    let messages = build(name).await;
    let executable = messages.iter().rev().find_map(|message| message["executable"].as_str());
    isolated(executable.unwrap(), home).await
}

/// Builds the example, and returns Cargo's messages, which name all that went into it.
pub async fn build(name: &str) -> Vec<serde_json::Value> {
    // `cargo test` builds the examples, but not when it is asked for one test target.
    let mut build = Command::new(env!("CARGO"));
    build.args(["build", "--quiet", "--message-format=json", "--example", name]);
    // With the test's own features, the library isn't built a second time.
    let features = [
        ("headless", cfg!(feature = "headless")),
        ("mcp", cfg!(feature = "mcp")),
        ("postgres", cfg!(feature = "postgres")),
    ];
    build.args(features.iter().filter(|(_, is_on)| *is_on).flat_map(|(name, _)| ["-F", name]));
    // Cargo sets these for a test, and some build scripts would take them as a reason to run again.
    for (name, _) in std::env::vars_os() {
        if name.to_str().is_some_and(|name| {
            name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_")
        }) {
            build.env_remove(name);
        }
    }
    // The same goes for this one, with which the test harness reports each test's time.
    build.env_remove("RUSTC_BOOTSTRAP");
    let built = build.output().await.unwrap();
    assert!(built.status.success(), "{}", String::from_utf8_lossy(&built.stderr));
    serde_json::Deserializer::from_slice(&built.stdout).into_iter().map_while(Result::ok).collect()
}

/// A command for any program, which sees `home` and the tests' Letta and nothing else of the user's.
pub async fn isolated(program: &str, home: &Path) -> Command {
    let mut command = Command::new(program);
    command
        .env_clear()
        .env("PATH", std::env::var_os("PATH").unwrap())
        .env("HOME", home)
        .current_dir(home);
    command.env("LETTA_AGENT_CLI", letta_agent::testing::letta_executable().await.unwrap());
    // Each run has a new home, so Node would otherwise compile Letta every time.
    command.env("NODE_COMPILE_CACHE", concat!(env!("CARGO_TARGET_TMPDIR"), "/node-compile-cache"));
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true);
    command
}

/// Runs it to its end with this input.
pub async fn output(command: &mut Command, input: &str) -> Output {
    let mut child = command.spawn().unwrap();
    child.stdin.take().unwrap().write_all(input.as_bytes()).await.unwrap();
    super::within(child.wait_with_output()).await.unwrap()
}

/// The standard output of a run that must succeed.
pub async fn stdout(command: &mut Command, input: &str) -> String {
    let output = output(command, input).await;
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

#[track_caller]
pub fn assert_in_order(text: &str, pieces: &[&str]) {
    let mut rest = text;
    for piece in pieces {
        rest = rest
            .split_once(piece)
            .unwrap_or_else(|| panic!("{piece:?} is missing or out of order in:\n{text}"))
            .1;
    }
}
