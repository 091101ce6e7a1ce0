//! Letta servers that the tests of one target use in turn, since a start costs seconds of CPU.
//!
//! A test has its server to itself for as long as it runs, and its own runtime, state directory,
//! model and gateway. It meets only the idle agents of earlier tests, which its state doesn't name.
//!
//! The server is a remote one. A test needs a private one if it kills it, lists all its agents,
//! reads its home, uses built-in tools or directories, or leaves a turn running in it.

use std::{
    ops::{Deref, DerefMut},
    process::Stdio,
    sync::{LazyLock, Mutex},
};

use letta_agent::{
    Gateway, Provider, RuntimeBuilder,
    testing::{ScriptedModel, TestRuntime, TestServer},
};
use tokio::{
    process::{Child, Command},
    runtime::{Builder, Runtime},
};

const TOKEN: &str = "the token of a test's gateway";

static IDLE: Mutex<Vec<Pooled>> = Mutex::new(Vec::new());

/// Drains the servers' output. A test's own runtime ends with the test, and its clock may be moved.
static KEEPER: LazyLock<Runtime> =
    LazyLock::new(|| Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap());

/// A static is never dropped. A server ends with this process all the same, and this script removes
/// its directory. The wait is bounded because in a container nobody may reap the server.
const CLEAN_UP: &str = r#"
    read -r _
    for _ in 1 2 3 4 5; do sleep 1; kill -0 "$1" || break; done
    rm -rf -- "$2"
"#;

struct Pooled {
    server: TestServer,
    /// It goes to work when its input closes.
    _cleaner: Option<Child>,
}

impl Pooled {
    async fn start() -> Self {
        let server = TestServer::start().await.unwrap();
        let mut cleaner = Command::new("/bin/sh");
        cleaner.args(["-c", CLEAN_UP, "cleaner", &server.pid().unwrap().to_string()]);
        cleaner.arg(server.dir()).stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
        // In a group of its own, it outlives a Ctrl-C.
        #[cfg(unix)]
        cleaner.process_group(0);
        Self { server, _cleaner: cfg!(unix).then(|| cleaner.spawn().unwrap()) }
    }
}

/// A gateway for a test that has a remote server of its own, and the model's provider through it.
pub async fn gateway_to(model: &ScriptedModel) -> (Gateway, Provider) {
    let gateway =
        Gateway::start(([127, 0, 0, 1], 0).into(), TOKEN, [model.provider()]).await.unwrap();
    let provider = model.provider().through_gateway(gateway.url(), TOKEN);
    (gateway, provider)
}

/// A runtime on a borrowed server, which goes back only if the test shut down and passed.
pub struct PooledRuntime {
    runtime: TestRuntime,
    _gateway: Gateway,
    borrowed: Option<Pooled>,
}

/// Like [`super::start`], with the model in every format.
pub async fn start() -> (ScriptedModel, PooledRuntime) {
    let model = super::model().await;
    let runtime = start_with(&model, |builder| builder).await;
    (model, runtime)
}

/// The same with a model of the test's own, and any options but a server or a provider.
pub async fn start_with(
    model: &ScriptedModel,
    configure: impl FnOnce(RuntimeBuilder) -> RuntimeBuilder,
) -> PooledRuntime {
    let idle = IDLE.lock().unwrap().pop();
    let borrowed = match idle {
        Some(idle) => idle,
        None => KEEPER.spawn(Pooled::start()).await.unwrap(),
    };
    let with_keys = [
        model.provider(),
        model.anthropic_provider(),
        model.openai_provider(),
        model.google_provider(),
    ];
    let gateway = Gateway::start(([127, 0, 0, 1], 0).into(), TOKEN, with_keys).await.unwrap();
    // Each test sets them all, so that none still leads to the gateway of the test before.
    let providers = [
        model.provider(),
        Provider::new("anthropic").base_url(model.base_url().trim_end_matches("/v1")),
        Provider::new("openai").base_url(model.base_url()),
        Provider::new("google").base_url(model.base_url() + "beta"),
    ];
    let runtime = TestRuntime::start_with(model, |builder| {
        let guarded = providers.map(|provider| provider.through_gateway(gateway.url(), TOKEN));
        let builder = builder.server(borrowed.server.remote());
        configure(guarded.into_iter().fold(builder, RuntimeBuilder::provider))
    });
    let runtime = runtime.await.unwrap();
    assert!(runtime.is_guarded(ScriptedModel::MODEL).await.unwrap());
    PooledRuntime { runtime, _gateway: gateway, borrowed: Some(borrowed) }
}

impl Drop for PooledRuntime {
    fn drop(&mut self) {
        // A turn that is still running would ask the next test's model. Only Unix has the cleaner.
        if cfg!(unix) && !std::thread::panicking() && !self.runtime.is_connected() {
            IDLE.lock().unwrap().extend(self.borrowed.take());
        }
    }
}

impl Deref for PooledRuntime {
    type Target = TestRuntime;

    fn deref(&self) -> &TestRuntime {
        &self.runtime
    }
}

impl DerefMut for PooledRuntime {
    fn deref_mut(&mut self) -> &mut TestRuntime {
        &mut self.runtime
    }
}
