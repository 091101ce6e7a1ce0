//! An agent whose refunds need approval. Set LETTA_AGENT_MODEL to a `provider/model`.

use futures::StreamExt;
use letta_agent::{AgentDefinition, Input, Permission, Provider, Runtime, Server, Tool};

#[derive(serde::Deserialize, schemars::JsonSchema)]
struct Refund {
    order: String,
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let refund = Tool::new("refund", "Refund an order", |args: Refund, _cx| async move {
        Ok(format!("refunded {}", args.order))
    });
    let model = std::env::var("LETTA_AGENT_MODEL").map_err(|_| "set LETTA_AGENT_MODEL")?;
    let support = AgentDefinition::builder("support").model(model).resume_after_crash();
    let support = support.instructions("You help with orders.").tool(refund, Permission::Ask);

    let mut builder = Runtime::builder("quickstart").server(Server::local().install_if_missing());
    if let Ok(url) = std::env::var("LETTA_AGENT_BASE_URL") {
        builder = builder.provider(Provider::openai_compatible(url));
    }
    let runtime = builder.start().await?;
    let mut prompts = runtime.interactions().connect()?;
    tokio::spawn(async move {
        while let Some(prompt) = prompts.next().await {
            println!("{}", prompt.request().text);
            prompt.approve(); // A real host asks a person here.
        }
    });

    // The next run finds the same agent, and this key returns the same reply with no second refund.
    let agent = runtime.open_for(support.build()?, "customer-42").await?;
    let chat = agent.conversation("orders").await?;
    let turn = chat.send(Input::text("Refund order A-17").key("ticket-981")).await?;
    println!("{}", turn.text().await?);
    Ok(runtime.shutdown().await?)
}
