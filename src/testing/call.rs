//! Calling a tool with no Letta.

use std::sync::Arc;

use serde_json::Value;

use crate::{
    definition::tool::Tool,
    tool::{ToolContext, ToolError},
    types::{ids::random_id, interaction::Origin},
};

/// Runs a tool by itself, and returns what the model would get. `context` is the turn's
/// [context](crate::Input::context); the agent's id and the conversation's and turn's keys are
/// `test`.
///
/// The arguments are checked as in a turn. There is no permission, deadline or journal.
///
/// ```
/// use letta_agent::{Tool, testing::call_tool};
/// use serde_json::json;
///
/// #[derive(serde::Deserialize, schemars::JsonSchema)]
/// struct Greet { greeting: String }
///
/// # #[tokio::main] async fn main() {
/// let greet = Tool::new("greet", "Greet the user", |args: Greet, cx| async move {
///     Ok(format!("{}, {}", args.greeting, cx.context_as::<String>()?))
/// });
///
/// let said = call_tool(&greet, json!({"greeting": "Hello"}), json!("customer-42")).await;
/// assert_eq!(said.unwrap(), "Hello, customer-42");
/// let refused = call_tool(&greet, json!({"greeting": 7}), json!(null)).await;
/// assert!(refused.unwrap_err().detail().contains("/greeting"));
/// # }
/// ```
pub async fn call_tool(tool: &Tool, arguments: Value, context: Value) -> Result<String, ToolError> {
    tool.schema.as_ref()?.check(&arguments).map_err(ToolError::for_model)?;
    let name = || "test".to_owned();
    let origin =
        Origin { agent: name(), tenant: None, conversation: name(), turn: name(), context };
    (tool.handler)(arguments, ToolContext::new(random_id(), Arc::new(origin))).await
}
