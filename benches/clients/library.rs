//! The crate, with its default stores. Every turn has a key.

use anyhow::{Result, ensure};
use futures::{StreamExt, future::try_join_all};
use letta_agent::{
    Agent, AgentDefinition, Conversation, Event, Input, MemoryAccess, Permission, Provider,
    Runtime, Server, Status, Tool,
    testing::{ScriptedModel, local_server},
};
use serde_json::Value;

use super::{
    job::{Conversations, Done, Job, Setup, TOOL, TOOL_DESCRIPTION, tool_schema},
    worker::Jobs,
};
use crate::support::measure;

/// The agent that all three clients talk to. Memory tools would be the crate's alone.
pub fn definition() -> Result<AgentDefinition> {
    let tool = Tool::with_schema(TOOL, TOOL_DESCRIPTION, tool_schema(), |_: Value, _| async {
        Ok("shipped")
    });
    let builder = AgentDefinition::builder("peers").model(ScriptedModel::MODEL);
    let builder = builder.instructions("You help customers.").memory(MemoryAccess::Off);
    Ok(builder.tool(tool, Permission::Allow).build()?)
}

pub async fn serve(setup: Setup, jobs: &mut Jobs) -> Result<()> {
    let mut host = Host { setup, definition: definition()?, runtime: None, agents: Vec::new() };
    while let Some(job) = jobs.next().await {
        jobs.answer(&host.run(&job?).await?)?;
    }
    if let Some(runtime) = host.runtime {
        runtime.shutdown().await?;
    }
    Ok(())
}

struct Host {
    setup: Setup,
    definition: AgentDefinition,
    runtime: Option<Runtime>,
    agents: Vec<Agent>,
}

impl Host {
    async fn run(&mut self, job: &Job) -> Result<Done> {
        match &job.conversations {
            Conversations::New(count) => {
                let mut chats = Vec::new();
                for (index, agent) in (0..*count).zip(self.agents().await?.iter().cycle()) {
                    chats.push(agent.conversation(format!("{}-{index}", job.name)).await?);
                }
                let talks = try_join_all(chats.iter().map(|chat| talk(job, chat)));
                Done::new(measure(talks).await?.1, chats[0].key().to_owned())
            }
            Conversations::Existing(key) => {
                let work =
                    async { talk(job, &self.agents().await?[0].conversation(key).await?).await };
                Done::new(measure(work).await?.1, key.clone())
            }
        }
    }

    /// Starts the runtime at the first call.
    async fn agents(&mut self) -> Result<&[Agent]> {
        if self.runtime.is_some() {
            return Ok(&self.agents);
        }
        let builder = Runtime::builder("peers");
        match &self.setup {
            Setup::Remote(remote) => {
                let server = Server::remote(&remote.url).without_gateway().token(&remote.token);
                let runtime = builder.state_dir(&remote.state_dir).server(server).start().await?;
                self.agents.push(self.runtime.insert(runtime).open(self.definition.clone()).await?);
            }
            Setup::Private { state_dir, model_url, servers, agents } => {
                let server = local_server().await?;
                let builder = (builder.state_dir(state_dir).server(server.clone()))
                    .provider(Provider::openai_compatible(model_url));
                let builder = (1..*servers)
                    .fold(builder, |builder, n| builder.add_server(n.to_string(), server.clone()));
                let runtime = self.runtime.insert(builder.start().await?);
                ensure!(runtime.is_guarded(ScriptedModel::MODEL).await?, "the gateway is off");
                for tenant in 0..*agents {
                    let agent = runtime.open_for(self.definition.clone(), tenant.to_string());
                    self.agents.push(agent.await?);
                }
            }
        }
        Ok(&self.agents)
    }
}

async fn talk(job: &Job, chat: &Conversation) -> Result<()> {
    for index in 0..job.turns {
        let input = Input::text(&job.prompt).key(format!("{}-{index}", job.name));
        let mut turn = chat.send(input).await?;
        let mut reply = String::new();
        while let Some(event) = turn.next().await {
            if let Event::Text { text, .. } = event {
                reply.push_str(&text);
            }
        }
        let outcome = turn.outcome().await;
        ensure!(outcome.status == Status::Completed, "a turn failed: {:?}", outcome.error);
        ensure!(reply.len() == job.reply_length, "a reply has {} bytes", reply.len());
    }
    Ok(())
}
