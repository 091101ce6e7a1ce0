//! An assistant for several users. It recalls across a user's conversations, has a handbook, keeps its
//! notes by dreaming and can say why it believes them.
//!
//! ```text
//! cargo run --example assistant -- --user ada say "I like oolong. Marek fixed my boiler."
//! cargo run --example assistant -- --user ada say --conversation later "Who fixed the boiler?"
//! cargo run --example assistant -- --user ada why
//! cargo run --example assistant -- --user ada export exports/ada
//! cargo run --example assistant -- --user ada erase
//! cargo run --example assistant -- console
//! ```

#[path = "../support/console.rs"]
mod console;
#[path = "../support/mod.rs"]
mod support;

use std::{path::PathBuf, time::Duration};

use clap::{Parser, Subcommand};
use letta_agent::{
    Agent, AgentDefinition, Author, Budget, Dreaming, NewTurn, Runtime, Start, TurnCause, sanitize,
    testing::{ModelRequest, Reply},
};
use serde_json::{Value, json};

const ID: &str = "assistant";
const HANDBOOK: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/assistant/handbook");

#[derive(Parser)]
#[command(about = "An assistant that remembers each of its users")]
struct Options {
    /// Who it is about. Each user has an agent, and so a memory, of their own.
    #[arg(long, global = true, default_value = "ada")]
    user: String,
    /// A folder of Markdown for all users. Its top-level files are always shown to the model.
    #[arg(long, global = true, default_value = HANDBOOK)]
    handbook: PathBuf,
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    model: support::ModelOptions,
}

#[derive(Subcommand)]
enum Command {
    /// Send a message.
    Say {
        #[arg(long, default_value = "main")]
        conversation: String,
        message: String,
    },
    /// Show the latest changes of the notes, with the words that each rests on.
    Why,
    /// Write all that is known of the user into a new folder.
    Export { folder: PathBuf },
    /// Erase all that is known of the user.
    Erase,
    /// Serve the operator's console on loopback, until Ctrl-C.
    Console {
        #[arg(long, default_value_t = 8701)]
        port: u16,
    },
}

fn assistant(model: &str) -> letta_agent::Result<AgentDefinition> {
    AgentDefinition::builder(ID)
        .model(model)
        .instructions("You help the residents of a building.")
        .recall(3)
        // A real host would dream less often, such as every 25 steps.
        .dreaming(Dreaming::EverySteps(1))
        .before_turn(|turn: NewTurn| async move {
            Ok(match turn.cause {
                TurnCause::Dream => Start::new().budget(Budget::daily("dreams", 1_000_000, "UTC")?),
                _ => Start::new(),
            })
        })
        .build()
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let options = Options::parse();
    let builder =
        Runtime::builder("letta-agent-assistant").keep_requests(Duration::from_secs(3_600));
    let setup = options.model.start(builder, script).await?;
    let result = run(&setup.runtime, assistant(&setup.model)?, options).await;
    setup.runtime.shutdown().await?;
    result
}

async fn run(
    runtime: &Runtime,
    assistant: AgentDefinition,
    options: Options,
) -> anyhow::Result<()> {
    let Options { user, handbook, command, .. } = options;
    match command {
        Command::Say { conversation, message } => {
            runtime.sync_knowledge(ID, handbook).await?;
            let chat = runtime.open_for(assistant, &user).await?.conversation(conversation).await?;
            println!("{}", sanitize(&chat.send(message).await?.text().await?));
            // A service needn't wait. A dream that a shutdown cuts off goes on at the next start.
            let _ = tokio::time::timeout(Duration::from_secs(60), until_idle(runtime)).await;
        }
        Command::Why => match runtime.open_existing(assistant, Some(&user)).await? {
            Some(agent) => explain(&agent).await?,
            None => println!("Nothing is known of {user}."),
        },
        Command::Export { folder } => runtime.export(&user, folder).await?,
        Command::Erase => println!("Erased: {:?}", runtime.erase_tenant(&user).await?.agents),
        Command::Console { port } => {
            println!("Open {}", console::serve(runtime, assistant, port).await?);
            tokio::signal::ctrl_c().await?;
        }
    }
    Ok(())
}

async fn until_idle(runtime: &Runtime) -> letta_agent::Result<()> {
    while !runtime.open_work(None, 1).await?.items.is_empty() {
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    Ok(())
}

async fn explain(agent: &Agent) -> letta_agent::Result<()> {
    for change in agent.memory().changes(20).await? {
        let (conversation, turns) = match change.author {
            Author::Dream { conversation, turns, .. } => (conversation, turns),
            Author::Turn { conversation, turn, .. } => (conversation, vec![turn]),
            _ => continue,
        };
        let note = agent.memory().read_version(change.version).await?;
        println!(
            "{}:\n{}",
            sanitize(&change.path),
            sanitize(note.as_deref().unwrap_or("(deleted)"))
        );
        let Some(chat) = agent.find_conversation(&conversation).await? else { continue };
        for turn in chat.transcript().await?.unwrap_or_default().turns {
            if let Some(said) =
                turn.messages.first().filter(|_| turns.contains(&turn.key.unwrap_or(turn.id)))
            {
                println!("because in {conversation:?} they said: {}", sanitize(&said.text()));
            }
        }
    }
    Ok(())
}

/// It notes what follows "I like", and answers a question with the best hit.
fn script(request: &ModelRequest) -> Reply {
    let notes = request.reminders();
    let dreamt = notes.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
    let liked = dreamt.filter(|line| line["from"] == "user").find_map(|line| {
        Some(line["text"].as_str()?.split_once("I like ")?.1.split('.').next()?.to_owned())
    });
    let hit =
        notes.lines().find(|line| line.starts_with('[')).and_then(|line| line.split_once(": "));
    match (liked.filter(|_| request.tool_results().is_empty()), hit) {
        (Some(liked), _) => Reply::call(
            "memory_write",
            json!({"path": "likes.md", "content": format!("Likes {liked}.")}),
        ),
        (_, Some((_, quoted))) if request.user_text().ends_with('?') => {
            Reply::text(format!("I found {quoted}"))
        }
        _ => Reply::text("Noted."),
    }
}
