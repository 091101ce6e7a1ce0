//! MCP tools on real Letta: with the official reference servers, and with one that misbehaves.
#![cfg(target_os = "linux")]

#[path = "../common/mod.rs"]
mod common;

mod choosing;
mod connecting;
mod kills;
mod real;
mod results;
mod servers;

use letta_agent::{
    Conversation, ToolCall,
    testing::{Reply, ScriptedModel},
};
use serde_json::Value;

/// Runs a turn in which the model makes this one call.
async fn call(
    model: &ScriptedModel,
    chat: &Conversation,
    tool: &str,
    arguments: Value,
) -> ToolCall {
    model.push([Reply::call(tool, arguments)]);
    common::run(chat, "Go on").await.into_result().unwrap().tool_calls.remove(0)
}

/// The tools that the model was last shown, in order and without the memory tools.
fn shown(model: &ScriptedModel) -> Vec<String> {
    let request = common::last_request(model);
    let names = request.tool_names().into_iter().filter(|name| !name.starts_with("memory_"));
    names.map(str::to_owned).collect()
}
