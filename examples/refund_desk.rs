//! A support desk where a large refund waits for a manager, for hours and across restarts.
//!
//! ```text
//! cargo run --example refund_desk -- ask --customer customer-42 "Refund $250 on order A-17"
//! cargo run --example refund_desk -- pending
//! cargo run --example refund_desk -- approve ID
//! ```

mod support;

use anyhow::Context;
use clap::{Args, Parser, Subcommand};
use letta_agent::{
    AgentDefinition, Decision, Input, Permission, Resolution, Runtime, Tool, ToolContext,
    ToolError, Turn, sanitize,
    testing::{ModelRequest, Reply},
};
use serde::{Deserialize, Serialize};
use serde_json::json;

const APPROVAL_ABOVE_CENTS: u64 = 10_000;

#[derive(Parser)]
#[command(about = "A support desk whose refunds above $100 wait for a manager")]
struct Options {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    model: support::ModelOptions,
}

#[derive(Subcommand)]
enum Command {
    /// Send a customer's message.
    Ask {
        /// Who is asking. Each customer has an agent, and so a memory, of their own.
        #[arg(long, default_value = "customer-42")]
        customer: String,
        #[arg(default_value = "Refund $250 on order A-17")]
        message: Vec<String>,
    },
    /// List the refunds that await a decision.
    Pending,
    /// Let a refund go out.
    Approve(Verdict),
    /// Refuse a refund.
    Deny(Verdict),
}

#[derive(Args)]
struct Verdict {
    /// An id from `pending`.
    id: String,
    /// Who decides.
    #[arg(long, default_value = "the manager")]
    by: String,
    /// Why. The model is told.
    #[arg(long)]
    reason: Option<String>,
}

/// It comes from the host's login and not from the model, so no message can change who is paid.
#[derive(Serialize, Deserialize)]
struct Caller {
    customer: String,
}

#[derive(Deserialize, schemars::JsonSchema)]
struct Refund {
    order: String,
    cents: u64,
}

async fn refund(Refund { order, cents }: Refund, cx: ToolContext) -> Result<String, ToolError> {
    let Caller { customer } = cx.context_as()?;
    // A real desk calls its payment provider here, and passes it the idempotency key.
    let amount = format!("${}.{:02}", cents / 100, cents % 100);
    say(&format!("PAID {amount} to {customer} for {order} (key {})", cx.idempotency_key()));
    Ok(format!("Refunded {amount} on order {order}."))
}

fn desk(model: &str) -> letta_agent::Result<AgentDefinition> {
    AgentDefinition::builder("refund-desk")
        .resume_after_crash()
        .model(model)
        .instructions(
            "You handle customers' refunds. Be brief, and say so when one awaits a decision.",
        )
        .tool_when(
            Tool::new("refund", "Refund an order to the customer", refund),
            |args: Refund, _| async move {
                Ok(if args.cents > APPROVAL_ABOVE_CENTS {
                    Permission::Defer
                } else {
                    Permission::Allow
                })
            },
        )
        .build()
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let options = Options::parse();
    let setup = options.model.start(Runtime::builder("letta-agent-refund-desk"), script).await?;
    if setup.demo.is_some() && matches!(options.command, Command::Ask { .. }) {
        eprintln!("It understands messages like \"Refund $250 on order A-17\".");
    }
    let result = run(&setup.runtime, desk(&setup.model)?, options.command).await;
    setup.runtime.shutdown().await?;
    result
}

async fn run(runtime: &Runtime, desk: AgentDefinition, command: Command) -> anyhow::Result<()> {
    let (decision, Verdict { id, reason, .. }) = match command {
        Command::Ask { customer, message } => {
            let chat = runtime.open_for(desk, &customer).await?.conversation("support").await?;
            return report(
                chat.send(Input::text(message.join(" ")).context(Caller { customer })).await?,
            )
            .await;
        }
        Command::Pending => {
            let pending = runtime.pending_approvals().await?;
            for approval in &pending {
                let customer = approval.origin.tenant.as_deref().unwrap_or_default();
                say(&format!(
                    "{}  {customer}  {} {}",
                    approval.id, approval.tool, approval.arguments
                ));
            }
            eprintln!("{} awaiting a decision.", pending.len());
            return Ok(());
        }
        Command::Approve(verdict) => (Decision::approved_by(&verdict.by), verdict),
        Command::Deny(verdict) => (Decision::denied_by(&verdict.by), verdict),
    };
    let approval =
        runtime.approval(&id).await?.context("there is no such approval; see `pending`")?;
    if let Some(Resolution { approved, by, .. }) = &approval.resolution {
        let (verdict, by) =
            (if *approved { "approved" } else { "denied" }, by.as_deref().unwrap_or("expiry"));
        eprintln!("This was already {verdict} by {by}, and that stands.");
    }
    let agent = runtime.open_for(desk, approval.origin.tenant.unwrap_or_default()).await?;
    report(agent.resolve(&id, reason.into_iter().fold(decision, Decision::reason)).await?).await
}

async fn report(turn: Turn) -> anyhow::Result<()> {
    let outcome = turn.outcome().await;
    for id in outcome.tool_calls.iter().filter_map(|call| call.approval_id.as_ref()) {
        say(&format!("Awaiting approval: {id}"));
    }
    say(&outcome.into_result()?.text);
    Ok(())
}

fn say(text: &str) {
    println!("{}", sanitize(text));
}

fn script(request: &ModelRequest) -> Reply {
    let (said, notes) = (request.user_text(), request.reminders());
    let words = || said.split_whitespace().map(|word| word.trim_end_matches(['.', ',', '!', '?']));
    let dollars =
        words().find_map(|word| word.trim_start_matches('$').replace(',', "").parse::<f64>().ok());
    let order = words().find(|word| word.contains('-')).unwrap_or("A-17");
    match (request.tool_results().pop(), dollars) {
        (Some(result), _) if result.contains("awaits") => {
            Reply::text("A manager has to approve that. I'll let you know.")
        }
        (Some(result), _) => Reply::text(result),
        (None, Some(dollars)) => Reply::call(
            "refund",
            json!({"order": order, "cents": (dollars * 100.0).round() as u64}),
        ),
        _ if notes.contains("was approved") => {
            Reply::text("Your refund was approved, and is on its way.")
        }
        _ if notes.contains("denied") => Reply::text("I'm sorry, your refund was denied."),
        _ => Reply::text("Which order is it, and how much?"),
    }
}
