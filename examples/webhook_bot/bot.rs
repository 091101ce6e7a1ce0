//! All that the bot asks of `letta-agent`.

use std::time::Duration;

use letta_agent::{
    AgentDefinition, Delivery, Input, Permission, Result, Runtime, Schedule, Tool, ToolContext,
};
use serde_json::json;

use crate::outside::Outside;

const BOT: &str = "support-bot";
/// How long a customer can pause between messages that get one answer.
const QUIET: Duration = Duration::from_secs(1);

#[derive(serde::Deserialize)]
pub struct Message {
    /// The sender's id for it, by which a repeated webhook is recognised.
    pub id: String,
    pub customer: String,
    pub text: String,
}

/// From here on, this host answers messages and delivers replies, whichever replica took them.
pub async fn start(runtime: &Runtime, model: &str, outside: Outside) -> Result<()> {
    let start_export = |outside: Outside, (), cx: ToolContext| async move {
        outside.start_export(cx.completion_id());
        Ok("started")
    };
    let export = Tool::with_state("export", "Export all orders", outside.clone(), start_export);
    let bot = AgentDefinition::builder(BOT)
        .model(model)
        .instructions("You help the customers of a shop. Be brief.")
        .tool(export.completes_later(Duration::from_secs(600)), Permission::Allow)
        .reminders()
        .resume_after_crash()
        .build()?;

    // The consumer comes first, so that no outcome is missed.
    let reply = move |Delivery { id, origin, outcome, .. }| {
        let (customer, status, text) = (origin.tenant, outcome.status, outcome.text);
        outside.post(json!({"id": id, "customer": customer, "status": status, "text": text}))
    };
    runtime.outbox("replies")?.consume(reply).await?;
    runtime.serve(bot).await
}

/// Returns once the message is stored. `digest` is when each customer gets theirs.
pub async fn accept(runtime: &Runtime, message: Message, digest: Schedule) -> Result<()> {
    let inbox = runtime.inbox(BOT, Some(&message.customer), "chat")?.merging(QUIET);
    inbox.send(Input::text(message.text).key(message.id)).await?;
    let prompt = Input::event("It is time for the customer's daily digest.");
    inbox.schedule("digest", digest, prompt).await.map(drop)
}

/// The export service reports back, to any replica.
pub async fn export_is_done(runtime: &Runtime, id: &str, link: String) -> Result<()> {
    runtime.complete(id, Ok(link)).await.map(drop)
}
