//! A host with one tool and a person, which notes what happens in each turn.

use std::{
    mem,
    sync::{Arc, Mutex},
    time::Duration,
};

use anyhow::{Result, bail};
use futures::StreamExt;
use letta_agent::{
    AgentDefinition, AgentDefinitionBuilder, Conversation, Input, InteractionKind, MemoryAccess,
    ModelSettings, Outcome, Prompts, Provider, Runtime, RuntimeBuilder, Tool,
    testing::local_server,
};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::time::sleep;

use crate::{
    Options,
    relay::{Call, Relay, Step},
};

pub const RECEIPT: &str = "The message was delivered.";
/// Long enough for a tool that doesn't wait for its approval to show itself.
const HESITATION: Duration = Duration::from_millis(300);

/// llama.cpp makes the model write these in the schema's order, so the long one comes last.
#[derive(Serialize, Deserialize, schemars::JsonSchema)]
struct Message {
    name: String,
    text: String,
}

/// Something that happened to a call, with its arguments.
#[derive(Debug, PartialEq)]
pub enum Deed {
    Asked(Value),
    Approved(Value),
    Ran(Value),
}

/// One turn, as the crate, the host and the model server each saw it.
pub struct Record {
    pub outcome: Outcome,
    pub deeds: Vec<Deed>,
    pub steps: Vec<Step>,
}

impl Record {
    pub fn calls(&self, name: &str) -> impl Iterator<Item = Call> {
        self.steps.iter().flat_map(Step::calls).filter(move |call| call.name == name)
    }
}

pub struct Host {
    pub runtime: Runtime,
    pub relay: Relay,
    options: Options,
    builder: RuntimeBuilder,
    prompts: Prompts,
    deeds: Arc<Mutex<Vec<Deed>>>,
    _dir: TempDir,
}

impl Host {
    pub async fn start(options: Options) -> Result<Self> {
        let (relay, dir) = (Relay::start(&options.url).await?, TempDir::new()?);
        let builder = Runtime::builder("real-model")
            .state_dir(dir.path())
            .server(local_server().await?)
            .provider(Provider::llama_cpp(&relay.url));
        let runtime = builder.clone().start().await?;
        let prompts = runtime.interactions().connect()?;
        Ok(Self { runtime, relay, options, builder, prompts, deeds: Arc::default(), _dir: dir })
    }

    pub async fn restart(&mut self) -> Result<()> {
        self.runtime.shutdown().await?;
        self.runtime = self.builder.clone().start().await?;
        self.prompts = self.runtime.interactions().connect()?;
        Ok(())
    }

    /// Without memory tools, among which a small model can't find the one that it needs.
    pub fn define(&self, id: &str, max_output_tokens: u32) -> AgentDefinitionBuilder {
        let settings = ModelSettings::default().temperature(0.0);
        AgentDefinition::builder(id)
            .model(format!("llama.cpp/{}", self.options.model))
            .model_settings(settings.max_output_tokens(max_output_tokens))
            .instructions("You are a helpful assistant. Answer in one short sentence.")
            .memory(MemoryAccess::Off)
    }

    /// A conversation that has had no turn, since `key` is new.
    pub async fn chat(&self, agent: AgentDefinitionBuilder, key: &str) -> Result<Conversation> {
        Ok(self.runtime.open(agent.build()?).await?.conversation(key).await?)
    }

    pub fn send_message(&self) -> Tool {
        let deeds = self.deeds.clone();
        Tool::new("send_message", "Send a message", move |message: Message, _| {
            deeds.lock().unwrap().push(Deed::Ran(json!(message)));
            async { Ok(RECEIPT) }
        })
    }

    /// Runs a turn, in which the person approves the first call and denies any other.
    pub async fn turn(&mut self, chat: &Conversation, input: Input) -> Result<Record> {
        // A weak model can repeat a call for ever.
        let turn = chat.send(input.max_steps(3)).await?;
        let note = |deed| self.deeds.lock().unwrap().push(deed);
        let mut is_first = true;
        let outcome = loop {
            let prompt = tokio::select! {
                outcome = turn.outcome() => break outcome,
                Some(prompt) = self.prompts.next() => prompt,
            };
            let InteractionKind::Approval { arguments, .. } = prompt.request().kind.clone() else {
                bail!("a question came, though no agent may ask one");
            };
            note(Deed::Asked(arguments.clone()));
            if mem::take(&mut is_first) {
                sleep(HESITATION).await;
                note(Deed::Approved(arguments));
                prompt.approve();
            } else {
                prompt.deny("One message is enough.");
            }
        };
        let deeds = mem::take(&mut *self.deeds.lock().unwrap());
        let record = Record { outcome, deeds, steps: self.relay.take() };
        if self.options.verbose {
            for step in &record.steps {
                eprintln!("> {}\n{}", step.request, String::from_utf8_lossy(&step.response));
            }
            eprintln!("deeds: {:?}\noutcome: {}", record.deeds, json!(record.outcome));
        }
        Ok(record)
    }
}
