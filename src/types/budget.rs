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
    /// A budget that this one is a part of.
    outer: Option<Arc<Self>>,
}

impl Budget {
    /// A budget of this many tokens.
    pub fn tokens(limit: u64) -> Self {
        Self { limit, spent: Arc::default(), outer: None }
    }

    /// The tokens used so far.
    pub fn spent(&self) -> u64 {
        self.spent.load(Ordering::Relaxed)
    }

    /// The tokens left.
    pub fn remaining(&self) -> u64 {
        let own = self.limit.saturating_sub(self.spent());
        self.outer.as_ref().map_or(own, |outer| own.min(outer.remaining()))
    }

    pub(crate) fn spend(&self, tokens: u64) {
        let add = |spent: u64| Some(spent.saturating_add(tokens));
        let _ = self.spent.fetch_update(Ordering::Relaxed, Ordering::Relaxed, add);
        self.outer.iter().for_each(|outer| outer.spend(tokens));
    }

    pub(crate) fn check(&self) -> Result<()> {
        self.outer.iter().try_for_each(|outer| outer.check())?;
        if self.remaining() > 0 {
            return Ok(());
        }
        let message =
            format!("the budget of {} tokens is used up; give the turn another", self.limit);
        Err(Error::new(ErrorKind::BudgetExhausted, message))
    }
}

/// What a turn may do and cost. The turns that it causes inherit them.
#[derive(Clone, Debug, Default, serde::Serialize, serde::Deserialize)]
pub(crate) struct Bounds {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub only_tools: Option<Vec<String>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub max_steps: Option<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub max_tokens: Option<u64>,
    /// Within another agent's task: how many more levels of agents can work below it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub levels_left: Option<u32>,
    /// It lives in one process, so it is neither stored nor compared.
    #[serde(skip)]
    pub budget: Option<Budget>,
}

impl PartialEq for Bounds {
    fn eq(&self, other: &Self) -> bool {
        (&self.only_tools, self.max_steps, self.max_tokens, self.levels_left)
            == (&other.only_tools, other.max_steps, other.max_tokens, other.levels_left)
    }
}

impl Bounds {
    /// For storing a turn's own bounds: what is left of its budget becomes a token cap.
    pub(crate) fn with_budget_as_cap(&self) -> Self {
        Self { max_tokens: self.tokens_without_budget(0), ..self.without_budget() }
    }

    /// For a later turn that this one causes, which has no share in its budget.
    pub(crate) fn without_budget(&self) -> Self {
        Self { budget: None, ..self.clone() }
    }

    /// Makes what is left of the token cap a budget, on which other turns can then draw too.
    pub(crate) fn share(&mut self, used: u64) {
        if let Some(cap) = self.max_tokens {
            let outer = self.budget.take().map(Arc::new);
            self.budget = Some(Budget { outer, ..Budget::tokens(cap.saturating_sub(used)) });
        }
    }

    /// The token cap of a turn that has used `tokens` and has to go on without its budget.
    pub(crate) fn tokens_without_budget(&self, tokens: u64) -> Option<u64> {
        let allowed = self.budget.as_ref().map(|budget| budget.remaining().saturating_add(tokens));
        self.max_tokens.into_iter().chain(allowed).min()
    }

    /// Whether a turn that has used this much may take another step.
    pub(crate) fn check(&self, steps: u64, tokens: u64) -> Result<()> {
        let reached = |kind, cap, unit, option| {
            let message =
                format!("the turn reached its cap of {cap} {unit}; raise `Input::{option}`");
            Err(Error::new(kind, message))
        };
        match (self.max_steps, self.max_tokens) {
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
