//! Approvals that wait, as hosts see and decide them.

use std::time::SystemTime;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{
    budget::Budget,
    error::{Error, Result},
    interaction::Origin,
};

/// A parked call, which awaits a decision or has had one.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Approval {
    /// The id to [resolve](crate::Agent::resolve) it by.
    pub id: String,
    /// The turn that asked, with its context.
    #[serde(flatten)]
    pub origin: Origin,
    /// The tool's name.
    pub tool: String,
    /// Exactly what the tool will get.
    pub arguments: Value,
    /// The same in the tool's own [words for people](crate::Tool::summary), if it has any.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub summary: Option<String>,
    /// Set when an identical earlier call may already have had its effect.
    pub warning: Option<String>,
    /// When it was parked.
    #[serde(with = "crate::types::time")]
    pub time: SystemTime,
    /// When it will be denied, if it has an [expiry](crate::Limits::parked_expiry).
    #[serde(default, with = "crate::types::time::option")]
    pub expires: Option<SystemTime>,
    /// The decision that won, once there is one.
    pub resolution: Option<Resolution>,
}

/// How an [`Approval`] or a prompt was decided.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Resolution {
    /// Whether the call may run.
    pub approved: bool,
    /// Who decided. `None` if it expired, or a live prompt was approved with no name.
    pub by: Option<String>,
    /// Why.
    pub reason: Option<String>,
    /// When.
    #[serde(with = "crate::types::time")]
    pub time: SystemTime,
}

/// A person's decision on an [`Approval`], or on a [live prompt](crate::Prompt::decide).
///
/// The tool [sees](crate::ToolContext::approval) their name and reason. So does the model, if the
/// call was parked.
///
/// ```
/// # use letta_agent::{Agent, Decision};
/// # async fn example(agent: Agent, approval_id: &str) -> letta_agent::Result<()> {
/// let decision = Decision::denied_by("Dana").reason("The order was already refunded.");
/// agent.resolve(approval_id, decision).await?;
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Decision {
    pub(crate) approved: bool,
    pub(crate) by: String,
    pub(crate) reason: Option<String>,
    pub(crate) budget: Option<Budget>,
    pub(crate) arguments: Option<Value>,
}

impl Decision {
    /// The person with this name lets the call run.
    pub fn approved_by(name: impl Into<String>) -> Self {
        Self { approved: true, by: name.into(), reason: None, budget: None, arguments: None }
    }

    /// The person with this name refuses the call.
    pub fn denied_by(name: impl Into<String>) -> Self {
        Self { approved: false, ..Self::approved_by(name) }
    }

    /// Why, within [`max_response_chars`](crate::Limits::max_response_chars).
    pub fn reason(self, reason: impl Into<String>) -> Self {
        Self { reason: Some(reason.into()), ..self }
    }

    /// Lets the call run with these arguments in place of the model's. They go through the same
    /// schema, limits and permission check, and the model is told of them. A denial ignores them.
    ///
    /// The arguments of a built-in tool can't be changed.
    ///
    /// ```
    /// # use letta_agent::Decision;
    /// let half = serde_json::json!({"order": 1042, "cents": 2_500});
    /// let decision = Decision::approved_by("Dana").arguments(half).reason("Only one was broken.");
    /// ```
    pub fn arguments(self, arguments: Value) -> Self {
        Self { arguments: Some(arguments).filter(|_| self.approved), ..self }
    }

    /// Draws the follow-up turn's tokens from a budget. One that is used up refuses the decision.
    pub fn budget(self, budget: &Budget) -> Self {
        Self { budget: Some(budget.clone()), ..self }
    }

    pub(crate) fn validate(&self, max_chars: usize) -> Result<()> {
        let too_long = |text: &String| text.chars().count() > max_chars;
        if self.by.trim().is_empty()
            || too_long(&self.by)
            || self.reason.as_ref().is_some_and(too_long)
        {
            let message = format!(
                "a decision needs a name, and its name and reason can have up to {max_chars} characters"
            );
            return Err(Error::invalid_input(message));
        }
        Ok(())
    }
}
