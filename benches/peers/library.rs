//! The crate, with its default stores. Every turn has a key.

use anyhow::{Result, ensure};
use futures::{StreamExt, future::try_join_all};
use letta_agent::{
    Agent, AgentDefinition, Conversation, Event, Input, MemoryAccess, Permission, Runtime, Server,
    Status, Tool, testing::ScriptedModel,
};
use serde_json::Value;

use crate::{
    job::{Conversations, Done, Job, TOOL, TOOL_DESCRIPTION, tool_schema},
    support::measure,
};

/// The one agent that all three clients talk to. Memory tools would be the crate's alone.
pub fn definition() -> Result<AgentDefinition> {
    let tool = Tool::with_schema(TOOL, TOOL_DESCRIPTION, tool_schema(), |_: Value, _| async {
        Ok("shipped")
    });
    let builder = AgentDefinition::builder("peers").model(ScriptedModel::MODEL);
    let builder = builder.instructions("You help customers.").memory(MemoryAccess::Off);
    Ok(builder.tool(tool, Permission::Allow).build()?)
}

pub async fn run(job: &Job) -> Result<Done> {
    let definition = definition()?;
    let (runtime, cost, first) = match &job.conversations {
        Conversations::New(count) => {
            let (runtime, agent) = connect(job, definition).await?;
            let mut chats = Vec::new();
            for index in 0..*count {
                chats.push(agent.conversation(format!("{}-{index}", job.name)).await?);
            }
            let (_, cost) = measure(try_join_all(chats.iter().map(|chat| talk(job, chat)))).await?;
            (runtime, cost, chats[0].key().to_owned())
        }
        Conversations::Existing(key) => {
            let (runtime, cost) = measure(async {
                let (runtime, agent) = connect(job, definition).await?;
                talk(job, &agent.conversation(key).await?).await.map(|()| runtime)
            })
            .await?;
            (runtime, cost, key.clone())
        }
    };
    runtime.shutdown().await?;
    Done::new(cost, first)
}

async fn connect(job: &Job, definition: AgentDefinition) -> Result<(Runtime, Agent)> {
    let server = Server::remote(&job.url).token(&job.token);
    let runtime =
        Runtime::builder("peers").state_dir(&job.state_dir).server(server).start().await?;
    let agent = runtime.open(definition).await?;
    Ok((runtime, agent))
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
