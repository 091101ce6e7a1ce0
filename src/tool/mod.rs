//! Host tools: their schemas, permissions, execution and audit trail.
//!
//! This module runs a call when it is told to; `turn` decides whether and when. Each call is a task
//! of its own with a deadline, and starts again only if its tool proves that it had no effect. The
//! model sees only the part of an error that the tool marked for it.

pub(crate) mod audit;
pub(crate) mod context;
pub(crate) mod effect_name;
pub(crate) mod effects;
mod error;
pub(crate) mod execute;
mod fields;
pub(crate) mod parking;
pub(crate) mod pauses;
mod portable;
pub(crate) mod prompts;
pub(crate) mod question;
pub(crate) mod reach;
pub(crate) mod reconcile;
pub(crate) mod review;
pub(crate) mod run;
pub(crate) mod schema;
pub(crate) mod set;
pub(crate) mod source;
#[cfg(test)]
mod tests;

use std::sync::Arc;

pub use context::ToolContext;
pub use error::ToolError;
use futures::{FutureExt, future::BoxFuture};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;

/// Host code that takes a call's arguments.
pub(crate) type Callback<T> =
    Arc<dyn Fn(Value, ToolContext) -> BoxFuture<'static, Result<T, ToolError>> + Send + Sync>;

/// Whether a tool's calls run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Permission {
    /// They run without a prompt, unless an identical call's effect is unknown.
    Allow,
    /// Each one waits for a person's approval.
    Ask,
    /// Each one is parked at once, to be [resolved](crate::Agent::resolve) later. No renderer is
    /// needed.
    Defer,
    /// They never run, and the model isn't shown the tool.
    Deny,
}

pub(crate) fn callback<A, T, F, Fut>(run: F) -> Callback<T>
where
    A: DeserializeOwned,
    T: Send + 'static,
    F: Fn(A, ToolContext) -> Fut + Send + Sync + 'static,
    Fut: Future<Output = Result<T, ToolError>> + Send + 'static,
{
    Arc::new(move |arguments, cx| match schema::parse(&arguments) {
        Ok(args) => run(args, cx).boxed(),
        Err(error) => std::future::ready(Err(error.into())).boxed(),
    })
}

pub(crate) fn encode(output: &impl Serialize) -> Result<String, ToolError> {
    // The tool has run by now, so this must not look like a failure that is safe to repeat.
    let json =
        serde_json::to_string(output).map_err(|error| ToolError::from(error).effect_unknown())?;
    Ok(serde_json::from_str(&json).unwrap_or(json))
}
