//! The finished program of `docs/tutorial.md`. It keeps its state in the current directory.
//!
//! ```text
//! cargo run --example tutorial -- monday m1 "Refund A-17"
//! ```

use futures::StreamExt;
use letta_agent::{
    AgentDefinition, Input, Permission, Result, Runtime, Server, Tool, ToolContext,
    testing::{ModelRequest, Reply, ScriptedModel},
};
use tokio::{
    fs,
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
};

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let args: Vec<String> = std::env::args().skip(1).collect();
    let [conversation, key, text] = args.as_slice() else {
        anyhow::bail!("give a conversation, a key and a message");
    };
    let model = ScriptedModel::start(script).await?;
    let runtime = Runtime::builder("desk")
        .state_dir("state")
        .server(Server::local().install_if_missing())
        .provider(model.provider())
        .start()
        .await?;
    let reply = answer(&runtime, conversation, Input::text(text).key(key)).await;
    runtime.shutdown().await?;
    println!("{}", reply?);
    Ok(())
}

async fn answer(runtime: &Runtime, conversation: &str, input: Input) -> Result<String> {
    let mut prompts = runtime.interactions().connect()?;
    tokio::spawn(async move {
        let mut typed = BufReader::new(tokio::io::stdin()).lines();
        while let Some(prompt) = prompts.next().await {
            println!("{} [y/n]", prompt.request().text);
            match typed.next_line().await {
                Ok(Some(line)) if line == "y" => prompt.approve(),
                _ => prompt.deny("The manager said no."),
            };
        }
    });
    let agent = runtime.open_for(desk()?, "ada").await?;
    let turn = agent.conversation(conversation).await?.send(input).await?;
    turn.text().await
}

fn desk() -> Result<AgentDefinition> {
    AgentDefinition::builder("desk")
        .model(ScriptedModel::MODEL)
        .instructions("You help customers with their orders.")
        .tool(refund(), Permission::Ask)
        .resume_after_crash()
        .build()
}

#[derive(serde::Deserialize, schemars::JsonSchema)]
struct Refund {
    /// The order's number, such as A-17.
    order: String,
}

fn refund() -> Tool {
    Tool::new("refund", "Refund an order", |args: Refund, cx: ToolContext| async move {
        let mut ledger = fs::File::options().create(true).append(true).open("refunds.txt").await?;
        ledger.write_all(format!("{} {}\n", args.order, cx.idempotency_key()).as_bytes()).await?;
        ledger.flush().await?;
        ledger.sync_data().await?;
        if std::env::var_os("CRASH").is_some() {
            println!("Crash!");
            std::process::exit(1);
        }
        Ok(format!("refunded {}", args.order))
    })
    .reconcile(|args: Refund, cx: ToolContext| async move {
        let is_paid = fs::read_to_string("refunds.txt").await?.contains(cx.idempotency_key());
        Ok(is_paid.then(|| format!("refunded {}", args.order)))
    })
}

/// Plays the model.
fn script(request: &ModelRequest) -> Reply {
    if let Some(result) = request.tool_results().pop() {
        return Reply::text(format!("The tool says: {result}"));
    }
    match request.user_texts().pop().unwrap_or_default().split_once(' ') {
        Some(("Refund", order)) => Reply::call("refund", serde_json::json!({"order": order})),
        Some(("Remember", fact)) => {
            Reply::call("memory_write", serde_json::json!({"path": "ada.md", "content": fact}))
        }
        _ if request.system().contains("I prefer email") => Reply::text("I'll email you."),
        _ => Reply::text("How can I reach you?"),
    }
}
