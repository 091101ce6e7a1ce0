//! A terminal chat with an agent that remembers. Type /help in it.

mod commands;
mod demo;
#[cfg(feature = "mcp")]
mod mcp;
#[path = "../support/mod.rs"]
mod support;
mod terminal;

use clap::Parser;
use futures::StreamExt;
use letta_agent::{
    Agent, AgentDefinition, AgentDefinitionBuilder, Answer, Conversation, Image, Input,
    InteractionKind, Permission, Prompt, Prompts, Runtime, Status, Tool, ToolError, Turn,
};
use tokio::io::AsyncReadExt;

use crate::terminal::{Terminal, Typed};

#[derive(Parser)]
#[command(about = "A terminal chat with a persistent Letta agent")]
struct Options {
    /// The conversation to resume or start.
    #[arg(long, default_value = "main")]
    conversation: String,
    /// An `mcpServers` JSON file, whose servers' tools the agent gets. Needs `--features mcp`.
    #[arg(long, value_name = "FILE")]
    mcp_config: Option<std::path::PathBuf>,
    #[command(flatten)]
    model: support::ModelOptions,
}

#[derive(serde::Deserialize, schemars::JsonSchema)]
struct ReadFile {
    /// The path of a text file on the user's machine.
    path: String,
}

fn assistant() -> AgentDefinitionBuilder {
    let clock = Tool::new("clock", "The date and time now, in UTC", |(), _| async {
        Ok(jiff::Timestamp::now().strftime("%A %F %R UTC").to_string())
    });
    let read_text =
        Tool::new("read_text", "Read the start of a text file", |args: ReadFile, _| async move {
            let tell = |error: std::io::Error| ToolError::for_model(error.to_string());
            let file =
                tokio::fs::File::open(commands::pasted_path(&args.path)).await.map_err(tell)?;
            let mut start = Vec::new();
            file.take(30_000).read_to_end(&mut start).await.map_err(tell)?;
            Ok(String::from_utf8_lossy(&start).into_owned())
        });
    AgentDefinition::builder("assistant").resume_after_crash()
        .instructions("You are a helpful assistant in a terminal. Be brief, and remember what you learn of the user.")
        .tool(clock.idempotent(), Permission::Allow)
        .tool(read_text.idempotent(), Permission::Ask)
        .ask_user()
}

struct Session {
    agent: Agent,
    chat: Conversation,
    /// To go with the next message.
    images: Vec<Image>,
    terminal: Terminal,
    prompts: Prompts,
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let options = Options::parse();
    let assistant = match &options.mcp_config {
        None => assistant(),
        #[cfg(feature = "mcp")]
        Some(config) => mcp::add_tools(assistant(), config).await?,
        #[cfg(not(feature = "mcp"))]
        Some(_) => anyhow::bail!("--mcp-config needs a build with `--features mcp`"),
    };
    let setup = options.model.start(Runtime::builder("letta-agent-chat"), demo::reply).await?;
    let result = async {
        let agent =
            setup.runtime.open(assistant.model(&setup.model).share_memory().build()?).await?;
        let chat = agent.conversation(&options.conversation).await?;
        let prompts = setup.runtime.interactions().connect()?;
        let mut session =
            Session { agent, chat, images: Vec::new(), terminal: Terminal::new(), prompts };
        session.show_conversation(commands::TAIL).await?;
        if setup.demo.is_some() {
            session.terminal.note(demo::SUGGESTIONS);
        }
        session.run().await;
        anyhow::Ok(())
    };
    let result = result.await;
    setup.runtime.shutdown().await?;
    result
}

impl Session {
    async fn run(&mut self) {
        self.terminal.note("/help lists the commands. Ctrl-C cancels a turn, and Ctrl-D quits.");
        while let Typed::Line(line) = self.terminal.read("you> ").await {
            let result = match line.trim() {
                "" => Ok(()),
                "/quit" | "/exit" => return,
                line if commands::is_command(line) => self.command(line).await,
                line => self.send(line).await,
            };
            if let Err(error) = result {
                self.terminal.note(&format!("error: {error}"));
            }
        }
    }

    async fn send(&mut self, text: &str) -> anyhow::Result<()> {
        let input = self.images.drain(..).fold(Input::text(text), Input::with_image);
        let mut turn = self.chat.send(input).await?;
        loop {
            tokio::select! {
                biased;
                () = self.terminal.interrupted() => drop(turn.cancel()),
                event = turn.next() => match event {
                    Some(event) => self.terminal.show_event(&event),
                    None => break,
                },
                Some(prompt) = self.prompts.next() => self.ask(prompt, &turn).await,
            }
        }
        let outcome = turn.outcome().await;
        self.terminal.end_line();
        match outcome.status {
            Status::Cancelled => self.terminal.note("cancelled"),
            _ => drop(outcome.into_result()?),
        }
        Ok(())
    }

    async fn ask(&mut self, prompt: Prompt, turn: &Turn) {
        let request = prompt.request().clone();
        self.terminal.say(&request.text);
        let label = match &request.kind {
            InteractionKind::Question { options, multi_select, .. } => {
                for (index, choice) in options.iter().enumerate() {
                    self.terminal.say(&format!("  {}. {}", index + 1, choice.label));
                }
                if *multi_select { "answer (several numbers are fine)> " } else { "answer> " }
            }
            _ => "approve? [y/N] ",
        };
        loop {
            let typed = tokio::select! {
                typed = self.terminal.read(label) => typed,
                () = prompt.withdrawn() => return,
            };
            let line = match typed {
                Typed::Line(line) => line.trim().to_owned(),
                Typed::Interrupt => return drop(turn.cancel().await),
                Typed::End => return,
            };
            let InteractionKind::Question { options, .. } = &request.kind else {
                match line.to_lowercase().as_str() {
                    "y" | "yes" => prompt.approve(),
                    "" | "n" | "no" => prompt.deny(""),
                    _ => prompt.deny(line),
                };
                return;
            };
            let pick =
                |word: &str| Some(&options.get(word.parse::<usize>().ok()?.checked_sub(1)?)?.id);
            let picked: Option<Vec<_>> =
                line.split([' ', ',']).filter(|word| !word.is_empty()).map(pick).collect();
            let by_label = options.iter().find(|choice| choice.label.eq_ignore_ascii_case(&line));
            let picked = picked.or(by_label.map(|choice| vec![&choice.id]));
            match prompt.answer(picked.map_or_else(|| Answer::text(&line), Answer::options)) {
                Ok(()) => return,
                Err(error) => self.terminal.note(&error.to_string()),
            }
        }
    }
}
