//! All that the bot asks of `letta-agent`.

use std::time::Duration;

use letta_agent::{
    AgentDefinition, Budget, Delivery, ErrorKind, Input, NewTurn, Permission, Result, Runtime,
    Schedule, Start, Status, Tool, ToolContext, TurnCause,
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

pub struct Settings {
    pub model: String,
    pub fallback_models: Vec<String>,
    /// What each customer may use in a month of this time zone.
    pub monthly_tokens: u64,
    pub time_zone: String,
}

/// From here on, this host answers messages and delivers replies, whichever replica took them.
pub async fn start(
    runtime: &Runtime,
    settings: Settings,
    outside: Outside,
) -> Result<AgentDefinition> {
    let Settings { model, fallback_models, monthly_tokens, time_zone } = settings;
    let shop = outside.clone();
    let before_turn = move |turn: NewTurn| {
        let (shop, customer) = (shop.clone(), turn.origin.tenant.unwrap_or_default());
        let budget = Budget::monthly(&customer, monthly_tokens, &time_zone);
        async move { Ok(Start::new().note(shop.account_of(&customer).await?).budget(budget?)) }
    };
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
        .before_turn(before_turn);
    let bot =
        fallback_models.into_iter().fold(bot, |bot, model| bot.fallback_model(model)).build()?;

    // The consumer comes first, so that no outcome is missed.
    let reply = move |delivery: Delivery| {
        let outside = outside.clone();
        async move {
            let Some(text) = words_for(&delivery) else { return Ok(()) };
            let Delivery { id, origin, .. } = &delivery;
            outside.post(json!({"id": id, "customer": origin.tenant, "text": text})).await
        }
    };
    runtime.outbox("replies")?.consume(reply).await?;
    runtime.serve(bot.clone()).await.map(|()| bot)
}

/// What the customer is told of a turn, if anything.
fn words_for(Delivery { cause, outcome, .. }: &Delivery) -> Option<&str> {
    if let Some(error) = &outcome.error {
        eprintln!("The turn {} failed: {error}", outcome.key);
    }
    let reply = Some(outcome.text.trim()).filter(|text| !text.is_empty());
    match outcome.error.as_ref().map(|error| error.kind()) {
        None if outcome.status == Status::Completed => reply,
        // Nobody is waiting for a digest.
        _ if *cause == TurnCause::Schedule => None,
        Some(ErrorKind::BudgetExhausted) => Some("You have reached this month's limit."),
        _ => Some("Sorry, something went wrong, and I couldn't finish that."),
    }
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
