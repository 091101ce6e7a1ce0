//! The agent behind the page, and the script that plays its model when none is configured.

use std::time::Duration;

use letta_agent::{
    AgentDefinition, Permission, Tool, ToolError,
    testing::{ModelRequest, Reply},
};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

/// Each order's id, item and price in cents.
const ORDERS: [(&str, &str, u32); 2] = [("A-17", "Desk lamp", 4900), ("B-42", "Teapot", 2450)];

#[derive(Deserialize, JsonSchema)]
struct Lookup {
    /// The order's id, such as A-17.
    order: String,
}

#[derive(Deserialize, JsonSchema)]
struct Refund {
    /// The order's id.
    order: String,
    /// How much to pay back.
    cents: u32,
}

fn find(order: &str) -> Result<(&'static str, &'static str, u32), ToolError> {
    let found = ORDERS.into_iter().find(|(id, ..)| *id == order);
    found.ok_or_else(|| ToolError::for_model("There is no such order."))
}

pub fn definition(model: &str) -> letta_agent::Result<AgentDefinition> {
    let look_up = Tool::new("look_up_order", "Look up an order", |args: Lookup, _| async move {
        let (order, item, cents) = find(&args.order)?;
        Ok(json!({"order": order, "item": item, "cents": cents}))
    });
    let refund = Tool::new("refund", "Refund an order, once", |args: Refund, _| async move {
        let (order, _, price) = find(&args.order)?;
        if !(1..=price).contains(&args.cents) {
            return Err(ToolError::for_model(format!("Refund from 1 to {price} cents.")));
        }
        Ok(format!("Refunded {} cents on {order}.", args.cents))
    });
    // A second refund of an order gets the first one's result, in any conversation or later run.
    let refund =
        refund.once_per(|args: Refund| format!("refund:{}", args.order)).summary(|args: Refund| {
            let item =
                find(&args.order).map(|(_, item, _)| format!(" ({item})")).unwrap_or_default();
            format!(
                "Refund ${}.{:02} on order {}{item}",
                args.cents / 100,
                args.cents % 100,
                args.order
            )
        });
    AgentDefinition::builder("support-desk")
        .model(model)
        .instructions(
            "You help a shop's customers with their orders. Look an order up before you refund \
             it, and use ask_user when the customer has a choice to make. Write plain text.",
        )
        .tool(look_up.idempotent(), Permission::Allow)
        .tool(refund, Permission::Ask)
        .ask_user()
        // This desk has one user. A service gives each customer an agent of their own, with `open_for`.
        .share_memory()
        .resume_after_crash()
        .build()
}

const HELP: &str = "I am a scripted stand-in for a model, on real Letta. Ask me to refund order \
    A-17 or B-42, to change a delivery, or to explain the returns policy, or attach a picture. \
    Start the server with --model to talk to a real one.";

const RETURNS: &str = "You can return anything within 30 days of its delivery. Pack the item in \
    its own box if you still have it, and add a note with the order's id. We pay for the postage \
    when something arrived damaged or was not what you ordered.\n\nOnce the parcel is here, we \
    check it within two working days. The money then goes back the way that it came, which can \
    take your bank another week.\n\nThis answer is long on purpose: reload the page while it \
    streams, and it carries on where it was. Or press Stop, and the conversation keeps what was \
    written until then.";

pub fn script(request: &ModelRequest) -> Reply {
    if let Some(result) = request.tool_results().pop() {
        return after_tool(&result);
    }
    let mut said = request.user_text().to_uppercase();
    if said.is_empty() && pictures(request) == 0 {
        // The turn goes on after a restart. Notes say what became of its calls, if it made any.
        if let Some((_, call)) = request.reminders().rsplit_once("What became of your call") {
            let result = call.split_once("the result: ").and_then(|(_, rest)| rest.lines().next());
            return after_tool(result.unwrap_or_default());
        }
        said = request.user_texts().pop().unwrap_or_default().to_uppercase();
    }
    let order = said
        .split(|c: char| !c.is_alphanumeric() && c != '-')
        .find(|word| word.contains('-') && word.ends_with(|c: char| c.is_ascii_digit()));
    let seen = match pictures(request) {
        0 => String::new(),
        1 => "Your picture reached me. ".to_owned(),
        count => format!("Your {count} pictures reached me. "),
    };
    if said.contains("REFUND") {
        typed(&format!("{seen}Let me find the order."))
            .and_call("look_up_order", json!({"order": order.unwrap_or("A-17")}))
    } else if said.contains("DELIVERY") {
        let days = ["Monday", "Wednesday", "Friday"].map(|day| json!({"id": day, "label": day}));
        let question =
            json!({"question": "Which day suits you?", "options": days, "free_text": true});
        Reply::call("ask_user", question)
    } else if said.contains("POLICY") {
        typed(RETURNS)
    } else {
        typed(&format!("{seen}{HELP}"))
    }
}

fn after_tool(result: &str) -> Reply {
    let data: Value = serde_json::from_str(result).unwrap_or_default();
    if let Some(item) = data["item"].as_str() {
        typed(&format!("I can refund the {} in full.", item.to_lowercase()))
            .and_call("refund", json!({"order": data["order"], "cents": data["cents"]}))
    } else if let Some(day) = data["text"].as_str().or(data["options"][0].as_str()) {
        typed(&format!("You chose: {day}."))
    } else if result.starts_with("Refunded") {
        typed("Done. The money is on its way back to you.")
    } else if result.contains("Refunded") {
        typed("That order has been refunded already, so I didn't refund it again.")
    } else {
        typed("That didn't go through, so nothing has changed.")
    }
}

fn pictures(request: &ModelRequest) -> usize {
    let last = request.json()["messages"].as_array().and_then(|messages| messages.last());
    let parts = last.and_then(|message| message["content"].as_array()).into_iter().flatten();
    parts.filter(|part| part["type"] == "image_url").count()
}

/// Streams the text at a model's pace.
fn typed(text: &str) -> Reply {
    let pace = Duration::from_millis(45);
    text.split_inclusive(' ').fold(Reply::new(), |reply, word| reply.and_text(word).and_delay(pace))
}
