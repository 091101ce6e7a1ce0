//! The user's own home, which takes a host with a `HOME` of its own.

use std::{fs, path::Path};

use letta_agent::{
    ErrorKind, Input, Runtime, Server,
    headless::{Headless, PermissionMode, SessionOptions},
    testing::{ScriptedModel, letta_executable},
};
use serde_json::json;

use crate::{
    common::{assert_error, define, files::mentions, last_request, model, within},
    options,
    processes::*,
    run,
};

const KEY: &str = "key-from-the-settings";

/// Sends `HOST_SAYS` to the newest session, or to a new one.
#[tokio::test]
#[ignore = "the host that another test starts"]
async fn queue_host() {
    if std::env::var_os("HOST_SAYS").is_none() {
        return;
    }
    let builder = Runtime::builder("queue").allow_directory("~/src");
    let letta = Headless::start(builder.clone()).await.unwrap();
    let session = match letta.sessions().await.unwrap().first() {
        Some(known) => {
            assert_eq!(known.title.as_deref(), Some("First"));
            assert!(known.directory.as_ref().unwrap().ends_with("src/app"));
            letta.resume(&known.id, SessionOptions::new()).await.unwrap()
        }
        None => letta.create("~/src/app", options()).await.unwrap(),
    };
    let known = letta.sessions().await.unwrap();
    assert_eq!(known.iter().map(|info| &info.id).collect::<Vec<_>>(), [session.id()]);
    session.set_permission_mode(PermissionMode::Unrestricted);
    let says = given("HOST_SAYS");
    run(&session, Input::text(&says).key(says)).await.into_result().unwrap();
    assert!(std::env::var_os("LETTA_API_KEY").is_none());
    assert!(!format!("{letta:?} {session:?} {builder:?}").contains(KEY));
    letta.shutdown().await.unwrap();

    // Nor has an App Server in this home a gateway.
    if given("HOST_SAYS") == "First" {
        let runtime = builder.server(Server::local().use_user_home()).start().await.unwrap();
        let desk = define("desk").model(ScriptedModel::VISION_MODEL).build().unwrap();
        let refused = runtime.open(desk).await.unwrap_err();
        assert_error(&refused, ErrorKind::InvalidConfig, "Server::without_gateway");
        runtime.shutdown().await.unwrap();
    }

    let narrower = Headless::start(Runtime::builder("queue")).await.unwrap();
    let refused = narrower.resume(session.id(), SessionOptions::new()).await.unwrap_err();
    assert_eq!(refused.kind(), ErrorKind::DirectoryRefused);
}

async fn run_host(home: &Path, model: &ScriptedModel, says: &str, env: &[(&str, &str)]) {
    let cache = directories::BaseDirs::new().unwrap().cache_dir().join("letta-agent");
    let mut host = host("own_home::queue_host", home, &model.base_url());
    host.env_clear()
        .env("PATH", given("PATH"))
        .env("HOME", home)
        .env("LETTA_AGENT_CLI", letta_executable().await.unwrap())
        .env("NODE_COMPILE_CACHE", cache.join("node-compile-cache"))
        .envs([("LETTA_CODE_OFFLINE", "1"), ("LETTA_SKIP_KEYCHAIN_CHECK", "1")])
        .envs([("LMSTUDIO_BASE_URL", &*model.base_url()), ("HOST_SAYS", says)])
        .envs(env.iter().copied());
    let output = within(host.output()).await.unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}

#[tokio::test]
async fn another_process_resumes_whatever_the_settings_are() {
    let (dir, model) = (tempfile::tempdir().unwrap(), model().await);
    let home = dir.path().canonicalize().unwrap();
    let (project, settings) = (home.join("src/app"), home.join(".letta/settings.json"));
    let state = [("LETTA_AGENT_STATE_DIR", &*home.join("state").to_string_lossy().into_owned())];
    run_host(&home, &model, "First", &state).await;

    fs::write(&settings, "{\"env\": ").unwrap();
    model.push([bash("pwd -P")]);
    run_host(&home, &model, "Second", &state).await;
    let request = last_request(&model);
    assert_eq!(request.user_texts(), ["First", "Second"]);
    assert_eq!(Path::new(request.tool_results()[0].trim()), project);
    assert_eq!(fs::read_dir(&project).unwrap().count(), 0, "the project is left as it was");

    // Letta can't read this itself, because of the BOM, so the key can only come from the crate.
    let (stored, real) = (model.base_url() + "/stored", model.base_url() + "/real");
    let env = json!({"env": {"LETTA_API_KEY": KEY, "LETTA_BASE_URL": stored}});
    fs::write(&settings, format!("\u{feff}{env}")).unwrap();
    fs::write(project.join("show.sh"), "echo $LETTA_API_KEY $LETTA_BASE_URL > seen").unwrap();
    model.push([bash("sh show.sh")]);
    run_host(&home, &model, "Third", &[state[0], ("LETTA_BASE_URL", &real)]).await;
    assert_eq!(fs::read_to_string(project.join("seen")).unwrap(), format!("{KEY} {real}\n"));
    assert!(!mentions(&home.join("state"), KEY));
}
