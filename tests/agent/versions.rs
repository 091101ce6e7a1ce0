//! Which Letta is started, and on what. Scripts stand in for the versions that aren't installed.
#![cfg(target_os = "linux")]

use std::{fs, path::Path};

use axum::{Json, Router, extract::WebSocketUpgrade, routing::get};
use letta_agent::{ErrorKind, LETTA_VERSION, Runtime, Server, testing::local_server};
use serde_json::json;
use tokio::{net::TcpListener, process::Command};

use crate::{bad_input::start_error, common::*, server::script};

/// A `letta` that tells this version, and otherwise does `rest`.
fn pretend(path: &Path, version: &str, rest: &str) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    let tell = format!(r#": > "$HOME/.settings"; echo '{version} (Letta Code)'; exit"#);
    script(path, &format!("if [ \"$1\" = --version ]; then {tell}; fi\n{rest}"));
}

#[tokio::test]
#[ignore = "the host that another test starts"]
async fn choosing_host() {
    let Ok(report) = std::env::var("HOST_REPORT") else { return };
    let own_home = std::env::var_os("OWN_HOME").is_some();
    let server = if own_home { Server::local().use_user_home() } else { Server::local() };
    let error = match std::env::var_os("STATE") {
        Some(dir) => {
            Runtime::builder("test").state_dir(dir).server(server).start().await.unwrap_err()
        }
        None => start_error(server).await,
    };
    fs::write(report, json!(error).to_string()).unwrap();
}

#[tokio::test]
async fn letta_is_taken_from_the_path_only_if_it_is_tested() {
    let home = tempfile::tempdir().unwrap();
    let (home, bin) = (home.path(), home.path().join("bin"));
    let start = async |version: &str, env: &[(&str, &str)]| {
        pretend(&bin.join("letta"), version, "echo from the path >&2");
        script(&bin.join("git"), "");
        let mut host = Command::new(std::env::current_exe().unwrap());
        host.args(["--ignored", "--exact", "versions::choosing_host"]).env_clear();
        host.env("HOME", home).env("PATH", &bin).env("HOST_REPORT", home.join("report"));
        let output = within(host.envs(env.iter().copied()).output()).await.unwrap();
        assert!(output.status.success(), "{output:?}");
        serde_json::from_slice(&fs::read(home.join("report")).unwrap()).unwrap()
    };
    let untested = ["0.32.18", "0.34.50", "0.34.98-next.1", "0.35.0", "Usage:"];
    for version in untested {
        let error = start(version, &[]).await;
        assert_error(&error, ErrorKind::LettaNotFound, "on PATH");
        assert_error(&error, ErrorKind::LettaNotFound, "install_if_missing");
    }

    let pinned = home.join(format!(".cache/letta-agent/letta-{LETTA_VERSION}"));
    pretend(&pinned.join("bin/letta"), LETTA_VERSION, "echo from the cache >&2");
    fs::write(pinned.join("bin/python"), "").unwrap();
    fs::write(format!("{}.complete", pinned.display()), "").unwrap();
    for version in untested {
        assert_error(&start(version, &[]).await, ErrorKind::StartFailed, "from the cache");
    }
    for version in [LETTA_VERSION, "0.34.98"] {
        assert_error(&start(version, &[]).await, ErrorKind::StartFailed, "from the path");
    }
    let named = start("0.35.0", &[("LETTA_AGENT_CLI", "letta")]).await;
    assert_error(&named, ErrorKind::StartFailed, "from the path");
    // The user's own home is that Letta's, so the pinned one doesn't get it.
    for version in ["0.35.0", "Usage:"] {
        let own = start(version, &[("OWN_HOME", "1")]).await;
        assert_error(&own, ErrorKind::UnsupportedVersion, "LETTA_AGENT_CLI=letta");
    }

    // An earlier release ran whichever was on the path, and kept no record of it.
    let state = home.join("state");
    fs::create_dir_all(state.join("letta/backend/agents")).unwrap();
    fs::write(state.join("letta/backend/agents/a.json"), r#"{"id": "a"}"#).unwrap();
    let (state, named) = (("STATE", state.to_str().unwrap()), ("LETTA_AGENT_CLI", "letta"));
    for (version, env, kind, words) in [
        ("0.35.0", &[state][..], ErrorKind::UnsupportedVersion, "LETTA_AGENT_CLI=letta"),
        ("0.34.60", &[state], ErrorKind::UnsupportedVersion, "An earlier release"),
        ("0.32.18", &[state], ErrorKind::StartFailed, "from the cache"),
        // By now the pinned one has had it.
        ("0.35.0", &[state], ErrorKind::StartFailed, "from the cache"),
        // A start that fails may have written too.
        ("0.35.0", &[state, named], ErrorKind::StartFailed, "from the path"),
        ("0.35.0", &[state], ErrorKind::UnsupportedVersion, "0.35.0 has written"),
    ] {
        assert_error(&start(version, env).await, kind, words);
    }
    assert!(!home.join(".settings").exists(), "Letta was asked in the user's home");
}

/// The URL of a server that tells its version, and hangs up on each socket.
async fn serve(version: &str, protocol: u32) -> String {
    let info =
        json!({"backend": "local", "letta_code_version": version, "protocol_version": protocol});
    let hang_up = async |socket: WebSocketUpgrade| socket.on_upgrade(async |_| ());
    let app = Router::new().route("/app-server-info", get(async move || Json(info)));
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("ws://{}", listener.local_addr().unwrap());
    tokio::spawn(axum::serve(listener, app.route("/ws", get(hang_up))).into_future());
    url
}

#[tokio::test]
async fn what_an_untested_version_wrote_is_never_given_to_an_older_one() {
    let dir = tempfile::tempdir().unwrap();
    let (state, letta) = (dir.path().join("state"), dir.path().join("letta"));
    let start =
        async |server| Runtime::builder("test").state_dir(&state).server(server).start().await;
    let has_run = async |version: &str, protocol| {
        let url = serve(version, protocol).await;
        let run = format!(": > \"$0.ran\"; echo 'WebSocket: {url}'; exec sleep 600");
        pretend(&letta, version, &run);
        let error = within(start(Server::local().executable(&letta))).await.unwrap_err();
        let has_run = fs::remove_file(letta.with_extension("ran")).is_ok();
        assert!(has_run || error.kind() == ErrorKind::UnsupportedVersion, "{error}");
        has_run
    };
    for (version, protocol, may_run) in [
        ("0.34.98", 1, true),
        (LETTA_VERSION, 1, true),
        ("0.34.50", 1, true),
        (LETTA_VERSION, 1, false),
        ("0.34.98", 1, true),
        ("0.34.49", 1, false),
        ("90.0.0", 1, true),
        ("0.34.98", 1, false),
        ("90.0.0", 1, true),
        // It is refused for its protocol, but only once it has started.
        ("91.0.0", 2, true),
        ("90.0.0", 1, false),
        ("unknown", 1, false),
    ] {
        assert_eq!(has_run(version, protocol).await, may_run, "{version}");
    }

    let (real, mark) = (local_server().await.unwrap(), "letta-agent/untested-version");
    let before = files::files_below(&state);
    let refused = start(real.clone()).await.unwrap_err();
    for words in ["91.0.0 or later", "LETTA_AGENT_CLI", mark] {
        assert_error(&refused, ErrorKind::UnsupportedVersion, words);
    }
    assert_eq!(files::files_below(&state), before);
    fs::remove_file(state.join("letta/backend").join(mark)).unwrap();
    start(real).await.unwrap().shutdown().await.unwrap();
}
