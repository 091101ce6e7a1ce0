//! The three clients that the benchmarks compare, each in a process of its own.
#![allow(dead_code)]

mod floor;
pub mod job;
pub mod library;
pub mod worker;

use std::{
    env,
    path::{Path, PathBuf},
    process::Stdio,
    sync::atomic::{AtomicUsize, Ordering},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use letta_agent::{
    Runtime,
    testing::{Reply, ScriptedModel, TestServer, letta_executable},
};
use serde::Serialize;
use serde_json::json;
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines},
    process::{Child, ChildStdout, Command},
    time::timeout,
};

use self::job::{Conversations, Done, Job, Remote, Setup, TOOL, TOOL_DESCRIPTION, tool_schema};

pub const DELTA: &str = "word ";
const JOB_LIMIT: Duration = Duration::from_secs(600);

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Client {
    Crate,
    Official,
    Floor,
}

impl Client {
    pub const ALL: [Self; 3] = [Self::Crate, Self::Official, Self::Floor];

    pub fn name(self) -> &'static str {
        match self {
            Self::Crate => "crate",
            Self::Official => "official",
            Self::Floor => "floor",
        }
    }

    async fn command(self) -> Result<Command> {
        let mut command;
        if self == Self::Official {
            let (node, package) = find_package(&letta_executable().await?)?;
            command = Command::new(node);
            command.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/benches/clients/official.mjs"));
            // Node would spend time and memory on options and certificates named there.
            command.arg(package).env_clear();
        } else {
            command = Command::new(env::current_exe()?);
            command.arg(self.name());
        }
        Ok(command)
    }
}

/// A model that takes the prompt for the number of deltas to reply with.
pub async fn model() -> Result<ScriptedModel> {
    let model = ScriptedModel::start(|request| match request.user_text().parse() {
        Ok(deltas) => (0..deltas).fold(Reply::new(), |reply, _: u32| reply.and_text(DELTA)),
        Err(_) => Reply::error(400, "the prompt is not a number"),
    });
    Ok(model.await?)
}

/// Gives the server its model and its agent, which the crate's records in `state_dir` then name.
pub async fn set_up(server: &TestServer, model: &ScriptedModel, state_dir: &Path) -> Result<Setup> {
    let builder = Runtime::builder("peers").state_dir(state_dir);
    let runtime = builder
        .server(server.remote().without_gateway())
        .provider(model.provider())
        .start()
        .await?;
    let agent_id = runtime.open(library::definition()?).await?.letta_id().to_owned();
    let info = runtime.request(json!({"type": "app_server_info"})).await?;
    let is_pinned = info["letta_code_version"] == letta_agent::LETTA_VERSION;
    runtime.shutdown().await?;
    let tool = json!({
        "name": TOOL,
        "description": TOOL_DESCRIPTION,
        "parameters": tool_schema(),
        "auto_background": false,
        "timeout_ms": 300_000,
    });
    Ok(Setup::Remote(Box::new(Remote {
        url: server.url().to_owned(),
        token: server.token().to_owned(),
        state_dir: state_dir.to_owned(),
        start: json!({
            "agent_id": agent_id,
            "mode": "strict",
            "skill_sources": [],
            "recover_approvals": false,
            "force_device_status": false,
            "wait_for_replay": true,
            "external_tools": [{"tools": [tool]}],
        }),
        payload: json!({
            "kind": "create_message",
            "exclude_interactive_tools": true,
            "client_toolset": {"base": "none", "include": []},
            "client_tool_allowlist": [TOOL],
        }),
        agent_id,
        id_field: if is_pinned { "otid" } else { "client_message_id" }.to_owned(),
        ledgers: server.dir().join("letta/.letta/state"),
    })))
}

/// A running client. It connects for its first job, and stays connected.
pub struct Process {
    client: Client,
    model: ScriptedModel,
    child: Child,
    answers: Lines<BufReader<ChildStdout>>,
    /// Those of a remote server.
    ledgers: Option<PathBuf>,
}

impl Process {
    pub async fn start(client: Client, setup: &Setup, model: &ScriptedModel) -> Result<Self> {
        let mut command = client.command().await?;
        let mut child =
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).kill_on_drop(true).spawn()?;
        let answers = BufReader::new(child.stdout.take().context("no stdout")?).lines();
        let ledgers = match setup {
            Setup::Remote(remote) => Some(remote.ledgers.clone()),
            Setup::Private { .. } => None,
        };
        let mut process = Self { client, model: model.clone(), child, answers, ledgers };
        process.tell(setup).await.map(|()| process)
    }

    pub fn pid(&self) -> Result<u32> {
        self.child.id().context("the client has ended")
    }

    /// Runs `turns` turns in each of the conversations, with `deltas` deltas in each reply.
    pub async fn run(
        &mut self,
        conversations: Conversations,
        turns: usize,
        deltas: usize,
    ) -> Result<Done> {
        static JOBS: AtomicUsize = AtomicUsize::new(0);
        let job = Job {
            name: format!("job-{}", JOBS.fetch_add(1, Ordering::Relaxed)),
            conversations,
            turns,
            prompt: deltas.to_string(),
            reply_length: deltas * DELTA.len(),
        };
        // The crate keeps a private server's ledger short, and must not win by that alone.
        for folder in self.ledgers.iter().flat_map(|dir| dir.read_dir()).flatten() {
            let _ = std::fs::remove_file(folder?.path().join("input-dispositions-v2.json"));
        }
        self.tell(&job).await?;
        let (name, answer) = (self.client.name(), timeout(JOB_LIMIT, self.answers.next_line()));
        let answer = answer.await??.with_context(|| format!("the client `{name}` failed"))?;
        self.check_work(&job).with_context(|| format!("`{name}` did other work"))?;
        Ok(serde_json::from_str(&answer)?)
    }

    pub async fn stop(mut self) -> Result<()> {
        // Waiting closes its input.
        let status = timeout(JOB_LIMIT, self.child.wait()).await??;
        ensure!(status.success(), "the client `{}` failed", self.client.name());
        Ok(())
    }

    async fn tell(&mut self, what: &impl Serialize) -> Result<()> {
        let line = serde_json::to_string(what)? + "\n";
        Ok(self.child.stdin.as_mut().context("no stdin")?.write_all(line.as_bytes()).await?)
    }

    /// The model's log is the witness that each client had Letta do the same work.
    fn check_work(&self, job: &Job) -> Result<()> {
        let conversations = match job.conversations {
            Conversations::New(count) => count,
            Conversations::Existing(_) => 1,
        };
        let requests = self.model.take_requests();
        ensure!(requests.len() == conversations * job.turns, "{} requests", requests.len());
        for request in requests {
            ensure!(request.tool_names() == [TOOL], "the tools {:?}", request.tool_names());
        }
        Ok(())
    }
}

/// Node and Letta's package, of an executable that pip, uv, npm or `scripts/install-letta` made.
fn find_package(executable: &Path) -> Result<(PathBuf, PathBuf)> {
    let executable = executable.canonicalize()?;
    let lib = executable.ancestors().nth(2).context("Letta is in no environment")?.join("lib");
    let pythons = lib.read_dir().into_iter().flatten().flatten();
    let mut payloads = pythons.map(|dir| dir.path().join("site-packages/letta_code/_payload"));
    if let Some(payload) = payloads.find(|dir| dir.is_dir()) {
        return Ok((payload.join("bin/node"), payload.join("app")));
    }
    let mut packages =
        executable.ancestors().map(|dir| dir.join("node_modules/@letta-ai/letta-code"));
    let package = packages.find(|dir| dir.is_dir()).with_context(|| {
        format!("no package holds {}; install Letta with pip, uv or npm", executable.display())
    })?;
    let path = env::var_os("PATH").unwrap_or_default();
    let mut nodes = (executable.parent().map(Path::to_owned).into_iter())
        .chain(env::split_paths(&path))
        .map(|dir| dir.join("node"));
    Ok((nodes.find(|node| node.is_file()).context("there is no `node` on PATH")?, package))
}
