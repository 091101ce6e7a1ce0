//! One Letta, one scripted model and one agent, and the clients' processes that use them.

use std::{
    env,
    path::{Path, PathBuf},
    process::Stdio,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use letta_agent::{
    Runtime,
    testing::{Reply, ScriptedModel, TestServer, letta_executable},
};
use serde_json::json;
use tempfile::TempDir;
use tokio::{io::AsyncWriteExt, process::Command, time::timeout};

use crate::{
    Client,
    job::{Conversations, Done, Job, TOOL, TOOL_DESCRIPTION, tool_schema},
    library, support,
};

const WARM_UP_TURNS: usize = 20;
const DELTA: &str = "word ";
const JOB_LIMIT: Duration = Duration::from_secs(600);

pub struct Stage {
    server: TestServer,
    model: ScriptedModel,
    state_dir: TempDir,
    agent_id: String,
    /// The directory of the installed package that holds `app` and `bin`.
    payload_dir: PathBuf,
    jobs: usize,
}

impl Stage {
    pub async fn start() -> Result<Self> {
        // The prompt is the number of deltas to reply with.
        let model = ScriptedModel::start(|request| match request.user_text().parse() {
            Ok(deltas) => (0..deltas).fold(Reply::new(), |reply, _: u32| reply.and_text(DELTA)),
            Err(_) => Reply::error(400, "the prompt is not a number"),
        })
        .await?;
        let (server, state_dir) = (TestServer::start().await?, support::dir_on_disk()?);
        let builder = Runtime::builder("peers").state_dir(state_dir.path());
        let runtime = builder.server(server.remote()).provider(model.provider()).start().await?;
        let agent_id = runtime.open(library::definition()?).await?.letta_id().to_owned();
        runtime.shutdown().await?;
        let payload_dir = find_payload(&letta_executable().await?)?;
        Ok(Self { server, model, state_dir, agent_id, payload_dir, jobs: 0 })
    }

    /// Notes how Letta's home is now, for [`rewind`](Self::rewind).
    pub async fn mark(&mut self) -> Result<()> {
        self.server.kill().await;
        copy(&self.server.dir().join("letta"), &self.server.dir().join("mark")).await?;
        Ok(self.server.restart().await?)
    }

    /// Takes Letta back to the mark and warms it up. It gets slower as inputs pile up, which would
    /// count against whichever client came later.
    pub async fn rewind(&mut self) -> Result<()> {
        self.server.kill().await;
        let home = self.server.dir().join("letta");
        tokio::fs::remove_dir_all(&home).await?;
        copy(&self.server.dir().join("mark"), &home).await?;
        self.server.restart().await?;
        self.run(Client::Crate, Conversations::New(1), WARM_UP_TURNS, 1).await.map(drop)
    }

    /// Has a new process of `client` run `turns` turns in each of the conversations.
    pub async fn run(
        &mut self,
        client: Client,
        conversations: Conversations,
        turns: usize,
        deltas: usize,
    ) -> Result<Done> {
        let job = self.job(conversations, turns, deltas);
        let mut command = self.command(client)?;
        let mut child =
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).kill_on_drop(true).spawn()?;
        child.stdin.take().context("no stdin")?.write_all(&serde_json::to_vec(&job)?).await?;
        let output = timeout(JOB_LIMIT, child.wait_with_output()).await??;
        ensure!(output.status.success(), "the client `{}` failed", client.name());
        self.check_work(&job).with_context(|| format!("`{}` did other work", client.name()))?;
        Ok(serde_json::from_slice(&output.stdout)?)
    }

    fn job(&mut self, conversations: Conversations, turns: usize, deltas: usize) -> Job {
        self.jobs += 1;
        let prompt = deltas.to_string();
        let tool = json!({
            "name": TOOL,
            "description": TOOL_DESCRIPTION,
            "parameters": tool_schema(),
            "auto_background": false,
            "timeout_ms": 300_000,
        });
        Job {
            url: self.server.url().to_owned(),
            token: self.server.token().to_owned(),
            state_dir: self.state_dir.path().to_owned(),
            agent_id: self.agent_id.clone(),
            name: format!("job-{}", self.jobs),
            conversations,
            turns,
            reply_length: deltas * DELTA.len(),
            start: json!({
                "agent_id": self.agent_id,
                "mode": "strict",
                "skill_sources": [],
                "recover_approvals": false,
                "force_device_status": false,
                "wait_for_replay": true,
                "external_tools": [{"tools": [tool]}],
            }),
            payload: json!({
                "kind": "create_message",
                "messages": [{"role": "user", "content": [{"type": "text", "text": prompt}]}],
                "exclude_interactive_tools": true,
                "client_toolset": {"base": "none", "include": []},
                "client_tool_allowlist": [TOOL],
            }),
            prompt,
        }
    }

    fn command(&self, client: Client) -> Result<Command> {
        let mut command;
        if client == Client::Official {
            command = Command::new(self.payload_dir.join("bin/node"));
            command.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/benches/peers/official.mjs"));
            // Node would spend time and memory on options and certificates named there.
            command.arg(self.payload_dir.join("app")).env_clear();
        } else {
            command = Command::new(env::current_exe()?);
            command.arg(client.name());
        }
        Ok(command)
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

async fn copy(from: &Path, to: &Path) -> Result<()> {
    let copied = Command::new("cp").arg("-a").args([from, to]).status().await?;
    ensure!(copied.success(), "can't copy {}", from.display());
    Ok(())
}

/// The executable is `bin/letta` of a Python environment that holds the package.
fn find_payload(executable: &Path) -> Result<PathBuf> {
    let executable = executable.canonicalize()?;
    let lib = executable.ancestors().nth(2).context("Letta is in no environment")?.join("lib");
    let pythons = lib.read_dir().into_iter().flatten().flatten();
    let mut payloads = pythons.map(|dir| dir.path().join("site-packages/letta_code/_payload"));
    payloads.find(|dir| dir.is_dir()).with_context(|| {
        format!("{} holds no `letta_code`; use a Letta installed by pip or uv", lib.display())
    })
}
