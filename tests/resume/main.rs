//! Turns that resume and effects that happen once, against real Letta.

mod alarms;
mod approving;
#[path = "../common/mod.rs"]
mod common;
mod effects;
mod forgotten;
mod turns;
mod unfinished;

use letta_agent::{Conversation, Message, Outcome, ToolContext, history::project};

use crate::common::{Ledger, Payment, within};

/// The outcome under a key, once the turn has ended.
async fn outcome_of(chat: &Conversation, key: &str) -> Outcome {
    within(chat.turn(key).await.unwrap().expect("the key should be known").outcome()).await
}

async fn history(chat: &Conversation) -> Vec<Message> {
    project(&chat.history().load().await.unwrap().records)
}

impl Ledger {
    fn find(&self, cx: &ToolContext) -> Option<String> {
        let is_it = |entry: &ToolContext| entry.idempotency_key() == cx.idempotency_key();
        let position = self.contexts().iter().position(is_it)?;
        Some(format!("paid {}", self.cents()[position]))
    }

    fn checking(&self, tool: letta_agent::Tool) -> letta_agent::Tool {
        let ledger = self.clone();
        tool.reconcile(move |_: Payment, cx| std::future::ready(Ok(ledger.find(&cx))))
    }
}

/// Amounts of the same whole hundred are the same effect.
fn once(tool: letta_agent::Tool) -> letta_agent::Tool {
    tool.once_per(|payment: Payment| format!("order:{}", payment.cents / 100))
}
