use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering},
};

use super::error::{Error, ErrorKind, Result};

/// A number of tokens that turns share. Clones draw on the same budget.
///
/// Once it is used up, new turns are refused before sending and running ones are stopped at the
/// end of their step, so each of them can overshoot it by one step. It lives in memory and counts
/// [`Usage::total_tokens`](crate::Usage::total_tokens); a repeated key costs nothing.
///
/// ```
/// # use letta_agent::{Budget, Conversation, Input};
/// # async fn example(chat: Conversation) -> letta_agent::Result<()> {
/// let budget = Budget::tokens(100_000);
/// chat.send(Input::text("Sum up the ticket.").budget(&budget)).await?.text().await?;
/// println!("{} tokens are left", budget.remaining());
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct Budget {
    limit: u64,
    spent: Arc<AtomicU64>,
}

impl Budget {
    /// A budget of this many tokens.
    pub fn tokens(limit: u64) -> Self {
        Self { limit, spent: Arc::default() }
    }

    /// The tokens used so far.
    pub fn spent(&self) -> u64 {
        self.spent.load(Ordering::Relaxed)
    }

    /// The tokens left.
    pub fn remaining(&self) -> u64 {
        self.limit.saturating_sub(self.spent())
    }

    pub(crate) fn spend(&self, tokens: u64) {
        let add = |spent: u64| Some(spent.saturating_add(tokens));
        let _ = self.spent.fetch_update(Ordering::Relaxed, Ordering::Relaxed, add);
    }

    pub(crate) fn check(&self) -> Result<()> {
        if self.remaining() > 0 {
            return Ok(());
        }
        let message =
            format!("the budget of {} tokens is used up; give the turn another", self.limit);
        Err(Error::new(ErrorKind::BudgetExhausted, message))
    }
}

/// What bounds the cost of one turn.
#[derive(Clone, Debug, Default, serde::Serialize, serde::Deserialize)]
pub(crate) struct Caps {
    pub steps: Option<u64>,
    pub tokens: Option<u64>,
    #[serde(skip)]
    pub budget: Option<Budget>,
}

impl Caps {
    /// The token cap of a turn that has used `tokens` and has to go on without its budget.
    pub(crate) fn tokens_without_budget(&self, tokens: u64) -> Option<u64> {
        let allowed = self.budget.as_ref().map(|budget| budget.remaining().saturating_add(tokens));
        self.tokens.into_iter().chain(allowed).min()
    }

    /// Whether a turn that has used this much may take another step.
    pub(crate) fn check(&self, steps: u64, tokens: u64) -> Result<()> {
        let reached = |kind, cap, unit, option| {
            let message =
                format!("the turn reached its cap of {cap} {unit}; raise `Input::{option}`");
            Err(Error::new(kind, message))
        };
        match (self.steps, self.tokens) {
            (Some(cap), _) if steps >= cap => {
                reached(ErrorKind::StepLimit, cap, "steps", "max_steps")
            }
            (_, Some(cap)) if tokens >= cap => {
                reached(ErrorKind::TokenLimit, cap, "tokens", "max_tokens")
            }
            _ => self.budget.as_ref().map_or(Ok(()), Budget::check),
        }
    }
}
